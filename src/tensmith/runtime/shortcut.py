"""The quick way through a call, for plain arrays and a program that is one script, or one segment and some fallbacks.

It raises no error about the feeds: whatever is unusual in them is left to the general way.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from tensmith.graph.arrays import Array
from tensmith.runtime.executor import Executor
from tensmith.runtime.host import run_fallback
from tensmith.runtime.program import APART, THREADS, Bind, HostCall, Program, Segment
from tensmith.runtime.segment import KEPT_PLANS, BrokenAssumption, Plan

Shapes = tuple[tuple[int, ...], ...]


class Shortcut(ABC):
    segment: Segment | None = None  # If the program is just that.

    def __init__(self, executor: Executor, ranks: Mapping[int, int]) -> None:
        """`ranks` are those at which the program reads its inputs. One that is built from a graph declares none."""
        ports = executor.program.inputs
        shapes = [(None,) * ranks.get(n, 0) if port.shape is None else port.shape for n, port in enumerate(ports)]
        self.executor, self._inputs = executor, [(port.name, port.dtype) for port in ports]
        self._ranks = list(map(len, shapes))
        declared = chain.from_iterable(shapes)
        fixed = {place: n for place, n in enumerate(declared) if isinstance(n, int)}
        self._fixed_places, self._fixed = list(fixed), list(fixed.values())
        self._unfit: set[Shapes] = set()  # Those that have needed another program.

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Array] | None:
        if type(feeds) is not dict or len(feeds) != len(self._inputs):
            return None
        given, shapes, types, ready = [], [], self.executor.array_types, self.executor.ready
        for name, dtype in self._inputs:
            array: Any = feeds.get(name)
            if type(array) not in types or array.dtype != dtype:
                return None
            given.append(ready(array))
            shapes.append(array.shape)
        try:
            return self._run(given, key := tuple(shapes))
        except BrokenAssumption:
            if len(self._unfit) >= KEPT_PLANS:
                self._unfit.clear()
            self._unfit.add(key)
            return None

    def _dimensions(self, shapes: Shapes) -> list[int] | None:
        """Those of all the inputs in a row, if they are as the model declares and worth trying."""
        if self._unfit and shapes in self._unfit:
            return None
        found = list(chain.from_iterable(shapes))
        fits = list(map(len, shapes)) == self._ranks and [found[n] for n in self._fixed_places] == self._fixed
        return found if fits else None

    @abstractmethod
    def _run(self, given: list[Array], shapes: Shapes) -> dict[str, Array] | None: ...


class _OfSegment(Shortcut):
    """Shapes that have been seen before go straight to the foreign call."""

    def __init__(self, executor: Executor, segment: Segment) -> None:
        binds = [step for step in executor.program.main.steps if isinstance(step, Bind)]
        ranks = {b.slot: len(b.symbols) for b in binds} | {passed.slot: len(passed.shape) for passed in segment.inputs}
        super().__init__(executor, ranks)
        program, self._loaded = executor.program, executor.segments[id(segment)]
        self.segment: Segment | None = segment
        self._read = [passed.slot for passed in segment.inputs]
        places = {passed.slot: n for n, passed in enumerate(segment.results, len(segment.inputs))}
        self._outputs = [(name, places[slot]) for name, slot in self._wanted(program, segment)]
        axes = {name: sum(self._ranks[: b.slot]) + axis for b in binds for axis, name in enumerate(b.symbols)}
        axes |= {name: n for n, name in enumerate((THREADS, *APART), sum(self._ranks))}
        self._symbols = [axes[name] for name in segment.tape.symbols]
        self._plans: dict[Shapes, Plan] = {}

    def _wanted(self, program: Program, segment: Segment) -> Iterable[tuple[Any, int]]:
        """What to call each result that is given out, and its slot."""
        return zip((port.name for port in program.outputs), program.main.outputs, strict=True)

    def _plan(self, shapes: Shapes) -> Plan | None:
        if (dimensions := self._dimensions(shapes)) is None:
            return None
        dimensions += [self.executor.threads, *APART.values()]
        plan = self._loaded.new_plan(tuple([dimensions[n] for n in self._symbols]))
        if [shapes[slot] for slot in self._read] != [shape for shape, _ in plan.inputs]:
            return None
        if len(self._plans) >= KEPT_PLANS:
            self._plans.clear()
        self._plans[shapes] = plan
        return plan

    def _run(self, given: list[Array], shapes: Shapes) -> dict[str, Array] | None:
        if (plan := self._plans.get(shapes) or self._plan(shapes)) is None:
            return None
        arrays = [given[slot] for slot in self._read]
        for shape, dtype in plan.results:
            arrays.append(self.executor.empty(shape, dtype))
        self._loaded.run(plan, arrays)
        return {name: arrays[place] for name, place in self._outputs}


class _OfSegmentAndFallbacks(_OfSegment):
    """A classifier usually ends in the naming of its classes, which Python does."""

    def __init__(self, executor: Executor, segment: Segment, calls: Sequence[HostCall]) -> None:
        super().__init__(executor, segment)
        self.segment, self._calls, self._main = None, calls, executor.program.main

    def _wanted(self, program: Program, segment: Segment) -> Iterable[tuple[Any, int]]:
        return [(passed.slot, passed.slot) for passed in segment.results]

    def _run(self, given: list[Array], shapes: Shapes) -> dict[str, Array] | None:
        slots: dict[Any, Any] | None = super()._run(given, shapes)
        if slots is None:
            return None
        slots.update(enumerate(given))
        slots.update(self._main.constants)
        for call in self._calls:
            slots.update(zip(call.outputs, run_fallback(call, list(map(slots.get, call.inputs))), strict=False))
        return self.executor.handed_over([slots[slot] for slot in self._main.outputs])


class _OfScript(Shortcut):
    def __init__(self, executor: Executor) -> None:
        main = executor.program.main
        super().__init__(executor, {slot: rank for slot, _, rank in main.scripts[0].inputs})
        self._script, self._spare = executor.scripts[id(main.scripts[0])], [None] * (main.slots - len(self._inputs))
        self._outputs = [(port.name, slot) for port, slot in zip(executor.program.outputs, main.outputs, strict=True)]

    def _run(self, given: list[Array], shapes: Shapes) -> dict[str, Array] | None:
        slots: list[Any] = [*given, *self._spare]
        if self._dimensions(shapes) is None or not self._script.run(
            slots, {**APART, THREADS: self.executor.threads}, None
        ):
            return None
        return {name: slots[slot] for name, slot in self._outputs}


def shortcut_of(executor: Executor) -> Shortcut | None:
    program, main = executor.program, executor.program.main
    if program.blended_tiles or program.memory_limit or any(port.dtype is None for port in program.inputs):
        return None
    if [(script.first, script.end) for script in main.scripts] == [(0, len(main.steps))]:
        return _OfScript(executor) if sorted(main.outputs) == sorted(main.scripts[0].outputs) else None
    steps = [step for step in main.steps if not isinstance(step, Bind) or step.from_elements]
    calls = [step for step in steps if isinstance(step, HostCall) and step.op == "Fallback"]
    if len(steps) != 1 + len(calls) or not isinstance(segment := steps[0], Segment):
        return None
    if calls:
        return _OfSegmentAndFallbacks(executor, segment, calls)
    each_its_own = sorted(main.outputs) == sorted(passed.slot for passed in segment.results)
    return _OfSegment(executor, segment) if each_its_own else None
