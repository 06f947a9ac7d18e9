"""Pooling over a sliding window, or over whole planes."""

import math
from collections.abc import Callable
from typing import Any, Unpack

from tensmith.errors import ModelError
from tensmith.graph import sizes
from tensmith.graph.dtypes import HALVES, INT64, DType, arithmetic_type
from tensmith.graph.expr import Expr, call, is_nan, neutral, of_size, reduce, when, where
from tensmith.graph.nodes import Node, Value
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.build import apply, cast, widened
from tensmith.ops.registry import Kind, alias, composite, operator
from tensmith.ops.tensor import Tensor
from tensmith.ops.window import Geometry, Steps, Window

POOLS = ("AveragePool", "MaxPool", "SumPool")
_STEPS = ("kernel_shape", "strides", "dilations")


def _flops(y: Value, x: Value, kernel_shape: Shape, **attrs: Any) -> Size:
    return sizes.product(y.shape) * sizes.product(kernel_shape)


def _pooled(x: Tensor, window: Window, ceil_mode: int, kind: str, finish: Callable[[Expr, Shape], Expr]) -> Tensor:
    def at(n: Size, c: Size, *position: Size) -> Expr:
        padding = neutral(kind, arithmetic_type(x.dtype))
        combined = reduce(kind, window.kernel, lambda *tap: window.read(x, (n, c), position, tap, padding, ceil_mode))
        return finish(combined, position).to(x.dtype)

    return Tensor((*x.shape[:2], *window.output(x.shape[2:], ceil_mode)), x.dtype, at)


@operator("MaxPool", Kind.REDUCTION, flops=_flops)
def max_pool(x: Tensor, *, kernel_shape: Steps, ceil_mode: int = 0, **geometry: Unpack[Geometry]) -> Tensor:
    return _pooled(x, Window(kernel_shape, **geometry), ceil_mode, "max", lambda largest, _: largest)


@operator("MaxPoolIndices", Kind.REDUCTION)
def max_pool_indices(
    x: Tensor, *, kernel_shape: Steps, ceil_mode: int, storage_order: int, **geometry: Unpack[Geometry]
) -> Tensor:
    """MaxPool's second output: the flat offset in `x` of the first largest element of each window."""
    window, extents = Window(kernel_shape, **geometry), x.shape[2:]

    def at(n: Size, c: Size, *position: Size) -> Expr:
        def element(*tap: Size) -> Expr:
            return window.read(x, (n, c), position, tap, neutral("max", arithmetic_type(x.dtype)), ceil_mode)

        largest = reduce("max", kernel_shape, element)

        def offset(*tap: Size) -> Expr:
            source, never = window.source(position, tap), neutral("min", INT64)
            found = element(*tap).equals(largest) | is_nan(element(*tap))
            candidate = where(found, of_size(sizes.flatten(source, extents)), never)
            return when(window.covers(source, extents, ceil_mode), candidate, never)

        flat = reduce("min", kernel_shape, offset)
        if storage_order:
            rest, flat = flat, of_size(0)
            for extent in map(of_size, reversed(extents)):
                rest, flat = rest / extent, flat * extent + call("rem", rest, extent)
        return flat + of_size((n * x.shape[1] + c) * sizes.product(extents))

    return Tensor((*x.shape[:2], *window.output(extents, ceil_mode)), INT64, at)


def _taps_counted(window: Window, extents: Shape, position: Shape, ceil_mode: int, count_include_pad: int) -> Size:
    """Padding may count in an average's divisor. What overhangs the padding never does."""

    def along(axis: int, first: Size) -> Size:
        start, end, taps = window.starts[axis], window.ends[axis], window.kernel[axis]
        if not ceil_mode and (count_include_pad or start == end == 0):
            return taps
        low, high = (-start, extents[axis] + end) if count_include_pad else (0, extents[axis])
        before, through = (sizes.ceildiv(edge - first, window.dilations[axis]) for edge in (low, high))
        return sizes.clamp(through, 0, taps) - sizes.clamp(before, 0, taps)

    return sizes.product(along(*place) for place in enumerate(window.source(position, (0,) * len(position))))


