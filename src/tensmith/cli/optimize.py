"""`tensmith optimize`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

import tensmith
from tensmith.cli import options as o
from tensmith.cli.output import TableData, number, print_json, print_table, progress_bar, say, shapes_text, speedup_text
from tensmith.cli.report.kernels import add_profile_of
from tensmith.cli.report.page import Page

if TYPE_CHECKING:
    from tensmith.tools.optimize.main import Report


def optimize(
    model: o.ModelPath,
    output: o.Output,
    inputs: o.Inputs,
    budget: Annotated[int | None, typer.Option(min=0, help="The most candidates that the search may try.")] = None,
    disable: Annotated[list[str] | None, typer.Option(metavar="RULE", help="A rule to leave out; repeatable.")] = None,
    arithmetic: o.Arithmetic = "fast",
    tolerance: o.Tolerance = None,
    hostile: o.Hostile = True,
    seconds: Annotated[float, typer.Option(min=0, help="About how long to time both models; 0 does not.")] = 1.0,
    html: o.Html = None,
    as_json: o.Json = False,
) -> None:
    """Write an equivalent ONNX file that is faster in other runtimes."""
    from tensmith.frontend.source import load_source

    o.check_destination(output)
    o.check_destination(html, model, output, *inputs.files or ())
    source = load_source(model)
    given = inputs.keywords(source)
    with progress_bar() as progress:
        result = tensmith.optimize(
            source,
            budget=budget,
            disable=disable or (),
            arithmetic=arithmetic,
            tolerance=tolerance,
            hostile=hostile,
            seconds=seconds,
            progress=progress,
            **given,
        )
    result.save(output)
    if html:
        page, written = _page(model, result.report), load_source(output)
        add_profile_of(page, written, lambda: inputs.feeds(source), arithmetic=arithmetic)
        page.write(html)
    if as_json:
        print_json(result.report)
    else:
        _print_report(result.report)
        say(f"Wrote {output}")


def _print_report(report: "Report") -> None:
    for header, rows, left in _rule_tables(report):
        print_table(header, rows, left)
        say()
    say(f"Tried {report.candidates} candidates. Inputs: {shapes_text(report.shapes)}")
    print_table(("", "before", "after"), _before_and_after(report))
    for line, colour in _verdicts(report):
        say(line, colour)


def _page(model: str, report: "Report") -> Page:
    page = Page("optimize", model, f"Inputs: {shapes_text(report.shapes)}")
    before, after = report.before, report.after
    page.figures(
        (speedup_text(before.milliseconds, after.milliseconds), "the speed in ONNX Runtime"),
        (f"{before.nodes:,} → {after.nodes:,}", "nodes"),
        (f"{sum(report.fired.values()):,}", "rewrites"),
        (f"{report.candidates:,}", "candidates tried"),
    )
    page.heading("Before and after", " ".join(line for line, colour in _verdicts(report) if colour == "green"))
    page.table(("", "before", "after"), _before_and_after(report))
    for line in (line for line, colour in _verdicts(report) if colour != "green"):
        page.warning(line)
    for header, rows, left in _rule_tables(report):
        page.heading(header[0].replace("rule", "Rules"))
        page.table(("rule", *header[1:]), rows, left)
    return page


def _rule_tables(report: "Report") -> Iterator[TableData]:
    if report.fired:
        yield ("rule that fired", "times"), sorted(report.fired.items(), key=lambda entry: -entry[1]), (0,)
    if report.declined:
        rows = [(rule, count, why) for rule, reasons in report.declined.items() for why, count in reasons.items()]
        yield ("rule that declined", "places", "why"), rows, (0, 2)


def _before_and_after(report: "Report") -> list[tuple[str, ...]]:
    sides = report.before, report.after
    return [
        ("nodes", *(f"{side.nodes:,}" for side in sides)),
        ("FLOPs", *(number(side.flops, ",") for side in sides)),
        ("bytes", *(f"{side.bytes:,}" for side in sides)),
        ("ms in ONNX Runtime", *(number(side.milliseconds, ".4g") for side in sides)),
    ]


def _verdicts(report: "Report") -> Iterator[tuple[str, str]]:
    """Each with its colour in a terminal."""
    check = report.check
    if check.status == "unchecked":
        yield f"Unchecked: {check.note}", "yellow"
    elif check.engine:
        errors = f"relative error {check.relative_error:.1e}, mean squared error {check.mean_squared_error:.1e}"
        yield f"Agrees with the original in {check.engine} at {len(check.shapes)} shape(s): {errors}", "green"
        if check.hostile:
            yield f"Also with {', '.join(check.hostile)}", "green"
    for note in (*report.notes, *[check.note] * bool(check.engine and check.note)):
        yield f"Note: {note}", "yellow"
