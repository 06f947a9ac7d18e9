"""Writes a model to disk. An interrupted run leaves whatever was there whole."""

import hashlib
import math
import os
from pathlib import Path

import onnx
from onnx import TensorProto

from tensmith.files import atomic_write
from tensmith.frontend.external_data import all_tensors, bits_per_element

# Protobuf stops at 2 GB. This leaves room for the nodes.
INLINE_LIMIT = 2**31 - 2**26
_SMALLEST_EXTERNAL = 1024  # Shapes and axes stay in the model, where inference can read them.
_ALIGNMENT = 4096  # So that a runtime can map the weights.


def _stored_bytes(tensor: TensorProto) -> int:
    return math.ceil(math.prod(tensor.dims) * bits_per_element(tensor) / 8)


def size_on_disk(model: onnx.ModelProto) -> int:
    """With its external data, if it has or needs any."""
    tensors = all_tensors(model)
    weights = sum(map(_stored_bytes, tensors))
    if weights > INLINE_LIMIT:
        return weights
    return int(model.ByteSize()) + sum(_stored_bytes(t) for t in tensors if t.data_location == TensorProto.EXTERNAL)


def save_model(model: onnx.ModelProto, path: str | os.PathLike[str]) -> None:
    """`model` holds all of its weights. Past protobuf's limit, they go into a second file."""
    with atomic_write(path) as file:
        if sum(map(_stored_bytes, all_tensors(model))) > INLINE_LIMIT:
            model = _with_external_data(model, Path(path))
        file.write(model.SerializeToString())


def _with_external_data(model: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    tensors = [t for t in all_tensors(copy) if t.HasField("raw_data") and _stored_bytes(t) >= _SMALLEST_EXTERNAL]
    # The name follows the content, so the data of an earlier model at this path is never replaced by other data.
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{_stored_bytes(tensor)}:".encode())
        digest.update(tensor.raw_data)
    location = f"{path.name}.{digest.hexdigest()[:12]}.data"
    with atomic_write(path.with_name(location)) as file:
        for tensor in tensors:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            onnx.external_data_helper.set_external_data(tensor, location, file.tell(), _stored_bytes(tensor))
            file.write(tensor.raw_data)
            tensor.ClearField("raw_data")
    return copy
