"""A layer's operands as the kernels read them. MatMul and convolution differ only in how rows are found."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.language import Register
from tensmith.backends.cpu.methods.layer import FEW_CHANNELS, Layer, stacked_axes
from tensmith.backends.cpu.microkernels import Microkernel
from tensmith.backends.cpu.operands import Preparation
from tensmith.backends.cpu.panels import Panels
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32, DType
from tensmith.graph.expr import Expr
from tensmith.graph.nodes import constant
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.movement import pad
from tensmith.ops.tensor import follow, placeholder
from tensmith.ops.window import Window
from tensmith.schedule.storage import Buffer, Store, View, as_view, channels_last, plain_weight
from tensmith.schedule.work import Tuned


@dataclass(frozen=True)
class Product:
    """For each position of `stack` and of `rows`: the sum over `taps` and `depth` of a row times a matrix."""

    work: Tuned
    layer: Layer
    microkernel: Microkernel
    x: View
    window: Window  # Over `x`, which may be a padded copy.
    stack: Shape
    rows: Shape
    taps: Shape
    row_start: Callable[[Shape, Shape, Shape], tuple[Size, Size]]  # Offset in `x`, and whether it is real or padding.
    store: Callable[[Shape, Shape, Size], Store]
    matrix: Callable[[Shape], Size]  # The number of the one that belongs to a position of the stack.
    element: Callable[[Shape, Size, Size], Expr]  # Of a right side that is not constant, by stack, step and column.

    @property
    def depth(self) -> Size:
        """In lanes."""
        return self.layer.depth // self.layer.pieces // self.microkernel.step.per_lane

    @property
    def panels(self) -> Panels:
        return self.microkernel.panels(self.layer.columns)

    @property
    def fill(self) -> int:
        """What the padding holds."""
        return int(self.work.node.attrs.get("fill", 0))


def product_of(work: Tuned, layer: Layer, before: Preparation) -> Product:
    return (_convolution if layer.window.kernel else _matmul)(work, layer, before)


def _matmul(work: Tuned, layer: Layer, before: Preparation) -> Product:
    (a, b), (*batch, height, _) = work.operands, work.out.shape
    assert a and b
    left, right = before.strided(a), b if layer.weights else before.right_side(b)
    stacked = stacked_axes(b.shape, len(work.out.shape))

    def row_start(stack: Shape, row: Shape, tap: Shape) -> tuple[Size, Size]:
        return left.offset((*follow(a.shape[:-2], tuple(batch), (*stack, *row[:-1])), row[-1], 0)), 1

    def place(stack: Shape) -> Shape:
        return follow(b.shape[:-2], tuple(batch), (*stack, *(0,) * (len(batch) - stacked)))

    return Product(
        work,
        layer,
        layer.microkernel(before.target.isa),
        left,
        layer.window,
        stack=tuple(batch[:stacked]),
        rows=(*batch[stacked:], height),
        taps=(),
        row_start=row_start,
        store=lambda stack, row, column: work.store(*stack, *row, column),
        matrix=lambda stack: sizes.flatten(place(stack), b.shape[:-2]),
        element=lambda stack, step, column: right[(*place(stack), step, column)],
    )


def copies_input(layer: Layer) -> bool:
    return cast(int, layer.channels) < FEW_CHANNELS and layer.groups == 1 and layer.window.kernel[-1] != 1


def joins_taps(work: Tuned, layer: Layer) -> bool:
    """See `Layer.joins_taps`."""
    x, window = work.operands[0], layer.window
    assert x
    if not window.kernel or window.kernel[-1] == 1:
        return False
    copied = copies_input(layer)
    if not copied and (window.starts[-1] != 0 or window.ends[-1] != 0):
        return False
    view = None if copied else as_view(x, 1)
    return (view.strides[-1] if view else x.shape[1]) * window.dilations[-1] == layer.channels


def _convolution(work: Tuned, layer: Layer, before: Preparation) -> Product:
    """Each output pixel is a row, and each tap points at an input pixel or at padding: nothing is copied."""
    (image, w), window, isa = work.operands, layer.window, before.target.isa
    assert image and w
    if copies_input(layer):
        fill = placeholder(constant(work.node.attrs.get("fill", 0), image.dtype))
        image = pad(image, fill, pads=(0, 0, *window.starts, 0, 0, *window.ends))
        window = replace(window, pads=(0,) * len(window.pads))
    x, right = before.strided(image, channels_last(image.rank)), w
    if not layer.is_constant:
        depthwise = layer.is_depthwise(isa)
        right = (
            before.strided(w, (*range(1, w.rank), 0)).tensor if depthwise else before.right_side(w, taps_first(w.rank))
        )

    def row_start(stack: Shape, row: Shape, tap: Shape) -> tuple[Size, Size]:
        source = window.source(row[1:], tap)
        return x.offset((row[0], stack[0] * layer.channels, *source)), window.covers(source, x.shape[2:])

    def element(stack: Shape, step: Size, column: Size) -> Expr:
        *tap, channel = sizes.unflatten(step, (*window.kernel, layer.channels))
        return right[(stack[0] * layer.columns + column, channel, *tap)]

    return Product(
        replace(work, operands=(image, right)),
        layer,
        layer.microkernel(isa),
        x,
        window,
        stack=(layer.groups,),
        rows=(layer.batch, *layer.extents),
        taps=(*window.kernel[:-1], 1) if layer.joins_taps else window.kernel,
        row_start=row_start,
        store=lambda stack, row, column: work.store(row[0], stack[0] * layer.columns + column, *row[1:]),
        matrix=lambda stack: stack[0],
        element=element,
    )


def taps_first(rank: int) -> tuple[int, ...]:
    """The order of a convolution's weights in which they are a matrix."""
    return (*range(2, rank), 1, 0)


def padding_row(length: Size, dtype: DType = FLOAT32, fill: int = 0) -> Buffer:
    """What a window reads in the padding."""
    return plain_weight(np.full(cast(int, length), fill, dtype))


def row_or_padding(k: Emitter, source: Buffer, offset: Size, real: Size, padding: Buffer | None) -> Register:
    address = (k.pointer(source) + k.size(offset)).address
    return address if padding is None or real == 1 else k.holds(real).choose(address, k.pointer(padding).address)
