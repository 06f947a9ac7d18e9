"""`tensmith profile`."""

from typing import Annotated

import typer

from tensmith.cli import options as o
from tensmith.cli.output import compile_with_bar, print_json, print_table, say, shapes_text
from tensmith.cli.report.kernels import add_profile, kernels_table, kinds_table
from tensmith.cli.report.page import Page


def profile(
    model: o.RunnablePath,
    inputs: o.Inputs,
    target: o.Target,
    runs: Annotated[int, typer.Option(min=1, help="Each kernel's time is the median of this many runs.")] = 10,
    top: Annotated[int | None, typer.Option(min=0, help="List only this many kernels, slowest first.")] = None,
    html: o.Html = None,
    as_json: o.Json = False,
) -> None:
    """Show each kernel's time, the ONNX nodes it covers, and its share of this machine's peak."""
    from tensmith.tools.measure import profile as profiling
    from tensmith.tools.measure.opening import open_model

    o.check_destination(html, model, *inputs.files or ())
    source = open_model(model)
    feeds = inputs.feeds(source)
    compiled = compile_with_bar(source, **vars(target))
    result = profiling.profile(compiled, feeds, runs)
    if html:
        page = Page("profile", model, f"Inputs: {shapes_text(result.shapes)}")
        rate = sum(row.flops for row in result.kernels) / (result.total_ms or 1) / 1e6
        page.figures(
            (f"{result.total_ms:.4g} ms", "in kernels"),
            (len(result.kernels), "kernels"),
            (f"{rate:.3g}", "GFLOP/s overall"),
            (f"{result.peak_gflops_per_second:.0f}", f"GFLOP/s peak on {result.threads} thread(s)"),
        )
        add_profile(page, result)
        page.write(html)
    if as_json:
        print_json(result)
        return
    say(f"Inputs: {shapes_text(result.shapes)}")
    if result.kernels[:top]:
        print_table(*kernels_table(result, top))
        say()
    print_table(*kinds_table(result))
    say(
        f"{len(result.kernels)} kernels take {result.total_ms:.3f} ms. Measured peak on {result.threads} thread(s): "
        f"{result.peak_gflops_per_second:.0f} GFLOP/s, {result.peak_gigabytes_per_second:.0f} GB/s.",
        "bold",
    )
