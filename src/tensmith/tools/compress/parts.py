"""The bodies of If, Loop and Scan, each opened as a model of its own and put back afterwards.

All parts lie side by side in one graph, with the inputs and outputs of each, so the tools need not know of them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import onnx
from onnx import GraphProto, NodeProto, helper, numpy_helper

from tensmith.errors import UnsupportedError
from tensmith.frontend.onnx_types import UNKNOWN, from_onnx, map_sizes, to_onnx
from tensmith.frontend.source import Source
from tensmith.frontend.structure import all_nodes, captured_by, defined_in, domain_of, free_names, rename_reads
from tensmith.frontend.write.builder import KEPT, Names, default_opset
from tensmith.frontend.write.model import export_graph
from tensmith.frontend.write.round_trip import Original
from tensmith.frontend.write.size_tensors import UnwritableError
from tensmith.graph.dtypes import BOOL, INT64
from tensmith.graph.facts import Facts
from tensmith.graph.nodes import Graph, Node, Type, Value, constant
from tensmith.graph.sizes import Size
from tensmith.ops.tensor import replaced
from tensmith.tools.compress.layers import Current, find_layers, rebuilt, unchanged

# Larger constants move out of a body, so that others can share them.
_OWN_BYTES = 256
_FIRST_SCAN = 9  # The opset from which it has no batch axis.


@dataclass(frozen=True, eq=False)
class Part:
    """The model's own graph, or the body that is the attribute `branch` of the node `owner`."""

    original: Original
    graph: Graph  # As it was opened.
    owner: NodeProto | None = None
    branch: str = ""

    def export(self, graph: Graph) -> onnx.ModelProto:
        """`graph` may have more inputs than the part, and other outputs."""
        try:
            model = export_graph(graph, self.original)
        except UnwritableError as error:
            raise UnsupportedError(f"the model cannot be written back: {error}") from None
        added = (value for value in graph.inputs if value not in self.graph.inputs)
        model.graph.input.extend(helper.make_value_info(value.name, to_onnx(value.type)) for value in added)
        if graph.output_names != self.graph.output_names:
            del model.graph.output[:]
            model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in graph.output_names)
        domains = {node.domain for node in all_nodes(model.graph.node) if domain_of(node.domain)}
        missing = domains - {entry.domain for entry in model.opset_import}
        model.opset_import.extend(helper.make_opsetid(domain, 1) for domain in sorted(missing))
        return model


def joined(parts: Sequence[Part]) -> Graph:
    """What one part requires of its sizes need not hold in another, so several have no facts."""
    graphs = [part.graph for part in parts]
    return Graph(
        tuple(value for graph in graphs for value in graph.inputs),
        tuple(value for graph in graphs for value in graph.outputs),
        definitions=tuple(each for graph in graphs for each in graph.definitions),
        facts=graphs[0].facts if len(graphs) == 1 else Facts(closed=True),
    )


def split(whole: Graph, parts: Sequence[Part]) -> dict[Part, Graph]:
    """The reverse, after a change. Every part gets the inputs that were added."""
    added = whole.inputs[sum(len(part.graph.inputs) for part in parts) :]
    outputs, definitions = iter(whole.outputs), iter(whole.definitions)
    return {
        part: replace(
            part.graph,
            inputs=(*part.graph.inputs, *added),
            outputs=tuple(islice(outputs, len(part.graph.outputs))),
            definitions=tuple(islice(definitions, len(part.graph.definitions))),
        )
        for part in parts
    }


def owned_by(node: Node, parts: Sequence[Part]) -> list[Part]:
    return [part for part in parts if node.op == KEPT and part.owner is node.attrs["node"]]


def captured(node: Node) -> dict[str, Value]:
    """What a kept node's bodies read from around them."""
    names = node.attrs["captured"]
    return dict(zip(names, node.operands[len(node.operands) - len(names) :], strict=True))


def attribute_of(node: NodeProto, name: str, default: object = None) -> list[int]:
    found = next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)
    return found if isinstance(found, list) else [found]  # type: ignore[list-item]


def with_bodies(part: Part, opened: Callable[[Source], Part]) -> list[Part]:
    """The part, and then those inside it that lead to a layer."""
    parts, source = [part], part.original.source
    known = ("If", "Loop", "Scan") if default_opset(source.proto) >= _FIRST_SCAN else ("If", "Loop")
    for node in (node for node in part.graph.nodes if node.op == KEPT):
        owner = node.attrs["node"]
        for attribute in owner.attribute if owner.op_type in known and not domain_of(owner.domain) else ():
            if attribute.HasField("g"):
                body = opened(source.edited(_as_model(node, attribute.g, source.proto)))
                inner = with_bodies(replace(body, owner=owner, branch=attribute.name), opened)
                parts += inner if len(inner) > 1 or find_layers(body.graph, {}) else []
    return parts


