"""Reads one ONNX graph or subgraph, node by node."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, GraphProto, NodeProto, helper

from tensmith.errors import ModelError, UnsupportedError, quoted
from tensmith.frontend import fallback, readers  # noqa: F401  (fills READERS)
from tensmith.frontend.binding import READERS, bind
from tensmith.frontend.source import Source
from tensmith.graph import sizes
from tensmith.graph.dtypes import DType
from tensmith.graph.facts import Facts
from tensmith.graph.nodes import Definition, Graph, Value, constant
from tensmith.graph.sizes import Shape
from tensmith.ops.build import apply_all, standing_for
from tensmith.ops.folding import SHAPE_ELEMENTS_LIMIT
from tensmith.ops.registry import OPERATORS
from tensmith.ops.tensor import NotNative

# Attributes that hold an element type, which the operator table takes as a NumPy dtype.
_TYPE_ATTRIBUTES = frozenset(["to", "dtype", "output_dtype", "output_datatype"])


def dtype_of(element_type: int) -> DType:
    try:
        return helper.tensor_dtype_to_np_dtype(element_type)
    except KeyError:
        raise ModelError(f"{element_type} is not an ONNX element type") from None


class Scope:
    def __init__(self, source: Source, facts: Facts, arrays: dict[str, Value]) -> None:
        self.source, self.facts = source, facts
        self.opsets = {("" if o.domain == "ai.onnx" else o.domain): o.version for o in source.proto.opset_import}
        self.values: ChainMap[str, Value] = ChainMap({}, arrays)
        self.definitions: list[Definition] = []
        self._sizes: dict[Value, Shape] = {}
        self._path = ""  # Unique to the node being read, and the same in every reading of the model.

    def read(self, graph: GraphProto, inputs: Mapping[str, Value]) -> Graph:
        self.values.update(inputs)
        with self.facts.active():
            for place, node in enumerate(graph.node):
                self._path = str(place)
                self._read_node(node)
        names = tuple(output.name for output in graph.output)
        return Graph(tuple(inputs.values()), tuple(map(self.value, names)), names, tuple(self.definitions), self.facts)

    def value(self, name: str) -> Value:
        if name not in self.values:
            raise ModelError(f"nothing produces {quoted(name)} before it is used")
        return self.values[name]

    def symbol_name(self, place: int) -> str:
        return f"{self._path}/{len(self.definitions)}.{place}"

    def sizes_of(self, value: Value) -> Shape:
        """The elements of an integer tensor. Those that depend on data become symbols, read when it is ready."""
        if value.data is not None:
            return tuple(value.data.ravel().tolist())
        count = sizes.product(value.shape)
        if not isinstance(count, int) or count > SHAPE_ELEMENTS_LIMIT:
            raise NotNative("the number of its sizes is known only at run time")
        if value not in self._sizes:
            names = tuple(map(self.symbol_name, range(count)))
            self.definitions.append(Definition(value, names, from_elements=True))
            self._sizes[value] = tuple(sizes.symbol(name, signed=True) for name in names)
        return self._sizes[value]

    def _read_node(self, node: NodeProto) -> None:
        name = self.facts.node = node.name or f"{node.op_type}:{next(iter(node.output), '')}"
        with standing_for([name]):
            try:
                inputs = [self.value(n) if n else None for n in node.input]
                results = self._read_or_fall_back(node, inputs)
            except (ModelError, UnsupportedError) as error:
                raise type(error)(f"node {quoted(name)} ({quoted(node.op_type)[1:-1]}): {error}") from None
        self.values.update((n, v) for n, v in zip(node.output, results, strict=False) if n)

    def _read_or_fall_back(self, node: NodeProto, inputs: list[Value | None]) -> Sequence[Value]:
        checks, definitions = len(self.facts.checks), len(self.definitions)
        try:
            return self._read_natively(node, inputs)
        except NotNative as reason:
            while len(self.facts.checks) > checks:
                self.facts.checks.popitem()
            while len(self.definitions) > definitions:
                self._sizes.pop(self.definitions.pop().value, None)
            return fallback.read(self, node, inputs, str(reason))

    def _read_natively(self, node: NodeProto, inputs: list[Value | None]) -> Sequence[Value]:
        op = node.op_type
        if node.domain not in ("", "ai.onnx") or (op not in READERS and op not in OPERATORS):
            raise NotNative("generated code does not cover this operator")
        reader = READERS.get(op)
        for value in inputs:
            if value and not value.is_native and not (reader and reader.any_type):
                raise NotNative("generated code does not cover the type of an input, or its rank is unknown")
        schema = onnx.defs.get_schema(op, self.opsets[""], "")
        names = [formal.name for formal in schema.inputs]
        named = [(names[min(place, len(names) - 1)] if names else "", v) for place, v in enumerate(inputs)]
        attributes = {a.name: self._attribute(a) for a in node.attribute}
        context = {"op": op, "version": schema.since_version, "outputs": tuple(node.output), "scope": self}
        function = reader.function if reader else OPERATORS[op].declared
        operands, attrs = bind(function, named, attributes, context if reader else {}, self.sizes_of)
        made = function(*operands, **attrs) if reader else apply_all(op, *operands, **attrs)
        results: Sequence[Value] = [made] if isinstance(made, Value) else made
        if any(node.output[len(results) :]):
            raise NotNative("generated code does not cover its optional outputs")
        return results

    def _attribute(self, attribute: AttributeProto) -> Any:
        if attribute.type == AttributeProto.TENSOR:
            return self.source.array(attribute.t)
        found = helper.get_attribute_value(attribute)
        if attribute.name in _TYPE_ATTRIBUTES and isinstance(found, int):
            return dtype_of(found) if found else None
        if isinstance(found, list):
            return tuple(x.decode(errors="replace") if isinstance(x, bytes) else x for x in found)
        return found.decode(errors="replace") if isinstance(found, bytes) else found


def initializers(source: Source, graph: GraphProto) -> dict[str, Value]:
    return {tensor.name: constant(source.array(tensor), name=tensor.name) for tensor in graph.initializer}
