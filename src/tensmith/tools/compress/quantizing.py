"""`tensmith.quantize`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Unpack

from tensmith.errors import InputError, quoted
from tensmith.frontend.source import SourceLike
from tensmith.tools.compress.evaluation import Accuracy, Budget, Figures, Judge, Options
from tensmith.tools.compress.guard import Guarded, guarded, harms_of
from tensmith.tools.compress.half import half_scheme
from tensmith.tools.compress.network import Network
from tensmith.tools.compress.samples import Calibration
from tensmith.tools.compress.schemes import Scheme, dynamic_scheme, weights_scheme
from tensmith.tools.compress.static import static_scheme
from tensmith.tools.optimize.result import Result

MODES = ("static", "dynamic", "weights", "fp16")
_AIMS = ("speed", "size", "portability")
# The first opsets with a scale for each channel, and with int4 in blocks.
_PER_CHANNEL_OPSET, _INT4_OPSET = 13, 21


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
class Report:
    """`budget` is None if there was no data for the guard. `kept` names the nodes that float16 would break."""

    mode: str
    shapes: dict[str, tuple[int, ...]]
    before: Figures
    after: Figures
    accuracy: Accuracy
    budget: Budget | None
    layers: tuple[LayerRow, ...]
    kept: dict[str, str]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Recipe:
    mode: str
    bits: int = 8
    symmetric: bool = False
    aim: str = "speed"

    @property
    def opset(self) -> int:
        return 0 if self.mode == "fp16" else _INT4_OPSET if self.bits == 4 else _PER_CHANNEL_OPSET

    def scheme(self, judge: Judge, network: Network) -> Scheme:
        samples = judge.fitting
        judge.progress("calibrating" if samples else "quantizing", 0, 1)
        for_size = self.aim == "size"
        if self.mode == "static":
            assert samples
            return static_scheme(
                network, samples, for_size, self.symmetric, self.symmetric or self.aim == "portability"
            )
        if self.mode == "dynamic":
            return dynamic_scheme(network, samples, for_size)
        if self.mode == "weights":
            return weights_scheme(network, samples, self.bits)
        return half_scheme(network, samples or judge.questions)


def quantize(
    source: SourceLike,
    mode: str = "static",
    calibration: Calibration | None = None,
    *,
    bits: int = 8,
    symmetric: bool = False,
    aim: str = "speed",
    rank_layers: bool = False,
    **options: Unpack[Options],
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
    `example_inputs`.
    """
    recipe = _recipe(mode, bits, symmetric, aim)
    if calibration is None and mode == "static":
        raise InputError('static quantization needs calibration data, about 60 real inputs; "dynamic" needs none')
    if calibration is None and options.get("inputs") is None and options.get("max_error") is not None:
        raise InputError("max_error is measured on data; give calibration samples")
    judge = Judge(source, calibration, **options)
    scheme = recipe.scheme(judge, judge.network(recipe.opset, search=True))
    trial = judge.trial(scheme.model(scheme.layers))
    outcome = guarded(scheme, judge, trial) if judge.has_data else Guarded(trial, {}, ())
    if rank_layers and scheme.layers and not outcome.harms and trial.accuracy.error is not None:
        outcome = Guarded(trial, harms_of(scheme, judge), ())
    notes = [*scheme.network.notes, *judge.notes]
    if len(outcome.returned) == len(scheme.layers):
        way_out = "allow a larger error" if outcome.returned else 'try another mode, or aim="size"'
        notes.append(f"every layer is still in float32: {way_out}")
    if not judge.has_data:
        notes.append("without calibration data the accuracy guard is off")
    report = Report(
        mode,
        dict(judge.shapes),
        *judge.figures(outcome.trial),
        outcome.trial.accuracy,
        judge.budget if judge.has_data else None,
        _rows(scheme, outcome),
        scheme.kept,
        tuple(notes),
    )
    return Result(outcome.trial.model, report)


def _recipe(mode: str, bits: int, symmetric: bool, aim: str) -> Recipe:
    if mode not in MODES:
        raise InputError(f"there is no mode {quoted(str(mode))}; choose from {', '.join(MODES)}")
    if aim not in _AIMS:
        raise InputError(f"there is no aim {quoted(str(aim))}; choose from {', '.join(_AIMS)}")
    if bits != 8 and (bits, mode) != (4, "weights"):
        raise InputError('bits must be 8, or 4 in the mode "weights"')
    if symmetric and mode != "static":
        raise InputError('symmetric is an option of the mode "static"')
    return Recipe(mode, bits, symmetric, aim)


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
