"""A float model, opened so that its layers can be replaced, its values watched and the result written."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import onnx
from onnx import helper, version_converter

from tensmith.compiler.entry import compile_model
from tensmith.errors import ModelError, UnsupportedError, quoted
from tensmith.frontend.onnx_types import to_onnx
from tensmith.frontend.read.model import ports
from tensmith.frontend.read.validation import schema_of
from tensmith.frontend.source import Source
from tensmith.frontend.structure import all_nodes, domain_of, subgraphs
from tensmith.frontend.write.builder import KEPT, default_opset
from tensmith.frontend.write.model import export_graph, self_contained
from tensmith.frontend.write.round_trip import Original, overridable, read_for_export
from tensmith.frontend.write.size_tensors import UnwritableError
from tensmith.graph.dtypes import Array
from tensmith.graph.nodes import Graph, Value, constant
from tensmith.options import Options, typical_sizes
from tensmith.rewrite.search import superoptimize
from tensmith.rewrite.settings import Settings
from tensmith.runtime.model import Model
from tensmith.tools.compress.layers import Layer, find_layers, rebuilt, unchanged
from tensmith.tools.compress.samples import Samples
from tensmith.tools.measure.engines import failure_text
from tensmith.tools.measure.feeds import Shapes

_QUANTIZED = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantize", "QLinear", "QGemm", "QAttention")
_QUANTIZED_PRODUCTS = ("MatMulInteger", "ConvInteger", "MatMulNBits", "MatMulBnb4", "GatherBlockQuantized")


@dataclass(eq=False)
class Network:
    original: Original
    graph: Graph
    shapes: Shapes  # Typical ones.
    notes: tuple[str, ...] = ()
    _probe: tuple[list[Value], Model] | None = field(default=None, init=False)  # It holds a copy of the weights.

    @cached_property
    def layers(self) -> list[Layer]:
        return find_layers(self.graph, {node.name: node.op_type for node in self.original.source.proto.graph.node})

    @property
    def products(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.is_product]

    def export(self, graph: Graph) -> onnx.ModelProto:
        """`graph` may have more inputs than the model, and other outputs."""
        try:
            model = export_graph(graph, self.original)
        except UnwritableError as error:
            raise UnsupportedError(f"the model cannot be written back: {error}") from None
        added = (value for value in graph.inputs if value not in self.graph.inputs)
        model.graph.input.extend(helper.make_value_info(value.name, to_onnx(value.type)) for value in added)
        if graph.output_names != self.graph.output_names:
            del model.graph.output[:]
            model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in graph.output_names)
        return model

    def activations(self, values: Iterable[Value], samples: Samples) -> Iterator[dict[Value, Array]]:
        """These values for each sample. The model that was last compiled for this serves if it gives them all."""
        wanted = list(dict.fromkeys(values))
        if not wanted or not samples:
            return
        if not self._probe or not set(wanted).issubset(self._probe[0]):
            names = tuple(f"tensmith.probe.{place}" for place in range(len(wanted)))
            graph = replace(self.graph, outputs=tuple(wanted), output_names=names)
            self._probe = wanted, compiled(self.export(graph), self.shapes)
        given, model = self._probe
        for feeds in samples:
            yield dict(zip(given, model.run(feeds).values(), strict=True))


def compiled(model: onnx.ModelProto | Source, shapes: Shapes, device: str = "cpu") -> Model:
    """Past the cache on disk: these models are used once."""
    return compile_model(model, Options.of(device, shapes=shapes), cached=False)


def refuse_quantized(source: Source) -> None:
    nodes = (*source.proto.graph.node, *(node for function in source.proto.functions for node in function.node))
    for node in all_nodes(nodes):
        if node.op_type.startswith(_QUANTIZED + _QUANTIZED_PRODUCTS):
            raise ModelError(f"the model is already quantized: it has {quoted(node.op_type)}. Start from the float one")


def open_network(source: Source, shapes: Shapes, opset: int = 0, search: bool = False) -> Network:
    """In `opset` or later, with BatchNorm folded. With `search`, it is the cheapest graph that `optimize` would find.

    Few rules can see through a quantized layer, so that search is made first or never.
    """
    notes = []
    if defaults := overridable(source.proto):
        source = source.edited(_without_defaults(source.proto))
        notes.append(f"{len(defaults)} initializer(s) were also listed as inputs, and can no longer be overridden")
    try:
        original = read_for_export(source, unfuse=True)
        if (before := default_opset(source.proto)) < opset:
            original = _in_opset(original, opset)
            notes.append(f"the opset was raised from {before} to {opset}")
    except UnwritableError as error:
        raise UnsupportedError(f"the model cannot be written back: {error}") from None
    bodies = (body for node in original.source.proto.graph.node for body in subgraphs(node))
    if any(node.op_type in ("Conv", "MatMul", "Gemm") for body in bodies for node in all_nodes(body.node)):
        notes.append("the layers inside If, Loop and Scan were left as they are")
    typical = typical_sizes(ports(source)[0], shapes)
    graph = superoptimize(original.graph, Settings(budget=None if search else 0), target="onnx", typical=typical).graph
    return Network(original, _with_shared_weights(graph, original.source), shapes, tuple(notes))


def _without_defaults(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which no initializer is listed as an input."""
    proto, stored = copy.deepcopy(model), {tensor.name for tensor in model.graph.initializer}
    del proto.graph.input[:]
    proto.graph.input.extend(port for port in model.graph.input if port.name not in stored)
    return proto


def _in_opset(original: Original, opset: int) -> Original:
    """The graph belongs to no opset. Only the nodes that it kept as they came may need ONNX's converter."""
    before = default_opset(original.source.proto)
    kept = all_nodes(node.attrs["node"] for node in original.graph.nodes if node.op == KEPT)
    schemas = ([schema_of("", n.op_type, v) for v in (before, opset)] for n in kept if not domain_of(n.domain))
    # Before IR version 4 every initializer is an input too, which in a later version would make it a default.
    source, proto = original.source, _without_defaults(original.source.proto)
    proto.ir_version = max(proto.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    if all(old and new and old.since_version == new.since_version for old, new in schemas):
        for entry in proto.opset_import:
            entry.version = entry.version if domain_of(entry.domain) else opset
        return replace(original, source=source.edited(proto))
    try:
        converted = version_converter.convert_version(self_contained(source.edited(proto)), opset)
    except Exception as error:  # The converter has no base class for its errors.
        raise UnwritableError(f"it needs opset {opset}, and ONNX cannot convert it: {failure_text(error)}") from None
    return read_for_export(Source(converted), unfuse=True)


def _with_shared_weights(graph: Graph, source: Source) -> Graph:
    """A weight with several readers was hidden from the rules, as an input. Here it is a constant again."""
    stored = {tensor.name: tensor for tensor in source.proto.graph.initializer}
    swaps = {v: constant(source.array(stored[v.name]), name=v.name) for v in graph.inputs if v.name in stored}
    return rebuilt(graph, unchanged, swaps) if swaps else graph
