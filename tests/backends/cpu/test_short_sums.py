"""Sums that are held in 16 bits must be exact on both sides of every limit."""

import numpy as np
import pytest

from tensmith.backends.cpu.methods.short import ShortSums
from tests.backends.cpu.harness import RUNNABLE, assert_computes, compiled, kinds, prefer
from tests.backends.cpu.test_convolution import convolve
from tests.support import one_node, random

pytestmark = pytest.mark.parametrize("isa", [r for r in RUNNABLE if r.byte_step == "words"], ids=lambda row: row.name)


def bytes_about(centre, spread, *shape, dtype=np.uint8):
    return (centre + spread * random(*shape)).round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def assert_exact(model, a, w):
    assert_computes(model, {"x0": a}, a.astype(int) @ w.astype(int), tolerance=0, dtype=np.int32)


def product_with(w, isa):
    proto = one_node("MatMulInteger", [np.zeros((1, len(w)), np.uint8), w])[0]
    proto.graph.input[0].type.tensor_type.shape.dim[1].dim_value = len(w)
    return compiled(proto, isa)


@pytest.mark.parametrize(("depth", "columns", "mean"), [(384, 96, 0), (1100, 67, -50)])
def test_rows_of_every_spread_are_exact(isa, depth, columns, mean):
    w = bytes_about(mean, 40, depth, columns, dtype=np.int8)
    model = product_with(w, isa)
    assert kinds(model) == ["ByteMatMul short sums"]
    for rows, centre, spread in [(0, 0, 0), (1, 255, 0), (5, 0, 9), (7, 200, 20), (64, 128, 26), (401, 90, 300)]:
        assert_exact(model, bytes_about(centre, spread, rows, depth), w)


@pytest.mark.parametrize("size", [1, 16, 64, 127])
def test_rows_that_line_up_with_the_weights_are_exact(isa, monkeypatch, size):
    """They meet the bound of Cauchy and Schwarz, so a limit that was one too high would show."""
    prefer(monkeypatch, ShortSums())
    signs = np.resize([1, -1, 1, 1, -1, 1, -1, -1], 64)
    w = np.outer(signs, [size, -size]).astype(np.int8)
    assert_exact(product_with(w, isa), (128 + np.outer(np.arange(-127, 128).repeat(6), signs)).astype(np.uint8), w)


def test_one_large_pair_in_a_quiet_row_is_exact(isa, monkeypatch):
    prefer(monkeypatch, ShortSums())
    w = np.full((1024, 3), 127, np.int8)
    pairs = [(centre, a, b) for centre in (0, 128, 255) for a in range(0, 256, 3) for b in (centre, a, a + 1 & 255)]
    a = np.array([[centre] * 1022 + pair for centre, *pair in pairs], np.uint8).repeat(6, 0)
    assert_exact(product_with(w, isa), a, w)


@pytest.mark.parametrize(("group", "depth", "pads"), [(1, 3, [1, 1, 0, 2]), (2, 44, [1, 1, 0, 2]), (1, 12, [0] * 4)])
def test_convolutions(isa, monkeypatch, group, depth, pads):
    prefer(monkeypatch, ShortSums())
    x, w = bytes_about(77, 22, 2, group * depth, 9, 11), bytes_about(9, 40, 70, depth, 3, 3, dtype=np.int8)
    window = {"strides": [2, 1], "pads": pads, "group": group}
    model = compiled(one_node("ConvInteger", [x, w, np.uint8(77)], dynamic=False, **window)[0], isa)
    assert "ByteConv short sums" in kinds(model)
    assert_computes(model, {"x0": x}, convolve(x.astype(int) - 77, w, **window), tolerance=0, dtype=np.int32)
