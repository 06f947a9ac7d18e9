"""Sees through sequences and optionals whose contents are known, so that using them costs no fallback."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from onnx import NodeProto

from tensmith.frontend.onnx_types import Container, to_onnx
from tensmith.frontend.structure import own_attributes
from tensmith.graph.dtypes import INT64, Array
from tensmith.graph.nodes import Value, constant
from tensmith.ops.build import apply, narrow, reshape
from tensmith.ops.tensor import replaced, resolve_axis
from tensmith.runtime.numpy_ops.sequences import position_in, sequence_erase, sequence_insert, split_lengths

# Beyond this many parts, one call of NumPy is cheaper than the nodes that would replace it.
_PARTS_LIMIT = 256


class Contents:
    """What each sequence or optional of one graph holds, where that is known: an optional, one value or none."""

    def __init__(self) -> None:
        self._held: dict[Value, list[Value]] = {}

    def answer(self, node: NodeProto, inputs: Sequence[Value | None]) -> Value | None:
        """The result of a node that looks into a container, if it is known."""
        first = inputs[0] if inputs else None
        held = self._held.get(first) if first else []
        if first and first.type.dtype is not None:  # From opset 18, a plain tensor may stand for an optional.
            held = [first] if node.op_type.startswith("Optional") else None
        if held is None:
            return None
        is_sequence = first is not None and to_onnx(first.type).HasField("sequence_type")
        match node.op_type, inputs[1:]:
            case "OptionalHasElement", _ if not is_sequence:
                return constant(bool(held))
            case "OptionalGetElement", _ if held and not is_sequence:
                return held[0]
            case "SequenceLength", _:
                return constant(len(held), INT64)
            case "SequenceAt", [Value() as position] if position.array is not None:
                return held[position_in(len(held), position.array)]
            case "ConcatFromSequence", _ if held and all(value.is_native for value in held):
                return _joined(held, **_attributes(node))
        return None

    def note(self, node: NodeProto, inputs: Sequence[Value | None], made: Value) -> None:
        """Remembers what a new container holds."""
        if isinstance(made.type, Container) and (held := self._contents(node, inputs)) is not None:
            self._held[made] = held

    def _contents(self, node: NodeProto, inputs: Sequence[Value | None]) -> list[Value] | None:
        present = [value for value in inputs if value]
        match node.op_type, present:
            case "SequenceConstruct" | "SequenceEmpty" | "Optional", _:
                return present
            case "SequenceInsert", [sequence, new, *place] if sequence in self._held and _known(place):
                return sequence_insert(self._held[sequence], new, *(v.array for v in place))
            case "SequenceErase", [sequence, *place] if sequence in self._held and _known(place):
                return sequence_erase(self._held[sequence], *(v.array for v in place))
            case "SplitToSequence", [x, *split] if x.is_native and _known(split):
                return _parts(x, *(v.array for v in split), **_attributes(node))
        return None


def _known(values: Sequence[Value]) -> bool:
    return all(value.array is not None for value in values)


def _attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: attribute.i for attribute in own_attributes(node)}


def _joined(parts: Sequence[Value], *, axis: int, new_axis: int = 0) -> Value:
    if new_axis:
        axis = resolve_axis(axis, parts[0].rank + 1)
        parts = [reshape(x, *x.shape[:axis], 1, *x.shape[axis:]) for x in parts]
    return apply("Concat", *parts, axis=resolve_axis(axis, parts[0].rank))


def _parts(x: Value, split: Array | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Value] | None:
    axis = resolve_axis(axis, x.rank)
    extent = x.shape[axis]
    if not isinstance(extent, int):
        return None
    if (extent if split is None else split.size if split.ndim else extent // max(int(split), 1)) > _PARTS_LIMIT:
        return None
    lengths = split_lengths(extent, split)
    parts = [narrow(x, axis, start, n) for start, n in zip(accumulate(lengths, initial=0), lengths, strict=False)]
    return parts if keepdims or split is not None else [reshape(part, *replaced(x.shape, axis)) for part in parts]
