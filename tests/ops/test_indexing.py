import numpy as np
import pytest

from tensmith.errors import InputError, ModelError
from tests.support import assert_same, check, one_node, onnxruntime_outputs, random, reference_outputs

DATA = random(5, 19)
ROWS = np.array([[4, -5], [0, -1]])
ELEMENTS = np.array([[0, -19, 18], [3, 3, -1]])

USES = {
    "Gather": ([DATA, ROWS], {}),
    "GatherElements": ([DATA, ELEMENTS], {"axis": 1}),
    "GatherND": ([DATA, ROWS], {}),
    "ScatterElements": ([DATA, ELEMENTS, random(2, 3)], {"axis": -1, "reduction": "add"}),
    "ScatterND": ([DATA, ROWS.reshape(4, 1), random(4, 19)], {"reduction": "max"}),
    "ReverseSequence": ([DATA, np.array([19, 0, 1, 7, 2])], {"batch_axis": 0, "time_axis": 1}),
}


@pytest.mark.parametrize("op", USES)
def test_an_index_out_of_range_names_the_node_and_the_value(op):
    inputs, attributes = USES[op]
    model, feeds = one_node(op, inputs, fed=3, dynamic=(0,), **attributes)
    compiled = check(model, feeds)
    before = compiled.run(feeds)["y0"]
    for value in (21, -21, 2**40, -(2**63)):
        indices = feeds["x1"].copy()
        indices.flat[-1] = value
        with pytest.raises(InputError, match=f'"node".*{value}'):
            compiled.run(feeds | {"x1": indices})
        assert_same(compiled.run(feeds)["y0"], before)


@pytest.mark.parametrize(
    ("op", "changed"),
    [
        ("Gather", {"x0": random(0, 19)}),
        ("GatherElements", {"x0": random(1, 19)}),
        ("ScatterElements", {"x2": random(2, 2)}),
        ("ScatterND", {"x2": random(4, 18)}),
        ("ScatterND", {"x1": ROWS.repeat(2, 0)}),
        ("ReverseSequence", {"x1": np.array([1, 2])}),
    ],
)
def test_sizes_that_disagree_are_refused_before_anything_is_read(op, changed):
    inputs, attributes = USES[op]
    model, feeds = one_node(op, inputs, fed=3, **attributes)
    with pytest.raises(InputError, match='"node"'):
        check(model, feeds).run(feeds | changed)


def test_a_constant_index_out_of_range_is_an_error_of_the_model():
    with pytest.raises(ModelError, match="index 5 is out of range"):
        check(one_node("Gather", [DATA, np.array([0, 5])], fed=0)[0])


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min", "mean"])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_scatters_combine_repeated_indices_and_leave_their_input_alone(reduction, dtype):
    rows = np.array([[1], [-1], [0]] if reduction == "none" else [[1], [-2], [1]])
    data = random(3, 11, dtype=dtype)
    inputs = [data.copy(), rows, random(3, 11, dtype=dtype, seed=1)]
    model, feeds = one_node("ScatterND", inputs, fed=3, opset=29, reduction=reduction)
    check(model, feeds, feeds | {"x1": rows[:0], "x2": data[:0]}, oracle=reference_outputs)
    assert_same(feeds["x0"], data)


def test_gather_nd_keeps_batches_apart():
    check(*one_node("GatherND", [random(2, 3, 9), np.array([[[2], [0]], [[-1], [1]]])], batch_dims=1))


@pytest.mark.parametrize("opset", [9, 11])
def test_one_hot_counts_from_the_end_only_since_opset_11(opset):
    inputs = [np.array([[0, 3, -1], [4, -5, 2]]), np.float32(4), np.array([-2, 7], np.float32)]
    hot = np.array([[0, 3, 3 if opset > 9 else 9], [9, 9, 2]])
    expected = np.where(hot[:, None] == np.arange(4)[:, None], 7, -2).astype(np.float32)
    check(*one_node("OneHot", inputs, fed=3, dynamic=(0,), axis=1, opset=opset), oracle=lambda *_: [expected])


@pytest.mark.parametrize(("mode", "starts"), [("linear", [0, 3]), ("circular", [4, 9])])
def test_a_cache_is_written_at_the_position_of_each_row(mode, starts):
    inputs = [random(2, 3, 5, 4), random(2, 3, 2, 4), np.array(starts)]
    check(*one_node("TensorScatter", inputs, fed=3, opset=24, mode=mode), oracle=reference_outputs)


POSITIONS = {
    "ReverseSequence": ([DATA, np.array([19, 0, 1, 7, 2])], 20, {"batch_axis": 0, "time_axis": 1}),
    "TensorScatter": ([random(2, 5, 4), random(2, 1, 4), np.array([0, 4])], 5, {"opset": 24}),
    "MaxUnpool": ([random(1, 1, 2), np.array([[[1, 2]]])], 4, {"kernel_shape": [2], "strides": [2]}),
    "RoiAlign": ([random(2, 1, 4, 4), np.float32([[0, 0, 2, 2]]), np.array([1])], 2, {"sampling_ratio": 1}),
    "RNN": ([random(3, 2, 4), random(1, 5, 4), random(1, 5, 5), None, np.int32([3, 1])], 4, {"hidden_size": 5}),
}


@pytest.mark.parametrize("op", POSITIONS)
def test_a_length_or_a_position_does_not_count_from_the_end(op):
    inputs, end, attributes = POSITIONS[op]
    model, feeds = one_node(op, inputs, fed=5, dynamic=False, **attributes)
    compiled = check(model, feeds, oracle=reference_outputs if op == "TensorScatter" else onnxruntime_outputs)
    name = f"x{len(inputs) - 1}"
    for value in (-1, end):
        with pytest.raises(InputError, match=f'"node": index {value} is out of range'):
            compiled.run(feeds | {name: np.full_like(feeds[name], value)})


def test_a_circular_cache_takes_no_negative_position():
    model, feeds = one_node("TensorScatter", POSITIONS["TensorScatter"][0], fed=3, opset=24, mode="circular")
    with pytest.raises(InputError, match="index -5 is out of range"):
        check(model).run(feeds | {"x2": np.array([0, -5])})


def test_a_constant_negative_length_is_an_error_of_the_model():
    with pytest.raises(ModelError, match="index -1 is out of range"):
        check(one_node("ReverseSequence", [random(3, 1), np.array([-1])], fed=0)[0])
