"""Runs a segment: works out its table of launches for the sizes at hand, and makes the one foreign call."""

import ctypes
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from tensmith.errors import InputError, quoted
from tensmith.graph.arithmetic import OPERATIONS
from tensmith.graph.arrays import Array, DType
from tensmith.runtime import call as layout
from tensmith.runtime.linker import Library
from tensmith.runtime.memory import aligned_bytes, words_of
from tensmith.runtime.pool import Pool
from tensmith.runtime.program import ALIGNMENT, UNUSUAL_DATA, Planner, Segment
from tensmith.runtime.stopping import checkpoint
from tensmith.runtime.table import MOST_BYTES, MOST_TASKS, WORK_OF_A_BYTE, launch_starts, table_words

# A plan is a few kilobytes and takes microseconds to make again.
KEPT_PLANS = 256
TOO_LARGE = "these inputs make a tensor too large for any memory"
# Python sees Ctrl-C only between foreign calls, so a long plan takes several. Each gives a thread about this many
# FLOPs, a tenth of a second's worth.
PIECE_WORK = 1 << 33
_MOST_PARTS = 1024  # Of one launch.


class BrokenAssumption(Exception):
    """These sizes are valid, but need a program compiled for them. The argument is the node that assumed."""


def out_of_range(node: str, index: int, extent: int) -> Exception:
    if node == UNUSUAL_DATA:
        return BrokenAssumption(node)
    return InputError(f"node {quoted(node)}: index {index} is out of range for an axis of size {extent}")


def heavy_work(threads: int) -> int:
    """A plan with more work than this is run in pieces."""
    return 2 * PIECE_WORK * threads


Layouts = list[tuple[tuple[int, ...], DType]]


class Arithmetic:
    """Evaluates a segment's sizes, and checks its guards, in Python."""

    def __init__(self, segment: Segment) -> None:
        self._segment = segment

    @cached_property
    def _operations(self) -> list[tuple[Callable[..., int], tuple[int, ...]]]:
        return [(OPERATIONS[op], operands) for op, operands in self._segment.tape.operations]

    def registers(self, symbols: tuple[int, ...]) -> list[int]:
        values = [*symbols, *self._segment.tape.constants]
        for operation, operands in self._operations:
            if len(operands) == 2:
                values.append(operation(values[operands[0]], values[operands[1]]))
            else:
                values.append(operation(*[values[n] for n in operands]))
        return values

    def __call__(self, symbols: tuple[int, ...]) -> tuple[list[int], Layouts, Layouts]:
        """The registers, then the shapes and types of the inputs and of the results."""
        segment, values = self._segment, self.registers(symbols)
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


@dataclass
class Plan:
    arithmetic: Arithmetic
    symbols: tuple[int, ...]
    table: Array
    address: ctypes.c_void_p
    arena: int
    inputs: Layouts
    results: Layouts
    pieces: tuple[Array, ...] = ()  # The same work in several tables, if there is much of it.

    @cached_property
    def registers(self) -> list[int]:
        """Worked out again in Python, for reports."""
        return self.arithmetic(self.symbols)[0]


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

    def frame(self) -> Frame:
        """For one call, which puts it back among the `idle`."""
        if self.pool.threads < self.threads:
            self.pool.grow(self.threads)
        try:
            return self.idle.pop()
        except IndexError:
            return Frame(self.pool, self.weights, self.most_arrays)


