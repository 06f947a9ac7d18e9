"""Tensmith beside ONNX Runtime and OpenVINO on the suite's models, as a Markdown table."""

import sys

import tensmith
from benchmarks.common import milliseconds, model_and_feeds, parser_with_models, print_header, print_machine, print_row
from tensmith.measure.engines import PEERS

# MODEL, or MODEL@BATCH.
ROWS = ("resnet50", "resnet50@32", "mobilenetv2", "vit", "distilbert", "minilm", "whisper", "unet", "widedeep")


def cells(result) -> tuple[list[str], list[str]]:
    """A row's figures, and its problems. A row with a problem gets no ratio: the missing peer might be the faster."""
    medians = {timing.engine: milliseconds(timing.median_ms) for timing in (result.tensmith, *result.peers)}
    problems = [*result.failures.values(), *(f"{p.engine}: {p.mismatch}" for p in result.peers if p.mismatch)]
    errors = [peer.relative_error for peer in result.peers if peer.relative_error is not None]
    figures = [str(result.tensmith.threads), *(medians.get(engine, "-") for engine in ("tensmith", *PEERS))]
    return [*figures, "-" if problems else f"{result.speedup:.2f}x", f"{max(errors):.0e}" if errors else "-"], problems


def main(argv: list[str] | None = None) -> int:
    parser = parser_with_models(__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS, metavar="MODEL[@BATCH]", help=f"default: {' '.join(ROWS)}")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seconds", type=float, default=5.0, help="about how long to time each engine on each row")
    arguments = parser.parse_args(argv)
    jobs = {}
    for row in arguments.rows:
        name, _, batch = row.partition("@")
        label = f"{name}, batch {batch}" if batch else name
        jobs[label] = model_and_feeds(arguments.models, name, int(batch) if batch else None)

    print_header("Model", "Threads", "Tensmith, ms", "ONNX Runtime, ms", "OpenVINO, ms", "Against the faster", "Error")
    all_problems = []
    for label, (path, feeds) in jobs.items():
        try:
            result = tensmith.benchmark(
                path, inputs=feeds, against=PEERS, threads=arguments.threads, seconds=arguments.seconds, strict=True
            )
            figures, problems = cells(result)
        except tensmith.TensmithError as error:
            figures, problems = ["-"] * 6, [str(error)]
        print_row(label, *figures)
        all_problems += [f"{label}: {problem}" for problem in problems]
    print_machine(("tensmith", *PEERS))
    for problem in all_problems:
        print(problem, file=sys.stderr)
    return 1 if all_problems else 0


if __name__ == "__main__":
    sys.exit(main())
