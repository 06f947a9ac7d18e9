"""Collects ONNX nodes. It matches arguments to an opset's schema by name: the reverse of `read.binding`."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import AttributeProto, NodeProto, helper, numpy_helper
from onnx.defs import OpSchema

from tensmith.frontend.read.validation import opsets_of, schema_of
from tensmith.frontend.write.size_tensors import SizeTensors, UnwritableError
from tensmith.graph.dtypes import FLOAT32, INT64, Array
from tensmith.graph.nodes import Graph, Node, Value, ancestors
from tensmith.ops.build import standing_for

# The operator of a node that goes back as it came.
KEPT = "Kept"

Operand: TypeAlias = Value | str | None  # A string names what is already written.
Written: TypeAlias = Value | str | Sequence[Value | str]


def default_opset(proto: onnx.ModelProto) -> int:
    return opsets_of(proto.opset_import).get("", 1)


def current_schema(op: str, opset: int) -> OpSchema | None:
    schema = schema_of("", op, opset)
    return None if schema is None or schema.deprecated else schema


class Names:
    """Hands out names that are not yet taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._counts[wanted] = self._counts.get(wanted, 0) + 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._taken.add(name)
        return name


class Writer:
    """`write(writer, node)` gives a node's results: names from `emit`, or values that spell it in other operators."""

    def __init__(
        self, graph: Graph, opset: int, write: Callable[[Writer, Node], Written], taken: Iterable[str]
    ) -> None:
        self.graph, self.opset = graph, opset
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, Array] = {}
        self.names: dict[Value, str] = {value: value.name for value in graph.inputs}
        self._given = set(graph.inputs)
        self.sizes = SizeTensors(self)
        self.origins: dict[str, tuple[str, ...]] = {}  # What each node stands for, by the name of its first output.
        self.splits: dict[tuple[Value, int], dict[Node, None]] = {}  # The Slices that share out an axis, once known.
        self._write, self._value_names = write, Names(taken)
        self._contents: dict[tuple[Any, ...], str] = {}
        self._origins: tuple[str, ...] = ()

    def has(self, op: str) -> bool:
        return current_schema(op, self.opset) is not None

    def only_use(self, value: Value, op: str) -> Node | None:
        """The node behind `value`, if it is an `op` that nothing else reads, so that its reader may take it in."""
        return self.made_by(value, op) if len(self.graph.consumers.get(value, ())) <= 1 else None

    def made_by(self, value: Value, op: str) -> Node | None:
        """The node behind `value`, if it is an `op` of this graph."""
        return value.node if value.op == op and value not in self._given else None

    def name(self, operand: Operand) -> str:
        """Writes whatever the operand needs that is not yet written."""
        if not isinstance(operand, Value):
            return operand or ""
        if operand not in self.names and operand.data is not None:
            is_plain = operand.array is not None
            self.names[operand] = self.constant(operand.data, operand.name) if is_plain else self.sizes.tensor(operand)
        for node in ancestors([operand], stop=self.names):
            self._write_node(node)
        return self.names[operand]

    def constant(self, array: Array, source_name: str = "") -> str:
        """Equal constants are stored once."""
        content = repr(array.tolist()).encode() if array.dtype == object else np.ravel(array).view(np.uint8).data
        key = array.dtype, array.shape, hashlib.sha256(content).digest()
        if key not in self._contents:
            keeps_name = source_name and source_name not in self.constants
            self._contents[key] = source_name if keeps_name else self._value_names.fresh(f"{self._stem()}constant")
            self.constants[self._contents[key]] = array
        return self._contents[key]

    def emit(self, op: str, *operands: Operand, **attrs: Any) -> str:
        return self.emit_all(op, operands, attrs, 1)[0]

    def emit_all(self, op: str, operands: Sequence[Operand], attrs: Mapping[str, Any], outputs: int) -> list[str]:
        """One standard node. An attribute becomes an input, and an operand an attribute, where the opset has it so."""
        schema = current_schema(op, self.opset)
        if schema is None:
            raise UnwritableError(f"opset {self.opset} has no {op}")
        inputs, given = list(operands), {key: a for key, a in attrs.items() if a is not None}
        attributes = [place for place, formal in enumerate(schema.inputs) if formal.name in given]
        for place in attributes:  # The operands are the other inputs, in order.
            inputs.insert(place, None)
        if len(inputs) > schema.max_input:
            given |= _operands_as_attributes(op, inputs[schema.max_input :])
            del inputs[schema.max_input :]
        for place, formal in enumerate(schema.inputs):
            inputs += [None] * (place + 1 - len(inputs))
            if place in attributes:
                inputs[place] = self._attribute_as_input(given.pop(formal.name), formal)
            if inputs[place] is None and formal.option == OpSchema.FormalParameterOption.Single:
                inputs[place] = self.constant(np.empty(0, FLOAT32))  # How opset 11 leaves out Resize's region.
        while inputs and inputs[-1] is None:
            inputs.pop()
        node = NodeProto(op_type=op, input=map(self.name, inputs))
        for key, value in sorted(given.items()):
            if key not in schema.attributes:
                raise UnwritableError(f"{op} has no {key!r} in opset {self.opset}")
            node.attribute.extend(_attribute(schema.attributes[key], value))
        return self.add(node, outputs)

    def add(self, node: NodeProto, outputs: int) -> list[str]:
        node.output[:] = [self._value_names.fresh(f"{self._stem()}{node.op_type}") for _ in range(outputs)]
        self.nodes.append(node)
        self.origins[node.output[0]] = self._origins
        return list(node.output)

    def take_over(self, *nodes: Node) -> None:
        """What is written next stands for these nodes too. What was written for them goes unread, and is dropped."""
        self._origins = (*(origin for node in nodes for origin in node.origins), *self._origins)

    def _stem(self) -> str:
        return f"{self._origins[0]}/" if self._origins else ""

    def _write_node(self, node: Node) -> None:
        if node.outputs[0] in self.names:
            return
        outer, self._origins = self._origins, node.origins or self._origins
        with standing_for(self._origins):
            made = self._write(self, node)
            results = [made] if isinstance(made, Value | str) else made
            self.names.update(zip(node.outputs, [self.name(result) for result in results], strict=True))
        self._origins = outer

    def _attribute_as_input(self, value: Any, formal: OpSchema.FormalParameter) -> str | None:
        if "tensor(int64)" not in formal.types:
            return self.constant(np.asarray(value, FLOAT32))
        if not isinstance(value, tuple):
            return self.sizes.scalar(value)
        if not value and formal.option == OpSchema.FormalParameterOption.Optional:
            return None
        return self.sizes.vector(value) if value else self.constant(np.empty(0, INT64))


def _operands_as_attributes(op: str, operands: Sequence[Operand]) -> dict[str, float]:
    """Before opset 11, these scalars were attributes."""
    found = {}
    for key, operand in zip({"Clip": ("min", "max"), "Pad": ("value",)}.get(op, ()), operands, strict=False):
        if isinstance(operand, Value) and operand.array is not None:
            found[key] = float(operand.array.item())
    if len(found) != sum(operand is not None for operand in operands):
        raise UnwritableError(f"{op} takes fewer inputs in this opset")
    return found


def _attribute(formal: OpSchema.Attribute, value: Any) -> list[AttributeProto]:
    """Empty where the value is the default."""
    if isinstance(value, np.dtype):
        value = helper.np_dtype_to_tensor_dtype(value)
    elif isinstance(value, np.ndarray):
        value = numpy_helper.from_array(value)
    elif formal.type == OpSchema.AttrType.FLOAT:
        value = float(value)
    elif value == ():
        return []
    try:
        made = helper.make_attribute(formal.name, value, attr_type=formal.type.value)  # type: ignore[attr-defined]
    except (TypeError, ValueError):
        raise UnwritableError(f"{formal.name!r} must be known before run time") from None
    return [] if made == formal.default_value else [made]
