"""Buffers, and strided views of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from tensmith.graph import expr, sizes
from tensmith.graph.dtypes import Array, DType
from tensmith.graph.expr import Expr
from tensmith.graph.nodes import Value
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.tensor import Tensor, loop_variables, placeholder, replaced
from tensmith.schedule.weights import Constant, Weight

Order = tuple[int, ...]  # Axes, from the slowest in memory to the fastest.


@dataclass(frozen=True, eq=False)
class Buffer:
    """Contiguous memory. A weight has `contents`, and is part of the program."""

    dtype: DType
    shape: Shape
    contents: Weight | None = field(default=None, repr=False)
    inside: tuple[Buffer, Size] | None = None  # The buffer whose array it lies in, and at which byte.

    @property
    def bytes(self) -> Size:
        return sizes.product(self.shape) * self.dtype.itemsize


def plain_weight(array: Array, dtype: DType | None = None) -> Buffer:
    """The array as it is, row-major."""
    return Buffer(array.dtype if dtype is None else dtype, array.shape, Weight(Constant(array)))


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    offset: Size
    value: Expr


@dataclass(frozen=True)
class View:
    buffer: Buffer
    shape: Shape
    strides: Shape
    start: Size = 0

    def offset(self, position: Sequence[Size]) -> Size:
        return sizes.recombine(self.start + sizes.total(i * s for i, s in zip(position, self.strides, strict=True)))

    def store(self, position: Sequence[Size], value: Expr) -> Store:
        return Store(self.buffer, self.offset(position), value)

    def narrowed(self, axis: int, first: Size, count: Size) -> View:
        return View(
            self.buffer, replaced(self.shape, axis, count), self.strides, self.start + first * self.strides[axis]
        )

    def split(self, axis: int, counts: Sequence[Size]) -> list[View]:
        """Consecutive parts of these lengths."""
        firsts = accumulate(counts, initial=0)
        return [self.narrowed(axis, first, count) for first, count in zip(firsts, counts, strict=False)]

    @property
    def tensor(self) -> Tensor:
        return Tensor(
            self.shape, self.buffer.dtype, lambda *i: expr.load(self.buffer, self.buffer.dtype, self.offset(i))
        )


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def whole(buffer: Buffer) -> View:
    return View(buffer, buffer.shape, tuple(sizes.product(buffer.shape[a + 1 :]) for a in range(len(buffer.shape))))


def allocate(dtype: DType, shape: Shape, order: Order | None = None) -> View:
    axes = range(len(shape))
    if order is None or [a for a in order if shape[a] != 1] == [a for a in axes if shape[a] != 1]:
        return whole(Buffer(dtype, shape))
    stored = whole(Buffer(dtype, tuple(shape[a] for a in order)))
    return View(stored.buffer, shape, tuple(stored.strides[order.index(a)] for a in axes))


def constant_tensor(value: Value) -> Tensor:
    """One number, or shape arithmetic, appears in place. Anything else is a weight."""
    assert value.data is not None
    return placeholder(value) if value.is_symbolic or value.data.size == 1 else whole(plain_weight(value.data)).tensor


def weight_view(array: Array, order: Order, dtype: DType) -> View:
    """A constant with its axes in this order in memory."""
    return replace(allocate(dtype, array.shape, order), buffer=plain_weight(array.transpose(order), dtype))


def as_view(tensor: Tensor, unit_axis: int) -> View | None:
    """The tensor as strides over one buffer, if it is no more than that and `unit_axis` is contiguous."""
    position = loop_variables(tensor.shape, "view")
    element = tensor[position]
    if element.op != "load":
        return None
    offset = element.indices[0]
    steps = [sizes.coefficient(offset, atom) if (atom := sizes.as_atom(i)) else 0 for i in position]
    strides = tuple(step for step in steps if step is not None)
    if len(strides) < len(steps) or (strides[unit_axis] != 1 and tensor.shape[unit_axis] != 1):
        return None
    start = offset - sizes.total(i * s for i, s in zip(position, strides, strict=True))
    if not all(map(sizes.is_invariant, (start, *strides))):
        return None
    return View(element.label, tensor.shape, strides, start)
