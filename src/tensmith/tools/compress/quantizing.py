"""`tensmith.quantize`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Unpack

from tensmith.errors import InputError, needing_memory
from tensmith.frontend.source import SourceLike
from tensmith.tools.compress.evaluation import Baseline, CommonArguments, Summary, check_choice
from tensmith.tools.compress.guard import Guarded, guarded, harms_of
from tensmith.tools.compress.half import Half
from tensmith.tools.compress.network import Network
from tensmith.tools.compress.samples import Calibration
from tensmith.tools.compress.schemes import Dynamic, Recipe, Scheme
from tensmith.tools.compress.static import Static
from tensmith.tools.optimize.result import Result

_SCHEMES: dict[str, type[Scheme]] = {"static": Static, "dynamic": Dynamic, "weights": Scheme, "fp16": Half}
_AIMS = ("speed", "size", "portability")


@dataclass(frozen=True)
class LayerRow:
    """`harm` is the error of the model with this layer alone quantized, if the guard had to rank the layers."""

    name: str
    kind: str
    weights: int
    precision: str
    harm: float | None
    why: str | None  # Why it is in float32.


@dataclass(frozen=True)
class Report(Summary):
    """`budget` is None if there was no data for the guard. `kept` names the nodes that float16 would break."""

    mode: str
    layers: tuple[LayerRow, ...]
    kept: dict[str, str]


@needing_memory("quantize this model")
def quantize(
    source: SourceLike,
    mode: str = "static",
    calibration: Calibration | None = None,
    *,
    bits: int = 8,
    symmetric: bool = False,
    aim: str = "speed",
    rank_layers: bool = False,
    **options: Unpack[CommonArguments],
) -> Result[Report]:
    """A smaller and faster model in standard ONNX, with the same inputs and outputs.

    `mode` is "static" (int8 throughout; needs `calibration`), "dynamic" (int8 matrix products, scaled for each row at
    run time), "weights" (stored in `bits`, 8 or 4) or "fp16". `symmetric` gives static mode one scale for each tensor
    and zero points of 0. With `aim="size"`, layers that int8 would not speed up store their weights in it anyway.
    With `aim="portability"`, static mode rounds both terms of a residual sum, as ONNX Runtime's integer kernels need.

    `calibration` is an iterable of input dicts, or the path of a .npz or of a folder of arrays or photos; photos need
    `mean` and `std`. A quarter is held out. Layers return to float32 until the relative error on those samples is at
    most `max_error`, or `metric(compiled_model)` has fallen by at most `max_drop`. With `rank_layers`, the report
    has each layer's harm even if the budget holds at once.

    Both models are timed on `device` for about `seconds`, on `inputs` or else on a sample. A PyTorch module needs
    `example_inputs` or calibration data. `tensmith.torch.compile_module` makes the result stand in for it.
    """
    check_choice("mode", mode, _SCHEMES)
    check_choice("aim", aim, _AIMS)
    if bits != 8 and (bits, mode) != (4, "weights"):
        raise InputError('bits must be 8, or 4 in the mode "weights"')
    if symmetric and mode != "static":
        raise InputError('symmetric is an option of the mode "static"')
    if calibration is None and mode == "static":
        raise InputError('static quantization needs calibration data, about 60 real inputs; "dynamic" needs none')
    if calibration is None and options.get("inputs") is None and options.get("max_error") is not None:
        raise InputError("max_error is measured on data; give calibration samples")
    baseline, recipe = Baseline(source, calibration, options), Recipe(mode, bits, symmetric, aim)
    scheme = calibrated(recipe, baseline, baseline.network(recipe.opset, search=True))
    candidate = baseline.evaluate(scheme.model(scheme.layers))
    outcome = guarded(scheme, baseline, candidate) if baseline.has_data else Guarded(candidate, {}, ())
    if rank_layers and scheme.layers and not outcome.harms and candidate.accuracy.error is not None:
        outcome = Guarded(candidate, harms_of(scheme, baseline), ())
    notes = [*scheme.network.notes, *baseline.notes]
    if len(outcome.returned) == len(scheme.layers):
        way_out = "allow a larger error" if outcome.returned else 'try another mode, or aim="size"'
        notes.append(f"every layer is still in float32: {way_out}")
    if not baseline.has_data:
        notes.append("without calibration data the accuracy guard is off")
    summary = replace(baseline.summary(outcome.candidate, notes), budget=baseline.budget if baseline.has_data else None)
    report = Report(**vars(summary), mode=mode, layers=_rows(scheme, outcome), kept=scheme.kept)
    return Result(outcome.candidate.model, report, baseline.origin)


def calibrated(recipe: Recipe, baseline: Baseline, network: Network) -> Scheme:
    baseline.progress("calibrating" if baseline.calibration else "quantizing", 0, 1)
    scheme = _SCHEMES[recipe.mode](network, recipe)
    # float16 fits nothing to its samples, and any inputs may show an overflow.
    scheme.calibrate(baseline.calibration or (baseline.validation if recipe.mode == "fp16" else ()))
    return scheme


def _rows(scheme: Scheme, outcome: Guarded) -> tuple[LayerRow, ...]:
    """The most harmful first, and otherwise in the model's order."""
    reasons = scheme.left | dict.fromkeys(outcome.returned, "returned to float to keep the budget")
    return tuple(
        LayerRow(
            layer.name,
            "weight" if layer.role == "other" else layer.role,
            layer.weight.size,
            "float32" if layer in reasons else scheme.precision(layer),
            outcome.harms.get(layer),
            reasons.get(layer),
        )
        for layer in dict.fromkeys([*outcome.harms, *scheme.network.layers])
    )
