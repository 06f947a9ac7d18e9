"""Reads a model so that it can be written back.

The compiler takes every operator apart and folds every constant. Another runtime is better served by the LSTM or the
quantized weights that it was given, so here a node is either open to the rules or kept as it came. Nothing is assumed
of sizes, except that axes of different inputs with one name are equal.
"""

from collections import Counter
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import onnx
import onnx.inliner
from onnx import NodeProto

from tensmith.frontend.onnx_types import UNKNOWN, from_onnx, map_sizes, port_of, without_symbols
from tensmith.frontend.read.binding import check_signature, without_unread
from tensmith.frontend.read.context import ImportContext, initializers
from tensmith.frontend.read.contributed.block_size import BLOCKED
from tensmith.frontend.read.model import input_values
from tensmith.frontend.read.scope import SYMPTOMS, Scope, Values
from tensmith.frontend.read.validation import OLDEST_OPSET, schema_of, unknown_operators
from tensmith.frontend.source import Source
from tensmith.frontend.structure import all_nodes, captured_by, domain_of, names_read, subgraphs
from tensmith.frontend.write.builder import KEPT, default_opset
from tensmith.frontend.write.operators import can_write
from tensmith.frontend.write.size_tensors import UnwritableError
from tensmith.frontend.write.value_info import inferred_types
from tensmith.graph import sizes
from tensmith.graph.dtypes import HALVES
from tensmith.graph.facts import Facts
from tensmith.graph.nodes import Graph, Type, Value
from tensmith.graph.sizes import Size
from tensmith.ops.build import current_origin
from tensmith.ops.registry import OPERATORS, Kind
from tensmith.ops.tensor import NotNative
from tensmith.runtime.program import Port, axis_symbol

