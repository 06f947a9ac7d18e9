"""Runs a segment on a device: launch by launch the first time that a shape is seen, then as one captured graph."""

import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any
from weakref import WeakSet

import numpy as np

from tensmith.errors import InputError, UnsupportedError, quoted
from tensmith.runtime import call as layout
from tensmith.runtime.device.device import Device, DeviceArray
from tensmith.runtime.device.kernels import (
    FAULT_WORDS,
    NARROW_INDICES,
    POINTER_ALIGNMENT,
    CompiledKernel,
    InterpretedKernel,
    KernelSource,
    load_kernel,
    pointee,
)
from tensmith.runtime.program import ALIGNMENT, Launch, Program, Segment
from tensmith.runtime.segment import TOO_LARGE, Arithmetic, Layouts, out_of_range
from tensmith.runtime.table import MOST_BYTES

# For each segment. The one used longest ago goes first, and its graph with it.
KEPT_PLANS = 64
# Weights go up in pieces, so that the pinned buffer stays small.
UPLOAD_BYTES = 1 << 24

# A process can capture only one graph at a time.
_capturing = threading.Lock()

Call = tuple[CompiledKernel | InterpretedKernel, int, list[Any]]


@dataclass(eq=False)
class Plan:
    registers: list[int]
    inputs: Layouts
    results: Layouts
    arena: int
    launches: Sequence[int]
    alone: bool = False  # One launch, for the profiler, which must wait for it.
    calls: list[Call] | None = None
    graph: Any = None


class Engine:
    """What the segments of one program share. They take turns in its one arena."""

    def __init__(self, program: Program, device: Device) -> None:
        self.device, self.lock = device, threading.Lock()
        self.sources = {(source := KernelSource.decoded(data)).name: (source, data) for data in program.objects}
        try:
            for name in self.sources:
                self.kernel(name, wide=False).prepare()
        except Exception as error:  # Such as the lack of a C compiler, with which Triton builds its launchers.
            cause = quoted(" ".join(str(error).split())[-300:], limit=300)
            raise UnsupportedError(f"Triton cannot compile for device {quoted(device.name)}: {cause}") from error
        count = len(program.weights)
        self.weights, self.arena = device.bytes(count + ALIGNMENT), device.bytes(ALIGNMENT)
        for start in range(0, count, UPLOAD_BYTES):
            device.fill(self.weights[start : min(start + UPLOAD_BYTES, count)], program.weights[start:][:UPLOAD_BYTES])
            device.synchronize()
        self.tables: list[Any] = []
        self.bound: WeakSet[Plan] = WeakSet()  # The plans that point into the arena.
        self._stream = device.api and device.api.current_stream()

    def kernel(self, name: str, wide: bool) -> CompiledKernel | InterpretedKernel:
        return load_kernel(self.sources[name][1], wide, self.device.hardware.interpreted)

    def take_turn(self, arena: int) -> None:
        """Puts the caller's stream behind the last user of the arena, and makes that large enough."""
        if api := self.device.api:
            if api.is_current_stream_capturing():
                raise UnsupportedError("a model cannot run inside another graph's capture; it captures its own")
            if (stream := api.current_stream()) != self._stream:
                stream.wait_stream(self._stream)
                self._stream = stream
                # Otherwise the allocator could give this memory away, once it is freed, while that stream still works.
                for tensor in (self.weights, self.arena, *self.tables):
                    tensor.record_stream(stream)
        if len(self.arena) < arena + ALIGNMENT:
            for plan in self.bound:
                plan.calls = plan.graph = None
            self.arena = self.device.bytes(0)  # The old arena goes first, so that the two never add up.
            self.arena = self.device.bytes(arena + ALIGNMENT)


