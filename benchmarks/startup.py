"""From process start to first answer: a built file and a cached compile, against ONNX Runtime on the ONNX file."""

import os
import sys
import tempfile
from pathlib import Path
from statistics import median
from unittest import mock

import tensmith
from benchmarks.common import model_and_feeds, parser_with_models, print_header, print_machine, print_row
from tensmith.tools.measure.compare import compare_outputs
from tensmith.tools.measure.engines import TENSMITH, Job
from tensmith.tools.measure.worker import Worker


def first_answer(job: Job) -> tuple[float, float, dict]:
    """The seconds, the peak megabytes and the outputs."""
    with Worker(job) as worker:
        return worker.startup_seconds, (worker.peak_memory() or 0) / 1e6, worker.started.outputs


def main(argv: list[str] | None = None) -> int:
    parser = parser_with_models(__doc__)
    parser.add_argument("names", nargs="*", default=["resnet50"], metavar="MODEL")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args(argv)
    print_header("Model", "Start", "Seconds", "Against ONNX Runtime", "Peak MB", "Against ONNX Runtime")
    for name in arguments.names:
        path, feeds = model_and_feeds(arguments.models, name)
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict(os.environ, TENSMITH_CACHE=folder, TENSMITH_CACHE_MB="10000"),
        ):
            model, built = tensmith.compile(path), Path(folder) / "model.tsm"
            model.save(built)
            jobs = {
                "built file": Job(TENSMITH, str(built), feeds, model.threads),
                "cached compile": Job(TENSMITH, str(path), feeds, model.threads),
                "ONNX Runtime": Job("onnxruntime", str(path), feeds, model.threads),
            }
            del model
            rounds = [{label: first_answer(job) for label, job in jobs.items()} for _ in range(arguments.repeats)]
        figures = {label: [median(each[label][n] for each in rounds) for n in (0, 1)] for label in jobs}
        their_seconds, their_peak = figures["ONNX Runtime"]
        for label, (seconds, peak) in figures.items():
            if not compare_outputs(rounds[0][label][2], rounds[0]["ONNX Runtime"][2]).ok:
                print(f"{name}: the outputs of the {label} differ", file=sys.stderr)
                return 1
            ratios = f"{seconds / their_seconds:.2f}x", f"{peak / (their_peak or 1):.2f}x"
            print_row(name, label, f"{seconds:.2f}", ratios[0], f"{peak:.0f}", ratios[1])
    print_machine((TENSMITH, "onnxruntime"))
    return 0


if __name__ == "__main__":
    sys.exit(main())
