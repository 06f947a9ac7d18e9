"""Sampling between pixels: the filters, and the operators that sample at coordinates given as data."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

from tensmith.errors import ModelError
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import FLOATS, INT32
from tensmith.graph.expr import Expr, call, clamped_index, maximum, minimum, of_size, reduce, where
from tensmith.graph.nodes import Value
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.build import current_origin
from tensmith.ops.indexing import checked_position, require_indexable
from tensmith.ops.registry import Kind, operator
from tensmith.ops.tensor import Tensor

# How many pixels each filter reaches to either side.
RADIUS = {"nearest": 0, "linear": 1, "cubic": 2}


def filter_weight(mode: str, distance: Expr, a: float = -0.75) -> Expr:
    """The triangle filter, or Keys's cubic one with the slope `a` at distance 1."""
    if mode == "linear":
        return maximum(1 - distance, 0)
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return where(distance <= 1, near, where(distance < 2, far, 0))


def weighted(value: Expr, weight: Expr) -> Expr:
    """A pixel that has no weight is outside the window, even if it is not finite."""
    return where(weight.equals(0), 0, value * weight)


def whole(coordinate: Expr) -> Expr:
    """A rounded coordinate as an integer, with room to add taps. NaN lands far outside every image."""
    limit = 2.0**30
    return where(coordinate > -limit, minimum(coordinate, limit), -limit).to(INT32)


def in_range(pixel: Expr, extent: Size) -> Expr:
    return (pixel >= 0) & (pixel < of_size(extent, INT32))


def sum_over_taps(taps: int, axes: int, term: Callable[..., Expr]) -> Expr:
    if taps > 2 or axes > 3:
        return reduce("add", (taps,) * axes, term)
    return functools.reduce(Expr.__add__, itertools.starmap(term, itertools.product(range(taps), repeat=axes)))


