"""The bodies of functions: the model's own, and those by which ONNX defines an operator in terms of others."""

from collections.abc import Mapping, Sequence

from onnx import FunctionProto, NodeProto, TypeProto
from onnx.checker import ValidationError
from onnx.defs import OpSchema
from onnx.shape_inference import InferenceError

from tensmith.errors import ModelError
from tensmith.frontend.onnx_types import to_onnx
from tensmith.frontend.structure import all_nodes, rename_reads
from tensmith.graph.nodes import Value
from tensmith.runtime.fallback import error_text


def has_body(schema: OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def schema_body(schema: OpSchema, opset: int, node: NodeProto, inputs: Sequence[Value | None]) -> FunctionProto | None:
    """What ONNX says that this use of an operator is made of, with the schema's defaults as the function's."""

    def nearest(versions: Sequence[int]) -> int:
        # A body names its own opset, so one written for a later opset serves as well.
        return max((version for version in versions if version <= opset), default=min(versions))

    if versions := schema.context_dependent_function_opset_versions:  # type: ignore[attr-defined]
        types = [(to_onnx(v.type) if v else TypeProto()).SerializeToString() for v in inputs]
        build = schema.get_context_dependent_function_with_opset_version  # type: ignore[attr-defined]
        try:
            body = build(nearest(versions), node.SerializeToString(), types)
        except (InferenceError, ValidationError) as error:
            raise ModelError(error_text(error)) from error
    elif versions := schema.function_opset_versions:  # type: ignore[attr-defined]
        body = schema.get_function_with_opset_version(nearest(versions))  # type: ignore[attr-defined]
    else:
        return None
    function: FunctionProto = FunctionProto.FromString(body)
    function.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.name)
    return function if function.node else None


def called(function: FunctionProto, call: NodeProto, absent: Mapping[str, str]) -> Sequence[NodeProto]:
    """The function's nodes, with the call's attributes in place of the references, and `absent` inputs renamed."""
    given = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}
    nodes = list(FunctionProto(node=function.node).node)
    for node in nodes if absent else ():
        rename_reads(node, absent)
    for node in list(all_nodes(nodes)):
        for place, attribute in reversed(list(enumerate(node.attribute))):
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                del node.attribute[place]
    return nodes
