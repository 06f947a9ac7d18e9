"""Runs a segment: works out its table of launches for the sizes at hand, and makes the one foreign call."""

import ctypes
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from tensmith.errors import InputError, quoted
from tensmith.graph.arithmetic import OPERATIONS
from tensmith.graph.arrays import Array, DType
from tensmith.runtime import call as layout
from tensmith.runtime.linker import Library
from tensmith.runtime.memory import aligned_bytes
from tensmith.runtime.pool import Pool
from tensmith.runtime.program import ALIGNMENT, UNUSUAL_DATA, Segment
from tensmith.runtime.stopping import checkpoint

# A plan is a few kilobytes and takes a fraction of a millisecond to make again.
KEPT_PLANS = 256
# Task numbers share a word in pairs. No tensor that fits in memory needs this many.
MOST_TASKS = 2**31 - 1
MOST_BYTES = 2**46
TOO_LARGE = "these inputs make a tensor too large for any memory"
# Python sees Ctrl-C only between foreign calls, so a long plan takes several. Each gives a thread about this many
# FLOPs, a tenth of a second's worth, with a byte of traffic counted as the FLOPs that take as long.
PIECE_WORK, WORK_OF_A_BYTE = 1 << 33, 8
_MOST_PARTS = 1024  # Of one launch.


class BrokenAssumption(Exception):
    """These sizes are valid, but need a program compiled for them. The argument is the node that assumed."""


def out_of_range(node: str, index: int, extent: int) -> Exception:
    if node == UNUSUAL_DATA:
        return BrokenAssumption(node)
    return InputError(f"node {quoted(node)}: index {index} is out of range for an axis of size {extent}")


Layouts = list[tuple[tuple[int, ...], DType]]


class Arithmetic:
    """Evaluates a segment's sizes, and checks its guards."""

    def __init__(self, segment: Segment) -> None:
        self._segment = segment
        self._operations = [(OPERATIONS[op], operands) for op, operands in segment.tape.operations]

    def __call__(self, symbols: tuple[int, ...]) -> tuple[list[int], Layouts, Layouts]:
        """The registers, then the shapes and types of the inputs and of the results."""
        segment = self._segment
        values = [*symbols, *segment.tape.constants]
        for operation, operands in self._operations:
            if len(operands) == 2:
                values.append(operation(values[operands[0]], values[operands[1]]))
            else:
                values.append(operation(*[values[n] for n in operands]))
        for guard in segment.guards:
            if not values[guard.register]:
                if guard.message is None:
                    raise BrokenAssumption(guard.node)
                cause = guard.message.format(*(values[n] for n in guard.shown))
                raise InputError(f"the inputs do not fit node {quoted(guard.node)}: {cause}")
        inputs, results = (
            [(tuple([values[n] for n in passed.shape]), passed.dtype) for passed in each]
            for each in (segment.inputs, segment.results)
        )
        return values, inputs, results


@dataclass(frozen=True)
class Plan:
    registers: list[int]
    table: Array
    address: ctypes.c_void_p
    arena: int
    inputs: Layouts
    results: Layouts
    pieces: tuple[Array, ...] = ()  # The same work in several tables, if there is much of it.


def _table_of(whole: Array, launches: Sequence[Array]) -> Array:
    table = np.concatenate([whole[: layout.FIRST_LAUNCH], *launches])
    table[layout.LAUNCHES] = len(launches)
    return table


class Frame:
    """What one call in flight owns."""

    def __init__(self, pool: Pool, weights: Array, arrays: int) -> None:
        self.words = (ctypes.c_int64 * (layout.BASES + layout.FIRST_ARRAY + arrays))()
        self.words[layout.CALL_POOL], self.words[layout.BASES + layout.WEIGHTS] = pool.address, weights.ctypes.data
        self.address = ctypes.c_void_p(ctypes.addressof(self.words))
        self.capacity = -1

    def borrow(self, arena: Array) -> None:
        self.capacity, self.words[layout.BASES + layout.ARENA] = len(arena), arena.ctypes.data

    def reserve(self, count: int) -> None:
        self.capacity, self.arena = -1, aligned_bytes(0)  # The old arena goes first, so that the two never add up.
        self.arena = aligned_bytes(count)
        self.capacity, self.words[layout.BASES + layout.ARENA] = count, self.arena.ctypes.data


class Engine:
    """What the segments of one program share."""

    def __init__(self, library: Library, pool: Pool, weights: Array, threads: int, most_arrays: int) -> None:
        self.library, self.pool, self.weights, self.threads = library, pool, weights, threads
        self.most_arrays = most_arrays
        self.idle: list[Frame] = []


