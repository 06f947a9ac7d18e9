"""What a session says about its model, in ONNX Runtime's words."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnx import ModelProto, TypeProto, ValueInfoProto


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    _sizes: tuple[int | str | None, ...]

    @property
    def shape(self) -> list[int | str | None]:
        """A new list each time: programs fill in the dynamic sizes in place."""
        return list(self._sizes)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def metadata_of(model: ModelProto) -> ModelMetadata:
    return ModelMetadata(
        producer_name=model.producer_name,
        graph_name=model.graph.name,
        domain=model.domain,
        description=model.doc_string,
        graph_description=model.graph.doc_string,
        version=model.model_version if model.HasField("model_version") else 2**63 - 1,
        custom_metadata_map={entry.key: entry.value for entry in model.metadata_props},
    )


def node_arg(info: ValueInfoProto) -> NodeArg:
    tensor = info.type.optional_type.elem_type if info.type.HasField("optional_type") else info.type
    sizes = (
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
        for d in tensor.tensor_type.shape.dim
    )
    return NodeArg(info.name, type_text(info.type), tuple(sizes))


def inferred_outputs(model: ModelProto, order: Sequence[int]) -> list[NodeArg]:
    """The declared outputs, with what ONNX's shape inference adds to them. `order` is that of the nodes that run."""
    from onnx import checker, shape_inference

    outputs = [node_arg(info) for info in model.graph.output]
    if all(arg.shape and all(isinstance(size, int) for size in arg.shape) for arg in outputs):
        return outputs
    ordered = copy.deepcopy(model)
    del ordered.graph.node[:]
    ordered.graph.node.extend(model.graph.node[place] for place in order)
    try:
        graph = shape_inference.infer_shapes(ordered).graph
    except (shape_inference.InferenceError, checker.ValidationError, RuntimeError, ValueError):
        return outputs
    declared = (*model.graph.input, *model.graph.value_info, *model.graph.output)
    names = {size for info in declared for size in node_arg(info).shape}

    def without_new_names(arg: NodeArg) -> NodeArg:
        return replace(arg, _sizes=tuple(n if isinstance(n, int) or n in names else None for n in arg.shape))

    return [without_new_names(node_arg(info)) for info in graph.output]


def type_text(kind: TypeProto) -> str:
    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({type_text(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({type_text(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({element_text(kind.map_type.key_type)},{type_text(kind.map_type.value_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({element_text(kind.sparse_tensor_type.elem_type)})"
    return f"tensor({element_text(kind.tensor_type.elem_type)})"


def element_text(element_type: int) -> str:
    from onnx import TensorProto

    known = element_type in TensorProto.DataType.values()
    return str(TensorProto.DataType.Name(element_type)).lower() if known else "undefined"
