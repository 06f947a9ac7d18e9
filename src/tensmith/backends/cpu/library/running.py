"""Runs a script, and attends to its stops as `runtime/script.py` does for Python."""

from tensmith.backends.cpu.language import WORD, Pointer, Register, Variable
from tensmith.backends.cpu.library.checks import check_memory, elements
from tensmith.backends.cpu.library.description import Asked, Fault, Halt, Piece, Request, Script
from tensmith.backends.cpu.library.interface import Error, Status, Text
from tensmith.backends.cpu.library.module import WORD_BYTES, Routine, routine
from tensmith.backends.cpu.library.scripts import lacking_program
from tensmith.backends.cpu.library.state import EARLIER_BLOCK, Frame, Run, aligned, declared, free_run, times
from tensmith.backends.cpu.library.weights import HEADER_BYTES
from tensmith.graph.dtypes import BOOL
from tensmith.runtime import call as layout
from tensmith.runtime.program import ALIGNMENT, UNUSUAL_DATA
from tensmith.runtime.script import KEPT_BYTES
from tensmith.runtime.segment import TOO_LARGE

_NO_LIMIT = 2**63 - 1
_BASES = layout.SCRIPT_CALL + layout.BASES
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64


@routine
def execute(f: Routine, frame: Frame, script: Script, room: Register, error: Error) -> Register:
    """On the frame's tensors. With `room`, the caches are made in place."""
    with f.when(frame.runs[script.number].equals(0)):
        f.check(_prepare(f, frame, script, error))
    run = Run(frame.runs[script.number])
    memory = run.memory
    memory[script.room], memory[script.undo] = room, (room > 0).to(WORD)
    with f.loop(0, f.model.inputs) as n:
        _show(f, frame, n)
    status = _interpret(f, frame, script, run, error)
    # A run that ended early still holds references.
    with f.when(status.to(BOOL) | (run.block_bytes > KEPT_BYTES)):
        free_run(f, frame, script.number)
    return status


@routine
def _prepare(f: Routine, frame: Frame, script: Script, error: Error) -> None:
    run, loaded = Run(error.allocated(script.memory_bytes + (Run.size() + ALIGNMENT))), frame.loaded
    frame.runs[script.number], memory, weights = run.address, run.memory, loaded.mapped + HEADER_BYTES
    f.copy(memory, script.memory, script.memory_bytes)
    memory[layout.SCRIPT_CALL + layout.CALL_POOL], memory[_BASES + layout.WEIGHTS] = loaded.pool.address, weights
    memory[layout.HEAVY_WORK] = memory[layout.MEMORY_LIMIT] = _NO_LIMIT
    memory[script.threads] = loaded.threads
    with f.loop(0, script.constant_count) as n:
        memory[script.constants[n].place] = weights + script.constants[n].offset


@routine
def _interpret(f: Routine, frame: Frame, script: Script, run: Run, error: Error) -> None:
    memory = run.memory
    memory[layout.PLACE] = 0
    with f.forever():
        memory[layout.BUDGET], memory[layout.ARENA_BYTES] = _NO_LIMIT, frame.arena_bytes
        memory[_BASES + layout.ARENA] = aligned(frame.arena)
        f.run("interpret", memory.address, script.code, frame.arrays.address)
        why = memory[layout.STOPPED]
        f.give_if(why.equals(layout.FINISHED), Status.OK)
        error.fail_if(why.equals(layout.GAVE_UP), Status.BAD_INPUT, f"{TOO_LARGE}, or unlike its declaration")
        with f.when(why.equals(layout.FAULTED)):
            _report_fault(f, script, memory, error)
        with f.when(why.equals(layout.NEEDS_BLOCK)):
            _add_block(f, run, memory[layout.DETAIL], error)
        with f.when(why >= 0):
            _attend(f, frame, script.halts[why], memory, error)


