"""Threads that compile kernels and pack weights while the main one goes on generating."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

from tensmith.progress import Progress
from tensmith.runtime.system import usable_cores

MOST_WORKERS = 32
T = TypeVar("T")


class Workers:
    """None of them outlives the `with` block, so nothing goes on behind a compiled model."""

    def __init__(self, progress: Progress) -> None:
        self._threads = ThreadPoolExecutor(min(usable_cores(), MOST_WORKERS), "tensmith")
        self._progress, self._jobs = progress, list[Future[Any]]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)

    def start(self, job: Callable[..., T], *arguments: object) -> Future[T]:
        try:
            self._jobs.append(self._threads.submit(job, *arguments))
        except RuntimeError as error:  # There is no room for another thread's stack.
            raise MemoryError(error) from None
        return self._jobs[-1]

    def wait(self) -> None:
        for done, job in enumerate(self._jobs, 1):
            job.result()
            self._progress("compiling kernels and packing weights", done, len(self._jobs))
