"""The process's worker threads. They live in generated code and never touch the interpreter."""

import ctypes
import threading
from collections.abc import Callable
from functools import cached_property

import numpy as np

from tensmith.errors import InputError
from tensmith.runtime import call as layout
from tensmith.runtime.linker import Library
from tensmith.runtime.memory import aligned_bytes
from tensmith.runtime.system import after_fork, usable_cores, yield_function

MOST_THREADS = 256
_WORD = 8
_WITH_ARRAYS = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.py_object)

# CPython's own threads and locks are portable, and work without the GIL.
_python = ctypes.pythonapi
_allocate_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", _python))
_acquire_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", _python))
_start_thread = ctypes.PYFUNCTYPE(ctypes.c_ulong, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyThread_start_new_thread", _python)
)


def thread_count(threads: int | None) -> int:
    if threads is not None and not (isinstance(threads, int | np.integer) and 1 <= threads <= MOST_THREADS):
        raise InputError(f"threads must be a whole number from 1 to {MOST_THREADS}, not {threads!r}")
    return int(threads or min(usable_cores(), MOST_THREADS))


class Pool:
    def __init__(self, code: bytes) -> None:
        self._library = Library([code])
        self._words = aligned_bytes(_WORD * (layout.SEATS + MOST_THREADS * layout.SEAT_WORDS)).view(np.int64)
        self.address: int = self._words.ctypes.data
        self.run = _WITH_ARRAYS(self._library.address("run"))
        self._reset()
        after_fork(self._reset)
        # Workers outlive the interpreter, so their code and memory must too.
        _python.Py_IncRef(ctypes.py_object(self))

    # The pools of the oldest built files lack these two, and their programs never ask for them.

    @cached_property
    def interpret(self) -> Callable[..., None]:
        return _WITH_ARRAYS(self._library.address("interpret"))

    @cached_property
    def run_table(self) -> Callable[..., None]:
        return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(self._library.address("run_table"))

    def _reset(self) -> None:
        self.threads, self._growing = 1, threading.Lock()
        words = self._words
        words[:] = 0
        words[layout.WAIT] = ctypes.cast(_python.PyThread_acquire_lock, ctypes.c_void_p).value or 0
        words[layout.WAKE] = ctypes.cast(_python.PyThread_release_lock, ctypes.c_void_p).value or 0
        words[layout.YIELD] = yield_function()
        # Generated code reads each array's address itself: asking from Python takes a microsecond apiece.
        words[layout.TUPLE_ITEMS], words[layout.ARRAY_DATA] = (
            tuple.__basicsize__ // _WORD,
            object.__basicsize__ // _WORD,
        )

    def grow(self, threads: int) -> None:
        """Starts workers until, with the caller, there are that many. If one cannot start, the others cover for it."""
        with self._growing:
            for number in range(self.threads, threads):
                seat = self._words[layout.SEATS + number * layout.SEAT_WORDS :]
                seat[layout.LOCK], seat[layout.POOL], seat[layout.NUMBER] = _allocate_lock(), self.address, number
                _acquire_lock(int(seat[layout.LOCK]), 1)
                _start_thread(self._library.address("work"), seat.ctypes.data)
                self.threads = number + 1


_pools: dict[bytes, Pool] = {}


def shared_pool(code: bytes) -> Pool:
    """Programs from one release share one pool."""
    return _pools[code] if code in _pools else _pools.setdefault(code, Pool(code))
