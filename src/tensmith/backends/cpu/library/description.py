"""What the host knows of a model: numbers that are compiled into it, and constant tables."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from tensmith.backends.cpu.library.interface import MOST_RANK, TYPES, Port, Status
from tensmith.backends.cpu.library.module import Constant, Data, Record, address_of, link, word, words
from tensmith.backends.cpu.library.scripts import (
    UNKNOWN,
    Draw,
    Failure,
    Written,
    lacking_program,
    output_kinds,
    run_script,
    shapes_script,
    start_script,
)
from tensmith.backends.cpu.library.systems import SYSTEMS
from tensmith.backends.cpu.library.weights import WeightsFile
from tensmith.backends.cpu.script.control import Kinds
from tensmith.errors import quoted
from tensmith.runtime import call as layout
from tensmith.runtime import program as records
from tensmith.runtime.carrying import may_withhold
from tensmith.runtime.feeds import shape_text
from tensmith.runtime.program import ROOM, THREADS, UNDO, UNUSUAL_DATA, Segment, Stop
from tensmith.runtime.table import launch_starts

NONE = -1


@dataclass(frozen=True, kw_only=True)
class Unlinked(records.Program):
    """A program for a library. Its objects are LLVM bitcode, and it has no scripts yet."""

    kinds: Kinds


class Declared(Port):
    """An input or output. Its `carried` is the place of its partner among the others."""

    label = word()
    expected = word()  # Its shape, in words.
    itemsize = word()


class Asked(Record):
    """A tensor whose type and shape a script gives."""

    number = word()
    type = word()
    rank = word()
    cells = words(MOST_RANK)


class Piece(Record):
    """Of a message. The number in the cell, unless that is 0, follows the text."""

    text = word()
    cell = word()


class Request(IntEnum):
    FAIL, SHAPES, ARRAYS, ARENA, DRAW = range(5)


class Halt(Record):
    """One of a script's own stops."""

    request = word()
    items = word()  # `Piece`s or `Asked`.
    count = word()
    status = word()
    cell = word()
    counter = word()
    is_seeded = word()
    seed = word()


class Fault(Record):
    """A check that a kernel makes. One without a node only tests an assumption."""

    table = word()
    launch = word()
    check = word()
    node = word()


class Placed(Record):
    """A word of a script's memory that holds the address of a constant."""

    place = word()
    offset = word()


class Script(Record):
    number = word()
    code = word()
    memory = word()
    memory_bytes = word()
    halts = link(Halt)
    faults = link(Fault)
    constants = link(Placed)
    constant_count = word()
    threads = word()  # The words for these symbols.
    room = word()
    undo = word()


class Way(IntEnum):
    """How a program makes a carried output."""

    APART, CACHE, PASSED_ON = range(3)


class Carried(Record):
    input = word()
    output = word()
    itemsize = word()
    axis = word()  # Along which it may have room, or NONE.
    way = word()


class Program(Record):
    run = link(Script)
    shapes = link(Script)
    carried = link(Carried)


