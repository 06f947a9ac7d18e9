"""`tensmith.optimize`: search for the cheapest graph, write it as ONNX, and check it against the original."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import onnx

from tensmith.errors import InputError, needing_memory, quoted
from tensmith.frontend.read.model import ports
from tensmith.frontend.source import SourceLike, load_source
from tensmith.frontend.write.model import self_contained
from tensmith.frontend.write.round_trip import Original, overridable, read_for_export
from tensmith.frontend.write.size_tensors import UnwritableError
from tensmith.graph.facts import Facts
from tensmith.options import checked_arithmetic
from tensmith.progress import Progress, silently
from tensmith.rewrite.rewriter import MERGE
from tensmith.rewrite.rule import RULES
from tensmith.rewrite.settings import Settings
from tensmith.runtime.program import Port
from tensmith.tools.measure.check_inputs import at_several_sizes, with_small_indices
from tensmith.tools.measure.compare import check_tolerance
from tensmith.tools.measure.feeds import Feeds, Shapes, choose_shapes, given_or_made_up, shapes_of
from tensmith.tools.measure.oracle import CrashedError
from tensmith.tools.optimize.bisection import Rewrite, checked_rewrite
from tensmith.tools.optimize.checking import Check, Checker, loadable
from tensmith.tools.optimize.figures import Figures, figures_of
from tensmith.tools.optimize.result import Result


@dataclass(frozen=True)
class Report:
    """`before` and `after` are taken at `shapes`. `declined` gives, for each rule and reason, a number of places."""

    shapes: dict[str, tuple[int, ...]]
    before: Figures
    after: Figures
    fired: Mapping[str, int]
    declined: Mapping[str, Mapping[str, int]]
    candidates: int
    check: Check
    notes: tuple[str, ...]


@needing_memory("optimize this model")
def optimize(
    source: SourceLike,
    *,
    inputs: Feeds | None = None,
    shapes: Shapes | None = None,
    batch: int | None = None,
    budget: int | None = None,
    disable: Collection[str] = (),
    arithmetic: str = "fast",
    tolerance: float | None = None,
    hostile: bool = True,
    seconds: float = 0.5,
    seed: int | None = None,
    example_inputs: Any = None,
    progress: Progress | None = None,
) -> Result[Report]:
    """An equivalent ONNX model that is cheaper in an ordinary runtime, in the same opset and with the same interface.

    Candidates are priced at the shapes of `inputs`, which are made up from `shapes` and `batch` if not given; `budget`
    bounds their number. The result is compared with the original on those inputs, at other sizes and on their
    `hostile` variants. If it differs by more than `tolerance`, CheckError names the rule, which `disable` leaves out.
    Both are timed for about `seconds`. With `arithmetic` "plain", only rules that change no rounding are used.
    """
    settings = Settings(budget, tuple(_rule_names(disable)), exact=checked_arithmetic(arithmetic) == "plain")
    check_tolerance(tolerance)
    if (budget is not None and budget < 0) or not 0 <= seconds < math.inf:
        raise InputError("the budget and the seconds must be finite and at least 0")
    report = progress or silently
    with ExitStack() as stack:
        report("reading", 0, 1)
        model = load_source(source, example_inputs)
        if inputs is None and not shapes and batch is None:
            inputs = model.examples
        needed = ports(model)[0]
        feeds = _first_inputs(needed, inputs, shapes, batch, seed)
        try:
            original: Original | str = read_for_export(model)
        except UnwritableError as error:
            original = str(error)
        runnable = model if model.path else stack.enter_context(loadable(model.proto))
        facts = Facts() if isinstance(original, str) else original.graph.facts
        input_sets = [] if feeds is None else at_several_sizes(needed, feeds, facts)
        checker = Checker(runnable, input_sets, tolerance, hostile)
        if inputs is None and feeds and not checker.answers:
            modest = with_small_indices(feeds)
            if (again := Checker(runnable, at_several_sizes(needed, modest, facts), tolerance, hostile)).answers:
                checker, feeds = again, modest
        if inputs is not None and (why := checker.rejections.get(0)) and not isinstance(why, CrashedError):
            raise InputError(f"the original model does not run on these inputs: {why}")
        typical = shapes_of(feeds or {})
        best = original if isinstance(original, str) else checked_rewrite(original, checker, typical, settings, report)
        if isinstance(best, str):
            notes = [f"the model is unchanged, because it cannot be written back: {best}"]
            best = Rewrite(self_contained(model), Check("passed", note="it is the original"))
        else:
            notes = _notes(model.proto)
        report("timing", 0, 1)
        before, after = figures_of([runnable, stack.enter_context(loadable(best.model))], feeds, seconds)
    tally = best.fired, best.declined, best.candidates
    return Result(best.model, Report(typical, before, after, *tally, best.check, tuple(notes)), model.origin)


def _rule_names(disable: Collection[str]) -> set[str]:
    names = {disable} if isinstance(disable, str) else set(disable)
    if unknown := names - {*RULES, MERGE}:
        raise InputError(f"there is no rule {quoted(str(min(unknown)))}; the report lists those that fired")
    return names


def _first_inputs(
    needed: Sequence[Port], inputs: Feeds | None, shapes: Shapes | None, batch: int | None, seed: int | None
) -> Feeds | None:
    """None if there are none and none can be made up."""
    chosen = choose_shapes(needed, shapes, batch)
    if inputs is None and any(port.dtype is None or port.name not in chosen for port in needed):
        return None
    return given_or_made_up(needed, inputs, shapes, batch, seed)


def _notes(proto: onnx.ModelProto) -> list[str]:
    notes = []
    if count := len(overridable(proto)):
        notes.append(f"{count} initializer(s) are also inputs, so they can still be overridden and were not folded")
    if proto.ir_version < 4:
        notes.append("the IR version was raised to 4, so that the weights are no longer listed as inputs")
    return notes
