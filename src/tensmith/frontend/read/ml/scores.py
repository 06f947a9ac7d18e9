"""What classifiers and regressors share: rows of features in, transformed scores and labels out."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper

from tensmith.errors import ModelError, quoted
from tensmith.frontend.read.fallback import in_numpy
from tensmith.frontend.read.scope import Scope
from tensmith.graph.dtypes import FLOAT32, INT64, Array, DType
from tensmith.graph.nodes import Type, Value, constant
from tensmith.ops.build import apply, cast, reshape

ML = "ai.onnx.ml"
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")  # In the order of TreeEnsemble's numbers.


def one_of(given: Any, known: Sequence[Any], what: str) -> int:
    """Its place among those known. An attribute may give that place in place of a name."""
    if given not in (range(len(known)) if isinstance(given, int) else known):
        raise ModelError(f"{quoted(str(given))} is not {what}")
    return given if isinstance(given, int) else known.index(given)


def as_rows(x: Value, dtype: DType = FLOAT32) -> Value:
    if x.rank not in (1, 2):
        raise ModelError(f"it takes a row of features or a matrix of them, not a tensor of rank {x.rank}")
    return cast(x if x.rank == 2 else reshape(x, 1, *x.shape), dtype)


def matrix(numbers: Sequence[float], rows: int, what: str) -> Array:
    if rows < 1 or not numbers or len(numbers) % rows:
        raise ModelError(f"its {len(numbers)} {what} do not make {rows} rows")
    return np.array(numbers, FLOAT32).reshape(rows, -1)


def _probit(p: Value) -> Value:
    """By Winitzki's approximation of the inverse error function, as in every other runtime. It has three digits."""
    a, x = 0.147, apply("Sub", apply("Mul", p, 2), 1)
    log = apply("Log", apply("Mul", apply("Sub", 1, x), apply("Add", x, 1)))
    b = apply("Add", apply("Mul", log, 0.5), 2 / (math.pi * a))
    c = apply("Div", log, -a)
    square = apply("Div", c, apply("Add", apply("Sqrt", apply("Add", apply("Mul", b, b), c)), b))  # sqrt(b² + c) - b
    root = apply("Where", apply("IsInf", log), math.inf, apply("Sqrt", apply("Mul", apply("Abs", square), 2)))
    return apply("Mul", apply("Sign", x), root)


def transformed(scores: Value, how: str | int) -> Value:
    """As in ONNX Runtime, a lone score takes no transform but PROBIT. Exporters count on that."""
    match TRANSFORMS[one_of(how, TRANSFORMS, "a transform")]:
        case "PROBIT":
            return _probit(scores)
        case _ if scores.shape[1] == 1:
            return scores
        case "LOGISTIC":
            return apply("Sigmoid", scores)
        case "SOFTMAX":
            return apply("Softmax", scores, axis=1)
        case "SOFTMAX_ZERO":
            is_zero = apply("LessOrEqual", apply("Abs", scores), 1e-7)
            return apply("Softmax", apply("Where", is_zero, -math.inf, scores), axis=1)
    return scores


def both_classes(score: Value, how: str, is_probability: bool) -> Value:
    """The two columns of a classifier that scores only its second class. ONNX Runtime takes no softmax of them."""
    other = apply("Sub", 1, score) if how == "PROBIT" or (is_probability and how != "LOGISTIC") else apply("Neg", score)
    both = apply("Concat", other, score, axis=1)
    return both if how in ("SOFTMAX", "SOFTMAX_ZERO") else transformed(both, how)


def exceeds(score: Value, threshold: float) -> Value:
    """The place of the winner, from one column of scores."""
    return reshape(cast(apply("Greater", score, threshold), INT64), score.shape[0])


def best(scores: Value) -> Value:
    return apply("ArgMax", scores, axis=1, keepdims=0)


def class_labels(numbers: Sequence[int], names: Sequence[str]) -> Array:
    if bool(numbers) == bool(names):
        raise ModelError("it needs class labels that are either integers or strings")
    return np.array(names, object) if names else np.array(numbers, INT64)


def labelled(scope: Scope, places: Value, labels: Array) -> Value:
    if labels.dtype != object:
        return places if np.array_equal(labels, np.arange(len(labels))) else apply("Gather", constant(labels), places)
    node = helper.make_node("Gather", ["labels", "places"], ["chosen"])
    return in_numpy(scope, node, [constant(labels), places], Type(labels.dtype, places.shape), "its labels are strings")
