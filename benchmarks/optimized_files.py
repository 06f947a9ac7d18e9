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
from tensmith.measure.compare import compare_outputs
from tensmith.measure.engines import Job
from tensmith.measure.worker import Worker, take_turns

MOST_ERROR = 1e-9
NAMES = [row for row in ROWS if "@" not in row]


def slimmed(path: Path, folder: Path) -> Path:
    import onnxslim

    if not (target := folder / f"{path.stem}.onnxslim.onnx").exists():
        onnx.save(onnxslim.slim(str(path)), target)
    return target


def medians_and_outputs(jobs: list[Job], seconds: float, starts: int) -> tuple[list[float], list[dict]]:
    """Two processes that run one file can differ by a tenth, so each file gets several, started in changing order."""
    medians = [[] for _ in jobs]
    for start in range(starts):
        order = [(place + start) % len(jobs) for place in range(len(jobs))]
        with ExitStack() as stack:
            workers = {place: stack.enter_context(Worker(jobs[place])) for place in order}
            for place, times in zip(order, take_turns(list(workers.values()), seconds / starts, warmup=2), strict=True):
                medians[place].append(statistics.median(times))
    return list(map(statistics.median, medians)), [workers[place].started.outputs for place in sorted(workers)]


def main(argv: list[str] | None = None) -> int:
    parser = parser_with_models(__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, metavar="MODEL", help=f"default: {' '.join(NAMES)}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=5.0, help="about how long to time each file")
    parser.add_argument("--starts", type=int, default=3, help="how many processes each file is timed in")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the files here, and reuse onnxslim's")
    arguments = parser.parse_args(argv)
    print_header("Model", "Nodes", "Original, ms", "Tensmith's file", "onnxslim's file", "Mean squared error")
    worst = 0.0
    for name in arguments.names:
        path, feeds = model_and_feeds(arguments.models, name)
        with ExitStack() as stack:
            folder = arguments.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
            folder.mkdir(parents=True, exist_ok=True)
            result = tensmith.optimize(path, seconds=0)  # As a user would: it is not shown the timed inputs.
            result.save(optimized := folder / f"{name}.tensmith.onnx")
            nodes = f"{result.report.before.nodes} to {result.report.after.nodes}"
            del result
            files = path, optimized, slimmed(path, folder)
            jobs = [Job("onnxruntime", str(file), feeds, arguments.threads) for file in files]
            (original, *others), (expected, *found) = medians_and_outputs(jobs, arguments.seconds, arguments.starts)
        ours, theirs = (compare_outputs(outputs, expected) for outputs in found)
        speedups = (
            f"{original / own:.2f}x" if all(difference.ok for difference in differences) else "wrong"
            for own, differences in zip(others, (ours, theirs), strict=True)
        )
        error = max(difference.mean_squared_error if difference.ok else float("inf") for difference in ours)
        print_row(name, nodes, milliseconds(1e3 * original), *speedups, f"{error:.0e}")
        worst = max(worst, error)
    print_machine(("tensmith", "onnxruntime", "onnxslim"))
    return int(worst > MOST_ERROR)


if __name__ == "__main__":
    sys.exit(main())
