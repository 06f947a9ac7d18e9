"""Steps through a program: scripts, segments, the binding of symbols, and the nodes that Python runs."""

import copy
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tensmith.errors import InputError
from tensmith.graph.arrays import Array, DType
from tensmith.runtime.host import run_host
from tensmith.runtime.linker import Library
from tensmith.runtime.memory import kernel_ready
from tensmith.runtime.pool import shared_pool
from tensmith.runtime.program import (
    APART,
    THREADS,
    Bind,
    HostCall,
    Program,
    Routine,
    Script,
    Segment,
    Step,
    slots_of,
    within,
)
from tensmith.runtime.script import LoadedScript
from tensmith.runtime.segment import Engine, LoadedSegment, Plan
from tensmith.runtime.stopping import checkpoint
from tensmith.tiling.run.runner import check_untiled, tiled_calls

# Fallbacks whose results are never their arguments or views of them, and would take long to copy.
_MAKE_ANEW = ("ZipMap", "Gather", "LabelEncoder", "OneHotEncoder", "TfIdfVectorizer")


@dataclass(frozen=True)
class _Part:
    """One step, or all those of a script. Each comes with the slots that nothing needs after it."""

    steps: list[tuple[Step, list[int]]]
    script: Script | None = None


def _parts(routine: Routine) -> Iterator[_Part]:
    last = {slot: place for place, step in enumerate(routine.steps) for slot in slots_of(step)[0]}
    steps: list[tuple[Step, list[int]]] = [(step, []) for step in routine.steps]
    for slot in last.keys() - routine.outputs:
        steps[last[slot]][1].append(slot)
    scripts, place = {script.first: script for script in routine.scripts}, 0
    while place < len(steps):
        script = scripts.get(place)
        yield _Part(steps[place : (place := script.end if script else place + 1)], script)


def _copied(value: Any) -> Any:
    return np.array(value, order="C") if isinstance(value, np.ndarray | np.generic) else copy.deepcopy(value)


def _run_segment(loaded: LoadedSegment, plan: Plan, arrays: Sequence[Array]) -> None:
    loaded.run(plan, arrays)


