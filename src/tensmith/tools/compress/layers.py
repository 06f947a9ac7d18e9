"""The nodes that hold weights, each seen as matrices whatever its operator."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from tensmith.frontend.write.builder import KEPT
from tensmith.graph.dtypes import FLOAT32, INTEGERS, Array
from tensmith.graph.nodes import Graph, Node, Value, ancestors, constant
from tensmith.ops.build import apply, per_channel, standing_for
from tensmith.ops.rebuild import with_inputs
from tensmith.ops.registry import Kind, kind_of

# "other" is a weight that can be stored in fewer bits, but has no integer kernel.
Role: TypeAlias = Literal["Conv", "MatMul", "table", "other"]
Current: TypeAlias = Callable[[Value], Value]  # From a value of the old graph to the one that stands for it.
Change: TypeAlias = Callable[[Node, Current], Sequence[Value]]  # From a node of the old graph to its new outputs.

# Below this many elements, the nodes that expand a table or a rare weight take more room than they save.
FEWEST_STORED = 256
_RECURRENT = ("LSTM", "GRU", "RNN")
_KEEP_WHOLE_NUMBERS = {"Concat", "Gather", "Add", "Sub", "Mul", "Div", "Mod", "Round", "Floor", "Ceil", "Abs"}
_KEEP_WHOLE_NUMBERS |= {"Clip", "Min", "Max", "Where", "Cast"}


@dataclass(frozen=True, eq=False)
class Layer:
    """`node` reads the weight at `slot`. `biased` is the Add of one constant for each output channel, if any."""

    name: str
    role: Role
    node: Node
    slot: int
    biased: Node | None = None

    @property
    def is_product(self) -> bool:
        return self.role in ("Conv", "MatMul")

    @property
    def input(self) -> Value:
        """For a table, the indices."""
        return self.node.operands[1 if self.role == "table" else 0]

    @property
    def last(self) -> Node:
        return self.biased or self.node

    @property
    def output(self) -> Value:
        return self.last.outputs[0]

    @property
    def source(self) -> Value:
        """Of the weight."""
        value = self.node.inputs[self.slot]
        assert value is not None
        return value

    @property
    def weight(self) -> Array:
        assert self.source.array is not None
        return self.source.array

    @property
    def axis(self) -> int:
        """Of the channels, in the input and in the output."""
        return 1 if self.role == "Conv" else self.input.rank - 1

    @property
    def groups(self) -> int:
        return int(self.node.attrs.get("group", 1))

    @property
    def channels(self) -> int:
        """The inputs of one group."""
        return int(self.weight.shape[1 if self.role == "Conv" else 0])

    @property
    def depth(self) -> int:
        """The products that one output sums."""
        return int(self.weight[0].size) if self.role == "Conv" else self.channels

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.channels == 1

    @property
    def matrix(self) -> Array:
        """As (groups, depth, outputs of a group). The depth runs over taps, then channels, as kernels pack it."""
        return self.matrix_of(self.weight)

    def matrix_of(self, weight: Array) -> Array:
        if self.role != "Conv":
            return weight[None]
        grouped = weight.reshape(self.groups, len(weight) // self.groups, self.channels, -1)
        return grouped.transpose(0, 3, 2, 1).reshape(self.groups, -1, grouped.shape[1])

    def weight_of(self, matrix: Array) -> Array:
        """The reverse of `matrix_of`."""
        if self.role != "Conv":
            return np.asarray(matrix[0])
        by_tap = matrix.reshape(self.groups, -1, self.channels, matrix.shape[-1])
        return by_tap.transpose(0, 3, 2, 1).reshape(self.weight.shape)

    def along_depth(self, per_input: Array) -> Array:
        """One number for each input channel, spread to broadcast against `matrix`."""
        return np.tile(per_input.reshape(self.groups, self.channels), self.depth // self.channels)[..., None]

    def by_input(self, matrix: Array) -> Array:
        """A matrix's elements, as (input channel, everything that it is multiplied by)."""
        by_tap = matrix.reshape(self.groups, -1, self.channels, matrix.shape[-1])
        return by_tap.transpose(0, 2, 1, 3).reshape(self.groups * self.channels, -1)

    @property
    def energy(self) -> Array:
        """For each input channel, the sum of the squares of its weights."""
        return np.asarray(self.by_input(np.square(self.matrix).sum(2, keepdims=True)).sum(1))

    @property
    def bias(self) -> Array:
        count = self.weight.shape[0 if self.role == "Conv" else -1]
        terms = [v.array for v in self.biased.operands if v.array is not None] if self.biased else []
        return np.broadcast_to(terms[0].ravel() if terms else np.float32(0), count)

    def with_weights(self, weight: Array, bias: Array, groups: int) -> Layer:
        """Outside any graph, to be fitted."""
        attrs, types = {**self.node.attrs, "group": groups}, [self.output.type]
        node = Node(self.node.op, (self.input, constant(weight)), attrs, types)
        return replace(self, node=node, biased=Node("Add", (node.outputs[0], constant(bias)), {}, types))

    def applied(self, x: Value, weight: Value, bias: Value | None) -> Value:
        """The layer on other operands. `bias` is a vector. For the role "other", the weight stands for the layer."""
        if not self.is_product:
            return apply("Gather", weight, x, axis=0) if self.role == "table" else weight
        attrs = dict(self.node.attrs)
        if self.role == "Conv":
            attrs["group"] = x.shape[1] // weight.shape[1]
        return self.plus(apply(self.node.op, x, weight, **attrs), bias)

    def plus(self, y: Value, bias: Value | None) -> Value:
        return apply("Add", y, per_channel(bias, y.rank, self.axis)) if bias else y

    def in_float(self, x: Value, weight: Array, bias: Array) -> Value:
        return self.applied(x, constant(weight, FLOAT32), vector_or_none(bias))


