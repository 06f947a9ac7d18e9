"""Convolution over any number of spatial axes."""

from typing import Any

from tensmith.errors import ModelError
from tensmith.graph import facts, sizes
from tensmith.graph.expr import Expr, reduce, when
from tensmith.graph.nodes import Value
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.registry import Kind, operator
from tensmith.ops.tensor import Tensor
from tensmith.ops.window import Steps, Window


def _flops(y: Value, x: Value, w: Value, **attrs: Any) -> Size:
    return 2 * sizes.product(y.shape) * sizes.product(w.shape[1:])


@operator("Conv", Kind.REDUCTION, flops=_flops)
def conv(x: Tensor, w: Tensor, *, strides: Steps, dilations: Steps, pads: Shape, group: int = 1) -> Tensor:
    """Padding is explicit, and a bias is an Add of its own."""
    return convolved(x, w, strides, dilations, pads, group, 0)


def convolved(x: Tensor, w: Tensor, strides: Steps, dilations: Steps, pads: Shape, group: int, fill: int) -> Tensor:
    if x.dtype != w.dtype or x.rank != w.rank or x.rank < 3 or group < 1:
        raise ModelError(f"it cannot convolve {x.dtype} of rank {x.rank} with {w.dtype} of rank {w.rank}")
    filters, depth = w.shape[:2]
    facts.require(sizes.equal(x.shape[1], depth * group), "it has {} input channels, not {}", x.shape[1], depth * group)
    facts.require(sizes.equal(filters % group, 0), "{} filters cannot form {} groups", filters, group)
    window = Window(w.shape[2:], strides, dilations, pads)

    def at(n: Size, f: Size, *position: Size) -> Expr:
        def term(c: Size, *tap: Size) -> Expr:
            source = window.source(position, tap)
            element = x[(n, f // (filters // group) * depth + c, *source)].widened()
            return when(window.covers(source, x.shape[2:]), element, fill) * w[(f, c, *tap)].widened()

        return reduce("add", w.shape[1:], term).to(x.dtype)

    return Tensor((x.shape[0], filters, *window.output(x.shape[2:])), x.dtype, at)
