"""Tensmith beside ONNX Runtime and OpenVINO on the suite's models, as a Markdown table."""

import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

import tensmith
from benchmarks.chart import ratio_chart
from benchmarks.common import (
    cache_in,
    milliseconds,
    model_and_feeds,
    parser_with_models,
    print_header,
    print_machine,
    print_row,
)
from tensmith.backends.cpu.peak import measure_peak
from tensmith.files import atomic_write
from tensmith.tools.measure.engines import PEERS
from tensmith.tools.measure.flops import count_flops

# MODEL, or MODEL@BATCH.
ROWS = ("resnet50", "resnet50@32", "mobilenetv2", "vit", "distilbert", "minilm", "whisper", "unet", "widedeep")
# The mean counts each real model once. These two are toys, and would carry it.
LEFT_OUT_OF_MEAN = ("unet", "widedeep")
TITLES = ("Tensmith, ms", "ONNX Runtime, ms", "OpenVINO, ms", "Ratio", "Error", "Of peak", "Peak MB", "Compile, s")


def cells(result, share_of_peak: float) -> tuple[list[str], list[str]]:
    """A row's figures, and its problems. A row with a problem gets no ratio: the missing peer might be the faster."""
    ours = result.tensmith
    medians = {timing.engine: milliseconds(timing.median_ms) for timing in (ours, *result.peers)}
    problems = [*result.failures.values(), *(f"{p.engine}: {p.mismatch}" for p in result.peers if p.mismatch)]
    errors = [peer.relative_error for peer in result.peers if peer.relative_error is not None]
    return [
        *(medians.get(engine, "-") for engine in ("tensmith", *PEERS)),
        "-" if problems else f"{result.speedup:.2f}x",
        f"{max(errors):.0e}" if errors else "-",
        f"{share_of_peak:.0%}",
        f"{ours.peak_memory_bytes / 1e6:,.0f}" if ours.peak_memory_bytes else "-",
        f"{ours.startup_seconds:.1f}",
    ], problems


def main(argv: list[str] | None = None) -> int:
    parser = parser_with_models(__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS, metavar="MODEL[@BATCH]", help=f"default: {' '.join(ROWS)}")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seconds", type=float, default=5.0, help="about how long to time each engine on each row")
    parser.add_argument("--chart", type=Path, help="also draw the ratios in this SVG file")
    arguments = parser.parse_args(argv)
    jobs = {}
    for row in arguments.rows:
        name, _, batch = row.partition("@")
        label = f"{name}, batch {batch}" if batch else name
        jobs[label] = model_and_feeds(arguments.models, name, int(batch) if batch else None)

    print_header("Model", *TITLES)
    all_problems, ratios, peak = [], {}, None
    for label, (path, feeds) in jobs.items():
        try:
            with tempfile.TemporaryDirectory() as empty, cache_in(empty):
                result = tensmith.benchmark(
                    path, inputs=feeds, against=PEERS, threads=arguments.threads, seconds=arguments.seconds, strict=True
                )
            peak = peak or measure_peak(result.tensmith.threads)
            at_peak = count_flops(path, result.shapes) / peak.flops_per_second
            figures, problems = cells(result, 1e3 * at_peak / result.tensmith.median_ms)
            ratios |= {} if problems else {label: result.speedup}
        except tensmith.TensmithError as error:
            figures, problems = ["-"] * len(TITLES), [str(error)]
        print_row(label, *figures)
        all_problems += [f"{label}: {problem}" for problem in problems]
    counted = [ratio for label, ratio in ratios.items() if label not in LEFT_OUT_OF_MEAN and "batch" not in label]
    if peak and counted:
        print(f"\nGeometric mean of {len(counted)}: {geometric_mean(counted):.2f}x.", end=" ")
        print(f"Peak on {result.tensmith.threads} threads: {peak.flops_per_second / 1e9:.0f} GFLOP/s.")
    print_machine(("tensmith", *PEERS))
    if arguments.chart:
        with atomic_write(arguments.chart) as file:
            file.write(ratio_chart(ratios, "Speed, relative to the faster of ONNX Runtime and OpenVINO").encode())
    for problem in all_problems:
        print(problem, file=sys.stderr)
    return 1 if all_problems else 0


if __name__ == "__main__":
    sys.exit(main())
