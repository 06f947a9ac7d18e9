"""Assembles the ONNX model for a graph: everything but the nodes and the weights comes from the source."""

from collections.abc import Mapping, Sequence

import onnx
from onnx import NodeProto, numpy_helper

from tensmith.frontend.external_data import external_tensors
from tensmith.frontend.source import Source
from tensmith.frontend.structure import all_nodes, defined_in, needed_in_order, rename_reads, subgraphs
from tensmith.frontend.write.builder import Names, Writer, default_opset
from tensmith.frontend.write.operators import write_node
from tensmith.frontend.write.round_trip import Original, overridable
from tensmith.frontend.write.value_info import annotate
from tensmith.graph.nodes import Graph


def export_graph(graph: Graph, original: Original) -> onnx.ModelProto:
    """`graph` is `original.graph`, or what rules made of it. Raises UnwritableError if the opset cannot say it."""
    source = original.source.proto
    inner = {name for node in all_nodes(source.graph.node) for body in subgraphs(node) for name in defined_in(body)}
    writer = Writer(graph, default_opset(source), write_node, inner | defined_in(source.graph))
    with graph.facts.active():
        for node in graph.nodes:
            writer.name(node.outputs[0])
        new = _output_names(writer, graph)
    order, read = needed_in_order(writer.nodes, new)
    nodes, needed = [writer.nodes[place] for place in order], {*read, *new, *graph.output_names}
    _name_nodes(nodes, writer.origins, source)
    new = _inherited_names(writer, original, needed, inner | {*graph.output_names, *writer.constants}) | new
    for written in nodes:
        rename_reads(written, new)
        written.output[:] = [new.get(name, name) for name in written.output]

    model = _shell(source)
    model.graph.node.extend(nodes)
    kept = {value.name for value in graph.inputs} & (needed | overridable(source))
    model.graph.initializer.extend(tensor for tensor in source.graph.initializer if tensor.name in kept)
    model.graph.sparse_initializer.extend(s for s in source.graph.sparse_initializer if s.values.name in kept)
    for name, array in writer.constants.items():
        if name in needed:
            model.graph.initializer.add().CopyFrom(numpy_helper.from_array(array, name))
    _take_in_external_data(model, original.source)
    annotate(model, {new.get(name, name): value.type for value, name in writer.names.items()}, original.labels)
    return model


def self_contained(source: Source) -> onnx.ModelProto:
    """A copy of the model that needs no other file."""
    model = onnx.ModelProto()
    model.CopyFrom(source.proto)
    _take_in_external_data(model, source)
    return model


def _take_in_external_data(model: onnx.ModelProto, source: Source) -> None:
    for tensor in external_tensors(model):
        tensor.CopyFrom(numpy_helper.from_array(source.array(tensor), tensor.name))


def _shell(source: onnx.ModelProto) -> onnx.ModelProto:
    """The source with no nodes and no weights."""
    dropped = ["graph", "training_info", "node", "input", "initializer", "sparse_initializer", "value_info"]
    dropped += ["quantization_annotation"]  # It names values that may be gone.

    def fields(message: onnx.ModelProto | onnx.GraphProto) -> dict[str, object]:
        kept = {field.name: value for field, value in message.ListFields() if field.name not in dropped}
        # Protobuf gives text that is not UTF-8 as bytes, and will not take it back.
        return {name: v.decode(errors="replace") if isinstance(v, bytes) else v for name, v in kept.items()}

    model = onnx.ModelProto(graph=fields(source.graph), **fields(source))  # type: ignore[arg-type]
    model.ir_version = max(source.ir_version, 4)  # The first in which an initializer need not be an input.
    model.graph.name = model.graph.name or "main"
    folded = {tensor.name for tensor in source.graph.initializer} - overridable(source)
    model.graph.input.extend(port for port in source.graph.input if port.name not in folded)
    return model


def _output_names(writer: Writer, graph: Graph) -> dict[str, str]:
    """The values to rename. An output that is an input, a constant or another output needs an Identity."""
    new: dict[str, str] = {}
    inputs = {value.name for value in graph.inputs}
    for output, value in dict(zip(graph.output_names, graph.outputs, strict=True)).items():
        name = writer.name(value)
        if name != output:
            is_free = name not in new and name not in writer.constants and name not in inputs
            new[name if is_free else writer.emit("Identity", name)] = output
    return new


def _name_nodes(nodes: Sequence[NodeProto], origins: Mapping[str, Sequence[str]], source: onnx.ModelProto) -> None:
    """A node inherits the name of a source node of its kind that it stands for."""
    unclaimed = {node.name: node.op_type for node in source.graph.node if node.name}
    names = Names(node.name for node in all_nodes(source.graph.node))
    for node in nodes:
        first = next(filter(None, node.output))
        heirs = [name for name in (node.name, *origins.get(first, ())) if unclaimed.get(name) == node.op_type]
        node.name = heirs[0] if heirs else names.fresh(first)
        unclaimed.pop(node.name, None)


def _inherited_names(writer: Writer, original: Original, needed: set[str], taken: set[str]) -> dict[str, str]:
    """The last value that stands for a source node inherits the name of that node's output of the same type."""
    new: dict[str, str] = {}
    stored = {*writer.constants, *(value.name for value in writer.graph.inputs)}
    for value, name in reversed(writer.names.items()):
        if value.node and name in needed and name not in new and name not in stored:
            offers = (result for origin in value.node.origins for result in reversed(original.results.get(origin, ())))
            if old := next((old for old, its_type in offers if its_type == value.type and old not in taken), None):
                new[name] = old
                taken.add(old)
    return new
