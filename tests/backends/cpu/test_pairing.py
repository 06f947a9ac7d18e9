"""Winograd's inner product against float64 NumPy. Any processor can run it, if not faster."""

from dataclasses import replace

import numpy as np
import pytest

from tensmith.backends.cpu.isa import Pairing
from tensmith.backends.cpu.methods.paired import Paired
from tests.backends.cpu.harness import RUNNABLE, assert_computes, compiled, kinds, prefer
from tests.support import one_node, parse, random

ISA = replace(RUNNABLE[0], name="paired", pairs=True)


@pytest.fixture(autouse=True)
def always_cheapest(monkeypatch):
    prefer(monkeypatch, Paired())


def product_with(w):
    model = compiled(parse(f"g (float[b,m,{len(w)}] x) => (y) {{ y = MatMul(x, w) }}", w=w), ISA)
    assert kinds(model) == ["MatMul paired"]
    return model


def row_errors(model, x, w):
    expected = x.astype(float) @ w
    return np.linalg.norm(model(x[None])[0] - expected, axis=1) / np.linalg.norm(expected, axis=1)


@pytest.mark.parametrize(("depth", "columns"), [(48, 400), (97, 96), (200, 81), (2051, 17), (1300, 130)])
@pytest.mark.parametrize("embeds", [True, False] if ISA.lanes == 16 else [True])
def test_awkward_sizes_with_an_epilogue(depth, columns, embeds):
    w, bias = random(depth, columns), random(columns)
    text = f"""g (float[b,m,{depth}] x, float[b,m,{columns}] r) => (y) {{
        p = MatMul(x, w)  s = Add(p, c)  t = Relu(s)  y = Sub(t, r) }}"""
    model = compiled(parse(text, w=w, c=bias), replace(ISA, pairing=Pairing(embeds=embeds)))
    assert kinds(model) == ["MatMul paired"]
    for batch, rows in [(1, 1), (1, 8), (3, 67), (2, 0), (1, 16), (1, 401)]:
        x, r = random(batch, rows, depth), random(batch, rows, columns, seed=1)
        assert_computes(model, {"x": x, "r": r}, np.maximum(x.astype(float) @ w + bias, 0) - r, tolerance=3e-6)


def test_each_row_is_accurate_whatever_its_size_and_shape():
    w, x = np.abs(random(768, 64)) - np.float32(0.5), random(90, 768, seed=1)
    x[:60] *= np.geomspace(1e-30, 1e30, 60, dtype=np.float32)[:, None]
    x[60:66] = np.abs(x[60:66])
    x[66:72] = 1
    x[72:78, 5] = 1e4
    x[78:84] = np.eye(6, 768)
    model = product_with(w)
    assert row_errors(model, x, w).max() < 3e-6
    # The worst case: two outliers that share a pair, of any size up to the one at which the row runs plainly.
    x = random(90, 768, seed=2)
    x[:, 6:8] = np.geomspace(1, 1e4, 90)[:, None]
    assert row_errors(model, x, w).max() < 1e-5


def test_each_column_is_accurate_when_inputs_and_weights_are_uneven():
    by_step, by_column = (np.geomspace(1e-6, 1e6, n, dtype=np.float32) for n in (300, 96))
    x, w = random(40, 300) / by_step, random(300, 96, seed=1) * by_step[:, None] * by_column
    w[:, 7], w[11], x[3] = 0, 0, 0
    found, expected = product_with(w)(x[None])[0], x.astype(float) @ w
    assert (np.abs(found - expected).max(0) <= 3e-6 * np.abs(expected).max(0)).all()
    assert not found[3].any()


def test_infinities_and_nan_keep_their_meaning_and_their_row():
    w, x = random(200, 96), random(20, 200, seed=1)
    x[2, 0], x[9, 4], x[17, 2] = np.inf, np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(product_with(w)(x[None])[0], x.astype(float) @ w, atol=1e-4)


@pytest.mark.parametrize("extreme", [1e30, np.inf])
def test_weights_that_cannot_be_scaled_run_plainly(extreme):
    w, x = random(200, 96), random(20, 200, seed=1)
    w[1::2, 5] *= extreme
    w[::2, 5] = 0
    model = compiled(one_node("MatMul", [x, w], dynamic=False)[0], ISA)
    assert kinds(model) == ["MatMul direct"]
