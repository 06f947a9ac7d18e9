"""One engine in a process of its own, so that engines share no threads, heap or libraries."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tensmith.errors import TensmithError, quoted
from tensmith.measure.engines import Job, failure_text, open_engine

_TURN_SECONDS = 0.25  # short beside the drift of a shared machine's speed, long beside a refill of the caches
_FEWEST_TURNS = 5


class EngineError(TensmithError):
    """An engine refused the model or its inputs, or died."""


@dataclass(frozen=True)
class Started:
    """What an engine says once it has given its first answer."""

    outputs: dict[str, Any]
    version: str
    device: str
    threads: int | None


class Worker:
    """The parent's end. Use it in a `with` block, which ends the process."""

    def __init__(self, job: Job) -> None:
        self.name = job.engine
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the worker)
        began = time.perf_counter()
        # Not multiprocessing: it would import the caller's main script again.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(path for path in sys.path if path)},
        )
        try:
            self.started: Started = self._ask(job)
            self.startup_seconds = time.perf_counter() - began
            self.time_calls(0, 0)  # returns once the process is idle
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        with suppress(OSError):
            self._process.__exit__(None, None, None)
        self._process.wait()
        self._log.close()

    def time_calls(self, seconds: float, calls: int, warmup: int = 0) -> list[float]:
        """Each call's duration, over at least this long and this many calls. Returns once the engine is idle."""
        times: list[float] = self._ask((seconds, calls, warmup))
        return times

    def peak_memory(self) -> int | None:
        peak: int | None = self._ask(None)
        return peak

    def _ask(self, request: object) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            reply = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status = self._process.wait()
            self._log.seek(0)
            last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            detail = f": {quoted(last_words, limit=300)}" if last_words else ""
            raise EngineError(f"{self.name}'s process ended with status {status}{detail}") from None
        if isinstance(reply, TensmithError):
            raise reply
        return reply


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


def serve() -> None:
    """The child's end: loads a job's engine, then answers requests until the parent goes away."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends this process
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever an engine prints stays out of the replies

    def reply(answer: object) -> None:
        pickle.dump(answer, replies)
        replies.flush()

    job: Job = pickle.load(requests)
    try:
        engine = open_engine(job)
        reply(Started(engine.named(engine.call(job.feeds)), engine.version, engine.device, engine.threads))
        while True:
            request = pickle.load(requests)
            reply(_time_calls(engine.call, job.feeds, *request) if request else _peak_memory())
    except EOFError:
        pass
    except TensmithError as error:
        reply(error)
    except Exception as error:
        reply(EngineError(f"{job.engine} failed: {failure_text(error)}"))


def _time_calls(call: Callable[[Any], Any], feeds: object, seconds: float, calls: int, warmup: int) -> list[float]:
    for _ in range(warmup):
        call(feeds)
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < calls or time.perf_counter() < end:
        began = time.perf_counter()
        call(feeds)
        times.append(time.perf_counter() - began)
    _wait_until_idle()
    return times


def _wait_until_idle() -> None:
    """Thread pools spin for a while after their last job, which would take cores from the next engine."""
    pause = 0.02  # two ticks of the slowest scheduler clock, by which running threads are accounted
    for _ in range(100):
        used = time.process_time()
        time.sleep(pause)
        if time.process_time() - used < pause / 10:
            return


def _peak_memory() -> int | None:
    if sys.platform == "linux":  # there getrusage would report the parent's peak, if that was higher
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None
