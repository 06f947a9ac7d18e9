"""Finds where a quantized graph can compute in integers.

Every spelling (QDQ, QLinear*, MatMulInteger, ConvInteger) comes down to one: a product of unsigned bytes with signed
weights, followed by elementwise corrections that become its epilogue.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import FLOAT32, INT8, INT32, UINT8, Array
from tensmith.graph.nodes import Graph, Node, Value, constant
from tensmith.graph.sizes import Shape
from tensmith.ops import build
from tensmith.ops.build import apply, as_column, expand, per_channel, reshape
from tensmith.ops.rebuild import Change, rebuild, with_inputs
from tensmith.ops.registry import OPERATORS, Kind
from tensmith.ops.tensor import replaced
from tensmith.schedule.compressed import dequantized_weights
from tensmith.schedule.siblings import merge_siblings

# A dot-product instruction sums this many neighbouring bytes.
WORD = 4
# No more products of a byte and a weight than this can overflow int32.
DEEPEST = 2**31 // (255 * 128)


def _unsigned(x: Value) -> Value:
    """Signed bytes plus 128."""
    return x if x.dtype == UINT8 else _stored_unsigned(x) or apply("BitwiseXor", build.cast(x, UINT8), 128)


def _as_signed(unsigned: Value) -> Value:
    """Signed activations are stored unsigned, as the integer kernels read them. Their readers look through this."""
    return build.cast(apply("BitwiseXor", unsigned, 128), INT8)


def _stored_unsigned(x: Value) -> Value | None:
    """The operand of `_as_signed`, if that made `x`."""
    flip = x.node.operands[0].node if x.node and x.op == "Cast" and x.dtype == INT8 else None
    if not flip or flip.op != "BitwiseXor" or flip.outputs[0].dtype != UINT8:
        return None
    mask = flip.operands[1].array
    return flip.operands[0] if mask is not None and not mask.ndim and mask == 128 else None


def _zero_point(given: Value | None, x: Value) -> Value:
    zero = _unsigned(given or constant(0, x.dtype))
    return reshape(zero) if sizes.product(zero.shape) == 1 else zero


def _signed(codes: Array, zeros: Array) -> tuple[Array, Array]:
    """The weights as signed bytes, and what is left of their zero points. Nothing is, if the differences fit."""
    middle = 128 if codes.dtype == UINT8 else 0
    if (zeros != middle).any():
        centred = codes.astype(np.int16) - zeros
        if centred.min() >= -128 and centred.max() <= 127:
            return centred.astype(INT8), np.zeros((), INT32)
    return (codes ^ 128).view(INT8) if middle else codes, zeros.astype(INT32) - middle


def _padded_to_words(x: Value, axis: int, fill: Value) -> Value:
    missing = -cast(int, x.shape[axis]) % WORD
    pads = tuple(missing if place == x.rank + axis else 0 for place in range(2 * x.rank))
    return apply("Pad", x, fill, pads=pads) if missing else x


def _less_zero_point(sums: Value, zero: Value, totals: Value) -> Value:
    if zero.array is None:
        return apply("LessProduct", sums, zero, totals)
    return apply("Sub", sums, apply("Mul", build.cast(zero, INT32), totals)) if zero.array.any() else sums


def _integer_matmul(a: Value, zero: Value, codes: Array, zeros: Array) -> Value | None:
    """(a - zero) @ (codes - zeros), for unsigned `a`."""
    if codes.ndim != 2 or a.shape[-1] != len(codes) or not 0 < len(codes) < DEEPEST or not codes.size:
        return None
    if zeros.ndim > 2 or zeros.shape[:-1] not in ((), (1,)):  # They are not by column.
        return None
    (weights, left_over), missing = _signed(codes, zeros), -len(codes) % WORD
    padded = _padded_to_words(a, a.rank - 1, constant(0, UINT8))
    sums = apply("ByteMatMul", padded, constant(np.pad(weights, [(0, missing), (0, 0)]) if missing else weights))
    sums = _less_zero_point(sums, zero, constant(weights.sum(0, dtype=INT32)))
    if not left_over.any():
        return sums
    return apply("LessProduct", sums, _centred_totals(a, zero, a.rank - 1), constant(left_over.ravel()))


def _centred_totals(x: Value, zero: Value, axis: int) -> Value:
    totals = apply("ReduceSum", build.cast(x, INT32), axes=(axis,))
    return _less_zero_point(totals, zero, constant(cast(int, x.shape[axis]), INT32))


def _window_totals(x: Value, zero: Value, filters: Shape, attrs: Mapping[str, Any]) -> Value:
    """Of `x - zero` under each filter, in a shape that broadcasts to the convolution's."""
    group, (batch, _, *extents) = attrs["group"], x.shape
    pixels = _centred_totals(reshape(x, batch, group, filters[1], *extents), zero, 2)
    ones = constant(np.ones((group, 1, *filters[2:]), INT32))
    totals = apply("Conv", reshape(pixels, batch, group, *extents), ones, **attrs)
    repeats = replaced((1,) * x.rank, 1, filters[0] // group)
    return totals if group in (1, filters[0]) else apply("Repeat", totals, repeats=repeats)


def _integer_conv(x: Value, zero: Value, codes: Array, zeros: Array, attrs: Mapping[str, Any]) -> Value | None:
    group, given = attrs["group"], x
    if not codes.size or zero.rank or x.shape[1] != codes.shape[1] * group or codes[0].size >= DEEPEST:
        return None
    weights, left_over = _signed(codes, zeros)
    # The depthwise kernel sums in float32, which is exact for this many taps.
    is_depthwise = group > 1 and weights.shape[:2] == (group, 1) and weights[0].size <= 512
    if (missing := -weights.shape[1] % WORD) and not is_depthwise:
        apart = reshape(x, x.shape[0], group, weights.shape[1], *x.shape[2:])
        weights = np.pad(weights, [(0, missing if axis == 1 else 0) for axis in range(x.rank)])
        x = _padded_to_words(x, 1, zero) if group == 1 else _padded_to_words(apart, 2, zero)
        x = reshape(x, given.shape[0], group * weights.shape[1], *given.shape[2:])
    pads, axes = attrs["pads"], x.rank - 2
    if zero.array is None and any(pad != 0 for pad in pads):
        x, pads = apply("Pad", x, zero, pads=(0, 0, *pads[:axes], 0, 0, *pads[axes:])), (0, 0) * axes
    fill = 0 if zero.array is None else int(zero.array)
    sums = apply("ByteConv", x, constant(weights), **{**attrs, "pads": pads}, fill=fill)
    totals = constant(weights.reshape(len(weights), -1).sum(1, dtype=INT32))
    sums = _less_zero_point(sums, zero, per_channel(totals, x.rank))
    if not left_over.any():
        return sums
    seen = _window_totals(given, zero, codes.shape, attrs)
    return apply("LessProduct", sums, seen, per_channel(constant(left_over), x.rank))


def _per_tensor(value: Value, op: str) -> tuple[Value, Value, Value | None] | None:
    """The operands of a (de)quantization between float32 and bytes that has one constant, positive scale."""
    if not value.node or value.op != op:
        return None
    x, scale, zero = (*value.node.inputs, None)[:3]
    assert x and scale
    if {x.type.dtype, value.dtype} not in ({FLOAT32, UINT8}, {FLOAT32, INT8}) or x.data is not None:
        return None
    one_scale = scale.array is not None and scale.array.size == 1 and scale.dtype == FLOAT32 and scale.array.item() > 0
    return (x, reshape(scale), zero and reshape(zero)) if one_scale and (not zero or zero.array is not None) else None


def _follows_integer_product(value: Value, steps: int = 12) -> bool:
    node = value.node
    if not node or node.op not in OPERATORS or not steps:
        return False
    if OPERATORS[node.op].kind is not Kind.ELEMENTWISE and node.op != "DequantizeLinear":
        return node.op in ("ByteConv", "ByteMatMul")
    return any(_follows_integer_product(v, steps - 1) for v in node.operands if v.shape == value.shape)


def _within(node: Node, change: Change) -> Sequence[Value]:
    """A composite node's parts, with a change made to them."""
    parts = Graph((), expand(node.op, node.inputs, node.attrs), facts=facts.current())
    return rebuild(parts, change, node.operands).outputs


def _integer(node: Node) -> Value | None:
    x, w, x_zero, w_zero = (*node.inputs, None, None)[:4]
    assert x and w
    zeros = w_zero.array if w_zero else np.zeros((), np.int16)
    if w.array is None or zeros is None:
        return None
    zero = _zero_point(x_zero, x)
    if node.op == "ConvInteger":
        return _integer_conv(_unsigned(x), zero, w.array, zeros.reshape(-1, *[1] * (w.rank - 1)), node.attrs)
    return _integer_matmul(_unsigned(x), as_column(zero), w.array, zeros)


def _activation(value: Value) -> tuple[Value, Value, Value | None] | None:
    """The operands of its dequantization, if that has one scale: a constant, or one that was found at run time."""
    node = value.node
    maker = node.operands[0].node if node and node.op == "DequantizeLinear" and value.dtype == FLOAT32 else None
    if node and maker and maker.op == "DynamicQuantizeLinear" and node.inputs == maker.outputs:
        return maker.outputs[0], maker.outputs[1], maker.outputs[2]
    return _per_tensor(value, "DequantizeLinear")


def _product(node: Node) -> Value | None:
    weights, is_conv = dequantized_weights(node.operands[1]), node.op == "Conv"
    activation = _activation(node.operands[0])
    if weights is None or not weights.codes.size or not activation or not weights.varies_only_along(int(not is_conv)):
        return None
    x, scale, zero = activation
    operands = (_unsigned(x), _zero_point(zero, x), weights.codes, weights.zeros)
    if not (sums := _integer_conv(*operands, node.attrs) if is_conv else _integer_matmul(*operands)):
        return None
    factor = apply("Mul", scale, per_channel(constant(weights.scales), x.rank if is_conv else 2))
    return apply("Mul", build.cast(sums, FLOAT32), factor)


def _scaled(node: Node) -> Value | None:
    """Sums times the product of their two scales."""
    for sums, factor in (node.operands, node.operands[::-1]):
        if factor.node and factor.op == "Mul" and factor.shape != sums.shape and _follows_integer_product(sums):
            return apply("TimesProduct", sums, *factor.node.operands) if sums.dtype == FLOAT32 else None
    return None


def _one_direction(node: Node) -> Value | None:
    """Picks a direction's matrix out of a recurrent layer's weights, which stay dequantized constants."""
    source = node.operands[0].node
    if node.op == "Slice" and source and source.op == "Concat" and node.attrs["axes"] == (0,):
        fits = source.attrs["axis"] == 0 and all(part.shape == node.outputs[0].shape for part in source.operands)
        return source.operands[node.attrs["starts"][0]] if fits else None
    if node.op != "Reshape" or not (weights := dequantized_weights(node.operands[0])):
        return None
    if weights.codes.shape != (1, *node.outputs[0].shape) or not weights.varies_only_along(1):
        return None
    scales, zeros = constant(weights.scales.ravel()), constant(weights.zeros.ravel().astype(weights.codes.dtype))
    return apply("DequantizeLinear", constant(weights.codes[0]), scales, zeros, axis=0)


def _recurrent(node: Node) -> Sequence[Value] | None:
    """The product with the input runs in integers. That with the state is in floats, on weights expanded now."""
    if not _activation(node.operands[0]):
        return None

    def expanded(value: Value) -> Value:
        if (maker := value.node) and maker.op == "Concat":
            return with_inputs(maker, list(map(expanded, maker.operands)))[0]
        is_stored = maker and maker.op == "DequantizeLinear" and dequantized_weights(value)
        return expand(maker.op, maker.inputs, maker.attrs)[0] if maker and is_stored else value

    def change(part: Node) -> Sequence[Value] | None:
        made = _product(part) if part.op == "MatMul" else _one_direction(part) if part.operands else None
        return [made] if made else None

    return _within(node.copy([*node.inputs[:2], expanded(node.operands[2]), *node.inputs[3:]]), change)


def _dequantize(node: Node) -> Value | None:
    parts = _per_tensor(node.outputs[0], "DequantizeLinear")
    if not parts or not (unsigned := _stored_unsigned(parts[0])):
        return None
    return apply("DequantizeLinear", unsigned, parts[1], _zero_point(parts[2], parts[0]))


def _move(node: Node) -> Value | None:
    """What only picks elements can pick them while they are unsigned bytes."""
    if unsigned := _stored_unsigned(node.operands[0]):
        return _as_signed(with_inputs(node, [unsigned])[0])
    parts = _per_tensor(node.operands[0], "DequantizeLinear")
    return parts and apply("DequantizeLinear", with_inputs(node, [parts[0]])[0], *parts[1:])


def _join(node: Node) -> Value | None:
    parts = list(map(_stored_unsigned, node.operands))
    return _as_signed(with_inputs(node, parts)[0]) if all(parts) else None


def _quantize(node: Node) -> Value | None:
    out = node.outputs[0]
    if not (parts := _per_tensor(out, "QuantizeLinear")):
        return None
    x, scale, zero = parts[0], parts[1], _zero_point(parts[2], out)
    before = _per_tensor(x, "DequantizeLinear")
    if before and (before[1].array, _zero_point(before[2], before[0]).array) == (scale.array, zero.array):
        made = _unsigned(before[0])
    elif _follows_integer_product(x):
        step, zero_point = (cast(Array, v.array).item() for v in (scale, zero))
        x = x.node.operands[0] if x.node and x.op == "Relu" and zero_point == 0 else x  # Saturation does its job.
        made = apply("Requantize", x, inverse_scale=1 / step, zero_point=zero_point)
    else:
        made = apply("QuantizeLinear", x, scale, zero)
    return made if out.dtype == UINT8 else _as_signed(made)


_HANDLERS: dict[str, Callable[[Node], Value | None]] = {
    **dict.fromkeys(["Conv", "MatMul"], _product),
    **dict.fromkeys(["ConvInteger", "MatMulInteger"], _integer),
    **dict.fromkeys(["MaxPool", "Reshape", "Transpose", "Slice"], _move),
    "Concat": _join,
    "Mul": _scaled,
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
}


def _lowered(node: Node) -> Sequence[Value] | None:
    if node.op in ("QLinearConv", "QLinearMatMul"):
        return _within(node, _lowered)
    if node.op in ("LSTM", "GRU", "RNN"):
        return _recurrent(node)
    made = _HANDLERS[node.op](node) if node.op in _HANDLERS else None
    return [made] if made else None


def lower_quantized(graph: Graph) -> Graph:
    return rebuild(merge_siblings(graph), _lowered)
