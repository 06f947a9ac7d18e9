"""`tensmith profile`."""

from typing import Annotated

import typer

from tensmith.cli import options as o
from tensmith.cli.output import compile_with_bar, print_json, print_table, say, say_each, shapes_text
from tensmith.cli.report.kernels import add_profile, kernels_table, kinds_table
from tensmith.cli.report.page import Page
from tensmith.errors import InputError


def profile(
    model: o.RunnablePath,
    inputs: o.Inputs,
    target: o.Target,
    runs: Annotated[int, typer.Option(min=1, help="Each kernel's time is the median of this many runs.")] = 10,
    top: Annotated[int | None, typer.Option(min=0, help="List only this many kernels, slowest first.")] = None,
    why: o.Why = False,
    html: o.Html = None,
    as_json: o.Json = False,
) -> None:
    """Show each kernel's method and time, the ONNX nodes it covers, and its share of this machine's peak."""
    from tensmith.tools.measure import profile as profiling
    from tensmith.tools.measure.opening import Built, open_model

    o.check_destination(html, model, *inputs.files or ())
    source = open_model(model)
    if why and isinstance(source, Built):
        raise InputError("--why needs an ONNX model")
    feeds = inputs.feeds(source)
    compiled = compile_with_bar(source, **vars(target))
    result = profiling.profile(compiled, feeds, runs, target.precision)
    layers = None
    if why and not isinstance(source, Built):
        from tensmith.options import Options
        from tensmith.tools.measure.listings import Listing, layer_lines

        layers = Listing(source, Options.of(**vars(target))).layers()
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
        print_json(result if layers is None else vars(result) | {"layers": layers})
        return
    say_each([*layer_lines(layers, why), ""] if layers else [])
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
    if result.note:
        say(result.note, "bold" if result.share_in_16_bits else "yellow")
