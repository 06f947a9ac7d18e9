"""Checking Tensmith's outputs against an oracle, and finding the node at which they part."""

from dataclasses import dataclass
from typing import Any, Literal

from tensmith.errors import InputError, TensmithError, needing_memory, quoted
from tensmith.frontend.source import Source, SourceLike, is_module, load_source
from tensmith.frontend.structure import needed_in_order
from tensmith.options import checked_arithmetic
from tensmith.runtime.model import Model
from tensmith.tools.measure.compare import (
    FLOAT32_TOLERANCE,
    Difference,
    check_tolerance,
    compare_outputs,
    compare_values,
    tolerance_at,
)
from tensmith.tools.measure.feeds import Feeds, Shapes, given_or_made_up, shapes_of
from tensmith.tools.measure.judging import LOSES_TOO, Judge, Outputs, is_erratic, outputs_after
from tensmith.tools.measure.opening import Built, Opened, input_ports, load_or_compile, open_model, precision_of
from tensmith.tools.measure.oracle import CrashedError, Oracle, RejectedError, ask_oracle, with_outputs


@dataclass(frozen=True)
class Divergence:
    """The first node whose result differs."""

    node: str
    op: str
    value: Difference


@dataclass(frozen=True)
class Verification:
    """True only if it passed. "unchecked" means that there was no answer to compare with.

    `hostile` names the kinds of hostile input that it passed as well.
    """

    status: Literal["passed", "failed", "unchecked"]
    against: str | None
    shapes: dict[str, tuple[int, ...]]
    outputs: tuple[Difference, ...] = ()
    first_node: Divergence | None = None
    note: str | None = None
    hostile: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return self.status == "passed"

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = [f"{self.status} against {self.against}" if self.against else self.status]
        lines += [f"output {quoted(output.name)} {output.problem}" for output in self.outputs if not output.ok]
        if first := self.first_node:
            lines.append(
                f"they part at the {quoted(first.op)} node {quoted(first.node)}: "
                f"{quoted(first.value.name)} {first.value.problem}"
            )
        return "\n".join([*lines, self.note] if self.note else lines)


@needing_memory("verify this model")
def verify(
    source: "SourceLike | Built",
    other: "SourceLike | None" = None,
    *,
    inputs: Feeds | None = None,
    shapes: Shapes | None = None,
    batch: int | None = None,
    arithmetic: str = "fast",
    tolerance: float | None = None,
    hostile: bool = True,
    seed: int | None = None,
    example_inputs: Any = None,
    **options: Any,
) -> Verification:
    """Runs `source` in Tensmith and compares with `other`, or `source` itself, in ONNX Runtime or onnx.reference.

    A float output passes if ‖found - expected‖ / ‖expected‖ is at most `tolerance` (1e-4 for float32, more at a
    lower `precision`); any other must be equal. NaN fails. Each row or pixel is then judged against float64, on these
    inputs and on their `hostile` variants. Without `inputs`, seeded ones are made up from `shapes` and `batch`. Other
    options go to `tensmith.compile`.
    """
    check_tolerance(tolerance)
    options["arithmetic"] = checked_arithmetic(arithmetic)
    ours = open_model(source, example_inputs if is_module(source) or not is_module(other) else None)
    theirs = ours if other is None else load_source(other, example_inputs if is_module(other) else None)
    if inputs is None and not shapes and batch is None:
        inputs = ours.examples
    feeds = given_or_made_up(input_ports(ours), inputs, shapes, batch, seed)
    model = load_or_compile(ours, **options)
    return verify_compiled(
        model, ours, feeds, theirs, made_up=inputs is None, tolerance=tolerance, hostile=hostile, **options
    )