class LoadedSegment:
    def __init__(self, segment: Segment, engine: Engine) -> None:
        self.segment, self.engine = segment, engine
        self._arithmetic = Arithmetic(segment)
        self._plans: dict[tuple[int, ...], Plan] = {}
        # A table is this template, with the registers' values put in at `_places`.
        template, places, registers = [0] * layout.FIRST_LAUNCH, list[int](), []
        self._starts = []
        outer = set(map(id, segment.launches))
        for number, launch in enumerate(segment.all_launches):
            if id(launch) in outer:
                self._starts.append(len(template))
            length = sum(layout.ARGUMENTS + len(each.arguments) for each in (launch, *launch.body))
            template += [0 if launch.body else engine.library.address(launch.function), length, number, 0]
            places += range(len(template), len(template) + 1 + len(launch.arguments))
            registers += [launch.tasks, *launch.arguments]
            template += [0] * (1 + len(launch.arguments))
        template[layout.LAUNCHES], template[layout.TABLE_THREADS] = len(segment.launches), engine.threads
        template[layout.ARRAYS] = len(segment.inputs) + len(segment.results)
        self._template, self._places = np.array(template, np.int64), np.array(places, np.intp)
        self._used, self._sources = np.unique(np.array(registers, np.intp), return_inverse=True)
        self._tasks = {launch.tasks for launch in segment.all_launches}
        self._amounts = [(launch.flops, launch.bytes) for launch in segment.launches]

    def plan(self, symbols: tuple[int, ...]) -> Plan:
        plan = self._plans.get(symbols)
        if plan is None:
            if len(self._plans) >= KEPT_PLANS:
                self._plans.clear()
            plan = self._plans[symbols] = self.new_plan(symbols)
        return plan

    def new_plan(self, symbols: tuple[int, ...]) -> Plan:
        segment = self.segment
        values, inputs, results = self._arithmetic(symbols)
        shared, own = values[segment.arena], max([values[n] for n in segment.scratch], default=0) + ALIGNMENT
        arena, numbers = shared + own * self.engine.threads, [values[n] for n in self._used.tolist()]
        if arena > MOST_BYTES or any(values[n] > MOST_TASKS for n in self._tasks):
            raise InputError(TOO_LARGE)
        table = self._template.copy()
        # An extreme step or bound, which kernels only multiply by 0, may wrap round.
        table[self._places] = np.array([n & (2**64 - 1) for n in numbers], np.uint64).view(np.int64)[self._sources]
        table[layout.TABLE_SCRATCH], table[layout.TABLE_SCRATCH_STRIDE] = shared, own
        work = [values[flops] + WORK_OF_A_BYTE * values[traffic] for flops, traffic in self._amounts]
        pieces = tuple(self._pieces(table, work)) if sum(work) > 2 * PIECE_WORK * self.engine.threads else ()
        return Plan(values, table, ctypes.c_void_p(table.ctypes.data), arena, inputs, results, pieces)

    def _launches(self, table: Array) -> list[Array]:
        return [table[start : start + table[start + layout.LENGTH]] for start in self._starts]

    def _pieces(self, table: Array, work: Sequence[int]) -> Iterable[Array]:
        """Light launches are gathered, and a heavy one is cut between its tasks, in rounds that occupy every thread."""
        threads = self.engine.threads
        most, gathered, load = PIECE_WORK * threads, list[Array](), 0
        for launch, amount in zip(self._launches(table), work, strict=True):
            tasks = int(launch[layout.TASKS])
            rounds = -(-tasks // threads)
            parts = max(1, min(amount // most, rounds, _MOST_PARTS))
            for first, end in pairwise(min(n * rounds // parts * threads, tasks) for n in range(parts + 1)):
                if load >= most:
                    yield _table_of(table, gathered)
                    gathered, load = [], 0
                gathered.append(part := launch.copy())
                part[layout.FIRST_TASK], part[layout.TASKS] = first, end - first
                load += amount // parts
        yield _table_of(table, gathered)

    def single_launches(self, plan: Plan) -> Iterable[Plan]:
        """The plan, one launch at a time."""
        for launch in self._launches(plan.table):
            table = _table_of(plan.table, [launch])
            yield replace(plan, table=table, address=ctypes.c_void_p(table.ctypes.data), pieces=())

    def run(self, plan: Plan, arrays: Sequence[Array], arena: Array | None = None) -> None:
        """`arrays` are the inputs and then the results: contiguous, aligned and as the plan describes them.

        The caller may lend an `arena`, which is used if it is large enough.
        """
        engine = self.engine
        if engine.pool.threads < engine.threads:
            engine.pool.grow(engine.threads)
        try:
            frame = engine.idle.pop()
        except IndexError:
            frame = Frame(engine.pool, engine.weights, engine.most_arrays)
        if arena is not None:
            frame.borrow(arena)
        if frame.capacity < plan.arena:
            frame.reserve(plan.arena)
        # Only the main thread handles signals. Another would just have to win the GIL back between the pieces.
        if plan.pieces and ((check_stop := checkpoint.get()) or threading.current_thread() is threading.main_thread()):
            for table in plan.pieces:
                if check_stop:
                    check_stop()
                engine.pool.run(frame.address, table.ctypes.data, tuple(arrays))
                if frame.words[layout.FAULT_CHECK]:
                    break
        else:
            engine.pool.run(frame.address, plan.address, tuple(arrays))
        if frame.words[layout.FAULT_CHECK]:
            check, value, extent, launch = frame.words[: layout.FAULT_LAUNCH + 1]
            raise out_of_range(self.segment.all_launches[launch].blamed[check - 1], value, extent)
        if arena is not None:
            frame.reserve(0)
        engine.idle.append(frame)
