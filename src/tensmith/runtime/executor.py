"""Steps through a program: segments, the binding of symbols, and the nodes that Python runs."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensmith.errors import InputError
from tensmith.graph.arrays import Array, DType
from tensmith.runtime.host import run_host
from tensmith.runtime.linker import Library
from tensmith.runtime.pool import shared_pool
from tensmith.runtime.program import THREADS, Bind, HostCall, Program, Routine, Segment
from tensmith.runtime.segment import Engine, LoadedSegment, Plan
from tensmith.runtime.stopping import checkpoint
from tensmith.tiling.run.runner import check_untiled, tiled_calls


def kernel_ready(array: Array) -> Array:
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else np.array(array, order="C")


def _last_uses(routine: Routine) -> list[list[int]]:
    """For each step, the slots that nothing needs after it."""
    last: dict[int | None, int] = {}
    for place, step in enumerate(routine.steps):
        read = [step.slot] if isinstance(step, Bind) else step.inputs
        last.update((slot if isinstance(slot, int | None) else slot.slot, place) for slot in read)
    finished: list[list[int]] = [[] for _ in routine.steps]
    for slot, place in last.items():
        if slot is not None and slot not in routine.outputs:
            finished[place].append(slot)
    return finished


def _run_segment(loaded: LoadedSegment, plan: Plan, arrays: Sequence[Array]) -> None:
    loaded.run(plan, arrays)


class Executor:
    def __init__(self, program: Program, threads: int) -> None:
        self.program, self.threads = program, threads
        steps = list(program.main.all_steps())
        segments = [step for step in steps if isinstance(step, Segment)]
        self.segments = dict(zip(map(id, segments), self._loaded(segments), strict=True))
        bodies = (body for step in steps if isinstance(step, HostCall) for body in step.bodies.values())
        self._finished = {id(routine): _last_uses(routine) for routine in (program.main, *bodies)}
        self.tiled = tiled_calls(program, self.segments)
        # The profiler times these two.
        self.run_segment: Callable[[LoadedSegment, Plan, Sequence[Array]], None] = _run_segment
        self.run_host = run_host

    # A device does these four in its own way.

    def _loaded(self, segments: Sequence[Segment]) -> list[LoadedSegment]:
        program, most_arrays = self.program, max((len(s.inputs) + len(s.results) for s in segments), default=0)
        engine = Engine(Library(program.objects), shared_pool(program.pool), program.weights, self.threads, most_arrays)
        return [LoadedSegment(segment, engine) for segment in segments]

    def _entering(self, value: Any) -> Any:
        return kernel_ready(np.asarray(value))

    def _leaving(self, shape: tuple[int, ...], dtype: DType, offered: Any) -> Any:
        fits = offered is not None and (offered.shape, offered.dtype) == (shape, dtype)
        return offered if fits else np.empty(shape, dtype)

    def _for_python(self, call: HostCall, value: Any) -> Any:
        return value

    def run(self, arguments: Sequence[Any], symbols: dict[str, int], out: Mapping[int, Array]) -> list[Any]:
        """`symbols` collects the sizes seen. Kernels write an output straight into `out[its slot]` if that fits."""
        symbols[THREADS] = self.threads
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
        for step, finished in zip(routine.steps, self._finished[id(routine)], strict=True):
            if check_stop:
                check_stop()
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
                for slot, value in zip(
                    step.outputs, self.run_host(step, given, partial(self._run, symbols)), strict=False
                ):
                    slots[slot] = value
            for slot in finished:
                slots[slot] = None
        return [slots[slot] for slot in routine.outputs]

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
