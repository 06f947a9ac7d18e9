"""Convolution and pooling: defaults are filled in, and automatic padding is made explicit."""

from typing import Any

from tensmith.errors import ModelError
from tensmith.frontend.binding import reader
from tensmith.graph import facts, sizes
from tensmith.graph.nodes import Value
from tensmith.graph.sizes import Shape
from tensmith.ops.build import apply, per_channel
from tensmith.ops.window import Window

Steps = tuple[int, ...]


def window_attributes(
    x: Value, kernel: Shape, auto_pad: str = "NOTSET", strides: Steps = (), dilations: Steps = (), pads: Shape = ()
) -> dict[str, Any]:
    axes = len(kernel)
    if x.rank != axes + 2:
        raise ModelError(f"its window has {axes} axes, but its input has rank {x.rank}")
    given = pads if pads and auto_pad != "VALID" else (0, 0) * axes
    window = Window(kernel, strides or (1,) * axes, dilations or (1,) * axes, given)
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        each = zip(x.shape[2:], window.strides, window.spans, strict=True)
        totals = [sizes.maximum((sizes.ceildiv(n, stride) - 1) * stride + span - n, 0) for n, stride, span in each]
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        given = (*less, *more) if auto_pad == "SAME_UPPER" else (*more, *less)
    return {"strides": window.strides, "dilations": window.dilations, "pads": given}


@reader("Conv")
def conv(
    x: Value, w: Value, b: Value | None = None, *, group: int = 1, kernel_shape: Steps = (), **window: Any
) -> Value:
    y = apply("Conv", x, w, group=group, **window_attributes(x, w.shape[2:], **window))
    if b is None:
        return y
    facts.same(sizes.product(b.shape), y.shape[1], "the numbers of biases and filters")
    return apply("Add", y, per_channel(b, y.rank))


@reader("MaxPool")
def max_pool(x: Value, *, kernel_shape: Steps, ceil_mode: int = 0, storage_order: int = 0, **window: Any) -> Value:
    geometry = window_attributes(x, kernel_shape, **window)
    return apply("MaxPool", x, kernel_shape=kernel_shape, ceil_mode=ceil_mode, **geometry)


@reader("AveragePool")
def average_pool(
    x: Value, *, kernel_shape: Steps, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any
) -> Value:
    geometry = window_attributes(x, kernel_shape, **window) | {"count_include_pad": count_include_pad}
    return apply("AveragePool", x, kernel_shape=kernel_shape, ceil_mode=ceil_mode, **geometry)