class LoadedSegment:
    def __init__(self, segment: Segment, engine: Engine) -> None:
        self.segment, self.engine, self._arithmetic = segment, engine, Arithmetic(segment)
        self._plans: OrderedDict[tuple[int, ...], Plan] = OrderedDict()
        # Where each array of the caller's is, counted from this table itself, which stays put.
        self._places = engine.device.upload(np.zeros(len(segment.inputs) + len(segment.results) + 1, np.int64)).tensor
        self._addresses: list[int] = []
        self._first_check = list(accumulate((len(launch.blamed) for launch in segment.launches), initial=0))
        self._faults = engine.device.upload(np.zeros((self._first_check[-1] + 1, FAULT_WORDS), np.int64))
        engine.tables += [self._places, self._faults.tensor]

    def plan(self, symbols: tuple[int, ...]) -> Plan:
        with self.engine.lock:
            if symbols not in self._plans:
                self._plans[symbols] = self.new_plan(symbols)
                if len(self._plans) > KEPT_PLANS:
                    self._plans.popitem(last=False)
            self._plans.move_to_end(symbols)
            return self._plans[symbols]

    def new_plan(self, symbols: tuple[int, ...]) -> Plan:
        values, inputs, results = self._arithmetic(symbols)
        if any(values[launch.bytes] > MOST_BYTES for launch in self.segment.launches):
            raise InputError(TOO_LARGE)
        busy = [n for n, launch in enumerate(self.segment.launches) if values[launch.tasks] > 0]
        return Plan(values, inputs, results, values[self.segment.arena], busy)

    def single_launches(self, plan: Plan) -> Iterator[Plan]:
        for number in range(len(self.segment.launches)):
            own = [number] if number in plan.launches else []
            single = replace(plan, launches=own, alone=True, graph=None)
            with self.engine.lock:
                self.engine.take_turn(plan.arena)
                single.calls = self._calls(single, self.engine.arena)
            yield single

    def _arguments(self, launch: Launch, words: list[int], arena: Any) -> list[Any]:
        """For the kernel's own parameters. A buffer is two words: which memory, and the offset in it."""
        engine, arguments, waiting = self.engine, [], iter(words)
        kinds = iter(list(engine.sources[launch.function][0].parameters.values())[3:])
        for dtype in kinds:
            word = next(waiting)
            if not dtype:  # An extreme step or bound, which kernels only multiply by 0, may wrap round.
                arguments.append((word + 2**63) % 2**64 - 2**63)
                continue
            offset = next(waiting)
            if word >= layout.FIRST_ARRAY:
                arguments += [self._places.view(pointee(dtype)), word - layout.FIRST_ARRAY]
                next(kinds)
            else:
                arguments.append((arena if word == layout.ARENA else engine.weights)[offset:].view(pointee(dtype)))
        return arguments

    def _calls(self, plan: Plan, arena: Any) -> list[Call]:
        calls, grid = [], self.engine.device.hardware.vendor.grid
        self.engine.bound.add(plan)
        for number in plan.launches:
            launch = self.segment.launches[number]
            reach, *words = (plan.registers[n] for n in launch.arguments)
            own, tasks = self._arguments(launch, words, arena), plan.registers[launch.tasks]
            largest = max(reach, tasks, *(abs(a) for a in own if isinstance(a, int)))
            kernel = self.engine.kernel(launch.function, wide=largest >= NARROW_INDICES)
            shared = [self._places, self._faults.tensor[self._first_check[number] :]]
            calls += [(kernel, min(grid, tasks - first), [first, *shared, *own]) for first in range(0, tasks, grid)]
        return calls

    def _captured(self, calls: list[Call]) -> Any:
        """Nothing is allocated during the capture, so the graph owns no memory."""
        device = self.engine.device
        graph = getattr(device.api, str(device.hardware.vendor.graph))()
        # PyTorch deals streams out of pools. One from the usual pool may be in use by another thread.
        with _capturing, device.api.stream(device.api.Stream(priority=-1)):
            graph.capture_begin(capture_error_mode="relaxed")  # Other threads, and the collector, may use the device.
            try:
                _launch(calls)
            finally:
                graph.capture_end()
        return graph

    def run(self, plan: Plan, arrays: Sequence[DeviceArray], workspace: Any = None) -> None:
        """`arrays` are the inputs and then the results: contiguous, aligned and as the plan describes them.

        A `workspace` stands in for the arena, for this call only.
        """
        engine, device = self.engine, self.engine.device
        with engine.lock:
            engine.take_turn(plan.arena if workspace is None else 0)
            if (addresses := [array.data_ptr() for array in arrays]) != self._addresses:
                distances = np.array([*addresses, 0], np.int64) - self._places.data_ptr()
                device.fill(self._places, distances // POINTER_ALIGNMENT)
                self._addresses = addresses
            if workspace is not None:
                _launch(self._calls(plan, workspace))
            elif plan.calls is None:
                # The first run loads the kernels, which cannot happen during a capture.
                _launch(calls := self._calls(plan, engine.arena))
                plan.calls = calls
            elif device.api and device.graphs and len(plan.calls) > 1:
                plan.graph = plan.graph or self._captured(plan.calls)
                plan.graph.replay()
            else:
                _launch(plan.calls)
            if plan.alone:
                device.synchronize()
            if self._first_check[-1] and (faults := device.download(self._faults))[:, 0].any():
                self._faults.tensor.zero_()
                check = int(np.flatnonzero(faults[:, 0])[0])
                node = [node for launch in self.segment.launches for node in launch.blamed][check]
                extent, index = faults[check]
                raise out_of_range(node, index, extent - 1)


def _launch(calls: Sequence[Call]) -> None:
    for kernel, tasks, arguments in calls:
        kernel.launch(tasks, arguments)