@operator("AveragePool", Kind.REDUCTION, flops=_flops)
def average_pool(
    x: Tensor, *, kernel_shape: Steps, ceil_mode: int = 0, count_include_pad: int = 0, **geometry: Unpack[Geometry]
) -> Tensor:
    window = Window(kernel_shape, **geometry)

    def average(total: Expr, position: Shape) -> Expr:
        return total / of_size(_taps_counted(window, x.shape[2:], position, ceil_mode, count_include_pad), total.dtype)

    return _pooled(x, window, ceil_mode, "add", average)


@operator("TapsCounted", Kind.MAPPED)
def taps_counted(
    *,
    extents: Shape,
    dtype: DType,
    kernel_shape: Steps,
    ceil_mode: int,
    count_include_pad: int,
    **geometry: Unpack[Geometry],
) -> Tensor:
    """AveragePool's divisor at each position of a plane."""
    window = Window(kernel_shape, **geometry)

    def at(*i: Size) -> Expr:
        return of_size(_taps_counted(window, extents, i, ceil_mode, count_include_pad), dtype)

    return Tensor(window.output(extents, ceil_mode), dtype, at)


def in_simpler_pools(node: Node) -> Value | None:
    """A large window as one axis after another, and divisors that vary as a table which serves every plane."""
    (x,), attrs = node.operands, dict(node.attrs)
    kernel, strides, pads, axes = attrs["kernel_shape"], attrs["strides"], attrs["pads"], x.rank - 2
    # Along the first axis, windows are summed at every position of the others. Storing those costs about eight taps.
    # A long stride along a row makes a tap twice as costly.
    rest = math.prod(kernel[1:]) * (2 if strides[-1] > 2 and kernel[0] > strides[0] else 1)
    apart = kernel[0] * math.prod(strides[1:]) + rest + 8 < kernel[0] * rest
    is_average = node.op == "AveragePool"
    varies = is_average and (attrs["ceil_mode"] or (not attrs["count_include_pad"] and set(pads) != {0}))
    if x.dtype in HALVES or not (apart or varies):
        return None
    op, y = "SumPool" if is_average else node.op, x
    for taken in (range(1), range(1, axes)) if apart else (range(axes),):
        steps = {name: tuple(attrs[name][a] if a in taken else 1 for a in range(axes)) for name in _STEPS}
        own = tuple(pad if place % axes in taken else 0 for place, pad in enumerate(pads))
        y = apply(op, y, ceil_mode=attrs["ceil_mode"], pads=own, **steps)
    if varies:
        return apply("Div", y, apply("TapsCounted", extents=x.shape[2:], dtype=x.dtype, **attrs))
    return apply("Div", y, math.prod(kernel)) if is_average else y


@operator("SumPool", Kind.REDUCTION, flops=_flops)
def sum_pool(x: Tensor, *, kernel_shape: Steps, ceil_mode: int = 0, **geometry: Unpack[Geometry]) -> Tensor:
    return _pooled(x, Window(kernel_shape, **geometry), ceil_mode, "add", lambda total, _: total)


@alias("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return apply("ReduceMean", x, axes=tuple(range(2, x.rank)))


@alias("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return apply("ReduceMax", x, axes=tuple(range(2, x.rank)))


def _powers(x: Value, p: int) -> Value:
    if p < 1:
        raise ModelError(f"p is {p}, but must be positive")
    return apply("Pow", apply("Abs", widened(x)), p)


@composite("LpPool")
def lp_pool(x: Value, *, kernel_shape: Steps, ceil_mode: int = 0, p: int = 2, **geometry: Unpack[Geometry]) -> Value:
    total = apply("SumPool", _powers(x, p), kernel_shape=kernel_shape, ceil_mode=ceil_mode, **geometry)
    return cast(apply("Pow", total, 1 / p), x.dtype)


@composite("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return cast(apply("Pow", apply("ReduceSum", _powers(x, p), axes=tuple(range(2, x.rank))), 1 / p), x.dtype)
