"""Finds where a quantized graph can compute in integers.

Every spelling (QDQ, QLinear*, MatMulInteger, ConvInteger) comes down to one: a product of unsigned bytes with signed
weights, followed by elementwise corrections that become its epilogue.
"""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import FLOAT32, INT8, INT32, UINT8, Array
from tensmith.graph.nodes import Graph, Node, Value, constant
from tensmith.ops import build
from tensmith.ops.build import apply, as_column, expand, per_channel, reshape
from tensmith.ops.rebuild import rebuild, with_inputs
from tensmith.ops.registry import OPERATORS, Kind
from tensmith.schedule.compressed import dequantized_weights

# A dot-product instruction sums this many neighbouring bytes.
WORD = 4
# No more products of a byte and a weight than this can overflow int32.
DEEPEST = 2**31 // (255 * 128)
_MOVES_BYTES = frozenset(["MaxPool", "Reshape", "Transpose", "Slice"])


def _unsigned(x: Value) -> Value:
    """Signed bytes plus 128."""
    return x if x.dtype == UINT8 else apply("BitwiseXor", build.cast(x, UINT8), 128)


def _zero_point(given: Value | None, x: Value) -> Value:
    zero = _unsigned(given or constant(0, x.dtype))
    return reshape(zero) if sizes.product(zero.shape) == 1 else zero


def _signed(codes: Array, zeros: Array) -> Array | None:
    """The weights less their zero points, if that fits a signed byte."""
    centred = codes.astype(np.int16) - zeros
    return centred.astype(INT8) if centred.size and centred.min() >= -128 and centred.max() <= 127 else None


def _padded_to_words(x: Value, axis: int, fill: Value) -> Value:
    missing = -cast(int, x.shape[axis]) % WORD
    pads = tuple(missing if place == x.rank + axis else 0 for place in range(2 * x.rank))
    return apply("Pad", x, fill, pads=pads) if missing else x


def _less_zero_point(sums: Value, zero: Value, totals: Value) -> Value:
    if zero.array is not None and not zero.array.any():
        return sums
    return apply("Sub", sums, apply("Mul", build.cast(zero, INT32), totals))


def _integer_matmul(a: Value, zero: Value, codes: Array, zeros: Array) -> Value | None:
    """(a - zero) @ (codes - zeros), for unsigned `a`."""
    if codes.ndim != 2 or a.shape[-1] != len(codes) or not 0 < len(codes) < DEEPEST or not codes.size:
        return None
    weights, left_over = _signed(codes, zeros), None
    if weights is None:
        middle = 128 if codes.dtype == UINT8 else 0
        weights, left_over = (codes.astype(np.int16) - middle).astype(INT8), zeros.astype(INT32) - middle
    padded = _padded_to_words(a, a.rank - 1, constant(0, UINT8))
    sums = apply("ByteMatMul", padded, constant(np.pad(weights, [(0, -len(codes) % WORD), (0, 0)])))
    sums = _less_zero_point(sums, zero, constant(weights.sum(0, dtype=INT32)))
    if left_over is None:
        return sums
    rows = apply("ReduceSum", apply("Sub", build.cast(a, INT32), build.cast(zero, INT32)), axes=(a.rank - 1,))
    return apply("Sub", sums, apply("Mul", rows, constant(left_over.ravel())))


