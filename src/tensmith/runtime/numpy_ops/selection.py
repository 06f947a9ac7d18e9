"""Operators that choose elements by their values."""

from __future__ import annotations

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tensmith.graph.dtypes import HALVES, Array
from tensmith.runtime.numpy_ops.table import implements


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
