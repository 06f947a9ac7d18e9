"""Makes float16 and bfloat16 a matter of storage: between a model's inputs and outputs, values are float32.

As in ONNX Runtime, a Cast to 16 bits rounds where its bits are looked at: by another Cast, a BitCast or an output.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import ModelProto, TensorProto

from tensmith.graph.dtypes import FLOAT32, HALVES, Array, DType, arithmetic_type
from tensmith.graph.nodes import Graph, Node, Type, Value, constant
from tensmith.ops.build import apply_all, cast, standing_for
from tensmith.ops.registry import Kind, kind_of
from tensmith.runtime.numpy_ops import RANDOM
from tensmith.runtime.spool import Spool
from tensmith.schedule.caches import extensions_in
from tensmith.schedule.weights import Constant, Weight

_LOOKUPS = ("Gather", "GatherElements", "GatherND")
# The fallbacks whose result depends on the width of its type.
_TYPED = RANDOM | {"BitCast", "Cast", "CastLike"}
# From this size on, a table stays in 16 bits, and a weight is widened into a file.
LARGE_BYTES = 1 << 16


def _is_half(value: Value | None) -> bool:
    return value is not None and value.type.dtype in HALVES


def _wide_type(kind: Type) -> Type:
    return Type(FLOAT32, kind.shape) if kind.dtype in HALVES else kind


def _mapped_copy(array: Array) -> Array:
    """In float32 and in a file, like the weights of a float32 model, so that it is in memory only while it is read."""
    order = np.argsort([-abs(step) for step in array.strides], kind="stable")
    spool, size = Spool(), 0
    for piece in Weight(Constant(array.transpose(order).squeeze())).pieces():
        spool.write(size, piece.astype(FLOAT32))
        size += piece.size * FLOAT32.itemsize
    return spool.finish(size).view(FLOAT32).reshape([array.shape[axis] for axis in order]).transpose(np.argsort(order))


class _Weights:
    """The large constants of a graph and of its subgraphs."""

    def __init__(self, graph: Graph) -> None:
        factors = (node.operands[1] for node in graph.all_nodes() if node.op == "MatMul")
        arrays = [v.array for v in factors if _is_half(v) and v.array is not None and v.rank == 2]
        self._multiplied = {Constant(matrix) for array in arrays for matrix in (array, array.T)}
        self._copies: dict[Constant, Array] = {}

    def is_table(self, array: Array) -> bool:
        """Not if a product needs it too: then the lookups read the packed form, which is the only one."""
        return array.nbytes >= LARGE_BYTES and Constant(array) not in self._multiplied

    def widened(self, array: Array) -> Array:
        if array.nbytes < LARGE_BYTES:
            return array.astype(FLOAT32)
        if (key := Constant(array)) not in self._copies:
            self._copies[key] = _mapped_copy(array)
        return self._copies[key]


def _in_float32(fallback: bytes) -> bytes:
    model = ModelProto.FromString(fallback)
    for port in (*model.graph.input, *model.graph.output):
        if port.type.tensor_type.elem_type in (TensorProto.FLOAT16, TensorProto.BFLOAT16):
            port.type.tensor_type.elem_type = TensorProto.FLOAT
    return bytes(model.SerializeToString())


def _takes_float32(node: Node) -> bool:
    """Whether a node that Python runs can have float32 in place of each 16-bit input and output."""
    ports = [*node.operands, *node.outputs]
    if node.bodies:
        ports += [v for body in node.bodies.values() for v in (*body.inputs, *body.outputs)]
        return all(v.is_native for v in ports if _is_half(v))
    return node.op == "Fallback" and node.attrs["op"] not in _TYPED and all(v.is_native for v in ports)


class _Widening:
    """A 16-bit value has up to two stand-ins. Only those that something reads end up in the graph."""

    def __init__(self, weights: _Weights) -> None:
        self._weights = weights
        self._wide: dict[Value, Value] = {}
        self._caches: set[Value] = set()
        self._stored: dict[Value, Value] = {}  # In the type that it had, where that needs no rounding of ours.

    def graph(self, graph: Graph, wide_ports: bool) -> Graph:
        inputs = [replace(v, type=_wide_type(v.type)) if wide_ports and _is_half(v) else v for v in graph.inputs]
        self._note(graph.inputs, inputs)
        self._caches = set() if wide_ports else set(extensions_in(graph))
        with graph.facts.active():
            for node in graph.nodes:
                with standing_for(node.origins):
                    self._note(node.outputs, self._changed(node))
            defined = [self._stored.get(d.value) or self.wide(d.value) for d in graph.definitions]
            outputs = map(self.wide if wide_ports else self.stored, graph.outputs)
            return replace(graph, inputs=tuple(inputs)).with_roots([*defined, *outputs])

    def _note(self, values: Sequence[Value], stand_ins: Sequence[Value]) -> None:
        for value, new in zip(values, stand_ins, strict=True):
            (self._stored if new.type.dtype == value.type.dtype else self._wide)[value] = new

    def _is_stored(self, value: Value) -> bool:
        return value in self._stored or value.data is not None

    def wide(self, value: Value) -> Value:
        if not _is_half(value):
            return self.stored(value)
        if value not in self._wide:
            array = self.stored(value).array
            self._wide[value] = (
                self._cast(self.stored(value), FLOAT32)
                if array is None
                else constant(self._weights.widened(array), name=value.name)
            )
        return self._wide[value]

    def stored(self, value: Value) -> Value:
        return self._stored.get(value, value) if self._is_stored(value) else self._cast(self._wide[value], value.dtype)

    @staticmethod
    def _cast(value: Value, dtype: DType) -> Value:
        if value.array is not None:
            with np.errstate(over="ignore"):
                return constant(value.array.astype(dtype))
        with standing_for(value.node.origins if value.node else ()):
            return cast(value, dtype)

    def _changed(self, node: Node) -> Sequence[Value]:
        if kind_of(node) is None:
            return self._in_python(node)
        # A cache is extended as it is stored, or every step would convert all of it twice.
        if (
            node.op in ("BitCast", "KeepRows")
            or node.outputs[0] in self._caches
            or not any(map(_is_half, (*node.operands, *node.outputs)))
        ):
            return self._as_written(node)
        if node.op == "Cast":
            return [self._converted(node)]
        moves = kind_of(node) is Kind.MOVEMENT or node.op in ("Concat", *_LOOKUPS)
        if moves and all(map(self._is_stored, node.operands)):
            self._note(node.outputs, moved := self._as_written(node))
            source = node.operands[0]
            is_table = source.node is None if source.array is None else self._weights.is_table(source.array)
            if node.op in _LOOKUPS and is_table:
                return moved
        attrs = {key: arithmetic_type(a) for key, a in node.attrs.items() if isinstance(a, np.dtype)}
        return self._made(node, [v and self.wide(v) for v in node.inputs], wide=True, **attrs)

    def _converted(self, node: Node) -> Value:
        (x,), (y,) = node.operands, node.outputs
        if not node.attrs["stated"]:
            return cast(self.wide(x), arithmetic_type(y.dtype))
        source = self.stored(x) if self._is_stored(x) else self.wide(x)
        if _is_half(y):
            self._stored[y] = self._cast(source, y.dtype)
        return cast(source, arithmetic_type(y.dtype))

    def _as_written(self, node: Node, **attrs: object) -> Sequence[Value]:
        return self._made(node, [v and self.stored(v) for v in node.inputs], wide=False, **attrs)

    @staticmethod
    def _made(node: Node, inputs: Sequence[Value | None], wide: bool, **attrs: object) -> Sequence[Value]:
        if kind_of(node) and all(v is None or v.data is not None for v in inputs):
            return apply_all(node.op, *inputs, **{**node.attrs, **attrs})
        types = [_wide_type(v.type) if wide else v.type for v in node.outputs]
        return Node(node.op, inputs, {**node.attrs, **attrs}, types, node.origins).outputs

    def _in_python(self, node: Node) -> Sequence[Value]:
        wide = _takes_float32(node)
        attrs: dict[str, object] = {n: _Widening(self._weights).graph(g, wide) for n, g in node.bodies.items()}
        if not wide:
            return self._as_written(node, **attrs)
        if node.op == "Fallback":
            attrs["model"] = _in_float32(node.attrs["model"])
        if steps := node.attrs.get("empty_steps"):
            attrs["empty_steps"] = tuple((str(arithmetic_type(np.dtype(name))), shape) for name, shape in steps)
        return self._made(node, [v and self.wide(v) for v in node.inputs], wide=True, **attrs)


def widened_graph(graph: Graph) -> Graph:
    """Inputs and outputs keep their types. So do sequences, and tensors whose rank is unknown."""
    if not any(_is_half(v) for node in graph.all_nodes() for v in (*node.operands, *node.outputs)):
        return graph
    return _Widening(_Weights(graph)).graph(graph, wide_ports=False)
