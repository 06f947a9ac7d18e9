"""The forms in which quantized products and weights run."""

from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from tensmith.errors import ModelError
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import FLOAT32, INT32, UINT8, Array
from tensmith.graph.expr import Expr, bitcast, clamped_index, maximum, minimum, of_size
from tensmith.graph.nodes import Value, ancestors
from tensmith.graph.sizes import Size
from tensmith.ops.build import apply
from tensmith.ops.convolution import convolved
from tensmith.ops.products import matmul
from tensmith.ops.quantization import WHOLE
from tensmith.ops.registry import OPERATORS, Kind, elementwise, operator
from tensmith.ops.tensor import Tensor, replaced
from tensmith.ops.window import Geometry


def _widened(x: Tensor) -> Tensor:
    return replace(x, dtype=INT32, at=lambda *i: x[i].to(INT32))


@operator("ByteMatMul", Kind.REDUCTION, flops=OPERATORS["MatMul"].flops)
def byte_matmul(a: Tensor, b: Tensor) -> Tensor:
    """uint8 times a constant int8 matrix, whose depth is a multiple of 4, summed exactly in int32."""
    return matmul(_widened(a), _widened(b))


@operator("ByteConv", Kind.REDUCTION, flops=OPERATORS["Conv"].flops)
def byte_conv(x: Tensor, w: Tensor, *, group: int, fill: int, **geometry: Unpack[Geometry]) -> Tensor:
    """Likewise, with `fill` in the padding. A group has a multiple of 4 channels, or it is depthwise."""
    return convolved(_widened(x), _widened(w), group, geometry, fill)


@operator("UnpackWeights", Kind.MOVEMENT)
def unpack(
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor,
    table: Tensor | None = None,
    *,
    axis: int,
    length: Size,
    bits: int,
    blocks: tuple[int, ...],
    may_round: bool = False,
) -> Tensor:
    """Floats that stay compressed, and are expanded by whichever kernel reads them: (code - zero) * scale.

    A byte holds codes that follow each other along `axis`, the first in its lowest bits. With a `table`, they are
    places in it. A scale and a zero point serve a block of elements. With `may_round`, what is multiplied by these
    weights may first be rounded to int8, block by block.
    """
    shape, per_byte = replaced(codes.shape, axis, length), 8 // bits
    facts.require(sizes.at_least(codes.shape[axis] * per_byte, length), "it has fewer than {} codes", length)
    for x in scales, zeros:
        if x.rank != codes.rank:
            raise ModelError(f"weights of rank {codes.rank} cannot have scales or zero points of rank {x.rank}")
        for own, needed in zip(x.shape, map(sizes.ceildiv, shape, blocks), strict=True):
            if own != 1:
                facts.same(own, needed, "the numbers of scales and of blocks")

    def at(*i: Size) -> Expr:
        code = codes[replaced(i, axis, i[axis] // per_byte)].to(INT32)
        if bits < 8:
            code = code >> of_size(i[axis] % per_byte * bits, INT32) & (1 << bits) - 1
        scale, zero = (
            x[(0 if n == 1 else place // block for place, n, block in zip(i, x.shape, blocks, strict=True))]
            for x in (scales, zeros)
        )
        number = table[clamped_index(code, table.shape[0])] if table else code.to(FLOAT32)
        return (number - zero.to(FLOAT32)) * scale

    return Tensor(shape, FLOAT32, at)


def unpacked(*operands: Value | None, **attrs: Any) -> Value:
    """UnpackWeights, which `apply` would fold."""
    present = list(filter(None, operands))
    (node,) = ancestors([apply("UnpackWeights", *(Value(v.type) for v in present), **attrs)])
    return node.copy(present).outputs[0]


def pack_codes(codes: Array, axis: int, bits: int) -> Array:
    """Numbers below 2**bits, as UnpackWeights reads them."""
    per_byte, last = 8 // bits, np.moveaxis(codes.astype(UINT8, copy=False), axis, -1)
    if per_byte == 1:
        return np.moveaxis(last, -1, axis)
    packed = last[..., ::per_byte].copy(order="K")
    for n in range(1, per_byte):
        field = last[..., n::per_byte]
        packed[..., : field.shape[-1]] |= field << n * bits
    return np.moveaxis(packed, -1, axis)


def unpack_codes(packed: Array, axis: int, length: int, bits: int) -> Array:
    last = np.moveaxis(packed, axis, -1)
    fields = last[..., None] >> np.arange(0, 8, bits, dtype=UINT8) & (1 << bits) - 1
    return np.asarray(np.moveaxis(fields.reshape(*last.shape[:-1], -1)[..., :length], -1, axis))


@elementwise("Requantize")
def requantize(x: Expr, *, inverse_scale: float, zero_point: int) -> Expr:
    """QuantizeLinear to uint8 for the epilogue of an integer product, where a division would take as long as it."""
    clamped = minimum(maximum(x * inverse_scale, -zero_point), 255 - zero_point)
    # An odd zero point would change where halves go, so it is added afterwards.
    shifted = clamped + WHOLE + zero_point if zero_point % 2 else clamped + (WHOLE + zero_point)
    return bitcast(shifted, INT32).to(UINT8)


# A product of the last two operands alone would be stored, by a kernel of its own. These stay in the epilogue.
@elementwise("LessProduct", mixed=True)
def less_product(sums: Expr, a: Expr, b: Expr) -> Expr:
    return sums - a.to(INT32) * b


@elementwise("TimesProduct")
def times_product(x: Expr, a: Expr, b: Expr) -> Expr:
    return x * (a * b)