def verify_compiled(
    model: Model,
    ours: Opened,
    feeds: Feeds,
    theirs: "Opened | None" = None,
    *,
    made_up: bool = False,
    hostile: bool = False,
    tolerance: float | None = None,
    **options: Any,
) -> Verification:
    """`verify`, for a model already compiled from `ours` with `options`."""
    theirs, shapes = theirs or ours, shapes_of(feeds)
    precision = precision_of(ours, options)
    tolerance = tolerance_at(precision, tolerance)
    if isinstance(theirs, Built):
        raise InputError("a built file is checked against its ONNX model; give that as the second model")
    # The caller's own inputs go to Tensmith first, so that a mistake in them raises instead of going unchecked.
    found = None if made_up else model.run(feeds)
    oracle, their_feeds = Oracle(theirs), _renamed(feeds, ours, theirs)
    try:
        answer = oracle.ask(their_feeds)
    except RejectedError as error:
        may_be_inputs = made_up and not isinstance(error, CrashedError)
        advice = "; the inputs were made up, so give real ones" if may_be_inputs else ""
        return Verification("unchecked", None, shapes, note=f"{error}{advice}")
    if found is None:
        found = model.run(feeds)
    against = answer.engine if theirs is ours else f"the second model in {answer.engine}"
    differences = compare_outputs(found, answer.outputs, tolerance)
    judge, notes = Judge(theirs, tolerance, in_int16=precision == "int16"), [answer.crash]
    outputs = _paired(found, answer.outputs)
    if not differences.ok and (excused := judge.excused(their_feeds, outputs, answer.outputs)):
        differences, notes = excused, [*notes, LOSES_TOO]
    if differences.ok and not _is_lossy(ours, theirs, tolerance, precision):
        faults = judge.by_position(their_feeds, outputs, answer.outputs)
        if faults.ok and hostile:
            judge.add_hostile(oracle, their_feeds, answer)

            def run(varied: Feeds) -> Outputs:
                return _paired(model.run(dict(zip(feeds, varied.values(), strict=True))), answer.outputs)

            if fault := judge.hostile_fault(run):
                faults, notes = fault[1], [f"that is with {fault[0]} in the inputs; the usual ones pass"]
        if not faults.ok:
            return Verification("failed", against, shapes, tuple(faults), note=notes[-1], hostile=tuple(judge.kinds))
    del oracle  # The search for a node loads both models again.
    if differences.ok:
        note = "; ".join(dict.fromkeys(filter(None, [*notes, *judge.notes]))) or None
        return Verification("passed", against, shapes, tuple(differences), note=note, hostile=tuple(judge.kinds))
    if isinstance(ours, Built):
        return Verification("failed", against, shapes, tuple(differences))
    try:
        first, note = _first_divergence(ours, theirs, feeds, tolerance, options)
    except TensmithError as error:
        first, note = None, f"intermediate values could not be compared: {error}"
    return Verification("failed", against, shapes, tuple(differences), first, note)


def _is_lossy(ours: Opened, theirs: Source, tolerance: float | None, precision: str) -> bool:
    """Narrow floats, or a compressed form of the second model, are meant to be close only on usual inputs."""
    if precision not in ("fp32", "int16"):
        return True
    if ours is theirs:
        return False
    quantizes = isinstance(ours, Source) and bool(outputs_after(ours.outline.proto, is_erratic))
    return quantizes or (tolerance or 0) > (tolerance_at(precision, None) or FLOAT32_TOLERANCE)


def _paired(found: Outputs, expected: Outputs) -> Outputs:
    """`found` under the expected names. Outputs whose names differ pair up in order."""
    others = iter([name for name in expected if name not in found])
    return {name if name in expected else next(others, name): value for name, value in found.items()}


def _renamed(feeds: Feeds, ours: Opened, theirs: Source) -> Feeds:
    """The feeds under the second model's names. Inputs whose names differ pair up in order."""
    our_names, their_names = ([port.name for port in input_ports(source)] for source in (ours, theirs))
    only_ours = [name for name in our_names if name not in their_names]
    only_theirs = [name for name in their_names if name not in our_names]
    partners = dict(zip(only_ours, only_theirs, strict=False))
    return {partners.get(name, name): value for name, value in feeds.items()}


def _first_divergence(
    ours: Source, theirs: Source, feeds: Feeds, tolerance: float | None, options: dict[str, Any]
) -> tuple[Divergence | None, str | None]:
    known = {name for node in theirs.proto.graph.node for name in node.output if name}
    graph = ours.proto.graph
    nodes = [graph.node[place] for place in needed_in_order(graph.node, (o.name for o in graph.output))[0]]
    shared = [name for node in nodes for name in node.output if name in known]
    if not shared:
        return None, "the models have no value names in common, so no node can be blamed"
    found = load_or_compile(with_outputs(ours, shared), **options).run(feeds)
    expected = ask_oracle(theirs, _renamed(feeds, ours, theirs), also=shared).outputs
    for node in nodes:
        for name in filter(known.__contains__, node.output):
            for difference in compare_values(name, found[name], expected[name], tolerance):
                if not difference.ok:
                    return Divergence(node.name or name, node.op_type, difference), None
    if ours is theirs:
        return None, "no node differs once every value is an output, which points to a fusion or a rewrite"
    return None, "no value that both models name differs"