def _integer_conv(x: Value, zero: Value, codes: Array, zeros: Array, attrs: Mapping[str, Any]) -> Value | None:
    weights, group = _signed(codes, zeros), attrs["group"]
    if weights is None or zero.rank or x.shape[1] != weights.shape[1] * group or weights[0].size >= DEEPEST:
        return None
    if group == 1:
        x = _padded_to_words(x, 1, zero)
        weights = np.pad(weights, [(0, -n % WORD if axis == 1 else 0) for axis, n in enumerate(weights.shape)])
    # The depthwise kernel sums in float32, which is exact for this many taps.
    elif weights.shape[1] % WORD and not (weights.shape[:2] == (group, 1) and weights[0].size <= 512):
        return None
    pads, axes = attrs["pads"], x.rank - 2
    if zero.array is None and any(pad != 0 for pad in pads):
        x, pads = apply("Pad", x, zero, pads=(0, 0, *pads[:axes], 0, 0, *pads[axes:])), (0, 0) * axes
    fill = 0 if zero.array is None else int(zero.array)
    sums = apply("ByteConv", x, constant(weights), **{**attrs, "pads": pads}, fill=fill)
    totals = constant(weights.reshape(len(weights), -1).sum(1, dtype=INT32))
    return _less_zero_point(sums, zero, per_channel(totals, x.rank))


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


class _Lowering:
    def __init__(self) -> None:
        self._unsigned: dict[Value, Value] = {}

    def __call__(self, node: Node) -> Sequence[Value] | None:
        if node.op in ("QLinearConv", "QLinearMatMul"):
            return rebuild(
                Graph((), expand(node.op, node.inputs, node.attrs), facts=facts.current()), self, node.operands
            ).outputs
        handlers = {
            "Conv": self._product,
            "MatMul": self._product,
            "QuantizeLinear": self._quantize,
        }
        handlers |= {"ConvInteger": self._integer, "MatMulInteger": self._integer, "DequantizeLinear": self._dequantize}
        handlers |= dict.fromkeys(_MOVES_BYTES, self._move)
        made = handlers[node.op](node) if node.op in handlers else None
        return [made] if made else None

    def _integer(self, node: Node) -> Value | None:
        x, w, x_zero, w_zero = (*node.inputs, None, None)[:4]
        assert x and w
        zeros = w_zero.array if w_zero else np.zeros((), np.int16)
        if w.array is None or zeros is None:
            return None
        zero = _zero_point(x_zero, x)
        if node.op == "ConvInteger":
            return _integer_conv(_unsigned(x), zero, w.array, zeros.reshape(-1, *[1] * (w.rank - 1)), node.attrs)
        return _integer_matmul(_unsigned(x), as_column(zero), w.array, zeros)

    def _product(self, node: Node) -> Value | None:
        weights, is_conv = dequantized_weights(node.operands[1]), node.op == "Conv"
        if weights is None or not weights.codes.size:
            return None
        activation = _per_tensor(node.operands[0], "DequantizeLinear")
        if activation and weights.varies_only_along(0 if is_conv else 1):
            x, scale, zero = activation
            operands = (_unsigned(x), _zero_point(zero, x), weights.codes, weights.zeros)
            sums = _integer_conv(*operands, node.attrs) if is_conv else _integer_matmul(*operands)
            if sums:
                factor = apply("Mul", scale, per_channel(constant(weights.scales), x.rank if is_conv else 2))
                return apply("Mul", build.cast(sums, FLOAT32), factor)
        return None

    def _dequantize(self, node: Node) -> Value | None:
        """Signed activations are stored unsigned instead, as the integer kernels read them."""
        parts = _per_tensor(node.outputs[0], "DequantizeLinear")
        if not parts or parts[0] not in self._unsigned:
            return None
        return apply("DequantizeLinear", self._unsigned[parts[0]], parts[1], _zero_point(parts[2], parts[0]))

    def _move(self, node: Node) -> Value | None:
        """What only picks elements can pick them while they are bytes."""
        parts = _per_tensor(node.operands[0], "DequantizeLinear")
        return parts and apply("DequantizeLinear", with_inputs(node, [parts[0]])[0], *parts[1:])

    def _quantize(self, node: Node) -> Value | None:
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
        if out.dtype == UINT8:
            return made
        signed = build.cast(apply("BitwiseXor", made, 128), INT8)
        self._unsigned[signed] = made
        return signed


def lower_quantized(graph: Graph) -> Graph:
    return rebuild(graph, _Lowering())
