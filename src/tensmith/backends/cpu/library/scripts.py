"""A library's scripts. One runs a program, one only works out its outputs' shapes, and one a stream's first shapes.

They number the host's tensors alike: the inputs, the outputs, then one more for each carried tensor.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from tensmith.backends.assembly import Kind
from tensmith.backends.cpu.library.interface import Status
from tensmith.backends.cpu.script.control import Frame, Kinds, Scripting
from tensmith.backends.cpu.script.tensors import Tensor, Tensors
from tensmith.backends.cpu.script.writer import Number, Writer
from tensmith.errors import quoted
from tensmith.graph.arrays import Array, DType
from tensmith.graph.dtypes import INT64
from tensmith.runtime.call import GAVE_UP
from tensmith.runtime.carrying import starting_shape
from tensmith.runtime.program import Bind, Guard, HostCall, Program, Routine, Segment, Step, Stop, Tape, within
from tensmith.runtime.seeds import RANDOM_KEY
from tensmith.runtime.table import MOST_BYTES

UNKNOWN = -1
_MISFITS = {
    "If": "its condition must be one element",
    "Loop": "its count and conditions must be one element each, and its scan outputs must keep their shapes",
    "Scan": "its scanned inputs must be equally long, and its scan outputs must keep their shapes",
}


@dataclass(frozen=True)
class Failure(Stop):
    """Its message has one of the `sizes` between each two of the `texts`."""

    status: Status = Status.BAD_INPUT
    texts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Draw(Stop):
    """Asks for a random node's seed and the number of the call, in the tensor whose cell is its one size."""

    seed: int | None = None


@dataclass(frozen=True)
class Written:
    code: bytes
    memory: bytes
    stops: Sequence[Stop]
    needed: Mapping[str, int] = field(default_factory=dict)
    constants: Sequence[tuple[int, Array]] = ()
    tables: Sequence[tuple[int, Segment]] = ()


def _failure(text: str) -> Failure:
    return Failure("failed", texts=(text,))


def lacking_program(node: str) -> Failure:
    text = f"at node {quoted(node)} these sizes need a program that the library lacks; build it with their --shape"
    return Failure("failed", status=Status.UNSUPPORTED, texts=(text,))


def _broken(t: Tensors, guard: Guard, shown: Sequence[Number]) -> int:
    if guard.message is None:
        return t.stop(lacking_program(guard.node))
    marked = guard.message.format(*(f"\0{t.w.held(number).word}\0" for number in shown))
    parts = f"the inputs do not fit node {quoted(guard.node)}: {marked}".split("\0")
    return t.stop(Failure("failed", sizes=tuple(map(int, parts[1::2])), texts=tuple(parts[::2])))


class _WithoutPython(Scripting):
    """Its stops say all that the host needs to word an error."""

    def broken(self, guard: Guard, shown: Sequence[Number], refused: int) -> int:
        return _broken(self.t, guard, shown)

    def raising(self, branch: Routine) -> int:
        call = next(step for step in branch.steps if isinstance(step, HostCall) and step.op == "Raise")
        return self.t.stop(_failure(f"these inputs lead to a subgraph that cannot run: {call.attrs['message']}"))

    def control(self, frame: Frame, call: HostCall) -> list[Tensor]:
        if call.op == RANDOM_KEY:
            return [self._random_key(frame, call)]
        with self.w.giving_up_with(self.t.stop(_failure(f"node {quoted(call.node)} ({call.op}): {_MISFITS[call.op]}"))):
            return super().control(frame, call)

    def steps(self, frame: Frame, steps: Sequence[Step], kept: Iterable[int]) -> None:
        with self.w.giving_up_with(GAVE_UP):
            super().steps(frame, steps, kept)

    def _random_key(self, frame: Frame, call: HostCall) -> Tensor:
        assert call.inputs[0] is not None
        w, ratio = self.w, self.tensor(frame, call.inputs[0])
        # Floats that are not negative have the order of their bits.
        width = ratio.dtype.itemsize
        minus_zero, one = np.array([-0.0, 1.0], ratio.dtype).view(f"u{width}").tolist()
        with w.when(bits := w.result("read", ratio.cell, 0, width, False), "!=", minus_zero):
            refusal = _failure(f"node {quoted(call.node)} (Dropout): its ratio must be from 0 to 1")
            w.stop_if(one, "<", bits, self.t.stop(refusal))
        key = Tensor(INT64, (2,), w.result("take", w.held(2 * INT64.itemsize)))
        w.emit("stop", self.t.stop(Draw("draw", sizes=(key.cell.word,), seed=call.attrs["seed"])))
        return key


