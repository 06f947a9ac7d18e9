"""A large array that is built in a file and then mapped, so that it never has to be in memory as a whole."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tensmith.files import partial_file
from tensmith.graph.arrays import Array
from tensmith.runtime.memory import SMALLEST_MAPPED, aligned_bytes, contents_of


class Spool:
    """Any threads may write its pieces, in any order. A small array stays in memory, and so does what the disk refuses.

    Pieces are written with system calls. Through a map, a full disk would be a bus error.
    """

    def __init__(self, folder: Path | None = None, keep: Callable[[Path, Array], Array] | None = None) -> None:
        """`keep` is given the finished file and its contents. It may move the file, and gives the array to use."""
        self._folder, self._keep = folder, keep
        self._file: BinaryIO | None = None
        self._held: list[tuple[int, Array]] = []
        self._refused = False
        self._lock = threading.Lock()

    def write(self, start: int, piece: Array) -> None:
        raw = np.ascontiguousarray(piece).reshape(-1).view(np.uint8)
        with self._lock:
            self._held.append((start, raw))
            if not self._refused and start + len(raw) >= SMALLEST_MAPPED:
                self._flush()

    def _flush(self) -> None:
        try:
            self._file = self._file or self._open()
            while self._held:
                start, raw = self._held[-1]
                self._file.seek(start)
                while len(raw):
                    raw = raw[self._file.write(raw.data) :]
                self._held.pop()
        except OSError:
            self._refused = True

    def _open(self) -> BinaryIO:
        if self._folder:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
        if self._folder and self._keep:
            return partial_file(self._folder).open("x+b", buffering=0)
        return tempfile.TemporaryFile(dir=self._folder, buffering=0)

    def finish(self, size: int) -> Array:
        """The read-only bytes. What was not written is zero."""
        try:
            if self._file and not self._refused:
                self._flush()
                with suppress(OSError):
                    self._file.truncate(size)
                    if not self._held:
                        mapped = contents_of(self._file)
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
            self._file.close()
            if self._keep:
                with suppress(OSError):
                    os.unlink(self._file.name)