_MOVES = frozenset(
    {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Expand", "Tile", "Concat", "Gather"}
)
# With the elementwise operators, those that rules look into and that can be written again at no loss.
_OPEN = _MOVES.union(
    {"Constant", "ConstantOfShape", "Shape", "Size", "Range", "Identity", "Dropout", "CastLike", "Sum", "OneHot"}
    | {"Pad", "Resize", "Upsample", "MatMul", "Gemm", "Conv", "ConvTranspose", "Softmax", "LogSoftmax"}
    | {"MaxPool", "AveragePool", "GlobalAveragePool", "ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd"}
    | {"BatchNormalization", "LayerNormalization", "InstanceNormalization", "GroupNormalization", "RMSNormalization"}
)
# Contributed operators that are plain float layers, with no step such as Floor in them: those with weights, and all.
FUSED_WEIGHTS = frozenset(
    {"FusedConv", "NhwcConv", "FusedGemm", "FusedMatMul", "TransposeMatMul", "GemmFastGelu"}
    | {"EmbedLayerNormalization", "Attention"}
)
FUSED = FUSED_WEIGHTS.union(
    {"Gelu", "BiasGelu", "FastGelu", "QuickGelu", "ScaledTanh", "ParametricSoftplus", "Affine", "Scale", "Crop"}
    | {"LayerNormalization", "SimplifiedLayerNormalization", "GroupNorm", "SkipGroupNorm", "ImageScaler"}
    | {"SkipLayerNormalization", "SkipSimplifiedLayerNormalization", "MultiHeadAttention", "BiasAdd", "BiasSplitGelu"}
)
# Other runtimes choose their integer kernels by these nodes, even those on constants.
_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
# How many bytes folding one node may add to the file.
_GROWTH_BYTES = 1024
# A weight with several readers is left alone from this size on: each reader would get its own changed copy.
_SHARED_BYTES = 1 << 16


@dataclass(frozen=True)
class Original:
    """A model, and the graph that it was read into."""

    source: Source
    graph: Graph
    results: Mapping[str, Sequence[tuple[str, Type]]]  # The outputs of each node of the source, by its origin.
    labels: Mapping[str, str]  # What the file calls each symbol, where it has a name that means one size.


def overridable(proto: onnx.ModelProto) -> set[str]:
    """Before IR version 4 every initializer had to be listed as an input, which said nothing of its meaning."""
    stored = {tensor.name for tensor in proto.graph.initializer}
    return {port.name for port in proto.graph.input if port.name in stored and proto.ir_version >= 4}


def read_for_export(source: Source, unfuse: Collection[str] = (), shared: Container[str] = ()) -> Original:
    """The fused layers of ONNX Runtime that `unfuse` names are taken apart, so that their weights can be changed.

    `shared` names weights that count as having several readers.
    """
    if default_opset(source.proto) < OLDEST_OPSET:
        raise UnwritableError(f"it has no standard opset from {OLDEST_OPSET} on")
    if source.proto.functions:
        unknown_operators(source.proto)  # For its limits: the inliner has none. Unknown operators are simply kept.
        source = Source(onnx.inliner.inline_local_functions(source.proto), source.path)
    graph = source.proto.graph
    if not all(
        isinstance(name, str) for node in all_nodes(graph.node) for name in (node.name, *node.input, *node.output)
    ):
        raise UnwritableError("one of its names is not UTF-8")
    constants = initializers(source, graph)
    for name in overridable(source.proto):
        del constants[name]
    declared = [info for info in graph.input if info.name not in constants]
    scope = _KeepingScope(source, unfuse)
    solved, labels = _shared_axes([port_of(info) for info in declared])
    inputs, scope.definitions = input_values(declared, solved)
    readers = Counter(name for node in graph.node for name in set(names_read(node)))
    sparse = {tensor.values.name for tensor in graph.sparse_initializer}
    for name, value in constants.items():
        if name in sparse or ((readers[name] > 1 or name in shared) and _bytes([value]) >= _SHARED_BYTES):
            inputs[name] = Value(value.type, name=name)
    return Original(source, scope.read(graph, inputs, constants), scope.results, labels)


def shared_axis_names(ports: Sequence[Port]) -> set[str]:
    """The names that each stand for one size. Neither "?" does, nor a name that one tensor gives two axes."""
    counts = [Counter(axis for axis in port.shape or () if isinstance(axis, str)) for port in ports]
    names = {name for count in counts for name in count if any(c.isalnum() for c in name)}
    return {name for name in names if name.lower() != "none" and all(count[name] < 2 for count in counts)}


def _shared_axes(ports: Sequence[Port]) -> tuple[dict[str, Size], dict[str, str]]:
    """Axes with one name take the symbol of the first. Gives the size for each symbol, and the name of each first."""
    shared = shared_axis_names(ports)
    names = {axis_symbol(p.name, axis): str(n) for p in ports for axis, n in enumerate(p.shape or ()) if n in shared}
    first = {name: symbol for symbol, name in reversed(names.items())}
    solved: dict[str, Size] = {symbol: sizes.symbol(first[name]) for symbol, name in names.items()}
    return solved, {symbol: name for name, symbol in first.items()}


def _bytes(values: Sequence[Value | None]) -> int:
    return sum(v.array.nbytes for v in values if v and v.array is not None)


class _KeepingScope(Scope):
    def __init__(self, source: Source, unfuse: Collection[str]) -> None:
        super().__init__(ImportContext(source), Facts(general=True))
        self._unfuse = unfuse
        self.results: dict[str, list[tuple[str, Type]]] = {}

    def _read_node(self, node: NodeProto, inputs: Values, wanted: set[str]) -> Values:
        results = self._open_or_kept(node, inputs, wanted)
        self.results[current_origin()] = [(n, v.type) for n, v in zip(node.output, results, strict=False) if n and v]
        return results

    def _open_or_kept(self, node: NodeProto, inputs: Values, wanted: set[str]) -> Values:
        schema = None if domain_of(node.domain) else schema_of("", node.op_type, self.block.opsets[""])
        if schema is None:
            return self._contributed(node, inputs, wanted)
        if any(subgraphs(node)):
            return self._kept(node, inputs, [])
        check_signature(schema, node, inputs)
        checks, defined = mark = self.mark()
        is_quantizer = node.op_type in _QUANTIZERS
        operands = [v and Value(v.type) for v in inputs] if is_quantizer else inputs
        try:
            results = self._read_natively(schema, without_unread(schema, node, wanted), operands)
        except NotNative:
            results = []
        added = islice(reversed(self.facts.checks.values()), len(self.facts.checks) - checks)
        if any(check.message is None for check in added):
            results = []  # Its rank depends on a size.
        temporary = [definition for definition in self.definitions[defined:] if definition.symbols]
        if results and not (temporary or is_quantizer) and self._is_open(node, inputs, results):
            return results
        self.roll_back(mark)
        return self._kept(
            node, inputs, [without_symbols(v.type, temporary) if v else Type(None, None) for v in results]
        )

    def _contributed(self, node: NodeProto, inputs: Values, wanted: set[str]) -> Values:
        """It is read even to be kept: ONNX cannot infer its types, and without them no rule applies after it."""
        is_layer = node.op_type in FUSED or node.domain == BLOCKED
        is_named = node.op_type in self._unfuse or (bool(self._unfuse) and node.domain == BLOCKED)
        may_open = is_named and not any(v and v.type.dtype in HALVES for v in inputs)
        checks, defined = mark = self.mark()
        operands = [Value(v.type) if v and not may_open and _bytes([v]) > _GROWTH_BYTES else v for v in inputs]
        try:
            results = self._read_contributed(node, operands, wanted)
        except SYMPTOMS:  # Its own runtime may still know what to do with it.
            results = []
        if any(check.message is None for check in islice(self.facts.checks.values(), checks, None)):
            results = []
        temporary = [definition for definition in self.definitions[defined:] if definition.symbols]
        needed = [v for name, v in zip(node.output, results, strict=False) if v and name in wanted]
        given = [form for v in inputs if v for form in (v, self.context.plain_images.get(v, v))]
        if may_open and needed and not temporary and can_write(needed, given, self.block.opsets[""]):
            return results
        self.roll_back(mark)
        types = [without_symbols(v.type, temporary) if v else Type(None, None) for v in results]
        return self._kept(node, inputs, types, smooth=is_layer and bool(results))

    def _is_open(self, node: NodeProto, inputs: Values, outputs: Values) -> bool:
        results = [v for name, v in zip(node.output, outputs, strict=False) if name and v]
        if node.op_type == "Constant" or all(v in inputs for v in results):
            return True
        if _bytes(results) > _bytes(inputs) + _GROWTH_BYTES:
            return False
        if all(v.data is not None for v in results):
            return True
        if node.op_type not in _MOVES and any(v and v.type.dtype in HALVES for v in (*inputs, *results)):
            return False  # Runtimes keep float32 between such nodes, but round to 16 bits ahead of a fused one.
        operator = OPERATORS.get(node.op_type)
        if node.op_type not in _OPEN and not (operator and operator.kind is Kind.ELEMENTWISE):
            return False
        return can_write(results, list(filter(None, inputs)), self.block.opsets[""])

    def _kept(self, node: NodeProto, inputs: Values, known: Sequence[Type], smooth: bool = False) -> Values:
        """The node as it came. `known` are the types of its first outputs."""
        types = [*known, *map(self._inferred, node.output[len(known) :])][: len(node.output)]
        captured = tuple(captured_by(node))
        attrs = {"node": node, "captured": captured, "smooth": smooth}
        return self.add_node(KEPT, [*inputs, *map(self.value, captured)], attrs, types)

    def _inferred(self, name: str) -> Type:
        """What ONNX infers is trusted for types and ranks. Its sizes may rest on a subgraph's stale annotations."""
        info = self._inferred_types.get(name, onnx.ValueInfoProto())
        return map_sizes(from_onnx(info.type, {}), lambda size: UNKNOWN)

    @cached_property
    def _inferred_types(self) -> dict[str, onnx.ValueInfoProto]:
        return inferred_types(self.source.proto)
