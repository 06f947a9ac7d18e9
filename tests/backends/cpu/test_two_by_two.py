"""Arm's matrix steps, where rows, steps or columns do not come in twos. Off Arm the instructions are spelled out."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from tests.backends.cpu import emulation
from tests.backends.cpu.harness import assert_computes, compiled, kinds
from tests.backends.cpu.test_compressed import extreme
from tests.backends.cpu.test_convolution import convolve
from tests.support import one_node, parse, random

pytestmark = pytest.mark.parametrize("isa", emulation.here("neonmatrix"), ids=lambda row: row.name)


def in_short_passes(isa, precision="fp32"):
    """With a cache this small, a pass of a full panel has at most 63 steps."""
    return replace(isa, cache=63 * 256, precision=precision)


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(float)


@pytest.mark.parametrize(("depth", "columns"), [(4, 1), (4 * 189, 45)])
def test_integer_products_are_exact(isa, depth, columns):
    w = extreme(depth, columns, dtype=np.int8)
    proto = parse(f"g (uint8[n,{depth}] x) => (y) {{ y = MatMulInteger(x, w) }}", w=w)
    model = compiled(proto, in_short_passes(isa))
    assert kinds(model) == ["ByteMatMul direct"]
    for rows in 0, 1, 2, 3, 4, 5, 6, 101:
        x = extreme(rows, depth, dtype=np.uint8)
        assert_computes(model, {"x": x}, x.astype(int) @ w.astype(int), tolerance=0, dtype=np.int32)


@pytest.mark.parametrize("channels", [4 * 5, 4 * 21])
def test_each_tap_of_a_convolution_may_end_on_an_odd_step(isa, channels):
    x, w = extreme(1, channels, 9, 11, dtype=np.uint8), extreme(16, channels, 3, 3, dtype=np.int8)
    window = {"strides": [2, 1], "pads": [1, 1, 0, 2]}
    proto = one_node("ConvInteger", [x, w, np.uint8(77)], dynamic=False, **window)[0]
    model = compiled(proto, in_short_passes(isa))
    assert "ByteConv direct" in kinds(model)
    assert_computes(model, {"x0": x}, convolve(x.astype(int) - 77, w, **window), tolerance=0, dtype=np.int32)


def test_bfloat16_products_keep_what_is_not_finite_in_its_row(isa):
    w = random(2 * 189 - 1, 45)
    model = compiled(parse(f"g (float[n,{len(w)}] x) => (y) {{ y = MatMul(x, w) }}", w=w), in_short_passes(isa, "bf16"))
    assert kinds(model) == ["MatMul bf16"]
    for rows in 1, 2, 3, 4, 5, 6, 101:
        x = random(rows, len(w))
        assert_computes(model, {"x": x}, rounded(x) @ rounded(w))
    before = model(x)
    x[0, 0], x[3, -1], x[100, -2] = np.nan, np.inf, -np.inf
    np.testing.assert_array_equal(np.delete(model(x), [0, 3, 100], 0), np.delete(before, [0, 3, 100], 0))
    np.testing.assert_array_equal(model(x)[[0, 3, 100]], np.float32([[np.nan], [np.inf], [-np.inf]]) * w[[0, -1, -2]])


def test_a_convolution_reads_bfloat16_where_it_lies(isa):
    x, first, second = random(1, 40, 9, 11), random(2 * 21, 40, 1, 1), random(48, 2 * 21, 3, 3)
    text = "g (float[1,40,9,11] x) => (y) { a = Conv(x, u)  b = Relu(a)  y = Conv<pads=[1,1,1,1]>(b, v) }"
    model = compiled(parse(text, u=first, v=second), in_short_passes(isa, "bf16"))
    assert kinds(model).count("Conv bf16") == 2
    between = np.maximum(convolve(rounded(x), rounded(first), pads=[0] * 4), 0)
    # A sum that lands near a half may round to either side.
    assert_computes(model, {"x": x}, convolve(rounded(between), rounded(second), pads=[1] * 4), tolerance=5e-4)
