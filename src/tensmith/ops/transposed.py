"""Transposed convolution, as an ordinary convolution and a rearrangement. No product is spent on an inserted zero."""

from typing import Unpack

from tensmith.errors import ModelError
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import arithmetic_type
from tensmith.graph.expr import Expr, reduce, when
from tensmith.graph.nodes import Value
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.build import apply, narrow, per_channel, reshape, transpose
from tensmith.ops.movement import inside
from tensmith.ops.registry import Kind, composite, kind_of, operator
from tensmith.ops.tensor import Tensor
from tensmith.ops.window import Geometry, Steps, Window

# Elements in a patch, up to which the patches of many pixels stay in cache as they are summed.
_FEW_COLUMNS = 32


def with_bias(y: Value, bias: Value | None) -> Value:
    if bias is None:
        return y
    facts.same(sizes.product(bias.shape), y.shape[1], "the numbers of biases and filters")
    return apply("Add", y, per_channel(bias, y.rank))


def transposed_extents(window: Window, extents: Shape, extra: Steps) -> Shape:
    each = zip(extents, window.strides, window.spans, window.starts, window.ends, extra, strict=True)
    counts = tuple((n - 1) * stride + span - start - end + more for n, stride, span, start, end, more in each)
    for extent, count in zip(extents, counts, strict=True):
        facts.require(sizes.at_least(count, 0), "an axis of size {} is too small for its padding", extent)
    return counts


