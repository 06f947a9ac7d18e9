"""A model's files as they were when it was opened. Whatever happens to them afterwards cannot reach the compiler.

The user's file is never mapped, since reading a map of a file that has been cut short kills the process. A large file
is copied to one of our own, which is mapped: its weights are then read only when, and for as long as, they are needed.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tensmith.errors import ModelError
from tensmith.files import locate, quoted_path, stamp_of
from tensmith.graph.arrays import Array
from tensmith.runtime import cache
from tensmith.runtime.memory import SMALLEST_MAPPED, release_pages
from tensmith.runtime.workers import Workers

IN_MEMORY = "the model"
_CHUNK = 1 << 22
# A larger copy in the cache could push out the very program that needs it.
_SHARE_OF_CACHE = 1 / 4
T = TypeVar("T")


def _each_chunk(work: Callable[[int], T], size: int) -> list[T]:
    """The cores share a large file."""
    if size <= _CHUNK:
        return [work(0)]
    with Workers() as workers:
        jobs = [workers.start(work, start) for start in range(0, size, _CHUNK)]
        workers.wait()
    return [job.result() for job in jobs]


def _digest(chunk: Callable[[int], Array], size: int) -> str:
    def of_chunk(start: int) -> bytes:
        digest = hashlib.sha256((data := chunk(start)).data).digest()
        release_pages(data)
        return digest

    return hashlib.sha256(b"".join(_each_chunk(of_chunk, size))).hexdigest()


class Copy:
    """Bytes that cannot change. `name` is for messages."""

    _digest: str | None = None

    def __init__(self, name: str, pieces: Iterable[bytes], key: str | None = None) -> None:
        """With `key`, large ones stay in the cache."""
        self.name, self.size = name, 0
        with closing(cache.spool(key)) as spool:
            for piece in pieces:
                spool.write(self.size, np.frombuffer(piece, np.uint8))
                self.size += len(piece)
            self._data: Array | None = spool.finish(self.size)

    @staticmethod
    def known(data: Array, digest: str) -> Copy:
        """Of bytes from the cache."""
        copy = Copy(IN_MEMORY, ())
        copy._data, copy.size, copy._digest = data, len(data), digest
        return copy

    def data(self) -> Array:
        assert self._data is not None
        return self._data

    def chunk(self, start: int) -> Array:
        return self.data()[start : start + _CHUNK]

    @property
    def digest(self) -> str:
        """Every byte counts every time, since times of change can be set back."""
        self._digest = self._digest or _digest(self.chunk, self.size)
        return self._digest

    def hold(self) -> None:
        """Makes sure that the bytes can be had later."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Copy, (self.name, [self.data().tobytes()])


class FileCopy(Copy):
    """A large file is copied only once it is needed, which on a cache hit it may never be."""

    def __init__(self, name: str, path: Path) -> None:
        self.name, self.path, self._stamp = name, path, stamp_of(path, name)
        self.size, self._data, self._unchecked = self._stamp[0], None, False
        if self.size < SMALLEST_MAPPED:
            self._data = self.chunk(0)
            self.size = len(self._data)

    def chunk(self, start: int) -> Array:
        if self._data is not None:
            return self._data[start : start + _CHUNK]
        try:
            with self.path.open("rb") as file:
                file.seek(start)
                data = file.read(_CHUNK)
        except OSError as error:
            self._check()
            raise ModelError(f"cannot read {self.name}: {error.strerror}") from error
        self._check()
        return np.frombuffer(data, np.uint8)

    def _check(self, intact: bool = True) -> None:
        if not self.path.exists():
            raise ModelError(f"{self.name} vanished while it was being read")
        if not intact or stamp_of(self.path, self.name) != self._stamp:
            raise ModelError(f"{self.name} changed while it was being read; try again once it is written")

    def _is_as_hashed(self, data: Array) -> bool:
        """A writer that has the file mapped need not change its stamp."""
        return not self._digest or self._digest == _digest(lambda start: data[start : start + _CHUNK], self.size)

    def _copied(self, key: str | None = None) -> Array:
        with closing(cache.spool(key)) as spool:
            if not spool.copy(self.path, self.size):
                _each_chunk(lambda start: spool.write(start, self.chunk(start)), self.size)
            self._check()
            data = spool.finish(self.size)
        self._check(self._is_as_hashed(data))
        return data

    def hold(self) -> None:
        """After a cache hit. The cache keeps the copy, so that later processes need not make one."""
        if self._data is None:
            key = f"{self.digest}-source" if self.size <= _SHARE_OF_CACHE * cache.capacity() else None
            kept = cache.fetch_array(key) if key else None
            self._unchecked = kept is not None and len(kept) == self.size
            self._data = kept if self._unchecked else self._copied(key)

    def data(self) -> Array:
        if self._data is None:
            self._data = self._copied()
        elif self._unchecked and not self._is_as_hashed(self._data):
            self._data, self._unchecked = None, False
            self._data = self._copied(f"{self.digest}-source")
        self._unchecked = False
        return self._data


class Snapshot:
    """The model's own file, and its external data by the names that it gives them. `path` locates those."""

    def __init__(self, model: Copy | None, path: Path | None) -> None:
        self.model, self.path = model, path
        self.external: dict[str, Copy] = {}

    @staticmethod
    def of_file(path: Path) -> Snapshot:
        return Snapshot(FileCopy(f"the model {quoted_path(path)}", path.absolute()), path.absolute())

    @property
    def copies(self) -> list[Copy]:
        return [copy for copy in (self.model, *(copy for _, copy in sorted(self.external.items()))) if copy]

    def beside(self, location: str) -> Copy:
        if location not in self.external:
            assert self.path
            name = f"the external data {quoted_path(self.path.parent / location)}"
            self.external[location] = FileCopy(name, locate(self.path, location))
        return self.external[location]

    def hold(self) -> None:
        for copy in self.copies:
            copy.hold()
