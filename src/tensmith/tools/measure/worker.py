"""One engine in a process of its own, so that engines share no threads, heap or libraries."""

import ctypes
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from tensmith.timing import Stopwatch, time_calls
from tensmith.tools.measure.child import Child
from tensmith.tools.measure.engines import Job, open_engine

_TURN_SECONDS = 0.25  # short beside the drift of a shared machine's speed, long beside a refill of the caches
_FEWEST_TURNS = 5  # so that two disturbed turns do not move a median


@dataclass(frozen=True)
class Started:
    """What an engine says once it has given its first answer."""

    outputs: dict[str, Any]
    version: str
    device: str
    threads: int | None
    precision: str
    default_precision: str


class Worker:
    """The parent's end. Use it in a `with` block, which ends the process."""

    def __init__(self, job: Job) -> None:
        self.name = job.engine
        with Stopwatch() as starting:
            self._child = Child(job.engine, Runner)
        try:
            with starting:
                self.started = self._child.call(Runner.start, job)
            self.startup_seconds = starting.seconds
            self.time_calls(0, 0)  # returns once the process is idle
        except BaseException:
            self._child.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._child.close()

    def time_calls(self, seconds: float, calls: int, warmup: int = 0) -> list[float]:
        """Each call's duration, over at least this long and this many calls. Returns once the engine is idle."""
        return self._child.call(Runner.time_calls, seconds, calls, warmup)

    def peak_memory(self) -> int | None:
        return self._child.call(Runner.peak_memory)


def take_turns(
    workers: Sequence[Worker],
    seconds: float,
    runs: int | None = None,
    warmup: int = 3,
    progress: Callable[[int, int], None] | None = None,
) -> list[list[float]]:
    """Each worker's call times: `runs` of them, or about `seconds` worth. Only one worker runs at a time."""
    warm = [worker.time_calls(0, warmup) for worker in workers]
    # A turn opens with an untimed call, which wakes the threads and refills the caches. Long calls do not notice.
    slowest = max(min(times, default=0.0) for times in warm)
    rewarm = int(warmup > 0 and slowest < _TURN_SECONDS)
    turns = max(_FEWEST_TURNS, round(seconds / max(slowest, _TURN_SECONDS)))
    turns = min(turns, runs or turns)
    times: list[list[float]] = [[] for _ in workers]
    for turn in range(turns):
        for position in range(len(workers)):
            index = (position + turn) % len(workers)  # nobody always goes first
            if runs is None:
                times[index] += workers[index].time_calls(seconds / turns, 1, rewarm)
            else:
                times[index] += workers[index].time_calls(0, len(range(turn, runs, turns)), rewarm)
        if progress:
            progress(turn + 1, turns)
    return times


class Runner:
    """The child's end."""

    def start(self, job: Job) -> Started:
        engine = open_engine(job)
        self._call = partial(engine.call, job.feeds)
        outputs = engine.named(self._call())
        return Started(
            outputs, engine.version, engine.device, engine.threads, engine.precision, engine.default_precision
        )

    def time_calls(self, seconds: float, calls: int, warmup: int) -> list[float]:
        time_calls(self._call, warmup)
        times = time_calls(self._call, calls, seconds)
        _wait_until_idle()
        return times

    def peak_memory(self) -> int | None:
        if sys.platform == "linux":  # there getrusage would report the parent's peak, if that was higher
            return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
        if sys.platform == "darwin":
            import resource

            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        if sys.platform == "win32":
            counters, this_process = (ctypes.c_size_t * 9)(), ctypes.c_void_p(-1)
            ctypes.WinDLL("kernel32").K32GetProcessMemoryInfo(this_process, counters, ctypes.sizeof(counters))
            return int(counters[1])  # PeakWorkingSetSize
        return None


def _wait_until_idle() -> None:
    """Thread pools spin for a while after their last job, which would take cores from the next engine."""
    pause = 0.02  # two ticks of the slowest scheduler clock, by which running threads are accounted
    for _ in range(100):
        used = time.process_time()
        time.sleep(pause)
        if time.process_time() - used < pause / 10:
            return
