"""Decides which values are stored. Every other value is computed inside the kernel that reads it."""

import heapq
from collections.abc import Hashable
from dataclasses import dataclass

from tensmith.graph import sizes
from tensmith.graph.dtypes import HALVES
from tensmith.graph.nodes import Graph, Node, Value
from tensmith.ops.registry import Kind, kind_of
from tensmith.schedule.lowering import is_tuned

# Longer chains gain nothing more, and would strain the registers and Python's stack.
LONGEST_CHAIN = 32

# Reductions that read each element of their input once.
_SINGLE_PASS = frozenset(["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd"])


@dataclass(frozen=True)
class Fusion:
    stored: frozenset[Value]
    anchors: dict[Value, Node]  # For a stored value, the product or reduction whose epilogue it is.


def _is_anchor(node: Node) -> bool:
    return is_tuned(node) or kind_of(node) is Kind.REDUCTION


def _epilogue(graph: Graph, anchor: Node, rank: dict[Node, int], taken: set[Node]) -> list[Node]:
    """The longest run of elementwise nodes after `anchor` from which only the last value escapes."""
    chain, best, shape = [anchor], 1, anchor.outputs[0].shape
    waiting: list[int] = []
    while len(chain) <= LONGEST_CHAIN and None not in (readers := graph.consumers[chain[-1].outputs[0]]):
        for place in {rank[reader] for reader in readers if reader} - set(waiting):
            heapq.heappush(waiting, place)
        node = graph.nodes[heapq.heappop(waiting)]
        if node in taken or kind_of(node) is not Kind.ELEMENTWISE or node.outputs[0].shape != shape:
            break
        chain.append(node)
        best = best if waiting else len(chain)
    return chain[:best]


def _rereads(node: Node, value: Value) -> bool:
    """Whether `node` may read an element of `value` more than once."""
    if node.op == "FusedAttention" and is_tuned(node):  # It copies queries that are not simply stored.
        return value in node.operands[1:]
    if _is_anchor(node):
        return node.op not in _SINGLE_PASS
    if kind_of(node) is Kind.ELEMENTWISE or node.op == "Expand":
        return sizes.product(value.shape) != sizes.product(node.outputs[0].shape)
    return node.op not in ("Reshape", "Transpose", "Slice", "Concat", "Pad")


def _is_only_attended(graph: Graph, value: Value) -> bool:
    def attends(reader: Node | None) -> bool:
        if reader is None or reader.op in ("Slice", "Transpose", "Reshape"):
            return reader is not None and _is_only_attended(graph, reader.outputs[0])
        return reader.op == "FusedAttention" and value in reader.operands[1:3]

    return all(map(attends, graph.consumers[value]))


def _widens_a_cache(graph: Graph, node: Node) -> bool:
    """Attention does that itself, as it reads keys and values."""
    return node.op == "Cast" and node.operands[0].dtype in HALVES and _is_only_attended(graph, node.outputs[0])


def fusion_groups(graph: Graph) -> Fusion:
    """For a graph with no composite nodes left but tuned ones."""
    rank = {node: place for place, node in enumerate(graph.nodes)}
    anchors: dict[Value, Node] = {}
    fused: set[Node] = set()
    # Latest first: where two branches meet in a sum, the one that finishes last adds the other.
    for node in filter(_is_anchor, reversed(graph.nodes)):
        chain = _epilogue(graph, node, rank, fused)
        fused.update(chain)
        anchors[chain[-1].outputs[0]] = node

    stored = set(anchors)
    # The ways in which each value is reached. Computing it in place is free only if there is just one.
    routes: dict[Value, set[Hashable]] = {}
    depth: dict[Value, int] = {}
    for node in reversed(graph.nodes):
        kind = kind_of(node)
        if kind is None:
            continue
        out = node.outputs[0]
        readers = graph.consumers[out]
        own = routes.get(out, set())
        if node not in fused and (
            any(reader is None or kind_of(reader) is None for reader in readers)
            or kind is Kind.UPDATE
            or node.op == "Concat"
            or depth[out] > LONGEST_CHAIN
            or (len(own) > 1 and kind is not Kind.MOVEMENT and not _widens_a_cache(graph, node))
        ):
            stored.add(out)
        own = {out} if out in stored else own
        for place, value in enumerate(node.operands):
            depth[value] = max(depth.get(value, 0), 1 if out in stored else depth[out] + 1)
            if len(own) > 1 or _rereads(node, value):
                routes.setdefault(value, set()).update(("many", "times"))
            else:
                routes.setdefault(value, set()).update(own if kind is Kind.ELEMENTWISE else [(node, place)])
    return Fusion(frozenset(stored), anchors)
