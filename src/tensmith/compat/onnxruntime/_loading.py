"""Opens a session's model, with the weights and sizes that its options supply."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from tensmith.compat.onnxruntime._errors import both
from tensmith.compat.onnxruntime.capi import onnxruntime_pybind11_state as state
from tensmith.errors import TensmithError, quoted
from tensmith.files import HUB_SCHEME
from tensmith.frontend.external_data import describe, extent_of, external_tensors, is_external
from tensmith.frontend.onnx_types import dtype_of
from tensmith.frontend.snapshot import Copy, Snapshot
from tensmith.frontend.source import Source, StoredSource, load_source, parse_model

if TYPE_CHECKING:
    from tensmith.compat.onnxruntime._options import SessionOptions
    from tensmith.graph.arrays import Array

_FOLDER_OF_WEIGHTS = "session.model_external_initializers_file_folder_path"


def open_model(model: str | bytes, options: SessionOptions) -> Source:
    weights = options._weights or options._external_weights or options._files
    is_edited = weights or options._sizes_by_name or options._sizes_by_denotation
    try:
        files = _files(model, options)
        assert files.model
        proto = parse_model(files.model, in_outline=not is_edited)
    except TensmithError as error:
        if not isinstance(model, bytes) and not os.path.exists(model):
            raise state.NoSuchFile(str(error)) from error
        if model == b"":
            raise both(state.InvalidArgument, state.InvalidProtobuf, str(error)) from error
        raise state.InvalidProtobuf(str(error)) from error
    try:
        if is_edited:
            _fix_sizes(proto, options)
            _supply_weights(proto, options)
            files = Source(proto, files.path, files).snapshot()
        return StoredSource(files)
    except TensmithError as error:  # Its external data is missing or damaged.
        raise both(state.Fail, state.InvalidProtobuf, str(error)) from error


def _files(model: str | bytes, options: SessionOptions) -> Snapshot:
    if isinstance(model, bytes):
        folder = options._entries.get(_FOLDER_OF_WEIGHTS)
        place = Path(folder, "model.onnx").absolute() if folder else None  # External data lies beside a model.
        return Snapshot(Copy("the model given as bytes", [model]), place)
    return load_source(model).snapshot() if model.startswith(HUB_SCHEME) else Snapshot.of_file(Path(model))


def _fix_sizes(proto: ModelProto, options: SessionOptions) -> None:
    by_name, by_denotation = options._sizes_by_name, options._sizes_by_denotation
    for info in proto.graph.input:
        for dimension in info.type.tensor_type.shape.dim:
            size = by_name.get(dimension.dim_param, by_denotation.get(dimension.denotation.lower()))
            if size is not None and not dimension.HasField("dim_value"):
                dimension.dim_value = size


def _supply_weights(proto: ModelProto, options: SessionOptions) -> None:
    stored = {tensor.name: tensor for tensor in proto.graph.initializer}
    for name, value in options._external_weights.items():
        if name not in stored or not is_external(stored[name]):
            raise state.Fail(f"the model has no initializer {quoted(name)} with external data")
        _replace(stored[name], np.asarray(value))
    # One set of options may serve several models, so a name that this one lacks is no error.
    for name in options._weights.keys() & stored.keys():
        _replace(stored[name], np.asarray(options._weights[name]))
    files = {os.path.normpath(name): data for name, data in options._files.items()}
    for tensor in external_tensors(proto):
        extent = extent_of(tensor)
        if (data := files.get(os.path.normpath(extent.location))) is not None:
            if len(data) < (end := extent.offset + extent.length):
                raise state.Fail(f"{quoted(extent.location)} has {len(data)} bytes, and {describe(tensor)} needs {end}")
            tensor.raw_data, tensor.data_location = data[extent.offset : end], TensorProto.DEFAULT
            del tensor.external_data[:]


def _replace(tensor: TensorProto, array: Array) -> None:
    if (declared := (dtype_of(tensor.data_type), tuple(tensor.dims))) != (array.dtype, array.shape):
        raise state.Fail(
            f"initializer {quoted(tensor.name)} is {declared[0]} {declared[1]}, "
            f"but the options give {array.dtype} {array.shape}"
        )
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def with_shapes(files: Snapshot, shapes: Mapping[str, tuple[int | None, ...]]) -> Source:
    """The model with these shapes for some inputs, and without the shapes that it declares for what follows."""
    source = StoredSource(files)
    graph = source.proto.graph
    for info in graph.input:
        for size in shapes.get(info.name, ()):
            info.type.tensor_type.shape.dim.add(dim_value=size)
    del graph.value_info[:]
    for info in graph.output:
        if info.type.HasField("tensor_type"):
            info.type.tensor_type.ClearField("shape")
    return source.edited(source.proto)
