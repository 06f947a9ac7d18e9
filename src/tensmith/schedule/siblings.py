"""Merges integer layers that read the same bytes, as queries, keys and values do, so that rows are prepared once."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, cast

import numpy as np

from tensmith.graph.dtypes import FLOAT32, Array
from tensmith.graph.nodes import Graph, Node, Value, ancestors, constant, origins_of
from tensmith.ops import build
from tensmith.ops.build import apply, narrow, standing_for
from tensmith.ops.rebuild import rebuild
from tensmith.ops.registry import Kind, kind_of


class _Input(NamedTuple):
    codes: Value
    zero: Value | None
    scale: Value


class _Constants(NamedTuple):
    weights: Value
    zeros: Value | None
    scales: Value
    bias: Value | None

    @property
    def width(self) -> int:
        return cast(int, self.weights.shape[1])


def _operands(value: Value, op: str) -> list[Value]:
    """Those of a node of this kind, with any constant last."""
    return sorted(value.node.operands, key=lambda v: v.array is not None) if value.node and value.op == op else []


def _layer(y: Value) -> tuple[_Input, _Constants] | None:
    """The parts of MatMulInteger(codes, weights, zero, zeros) * (scale * scales) + bias."""
    scaled, bias = _operands(y, "Add") or (y, None)
    terms = sorted(_operands(scaled, "Mul"), key=lambda v: v.op != "Cast")
    if not terms or y.dtype != FLOAT32 or not (sums := _operands(terms[0], "Cast")):
        return None
    product, factors = sums[0].node, _operands(terms[1], "Mul")
    if not product or product.op != "MatMulInteger" or not factors or factors[0].rank:
        return None
    codes, weights, zero, zeros = (*product.inputs, None, None)[:4]
    if not codes or not weights or weights.array is None or weights.rank != 2 or y.shape != sums[0].shape:
        return None
    found = _Constants(weights, zeros, factors[1], bias)
    by_column = (v.array is not None and v.shape in ((), (1,), (found.width,)) for v in found[1:] if v)
    return (_Input(codes, zero, factors[0]), found) if all(by_column) else None


def _side_by_side(layers: Sequence[_Constants]) -> list[Value]:
    def joined(part: int, absent: Array) -> Value:
        arrays = ((absent if (v := layer[part]) is None else cast(Array, v.array), layer.width) for layer in layers)
        return constant(np.concatenate([np.broadcast_to(a, (*a.shape[:-1], width)) for a, width in arrays], -1))

    # Adding -0.0 changes no number.
    return [joined(part, np.array(-0.0, FLOAT32 if part > 1 else layers[0].weights.dtype)) for part in range(4)]


def merge_siblings(graph: Graph) -> Graph:
    families: dict[Hashable, list[tuple[Node, _Input, _Constants]]] = {}
    for node in graph.nodes:
        # Elementwise nodes after a layer are its epilogue, which is worth more.
        is_last = all(kind_of(reader) is not Kind.ELEMENTWISE for reader in graph.consumers[node.outputs[0]])
        if is_last and (layer := _layer(node.outputs[0])):
            families.setdefault((layer[0], layer[1].weights.dtype), []).append((node, *layer))
    # A rebuilt node is known by its origins and its constants.
    members = {(n.origins, own): family for family in families.values() if len(family) > 1 for n, _, own in family}
    joined: dict[tuple[_Constants, ...], list[Value]] = {}
    merged: dict[Hashable, Value] = {}

    def change(node: Node) -> Sequence[Value] | None:
        layer = _layer(node.outputs[0])
        if not layer or not (family := members.get((node.origins, layer[1]))):
            return None
        (x, own), layers = layer, tuple(constants for _, _, constants in family)
        if layers not in joined:
            joined[layers] = _side_by_side(layers)
        if (x, layers) not in merged:
            weights, zeros, scales, bias = joined[layers]
            behind = ancestors([member.outputs[0] for member, _, _ in family], stop=set(filter(None, family[0][1])))
            with standing_for(origins_of(behind)):
                sums = build.cast(apply("MatMulInteger", x.codes, weights, x.zero, zeros), FLOAT32)
                merged[x, layers] = apply("Add", apply("Mul", sums, apply("Mul", x.scale, scales)), bias)
        first = sum(earlier.width for earlier in layers[: layers.index(own)])
        return [narrow(merged[x, layers], -1, first, own.width)]

    return rebuild(graph, change) if members else graph
