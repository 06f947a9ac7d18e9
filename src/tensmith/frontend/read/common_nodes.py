"""Tells when a node repeats an earlier one.

Exporters repeat themselves: each use of a mask gets its own NonZero. Reading such a node once is what shows the sizes
of the repeats to be equal, and it has to happen here, before each has been given a symbol of its own.
"""

from collections.abc import Hashable, Sequence

from onnx import AttributeProto, NodeProto
from onnx.defs import OpSchema

from tensmith.graph.nodes import Value
from tensmith.ops.folding import SHAPE_ELEMENTS_LIMIT
from tensmith.runtime.numpy_ops import RANDOM

# Subgraphs read more than the node's inputs, and may be random. A Constant's tensor is too large to compare.
_UNCOMPARED = frozenset([AttributeProto.GRAPH, AttributeProto.GRAPHS, AttributeProto.SPARSE_TENSOR])


def is_random(node: NodeProto, inputs: Sequence[Value | None]) -> bool:
    training = inputs[2] if node.op_type == "Dropout" and len(inputs) > 2 else None
    return node.op_type in RANDOM or (training is not None and (training.array is None or bool(training.array.any())))


def identity(schema: OpSchema, node: NodeProto, inputs: Sequence[Value | None]) -> Hashable | None:
    """Equal for two nodes that must give the same outputs. None if there is no saying."""
    if node.op_type == "Constant" or is_random(node, inputs) or any(a.type in _UNCOMPARED for a in node.attribute):
        return None
    attributes = tuple(attribute.SerializeToString() for attribute in node.attribute)
    operator = schema.domain, schema.name, schema.since_version
    return operator, attributes, tuple(map(bool, node.output)), tuple(map(_contents, inputs))


def _contents(value: Value | None) -> Hashable:
    if value is None or value.data is None or value.data.size > SHAPE_ELEMENTS_LIMIT:
        return value
    # Bytes, because 0.0 == -0.0.
    return value.type, tuple(value.data.flat) if value.data.dtype == object else value.data.tobytes()
