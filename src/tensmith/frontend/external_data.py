"""Tensors whose bytes lie in files beside the model."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import PureWindowsPath

import onnx
from onnx import TensorProto

from tensmith.errors import ModelError, quoted
from tensmith.files import quoted_path

# Types that ONNX packs several to a byte, by name because older releases of onnx lack some of them.
_PACKED_BITS = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2, "FLOAT6E2M3": 6, "FLOAT6E3M2": 6}


@dataclass(frozen=True)
class Extent:
    """Where a tensor's bytes are. `location` is relative to the model's folder."""

    location: str
    offset: int
    length: int


def describe(tensor: TensorProto) -> str:
    return f"tensor {quoted(str(tensor.name))}"


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def bits_per_element(tensor: TensorProto) -> int:
    try:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    except KeyError:
        raise ModelError(f"{describe(tensor)} has the unknown element type {tensor.data_type}") from None
    return _PACKED_BITS.get(TensorProto.DataType.Name(tensor.data_type), 8 * dtype.itemsize)


def all_tensors(model: onnx.ModelProto) -> list[TensorProto]:
    """Every tensor that the model stores: in initializers, attributes, subgraphs and functions."""
    tensors = list(_in_graph(model.graph))
    for function in model.functions:
        tensors += in_attributes(function.attribute_proto)
        tensors += in_attributes(a for node in function.node for a in node.attribute)
    return tensors


def external_tensors(model: onnx.ModelProto) -> list[TensorProto]:
    return [tensor for tensor in all_tensors(model) if is_external(tensor)]


def _in_graph(graph: onnx.GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from in_attributes(a for node in graph.node for a in node.attribute)


def in_attributes(attributes: Iterable[onnx.AttributeProto]) -> Iterator[TensorProto]:
    for attribute in attributes:
        if attribute.HasField("t"):
            yield attribute.t
        elif attribute.HasField("g"):
            yield from _in_graph(attribute.g)
        elif attribute.HasField("sparse_tensor"):
            yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
        else:
            yield from attribute.tensors
            for graph in attribute.graphs:
                yield from _in_graph(graph)


def extent_of(tensor: TensorProto) -> Extent:
    """The tensor's external-data record, checked against its shape."""
    record = {entry.key: entry.value for entry in tensor.external_data}
    location = record.get("location", "")
    if not isinstance(location, str) or not location or "\0" in location:
        raise ModelError(f"{describe(tensor)} has external data but names no file")
    spelled = PureWindowsPath(location)  # splits at either slash, and knows drive letters
    if spelled.anchor or ".." in spelled.parts:
        raise ModelError(f"{describe(tensor)} has its data at {quoted_path(location)}, outside the model's folder")
    if tensor.data_type == TensorProto.STRING:
        raise ModelError(f"{describe(tensor)} holds strings, which cannot be external data")
    needed = -(-math.prod(tensor.dims) * bits_per_element(tensor) // 8)
    try:
        offset, length = int(record.get("offset") or 0), int(record.get("length") or needed)
    except ValueError:
        raise ModelError(f"{describe(tensor)} has an external offset or length that is not a number") from None
    if offset < 0 or needed < 0 or length != needed:
        raise ModelError(
            f"{describe(tensor)} of shape {tuple(tensor.dims)} needs {needed} bytes, "
            f"but its external data is {length} bytes at offset {offset}"
        )
    return Extent(location, offset, length)
