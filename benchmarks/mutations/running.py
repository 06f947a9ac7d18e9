"""Tries mutants in a child process, whose death is an outcome like any other."""

import multiprocessing
import os
import resource
import signal
import traceback
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection

import tensmith
from benchmarks.mutations.models import mutant
from tensmith.tools.measure.feeds import make_feeds

FINE = ("result", "error")
_LONGEST_MESSAGE = 800


def outcome(data: bytes) -> tuple[str, str]:
    """One of `FINE`, or "fault" and what went wrong."""
    try:
        model = tensmith.compile(data, threads=1)
        ranked = (port for port in model.inputs if port.shape is not None)
        shapes = {port.name: [n if isinstance(n, int) else 2 for n in port.shape] for port in ranked}
        model.run(make_feeds(model.inputs, shapes))
    except tensmith.TensmithError as error:
        clear = str(error).isprintable() and 0 < len(str(error)) <= _LONGEST_MESSAGE
        return ("error", "") if clear else ("fault", f"the message is not one short line: {str(error)[:200]!r}")
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return "fault", f"{type(error).__name__} at {place.filename}:{place.lineno}: {str(error)[:200]!r}"
    return "result", ""


def _serve(seeds: list[int], seconds: float, megabytes: int, replies: Connection) -> None:
    os.environ["TENSMITH_CACHE_MB"] = "0"
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_AS, (megabytes << 20, megabytes << 20))
    for seed in seeds:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # CPU time, so that a busy machine fails nothing. It kills.
        replies.send(outcome(mutant(seed)))


def outcomes(seeds: list[int], seconds: float = 10, megabytes: int = 3000) -> Iterator[tuple[int, str, str]]:
    """Each seed, its outcome, and any detail. A child does the work, and is replaced if it dies."""
    context, waiting = multiprocessing.get_context("spawn"), seeds[::-1]
    while waiting:
        replies, theirs = context.Pipe(duplex=False)
        child = context.Process(target=_serve, args=(waiting[::-1], seconds, megabytes, theirs), daemon=True)
        child.start()
        theirs.close()
        try:
            while waiting:
                seed = waiting.pop()
                yield seed, *replies.recv()
        except EOFError:
            child.join()
            yield seed, "hang" if child.exitcode == -signal.SIGPROF else "crash", f"exit code {child.exitcode}"
        finally:
            child.kill()
            child.join()