@operator("OverlapAdd", Kind.REDUCTION)
def overlap_add(patches: Tensor, *, extents: Shape, **geometry: Unpack[Geometry]) -> Tensor:
    """Lays patches of shape (batch, channels, *kernel, *positions) on an image, and adds where they overlap."""
    window = Window(patches.shape[2 : 2 + len(extents)], **geometry)
    strides, dilations = window.strides, window.dilations
    # Without dilation, only every stride-th tap can land on a given pixel.
    tries = [sizes.ceildiv(k, s) if d == 1 else k for k, s, d in zip(window.kernel, strides, dilations, strict=True)]

    def at(n: Size, c: Size, *pixel: Size) -> Expr:
        def term(*tried: Size) -> Expr:
            taps, places, lands = [], [], []
            for i, t, start, stride, dilation in zip(pixel, tried, window.starts, strides, dilations, strict=True):
                taps.append((i + start) % stride + t * stride if dilation == 1 else t)
                places.append((i + start) // stride - t if dilation == 1 else (i + start - t * dilation) // stride)
                lands.append(1 if dilation == 1 else sizes.equal((i + start - t * dilation) % stride, 0))
            exists = sizes.all_of(*lands, inside((*taps, *places), patches.shape[2:]))
            return when(exists, patches[(n, c, *taps, *places)].widened(), 0)

        return reduce("add", tuple(tries), term).to(patches.dtype)

    return Tensor((*patches.shape[:2], *extents), patches.dtype, at)


@operator("SpreadPixels", Kind.REDUCTION)
def spread_pixels(x: Tensor, w: Tensor, *, kernel: Shape, extents: Shape, **geometry: Unpack[Geometry]) -> Tensor:
    """A transposed convolution with one channel in each group, whose patches need no memory. `w` is (taps, filters)."""
    axes, each = len(kernel), w.shape[1] // x.shape[1]

    def at(n: Size, c: Size, *i: Size) -> Expr:
        return x[(n, c // each, *i[axes:])].widened() * w[sizes.flatten(i[:axes], kernel), c].widened()

    patches = Tensor((x.shape[0], w.shape[1], *kernel, *x.shape[2:]), arithmetic_type(x.dtype), at)
    sums = overlap_add(patches, extents=extents, **geometry)
    return Tensor(sums.shape, x.dtype, lambda *i: sums[i].to(x.dtype))


@operator("MixPlanes", Kind.REDUCTION, flops=lambda y, x, w: 2 * sizes.product(y.shape) * w.shape[1])
def mix_planes(x: Tensor, w: Tensor) -> Tensor:
    """A pointwise convolution that keeps its channels first. `w` is (groups, channels of one, filters of one)."""
    groups, depth, filters = w.shape

    def at(n: Size, c: Size, *pixel: Size) -> Expr:
        def term(d: Size) -> Expr:
            return x[(n, c // filters * depth + d, *pixel)].widened() * w[c // filters, d, c % filters].widened()

        return reduce("add", (depth,), term).to(x.dtype)

    return Tensor((x.shape[0], groups * filters, *x.shape[2:]), x.dtype, at)


@composite("Col2Im")
def col2im(x: Value, *, image_shape: Shape, block_shape: Shape, **geometry: Unpack[Geometry]) -> Value:
    if x.rank != 3:
        raise ModelError(f"it takes a tensor of rank 3, not {x.rank}")
    for extent, block in zip(image_shape, block_shape, strict=False):
        valid = sizes.all_of(sizes.at_least(extent, 0), sizes.at_least(block, 1))
        facts.require(valid, "blocks of size {} cannot form an image of size {}", block, extent)
    positions = Window(block_shape, **geometry).output(image_shape)
    facts.same(sizes.product(positions), x.shape[2], "the numbers of blocks needed and given")
    patches = reshape(x, x.shape[0], x.shape[1] // sizes.product(block_shape), *block_shape, *positions)
    return apply("OverlapAdd", patches, extents=image_shape, **geometry)


@composite("ConvTranspose", unfolded=lambda x, w: w if x.data is None else None)
def conv_transpose(x: Value, w: Value, *, output_padding: Steps, group: int = 1, **geometry: Unpack[Geometry]) -> Value:
    """Padding is explicit, and a bias is an Add of its own."""
    if x.rank != w.rank or x.rank < 3 or group < 1:
        raise ModelError(f"it cannot convolve a tensor of rank {x.rank} with filters of rank {w.rank}")
    facts.require(sizes.equal(w.shape[0] % group, 0), "{} channels cannot form {} groups", w.shape[0], group)
    window = Window(w.shape[2:], **geometry)
    extents = transposed_extents(window, x.shape[2:], output_padding)
    depth, filters, taps = w.shape[0] // group, w.shape[1], sizes.product(window.kernel)
    facts.same(x.shape[1], w.shape[0], "the numbers of channels given and needed")
    if x.dtype != w.dtype:
        raise ModelError(f"it cannot convolve {x.dtype} with {w.dtype}")
    if depth == 1 and (group > 1 or filters == 1):
        by_tap = transpose(reshape(w, group * filters, taps), 1, 0)
        return apply("SpreadPixels", x, by_tap, kernel=window.kernel, extents=extents, **geometry)
    if _arrives_row_major(x) and sizes.at_least(_FEW_COLUMNS, filters * taps) == 1:
        return _by_rows(x, w, window, extents, group)
    # Few filters would leave most lanes idle, unless each tap has lanes of its own.
    narrow_phases = sizes.less(filters * sizes.product(window.strides), sizes.minimum(filters * taps, 8)) == 1
    return (_by_phases if _has_phases(window) and not narrow_phases else _by_patches)(x, w, window, extents, group)


def as_phases(
    x: Value, w: Value, *, output_padding: Steps, group: int = 1, **geometry: Unpack[Geometry]
) -> Value | None:
    """A ConvTranspose as a Conv and views of its result, if it can be one."""
    window = Window(w.shape[2:], **geometry)
    extents = transposed_extents(window, x.shape[2:], output_padding)
    return _by_phases(x, w, window, extents, group) if _has_phases(window) else None


def _has_phases(window: Window) -> bool:
    axes = zip(window.kernel, window.strides, window.dilations, strict=True)
    return all(s == 1 or (d == 1 and k % s == 0) for k, s, d in axes)


def _arrives_row_major(x: Value) -> bool:
    while kind_of(x.node) is Kind.ELEMENTWISE and x.node:
        x = max(x.node.operands, key=lambda v: (v.data is None, v.shape == x.shape))
    return kind_of(x.node) is None


def _by_rows(x: Value, w: Value, window: Window, extents: Shape, group: int) -> Value:
    """Patches straight from the planes. While they are small, that beats a copy of `x` with its channels last."""
    y = apply("MixPlanes", x, reshape(w, group, w.shape[0] // group, sizes.product(w.shape[1:])))
    return _added_up(reshape(y, x.shape[0], group * w.shape[1], *window.kernel, *x.shape[2:]), window, extents)


def _added_up(patches: Value, window: Window, extents: Shape) -> Value:
    geometry = {"strides": window.strides, "dilations": window.dilations, "pads": window.pads}
    return apply("OverlapAdd", patches, extents=extents, **geometry)


def _by_phases(x: Value, w: Value, window: Window, extents: Shape, group: int) -> Value:
    """The outputs at each offset within a stride are a convolution with every stride-th tap. All run as one."""
    axes, strides = len(extents), window.strides
    depth, filters = w.shape[0] // group, w.shape[1]
    taps = tuple(k // s for k, s in zip(window.kernel, strides, strict=True))
    split = reshape(w, group, depth, filters, *(n for pair in zip(taps, strides, strict=True) for n in pair))
    for axis, count in enumerate(taps):
        split = narrow(split, 3 + 2 * axis, count - 1, count, -1 if count != 1 else 1)
    phased = transpose(split, 0, *range(4, split.rank, 2), 2, 1, *range(3, split.rank, 2))
    weights = reshape(phased, group * sizes.product(strides) * filters, depth, *taps)

    before, after, skipped = [], [], []
    each = zip(x.shape[2:], extents, window.starts, strides, window.dilations, taps, strict=True)
    for n, count, start, s, d, t in each:
        before.append(sizes.maximum((t - 1) * d - start // s, 0))
        after.append(sizes.maximum(sizes.ceildiv(start + count, s) - n, 0))
        skipped.append(start - ((t - 1) * d - before[-1]) * s)
    y = apply("Conv", x, weights, strides=(1,) * axes, dilations=window.dilations, pads=(*before, *after), group=group)

    batch, coarse = y.shape[0], y.shape[2:]
    order = (0, 1, 2 + axes, *(axis for a in range(axes) for axis in (3 + axes + a, 2 + a)))
    interleaved = transpose(reshape(y, batch, group, *strides, filters, *coarse), *order)
    y = reshape(interleaved, batch, group * filters, *(n * s for n, s in zip(coarse, strides, strict=True)))
    for axis, (start, count) in enumerate(zip(skipped, extents, strict=True)):
        y = narrow(y, 2 + axis, start, count)
    return y


def _by_patches(x: Value, w: Value, window: Window, extents: Shape, group: int) -> Value:
    """Each input pixel makes a patch, by a pointwise convolution, and the patches are added up."""
    axes, kernel, ones = len(extents), window.kernel, (1,) * len(extents)
    batch, depth, filters, taps = x.shape[0], w.shape[0] // group, w.shape[1], sizes.product(kernel)
    weights = transpose(reshape(w, group, depth, filters, taps), 0, 3, 2, 1)
    pointwise = reshape(weights, group * taps * filters, depth, *ones)
    y = apply("Conv", x, pointwise, strides=ones, dilations=ones, pads=(0, 0) * axes, group=group)
    by_tap = reshape(y, batch, group, taps, filters, *x.shape[2:])
    by_filter = transpose(by_tap, 0, 1, 3, 2, *range(4, by_tap.rank))
    return _added_up(reshape(by_filter, batch, group * filters, *kernel, *x.shape[2:]), window, extents)
