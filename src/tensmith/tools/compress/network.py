"""A float model, opened so that its layers can be replaced, its values watched and the result written."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import onnx
from onnx import helper, version_converter

from tensmith.errors import ModelError, UnsupportedError, quoted
from tensmith.frontend.read.model import ports
from tensmith.frontend.read.validation import schema_of
from tensmith.frontend.source import Source
from tensmith.frontend.structure import all_nodes, domain_of
from tensmith.frontend.write.builder import KEPT, default_opset
from tensmith.frontend.write.model import self_contained
from tensmith.frontend.write.round_trip import FUSED, Original, overridable, read_for_export
from tensmith.frontend.write.size_tensors import UnwritableError
from tensmith.graph.dtypes import Array
from tensmith.graph.nodes import Graph, Node, Value, ancestors, constant
from tensmith.ops.build import apply
from tensmith.options import typical_sizes
from tensmith.rewrite.search import superoptimize
from tensmith.rewrite.settings import Settings
from tensmith.tools.compress.layers import Current, Layer, find_layers, rebuilt, unchanged
from tensmith.tools.compress.parts import Part, exported, joined, owned_by, split, with_bodies
from tensmith.tools.compress.probes import Probe, samples_of
from tensmith.tools.compress.samples import Samples
from tensmith.tools.compress.sharing import firsts, shared_names, store_transposes_once
from tensmith.tools.measure.engines import failure_text
from tensmith.tools.measure.feeds import Shapes

_QUANTIZED = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantize", "QLinear", "QGemm", "QAttention")
_QUANTIZED_PRODUCTS = ("MatMulInteger", "ConvInteger", "MatMulNBits", "MatMulBnb4", "GatherBlockQuantized")


@dataclass(eq=False)
class Network:
    """`graph` holds all the parts side by side."""

    parts: list[Part]
    graph: Graph
    shapes: Shapes  # Typical ones.
    notes: tuple[str, ...] = ()
    _probes: dict[Part, Probe] = field(default_factory=dict, init=False)  # They hold a copy of the weights.
    _fed: tuple[Samples, dict[Part, Samples]] | None = field(default=None, init=False)

    @cached_property
    def layers(self) -> list[Layer]:
        nodes = (node for part in self.parts for node in part.original.source.proto.graph.node)
        return find_layers(self.graph, {node.name: node.op_type for node in nodes})

    @property
    def products(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.is_product]

    @cached_property
    def sharers(self) -> dict[Layer, dict[Layer, bool]]:
        """For each layer, all that have its weight, products first; and whether each has the first one's transposed."""
        layers = sorted(self.layers, key=lambda layer: not layer.is_product)
        groups: dict[Layer, dict[Layer, bool]] = {}
        for layer, same in zip(layers, firsts(layer.weight for layer in layers), strict=True):
            groups[layer] = groups.get(layers[same.place], {})
            groups[layer][layer] = same.transposed
        return groups

    def twins(self, layer: Layer) -> list[Layer]:
        """The layers that use its weight just as it does, itself included."""
        group = self.sharers[layer]
        return [a for a in group if (a.role, a.groups, group[a]) == (layer.role, layer.groups, group[layer])]

    def leads(self, layer: Layer) -> bool:
        """Whether it uses its weight as that weight's first layer does."""
        return next(iter(self.sharers[layer])) in self.twins(layer)

    def is_shared(self, layer: Layer) -> bool:
        """Whether any other node reads its weight."""
        weight = layer.source
        return len(self.sharers[layer]) > 1 or len(self.graph.consumers[weight]) > 1

    def is_tied(self, layer: Layer) -> bool:
        """Whether another layer uses its weight in another way."""
        return len(self.twins(layer)) < len(self.sharers[layer])

    @cached_property
    def graphs(self) -> dict[Part, Graph]:
        return split(self.graph, self.parts)

    def has_bodies(self, node: Node) -> bool:
        """Among the parts."""
        return bool(owned_by(node, self.parts))

    def export(self, graph: Graph) -> onnx.ModelProto:
        """`graph` may have more inputs than the model."""
        model = exported(split(graph, self.parts), self.parts[0])
        store_transposes_once(model)
        return model

    def fed(self, samples: Samples) -> dict[Part, Samples]:
        if not self._fed or self._fed[0] is not samples:
            self._fed = samples, samples_of(self.graphs, samples)
        return self._fed[1]

    def activations(self, values: Iterable[Value], samples: Samples, most: int = 0) -> Iterator[dict[Value, Array]]:
        """For each run of a part, or `most` evenly spaced ones, those of the values that lie in it.

        A part's last probe serves if it gives them all.
        """
        values = list(dict.fromkeys(values))
        for part, own in self.fed(samples).items() if values and samples else ():
            graph = self.graphs[part]
            inside = {*graph.inputs, *graph.consumers}
            if own and (
                wanted := [
                    v for v in values if v in inside or (v not in self.graph.consumers and _is_made_from(v, inside))
                ]
            ):
                if part not in self._probes or not set(wanted).issubset(self._probes[part].wanted):
                    self._probes[part] = Probe(part, graph, wanted)
                for place in range(0, len(own), max(len(own) // most, 1) if most else 1):
                    seen = self._probes[part].on(own[place])
                    yield {value: seen[value] for value in wanted}


def _is_made_from(value: Value, others: Collection[Value]) -> bool:
    """For a value that was built only to be watched."""
    return any(v in others and v.data is None for node in ancestors([value], others) for v in node.operands)


def refuse_quantized(source: Source) -> None:
    nodes = (*source.proto.graph.node, *(node for function in source.proto.functions for node in function.node))
    for node in all_nodes(nodes):
        if node.op_type.startswith(_QUANTIZED + _QUANTIZED_PRODUCTS):
            raise ModelError(f"the model is already quantized: it has {quoted(node.op_type)}. Start from the float one")


def open_network(
    source: Source, shapes: Shapes, opset: int = 0, search: bool = False, unfuse: Collection[str] = FUSED
) -> Network:
    """In `opset` or later, with BatchNorm folded. With `search`, it is the cheapest graph that `optimize` would find.

    Few rules can see through a quantized layer, so that search is made first or never.
    """
    notes = []
    if defaults := overridable(source.proto):
        source = source.edited(_without_defaults(source.proto))
        notes.append(f"{len(defaults)} initializer(s) were also listed as inputs, and can no longer be overridden")
    shared = shared_names(source)

    def read(source: Source) -> Original:
        return read_for_export(source, unfuse, shared)

    def as_part(original: Original, shapes: Shapes) -> Part:
        typical, settings = typical_sizes(ports(original.source)[0], shapes), Settings(budget=None if search else 0)
        graph = superoptimize(original.graph, settings, target="onnx", typical=typical).graph
        return Part(original, _with_shared_weights(graph, original.source))

    try:
        original = read(source)
        if (before := default_opset(source.proto)) < opset:
            original = _in_opset(original, opset, read)
            notes.append(f"the opset was raised from {before} to {opset}")
        parts = with_bodies(as_part(original, shapes), lambda body: as_part(read(body), {}))
    except UnwritableError as error:
        raise UnsupportedError(f"the model cannot be written back: {error}") from None
    return Network(parts, joined(parts), shapes, tuple(notes))


def _without_defaults(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which no initializer is listed as an input."""
    proto, stored = copy.deepcopy(model), {tensor.name for tensor in model.graph.initializer}
    del proto.graph.input[:]
    proto.graph.input.extend(port for port in model.graph.input if port.name not in stored)
    return proto


def _in_opset(original: Original, opset: int, read: Callable[[Source], Original]) -> Original:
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
    return read(Source(converted))


def _with_shared_weights(graph: Graph, source: Source) -> Graph:
    """A weight with several readers was hidden from the rules, as an input. Here it is a constant again."""
    stored = {tensor.name: tensor for tensor in source.proto.graph.initializer}
    swaps = {v: constant(source.array(stored[v.name]), name=v.name) for v in graph.inputs if v.name in stored}
    return rebuilt(graph, _looking_up_rows, swaps) if swaps else graph


def _looking_up_rows(node: Node, current: Current) -> Sequence[Value]:
    """Not knowing that it was a constant, the rules may have transposed a table's rows in place of the table."""
    gather = node.operands[0].node if node.op == "Transpose" else None
    if gather and gather.op == "Gather" and gather.attrs["axis"] == 1 and gather.operands[0].rank == 2:
        table, indices = map(current, gather.operands)
        if table.array is not None and node.attrs["perm"] == (*range(1, indices.rank + 1), 0):
            return [apply("Gather", constant(table.array.T, name=table.name), indices, axis=0)]
    return unchanged(node, current)
