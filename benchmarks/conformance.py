"""Runs the node tests that ship in the onnx package through `tensmith.compat.onnx_backend`."""

import argparse
import multiprocessing
import pickle
import re
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import numpy as np
import onnx

from benchmarks.common import ROOT, print_header, print_row
from tensmith.compat import onnx_backend
from tensmith.files import atomic_write

REQUIRED = 0.95


def load_cases(folder: Path) -> list[tuple]:
    """Each test's name, model, data sets and tolerances. The package takes a while to make them, so they are kept."""
    path = folder / f"node-tests-{onnx.__version__}.pickle"
    if not path.exists():
        from onnx.backend.test.loader import load_model_tests

        with warnings.catch_warnings(action="ignore"):
            cases = [(c.name, c.model, c.data_sets, c.rtol, c.atol) for c in load_model_tests(kind="node")]
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            pickle.dump(sorted(cases, key=lambda case: case[0]), file)
    return pickle.loads(path.read_bytes())


def as_value(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return [as_value(part) for part in value]
    return None if value is None else np.asarray(value)


def assert_same(actual, expected, rtol: float, atol: float) -> None:
    """By the rules of ONNX's own runner, except that integers must be exact and sequences equally long."""
    if not isinstance(expected, np.ndarray):
        assert type(actual) is type(expected), f"a {type(actual).__name__}, not a {type(expected).__name__}"
        for pair in zip(actual or (), expected or (), strict=True):
            assert_same(*pair, rtol, atol)
        return
    assert actual.shape == expected.shape, f"shape {actual.shape}, not {expected.shape}"
    assert actual.dtype == expected.dtype or expected.dtype.kind == "U", f"{actual.dtype}, not {expected.dtype}"
    if expected.dtype.kind in "OUbiu":
        np.testing.assert_array_equal(actual, expected)
        return
    if expected.dtype.name == "bfloat16":
        actual, expected, rtol = actual.astype(np.float32), expected.astype(np.float32), max(rtol, 2**-6)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)


def run_case(model: onnx.ModelProto, data_sets, rtol: float, atol: float) -> tuple[str | None, list[str]]:
    """Why the test fails, or None; and the fallbacks that it uses."""
    try:
        prepared = onnx_backend.prepare(model)
        for inputs, outputs in data_sets:
            assert_same(list(prepared.run(as_value(list(inputs)))), as_value(list(outputs)), rtol, atol)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:240]}", []
    return None, sorted({f"{fallback.op}: {fallback.reason}" for fallback in prepared.model.fallbacks})


def outcomes(cases: list[tuple]):
    """Runs the tests in another process, so that a crash is one failure and not the end."""
    waiting = list(reversed(cases))
    while waiting:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            while waiting:
                name, *case = waiting.pop()
                try:
                    yield name, *worker.submit(run_case, *case).result()
                except BrokenProcessPool:
                    yield name, "the process crashed", []
                    break


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the tests whose names match this regex")
    parser.add_argument("--slice", default="1/1", metavar="I/N", help="run every Nth test, from the Ith")
    parser.add_argument("--fallbacks", action="store_true", help="also list the tests that need a fallback")
    parser.add_argument("--cache", type=Path, default=ROOT / "build", help="the tests are kept here")
    arguments = parser.parse_args(argv)
    part = re.fullmatch(r"([1-9]\d*)/([1-9]\d*)", arguments.slice)
    if not part or int(part[1]) > int(part[2]):
        parser.error("--slice takes a part and the number of parts, as in 2/8")
    cases = [case for case in load_cases(arguments.cache) if re.search(arguments.pattern, case[0])]
    cases = cases[int(part[1]) - 1 :: int(part[2])]
    if not cases:
        parser.error("no test matches")
    passed = native = 0
    for name, failure, fallbacks in outcomes(cases):
        passed += not failure
        native += not failure and not fallbacks
        if failure:
            print(f"FAILED {name}: {failure}", flush=True)
        elif fallbacks and arguments.fallbacks:
            print(f"FALLBACK {name}: {'; '.join(fallbacks)}", flush=True)
    print()
    print_header(f"Node tests of onnx {onnx.__version__}", "Count", "Share")
    for title, count in (("Run", len(cases)), ("Passed", passed), ("Passed with no fallback", native)):
        print_row(title, f"{count:,}", f"{count / len(cases):.1%}")
    return int(passed < REQUIRED * len(cases))


if __name__ == "__main__":
    sys.exit(main())
