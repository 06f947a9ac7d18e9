"""`tensmith quantize`, `tensmith prune` and `tensmith fit`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from tensmith.cli import options as o
from tensmith.cli.output import number, print_json, print_table, progress_bar, say, shapes_text
from tensmith.cli.report.quantized import write_quantized
from tensmith.errors import InputError, quoted

if TYPE_CHECKING:
    from tensmith.tools.compress import fitting, pruning, quantizing
    from tensmith.tools.optimize.result import Result

Report = TypeVar("Report", "quantizing.Report", "pruning.Report", "fitting.Report")

Output = Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The ONNX file to write.")]
Calibration = Annotated[
    list[str] | None,
    typer.Option(
        "--calibration", "-c", metavar="PATH", help="A .npz or .npy, or a folder of those or of photos; repeatable."
    ),
]
Mean = Annotated[str | None, typer.Option(metavar="R,G,B", help="For photos: subtracted from pixels of 0 to 1.")]
Std = Annotated[str | None, typer.Option(metavar="R,G,B", help="For photos: what they are then divided by.")]
MaxError = Annotated[
    float | None,
    typer.Option(help="The relative error allowed in the outputs. Default: 0.02 to 0.15, by their spread."),
]
Timed = Annotated[
    list[str] | None,
    typer.Option("--input", "-i", metavar="FILE", help="The inputs to time. Default: a calibration sample, or noise."),
]
Seconds = Annotated[float, typer.Option(min=0, help="About how long to time each model; 0 does not.")]


def quantize(
    model: o.ModelPath,
    output: Output,
    mode: Annotated[str, typer.Option(help="static, dynamic, weights or fp16.")] = "static",
    calibration: Calibration = None,
    mean: Mean = None,
    std: Std = None,
    max_error: MaxError = None,
    bits: Annotated[int, typer.Option(help="8, or 4 in the mode weights.")] = 8,
    symmetric: Annotated[bool, typer.Option("--symmetric", help="One scale per tensor, and no zero points.")] = False,
    aim: Annotated[
        str,
        typer.Option(help="speed; size, to quantize layers that get no faster; or portability, for other runtimes."),
    ] = "speed",
    inputs: Timed = None,
    device: o.Device = "cpu",
    seconds: Seconds = 1.0,
    html: o.Html = None,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Write a smaller and faster ONNX file in int8, int4 or float16."""
    from tensmith.tools.compress import quantizing

    options = {"mode": mode, "bits": bits, "symmetric": symmetric, "aim": aim, "max_error": max_error}
    shared = _shared(calibration, mean, std, device, seconds)
    o.check_destination(html, model, output, *(calibration or ()), *(inputs or ()))
    show = print_json if as_json else _print_quantized
    report = _write(quantizing.quantize, model, inputs, options | shared | {"rank_layers": bool(html)}, output, show)
    if html:
        write_quantized(html, model, output, report, inputs, device)


