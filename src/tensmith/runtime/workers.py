"""Threads that hash, compile and pack while their caller goes on. The kernels' own threads are in `pool.py`."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Self, TypeVar

from tensmith.progress import Progress, silently
from tensmith.runtime.system import address_space_left, usable_cores

MOST_WORKERS = 32
# Under a limit on addresses, LLVM aborts the process if a thread's stack and heap have taken what it needs.
_ADDRESSES_OF_A_THREAD = 1 << 28
T = TypeVar("T")


class Workers:
    """The caller is one of them once it waits, so the jobs get done even if no thread can start.

    None outlives the `with` block, so nothing goes on behind a compiled model.
    """

    def __init__(self, progress: Progress = silently) -> None:
        self._room = min(usable_cores(), MOST_WORKERS, address_space_left() // _ADDRESSES_OF_A_THREAD) - 1
        self._progress, self._jobs, self._threads = progress, list[Future[Any]](), list[threading.Thread]()
        self._queue: SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[object, ...]] | None] = SimpleQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for job in self._jobs:
            job.cancel()
        for _thread in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            thread.join()

    def start(self, work: Callable[..., T], *arguments: object) -> Future[T]:
        self._jobs.append(job := Future[T]())
        self._queue.put((job, work, arguments))
        if len(self._threads) < self._room:
            with suppress(RuntimeError):
                (thread := threading.Thread(target=self._serve, name="tensmith", daemon=True)).start()
                self._threads.append(thread)
        return job

    def _serve(self) -> None:
        while self._run_one(block=True):
            pass

    def _run_one(self, block: bool) -> bool:
        if (waiting := self._queue.get(block)) is None:
            return False
        job, work, arguments = waiting
        if job.set_running_or_notify_cancel():
            try:
                job.set_result(work(*arguments))
            except Exception as error:
                job.set_exception(error)
        return True

    def wait(self) -> None:
        """Raises what the first job to fail raised."""
        for done, job in enumerate(self._jobs, 1):
            with suppress(Empty):
                while not job.done():
                    self._run_one(block=False)
            job.result()
            self._progress("compiling kernels and packing weights", done, len(self._jobs))
