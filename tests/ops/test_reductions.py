import itertools

import numpy as np
import pytest

from tensmith.errors import InputError
from tests.support import check, one_node, parse, random, reference_outputs

KINDS = ["Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]


@pytest.mark.parametrize("axes", [[-1], [0, 2], []])
def test_every_reduction_matches_onnxruntime(axes):
    body = "\n".join(f"{kind} = Reduce{kind}<keepdims=0>(x, axes)" for kind in KINDS)
    model = parse(f"g (float[a, b, c] x) => ({', '.join(KINDS)}) {{ {body} }}", 18, axes=np.array(axes, np.int64))
    check(model, *({"x": 1 + 0.1 * random(*shape)} for shape in [(3, 2, 17), (1, 9, 1)]))


@pytest.mark.parametrize("keepdims", [0, 1])
def test_axes_given_at_run_time_need_no_fallback(keepdims):
    model, _ = one_node("ReduceSum", [random(2, 3, 4), np.array([0, 1])], fed=2, dynamic=(0,), keepdims=keepdims)
    cases = itertools.product([(2, 3, 9), (2, 0, 1)], [(0, 1), (-1, 0), (2, 1)])
    check(model, *({"x0": random(*shape), "x1": np.array(axes)} for shape, axes in cases), oracle=reference_outputs)


def test_an_axis_of_at_most_one_element_may_be_empty():
    text = """g (float[n, 3] x) => (y) {
        last = Slice(x, start, end)
        y = ReduceSum(last, first)
    }"""
    model = parse(text, start=np.array([7]), end=np.array([8]), first=np.array([0]))
    check(model, {"x": random(9, 3)}, {"x": random(4, 3)}, oracle=reference_outputs)


def test_reducing_no_axes_still_applies_the_function():
    check(*one_node("ReduceSumSquare", [random(3, 5)], noop_with_empty_axes=1), oracle=lambda _, f: [f["x0"] ** 2])


def test_log_sum_exp_survives_large_and_infinite_terms():
    x = np.array([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0], [-1000, -np.inf]], np.float32)
    model, feeds = one_node("ReduceLogSumExp", [x, np.array([1])], keepdims=0)
    check(model, feeds, oracle=lambda *_: [np.logaddexp(*x.T)])


def test_log_softmax_keeps_a_probability_next_to_one():
    x = np.array([[0, -20, -25], [3, 3, -40]], np.float32)
    expected = x - np.logaddexp.reduce(x.astype(float), 1, keepdims=True)
    check(*one_node("LogSoftmax", [x]), oracle=lambda *_: [expected.astype(np.float32)], atol=0)


@pytest.mark.parametrize(
    ("op", "last", "axis"), [("ArgMax", 0, -1), ("ArgMax", 1, 0), ("ArgMin", 0, 0), ("ArgMin", 1, 1)]
)
def test_ties_go_to_the_first_or_last_position(op, last, axis):
    x = random(19, 37).round()
    x[3, 5] = x[3, 20] = np.nan
    model, feeds = one_node(op, [x], axis=axis, select_last_index=last, keepdims=0)
    compiled = check(model, feeds, {"x0": random(1, 1)}, oracle=reference_outputs)
    with pytest.raises(InputError, match="empty axis"):
        compiled.run({"x0": random(0, 3) if axis == 0 else random(3, 0)})


@pytest.mark.parametrize(("exclusive", "reverse"), list(itertools.product([0, 1], [0, 1])))
@pytest.mark.parametrize("fed", [1, 2])
def test_running_sums_along_any_axis(exclusive, reverse, fed):
    model, feeds = one_node("CumSum", [random(2, 5, 19), np.array(1)], fed=fed, exclusive=exclusive, reverse=reverse)
    others = [feeds | {"x1": np.array(axis)} for axis in (0, -1) if fed == 2]
    check(model, feeds, feeds | {"x0": random(3, 1, 1)}, feeds | {"x0": random(2, 0, 3)}, *others)


@pytest.mark.parametrize(("op", "opset"), list(itertools.product(["Softmax", "LogSoftmax", "Hardmax"], [11, 13])))
def test_softmax_joined_the_trailing_axes_before_opset_13(op, opset):
    check(*one_node(op, [random(2, 3, 11)], axis=1, opset=opset))


def test_a_row_of_zeros_normalizes_to_zeros():
    check(*one_node("LpNormalization", [random(3, 9) * np.float32([[1], [0], [2]])]))


def test_a_running_sum_of_halves_keeps_growing():
    check(*one_node("CumSum", [np.ones(3000, np.float16), np.array(0)]))


def test_hardmax_marks_only_the_first_maximum():
    check(*one_node("Hardmax", [random(9, 19).round()]), {"x0": random(2, 0)})
