"""Tells whether Winograd's method may run a tile. Its rounding is relative to all of the tile's inputs.

So each output's own window must hold a fair share of the tile's energy. That fails beside a no-data value, a NaN or a
blank region, and the tile then runs as plain sums.
"""

import math
from functools import cache

import numpy as np

from tensmith.backends.cpu.isa import InstructionSet
from tensmith.backends.cpu.language import WORD, Function, Register, Variable
from tensmith.backends.cpu.methods.balance import Balance
from tensmith.backends.cpu.pairing import LARGEST, SMALLEST
from tensmith.backends.cpu.primitives import across_lanes
from tensmith.graph.dtypes import FLOAT32, Array

# The tile's energy may be this many times a window's. F(4,3) on two axes then errs by under 1e-4 of that window's sum.
MOST_ENERGY = 1024
# With weaker taps than this in most channels, ordinary tiles would fail.
_WEAKEST_TAP = 1 / 32


def weighing(balance: Balance, kernel: tuple[int, ...], axes: int) -> Array:
    """(piece, 2, channel): what a channel's square counts for in the tile, and the least that it counts in a window."""
    threes = (1,) * (len(kernel) - axes) + (3,) * axes
    cut = [n for taps, three in zip(kernel, threes, strict=True) for n in (-(-taps // three), three)]

    def by_piece(values: Array) -> Array:
        """The taps that pad a piece are 0, so it counts in no window."""
        padding = [*((0, -taps % three) for taps, three in zip(kernel, threes, strict=True)), (0, 0)]
        return np.pad(values.reshape(*kernel, -1), padding).reshape(*cut, -1)

    taps = tuple(range(1, len(cut), 2))
    both = by_piece(balance.energies).mean(taps), by_piece(balance.energies * balance.solid).min(taps)
    return np.stack(both, -2).reshape(math.prod(cut[::2]), 2, -1).astype(FLOAT32)


def has_weak_taps(weights: Array) -> bool:
    """Of what `weighing` gives."""
    in_tile, in_window = weights.sum(0)
    return bool(2 * np.count_nonzero(in_window > _WEAKEST_TAP * in_tile) < np.count_nonzero(in_tile))


@cache
def guard_function(isa: InstructionSet, tile: int, axes: int, ragged: bool) -> tuple[str, str]:
    """It takes the address of each pixel of each piece, and how many of the tile's rows and columns of outputs exist.

    It stores 1 if the tile is fit for the method.
    """
    f, side, lanes = Function(7), tile + 2, isa.lanes
    pixels, pieces, channels, weights, rows, columns, verdict = f.parameters
    lines, zero = side ** (axes - 1), f.constant(0, FLOAT32, lanes)
    whole, runs = Variable(zero), f.local(FLOAT32, lines * tile * lanes)

    def threes(values: list[Register]) -> list[Register]:
        return [values[n] + values[n + 1] + values[n + 2] for n in range(tile)]

    with f.loop(0, lines) as line:
        energies = [Variable(zero) for _ in range(side)]
        with f.loop(0, pieces) as piece:
            starts = pixels.pointer(WORD) + (piece * lines + line) * side
            sources = [starts[n].pointer(FLOAT32) for n in range(side)]
            with f.loop(0, channels, lanes) as c:
                mask = f.first_lanes(channels - c, lanes) if ragged else None
                own = weights.pointer(FLOAT32) + (piece * channels * 2 + c)
                squares = [x * x for x in ((source + c).load(lanes, mask) for source in sources)]
                whole.set(sum(squares[1:], squares[0]).fma(own.load(lanes, mask), whole.get()))
                least = (own + channels).load(lanes, mask)
                for energy, square in zip(energies, squares, strict=True):
                    energy.set(square.fma(least, energy.get()))
        for n, run in enumerate(threes([energy.get() for energy in energies])):
            (runs + (line * tile + n) * lanes).store(run)

    by_column = [[(runs + (line * tile + n) * lanes).load(lanes) for line in range(lines)] for n in range(tile)]
    windows = _totals([window for column in by_column for window in (threes(column) if axes == 2 else column)])
    place, height = f.counting(windows.lanes), tile ** (axes - 1)
    exists = (place // height < columns) & (place % height < rows)
    total = across_lanes(Register.__add__, whole.get())
    # A NaN fails every comparison.
    fit = (windows * MOST_ENERGY >= total) & (windows > SMALLEST)
    verdict.pointer(WORD)[0] = (~(exists & ~fit).any() & (total < LARGEST)).to(WORD)
    name = f"winograd_guard_{isa.name}_{tile}_{axes}_{int(ragged)}"
    return name, f.text(name)


def _totals(vectors: list[Register]) -> Register:
    """One lane for each vector, with the sum of its lanes. Neighbours share each step."""
    count, run = len(vectors), vectors[0].lanes
    while len(vectors) > 1 or run > 1:
        places = range(vectors[0].lanes * min(len(vectors), 2))
        halves = [[p for p in places if (p % run < run // 2) == low] for low in (True, False)] if run > 1 else [places]
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        parts = [[a.shuffled(half, b) for half in halves] for a, b in pairs]
        vectors, run = [sum(part[1:], part[0]) for part in parts], max(run // 2, 1)
    assert vectors[0].lanes == count
    return vectors[0]
