"""A segment's table: for each launch, a row of the sizes and addresses that its kernel reads from device memory.

A captured graph fixes its launches' arguments. Those are only their rows, so it serves other sizes and arrays too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from tensmith.errors import InputError
from tensmith.graph.arrays import Array
from tensmith.runtime import call as layout
from tensmith.runtime.device.kernels import FAULT_WORDS, NARROW_INDICES, POINTER_ALIGNMENT, KernelSource
from tensmith.runtime.program import Segment
from tensmith.runtime.segment import TOO_LARGE
from tensmith.runtime.table import MOST_BYTES

# The forms of a launch.
IDLE, NARROW, WIDE = range(3)
_WORD = np.dtype(np.int64)
# Two more bases, after the arena, the weights and the arrays: the segment's faults, and 0 for what is no address.
_FAULTS, _NUMBER = -2, -1


@dataclass(frozen=True, eq=False)
class Rows:
    """The table at some sizes, with offsets in place of addresses."""

    words: Array
    tasks: Array
    forms: bytes  # Of each launch.


class Table:
    def __init__(self, segment: Segment, sources: Mapping[str, KernelSource]) -> None:
        tape, launches = segment.tape, segment.launches
        constants = dict(enumerate(tape.constants, len(tape.symbols)))
        zero = len(tape.symbols) + len(tape.constants) + len(tape.operations)  # A register that `rows` adds.
        self.starts: list[int] = []
        words: list[tuple[int, int]] = []  # A register and a base.
        for launch in launches:
            self.starts.append(len(words))
            words += [(launch.tasks, _NUMBER), (zero, _FAULTS)]
            given = iter(launch.arguments[1:])
            for is_address in sources[launch.function].addresses:
                first = next(given)
                words.append((next(given), constants[first]) if is_address else (first, _NUMBER))
            words += [(zero, _NUMBER)] * (-len(words) % (POINTER_ALIGNMENT // _WORD.itemsize))
        self._registers, self._bases = np.array(words, np.intp).reshape(-1, 2).T.copy()
        self._reaches = np.array([launch.arguments[0] for launch in launches], np.intp)
        self._traffic = np.array([launch.bytes for launch in launches], np.intp)
        self._starts, self._is_number = np.array(self.starts, np.intp), self._bases == _NUMBER
        *first_checks, self.checks = accumulate((len(launch.blamed) for launch in launches), initial=0)
        self._fault_offsets = np.array(first_checks, _WORD) * (FAULT_WORDS * _WORD.itemsize)
        self.length = len(words)

    def rows(self, registers: Sequence[int]) -> Rows:
        try:
            numbers = np.array([*registers, 0], _WORD)
            magnitudes = np.abs(numbers.astype(float))
        except OverflowError:  # An extreme step or bound, which kernels only multiply by 0, may wrap round.
            numbers = np.array([n % 2**64 for n in (*registers, 0)], np.uint64).view(_WORD)
            magnitudes = np.abs(np.array([*registers, 0], float))
        if magnitudes[self._traffic].max(initial=0) > MOST_BYTES:
            raise InputError(TOO_LARGE)
        words = numbers[self._registers]
        words[self._starts + 1] = self._fault_offsets
        largest = np.maximum.reduceat(magnitudes[self._registers] * self._is_number, self._starts)
        is_wide, tasks = np.maximum(largest, magnitudes[self._reaches]) >= NARROW_INDICES, words[self._starts]
        return Rows(words, tasks, np.where(tasks > 0, np.where(is_wide, WIDE, NARROW), IDLE).astype(np.uint8).tobytes())

    def filled(self, rows: Rows, arena: int, weights: int, arrays: Sequence[int], faults: int) -> Array:
        """Given the address of each."""
        bases = np.array([0] * layout.FIRST_ARRAY + [*arrays, faults, 0], _WORD)
        bases[layout.ARENA], bases[layout.WEIGHTS] = arena, weights
        return np.asarray(rows.words + bases[self._bases])
