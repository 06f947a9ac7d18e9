"""Resizing. Each axis is resampled on its own, from tables of positions and weights that are computed once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tensmith.errors import ModelError
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import FLOAT32, FLOAT64, FLOATS, INT32, INT64
from tensmith.graph.expr import Expr, call, clamped_index, const, minimum, of_size, reduce, where
from tensmith.graph.nodes import Value, constant, size_constant
from tensmith.graph.sizes import Shape, Size, at_least
from tensmith.ops.build import apply, cast, narrow, per_channel, reshape
from tensmith.ops.indexing import require_indexable
from tensmith.ops.interpolation import RADIUS, filter_weight, in_range, weighted, whole
from tensmith.ops.quantization import saturated
from tensmith.ops.registry import Kind, composite, operator
from tensmith.ops.tensor import Tensor, replaced, resolve_axis

# With these, a nearest resize by a whole factor s reads position i // s.
_REPEATING = {("asymmetric", "floor"), ("tf_half_pixel_for_nn", "floor")} | {
    (mapping, rounding)
    for mapping in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
    for rounding in ("round_prefer_floor", "round_prefer_ceil")
}


@operator("Repeat", Kind.MOVEMENT)
def repeat(x: Tensor, *, repeats: tuple[int, ...]) -> Tensor:
    """Repeats each element in place."""
    shape = tuple(n * count for n, count in zip(x.shape, repeats, strict=True))
    return Tensor(shape, x.dtype, lambda *i: x[(j // count for j, count in zip(i, repeats, strict=True))])


@operator("ResizeCoordinates", Kind.MAPPED)
def coordinates(scale: Tensor, roi: Tensor | None = None, *, extent: Size, count: Size, mapping: str) -> Tensor:
    """Where in the input each output position lies."""
    s, n, m = scale[()], of_size(extent, scale.dtype), of_size(count, scale.dtype)

    def at(position: Size) -> Expr:
        i = of_size(position, scale.dtype)
        match mapping:
            case "asymmetric":
                return i / s
            case "half_pixel":
                return (i + 0.5) / s - 0.5
            case "pytorch_half_pixel":
                return where(m > 1, (i + 0.5) / s - 0.5, 0)
            case "half_pixel_symmetric":
                return n / 2 * (1 - m / (s * n)) + (i + 0.5) / s - 0.5
            case "tf_half_pixel_for_nn":
                return (i + 0.5) / s
            case "align_corners":
                return where(m > 1, i * (n - 1) / (m - 1), 0)
            case "tf_crop_and_resize" if roi:
                start, end = roi[0], roi[1]
                spread = start * (n - 1) + i * (end - start) * (n - 1) / (m - 1)
                return where(m > 1, spread, 0.5 * (start + end) * (n - 1))
        raise ModelError(f"it cannot map coordinates by {mapping!r}")

    at(0)  # Rejects an unknown mapping now.
    return Tensor((count,), scale.dtype, at)


# The two tables count as reductions so that they are stored, and not computed again for every row and channel.
@operator("ResizeFirstTaps", Kind.REDUCTION)
def first_taps(places: Tensor, scale: Tensor, *, rounding: str, taps: Size) -> Tensor:
    def at(i: Size) -> Expr:
        below, above = call("floor", places[i]), call("ceil", places[i])
        choices = {
            "floor": below,
            "ceil": above,
            "round_prefer_floor": where(places[i] - below > 0.5, above, below),
            "round_prefer_ceil": where(places[i] - below < 0.5, below, above),
            "by_scale": where(scale[()] < 1, above, below),
        }
        if rounding not in choices:
            raise ModelError(f"it cannot round by {rounding!r}")
        return whole(choices[rounding]) - of_size((taps - 1) // 2, INT32)

    at(0)
    return Tensor(places.shape, INT32, at)


@operator("ResizeWeights", Kind.REDUCTION)
def weights(places: Tensor, first: Tensor, scale: Tensor, *, taps: Size, extent: Size, style: Style) -> Tensor:
    def raw(i: Size, tap: Size) -> Expr:
        source = first[i] + of_size(tap, INT32)
        distance = abs(source.to(places.dtype) - places[i])
        weight = filter_weight(style.mode, distance * minimum(scale[()], 1) if style.antialias else distance, style.a)
        return where(in_range(source, extent), weight, 0) if style.exclude_outside else weight

    def normalized(i: Size, tap: Size) -> Expr:
        total = reduce("add", (taps,), lambda other: raw(i, other))
        return raw(i, tap) / where(total.equals(0), const(1, total.dtype), total)

    return Tensor((*places.shape, taps), places.dtype, normalized if style.antialias or style.exclude_outside else raw)


def _resample(x: Tensor, first: Tensor, weights: Tensor | None = None, *, axis: int) -> Tensor:
    def at(*i: Size) -> Expr:
        def pixel(tap: Size) -> Expr:
            return x[replaced(i, axis, clamped_index(first[i[axis]] + of_size(tap, INT32), x.shape[axis]))]

        if weights is None:
            return pixel(0)
        taps = weights.shape[1]

        def summed(term: Callable[[Expr, Expr], Expr]) -> Expr:
            def of_tap(tap: Size) -> Expr:
                return term(pixel(tap), weights[i[axis], tap])

            return of_tap(0) + of_tap(1) if taps == 2 else reduce("add", (taps,), of_tap)

        # Rounded weights do not add up to 1, so an even area is copied: 255 must not become 254.99998.
        total, middle = summed(weighted), pixel((taps - 1) // 2)
        unevenness = pixel(1) - middle if taps == 2 else summed(lambda value, w: weighted(abs(value - middle), abs(w)))
        return where(unevenness.equals(0) & ~total.equals(0), middle, total)

    return Tensor(replaced(x.shape, axis, *first.shape), x.dtype, at)


operator("Resample", Kind.MAPPED)(_resample)
operator("ResampleManyTaps", Kind.REDUCTION)(_resample)


@dataclass(frozen=True)
class Style:
    mode: str
    a: float
    antialias: bool
    exclude_outside: bool

    def taps(self, extent: Size, count: Size) -> Size:
        if self.mode == "nearest" or not self.antialias:
            return max(2 * RADIUS[self.mode], 1)
        # The scale is at least (count - 1/2) / extent, however the count was rounded. Extra taps weigh nothing.
        radius = RADIUS[self.mode]
        return 2 * sizes.maximum(sizes.ceildiv(2 * radius * extent, sizes.maximum(2 * count - 1, 1)), radius)


def element_of(vector: Value, place: int) -> Value:
    """One element, which is a constant even if the vector was joined from constants and computed parts."""
    if vector.node and vector.op == "Concat":
        for part in vector.node.operands:
            if not isinstance(length := part.shape[0], int):
                break
            if place < length:
                return element_of(part, place)
            place -= length
    return reshape(narrow(vector, 0, place, 1))


def _ratio(count: Size, extent: Size) -> Value:
    return apply("Div", *(cast(size_constant([n], (), INT64), FLOAT32) for n in (count, extent)))


def _plan(extents: Shape, wanted: Shape, scales: Value | None, policy: str) -> list[tuple[Size, Value]]:
    """The size and the scale of each resized axis."""
    if scales is not None:
        return [(count, element_of(scales, place)) for place, count in enumerate(wanted)]
    if policy == "stretch":
        return [(m, _stretch(n, m)) for n, m in zip(extents, wanted, strict=True)]
    if policy not in ("not_larger", "not_smaller"):
        raise ModelError(f"{policy!r} is not a way to keep the aspect ratio")
    top, bottom = wanted[0], extents[0]
    for n, m in zip(extents, wanted, strict=True):
        better = sizes.less(m * bottom, top * n) if policy == "not_larger" else sizes.less(top * n, m * bottom)
        top, bottom = sizes.select(better, m, top), sizes.select(better, n, bottom)
    return [(sizes.floordiv(2 * n * top + bottom, 2 * bottom), _ratio(top, bottom)) for n in extents]


def _stretch(extent: Size, count: Size) -> Value:
    """A whole factor is a constant, even between symbolic sizes."""
    divides = extent != 0 and isinstance(count // extent, int) and count // extent * extent == count
    return constant(count // extent, FLOAT32) if divides else _ratio(count, extent)


@composite("Resize")
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    *,
    sizes: Shape,
    axes: tuple[int, ...] | None = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    keep_aspect_ratio_policy: str = "stretch",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
) -> Value:
    """`sizes` is always given. With `scales` too, it is what they come to, and they place the samples."""
    chosen = [resolve_axis(axis, x.rank) for axis in (range(x.rank) if axes is None else axes)]
    if mode not in RADIUS or len(set(chosen)) != len(sizes) or len(chosen) != len(sizes):
        raise ModelError(f"it cannot resize {len(chosen)} axes to {len(sizes)} sizes in mode {mode!r}")
    mapping, style = coordinate_transformation_mode, Style(mode, cubic_coeff_a, bool(antialias), bool(exclude_outside))
    cropping = mapping == "tf_crop_and_resize"
    if cropping:
        given = roi.shape[0] if roi and roi.rank == 1 else 0
        facts.same(given, 2 * len(chosen), "the region's bounds given and needed")
    plan = _plan(tuple(x.shape[axis] for axis in chosen), sizes, scales, keep_aspect_ratio_policy)
    wide = FLOAT64 if x.dtype.itemsize > (4 if x.dtype in FLOATS else 2) and mode != "nearest" else FLOAT32
    y = x if mode == "nearest" else cast(x, wide)
    repeats, outside = [1] * x.rank, []
    # Inner axes first: their taps are scattered in memory, so they should meet the tensor before it has grown.
    for place, axis in sorted(enumerate(chosen), key=lambda pair: -pair[1]):
        (count, scale), extent = plan[place], x.shape[axis]
        facts.require(at_least(count, 0), "a size of {} is negative", count)
        region = cast(narrow(roi, 0, place, 2, len(chosen)), wide) if roi and cropping else None
        factor = _whole_factor(extent, count, scale, region)
        if factor == 1 or (factor and mode == "nearest" and (mapping, nearest_mode) in _REPEATING):
            repeats[axis] = factor
            continue
        require_indexable(extent, (count,))
        scale = cast(scale, wide)
        places = apply("ResizeCoordinates", scale, region, extent=extent, count=count, mapping=mapping)
        y = _along(y, axis, places, scale, style, nearest_mode)
        if cropping:
            last = cast(size_constant([extent - 1], (), INT64), wide)
            beyond = apply("Or", apply("Less", places, 0), apply("Greater", places, last))
            outside.append(per_channel(beyond, x.rank, axis))
    for beyond in outside:
        y = apply("Where", beyond, extrapolation_value, y)
    if max(repeats, default=1) > 1:
        y = apply("Repeat", y, repeats=tuple(repeats))
    return cast(y, x.dtype) if x.dtype in FLOATS or y.dtype == x.dtype else saturated(apply("Round", y), x.dtype)


def _whole_factor(extent: Size, count: Size, scale: Value, region: Value | None) -> int | None:
    if scale.array is None or (region is not None and (region.array is None or region.array.tolist() != [0, 1])):
        return None
    factor = float(scale.array)
    return int(factor) if factor.is_integer() and extent * int(factor) == count else None


def _along(x: Value, axis: int, places: Value, scale: Value, style: Style, nearest_mode: str) -> Value:
    extent = x.shape[axis]
    taps = style.taps(extent, places.shape[0])
    first = apply("ResizeFirstTaps", places, scale, rounding=nearest_mode if taps == 1 else "floor", taps=taps)
    table = None if taps == 1 else apply("ResizeWeights", places, first, scale, taps=taps, extent=extent, style=style)
    return apply("Resample" if taps in (1, 2) else "ResampleManyTaps", x, first, table, axis=axis)
