"""Convolution over any number of spatial axes."""

from typing import Any, Unpack

from tensmith.errors import ModelError
from tensmith.graph import facts, sizes
from tensmith.graph.expr import Expr, reduce
from tensmith.graph.nodes import Value
from tensmith.graph.sizes import Size
from tensmith.ops.registry import Kind, operator
from tensmith.ops.tensor import Tensor
from tensmith.ops.window import Geometry, Window


def _flops(y: Value, x: Value, w: Value, **attrs: Any) -> Size:
    return 2 * sizes.product(y.shape) * sizes.product(w.shape[1:])


@operator("Conv", Kind.REDUCTION, flops=_flops)
def conv(x: Tensor, w: Tensor, *, group: int = 1, **geometry: Unpack[Geometry]) -> Tensor:
    """Padding is explicit, and a bias is an Add of its own."""
    return convolved(x, w, group, geometry, fill=0)


def convolved(x: Tensor, w: Tensor, group: int, geometry: Geometry, fill: int) -> Tensor:
    if x.dtype != w.dtype or x.rank != w.rank or x.rank < 3 or group < 1:
        raise ModelError(f"it cannot convolve {x.dtype} of rank {x.rank} with {w.dtype} of rank {w.rank}")
    filters, depth = w.shape[:2]
    facts.require(sizes.equal(x.shape[1], depth * group), "it has {} input channels, not {}", x.shape[1], depth * group)
    facts.require(sizes.equal(filters % group, 0), "{} filters cannot form {} groups", filters, group)
    window = Window(w.shape[2:], **geometry)

    def at(n: Size, f: Size, *position: Size) -> Expr:
        def term(c: Size, *tap: Size) -> Expr:
            channel = f // (filters // group) * depth + c
            return window.read(x, (n, channel), position, tap, fill) * w[(f, c, *tap)].widened()

        return reduce("add", w.shape[1:], term).to(x.dtype)

    return Tensor((x.shape[0], filters, *window.output(x.shape[2:])), x.dtype, at)
