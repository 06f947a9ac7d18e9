"""Exact products of bytes at up to twice the usual rate, on x86 processors that have no dot-product instruction.

One instruction multiplies bytes and adds pairs of products in 16 bits. Widening those sums takes as long again, so
here they stay in 16 bits for a whole *chunk* of steps, where that provably loses nothing:

- Each row is centred on its mean c and the weights on theirs, m. That leaves small numbers: s = a - c, and w - m.
- The weights are stored unsigned, as w + 128. A pair of products cannot saturate if |s0 + s1| is at most 128.
- A 16-bit sum starts at -(128 + m) sum(s) and may wrap round on the way, so it ends at sum(s (w - m)) modulo 2**16.
  That is the sum itself if |s| |w - m| < 2**15, by the Cauchy-Schwarz inequality.

A tile's rows are tested chunk by chunk as they are prepared. A chunk that fails is widened, and multiplied as int16.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from tensmith.backends.cpu.abi import CACHE_LINE
from tensmith.backends.cpu.isa import InstructionSet
from tensmith.backends.cpu.language import Function, Pointer, Register, Variable
from tensmith.backends.cpu.microkernels import INT16, byte_pairs, seen_as, short_pairs
from tensmith.backends.cpu.panels import LANE
from tensmith.backends.cpu.primitives import across_lanes
from tensmith.graph.dtypes import INT8, INT32, INT64, UINT8, Array

_UINT16 = np.dtype(np.uint16)
# Steps of four bytes. In trained transformers nine chunks in ten pass with 8, and about half with 16.
CHUNK = 8
CHUNK_BYTES = CHUNK * LANE
# What the weights are stored above.
LIFT = 128


def limits_and_mean(matrices: Array) -> Iterator[Array]:
    """For each matrix: the largest |s|**2 for the two 16-bit sums of each chunk, and then m."""
    for matrix in matrices:
        weights, mean = matrix.reshape(-1, matrix.shape[-1]), round(float(matrix.mean()))
        limits = []
        for first in range(0, len(weights), CHUNK_BYTES):
            squares = np.square(weights[first : first + CHUNK_BYTES].astype(INT32) - mean)
            largest = squares.reshape(-1, 2, 2, weights.shape[1]).sum((0, 2), dtype=INT32).max(1)
            # The rows' sums of squares saturate, so the highest number must fail.
            limits.append(np.minimum((2**15 - 1) ** 2 // np.maximum(largest, 1), 2**16 - 2))
        yield np.append(np.array(limits, _UINT16).view(INT32), INT32.type(mean))


@dataclass(frozen=True)
class Prepared:
    """A tile's rows. After a head, the chunks that passed are listed from the front and the others from the back.

    An entry is a vector with a lane for each row and the chunk's number in the last, and then the rows themselves.
    """

    start: Pointer
    isa: InstructionSet
    chunks: Register | int

    HEAD = 4 * CHUNK  # In lanes, as are all lengths here.

    @staticmethod
    def entry_length(isa: InstructionSet, wide: bool) -> int:
        return CHUNK * (1 + isa.tile_rows * (1 + wide))

    @staticmethod
    def length(isa: InstructionSet, chunks: int) -> int:
        return Prepared.HEAD + chunks * Prepared.entry_length(isa, wide=True)

    @property
    def centres(self) -> Pointer:
        return self.start

    @property
    def terms(self) -> Pointer:
        """What the lift and the mean of the weights leave owing to each row."""
        return self.start + CHUNK

    @property
    def passed(self) -> Pointer:
        return (self.start + 2 * CHUNK).of(INT64)

    def entry(self, nth: Register, wide: bool) -> Pointer:
        place = nth * -1 + self.chunks - 1 if wide else nth
        return self.start + self.HEAD + place * self.entry_length(self.isa, wide)


def _row_totals(rows: Sequence[Register], add: Callable[[Register, Register], Register]) -> Register:
    """Lane r is the total of the lanes of row r, for each of the two 16-bit halves."""
    parts = [seen_as(rows[min(r, len(rows) - 1)], INT32) for r in range(CHUNK)]
    neighbours = (0, 2, 8, 10, 4, 6, 12, 14), (1, 3, 9, 11, 5, 7, 13, 15)
    for picks in (neighbours, neighbours, ((0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15))):
        halves = ([seen_as(a.shuffled(p, b), _UINT16) for p in picks] for a, b in zip(*[iter(parts)] * 2, strict=True))
        parts = [seen_as(add(*pair), INT32) for pair in halves]
    return seen_as(parts[0], _UINT16)


def _magnitude(x: Register) -> Register:
    return (x < 0).choose(x * -1, x).to(UINT8 if x.dtype == INT8 else _UINT16)


@cache
def preparing(isa: InstructionSet) -> tuple[str, str]:
    """The function of (tile, lines, rows, depth, limits). Each line is a row in whole chunks, and ends in zeros."""
    assert isa.tile_rows < CHUNK
    f = Function(5)
    start, first_line, rows, depth, address = f.parameters
    chunks, limits = (depth + (CHUNK_BYTES - 1)) // CHUNK_BYTES, address.pointer(INT32)
    tile, length = Prepared(start.pointer(INT32), isa, chunks), chunks * CHUNK_BYTES
    lines = [first_line.pointer(UINT8) + (rows - 1).at_most(r) * length for r in range(isa.tile_rows)]
    ones = f.constant(1, INT8, CHUNK_BYTES)

    tile.centres.store(f.constant(0, INT32, 2 * CHUNK))
    with f.loop(0, rows) as r:
        line, parts = first_line.pointer(UINT8) + r * length, Variable(f.constant(0, INT64, 4))
        with f.loop(0, length, CHUNK_BYTES) as at:
            zeros = f.constant(0, UINT8, CHUNK_BYTES)
            parts.set(
                parts.get() + f.call("llvm.x86.avx2.psad.bw", INT64, (line + at).load(CHUNK_BYTES), zeros, lanes=4)
            )
        total = across_lanes(Register.__add__, parts.get()).to(INT32)
        centre, last = (total + depth.to(INT32) // 2) // depth.to(INT32), line + (length - CHUNK_BYTES)
        real = f.counting(CHUNK_BYTES, UINT8) < (depth - length + CHUNK_BYTES).to(UINT8)
        last.store(real.choose(last.load(CHUNK_BYTES), centre.to(UINT8)))
        tile.centres[r], tile.terms[r] = centre, (total - centre * depth.to(INT32)) * -LIFT

    centres = [tile.centres[(rows - 1).at_most(r)] for r in range(isa.tile_rows)]
    signed = [(centre - 128).to(INT8).spread(CHUNK_BYTES) for centre in centres]
    passed, taken = Variable(f.constant(0)), Variable(f.constant(0, INT32, CHUNK))
    lifted_mean = limits[chunks] + LIFT
    with f.loop(0, chunks) as chunk:
        given = [(line + chunk * CHUNK_BYTES).load(CHUNK_BYTES) for line in lines]
        centred = [
            f.intrinsic("ssub.sat", a.to(INT8).binary("xor", -128), c) for a, c in zip(given, signed, strict=True)
        ]
        magnitudes, pairs = list(map(_magnitude, centred)), [byte_pairs(ones, s) for s in centred]
        squares = _row_totals([byte_pairs(m, m) for m in magnitudes], lambda a, b: f.intrinsic("uadd.sat", a, b))
        largest, largest_pair = magnitudes[0], _magnitude(pairs[0])
        for magnitude, pair in zip(magnitudes[1:], pairs[1:], strict=True):
            largest, largest_pair = largest.at_least(magnitude), largest_pair.at_least(_magnitude(pair))
        too_long = squares > seen_as(limits[chunk].spread(CHUNK), _UINT16)
        # A difference of 127 may have been more before it saturated.
        fails = (largest >= 127).any() | ((largest_pair > 128) | too_long).any()
        before = passed.get()
        with f.when(~fails):
            entry, totals = tile.entry(before, wide=False), _row_totals(pairs, Register.__add__).to(INT16)
            entry.store(seen_as(totals * (lifted_mean * -1).to(INT16), INT32))
            entry[CHUNK - 1] = chunk.to(INT32)
            for place, s in enumerate(centred, 1):
                (entry + place * CHUNK).store(seen_as(s, INT32))
            taken.set(taken.get() + short_pairs(totals, f.constant(1, INT16, totals.lanes)))
            passed.set(before + 1)
        with f.when(fails):
            entry = tile.entry(chunk - before, wide=True)
            entry[CHUNK - 1] = chunk.to(INT32)
            for place, (a, c) in enumerate(zip(given, centres, strict=True)):
                for odd in (0, 1):
                    shorts = (seen_as(a, INT16).binary("lshr", 8 * odd) & 255) - c.to(INT16)
                    (entry + (1 + 2 * place + odd) * CHUNK).store(seen_as(shorts, INT32))
    tile.terms.store(tile.terms.load(CHUNK) + taken.get() * lifted_mean)
    tile.passed[0] = passed.get()
    return (name := f"prepare_bytes_{isa.name}"), f.text(name)


def _pinned(x: Register) -> Register:
    """Keeps LLVM from regrouping sums or loading ahead, for which there are no registers."""
    return x.f.value(f'call {x.type} asm sideeffect "", "=v,0,~{{memory}}"({x})', x.dtype, x.lanes)


def _add_all(sums: Sequence[Variable], products: Sequence[Register]) -> None:
    """Multiplications side by side, and then additions, are dealt to Zen's pipes better than the two in turn."""
    for total, product in zip(sums, list(map(_pinned, products)), strict=True):
        total.set(_pinned(total.get() + product))


