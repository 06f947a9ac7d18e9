"""Tree ensembles, in the two forms that ONNX has had for them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensmith.errors import ModelError, quoted
from tensmith.frontend.read.binding import reader
from tensmith.frontend.read.ml.branches import LEAF, MEMBER, MODES, Trees, range_tests
from tensmith.frontend.read.ml.layout import Layout, Votes, leaves_of
from tensmith.frontend.read.ml.scores import (
    ML,
    as_rows,
    best,
    both_classes,
    class_labels,
    exceeds,
    labelled,
    one_of,
    transformed,
)
from tensmith.frontend.read.procedures import procedure
from tensmith.frontend.read.scope import Scope
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, Array, DType, arithmetic_type
from tensmith.graph.nodes import Type, Value, constant
from tensmith.ops.build import apply, cast, narrow

Attributes = Mapping[str, Any]

_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")  # In the order of TreeEnsemble's numbers.
_MOST_TARGETS = 1 << 24
# What a step down a tree takes, in the time of a product's operations.
_STEP_WORK = 32


def _numbers(attrs: Attributes, name: str, dtype: DType = INT64) -> Array:
    return np.asarray(attrs.get(f"{name}_as_tensor", attrs.get(name, ())), dtype).ravel()


def _table(attrs: Attributes, count: int, *names: str, dtype: DType = INT64) -> list[Array]:
    """Attributes that each have one number for every node, or for every weight."""
    columns = [_numbers(attrs, name, dtype) for name in names]
    for name, column in zip(names, columns, strict=True):
        if len(column) != count:
            raise ModelError(f"its attribute {quoted(name)} has {len(column)} elements, but should have {count}")
    return columns


def _missing_is_true(attrs: Attributes, count: int) -> Array:
    name = "nodes_missing_value_tracks_true"
    return _table(attrs, count, name)[0] if attrs.get(name) else np.zeros(count, INT64)


def _listed(attrs: Attributes, prefix: str) -> tuple[Trees, Votes, Array]:
    """The older form, in which a node is known by its tree and a number. Also gives the tree of each node."""
    codes = {mode: one_of(mode, MODES, "a mode") for mode in set(attrs.get("nodes_modes", ()))}
    modes = np.array([codes[mode] for mode in attrs.get("nodes_modes", ())], INT64)
    if not len(modes) or (modes == MEMBER).any():
        raise ModelError("it has no nodes" if not len(modes) else "only TreeEnsemble can test membership")
    names = ("nodes_treeids", "nodes_nodeids", "nodes_featureids", "nodes_truenodeids", "nodes_falsenodeids")
    owners, own, features, *children = _table(attrs, len(modes), *names)
    tree_numbers, roots, owners = np.unique(owners, return_index=True, return_inverse=True)
    numbers = np.unique(own)
    labels = owners * len(numbers) + np.searchsorted(numbers, own)
    order = np.argsort(labels, kind="stable")
    if not np.diff(labels[order]).all():
        raise ModelError("two nodes of one of its trees have one number")

    def find(trees: Array, wanted: Array, what: str) -> Array:
        label = np.searchsorted(tree_numbers, trees) * len(numbers) + np.searchsorted(numbers, wanted)
        found: Array = order[np.minimum(np.searchsorted(labels[order], label), len(order) - 1)]
        if (lost := (own[found] != wanted) | (tree_numbers[owners[found]] != trees)).any():
            raise ModelError(f"{what} points outside tree {trees[lost][0]}, which has no node {wanted[lost][0]}")
        return found

    places, tests = np.full((len(modes), 2), -1), modes != LEAF
    for side, wanted in enumerate(children):
        places[tests, side] = find(tree_numbers[owners[tests]], wanted[tests], "a child")
    # The root comes first in its tree as a rule. If not, it is the first node that is nobody's child.
    orphans = np.setdiff1d(np.arange(len(modes)), places)[::-1]
    roots[owners[orphans]] = orphans
    (thresholds,) = _table(attrs, len(modes), "nodes_values", dtype=FLOAT64)
    weights = _numbers(attrs, f"{prefix}_weights", FLOAT64)
    trees, nodes, targets = _table(attrs, len(weights), *(f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids")))
    nodes = find(trees, nodes, "a weight")
    kept = modes[nodes] == LEAF  # Old exporters also gave weights to tests.
    stated = Trees(np.sort(roots), modes, features, thresholds, _missing_is_true(attrs, len(modes)), places, [])
    return stated, Votes(nodes[kept], targets[kept], weights[kept]), owners


def _features(x: Value, attrs: Attributes) -> Value:
    """Integers are compared in the type of the thresholds."""
    is_double = x.dtype == FLOAT64 or (x.dtype not in FLOATS and "nodes_values_as_tensor" in attrs)
    return as_rows(x, FLOAT64 if is_double else FLOAT32)


def _scores(scope: Scope, x: Value, trees: Trees, votes: Votes, targets: int, aggregate: str | int = "SUM") -> Value:
    """In the type of `x`. A target that no leaf has voted for gets 0."""
    aggregate = _AGGREGATES[one_of(aggregate, _AGGREGATES, "a way to combine trees")]
    if not 0 < targets <= _MOST_TARGETS or ((votes.targets < 0) | (votes.targets >= targets)).any():
        raise ModelError(f"its weights are not all for one of {targets} targets")
    kind = {"MIN": "min", "MAX": "max"}.get(aggregate, "add")
    leaves = leaves_of(replace(votes, weights=votes.weights.astype(x.dtype)), len(trees.modes), targets, kind)
    layout = Layout(range_tests(trees, x.dtype), leaves.first_runs)
    last = int(layout.columns[-1])
    facts.require(sizes.less(last, x.shape[1]), "it tests feature {}, but rows have only {}", last, x.shape[1])
    columns, runs, weights = map(constant, (layout.columns, leaves.runs, leaves.weights))
    attrs: dict[str, Any] = {"kind": kind, "most_runs": int(leaves.runs[:, 1].max())}
    if scope.context.on_device or x.array is not None:
        keys, slots = apply("OrderKey", apply("Gather", x, columns, axis=1)), constant(layout.slots)
        places = apply("Expand", constant(np.arange(layout.trees), keys.dtype), shape=(x.shape[0], layout.trees))
        for _ in range(layout.depths.max()):
            places = apply("TreeStep", places, keys, slots)
        scores = apply("CombineLeaves", places, slots, runs, weights, targets=targets, **attrs)
    else:
        inputs, work = (
            [x, *map(constant, layout.for_procedure()), runs, weights],
            _STEP_WORK * (int(layout.depths.sum()) + 1),
        )
        attrs |= {"one_sided": layout.one_sided, "row_work": work, "work": work * x.shape[0]}
        (scores,) = procedure(scope, "Forest", inputs, [Type(x.dtype, (x.shape[0], targets))], **attrs)
    if kind != "add":
        return apply("Where", apply("Equal", scores, np.inf if kind == "min" else -np.inf), 0, scores)
    return apply("Div", scores, layout.trees) if aggregate == "AVERAGE" else scores


def _raised(scores: Value, base: Array) -> Value:
    if len(base) not in (0, scores.shape[1]):
        raise ModelError(f"it has {len(base)} base values for {scores.shape[1]} scores")
    return apply("Add", scores, constant(base, scores.dtype)) if len(base) else scores


@reader("TreeEnsembleRegressor", domain=ML)
def regressor(
    x: Value,
    *,
    scope: Scope,
    n_targets: int = 1,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **attrs: Any,
) -> Value:
    trees, votes, _ = _listed(attrs, "target")
    scores = _scores(scope, _features(x, attrs), trees, votes, n_targets, aggregate_function)
    return cast(transformed(_raised(scores, _numbers(attrs, "base_values", FLOAT64)), post_transform), FLOAT32)


def _always_vote(votes: Votes, owners: Array, is_leaf: Array, classes: int) -> bool:
    """Whether each class has a tree all of whose leaves vote for it."""
    nodes, targets = np.divmod(np.unique(votes.nodes * classes + votes.targets), classes)
    pairs, counts = np.unique(owners[nodes] * classes + targets, return_counts=True)
    return len(np.unique(pairs[counts == np.bincount(owners[is_leaf])[pairs // classes]] % classes)) == classes


@reader("TreeEnsembleClassifier", domain=ML)
def classifier(
    x: Value,
    *,
    scope: Scope,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **attrs: Any,
) -> list[Value]:
    x, labels = _features(x, attrs), class_labels(classlabels_int64s, classlabels_strings)
    (trees, votes, owners), base, classes = (
        _listed(attrs, "class"),
        _numbers(attrs, "base_values", FLOAT64),
        len(labels),
    )
    if ((votes.targets < 0) | (votes.targets >= classes)).any():
        raise ModelError(f"its weights are not all for one of {classes} classes")
    voted = np.unique(votes.targets).tolist()
    if classes == 2 and len(voted) == 1:
        # Whichever class they name, the weights are those of the second. If none is negative, they are its probability.
        score = _scores(scope, x, trees, replace(votes, targets=votes.targets * 0), 1)
        score, is_probability = _raised(score, base[voted[0] :][:1]), bool((votes.weights >= 0).all())
        winner = exceeds(score, 0.5 if is_probability else 0)
        if voted == [0] and len(base) < 2:
            scores = both_classes(score, post_transform, is_probability)
        else:
            pair = [score, apply("Expand", constant(0, score.dtype), shape=score.shape)]
            scores = transformed(apply("Concat", *pair[:: -1 if voted[0] else 1], axis=1), post_transform)
        return [labelled(scope, winner, labels), cast(scores, FLOAT32)]
    if classes == 2 and len(base) == 1:
        base = np.append(base, 0)
    if len(base) or (votes.weights > 0).all() or _always_vote(votes, owners, trees.modes == LEAF, classes):
        ranked = scores = _raised(_scores(scope, x, trees, votes, classes), base)
    else:  # A class without a vote cannot win, even against negative scores. So votes are counted too.
        weights = np.append(votes.weights, np.ones_like(votes.weights))
        counted = Votes(np.tile(votes.nodes, 2), np.append(votes.targets, votes.targets + classes), weights)
        both = _scores(scope, x, trees, counted, 2 * classes)
        scores, counts = narrow(both, 1, 0, classes), narrow(both, 1, classes, classes)
        ranked = apply("Where", apply("Greater", counts, 0), scores, -np.inf)
    return [labelled(scope, best(ranked), labels), cast(transformed(scores, post_transform), FLOAT32)]


@reader("TreeEnsemble", domain=ML)
def tree_ensemble(
    x: Value, *, scope: Scope, n_targets: int = 0, aggregate_function: int = 1, post_transform: int = 0, **attrs: Any
) -> Value:
    modes, roots, targets = (_numbers(attrs, name) for name in ("nodes_modes", "tree_roots", "leaf_targetids"))
    count, leaves = len(modes), len(targets)
    if not len(roots) or ((modes < 0) | (modes > MEMBER)).any():
        raise ModelError("it has no trees" if not len(roots) else "one of its nodes has an unknown mode")
    children = np.stack(_table(attrs, count, "nodes_truenodeids", "nodes_falsenodeids"), 1)
    is_leaf = np.stack(_table(attrs, count, "nodes_trueleafs", "nodes_falseleafs"), 1) != 0
    if ((children < 0) | (children >= np.where(is_leaf, leaves, count))).any() or not 0 <= min(roots) <= max(
        roots
    ) < count:
        raise ModelError(f"a root or a child points outside its {count} nodes and {leaves} leaves")
    listed = _numbers(attrs, "membership_values", FLOAT64)
    members = np.split(listed, np.flatnonzero(np.isnan(listed)) + 1)
    members = members if len(members[-1]) else members[:-1]
    if len(members) != (modes == MEMBER).sum():
        raise ModelError(f"it has {len(members)} sets for {(modes == MEMBER).sum()} tests of membership")
    (features,), (splits,) = (
        _table(attrs, count, "nodes_featureids"),
        _table(attrs, count, "nodes_splits", dtype=FLOAT64),
    )
    trees = Trees(
        roots,
        np.append(modes, np.full(leaves, LEAF)),
        np.pad(features, (0, leaves)),
        np.pad(splits, (0, leaves)),
        np.pad(_missing_is_true(attrs, count), (0, leaves)),
        np.pad(children + is_leaf * count, ((0, leaves), (0, 0))),
        members,
    )
    votes = Votes(count + np.arange(leaves), targets, *_table(attrs, leaves, "leaf_weights", dtype=FLOAT64))
    rows, width = as_rows(x, arithmetic_type(x.dtype)), n_targets or int(targets.max(initial=0)) + 1
    return cast(transformed(_scores(scope, rows, trees, votes, width, aggregate_function), post_transform), x.dtype)
