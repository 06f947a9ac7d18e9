"""`tensmith bench`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

import tensmith
from tensmith.cli import options as o
from tensmith.cli.output import FAILED_CHECK, number, print_json, print_table, progress_bar, say, shapes_text
from tensmith.cli.report.kernels import add_profile_of
from tensmith.cli.report.page import Page

if TYPE_CHECKING:
    from tensmith.tools.measure.benchmarking import Benchmark, Timing

Seconds = Annotated[float, typer.Option(min=0, help="About how long to time each engine.")]


@dataclass(frozen=True)
class Targets(o.Target):
    device: Annotated[str, typer.Option(help="Where to run. Several, as in cpu,cuda, are timed side by side.")] = "cpu"


def bench(
    model: o.RunnablePath,
    inputs: o.Inputs,
    target: Targets,
    against: Annotated[str, typer.Option(metavar="PEERS", help="onnxruntime, openvino, or both with a comma.")] = "",
    seconds: Seconds = 3.0,
    runs: Annotated[int | None, typer.Option(min=1, help="Time exactly this many calls instead.")] = None,
    warmup: Annotated[int, typer.Option(min=0, help="Untimed calls before the timing.")] = 3,
    tolerance: o.Tolerance = None,
    html: o.Html = None,
    as_json: o.Json = False,
) -> None:
    """Time a model, alone or beside other engines."""
    from tensmith.tools.measure.opening import open_model

    o.check_destination(html, model, *inputs.files or ())
    source = open_model(model)
    options = inputs.keywords(source) | vars(target)
    with progress_bar() as progress:
        result = tensmith.benchmark(
            source,
            against=against,
            seconds=seconds,
            runs=runs,
            warmup=warmup,
            tolerance=tolerance,
            progress=progress,
            **options,
        )
    if html:
        page, last = _page(model, result), target.device.rpartition(",")[2].strip()
        profiled = vars(target) | {"device": last, "precision": "fp32" if last == "cpu" else target.precision}
        add_profile_of(page, source, lambda: inputs.feeds(source), **profiled)
        page.write(html)
    if as_json:
        print_json(result)
    else:
        print_benchmark(result)
    if not result.ok:
        raise typer.Exit(FAILED_CHECK)


def print_benchmark(result: "Benchmark") -> None:
    say(f"Inputs: {shapes_text(result.shapes)}")
    say(f"Processor: {result.processor}")
    print_table(*_table(result))
    for warning, colour in _warnings(result):
        say(warning, colour)
    if result.speedup is not None:
        say(f"Tensmith runs at {result.speedup:.2f}x the speed of {result.fastest_peer}.", "bold")
    for line in _at_defaults(result):
        say(line, "bold")


def _at_defaults(result: "Benchmark") -> Iterator[str]:
    for peer in result.peers_at_default if result.ok else ():
        ratio = peer.median_ms / result.tensmith.median_ms
        theirs = f"{peer.engine} at its default, {peer.precision}"
        yield f"Tensmith in {result.tensmith.precision} runs at {ratio:.2f}x the speed of {theirs}."


def _named(result: "Benchmark") -> list[tuple[str, "Timing"]]:
    alike = [(timing.engine, timing) for timing in (result.tensmith, *result.other_devices, *result.peers)]
    return alike + [(f"{timing.engine}, default", timing) for timing in result.peers_at_default]


def _page(model: str, result: "Benchmark") -> Page:
    page, ours = Page("bench", model, f"Inputs: {shapes_text(result.shapes)}"), result.tensmith
    page.figures(
        (result.speedup and f"{result.speedup:.2f}x", f"the speed of {result.fastest_peer}"),
        (f"{ours.median_ms:.4g} ms", "median call"),
        (f"{ours.p99_ms:.4g} ms", "99th percentile"),
        (f"{ours.samples_per_second:,.1f}", "samples a second"),
    )
    for warning, _ in _warnings(result):
        page.warning(warning)
    about = f"Each has its own process and they take turns, on {result.processor}. Shorter is better."
    page.heading("Engines", " ".join([about, *_at_defaults(result)]))
    if result.peers:
        timings = [(name, timing) for name, timing in _named(result) if timing not in result.other_devices]
        medians = ((name, f"{timing.median_ms:.4g}") for name, timing in timings)
        page.table(("engine", "median, ms"), medians, bars=[timing.median_ms for _, timing in timings])
        page.heading("In full")
    page.table(*_table(result))
    return page


def _table(result: "Benchmark") -> tuple[list[object], list[list[object]]]:
    columns = [_column(*each) for each in _named(result)]
    header, *rows = ([label, *(column[label] for column in columns)] for label in columns[0])
    # Alone, it has nothing to differ from, except its own float32.
    return header, rows if len(columns) > 1 else rows[: -2 if result.tensmith.precision == "fp32" else -1]


def _warnings(result: "Benchmark") -> Iterator[tuple[str, str]]:
    """Each with its colour in a terminal."""
    for reason in result.failures.values():
        yield reason, "yellow"
    for other in result.other_devices:
        if other.mismatch:
            yield f"{other.device} disagrees with {result.tensmith.device}: {other.mismatch}", "red"
    for peer in result.peers:
        if peer.mismatch:
            yield f"{peer.engine} disagrees, so its time does not count: {peer.mismatch}", "red"
        if peer.device != result.tensmith.device.partition(":")[0]:
            yield f"{peer.engine} ran on {peer.device}, not on {result.tensmith.device}.", "yellow"


def _column(name: str, timing: "Timing") -> dict[str, object]:
    digits = ",.2f" if timing.median_ms >= 1 else ".4f"
    memory = timing.peak_memory_bytes
    return {
        "": name,
        "version": timing.version,
        "device": timing.device,
        "precision": timing.precision,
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
        "error against float32": number(timing.error_against_float32, ".1e"),
        "output difference": number(timing.relative_error, ".1e"),
    }
