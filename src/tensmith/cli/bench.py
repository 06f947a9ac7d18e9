"""`tensmith bench`."""

from typing import TYPE_CHECKING, Annotated

import typer

from tensmith.cli import options as o
from tensmith.cli.output import FAILED_CHECK, number, print_json, print_table, progress_bar, say, shapes_text

if TYPE_CHECKING:
    from tensmith.measure.benchmarking import Benchmark, Timing

Seconds = Annotated[float, typer.Option(min=0, help="About how long to time each engine.")]


def bench(
    model: o.ModelPath,
    against: Annotated[str, typer.Option(metavar="PEERS", help="onnxruntime, openvino, or both with a comma.")] = "",
    inputs: o.Inputs = None,
    shape: o.ShapeList = None,
    batch: o.Batch = None,
    seed: o.Seed = 0,
    seconds: Seconds = 3.0,
    runs: Annotated[int | None, typer.Option(min=1, help="Time exactly this many calls instead.")] = None,
    warmup: Annotated[int, typer.Option(min=0, help="Untimed calls before the timing.")] = 3,
    tolerance: o.Tolerance = None,
    threads: o.Threads = None,
    device: o.Device = "cpu",
    precision: o.Precision = "fp32",
    strict: o.Strict = False,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Time a model, alone or beside other engines."""
    from tensmith.frontend.source import load_source
    from tensmith.measure.benchmarking import benchmark

    source = load_source(model)
    with progress_bar() as progress:
        result = benchmark(
            source,
            inputs=o.given_inputs(inputs, source),
            shapes=o.parse_shapes(shape, source),
            batch=batch,
            against=against,
            threads=threads,
            device=device,
            seconds=seconds,
            runs=runs,
            warmup=warmup,
            tolerance=tolerance,
            seed=seed,
            progress=progress,
            precision=precision,
            strict=strict,
        )
    if as_json:
        print_json(result)
    else:
        print_benchmark(result)
    if not result.ok:
        raise typer.Exit(FAILED_CHECK)


def print_benchmark(result: "Benchmark") -> None:
    columns = [_column(timing) for timing in (result.tensmith, *result.peers)]
    say(f"Inputs: {shapes_text(result.shapes)}")
    header, *rows = ([label, *(column[label] for column in columns)] for label in columns[0])
    print_table(header, rows if result.peers else rows[:-1])
    for reason in result.failures.values():
        say(reason, "yellow")
    for peer in result.peers:
        if peer.mismatch:
            say(f"{peer.engine} disagrees, so its time does not count: {peer.mismatch}", "red")
        if peer.device != result.tensmith.device.partition(":")[0]:
            say(f"{peer.engine} ran on {peer.device}, not on {result.tensmith.device}.", "yellow")
    if result.speedup is not None:
        say(f"Tensmith runs at {result.speedup:.2f}x the speed of {result.fastest_peer}.", "bold")


def _column(timing: "Timing") -> dict[str, object]:
    digits = ",.2f" if timing.median_ms >= 1 else ".4f"
    memory = timing.peak_memory_bytes
    return {
        "": timing.engine,
        "version": timing.version,
        "device": timing.device,
        "threads": timing.threads,
        "timed calls": timing.runs,
        "median, ms": number(timing.median_ms, digits),
        "mean, ms": number(timing.mean_ms, digits),
        "deviation, ms": number(timing.deviation_ms, digits),
        "min, ms": number(timing.min_ms, digits),
        "p99, ms": number(timing.p99_ms, digits),
        "max, ms": number(timing.max_ms, digits),
        "samples/s": number(timing.samples_per_second, ",.1f"),
        "start-up, s": number(timing.startup_seconds, ".2f"),
        "peak memory, MB": number(memory and memory / 1e6, ",.0f"),
        "output difference": number(timing.relative_error, ".1e"),
    }
