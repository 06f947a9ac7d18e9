"""Reads one ONNX graph or subgraph, node by node."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TypeProto, ValueInfoProto, helper
from onnx.defs import OpSchema, onnx_opset_version

from tensmith.errors import ModelError, UnsupportedError, quoted
from tensmith.frontend.onnx_types import UNKNOWN, dtype_of, map_sizes
from tensmith.frontend.read import fallback, functions
from tensmith.frontend.read.authors import advice
from tensmith.frontend.read.binding import (
    CONTRIBUTED,
    READERS,
    TAKES_ANY_TYPE,
    UnknownAttribute,
    bind,
    check_declared,
    check_signature,
    formal_inputs,
    full_name,
    not_covered,
    without_unread,
)
from tensmith.frontend.read.common_nodes import identity
from tensmith.frontend.read.context import ImportContext, densified, initializers
from tensmith.frontend.read.dead_symbols import pruned
from tensmith.frontend.read.sequences import Contents
from tensmith.frontend.read.validation import function_key, opsets_of, schema_of
from tensmith.frontend.structure import name_of, needed_in_order, own_attributes, subgraphs
from tensmith.graph import sizes
from tensmith.graph.facts import Facts
from tensmith.graph.nodes import Definition, Graph, Node, Type, Value, constant
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.build import apply_all, current_origin, standing_for
from tensmith.ops.folding import SHAPE_ELEMENTS_LIMIT
from tensmith.ops.registry import OPERATORS
from tensmith.ops.tensor import NotNative
from tensmith.runtime.fallback import error_text
from tensmith.runtime.numpy_ops import RANDOM

# Attributes that hold an element type, which the operator table takes as a NumPy dtype.
_TYPE_ATTRIBUTES = frozenset(["to", "dtype", "output_dtype", "output_datatype"])
# What a node that breaks its schema in some unforeseen way makes a reader raise.
SYMPTOMS = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)

Values = Sequence[Value | None]


@dataclass
class Block:
    """A list of nodes with names of its own: the graph, or a branch or function that is inlined into it."""

    values: ChainMap[str, Value]
    opsets: Mapping[str, int]
    path: str  # Unique to the block, and the same in every reading of the model.
    prefix: str = ""  # Of the names of its nodes.
    stands_for: str | None = None  # The one node that all of it is reported as.
    declared: Mapping[str, TypeProto] = field(default_factory=dict)  # What the model notes of its values' types.
    read: set[str] = field(default_factory=set)  # The names that a node reads.


def _types_by_name(*declared: ValueInfoProto) -> dict[str, TypeProto]:
    return {info.name: info.type for info in reversed(declared) if info.name}


class Scope:
    def __init__(self, context: ImportContext, facts: Facts) -> None:
        self.context, self.source, self.facts = context, context.source, facts
        self.definitions: list[Definition] = []
        self.block = Block(ChainMap(), opsets_of(self.source.proto.opset_import), "")
        self._outer: Scope | None = None
        self._captures: dict[Value, Value] = {}
        self._contents = Contents()
        self._earlier: dict[Hashable, Values] = {}
        self._sizes: dict[Value, Shape] = {}
        self._unbound: dict[Size, str] = {}
        self._path = ""  # Unique to the node being read, and the same in every reading of the model.
        self._first_definition = 0  # Of that node.

    def nested(self, name: str, captures: dict[Value, Value], general: bool = False) -> Scope:
        """For a subgraph of the current node. `captures` gains an input for each value that it takes from here."""
        facts = self.facts.nested()
        # Checks that this graph makes later may not have been tested yet when the subgraph runs.
        facts.parent, facts.general = replace(self.facts, checks=dict(self.facts.checks)), facts.general or general
        inner = Scope(self.context, facts)
        inner._outer, inner._captures, inner._path = self, captures, f"{self._path}.{name}"
        inner.block = replace(self.block, values=ChainMap(), path=inner._path)
        return inner

    def read(self, graph: GraphProto, inputs: Mapping[str, Value], arrays: Mapping[str, Value] | None = None) -> Graph:
        """`arrays` are the graph's initializers, if they have been read before."""
        names = tuple(output.name for output in graph.output)
        self.block.values.update({**(initializers(self.source, graph) if arrays is None else arrays), **inputs})
        self.block.declared = _types_by_name(*graph.value_info, *graph.output)
        self.context.allowance.check(inputs.values())
        with self.facts.active():
            self._read_nodes(graph.node, names)
        outputs = tuple(map(self.value, names))
        facts = replace(self.facts, closed=True)
        return pruned(Graph(tuple(inputs.values()), outputs, names, tuple(self.definitions), facts))

    def inline_graph(self, graph: GraphProto, name: str) -> Values:
        values = self.block.values.new_child(dict(initializers(self.source, graph)))
        declared = _types_by_name(*graph.value_info)
        block = replace(self.block, values=values, path=f"{self._path}.{name}", declared=declared)
        return self._inline(block, graph.node, [output.name for output in graph.output])

    def value(self, name: str) -> Value:
        if (found := self._find(name)) is None:
            raise ModelError(f"nothing produces {quoted(name)}")
        return found

    def _find(self, name: str) -> Value | None:
        for values in self.block.values.maps:
            if name in values:
                return values[name]
        found = self._outer._find(name) if self._outer else None
        if found is None or found.data is not None:
            return found
        return self._captures.setdefault(found, Value(found.type, name=name))

    def add_node(self, op: str, inputs: Values, attrs: Mapping[str, Any], types: Iterable[Type]) -> list[Value]:
        """The outputs of a node from outside the operator table. Each UNKNOWN size becomes a symbol."""
        return self.bound(Node(op, inputs, attrs, map(self.with_fresh_sizes, types), (current_origin(),)).outputs)

    def standard(self, op: str, *operands: Value | float | None, **attrs: Any) -> Value:
        return self.standard_outputs(op, operands, 1, attrs)[0]

    def standard_outputs(
        self, op: str, operands: Sequence[Value | float | None], count: int, attrs: Mapping[str, Any]
    ) -> list[Value]:
        """Reads an operator of the newest opset as if the model held it, so it is checked and may fall back.

        A Python number takes the type of the first tensor. An attribute that is None is left out.
        """
        if (schema := schema_of("", op, newest := onnx_opset_version())) is None:
            raise UnsupportedError(f"it stands for {op}, which the installed onnx package lacks; upgrade onnx")
        dtype = next(v.dtype for v in operands if isinstance(v, Value))
        inputs = [v if v is None or isinstance(v, Value) else constant(v, dtype) for v in operands]
        names, outputs = [f"x{n}" if v else "" for n, v in enumerate(inputs)], [f"y{n}" for n in range(count)]
        node = helper.make_node(op, names, outputs, **{key: a for key, a in attrs.items() if a != ()})
        check_signature(schema, node, inputs)
        saved = self.block, self._path
        self.block = replace(self.block, opsets={**self.block.opsets, "": newest}, declared={})
        self._path += f"+{len(self.definitions) - self._first_definition}"
        try:
            return list(filter(None, self._read_operator(schema, node, inputs, set(outputs))))
        finally:
            self.block, self._path = saved

    def with_fresh_sizes(self, kind: Type) -> Type:
        return map_sizes(kind, lambda size: self.fresh_size() if size == UNKNOWN else size)

    def _symbol_name(self, place: int) -> str:
        return f"{self._path}:{len(self.definitions) - self._first_definition}.{place}"

    def fresh_size(self) -> Size:
        """A dimension that only the array will tell. The value that has it must then go through `bound`."""
        name = self._symbol_name(len(self._unbound))
        self._unbound[size := sizes.symbol(name)] = name
        return size

    def bound(self, values: Sequence[Value]) -> list[Value]:
        """Defines each fresh size by the first of `values` that has it."""
        for value in values:
            names = tuple(self._unbound.pop(size, None) for size in value.type.shape or ())
            if any(names):
                self.definitions.append(Definition(value, names))
        self._unbound.clear()
        return list(values)

    def sizes_of(self, value: Value) -> Shape:
        """The elements of an integer tensor. Those that depend on data become symbols, read when it is ready."""
        if value.data is not None:
            return tuple(value.data.ravel().tolist())
        count = sizes.product(value.shape)
        if not isinstance(count, int) or count > SHAPE_ELEMENTS_LIMIT:
            raise NotNative("the number of its sizes is known only at run time")
        if value not in self._sizes:
            names = tuple(map(self._symbol_name, range(count)))
            self.definitions.append(Definition(value, names, from_elements=True))
            self._sizes[value] = tuple(sizes.symbol(name, signed=True) for name in names)
        return self._sizes[value]

    def count_of(self, value: Value) -> Size:
        """A size that kernels have counted: the one element of an integer tensor, which is never negative."""
        name = self._symbol_name(0)
        self.definitions.append(Definition(value, (name,), from_elements=True))
        return sizes.symbol(name)

    def mark(self) -> tuple[int, int]:
        return len(self.facts.checks), len(self.definitions)

    def roll_back(self, mark: tuple[int, int]) -> None:
        """Forgets the checks and symbols of an attempt that was given up."""
        while len(self.facts.checks) > mark[0]:
            self.facts.checks.popitem()
        while len(self.definitions) > mark[1]:
            if (definition := self.definitions.pop()).from_elements:
                self._sizes.pop(definition.value, None)

    def _inline(self, block: Block, nodes: Sequence[NodeProto], outputs: Sequence[str]) -> Values:
        saved = self.block, self._path, self._first_definition, self.facts.node
        self.block = block
        try:
            self._read_nodes(nodes, outputs)
            return [self.value(name) if name else None for name in outputs]
        finally:
            self.block, self._path, self._first_definition, self.facts.node = saved

    def _read_nodes(self, nodes: Sequence[NodeProto], outputs: Sequence[str]) -> None:
        block = self.block
        order, block.read = needed_in_order(nodes, outputs)
        wanted = block.read.union(filter(None, outputs))
        for step, place in enumerate(order):
            # Input sizes mostly meet early, and finding that out now saves reading the rest twice.
            # After a guess, only the rest can show whether it was right.
            if not block.path and step == len(order) // 8 and not self.context.guesses:
                self.context.restart_if_solved(self.facts)
            node = nodes[place]
            self._path, self._first_definition = f"{block.path}/{place}", len(self.definitions)
            name = self.facts.node = block.stands_for or block.prefix + name_of(node)
            try:
                with standing_for([name]):
                    results = self._read_node(node, [self.value(n) if n else None for n in node.input], wanted)
                self.context.allowance.check(results)
            except SYMPTOMS as error:
                ours = isinstance(error, ModelError | UnsupportedError)
                if ours and block.stands_for:
                    raise
                cause = error if ours else f"its inputs or attributes are wrong ({error_text(error)})"
                kind = UnsupportedError if isinstance(error, UnsupportedError) else ModelError
                where = "" if block.stands_for else f"node {quoted(name)} ({quoted(node.op_type)[1:-1]}): "
                raise kind(f"{where}{cause}") from (error.__cause__ if ours else error)
            block.values.maps[0].update((n, v) for n, v in zip(node.output, results, strict=False) if n and v)

    def _read_node(self, node: NodeProto, inputs: Values, wanted: set[str]) -> Values:
        domain, op, _ = key = function_key(node)
        if key in self.context.functions:
            return self._inline_function(self.context.functions[key], node, inputs, wanted, self.block.stands_for)
        schema = schema_of(domain, op, self.block.opsets.get(domain, 0))
        if schema is None:
            return self._read_contributed(node, inputs, wanted)
        check_signature(schema, node, inputs)
        node = without_unread(schema, node, wanted)
        if (same := identity(schema, node, inputs)) is None:
            return self._read_operator(schema, node, inputs, wanted)
        if same not in self._earlier:
            # A repeat may want the outputs that this one does not.
            self._earlier[same] = self._read_operator(schema, node, inputs, set(node.output) - {""})
        return self._earlier[same]

    def _read_operator(self, schema: OpSchema, node: NodeProto, inputs: Values, wanted: set[str]) -> Values:
        mark = self.mark()
        try:
            return self._read_natively(schema, node, inputs)
        except NotNative as refusal:
            self.roll_back(mark)
            reason = str(refusal)
        if known := self._contents.answer(node, inputs):
            return [known]
        if body := self._body(schema, node, inputs):
            return self._inline_function(body, node, inputs, wanted, current_origin())
        results = fallback.read(self, schema, node, inputs, reason)
        self._contents.note(node, inputs, results[0])
        return results

    def _body(self, schema: OpSchema, node: NodeProto, inputs: Values) -> FunctionProto | None:
        """The operator in terms of others, if that is likely to be quicker than evaluating it as a whole."""
        has_subgraph = any(subgraphs(node))
        if node.op_type in RANDOM:  # Bernoulli's body gives 1 where it should give 0.
            return None
        if not has_subgraph and not all(value is None or value.is_native for value in inputs):
            return None
        body = functions.schema_body(schema, self.block.opsets[schema.domain], node, inputs)
        return body if body and (has_subgraph or all(part.op_type != "Loop" for part in body.node)) else None

    def _inline_function(
        self, function: FunctionProto, call: NodeProto, inputs: Values, wanted: set[str], stands_for: str | None
    ) -> Values:
        if any(inputs[len(function.input) :]) or any(call.output[len(function.output) :]):
            raise ModelError(f"its function takes {len(function.input)} inputs and gives {len(function.output)}")
        values = {name: value for name, value in zip(function.input, inputs, strict=False) if value}
        absent = {name: "" for name in function.input if name not in values}
        opsets = {**self.block.opsets, **opsets_of(function.opset_import)}
        block = Block(self.block.values.new_child(values), opsets, self._path, f"{current_origin()}/", stands_for)
        block.declared = _types_by_name(*function.value_info)
        outputs = zip(function.output, call.output, strict=False)
        names = [absent.get(own, own) if theirs in wanted else "" for own, theirs in outputs]
        return self._inline(block, functions.called(function, call, absent), names)

    def _read_contributed(self, node: NodeProto, inputs: Values, wanted: set[str]) -> Values:
        """Nothing else knows these, so they have no fallback."""
        domain, op, _ = function_key(node)
        if (reader := CONTRIBUTED.get(full_name(domain, op))) is None:
            raise UnsupportedError("its operator is unknown")
        outputs = [name if name in wanted else "" for name in node.output]
        for name, value in zip(node.input, inputs, strict=True):
            if value and value.type.dtype and value.type.shape is None and reader not in TAKES_ANY_TYPE:
                raise UnsupportedError(
                    f"it needs the rank of its input {quoted(name)}, which is unknown; "
                    "declare a shape for that value in the model, with names for the sizes that vary"
                )
        try:
            check_declared(reader, node)
            return self._read_with(reader, node, [("", v) for v in inputs], outputs, self.block.opsets.get(domain, 1))
        except UnknownAttribute as error:
            what = f"the attribute {quoted(error.args[0])} of {quoted(full_name(domain, op))}"
            origin = advice(domain, op, self.source.proto.producer_name)
            raise UnsupportedError(f"Tensmith lacks {what}, {origin}") from None
        except NotNative as refusal:
            raise UnsupportedError(str(refusal)) from None

    def _read_natively(self, schema: OpSchema, node: NodeProto, inputs: Values) -> Values:
        name = full_name(schema.domain, node.op_type)
        if name not in READERS and name not in OPERATORS:
            raise NotNative("generated code does not cover this operator")
        named = [(formal.name, v) for formal, v in zip(formal_inputs(schema, len(inputs)), inputs, strict=False)]
        return self._read_with(READERS.get(name), node, named, node.output, schema.since_version)

    def _read_with(
        self,
        reader: Callable[..., Any] | None,
        node: NodeProto,
        inputs: Sequence[tuple[str, Value | None]],
        outputs: Sequence[str],
        version: int,
    ) -> Values:
        op = node.op_type
        for _, value in inputs:
            if value and not value.is_native and reader not in TAKES_ANY_TYPE:
                raise not_covered(value)
        attributes = dict(map(self._attribute, own_attributes(node)))
        context = {"op": op, "version": version, "node": node, "outputs": outputs, "scope": self}
        function = reader or OPERATORS[op].declared
        operands, attrs = bind(function, inputs, attributes, context if reader else {}, self.sizes_of)
        made = function(*operands, **attrs) if reader else apply_all(op, *operands, **attrs)
        results: Values = [made] if isinstance(made, Value) else made
        if any(name and not result for name, result in zip_longest(outputs, results)):
            raise NotNative("generated code does not cover its optional outputs")
        return results

    def _attribute(self, attribute: AttributeProto) -> tuple[str, Any]:
        name = attribute.name
        if attribute.type == AttributeProto.TENSOR:
            return name, self.source.array(attribute.t)
        if attribute.type == AttributeProto.SPARSE_TENSOR:
            return name.removeprefix("sparse_"), densified(self.source, attribute.sparse_tensor)
        found = helper.get_attribute_value(attribute)
        if name in _TYPE_ATTRIBUTES and isinstance(found, int):
            return name, dtype_of(found) if found else None
        if isinstance(found, list):
            return name, tuple([x.decode(errors="replace") for x in found] if attribute.strings else found)
        return name, found.decode(errors="replace") if isinstance(found, bytes) else found
