"""`tensmith verify`."""

from typing import TYPE_CHECKING, Annotated

import typer

import tensmith
from tensmith.cli import options as o
from tensmith.cli.output import FAILED_CHECK, number, print_json, print_table, say, shapes_text

if TYPE_CHECKING:
    from tensmith.tools.measure.compare import Difference
    from tensmith.tools.measure.verification import Verification


def verify(
    model: o.RunnablePath,
    inputs: o.Inputs,
    target: o.Target,
    other: Annotated[str | None, typer.Argument(help="A second model, whose outputs are the expected ones.")] = None,
    tolerance: o.Tolerance = None,
    hostile: o.Hostile = True,
    as_json: o.Json = False,
) -> None:
    """Check a model's outputs against ONNX Runtime, onnx.reference or a second model."""
    from tensmith.tools.measure.opening import open_model

    source = open_model(model)
    result = tensmith.verify(
        source, other, tolerance=tolerance, hostile=hostile, **inputs.keywords(source), **vars(target)
    )
    if as_json:
        print_json(result)
    else:
        say(f"Inputs: {shapes_text(result.shapes)}")
        print_verification(result)
    if not result.ok:
        raise typer.Exit(FAILED_CHECK)


def print_verification(result: "Verification") -> None:
    if result.outputs:
        header = "output", "largest error", "relative error", "mean squared error", "result"
        print_table(header, map(_row, result.outputs))
    verdict, *details = str(result).splitlines()
    say(verdict[0].upper() + verdict[1:], "bold green" if result.ok else "bold red")
    for line in details:
        say(line)
    if result.ok and result.hostile:
        say(f"Also with {', '.join(result.hostile)}")


def _row(output: "Difference") -> tuple[str, ...]:
    errors = output.largest_error, output.relative_error, output.mean_squared_error
    return output.name, *(number(error, ".2e") for error in errors), "ok" if output.ok else "differs"
