"""Chooses each value's order of axes in memory. Convolutions want channels last; what follows them keeps that."""

from tensmith.graph.nodes import Graph, Node, Value
from tensmith.ops.registry import Kind, kind_of
from tensmith.schedule.lowering import CONVOLUTIONS, is_tuned
from tensmith.schedule.storage import Order, channels_last


def _followed(node: Node, orders: dict[Value, Order]) -> Order | None:
    out = node.outputs[0]
    source = next((v for v in node.operands if v in orders and v.rank == out.rank), None)
    if source is None or node.op == "Reshape" or kind_of(node) is Kind.UPDATE:
        return None
    if node.op == "Transpose":
        return tuple(node.attrs["perm"].index(axis) for axis in orders[source])
    return orders[source]


def _wanted(reader: Node | None, value: Value) -> Order | None:
    if reader is None or kind_of(reader) is None:
        return tuple(range(value.rank))
    if is_tuned(reader) and reader.inputs[0] is value and reader.op != "RoiAlign":
        return channels_last(value.rank) if reader.op in CONVOLUTIONS else tuple(range(value.rank))
    return None


def choose_orders(graph: Graph) -> dict[Value, Order]:
    """Values that are left out are row-major."""
    orders: dict[Value, Order] = {}
    for node in graph.nodes:
        if kind_of(node) is None:
            continue
        out = node.outputs[0]
        if is_tuned(node):
            order = channels_last(out.rank) if node.op in CONVOLUTIONS else None
            if node.op == "FusedAttention":  # The heads are joined next; stored like this, that is a view.
                order = next((r.attrs["perm"] for r in graph.consumers[out] if r and r.op == "Transpose"), None)
                order = order if order and order[-1] == out.rank - 1 else None
        else:
            order = _followed(node, orders)
            wishes = {_wanted(reader, out) for reader in graph.consumers[out]} - {None}
            if len(wishes) == 1 and kind_of(node) is not Kind.UPDATE:
                order = wishes.pop()
        if order and order != tuple(range(out.rank)):
            orders[out] = order
    return orders
