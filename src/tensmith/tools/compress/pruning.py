"""`tensmith.prune`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Unpack

from tensmith.errors import InputError, needing_memory, quoted
from tensmith.frontend.source import SourceLike
from tensmith.tools.compress.channel_pruning import without_channels
from tensmith.tools.compress.evaluation import Baseline, CommonArguments, Summary, check_choice, is_number
from tensmith.tools.compress.leftovers import leftovers_note
from tensmith.tools.compress.magnitude_pruning import sparsified
from tensmith.tools.compress.pruned import Request
from tensmith.tools.compress.samples import Calibration
from tensmith.tools.optimize.result import Result

_PRUNERS = {"magnitude": sparsified, "channels": without_channels}
_STILL_THERE = {
    "magnitude": "a zero takes as much room as any other weight",
    "channels": "it is too narrow for this amount, or its channels reach an output or an operator that mixes them",
}


@dataclass(frozen=True)
class LayerRow:
    name: str
    weights: int
    kept: int


@dataclass(frozen=True)
class Report(Summary):
    """`needs_retraining` says that `accuracy` is outside `budget`. It is None if the model is unchecked."""

    mode: str
    amount: float
    refitted: bool
    needs_retraining: bool | None
    layers: tuple[LayerRow, ...]


@needing_memory("prune this model")
def prune(
    source: SourceLike,
    amount: float = 0.2,
    mode: str = "magnitude",
    calibration: Calibration | None = None,
    *,
    refit: bool = True,
    spread: bool = False,
    **options: Unpack[CommonArguments],
) -> Result[Report]:
    """A model with `amount` of each layer taken out, and the same inputs and outputs.

    "magnitude" sets weights to 0; "channels" removes channels, hidden units and heads. With `calibration`, those go
    whose loss changes the outputs least, and the others are fitted to the old outputs, unless `refit` is off. With
    `spread`, sensitive layers lose less and the others more.

    The amount is never reduced: `max_error`, or `metric` and `max_drop`, only decide whether the report says that the
    model needs retraining. These and the other options are as in `quantize`.
    """
    check_choice("mode", mode, _PRUNERS)
    if not (is_number(amount) and 0 <= amount <= 1):
        raise InputError(f"the amount must be a share from 0 to 1, such as 0.2, not {quoted(str(amount))}")
    if spread and calibration is None:
        raise InputError("spread measures how sensitive each layer is; give calibration samples")
    baseline = Baseline(source, calibration, options)
    network = baseline.network()
    refitted = refit and bool(baseline.calibration)
    baseline.progress("pruning", 0, 1)
    graph, kept = _PRUNERS[mode](
        network, Request(float(amount), baseline.calibration, refit, baseline if spread else None)
    )
    candidate = baseline.evaluate(network.export(graph))
    is_checked = candidate.accuracy.error is not None or candidate.accuracy.score is not None
    needs_retraining = not baseline.budget.holds(candidate.accuracy) if is_checked else None
    notes = [*network.notes, *baseline.notes]
    if amount and all(count == layer.weight.size for layer, count in kept.items()):
        notes.append("nothing was removed: the layers are too narrow for this amount, or their channels are all needed")
    summary = baseline.summary(candidate, notes)
    whole = (layer for layer, count in kept.items() if mode == "magnitude" or count == layer.weight.size)
    notes += leftovers_note(summary, network, dict.fromkeys(whole, _STILL_THERE[mode]))
    if needs_retraining:
        others = "prune less" if refitted else "prune less, or refit the weights to calibration data"
        notes.append(f"the pruned model is outside the budget and needs retraining; or else {others}")
    rows = tuple(LayerRow(layer.name, layer.weight.size, count) for layer, count in kept.items())
    summary = replace(summary, notes=tuple(notes))
    report = Report(
        **vars(summary), mode=mode, amount=amount, refitted=refitted, needs_retraining=needs_retraining, layers=rows
    )
    return Result(candidate.model, report, baseline.origin)
