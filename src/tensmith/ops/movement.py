"""Operators that choose and arrange elements. Most become views, or part of the kernel that reads them."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from tensmith.errors import ModelError
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import INT64, Array
from tensmith.graph.expr import Expr, const, of_size, when, where
from tensmith.graph.nodes import Value
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.build import apply
from tensmith.ops.registry import Kind, composite, operator
from tensmith.ops.tensor import NotNative, Tensor, broadcast_shapes, replaced


def matching_runs(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """Cuts two shapes of one volume into as many runs of equal volume as can be proved."""
    runs, start = [], (0, 0)
    known = facts.current().holds
    for i in range(1, len(old)):
        volume = sizes.product(old[start[0] : i])
        for j in range(start[1] + 1, len(new)):
            if known(sizes.equal(volume, sizes.product(new[start[1] : j]))):
                runs.append((slice(start[0], i), slice(start[1], j)))
                start = (i, j)
                break
    return [*runs, (slice(start[0], None), slice(start[1], None))]


@operator("Reshape", Kind.MOVEMENT, numpy=lambda x, shape: x.reshape(shape))
def reshape(x: Tensor, *, shape: Shape) -> Tensor:
    """`shape` is explicit: no 0 that copies and no -1."""
    before, after = sizes.product(x.shape), sizes.product(shape)
    facts.require(sizes.equal(before, after), "{} elements cannot be reshaped to a shape of {} elements", before, after)

    def at(*i: Size) -> Expr:
        runs = matching_runs(x.shape, shape)
        return x[(j for old, new in runs for j in sizes.unflatten(sizes.flatten(i[new], shape[new]), x.shape[old]))]

    return Tensor(shape, x.dtype, at)


@operator("Transpose", Kind.MOVEMENT, numpy=lambda x, perm: x.transpose(perm))
def transpose(x: Tensor, *, perm: tuple[int, ...]) -> Tensor:
    if sorted(perm) != list(range(x.rank)):
        raise ModelError(f"{list(perm)} is not an order of {x.rank} axes")
    return Tensor(tuple(x.shape[p] for p in perm), x.dtype, lambda *i: x[(i[perm.index(a)] for a in range(x.rank))])


def _slice_array(x: Array, axes: Any, starts: Any, counts: Any, steps: Any) -> Array:
    for axis, start, count, step in zip(axes, starts, counts, steps, strict=True):
        x = x[(*(slice(None),) * axis, slice(start, None, step))][(*(slice(None),) * axis, slice(count))]
    return x


@operator("Slice", Kind.MOVEMENT, numpy=_slice_array)
def slice_(x: Tensor, *, axes: tuple[int, ...], starts: Shape, counts: Shape, steps: Shape) -> Tensor:
    """Along each of `axes`, `count` elements from `start`, all in range."""
    cuts = dict(zip(axes, zip(starts, counts, steps, strict=True), strict=True))
    every = [cuts.get(axis, (0, extent, 1)) for axis, extent in enumerate(x.shape)]
    shape = tuple(count for _, count, _ in every)
    return Tensor(shape, x.dtype, lambda *i: x[(start + i[a] * step for a, (start, _, step) in enumerate(every))])


@operator("Expand", Kind.MOVEMENT)
def expand(x: Tensor, *, shape: Shape) -> Tensor:
    for extent in shape:
        facts.require(sizes.at_least(extent, 0), "a size of {} is negative", extent)
    return x.broadcast_to(broadcast_shapes(x.shape, shape))


@operator("Tile", Kind.MOVEMENT, numpy=lambda x, repeats: np.tile(x, repeats))
def tile(x: Tensor, *, repeats: Shape) -> Tensor:
    if len(repeats) != x.rank:
        raise ModelError(f"it has {len(repeats)} repeats for a tensor of rank {x.rank}")
    for count in repeats:
        facts.require(sizes.at_least(count, 0), "it cannot repeat an axis {} times", count)
    shape = tuple(n * count for n, count in zip(x.shape, repeats, strict=True))
    return Tensor(shape, x.dtype, lambda *i: x[map(sizes.modulo, i, x.shape)])


@operator("Range", Kind.MAPPED)
def range_(*, start: Size, limit: Size, delta: Size) -> Tensor:
    """Always of int64."""
    facts.require(1 - sizes.equal(delta, 0), "its step is 0")
    count = sizes.maximum(-sizes.floordiv(start - limit, delta), 0)
    return Tensor((count,), INT64, lambda i: of_size(start + i * delta))


def piecewise(index: Size, ends: Sequence[Size], piece: Callable[[int], Expr]) -> Expr:
    """`piece(n)` where `index` lies from `ends[n]` up to `ends[n + 1]`, found by bisection."""

    def among(low: int, high: int) -> Expr:
        if high - low == 1:
            return piece(low)
        middle = (low + high) // 2
        before = sizes.less(index, ends[middle])
        if isinstance(before, int):
            return among(low, middle) if before else among(middle, high)
        return when(before, among(low, middle), among(middle, high))

    return among(0, len(ends) - 1)


@operator("Concat", Kind.MAPPED, numpy=lambda *xs, axis: np.concatenate(xs, axis))
def concat(*parts: Tensor, axis: int) -> Tensor:
    first = parts[0]
    axis, shape = first.axis(axis), first.shape
    for part in parts:
        if (part.rank, part.dtype) != (first.rank, first.dtype):
            raise ModelError("its inputs differ in rank or type")
        pairs = enumerate(zip(shape, part.shape, strict=True))
        shape = tuple(a if n == axis else facts.same(a, b, f"the sizes of axis {n}") for n, (a, b) in pairs)
    ends = list(accumulate((part.shape[axis] for part in parts), initial=0))

    def at(*i: Size) -> Expr:
        return piecewise(i[axis], ends, lambda n: parts[n][replaced(i, axis, i[axis] - ends[n])])

    return Tensor(replaced(shape, axis, ends[-1]), first.dtype, at)


def inside(position: Shape, shape: Shape) -> Size:
    axes = zip(position, shape, strict=True)
    return sizes.all_of(*(sizes.all_of(sizes.at_least(i, 0), sizes.less(i, n)) for i, n in axes))


@operator("Pad", Kind.MAPPED)
def pad(x: Tensor, constant_value: Tensor | None = None, *, pads: Shape, mode: str = "constant") -> Tensor:
    """`pads` has the start of every axis, then the end of every axis. Negative ones crop."""
    if len(pads) != 2 * x.rank:
        raise ModelError(f"it has {len(pads)} pads for a tensor of rank {x.rank}")
    starts, ends = pads[: x.rank], pads[x.rank :]
    shape = tuple(n + a + b for n, a, b in zip(x.shape, starts, ends, strict=True))
    # Cropping comes first: the other modes repeat only what it leaves.
    cut = [sizes.maximum(-start, 0) for start in starts]
    left = [n - skipped + sizes.minimum(end, 0) for n, skipped, end in zip(x.shape, cut, ends, strict=True)]
    for extent, kept, padded in zip(x.shape, left, shape, strict=True):
        facts.require(sizes.at_least(padded, 0), "cropping an axis of size {} leaves {}", extent, padded)
        if mode != "constant":
            facts.require(sizes.any_of(sizes.less(0, kept), sizes.equal(padded, 0)), "an empty axis cannot be padded")
    if constant_value is not None:
        facts.same(sizes.product(constant_value.shape), 1, "the numbers of values given and needed")
        if constant_value.dtype != x.dtype:
            raise ModelError(f"it cannot pad {x.dtype} with {constant_value.dtype}")
    if mode not in ("constant", "edge", "wrap", "reflect"):
        raise NotNative(f"it pads by {mode!r}")

    def folded(i: Size, n: Size, once: bool) -> Size:
        if inside((i,), (n,)) == 1:
            return i
        if mode == "reflect":
            period = sizes.maximum(2 * n - 2, 1)
            phase = sizes.maximum(i, -i) if once else i % period
            return sizes.minimum(phase, period - phase)
        if mode == "wrap":
            return i + n * (sizes.less(i, 0) - sizes.at_least(i, n)) if once else i % n
        return sizes.clamp(i, 0, n - 1)

    # Pads that are shorter than their axis fold over once, which needs no division.
    short = sizes.all_of(*(sizes.less(pad, n) for pad, n in zip(pads, left * 2, strict=True) if pad != 0))

    def at(*i: Size) -> Expr:
        source = tuple(j - start for j, start in zip(i, starts, strict=True))
        kept = tuple(j - first for j, first in zip(source, cut, strict=True))

        def border(once: bool) -> Expr:
            within = tuple(first + folded(j, n, once) for j, first, n in zip(kept, cut, left, strict=True))
            return when(inside(kept[-1:], tuple(left[-1:])), x[(*within[:-1], *source[-1:])], x[within])

        if mode != "constant":
            # The interior needs no folding, and so is read as whole vectors. So is that of a row above or below it.
            return when(inside(kept, tuple(left)), x[source], when(short, border(True), border(False)))
        fill = constant_value[(0,) * constant_value.rank] if constant_value else const(0, x.dtype)
        return when(inside(source, x.shape), x[source], fill)

    return Tensor(shape, x.dtype, at)


@operator("Trilu", Kind.MAPPED)
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    if x.rank < 2:
        raise ModelError(f"it takes matrices, not a tensor of rank {x.rank}")
    if k is not None:
        facts.same(sizes.product(k.shape), 1, "the numbers of diagonals given and needed")

    def at(*i: Size) -> Expr:
        diagonal, edge = of_size(i[-1] - i[-2]), k[(0,) * k.rank].to(INT64) if k else 0
        return where(diagonal >= edge if upper else diagonal <= edge, x[i], 0)

    return Tensor(x.shape, x.dtype, at)


def _blocks(x: Value, blocksize: int, mode: str) -> Shape:
    if x.rank != 4 or blocksize < 1 or mode not in ("DCR", "CRD"):
        raise ModelError(f"it cannot move blocks of {blocksize} in the order {mode!r} in a tensor of rank {x.rank}")
    return x.shape


def _regrouped(x: Value, parts: Shape, perm: tuple[int, ...], shape: Shape) -> Value:
    return apply("Reshape", apply("Transpose", apply("Reshape", x, shape=parts), perm=perm), shape=shape)


@composite("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (n, depth, h, w), b = _blocks(x, blocksize, mode), blocksize
    c = depth // (b * b)
    if mode == "DCR":
        return _regrouped(x, (n, b, b, c, h, w), (0, 3, 4, 1, 5, 2), (n, c, h * b, w * b))
    return _regrouped(x, (n, c, b, b, h, w), (0, 1, 4, 2, 5, 3), (n, c, h * b, w * b))


@composite("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (n, c, h, w), b = _blocks(x, blocksize, mode), blocksize
    perm = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return _regrouped(x, (n, c, h // b, b, w // b, b), perm, (n, c * b * b, h // b, w // b))
