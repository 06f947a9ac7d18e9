"""Writes a run of steps as one script: segments, the binding of symbols, If, Loop and Scan.

Each does what `runtime/executor.py` and `runtime/host.py` do. Where those would raise an error, other than for a
guard or an index, the script gives up, and they run the steps again and raise it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tensmith.backends.assembly import Kind
from tensmith.backends.cpu.script.sizes import write_sizes
from tensmith.backends.cpu.script.tensors import Tensor, Tensors
from tensmith.backends.cpu.script.writer import Cell, NotScriptable, Number, Writer
from tensmith.graph.arrays import Array
from tensmith.runtime import call as layout
from tensmith.runtime.program import (
    THREADS,
    Bind,
    Guard,
    HostCall,
    Routine,
    Script,
    Segment,
    Step,
    Stop,
    slots_of,
    within,
)

# A launch, or a turn of a loop, takes about as long as this many FLOPs, however little it does.
_OVERHEAD = 4096
_COPYING = 64  # And so does copying one element, at worst.

Kinds = Mapping[int, Sequence[Kind | None]]  # Of each slot, by the `id` of the routine.


@dataclass
class Frame:
    """A routine while its steps are written. It holds a reference to each tensor that is `owned`."""

    routine: Routine
    tensors: dict[int, Tensor]
    exports: dict[int, int]  # The slots that leave the script, with their numbers among its arrays.
    owned: list[Tensor]


def script_of(routine: Routine, first: int, end: int, kinds: Kinds) -> Script:
    steps = routine.steps[first:end]
    made = dict.fromkeys(slot for step in steps for slot in slots_of(step)[1])
    read = dict.fromkeys(slot for step in steps for slot in slots_of(step)[0])
    later = {*routine.outputs, *(slot for step in routine.steps[end:] for slot in slots_of(step)[0])}
    inputs = [slot for slot in read if slot not in made and slot not in routine.constants]
    exports = {slot: n for n, slot in enumerate((slot for slot in made if slot in later), len(inputs))}

    s = Scripting(steps, kinds)
    given = {slot: s.t.given(n, s.kind(routine, slot)) for n, slot in enumerate(inputs)}
    frame = Frame(routine, given, exports, [])
    s.steps(frame, steps, exports.keys())
    s.t.exported([frame.tensors[slot] for slot in exports], list(exports.values()))
    s.t.release(frame.owned)
    return Script(
        *s.w.finish(),
        first,
        end,
        tuple((slot, given[slot].dtype, len(given[slot].shape)) for slot in inputs),
        tuple(exports),
        tuple(s.needed.items()),
        tuple((name, s.symbols[name].word) for name in s.bound),
        end < len(routine.steps),
        tuple(s.constants),
        tuple(s.tables),
        tuple(s.t.stops),
    )


class Scripting:
    def __init__(self, steps: Sequence[Step], kinds: Kinds) -> None:
        every = list(within(steps))
        segments = [step for step in every if isinstance(step, Segment)]
        self.w = w = Writer(max((len(s.inputs) + len(s.results) for s in segments), default=0))
        self.t, self._kinds = Tensors(w), kinds
        self._numbers = {id(segment): number for number, segment in enumerate(segments)}
        self.tables = [0] * len(segments)
        self.constants: list[tuple[int, Array]] = []
        self.bound = dict.fromkeys(name for step in every if isinstance(step, Bind) for name in step.symbols if name)
        used = (THREADS, *(name for segment in segments for name in segment.tape.symbols))
        self.needed = {name: w.cell().word for name in dict.fromkeys(used) if name not in self.bound}
        self.symbols = {name: w.result("get", word) for name, word in self.needed.items()}
        self.symbols |= {name: w.variable(layout.UNBOUND) for name in self.bound}

    def kind(self, routine: Routine, slot: int) -> Kind:
        if (kind := self._kinds[id(routine)][slot]) is None:
            raise NotScriptable
        return kind

    def broken(self, guard: Guard, shown: Sequence[Number], refused: int) -> int:
        """The stop for a guard that fails. `refused` leaves the wording to Python."""
        return refused if guard.message is not None else self.t.stop(Stop("assumption", node=guard.node))

    def raising(self, branch: Routine) -> int:
        """The stop for a branch that `always_raises`."""
        return layout.GAVE_UP

    def tensor(self, frame: Frame, slot: int) -> Tensor:
        if slot not in frame.tensors:
            array = frame.routine.constants[slot]
            frame.tensors[slot] = Tensor(array.dtype, array.shape, self.w.cell())
            self.constants.append((frame.tensors[slot].cell.word, array))
        return frame.tensors[slot]

    def steps(self, frame: Frame, steps: Sequence[Step], kept: Iterable[int]) -> None:
        """Each tensor that is not `kept` is released after its last use."""
        last = {slot: place for place, step in enumerate(steps) for each in slots_of(step) for slot in each}
        last |= dict.fromkeys(kept, len(steps))
        for place, step in enumerate(steps):
            read, written = slots_of(step)
            if isinstance(step, Bind):
                self._bind(step, self.tensor(frame, step.slot))
                made = []
            elif isinstance(step, Segment):
                exports = [frame.exports.get(slot) for slot in written]
                made = self._segment(step, [self.tensor(frame, slot) for slot in read], exports)
            else:
                made = self.control(frame, step)
            frame.tensors.update(zip(written, made, strict=True))
            frame.owned += [x for x in made if x.number is None]
            finished = [frame.tensors[slot] for slot in dict.fromkeys((*read, *written)) if last[slot] == place]
            self.t.release(x for x in finished if x in frame.owned)
            frame.owned = [x for x in frame.owned if x not in finished]

    def body(
        self, routine: Routine, arguments: Sequence[Tensor], exports: Sequence[int | None] = ()
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Its outputs, and the tensors that are left to release. The arguments are only lent to it."""
        wanted = {slot: n for slot, n in zip(routine.outputs, exports, strict=False) if n is not None}
        frame = Frame(routine, dict(enumerate(arguments)), wanted, [])
        self.steps(frame, routine.steps, routine.outputs)
        return [self.tensor(frame, slot) for slot in routine.outputs], frame.owned

    def _bind(self, bind: Bind, x: Tensor) -> None:
        if bind.from_elements:
            self.w.stop_if(self.w.product(x.shape), "!=", len(bind.symbols))
        elif len(x.shape) != len(bind.symbols):
            raise NotScriptable
        for place, name in enumerate(bind.symbols):
            if name:
                value = self.t.element(x, place) if bind.from_elements else x.shape[place]
                self.w.do("move", self.symbols[name], value)

    def _segment(self, segment: Segment, inputs: Sequence[Tensor], exports: Sequence[int | None]) -> list[Tensor]:
        w, t, number = self.w, self.t, self._numbers[id(segment)]
        # The table stays as it is for as long as the symbols do, which in most loops is for every turn.
        seen = {name: w.cell(-layout.UNBOUND) for name in (THREADS, *segment.tape.symbols)}
        symbols = [seen[name] for name in segment.tape.symbols]
        about = Stop("refused", number, tuple(cell.word for cell in symbols))
        check = t.stop(about)

        with w.joined() as unchanged:
            with w.joined() as changed:
                for name, cell in seen.items():
                    w.leave_unless(cell, "==", self.symbols[name], changed)
                w.leave(unchanged)
            for name, cell in seen.items():
                w.do("move", cell, self.symbols[name])
            sizes = write_sizes(
                w, segment, symbols, seen[THREADS], lambda n, shown: self.broken(segment.guards[n], shown, check)
            )
            layouts = [(passed.dtype, tuple(sizes.registers[n] for n in passed.shape)) for passed in segment.results]
            counts = {each: t.bytes(*each) for each in dict.fromkeys(layouts)}
            memory = w.fold("add", (counts[each] for each in layouts), sizes.arena)
            work = w.compute("add", sizes.work, _OVERHEAD * len(segment.launches))
        self.tables[number] = sizes.table

        w.stop_if(Cell(layout.MEMORY_LIMIT), "<", memory, check)
        w.stop_if(Cell(layout.ARENA_BYTES), "<", sizes.arena, t.stop(Stop("arena", sizes=(w.held(sizes.arena).word,))))
        for x, passed in zip(inputs, segment.inputs, strict=True):
            t.expect(x, passed.dtype, [sizes.registers[n] for n in passed.shape])
        results = t.allocated(layouts, exports, counts)
        for word, x in enumerate((*inputs, *results), layout.SCRIPT_CALL + layout.BASES + layout.FIRST_ARRAY):
            w.emit("put", word, x.cell)
        with w.joined() as done:
            with w.when(Cell(layout.HEAVY_WORK), "<", sizes.work):
                w.emit("stop", t.stop(replace(about, kind="heavy")))
                w.leave(done)
            w.emit("launch", sizes.table)
            w.do("spend", work)
        return results

    def control(self, frame: Frame, call: HostCall) -> list[Tensor]:
        given = [self.tensor(frame, slot) for slot in call.inputs if slot is not None]
        exports = [frame.exports.get(slot) for slot in call.outputs]
        if call.op == "If":
            return self._if(call, given, [self.kind(frame.routine, slot) for slot in call.outputs], exports)
        if call.op == "Scan":
            return self._scan(call, given, exports)
        limit, condition = (None if slot is None else given.pop(0) for slot in call.inputs[:2])
        return self._loop(call, limit, condition, given)

    def _if(
        self, call: HostCall, given: Sequence[Tensor], kinds: Sequence[Kind], exports: Sequence[int | None]
    ) -> list[Tensor]:
        w, t = self.w, self.t
        results = [replace(t.variable(kind), number=number) for kind, number in zip(kinds, exports, strict=True)]

        def branch(routine: Routine) -> None:
            if always_raises(routine):
                w.emit("stop", self.raising(routine))
                return
            outputs, owned = self.body(routine, given[1:], exports)
            t.assign(results, t.exported(outputs, exports), owned)

        with w.joined() as done:
            with w.when(t.single(given[0]), "!=", 0):
                branch(call.bodies["then_branch"])
                w.leave(done)
            branch(call.bodies["else_branch"])
        return results

    def _state(self, body: Routine, first: int, initial: Sequence[Tensor]) -> list[Tensor]:
        state = [self.t.variable(self.kind(body, slot)) for slot, _ in enumerate(initial, first)]
        self.t.assign(state, initial, [])
        return state

    def _next_turn(self, turn: Cell, copied: Iterable[Tensor]) -> None:
        self.w.do("add", turn, turn, 1)
        work = self.w.fold("add", (self.w.product([*x.shape, _COPYING]) for x in copied), _OVERHEAD)
        self.w.do("spend", work)

    def _loop(self, call: HostCall, limit: Tensor | None, condition: Tensor | None, rest: list[Tensor]) -> list[Tensor]:
        w, t, body, carried = self.w, self.t, call.bodies["body"], call.attrs["carried"]
        most, going = t.single(limit) if limit else None, w.variable(t.single(condition) if condition else 1)
        state, turn = self._state(body, 2, rest[:carried]), w.variable(0)
        stacks = [t.stack(self.kind(body, slot), turn) for slot in body.outputs[1 + carried :]]
        used = {*body.outputs[1:], *(slot for step in body.steps for slot in slots_of(step)[0])}
        used |= {body.outputs[0]} - {1}
        with w.forever() as finished:
            if most is not None:
                w.leave_unless(turn, "<", most, finished)
            if condition or not limit:  # With only a count, ONNX ignores the condition that the body gives.
                w.leave_unless(going, "!=", 0, finished)
            counters = [t.variable(self.kind(body, slot)) for slot in (0, 1)]
            for slot in sorted(used & {0, 1}):
                t.hold(counters[slot], (turn, going)[slot])
            (verdict, *outputs), owned = self.body(body, [*counters, *state, *rest[carried:]])
            if verdict is not counters[1]:
                w.do("move", going, t.single(verdict))
            for stack, x in zip(stacks, outputs[carried:], strict=True):
                t.append(stack, x, turn)
            t.carry(state, outputs[:carried], [*owned, *(counters[slot] for slot in sorted(used & {0, 1}))])
            self._next_turn(turn, outputs[carried:])
        with w.when(turn, "==", 0):
            for stack, (_, shape) in zip(stacks, call.attrs["empty_steps"], strict=True):
                t.resize(stack, (turn, *shape))
                w.do("take", stack.cell, 0)
        return [*state, *stacks]

    def _scan(self, call: HostCall, given: list[Tensor], exports: Sequence[int | None]) -> list[Tensor]:
        w, t, attrs, body = self.w, self.t, call.attrs, call.bodies["body"]
        carried, end = attrs["carried"], attrs["carried"] + attrs["num_scan_inputs"]
        scanned = [t.along(x, axis) for x, axis in zip(given[carried:end], attrs["scan_input_axes"], strict=True)]
        length = scanned[0].length
        for each in scanned:
            w.stop_if(each.length, "!=", length)
        state, turn = self._state(body, 0, given[:carried]), w.variable(0)
        ways_out = zip(body.outputs[carried:], attrs["scan_output_axes"], exports[carried:], strict=True)
        stacks = [t.rows(self.kind(body, slot), axis, length, number) for slot, axis, number in ways_out]

        with w.forever() as finished:
            w.leave_unless(turn, "<", length, finished)
            places: list[Number] = [turn, turn]
            if any((*attrs["scan_input_directions"], *attrs["scan_output_directions"])):
                places[1] = w.fold("add", [w.compute("mul", turn, -1), length], -1)
            ways_in = zip(scanned, attrs["scan_input_directions"], strict=True)
            slices = [t.slice(x, places[bool(backward)]) for x, backward in ways_in]
            outputs, owned = self.body(body, [*state, *slices, *given[end:]])
            with w.when(turn, "==", 0):
                for stack, x in zip(stacks, outputs[carried:], strict=True):
                    t.open(stack, x.shape)
            for stack, x, backward in zip(stacks, outputs[carried:], attrs["scan_output_directions"], strict=True):
                t.insert(stack, x, places[bool(backward)])
            t.carry(state, outputs[:carried], [*owned, *slices])
            self._next_turn(turn, [*slices, *outputs[carried:]])
        with w.when(turn, "==", 0):
            for stack, (_, shape) in zip(stacks, attrs["empty_steps"], strict=True):
                t.open(stack, shape)
        return [*state, *(stack.whole for stack in stacks)]


def always_raises(routine: Routine) -> bool:
    """Whether it stands for a branch that does not fit the model's shapes."""
    return any(isinstance(step, HostCall) and step.op == "Raise" for step in routine.steps)
