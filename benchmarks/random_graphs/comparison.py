"""Compares the optimized and the compiled model with ONNX Runtime on the original, with its optimizer off."""

from dataclasses import dataclass

import numpy as np

import tensmith
from tensmith.frontend.source import Source
from tensmith.tools.measure.oracle import Oracle, RejectedError

WAYS = ("optimized", "compiled")


@dataclass(frozen=True)
class Verdict:
    """Besides "agreed" and "failed": there is "no oracle", or the graph is "unstable" under rounding."""

    kind: str
    problem: str = ""


def judge(model, feed_sets, ways=WAYS) -> dict[str, Verdict]:
    oracle = Oracle(Source(model))
    try:
        answers = [oracle.ask(feeds).outputs for feeds in feed_sets]
    except RejectedError:
        return dict.fromkeys(ways, Verdict("no oracle"))
    return {way: _verdict(way, model, oracle, feed_sets, answers) for way in ways}


def _verdict(way, model, oracle, feed_sets, answers) -> Verdict:
    try:
        run = _optimized(model, feed_sets[0]) if way == "optimized" else tensmith.compile(model, threads=2).run
        results = [run(feeds) for feeds in feed_sets]
    except Exception as error:  # whatever it is, it is a finding
        unstable = isinstance(error, tensmith.CheckError) and _is_unstable(oracle, feed_sets, answers)
        return Verdict("unstable" if unstable else "failed", f"{type(error).__name__}: {error}"[:400])
    for feeds, found, expected in zip(feed_sets, results, answers, strict=True):
        if problem := _mismatch(found, expected):
            return Verdict("unstable" if _is_unstable(oracle, [feeds], [expected]) else "failed", problem)
    return Verdict("agreed")


def _optimized(model, feeds):
    result = tensmith.optimize(model, inputs=feeds, seconds=0)
    unwritten = [why for reasons in result.report.declined.values() for why in reasons if "cannot be written" in why]
    if problems := [*result.report.notes, *unwritten]:
        raise AssertionError(problems[0])
    oracle = Oracle(Source(result.model))
    return lambda feeds: oracle.ask(feeds).outputs


def _mismatch(found, expected) -> str | None:
    for name, wanted in expected.items():
        got = found[name]
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return f"{name} is {got.dtype} {got.shape}, not {wanted.dtype} {wanted.shape}"
        scale = max(1, np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
        if not np.allclose(got, wanted, rtol=1e-4, atol=2e-5 * scale, equal_nan=True):
            return f"{name} {got.shape} is off by {np.abs(got - wanted).max():.3g}, of {scale:.3g}"
    return None


def _is_unstable(oracle, feed_sets, answers) -> bool:
    """Whether the oracle disagrees with itself once the inputs move by a few roundings, as at the edge of a Floor."""
    random = np.random.default_rng(0)

    def nudged(x):
        return np.asarray(x * (1 + 1e-6 * random.standard_normal(x.shape)), x.dtype) if x.dtype.kind == "f" else x

    return any(
        _mismatch(oracle.ask({name: nudged(x) for name, x in feeds.items()}).outputs, expected)
        for feeds, expected in zip(feed_sets, answers, strict=True)
        for _ in range(16)
    )