def prune(
    model: o.ModelPath,
    output: Output,
    amount: Annotated[float, typer.Option(help="The share of each layer to take out, from 0 to 1.")] = 0.2,
    mode: Annotated[str, typer.Option(help="magnitude or channels.")] = "magnitude",
    calibration: Calibration = None,
    mean: Mean = None,
    std: Std = None,
    refit: Annotated[bool, typer.Option(help="Fit the remaining weights to the calibration data.")] = True,
    max_error: MaxError = None,
    inputs: Timed = None,
    device: o.Device = "cpu",
    seconds: Seconds = 1.0,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Write an ONNX file without its smallest weights, or without some of its channels and heads."""
    from tensmith.tools.compress import pruning

    options = {"mode": mode, "amount": amount, "refit": refit, "max_error": max_error}
    shared = _shared(calibration, mean, std, device, seconds)
    _write(pruning.prune, model, inputs, options | shared, output, print_json if as_json else _print_pruned)


def fit(
    model: o.ModelPath,
    output: Output,
    max_size: Annotated[str | None, typer.Option(metavar="SIZE", help="The largest file, such as 30MB.")] = None,
    max_error: MaxError = None,
    calibration: Calibration = None,
    mean: Mean = None,
    std: Std = None,
    inputs: Timed = None,
    device: o.Device = "cpu",
    seconds: Seconds = 0.5,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Write the fastest ONNX file that pruning and quantizing can make within a size and an error."""
    from tensmith.tools.compress import fitting

    options = {"max_size": max_size, "max_error": max_error} | _shared(calibration, mean, std, device, seconds)
    try:
        _write(fitting.fit, model, inputs, options, output, print_json if as_json else _print_fitted)
    except fitting.NoFitError as error:
        if as_json:
            print_json({"recipe": None, "tried": error.tried})
        else:
            _print_tried(error.tried)
        raise


def _shared(
    calibration: list[str] | None, mean: str | None, std: str | None, device: str, seconds: float
) -> dict[str, Any]:
    return {
        "calibration": calibration or None,
        "mean": _numbers("--mean", mean),
        "std": _numbers("--std", std),
        "device": device,
        "seconds": seconds,
    }


def _numbers(option: str, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.strip("()[] ").replace(",", " ").split()]
    except ValueError:
        raise InputError(f"cannot read {option} {quoted(str(text))}; write it as 0.5 or 0.485,0.456,0.406") from None


def _write(
    function: Callable[..., "Result[Report]"],
    model: str,
    inputs: list[str] | None,
    options: dict[str, Any],
    output: Path,
    show: Callable[[Report], None],
) -> Report:
    from tensmith.frontend.source import load_source

    o.check_destination(output, model, *(options["calibration"] or ()), *(inputs or ()))
    source = load_source(model)
    with progress_bar() as progress:
        result = function(source, inputs=o.given_inputs(inputs, source), progress=progress, **options)
    result.save(output)
    show(result.report)
    if show is not print_json:
        say(f"Wrote {output}")
    return result.report


def _print_quantized(report: "quantizing.Report") -> None:
    print_table(
        ("layer", "kind", "weights", "precision", "harm", "why"),
        ((r.name, r.kind, f"{r.weights:,}", r.precision, number(r.harm, ".2g"), r.why or "") for r in report.layers),
        left=(0, 1, 3, 5),
    )
    if report.kept:
        say()
        print_table(("node in float32", "why"), report.kept.items(), left=(0, 1))
    _print_outcome(report)


def _print_pruned(report: "pruning.Report") -> None:
    rows = ((r.name, f"{r.weights:,}", f"{r.kept:,}", f"{1 - r.kept / r.weights:.0%}") for r in report.layers)
    print_table(("layer", "weights", "kept", "pruned"), rows)
    _print_outcome(report)


def _print_fitted(report: "fitting.Report") -> None:
    _print_tried(report.tried)
    say(f"Chose: {report.recipe}", "green")
    _print_outcome(report)


def _print_tried(tried: Sequence["fitting.Attempt"]) -> None:
    def verdict(attempt: "fitting.Attempt") -> str:
        faults = ["too large"] * (not attempt.within_size) + ["too inaccurate"] * (not attempt.within_budget)
        return ", ".join(faults) or "fits"

    print_table(
        ("tried", "MB", "error", "speed-up", "verdict"),
        (
            (a.recipe, f"{a.bytes / 1e6:.3g}", number(a.accuracy.error, ".2g"), number(a.speedup, ".2f"), verdict(a))
            for a in tried
        ),
        left=(0, 4),
    )


def _print_outcome(report: Report) -> None:
    before, after, accuracy = report.before, report.after, report.accuracy
    say()
    say(f"Size:  {before.bytes / 1e6:.4g} MB to {after.bytes / 1e6:.4g} MB, {before.bytes / after.bytes:.2f}x smaller")
    if before.milliseconds and after.milliseconds:
        times = f"{before.milliseconds:.4g} ms to {after.milliseconds:.4g} ms"
        say(f"Time:  {times}, {before.milliseconds / after.milliseconds:.2f}x as fast, at {shapes_text(report.shapes)}")
    if accuracy.error is None:
        say("Error: unchecked, because the original model rejects made-up inputs", "yellow")
    else:
        limit = f" (budget {report.budget.max_error:g})" if report.budget and report.budget.max_error else ""
        same = "" if accuracy.agreement is None else f"; same top class in {accuracy.agreement:.1%} of rows"
        say(f"Error: {accuracy.error:.2g} on {accuracy.measured_on}{limit}{same}")
    for note in report.notes:
        say(f"Note: {note}", "yellow")
