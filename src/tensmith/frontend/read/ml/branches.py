"""Brings every kind of branch to one test: whether a feature's key lies in a range. See `ops/tables.py` for keys."""

from dataclasses import dataclass

import numpy as np

from tensmith.errors import ModelError
from tensmith.graph.dtypes import Array, DType, highest, lowest
from tensmith.ops.tables import key_type, order_keys

MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER", "LEAF")
LEQ, LT, GTE, GT, EQ, NEQ, MEMBER, LEAF = range(len(MODES))


@dataclass(frozen=True)
class Trees:
    """As a model states them. Nodes and leaves are numbered together, and `children` has the true one first."""

    roots: Array
    modes: Array
    features: Array
    thresholds: Array
    missing_is_true: Array
    children: Array
    members: list[Array]  # For each node that tests membership, in order.


@dataclass(frozen=True)
class Tests:
    """The same nodes and some more. A key from `lows` to `highs` leads to the first child. A leaf's children are -1."""

    roots: Array
    features: Array
    lows: Array
    highs: Array
    children: Array


def _keys_around(thresholds: Array, dtype: DType) -> tuple[Array, Array]:
    """Of the nearest numbers of `dtype` that are not above, and not below. Comparing with those is exact."""
    with np.errstate(over="ignore"):
        nearest = thresholds.astype(dtype)
    keys = order_keys(nearest)
    return keys - (nearest > thresholds), keys + (nearest < thresholds)


def range_tests(trees: Trees, dtype: DType) -> Tests:
    """For features of `dtype`."""
    modes, kind = trees.modes, key_type(dtype)
    bottom, nan = kind.type(lowest(kind)), kind.type(highest(kind))
    if (trees.features[modes != LEAF] < 0).any():
        raise ModelError("one of its nodes tests a feature of a negative number")
    below, above = _keys_around(trees.thresholds, dtype)
    is_ordering = modes < EQ
    nan_is_true = (trees.missing_is_true != 0) | (modes == NEQ)
    # A test for smaller numbers is also one for the larger. The range is on whichever side does not take NaN.
    last_small = np.where((modes == LEQ) | (modes == GT), below, above - 1)
    takes_small = (modes <= LT) != nan_is_true
    lows = np.where(is_ordering, np.where(takes_small, bottom, last_small + 1), above)
    highs = np.where(is_ordering, np.where(takes_small, last_small, nan - 1), below)
    # No key is the very lowest, so that range stands for none.
    is_never = np.isnan(trees.thresholds) | (lows > highs)
    lows[is_never] = highs[is_never] = bottom
    is_swapped = nan_is_true & (modes != EQ) & (modes != MEMBER)
    children = np.where(is_swapped[:, None], trees.children[:, ::-1], trees.children)
    children[modes == LEAF] = -1
    # Only a threshold of NaN can leave NaN alone on the true side.
    is_only_nan = np.isnan(trees.thresholds) & is_ordering & nan_is_true
    highs[is_only_nan] = nan - 1

    added: list[tuple[int, int, int, int, int]] = []

    def search(keys: list[int], feature: int, true: int, false: int) -> tuple[int, int, int, int]:
        """The range and the children of the first test of a binary search. Its other tests are added."""

        def node(part: list[int]) -> int:
            added.append((feature, *search(part, feature, true, false)))
            return len(modes) + len(added) - 1

        half = len(keys) // 2
        if len(keys) <= 2:
            return keys[0], keys[0], true, node(keys[1:]) if half else false
        return int(bottom), keys[half - 1], node(keys[:half]), node(keys[half:])

    is_pair = (modes == EQ) & nan_is_true
    sets = dict(zip(np.flatnonzero(modes == MEMBER).tolist(), trees.members, strict=True))
    sets |= {place: trees.thresholds[place : place + 1] for place in np.flatnonzero(is_pair).tolist()}
    for place, members in sets.items():
        below, above = _keys_around(members[~np.isnan(members)], dtype)
        keys = [*np.unique(below[below == above]).tolist(), *[int(nan)] * int(nan_is_true[place])] or [int(bottom)]
        lows[place], highs[place], *children[place] = search(keys, trees.features[place], *children[place].tolist())
    more = np.array(added, np.int64).reshape(-1, 5)
    return Tests(
        trees.roots,
        np.concatenate([trees.features, more[:, 0]]),
        np.concatenate([lows, more[:, 1].astype(kind)]),
        np.concatenate([highs, more[:, 2].astype(kind)]),
        np.concatenate([children, more[:, 3:]]),
    )
