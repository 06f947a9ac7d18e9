"""`tensmith.quantize`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Unpack

from tensmith.errors import InputError, needing_memory
from tensmith.frontend.source import Source, SourceLike
from tensmith.frontend.structure import all_nodes
from tensmith.frontend.write.round_trip import FUSED, FUSED_WEIGHTS
from tensmith.tiling.run.limits import in_bytes
from tensmith.tools.compress.evaluation import Baseline, Candidate, CommonArguments, Summary, check_choice
from tensmith.tools.compress.guard import Guarded, guarded, harms_by_layer
from tensmith.tools.compress.half import Half
from tensmith.tools.compress.layers import Layer
from tensmith.tools.compress.leftovers import leftovers_note
from tensmith.tools.compress.mixing import most_sensitive
from tensmith.tools.compress.network import Network
from tensmith.tools.compress.onnxruntime_forms import DOMAIN
from tensmith.tools.compress.samples import Calibration
from tensmith.tools.compress.schemes import Dynamic, Recipe, Scheme
from tensmith.tools.compress.static import Static
from tensmith.tools.optimize.result import Result

_SCHEMES: dict[str, type[Scheme]] = {"static": Static, "dynamic": Dynamic, "weights": Scheme, "fp16": Half}
_AIMS = ("speed", "size", "portability", "onnxruntime")
# A next token is one of thousands, and so is far more easily changed than a class.
_MOST_NOISE_IN_LANGUAGE = 4e-4


@dataclass(frozen=True)
class LayerRow:
    """`harm` is the error of the model with this layer alone quantized, if the guard had to rank the layers."""

    name: str
    kind: str
    weights: int
    precision: str
    harm: float | None
    why: str | None  # Why it has more bits than its mode gives.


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
    max_size: int | str | None = None,
    **options: Unpack[CommonArguments],
) -> Result[Report]:
    """A smaller and faster ONNX model, with the same inputs and outputs.

    `mode` is "static" (int8 throughout; needs `calibration`), "dynamic" (int8 matrix products, scaled for each row at
    run time), "weights" (stored in `bits`, 8 or 4) or "fp16". With 4 bits, the most sensitive layers keep 8, as many as
    `max_size` allows. `symmetric` gives static mode one scale for each tensor and zero points of 0.

    With `aim="size"`, layers that int8 would not speed up store their weights in it anyway. With "portability", static
    mode rounds both terms of a residual sum, as other runtimes' integer kernels need. "onnxruntime" does so too, and
    writes the mode "weights" in that runtime's own operators. It is the default for a model that only runs there.

    `calibration` is an iterable of input dicts, of token sequences or, with a `tokenizer`, of texts; or the path of a
    file or folder of arrays, photos or texts. Photos need `mean` and `std`. A quarter is held out. Layers return to
    float32 until the relative error on those samples is at most `max_error`, a language model's divergence at most
    `max_divergence`, or `metric(compiled_model)` has fallen by at most `max_drop`. With `rank_layers`, the report has
    each layer's harm even if the budget holds at once.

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
    if max_size is not None and bits != 4:
        raise InputError("max_size shares out 4 and 8 bits, so it needs bits=4; fit finds any way to a size")
    for name in ("max_error", "max_divergence"):
        if calibration is None and options.get("inputs") is None and options.get(name) is not None:
            raise InputError(f"{name} is measured on data; give calibration samples")
    limit = None if max_size is None else in_bytes(max_size, "max_size")
    baseline = Baseline(source, calibration, options, bits)
    if (mode, aim) == ("weights", "speed") and _needs_onnxruntime(baseline.source):
        aim = "onnxruntime"
    recipe, unfuse = Recipe(mode, bits, symmetric, aim, limit), FUSED_WEIGHTS if aim == "onnxruntime" else FUSED
    scheme = calibrated(recipe, baseline, baseline.network(recipe.opset, search=True, unfuse=unfuse))
    candidate = baseline.evaluate(scheme.model(scheme.layers))
    outcome = guarded(scheme, baseline, candidate) if baseline.has_data else Guarded(candidate, {}, ())
    if rank_layers and scheme.layers and not outcome.harms and candidate.accuracy.error is not None:
        outcome = Guarded(candidate, harms_by_layer(scheme, baseline), ())
    reasons = scheme.left | dict.fromkeys(outcome.returned, "returned to float to keep the budget")
    summary = baseline.summary(outcome.candidate, _notes(scheme, baseline, candidate, outcome))
    notes = [*summary.notes, *leftovers_note(summary, scheme.network, reasons)]
    if limit and summary.after.bytes > limit:
        notes.append("the file is larger than max_size; allow a larger error, or use fit")
    summary = replace(summary, budget=baseline.budget if baseline.has_data else None, notes=tuple(notes))
    report = Report(**vars(summary), mode=mode, layers=_rows(scheme, outcome, reasons), kept=scheme.kept)
    return Result(outcome.candidate.model, report, baseline.origin)


def _needs_onnxruntime(source: Source) -> bool:
    """Whether one of its operators would stay in the result."""
    return any(node.domain == DOMAIN and node.op_type not in FUSED for node in all_nodes(source.proto.graph.node))


def calibrated(recipe: Recipe, baseline: Baseline, network: Network) -> Scheme:
    # Only a metric can judge outputs of another length.
    recipe = replace(recipe, keeps_lengths=baseline.budget.max_drop is None)
    scheme = _SCHEMES[recipe.mode](network, recipe)
    scheme.most_noise = _MOST_NOISE_IN_LANGUAGE if baseline.logits else scheme.most_noise
    if recipe.bits == 4 and (baseline.calibration or recipe.max_size):
        scheme.spared = dict.fromkeys(most_sensitive(network, recipe, baseline), "4 bits would harm it most")
    baseline.progress("calibrating" if baseline.calibration else "quantizing", 0, 1)
    scheme.calibrate(baseline.calibration, baseline.made_up())
    return scheme


def _notes(scheme: Scheme, baseline: Baseline, first: Candidate, outcome: Guarded) -> list[str]:
    """`first` is the model before the guard."""
    notes, found = [*scheme.network.notes, *baseline.notes], first.accuracy
    loss = (
        f"an error of {found.error or 0:.2g}" if found.divergence is None else f"a divergence of {found.divergence:.2g}"
    )
    loss = loss if found.score is None else f"a score of {found.score:.4g}, from {found.score_before:.4g}"
    if outcome.returned:
        notes.append(f"quantizing every layer gave {loss}, so {len(outcome.returned)} went back to float32")
    if len(outcome.returned) == len(scheme.layers):
        way_out = "allow a larger error" if outcome.returned else 'try another mode, or aim="size"'
        notes.append(f"every layer is still in float32: {way_out}")
    if not baseline.has_data:
        warning = "" if baseline.budget.holds(found) else f", and made-up inputs give {loss}, which it would not allow"
        notes.append(f"without calibration data the accuracy guard is off{warning}")
    return notes


def _rows(scheme: Scheme, outcome: Guarded, reasons: Mapping[Layer, str]) -> tuple[LayerRow, ...]:
    """The most harmful first, and otherwise in the model's order."""
    return tuple(
        LayerRow(
            layer.name,
            "weight" if layer.role == "other" else layer.role,
            layer.weight.size,
            "float32" if layer in reasons else scheme.precision(layer),
            outcome.harms.get(layer),
            reasons.get(layer) or scheme.spared.get(layer),
        )
        for layer in dict.fromkeys([*outcome.harms, *scheme.network.layers])
    )
