"""Chooses the axes along which each value may be cut. The others stay as they are, so kernels stay specialised."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import product
from typing import TypeAlias

from tensmith.graph import sizes
from tensmith.graph.nodes import Node, Value
from tensmith.ops.axes import AxisFlow, axis_flows
from tensmith.ops.registry import Kind, kind_of
from tensmith.schedule.lowering import CONVOLUTIONS, is_tuned
from tensmith.tiling.compile.regions import RESAMPLERS

Axis: TypeAlias = tuple[Value, int]
Axes: TypeAlias = dict[Value, tuple[int, ...]]

# The last axis of a rank-3 input may hold features. One this long holds samples.
_LONG = 1 << 14


def _links(nodes: Sequence[Node]) -> Iterator[tuple[Axis, Axis]]:
    """Axes of a result and of an operand that are the same direction."""
    flows: dict[Hashable, list[AxisFlow]] = {}  # Networks repeat their layers.
    for node in nodes:
        out = node.outputs[0]
        # A resampler's positions come from a table, so its index map hides them. A convolution's is slow to build.
        if node.op in (*CONVOLUTIONS, *RESAMPLERS):
            yield from (((out, axis), (node.operands[0], axis)) for axis in range(out.rank))
            continue
        if (key := (node.op, repr(node.attrs), *(v and v.type for v in node.inputs))) not in flows:
            flows[key] = axis_flows(node)
        for (axis, flow), (place, operand) in product(enumerate(flows[key]), enumerate(node.inputs)):
            yield from (((out, axis), (operand, own)) for own in flow.moves[place] if operand and own is not None)


def _fixed(node: Node) -> Iterator[Axis]:
    """The axes that the node's kernel needs whole."""
    out = node.outputs[0]
    if node.op in (*CONVOLUTIONS, "MixPlanes"):
        yield from ((out, 1), (node.operands[0], 1))
    elif is_tuned(node) and node.op.endswith("MatMul"):
        a, b = node.operands[:2]
        yield from ((out, out.rank - 1), (a, a.rank - 1))
        if b.data is not None:  # Packed once, for its whole stack.
            yield from ((out, out.rank + axis) for axis in range(-b.rank, -2) if b.shape[axis] != 1)
    elif node.op == "FusedAttention":
        for value in (out, *node.operands[:3]):
            yield from ((value, axis) for axis in (value.rank - 1, value.rank - 3))
    elif node.op == "RoiAlign":
        yield from ((out, 2), (out, 3))
    elif is_tuned(node) or kind_of(node) is Kind.UPDATE:
        yield from ((out, axis) for axis in range(out.rank))


def tiled_axes(inputs: Sequence[Value], nodes: Sequence[Node]) -> Axes:
    """The batch, the dynamic axes and those that windows slide along, followed through the graph in both directions."""
    values = [*inputs, *(node.outputs[0] for node in nodes)]
    waiting = [(v, axis) for v in values for axis, extent in enumerate(v.shape) if not isinstance(extent, int)]
    for v in inputs:
        large = (axis for axis in range(2, v.rank) if v.rank > 3 or sizes.bounds(v.shape[axis])[0] > _LONG)
        waiting += [(v, axis) for axis in (*range(v.rank)[:1], *large)]
    for out in (node.outputs[0] for node in nodes if "strides" in node.attrs):
        waiting += [(out, axis) for axis in range(2, out.rank)]
    neighbours: dict[Axis, list[Axis]] = defaultdict(list)
    for a, b in _links(nodes):
        neighbours[a].append(b)
        neighbours[b].append(a)
    fixed = {axis for node in nodes for axis in _fixed(node)}
    tiled: set[Axis] = set()
    while waiting:
        value, axis = found = waiting.pop()
        if found not in tiled and found not in fixed and value.shape[axis] != 1 and value.data is None:
            tiled.add(found)
            waiting += neighbours[found]
    return {v: tuple(axis for axis in range(v.rank) if (v, axis) in tiled) for v in values}
