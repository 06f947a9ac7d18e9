"""The table of writers, and how a node without one is written."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from onnx import NodeProto

from tensmith.frontend.structure import rename_reads
from tensmith.frontend.write.builder import KEPT, Writer, Written, current_schema
from tensmith.frontend.write.size_tensors import SizeTensors, UnwritableError
from tensmith.graph.dtypes import Array
from tensmith.graph.nodes import Graph, Node, Value
from tensmith.graph.sizes import Shape
from tensmith.ops.build import expand
from tensmith.ops.registry import OPERATORS, Kind, kind_of

F = TypeVar("F", bound=Callable[[Writer, Node], Written | None])

# They are asked in turn. None passes the node on.
WRITERS: dict[str, list[Callable[[Writer, Node], Written | None]]] = {}


def writes(*ops: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        for op in ops:
            WRITERS.setdefault(op, []).append(function)
        return function

    return register


class _DryRun(Writer):
    """Finds out whether nodes can be written, without the work that their constants and sizes would take."""

    def constant(self, array: Array, source_name: str = "") -> str:
        return "constant"


class _NoSizes(SizeTensors):
    def vector(self, elements: Shape) -> str:
        return "sizes"


def can_write(results: Sequence[Value], given: Sequence[Value], opset: int) -> bool:
    """Whether the opset can say how `results` come from `given`."""
    writer = _DryRun(Graph(tuple(given), ()), opset, write_node, ())
    writer.sizes = _NoSizes(writer)
    try:
        for value in results:
            writer.name(value)
    except UnwritableError:
        return False
    return True


def write_node(writer: Writer, node: Node) -> Written:
    for function in WRITERS.get(node.op, ()):
        if (written := function(writer, node)) is not None:
            return written
    if writer.has(node.op):
        return writer.emit_all(node.op, node.inputs, changed_attributes(writer, node), len(node.outputs))
    if kind_of(node) is Kind.COMPOSITE:
        return expand(node.op, node.inputs, node.attrs)
    raise UnwritableError(f"opset {writer.opset} has no {node.op}")


def changed_attributes(writer: Writer, node: Node) -> dict[str, object]:
    """Without those that a later opset added, if they have their default, which is the behaviour before it."""
    schema, defaults = current_schema(node.op, writer.opset), OPERATORS[node.op].defaults
    known = {*schema.attributes, *(formal.name for formal in schema.inputs)} if schema else set()
    return {key: a for key, a in node.attrs.items() if key in known or key not in defaults or a != defaults[key]}


@writes(KEPT)
def kept(writer: Writer, node: Node) -> Written:
    source: NodeProto = node.attrs["node"]
    copy = NodeProto()
    copy.CopyFrom(source)
    read = zip((*source.input, *node.attrs["captured"]), node.inputs, strict=True)
    rename_reads(copy, {name: writer.name(value) for name, value in read})
    names = writer.add(copy, len(source.output))
    copy.output[:] = [name if wanted else "" for name, wanted in zip(names, source.output, strict=True)]
    return names
