"""Judges outputs against float64, position by position, and allows what the original model loses too.

Outputs that are close to the original's at every position cannot be much further from the truth than those are. So the
float64 answer, which is slow, is computed only where they differ.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import onnx

from tensmith import hostile
from tensmith.errors import InputError
from tensmith.frontend.read.validation import FunctionKey, function_key, functions_of
from tensmith.frontend.source import Source
from tensmith.frontend.structure import all_nodes, needed_in_order
from tensmith.graph.arrays import Array
from tensmith.runtime.numpy_ops import RANDOM
from tensmith.tools.measure.array_files import flattened
from tensmith.tools.measure.compare import (
    FLOAT32_TOLERANCE,
    INT16_TOLERANCE,
    Comparison,
    Difference,
    compare_outputs,
    default_tolerance,
    drift,
)
from tensmith.tools.measure.feeds import Feeds
from tensmith.tools.measure.float64 import UndefinedError, in_float64
from tensmith.tools.measure.hostile_feeds import NEAR_BASELINE, hostile_feeds
from tensmith.tools.measure.oracle import REFERENCE, Answer, Oracle, RejectedError

Outputs: TypeAlias = Mapping[str, Any]

# An error may be this many times what rounding alone does to the original, but never more than the second figure.
NOISE_FACTOR, MOST_NOISE = 8, 0.05
# The tolerance is about this many times what float32 loses in a stable model. Where a model amplifies rounding, as a
# sharp softmax does, it grows in step, and at every position, since it is chance which of them suffer.
_HEADROOM = 100
_ROUNDING = 1e-5  # What a fast method may lose of a float32 sum.
# The other kinds hide a signal below the twelfth bit of its block, which is the loss that int16 asks for.
_KEPT_BY_INT16 = (hostile.BLANK, hostile.NAN)
LOSES_TOO = "the original loses as much to rounding on these inputs, so the errors are those against float64"
# Rounding decides a near tie in these, and then any change may follow.
_CHOOSING = {"ArgMax", "ArgMin", "Hardmax", "TopK", "NonMaxSuppression", "Unique"}


def is_random(node: onnx.NodeProto) -> bool:
    return node.op_type in RANDOM or (node.op_type == "Dropout" and len(node.input) > 2)


def is_erratic(node: onnx.NodeProto) -> bool:
    quantizes = node.op_type == "QuantizeLinear" or node.op_type.startswith("DynamicQuantize")
    return quantizes or is_random(node) or node.op_type in _CHOOSING


def outputs_after(model: onnx.ModelProto, is_such: Callable[[onnx.NodeProto], bool]) -> set[str]:
    """The outputs that depend on such a node, be it in a subgraph or a function."""
    graph, functions = model.graph, functions_of(model)

    @cache
    def calls_such(key: FunctionKey) -> bool:
        return key in functions and any_such(functions[key].node)

    def any_such(nodes: Iterable[onnx.NodeProto]) -> bool:
        return any(is_such(node) or calls_such(function_key(node)) for node in all_nodes(nodes))

    if not any_such(graph.node):
        return set()
    behind = {o.name: needed_in_order(graph.node, [o.name])[0] for o in graph.output}
    return {name for name, places in behind.items() if any_such(graph.node[place] for place in places)}


class Judge:
    """Judges other forms of one model. `notes` say what could not be judged, and `kinds` which hostile inputs were."""

    def __init__(self, original: Source, tolerance: float | None, in_int16: bool = False) -> None:
        self._original, self._tolerance, self._in_int16 = original, tolerance, in_int16
        self._erratic = outputs_after(original.outline.proto, is_erratic)
        self._hostile: list[tuple[str, Feeds, Outputs]] = []
        self._exact: dict[int, tuple[Feeds, Outputs | None]] = {}  # Holding the feeds keeps their id from reuse.
        self._usual: Feeds = {}
        self.notes: list[str] = []
        self.kinds: list[str] = []

    def add_hostile(self, oracle: Oracle, feeds: Feeds, answer: Answer) -> None:
        """Asks the original about the variants of `feeds`, on which it gave `answer`. It may reject any of them."""
        if answer.crash or self._erratic.issuperset(answer.outputs):
            return
        self._usual = feeds
        for kind, varied in hostile_feeds(self._original, feeds):
            if self._in_int16 and kind not in _KEPT_BY_INT16:
                continue
            if answer.engine == REFERENCE and not oracle.is_small(feeds):
                self.notes.append(f"hostile inputs were left out, as too much work for {REFERENCE}")
                return
            with suppress(RejectedError):
                self._hostile.append((kind, varied, oracle.ask(varied).outputs))

    def hostile_fault(self, run: Callable[[Feeds], Outputs]) -> tuple[str, Comparison] | None:
        """The first kind of input on which `run` goes wrong."""
        self.kinds = []
        for kind, feeds, expected in self._hostile:
            is_lost = all(y.dtype.kind == "f" and np.isnan(y).all() for _, y in flattened(expected))
            with suppress(RejectedError, InputError):
                faults = Comparison() if is_lost else self.by_position(feeds, run(feeds), expected)
                if not faults.ok and self._recurs(kind, run):
                    return kind, faults
                self.kinds.append(kind)
        return None

    def _recurs(self, kind: str, run: Callable[[Feeds], Outputs]) -> bool:
        """Under an offset, one rounding may decide a whole output, and the original's may have been a lucky one."""
        if kind not in (hostile.OFFSET, NEAR_BASELINE):
            return True
        oracle = Oracle(self._original)
        again = (dict(hostile_feeds(self._original, self._usual, draw))[kind] for draw in (1, 2))
        return not any(self.by_position(feeds, run(feeds), oracle.ask(feeds).outputs).ok for feeds in again)

    def by_position(self, feeds: Feeds, found: Outputs, expected: Outputs) -> Comparison:
        """A difference for each output that has a wrong position. `found` has the original's names."""
        faults, keeps_whole = [], not self._in_int16
        for name, ours, theirs in self._pairs(found, expected):
            tolerance = self._tolerance_for(theirs)
            if not hostile.first_fault(ours, theirs, theirs, tolerance, keeps_whole=keeps_whole):
                continue
            exact = dict(flattened(self._in_float64(feeds) or {})).get(name)
            if exact is None or exact.shape != theirs.shape:
                continue
            headroom = _HEADROOM * (INT16_TOLERANCE / FLOAT32_TOLERANCE if self._in_int16 else 1)
            tolerance = max(tolerance, headroom * hostile.worst_loss(exact, theirs))
            is_whole = all((x == np.round(x)).all() for _, x in flattened(feeds) if x.dtype.kind == "f")
            rounding = 0 if is_whole else _ROUNDING
            if fault := hostile.first_fault(ours, exact, theirs, tolerance, rounding=rounding, keeps_whole=keeps_whole):
                (measured,) = compare_outputs({name: ours}, {name: theirs}, equal_nan=True)
                faults.append(measured.with_problem(fault.problem, fault.at))
        return Comparison(faults)

    def excused(self, feeds: Feeds, found: Outputs, expected: Outputs) -> Comparison | None:
        """The comparison with float64, if the outputs differ from the original's only because that loses as much."""
        if self._erratic or self._tolerance is not None or (exact := self._in_float64(feeds)) is None:
            return None
        ours, right = dict(flattened(found)), dict(flattened(exact))
        if not ours.keys() == right.keys() == dict(flattened(expected)).keys():
            return None
        differences: list[Difference] = []
        is_within_tolerance = True
        for name, theirs in flattened(expected):
            with np.errstate(all="ignore"):
                rounded = {name: right[name].astype(theirs.dtype)}
            loss = compare_outputs({name: theirs}, rounded, equal_nan=True).relative_error
            allowed = max(self._tolerance_for(theirs), NOISE_FACTOR * loss)
            differences += compare_outputs({name: ours[name]}, rounded, allowed)
            is_within_tolerance &= (differences[-1].relative_error or 0) <= self._tolerance_for(theirs)
        compared = Comparison(differences)
        return compared if compared.ok and (is_within_tolerance or self._loses_by_rounding(feeds)) else None

    def _loses_by_rounding(self, feeds: Feeds) -> bool:
        """If the two engines also differ on plain noise, they read the model differently, which excuses nothing."""
        random = np.random.default_rng(0)
        calm = {
            name: random.standard_normal(x.shape).astype(x.dtype) if x is not feeds[name] else x
            for name, x in next(hostile_feeds(self._original, feeds), ("", feeds))[1].items()
        }
        with suppress(RejectedError):
            pair = Oracle(self._original).ask(calm).outputs, in_float64(self._original, calm)
            return drift([pair]).error <= max(self._tolerance_for(y) for _, y in flattened(pair[0]))
        return False

    def _pairs(self, found: Outputs, expected: Outputs) -> Iterator[tuple[str, Array, Array]]:
        ours = dict(flattened(found))
        for name, theirs in flattened({name: y for name, y in expected.items() if name not in self._erratic}):
            if theirs.dtype.kind not in "OUSc" and name in ours and ours[name].shape == theirs.shape:
                yield name, ours[name], theirs

    def _tolerance_for(self, output: Array) -> float:
        return default_tolerance(output.dtype) if self._tolerance is None else self._tolerance

    def _in_float64(self, feeds: Feeds) -> Outputs | None:
        if id(feeds) not in self._exact:
            self._exact[id(feeds)] = feeds, None
            try:
                self._exact[id(feeds)] = feeds, in_float64(self._original, feeds)
            except UndefinedError:
                pass
            except RejectedError as error:
                self.notes.append(f"some positions differ, and there is no float64 answer to judge them by: {error}")
        return self._exact[id(feeds)][1]
