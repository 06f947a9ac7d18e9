"""Replaces composite operators by their parts, and says which nodes have a tuned kernel."""

from collections.abc import Sequence

from tensmith.graph.dtypes import FLOAT32, HALVES
from tensmith.graph.nodes import Graph, Node, Value
from tensmith.ops.build import apply, cast, expand
from tensmith.ops.pooling import POOLS, in_simpler_pools
from tensmith.ops.rebuild import rebuild
from tensmith.ops.registry import Kind, kind_of
from tensmith.schedule.compressed import lower_compressed
from tensmith.schedule.quantized import lower_quantized

_FLOAT_PRODUCTS = ("Conv", "MatMul")
CONVOLUTIONS = ("Conv", "ByteConv")
PRODUCTS = (*CONVOLUTIONS, "MatMul", "ByteMatMul")


def is_tuned(node: Node) -> bool:
    """Every other node, a product in float64 for one, runs as generated loops."""
    if node.op in ("ByteConv", "ByteMatMul"):
        return True
    if (
        node.op not in (*_FLOAT_PRODUCTS, "FusedAttention", "Recurrence", "RoiAlign", "MixPlanes")
        or node.outputs[0].dtype != FLOAT32
    ):
        return False
    if node.op == "FusedAttention":
        return all(isinstance(v.shape[-1], int) and v.shape[-1] > 0 for v in node.operands[:3])
    return node.op != "Conv" or all(isinstance(n, int) and n > 0 for n in node.operands[1].shape)


def _lowered(node: Node) -> Sequence[Value] | None:
    if node.op in _FLOAT_PRODUCTS and node.outputs[0].dtype in HALVES:
        return [cast(apply(node.op, *(cast(v, FLOAT32) for v in node.operands), **node.attrs), node.outputs[0].dtype)]
    if node.op in POOLS and (pooled := in_simpler_pools(node)):
        return [pooled]
    if kind_of(node) is Kind.COMPOSITE and not is_tuned(node):
        return expand(node.op, node.inputs, node.attrs)
    return None


def lower(graph: Graph) -> Graph:
    graph = lower_compressed(lower_quantized(graph))
    while (lowered := rebuild(graph, _lowered)).roots != graph.roots:
        graph = lowered
    return graph
