"""The bytes of a built file: a header, the programs as JSON, then their code and arrays. See docs/deployment.md."""

import dataclasses
import json
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensmith.errors import ModelError, UnsupportedError, quoted
from tensmith.files import BUILT_SIGNATURE, LFS_ADVICE, LFS_POINTER
from tensmith.graph.arrays import Array, DType
from tensmith.runtime import program
from tensmith.runtime.memory import SMALLEST_MAPPED, release_pages
from tensmith.runtime.program import ALIGNMENT
from tensmith.runtime.system import release_llvm_pages

FORMAT = 1

# The signature, the format, the plan's checksum, the plan's length and the file's length.
_HEADER = struct.Struct("<8sIIQQ")
_PAGE, _STRETCH = 4096, 1 << 25
# The only classes that a file can name.
_RECORDS = {name: kind for name, kind in vars(program).items() if dataclasses.is_dataclass(kind)}


def _padding(length: int) -> bytes:
    return bytes(-length % ALIGNMENT)


def checksum_of(raw: Array, is_array: bool = True, padding: bytes = b"") -> int:
    """Each whole page of an array counts as the sum of its words, which is seven times as fast as CRC-32 alone."""
    whole = len(raw) // _PAGE * _PAGE if is_array else 0
    checksum = 0
    for start in range(0, whole, _STRETCH):
        stretch = raw[:whole][start : start + _STRETCH]
        checksum = zlib.crc32(stretch.view("<u8").reshape(-1, _PAGE // 8).sum(axis=1).data, checksum)
        # Only what calls read should be resident: not the weights packed for other shapes, nor a table's unused rows.
        release_pages(stretch)
    return zlib.crc32(padding, zlib.crc32(raw[whole:].data, checksum))


class _Encoder:
    def __init__(self) -> None:
        self.pieces: list[bytes | memoryview] = []
        self.length = 0
        self._extents: dict[bytes | tuple[int, int], list[int]] = {}

    def _extent(self, value: bytes | Array) -> list[int]:
        raw = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value.ravel().view(np.uint8)
        key = value if isinstance(value, bytes) else (raw.ctypes.data, len(raw))
        if key not in self._extents:
            padding = _padding(len(raw))
            self._extents[key] = [self.length, len(raw), checksum_of(raw, isinstance(key, tuple), padding)]
            self.pieces += [raw.data, padding]
            self.length += len(raw) + len(padding)
        return self._extents[key]

    def encode(self, value: Any) -> Any:
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, tuple | list):
            return [item if type(item) is int else self.encode(item) for item in value]
        if type(value).__name__ in _RECORDS:
            # A field at its default is left out, so that a release that lacks it can still open the file.
            fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
            given = {f.name: self.encode(x) for f, x in fields if not (type(x) is type(f.default) and x == f.default)}
            return {"is": type(value).__name__, **given}
        if isinstance(value, dict):
            return {"is": "dict", "items": self.encode(list(value.items()))}
        if isinstance(value, bytes):
            return {"is": "bytes", "at": self._extent(value)}
        if isinstance(value, np.dtype):
            return {"is": "dtype", "name": value.name}
        if isinstance(value, np.generic):
            return self.encode(value.item())
        if isinstance(value, np.ndarray) and value.dtype.kind in "OUS":
            return {"is": "strings", "shape": value.shape, "items": self.encode(value.ravel().tolist())}
        if isinstance(value, np.ndarray):
            return {"is": "array", "dtype": value.dtype.name, "shape": value.shape, "at": self._extent(value)}
        raise UnsupportedError(f"a built file cannot hold this model's {quoted(type(value).__name__)}")


def encoded(contents: Any) -> Iterator[bytes | memoryview]:
    """The pieces of a file, in order. Weights are not copied."""
    encoder = _Encoder()
    plan = json.dumps(encoder.encode(contents), separators=(",", ":")).encode()
    plan += b" " * len(_padding(_HEADER.size + len(plan)))
    yield _HEADER.pack(BUILT_SIGNATURE, FORMAT, zlib.crc32(plan), len(plan), _HEADER.size + len(plan) + encoder.length)
    yield plan
    yield from encoder.pieces


def _tuples(value: Any) -> Any:
    return tuple([x if type(x) is int else _tuples(x) for x in value]) if type(value) is list else value


def _dtype(name: str) -> DType:
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16 and the like)
    return np.dtype(name)


class _Decoder:
    def __init__(self, data: Array, name: str) -> None:
        self._data, self._name = data, name
        self._checked: set[tuple[int, ...]] = set()

    def _raw(self, extent: tuple[int, ...], is_array: bool) -> Array:
        start, length, checksum = extent
        raw, padding = self._data[start : start + length], self._data[start + length :][: len(_padding(length))]
        if extent not in self._checked and checksum_of(raw, is_array, padding.tobytes()) != checksum:
            what = "weights" if is_array else "code"
            raise ModelError(f"{self._name} is damaged: the checksum of its {what} is wrong; copy or build it again")
        self._checked.add(extent)
        return raw

    def decode(self, record: dict[str, Any]) -> Any:
        kind = record.pop("is")
        fields = {name: _tuples(value) for name, value in record.items()}
        match kind:
            case "dict":
                return dict(fields["items"])
            case "bytes":
                return self._raw(fields["at"], False).tobytes()
            case "dtype":
                return _dtype(fields["name"])
            case "strings":
                return np.array(fields["items"], object).reshape(fields["shape"])
            case "array":
                return self._raw(fields["at"], True).view(_dtype(fields["dtype"])).reshape(fields["shape"])
        return _RECORDS[kind](**fields)  # type: ignore[operator]


def decoded(data: Array, name: str) -> Any:
    """What `encoded` was given, with tuples for lists. Arrays are views of `data`. Every byte is checked."""
    if len(data) >= SMALLEST_MAPPED:
        release_llvm_pages()
    start = data[: _HEADER.size].tobytes()
    if not start:
        raise ModelError(f"{name} is empty")
    if start.startswith(LFS_POINTER):
        raise ModelError(f"{name} {LFS_ADVICE}")
    if not BUILT_SIGNATURE.startswith(start[: len(BUILT_SIGNATURE)]):
        raise ModelError(f"{name} is damaged, or is not a built file; make one with `tensmith build`")
    if len(start) < _HEADER.size:
        raise ModelError(f"{name} is truncated: it has only {len(start)} bytes")
    _, version, checksum, plan_length, length = _HEADER.unpack(start)
    if not 1 <= version <= FORMAT:
        raise ModelError(f"{name} is damaged, or has format {version}, which needs a newer release of Tensmith")
    if len(data) != length:
        raise ModelError(f"{name} is truncated or damaged: it has {len(data):,} bytes and should have {length:,}")
    plan = data[_HEADER.size :][:plan_length].tobytes()
    if zlib.crc32(plan) != checksum:
        raise ModelError(f"{name} is damaged: the checksum of its plan is wrong; copy or build it again")
    decoder = _Decoder(data[_HEADER.size + plan_length :], name)
    try:
        return _tuples(json.loads(plan, object_hook=decoder.decode))
    except (KeyError, TypeError) as error:
        raise ModelError(f"{name} needs a newer release of Tensmith: {quoted(str(error))}") from error
