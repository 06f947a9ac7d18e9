"""Arm's matrix instructions. Each adds two rows times two columns, two steps deep, to a 2x2 block of sums.

A vector of operands holds both steps of one row or column, then both of the next. Rows are joined as they are loaded.
A panel is packed so: each two steps of a tap lie column by column, and an odd last step stays as it is.
"""

from collections.abc import Callable, Sequence

import numpy as np

from tensmith.backends.cpu.language import Pointer, Register, Variable
from tensmith.graph.dtypes import Array

_LANES = 4


def interleaved(panels: Array, seconds: Array) -> Array:
    """Of (..., steps, width), in which each of the steps `seconds` goes with the one before it."""
    pairs, joined = np.stack([seconds - 1, seconds], axis=1), panels.copy()
    by_step = panels[..., pairs, :]
    joined[..., pairs, :] = by_step.swapaxes(-1, -2).reshape(by_step.shape)
    return joined


def _exchanged(a: Register, b: Register) -> tuple[Register, Register]:
    """Makes two blocks of the vectors of two rows, and the other way round."""
    return a.shuffled((0, 1, 4, 5), b), a.shuffled((2, 3, 6, 7), b)


class Blocks:
    """A tile's sums while they are in blocks. An odd last row stands in for its missing neighbour."""

    def __init__(self, sums: list[list[Variable]], multiply_add: Callable[[Register, Register, Register], Register]):
        self._sums, self._multiply_add = sums, multiply_add
        self._blocks = {
            (upper, lower): [
                Variable(block)
                for a, b in zip(sums[upper], sums[lower], strict=True)
                for block in _exchanged(a.get(), b.get())
            ]
            for upper, lower in ((r, min(r + 1, len(sums) - 1)) for r in range(0, len(sums), 2))
        }

    def add(self, rows: Sequence[Pointer], weights: Pointer, steps: int) -> None:
        """Two steps, or the odd last one. That has zeros on both sides for a second, so nothing becomes NaN."""
        f = weights.f
        zero = f.constant(0, weights.dtype)
        inputs = [row.load(2) if steps == 2 else f.vector([row.load(), zero]) for row in rows]
        joined = [inputs[upper].shuffled(range(_LANES), inputs[lower]) for upper, lower in self._blocks]
        for n, blocks in enumerate(zip(*self._blocks.values(), strict=True)):
            columns = (weights + n * 2 * steps).load(2 * steps)
            columns = columns if steps == 2 else columns.shuffled((0, 2, 1, 2), zero.spread(2))
            for block, both in zip(blocks, joined, strict=True):
                block.set(self._multiply_add(block.get(), both, columns))

    def finish(self) -> None:
        """Puts the sums back in their rows."""
        for rows, blocks in self._blocks.items():
            for v, (left, right) in enumerate(zip(blocks[::2], blocks[1::2], strict=True)):
                for row, total in zip(rows, _exchanged(left.get(), right.get()), strict=True):
                    self._sums[row][v].set(total)
