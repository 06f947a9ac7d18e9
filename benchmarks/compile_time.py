"""From process start to first answer: Tensmith with an empty cache, against ONNX Runtime."""

import os
import sys
import tempfile
from statistics import median
from unittest import mock

from benchmarks.common import model_and_feeds, parser_with_models, print_header, print_machine, print_row
from tensmith.tools.measure.compare import compare_outputs
from tensmith.tools.measure.engines import TENSMITH, Job
from tensmith.tools.measure.worker import Worker


def first_answer(job: Job) -> Worker:
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, TENSMITH_CACHE=cache),
        Worker(job) as worker,
    ):
        return worker


def main(argv: list[str] | None = None) -> int:
    parser = parser_with_models(__doc__)
    parser.add_argument("names", nargs="*", default=["resnet50"], metavar="MODEL")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args(argv)
    print_header("Model", "Tensmith, s", "ONNX Runtime, s", "Ratio")
    for name in arguments.names:
        path, feeds = model_and_feeds(arguments.models, name)
        path.read_bytes()  # neither engine should be the one that waits for the disk
        ours, theirs = [], []
        for _ in range(arguments.repeats):
            ours.append(first_answer(Job(TENSMITH, str(path), feeds)))
            theirs.append(first_answer(Job("onnxruntime", str(path), feeds, ours[0].started.threads)))
        if not compare_outputs(ours[0].started.outputs, theirs[0].started.outputs).ok:
            print(f"{name}: the outputs differ", file=sys.stderr)
            return 1
        compiling, loading = (median(worker.startup_seconds for worker in side) for side in (ours, theirs))
        print_row(name, f"{compiling:.2f}", f"{loading:.2f}", f"{compiling / loading:.1f}x")
    print_machine((TENSMITH, "onnxruntime"))
    return 0


if __name__ == "__main__":
    sys.exit(main())
