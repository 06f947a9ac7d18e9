"""If, Loop and Scan.

Each becomes a node of that name with its subgraphs among its attributes. What they read from outside, other than
constants and symbols, follows the ONNX inputs of the node and of each of its subgraphs, in the same order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from onnx import GraphProto, NodeProto, ValueInfoProto, helper

from tensmith.errors import ModelError, UnsupportedError
from tensmith.frontend.onnx_types import either
from tensmith.frontend.structure import free_names
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import BOOL, INT64
from tensmith.graph.nodes import Graph, Node, Type, Value
from tensmith.graph.sizes import Size
from tensmith.ops.build import current_origin
from tensmith.ops.tensor import resolve_axis

if TYPE_CHECKING:
    from tensmith.frontend.read.scope import Scope

Inputs = Sequence["Value | None"]


def read_if(scope: Scope, node: NodeProto, inputs: Inputs) -> Sequence[Value | None]:
    (condition,) = _present(inputs)
    attrs = _attributes(node)
    branches = {name: attrs[name] for name in ("then_branch", "else_branch")}
    for name, branch in branches.items():
        _expect_ports(branch, name, 0, len(node.output))
    if condition.data is None:
        return _branching(scope, condition, branches)
    if condition.data.size != 1:
        raise ModelError(f"its condition must be one element, but has shape {condition.data.shape}")
    test = condition.data.item()
    if isinstance(test, sizes.Sym):
        # A guess that fails costs a second program. Where guesses keep failing, or depend on data, branch instead.
        if scope.facts.general or not scope.reading.is_of_inputs(test):
            mark = scope.mark()
            results = _branching(scope, condition, branches)
            if all(value.type.shape is not None or value.type.dtype is None for value in results):
                return results
            scope.roll_back(mark)
        test = scope.reading.decide(test, _usual(test))
    taken = "then_branch" if test else "else_branch"
    return scope.inline_graph(branches[taken], taken)


def _usual(test: Size) -> bool:
    """Exporters test whether an axis is 1 before they squeeze it, and it is; or whether one is empty, and it is not."""
    atom = sizes.as_atom(test)
    if atom and atom.op == "zero":
        return not sizes.evaluate(test, lambda name: 0)
    return bool(sizes.evaluate(test, lambda name: 1))


def _branching(scope: Scope, condition: Value, branches: dict[str, GraphProto]) -> list[Value]:
    captures: dict[Value, Value] = {}
    graphs: dict[str, Graph] = {}
    errors: dict[str, Exception] = {}
    for name, branch in branches.items():
        try:
            graphs[name] = scope.nested(name, captures).read(branch, {})
        except (ModelError, UnsupportedError) as error:
            errors[name] = error
    if not graphs:
        raise errors["then_branch"]
    exits = zip(*([_outside(v.type, graph) for v in graph.outputs] for graph in graphs.values()), strict=True)
    types = [_with_fresh_sizes(scope, either(kinds[0], kinds[-1], lambda axis: _UNKNOWN)) for kinds in exits]
    for name, failure in errors.items():
        graphs[name] = _failing(scope.nested(name, captures), branches[name], failure, types)
    attrs = {name: _capturing(graphs[name], captures) for name in branches}
    return scope.bound(Node("If", (condition, *captures), attrs, types, (current_origin(),)).outputs)


def _failing(scope: Scope, branch: GraphProto, error: Exception, types: Sequence[Type]) -> Graph:
    """Stands for a branch that does not fit these shapes, which is no fault as long as no input takes it.

    The node keeps the branch as ONNX in "graph", and the `names` under which that knows its inputs.
    """
    names = tuple(name for name in free_names(branch) if scope.is_defined(name))
    attrs = {"message": str(error), "graph": branch.SerializeToString(), "names": names}
    loose = [kind if kind.shape is None else Type(kind.dtype, None) for kind in types]
    node = Node("Raise", [scope.value(name) for name in names], attrs, loose, (current_origin(),))
    return Graph((), node.outputs, tuple(output.name for output in branch.output))


def read_loop(scope: Scope, node: NodeProto, inputs: Inputs) -> Sequence[Value | None]:
    limit, condition, *rest = (*inputs, None, None)[: max(len(inputs), 2)]
    state, proto = _present(rest), _attributes(node)["body"]
    _expect_ports(proto, "body", 2 + len(state), 1 + max(len(node.output), len(state), len(proto.output) - 1))
    shapes = tuple((1,) * len(port.type.tensor_type.shape.dim) for port in proto.input[:2])
    body = _body(scope, proto, state, before=[Type(INT64, shapes[0]), Type(BOOL, shapes[1])], skipped=1)
    counted = limit.data.item() if limit and limit.data is not None and condition is None else None
    steps = scope.fresh_size() if counted is None else sizes.maximum(counted, 0)
    scans = [_stacked(scope, kind, steps, 0) for kind in body.scans]
    attrs = body.attrs | {"counter_shapes": shapes}
    made = Node("Loop", (limit, condition, *state, *body.captures), attrs, [*body.finals, *scans], (current_origin(),))
    return scope.bound(made.outputs)


def read_scan(scope: Scope, node: NodeProto, inputs: Inputs) -> Sequence[Value | None]:
    given = _attributes(node)
    if scope.opsets[""] < 9:
        lengths, *inputs = inputs
        if lengths:
            raise UnsupportedError("opset 8's sequence_lens is not supported; export with opset 9 or later")
        given = _without_batch(given, len(inputs))
    values = _present(inputs)
    proto, scanned_count = given["body"], given["num_scan_inputs"]
    if not 0 < scanned_count <= len(values):
        raise ModelError(f"it cannot scan {scanned_count} of its {len(values)} inputs")
    state, scanned = values[:-scanned_count], values[-scanned_count:]
    _expect_ports(proto, "body", len(values), max(len(node.output), len(state), len(proto.output)))
    ways: dict[str, tuple[int, ...]] = {}
    for side, number in (("input", scanned_count), ("output", len(proto.output) - len(state))):
        for name in (f"scan_{side}_axes", f"scan_{side}_directions"):
            ways[name] = tuple(given.get(name, (0,) * number))
            if len(ways[name]) != number:
                raise ModelError(f"it has {len(ways[name])} {name} for {number} scan {side}s")
    slices: list[Type] = []
    steps: Size | None = None
    for x, axis in zip(scanned, ways["scan_input_axes"], strict=True):
        if x.type.shape is None:
            slices.append(x.type)
            continue
        axis = resolve_axis(axis, x.rank)
        slices.append(Type(x.dtype, x.shape[:axis] + x.shape[axis + 1 :]))
        steps = x.shape[axis] if steps is None else facts.same(steps, x.shape[axis], "the lengths of scanned inputs")
    body = _body(scope, proto, state, after=slices)
    length = scope.fresh_size() if steps is None else steps
    scans = [_stacked(scope, kind, length, a) for kind, a in zip(body.scans, ways["scan_output_axes"], strict=True)]
    attrs = body.attrs | ways | {"num_scan_inputs": scanned_count}
    made = Node("Scan", (*values, *body.captures), attrs, [*body.finals, *scans], (current_origin(),))
    return scope.bound(made.outputs)


def _without_batch(attrs: dict[str, Any], inputs: int) -> dict[str, Any]:
    """Opset 8's Scan has a batch axis on everything, so it is a later opset's Scan inside a Scan of the batch."""
    if "__inner" in attrs:
        return attrs | ({"scan_input_directions": attrs["directions"]} if "directions" in attrs else {})
    taken, given = [f"in{n}" for n in range(inputs)], [f"out{n}" for n in range(len(attrs["body"].output))]
    inner = helper.make_node("Scan", ["", *taken], given, **attrs, __inner=1)
    sources, results = ([ValueInfoProto(name=name) for name in names] for names in (taken, given))
    return {"body": helper.make_graph([inner], "batch", sources, results), "num_scan_inputs": inputs}


CONTROL_FLOW: dict[str, Callable[[Scope, NodeProto, Inputs], Sequence[Value | None]]] = {
    "If": read_if,
    "Loop": read_loop,
    "Scan": read_scan,
}

# Stands for a size that only the array will tell, until it gets a symbol. No dimension is negative.
_UNKNOWN = -1


@dataclass(frozen=True)
class _Body:
    attrs: dict[str, Any]
    captures: tuple[Value, ...]
    finals: list[Type]  # Of the carried values after the last step.
    scans: list[Type]  # Of one step of each scan output.


def _body(
    scope: Scope,
    proto: GraphProto,
    state: Sequence[Value],
    before: Sequence[Type] = (),
    after: Sequence[Type] = (),
    skipped: int = 0,
) -> _Body:
    """Reads a body until the types of the carried values hold for every step. Each reading can only loosen them."""
    carried = [value.type for value in state]
    while True:
        captures: dict[Value, Value] = {}
        varying = any(_UNKNOWN in (kind.shape or ()) for kind in carried)
        inner = scope.nested("body", captures, general=varying)
        kinds = [*before, *(_with_fresh_sizes(inner, kind) for kind in carried), *after]
        ports = inner.bound([Value(kind, name=port.name) for kind, port in zip(kinds, proto.input, strict=True)])
        graph = inner.read(proto, {value.name: value for value in ports})
        exits = [_outside(value.type, graph) for value in graph.outputs[skipped:]]
        loosened = [either(old, new, lambda axis: _UNKNOWN) for old, new in zip(carried, exits, strict=False)]
        if loosened == carried:
            break
        carried = loosened
    scans = exits[len(state) :]
    if any(kind.dtype is None for kind in scans):
        raise ModelError("a scan output of its body is not a tensor")
    empty = tuple((str(kind.dtype), tuple(n if _is_number(n) else 0 for n in kind.shape or ())) for kind in scans)
    finals = [either(new, old, lambda axis: _UNKNOWN) for old, new in zip(carried, exits, strict=False)]
    attrs = {"body": _capturing(graph, captures), "carried": len(state), "empty_steps": empty}
    return _Body(attrs, tuple(captures), [_with_fresh_sizes(scope, kind) for kind in finals], scans)


def _is_number(size: Size) -> bool:
    return isinstance(size, int) and size != _UNKNOWN


def _stacked(scope: Scope, step: Type, steps: Size, axis: int) -> Type:
    if step.shape is None:
        return step
    # With no steps, nothing says what a symbolic size would have been, so only numbers carry over.
    shape = [size if _is_number(size) else scope.fresh_size() for size in step.shape]
    shape.insert(resolve_axis(axis, len(shape) + 1), steps)
    return Type(step.dtype, tuple(shape))


def _outside(kind: Type, graph: Graph) -> Type:
    """A type as seen from outside the subgraph, where its own symbols mean nothing."""
    if kind.shape is None:
        return kind
    own = {name for definition in graph.definitions for name in definition.symbols}
    shape = (size if own.isdisjoint(v.label for v in sizes.variables(size)) else _UNKNOWN for size in kind.shape)
    return Type(kind.dtype, tuple(shape))


def _with_fresh_sizes(scope: Scope, kind: Type) -> Type:
    if kind.shape is None:
        return kind
    return Type(kind.dtype, tuple(scope.fresh_size() if size == _UNKNOWN else size for size in kind.shape))


def _capturing(graph: Graph, captures: dict[Value, Value]) -> Graph:
    return replace(graph, inputs=(*graph.inputs, *captures.values()))


def _attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _present(inputs: Inputs) -> list[Value]:
    if None in inputs:
        raise ModelError("one of its inputs is missing")
    return [value for value in inputs if value]


def _expect_ports(graph: GraphProto, name: str, inputs: int, outputs: int) -> None:
    if (len(graph.input), len(graph.output)) != (inputs, outputs):
        raise ModelError(
            f"its {name} has {len(graph.input)} inputs and {len(graph.output)} outputs, not {inputs} and {outputs}"
        )
    if len({port.name for port in graph.input}) < inputs:
        raise ModelError(f"two inputs of its {name} have one name")
