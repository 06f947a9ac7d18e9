"""ONNX Runtime, at its highest optimization level, on the suite's files: original, optimized, and from onnxslim."""

import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import onnx

import tensmith
from benchmarks.common import milliseconds, model_and_feeds, parser_with_models, print_header, print_machine, print_row
from benchmarks.suite import ROWS
from tensmith import timing
from tensmith.tools.measure.compare import compare_outputs
from tensmith.tools.measure.engines import Job
from tensmith.tools.measure.worker import Worker

MOST_ERROR = 1e-9
NAMES = [row for row in ROWS if "@" not in row]
# A shared machine's speed jumps by a third every second or so. A round of such turns mostly falls between two jumps.
TURN_SECONDS = 0.05


def optimized(path: Path, folder: Path) -> Path:
    if not (target := folder / f"{path.stem}.tensmith.onnx").exists():
        tensmith.optimize(path, seconds=0).save(target)  # As a user would: it is not shown the timed inputs.
    return target


def slimmed(path: Path, folder: Path) -> Path:
    if not (target := folder / f"{path.stem}.onnxslim.onnx").exists():
        import onnxslim

        onnx.save(onnxslim.slim(str(path)), target)
    return target


def rounds_and_outputs(jobs: list[Job], seconds: float, starts: int) -> tuple[list[list[float]], list[dict]]:
    """Each job's time in each round. Two processes that run one file can differ, so each file gets several."""
    rounds = []
    for start in range(starts):
        order = [(place + start) % len(jobs) for place in range(len(jobs))]
        with ExitStack() as stack:
            workers = {place: stack.enter_context(Worker(jobs[place])) for place in order}
            is_short = min(min(worker.time_calls(0, 1)) for worker in workers.values()) < 2 * TURN_SECONDS
            for _ in timing.rounds(seconds / starts, 1):
                order = [*order[1:], order[0]]
                # An untimed call wakes the threads and refills the caches, which a long call does not notice.
                turns = {place: workers[place].time_calls(TURN_SECONDS, 1, int(is_short)) for place in order}
                rounds.append([statistics.median(turns[place]) for place in sorted(turns)])
    return rounds, [workers[place].started.outputs for place in sorted(workers)]


def main(argv: list[str] | None = None) -> int:
    parser = parser_with_models(__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, metavar="MODEL", help=f"default: {' '.join(NAMES)}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=20.0, help="about how long to time each row")
    parser.add_argument("--starts", type=int, default=2, help="how many processes each file is timed in")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the files here, and reuse those that are")
    arguments = parser.parse_args(argv)
    titles = "Tensmith's file", "onnxslim's file", "Original again"
    print_header("Model", "Nodes", "Original, ms", *titles, "Mean squared error")
    worst = 0.0
    for name in arguments.names:
        path, feeds = model_and_feeds(arguments.models, name)
        with ExitStack() as stack:
            folder = arguments.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
            folder.mkdir(parents=True, exist_ok=True)
            files = path, optimized(path, folder), slimmed(path, folder), path  # The last shows the noise.
            nodes = " to ".join(str(len(onnx.load(file).graph.node)) for file in files[:2])
            jobs = [Job("onnxruntime", str(file), feeds, arguments.threads) for file in files]
            rounds, (expected, *found) = rounds_and_outputs(jobs, arguments.seconds, arguments.starts)
        compared = [compare_outputs(outputs, expected) for outputs in found]
        speedups = (
            f"{statistics.median(times[0] / times[place] for times in rounds):.2f}x" if differences.ok else "wrong"
            for place, differences in enumerate(compared, 1)
        )
        error = max(difference.mean_squared_error if difference.ok else float("inf") for difference in compared[0])
        original = milliseconds(1e3 * statistics.median(times[0] for times in rounds))
        print_row(name, nodes, original, *speedups, f"{error:.0e}")
        worst = max(worst, error)
    print_machine(("tensmith", "onnxruntime", "onnxslim"))
    return int(worst > MOST_ERROR)


if __name__ == "__main__":
    sys.exit(main())