@operator("GridSample", Kind.REDUCTION)
def grid_sample(
    x: Tensor, grid: Tensor, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Tensor:
    mode, extents = mode.removeprefix("bi"), x.shape[2:]
    if x.rank < 3 or grid.rank != x.rank or grid.dtype not in FLOATS:
        raise ModelError(f"a {grid.dtype} grid of rank {grid.rank} cannot sample a tensor of rank {x.rank}")
    if mode not in RADIUS or padding_mode not in ("zeros", "border", "reflection"):
        raise ModelError(f"it cannot sample in mode {mode!r} with {padding_mode!r} as padding")
    facts.same(grid.shape[-1], len(extents), "the numbers of coordinates and of spatial axes")
    shape = (facts.same(x.shape[0], grid.shape[0], "the batch sizes"), x.shape[1], *grid.shape[1:-1])
    for extent in extents:
        require_indexable(extent, shape)

    def pixels(normalized: Expr, extent: Size) -> Expr:
        n = of_size(extent, normalized.dtype)
        place = (normalized + 1) / 2 * (n - 1) if align_corners else ((normalized + 1) * n - 1) / 2
        # Far outside, every tap reads the border, but a float would no longer tell the taps apart.
        return maximum(minimum(place, n + 2), -3) if padding_mode != "reflection" else place

    def reflected(source: Expr, extent: Size) -> Expr:
        edge = 0 if align_corners else 1  # Mirrored at a pixel's edge rather than its centre, the border repeats.
        period = maximum(of_size(2 * (extent - 1 + edge), INT32), 1)
        phase = call("rem", where(source < 0, -source - edge, source), period)
        return minimum(phase, period - edge - phase)

    def at(n: Size, c: Size, *position: Size) -> Expr:
        places = [pixels(grid[(n, *position, len(extents) - 1 - a)].widened(), e) for a, e in enumerate(extents)]

        def term(*taps: Size) -> Expr:
            starts = (call("round", p) if mode == "nearest" else call("floor", p) + (1 - RADIUS[mode]) for p in places)
            sources = [whole(start) + of_size(tap, INT32) for start, tap in zip(starts, taps, strict=True)]
            read = map(reflected, sources, extents) if padding_mode == "reflection" else sources
            value = x[(n, c, *map(clamped_index, read, extents))].widened()
            for source, extent in zip(sources, extents, strict=True) if padding_mode == "zeros" else ():
                value = where(in_range(source, extent), value, 0)
            for source, place in zip(sources, places, strict=True) if mode != "nearest" else ():
                value = value if value.dtype in FLOATS else value.to(place.dtype)
                value = weighted(value, filter_weight(mode, abs(source.to(place.dtype) - place)).to(value.dtype))
            return value

        return sum_over_taps(max(2 * RADIUS[mode], 1), len(extents), term).to(x.dtype)

    return Tensor(shape, x.dtype, at)


def along_box(
    x: Tensor, rois: Tensor, attrs: Mapping[str, Any], box: Size, axis: int, bin_: Size, sample: Size
) -> tuple[Expr, Expr, Expr, list[tuple[Size, Expr]]]:
    """For RoiAlign: the number of samples, whether this one is among them and near the image, and its two taps."""
    half_pixel = attrs["half_pixel"]
    start, end = (rois[box, k - axis].widened() * attrs["spatial_scale"] - 0.5 * half_pixel for k in (1, 3))
    width = (end - start if half_pixel else maximum(end - start, 1)) / attrs["bins"][axis]
    n, taken, i, j = (of_size(s, start.dtype) for s in (x.shape[2 + axis], attrs["samples"][axis], bin_, sample))
    taken = call("ceil", width) if attrs["adaptive"] else taken
    place = start + i * width + (j + 0.5) * width / taken
    within = minimum(maximum(place, 0), n - 1)
    below = call("floor", within)
    pixels = (clamped_index(whole(below) + tap, x.shape[2 + axis]) for tap in (0, 1))
    taps = list(zip(pixels, (1 - (within - below), within - below), strict=True))
    return maximum(taken, 0), j < taken, (place >= -1) & (place <= n), taps


def _roi_flops(y: Value, *operands: Value, samples: Shape, **attrs: Any) -> Size:
    return 8 * sizes.product((*y.shape, *samples))


@operator("RoiAlign", Kind.REDUCTION, flops=_roi_flops)
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    bins: tuple[int, int],
    samples: Shape,
    adaptive: bool,
    spatial_scale: float,
    half_pixel: bool,
    mode: str,
) -> Tensor:
    """A bin has `samples` along each axis or, if `adaptive`, one for each pixel that it spans and at most that many."""
    count = facts.same(rois.shape[0], batch_indices.shape[0], "the numbers of boxes and of batch indices")
    facts.same(rois.shape[1], 4, "the numbers of coordinates given and needed")
    shape, node = (count, x.shape[1], *bins), current_origin()
    for extent in (x.shape[0], *x.shape[2:]):
        require_indexable(extent, shape)

    style = {"bins": bins, "samples": samples, "adaptive": adaptive, "spatial_scale": spatial_scale}
    along = functools.partial(along_box, x, rois, style | {"half_pixel": half_pixel})

    def at(box: Size, c: Size, *bin_: Size) -> Expr:
        image = checked_position(batch_indices[box], x.shape[0], node)

        def term(*sample: Size) -> Expr:
            (_, *row_tests, rows), (_, *column_tests, columns) = (along(box, a, bin_[a], sample[a]) for a in (0, 1))
            corners = (weighted(x[image, c, i, j].widened(), u * v) for i, u in rows for j, v in columns)
            value = functools.reduce(Expr.__add__ if mode == "avg" else maximum, corners)
            value = where(row_tests[1] & column_tests[1], value, 0)
            return where(row_tests[0] & column_tests[0], value, 0 if mode == "avg" else -math.inf)

        taken = along(box, 0, 0, 0)[0] * along(box, 1, 0, 0)[0]
        if mode == "avg":
            return (reduce("add", samples, term) / maximum(taken, 1)).to(x.dtype)
        return where(taken > 0, reduce("max", samples, term), 0).to(x.dtype)

    return Tensor(shape, x.dtype, at)
