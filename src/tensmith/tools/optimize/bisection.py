"""Runs the search, writes its result and checks it. If that goes wrong, finds the rule at fault."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import partial

import onnx

from tensmith.errors import CheckError, quoted
from tensmith.frontend.write.model import export_graph
from tensmith.frontend.write.round_trip import Original
from tensmith.frontend.write.size_tensors import UnwritableError
from tensmith.progress import Progress
from tensmith.rewrite.search import superoptimize
from tensmith.rewrite.settings import Settings
from tensmith.tools.measure.check_inputs import symbol_values
from tensmith.tools.measure.feeds import Shapes
from tensmith.tools.optimize.checking import Check, Checker, loadable


@dataclass(frozen=True)
class Rewrite:
    """The search's result as an ONNX model, and how it checked."""

    model: onnx.ModelProto
    check: Check
    fired: Mapping[str, int] = field(default_factory=dict)
    declined: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    candidates: int = 0


def checked_rewrite(
    original: Original, checker: Checker, shapes: Shapes, settings: Settings, progress: Progress
) -> Rewrite | str:
    """A model that passed the check or could not be checked, or else the reason why none can be written.

    A rule whose result this opset or this runtime lacks is left out. One that changes the answers is an error.
    """
    without = partial(_rewrite, original, checker, symbol_values(shapes), settings, progress)
    refused: dict[str, dict[str, int]] = {}
    while (rewrite := without({*refused})).check.status in ("failed", "invalid"):
        rule = _rule_at_fault(rewrite, lambda more: without({*refused, *more}))
        if rewrite.check.status == "failed":
            blamed = f"the rule {quoted(rule)} changes" if rule else "writing the graph back, with no rule, changes"
            advice = f"; leave it out with --disable {rule}" if rule else ""
            raise CheckError(f"{blamed} the model's answers, so nothing was written{advice}\n{rewrite.check.note}")
        if rule is None:
            return str(rewrite.check.note)
        refused[rule] = {f"its result cannot be written: {rewrite.check.note}": rewrite.fired.get(rule, 1)}
    return replace(rewrite, declined={**rewrite.declined, **refused})


def _rewrite(
    original: Original,
    checker: Checker,
    typical: Mapping[str, int],
    settings: Settings,
    progress: Progress,
    disabled: Set[str],
) -> Rewrite:
    settings = replace(settings, disabled=(*settings.disabled, *disabled))
    outcome = superoptimize(original.graph, settings, target="onnx", typical=typical, progress=progress)
    tally = outcome.fired, outcome.declined, outcome.candidates
    progress("checking", 0, 1)
    try:
        model = export_graph(outcome.graph, original)
    except UnwritableError as error:
        return Rewrite(onnx.ModelProto(), Check("invalid", note=str(error)), *tally)
    with loadable(model) as candidate:
        return Rewrite(model, checker.check(candidate), *tally)


def _rule_at_fault(bad: Rewrite, without: Callable[[Set[str]], Rewrite]) -> str | None:
    """None if the fault remains with no rule at all."""
    left_out: set[str] = set()
    fired = set(bad.fired)
    while fired:
        cures = {}
        for rule in sorted(fired):
            if (rewrite := without(left_out | {rule})).check.status != bad.check.status:
                cures[rule] = set(rewrite.fired)
        if cures:
            # Leaving out a sound rule helps too, if it made the place for the faulty one. The reverse leaves it firing.
            return max(cures, key=lambda rule: len(cures[rule] & cures.keys()))
        left_out.add(min(fired))  # Several are at fault, or none.
        fired = set(without(left_out).fired) - left_out
    return None
