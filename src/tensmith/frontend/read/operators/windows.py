"""Convolution and pooling: defaults are filled in, and automatic padding is made explicit."""

from collections.abc import Sequence
from typing import Any

from tensmith.errors import ModelError
from tensmith.frontend.read.binding import reader
from tensmith.graph import sizes
from tensmith.graph.nodes import Value, constant
from tensmith.graph.sizes import Shape
from tensmith.ops.build import apply, reshape
from tensmith.ops.transposed import transposed_extents, with_bias
from tensmith.ops.window import Steps, Window


def window_attributes(x: Value, kernel: Shape, auto_pad: str = "NOTSET", **attrs: Any) -> dict[str, Any]:
    """`attrs`, with explicit strides, dilations and pads."""
    axes, pads = len(kernel), attrs.get("pads")
    if x.rank != axes + 2:
        raise ModelError(f"its window has {axes} axes, but its input has rank {x.rank}")
    given = pads if pads and auto_pad != "VALID" else (0, 0) * axes
    window = Window(kernel, attrs.get("strides") or (1,) * axes, attrs.get("dilations") or (1,) * axes, given)
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        each = zip(x.shape[2:], window.strides, window.spans, strict=True)
        totals = [sizes.maximum((sizes.ceildiv(n, stride) - 1) * stride + span - n, 0) for n, stride, span in each]
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        given = (*less, *more) if auto_pad == "SAME_UPPER" else (*more, *less)
    return attrs | {"strides": window.strides, "dilations": window.dilations, "pads": given}


@reader("ConvInteger", "QLinearConv", "DeformConv")
def convolution(*operands: Any, op: str, group: int = 1, kernel_shape: Steps = (), **attrs: Any) -> Value:
    weights = operands[3 if op == "QLinearConv" else 1]
    return apply(op, *operands, group=group, **window_attributes(operands[0], weights.shape[2:], **attrs))


@reader("Conv")
def conv(x: Value, w: Value, b: Value | None = None, **attrs: Any) -> Value:
    return with_bias(convolution(x, w, op="Conv", **attrs), b)


@reader("ConvTranspose")
def conv_transpose(
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Steps = (),
    auto_pad: str = "NOTSET",
    output_padding: Steps = (),
    output_shape: Steps = (),
    **window: Any,
) -> Value:
    kernel = w.shape[2:]
    attrs = window_attributes(x, kernel, "VALID" if auto_pad == "VALID" else "NOTSET", **window)
    extra = output_padding or (0,) * len(kernel)
    if len(extra) != len(kernel) or 0 < len(output_shape) < len(kernel):
        raise ModelError(f"its output's padding or shape is not for {len(kernel)} axes")
    if output_shape or auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        each = list(zip(x.shape[2:], attrs["strides"], Window(kernel, **attrs).spans, extra, strict=True))
        wanted = output_shape[-len(kernel) :] or [n * stride for n, stride, _, _ in each]
        totals = [(n - 1) * s + span + more - m for (n, s, span, more), m in zip(each, wanted, strict=True)]
        # An output that is larger than the filters reach grows at its end.
        starts = [sizes.maximum(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0) for total in totals]
        attrs["pads"] = (*starts, *(total - start for total, start in zip(totals, starts, strict=True)))
    return with_bias(apply("ConvTranspose", x, w, group=group, output_padding=extra, **attrs), b)


@reader("Col2Im")
def col2im(
    x: Value, *, image_shape: Shape, block_shape: Shape, strides: Steps = (), dilations: Steps = (), pads: Steps = ()
) -> Value:
    ones = (1,) * len(block_shape)
    window = {"strides": strides or ones, "dilations": dilations or ones, "pads": pads or (0, 0) * len(ones)}
    return apply("Col2Im", x, image_shape=image_shape, block_shape=block_shape, **window)


@reader("AveragePool", "LpPool")
def pool(x: Value, *, op: str, ceil_mode: int = 0, **attrs: Any) -> Value:
    return apply(op, x, ceil_mode=ceil_mode, **window_attributes(x, attrs["kernel_shape"], **attrs))


@reader("MaxPool")
def max_pool(x: Value, *, outputs: Sequence[str], storage_order: int = 0, **attrs: Any) -> list[Value]:
    y = pool(x, op="MaxPool", **attrs)
    return [y, pool(x, op="MaxPoolIndices", storage_order=storage_order, **attrs)] if any(outputs[1:]) else [y]


@reader("MaxUnpool")
def max_unpool(
    x: Value, indices: Value, *, kernel_shape: Steps, output_shape: Shape | None = None, **window: Any
) -> Value:
    spread = Window(kernel_shape, **window_attributes(x, kernel_shape, **window))
    shape = output_shape or (*x.shape[:2], *transposed_extents(spread, x.shape[2:], (0,) * len(kernel_shape)))
    zeros = apply("Expand", constant(0, x.dtype), shape=shape)
    indices = apply("CheckPositions", indices, extent=sizes.product(shape))
    flat = (reshape(v, sizes.product(v.shape)) for v in (zeros, indices, x))
    return reshape(apply("ScatterElements", *flat), *shape)
