"""A stream's caches, each in one array that a program reads and extends. `schedule/caches.py` has the other side."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tensmith.errors import InputError
from tensmith.graph.arithmetic import OPERATIONS
from tensmith.graph.arrays import Array
from tensmith.runtime.executor import Executor
from tensmith.runtime.memory import kernel_ready
from tensmith.runtime.program import ALIGNMENT, Bind, Cache
from tensmith.runtime.segment import TOO_LARGE
from tensmith.runtime.table import MOST_BYTES

Shape = tuple[int, ...]
Reserve = Callable[[int], Array]  # Gives that many bytes, which are zeros.
LEAST_ROOM = 64
_PLACE = np.dtype(np.int64)


class Forecast:
    """What a step will make of a program's caches, from its inputs alone."""

    def __init__(self, executor: Executor) -> None:
        main, inputs = executor.program.main, len(executor.program.inputs)
        assert main.cache_tape
        self._tape, self._caches = main.cache_tape, main.caches
        binds = (step for step in main.steps if isinstance(step, Bind) and step.slot < inputs)
        bound = {name: (b.slot, n, b.from_elements) for b in binds for n, name in enumerate(b.symbols)}
        self._sources = [bound.get(name) for name in self._tape.symbols]
        self.is_known = None not in self._sources
        self._kinds = list(dict.fromkeys(cache.shape for cache in main.caches))
        self._kind_of = [self._kinds.index(cache.shape) for cache in main.caches]
        self._lengths = list({cache.shape[cache.axis] for cache in main.caches if cache.axis is not None})
        self._changes = [cache.changes for cache in main.caches]
        numbers = dict(enumerate(self._tape.constants, len(self._tape.symbols)))
        self.overwrites = any(numbers.get(n) != 0 for n in self._changes)

    def __call__(self, arrays: Sequence[Array], shapes: Sequence[Shape]) -> tuple[list[Shape], int, list[int]]:
        """The shape of each, the greatest length, and the elements that are overwritten in each, if any may be."""
        values = [
            int(arrays[slot].flat[n]) if of_elements else shapes[slot][n]
            for slot, n, of_elements in filter(None, self._sources)
        ]
        values += self._tape.constants
        for op, operands in self._tape.operations:
            values.append(OPERATIONS[op](*[values[n] for n in operands]))
        # Inputs that do not fit may give any sizes here. The program's own guards then say what is wrong.
        kinds = [tuple([max(values[n], 0) for n in kind]) for kind in self._kinds]
        length, changes = max([0, *[values[n] for n in self._lengths]]), [values[n] for n in self._changes]
        return [kinds[n] for n in self._kind_of], length, changes if self.overwrites else []


class Storage:
    """One cache. Its growing axis has `room`, and notes of what a step overwrites follow its elements.

    Without room it only holds on to its first contents, which are not its own to change.
    """

    def __init__(self, cache: Cache, contents: Array, reserve: Reserve, room: int = 0, notes: int = 0) -> None:
        self.reserve = reserve
        self.cache, self.room, self.notes, self.array = cache, room, notes, contents
        if not room:
            return
        shape = self.roomy(contents.shape)
        size = math.prod(shape) * contents.itemsize
        start = size + -size % ALIGNMENT
        if (total := start + notes * (_PLACE.itemsize + contents.itemsize)) > MOST_BYTES:
            raise InputError(TOO_LARGE)
        memory = reserve(total)
        self.array, self._noted = memory[:size].view(contents.dtype).reshape(shape), memory[start:]
        self.contents(contents.shape)[...] = contents

    def roomy(self, shape: Shape) -> Shape:
        axis = self.cache.axis
        return shape if axis is None else (*shape[:axis], self.room, *shape[axis + 1 :])

    def contents(self, shape: Shape) -> Array:
        return self.array[tuple(map(slice, shape))]

    def disguised(self, shape: Shape) -> Array:
        """An array of that shape at the same address, for the runtime to check. Only kernels may read its elements."""
        return self.array.reshape(-1)[: math.prod(shape)].reshape(shape)

    def clear_notes(self, count: int) -> None:
        self._noted[: count * _PLACE.itemsize].view(_PLACE)[:] = -1

    def undo(self, count: int) -> None:
        places = np.asarray(self._noted[: count * _PLACE.itemsize].view(_PLACE))
        values = self._noted[places.nbytes :][: count * self.array.itemsize].view(self.array.dtype)
        self.array.reshape(-1)[places[places >= 0]] = values[places >= 0]


def make_room(
    storages: list[Storage], before: Sequence[Shape], after: Sequence[Shape], length: int, notes: int
) -> bool:
    """Gets them ready for a step, one at a time. False if it would change a size that cannot grow."""
    kinds = {(old, new, each.cache.axis): each for old, new, each in zip(before, after, storages, strict=True)}
    if any(each.roomy(old) != each.roomy(new) for (old, new, _), each in kinds.items()):
        return False
    first, last = storages[0], storages[-1]
    was_interrupted = (first.room, first.notes) != (last.room, last.notes)
    if first.room < max(length, 1) or first.notes < notes or was_interrupted:
        longest = max([length, *(old[axis] for old, _, axis in kinds if axis is not None)])
        # A power of two, with some to spare: the step after a prompt would otherwise move it all again.
        room = first.room if first.room >= max(longest, 1) else max(1 << longest.bit_length(), LEAST_ROOM)
        for n, shape in enumerate(before):
            held = storages[n]
            storages[n] = Storage(held.cache, held.contents(shape), held.reserve, room, max(notes, first.notes))
    return True


def destinations(
    caches: Sequence[Cache], inputs: Sequence[Any], out: Mapping[int, Array]
) -> tuple[dict[int, Array], bool]:
    """Of a caller's arrays for outputs, those that kernels may write into, and whether the caches are among them.

    One must share no memory with another or with an input. But the caches are made in place if each one's is its input.
    """
    if not out:
        return {}, False
    ready = {place: y for place, y in out.items() if kernel_ready(y) is y}
    in_place = bool(caches) and all(_is_one_array(inputs[c.input], ready.get(c.output)) for c in caches)
    pasts = {cache.input for cache in caches if in_place}
    arrays = [*out.items(), *((-1, x) for n, x in enumerate(inputs) if n not in pasts and isinstance(x, np.ndarray))]
    reach, owner = 0, -1
    for (start, end), place in sorted((byte_bounds(x), place) for place, x in arrays if x.size):
        if start < reach:
            ready = {n: y for n, y in ready.items() if n not in (place, owner)}
        reach, owner = max((reach, owner), (end, place))
    if in_place and any(cache.output not in ready for cache in caches):
        return destinations((), inputs, out)
    return ready, in_place


def _is_one_array(x: Any, y: Array | None) -> bool:
    return y is not None and isinstance(x, np.ndarray) and x.__array_interface__ == y.__array_interface__
