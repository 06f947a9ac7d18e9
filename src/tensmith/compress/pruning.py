"""`tensmith.prune`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensmith.compress.judging import Accuracy, Budget, Figures, Judge, Metric, budget_of, is_number
from tensmith.compress.narrowing import narrowed
from tensmith.compress.sample_files import Normalization
from tensmith.compress.samples import Calibration
from tensmith.compress.sparsifying import sparsified
from tensmith.errors import InputError, quoted
from tensmith.frontend.source import SourceLike, load_source
from tensmith.measure.feeds import Feeds
from tensmith.optimizer.attempts import Progress
from tensmith.optimizer.result import Result

PRUNERS = {"magnitude": sparsified, "channels": narrowed}


@dataclass(frozen=True)
class LayerRow:
    name: str
    weights: int
    kept: int


@dataclass(frozen=True)
class Report:
    """`needs_retraining` says that `accuracy` is outside `budget`. It is None if the model is unchecked."""

    mode: str
    amount: float
    refitted: bool
    shapes: dict[str, tuple[int, ...]]
    before: Figures
    after: Figures
    accuracy: Accuracy
    budget: Budget
    needs_retraining: bool | None
    layers: tuple[LayerRow, ...]
    notes: tuple[str, ...]


def prune(
    source: SourceLike,
    amount: float = 0.2,
    mode: str = "magnitude",
    calibration: Calibration | None = None,
    *,
    refit: bool = True,
    max_error: float | None = None,
    metric: Metric | None = None,
    max_drop: float | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    inputs: Feeds | None = None,
    device: str = "cpu",
    seconds: float = 0.5,
    example_inputs: Any = None,
    progress: Progress | None = None,
) -> Result[Report]:
    """A model with `amount` of each layer taken out, and the same inputs and outputs.

    "magnitude" sets the smallest weights to 0; "channels" removes channels, hidden units and heads. With `calibration`,
    the remaining weights are fitted to the old outputs by least squares, unless `refit` is off.

    The amount is never reduced: `max_error`, or `metric` and `max_drop`, only decide whether the report says that the
    model needs retraining. These and the other options are as in `quantize`.
    """
    if mode not in PRUNERS:
        raise InputError(f"there is no mode {quoted(str(mode))}; choose from {', '.join(PRUNERS)}")
    if not (is_number(amount) and 0 <= amount <= 1):
        raise InputError(f"the amount must be a share from 0 to 1, such as 0.2, not {quoted(str(amount))}")
    budget = budget_of(max_error, metric, max_drop)
    model = load_source(source, example_inputs)
    judge = Judge(model, calibration, Normalization(mean, std), inputs, metric, device, seconds, progress)
    network = judge.network()
    samples = judge.samples.fitting if judge.samples and refit else None
    judge.progress("pruning", 0, 1)
    graph, kept = PRUNERS[mode](network, float(amount), samples)
    trial = judge.trial(network.export(graph))
    is_checked = trial.accuracy.error is not None or metric is not None
    needs_retraining = not budget.holds(trial.accuracy) if is_checked else None
    notes = [*network.notes, *judge.notes]
    if amount and all(count == layer.weight.size for layer, count in kept.items()):
        notes.append("nothing was removed: the layers are too narrow for this amount, or their channels are all needed")
    if needs_retraining:
        others = "prune less" if samples else "prune less, or give calibration data so that the weights are refitted"
        notes.append(f"the pruned model is outside the budget and needs retraining; or else {others}")
    rows = tuple(LayerRow(layer.name, layer.weight.size, count) for layer, count in kept.items())
    figures = (*judge.figures(trial), trial.accuracy, budget, needs_retraining)
    return Result(trial.model, Report(mode, amount, bool(samples), judge.shapes, *figures, rows, (*notes,)))
