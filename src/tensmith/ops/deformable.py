"""Deformable convolution: the samples are gathered into a matrix, and multiplied by the filters."""

from typing import Unpack

from tensmith.errors import ModelError
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import FLOATS
from tensmith.graph.expr import Expr, call, clamped_index, of_size, where
from tensmith.graph.nodes import Value
from tensmith.graph.sizes import Size
from tensmith.ops.build import apply, reshape
from tensmith.ops.indexing import require_indexable
from tensmith.ops.interpolation import filter_weight, in_range, sum_over_taps, weighted, whole
from tensmith.ops.registry import Kind, composite, operator
from tensmith.ops.tensor import Tensor
from tensmith.ops.transposed import with_bias
from tensmith.ops.window import Geometry, Window


@operator("DeformedPatches", Kind.REDUCTION)
def deformed_patches(x: Tensor, offsets: Tensor, *, window: Window) -> Tensor:
    """From (batch, groups, channels, *image) and (batch, groups, taps, axes, *positions), what each tap sees."""
    extents, axes = x.shape[3:], len(window.kernel)
    shape = (*x.shape[:3], offsets.shape[2], *offsets.shape[4:])
    for extent in extents:
        require_indexable(extent, shape)

    def at(n: Size, group: Size, c: Size, tap: Size, *position: Size) -> Expr:
        shifts = [offsets[(n, group, tap, axis, *position)].widened() for axis in range(axes)]
        regular = window.source(position, sizes.unflatten(tap, window.kernel))
        places = [of_size(i, shift.dtype) + shift for i, shift in zip(regular, shifts, strict=True)]

        def corner(*steps: int) -> Expr:
            sources = [whole(call("floor", place)) + step for place, step in zip(places, steps, strict=True)]
            value = x[(n, group, c, *map(clamped_index, sources, extents))].widened()
            for source, place, extent in zip(sources, places, extents, strict=True):
                share = weighted(value, filter_weight("linear", abs(source.to(place.dtype) - place)))
                value = where(in_range(source, extent), share, 0)
            return value

        return sum_over_taps(2, axes, corner).to(x.dtype)

    return Tensor(shape, x.dtype, at)


@composite("DeformConv")
def deformable_conv(
    x: Value,
    w: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **geometry: Unpack[Geometry],
) -> Value:
    if x.dtype not in FLOATS or offset.dtype != x.dtype or not 3 <= x.rank <= 5 or min(group, offset_group) < 1:
        raise ModelError(
            f"it cannot deform {x.dtype} of rank {x.rank} by {offset.dtype}, or its groups are not positive"
        )
    window = Window(w.shape[2:], **geometry)
    (batch, channels, *image), filters, taps = x.shape, w.shape[0], sizes.product(window.kernel)
    positions = window.output(tuple(image))
    for given, needed in zip(offset.shape[2:], positions, strict=False):
        facts.same(given, needed, "the sizes of the offsets and of the result")
    grouped = reshape(x, batch, offset_group, channels // offset_group, *image)
    shifts = reshape(offset, batch, offset_group, taps, len(image), *positions)
    seen = apply("DeformedPatches", grouped, shifts, window=window)
    if mask is not None:
        seen = apply("Mul", seen, reshape(mask, batch, offset_group, 1, taps, *positions))
    columns = reshape(seen, batch, group, channels // group * taps, sizes.product(positions))
    y = apply("MatMul", reshape(w, group, filters // group, w.shape[1] * taps), columns)
    return with_bias(reshape(y, batch, filters, *positions), bias)
