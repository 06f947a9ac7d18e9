"""What a stream does around a step, as `runtime/stream.py` and `runtime/in_place.py` do for Python.

A step works on a copy of the stream's records, the frame's `next`. Memory that it replaces is freed only once the
step has ended well, and what it overwrote in place is put back otherwise.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from tensmith.backends.cpu.language import WORD, Pointer, Register, Variable
from tensmith.backends.cpu.library.checks import check_input, elements
from tensmith.backends.cpu.library.description import Carried, Program, Script, Way
from tensmith.backends.cpu.library.interface import Error, Tensor
from tensmith.backends.cpu.library.module import WORD_BYTES, Routine, routine
from tensmith.backends.cpu.library.running import execute
from tensmith.backends.cpu.library.state import Frame, Handle, Held, aligned, declared, times
from tensmith.graph.dtypes import BOOL
from tensmith.runtime.in_place import LEAST_ROOM
from tensmith.runtime.program import ALIGNMENT


class _Pair:
    """One carried tensor in a step."""

    def __init__(self, f: Routine, frame: Frame, stream: Handle, program: Program, n: Register) -> None:
        self.carried, self.held, self.next = program.carried[n], stream.held[n], frame.next[n]
        self.output_number = self.carried.output + f.model.inputs
        self.input, self.output = frame.tensors[self.carried.input], frame.tensors[self.output_number]
        self.further = frame.tensors[n + (f.model.inputs + f.model.outputs)]
        self.is_cache = self.carried.way.equals(Way.CACHE)


@contextmanager
def _each_pair(f: Routine, frame: Frame, stream: Handle, program: Program) -> Iterator[_Pair]:
    with f.loop(0, f.model.carried) as n:
        yield _Pair(f, frame, stream, program, n)


def _length(x: Tensor, axis: Register) -> Register:
    return (axis >= 0).choose(x.shape[axis.at_least(0)], 1)


def _notes(x: Held) -> Pointer:
    return (x.data + aligned(x.bytes)).pointer(WORD)


def _discard(f: Routine, x: Held, kept: Register) -> None:
    with f.when(~x.memory.equals(kept)):
        f.c("free", x.memory)


@routine
def move(f: Routine, x: Held, kept: Register, carried: Carried, room: Register, notes: Register, error: Error) -> None:
    """To new memory with that much room and that many notes. Without data it is zeros. `kept` is not freed."""
    axis, length = carried.axis, _length(x, carried.axis)
    rows, inner = elements(f, x, f.word(0), axis), times(elements(f, x, axis + 1, x.rank), carried.itemsize)
    stride = times(length.at_least(room), inner)
    size = times(rows, stride)
    memory = error.allocated(aligned(size) + times(notes, carried.itemsize + WORD_BYTES) + 2 * ALIGNMENT)
    with f.when(x.data.to(BOOL) & (length * inner > 0)), f.loop(0, rows) as row:
        f.copy(aligned(memory) + row * stride, x.data + row * length.at_least(x.room) * inner, length * inner)
    _discard(f, x, kept)
    x.memory, x.data, x.bytes, x.room, x.notes = memory, aligned(memory), size, room, notes


@routine
def take_inputs(f: Routine, frame: Frame, stream: Handle, program: Program, error: Error) -> None:
    """A carried input is the one that the caller gives, or else what the stream holds, or else zeros."""
    has_begun, none = Variable(f.constant(1, BOOL)), f.word(0)
    with _each_pair(f, frame, stream, program) as pair:
        has_begun.set(has_begun.get() & (pair.input.type | pair.held.type).to(BOOL))
    with f.when(~has_begun.get()):
        f.check(execute(f, frame, Script(f.word(f.model.start)), none, error))
    with _each_pair(f, frame, stream, program) as pair:
        is_given = pair.input.type.to(BOOL)
        with f.when(is_given | pair.held.type.equals(0)):
            pair.next.copy_from(Tensor(is_given.choose(pair.input.address, pair.further.address)))
            pair.next.room = 0
            f.check(move(f, pair.next, pair.held.memory, pair.carried, none, none, error))
        pair.input.copy_from(pair.next)
        f.check(check_input(f, pair.input, declared(f, pair.carried.input), none, error))


@routine
def _room(f: Routine, frame: Frame, stream: Handle, program: Program) -> Register:
    """For the caches in this step. It is 0 if there are none, or a size that cannot grow would change."""
    longest, had = Variable(f.word(0)), Variable(f.word(0))
    with _each_pair(f, frame, stream, program) as pair, f.when(pair.is_cache):
        before, after, growing = pair.input, pair.output, pair.carried.axis
        with f.loop(0, before.rank) as axis:
            f.give_if(~axis.equals(growing) & ~before.shape[axis].equals(after.shape[axis]), 0)
        longest.set(longest.get().at_least(_length(before, growing)).at_least(_length(after, growing)).at_least(1))
        had.set(had.get().at_least(pair.next.room))
    # A power of two, with some to spare: the step after a prompt would otherwise move it all again.
    bits = f.word(64) - f.call("llvm.ctlz.i64", WORD, longest.get(), "i1 false")
    return (had.get() >= longest.get()).choose(had.get(), f.word(1).binary("shl", bits).at_least(LEAST_ROOM))


@routine
def step(f: Routine, frame: Frame, stream: Handle, program: Program, error: Error) -> Register:
    """After `take_inputs`, and the script for the shapes."""
    room = _room(f, frame, stream, program)
    with _each_pair(f, frame, stream, program) as pair:
        x, is_cache = pair.next, pair.is_cache & (room > 0)
        own_room, notes = (
            (is_cache & (pair.carried.axis >= 0)).choose(room, 0),
            is_cache.choose(pair.further.shape[0], 0),
        )
        with f.when(~x.room.equals(own_room) | (x.notes < notes)):
            f.check(move(f, x, pair.held.memory, pair.carried, own_room, notes.at_least(x.notes), error))
        pair.input.copy_from(x)
        with f.when(is_cache | pair.carried.way.equals(Way.PASSED_ON)):
            pair.output.data, pair.output.bytes = x.data, x.bytes
        pair.further.shape[0] = notes
        with f.loop(0, notes) as n:
            _notes(x)[n] = -1
    status = execute(f, frame, program.run, room, error)
    with _each_pair(f, frame, stream, program) as pair:
        with f.when(status.to(BOOL)):
            _undo(f, pair.next, pair.further.shape[0], pair.carried.itemsize)
        with f.when(status.equals(0)):
            _keep(f, frame, pair)
    return status


def _undo(f: Routine, x: Held, count: Register, itemsize: Register) -> None:
    places = _notes(x)
    with f.loop(0, count) as n, f.when(places[n] >= 0):
        f.copy(x.data + places[n] * itemsize, (places + count).address + n * itemsize, itemsize)


def _keep(f: Routine, frame: Frame, pair: _Pair) -> None:
    x, y, made = pair.next, pair.output, frame.made[pair.output_number]
    is_withheld = (y.rank > 2) & y.shape[0].equals(0) & int(f.model.may_withhold)
    with f.when(made.equals(0)):
        x.copy_from(y)
    with f.when(made.to(BOOL) & is_withheld):
        f.c("free", made)
    with f.when(made.to(BOOL) & ~is_withheld):
        _discard(f, x, pair.held.memory)
        x.copy_from(y)
        x.memory, x.room, x.notes = made, 0, 0
    _discard(f, pair.held, x.memory)
    pair.held.copy_from(x)


@routine
def forget_next(f: Routine, frame: Frame, stream: Handle) -> None:
    with f.loop(0, f.model.carried) as n:
        _discard(f, frame.next[n], stream.held[n].memory)
