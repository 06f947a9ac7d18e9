"""From whatever the user gives as a model to a parsed ModelProto whose tensors can be read."""

import mmap
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError, EncodeError
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper

from tensmith.errors import InputError, ModelError, quoted
from tensmith.files import BUILT_SIGNATURE, HUB_SCHEME, LFS_ADVICE, LFS_POINTER, Stamp, locate, quoted_path, stamp_of
from tensmith.frontend import hub
from tensmith.frontend.external_data import (
    bits_per_element,
    describe,
    extent_of,
    external_tensors,
    is_external,
)

if TYPE_CHECKING:
    from torch.nn import Module

SourceLike: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto | Module | Source"

_PROTOBUF_LIMIT = 2**31 - 1
_EXPORT_ADVICE = "not an ONNX model; export the model with torch.onnx.export"
# What people mistake for a model, as (offset, signature, verdict). Looked at only once parsing has failed.
_MISTAKES = (
    (0, LFS_POINTER, LFS_ADVICE),
    (0, BUILT_SIGNATURE, "is a built file, and this needs the ONNX model; tensmith.load opens a built file"),
    (0, b"PK\x03\x04", f"is a PyTorch checkpoint or another zip archive, {_EXPORT_ADVICE}"),
    (0, b"\x80\x02", f"is a PyTorch checkpoint or another pickle, {_EXPORT_ADVICE}"),
    (8, b'{"', f"is a safetensors file of weights, {_EXPORT_ADVICE}"),
    (0, b"<", "is a web page, not an ONNX model; download the raw file"),
)


