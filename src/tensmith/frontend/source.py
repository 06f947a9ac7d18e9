"""From whatever the user gives as a model to a parsed ModelProto whose tensors can be read."""

import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import onnx
from google.protobuf.message import DecodeError, EncodeError
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper

from tensmith.errors import InputError, ModelError, quoted
from tensmith.files import BUILT_SIGNATURE, HUB_SCHEME, LFS_ADVICE, LFS_POINTER, Stamp, quoted_path, stamp_of
from tensmith.frontend import hub
from tensmith.frontend.exports import Origin, exported
from tensmith.frontend.exports import is_module as is_module
from tensmith.frontend.external_data import Extent, bits_per_element, describe, extent_of, external_tensors, is_external
from tensmith.frontend.outline import outline
from tensmith.frontend.snapshot import IN_MEMORY, Copy, FileCopy, Snapshot
from tensmith.runtime.memory import release_pages
from tensmith.runtime.program import Program

if TYPE_CHECKING:
    from torch.nn import Module

SourceLike: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto | Module | Source"

_PROTOBUF_LIMIT = 2**31 - 1
_LONGEST_POINTER = 1024  # Of Git LFS.
_EXPORT_ADVICE = "not an ONNX model; export the model with torch.onnx.export"
# What people mistake for a model, as (offset, signature, verdict). Looked at only once parsing has failed.
_MISTAKES = (
    (0, LFS_POINTER, LFS_ADVICE),
    (0, BUILT_SIGNATURE, "is a built file, and this needs the ONNX model; tensmith.load opens a built file"),
    (0, b"PK\x03\x04", f"is a PyTorch checkpoint or another zip archive, {_EXPORT_ADVICE}"),
    (0, b"\x80\x02", f"is a PyTorch checkpoint or another pickle, {_EXPORT_ADVICE}"),
    (8, b'{"', f"is a safetensors file of weights, {_EXPORT_ADVICE}"),
    (4, b"ORTM", "is in ONNX Runtime's own .ort format; use the ONNX model that it was made from"),
    (0, b"<", "is a web page, not an ONNX model; download the raw file"),
)


# The name by which an outline refers to the file that it was read from. No model can know it.
_ITSELF = os.urandom(8).hex()


class Source:
    """A parsed model, which nobody may edit. External data is not part of it, so it may exceed protobuf's 2 GB."""

    examples: dict[str, NDArray[Any]] | None = None  # The inputs that a PyTorch module came with.
    origin: Origin | None = None  # The module itself.
    file: Path | None = None  # The file that holds this very model. An edited copy has none.
    extends: Program | None = None  # Compiled, it repeats none of this program's packed weights, but adds to them.

    def __init__(self, proto: onnx.ModelProto, path: Path | None = None, files: Snapshot | None = None) -> None:
        """`path` locates external data, of which `files` may hold copies already."""
        self._proto, self.path, self._files = proto, path, files or Snapshot(None, path)
        for tensor in external_tensors(proto):
            self._holder(tensor)

    @property
    def proto(self) -> onnx.ModelProto:
        return self._proto

    @property
    def outline(self) -> "Source":
        """The same model for a reader that gets every tensor through `array`. It is the cheaper one to have."""
        return self

    @property
    def paths(self) -> list[Path]:
        """Of all the files that it is read from."""
        return [copy.path for copy in self._files.copies if isinstance(copy, FileCopy)]

    def edited(self, proto: onnx.ModelProto) -> "Source":
        """Another model with the same external data."""
        return Source(proto, self.path, self._files)

    def snapshot(self, key: str | None = None) -> Snapshot:
        """The model as it is now, safe from what its owner does next. `key` is that of `Copy`."""
        try:
            pieces: Iterable[bytes] = [self.serialized()]
        except ModelError:
            pieces = _in_pieces(self.proto)
        snapshot = Snapshot(Copy(IN_MEMORY, pieces, key), self.path)
        snapshot.external |= self._files.external
        return snapshot

    def serialized(self) -> bytes:
        try:
            data: bytes = self.proto.SerializeToString()
        except (EncodeError, ValueError) as error:
            raise ModelError("the model is over 2 GB, which one ONNX file cannot be; use external data") from error
        return data

    def array(self, tensor: TensorProto) -> NDArray[Any]:
        """The tensor's value. Treat it as read-only: it may be a view of a mapped file, at any alignment."""
        if any(size < 0 for size in tensor.dims):
            raise ModelError(f"{describe(tensor)} has a negative size in its shape {tuple(tensor.dims)}")
        bits, raw = bits_per_element(tensor), None
        if is_external(tensor):
            copy, extent = self._holder(tensor)
            raw = copy.data()[extent.offset : extent.offset + extent.length]
        try:
            if raw is None:
                return numpy_helper.to_array(tensor)
            if bits < 8:
                return numpy_helper.to_array(
                    TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=raw.tobytes())
                )
            return raw.view(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)).reshape(tuple(tensor.dims))
        except (ValueError, TypeError, OverflowError) as error:
            raise ModelError(
                f"{describe(tensor)} is damaged: its data does not fit its type and shape {tuple(tensor.dims)}"
            ) from error

    def _holder(self, tensor: TensorProto) -> tuple[Copy, Extent]:
        extent = extent_of(tensor)
        if extent.location == _ITSELF and self._files.model:
            return self._files.model, extent
        if self.path is None:
            raise ModelError(
                f"{describe(tensor)} is stored in a separate file, which a model in memory cannot locate; "
                "pass the model's path instead"
            )
        copy = self._files.beside(extent.location)
        if copy.size < _LONGEST_POINTER and copy.data().tobytes().startswith(LFS_POINTER):
            raise ModelError(f"{copy.name} {LFS_ADVICE}")
        if extent.offset + extent.length > copy.size:
            raise ModelError(
                f"the external data {quoted_path(extent.location)} is truncated: it has {copy.size} bytes, "
                f"and {describe(tensor)} ends at byte {extent.offset + extent.length}"
            )
        return copy, extent


