"""Slices, splits and padding: bounds are brought into range, for every axis that they may apply to."""

from collections.abc import Sequence
from itertools import accumulate

from tensmith.errors import ModelError
from tensmith.frontend.read.binding import reader
from tensmith.frontend.read.operators.axes import follows_from_dimensions, for_every_axis, listed, marked
from tensmith.graph import facts, sizes
from tensmith.graph.nodes import Value
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.build import apply, narrow
from tensmith.ops.tensor import resolve_axis

# A fixed bound this small picks the first or last few elements. A larger one often means "at most".
SMALL_BOUND = 4


def _larger(a: Size, b: Size, likely: bool) -> Size:
    return a if likely and facts.assume(sizes.at_least(a, b)) else sizes.maximum(a, b)


def cut(extent: Size, start: Size, end: Size, step: Size) -> tuple[Size, Size]:
    """The first position and the number of elements."""
    facts.require(1 - sizes.equal(step, 0), "its step is 0")
    backward = sizes.less(step, 0)

    def usually_in_range(bound: Size) -> bool:
        return abs(bound) <= SMALL_BOUND if isinstance(bound, int) else follows_from_dimensions(bound)

    def position(bound: Size, low: Size) -> Size:
        likely, high = usually_in_range(bound), extent - backward
        if sizes.never_negative(bound) or (likely and isinstance(bound, sizes.Sym) and _counts_forward(bound)):
            return bound if likely and facts.assume(sizes.at_least(high, bound)) else sizes.minimum(bound, high)
        if sizes.less(bound, 0) == 1:
            return sizes.minimum(_larger(bound + extent, low, likely), high)
        return sizes.clamp(sizes.select(sizes.less(bound, 0), bound + extent, bound), low, high)

    first, last = position(start, 0), position(end, -backward)
    stride = sizes.clamp(step, -sizes.LARGEST_DIMENSION, sizes.LARGEST_DIMENSION)
    likely = usually_in_range(start) and (usually_in_range(end) or last in (extent, -1))
    return first, _larger(-sizes.floordiv(first - last, stride), 0, likely)


def _counts_forward(bound: sizes.Sym) -> bool:
    return bound.bounds[1] > 0 and facts.assume(sizes.at_least(bound, 0))


@reader("Slice")
def read_slice(x: Value, *, starts: Shape, ends: Shape, axes: Shape | None = None, steps: Shape | None = None) -> Value:
    axes = tuple(range(len(listed(starts)))) if axes is None else axes
    marked(axes, x.rank)
    starts, ends = for_every_axis(starts, axes, (0,) * x.rank), for_every_axis(ends, axes, x.shape)
    steps = (1,) * x.rank if steps is None else for_every_axis(steps, axes, (1,) * x.rank)
    cuts = []
    for axis, (extent, start, end, step) in enumerate(zip(x.shape, starts, ends, steps, strict=True)):
        first, count = (0, extent) if (start, end, step) == (0, extent, 1) else cut(extent, start, end, step)
        if (first, count, step) != (0, extent, 1):
            cuts.append((axis, first, count, 1 if count in (0, 1) else step))
    if not cuts:
        return x
    return apply("Slice", x, **dict(zip(("axes", "starts", "counts", "steps"), zip(*cuts, strict=True), strict=True)))


@reader("Split")
def split(
    x: Value, *, outputs: Sequence[str], axis: int = 0, split: Shape = (), num_outputs: int | None = None
) -> list[Value]:
    axis, parts, counts = resolve_axis(axis, x.rank), len(outputs), listed(split)
    extent = x.shape[axis]
    if not parts or (len(counts) or num_outputs or parts) != parts:
        raise ModelError(f"it has {parts} outputs for {len(counts) or num_outputs} parts")
    if not counts and (num_outputs is None or facts.assume(sizes.equal(extent % parts, 0))):
        counts = (extent // parts,) * parts
    elif not counts:
        most = sizes.ceildiv(extent, parts)
        counts = tuple(sizes.clamp(extent - part * most, 0, most) for part in range(parts))
    for count in counts:
        facts.require(sizes.at_least(count, 0), "a size of {} is negative", count)
    covered = sizes.total(counts)
    facts.require(sizes.equal(covered, extent), "its parts cover {} of an axis of size {}", covered, extent)
    return [narrow(x, axis, start, count) for start, count in zip(accumulate((0, *counts)), counts, strict=False)]


@reader("Pad")
def pad(
    x: Value, value: Value | None = None, *, pads: Shape, mode: str = "constant", axes: Shape | None = None
) -> Value:
    if axes is not None:
        marked(axes, x.rank)
        halves = pads[: len(pads) // 2], pads[len(pads) // 2 :]
        pads = tuple(n for half in halves for n in for_every_axis(half, axes, (0,) * x.rank))
    if value is not None and sizes.product(value.shape) == 0:
        value = None
    return x if pads == (0, 0) * x.rank else apply("Pad", x, value, pads=pads, mode=mode)


@reader("CenterCropPad")
def center_crop_pad(x: Value, *, shape: Shape, axes: Shape | None = None) -> Value:
    wanted = for_every_axis(shape, tuple(range(x.rank)) if axes is None else axes, x.shape)
    growth = [new - old for new, old in zip(wanted, x.shape, strict=True)]
    before = [sizes.maximum(n, 0) // 2 - sizes.maximum(-n, 0) // 2 for n in growth]
    return apply("Pad", x, pads=(*before, *(n - start for n, start in zip(growth, before, strict=True))))