class Executor:
    # For the quick ways through a call: what they take as arrays, and how they get one ready or make one.
    array_types: tuple[type, ...] = (np.ndarray,)
    ready: Callable[[Any], Any] = staticmethod(kernel_ready)
    empty: Callable[..., Any] = staticmethod(np.empty)

    def __init__(self, program: Program, threads: int) -> None:
        self.program, self.threads = program, threads
        steps = list(program.main.all_steps())
        segments = [step for step in steps if isinstance(step, Segment)]
        self.segments = dict(zip(map(id, segments), self._loaded(segments), strict=True))
        routines = [program.main, *(body for s in steps if isinstance(s, HostCall) for body in s.bodies.values())]
        self._parts = {id(routine): list(_parts(routine)) for routine in routines}
        self.scripts = {id(script): self._script(script, each) for each in routines for script in each.scripts}
        self.tiled = tiled_calls(program, self.segments)
        self._unshared = self._outputs_of_their_own()
        # The profiler times these two, and Python then runs the steps of scripts too.
        self.run_segment: Callable[[LoadedSegment, Plan, Sequence[Array]], None] = _run_segment
        self.run_host = run_host

    def _outputs_of_their_own(self) -> list[bool]:
        main = self.program.main
        fresh = {result.slot for step in main.steps if isinstance(step, Segment) for result in step.results}
        fresh.update(slot for script in main.scripts for slot in script.outputs)
        for call in (step for step in main.steps if isinstance(step, HostCall)):
            fresh.update(call.outputs if id(call) in self.tiled or call.attrs.get("op") in _MAKE_ANEW else ())
        uses = Counter(main.outputs)
        return [slot in fresh and uses[slot] == 1 for slot in main.outputs]

    def handed_over(self, values: Sequence[Any], staying: Container[str] = ()) -> dict[str, Any]:
        """The outputs by name, sharing no memory with the inputs, the program or each other, unless `staying`."""
        each = zip(self.program.outputs, values, self._unshared, strict=True)
        return {port.name: value if own or port.name in staying else _copied(value) for port, value, own in each}

    def _script(self, script: Script, routine: Routine) -> LoadedScript:
        steps = within(routine.steps[script.first : script.end])
        loaded = [self.segments[id(step)] for step in steps if isinstance(step, Segment)]
        return LoadedScript(script, loaded, self._engine, self.program.memory_limit)

    def _leaving(self, shape: tuple[int, ...], dtype: DType, offered: Any) -> Any:
        fits = offered is not None and (offered.shape, offered.dtype) == (shape, dtype)
        return offered if fits else self.empty(shape, dtype)

    # A device does these three in its own way.

    def _loaded(self, segments: Sequence[Segment]) -> list[LoadedSegment]:
        program, most_arrays = self.program, max((len(s.inputs) + len(s.results) for s in segments), default=0)
        library, pool = Library(program.objects), shared_pool(program.pool)
        self._engine = Engine(library, pool, program.weights, self.threads, most_arrays)
        return [LoadedSegment(segment, self._engine) for segment in segments]

    def _entering(self, value: Any) -> Any:
        return kernel_ready(np.asarray(value))

    def _for_python(self, call: HostCall, value: Any) -> Any:
        return value

    def run(self, arguments: Sequence[Any], symbols: dict[str, int], out: Mapping[int, Array]) -> list[Any]:
        """`symbols` collects the sizes seen. Kernels write an output straight into `out[its slot]` if that fits."""
        symbols.update({**APART, **symbols, THREADS: self.threads})
        return self._run(symbols, self.program.main, arguments, out)

    def _run(
        self,
        symbols: dict[str, int],
        routine: Routine,
        arguments: Sequence[Any],
        out: Mapping[int, Array] | None = None,
    ) -> list[Any]:
        if check_stop := checkpoint.get():  # A loop's body may have no steps.
            check_stop()
        slots = [*arguments, *[None] * (routine.slots - len(arguments))]
        for slot, array in routine.constants.items():
            slots[slot] = array
        for part in self._parts[id(routine)]:
            if check_stop:
                check_stop()
            script = self.scripts.get(id(part.script)) if self.run_segment is _run_segment else None
            done = script is not None and script.run(slots, symbols, out)
            for step, finished in part.steps:
                if not done:
                    self._step(step, slots, symbols, out)
                for slot in finished:
                    slots[slot] = None
            if part.script and not done:  # Its outputs count as fresh arrays.
                for slot in part.script.outputs:
                    if not out or slots[slot] is not out.get(slot):
                        slots[slot] = np.array(slots[slot], order="C")
        return [slots[slot] for slot in routine.outputs]

    def _step(self, step: Step, slots: list[Any], symbols: dict[str, int], out: Mapping[int, Array] | None) -> None:
        if isinstance(step, Segment):
            self._segment(self.segments[id(step)], slots, symbols, out)
        elif id(step) in self.tiled:
            self.tiled[id(step)].run(slots, symbols, out or {})
        elif isinstance(step, Bind):
            bound: Any = slots[step.slot]
            shape = np.shape(bound)
            numbers = np.asarray(bound).ravel().tolist() if step.from_elements else shape
            if len(numbers) != len(step.symbols):
                raise InputError(f"a value has shape {shape}, which is not what the model declares for it")
            symbols.update((name, int(n)) for name, n in zip(step.symbols, numbers, strict=True) if name)
        else:
            given = [None if slot is None else self._for_python(step, slots[slot]) for slot in step.inputs]
            for slot, value in zip(step.outputs, self.run_host(step, given, partial(self._run, symbols)), strict=False):
                slots[slot] = value

    def _segment(
        self, loaded: LoadedSegment, slots: list[Any], symbols: dict[str, int], out: Mapping[int, Array] | None
    ) -> None:
        segment = loaded.segment
        plan = loaded.plan(tuple([symbols[name] for name in segment.tape.symbols]))
        if self.program.memory_limit:
            check_untiled(self.program.memory_limit, loaded, plan)
        arrays = []
        for passed, (shape, dtype) in zip(segment.inputs, plan.inputs, strict=True):
            array = self._entering(slots[passed.slot])
            if array.shape != shape or array.dtype != dtype:
                raise InputError(f"a value is {array.dtype} {array.shape} where the model declares {dtype} {shape}")
            arrays.append(array)
        for passed, (shape, dtype) in zip(segment.results, plan.results, strict=True):
            slots[passed.slot] = self._leaving(shape, dtype, out.get(passed.slot) if out else None)
            arrays.append(slots[passed.slot])
        self.run_segment(loaded, plan, arrays)
