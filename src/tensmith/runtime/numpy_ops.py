"""Operators in NumPy, to run outside generated code where onnx.reference is slow, wrong or lacks them.

Inputs are positional and attributes are keywords. Several results are a tuple. No function changes its arguments.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tensmith.graph.dtypes import FLOAT64, HALVES, Array, DType

if TYPE_CHECKING:
    from numpy.random import Generator

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

NUMPY_OPS: dict[str, Callable[..., Any]] = {}
# These also get a `generator`, and their result's type as `dtype`.
RANDOM = frozenset(
    ["Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"]
)
# From opset 13 on, onnx.reference has these right and the functions here do not apply.
BEFORE_OPSET_13 = frozenset(["Softmax", "LogSoftmax", "Hardmax"])


def implements(*ops: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        NUMPY_OPS.update(dict.fromkeys(ops, function))
        return function

    return register


# Results whose size depends on values


@implements("NonZero")
def non_zero(x: Array) -> Array:
    return np.array(np.nonzero(x), np.int64) if x.ndim else np.empty((0, int(bool(x))), np.int64)


@implements("Compress")
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    return np.compress(condition, x, axis)


@implements("TopK")
def top_k(
    x: Array, count: Array | None = None, *, k: int = 0, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Array, Array]:
    k, length = k if count is None else int(count.item()), x.shape[normalize_axis_index(axis, x.ndim)]
    if not 0 <= k <= length:
        raise ValueError(f"k is {k}, but the axis has {length} elements")
    keys = np.moveaxis(x.astype(np.float32) if x.dtype in HALVES else x, axis, -1)
    if largest:  # Reverses the order without overflow. NaN counts as largest, as it does in a rising sort.
        keys = np.invert(keys) if keys.dtype.kind in "iu" else -keys
    rows = keys.reshape(math.prod(keys.shape[:-1]), length)
    if rows.dtype.kind == "f" and np.isnan(rows).any():
        order = np.lexsort((rows, np.isnan(rows) ^ bool(largest)))[:, :k]
    elif 0 < k < length // 4:
        order = _first_in_order(rows, k)
    else:
        order = np.argsort(rows, kind="stable")[:, :k]
    indices = np.moveaxis(order.reshape(*keys.shape[:-1], k), -1, axis)
    return np.take_along_axis(x, indices, axis), indices


def _first_in_order(rows: Array, k: int) -> Array:
    """The first `k` of a stable sort of each row, sorting only the elements that can be among them."""
    row, column = np.nonzero(rows <= np.partition(rows, k - 1)[:, k - 1 : k])
    ranked = column[np.lexsort((rows[row, column], row))]
    first: Array = ranked[np.searchsorted(row, np.arange(len(rows)))[:, None] + np.arange(k)]
    return first


@implements("Unique")
def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    x, axis = (x.ravel(), 0) if axis is None else (x, axis)
    keys = x.astype(np.float32) if x.dtype in HALVES else x.astype(str) if x.dtype == object else x
    _, first, inverse, counts = np.unique(keys, True, True, True, axis if x.ndim > 1 else None)
    if not sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return x.take(first, axis), first, inverse.ravel(), counts


@implements("NonMaxSuppression")
def non_max_suppression(
    boxes: Array,
    scores: Array,
    limit: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Array:
    if boxes.ndim != 3 or scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ValueError(f"boxes of shape {boxes.shape} do not go with scores of shape {scores.shape}")
    most = 0 if limit is None else int(limit.item())
    allowed = np.float32(0 if iou_threshold is None else iou_threshold.item())
    a, b = boxes[..., :2], boxes[..., 2:]
    low, high = (a - b / 2, a + b / 2) if center_point_box else (np.minimum(a, b), np.maximum(a, b))
    # One row for each side, and one for the area, so that every step below reads contiguous memory.
    sides = np.concatenate([low, high, (high - low).prod(-1, keepdims=True)], -1).transpose(0, 2, 1)
    passing = np.ones(scores.shape, bool) if score_threshold is None else scores > score_threshold.item()
    chosen: list[tuple[int, int, int]] = []
    for batch, kind in np.argwhere(passing.any(-1)):
        places = np.flatnonzero(passing[batch, kind])
        places = places[np.argsort(-scores[batch, kind, places], kind="stable")]
        chosen += ((batch, kind, places[i]) for i in _survivors(sides[batch].take(places, 1), most, allowed))
    return np.array(chosen, np.int64).reshape(-1, 3)


def _survivors(sides: Array, most: int, allowed: np.float32) -> list[int]:
    """Greedy suppression among boxes that come best first."""
    kept: list[int] = []
    waiting = np.arange(sides.shape[1])
    while waiting.size and len(kept) < most:
        kept.append(waiting[0])
        best, rest = sides[:, :1], sides[:, 1:]
        extent = np.maximum(np.minimum(rest[2:4], best[2:4]) - np.maximum(rest[:2], best[:2]), 0)
        shared = extent[0] * extent[1]
        stays = ~(shared / (rest[4] + best[4] - shared) > allowed)
        waiting, sides = waiting[1:][stays], rest.compress(stays, 1)
    return kept


# Before opset 13 these treat their input as a matrix, which onnx.reference misses


def _rows(x: Array, axis: int) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])).astype(np.float64)


@implements("LogSoftmax")
def log_softmax(x: Array, *, axis: int = 1) -> Array:
    rows = _rows(x, axis)
    rows -= rows.max(1, keepdims=True, initial=-np.inf)
    rows -= np.log(np.exp(rows).sum(1, keepdims=True))
    return rows.reshape(x.shape)


@implements("Softmax")
def softmax(x: Array, *, axis: int = 1) -> Any:
    return np.exp(log_softmax(x, axis=axis))


@implements("Hardmax")
def hardmax(x: Array, *, axis: int = 1) -> Any:
    rows = _rows(x, axis)
    return (np.arange(rows.shape[1]) == rows.argmax(1, keepdims=True)).reshape(x.shape) if x.size else x


# Random numbers


def _drawn_as(dtype: DType) -> Any:
    return np.float64 if dtype == FLOAT64 else np.float32


@implements("RandomNormal", "RandomNormalLike")
def random_normal(
    *like: Array, generator: Generator, dtype: DType, shape: Sequence[int] = (), mean: float = 0.0, scale: float = 1.0
) -> Any:
    return generator.standard_normal(like[0].shape if like else shape, _drawn_as(dtype)) * scale + mean


@implements("RandomUniform", "RandomUniformLike")
def random_uniform(
    *like: Array, generator: Generator, dtype: DType, shape: Sequence[int] = (), low: float = 0.0, high: float = 1.0
) -> Any:
    return generator.random(like[0].shape if like else shape, _drawn_as(dtype)) * (high - low) + low


@implements("Bernoulli")
def bernoulli(x: Array, *, generator: Generator, dtype: DType) -> Any:
    return generator.random(x.shape) < x.astype(np.float64)


@implements("Multinomial")
def multinomial(x: Array, *, generator: Generator, dtype: DType, sample_size: int = 1) -> Array:
    totals = np.cumsum(softmax(x), 1)
    draws = (np.searchsorted(row, generator.random(sample_size) * row[-1], "right") for row in totals)
    return np.array(list(draws), dtype).reshape(len(x), sample_size)


# Sequences are lists, an empty optional is None, and maps are dicts


def position_in(length: int, position: Array | None, slack: int = 0) -> int:
    """A place in a sequence, by default the last. With `slack` 1, the end is a place too."""
    place = length - 1 + slack if position is None else int(position.item())
    if not -length <= place < length + slack:
        raise ValueError(f"position {place} is out of range for a sequence of {length}")
    return place + length if place < 0 else place


@implements("SequenceEmpty", "SequenceConstruct")
def sequence_construct(*tensors: Array, dtype: int = 0) -> list[Array]:
    return list(tensors)


@implements("SequenceAt")
def sequence_at(sequence: list[Array], position: Array) -> Array:
    return sequence[position_in(len(sequence), position)]


@implements("SequenceInsert")
def sequence_insert(sequence: list[T], tensor: T, position: Array | None = None) -> list[T]:
    place = position_in(len(sequence), position, slack=1)
    return [*sequence[:place], tensor, *sequence[place:]]


@implements("SequenceErase")
def sequence_erase(sequence: list[T], position: Array | None = None) -> list[T]:
    place = position_in(len(sequence), position)
    return [*sequence[:place], *sequence[place + 1 :]]


@implements("SequenceLength")
def sequence_length(sequence: list[Array]) -> int:
    return len(sequence)


@implements("ConcatFromSequence")
def concat_from_sequence(sequence: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    return np.stack(sequence, axis) if new_axis else np.concatenate(sequence, axis)


@implements("SplitToSequence")
def split_to_sequence(x: Array, split: Array | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Array]:
    lengths = split_lengths(x.shape[normalize_axis_index(axis, x.ndim)], split)
    parts = np.split(x, np.cumsum(lengths, dtype=int), axis)[:-1]
    return [(part.squeeze(axis) if split is None and not keepdims else part).copy() for part in parts]


def split_lengths(extent: int, split: Array | None) -> list[int]:
    if split is not None and split.ndim:
        if split.sum() != extent or (split < 0).any():
            raise ValueError(f"an axis of size {extent} cannot be split into {split.tolist()}")
        return list(split.tolist())
    chunk = 1 if split is None else int(split)
    if chunk < 1:
        raise ValueError(f"an axis cannot be split into parts of {chunk}")
    return [min(chunk, extent - start) for start in range(0, extent, chunk)]


@implements("Optional")
def optional(x: Any = None, *, type: Any = None) -> Any:
    return x


@implements("OptionalHasElement")
def optional_has_element(x: Any = None) -> bool:
    return x is not None


@implements("OptionalGetElement")
def optional_get_element(x: Any) -> Any:
    if x is None:
        raise ValueError("the optional is empty")
    return x


@implements("ZipMap")
def zip_map(
    x: Array, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[bytes] = ()
) -> list[dict[Any, float]]:
    labels: Sequence[Any] = classlabels_int64s or [label.decode() for label in classlabels_strings]
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(x).tolist()]


@implements("CategoryMapper")
def category_mapper(
    x: Array,
    *,
    cats_int64s: Sequence[int],
    cats_strings: Sequence[bytes],
    default_int64: int = -1,
    default_string: bytes = b"_Unused",
) -> Array:
    names = [name.decode() for name in cats_strings]
    if x.dtype == object:
        numbers = dict(zip(names, cats_int64s, strict=True))
        return np.array([numbers.get(name, default_int64) for name in x.flat], np.int64).reshape(x.shape)
    labels = dict(zip(cats_int64s, names, strict=True))
    return np.array([labels.get(number, default_string.decode()) for number in x.flat], object).reshape(x.shape)
