"""Compares a new ONNX model with the one it was made from, in an engine that is not ours."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx

from tensmith.compiler.entry import compile
from tensmith.errors import InputError, TensmithError, quoted
from tensmith.frontend.source import Source, load_source
from tensmith.frontend.write.saving import INLINE_LIMIT, save_model, size_on_disk
from tensmith.frontend.write.value_info import without_weights
from tensmith.tools.measure.compare import FLOAT32_TOLERANCE, Comparison, Difference, compare_outputs
from tensmith.tools.measure.engines import failure_text
from tensmith.tools.measure.feeds import Feeds, shapes_of
from tensmith.tools.measure.judging import LOSES_TOO, MOST_NOISE, NOISE_FACTOR, Judge, Outputs, is_random, outputs_after
from tensmith.tools.measure.oracle import ONNXRUNTIME, REFERENCE, Answer, CrashedError, Oracle, RejectedError

_NUDGES = 3  # One alone may happen to leave a small output as it was.

Waiver = tuple[Comparison, str]  # Another comparison, which passes, and why it counts.


@dataclass(frozen=True)
class Check:
    """The errors are the worst of any output at any of `shapes`. An "invalid" model is one that cannot be loaded.

    `hostile` names the kinds of hostile input that it passed as well.
    """

    status: Literal["passed", "unchecked", "failed", "invalid"]
    engine: str | None = None
    shapes: tuple[dict[str, tuple[int, ...]], ...] = ()
    relative_error: float | None = None
    mean_squared_error: float | None = None
    note: str | None = None
    hostile: tuple[str, ...] = ()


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
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        return f"onnx.checker refuses it: {failure_text(error)}"
    return None


class Checker:
    """Holds the original's answers to those of the `input_sets` that it accepts."""

    def __init__(
        self, original: Source, input_sets: Sequence[Feeds], tolerance: float | None, hostile: bool = True
    ) -> None:
        self._original, self._tolerance = original, tolerance
        self.answers: list[tuple[Feeds, Answer]] = []
        self.rejections: dict[int, RejectedError] = {}
        oracle = Oracle(original)
        self._loads = oracle.loads_in_onnxruntime()
        for place, feeds in enumerate(input_sets):
            try:
                self.answers.append((feeds, oracle.ask(feeds)))
            except RejectedError as error:
                self.rejections[place] = type(error)(str(error))  # Its traceback would keep the model loaded.
        self._judge = Judge(original, tolerance)
        if hostile and self.answers:
            self._judge.add_hostile(oracle, *self.answers[0])

    def check(self, candidate: Source) -> Check:
        if (complaint := checker_complaint(candidate.proto)) and not checker_complaint(self._original.proto):
            return Check("invalid", note=complaint)
        oracle = Oracle(candidate)
        if self._loads and not oracle.loads_in_onnxruntime():
            return Check("invalid", note=f"{ONNXRUNTIME} cannot load it")
        if not self.answers:
            why = next(iter(self.rejections.values()), "no inputs could be made up")
            return Check("unchecked", note=str(why) if isinstance(why, CrashedError) else f"{why}; give real inputs")
        checks = []
        for feeds, expected in self.answers:
            check = self._check_at(feeds, expected, oracle)
            if check.status == "passed":
                checks.append(check)
            elif not self._has_invalid_sizes(feeds):
                return check
        ask = oracle.ask if self.answers[0][1].engine == ONNXRUNTIME else oracle.ask_reference
        if fault := self._judge.hostile_fault(lambda feeds: ask(feeds).outputs):
            return Check("failed", note=f"with {fault[0]} in the inputs, {fault[1].problem}")
        notes = [*(check.note for check in checks if check.note), *self._judge.notes]
        return Check(
            "passed",
            " and ".join(dict.fromkeys(str(check.engine) for check in checks)),
            tuple(shapes for check in checks for shapes in check.shapes),
            max(check.relative_error or 0.0 for check in checks),
            max(check.mean_squared_error or 0.0 for check in checks),
            "; ".join(dict.fromkeys(notes)) or None,
            tuple(self._judge.kinds),
        )

    def _check_at(self, feeds: Feeds, expected: Answer, candidate: Oracle) -> Check:
        shapes = shapes_of(feeds)
        where = ", ".join(f"{quoted(name)} {shape}" for name, shape in shapes.items()) or "no inputs"
        try:
            found = candidate.ask(feeds) if expected.engine == ONNXRUNTIME else candidate.ask_reference(feeds)
        except RejectedError as error:
            return Check("invalid" if isinstance(error, CrashedError) else "failed", note=f"with {where}, {error}")
        if found.crash:  # Even if it is right, a file that crashes where the original runs is not better.
            return Check("invalid", note=f"with {where}, {found.crash}")
        compared = self._compare(found.outputs, expected.outputs)
        note = expected.crash and f"on the original, {expected.crash}, so {REFERENCE} stood in"
        if not compared.ok:
            waiver = None
            if expected.engine == ONNXRUNTIME:
                waiver = self._within_noise(feeds, found.outputs, expected.outputs)
                waiver = waiver or self._second_opinion(feeds, found.outputs)
            if waiver is None and (excused := self._judge.excused(feeds, found.outputs, expected.outputs)):
                waiver = excused, LOSES_TOO
            if waiver is None:
                return Check("failed", note=f"with {where}, {compared.problem}")
            compared, note = waiver
        if not (faults := self._judge.by_position(feeds, found.outputs, expected.outputs)).ok:
            return Check("failed", note=f"with {where}, {faults.problem}")
        return Check("passed", expected.engine, (shapes,), compared.relative_error, compared.mean_squared_error, note)

    def _within_noise(self, feeds: Feeds, found: Outputs, expected: Outputs) -> Waiver | None:
        """Any rounding moves some outputs by more than the tolerance: probabilities that are all nearly 0, say."""
        if self._tolerance is not None:
            return None
        random, oracle = np.random.default_rng(0), Oracle(self._original, optimizing=True)

        def nudged(x: Any) -> Any:
            if not (isinstance(x, np.ndarray) and x.dtype.kind == "f"):
                return x
            moved = np.nextafter(x, random.choice([-np.inf, np.inf], x.shape).astype(x.dtype))
            return np.where(x == np.round(x), x, moved)  # Whole numbers may be indices.

        try:
            again = [oracle.ask({name: nudged(x) for name, x in feeds.items()}).outputs for _ in range(_NUDGES)]
        except RejectedError:
            return None
        compared: list[Difference] = []
        for name, value in expected.items():
            own = Comparison(d for outputs in again for d in self._compare(outputs, {name: value}))
            allowed = min(NOISE_FACTOR * own.relative_error, MOST_NOISE)
            differences = self._compare(found, {name: value}, allowed if allowed > FLOAT32_TOLERANCE else None)
            if _is_residue(value, differences, own):
                differences = self._compare(found, {name: value}, math.inf)  # NaN and infinity must still match.
            compared += differences
        note = "the original is unstable under rounding on these inputs, and the error is within that noise"
        return (Comparison(compared), note) if Comparison(compared).ok else None

    def _second_opinion(self, feeds: Feeds, found: Outputs) -> Waiver | None:
        """ONNX Runtime departs from the specification in a few corners, which the new model may not have."""
        expected = self._in_reference(feeds)
        if expected is not None and (compared := self._compare(found, expected)).ok:
            note = "ONNX Runtime and onnx.reference disagree on the original; it follows the latter"
            return compared, note
        return None

    def _has_invalid_sizes(self, feeds: Feeds) -> bool:
        """ONNX Runtime answers at some sizes that the model does not allow, even with memory that it never wrote.

        Sizes that we chose count as such if onnx.reference and our own compiler both reject the original there.
        """
        first = self.answers[0][0]
        if feeds is first or not Oracle(self._original).is_small(feeds):
            return False
        if self._in_reference(first) is None or self._in_reference(feeds) is not None:
            return False
        try:
            compile(self._original, threads=1).run(feeds)
        except TensmithError as error:
            return isinstance(error, InputError)
        return False

    def _in_reference(self, feeds: Feeds) -> Outputs | None:
        oracle = Oracle(self._original)
        with suppress(RejectedError):
            return oracle.ask_reference(feeds).outputs if oracle.is_small(feeds) else None
        return None

    def _compare(self, found: Outputs, expected: Outputs, tolerance: float | None = None) -> Comparison:
        settled = {name: value for name, value in expected.items() if name not in self._random_outputs}
        limit = self._tolerance if tolerance is None else tolerance
        return compare_outputs({name: found[name] for name in settled}, settled, limit, equal_nan=True)

    @cached_property
    def _random_outputs(self) -> set[str]:
        return outputs_after(self._original.proto, is_random)


def _is_residue(expected: Any, compared: Comparison, noise: Comparison) -> bool:
    """Whether an output is what rounding leaves of terms that cancel, and the new one is no further off than the noise.

    A relative error means nothing there, as for the sum of a centred vector.
    """
    if not (isinstance(expected, np.ndarray) and expected.dtype.kind == "f"):
        return False
    error, own = compared.mean_squared_error, noise.mean_squared_error
    return bool((np.abs(expected) <= FLOAT32_TOLERANCE).all()) and error <= NOISE_FACTOR**2 * own
