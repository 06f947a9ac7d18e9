import numpy as np
import pytest

from tensmith.errors import ModelError
from tests.support import check, one_node, random, reference_outputs


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 5, 7), (2, 3, 11, 7)]),
        ("ij,jk", [(3, 1), (4, 5)]),
        ("Ba,aA", [(3, 4), (4, 5)]),
        ("...ij, ...j -> ...i", [(2, 1, 3, 4), (5, 4)]),
        ("abc,cd,dbe->ea", [(2, 3, 4), (4, 5), (5, 3, 7)]),
        ("i,j->ji", [(3,), (9,)]),
        ("iji->j", [(3, 4, 3)]),
        ("iii,i", [(3, 3, 3), (3,)]),
        ("ij,->i", [(3, 4), ()]),
        ("ij,jk->ik", [(3, 0), (0, 2)]),
    ],
)
def test_einsum_matches_numpy(equation, shapes):
    operands = [random(*shape, seed=place) for place, shape in enumerate(shapes)]
    model, feeds = one_node("Einsum", operands, fed=3, equation=equation)
    check(model, feeds, oracle=lambda *_: [np.einsum(equation, *operands)])


@pytest.mark.parametrize("equation", ["ij,jk", "ijk->i", "ij->ii", "ij->k", "i1->i", "i..j"])
def test_a_malformed_equation_is_quoted(equation):
    with pytest.raises(ModelError, match=f'"{equation}"'):
        check(one_node("Einsum", [random(2, 3)], equation=equation)[0])


def full_range(*shape, dtype):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).choice([limits.min, limits.max, limits.max - 1, 3], shape).astype(dtype)


@pytest.mark.parametrize("dynamic", [False, True])
def test_integer_products_are_exact_beyond_float_precision(dynamic):
    a, b = full_range(3, 1500, dtype=np.uint8), full_range(1500, 19, dtype=np.int8)
    a[0], b[:, 0], rows, columns = 255, -128, np.uint8([0, 9, 255]), full_range(19, dtype=np.int8)
    expected = (a.astype(int) - rows[:, None]) @ (b.astype(int) - columns)
    assert abs(expected).max() > 2**24
    model, feeds = one_node("MatMulInteger", [a, b, rows, columns], fed=1 + dynamic, dynamic=dynamic)
    check(model, feeds, oracle=lambda *_: [expected.astype(np.int32)])


@pytest.mark.parametrize("group", [1, 2])
def test_integer_convolution_pads_with_the_zero_point(group):
    x, w = full_range(2, 64, 5, 6, dtype=np.uint8), full_range(6, 64 // group, 3, 3, dtype=np.uint8)
    window = {"pads": [1, 0, 1, 2], "strides": [1, 2], "group": group}
    check(*one_node("ConvInteger", [x, w, np.uint8(7), np.uint8(200)], **window))


def test_quantized_convolution_has_a_scale_for_each_filter():
    x, w = full_range(1, 3, 6, 5, dtype=np.uint8), random(4, 3, 2, 2, dtype=np.int8)
    filters = [w, np.float32([0.01, 0.02, 0.03, 0.5]), np.zeros(4, np.int8)]
    inputs = [x, np.float32(0.11), np.uint8(120), *filters, np.float32(0.07), np.uint8(99), np.int32([5, -900, 0, 70])]
    check(*one_node("QLinearConv", inputs, pads=[1, 1, 0, 0]))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16])
@pytest.mark.parametrize(
    ("shape", "attributes"), [((), {}), ((3,), {"axis": 0}), ((3, 4), {"axis": 1, "block_size": 3})]
)
def test_quantizing_and_back_per_tensor_axis_or_block(dtype, shape, attributes):
    scale, zero = np.float32(0.5) ** random(*shape, dtype=np.uint8), random(*shape, dtype=dtype)
    x = (random(3, 11) * 40).round() / 4
    check(*one_node("QuantizeLinear", [x, scale.astype(np.float32), zero], **attributes), oracle=reference_outputs)
    inputs = [full_range(3, 11, dtype=dtype), scale.astype(np.float32), zero]
    check(*one_node("DequantizeLinear", inputs, **attributes), oracle=reference_outputs)


def test_dynamic_quantization_always_covers_zero():
    model, feeds = one_node("DynamicQuantizeLinear", [random(3, 19)], outputs=3)
    check(model, feeds, *({"x0": x} for x in (1 + abs(random(2, 5)), -abs(random(1, 9)), 0 * random(2, 2))))


def test_the_first_zero_point_may_be_left_out():
    a, b = full_range(3, 9, dtype=np.uint8), full_range(9, dtype=np.uint8)
    check(*one_node("MatMulInteger", [a, b, None, np.uint8(77)]), oracle=reference_outputs)


@pytest.mark.parametrize("shape", [(4,), (2, 4, 3)])
def test_gemm_keeps_the_leading_axes_since_opset_29(shape):
    inputs = [random(*shape), random(5, 4), random(5)]
    check(*one_node("Gemm", inputs, opset=29, transA=1, transB=1, alpha=0.5), oracle=reference_outputs)
