"""If, Loop and Scan.

Each becomes a node of that name with its subgraphs among its attributes. What they read from outside, other than
constants and symbols, follows the ONNX inputs of the node and of each of its subgraphs, in the same order.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from onnx import GraphProto, NodeProto, ValueInfoProto, helper

from tensmith.errors import ModelError, UnsupportedError
from tensmith.frontend.onnx_types import UNKNOWN, either, map_sizes, without_symbols
from tensmith.frontend.read.binding import reader
from tensmith.frontend.read.scope import Scope
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import BOOL, INT64
from tensmith.graph.nodes import Graph, Type, Value
from tensmith.graph.sizes import Size
from tensmith.ops.tensor import replaced, resolve_axis

_BATCH_REMOVED = "__batch_removed"  # A note on the inner Scan of `_over_batch`.


@reader("If", any_type=True)
def read_if(
    condition: Value, *, scope: Scope, outputs: Sequence[str], then_branch: GraphProto, else_branch: GraphProto
) -> Sequence[Value | None]:
    branches = {"then_branch": then_branch, "else_branch": else_branch}
    for name, branch in branches.items():
        _expect_ports(branch, name, 0, len(outputs))
    if condition.data is None:
        return _branching(scope, condition, branches)
    if condition.data.size != 1:
        raise ModelError(f"its condition must be one element, but has shape {condition.data.shape}")
    test = condition.data.item()
    if isinstance(test, sizes.Sym):
        # A guess that fails costs a second program. Where guesses keep failing, or depend on data, branch instead.
        if scope.facts.general or not scope.context.is_of_inputs(test):
            mark = scope.mark()
            results = _branching(scope, condition, branches)
            if all(value.type.shape is not None or value.type.dtype is None for value in results):
                return results
            scope.roll_back(mark)
        test = scope.context.decide(test, _usual(test))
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
            graphs[name] = _read_branch(scope, name, branch, captures)
        except (ModelError, UnsupportedError) as error:
            errors[name] = error
    if not graphs:
        raise errors["then_branch"]
    exits = [_exits(graph) for graph in graphs.values()]
    types = list(map(either, exits[0], exits[-1]))
    for name, failure in errors.items():
        graphs[name] = _failing(scope, failure, types)
    attrs = {name: _capturing(graphs[name], captures) for name in branches}
    return scope.add_node("If", (condition, *captures), attrs, types)


def _read_branch(scope: Scope, name: str, branch: GraphProto, captures: dict[Value, Value]) -> Graph:
    """An error in a branch goes no further, so it is here that a guess which may have caused it is reversed."""
    context, earlier = scope.context, len(scope.context.guesses)
    try:
        return scope.nested(name, captures).read(branch, {})
    except ModelError as error:
        untried = [guess for guess in context.guesses[earlier:] if guess not in context.contrary]
        if not untried:
            raise
        context.contrary.append(untried[-1])
        try:
            return scope.nested(name, captures).read(branch, {})
        except ModelError:
            context.contrary.remove(untried[-1])
            raise error from error.__cause__


def _failing(scope: Scope, error: Exception, types: Sequence[Type]) -> Graph:
    """Stands for a branch that does not fit these shapes, which is no fault as long as no input takes it."""
    loose = [kind if kind.shape is None else Type(kind.dtype, None) for kind in types]
    return Graph((), tuple(scope.add_node("Raise", (), {"message": str(error)}, loose)))


@reader("Loop", any_type=True)
def read_loop(
    limit: Value | None = None,
    condition: Value | None = None,
    *state: Value,
    scope: Scope,
    outputs: Sequence[str],
    body: GraphProto,
) -> list[Value]:
    _expect_ports(body, "body", 2 + len(state), 1 + max(len(outputs), len(state), len(body.output) - 1))
    shapes = tuple((1,) * len(port.type.tensor_type.shape.dim) for port in body.input[:2])
    step = _read_body(scope, body, state, before=[Type(INT64, shapes[0]), Type(BOOL, shapes[1])], skipped=1)
    counted = limit.data.item() if limit and limit.data is not None and condition is None else None
    length = scope.fresh_size() if counted is None else sizes.maximum(counted, 0)
    types = [*step.finals, *(_stacked(kind, length, 0) for kind in step.scans)]
    attrs = step.attrs | {"counter_shapes": shapes}
    return scope.add_node("Loop", (limit, condition, *state, *step.captures), attrs, types)


@reader("Scan", any_type=True)
def read_scan(
    *values: Value, scope: Scope, node: NodeProto, version: int, body: GraphProto, num_scan_inputs: int, **given: Any
) -> list[Value]:
    if version < 9:
        lengths, values = values[0], values[1:]
        if lengths:
            raise UnsupportedError("opset 8's sequence_lens is not supported; export with opset 9 or later")
        if any(attribute.name == _BATCH_REMOVED for attribute in node.attribute):
            given = {"scan_input_directions": given["directions"]} if given else {}
        else:
            body, num_scan_inputs, given = _over_batch(node, len(values), len(body.output)), len(values), {}
    if not 0 < num_scan_inputs <= len(values):
        raise ModelError(f"it cannot scan {num_scan_inputs} of its {len(values)} inputs")
    state, scanned = values[:-num_scan_inputs], values[-num_scan_inputs:]
    _expect_ports(body, "body", len(values), max(len(node.output), len(state), len(body.output)))
    attrs: dict[str, Any] = {"num_scan_inputs": num_scan_inputs}
    for side, number in (("input", num_scan_inputs), ("output", len(body.output) - len(state))):
        for name in (f"scan_{side}_axes", f"scan_{side}_directions"):
            attrs[name] = given.get(name, (0,) * number)
            if len(attrs[name]) != number:
                raise ModelError(f"it has {len(attrs[name])} {name} for {number} scan {side}s")
    slices: list[Type] = []
    steps: Size | None = None
    for x, axis in zip(scanned, attrs["scan_input_axes"], strict=True):
        if x.type.shape is None:
            slices.append(x.type)
            continue
        axis = resolve_axis(axis, x.rank)
        slices.append(Type(x.dtype, replaced(x.shape, axis)))
        steps = x.shape[axis] if steps is None else facts.same(steps, x.shape[axis], "the lengths of scanned inputs")
    step = _read_body(scope, body, state, after=slices)
    length = scope.fresh_size() if steps is None else steps
    scans = [_stacked(kind, length, axis) for kind, axis in zip(step.scans, attrs["scan_output_axes"], strict=True)]
    return scope.add_node("Scan", (*values, *step.captures), step.attrs | attrs, [*step.finals, *scans])


def _over_batch(scan: NodeProto, inputs: int, outputs: int) -> GraphProto:
    """Opset 8's Scan has a batch axis on everything, so it is a later opset's Scan in the body of one of the batch."""
    taken, given = [f"in{n}" for n in range(inputs)], [f"out{n}" for n in range(outputs)]
    inner = helper.make_node("Scan", ["", *taken], given)
    inner.attribute.extend([*scan.attribute, helper.make_attribute(_BATCH_REMOVED, 1)])
    sources, results = ([ValueInfoProto(name=name) for name in names] for names in (taken, given))
    return helper.make_graph([inner], "batch", sources, results)


@dataclass(frozen=True)
class _Body:
    attrs: dict[str, Any]
    captures: tuple[Value, ...]
    finals: list[Type]  # Of the carried values after the last step.
    scans: list[Type]  # Of one step of each scan output.


def _read_body(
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
        varying = any(UNKNOWN in (kind.shape or ()) for kind in carried)
        inner = scope.nested("body", captures, general=varying)
        kinds = [*before, *map(inner.with_fresh_sizes, carried), *after]
        ports = inner.bound([Value(kind, name=port.name) for kind, port in zip(kinds, proto.input, strict=True)])
        graph = inner.read(proto, {value.name: value for value in ports})
        exits = _exits(graph)[skipped:]
        loosened = list(map(either, carried, exits))
        if loosened == carried:
            break
        carried = loosened
    # With no steps, nothing says what a symbolic size would have been, so only numbers carry over.
    scans = [map_sizes(kind, lambda n: n if isinstance(n, int) else UNKNOWN) for kind in exits[len(state) :]]
    if any(kind.dtype is None for kind in scans):
        raise ModelError("a scan output of its body is not a tensor")
    empty = tuple((str(kind.dtype), tuple(0 if n == UNKNOWN else n for n in kind.shape or ())) for kind in scans)
    attrs = {"body": _capturing(graph, captures), "carried": len(state), "empty_steps": empty}
    return _Body(attrs, tuple(captures), list(map(either, exits, carried)), scans)


def _stacked(step: Type, length: Size, axis: int) -> Type:
    if step.shape is None:
        return step
    axis = resolve_axis(axis, len(step.shape) + 1)
    return Type(step.dtype, (*step.shape[:axis], length, *step.shape[axis:]))


def _exits(graph: Graph) -> list[Type]:
    """The types of a subgraph's outputs, as seen from outside it."""
    return [without_symbols(value.type, graph.definitions) for value in graph.outputs]


def _capturing(graph: Graph, captures: dict[Value, Value]) -> Graph:
    return replace(graph, inputs=(*graph.inputs, *captures.values()))


def _expect_ports(graph: GraphProto, name: str, inputs: int, outputs: int) -> None:
    if (len(graph.input), len(graph.output)) != (inputs, outputs):
        raise ModelError(
            f"its {name} has {len(graph.input)} inputs and {len(graph.output)} outputs, not {inputs} and {outputs}"
        )
    if len({port.name for port in graph.input}) < inputs:
        raise ModelError(f"two inputs of its {name} have one name")
