"""How quantized tensors and layers are spelled, in standard operators that other runtimes also fuse."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensmith.graph.dtypes import FLOAT32, INT32, UINT8, DType
from tensmith.graph.nodes import Node, Type, Value, constant
from tensmith.ops.build import apply, cast, current_origin, reshape
from tensmith.tools.compress.layers import Layer, vector_or_none
from tensmith.tools.compress.rounding import Packed
from tensmith.tools.compress.statistics import Grid

# Keeps the scale of a row of zeros finite.
_LEAST_PEAK = 1e-30


def _unfolded(op: str, dtype: DType, *operands: Value, **attrs: Any) -> Value:
    """`apply` would compute a node whose operands are constants, and the file would hold floats again."""
    return Node(op, operands, attrs, [Type(dtype, operands[0].shape)], (current_origin(),)).outputs[0]


def dequantized(packed: Packed) -> Value:
    operands = [constant(packed.integers), constant(packed.scales, FLOAT32)]
    if packed.block:
        return _unfolded("DequantizeLinear", FLOAT32, *operands, axis=packed.axis, block_size=packed.block)
    zero_point = constant(np.zeros(np.shape(packed.scales), packed.integers.dtype))
    return _unfolded("DequantizeLinear", FLOAT32, *operands, zero_point, axis=packed.axis)


def on_grid(x: Value, grid: Grid) -> Value:
    scale, zero_point = constant(grid.scale, FLOAT32), constant(grid.zero_point, grid.dtype)
    integers = _unfolded("QuantizeLinear", grid.dtype, x, scale, zero_point)
    return _unfolded("DequantizeLinear", FLOAT32, integers, scale, zero_point)


def static_product(layer: Layer, x: Value, grid: Grid, packed: Packed) -> Value:
    """`x` is on `grid`. The bias is in the units of the integer sums, which is how runtimes want it."""
    bias = None
    if packed.bias is not None and packed.bias.any():
        unit = np.float32(grid.scale) * packed.scales
        bias = dequantized(Packed(np.rint(packed.bias / unit).clip(-(2**30), 2**30).astype(INT32), unit))
    return layer.product(x, dequantized(packed), bias)


def quantized_rows(x: Value) -> tuple[Value, Value]:
    """Bytes about 128, and a scale for each row. Unsigned ones are what x86 multiplies quickly."""
    peak = apply("Max", apply("ReduceMax", apply("Abs", x), axes=(x.rank - 1,), keepdims=1), _LEAST_PEAK)
    scaled = apply("Mul", x, apply("Div", 127, peak))
    return _unfolded("QuantizeLinear", UINT8, scaled, constant(1, FLOAT32), constant(128, UINT8)), peak


def dynamic_product(layer: Layer, rows: tuple[Value, Value], packed: Packed) -> Value:
    integers, peak = rows
    operands = integers, constant(packed.integers), constant(128, UINT8)
    sums = Node("MatMulInteger", operands, {}, [Type(INT32, layer.output.shape)], (current_origin(),)).outputs[0]
    y = apply("Mul", apply("Mul", cast(sums, FLOAT32), constant(packed.scales / 127, FLOAT32)), peak)
    return layer.plus(y, float_bias(packed))


def float_bias(packed: Packed) -> Value | None:
    return None if packed.bias is None else vector_or_none(packed.bias)


def looked_up(packed: Packed, indices: Value) -> Value:
    """Rows of an int8 table. They are picked first: ONNX Runtime would expand the whole table on every call."""
    rows = cast(apply("Gather", constant(packed.integers), indices, axis=0), FLOAT32)
    scales = constant(packed.scales, FLOAT32)
    if scales.rank and packed.axis == 0:
        scales = apply("Gather", reshape(scales, *scales.shape, *[1] * (packed.integers.ndim - 1)), indices, axis=0)
    return apply("Mul", rows, scales)
