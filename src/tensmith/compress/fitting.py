"""`tensmith.fit`: the fastest combination of pruning and quantization that stays within a size and an error."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Unpack

import onnx

from tensmith.compress.guard import guarded
from tensmith.compress.judging import Accuracy, Budget, Figures, Judge, Options, Trial
from tensmith.compress.narrowing import narrowed
from tensmith.compress.network import Network
from tensmith.compress.quantizing import Recipe
from tensmith.compress.samples import Calibration
from tensmith.compress.sparsifying import sparsified
from tensmith.errors import CheckError, InputError, UnsupportedError
from tensmith.frontend.export.saving import size_on_disk
from tensmith.frontend.source import SourceLike
from tensmith.optimizer.result import Result
from tensmith.runtime.tiled.limits import in_bytes

_RECIPES = {
    "static int8": Recipe("static"),
    "dynamic int8": Recipe("dynamic"),
    "fp16": Recipe("fp16", bits=16),
    "int8 weights": Recipe("weights"),
    "int4 weights": Recipe("weights", bits=4),
}
_CHANNEL_AMOUNTS = (0.15, 0.3, 0.5, 0.7)
# Zeros take as much room in a file as other weights, and below this share they save little time.
_SPARSITY = 0.8
# A recipe whose weights alone would be this many times the limit is not tried.
_HOPELESS = 1.5


@dataclass(frozen=True)
class Attempt:
    """`speedup` is over the original, timed in turns with it. Only what is within the limits is timed."""

    recipe: str
    bytes: int
    accuracy: Accuracy
    within_size: bool
    within_budget: bool
    speedup: float | None


@dataclass(frozen=True)
class Report:
    recipe: str
    shapes: dict[str, tuple[int, ...]]
    before: Figures
    after: Figures
    accuracy: Accuracy
    max_size: int | None
    budget: Budget
    tried: tuple[Attempt, ...]
    notes: tuple[str, ...]


class NoFitError(CheckError):
    """`tried` is the table that the report would have had."""

    def __init__(self, message: str, tried: Sequence[Attempt] = ()) -> None:
        super().__init__(message)
        self.tried = tuple(tried)


def fit(
    source: SourceLike,
    max_size: int | str | None = None,
    calibration: Calibration | None = None,
    **options: Unpack[Options],
) -> Result[Report]:
    """The model that is fastest on `device`, among those whose file is at most `max_size` (bytes, or "30MB").

    Every way to quantize is tried, on the model as it is and with more and more channels removed. If none keeps both
    the size and the accuracy, CheckError says how close they came. The other options are as in `quantize`.
    """
    limit = None if max_size is None else in_bytes(max_size, "max_size")
    judge = Judge(source, calibration, **options)
    if not judge.questions and options.get("metric") is None:
        raise InputError("the model rejects made-up inputs, so no error can be measured; give calibration data")
    search = _Search(judge, limit)
    search.run()
    if search.best is None:
        raise NoFitError(_how_close(search.tried, judge.budget), search.tried)
    notes = [*search.best.report.notes, *judge.notes, *dict.fromkeys(search.skipped)]
    if not judge.has_data:
        notes.append("the error was measured on made-up inputs; calibration data makes it real and allows static int8")
    return Result(search.best.model, replace(search.best.report, tried=tuple(search.tried), notes=tuple(notes)))


class _Search:
    def __init__(self, judge: Judge, limit: int | None) -> None:
        self._judge, self._limit, self._budget = judge, limit, judge.budget
        self.tried: list[Attempt] = []
        self.skipped: list[str] = []
        self.best: Result[Report] | None = None
        self._best_rank = (-math.inf, 0.0)

    def run(self) -> None:
        judge, network = self._judge, self._judge.network()
        samples = judge.samples.fitting if judge.samples else None
        weights = self._try_recipes("", None, network)
        if self._has_room(weights, 32):
            sparse = network.export(sparsified(network, _SPARSITY, samples)[0])
            self._record(f"{_SPARSITY:.0%} zeros, float32", judge.trial(sparse), network)
        sizes = {sum(layer.weight.size for layer in network.products)}
        for amount in _CHANNEL_AMOUNTS:
            graph, kept = narrowed(network, amount, samples)
            if sum(kept.values()) in sizes:
                continue
            sizes.add(sum(kept.values()))
            prefix, trial = f"{amount:.0%} of channels removed, ", judge.trial(network.export(graph))
            if self._budget.holds(trial.accuracy):
                self._try_recipes(prefix, trial.model, network)
                continue
            self._record(f"{prefix}float32", trial, network)
            if any(attempt.within_size for attempt in self.tried):
                return
            # Only to say what error the size would cost.
            self._quantize(prefix, "int4 weights", trial.model, network, guard=False)

    def _has_room(self, weights: int, bits: int) -> bool:
        return self._limit is None or weights * bits / 8 <= _HOPELESS * self._limit

    def _try_recipes(self, prefix: str, model: onnx.ModelProto | None, origin: Network) -> int:
        """Gives the number of weights."""
        network = self._judge.network(search=True, model=model)
        plain = self._record(f"{prefix}float32", self._judge.trial(network.export(network.graph)), origin)
        weights = sum(layer.weight.size for layer in network.layers)
        for name, recipe in _RECIPES.items():
            is_possible = recipe.mode != "static" or self._judge.samples
            if is_possible and (recipe.bits == 4 or self._has_room(weights, recipe.bits)):
                self._quantize(prefix, name, model, origin, guard=plain.within_budget)
        return weights

    def _quantize(self, prefix: str, name: str, model: onnx.ModelProto | None, origin: Network, guard: bool) -> None:
        """The guard can at best return to the float model, so it is of use only if that keeps the budget."""
        judge, recipe = self._judge, _RECIPES[name]
        try:
            scheme = recipe.scheme(judge, model)
        except UnsupportedError as error:
            self.skipped.append(f"{name} was not tried: {error}")
            return
        if recipe.mode == "dynamic" and not any(layer.is_product for layer in scheme.layers):
            return
        made = scheme.network.export(scheme.graph(scheme.layers))
        if not self._fits(made) and scheme.left and recipe.mode != "fp16":
            scheme = replace(recipe, aim="size").scheme(judge, model)
            made = scheme.network.export(scheme.graph(scheme.layers))
        trial = judge.trial(made)
        attempt = self._record(prefix + name, trial, origin, scheme.network)
        if attempt.within_size and not attempt.within_budget and guard:
            outcome = guarded(scheme, judge, trial)
            if len(outcome.returned) < len(scheme.layers):
                label = f"{prefix}{name}, {len(outcome.returned)} layer(s) in float32"
                self._record(label, outcome.trial, origin, scheme.network)

    def _fits(self, model: onnx.ModelProto) -> bool:
        return self._limit is None or size_on_disk(model) <= self._limit

    def _record(self, recipe: str, trial: Trial, *networks: Network) -> Attempt:
        verdict = self._fits(trial.model), self._budget.holds(trial.accuracy)
        speedup = None
        if all(verdict):
            before, after = self._judge.figures(trial)
            speedup = before.milliseconds and after.milliseconds and before.milliseconds / after.milliseconds
            if (rank := (speedup or 0, -self._budget.excess(trial.accuracy))) > self._best_rank:
                notes = tuple(dict.fromkeys(note for network in networks for note in network.notes))
                limits = self._limit, self._budget
                report = Report(recipe, self._judge.shapes, before, after, trial.accuracy, *limits, (), notes)
                self.best, self._best_rank = Result(trial.model, report), rank
        self.tried.append(Attempt(recipe, size_on_disk(trial.model), trial.accuracy, *verdict, speedup))
        return self.tried[-1]


def _how_close(tried: Sequence[Attempt], budget: Budget) -> str:
    def described(attempt: Attempt) -> str:
        found = attempt.accuracy
        quality = f"error {found.error:.2g}" if found.score is None else f"a score of {found.score:.4g}"
        return f"{attempt.bytes / 1e6:.3g} MB with {quality} ({attempt.recipe})"

    parts = []
    if accurate := [attempt for attempt in tried if attempt.within_budget]:
        parts.append(f"the smallest that is accurate enough is {described(min(accurate, key=lambda a: a.bytes))}")
    if small := [attempt for attempt in tried if attempt.within_size]:
        closest = min(small, key=lambda attempt: (budget.excess(attempt.accuracy), attempt.accuracy.error or 0))
        parts.append(f"the best that is small enough is {described(closest)}")
    else:
        parts.append(f"the smallest of all is {described(min(tried, key=lambda a: a.bytes))}")
    return f"nothing fits the limits: {'; '.join(parts)}"
