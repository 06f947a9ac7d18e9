"""ONNX Runtime's operators on channels in blocks, as (batch, blocks, height, width, block) under a shape of rank 4.

Each gives its result in that order, which is what any other node must see. The next of them looks back through the
nodes that the order does not matter to, and takes the plain image. So in the end nothing is reordered.
"""

from typing import Any

from tensmith.errors import ModelError
from tensmith.frontend.read.binding import contributed
from tensmith.frontend.read.contributed.block_size import BLOCKED, block_size
from tensmith.frontend.read.contributed.layers import fused_conv
from tensmith.frontend.read.contributed.norms import channels_first, channels_to_last
from tensmith.frontend.read.scope import Scope
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import FLOAT32
from tensmith.graph.nodes import Value, constant
from tensmith.graph.sizes import Shape
from tensmith.ops.build import apply, narrow, reshape, standing_for, transpose
from tensmith.ops.registry import Kind, kind_of


def _block(scope: Scope) -> int:
    context = scope.context
    context.channel_block = context.channel_block or block_size(scope.source)
    return context.channel_block


def _as_image(shape: Shape, block: int) -> Shape | None:
    """Around a sum that broadcasts, a tensor has its blocks as a fifth axis."""
    if len(shape) == 5 and shape[4] == block:
        return shape[0], shape[1] * block, *shape[2:4]
    return shape if len(shape) == 4 and shape[1] % block == 0 else None


def _alike(a: Shape | None, b: Shape | None) -> bool:
    return a is not None and b is not None and len(a) == len(b) and all(map(facts.assume, map(sizes.equal, a, b)))


def _in_blocks(scope: Scope, image: Value) -> Value:
    (batch, channels, height, width), block = image.shape, _block(scope)
    facts.require(sizes.equal(channels % block, 0), "{} channels do not fill blocks of {}", channels, block)
    blocks = transpose(reshape(image, batch, channels // block, block, height, width), 0, 1, 3, 4, 2)
    result = reshape(blocks, *image.shape)
    scope.context.plain_images[result] = image
    return result


def _plain(scope: Scope, x: Value) -> Value:
    known = scope.context.plain_images
    if x not in known:
        with standing_for(x.node.origins if x.node else ()):
            known[x] = _from_plain_operands(scope, x) or _reordered(x, _block(scope))
    return known[x]


def _from_plain_operands(scope: Scope, x: Value) -> Value | None:
    block, node = _block(scope), x.node
    if node is None or (shape := _as_image(x.shape, block)) is None:
        return None
    if node.op == "Reshape":
        return _plain(scope, node.operands[0]) if _alike(_as_image(node.operands[0].shape, block), shape) else None
    tensors = [v for v in node.operands if v.shape != ()]
    if node.op == "Concat":
        fits = x.rank == 4 and node.attrs["axis"] % 4 == 1 and all(_as_image(v.shape, block) for v in tensors)
    elif x.rank == 5:
        fits = all(v.rank == 5 and v.shape[1::3] == x.shape[1::3] for v in tensors)
    else:
        fits = all(_alike(v.shape, shape) for v in tensors)
    if not fits or (node.op != "Concat" and kind_of(node) is not Kind.ELEMENTWISE):
        return None
    return apply(node.op, *(_plain(scope, v) if v and v in tensors else v for v in node.inputs), **node.attrs)


def _reordered(x: Value, block: int) -> Value:
    if (shape := _as_image(x.shape, block) or x.shape) and len(shape) != 4:
        raise ModelError(f"it takes images of rank 4, not {x.rank}")
    batch, channels, height, width = shape
    facts.require(sizes.equal(channels % block, 0), "{} channels do not fill blocks of {}", channels, block)
    return reshape(transpose(reshape(x, batch, channels // block, height, width, block), 0, 1, 4, 2, 3), *shape)


@contributed("ReorderInput", domain=BLOCKED)
def reorder_input(x: Value, *, scope: Scope, channels_last: int = 0) -> Value:
    if x.rank != 4:
        raise ModelError(f"it takes images of rank 4, not {x.rank}")
    x = channels_first(x) if channels_last else x
    if (lacking := -x.shape[1] % _block(scope)) != 0:
        x = apply("Pad", x, pads=(0, 0, 0, 0, 0, lacking, 0, 0))
    return _in_blocks(scope, x)


@contributed("ReorderOutput", domain=BLOCKED)
def reorder_output(x: Value, *, scope: Scope, channels: int, channels_last: int = 0) -> Value:
    x = _plain(scope, x)
    facts.require(
        sizes.at_least(x.shape[1], channels) * (channels > 0), "it cannot take {} of {} channels", channels, x.shape[1]
    )
    x = narrow(x, 1, 0, channels)
    return channels_to_last(x) if channels_last else x


@contributed("Conv", domain=BLOCKED)
def conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    skip: Value | None = None,
    *,
    scope: Scope,
    group: int = 1,
    **attrs: Any,
) -> Value:
    if w.rank != 4 or not isinstance(w.shape[1], int):
        raise ModelError("its filters must have rank 4, and a fixed number of channels")
    (outputs, inputs, height, width), block = w.shape, _block(scope)
    inner = block if sizes.at_least(inputs, block) else 1
    blocks = reshape(w, outputs // block, inputs // inner, height, width, inner, block)
    w = reshape(transpose(blocks, 0, 5, 1, 4, 2, 3), *w.shape)
    image = x if inner == 1 and group == 1 else _plain(scope, x)
    return _in_blocks(
        scope, fused_conv(image, w, bias, skip and _plain(scope, skip), scope=scope, group=group, **attrs)
    )


@contributed("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", domain=BLOCKED)
def pool(x: Value, *, scope: Scope, op: str, **attrs: Any) -> Value:
    return _in_blocks(scope, scope.standard(op, _plain(scope, x), **attrs))


@contributed("Upsample", domain=BLOCKED)
def upsample(
    x: Value,
    *,
    scope: Scope,
    scales: tuple[int, ...],
    mode: str = "nearest",
    coordinate_transformation_mode: str = "asymmetric",
) -> Value:
    style = {"mode": mode, "coordinate_transformation_mode": coordinate_transformation_mode, "nearest_mode": "floor"}
    return _in_blocks(scope, scope.standard("Resize", _plain(scope, x), None, constant(scales, FLOAT32), **style))
