"""Compares a new ONNX model with the one it was made from, in an engine that is not ours."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx

from tensmith.errors import quoted
from tensmith.frontend.export.annotations import without_weights
from tensmith.frontend.export.saving import INLINE_LIMIT, save_model, size_on_disk
from tensmith.frontend.export.subgraphs import all_nodes
from tensmith.frontend.source import Source, load_source
from tensmith.frontend.structure import needed_in_order
from tensmith.measure.compare import FLOAT32_TOLERANCE, Difference, compare_outputs
from tensmith.measure.engines import failure_text
from tensmith.measure.feeds import Feeds, shapes_of
from tensmith.measure.oracle import Oracle, RejectedError

_RANDOM = ("Random", "Bernoulli", "Multinomial")
# The error may be this many times what rounding alone does to the original, but never more than the second figure.
_NOISE_FACTOR, _MOST_NOISE = 8, 0.05
# onnx.reference takes minutes over a model and inputs that are much larger.
_REFERENCE_BYTES = 1 << 18

Outputs = Mapping[str, Any]
Excuse = tuple[Sequence[Difference], str]  # Another comparison, which passes, and why it counts.


@dataclass(frozen=True)
class Check:
    """The errors are the worst of any output at any of `shapes`. An "invalid" model is one that cannot be loaded."""

    status: Literal["passed", "unchecked", "failed", "invalid"]
    engine: str | None = None
    shapes: tuple[dict[str, tuple[int, ...]], ...] = ()
    relative_error: float | None = None
    mean_squared_error: float | None = None
    note: str | None = None


@contextmanager
def loadable(model: onnx.ModelProto) -> Iterator[Source]:
    """The model in a form that another engine can open: past protobuf's limit, that is a file."""
    if size_on_disk(model) <= INLINE_LIMIT:
        yield Source(model)
        return
    with tempfile.TemporaryDirectory() as folder:
        save_model(model, Path(folder) / "model.onnx")
        yield load_source(Path(folder) / "model.onnx")


