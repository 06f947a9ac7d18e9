"""Tests rules on seeded random instances, in float64, against the NumPy meaning of each operator."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOATS, Array
from tensmith.graph.nodes import Graph, Value, constant
from tensmith.graph.sizes import Sym
from tensmith.ops.build import apply_all
from tensmith.rewrite.editable import EditableGraph
from tensmith.rewrite.examples import Instance, instantiate
from tensmith.rewrite.rewriter import Rewriter
from tensmith.rewrite.rule import Rule

# Far above the rounding of float64, and far below any error of algebra.
TOLERANCE = 1e-9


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


def _rewritten(graph: Graph, rule: Rule) -> Iterator[Graph]:
    """The graph after one application of the rule, for each target and each place where it applies."""
    if not any(rule.pattern.matches(node.outputs[0], {}) for node in graph.nodes):
        return
    for target in rule.targets:
        editable = EditableGraph(graph)
        rewriter = Rewriter(editable, target)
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
        known.update(zip(node.outputs, apply_all(node.op, *(v and read(v) for v in node.inputs), **attrs), strict=True))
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
