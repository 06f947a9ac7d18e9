"""Keeps quantized weights compressed where their product is in floats, and where they are looked up."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensmith.graph.dtypes import FLOAT32, UINT8, Array
from tensmith.graph.nodes import Graph, Node, Value, constant
from tensmith.ops import build
from tensmith.ops.build import apply, reshape
from tensmith.ops.compressed import pack_codes, unpacked
from tensmith.ops.rebuild import rebuild, with_inputs


@dataclass(frozen=True)
class _Weights:
    """`scales` and `zeros` have the rank of `codes`; along each axis, one of them serves `blocks` elements."""

    codes: Array
    scales: Array
    zeros: Array
    blocks: tuple[int, ...]

    def varies_only_along(self, axis: int) -> bool:
        shapes = zip(self.scales.shape, self.blocks, strict=True)
        return all(n == 1 or (place == axis and block == 1) for place, (n, block) in enumerate(shapes))


def dequantized_weights(value: Value) -> _Weights | None:
    node = value.node
    if node and node.op == "Transpose" and (inner := dequantized_weights(node.operands[0])):
        perm = node.attrs["perm"]
        codes, scales, zeros = (a.transpose(perm) for a in (inner.codes, inner.scales, inner.zeros))
        return _Weights(codes, scales, zeros, tuple(inner.blocks[axis] for axis in perm))
    if not node or node.op != "DequantizeLinear" or value.dtype != FLOAT32:
        return None
    arrays = [v.array for v in node.operands if v.array is not None]
    if len(arrays) < len(node.operands) or arrays[0].dtype.name not in ("int8", "uint8", "int4", "uint4"):
        return None
    codes, scales, zeros = (*arrays, np.zeros(arrays[1].shape, np.int8))[:3]
    axis, block = node.attrs["axis"] % max(codes.ndim, 1), node.attrs["block_size"]
    shape = scales.shape if block else tuple(scales.size if a == axis else 1 for a in range(codes.ndim))
    blocks = tuple(block or 1 if a == axis else 1 for a in range(codes.ndim))
    return _Weights(codes, scales.astype(FLOAT32).reshape(shape), zeros.astype(np.int16).reshape(shape), blocks)


def _unpacking(weights: _Weights, axis: int) -> Value:
    """Packed along that axis. Signed codes are moved up, along with their zero points."""
    bits = 4 if weights.codes.dtype.name.endswith("4") else 8
    lift = 0 if weights.codes.dtype.name.startswith("u") else 1 << bits - 1
    codes, zeros = pack_codes(weights.codes.astype(UINT8) + np.uint8(lift) & (1 << bits) - 1, axis, bits), weights.zeros
    zeros = zeros[:1, :1] if (zeros == zeros.flat[0]).all() else zeros
    operands = constant(codes), constant(weights.scales), constant(zeros + lift, UINT8)
    return unpacked(*operands, axis=axis, length=weights.codes.shape[axis], bits=bits, blocks=weights.blocks)


class _Lowering:
    def __init__(self, graph: Graph) -> None:
        self._factors = {node.operands[1] for node in graph.nodes if node.op == "MatMul"}
        self._unpacked: dict[tuple[Value, int], Value] = {}

    def __call__(self, node: Node) -> Sequence[Value] | None:
        handler = {"Conv": self._product, "MatMul": self._product, "Gather": self._lookup}.get(node.op)
        made = handler(node) if handler else None
        return [made] if made else None

    def _product(self, node: Node) -> Value | None:
        weights = dequantized_weights(node.operands[1])
        if weights is None or not weights.codes.size:
            return None
        if node.op == "Conv":
            return self._compressed_convolution(node, weights)
        if weights.codes.ndim != 2:
            return None
        return apply("MatMul", node.operands[0], self._unpack(node.operands[1], weights))

    def _compressed_convolution(self, node: Node, weights: _Weights) -> Value | None:
        """The filters are stored as the matrix that a direct convolution multiplies by. Depthwise ones are too few."""
        filters, channels, *kernel = weights.codes.shape
        block = weights.blocks[1]
        in_blocks = block > 1 and channels % block == 0
        if channels == 1 or not (in_blocks or weights.varies_only_along(0)):
            return None
        order = (*range(2, 2 + len(kernel)), 1, 0)
        parts = weights.codes, weights.scales, weights.zeros
        codes, scales, zeros = (part.transpose(order).reshape(-1, len(part)) for part in parts)
        matrix = self._unpack(node.operands[1], _Weights(codes, scales, zeros, (block, 1)))
        unpacked = build.transpose(reshape(matrix, *kernel, channels, filters), *np.argsort(order).tolist())
        return with_inputs(node, [node.operands[0], unpacked])[0]

    def _unpack(self, value: Value, weights: _Weights, axis: int = 0) -> Value:
        if (value, axis) not in self._unpacked:
            self._unpacked[value, axis] = _unpacking(weights, axis)
        return self._unpacked[value, axis]

    def _lookup(self, node: Node) -> Value | None:
        table = dequantized_weights(node.operands[0])
        if table is None or table.codes.ndim != 2 or not table.codes.size or node.operands[1].data is not None:
            return None
        # A product by the same matrix packs it along its depth, and the two can then share it.
        axis = int(node.operands[0] not in self._factors)
        return apply("Gather", self._unpack(node.operands[0], table, axis), node.operands[1], **node.attrs)


def lower_compressed(graph: Graph) -> Graph:
    return rebuild(graph, _Lowering(graph))
