"""A model's files as they were when it was opened. Whatever happens to them afterwards cannot reach the compiler.

The user's file is never mapped, since reading a map of a file that has been cut short kills the process. A large file
is copied to one of our own, which is mapped: its weights are then read only when, and for as long as, they are needed.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tensmith.errors import ModelError
from tensmith.files import locate, quoted_path, stamp_of
from tensmith.graph.arrays import Array
from tensmith.runtime import cache
from tensmith.runtime.memory import SMALLEST_MAPPED, release_pages
from tensmith.runtime.system import usable_cores

_CHUNK = 1 << 22
# A larger copy in the cache could push out the very program that needs it.
_SHARE_OF_CACHE = 1 / 4
T = TypeVar("T")


def _each_chunk(work: Callable[[int], T], size: int) -> list[T]:
    """The cores share a large file."""
    if size <= _CHUNK:
        return [work(0)]
    with ThreadPoolExecutor(min(usable_cores(), 8)) as workers:
        return list(workers.map(work, range(0, size, _CHUNK)))


def _digest(chunk: Callable[[int], Array], size: int) -> str:
    def of_chunk(start: int) -> bytes:
        digest = hashlib.sha256((data := chunk(start)).data).digest()
        release_pages(data)
        return digest

    return hashlib.sha256(b"".join(_each_chunk(of_chunk, size))).hexdigest()


class Copy:
    """Bytes that cannot change. `name` is for messages."""

    def __init__(self, name: str, pieces: Iterable[bytes]) -> None:
        self.name, self.size = name, 0
        with closing(cache.spool()) as spool:
            for piece in pieces:
                spool.write(self.size, np.frombuffer(piece, np.uint8))
                self.size += len(piece)
            self._data: Array | None = spool.finish(self.size)

    def data(self) -> Array:
        assert self._data is not None
        return self._data

    def chunk(self, start: int) -> Array:
        return self.data()[start : start + _CHUNK]

    @cached_property
    def digest(self) -> str:
        """Every byte counts every time, since times of change can be set back."""
        return _digest(self.chunk, self.size)

    def hold(self) -> None:
        """Makes sure that the bytes can be had later."""

    def discard(self) -> None:
        """Tells the cache that no later process will want them."""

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

    def _check(self) -> None:
        if not self.path.exists():
            raise ModelError(f"{self.name} vanished while it was being read")
        if stamp_of(self.path, self.name) != self._stamp:
            raise ModelError(f"{self.name} changed while it was being read; try again once it is written")

    @property
    def _key(self) -> str | None:
        """Where the cache keeps the copy, so that later processes need not make one."""
        kept = "digest" in vars(self) and self.size <= _SHARE_OF_CACHE * cache.capacity()
        return f"{self.digest}-source" if kept else None

    def hold(self) -> None:
        if self._data is None and self._key:
            self._data = cache.fetch_array(self._key)
            self._unchecked = self._data is not None
        if self._data is None:
            self._copy()

    def _copy(self) -> None:
        with closing(cache.spool(self._key)) as spool:
            if not spool.copy(self.path):
                _each_chunk(lambda start: spool.write(start, self.chunk(start)), self.size)
            self._check()
            self._data = spool.finish(self.size)

    def data(self) -> Array:
        self.hold()
        if self._unchecked:
            if self._data is None or len(self._data) != self.size or _digest(self.chunk, self.size) != self.digest:
                self._data = None
                self._copy()
            self._unchecked = False
        return super().data()

    def discard(self) -> None:
        if self._key:
            cache.discard(self._key)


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
