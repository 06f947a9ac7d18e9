"""The types and shapes of a model's intermediate values, which viewers show and runtimes plan memory by."""

import math
from collections.abc import Mapping

import onnx
from onnx import ValueInfoProto, helper

from tensmith.frontend.external_data import is_external
from tensmith.frontend.onnx_types import port_of, to_onnx
from tensmith.graph import sizes
from tensmith.graph.nodes import Type

# Inference reads the contents of shapes, axes and scales, never of weights.
_SMALL = 64


def without_weights(proto: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that is quick to check, however large the model: its weights are declared as inputs."""
    graph = proto.graph
    bare = onnx.ModelProto(ir_version=max(proto.ir_version, 4), opset_import=proto.opset_import)
    bare.functions.extend(proto.functions)
    bare.graph.name = graph.name
    for field in ("node", "input", "output", "value_info", "sparse_initializer"):
        getattr(bare.graph, field).extend(getattr(graph, field))
    inputs = {port.name for port in graph.input}
    for tensor in graph.initializer:
        if tensor.name in inputs:
            continue
        if math.prod(tensor.dims) <= _SMALL and not is_external(tensor):
            bare.graph.initializer.append(tensor)
        else:
            bare.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, list(tensor.dims)))
    return bare


def inferred_types(proto: onnx.ModelProto) -> dict[str, ValueInfoProto]:
    """What ONNX infers from the inputs alone: annotations in a file are often those of one example."""
    bare = without_weights(proto)
    del bare.graph.value_info[:]
    del bare.graph.output[:]
    for dimension in (d for port in bare.graph.input for d in port.type.tensor_type.shape.dim if d.dim_value < 0):
        dimension.Clear()
    try:
        return {info.name: info for info in onnx.shape_inference.infer_shapes(bare).graph.value_info}
    except (onnx.shape_inference.InferenceError, ValueError):  # As on a domain not imported, or an unknown type.
        return {}


def annotate(proto: onnx.ModelProto, types: Mapping[str, Type], labels: Mapping[str, str]) -> None:
    """Fills `value_info` with ONNX's inference, completed from `types`. `labels` names the symbols in those."""
    inferred = inferred_types(proto)
    outputs = {output.name: output for output in proto.graph.output}
    for name in (name for node in proto.graph.node for name in node.output if name):
        known = types.get(name, Type(None, None))
        if known.dtype is not None and known.shape is not None:
            info = helper.make_value_info(name, to_onnx(known, lambda size: _label(size, labels)))
        elif name in inferred:
            info = inferred[name]
        else:
            continue
        # Runtimes give values of one named shape the same buffer, so only a name that means one size may spread.
        for dimension in info.type.tensor_type.shape.dim if known.shape is None else ():
            if dimension.dim_param and dimension.dim_param not in labels.values():
                dimension.Clear()
        if name not in outputs:
            proto.graph.value_info.append(info)
        elif outputs[name].type.WhichOneof("value") in (None, "tensor_type") and port_of(outputs[name]).shape is None:
            outputs[name].type.CopyFrom(info.type)  # onnx.checker insists on it.


def _label(size: sizes.Sym, labels: Mapping[str, str]) -> str | None:
    if sizes.complexity(size) or any(v.label not in labels for v in size.variables):
        return None
    return str(sizes.substitute(size, {v: sizes.symbol(labels[v.label]) for v in size.variables}))
