"""The less common operators over a window: p-norms, the position of a maximum, and local response normalization."""

import math

from tensmith.errors import ModelError
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32, FLOATS, HALVES, INT64
from tensmith.graph.expr import Expr, call, exp, is_nan, neutral, of_size, reduce, when, where
from tensmith.graph.nodes import Value
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.build import apply, cast
from tensmith.ops.movement import inside
from tensmith.ops.registry import Kind, composite, operator
from tensmith.ops.tensor import Tensor
from tensmith.ops.window import Steps, Window


def _powers(x: Value, p: int) -> Value:
    if p < 1:
        raise ModelError(f"p is {p}, but must be positive")
    return apply("Pow", apply("Abs", cast(x, FLOAT32) if x.dtype in HALVES else x), p)


@composite("LpPool")
def lp_pool(
    x: Value, *, kernel_shape: Steps, strides: Steps, dilations: Steps, pads: Shape, ceil_mode: int = 0, p: int = 2
) -> Value:
    window = Window(kernel_shape, strides, dilations, pads)
    # With the overhang counted as padding, every window has the same divisor.
    each = zip(window.output(x.shape[2:], ceil_mode), strides, window.spans, x.shape[2:], window.starts, strict=True)
    ends = (sizes.maximum((count - 1) * stride + span - n - start, 0) for count, stride, span, n, start in each)
    geometry = {"strides": strides, "dilations": dilations, "pads": (*window.starts, *ends) if ceil_mode else pads}
    mean = apply("AveragePool", _powers(x, p), kernel_shape=kernel_shape, count_include_pad=1, **geometry)
    return cast(apply("Pow", apply("Mul", mean, math.prod(kernel_shape)), 1 / p), x.dtype)


@composite("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return cast(apply("Pow", apply("ReduceSum", _powers(x, p), axes=tuple(range(2, x.rank))), 1 / p), x.dtype)


@operator("MaxPoolIndices", Kind.REDUCTION)
def max_pool_indices(
    x: Tensor, *, kernel_shape: Steps, strides: Steps, dilations: Steps, pads: Shape, ceil_mode: int, storage_order: int
) -> Tensor:
    """MaxPool's second output: the flat offset in `x` of the first largest element of each window."""
    window, extents = Window(kernel_shape, strides, dilations, pads), x.shape[2:]

    def at(n: Size, c: Size, *position: Size) -> Expr:
        def element(*tap: Size) -> Expr:
            source = window.source(position, tap)
            value = x[(n, c, *source)].widened()
            return when(inside(source, extents), value, neutral("max", value.dtype))

        largest = reduce("max", kernel_shape, element)

        def offset(*tap: Size) -> Expr:
            source, never = window.source(position, tap), neutral("min", INT64)
            found = element(*tap).equals(largest) | is_nan(element(*tap))
            return when(inside(source, extents), where(found, of_size(sizes.flatten(source, extents)), never), never)

        flat = reduce("min", kernel_shape, offset)
        if storage_order:
            rest, flat = flat, of_size(0)
            for extent in map(of_size, reversed(extents)):
                rest, flat = rest / extent, flat * extent + call("rem", rest, extent)
        return flat + of_size((n * x.shape[1] + c) * sizes.product(extents))

    return Tensor((*x.shape[:2], *window.output(extents, ceil_mode)), INT64, at)


@operator("LRN", Kind.REDUCTION)
def local_response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    if x.rank < 2 or size < 1 or x.dtype not in FLOATS:
        raise ModelError(f"it cannot normalize {size} channels of {x.dtype} of rank {x.rank}")

    def at(n: Size, c: Size, *position: Size) -> Expr:
        def square(tap: Size) -> Expr:
            channel = c + tap - (size - 1) // 2
            element = x[(n, channel, *position)].widened()
            return when(inside((channel,), x.shape[1:2]), element * element, 0)

        energy = bias + reduce("add", (size,), square) * (alpha / size)
        return (x[(n, c, *position)].widened() * exp(call("log", energy) * -beta)).to(x.dtype)

    return Tensor(x.shape, x.dtype, at)
