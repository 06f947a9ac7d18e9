"""`tensmith optimize`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensmith.cli import options as o
from tensmith.cli.output import number, print_json, print_table, progress_bar, say, shapes_text
from tensmith.errors import InputError
from tensmith.files import quoted_path

if TYPE_CHECKING:
    from tensmith.optimizer.optimizing import Report


def optimize(
    model: o.ModelPath,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The ONNX file to write.")],
    budget: Annotated[int | None, typer.Option(min=0, help="The most candidates that the search may try.")] = None,
    disable: Annotated[list[str] | None, typer.Option(metavar="RULE", help="A rule to leave out; repeatable.")] = None,
    inputs: o.Inputs = None,
    shape: o.ShapeList = None,
    batch: o.Batch = None,
    seed: o.Seed = 0,
    tolerance: o.Tolerance = None,
    seconds: Annotated[float, typer.Option(min=0, help="About how long to time both models; 0 does not.")] = 1.0,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Write an equivalent ONNX file that is faster in other runtimes."""
    from tensmith.frontend.source import load_source
    from tensmith.optimizer import optimizing

    if not output.parent.is_dir():  # before the work, not after it
        raise InputError(f"cannot write {quoted_path(output)}: its folder does not exist")
    source = load_source(model)
    with progress_bar() as progress:
        result = optimizing.optimize(
            source,
            inputs=o.given_inputs(inputs, source),
            shapes=o.parse_shapes(shape, source),
            batch=batch,
            budget=budget,
            disable=disable or (),
            tolerance=tolerance,
            seconds=seconds,
            seed=seed,
            progress=progress,
        )
    result.save(output)
    if as_json:
        print_json(result.report)
    else:
        _print_report(result.report)
        say(f"Wrote {output}")


def _print_report(report: "Report") -> None:
    if report.fired:
        print_table(("rule that fired", "times"), sorted(report.fired.items(), key=lambda entry: -entry[1]))
        say()
    if report.declined:
        rows = ((rule, count, why) for rule, reasons in report.declined.items() for why, count in reasons.items())
        print_table(("rule that declined", "places", "why"), rows, left=(0, 2))
        say()
    say(f"Tried {report.candidates} candidates. Inputs: {shapes_text(report.shapes)}")
    sides = report.before, report.after
    print_table(
        ("", "before", "after"),
        (
            ("nodes", *(f"{side.nodes:,}" for side in sides)),
            ("FLOPs", *(number(side.flops, ",") for side in sides)),
            ("bytes", *(f"{side.bytes:,}" for side in sides)),
            ("ms in ONNX Runtime", *(number(side.milliseconds, ".4g") for side in sides)),
        ),
    )
    check = report.check
    if check.status == "unchecked":
        say(f"Unchecked: {check.note}", "yellow")
    elif check.engine:
        errors = f"relative error {check.relative_error:.1e}, mean squared error {check.mean_squared_error:.1e}"
        say(f"Agrees with the original in {check.engine} at {len(check.shapes)} shape(s): {errors}", "green")
    for note in (*report.notes, *[check.note] * bool(check.engine and check.note)):
        say(f"Note: {note}", "yellow")