def checker_complaint(model: onnx.ModelProto) -> str | None:
    try:
        onnx.checker.check_model(without_weights(model), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return f"onnx.checker refuses it: {failure_text(error)}"
    return None


class Checker:
    """Holds the original's answers to those of the `trials` that it accepts."""

    def __init__(self, original: Source, trials: Sequence[Feeds], tolerance: float | None) -> None:
        self._original, self._tolerance = original, tolerance
        self.answers: list[tuple[Feeds, Mapping[str, Any]]] = []
        self.rejections: dict[int, str] = {}
        oracle = Oracle(original)
        self.engine = oracle.engine
        for place, feeds in enumerate(trials):
            try:
                self.answers.append((feeds, oracle.ask(feeds).outputs))
            except RejectedError as error:
                self.rejections[place] = str(error)

    def check(self, candidate: Source) -> Check:
        if (complaint := checker_complaint(candidate.proto)) and not checker_complaint(self._original.proto):
            return Check("invalid", note=complaint)
        oracle = Oracle(candidate, reference=self.engine != "onnxruntime")
        if oracle.engine != self.engine:
            return Check("invalid", note=f"{self.engine} cannot load it")
        if not self.answers:
            why = next(iter(self.rejections.values()), "no inputs could be made up")
            return Check("unchecked", note=f"{why}; give real inputs")
        differences: list[Difference] = []
        check = Check("passed", self.engine, tuple(shapes_of(feeds) for feeds, _ in self.answers))
        for feeds, expected in self.answers:
            where = ", ".join(f"{quoted(name)} {shape}" for name, shape in shapes_of(feeds).items()) or "no inputs"
            try:
                found = oracle.ask(feeds).outputs
            except RejectedError as error:
                return replace(check, status="failed", note=f"with {where}, {error}")
            compared = self._compare(found, expected)
            if wrong := next((difference for difference in compared if not difference.ok), None):
                excuse = self._within_noise(feeds, found, expected) or self._second_opinion(feeds, found)
                if excuse is None:
                    note = f"with {where}, output {quoted(wrong.name)} {wrong.problem}"
                    return replace(check, status="failed", note=note)
                compared, check = excuse[0], replace(check, note=excuse[1])
            differences += compared
        return replace(
            check,
            relative_error=max((d.relative_error or 0.0 for d in differences), default=0.0),
            mean_squared_error=max((d.mean_squared_error or 0.0 for d in differences), default=0.0),
        )

    def _within_noise(self, feeds: Feeds, found: Outputs, expected: Outputs) -> Excuse | None:
        """Any rounding moves some outputs by more than the tolerance: probabilities that are all nearly 0, say."""
        if self._tolerance is not None or self.engine != "onnxruntime":
            return None
        random, oracle = np.random.default_rng(0), Oracle(self._original, optimizing=True)

        def nudged(x: Any) -> Any:
            if not (isinstance(x, np.ndarray) and x.dtype.kind == "f"):
                return x
            moved = np.nextafter(x, random.choice([-np.inf, np.inf], x.shape).astype(x.dtype))
            return np.where(x == np.round(x), x, moved)  # Whole numbers may be indices.

        try:
            again = [oracle.ask({name: nudged(x) for name, x in feeds.items()}).outputs for _ in range(3)]
        except RejectedError:
            return None
        compared: list[Difference] = []
        for name in expected:
            own = [d for outputs in again for d in self._compare(outputs, {name: expected[name]})]
            noise = max((d.relative_error or 0.0 for d in own), default=0.0)
            allowed = min(_NOISE_FACTOR * noise, _MOST_NOISE)
            compared += self._compare(found, {name: expected[name]}, allowed if allowed > FLOAT32_TOLERANCE else None)
        note = "the original is unstable under rounding on these inputs, and the error is within that noise"
        return (compared, note) if all(difference.ok for difference in compared) else None

    def _second_opinion(self, feeds: Feeds, found: Outputs) -> Excuse | None:
        """ONNX Runtime departs from the specification in a few corners, which the new model may not have."""
        size = size_on_disk(self._original.proto) + sum(getattr(x, "nbytes", 0) for x in feeds.values())
        if self.engine == "onnxruntime" and size <= _REFERENCE_BYTES:
            with suppress(RejectedError):
                compared = self._compare(found, Oracle(self._original, reference=True).ask(feeds).outputs)
                if all(difference.ok for difference in compared):
                    return compared, "ONNX Runtime and onnx.reference disagree on the original; it follows the latter"
        return None

    def _compare(self, found: Outputs, expected: Outputs, tolerance: float | None = None) -> Sequence[Difference]:
        settled = {name: value for name, value in expected.items() if name not in self._random_outputs}
        return compare_where_defined(found, settled, tolerance or self._tolerance)

    @cached_property
    def _random_outputs(self) -> set[str]:
        graph = self._original.proto.graph

        def is_random(node: onnx.NodeProto) -> bool:
            return node.op_type.startswith(_RANDOM) or (node.op_type == "Dropout" and len(node.input) > 2)

        if not any(map(is_random, all_nodes(graph.node))):
            return set()
        behind = {o.name: (graph.node[p] for p in needed_in_order(graph.node, [o.name])[0]) for o in graph.output}
        return {name for name, nodes in behind.items() if any(map(is_random, all_nodes(nodes)))}


def compare_where_defined(
    found: Mapping[str, Any], expected: Mapping[str, Any], tolerance: float | None
) -> Sequence[Difference]:
    """Two forms of one model agree where both give NaN."""

    def defined(a: Any, b: Any) -> Any:
        if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
            return list(map(defined, a, b))
        if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.shape == b.shape and a.dtype.kind in "fV":
            return np.where((a != a) & (b != b), np.zeros((), a.dtype), a)
        return a

    ours, theirs = ({n: defined(a[n], b[n]) for n in expected} for a, b in ((found, expected), (expected, found)))
    return compare_outputs(ours, theirs, tolerance)