def _report_fault(f: Routine, script: Script, memory: Pointer, error: Error) -> None:
    call, place = memory + layout.SCRIPT_CALL, Variable(script.faults.address)
    with f.forever() as found:
        fault = Fault(place.get())
        in_launch = fault.table.equals(memory[layout.DETAIL]) & fault.launch.equals(call[layout.FAULT_LAUNCH])
        f.leave_if(in_launch & fault.check.equals(call[layout.FAULT_CHECK]), found)
        place.set(fault[1].address)
    node = Fault(place.get()).node
    error.fail_if(node.equals(0), Status.UNSUPPORTED, *lacking_program(UNUSUAL_DATA).texts)
    index, extent = call[layout.FAULT_VALUE], call[layout.FAULT_EXTENT]
    error.fail(
        Status.BAD_INPUT, "node ", Text(node), ": index ", index, " is out of range for an axis of size ", extent
    )


def _add_block(f: Routine, run: Run, power: Register, error: Error) -> None:
    size = f.word(1).binary("shl", power.at_most(62))
    taken = error.allocated(size + (layout.BLOCK_WORDS * WORD_BYTES + ALIGNMENT), zeroed=False)
    f.model.system.prefer_huge_pages(f, taken, size)
    block = aligned(taken).pointer(WORD)
    block[layout.POWER], block[layout.NEXT_BLOCK], block[EARLIER_BLOCK] = power, 0, run.last_block
    run.last_block, run.block_bytes = taken, run.block_bytes + size
    run.memory[power + layout.FREE_BLOCKS] = block.address


def _attend(f: Routine, frame: Frame, halt: Halt, memory: Pointer, error: Error) -> None:
    request = halt.request
    with f.when(request.equals(Request.FAIL)):
        with f.loop(0, halt.count) as n:
            piece = Piece(halt.items)[n]
            error.add(Text(piece.text))
            with f.when(piece.cell > 0):
                error.add(memory[piece.cell])
        f.give(halt.status)
    with f.when(request.equals(Request.SHAPES) | request.equals(Request.ARRAYS)), f.loop(0, halt.count) as n:
        asked = Asked(halt.items)[n]
        y = frame.tensors[asked.number]
        y.type, y.rank = asked.type, asked.rank
        with f.loop(0, asked.rank) as axis:
            y.shape[axis] = memory[asked.cells[axis]]
        with f.when(request.equals(Request.ARRAYS)):
            f.check(_provide(f, frame, asked.number, error))
    with f.when(request.equals(Request.ARENA)):
        # What has needed more once, as a decoder or a loop does, may need a little more each time.
        needed = memory[halt.cell]
        size = needed + frame.arena_bytes.equals(0).choose(0, needed // 4)
        f.c("free", frame.arena)
        frame.arena, frame.arena_bytes = 0, 0
        frame.arena = error.allocated(size + ALIGNMENT, zeroed=False)
        frame.arena_bytes = size
        f.model.system.prefer_huge_pages(f, frame.arena, size)
    if f.model.counters:
        with f.when(request.equals(Request.DRAW)):
            key, loaded = memory[halt.cell].pointer(WORD), frame.loaded
            key[0] = halt.is_seeded.to(BOOL).choose(halt.seed, loaded.seed + halt.counter * _GOLDEN)
            key[1] = (loaded.counters + halt.counter).atomically("add", 1)


@routine
def _provide(f: Routine, frame: Frame, number: Register, error: Error) -> None:
    y, port = frame.tensors[number], declared(f, number)
    size = times(elements(f, y, f.word(0), y.rank), port.itemsize)
    with f.when(y.data.equals(0)):
        frame.made[number] = y.data = error.allocated(size.at_least(ALIGNMENT), zeroed=False)
        y.bytes = size
        f.model.system.prefer_huge_pages(f, y.data, size)
    f.check(check_memory(f, y, port, f.word(Status.TOO_SMALL), error))
    _show(f, frame, number)


def _show(f: Routine, frame: Frame, number: Register) -> None:
    """To the script. A kernel may read one element of an empty tensor before it reports a bad index."""
    x = frame.tensors[number]
    is_empty = elements(f, x, f.word(0), x.rank).equals(0)
    frame.views[number].data = is_empty.choose(aligned(frame.nothing.address), x.data)
