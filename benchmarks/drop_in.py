"""Runs one program twice, with ONNX Runtime and through `tensmith exec`, and compares its answers and its speed.

A program is a function that loads its model, makes a first call, and returns `work(round, watch)`, which gives a dict
of answers. Each engine has a process of its own, and they take turns round by round.
"""

import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from statistics import median

from benchmarks.common import ROOT, milliseconds, print_header, print_row
from tensmith.timing import Stopwatch
from tensmith.tools.measure.compare import compare_outputs
from tensmith.tools.measure.engines import NO_TELEMETRY

LAUNCHERS = {"onnxruntime": [], "tensmith": ["-m", "tensmith", "exec"]}
# Idle thread pools spin for a while, which would take cores from the other engine.
PAUSE_SECONDS = 0.25


@dataclass(frozen=True)
class Round:
    seconds: float
    answers: dict


@contextmanager
def started(engine: str, program: Callable, folder: Path) -> Iterator[Callable[[int], Round]]:
    module = sys.modules[program.__module__].__spec__.name
    command = [sys.executable, *LAUNCHERS[engine], "-m", __spec__.name, module, program.__name__, str(folder)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | NO_TELEMETRY, **pipes) as process:

        def receive():
            try:
                return pickle.load(process.stdout)
            except EOFError:
                raise SystemExit(f"{program.__name__} ended with status {process.wait()} on {engine}") from None

        def play(number: int) -> Round:
            process.stdin.write(b"%d\n" % number)
            process.stdin.flush()
            return Round(*receive())

        if (found := receive()) != engine:
            raise SystemExit(f"{program.__name__} was meant to run on {engine}, but ran on {found}")
        yield play


def compare(programs: Mapping[str, Callable], folder: Path, rounds: int) -> bool:
    """Prints a table. Returns whether every answer agrees."""
    print_header("Program", "ONNX Runtime, ms", "Tensmith, ms", "Speed", "Largest relative error")
    agreed = True
    for title, program in programs.items():
        with started("onnxruntime", program, folder) as theirs, started("tensmith", program, folder) as ours:
            times, differences = {theirs: [], ours: []}, []
            for number in range(rounds):
                played = {play: play(number) for play in (theirs, ours)[:: -1 if number % 2 else 1]}
                differences += compare_outputs(played[ours].answers, played[theirs].answers)
                for play, result in played.items():
                    times[play].append(1e3 * result.seconds)
        if wrong := [difference for difference in differences if not difference.ok]:
            agreed = False
            print_row(title, "", "", "", f"WRONG: {wrong[0].name} {wrong[0].problem}")
            continue
        speed = median(a / b for a, b in zip(times[theirs], times[ours], strict=True))
        error = max(difference.relative_error or 0 for difference in differences)
        print_row(title, *(milliseconds(median(t)) for t in times.values()), f"{speed:.2f}x", f"{error:.0e}")
    return agreed


def serve(module: str, name: str, folder: str) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a program prints stays out of the replies

    def reply(answer: object) -> None:
        time.sleep(PAUSE_SECONDS)
        pickle.dump(answer, replies)
        replies.flush()

    work = getattr(import_module(module), name)(Path(folder))
    reply(sys.modules["onnxruntime"].__name__.partition(".")[0])
    for line in sys.stdin:
        watch = Stopwatch()
        answers = work(int(line), watch)
        reply((watch.seconds, answers))


if __name__ == "__main__":
    serve(*sys.argv[1:])
