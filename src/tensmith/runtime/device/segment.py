"""Runs a segment on a device: fills its table, and then launches its kernels or replays a graph of them."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tensmith.errors import TensmithError, UnsupportedError, quoted
from tensmith.graph.arrays import Array
from tensmith.runtime.device.arithmetic import CompiledArithmetic
from tensmith.runtime.device.compiled import CompiledKernel, load_all
from tensmith.runtime.device.device import Device, DeviceArray
from tensmith.runtime.device.graphs import Graphs
from tensmith.runtime.device.interpreted import InterpretedKernel
from tensmith.runtime.device.kernels import FAULT_WORDS, KernelSource
from tensmith.runtime.device.table import IDLE, WIDE, Rows, Table
from tensmith.runtime.program import ALIGNMENT, Program, Segment
from tensmith.runtime.segment import Layouts, out_of_range

# For each segment. The one used longest ago goes first.
KEPT_PLANS = 64
# Weights go up in pieces, so that the pinned buffer stays small.
UPLOAD_BYTES = 1 << 24
KEPT_KERNELS = 4096

Kernel = CompiledKernel | InterpretedKernel
# A kernel, its blocks, which piece of the whole grid they are, and its row of the table.
Call = tuple[Kernel, int, int, Any]


@dataclass(eq=False)
class Plan:
    symbols: tuple[int, ...]
    registers: list[int]
    inputs: Layouts
    results: Layouts
    arena: int
    rows: Rows
    alone: Callable[[], None] | None = None  # One launch, for the profiler, which must wait for it.


@lru_cache(KEPT_KERNELS)
def _kernel(encoded: bytes, wide: bool, place: str | None) -> Kernel:
    """Each place, which names a device, has kernels of its own. None is the interpreter."""
    return (CompiledKernel if place else InterpretedKernel)(KernelSource.decoded(encoded), wide)


class Engine:
    """What the segments of one program share. They take turns in its one arena."""

    def __init__(self, program: Program, device: Device) -> None:
        self.device, self.lock = device, threading.Lock()
        self._encoded = {KernelSource.decoded(data).name: data for data in program.objects}
        self.sources = {name: KernelSource.decoded(data) for name, data in self._encoded.items()}
        self._loaded: dict[tuple[str, bool], Kernel] = {}
        self.kernels([(name, False) for name in self.sources])
        count = len(program.weights)
        self.weights, self.arena = device.bytes(count + ALIGNMENT), device.bytes(ALIGNMENT)
        for start in range(0, count, UPLOAD_BYTES):
            device.fill(self.weights[start : min(start + UPLOAD_BYTES, count)], program.weights[start:][:UPLOAD_BYTES])
            device.synchronize()
        self.tables: list[Any] = []
        self._stream = device.api and device.api.current_stream()

    def kernels(self, wanted: Sequence[tuple[str, bool]]) -> list[Kernel]:
        """Ready to launch, by their names and whether they are wide."""
        device, missing = self.device, [key for key in dict.fromkeys(wanted) if key not in self._loaded]
        place = None if device.hardware.interpreted else str(device.place)
        try:
            made = {(name, wide): _kernel(self._encoded[name], wide, place) for name, wide in missing}
            if compiled := [kernel for kernel in made.values() if isinstance(kernel, CompiledKernel)]:
                load_all(compiled, device.active)
        except TensmithError:
            raise
        except Exception as error:  # Such as the lack of a C compiler, with which Triton builds its launcher.
            cause = quoted(" ".join(str(error).split())[-300:], limit=300)
            raise UnsupportedError(f"Triton cannot compile for device {quoted(device.name)}: {cause}") from error
        self._loaded |= made
        return [self._loaded[key] for key in wanted]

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
        if self.arena.numel() < arena + ALIGNMENT:
            self.arena = self.device.bytes(0)  # The old arena goes first, so that the two never add up.
            self.arena = self.device.bytes(arena + ALIGNMENT)


class LoadedSegment:
    def __init__(self, segment: Segment, engine: Engine) -> None:
        self.segment, self.engine, self._arithmetic = segment, engine, CompiledArithmetic(segment)
        device, self._table = engine.device, Table(segment, engine.sources)
        self._plans: OrderedDict[tuple[int, ...], Plan] = OrderedDict()
        self._words = device.empty((self._table.length,), np.dtype(np.int64)).tensor
        self._rows = [self._words[start:] for start in self._table.starts]
        self._filled_for: tuple[Rows, int, list[int]] | None = None
        self._faults = device.upload(np.zeros((self._table.checks + 1, FAULT_WORDS), np.int64))
        engine.tables += [self._words, self._faults.tensor]
        self.graphs = Graphs(segment, device) if device.api and device.graphs and len(self._rows) > 1 else None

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
        return Plan(symbols, values, inputs, results, values[self.segment.arena], self._table.rows(values))

    def single_launches(self, plan: Plan) -> Iterator[Plan]:
        numbers = np.arange(len(self.segment.launches))
        for number in numbers:
            with self.engine.lock:
                self.engine.take_turn(plan.arena)
                launch = self._launcher(plan.rows.forms, plan.rows.tasks * (numbers == number))
            yield replace(plan, alone=launch)

    def _launcher(self, forms: bytes, grids: Array) -> Callable[[], None]:
        most, launches = self.engine.device.hardware.vendor.grid, self.segment.launches
        busy = [(n, blocks) for n, blocks in enumerate(grids.tolist()) if blocks > 0]
        kernels = self.engine.kernels([(launches[n].function, forms[n] == WIDE) for n, _ in busy])
        calls = [
            (kernel, min(most, blocks - first), piece, self._rows[n])
            for kernel, (n, blocks) in zip(kernels, busy, strict=True)
            for piece, first in enumerate(range(0, blocks, most))
        ]
        return partial(_launch, calls)

    def run(self, plan: Plan, arrays: Sequence[DeviceArray], workspace: Any = None) -> None:
        """`arrays` are the inputs and then the results: contiguous, aligned and as the plan describes them.

        A `workspace` stands in for the arena, for this call only.
        """
        engine, device, rows = self.engine, self.engine.device, plan.rows
        busy = len(rows.forms) - rows.forms.count(IDLE)
        with engine.lock:
            engine.take_turn(plan.arena if workspace is None else 0)
            arena = (engine.arena if workspace is None else workspace).data_ptr()
            addresses = [array.data_ptr() for array in arrays]
            if busy and (rows, arena, addresses) != self._filled_for:
                self._filled_for = None
                words = self._table.filled(rows, arena, engine.weights.data_ptr(), addresses, self._faults.data_ptr())
                device.fill(self._words, words)
                self._filled_for = rows, arena, addresses
            graphs = self.graphs if workspace is None and busy > 1 else None
            if plan.alone:
                plan.alone()
                device.synchronize()
            elif graphs and (graph := graphs.graph_for(plan.symbols, rows, self._launcher)):
                graph.replay()
            else:
                self._launcher(rows.forms, rows.tasks)()
            if self._table.checks and (faults := device.download(self._faults))[:, 0].any():
                self._faults.tensor.zero_()
                check = int(np.flatnonzero(faults[:, 0])[0])
                node = [node for launch in self.segment.launches for node in launch.blamed][check]
                extent, index = faults[check]
                raise out_of_range(node, index, extent - 1)


def _launch(calls: Sequence[Call]) -> None:
    for kernel, blocks, piece, row in calls:
        kernel.launch(blocks, piece, row)
