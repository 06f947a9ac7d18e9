"""Linear models and support-vector machines."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from onnx import helper

from tensmith.errors import ModelError
from tensmith.frontend.read.binding import reader
from tensmith.frontend.read.fallback import in_numpy
from tensmith.frontend.read.ml.scores import (
    ML,
    as_rows,
    best,
    both_classes,
    class_labels,
    exceeds,
    labelled,
    matrix,
    one_of,
    transformed,
)
from tensmith.frontend.read.procedures import procedure
from tensmith.frontend.read.scope import Scope
from tensmith.graph import facts
from tensmith.graph.dtypes import FLOAT32, INT32, INT64, Array
from tensmith.graph.nodes import Type, Value, constant
from tensmith.ops.build import apply, cast, transpose

Floats = Sequence[float]

_KERNELS = ("LINEAR", "POLY", "RBF", "SIGMOID")
# Up to this many classes, one product gives every pair's score. Its weights are then at most three quarters zeros.
_FEW_CLASSES = 8
# Distances run several whole vectors at a time if their number is a multiple of this.
_POINTS_AT_ONCE = 32
_LEAST_CHANCE = 1e-7
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def _product(x: Value, weights: Array) -> Value:
    """With each row of `weights`."""
    facts.same(x.shape[1], weights.shape[1], "the numbers of features given and needed")
    return apply("MatMul", x, constant(np.ascontiguousarray(weights.T)))


def _plus(scores: Value, offsets: Floats, what: str) -> Value:
    if len(offsets) != scores.shape[1]:
        raise ModelError(f"it has {len(offsets)} {what} for {scores.shape[1]} scores")
    return apply("Add", scores, constant(offsets, FLOAT32))


def _affine(x: Value, coefficients: Floats, intercepts: Floats, count: int) -> Value:
    scores = _product(as_rows(x), matrix(coefficients, count, "coefficients"))
    return _plus(scores, intercepts, "intercepts") if intercepts else scores


@reader("LinearRegressor", domain=ML)
def linear_regressor(
    x: Value, *, coefficients: Floats = (), intercepts: Floats = (), targets: int = 1, post_transform: str = "NONE"
) -> Value:
    return transformed(_affine(x, coefficients, intercepts, targets), post_transform)


@reader("LinearClassifier", domain=ML)
def linear_classifier(
    x: Value,
    *,
    scope: Scope,
    coefficients: Floats,
    intercepts: Floats = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Value]:
    labels = class_labels(classlabels_ints, classlabels_strings)
    is_one_row = len(labels) == 2 and x.shape[-1:] == (len(coefficients),)
    scores = _affine(x, coefficients, intercepts, len(intercepts) or (1 if is_one_row else len(labels)))
    if (scores.shape[1], len(labels)) == (1, 2):
        return [labelled(scope, exceeds(scores, 0), labels), both_classes(scores, post_transform, True)]
    if scores.shape[1] != len(labels):
        raise ModelError(f"it has {len(labels)} labels for {scores.shape[1]} scores")
    return [labelled(scope, best(scores), labels), transformed(scores, post_transform)]


def _kernel_sums(x: Value, vectors: Array, weights: Array, kernel_type: str, kernel_params: Floats) -> Value:
    """For each row of `weights`, the weighted sum of the kernels of `x` with the support vectors."""
    if len(kernel_params) not in (0, 3):
        raise ModelError(f"it has {len(kernel_params)} kernel parameters, not gamma, coef0 and the degree")
    gamma, offset, degree = kernel_params or (0, 0, 0)
    kind = _KERNELS[one_of(kernel_type, _KERNELS, "a kernel")]
    if kind == "LINEAR":  # Summed here in float64, the vectors cancel without loss, as in the model that was trained.
        return _product(x, (weights.astype(float) @ vectors).astype(FLOAT32))
    # Vectors come class by class, so a running sum would grow far beyond its result and then cancel. This mixes them.
    order = np.argsort(np.arange(len(vectors)) * _GOLDEN_RATIO % 1)
    vectors, weights = vectors[order], weights[:, order]
    if kind == "RBF":
        extra = (0, -len(vectors) % _POINTS_AT_ONCE)
        points = constant(np.ascontiguousarray(np.pad(vectors, (extra, (0, 0)), "edge").T))
        kernels = apply("Exp", apply("Mul", apply("SquaredDistances", x, points), -gamma))
        return _product(kernels, np.pad(weights, ((0, 0), extra)))
    kernels = apply("Add", apply("Mul", _product(x, vectors), gamma), offset)
    return _product(apply("Pow", kernels, degree) if kind == "POLY" else apply("Tanh", kernels), weights)


@reader("SVMRegressor", domain=ML)
def svm_regressor(
    x: Value,
    *,
    coefficients: Floats = (),
    rho: Floats = (),
    support_vectors: Floats = (),
    n_supports: int = 0,
    one_class: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (),
    post_transform: str = "NONE",
) -> Value:
    x, weights = as_rows(x), matrix(coefficients, 1, "coefficients")
    if n_supports:
        if n_supports != len(coefficients):
            raise ModelError(f"it has {len(coefficients)} coefficients for {n_supports} support vectors")
        vectors = matrix(support_vectors, n_supports, "numbers for support vectors")
        score = _kernel_sums(x, vectors, weights, kernel_type, kernel_params)
    else:
        score = _product(x, weights)
    score = _plus(score, rho[:1], "values of rho")
    if one_class:
        score = apply("Where", apply("Greater", score, 0), constant(1, FLOAT32), constant(-1, FLOAT32))
    return transformed(score, post_transform)


def _pair_scores(x: Value, vectors: Array, weights: Array, counts: Sequence[int], *kernel: Any) -> Value:
    """One for each pair i < j of classes. A vector has a weight against each class but its own."""
    classes, starts = len(counts), list(accumulate(counts, initial=0))
    first, second = np.triu_indices(classes, 1)
    own = [slice(starts[i], starts[i + 1]) for i in range(classes)]
    if classes <= _FEW_CLASSES:
        dense = np.zeros((len(first), len(vectors)), FLOAT32)
        for row, i, j in zip(dense, first, second, strict=True):
            row[own[i]], row[own[j]] = weights[j - 1, own[i]], weights[i, own[j]]
        return _kernel_sums(x, vectors, dense, *kernel)
    nothing = apply("Expand", constant(0, FLOAT32), shape=(x.shape[0], classes - 1))
    parts = (_kernel_sums(x, vectors[s], weights[:, s], *kernel) if s.stop > s.start else nothing for s in own)
    sums = apply("Concat", *parts, axis=1)
    halves = first * (classes - 1) + second - 1, second * (classes - 1) + first
    return apply("Add", *(apply("Gather", sums, constant(places), axis=1) for places in halves))


def _against_each(pairs: Value, classes: int) -> Value:
    """From how far class i beats class j for each i < j, from 0 to 1, to the same for all, as (i, j, row)."""
    places, above = np.zeros((classes, classes), INT64), np.triu(np.ones((classes, classes), bool), 1)
    places[above] = np.arange(above.sum())
    spread = apply("Gather", transpose(pairs, 1, 0), constant(places + places.T))
    below = apply("Where", constant(above.T[..., None]), apply("Sub", 1, spread), 0)
    return apply("Where", constant(above[..., None]), spread, below)


def _probabilities(scope: Scope, scores: Value, classes: int, slopes: Floats, offsets: Floats) -> Value:
    if len(slopes) != scores.shape[1]:
        raise ModelError(f"it has {len(slopes)} values of prob_a for {scores.shape[1]} scores")
    odds = _plus(apply("Mul", scores, constant(slopes, FLOAT32)), offsets, "values of prob_b")
    wins = _against_each(apply("Clip", apply("Sigmoid", apply("Neg", odds)), _LEAST_CHANCE, 1 - _LEAST_CHANCE), classes)
    kind = Type(FLOAT32, wins.shape[1:])
    if scope.context.on_device or wins.array is not None:
        node = helper.make_node("CouplePairs", ["wins"], ["chances"])
        return transpose(in_numpy(scope, node, [wins], kind, "only the CPU has a kernel for its probabilities"), 1, 0)
    return transpose(procedure(scope, "CouplePairs", [wins], [kind], 32 * classes**2 * scores.shape[0])[0], 1, 0)


@reader("SVMClassifier", domain=ML)
def svm_classifier(
    x: Value,
    *,
    scope: Scope,
    coefficients: Floats = (),
    rho: Floats = (),
    support_vectors: Floats = (),
    vectors_per_class: Sequence[int] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (),
    prob_a: Floats = (),
    prob_b: Floats = (),
    post_transform: str = "NONE",
) -> list[Value]:
    x, labels = as_rows(x), class_labels(classlabels_ints, classlabels_strings)
    classes, count = len(labels), sum(vectors_per_class)
    if not count:
        scores = _affine(x, coefficients, (*rho[:1],) * classes, classes)
        return [labelled(scope, best(scores), labels), transformed(scores, post_transform)]
    if len(vectors_per_class) != classes or min(vectors_per_class) < 0 or len(coefficients) != (classes - 1) * count:
        raise ModelError(f"its vectors_per_class do not fit its {classes} labels and {len(coefficients)} coefficients")
    if len(rho) != classes * (classes - 1) // 2:
        raise ModelError(f"it has {len(rho)} values of rho, not one for each pair of {classes} classes")
    vectors = matrix(support_vectors, count, "numbers for support vectors")
    weights = matrix(coefficients, classes - 1, "coefficients")
    scores = _plus(
        _pair_scores(x, vectors, weights, vectors_per_class, kernel_type, kernel_params), rho, "values of rho"
    )
    wins = _against_each(cast(apply("Greater", scores, 0), INT32), classes)
    winner = apply("ArgMax", apply("ReduceSum", wins, axes=(1,), keepdims=0), axis=0, keepdims=0)
    if prob_a or prob_b:
        scores = transformed(_probabilities(scope, scores, classes, prob_a, prob_b), post_transform)
    elif classes == 2:
        scores = both_classes(scores, post_transform, post_transform != "NONE")
    else:
        scores = transformed(scores, post_transform)
    return [labelled(scope, winner, labels), scores]
