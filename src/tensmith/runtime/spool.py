"""A large array that is built in a file and then mapped, so that it never has to be in memory as a whole."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np

from tensmith.files import PARTIAL_PATTERN, open_shared, partial_file, remove_file
from tensmith.graph.arrays import Array
from tensmith.runtime.memory import SMALLEST_MAPPED, aligned_bytes, contents_of

# Linux maps a file with huge pages where it was first written in whole blocks of this size. That is worth 1 to 4%.
_BLOCK = np.zeros(1 << 21, np.uint8)


class Spool:
    """Any threads may write its pieces, in any order. A small array stays in memory, and so does what the disk refuses.

    Pieces are written with system calls. Through a map, a full disk would be a bus error.
    """

    def __init__(self, folder: Path | None = None, keep: Callable[[Path, Array], Array] | None = None) -> None:
        """`keep` is given the finished file and its contents. It may move the file, and gives the array to use."""
        self._folder, self._keep = folder, keep
        self._file: BinaryIO | None = None
        self._held: list[tuple[int, Array]] = []
        self._length, self._refused = 0, False
        self._lock = threading.Lock()

    def write(self, start: int, piece: Array) -> None:
        raw = np.ascontiguousarray(piece).reshape(-1).view(np.uint8)
        with self._lock:
            self._held.append((start, raw))
            if not self._refused and start + len(raw) >= SMALLEST_MAPPED:
                self._flush()

    def copy(self, path: Path, size: int) -> bool:
        """Fills it with a file in one system call, during which other threads run. Says whether that worked."""
        with suppress(OSError):
            shutil.copyfile(path, self._opened().name)
            return os.fstat(self._opened().fileno()).st_size == size  # Not if ours was deleted meanwhile.
        return False

    def _flush(self) -> None:
        try:
            while self._held:
                start, raw = self._held[-1]
                while self._length < start + len(raw):
                    self._write_at(self._length, _BLOCK)
                    self._length += len(_BLOCK)
                self._write_at(start, raw)
                self._held.pop()
        except OSError:
            self._refused = True

    def _write_at(self, start: int, raw: Array) -> None:
        file = self._opened()
        file.seek(start)
        while len(raw):
            raw = raw[file.write(raw.data) :]

    def _opened(self) -> BinaryIO:
        if self._file is None:
            if self._folder:
                self._folder.mkdir(0o700, parents=True, exist_ok=True)
            if self._folder and self._keep:
                self._file = open(partial_file(self._folder), "x+b", buffering=0, opener=open_shared)  # noqa: SIM115
            else:
                prefix, suffix = PARTIAL_PATTERN.split("*")
                temporary = tempfile.NamedTemporaryFile(buffering=0, suffix=suffix, prefix=prefix, dir=self._folder)  # noqa: SIM115
                self._file = cast(BinaryIO, temporary)
        return self._file

    def finish(self, size: int) -> Array:
        """The read-only bytes. What was not written is zero."""
        try:
            if self._file and not self._refused:
                self._flush()
                with suppress(OSError):
                    self._file.truncate(size)
                    if not self._held:
                        mapped = contents_of(self._file)
                        if self._keep:
                            self._file.close()
                        return self._keep(Path(self._file.name), mapped) if self._keep else mapped
            return self._gathered(size)
        finally:
            self.close()

    def _gathered(self, size: int) -> Array:
        whole = aligned_bytes(size, zeroed=True)
        if self._file:
            self._file.seek(0)
            rest = whole
            while count := self._file.readinto(rest.data):  # type: ignore[attr-defined]
                rest = rest[count:]
        while self._held:
            start, raw = self._held.pop()
            whole[start : start + len(raw)] = raw
        whole.flags.writeable = False
        return whole

    def close(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.close()
                remove_file(Path(self._file.name))