class StoredSource(Source):
    """A model in a snapshot. Its large tensors are parsed only if someone asks for the whole `proto`."""

    def __init__(self, files: Snapshot) -> None:
        assert files.model
        self._model, self._files, self.path = files.model, files, files.path
        self._outline = Source(parse_model(files.model, in_outline=True), files.path, files)
        self.file = files.path if isinstance(files.model, FileCopy) else None

    @cached_property
    def proto(self) -> onnx.ModelProto:
        return parse_model(self._model, in_outline=False)

    @property
    def outline(self) -> Source:
        return self._outline

    def snapshot(self, key: str | None = None) -> Snapshot:
        return self._files


def _in_pieces(model: onnx.ModelProto) -> Iterator[bytes]:
    """For a model over 2 GB. Protobuf merges messages that follow one another."""

    def all_but(name: str, message: Any) -> dict[str, Any]:
        return {field.name: value for field, value in message.ListFields() if field.name != name}

    try:
        yield onnx.ModelProto(graph=all_but("initializer", model.graph), **all_but("graph", model)).SerializeToString()
        for tensor in model.graph.initializer:
            yield onnx.ModelProto(graph=onnx.GraphProto(initializer=[tensor])).SerializeToString()
    except (EncodeError, ValueError) as error:
        raise ModelError("one part of the model is over 2 GB, which ONNX cannot hold; use external data") from error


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
        return StoredSource(Snapshot(Copy("the model given as bytes", [bytes(source)]), None))
    if isinstance(source, str) and source.startswith(HUB_SCHEME):
        files = Snapshot.of_file(hub.download(source))
        assert files.model
        locations = {
            extent_of(tensor).location for tensor in external_tensors(parse_model(files.model, in_outline=True))
        }
        for location in sorted(locations - {_ITSELF}):
            hub.download(source, beside=location)
        return StoredSource(files)
    if isinstance(source, str | os.PathLike):
        return StoredSource(Snapshot.of_file(Path(os.fsdecode(source))))
    raise ModelError(
        "a model is a path, an hf:// address, bytes, an onnx.ModelProto or a PyTorch module, "
        f"not {quoted(type(source).__name__)}"
    )


def _exported(module: "Module", example_inputs: Any) -> Source:
    from tensmith.frontend.calls import arrays_of, example_call, unwrapped

    call = example_call(module, example_inputs)
    export = exported(module, call, parsed=True)
    source = export.source or Source(StoredSource(export.snapshot).proto)
    source.examples, source.origin = arrays_of(call), Origin(unwrapped(module), call, export.layout)
    return source


def reopen(path: Path, stamps: dict[Path, Stamp]) -> Source:
    """Models pickled by release 0.1 hold the path of their source, with each file's size and time, and call this."""
    for file, stamp in stamps.items():
        name = f"{quoted_path(file)}, which is needed again,"
        if stamp_of(file, name)[:2] != stamp:
            raise ModelError(f"{name} has changed since the model was compiled; compile it again")
    return load_source(path)


def parse_model(copy: Copy, in_outline: bool) -> onnx.ModelProto:
    if not copy.size:
        raise ModelError(f"{copy.name} is empty")
    if copy.size > _PROTOBUF_LIMIT and isinstance(copy, FileCopy):
        raise _refusal(copy, "is over 2 GB, which an ONNX file cannot be; use external data")
    damaged, data = "is truncated or corrupt, or is not an ONNX model", copy.data()
    try:
        proto: onnx.ModelProto = onnx.ModelProto.FromString(outline(data.data, _ITSELF) if in_outline else data.data)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise ModelError(f"{copy.name} is corrupt, or its subgraphs are nested too deep") from error
        raise _refusal(copy, damaged) from error
    release_pages(data)
    # A file cut between two fields still parses. The opsets, required since IR version 3, come after the graph.
    if not proto.HasField("graph") or (copy.name != IN_MEMORY and proto.ir_version >= 3 and not proto.opset_import):
        raise _refusal(copy, damaged)
    return proto


def _refusal(copy: Copy, otherwise: str) -> ModelError:
    start = copy.chunk(0)[:64].tobytes()
    verdicts = (verdict for offset, signature, verdict in _MISTAKES if start.startswith(signature, offset))
    return ModelError(f"{copy.name} {next(verdicts, otherwise)}")