class Source:
    """A parsed model. External data stays in its files, so the model may be larger than protobuf's 2 GB."""

    def __init__(self, proto: onnx.ModelProto, path: Path | None = None, stamp: Stamp | None = None) -> None:
        self.proto = proto
        self.path = path
        self.examples: dict[str, NDArray[Any]] | None = None  # The inputs that a PyTorch module came with.
        self.stamps = {path: stamp} if path and stamp else {}
        self._maps: dict[str, mmap.mmap | bytes] = {}
        for tensor in external_tensors(proto):
            self._external_bytes(tensor)

    @property
    def file(self) -> Path | None:
        """The file that holds this very model. An edited copy has none: its `path` only locates external data."""
        return self.path if self.path in self.stamps else None

    @property
    def locations(self) -> list[str]:
        """Of the files that hold external data, as the model names them."""
        return sorted(self._maps)

    def serialized(self) -> bytes:
        try:
            data: bytes = self.proto.SerializeToString()
        except (EncodeError, ValueError) as error:
            raise ModelError("the model is over 2 GB, which one ONNX file cannot be; use external data") from error
        return data

    def array(self, tensor: TensorProto) -> NDArray[Any]:
        """The tensor's value. Treat it as read-only: external data is mapped, not copied."""
        if any(size < 0 for size in tensor.dims):
            raise ModelError(f"{describe(tensor)} has a negative size in its shape {tuple(tensor.dims)}")
        bits = bits_per_element(tensor)
        raw = self._external_bytes(tensor) if is_external(tensor) else None
        try:
            if raw is None:
                return numpy_helper.to_array(tensor)
            if bits < 8:
                return numpy_helper.to_array(
                    TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=raw.tobytes())
                )
            array = np.frombuffer(raw, onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
            return np.require(array.reshape(tuple(tensor.dims)), requirements="A")
        except (ValueError, TypeError, OverflowError) as error:
            raise ModelError(
                f"{describe(tensor)} is damaged: its data does not fit its type and shape {tuple(tensor.dims)}"
            ) from error

    def reopener(self) -> Callable[[], "Source"]:
        """A way to get this model again later. For a file, it keeps no weights in memory meanwhile."""
        if self.file:
            return partial(reopen, self.file, dict(self.stamps))
        return partial(Source, self.proto, self.path)

    def _external_bytes(self, tensor: TensorProto) -> memoryview:
        if self.path is None:
            raise ModelError(
                f"{describe(tensor)} is stored in a separate file, which a model in memory cannot locate; "
                "pass the model's path instead"
            )
        extent = extent_of(tensor)
        if extent.location not in self._maps:
            self._maps[extent.location] = self._map(self.path, extent.location)
        data = self._maps[extent.location]
        if extent.offset + extent.length > len(data):
            raise ModelError(
                f"the external data {quoted_path(extent.location)} is truncated: it has {len(data)} bytes, "
                f"and {describe(tensor)} ends at byte {extent.offset + extent.length}"
            )
        return memoryview(data)[extent.offset : extent.offset + extent.length]

    def _map(self, model_path: Path, location: str) -> mmap.mmap | bytes:
        path = locate(model_path, location)
        name = f"the external data {quoted_path(model_path.parent / location)}"
        size, _ = self.stamps[path] = stamp_of(path, name)
        try:
            with path.open("rb") as file:
                if file.read(len(LFS_POINTER)) == LFS_POINTER:
                    raise ModelError(f"{name} {LFS_ADVICE}")
                if size <= mmap.PAGESIZE * 256:  # a map holds a descriptor, and a model may have a file per tensor
                    return path.read_bytes()
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise ModelError(f"cannot read {name}: {error.strerror}") from error


def is_module(source: object) -> bool:
    return "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module)


def load_source(source: SourceLike, example_inputs: Any = None) -> Source:
    """Opens a path, an hf:// address, serialized bytes, a ModelProto or a PyTorch module, which is never changed."""
    if is_module(source):
        return _exported(source, example_inputs)
    if example_inputs is not None:
        raise InputError("example_inputs is for a PyTorch module; an ONNX model declares its own inputs")
    if isinstance(source, Source):
        return source
    if isinstance(source, onnx.ModelProto):
        if not source.HasField("graph"):
            raise ModelError("the model has no graph")
        return Source(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return Source(_parse(bytes(source), "the model given as bytes"))
    if isinstance(source, str) and source.startswith(HUB_SCHEME):
        path = hub.download(source)
        proto, stamp = _read(path)
        for location in sorted({extent_of(tensor).location for tensor in external_tensors(proto)}):
            hub.download(source, beside=location)
        return Source(proto, path, stamp)
    if isinstance(source, str | os.PathLike):
        path = Path(os.fsdecode(source))
        proto, stamp = _read(path)
        return Source(proto, path.absolute(), stamp)
    raise ModelError(
        "a model is a path, an hf:// address, bytes, an onnx.ModelProto or a PyTorch module, "
        f"not {quoted(type(source).__name__)}"
    )


def _exported(module: "Module", example_inputs: Any) -> Source:
    from tensmith.frontend import pytorch

    flat = pytorch.FlatModule(module, example_inputs)
    source = Source(pytorch.to_onnx_as_general_as_possible(flat))
    source.examples = {name: pytorch.to_numpy(x) for name, x in flat.examples.items()}
    return source


def reopen(path: Path, stamps: dict[Path, Stamp]) -> Source:
    for file, stamp in stamps.items():
        name = f"{quoted_path(file)}, which is needed again,"
        if stamp_of(file, name) != stamp:
            raise ModelError(f"{name} has changed since the model was compiled; compile it again")
    return load_source(path)


def _read(path: Path) -> tuple[onnx.ModelProto, Stamp]:
    name = f"the model {quoted_path(path)}"
    size, _ = stamp = stamp_of(path, name)
    try:
        with path.open("rb") as file:
            if size > _PROTOBUF_LIMIT:
                raise _refusal(file.read(64), name, "is over 2 GB, which an ONNX file cannot be; use external data")
            return _parse(file.read(), name), stamp
    except OSError as error:
        raise ModelError(f"cannot read {name}: {error.strerror}") from error


def _parse(data: bytes, name: str) -> onnx.ModelProto:
    if not data:
        raise ModelError(f"{name} is empty")
    damaged = "is truncated or corrupt, or is not an ONNX model"
    try:
        proto: onnx.ModelProto = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise ModelError(f"{name} is corrupt, or its subgraphs are nested too deep") from error
        raise _refusal(data, name, damaged) from error
    # A file cut between two fields still parses. The opsets, required since IR version 3, come after the graph.
    if not proto.HasField("graph") or (proto.ir_version >= 3 and not proto.opset_import):
        raise _refusal(data, name, damaged)
    return proto


def _refusal(data: bytes, name: str, otherwise: str) -> ModelError:
    verdicts = (verdict for offset, signature, verdict in _MISTAKES if data.startswith(signature, offset))
    return ModelError(f"{name} {next(verdicts, otherwise)}")
