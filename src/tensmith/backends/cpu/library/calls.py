"""A call of `run` or `shapes`: it tries the programs in turn until one's assumptions hold."""

from tensmith.backends.cpu.language import WORD, Register, Variable
from tensmith.backends.cpu.library import streams
from tensmith.backends.cpu.library.checks import check_apart, check_input, elements
from tensmith.backends.cpu.library.description import Program
from tensmith.backends.cpu.library.interface import Error, Status, Tensor
from tensmith.backends.cpu.library.module import Routine, routine
from tensmith.backends.cpu.library.running import execute
from tensmith.backends.cpu.library.scripts import UNKNOWN
from tensmith.backends.cpu.library.state import Frame, Handle, declared, give_back, take_frame, times
from tensmith.graph.dtypes import BOOL


def _is_carried(f: Routine, handle: Handle, number: Register) -> Register:
    return handle.lock.to(BOOL) & (declared(f, number).carried >= 0)


@routine
def call(f: Routine, handle: Handle, inputs: Tensor, outputs: Tensor, runs: Register, error: Error) -> Register:
    """Unless it `runs`, it only gives the shapes."""
    model = f.model
    lacking = handle.is_null() | outputs.is_null() | (inputs.is_null() & int(model.inputs > 0))
    error.fail_if(lacking, Status.BAD_INPUT, "the handle, the inputs or the outputs are NULL")
    f.check(take_frame(f, handle.loaded, (found := f.local(WORD, 1)).address, error))
    frame, status, is_stream = Frame(found[0]), Variable(f.word(Status.UNSUPPORTED)), handle.lock.to(BOOL)
    with f.when(is_stream):
        model.system.wait(f, handle.lock)
    first = handle.program
    with f.loop(0, model.programs) as n, f.when(status.get().equals(Status.UNSUPPORTED)):
        place = n.equals(0).choose(first, n - (n <= first).to(WORD))
        error.clear()
        _begin(f, frame, handle, inputs, outputs, runs)
        status.set(_attempt(f, frame, handle, Program(f.word(model.program_table))[place], runs, error))
        _end(f, frame, handle, outputs, runs, status.get())
        with f.when(is_stream & runs.to(BOOL) & status.get().equals(Status.OK)):
            handle.program = place
    with f.when(is_stream):
        model.system.post(f, handle.lock)
    give_back(f, frame)
    return status.get()


@routine
def _begin(f: Routine, frame: Frame, handle: Handle, inputs: Tensor, outputs: Tensor, runs: Register) -> None:
    """The caller's records change only if the call ends well, so the frame has copies."""
    frame.tensors.copy_from(inputs, f.model.inputs)
    with f.loop(0, f.model.outputs) as n:
        number = n + f.model.inputs
        y, frame.made[number] = frame.tensors[number], 0
        y.data, y.bytes = 0, 0
        with f.when(runs.to(BOOL) & ~_is_carried(f, handle, number)), f.when(outputs[n].data.to(BOOL)):
            y.data, y.bytes = outputs[n].data, outputs[n].bytes
    with f.when(handle.lock.to(BOOL)):
        frame.next.copy_from(handle.held, f.model.carried)


@routine
def _attempt(f: Routine, frame: Frame, handle: Handle, program: Program, runs: Register, error: Error) -> Register:
    no_room = f.word(0)
    with f.loop(0, f.model.inputs) as n:
        x = frame.tensors[n]
        is_left_out = _is_carried(f, handle, n) & x.type.equals(0)
        x.data = is_left_out.choose(0, x.data)
        with f.when(~is_left_out):
            f.check(check_input(f, x, declared(f, n), runs, error))
    f.check(check_apart(f, frame, error))
    if f.model.carried:
        with f.when(handle.lock.to(BOOL)):
            f.check(streams.take_inputs(f, frame, handle, program, error))
            f.check(execute(f, frame, program.shapes, no_room, error))
            f.give_if(runs.equals(0), Status.OK)
            f.give(streams.step(f, frame, handle, program, error))
    with f.when(runs.equals(0)):
        f.give(execute(f, frame, program.shapes, no_room, error))
    return execute(f, frame, program.run, no_room, error)


@routine
def _end(f: Routine, frame: Frame, handle: Handle, outputs: Tensor, runs: Register, status: Register) -> None:
    with f.loop(0, f.model.outputs) as n:
        number = n + f.model.inputs
        with f.when(status.to(BOOL)):
            f.c("free", frame.made[number])
        with f.when(status.equals(0) & ~_is_carried(f, handle, number)):
            y = frame.tensors[number]
            with f.when(runs.equals(0)):
                y.data, needed = outputs[n].data, _bytes_if_known(f, y, declared(f, number).itemsize)
                y.bytes = y.data.equals(0).choose(needed, outputs[n].bytes)
            outputs[n].copy_from(y)
    if f.model.carried:
        with f.when(handle.lock.to(BOOL)):
            streams.forget_next(f, frame, handle)


@routine
def _bytes_if_known(f: Routine, y: Tensor, itemsize: Register) -> Register:
    with f.loop(0, y.rank) as axis:
        f.give_if(y.shape[axis].equals(UNKNOWN), 0)
    return times(elements(f, y, f.word(0), y.rank), itemsize)
