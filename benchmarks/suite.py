"""Tensmith beside ONNX Runtime and OpenVINO on the suite's models, as a Markdown table."""

import os
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean
from unittest import mock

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
from tensmith.backends.cpu.isa import INSTRUCTION_SETS, PRECISIONS, best_for_host
from tensmith.backends.cpu.peak import measure_peak
from tensmith.files import atomic_write
from tensmith.tools.measure.engines import PEERS
from tensmith.tools.measure.flops import count_flops
from tensmith.tools.measure.processor import processor_name

# MODEL, or MODEL@BATCH.
ROWS = (
    "resnet50",
    "resnet50@32",
    "mobilenetv2",
    "vit",
    "distilbert",
    "minilm",
    "whisper",
    "diffusion",
    "yolo",
    "widedeep",
)
# The mean counts each real model once. These two are toys, and would carry it.
LEFT_OUT_OF_MEAN = ("unet", "widedeep")
# For each of our rows, the value of ONEDNN_MAX_CPU_ISA that holds OpenVINO to the same instructions. ONNX Runtime has
# no such switch: its kernels are chosen from CPUID alone, in mlas/lib/platform.cpp.
HELD = {"avx2": "AVX2", "avxvnni": "AVX2_VNNI", "avx512": "AVX512_CORE", "avx512vnni": "AVX512_CORE_VNNI"}
NAMES = {"tensmith": "Tensmith", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


def titles(unheld: tuple[str, ...]) -> list[str]:
    times = [f"{name}{' (not held)' * (engine in unheld)}, ms" for engine, name in NAMES.items()]
    by_default = ["OpenVINO's default, ms", "Ratio to it", "Its error"]
    return [*times, "Ratio", "Error", *by_default, "Of peak", "Peak MB", "Compile, s"]


def problems_of(result) -> list[str]:
    """A peer in 16 bits may be far from float32 by its own fault. Its error is shown, and its time still counts."""
    exact = [peer for peer in result.peers if peer.precision == "fp32"]
    return [*result.failures.values(), *(f"{peer.engine}: {peer.mismatch}" for peer in exact if peer.mismatch)]


def by_default(result):
    """OpenVINO as it runs for someone who sets no precision."""
    return next((each for each in (*result.peers_at_default, *result.peers) if each.engine == "openvino"), None)


def ratios_of(result, unheld: tuple[str, ...]) -> tuple[float, float]:
    """To the faster peer, and to OpenVINO's default."""
    fastest = min(peer.median_ms for peer in result.peers if peer.engine not in unheld)
    return fastest / result.tensmith.median_ms, by_default(result).median_ms / result.tensmith.median_ms


def cells(result, ratios: tuple[float, float] | None, share_of_peak: float, asked: str) -> list[str]:
    def time(timing, usual: str) -> str:
        if timing is None:
            return "-"
        return milliseconds(timing.median_ms) + f" ({timing.precision})" * (timing.precision != usual)

    def error(timing) -> str:
        return "-" if timing is None or timing.error_against_float32 is None else f"{timing.error_against_float32:.1e}"

    ours, default, peers = result.tensmith, by_default(result), {peer.engine: peer for peer in result.peers}
    to_faster, to_default = (f"{ratio:.2f}x" for ratio in ratios) if ratios else "--"
    return [
        time(ours, asked),
        *(time(peers.get(engine), "fp32") for engine in PEERS),
        to_faster,
        error(ours),
        time(default, "fp32"),
        to_default,
        error(default),
        f"{share_of_peak:.0%}",
        f"{ours.peak_memory_bytes / 1e6:,.0f}" if ours.peak_memory_bytes else "-",
        f"{ours.startup_seconds:.1f}",
    ]


def main(argv: list[str] | None = None) -> int:
    parser = parser_with_models(__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS, metavar="MODEL[@BATCH]", help=f"default: {' '.join(ROWS)}")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seconds", type=float, default=5.0, help="about how long to time each engine on each row")
    parser.add_argument("--precision", choices=PRECISIONS, default="fp32")
    parser.add_argument("--cpu", choices=HELD, help="hold the engines to these instructions; none of them has pairing")
    parser.add_argument("--chart", type=Path, help="also draw the ratios in this SVG file")
    arguments = parser.parse_args(argv)
    isa = INSTRUCTION_SETS[arguments.cpu] if arguments.cpu else best_for_host()
    if not isa.runs_here():
        parser.error(f"this processor lacks {isa.name}")
    limit = {"ONEDNN_MAX_CPU_ISA": HELD[isa.name]} if arguments.cpu else {}
    # In float32, ONNX Runtime gains from wider vectors and from nothing else that a row leaves out.
    unheld = ("onnxruntime",) * (isa.lanes < best_for_host().lanes)
    options = {"threads": arguments.threads, "seconds": arguments.seconds, "precision": arguments.precision}
    options |= {"_isa": isa} if limit else {}
    jobs = {}
    for row in arguments.rows:
        name, _, batch = row.partition("@")
        label = f"{name}, batch {batch}" if batch else name
        jobs[label] = model_and_feeds(arguments.models, name, int(batch) if batch else None)

    print_header("Model", *titles(unheld))
    all_problems, ratios, peak = [], {}, None
    for label, (path, feeds) in jobs.items():
        try:
            with tempfile.TemporaryDirectory() as empty, cache_in(empty), mock.patch.dict(os.environ, limit):
                result = tensmith.benchmark(path, inputs=feeds, against=PEERS, strict=True, **options)
            peak = peak or measure_peak(result.tensmith.threads)
            at_peak = count_flops(path, result.shapes) / peak.flops_per_second
            # A row with a problem gets no ratio: the missing peer might be the faster.
            if not (problems := problems_of(result)):
                ratios[label] = ratios_of(result, unheld)
            figures = cells(result, ratios.get(label), 1e3 * at_peak / result.tensmith.median_ms, arguments.precision)
        except tensmith.TensmithError as error:
            figures, problems = ["-"] * len(titles(unheld)), [str(error)]
        print_row(label, *figures)
        all_problems += [f"{label}: {problem}" for problem in problems]

    setting = f"Tensmith in {arguments.precision}, with its {isa.name} kernels"
    print(f"\n{setting}. Errors are against ONNX Runtime in float32.")
    if limit:
        left_out = ", so the ratio leaves it out" if unheld else ""
        print(f"OpenVINO is held to {HELD[isa.name]}, except in the float32 MatMuls that it gives to MLAS.")
        print(f"ONNX Runtime cannot be held{left_out}.")
    counted = [pair for label, pair in ratios.items() if label not in LEFT_OUT_OF_MEAN and "batch" not in label]
    for title, column in zip(("the faster peer", "OpenVINO's default"), zip(*counted, strict=True), strict=False):
        mean = geometric_mean(column)
        print(f"Geometric mean of {len(column)} against {title}: {mean:.2f}x; lowest {min(column):.2f}x.")
    if peak:
        rate = f"{peak.flops_per_second / 1e9:.0f} GFLOP/s"
        print(f"This processor's float32 peak on {result.tensmith.threads} threads: {rate}.")
    print_machine(("tensmith", *PEERS))
    if arguments.chart:
        title = f"Speed, relative to {'OpenVINO' if unheld else 'the faster of ONNX Runtime and OpenVINO'}"
        to_faster = {label: pair[0] for label, pair in ratios.items()}
        with atomic_write(arguments.chart) as file:
            file.write(ratio_chart(to_faster, title, (setting, processor_name())).encode())
    for problem in all_problems:
        print(problem, file=sys.stderr)
    return 1 if all_problems else 0


if __name__ == "__main__":
    sys.exit(main())