def _argument_types(node: Node, body: GraphProto) -> list[Type]:
    """A body's own notes are often those of one example. Only a Loop's counter and condition need them."""
    owner = node.attrs["node"]
    types = [value.type if value else Type(None, None) for value in node.inputs[: len(body.input)]]
    if owner.op_type == "Loop":
        declared = (from_onnx(port.type, {}) for port in body.input[:2])
        counters = [Type(dtype, kind.shape or ()) for dtype, kind in zip((INT64, BOOL), declared, strict=True)]
        return [*counters, *(map_sizes(kind, lambda _: UNKNOWN) for kind in types[2:])]
    for place, axis in scanned_axes(owner).items():
        if shape := types[place].shape:
            types[place] = Type(types[place].dtype, replaced(shape, axis % len(shape)))
    return types


def scanned_axes(owner: NodeProto) -> dict[int, int]:
    """By the input's place."""
    (count,) = attribute_of(owner, "num_scan_inputs", 0)
    return dict(enumerate(attribute_of(owner, "scan_input_axes", [0] * count), len(owner.input) - count))


def _as_model(node: Node, body: GraphProto, around: onnx.ModelProto) -> onnx.ModelProto:
    """What the body captures becomes its weights and further inputs."""
    model = onnx.ModelProto(ir_version=max(around.ir_version, 4), opset_import=around.opset_import)
    graph, outer = model.graph, captured(node)
    for field in "node", "initializer", "sparse_initializer":
        getattr(graph, field).extend(getattr(body, field))
    types = dict(zip((port.name for port in body.input), _argument_types(node, body), strict=True))
    for name in free_names(body):
        if (array := outer[name].array) is None:
            types[name] = outer[name].type
        else:
            graph.initializer.append(numpy_helper.from_array(array, name))
    graph.input.extend(helper.make_value_info(name, to_onnx(map_sizes(kind, _stated))) for name, kind in types.items())
    names = Names(defined_in(graph))
    for port in body.output:
        graph.node.append(
            helper.make_node("Identity", [port.name], [graph.output.add(name=names.fresh("result")).name])
        )
    return model


def _stated(size: Size) -> Size:
    return size if isinstance(size, int) else UNKNOWN


def exported(graphs: Mapping[Part, Graph], part: Part) -> onnx.ModelProto:
    """With the bodies inside it."""
    parts = list(graphs)

    def change(node: Node, current: Current) -> Sequence[Value]:
        (first, *others) = unchanged(node, current)
        if not (first.node and (bodies := owned_by(node, parts))):
            return first, *others
        owner, outer = (
            NodeProto(),
            captured(first.node) | {v.name: v for v in graphs[part].inputs[len(part.graph.inputs) :]},
        )
        owner.CopyFrom(node.attrs["node"])
        for body in bodies:
            place = next(attribute.g for attribute in owner.attribute if attribute.name == body.branch)
            outer |= _put_back(exported(graphs, body).graph, place, _prefix(parts.index(body), parts[0]))
        names = tuple(captured_by(owner))
        inputs = *first.node.inputs[: len(owner.input)], *(outer[name] for name in names)
        return first.node.copy(inputs, node=owner, captured=names).outputs

    return part.export(rebuilt(graphs[part], change) if len(parts) > 1 else graphs[part])


def _prefix(number: int, main: Part) -> str:
    """No name inside a body may be one that the graphs around it have or get."""
    nodes, prefix = list(all_nodes(main.original.source.proto.graph.node)), f"body{number}."
    while any(name.startswith(prefix) for node in nodes for name in (node.name, *node.input, *node.output)):
        prefix += "."
    return prefix


def _put_back(made: GraphProto, body: GraphProto, prefix: str) -> dict[str, Value]:
    """Overwrites `body`, and gives the constants that it now captures."""
    outer = {port.name for port in made.input[len(body.input) :]}
    new = {name: prefix + name for name in defined_in(made) - outer}
    for node in made.node:
        rename_reads(node, new)
        node.output[:] = [new[name] if name else "" for name in node.output]
    for own, port in (*zip(body.input, made.input, strict=False), *zip(body.output, made.output, strict=True)):
        own.name = new[port.name]
    for tensor in (*made.initializer, *(sparse.values for sparse in made.sparse_initializer)):
        tensor.name = new[tensor.name]
    for field in "node", "initializer", "sparse_initializer", "value_info":
        body.ClearField(field)
    large = [tensor for tensor in made.initializer if len(tensor.raw_data) > _OWN_BYTES]
    dequantized = {name for node in made.node if node.op_type == "DequantizeLinear" for name in node.input}
    for tensor in (tensor for tensor in large if tensor.name in dequantized):
        # ONNX Runtime fails to fuse a weight from outside the body. This idle node it folds into one inside.
        inner, tensor.name = tensor.name, f"{prefix}outer.{tensor.name}"
        body.node.append(helper.make_node("Transpose", [tensor.name], [inner], perm=range(len(tensor.dims))))
    body.node.extend(made.node)
    body.sparse_initializer.extend(made.sparse_initializer)
    body.initializer.extend(tensor for tensor in made.initializer if len(tensor.raw_data) <= _OWN_BYTES)
    return {tensor.name: constant(numpy_helper.to_array(tensor)) for tensor in large}
