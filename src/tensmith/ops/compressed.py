"""The forms in which quantized products and weights run. They appear only once a graph is lowered."""

from dataclasses import replace
from typing import Unpack

from tensmith.graph.dtypes import FLOAT32, INT32, UINT8
from tensmith.graph.expr import Expr, bitcast, maximum, minimum, of_size
from tensmith.graph.sizes import Size
from tensmith.ops.convolution import convolved
from tensmith.ops.products import matmul
from tensmith.ops.registry import OPERATORS, Kind, elementwise, operator
from tensmith.ops.tensor import Tensor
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
def unpack(codes: Tensor, scales: Tensor, zeros: Tensor, *, rows: int, bits: int, blocks: tuple[int, int]) -> Tensor:
    """A float matrix that stays compressed, and is expanded by whichever kernel reads it.

    With 4 bits, a byte holds two rows, the first in its low half. A scale and a zero point serve a block of elements.
    """

    def at(row: Size, column: Size) -> Expr:
        code = codes[row * bits // 8, column].to(INT32)
        if bits == 4:
            code = code >> of_size(row % 2 * 4, INT32) & 15
        scale, zero = (
            x[(0 if n == 1 else i // block for i, n, block in zip((row, column), x.shape, blocks, strict=True))]
            for x in (scales, zeros)
        )
        return (code - zero.to(INT32)).to(FLOAT32) * scale

    return Tensor((rows, codes.shape[1]), FLOAT32, at)


@elementwise("Requantize")
def requantize(x: Expr, *, inverse_scale: float, zero_point: int) -> Expr:
    """QuantizeLinear to uint8 for the epilogue of an integer product, where a division would take as long as it."""
    # Next to this number floats are whole, so the sum rounds, and its low byte is the result.
    magic = 1.5 * 2**23
    clamped = minimum(maximum(x * inverse_scale, -zero_point), 255 - zero_point)
    # An odd zero point would change where halves go, so it is added afterwards.
    shifted = clamped + magic + zero_point if zero_point % 2 else clamped + (magic + zero_point)
    return bitcast(shifted, INT32).to(UINT8)
