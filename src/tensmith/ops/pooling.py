"""Pooling over a sliding window, or over whole planes."""

from collections.abc import Callable
from typing import Any, Unpack

from tensmith.errors import ModelError
from tensmith.graph import sizes
from tensmith.graph.dtypes import INT64, arithmetic_type
from tensmith.graph.expr import Expr, call, is_nan, neutral, of_size, reduce, when, where
from tensmith.graph.nodes import Value
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.build import apply, cast, widened
from tensmith.ops.registry import Kind, alias, composite, operator
from tensmith.ops.tensor import Tensor
from tensmith.ops.window import Geometry, Steps, Window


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


@operator("AveragePool", Kind.REDUCTION, flops=_flops)
def average_pool(
    x: Tensor, *, kernel_shape: Steps, ceil_mode: int = 0, count_include_pad: int = 0, **geometry: Unpack[Geometry]
) -> Tensor:
    window = Window(kernel_shape, **geometry)

    def taps_counted(axis: int, first: Size) -> Size:
        # Padding may count in the divisor. What overhangs the padding never does.
        start, end = window.starts[axis], window.ends[axis]
        if not ceil_mode and (count_include_pad or start == end == 0):
            return kernel_shape[axis]
        low, high = (-start, x.shape[2 + axis] + end) if count_include_pad else (0, x.shape[2 + axis])
        before, through = (sizes.ceildiv(edge - first, window.dilations[axis]) for edge in (low, high))
        return sizes.clamp(through, 0, kernel_shape[axis]) - sizes.clamp(before, 0, kernel_shape[axis])

    def average(total: Expr, position: Shape) -> Expr:
        corner = window.source(position, (0,) * len(position))
        return total / of_size(sizes.product(taps_counted(*place) for place in enumerate(corner)), total.dtype)

    return _pooled(x, window, ceil_mode, "add", average)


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
