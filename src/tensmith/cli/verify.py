"""`tensmith verify`."""

from typing import TYPE_CHECKING, Annotated

import typer

from tensmith.cli import options as o
from tensmith.cli.output import FAILED_CHECK, number, print_json, print_table, say, shapes_text

if TYPE_CHECKING:
    from tensmith.tools.measure.verification import Verification


def verify(
    model: o.RunnablePath,
    other: Annotated[str | None, typer.Argument(help="A second model, whose outputs are the expected ones.")] = None,
    inputs: o.Inputs = None,
    shape: o.ShapeList = None,
    batch: o.Batch = None,
    seed: o.Seed = 0,
    tolerance: o.Tolerance = None,
    threads: o.Threads = None,
    device: o.Device = "cpu",
    precision: o.Precision = "fp32",
    strict: o.Strict = False,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Check a model's outputs against ONNX Runtime, onnx.reference or a second model."""
    from tensmith.tools.measure import verification
    from tensmith.tools.measure.opening import open_model

    source = open_model(model)
    result = verification.verify(
        source,
        other,
        inputs=o.given_inputs(inputs, source),
        shapes=o.parse_shapes(shape, source),
        batch=batch,
        tolerance=tolerance,
        seed=seed,
        threads=threads,
        device=device,
        precision=precision,
        strict=strict,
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
        print_table(
            ("output", "largest error", "relative error", "mean squared error", "result"),
            (
                (
                    output.name,
                    *(
                        number(e, ".2e")
                        for e in (output.largest_error, output.relative_error, output.mean_squared_error)
                    ),
                    "ok" if output.ok else "differs",
                )
                for output in result.outputs
            ),
        )
    verdict, *details = str(result).splitlines()
    say(verdict[0].upper() + verdict[1:], "bold green" if result.ok else "bold red")
    for line in details:
        say(line)
