"""The functions of `model.h`."""

from tensmith.backends.cpu.language import WORD, Pointer, Register
from tensmith.backends.cpu.library import streams
from tensmith.backends.cpu.library.calls import call
from tensmith.backends.cpu.library.description import Program
from tensmith.backends.cpu.library.interface import MESSAGE_BYTES, Error, Status, Tensor
from tensmith.backends.cpu.library.module import WORD_BYTES, Routine, routine
from tensmith.backends.cpu.library.processor import check_processor
from tensmith.backends.cpu.library.state import KEPT_FRAMES, Frame, Handle, Held, Loaded, free_frame
from tensmith.backends.cpu.library.weights import map_weights
from tensmith.backends.cpu.library.workers import start_workers, stop_workers
from tensmith.graph.dtypes import BOOL, INT32, UINT8
from tensmith.runtime.pool import MOST_THREADS


def _cleared(f: Routine, given: Error) -> Error:
    """The caller may pass NULL."""
    error = Error(given.is_null().choose(f.local(UINT8, MESSAGE_BYTES).address, given.address))
    error.clear()
    return error


def _emptied(result: Register, error: Error) -> Pointer:
    error.fail_if(result.equals(0), Status.BAD_INPUT, "the place for the handle is NULL")
    result.pointer(WORD)[0] = 0
    return result.pointer(WORD)


def _handed_over(f: Routine, handle: Handle, status: Register, result: Pointer) -> Register:
    with f.when(status.to(BOOL)):
        _free(f, handle)
        f.give(status)
    result[0] = handle.address
    return status


def load(f: Routine, path: Register, threads: Register, result: Register, given: Error) -> Register:
    error, threads = _cleared(f, given), threads.to(INT32).to(WORD)
    place = _emptied(result, error)
    f.check(check_processor(f, error))
    error.fail_if(path.equals(0), Status.BAD_INPUT, "the path of the weights is NULL")
    with f.when((threads < 0) | (threads > MOST_THREADS)):
        error.fail(Status.BAD_INPUT, f"threads must be from 0 to {MOST_THREADS}, not ", threads)
    handle = Handle(error.allocated(Handle.size()))
    return _handed_over(f, handle, _fill_model(f, handle, path, threads, error), place)


@routine
def _fill_model(f: Routine, handle: Handle, path: Register, threads: Register, error: Error) -> Register:
    system = f.model.system
    handle.loaded = loaded = Loaded(error.allocated(Loaded.size() + f.model.counters * WORD_BYTES))
    loaded.references, loaded.counters, loaded.threads = 1, loaded[1], threads
    f.check(map_weights(f, path, Loaded.mapped.of(loaded).address, error))
    if f.model.counters:
        loaded.seed = system.random_word(f)
    with f.when(threads.equals(0)):
        loaded.threads = system.cores(f).at_least(1).at_most(MOST_THREADS)
    return start_workers(f, loaded, error)


def shapes(f: Routine, handle: Handle, inputs: Tensor, outputs: Tensor, error: Error) -> Register:
    return call(f, handle, inputs, outputs, f.word(0), _cleared(f, error))


def run(f: Routine, handle: Handle, inputs: Tensor, outputs: Tensor, error: Error) -> Register:
    return call(f, handle, inputs, outputs, f.word(1), _cleared(f, error))


def stream(f: Routine, source: Handle, result: Register, given: Error) -> Register | None:
    error = _cleared(f, given)
    place = _emptied(result, error)
    error.fail_if(source.is_null(), Status.BAD_INPUT, "the handle is NULL")
    if not f.model.carried:
        error.fail(
            Status.UNSUPPORTED, "no output is carried into an input; build the library with --carry OUTPUT=INPUT"
        )
        return None
    handle = Handle(error.allocated(Handle.size() + f.model.carried * Held.size()))
    handle.loaded, handle.held = source.loaded, handle[1]
    Loaded.references.of(source.loaded).atomically("add", 1)
    with f.when(source.lock.to(BOOL)):
        f.model.system.wait(f, source.lock)
    status = _fill_stream(f, handle, source, error)
    with f.when(source.lock.to(BOOL)):
        f.model.system.post(f, source.lock)
    return _handed_over(f, handle, status, place)


@routine
def _fill_stream(f: Routine, handle: Handle, source: Handle, error: Error) -> None:
    handle.lock, handle.program = f.model.system.new_semaphore(f), source.program
    error.fail_if(handle.lock.equals(0), Status.NO_MEMORY, "there is not enough memory for a lock")
    f.model.system.post(f, handle.lock)
    with f.when(source.lock.to(BOOL)), f.loop(0, f.model.carried) as n, f.when(source.held[n].type.to(BOOL)):
        x, carried = handle.held[n], Program(f.word(f.model.program_table)).carried[n]
        x.copy_from(source.held[n])
        x.memory = 0
        f.check(streams.move(f, x, x.memory, carried, x.room, x.notes, error))


@routine
def _free(f: Routine, handle: Handle) -> None:
    f.give_if(handle.is_null(), 0)
    with f.when(handle.lock.to(BOOL)):
        with f.loop(0, f.model.carried) as n:
            f.c("free", handle.held[n].memory)
        f.model.system.free_semaphore(f, handle.lock)
    loaded = handle.loaded
    f.c("free", handle)
    f.give_if(loaded.is_null(), 0)
    f.give_if(Loaded.references.of(loaded).atomically("add", -1) > 1, 0)
    stop_workers(f, loaded)
    with f.loop(0, KEPT_FRAMES) as n, f.when(loaded.idle[n].to(BOOL)):
        free_frame(f, Frame(loaded.idle[n]))
    with f.when(loaded.mapped.to(BOOL)):
        f.model.system.unmap(f, loaded.mapped, f.model.weights.size)
    f.c("free", loaded)


def free(f: Routine, handle: Handle) -> None:
    _free(f, handle)


EXPORTS = (load, shapes, run, stream, free)
