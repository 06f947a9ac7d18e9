"""Starts and ends the threads of a library's pool, as `runtime/pool.py` does for Python."""

from tensmith.backends.cpu.language import Pointer, Register
from tensmith.backends.cpu.library.interface import Error
from tensmith.backends.cpu.library.module import WORD_BYTES, Routine, address_of, pointer_to, routine
from tensmith.backends.cpu.library.state import Loaded
from tensmith.graph.dtypes import BOOL
from tensmith.runtime import call as layout
from tensmith.runtime.program import ALIGNMENT


def _seat(loaded: Loaded, number: Register) -> Pointer:
    return loaded.pool + (number * layout.SEAT_WORDS + layout.SEATS)


def _wait(f: Routine, semaphore: Register) -> None:
    f.model.system.wait(f, semaphore)


def _wake(f: Routine, semaphore: Register) -> None:
    f.model.system.post(f, semaphore)


def _yield(f: Routine) -> None:
    f.c(f.model.system.yield_function)


@routine
def start_workers(f: Routine, loaded: Loaded, error: Error) -> None:
    """If one cannot start, the others cover for it."""
    system = f.model.system
    loaded.pool_memory = error.allocated((loaded.threads * layout.SEAT_WORDS + layout.SEATS) * WORD_BYTES + ALIGNMENT)
    loaded.process, pool = f.c_int(system.process_function), loaded.pool
    pool[layout.WAIT], pool[layout.WAKE] = pointer_to(f, _wait), pointer_to(f, _wake)
    pool[layout.YIELD] = pointer_to(f, _yield)
    with f.loop(1, loaded.threads) as number:
        seat = _seat(loaded, number)
        seat[layout.LOCK], seat[layout.POOL], seat[layout.NUMBER] = system.new_semaphore(f), pool.address, number
        with f.when(seat[layout.LOCK].to(BOOL)):
            loaded.workers[number] = system.start_thread(f, f.word(address_of("work")), seat.address)


@routine
def stop_workers(f: Routine, loaded: Loaded) -> None:
    system = f.model.system
    f.give_if(loaded.pool_memory.equals(0), 0)
    # The child of a fork has none.
    with f.when(f.c_int(system.process_function).equals(loaded.process)), f.loop(1, loaded.threads) as number:
        seat = _seat(loaded, number)
        with f.when(loaded.workers[number].to(BOOL)):
            (seat + layout.DISMISSED).release(1)
            system.post(f, seat[layout.LOCK])
            system.join(f, loaded.workers[number])
        with f.when(seat[layout.LOCK].to(BOOL)):
            system.free_semaphore(f, seat[layout.LOCK])
    f.c("free", loaded.pool_memory)
