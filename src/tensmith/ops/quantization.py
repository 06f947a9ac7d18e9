"""Linear quantization, and the products of quantized tensors. Integer sums are exact: nothing saturates on the way."""

import itertools
from typing import Any, Unpack

import numpy as np

from tensmith.errors import ModelError
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import FLOAT32, FLOAT64, FLOATS, INT8, INT32, INTEGERS, UINT8, DType, highest, lowest
from tensmith.graph.expr import Expr, bitcast, maximum, minimum, of_size, reduce, where
from tensmith.graph.nodes import Value, constant
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.build import apply, as_column, cast, narrow, per_channel, reshape, transpose
from tensmith.ops.registry import Kind, composite, elementwise, operator
from tensmith.ops.tensor import NotNative, Tensor, replaced, resolve_axis
from tensmith.ops.transposed import with_bias
from tensmith.ops.window import Geometry, Window

# Every integer up to this is a float32.
EXACT_IN_FLOAT32 = 2**24
# Next to this number floats are whole, so a sum with it rounds, and its low byte is the result.
WHOLE = 1.5 * 2**23
# Elements that are worth a reduction of their own.
_LONG_ROW = 32


def saturated(rounded: Value, dtype: DType) -> Value:
    """Whole floats as the nearest value of an integer type."""
    wide = cast(rounded, FLOAT32 if dtype.itemsize <= 2 else FLOAT64)
    return cast(apply("Clip", wide, float(lowest(dtype)), float(highest(dtype))), dtype)


def _spread(parameter: Value, x: Value, axis: int, block_size: int) -> Value:
    """A scale or zero point, shaped to broadcast against `x`."""
    if not block_size and sizes.product(parameter.shape) == 1:
        return reshape(parameter)
    axis = resolve_axis(axis if x.rank > 1 else 0, x.rank) if x.rank else 0
    if not block_size:
        return per_channel(parameter, x.rank, axis) if x.rank else reshape(parameter)
    if parameter.rank != x.rank or block_size < 0:
        raise ModelError(
            f"a tensor of rank {x.rank} has no blocks of {block_size} with scales of rank {parameter.rank}"
        )
    blocks = sizes.ceildiv(x.shape[axis], block_size)
    facts.same(parameter.shape[axis], blocks, "the numbers of scales and of blocks")
    repeated = apply("Repeat", parameter, repeats=replaced((1,) * x.rank, axis, block_size))
    return narrow(repeated, axis, 0, x.shape[axis])


def _shifted_into(scaled: Value, zero_point: Value | None, dtype: DType) -> Value:
    """The zero point is added after rounding. The other way round, an odd one would change where halves go."""
    rounded = cast(apply("Round", scaled), FLOAT32)
    return saturated(rounded if zero_point is None else apply("Add", rounded, cast(zero_point, FLOAT32)), dtype)


