"""What a layer's weights are like. Those that are only described are judged by their sources, and never computed."""

import math
from collections.abc import Callable
from functools import wraps
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from tensmith.backends.cpu.halves import narrowest
from tensmith.graph.dtypes import FLOAT32, Array
from tensmith.graph.nodes import Node, Value
from tensmith.rewrite.constants import is_constant
from tensmith.runtime.memory import release_pages

PRODUCTS = ("MatMul", "Conv", "ConvTranspose")
# Multiples of 1/256, as in a binomial blur, sum as exactly as whole numbers. Trained weights are finer.
_GRAIN = 256
# So many weights of each channel clear nearly all channels of a trained layer, whose other weights are then not read.
_GLANCE = 16
_CHUNK = 1 << 16

T = TypeVar("T")


def _remembered(function: Callable[[Value], T]) -> Callable[[Value], T]:
    known: WeakKeyDictionary[Value, T] = WeakKeyDictionary()

    @wraps(function)
    def recall(value: Value) -> T:
        if value not in known:
            known[value] = function(value)
        return known[value]

    return recall


def constant_weights(node: Node) -> Value | None:
    """Those of a product, on either side."""
    return next(filter(is_constant, node.operands[::-1]), None) if node.op in PRODUCTS else None


def _channels(w: Array, op: str, rank: int, on_left: bool) -> Array:
    """With the weights of each sum along the first axis."""
    if w.ndim > 2 and (op != "MatMul" or w.ndim > rank):  # A matrix may be made from filters.
        return w.swapaxes(0, 1) if op == "ConvTranspose" else w
    rows = np.atleast_2d(w) if on_left or w.ndim < 2 else w.swapaxes(-1, -2)
    return rows.reshape(-1, rows.shape[-1])


def _any_channel(product: Value, holds: Callable[[Array], Array]) -> bool:
    """Whether `holds` is true of the weights of some sum. It must then be true of any part of them too."""
    node = product.node
    if node is None or (weights := constant_weights(node)) is None:
        return False
    waiting, seen = [weights], set()
    while waiting:
        value = waiting.pop()
        if value.node and value not in seen:
            seen.add(value)
            waiting += value.node.operands[: 1 if value.node.attrs.get("multiplies") else None]
        elif value.array is not None and value.array.size:
            rows = _channels(value.array, node.op, weights.rank, weights is not node.operands[1])
            head = rows[:, : -(-_GLANCE // math.prod(rows.shape[2:]))].reshape(len(rows), -1)
            with np.errstate(all="ignore"):
                found = any(rows[n].any() and holds(rows[n].reshape(1, -1))[0] for n in np.flatnonzero(holds(head)))
            release_pages(value.array)
            if found:
                return True
    return False


@_remembered
def has_whole_weights(product: Value) -> bool:
    """For any one channel, which may then count, or take exact differences."""
    return _any_channel(product, lambda w: np.asarray((w.astype(float) * _GRAIN % 1 == 0).all(1)))


@_remembered
def has_one_signed_weights(product: Value) -> bool:
    """For any one channel."""
    return _any_channel(product, lambda w: np.asarray((w >= 0).all(1) | (w <= 0).all(1)))


@_remembered
def has_zeros(weights: Value) -> bool:
    if weights.node:
        return any(map(has_zeros, weights.node.operands))
    found = weights.array is not None and not weights.array.all()
    release_pages(weights.array)
    return found


@_remembered
def fit_16_bits(weights: Value) -> bool:
    if weights.node:
        return not weights.node.attrs.get("multiplies") and all(map(fit_16_bits, weights.node.operands))
    fits = weights.array is not None and weights.dtype == FLOAT32 and narrowest(weights.array) != FLOAT32
    release_pages(weights.array)
    return fits


@_remembered
def magnitudes(value: Value) -> tuple[float, float]:
    """About the least and the greatest of a constant, zeros aside. The greatest is infinite if any is not finite."""
    if value.node:
        least, greatest = zip(*map(magnitudes, value.node.operands), strict=True)
        if value.node.attrs.get("multiplies"):
            return math.prod(least), math.prod(greatest)
        return min(least), max(greatest)
    assert value.array is not None
    low, high, flat = math.inf, 0.0, value.array.ravel("K")
    for start in range(0, flat.size, _CHUNK):
        part = np.abs(flat[start : start + _CHUNK])
        top = float(part.max())
        low = min(low, float(part.min() or part.min(where=part > 0, initial=math.inf)))
        high = max(high, top if math.isfinite(top) else math.inf)
    release_pages(value.array)
    return (low, high) if high else (1, 1)
