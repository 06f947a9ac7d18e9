import numpy as np
import pytest
from onnx import helper

import tensmith
from benchmarks import conformance
from tensmith.compat import onnx_backend
from tests.support import assert_same, parse, random

MODEL = parse("g (float[N] a, float[N] b) => (float[N] sum, float[N] gap) { sum = Add(a, b) gap = Sub(a, b) }")
A, B = random(3), random(3, seed=1)


def test_inputs_and_outputs_go_by_position_or_by_name():
    prepared = onnx_backend.prepare(MODEL, threads=1)
    assert_same(prepared.run([A, B])[0], A + B)
    assert_same(prepared.run({"b": B, "a": A})["gap"], A - B)
    with pytest.raises(tensmith.InputError, match="takes 2 inputs"):
        prepared.run(A)


def test_one_node_runs_on_its_own():
    (y,) = onnx_backend.run_node(helper.make_node("Max", ["a", "b"], ["y"]), [A, B])
    assert_same(y, np.maximum(A, B))


def test_only_the_cpu_is_offered():
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("CUDA:0")
    with pytest.raises(tensmith.UnsupportedError):
        onnx_backend.prepare(MODEL, "CUDA")


def test_the_conformance_runner_fails_a_wrong_value_type_or_count():
    answers = [A + B, A - B], [A + B, A + B], [A + B, np.float64(A - B)], [A + B]
    failures = [conformance.run_case(MODEL, [([A, B], outputs)], 1e-3, 1e-7)[0] for outputs in answers]
    assert [failure is None for failure in failures] == [True, False, False, False]
