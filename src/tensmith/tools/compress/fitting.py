"""`tensmith.fit`: the fastest combination of pruning and quantization that stays within a size and an error."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Unpack

import onnx

from tensmith.errors import CheckError, InputError, UnsupportedError, needing_memory
from tensmith.frontend.source import SourceLike
from tensmith.frontend.write.saving import size_on_disk
from tensmith.tiling.run.limits import in_bytes
from tensmith.tools.compress.budget import Accuracy, Budget
from tensmith.tools.compress.channel_pruning import without_channels
from tensmith.tools.compress.evaluation import Baseline, Candidate, CommonArguments, Summary
from tensmith.tools.compress.guard import guarded
from tensmith.tools.compress.magnitude_pruning import sparsified
from tensmith.tools.compress.network import Network
from tensmith.tools.compress.pruned import Request
from tensmith.tools.compress.quantizing import calibrated
from tensmith.tools.compress.samples import Calibration
from tensmith.tools.compress.schemes import Recipe
from tensmith.tools.optimize.result import Result

_RECIPES = {
    "fp16": Recipe("fp16", bits=16),
    "static int8": Recipe("static"),
    "dynamic int8": Recipe("dynamic"),
    "int8 weights": Recipe("weights"),
    "int4 weights": Recipe("weights", bits=4),
}
# Each leaves a convolutional network with two thirds to a third of the weights of the one before.
_CHANNEL_AMOUNTS = (0.15, 0.3, 0.5, 0.7)
# Zeros take as much room in a file as other weights, and below this share they save little time.
_SPARSITY = 0.8
# A recipe whose weights alone would be this many times the limit is not tried.
_HOPELESS = 1.5


@dataclass(frozen=True)
class RecipeRow:
    """`speedup` is over the original, timed in turns with it. Only what is small enough is timed."""

    recipe: str
    bytes: int
    accuracy: Accuracy
    within_size: bool
    within_budget: bool
    speedup: float | None


@dataclass(frozen=True)
class Report(Summary):
    recipe: str
    max_size: int | None
    tried: tuple[RecipeRow, ...]


class NoFitError(CheckError):
    """`tried` is the table that the report would have had."""

    def __init__(self, message: str, tried: Sequence[RecipeRow] = ()) -> None:
        super().__init__(message)
        self.tried = tuple(tried)


@needing_memory("compress this model")
def fit(
    source: SourceLike,
    max_size: int | str | None = None,
    calibration: Calibration | None = None,
    **options: Unpack[CommonArguments],
) -> Result[Report]:
    """The model that is fastest on `device`, among those whose file is at most `max_size` (bytes, or "30MB").

    Every way to quantize is tried, on the model as it is and with more and more channels removed. If none keeps both
    the size and the accuracy, CheckError says how close they came. The other options are as in `quantize`.
    """
    limit = None if max_size is None else in_bytes(max_size, "max_size")
    baseline = Baseline(source, calibration, options)
    if not baseline.validation and options.get("metric") is None:
        raise InputError("the model rejects made-up inputs, so no error can be measured; give calibration data")
    search = _Search(baseline, limit)
    search.run()
    if search.best is None:
        raise NoFitError(_how_close(search.tried, baseline.budget), search.tried)
    notes = [*search.best.report.notes, *baseline.notes, *dict.fromkeys(search.skipped)]
    if not baseline.has_data:
        notes.append("the error was measured on made-up inputs; calibration data makes it real and allows static int8")
    return Result(
        search.best.model, replace(search.best.report, tried=tuple(search.tried), notes=tuple(notes)), baseline.origin
    )


class _Search:
    def __init__(self, baseline: Baseline, limit: int | None) -> None:
        self._baseline, self._limit, self._room = baseline, limit, limit or math.inf
        self._network = baseline.network()
        self.tried: list[RecipeRow] = []
        self.skipped: list[str] = []
        self.best: Result[Report] | None = None
        self._best_rank = (-math.inf, 0.0)

    def run(self) -> None:
        baseline, network = self._baseline, self._network
        self._try_recipes("", None)
        if self._has_room(network, 32):
            sparse = network.export(sparsified(network, Request(_SPARSITY, baseline.calibration)).graph)
            self._record(f"{_SPARSITY:.0%} zeros, float32", baseline.evaluate(sparse))
        sizes = {sum(layer.weight.size for layer in network.products)}
        for amount in _CHANNEL_AMOUNTS:
            graph, kept = without_channels(network, Request(amount, baseline.calibration))
            if sum(kept.values()) in sizes:
                continue
            sizes.add(sum(kept.values()))
            prefix, candidate = f"{amount:.0%} of channels removed, ", baseline.evaluate(network.export(graph))
            if baseline.budget.holds(candidate.accuracy):
                self._try_recipes(prefix, candidate.model)
                continue
            self._record(f"{prefix}float32", candidate)
            if not any(row.within_size for row in self.tried):  # Only to say what error the size would cost.
                self._quantize(prefix, "int4 weights", self._opener(candidate.model), guard=False)
            if any(row.within_size for row in self.tried):
                return

    def _has_room(self, network: Network, bits: int) -> bool:
        return sum(layer.weight.size for layer in network.layers) * bits / 8 <= _HOPELESS * self._room

    def _opener(self, model: onnx.ModelProto | None) -> Callable[[int], Network]:
        """From an opset to the network. Recipes that follow each other in one opset share its search and its probe."""
        return lru_cache(1)(lambda opset: self._baseline.network(opset, search=True, model=model))

    def _try_recipes(self, prefix: str, model: onnx.ModelProto | None) -> None:
        opened = self._opener(model)
        network = opened(0)
        plain = self._record(f"{prefix}float32", self._baseline.evaluate(network.export(network.graph)))
        for name, recipe in _RECIPES.items():
            is_possible = recipe.mode != "static" or self._baseline.calibration
            if is_possible and (recipe.bits == 4 or self._has_room(network, recipe.bits)):
                # The guard can at best return to the float model, so it is of use only if that keeps the budget.
                self._quantize(prefix, name, opened, guard=plain.within_budget)

    def _quantize(self, prefix: str, name: str, opened: Callable[[int], Network], guard: bool) -> None:
        baseline, recipe = self._baseline, _RECIPES[name]
        try:
            network = opened(recipe.opset)
            scheme = calibrated(recipe, baseline, network)
        except UnsupportedError as error:
            self.skipped.append(f"{name} was not tried: {error}")
            return
        if recipe.mode == "dynamic" and not any(layer.is_product for layer in scheme.layers):
            return
        made = scheme.model(scheme.layers)
        spare_bytes = 3 * sum(layer.weight.size for layer in scheme.left)  # From four to one for each weight.
        if 0 < size_on_disk(made) - self._room <= spare_bytes and recipe.mode != "fp16":
            scheme = calibrated(replace(recipe, aim="size"), baseline, network)
            made = scheme.model(scheme.layers)
        candidate = baseline.evaluate(made)
        row = self._record(prefix + name, candidate, network.notes)
        # With layers back in float32, its speed will lie between this and the float model's.
        could_win = max(row.speedup or 0, 1) >= self._best_rank[0]
        if guard and could_win and row.within_size and not row.within_budget:
            outcome = guarded(scheme, baseline, candidate, self._room)
            if (count := len(outcome.returned)) < len(scheme.layers):
                self._record(f"{prefix}{name}, {count} layer(s) in float32", outcome.candidate, network.notes)

    def _record(self, recipe: str, candidate: Candidate, notes: Sequence[str] = ()) -> RecipeRow:
        baseline, size, speedup = self._baseline, size_on_disk(candidate.model), None
        within_size, within_budget = size <= self._room, baseline.budget.holds(candidate.accuracy)
        if within_size:
            summary = baseline.summary(candidate, dict.fromkeys([*self._network.notes, *notes]))
            before, after = summary.before.milliseconds, summary.after.milliseconds
            speedup = before and after and before / after
            rank = speedup or 0, -baseline.budget.excess(candidate.accuracy)
            if within_budget and rank > self._best_rank:
                report = Report(**vars(summary), recipe=recipe, max_size=self._limit, tried=())
                self.best, self._best_rank = Result(candidate.model, report), rank
        self.tried.append(RecipeRow(recipe, size, candidate.accuracy, within_size, within_budget, speedup))
        return self.tried[-1]


def _how_close(tried: Sequence[RecipeRow], budget: Budget) -> str:
    def described(row: RecipeRow) -> str:
        found = row.accuracy
        if found.divergence is not None and found.score is None:
            return f"{row.bytes / 1e6:.3g} MB with a divergence of {found.divergence:.2g} ({row.recipe})"
        quality = f"error {found.error:.2g}" if found.score is None else f"a score of {found.score:.4g}"
        return f"{row.bytes / 1e6:.3g} MB with {quality} ({row.recipe})"

    parts = []
    if accurate := [row for row in tried if row.within_budget]:
        parts.append(f"the smallest that is accurate enough is {described(min(accurate, key=lambda a: a.bytes))}")
    if small := [row for row in tried if row.within_size]:
        closest = min(small, key=lambda row: (budget.excess(row.accuracy), row.accuracy.error or 0))
        parts.append(f"the best that is small enough is {described(closest)}")
    else:
        parts.append(f"the smallest of all is {described(min(tried, key=lambda a: a.bytes))}")
    return f"nothing fits the limits: {'; '.join(parts)}"
