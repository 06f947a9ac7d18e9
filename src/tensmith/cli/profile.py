"""`tensmith profile`."""

from itertools import takewhile
from typing import TYPE_CHECKING, Annotated

import typer

from tensmith.cli import options as o
from tensmith.cli.output import compile_with_bar, print_json, print_table, say, shapes_text

if TYPE_CHECKING:
    from tensmith.measure.profile import KernelRow

_FIGURES = ("ms", "time", "rate", "of peak")


def profile(
    model: o.ModelPath,
    inputs: o.Inputs = None,
    shape: o.ShapeList = None,
    batch: o.Batch = None,
    seed: o.Seed = 0,
    runs: Annotated[int, typer.Option(min=1, help="Each kernel's time is the median of this many runs.")] = 10,
    top: Annotated[int | None, typer.Option(min=0, help="List only this many kernels, slowest first.")] = None,
    threads: o.Threads = None,
    device: o.Device = "cpu",
    precision: o.Precision = "fp32",
    strict: o.Strict = False,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Show each kernel's time, the ONNX nodes it covers, and its share of this machine's peak."""
    from tensmith.frontend.source import load_source
    from tensmith.measure import profile as profiling

    source = load_source(model)
    feeds = o.feeds_for(source, inputs, shape, batch, seed)
    compiled = compile_with_bar(source, threads=threads, device=device, precision=precision, strict=strict)
    result = profiling.profile(compiled, feeds, runs)
    if as_json:
        print_json(result)
        return
    kernels = list(enumerate(result.kernels, 1))
    if top is not None:
        kernels = sorted(kernels, key=lambda kernel: -kernel[1].ms)[:top]
    say(f"Inputs: {shapes_text(result.shapes)}")
    if kernels:
        rows = ((index, row.kind, *_figures(row), _nodes_text(row.nodes)) for index, row in kernels)
        print_table(("#", "kernel", *_FIGURES, "ONNX nodes"), rows, left=(1, 6))
        say()
    print_table(("kind", *_FIGURES, "ONNX nodes"), ((row.kind, *_figures(row), len(row.nodes)) for row in result.kinds))
    say(
        f"{len(result.kernels)} kernels take {result.total_ms:.3f} ms. Measured peak on {result.threads} thread(s): "
        f"{result.peak_gflops_per_second:.0f} GFLOP/s, {result.peak_gigabytes_per_second:.0f} GB/s.",
        "bold",
    )


def _figures(row: "KernelRow") -> tuple[str, ...]:
    by_compute = row.bound == "compute"
    rate = f"{row.gflops_per_second:.1f} GFLOP/s" if by_compute else f"{row.gigabytes_per_second:.1f} GB/s"
    return f"{row.ms:.3f}", f"{row.share_of_time:.1%}", rate, f"{row.share_of_peak:.0%}"


def _nodes_text(nodes: tuple[str, ...]) -> str:
    """Exporters name nodes by their module path, so the path that they share is written once."""
    levels = zip(*(node.split("/")[:-1] for node in nodes), strict=False)
    shared = "/".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))
    if len(nodes) < 2 or not shared:
        return ", ".join(nodes)
    return f"{shared}/{{{', '.join(node[len(shared) + 1 :] for node in nodes)}}}"
