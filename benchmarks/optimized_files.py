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


def main(argv: list[str] | None = None) -> int:
    parser = parser_with_models(__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, metavar="MODEL", help=f"default: {' '.join(NAMES)}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=5.0, help="about how long to time each file")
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
            jobs = (
                Job("onnxruntime", str(f), feeds, arguments.threads) for f in (path, optimized, slimmed(path, folder))
            )
            workers = [stack.enter_context(Worker(job)) for job in jobs]
            original, *others = map(statistics.median, take_turns(workers, arguments.seconds))
        expected, *found = (worker.started.outputs for worker in workers)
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
