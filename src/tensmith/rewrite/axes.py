"""Arithmetic on axes: the cuts of a Slice, and how axes correspond across a Reshape."""

from collections.abc import Mapping, Sequence

from tensmith.graph.nodes import Value
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.build import apply
from tensmith.ops.movement import matching_runs
from tensmith.rewrite.rule import attrs

Cut = tuple[Size, Size, Size]  # Start, count and step.


def cuts_of(slice_: Value) -> dict[int, Cut]:
    given = attrs(slice_)
    return dict(zip(given["axes"], zip(given["starts"], given["counts"], given["steps"], strict=True), strict=True))


def sliced(x: Value, cuts: Mapping[int, Cut]) -> Value:
    if not cuts:
        return x
    starts, counts, steps = zip(*cuts.values(), strict=True)
    return apply("Slice", x, axes=tuple(cuts), starts=starts, counts=counts, steps=steps)


def axis_groups(a: Shape, b: Shape) -> list[tuple[list[int], list[int]]]:
    """Pairs the runs of axes that hold the same elements in two shapes. Axes of size 1 are in no run."""
    if 0 in a or 0 in b:
        return [(list(range(len(a))), list(range(len(b))))]
    left, right = ([axis for axis, n in enumerate(shape) if n != 1] for shape in (a, b))
    runs = matching_runs(tuple(a[axis] for axis in left), tuple(b[axis] for axis in right))
    return [(left[own], right[other]) for own, other in runs]


def carried_order(a: Shape, b: Shape, order: Sequence[int]) -> list[int] | None:
    """The order of the axes of `a` that moves elements as `order` does those of `b`, if there is one."""
    groups = axis_groups(a, b)
    grouped = {axis for _, axes in groups for axis in axes}
    wanted = [axis for axis in order if axis in grouped]
    groups.sort(key=lambda group: wanted.index(group[1][0]) if group[1] else -1)
    if [axis for _, axes in groups for axis in axes] != wanted:
        return None
    moved = iter([axis for axes, _ in groups for axis in axes])
    placed = {axis for axes, _ in groups for axis in axes}
    return [next(moved) if axis in placed else axis for axis in range(len(a))]


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def static(*numbers: Size) -> list[int] | None:
    """The numbers, if none is symbolic."""
    known = [n for n in numbers if isinstance(n, int)]
    return known if len(known) == len(numbers) else None