def input_kinds(program: Program) -> list[Kind]:
    """As they are declared. What the compiler knows of them may rest on an assumption."""
    return [
        (np.dtype(port.dtype), tuple(n if isinstance(n, int) else None for n in port.shape or ()))
        for port in program.inputs
    ]


def output_kinds(program: Program, kinds: Kinds) -> list[Kind]:
    return [kind for slot in program.main.outputs if (kind := kinds[id(program.main)][slot])]


def run_script(program: Program, kinds: Kinds) -> Written:
    main, count = program.main, len(program.inputs)
    s = _WithoutPython(main.steps, kinds)
    given = [s.t.given(n, kind) for n, kind in enumerate(input_kinds(program))]
    numbers = range(count, count + len(main.outputs))
    outputs, owned = s.body(main, given, numbers)
    s.t.exported(outputs, numbers)
    s.t.release(owned)
    segments = (step for step in within(main.steps) if isinstance(step, Segment))
    tables = [(table, segment) for table, segment in zip(s.tables, segments, strict=True) if table]
    return Written(*s.w.finish(), list(s.t.stops), s.needed, s.constants, tables)


class _Forecast:
    """Follows a program's sizes as far as that needs no kernel."""

    def __init__(self, program: Program) -> None:
        self.w, self.program = Writer(), program
        self.t, self.symbols = Tensors(self.w), dict[str, Number]()

    def evaluated(self, tape: Tape, wanted: Iterable[int]) -> dict[int, Number]:
        """Those of the wanted registers that the known symbols give."""
        operations, needed = list(enumerate(tape.operations, len(tape.symbols) + len(tape.constants))), set(wanted)
        for register, (_, operands) in reversed(operations):
            needed.update(operands if register in needed else ())
        values = {n: self.symbols[name] for n, name in enumerate(tape.symbols) if name in self.symbols}
        values.update(enumerate(tape.constants, len(tape.symbols)))
        for register, (op, operands) in operations:
            if register in needed and all(n in values for n in operands):
                values[register] = self.w.compute(op, *(values[n] for n in operands))
        return values

    def bind(self, bind: Bind, numbers: Iterable[Number | None]) -> None:
        self.symbols |= {name: n for name, n in zip(bind.symbols, numbers, strict=False) if name and n is not None}

    def bind_elements(self, bind: Bind, x: Tensor) -> None:
        name = quoted(self.program.inputs[bind.slot].name)
        self.w.stop_if(self.w.product(x.shape), "!=", len(bind.symbols))
        self.w.stop_if(x.cell, "==", 0, self.t.stop(_failure(f"sizes depend on the data of input {name}, so give it")))
        self.bind(bind, (self.t.element(x, place) for place in range(len(bind.symbols))))

    def results(self, segment: Segment) -> dict[int, Sequence[Number | None]]:
        guarded = (n for guard in segment.guards for n in (guard.register, *guard.shown))
        values = self.evaluated(segment.tape, [*guarded, *(n for passed in segment.results for n in passed.shape)])
        for guard in segment.guards:
            with suppress(KeyError):
                why = _broken(self.t, guard, [values[n] for n in guard.shown])
                self.w.stop_if(values[guard.register], "==", 0, why)
        return {passed.slot: [values.get(n) for n in passed.shape] for passed in segment.results}

    def caches(self) -> list[tuple[list[Number], Number]]:
        """The shape of each after the step, and the elements that it overwrites. None at all unless each is known."""
        main = self.program.main
        wanted = dict.fromkeys(n for cache in main.caches for n in (*cache.shape, cache.changes))
        values = self.evaluated(main.cache_tape, wanted) if main.cache_tape else {}
        if not wanted.keys() <= values.keys():
            return []
        sizes = {n: self.w.compute("max", values[n], 0) for n in wanted}
        return [([sizes[n] for n in cache.shape], sizes[cache.changes]) for cache in main.caches]

    def telling(self, first: int, told: Sequence[tuple[DType, Sequence[Number | None]]]) -> Written:
        """Ends the script by giving the types and shapes of the tensors from that number on."""
        w, known = self.w, dict.fromkeys(n for _, shape in told for n in shape if n is not None)
        w.stop_if(w.fold("min", known, 0), "<", 0)
        w.stop_if(MOST_BYTES, "<", w.fold("max", known, 0))
        found = tuple(
            (dtype, tuple(w.held(UNKNOWN if n is None else n).word for n in shape), (number,))
            for number, (dtype, shape) in enumerate(told, first)
        )
        w.emit("stop", self.t.stop(Stop("shapes", arrays=found)))
        return Written(*w.finish(), list(self.t.stops))