@composite("QuantizeLinear")
def quantize(
    x: Value,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = y_zero_point.dtype if y_zero_point else UINT8 if output_dtype is None else output_dtype
    if dtype not in INTEGERS or precision > 1:
        raise NotNative(f"generated code does not quantize to {dtype} in this precision")
    wide = y_scale.dtype if y_scale.dtype in FLOATS and not precision else FLOAT32
    scaled = apply("Div", cast(x, wide), _spread(cast(y_scale, wide), x, axis, block_size))
    return _shifted_into(scaled, y_zero_point and _spread(y_zero_point, x, axis, block_size), dtype)


# Quantized weights are not folded into floats, so that they can be run and written back as they are.
@composite("DequantizeLinear", unfolded=lambda x, *others: x if x.rank > 1 else None)
def dequantize(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Value:
    exact = centred(x, x_zero_point and _spread(x_zero_point, x, axis, block_size), FLOAT32)
    y = apply("Mul", exact, _spread(cast(x_scale, FLOAT32), x, axis, block_size))
    return cast(y, x_scale.dtype if output_dtype is None else output_dtype)


@operator("Reaches", Kind.REDUCTION)
def reaches(x: Tensor, *, axis: int) -> Tensor:
    """How far the rows along `axis` reach below 0, and above it, along a new first axis."""

    def at(side: Size, *i: Size) -> Expr:
        below, above = (
            reduce(kind, (x.shape[axis],), lambda r: x[(*i[:axis], r, *i[axis:])]) for kind in ("min", "max")
        )
        return where(of_size(side).equals(0), -below, above)

    return Tensor((2, *replaced(x.shape, axis)), x.dtype, at)


@elementwise("QuantizeToByte", mixed=True)
def quantize_to_byte(x: Expr, scale: Expr, zero_point: Expr) -> Expr:
    """QuantizeLinear to uint8."""
    shifted = x / scale + WHOLE + zero_point.to(FLOAT32)
    return bitcast(minimum(maximum(shifted, WHOLE), WHOLE + 255), INT32).to(UINT8)


@composite("DynamicQuantizeLinear")
def quantize_dynamically(x: Value) -> tuple[Value, Value, Value]:
    """The range is found row by row first, since the threads can share that."""
    x = cast(x, FLOAT32)
    rows = x if x.rank else reshape(x, 1)
    long = [axis for axis, n in enumerate(rows.shape) if isinstance(n, int) and n >= _LONG_ROW]
    each = apply("Reaches", rows, axis=max(long, default=rows.rank - 1))
    both = apply("ReduceMax", each, axes=tuple(range(1, each.rank)), keepdims=0) if each.rank > 1 else each
    both = apply("Max", both, 0)
    below, above = (reshape(narrow(both, 0, side, 1)) for side in (0, 1))
    span = apply("Add", above, below)
    scale = apply("Where", apply("Equal", span, 0), 1, apply("Div", span, 255))
    zero_point = apply("QuantizeToByte", below, scale, constant(0, UINT8))
    return apply("QuantizeToByte", x, scale, zero_point), scale, zero_point


def centred(x: Value, zero_point: Value | None, dtype: DType) -> Value:
    return cast(x, dtype) if zero_point is None else apply("Sub", cast(x, dtype), cast(zero_point, dtype))


def _exact_product(a: Value, b: Value) -> Value:
    """The int32 product of float32 matrices of differences of bytes.

    The float kernel is exact while no sum passes 2**24, so it runs on stretches of the inner axis that short.
    """
    depth = facts.same(a.shape[-1], b.shape[-2], "the inner sizes of a matrix product")
    if not isinstance(depth, int) or depth == 0:
        return apply("MatMul", cast(a, INT32), cast(b, INT32))
    largest = [255 if x.array is None else int(np.abs(x.array).max(initial=1)) for x in (a, b)]
    parts = -(-depth // (EXACT_IN_FLOAT32 // (largest[0] * largest[1])))
    cuts = [depth * part // parts for part in range(parts + 1)]
    products = (
        cast(apply("MatMul", narrow(a, -1, start, end - start), narrow(b, -2, start, end - start)), INT32)
        for start, end in itertools.pairwise(cuts)
    )
    return apply("Sum", *products)


def require_bytes(*operands: Value) -> None:
    if any(x.dtype not in (INT8, UINT8) for x in operands):
        raise ModelError(f"it takes 8-bit integers, not {' and '.join(str(x.dtype) for x in operands)}")


@composite("MatMulInteger")
def matmul_integer(a: Value, b: Value, a_zero_point: Value | None = None, b_zero_point: Value | None = None) -> Value:
    """Both operands have rank 2 or more."""
    require_bytes(a, b)
    left = centred(a, a_zero_point and as_column(a_zero_point), FLOAT32)
    return _exact_product(left, centred(b, b_zero_point, FLOAT32))


def _requantized(sums: Value, scales: tuple[Value, Value, Value], zero_point: Value) -> Value:
    left, right, result = (cast(scale, FLOAT32) for scale in scales)
    factor = apply("Div", apply("Mul", left, right), result)
    scaled = apply("Mul", cast(sums, FLOAT32), factor)
    if sizes.product(zero_point.shape) == 1:  # In this form, lowering knows it.
        return apply("QuantizeLinear", scaled, constant(1, FLOAT32), reshape(zero_point))
    return _shifted_into(scaled, zero_point, zero_point.dtype)


@composite("QLinearMatMul")
def quantized_matmul(
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
) -> Value:
    sums = apply("MatMulInteger", a, b, a_zero_point, b_zero_point)
    return _requantized(sums, (as_column(a_scale), b_scale, as_column(y_scale)), as_column(y_zero_point))


@operator("Patches", Kind.MAPPED)
def patches(x: Tensor, *, kernel: Shape, **geometry: Unpack[Geometry]) -> Tensor:
    """What each window sees, as (batch, *positions, *kernel, channels)."""
    window, axes = Window(kernel, **geometry), len(kernel)
    shape = (x.shape[0], *window.output(x.shape[2:]), *kernel, x.shape[1])
    return Tensor(shape, x.dtype, lambda n, *i: window.read(x, (n, i[-1]), i[:axes], i[axes:-1], 0).to(x.dtype))


@composite("ConvInteger")
def conv_integer(
    x: Value,
    w: Value,
    x_zero_point: Value | None = None,
    w_zero_point: Value | None = None,
    *,
    group: int = 1,
    **geometry: Unpack[Geometry],
) -> Value:
    """A matrix product rather than a float convolution, which may take shortcuts that round."""
    require_bytes(x, w)
    dtype = FLOAT32 if group == 1 else INT32
    x = centred(x, x_zero_point and reshape(x_zero_point), dtype)
    w = centred(w, w_zero_point and per_channel(w_zero_point, w.rank, 0), dtype)
    if group != 1:
        return apply("Conv", x, w, group=group, **geometry)
    seen, depth = apply("Patches", x, kernel=w.shape[2:], **geometry), sizes.product(w.shape[1:])
    facts.same(x.shape[1], w.shape[1], "the numbers of channels in the input and the filters")
    outer = seen.shape[: x.rank - 1]
    filters = reshape(transpose(w, *range(2, w.rank), 1, 0), depth, w.shape[0])
    sums = reshape(_exact_product(reshape(seen, sizes.product(outer), depth), filters), *outer, w.shape[0])
    return transpose(sums, 0, x.rank - 1, *range(1, x.rank - 1))


@composite("QLinearConv")
def quantized_conv(
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    w: Value,
    w_scale: Value,
    w_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    bias: Value | None = None,
    **window: Any,
) -> Value:
    sums = with_bias(apply("ConvInteger", x, w, x_zero_point, w_zero_point, **window), bias)
    scales = (reshape(x_scale), per_channel(w_scale, x.rank), reshape(y_scale))
    return _requantized(sums, scales, reshape(y_zero_point))
