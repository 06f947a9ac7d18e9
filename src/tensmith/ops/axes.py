"""How each axis of a node's result runs through its operands. Index maps tell, so a new operator needs no entry."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tensmith.errors import ModelError
from tensmith.graph import expr, facts, sizes
from tensmith.graph.expr import Expr
from tensmith.graph.nodes import Node, Type, Value, ancestors
from tensmith.graph.sizes import Atom, Shape, Size
from tensmith.ops.build import apply, expand, index_map
from tensmith.ops.registry import OPERATORS, Kind, kind_of
from tensmith.ops.tensor import NotNative, Tensor, loop_variables, replaced

# For each input of a node, the axis that one axis of its result follows. None where the input is the same all along.
Sources = list[int | None]


@dataclass
class AxisFlow:
    """What a step along one axis of a result does."""

    # By the place of an input: the axes along which its reads move, and None if one of them stays where it is.
    moves: defaultdict[int, set[int | None]] = field(default_factory=lambda: defaultdict(set))
    # Whether position i is computed from position i of those axes alone, and in the same way for every i.
    is_kept: bool = True


def element_parts(node: Node) -> tuple[Shape, list[Expr]]:
    """Loop variables for a primitive's result, and the parts of one element. A load's label is its input's place."""

    def probe(place: int, value: Value) -> Tensor:
        return Tensor(value.shape, value.dtype, lambda *i: expr.load(place, value.dtype, *i))

    probes = [probe(place, v) if v else None for place, v in enumerate(node.inputs)]
    shape = node.outputs[0].shape
    position = loop_variables(shape)
    if OPERATORS[node.op].kind is Kind.ELEMENTWISE:  # The formula may be long, and never sees the position.
        return position, [x.broadcast_to(shape)[position] for x in probes if x]
    result = index_map(node, probes)
    assert isinstance(result, Tensor)
    return position, list(expr.walk(result[position]))


def _variables(index: Size, skipped: tuple[str, ...]) -> Iterator[Atom]:
    """The loop variables in an index, but not those under a `skipped` operation."""
    for atom in (a for monomial, _ in sizes.terms(index) for a in monomial):
        if atom.op == "index":
            yield atom
        elif atom.op not in skipped:
            yield from (variable for arg in atom.args for variable in _variables(arg, skipped))


def _primitive_flows(node: Node) -> list[AxisFlow]:
    position, parts = element_parts(node)
    axis_of = {sizes.as_atom(variable): axis for axis, variable in enumerate(position)}
    shape, holds = node.outputs[0].shape, facts.current().holds
    flows = [AxisFlow(is_kept=extent != 1) for extent in shape]  # An axis of size 1 has no variable to follow.
    for part in parts:
        operand = node.inputs[part.label] if part.op == "load" else None
        moved = defaultdict(set)
        for own, index in enumerate(part.indices):
            # The loads behind an index from data are parts too. A remainder only says where in a block an index is.
            if leading := [axis_of[v] for v in _variables(index, ("data", "mod")) if v in axis_of]:
                moved[min(leading)].add(own)
            for axis in (axis_of[v] for v in _variables(index, ("data",)) if v in axis_of):
                if not (operand and index == position[axis] and holds(sizes.equal(operand.shape[own], shape[axis]))):
                    flows[axis].is_kept = False
        for axis, flow in enumerate(flows if operand else ()):
            flow.moves[part.label] |= moved.get(axis, {None})
            flow.is_kept &= len(flow.moves[part.label]) == 1
    return flows


def _composite_flows(node: Node) -> list[AxisFlow]:
    """Follows each axis back through the operators that the node is made of."""
    inputs = [v and Value(v.type) for v in node.inputs]  # Constants would be folded, and their axes lost.
    result = expand(node.op, inputs, node.attrs)[0]
    parts = [(part, axis_flows(part)) for part in reversed(list(ancestors([result])))]

    def traced(axis: int) -> AxisFlow:
        moves: defaultdict[Value | None, set[int | None]] = defaultdict(set, {result: {axis}})
        is_kept = True
        for part, flows in parts:
            for own in (own for value in part.outputs for own in moves[value]):
                flow = flows[own] if own is not None and len(part.outputs) == 1 else AxisFlow(is_kept=own is None)
                is_kept &= flow.is_kept
                for place, value in enumerate(part.inputs):
                    moves[value] |= flow.moves[place] or {None}
        # A constant that the operator makes itself, and reads along the axis, tells the positions apart.
        is_kept &= all(len(own) == 1 and (v.data is None or own == {None}) for v, own in moves.items() if v and own)
        return AxisFlow(defaultdict(set, {place: moves[v] for place, v in enumerate(inputs)}), is_kept)

    return [traced(axis) for axis in range(result.rank)]


def axis_flows(node: Node) -> list[AxisFlow]:
    """One for each axis of the result. Nothing is known of an update in place, or of a node that Python runs."""
    kind = kind_of(node)
    if kind in (None, Kind.UPDATE) or len(node.outputs) > 1:
        return [AxisFlow(is_kept=False) for _ in node.outputs[0].shape]
    return _composite_flows(node) if kind is Kind.COMPOSITE else _primitive_flows(node)


def with_extent(node: Node, inputs: Sequence[Value | None], axis: int, extent: Size) -> Value:
    """The node's operator on inputs that give one axis of its result another extent."""
    changed = {"shape": replaced(node.outputs[0].shape, axis, extent)} if "shape" in node.attrs else {}
    return apply(node.op, *inputs, **{**node.attrs, **changed})


def _sources(node: Node, axis: int) -> Sources | None:
    flow = axis_flows(node)[axis]
    return [next(iter(flow.moves[place]), None) for place in range(len(node.inputs))] if flow.is_kept else None


def kept_axis(node: Node, axis: int) -> Sources | None:
    """Where an axis comes from, if choosing its positions in the inputs is the same as in the result."""
    try:
        sources = _sources(node, axis)
        if sources is None or not node.attrs or OPERATORS[node.op].kind is Kind.ELEMENTWISE:
            return sources
        # An attribute may hold the axis to its extent, as the number of groups does in a depthwise convolution.
        extent = sizes.symbol("<any extent>")
        inputs = [
            v and Value(v.type if own is None else Type(v.dtype, replaced(v.shape, own, extent)))
            for v, own in zip(node.inputs, sources, strict=True)
        ]
        general = with_extent(node, inputs, axis, extent)
        grows = general.shape == replaced(node.outputs[0].shape, axis, extent)
        return sources if general.node and grows and _sources(general.node, axis) == sources else None
    except (ModelError, NotNative):  # The operator needs the value of a constant, or this very extent.
        return None
