"""Pooling over a sliding window, or over whole planes."""

from collections.abc import Callable
from typing import Any

from tensmith.graph import sizes
from tensmith.graph.expr import Expr, neutral, of_size, reduce, when
from tensmith.graph.nodes import Value
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.build import apply
from tensmith.ops.registry import Kind, alias, operator
from tensmith.ops.tensor import Tensor
from tensmith.ops.window import Steps, Window


def _flops(y: Value, x: Value, kernel_shape: Shape, **attrs: Any) -> Size:
    return sizes.product(y.shape) * sizes.product(kernel_shape)


def _pooled(x: Tensor, window: Window, ceil_mode: int, kind: str, finish: Callable[[Expr, Shape], Expr]) -> Tensor:
    def at(n: Size, c: Size, *position: Size) -> Expr:
        def term(*tap: Size) -> Expr:
            source = window.source(position, tap)
            element = x[(n, c, *source)].widened()
            return when(window.covers(source, x.shape[2:], ceil_mode), element, neutral(kind, element.dtype))

        return finish(reduce(kind, window.kernel, term), position).to(x.dtype)

    return Tensor((*x.shape[:2], *window.output(x.shape[2:], ceil_mode)), x.dtype, at)


@operator("MaxPool", Kind.REDUCTION, flops=_flops)
def max_pool(
    x: Tensor, *, kernel_shape: Steps, strides: Steps, dilations: Steps, pads: Shape, ceil_mode: int = 0
) -> Tensor:
    return _pooled(x, Window(kernel_shape, strides, dilations, pads), ceil_mode, "max", lambda largest, _: largest)


@operator("AveragePool", Kind.REDUCTION, flops=_flops)
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Steps,
    strides: Steps,
    dilations: Steps,
    pads: Shape,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    window = Window(kernel_shape, strides, dilations, pads)

    def taps_counted(axis: int, first: Size) -> Size:
        # Padding may count in the divisor. What overhangs the padding never does.
        start, end = window.starts[axis], window.ends[axis]
        if not ceil_mode and (count_include_pad or start == end == 0):
            return kernel_shape[axis]
        low, high = (-start, x.shape[2 + axis] + end) if count_include_pad else (0, x.shape[2 + axis])
        before, through = (
            sizes.clamp(sizes.ceildiv(e - first, dilations[axis]), 0, kernel_shape[axis]) for e in (low, high)
        )
        return through - before

    def average(total: Expr, position: Shape) -> Expr:
        corner = window.source(position, (0,) * len(position))
        return total / of_size(sizes.product(taps_counted(*place) for place in enumerate(corner)), total.dtype)

    return _pooled(x, window, ceil_mode, "add", average)


@alias("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return apply("ReduceMean", x, axes=tuple(range(2, x.rank)))


@alias("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return apply("ReduceMax", x, axes=tuple(range(2, x.rank)))
