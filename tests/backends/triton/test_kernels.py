import ml_dtypes
import numpy as np
import pytest

from benchmarks.gpu_check.checks import relative_error
from benchmarks.gpu_check.kernels import CASES, Case, normal, whole
from tensmith.runtime.device import table
from tensmith.runtime.device.vendors import TOLERANCES
from tests.backends.triton.harness import compiled, guarded_device, outputs
from tests.support import assert_same, one_node, onnxruntime_outputs, parse, reference_outputs


def assert_close(case, tolerance=2e-5, **settings):
    # ONNX Runtime's products of bytes saturate.
    oracle = reference_outputs if case.product == "int8" else onnxruntime_outputs
    (found,), (expected,) = outputs(case.model(), case.feeds, **settings), oracle(case.model(), case.feeds)
    assert found.dtype == expected.dtype
    return relative_error(found, expected, tolerance)


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_kernel_is_right_with_a_cards_tiles(name):
    assert_close(CASES[name])


@pytest.mark.parametrize("name", ["convolution", "attention", "int8 weights"])
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_half_precision_rounds_operands_but_sums_in_float32(name, precision):
    assert assert_close(CASES[name], TOLERANCES[precision] / 5, precision=precision, cores=1) > 2e-5


def test_a_card_without_tensor_cores_still_multiplies_bytes_exactly():
    assert_close(CASES["int8 matmul"], tensor_cores=False)


def test_only_what_products_touch_is_kept_in_16_bits():
    # The mean would overflow float16, and the positions would collide in it.
    nodes = """far = Mul(x, big)  n = InstanceNormalization(far, one, zero)  h = MatMul(n, w)  r = Relu(h)
               p = MatMul(r, w)  angles = MatMul(positions, rates)  s = Sin(angles)  y = Add(p, s)"""
    weights = {"big": np.float32(1e6), "one": np.ones(3, np.float32), "zero": np.zeros(3, np.float32)}
    weights |= {"w": normal(32, 32, scale=0.2), "rates": np.full((1, 32), 0.5, np.float32)}
    positions = np.arange(5001, 5007, dtype=np.float32).reshape(2, 3, 1)
    case = Case(nodes, {"x": normal(2, 3, 32) + 5, "positions": positions}, weights)
    assert_close(case, 2e-3, precision="fp16")
    sources = b"".join(compiled(case.model(), guarded_device("fp16")[0])._programs[0].objects)
    assert b".to(tl.float16)" in sources and b"tl.pointer_type(tl.float16)" in sources


@pytest.mark.parametrize("name", ["movement", "lookup", "softmax", "stem"])
def test_large_tensors_take_64_bit_indices_and_several_launches(name, monkeypatch):
    monkeypatch.setattr(table, "NARROW_INDICES", 0)
    assert_close(CASES[name], grid=3)


def test_an_index_that_would_overflow_32_bits_is_noticed():
    model, _ = one_node("Range", [np.int64(0), np.int64(1), np.int64(1)], fed=3)
    feeds = {f"x{n}": np.array(value) for n, value in enumerate((2**31 - 2, 2**34, 2**31 - 5))}
    assert_same(outputs(model, feeds)[0], np.arange(*feeds.values()))


SPECIAL = np.array([0, -0.0, 1, -1, 0.5, 2.5, -3.5, 1e-30, 100, np.inf, -np.inf, np.nan], np.float32)


@pytest.mark.parametrize("op", ["Neg", "Relu", "Round", "Sqrt", "Log", "Tanh", "Softplus", "Asin", "Sign"])
def test_special_values_keep_their_meaning(op):
    model, feeds = one_node(op, [SPECIAL])
    (found,) = outputs(model, feeds)
    with np.errstate(all="ignore"):
        assert_same(found, reference_outputs(model, feeds)[0])
    assert op != "Neg" or np.signbit(found[:2]).tolist() == [True, False]


@pytest.mark.parametrize(("op", "oracle"), [("ReduceMax", np.max), ("ReduceMin", np.min), ("ReduceProd", np.prod)])
def test_a_reduction_passes_nan_on(op, oracle):
    x = normal(3, 70)
    x[1, 69], x[2, :2] = np.nan, (np.inf, -np.inf)
    assert_same(outputs(*one_node(op, [x, [1]], keepdims=0))[0], oracle(x, 1))


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int64])
def test_integers_divide_toward_zero_and_survive_a_zero(dtype):
    a, b = (np.array(each).astype(dtype) for each in ([7, -7, 7, 5, -128, 0], [2, 2, -2, 0, -1, 3]))
    expected = np.where(b == 0, 0, np.trunc(a / np.where(b == 0, 1, b))).astype(np.int64).astype(dtype)
    assert_same(outputs(*one_node("Div", [a, b], fed=2))[0], expected)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64, bool])
def test_every_type_goes_in_and_comes_out(dtype):
    x = normal(5, 3).astype(dtype) if dtype is not bool else normal(5, 3) > 0
    assert_same(outputs(*one_node("Pad", [x, [1, 0, 0, 2]]))[0], np.pad(x, [(1, 0), (0, 2)]), 0, 0)


def test_scatters_to_one_place_happen_in_order():
    inputs = [normal(4, 5), whole(0, 4, 9, 5), normal(9, 5)]
    for reduction in ("none", "add"):
        model, feeds = one_node("ScatterElements", inputs, fed=3, reduction=reduction)
        assert_same(outputs(model, feeds)[0], onnxruntime_outputs(model, feeds)[0])


@pytest.mark.parametrize(("depth", "keys"), [(24, 37), (136, 5)])
def test_attention_shares_keys_among_heads_and_zeroes_a_row_with_none(depth, keys):
    mask = normal(19, keys) > -0.5
    mask[3] = False
    inputs = [normal(1, 4, 19, depth), normal(1, 2, keys, depth), normal(1, 2, keys, 8), mask]
    model, feeds = one_node("Attention", inputs, fed=4, dynamic=False, opset=23)
    with np.errstate(all="ignore"):
        assert_same(outputs(model, feeds)[0], np.nan_to_num(reference_outputs(model, feeds)[0]))


def test_grouped_dilated_convolution_with_weights_given_at_run_time():
    inputs = [normal(2, 34, 9), normal(10, 17, 3)]
    model, feeds = one_node("Conv", inputs, fed=2, dynamic=(0,), group=2, dilations=[2], pads=[3, 0])
    assert_same(outputs(model, feeds)[0], onnxruntime_outputs(model, feeds)[0])


def test_empty_tensors_give_empty_sums():
    model = parse("g (float[a, b] x, float[b, c] w) => (y, s) { y = MatMul(x, w)  s = ReduceL1 <axes = [1]> (x) }")
    product, sums = outputs(model, {"x": normal(3, 0), "w": normal(0, 2)})
    assert_same(product, np.zeros((3, 2), np.float32))
    assert_same(sums, np.zeros((3, 1), np.float32))