class Description:
    def __init__(self, programs: Sequence[Unlinked], name: str, carry: Mapping[str, str]) -> None:
        first = programs[0]
        assert first.processor
        self.name, self.carry = name, carry
        self.processor, self.system = first.processor, SYSTEMS[first.processor.system]
        self.data, self.weights, self.may_withhold = Data(), WeightsFile(first.weights), may_withhold(first)
        self.inputs, self.outputs, self.carried = len(first.inputs), len(first.outputs), len(carry)
        self.objects = list(dict.fromkeys(code for program in programs for code in program.objects))
        self.kernels: dict[str, None] = {}  # Those that tables launch.
        self.programs, self.scripts, self.counters = len(programs), 0, 0
        inputs, outputs = ({port.name: n for n, port in enumerate(each)} for each in (first.inputs, first.outputs))
        self._pairs = {inputs[taken]: outputs[made] for made, taken in carry.items()}
        self._axes = {cache.input: cache.axis for each in reversed(programs) for cache in each.main.caches}

        self.input_ports, self.output_ports = first.inputs, list(_outputs_as_compiled(programs))
        partners = {output: n for n, output in self._pairs.items()}
        declared = [*self._ports("input", self.input_ports, self._pairs)]
        self.declared = self.data.table([*declared, *self._ports("output", self.output_ports, partners)])
        names = {number: name for name, number in TYPES.items()}
        self.type_names = self.data.words(
            self.data.text(names.get(n, "of no known type")) for n in range(max(names) + 1)
        )

        self.program_table = self.data.table([self._program(each) for each in programs])
        self.start = self._script(start_script(first, carry)) if carry else 0
        self.weights.finish()

    @property
    def tensors(self) -> int:
        return self.inputs + self.outputs + self.carried

    def _ports(self, role: str, ports: Sequence[records.Port], partners: Mapping[int, int]) -> Iterator[list[Constant]]:
        """Also exports them, with an empty one at the end."""
        text, public = self.data.text, []
        for place, port in enumerate(ports):
            assert port.dtype is not None and port.shape is not None
            declared = Declared.constant(
                name=text(port.name),
                type=TYPES[port.dtype.name],
                rank=len(port.shape),
                shape=[n if isinstance(n, int) else UNKNOWN for n in port.shape],
                carried=partners.get(place, NONE),
                label=text(f"{role} {quoted(port.name)}"),
                expected=text(shape_text(port.shape)),
                itemsize=port.dtype.itemsize,
            )
            public.append(declared[: Port.WORDS])
            yield declared
        self.data.table([*public, Port.constant()], f"{self.name}_{role}s")

    def _program(self, program: Unlinked) -> list[Constant]:
        shapes, knows_caches = shapes_script(program, program.kinds, list(self._pairs))
        caches = program.main.caches
        # They are all in place, or none is.
        fitting = knows_caches and all(
            (self._pairs.get(c.input), self._axes[c.input]) == (c.output, c.axis) for c in caches
        )
        ways = {n: Way.PASSED_ON for n, output in self._pairs.items() if program.main.outputs[output] == n}
        ways |= {cache.input: Way.CACHE for cache in caches if fitting}
        carried = (
            Carried.constant(
                input=n,
                output=output,
                itemsize=np.dtype(self.input_ports[n].dtype).itemsize,
                axis=NONE if (axis := self._axes.get(n)) is None else axis,
                way=ways.get(n, Way.APART),
            )
            for n, output in self._pairs.items()
        )
        run = run_script(program, program.kinds)
        return Program.constant(run=self._script(run), shapes=self._script(shapes), carried=self.data.table(carried))

    def _script(self, script: Written) -> str:
        memory: list[Constant] = np.frombuffer(script.memory, "<i8").tolist()
        for table, segment in script.tables:
            for start, launch in zip(launch_starts(segment), segment.all_launches, strict=False):
                if not launch.body:
                    memory[table + start + layout.FUNCTION] = address_of(launch.function)
                    self.kernels[launch.function] = None
        constants = [Placed.constant(place=place, offset=self.weights.add(x)) for place, x in script.constants]
        threads, room, undo = (script.needed.get(name, layout.DETAIL) for name in (THREADS, ROOM, UNDO))
        assert script.needed.keys() <= {THREADS, ROOM, UNDO}, script.needed
        self.scripts += 1
        fields = Script.constant(
            number=self.scripts - 1,
            code=self.data.bytes(script.code),
            memory=self.data.words(memory),
            memory_bytes=len(script.memory),
            halts=self.data.table([self._halt(stop) for stop in script.stops]),
            faults=self.data.table([fault for each in script.tables for fault in self._faults(*each)]),
            constants=self.data.table(constants),
            constant_count=len(constants),
            threads=threads,
            room=room,
            undo=undo,
        )
        return self.data.words(fields)

    def _faults(self, table: int, segment: Segment) -> Iterator[list[Constant]]:
        for number, launch in enumerate(segment.all_launches):
            for check, node in enumerate(launch.blamed, 1):
                text = 0 if node == UNUSUAL_DATA else self.data.text(quoted(node))
                yield Fault.constant(table=table, launch=number, check=check, node=text)

    def _halt(self, stop: Stop) -> list[Constant]:
        if stop.kind == "assumption":
            stop = lacking_program(stop.node)
        if isinstance(stop, Failure):
            parts = zip(stop.texts, (*stop.sizes, 0), strict=True)
            pieces = [Piece.constant(text=self.data.text(text), cell=cell) for text, cell in parts]
            items = self.data.table(pieces)
            return Halt.constant(request=Request.FAIL, items=items, count=len(pieces), status=stop.status)
        if isinstance(stop, Draw):
            self.counters += 1
            seed = {} if stop.seed is None else {"is_seeded": 1, "seed": (stop.seed + 2**63) % 2**64 - 2**63}
            return Halt.constant(request=Request.DRAW, cell=stop.sizes[0], counter=self.counters - 1, **seed)
        if stop.kind == "arena":
            return Halt.constant(request=Request.ARENA, cell=stop.sizes[0])
        if stop.kind in ("shapes", "arrays"):
            asked = [
                Asked.constant(number=number, type=TYPES[dtype.name], rank=len(cells), cells=cells)
                for dtype, cells, numbers in stop.arrays
                for number in numbers
            ]
            return Halt.constant(request=Request[stop.kind.upper()], items=self.data.table(asked), count=len(asked))
        # The others are for limits, which this host does not set.
        return Halt.constant(request=Request.FAIL, status=Status.UNSUPPORTED)


def _outputs_as_compiled(programs: Sequence[Unlinked]) -> Iterator[records.Port]:
    """With the types and fixed sizes that the compiler has found, since a file's own notes may lack them."""
    found = (output_kinds(program, program.kinds) for program in programs)
    for port, *kinds in zip(programs[0].outputs, *found, strict=True):
        dtype, shape = kinds[0]
        names = port.shape if port.shape is not None and len(port.shape) == len(shape) else [None] * len(shape)
        is_fixed = [
            n is not None and all(other[axis : axis + 1] == (n,) for _, other in kinds) for axis, n in enumerate(shape)
        ]
        sizes = (
            n if fixed else name if isinstance(name, str) else None
            for n, name, fixed in zip(shape, names, is_fixed, strict=True)
        )
        yield records.Port(port.name, dtype, tuple(sizes))
