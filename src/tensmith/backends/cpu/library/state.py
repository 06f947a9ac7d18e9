"""The memory that a library owns while it is loaded, and who frees it."""

from typing import Any

from tensmith.backends.cpu.language import WORD, Pointer, Register
from tensmith.backends.cpu.library.description import Declared
from tensmith.backends.cpu.library.interface import Error, Tensor
from tensmith.backends.cpu.library.module import (
    WORD_BYTES,
    Field,
    Record,
    Routine,
    link,
    routine,
    word,
    words,
    words_at,
)
from tensmith.graph.dtypes import BOOL
from tensmith.runtime import call as layout
from tensmith.runtime.pool import MOST_THREADS
from tensmith.runtime.program import ALIGNMENT

KEPT_FRAMES = 64
# A word of a block that scripts leave alone. It links all the blocks of a run.
EARLIER_BLOCK = layout.BLOCK_WORDS - 1


def aligned(memory: Register) -> Register:
    """For memory that was allocated with `ALIGNMENT` bytes to spare."""
    return (memory + (ALIGNMENT - 1)) & -ALIGNMENT


def declared(f: Routine, number: Register | int) -> Declared:
    return Declared(f.word(f.model.declared))[number]


def times(a: Register, b: Register) -> Register:
    """For sizes. A product beyond any memory stays so, and does not wrap round."""
    product = a.f.call("llvm.umul.fix.sat.i64", WORD, a, b, "i32 0")
    return a.f.intrinsic("umin", product, a.f.constant(2**61))


class Loaded(Record):
    """What a model and its streams share."""

    references = word()
    mapped = word()
    threads = word()
    process = word()  # The one that has the workers.
    seed = word()
    counters = words_at()  # Of the calls of each random node.
    pool_memory = word()
    workers = words(MOST_THREADS)
    idle = words(KEPT_FRAMES)

    @property
    def pool(self) -> Pointer:
        return aligned(self.pool_memory).pointer(WORD)


class Held(Tensor):
    """A carried tensor. Its growing axis may have `room`, and notes of what a step overwrites may follow its data."""

    memory = word()
    room = word()
    notes = word()


class Handle(Record):
    """A model, or with a `lock` a stream."""

    loaded = link(Loaded)
    lock = word()
    held = link(Held)
    program = word()  # The one that ran a stream's last step.


class View(Record):
    """The fields of a NumPy array that the interpreter reads."""

    data = word()
    rank = word()
    shape = word()


class Run(Record):
    """A script's memory, which follows this, and its blocks."""

    last_block = word()
    block_bytes = word()

    @property
    def memory(self) -> Pointer:
        return aligned(self[1].address).pointer(WORD)


class Frame(Record):
    """What one call in flight owns."""

    loaded = link(Loaded)
    arena = word()
    arena_bytes = word()
    tensors = link(Tensor)
    views = link(View)
    arrays = words_at()  # The address of each view.
    made = words_at()  # For each tensor, the memory that this call has allocated for it.
    runs = words_at()  # For each script, once it has run.
    next = link(Held)  # What the stream will hold if the step ends well.
    nothing = words(2 * ALIGNMENT // WORD_BYTES)  # The data of an empty input.


@routine
def take_frame(f: Routine, loaded: Loaded, found: Register, error: Error) -> None:
    with f.loop(0, KEPT_FRAMES) as n, f.when((loaded.idle + n).acquire().to(BOOL)):
        found.pointer(WORD)[0] = idle = (loaded.idle + n).atomically("xchg", 0)
        f.give_if(idle.to(BOOL), 0)
    model = f.model
    parts: dict[Field[Any], int] = {
        Frame.tensors: model.tensors * Tensor.size(),
        Frame.views: model.tensors * View.size(),
        Frame.arrays: model.tensors * WORD_BYTES,
        Frame.made: model.tensors * WORD_BYTES,
        Frame.runs: model.scripts * WORD_BYTES,
        Frame.next: model.carried * Held.size(),
    }
    frame, start = Frame(error.allocated(Frame.size() + sum(parts.values()))), Frame.size()
    for field, size in parts.items():
        field.of(frame).store(frame.address + start)
        start += size
    with f.loop(0, model.tensors) as n:
        frame.arrays[n], frame.views[n].shape = frame.views[n].address, frame.tensors[n].shape
    frame.loaded, found.pointer(WORD)[0] = loaded, frame.address


@routine
def give_back(f: Routine, frame: Frame) -> None:
    with f.loop(0, KEPT_FRAMES) as n:
        f.give_if((frame.loaded.idle + n).replace_if(0, frame.address), 0)
    free_frame(f, frame)


@routine
def free_frame(f: Routine, frame: Frame) -> None:
    with f.loop(0, f.model.scripts) as n:
        free_run(f, frame, n)
    f.c("free", frame.arena)
    f.c("free", frame)


@routine
def free_run(f: Routine, frame: Frame, number: Register) -> None:
    run = Run(frame.runs[number])
    f.give_if(run.is_null(), 0)
    with f.forever() as freed:
        f.leave_if((block := run.last_block).equals(0), freed)
        run.last_block = aligned(block).pointer(WORD)[EARLIER_BLOCK]
        f.c("free", block)
    f.c("free", run)
    frame.runs[number] = 0