def shapes_script(program: Program, kinds: Kinds, carried: Sequence[int]) -> tuple[Written, bool]:
    """And whether it knows the caches' shapes. It then gives what each overwrites, as its further tensor's length.

    `carried` are the places of those inputs.
    """
    main, count, forecast = program.main, len(program.inputs), _Forecast(program)
    given = [forecast.t.given(n, kind) for n, kind in enumerate(input_kinds(program))]
    shapes: dict[int, Sequence[Number | None]] = {n: kind[1] for n, kind in enumerate(kinds[id(main)]) if kind}
    shapes |= {slot: x.shape for slot, x in enumerate(given)}
    for step in main.steps:
        if isinstance(step, Segment):
            shapes |= forecast.results(step)
        elif isinstance(step, Bind) and not step.from_elements:
            forecast.bind(step, shapes[step.slot])
        elif isinstance(step, Bind) and step.slot < count:
            forecast.bind_elements(step, given[step.slot])
    caches, notes = forecast.caches(), dict[int, Number]()
    for cache, (shape, changes) in zip(main.caches, caches, strict=False):
        shapes[main.outputs[cache.output]], notes[cache.input] = shape, changes
    told = [(kind[0], shapes[n]) for n, kind in zip(main.outputs, output_kinds(program, kinds), strict=True)]
    told += [(INT64, [notes.get(slot, 0)]) for slot in carried]
    return forecast.telling(count, told), bool(caches)


def start_script(program: Program, carry: Mapping[str, str]) -> Written:
    """Gives each carried input's first shape, as that of its further tensor. It reads only the other inputs."""
    main, ports, forecast = program.main, program.inputs, _Forecast(program)
    every, places = input_kinds(program), {port.name: n for n, port in enumerate(ports)}
    fed = {n: forecast.t.given(n, every[n]) for n, port in enumerate(ports) if port.name not in carry.values()}
    shapes: dict[int, Sequence[Number]] = {n: x.shape for n, x in fed.items()}
    others, known = [ports[n] for n in fed], {ports[n].name: x.shape for n, x in fed.items()}
    for output, name in carry.items():
        shapes[places[name]] = starting_shape(program, ports[places[name]], output, others, known)
    for bind in (step for step in main.steps if isinstance(step, Bind) and step.slot in shapes):
        if not bind.from_elements:
            forecast.bind(bind, shapes[bind.slot])
        elif bind.slot in fed:
            forecast.bind_elements(bind, fed[bind.slot])
    # The graph may fix a size that the file leaves open, such as the width of a head.
    for cache, (after, _) in zip(main.caches, forecast.caches(), strict=False):
        sizes = enumerate(zip(shapes[cache.input], after, strict=True))
        shapes[cache.input] = [
            n if axis == cache.axis else forecast.w.compute("select", n, n, m) for axis, (n, m) in sizes
        ]
    told = [(every[places[name]][0], shapes[places[name]]) for name in carry.values()]
    return forecast.telling(len(ports) + len(main.outputs), told)
