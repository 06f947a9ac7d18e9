"""Gives each weight its place in a program's one array of weights, and has it packed there."""

from collections.abc import Iterator
from typing import cast

import numpy as np

from tensmith.graph.dtypes import Array, DType
from tensmith.runtime.memory import aligned_bytes, same_bytes
from tensmith.runtime.program import ALIGNMENT, Program
from tensmith.runtime.spool import Spool
from tensmith.runtime.workers import Workers
from tensmith.schedule.storage import Buffer, plain_weight
from tensmith.schedule.weights import Weight


def _raw_pieces(buffer: Buffer, start: int) -> Iterator[tuple[int, Array]]:
    assert buffer.contents
    end = start + cast(int, buffer.bytes)
    for piece in buffer.contents.pieces():
        with np.errstate(over="ignore"):
            raw = np.ascontiguousarray(piece, buffer.dtype).reshape(-1).view(np.uint8)
        yield start, raw
        start += len(raw)
    assert start == end, (start, end)


class WeightStore:
    def __init__(self, spool: Spool, workers: Workers, beside: Program | None = None) -> None:
        """The weights extend those of `beside`, and repeat none of them."""
        self._spool, self._workers = spool, workers
        self._earlier = beside.weights if beside else aligned_bytes(0)
        self._earlier_extents = beside.extents if beside else ()
        self._starts: dict[tuple[Weight | None, DType], int] = {}
        self.extents, self._size = list(self._earlier_extents), len(self._earlier)
        workers.start(self._pack, plain_weight(self._earlier), 0)

    def place(self, buffer: Buffer) -> int:
        """Where the weight starts. The first time, packing begins behind the caller's back."""
        key = buffer.contents, buffer.dtype
        if (start := self._starts.get(key)) is None:
            found = (at for at, size in self._earlier_extents if size == buffer.bytes and self._is_at(buffer, at))
            if (start := next(found, None)) is None:
                start, size = self._size, cast(int, buffer.bytes)
                self.extents.append((start, size))
                self._size += size + -size % ALIGNMENT
                self._workers.start(self._pack, buffer, start)
            self._starts[key] = start
        return start

    def _is_at(self, buffer: Buffer, start: int) -> bool:
        return all(same_bytes(self._earlier[at : at + len(raw)], raw) for at, raw in _raw_pieces(buffer, start))

    def _pack(self, buffer: Buffer, start: int) -> None:
        for at, raw in _raw_pieces(buffer, start):
            self._spool.write(at, raw)

    def finish(self) -> Array:
        self._workers.wait()
        return self._spool.finish(self._size)