class _LoadedPlanner:
    def __init__(self, planner: Planner, loaded: "LoadedSegment") -> None:
        segment = loaded.segment
        self._planner, self._guards, self._engine = planner, segment.guards, loaded.engine
        self._initial = np.frombuffer(planner.memory, np.int64).copy()
        self._initial[planner.given] = loaded.engine.threads
        loaded.link(self._initial[planner.table :])
        self._idle: list[tuple[Array, memoryview, ctypes.c_void_p]] = []
        self._table = slice(planner.table, planner.table + launch_starts(segment)[-1])
        ends = list(accumulate(map(len, segment.shapes), initial=2))
        self._found = slice(planner.found, planner.found + ends[-1])
        # Many arrays of a model have one layout, such as those of a decoder's cache.
        spans = dict(zip(segment.shapes, pairwise(ends), strict=True))
        numbers: dict[tuple[int, int, DType], int] = {}
        self._inputs, self._results = (
            [numbers.setdefault((*spans[passed.shape], passed.dtype), len(numbers)) for passed in each]
            for each in (segment.inputs, segment.results)
        )
        self._layouts, self._give = list(numbers), struct.Struct(f"{len(segment.tape.symbols)}q").pack_into

    def __call__(self, symbols: tuple[int, ...]) -> tuple[Array, int, int, Layouts, Layouts] | None:
        """The table, the bytes of the arena, the work, the inputs and the results. None leaves them to Python."""
        try:
            memory, words, address = state = self._idle.pop()
        except IndexError:
            memory = aligned_bytes(self._initial.nbytes).view(np.int64)
            memory[:] = self._initial
            memory, words, address = state = memory, words_of(memory), ctypes.c_void_p(memory.ctypes.data)
        try:
            self._give(words, 8 * (self._planner.given + 1), *symbols)
        except struct.error:
            return None
        words[layout.PLACE] = 0
        self._engine.pool.interpret(address, self._planner.code, None)
        why, table, found = words[layout.STOPPED], memory[self._table].copy(), words[self._found].tolist()
        self._idle.append(state)
        if why >= 0 and self._guards[why].message is None:
            raise BrokenAssumption(self._guards[why].node)
        if why != layout.FINISHED:
            return None
        layouts = [(tuple(found[start:end]), dtype) for start, end, dtype in self._layouts]
        return table, found[0], found[1], [layouts[n] for n in self._inputs], [layouts[n] for n in self._results]


class LoadedSegment:
    def __init__(self, segment: Segment, engine: Engine) -> None:
        self.segment, self.engine = segment, engine
        self._plans: dict[tuple[int, ...], Plan] = {}
        self._arithmetic = Arithmetic(segment)
        starts = zip(launch_starts(segment), segment.all_launches, strict=False)
        functions = {start + layout.FUNCTION: launch.function for start, launch in starts if not launch.body}
        addresses = {name: engine.library.address(name) for name in set(functions.values())}
        self._places = np.array(list(functions), np.intp)
        self._functions = np.array([addresses[name] for name in functions.values()], np.int64)
        self._planner = segment.planner and _LoadedPlanner(segment.planner, self)

    def link(self, table: Array) -> None:
        table[self._places] = self._functions

    def fault(self, call: Sequence[int]) -> Exception:
        check, value, extent, launch = call[: layout.FAULT_LAUNCH + 1]
        return out_of_range(self.segment.all_launches[launch].blamed[check - 1], value, extent)

    def plan(self, symbols: tuple[int, ...]) -> Plan:
        plan = self._plans.get(symbols)
        if plan is None:
            if len(self._plans) >= KEPT_PLANS:
                self._plans.clear()
            plan = self._plans[symbols] = self.new_plan(symbols)
        return plan

    def new_plan(self, symbols: tuple[int, ...]) -> Plan:
        found = self._planner and self._planner(symbols)
        table, arena, work, inputs, results = found or self._planned_in_python(symbols)
        plan = Plan(self._arithmetic, symbols, table, ctypes.c_void_p(table.ctypes.data), arena, inputs, results)
        if work > heavy_work(self.engine.threads):
            plan.pieces = tuple(self._pieces(table, self._work(plan.registers)))
        return plan

    def _planned_in_python(self, symbols: tuple[int, ...]) -> tuple[Array, int, int, Layouts, Layouts]:
        """For a segment that has no planner, for errors, and for numbers too large for a planner."""
        segment, threads = self.segment, self.engine.threads
        values, inputs, results = self._arithmetic(symbols)
        own = max([values[n] for n in segment.scratch], default=0) + ALIGNMENT
        arena = values[segment.arena] + own * threads
        if arena > MOST_BYTES or any(values[launch.tasks] > MOST_TASKS for launch in segment.all_launches):
            raise InputError(TOO_LARGE)
        # An extreme step or bound, which kernels only multiply by 0, may wrap round.
        table = np.array([n % 2**64 for n in table_words(segment, values, threads, own)], np.uint64).view(np.int64)
        self.link(table)
        return table, arena, sum(self._work(values)), inputs, results

    def _work(self, values: Sequence[int]) -> list[int]:
        return [values[launch.flops] + WORK_OF_A_BYTE * values[launch.bytes] for launch in self.segment.launches]

    def _launches(self, table: Array) -> Iterable[Array]:
        start = layout.FIRST_LAUNCH
        for _ in self.segment.launches:
            yield table[start : (start := start + table[start + layout.LENGTH])]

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
        frame = engine.frame()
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
            raise self.fault(frame.words[:])
        if arena is not None:
            frame.reserve(0)
        engine.idle.append(frame)
