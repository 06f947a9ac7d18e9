"""Resize, Upsample and RoiAlign."""

import math
from typing import Any

from tensmith.errors import ModelError
from tensmith.frontend.read.binding import reader
from tensmith.frontend.read.scope import Scope
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import FLOAT32, FLOATS, INT64
from tensmith.graph.nodes import Value, constant, size_constant
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.build import apply, cast, narrow
from tensmith.ops.resize import element_of
from tensmith.ops.tensor import NotNative, resolve_axis

# Along one side. Only a corrupt box is larger, and sampling it would take hours.
LARGEST_BIN = 1 << 14


def _unless_empty(value: Value | None) -> Value | None:
    return None if value is None or 0 in value.shape else value


def _scaled(extents: Shape, scales: Value, scope: Scope) -> Shape:
    if not isinstance(sizes.product(scales.shape), int):
        raise NotNative("the number of its scales is known only at run time")
    if scales.shape != (len(extents),) or scales.dtype != FLOAT32:
        raise ModelError(f"it needs a float32 scale for each of {len(extents)} axes")
    lengths = cast(size_constant(extents, (len(extents),), INT64), FLOAT32)
    computed = cast(apply("Mul", lengths, scales), INT64)

    def count(place: int, extent: Size) -> Size:
        scale = element_of(scales, place).array
        if scale is None:
            return scope.sizes_of(computed)[place]
        if not 0 < scale < math.inf:
            raise ModelError(f"a scale of {scale} is not a positive number")
        return sizes.scaled(extent, *float(scale).as_integer_ratio())

    return tuple(count(*pair) for pair in enumerate(extents))


@reader("Resize")
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    wanted: Value | None = None,
    *,
    version: int,
    scope: Scope,
    **attrs: Any,
) -> Value:
    if version < 11:  # The scales were the second input.
        return upsample(x, roi, scope=scope, **attrs)
    roi, scales, wanted = map(_unless_empty, (roi, scales, wanted))
    if attrs.get("coordinate_transformation_mode") != "tf_crop_and_resize":
        roi = None
    extents = tuple(x.shape[resolve_axis(axis, x.rank)] for axis in attrs.get("axes", range(x.rank)))
    if scales is not None and wanted is None:
        return apply("Resize", x, roi, scales, sizes=_scaled(extents, scales, scope), **attrs)
    if wanted is None or (scales is not None and scales.array is not None):
        raise ModelError("it needs either scales or sizes")
    counts = list(scope.sizes_of(wanted))
    if "axes" not in attrs and len(counts) == x.rank > 3 and "keep_aspect_ratio_policy" not in attrs:
        # The batch keeps its size, also where the exporter froze it or the model computes it.
        counts[0] = x.shape[0] if facts.assume(sizes.equal(counts[0], x.shape[0])) else counts[0]
    return apply("Resize", x, roi, sizes=tuple(counts), **attrs)


@reader("Upsample")
def upsample(x: Value, factors: Value | None = None, *, scope: Scope, mode: str = "nearest", **attrs: Any) -> Value:
    scales = constant(attrs["scales"], FLOAT32) if "scales" in attrs else factors
    if scales is None:
        raise ModelError("it has no scales")
    # Before opset 11, the nearest pixel is the one below when enlarging and the one above when shrinking.
    known = scales.array
    rounding = "floor" if known is not None and (known >= 1).all() else "by_scale"
    style = {"mode": mode.removeprefix("bi"), "coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
    return apply("Resize", x, None, scales, sizes=_scaled(x.shape, scales, scope), **style)


@reader("RoiAlign")
def roi_align(
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    version: int,
    scope: Scope,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    bins, samples = (output_height, output_width), (sampling_ratio,) * 2
    if (x.rank, rois.rank, batch_indices.rank) != (4, 2, 1) or x.dtype != rois.dtype or x.dtype not in FLOATS:
        raise ModelError("it takes images, a matrix of boxes of their type, and a vector of batch indices")
    if mode.lower() not in ("avg", "max") or min(bins) < 1:
        raise ModelError(f"it cannot pool into {bins} bins by {mode!r}")
    facts.same(rois.shape[1], 4, "the numbers of coordinates given and needed")
    half_pixel = version >= 16 and coordinate_transformation_mode == "half_pixel"
    style = {"bins": bins, "spatial_scale": spatial_scale, "half_pixel": half_pixel, "mode": mode.lower()}
    if sampling_ratio > 0:
        return apply("RoiAlign", x, rois, batch_indices, samples=samples, adaptive=False, **style)
    spans = cast(apply("Sub", narrow(rois, 1, 3, 2, -1), narrow(rois, 1, 1, 2, -1)), FLOAT32)
    pixels = apply("Mul", spans, constant([spatial_scale / n for n in bins], FLOAT32))
    most = scope.sizes_of(cast(apply("Max", apply("ReduceMax", pixels, axes=(0,)), 0), INT64))
    for count in most:
        facts.require(sizes.less(count, LARGEST_BIN), "a box puts {} pixels in one bin", count)
    # One more for rounding up, and one in case the kernel's floats round the other way.
    bounds = tuple(sizes.maximum(count, 0) + 2 for count in most)
    return apply("RoiAlign", x, rois, batch_indices, samples=bounds, adaptive=True, **style)
