"""How quantized tensors and layers are spelled, in standard operators that other runtimes also fuse."""

from typing import Any

import numpy as np

from tensmith.graph.dtypes import FLOAT16, FLOAT32, INT32, UINT8, Array, DType
from tensmith.graph.nodes import Node, Type, Value, constant
from tensmith.ops.build import apply, cast, current_origin, reshape
from tensmith.tools.compress.layers import Layer, vector_or_none
from tensmith.tools.compress.rounding import Quantized
from tensmith.tools.compress.rows import RowForm
from tensmith.tools.compress.statistics import Grid

# Keeps the scale of a row of zeros finite.
_LEAST_PEAK = 1e-30


def unfolded(op: str, kind: Type, *operands: Value, **attrs: Any) -> Value:
    """`apply` would compute a node whose operands are constants, and the file would hold floats again."""
    return Node(op, operands, attrs, [kind], (current_origin(),)).outputs[0]


def _unfolded(op: str, dtype: DType, *operands: Value, **attrs: Any) -> Value:
    return unfolded(op, Type(dtype, operands[0].shape), *operands, **attrs)


def scales_of(scales: Array) -> Value:
    """Those in float16 stay so in the file. A runtime widens them as it loads it."""
    if scales.dtype != FLOAT16:
        return constant(scales, FLOAT32)
    return _unfolded("Cast", FLOAT32, constant(scales), to=FLOAT32, stated=True)


def dequantized(stored: Quantized) -> Value:
    operands = [constant(stored.integers), scales_of(stored.scales)]
    if stored.block:
        return _unfolded("DequantizeLinear", FLOAT32, *operands, axis=stored.axis, block_size=stored.block)
    zero_point = constant(np.zeros(np.shape(stored.scales), stored.integers.dtype))
    return _unfolded("DequantizeLinear", FLOAT32, *operands, zero_point, axis=stored.axis)


def on_grid(x: Value, grid: Grid) -> Value:
    scale, zero_point = constant(grid.scale, FLOAT32), constant(grid.zero_point, grid.dtype)
    integers = _unfolded("QuantizeLinear", grid.dtype, x, scale, zero_point)
    return _unfolded("DequantizeLinear", FLOAT32, integers, scale, zero_point)


def static_product(layer: Layer, x: Value, grid: Grid, stored: Quantized) -> Value:
    """`x` is on `grid`. The bias is in the units of the integer sums, which is how runtimes want it."""
    bias = None
    if stored.bias is not None and stored.bias.any():
        unit = np.float32(grid.scale) * stored.scales
        bias = dequantized(Quantized(np.rint(stored.bias / unit).clip(-(2**30), 2**30).astype(INT32), unit))
    return layer.applied(x, dequantized(stored), bias)


def in_form(x: Value, form: RowForm) -> Value:
    x = x if form.shift is None else apply("Sub", x, constant(form.shift))
    return x if form.gains is None else apply("Mul", x, constant(1 / form.gains))


def quantized_rows(x: Value) -> tuple[Value, Value]:
    """Bytes about 128, and a scale for each row. Unsigned ones are what x86 multiplies quickly."""
    peak = apply("Max", apply("ReduceMax", apply("Abs", x), axes=(x.rank - 1,), keepdims=1), _LEAST_PEAK)
    scaled = apply("Mul", x, apply("Div", 127, peak))
    return _unfolded("QuantizeLinear", UINT8, scaled, constant(1, FLOAT32), constant(128, UINT8)), peak


def dynamic_product(layer: Layer, rows: tuple[Value, Value], stored: Quantized) -> Value:
    integers, peak = rows
    operands = integers, constant(stored.integers), constant(128, UINT8)
    sums = unfolded("MatMulInteger", Type(INT32, layer.output.shape), *operands)
    y = apply("Mul", apply("Mul", cast(sums, FLOAT32), constant(stored.scales / 127, FLOAT32)), peak)
    return layer.plus(y, vector_or_none(stored.bias))


def looked_up(stored: Quantized, indices: Value) -> Value:
    """Rows of an int8 table. They are picked first: ONNX Runtime would expand the whole table on every call."""
    rows = cast(apply("Gather", constant(stored.integers), indices, axis=0), FLOAT32)
    scales = constant(stored.scales, FLOAT32)
    if scales.rank and stored.axis == 0:
        scales = apply("Gather", reshape(scales, *scales.shape, *[1] * (stored.integers.ndim - 1)), indices, axis=0)
    return apply("Mul", rows, scales)
