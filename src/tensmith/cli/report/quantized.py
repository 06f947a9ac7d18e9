"""The page of `tensmith quantize`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensmith.cli.options import given_inputs
from tensmith.cli.output import number, shapes_text, speedup_text
from tensmith.cli.report.kernels import add_profile_of
from tensmith.cli.report.page import Page

if TYPE_CHECKING:
    from tensmith.tools.compress.quantizing import Report


def write_quantized(
    path: Path, model: str, output: Path, report: "Report", inputs: list[str] | None, device: str
) -> None:
    from tensmith.frontend.source import load_source
    from tensmith.tools.measure.feeds import make_feeds
    from tensmith.tools.measure.opening import input_ports

    page = Page("quantize", model, f"Inputs: {shapes_text(report.shapes)}")
    before, after, error, agreement = report.before, report.after, report.accuracy.error, report.accuracy.agreement
    page.figures(
        (f"{before.bytes / after.bytes:.2f}x", "smaller"),
        (speedup_text(before.milliseconds, after.milliseconds), "as fast"),
        ("unchecked", "error") if error is None else (f"{error:.2g}", f"error on {report.accuracy.measured_on}"),
        (None if (divergence := report.accuracy.divergence) is None else f"{divergence:.2g}", "nats of divergence"),
        (None if agreement is None else f"{agreement:.1%}", "of rows keep their top class"),
    )
    for note in report.notes:
        page.warning(note)
    page.heading("Before and after")
    sizes = "MB", *(f"{side.bytes / 1e6:.4g}" for side in (before, after))
    times = "ms", *(number(side.milliseconds, ".4g") for side in (before, after))
    page.table(("", "before", "after"), (sizes, times))

    page.heading("Error per layer", "A layer's harm is the error in the outputs when it alone is quantized.")
    layers = sorted(report.layers, key=lambda layer: -(layer.harm or 0))
    page.table(
        ("layer", "kind", "weights", "precision", "why", "harm"),
        ((r.name, r.kind, f"{r.weights:,}", r.precision, r.why or "", number(r.harm, ".2g")) for r in layers),
        left=(0, 1, 3, 4),
        bars=[layer.harm or 0 for layer in layers],
    )
    if report.kept:
        page.heading("Nodes left in float32")
        page.table(("node", "why"), report.kept.items(), left=(0, 1))

    written = load_source(output)

    def feeds() -> dict[str, Any]:
        return given_inputs(inputs, written) or make_feeds(input_ports(written), report.shapes)

    add_profile_of(page, written, feeds, device=device)
    page.write(path)
