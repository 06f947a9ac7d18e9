"""`tensmith quantize`, `tensmith prune` and `tensmith fit`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

import tensmith
from tensmith.cli import options as o
from tensmith.cli.output import number, print_json, print_table, progress_bar, say, shapes_text, speedup_text
from tensmith.cli.report.quantized import write_quantized
from tensmith.errors import InputError, quoted

if TYPE_CHECKING:
    from tensmith.tools.compress import fitting, pruning, quantizing
    from tensmith.tools.optimize.result import Result

Report = TypeVar("Report", "quantizing.Report", "pruning.Report", "fitting.Report")

Seconds = Annotated[float, typer.Option(min=0, help="About how long to time each model; 0 does not.")]


@dataclass(frozen=True)
class Task:
    """What all three commands take."""

    model: o.ModelPath
    output: o.Output
    calibration: Annotated[
        list[str] | None,
        typer.Option(
            "--calibration",
            "-c",
            metavar="PATH",
            help="A .npz, .npy or .txt, or a folder of those or of photos; repeatable.",
        ),
    ] = None
    mean: Annotated[str | None, typer.Option(metavar="R,G,B", help="For photos: subtracted from pixels of 0 to 1.")] = (
        None
    )
    std: Annotated[str | None, typer.Option(metavar="R,G,B", help="For photos: what they are then divided by.")] = None
    max_error: Annotated[
        float | None,
        typer.Option(help="The relative error allowed in the outputs. Default: 0.02 to 0.15, by their spread."),
    ] = None
    max_divergence: Annotated[
        float | None,
        typer.Option(help="For a language model: that of its next token, in nats. Default: 0.025, or 0.2 with 4 bits."),
    ] = None
    tokenizer: Annotated[
        str | None, typer.Option(metavar="PATH", help="For texts: a tokenizer.json, or its folder.")
    ] = None
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input", "-i", metavar="FILE", help="The inputs to time. Default: a calibration sample, or noise."
        ),
    ] = None
    device: o.Device = "cpu"
    as_json: o.Json = False

    @property
    def files_read(self) -> list[str]:
        return [self.model, *(self.calibration or ()), *(self.inputs or ()), *filter(None, [self.tokenizer])]

    def run(
        self, tool: Callable[..., "Result[Report]"], print_text: Callable[[Report], None], **options: Any
    ) -> Report:
        from tensmith.frontend.source import load_source

        options |= {"mean": _numbers("--mean", self.mean), "std": _numbers("--std", self.std)}
        options |= {"calibration": self.calibration or None, "max_error": self.max_error, "device": self.device}
        options |= {"max_divergence": self.max_divergence, "tokenizer": self.tokenizer}
        o.check_destination(self.output, *self.files_read)
        source = load_source(self.model)
        with progress_bar() as progress:
            result = tool(source, inputs=o.given_inputs(self.inputs, source), progress=progress, **options)
        result.save(self.output)
        if self.as_json:
            print_json(result.report)
        else:
            print_text(result.report)
            say(f"Wrote {self.output}")
        return result.report


def quantize(
    task: Task,
    mode: Annotated[str, typer.Option(help="static, dynamic, weights or fp16.")] = "static",
    bits: Annotated[int, typer.Option(help="8, or 4 in the mode weights.")] = 8,
    symmetric: Annotated[bool, typer.Option("--symmetric", help="One scale per tensor, and no zero points.")] = False,
    aim: Annotated[
        str,
        typer.Option(help="speed; size, to quantize layers that get no faster; portability; or onnxruntime."),
    ] = "speed",
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="With 4 bits: room for layers in 8, as 90MB.")
    ] = None,
    seconds: Seconds = 1.0,
    html: o.Html = None,
) -> None:
    """Write a smaller and faster ONNX file in int8, int4 or float16."""
    o.check_destination(html, task.output, *task.files_read)
    options = {"mode": mode, "bits": bits, "symmetric": symmetric, "aim": aim, "max_size": max_size, "seconds": seconds}
    report = task.run(tensmith.quantize, _print_quantized, rank_layers=bool(html), **options)
    if html:
        write_quantized(html, task.model, task.output, report, task.inputs, task.device)


def prune(
    task: Task,
    amount: Annotated[float, typer.Option(help="The share of each layer to take out, from 0 to 1.")] = 0.2,
    mode: Annotated[str, typer.Option(help="magnitude or channels.")] = "magnitude",
    refit: Annotated[bool, typer.Option(help="Fit the remaining weights to the calibration data.")] = True,
    spread: Annotated[
        bool, typer.Option("--spread", help="Take less from sensitive layers, more from others.")
    ] = False,
    seconds: Seconds = 1.0,
) -> None:
    """Write an ONNX file without its smallest weights, or without some of its channels and heads."""
    task.run(tensmith.prune, _print_pruned, mode=mode, amount=amount, refit=refit, spread=spread, seconds=seconds)


def fit(
    task: Task,
    max_size: Annotated[str | None, typer.Option(metavar="SIZE", help="The largest file, such as 30MB.")] = None,
    seconds: Seconds = 0.5,
) -> None:
    """Write the fastest ONNX file that pruning and quantizing can make within a size and an error."""
    from tensmith.tools.compress.fitting import NoFitError

    try:
        task.run(tensmith.fit, _print_fitted, max_size=max_size, seconds=seconds)
    except NoFitError as error:
        if task.as_json:
            print_json({"recipe": None, "tried": error.tried})
        else:
            _print_tried(error.tried)
        raise


def _numbers(option: str, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.strip("()[] ").replace(",", " ").split()]
    except ValueError:
        raise InputError(f"cannot read {option} {quoted(str(text))}; write it as 0.5 or 0.485,0.456,0.406") from None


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


def _print_tried(tried: Sequence["fitting.RecipeRow"]) -> None:
    def verdict(row: "fitting.RecipeRow") -> str:
        faults = ["too large"] * (not row.within_size) + ["too inaccurate"] * (not row.within_budget)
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
    if speedup := speedup_text(before.milliseconds, after.milliseconds):
        times = f"{before.milliseconds:.4g} ms to {after.milliseconds:.4g} ms"
        say(f"Time:  {times}, {speedup} as fast, at {shapes_text(report.shapes)}")
    if accuracy.error is None:
        say("Error: unchecked, because the original model rejects made-up inputs", "yellow")
    else:
        limit = f" (budget {report.budget.max_error:g})" if report.budget and report.budget.max_error else ""
        same = "" if accuracy.agreement is None else f"; same top class in {accuracy.agreement:.1%} of rows"
        say(f"Error: {accuracy.error:.2g} on {accuracy.measured_on}{limit}{same}")
    if accuracy.divergence is not None:
        limit = f" (budget {report.budget.max_divergence:g})" if report.budget and report.budget.max_divergence else ""
        say(f"Next token: a divergence of {accuracy.divergence:.2g} nats{limit}")
    for note in report.notes:
        say(f"Note: {note}", "yellow")