def vector_or_none(bias: Array | None) -> Value | None:
    return constant(bias, FLOAT32) if bias is not None and bias.any() else None


def find_layers(graph: Graph, source_ops: Mapping[str, str]) -> list[Layer]:
    """`source_ops` gives the operator of each named node of the source, so that a layer is not named for its bias."""
    layers, exact = [], id_values(graph)
    for node in graph.nodes:
        if node.outputs[0] in exact:
            continue
        for role, slot in _roles(node):
            value = node.inputs[slot]
            if value is None or value.array is None or value.dtype != FLOAT32 or not np.isfinite(value.array).all():
                continue
            is_product = role in ("Conv", "MatMul")
            if value.array.size >= (1 if is_product else FEWEST_STORED):
                own = [name for name in node.origins if source_ops.get(name) in (node.op, "Gemm")] or node.origins[:1]
                name = (own[0] if own else node.op) + (f" and {len(own) - 1} more" if len(own) > 1 else "")
                layer = Layer(name, role, node, slot)
                layers.append(replace(layer, biased=_bias_of(layer, graph)) if is_product else layer)
    return layers


def _roles(node: Node) -> list[tuple[Role, int]]:
    if node.op == "Conv":
        return [("Conv", 1)]
    if node.op == "MatMul":
        is_plain = node.operands[1].rank == 2 and node.operands[1].array is not None
        return [("MatMul", 1)] if is_plain else [("other", 0), ("other", 1)]
    if node.op == "Gather" and node.attrs["axis"] % node.operands[0].rank == 0:
        return [("table", 0)]
    if node.op == "ConvTranspose":
        return [("other", 1)]
    if node.op == KEPT and node.attrs["node"].op_type in _RECURRENT:
        return [("other", 1), ("other", 2)]
    return []


def _bias_of(layer: Layer, graph: Graph) -> Node | None:
    y = layer.node.outputs[0]
    reader = only_reader(graph, y)
    if reader is None or reader.op != "Add" or reader.outputs[0].type != y.type:
        return None
    term = reader.operands[reader.operands[0] is y]
    shape = (1,) * (y.rank - term.rank) + term.shape
    is_vector = all(size == 1 for axis, size in enumerate(shape) if axis != layer.axis)
    return reader if term.array is not None and is_vector and np.isfinite(term.array).all() else None


def only_reader(graph: Graph, value: Value) -> Node | None:
    readers = graph.consumers.get(value, ())
    return readers[0] if len(readers) == 1 else None


def only_moves(node: Node) -> bool:
    return kind_of(node) is Kind.MOVEMENT


def id_values(graph: Graph) -> set[Value]:
    """The floats that become integers, such as category ids in a row of features. No rounding may touch them."""
    exact: set[Value] = set()
    for node in reversed(graph.nodes):
        passes = node.outputs[0] in exact and (only_moves(node) or node.op in _KEEP_WHOLE_NUMBERS)
        if passes or (node.op == "Cast" and node.outputs[0].dtype in INTEGERS):
            exact.update(node.operands)
    return exact


def behind_lengths(graph: Graph) -> set[Node]:
    """The nodes whose results are rounded into a size, as a voice's durations are."""
    deciding = ancestors(each.value for each in graph.definitions)
    steps = [node for node in deciding if node.op in ("Ceil", "Floor", "Round")]
    return set(ancestors(node.outputs[0] for node in steps))


def rebuilt(graph: Graph, change: Change, swaps: Mapping[Value, Value] | None = None) -> Graph:
    """Like `ops.rebuild`, but `change` sees the old node, so that what was measured on the old graph can be looked up.

    `swaps` replaces inputs of the graph.
    """
    new = dict(swaps or {})

    def current(value: Value) -> Value:
        return new.get(value, value)

    with graph.facts.active():
        for node in graph.nodes:
            with standing_for(node.origins):
                new.update(zip(node.outputs, change(node, current), strict=True))
    inputs = tuple(value for value in graph.inputs if value not in new)
    return replace(graph, inputs=inputs).with_roots([current(value) for value in graph.roots])


def unchanged(node: Node, current: Current) -> Sequence[Value]:
    return with_inputs(node, [value and current(value) for value in node.inputs])


def replacing(layers: Iterable[Layer], build: Callable[[Layer, Value], Value], others: Change = unchanged) -> Change:
    """`build` takes a layer and its new input, and gives what `Layer.applied` does."""
    by_node: dict[Node, list[Layer]] = {}  # A recurrent node holds two.
    for layer in layers:
        by_node.setdefault(layer.last, []).append(layer)
    before_bias = {layer.node for layer, *_ in by_node.values() if layer.biased}

    def change(node: Node, current: Current) -> Sequence[Value]:
        if node not in by_node:  # Only its bias reads a product, and the two are replaced together.
            return node.outputs if node in before_bias else others(node, current)
        first = by_node[node][0]
        with standing_for((*first.node.origins, *node.origins)):
            made = {layer.slot: build(layer, current(layer.input)) for layer in by_node[node]}
            if first.role != "other":
                return [made[first.slot]]
            return with_inputs(node, [made.get(slot, v and current(v)) for slot, v in enumerate(node.inputs)])

    return change