@cache
def multiplying(isa: InstructionSet, rows: int) -> tuple[str, str]:
    """The function that multiplies a prepared tile of this many rows by some panels, into sums that are `stride` apart.

    At each chunk it also asks for `lines` cache lines of a stream.
    """
    f, lanes, width = Function(9), isa.lanes, isa.panel_width
    start, chunks, first_panel, columns, totals, out, stride, stream, lines = f.parameters
    tile, ahead = Prepared(start.pointer(INT32), isa, chunks), Variable(stream)
    passed, vectors = tile.passed[0], range(0, width, lanes)

    def weights_of(entry: Pointer) -> Pointer:
        with f.loop(0, lines):
            ahead.get().pointer(INT32).prefetch(level=2)
            ahead.set(ahead.get() + CACHE_LINE)
        return first_panel.pointer(INT32) + (column * chunks + entry[CHUNK - 1].to(INT64) * width) * CHUNK

    with f.loop(0, columns, width) as column:
        cells = [[out.pointer(INT32) + (stride * r + column + v) for v in vectors] for r in range(rows)]
        each = [(totals.pointer(INT32) + (column + v)).load(lanes) for v in vectors]
        sums = [[Variable(total * tile.centres[r] + tile.terms[r]) for total in each] for r in range(rows)]
        with f.loop(0, chunks - passed) as nth:
            entry = tile.entry(nth, wide=True)
            panel = weights_of(entry)
            with f.loop(0, CHUNK) as step:
                for odd in (0, 1):
                    stored = ((panel + (step * width + v)).of(INT16).load(2 * lanes) for v in vectors)
                    b = [x.binary("lshr", 8 * odd) & 255 for x in stored]
                    for r, row in enumerate(sums):
                        a = entry[step + (1 + 2 * r + odd) * CHUNK].spread(lanes)
                        _add_all(row, [short_pairs(a, x) for x in b])
        for row, places in zip(sums, cells, strict=True):
            for total, cell in zip(row, places, strict=True):
                cell.store(total.get())
        with f.loop(0, passed) as nth:
            entry = tile.entry(nth, wide=False)
            panel, shorts = weights_of(entry), list[list[Variable]]()
            for place in range(CHUNK):
                b = [(panel + (place * width + v)).load(lanes) for v in vectors]
                for r in range(rows):
                    if not place:
                        shorts.append([Variable(seen_as(entry[r].spread(lanes), INT16)) for _ in vectors])
                    a = entry[(1 + r) * CHUNK + place].spread(lanes)
                    _add_all(shorts[r], [byte_pairs(x, a) for x in b])
            for row, places in zip(shorts, cells, strict=True):
                for total, cell in zip(row, places, strict=True):
                    cell.store(cell.load(lanes) + short_pairs(total.get(), f.constant(1, INT16, 2 * lanes)))
    return (name := f"multiply_bytes_{isa.name}_{rows}"), f.text(name)
