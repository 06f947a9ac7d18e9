"""From process start to first answer, with an empty cache, a warm one and a built file, against ONNX Runtime."""

import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean, median

import tensmith
from benchmarks.common import (
    cache_in,
    first_answer,
    model_and_feeds,
    parser_with_models,
    print_header,
    print_machine,
    print_row,
)
from tensmith.runtime.pool import thread_count
from tensmith.tools.measure.compare import compare_outputs
from tensmith.tools.measure.engines import TENSMITH, Job

# Those of 100 MB or more.
MODELS = ["resnet50", "vit", "distilbert", "wav2vec2", "convnext"]
STARTS, PEER = ("empty cache", "cached compile", "built file"), "ONNX Runtime"


def one_round(path: Path, feeds: dict) -> dict:
    threads = thread_count(None)
    path.read_bytes()  # Neither engine should be the one that waits for the disk.
    with tempfile.TemporaryDirectory() as folder, cache_in(folder):
        found = {start: first_answer(Job(TENSMITH, str(path), feeds, threads)) for start in STARTS[:2]}
        tensmith.compile(path).save(built := Path(folder) / "model.tsm")
        found["built file"] = first_answer(Job(TENSMITH, str(built), feeds, threads))
    return found | {PEER: first_answer(Job("onnxruntime", str(path), feeds, threads))}


def main(argv: list[str] | None = None) -> int:
    parser = parser_with_models(__doc__)
    parser.add_argument("names", nargs="*", default=MODELS, metavar="MODEL")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args(argv)
    print_header("Model", "Start", "Seconds", f"Against {PEER}", "Peak MB", f"Against {PEER}")
    ratios = {start: [] for start in (*STARTS, PEER)}
    for name in arguments.names:
        rounds = [one_round(*model_and_feeds(arguments.models, name)) for _ in range(arguments.repeats)]
        figures = {start: [median(each[start][n] for each in rounds) for n in (0, 1)] for start in ratios}
        for start, (seconds, peak) in figures.items():
            if not compare_outputs(rounds[0][start].outputs, rounds[0][PEER].outputs).ok:
                print(f"{name}: the outputs with the {start} differ", file=sys.stderr)
                return 1
            ratios[start].append(own := (seconds / figures[PEER][0], (peak or 1) / (figures[PEER][1] or 1)))
            print_row(name, start, f"{seconds:.2f}", f"{own[0]:.2f}x", f"{peak:.0f}", f"{own[1]:.2f}x")
    for start in STARTS:
        time, memory = (f"{geometric_mean(column):.2f}x" for column in zip(*ratios[start], strict=True))
        print_row("geometric mean", start, "", time, "", memory)
    print_machine((TENSMITH, "onnxruntime"))
    return 0


if __name__ == "__main__":
    sys.exit(main())
