"""A stream's usual step, for a program of one segment whose caches have room.

Reading the weights has emptied the processor's caches, so each line of Python here costs several times its usual time.
Nothing is done for each cache, and whatever is unusual is left to the general way.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import itemgetter
from typing import Any

from tensmith.graph.arrays import Array
from tensmith.runtime.executor import Executor
from tensmith.runtime.in_place import Shape, Storage
from tensmith.runtime.program import ROOM, THREADS, UNDO, Bind, Segment
from tensmith.runtime.segment import BrokenAssumption, Plan


class QuickStep:
    """It holds for as long as the storages stay, once a step has given caches of one kind one shape."""

    def __init__(self, executor: Executor, segment: Segment, storages: Sequence[Storage]) -> None:
        program, main = executor.program, executor.program.main
        self._loaded, self.storages = executor.segments[id(segment)], tuple(storages)
        self._types, self._ready, self._empty = executor.array_types, executor.ready, executor.empty
        reads = {passed.slot: n for n, passed in enumerate(segment.inputs)}
        writes = {passed.slot: n for n, passed in enumerate(segment.results)}
        held = {each.cache.input: each for each in storages}
        made = {main.outputs[each.cache.output]: each for each in storages}
        self._arrays: list[Any] = [held[p.slot].array if p.slot in held else None for p in segment.inputs]
        self._arrays += [made[p.slot].array if p.slot in made else None for p in segment.results]
        others = [(slot, port) for slot, port in enumerate(program.inputs) if slot not in held]
        self._given = [(port.name, port.dtype, len(port.shape or ()), reads.get(slot)) for slot, port in others]
        outputs = zip(program.outputs, main.outputs, strict=True)
        self._results = [(port.name, writes[slot]) for port, slot in outputs if slot not in made]

        firsts = {each.cache.shape: n for n, each in reversed(list(enumerate(storages)))}
        self._kinds = [
            (n, writes[main.outputs[storages[n].cache.output]], storages[n].cache.axis) for n in firsts.values()
        ]
        self._kind_of = [list(firsts).index(each.cache.shape) for each in storages]
        # The dimensions of the other inputs and of each kind stand in a row, and the settings follow them.
        starts = list(accumulate([*(rank for _, _, rank, _ in self._given), *map(len, firsts)], initial=0))
        start = {slot: starts[n] for n, (slot, _) in enumerate(others)}
        start |= {slot: starts[len(others) + kind] for slot, kind in zip(held, self._kind_of, strict=True)}
        binds = (step for step in main.steps if isinstance(step, Bind) and step.slot in start)
        places = {name: start[bind.slot] + axis for bind in binds for axis, name in enumerate(bind.symbols)}
        self._settings = {THREADS: executor.threads, ROOM: storages[0].room, UNDO: 1}
        places |= {name: n for n, name in enumerate(self._settings, starts[-1])}
        self._symbols = itemgetter(*(places[name] for name in segment.tape.symbols), 0)
        declared = [size for _, port in others for size in port.shape or ()]
        self._fixed = [(place, size) for place, size in enumerate(declared) if isinstance(size, int)]

    def plan(self, given: Mapping[str, Any], shapes: Sequence[Shape]) -> tuple[Plan, list[Any], list[Shape]] | None:
        """With the arrays to run it on, and the caches' shapes after it."""
        if len(given) != len(self._given):
            return None
        arrays, dimensions = self._arrays.copy(), list[int]()
        for name, dtype, rank, place in self._given:
            array: Any = given.get(name)
            if type(array) not in self._types or array.dtype != dtype or array.ndim != rank:
                return None
            dimensions += array.shape
            if place is not None:
                arrays[place] = self._ready(array)
        for place, size in self._fixed:
            if dimensions[place] != size:
                return None
        for first, _, _ in self._kinds:
            dimensions += shapes[first]
        dimensions += self._settings.values()
        try:
            plan = self._loaded.new_plan(self._symbols(dimensions)[:-1])
        except BrokenAssumption:
            return None
        for _, _, _, place in self._given:
            if place is not None and arrays[place].shape != plan.inputs[place][0]:
                return None
        kinds = []
        for first, place, axis in self._kinds:
            kinds.append(shape := plan.results[place][0])
            if shape != shapes[first] if axis is None else shape[axis] > self._settings[ROOM]:
                return None
        return plan, arrays, [kinds[n] for n in self._kind_of]

    def run(self, plan: Plan, arrays: list[Any]) -> dict[str, Array]:
        """The outputs that are not caches."""
        outputs = {}
        for name, place in self._results:
            outputs[name] = arrays[len(plan.inputs) + place] = self._empty(*plan.results[place])
        plan.arena = 1 << plan.arena.bit_length()  # Or a longer cache would need a new arena at every step.
        self._loaded.run(plan, arrays)
        return outputs
