"""Quantized weights in ONNX Runtime's own operators, which read them without expanding them first."""

from typing import Any

import numpy as np
from onnx import helper

from tensmith.frontend.write.builder import KEPT
from tensmith.graph.dtypes import FLOAT32, INT8, UINT8, Array
from tensmith.graph.nodes import Node, Type, Value, constant
from tensmith.ops.build import current_origin
from tensmith.ops.compressed import pack_codes
from tensmith.tools.compress.layers import Layer, vector_or_none
from tensmith.tools.compress.qdq import scales_of, unfolded
from tensmith.tools.compress.rounding import INT4, Quantized

DOMAIN = "com.microsoft"
# With 8 bits a column has one scale, which is repeated for each block of the largest size that leaves none half full.
_BLOCKS = (128, 64, 32, 16)
_IN_INT8 = 4  # The `accuracy_level` at which activations are rounded too. No other is fast.


def spelled(layer: Layer, x: Value, stored: Quantized) -> Value | None:
    """None for a layer that has no such operator. A table and a product that are tied get the same bytes."""
    is_table = layer.role == "table"
    if stored.integers.ndim != 2 or not (is_table or layer.role == "MatMul"):
        return None
    by_row = stored if is_table else stored.transposed()
    (count, depth), bits = by_row.integers.shape, 4 if stored.integers.dtype == INT4 else 8
    block = stored.block or next((size for size in _BLOCKS if depth % size == 0), _BLOCKS[-1])
    if by_row.axis != bool(stored.block) or not by_row.scales.ndim or (is_table and depth % block):
        return None
    blocks, settings = -(-depth // block), {"bits": bits, "block_size": block}
    codes = constant(_packed(by_row.integers, bits, blocks * block).reshape(count, blocks, -1))
    scales = scales_of(by_row.scales if stored.block else by_row.scales[:, None])
    scales = (
        scales if stored.block else unfolded("Expand", Type(FLOAT32, (count, blocks)), scales, shape=(count, blocks))
    )
    if is_table:
        shape = count, depth * bits // 8
        rows = unfolded("Reshape", Type(UINT8, shape), codes, shape=shape)
        return _contributed("GatherBlockQuantized", layer, [rows, x, scales], quantize_axis=1, **settings)
    bias = vector_or_none(stored.bias)
    operands = [x, codes, scales, *([None, None, bias] if bias else [])]
    return _contributed("MatMulNBits", layer, operands, K=depth, N=count, accuracy_level=_IN_INT8, **settings)


def _packed(integers: Array, bits: int, length: int) -> Array:
    padded = np.pad(integers.astype(INT8), [(0, 0), (0, length - integers.shape[1])])
    return np.ascontiguousarray(pack_codes(padded.view(UINT8) + np.uint8(1 << bits - 1), 1, bits))


def _contributed(op: str, layer: Layer, operands: list[Value | None], **attrs: Any) -> Value:
    names = [f"operand{place}" if value else "" for place, value in enumerate(operands)]
    node = helper.make_node(op, names, ["result"], domain=DOMAIN, **attrs)
    kept = {"node": node, "captured": (), "smooth": True}
    return Node(KEPT, operands, kept, [layer.output.type], (current_origin(),)).outputs[0]
