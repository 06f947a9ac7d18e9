"""Tests rules against the NumPy meaning of each operator: algebra in float64, rounding in float32."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from tensmith import hostile
from tensmith.errors import TensmithError
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32, FLOAT64, FLOATS, Array
from tensmith.graph.nodes import Graph, Value, constant
from tensmith.graph.sizes import Sym
from tensmith.ops.build import apply_all, cast
from tensmith.rewrite.editable import EditableGraph
from tensmith.rewrite.examples import Instance, instantiate
from tensmith.rewrite.rewriter import Rewriter
from tensmith.rewrite.rule import Rule
from tensmith.rewrite.weights import PRODUCTS

# Far above the rounding of float64, and far below any error of algebra.
TOLERANCE = 1e-9
# Weights for which a layer promises more than small errors, and the inputs that put that to the test.
_WEIGHTS: dict[str, tuple[Callable[[Array], Array] | None, Sequence[str]]] = {
    "ordinary": (None, hostile.KINDS),
    "whole": (lambda w: np.round(3 * w), (hostile.WHOLE, hostile.OFFSET)),
    "partly zero": (lambda w: np.where(abs(w) < 0.5, 0, w), (hostile.HUGE,)),
    "tiny": (lambda w: w * 1e-22, (hostile.OFFSET,)),
}


@dataclass(frozen=True)
class Fault:
    rule: str
    example: str
    seed: int
    problem: str


def check(
    rules: Sequence[Rule], seeds: Iterable[int], others: Sequence[Rule] = (), hidden: float = 0
) -> Iterator[Fault]:
    """Each rule must apply to its examples and not to its near misses.

    Wherever it applies, there or in the examples of the other rules, it must keep every output. Only that is
    required if a share of the sizes is `hidden`, and so symbolic.
    """
    examples = dict.fromkeys(text for rule in (*rules, *others) for text in (*rule.examples, *rule.near_misses))
    for seed in seeds:
        for example in examples:
            instance = instantiate(example, seed, hidden)
            expected = evaluate(instance.graph, instance)
            for rule in rules:
                with instance.graph.facts.active():
                    results = list(_rewritten(instance.graph, rule))
                if not all(agree(evaluate(graph, instance), expected) for graph in results):
                    yield Fault(rule.name, example, seed, "it changes the result")
                elif not hidden and example in rule.examples and not results:
                    yield Fault(rule.name, example, seed, "it does not apply to its example")
                elif not hidden and example in rule.near_misses and results:
                    yield Fault(rule.name, example, seed, "it applies to a near miss")


def check_rounding(rule: Rule, seeds: Iterable[int]) -> Iterator[Fault]:
    """On hostile inputs in float32, a rule may lose only what the original does, and nothing where it is exact.

    Near misses count too, since a rule that lacks a condition applies to them.
    """
    for seed in seeds:
        for example in (*rule.examples, *rule.near_misses):
            for name, (weights, kinds) in _WEIGHTS.items():
                if weights is None or (rule.rounding.changes and "w(" in example):
                    for problem in _losses(rule, example, seed, weights, kinds):
                        yield Fault(rule.name, example, seed, f"with {name} weights and {problem}")


def _losses(
    rule: Rule, example: str, seed: int, weights: Callable[[Array], Array] | None, kinds: Sequence[str]
) -> Iterator[str]:
    with np.errstate(over="ignore"):  # An example may name a number beyond float32.
        narrow = instantiate(example, seed, real=FLOAT32, weights=weights)
    with narrow.graph.facts.active():
        exact = list(_rewritten(narrow.graph, rule, exact=True))
        rounded = list(_rewritten(narrow.graph, rule)) if rule.rounding.changes else []
    wide = instantiate(example, seed, weights=weights) if rounded else narrow
    for kind in kinds if exact or rounded else ():
        arrays = [
            hostile.variant(kind, x, seed + place) if x.dtype in FLOATS else x
            for place, x in enumerate(narrow.feeds.values())
        ]
        try:
            original = _on(narrow.graph, narrow, arrays)
        except TensmithError:  # A hostile number has become an index.
            continue
        for graph in exact:
            pairs = zip(_on(graph, narrow, arrays), original, strict=True)
            if not all(np.array_equal(found, kept, equal_nan=True) for found, kept in pairs):
                yield f"{kind}, it is not exact"
        right = _on(wide.graph, wide, arrays) if rounded else []
        for graph in rounded:
            for outputs in zip(_on(graph, narrow, arrays), right, original, strict=True):
                if fault := hostile.first_fault(*outputs):
                    yield f"{kind}, its result {fault}"


def _on(graph: Graph, instance: Instance, arrays: Sequence[Array]) -> list[Array]:
    feeds = {value: x.astype(value.dtype) for value, x in zip(instance.feeds, arrays, strict=True)}
    with np.errstate(all="ignore"):
        return evaluate(graph, replace(instance, feeds=feeds))


def _folded(op: str, *inputs: Value | None, **attrs: Any) -> Sequence[Value]:
    """BLAS orders a sum by the shapes at hand. Here a float32 product has one order, or else is rounded only once."""
    if op not in (*PRODUCTS, "FusedAttention") or not inputs[0] or inputs[0].dtype != FLOAT32:
        return apply_all(op, *inputs, **attrs)
    a, b = (v.array if v else None for v in inputs[:2])
    if op == "MatMul" and a is not None and b is not None and a.shape[-1]:
        return [constant(reduce(np.add, (a[..., k : k + 1] * b[..., k : k + 1, :] for k in range(a.shape[-1]))))]
    widened = (cast(v, FLOAT64) if v and v.dtype == FLOAT32 else v for v in inputs)
    return [cast(y, FLOAT32) for y in apply_all(op, *widened, **attrs)]


def _rewritten(graph: Graph, rule: Rule, exact: bool = False) -> Iterator[Graph]:
    """The graph after one application of the rule, for each target and each place where it applies."""
    if not any(rule.pattern.matches(node.outputs[0], {}) for node in graph.nodes):
        return
    for target in rule.targets:
        editable = EditableGraph(graph)
        rewriter = Rewriter(editable, target, exact=exact)
        for node in editable.nodes():
            if edits := rewriter.attempt(rule, node):
                yield EditableGraph(editable.finish()).finish()  # A copy, since the nodes go on changing.
                editable.undo(edits)


def evaluate(graph: Graph, instance: Instance) -> list[Array]:
    """Folds the graph on the instance's inputs."""

    def bound(part: Any) -> Any:
        if isinstance(part, tuple):
            return tuple(map(bound, part))
        return sizes.evaluate(part, instance.symbols.__getitem__) if isinstance(part, Sym) else part

    known = {value: constant(array) for value, array in instance.feeds.items()}

    def read(value: Value) -> Value:
        if value.data is not None and value.is_symbolic:
            return constant(np.reshape(bound(tuple(value.data.flat)), value.data.shape), value.dtype)
        return known.get(value, value)

    for node in graph.nodes:
        attrs = {name: bound(attribute) for name, attribute in node.attrs.items()}
        known.update(zip(node.outputs, _folded(node.op, *(v and read(v) for v in node.inputs), **attrs), strict=True))
    arrays = [array for value in graph.outputs if (array := read(value).array) is not None]
    if len(arrays) < len(graph.outputs):
        raise ValueError("the example is too large to fold")
    return arrays


def agree(actual: Sequence[Array], expected: Sequence[Array]) -> bool:
    def same(a: Array, b: Array) -> bool:
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return False
        return np.allclose(a, b, TOLERANCE, TOLERANCE, equal_nan=True) if a.dtype in FLOATS else np.array_equal(a, b)

    return all(same(a, b) for a, b in zip(actual, expected, strict=True))
