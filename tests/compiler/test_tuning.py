"""Tuning, with a made-up clock: which variants are timed, which wins, and what is remembered."""

import time

import numpy as np
import pytest

import tensmith
from tensmith.compiler import tuning
from tests.backends.cpu.harness import kinds
from tests.support import check, parse, random

FEEDS = {"x": random(37, 96)}


def gated(seed=0):
    text = "g (float[rows, 96] x) => (float[rows, 96] y) { a = MatMul(x, u)  b = MatMul(x, v)  y = Mul(a, b) }"
    return parse(text, u=random(96, 96, seed=seed), v=random(96, 96, seed=seed + 1))


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TENSMITH_CACHE", str(tmp_path))
    monkeypatch.delenv("TENSMITH_CACHE_MB", raising=False)


@pytest.fixture
def contests(monkeypatch):
    """Every challenger wins. Gives the list of those that were timed."""
    timed = []
    monkeypatch.setattr(tuning, "time_ratio", lambda challenger, holder: timed.append(challenger) or 0.5)
    return timed


def tuned(model, rows=37, **options):
    return check(model, FEEDS, tune=True, shapes={"x": (rows, 96)}, atol=1e-3, **options)


def test_the_runner_up_and_each_tile_variant_are_timed_and_stay_right(contests):
    # Where pairing is chosen, leaving it out is one more contest.
    is_paired = "MatMul paired" in kinds(check(gated(), FEEDS, shapes={"x": (37, 96)}, atol=1e-3))
    tuned(gated())
    assert len(contests) == 1 + len(tuning.TILE_VARIANTS) + is_paired


def test_winners_are_remembered_for_the_structure_but_not_for_other_sizes(contests, monkeypatch):
    chosen, original = [], tuning.tuned
    monkeypatch.setattr(tuning, "tuned", lambda *a, **k: chosen.append(original(*a, **k)) or chosen[-1])
    tuned(gated())
    contests.clear()
    tuned(gated(seed=5))
    assert not contests and chosen[0] == chosen[1]
    assert (*chosen[0].search.disabled, *chosen[0].search.favoured) == ("merge_siblings",)
    tuned(gated(), rows=2)
    assert contests


def test_a_tie_keeps_the_default(monkeypatch):
    chosen, original = [], tuning.tuned
    monkeypatch.setattr(tuning, "time_ratio", lambda challenger, holder: 0.995)
    monkeypatch.setattr(
        tuning, "tuned", lambda s, first, *a, **k: chosen.append(original(s, first, *a, **k) == first) or first
    )
    tuned(gated())
    assert chosen == [True]


def test_a_model_that_rejects_made_up_inputs_is_compiled_untuned_with_a_warning(contests):
    model = parse("g (int64[n] i) => (float[n, 3] y) { y = Gather(table, i) }", table=random(1, 3))
    with pytest.warns(UserWarning, match="not tuned"):
        compiled = tensmith.compile(model, tune=True)
    assert compiled.run({"i": np.array([0])})["y"].shape == (1, 3) and not contests


def test_the_ratio_is_of_the_first_to_the_second(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def taking(seconds):
        return lambda: now.insert(0, now[0] + seconds)

    assert tuning.time_ratio(taking(0.25), taking(1)) == 0.25
