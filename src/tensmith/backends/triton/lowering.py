"""Expands the operators that have a tuned kernel on the CPU, but not on a device."""

from collections.abc import Sequence

from tensmith.backends.triton.attention import WIDEST_HEAD
from tensmith.graph import sizes
from tensmith.graph.nodes import Graph, Node, Value
from tensmith.ops.build import expand
from tensmith.ops.rebuild import rebuild
from tensmith.schedule.lowering import lower


def _lowered(node: Node) -> Sequence[Value] | None:
    if node.op == "FusedAttention" and any(sizes.bounds(v.shape[-1])[1] > WIDEST_HEAD for v in node.operands[:3]):
        return expand(node.op, node.inputs, node.attrs)
    if bodies := {name: lower_for_device(body) for name, body in node.bodies.items()}:
        return node.copy(node.inputs, **bodies).outputs
    return None


def lower_for_device(graph: Graph) -> Graph:
    return rebuild(lower(graph), _lowered)
