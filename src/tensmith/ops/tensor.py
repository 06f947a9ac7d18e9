"""A tensor as a function from a position to an expression: the form in which operators are declared."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

from tensmith.errors import ModelError
from tensmith.graph import expr, facts, sizes
from tensmith.graph.dtypes import DType
from tensmith.graph.expr import Expr
from tensmith.graph.nodes import Value
from tensmith.graph.sizes import Shape, Size


@dataclass(frozen=True, eq=False)
class Tensor:
    shape: Shape
    dtype: DType
    at: Callable[..., Expr]

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __getitem__(self, position: Size | Iterable[Size]) -> Expr:
        return self.at(*position) if isinstance(position, Iterable) else self.at(position)

    def axis(self, axis: Size) -> int:
        return resolve_axis(axis, self.rank)

    def broadcast_to(self, shape: Shape) -> Tensor:
        """As NumPy does. `shape` must be the result of `broadcast_shapes` on this shape and others."""
        source = _broadcast_map(self.shape, shape)
        return Tensor(shape, self.dtype, lambda *i: self.at(*source(i)))

    def stretched_to(self, shape: Shape) -> Tensor:
        """Broadcasts in one direction only: `shape` itself may not grow."""
        for own, full in zip(reversed(self.shape), reversed(shape), strict=False):
            fits = sizes.any_of(sizes.equal(own, full), sizes.equal(own, 1))
            facts.require(fits, "a size of {} cannot be broadcast to {}", own, full)
            if own != 1:
                facts.assume(sizes.equal(own, full))
        return self.broadcast_to(shape)


def resolve_axis(axis: Size, rank: int) -> int:
    if not isinstance(axis, int):
        raise NotNative("its axis is known only at run time")
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


class NotNative(Exception):
    """Raised, with the reason, for a valid use of an operator that generated code does not cover."""


def replaced(position: Sequence[Size], axis: int, *new: Size) -> Shape:
    """A position or shape with what is at `axis` swapped for any number of others."""
    return (*position[:axis], *new, *position[axis + 1 :])


def _broadcast_map(own: Shape, full: Shape) -> Callable[[Shape], Shape]:
    skipped, holds = len(full) - len(own), facts.current().holds
    if skipped < 0:
        raise ModelError(f"a tensor of rank {len(own)} cannot be broadcast to rank {len(full)}")
    # An axis of size 1 stands still. Whether a symbolic one is 1 may be known only at run time.
    steps = [
        1 if n != 1 and (n == m or holds(sizes.equal(n, m))) else 1 - sizes.equal(n, 1)
        for n, m in zip(own, full[skipped:], strict=True)
    ]
    return lambda position: tuple(i * step for i, step in zip(position[skipped:], steps, strict=True))


def follow(own: Shape, full: Shape, position: Shape) -> Shape:
    """The position in a tensor of shape `own` that is read at `position` once it is broadcast to `full`."""
    return _broadcast_map(own, full)(position)


def broadcast_size(a: Size, b: Size) -> Size:
    if a == b or b == 1 or a == 1:
        return b if a == 1 else a
    same = sizes.equal(a, b)
    if not facts.current().holds(same):
        fits = sizes.any_of(same, sizes.equal(a, 1), sizes.equal(b, 1))
        facts.require(fits, "sizes {} and {} cannot be broadcast together", a, b)
    if facts.assume(same) or isinstance(a, int) or isinstance(b, int):
        return facts.simpler(a, b)
    for outer, other in ((a, b), (b, a)):
        if _already_broadcast_with(outer, other):
            return outer
    first = facts.simpler(a, b)
    return sizes.select(sizes.equal(first, 1), b if first == a else a, first)


def _already_broadcast_with(size: Size, other: Size) -> bool:
    atom = sizes.as_atom(size)
    if atom and atom.op == "select" and atom.args[0] == sizes.equal(atom.args[2], 1):
        return any(part == other or _already_broadcast_with(part, other) for part in atom.args[1:])
    return False


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(reduce(broadcast_size, column) for column in zip(*padded, strict=True))


def placeholder(value: Value) -> Tensor:
    """The tensor that reads `value`. Small constants and shape arithmetic appear in place."""
    data = value.data
    if data is not None and data.size == 1 and not value.is_symbolic:
        return Tensor(value.shape, value.dtype, lambda *i: expr.const(data.item(), value.dtype))
    if data is None or not value.is_symbolic:
        return Tensor(value.shape, value.dtype, lambda *i: expr.load(value, value.dtype, *i))

    def at(*position: Size) -> Expr:
        offset = sizes.flatten(position, value.shape)
        chosen: Size = data.flat[0]
        for place, element in enumerate(data.flat):
            chosen = sizes.select(sizes.equal(offset, place), element, chosen)
        return expr.of_size(chosen, value.dtype)

    return Tensor(value.shape, value.dtype, at)


def loop_variables(shape: Shape, prefix: str = "i") -> Shape:
    return tuple(sizes.index(f"{prefix}{axis}", extent) for axis, extent in enumerate(shape))
