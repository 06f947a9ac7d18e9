"""Lays a forest out as tables. Time and memory are linear in its nodes, however deep it is and whatever they share."""

from dataclasses import dataclass
from heapq import heappop, heappush

import numpy as np

from tensmith.errors import ModelError, UnsupportedError
from tensmith.frontend.read.ml.branches import Tests
from tensmith.graph.dtypes import INT32, Array, highest, lowest
from tensmith.ops.tables import COLUMN, KEYS_APART, LOW, NEXT, SPAN, WALKERS

_WORDS = 4
# A crown has a bit of a word for each way out of it.
_EXITS = 32
# Leaves hold a dense run of weights as long as that takes no more than this many times the room.
_PADDING = 4
_COMBINE = {"add": (np.add, 0), "min": (np.minimum, np.inf), "max": (np.maximum, -np.inf)}


@dataclass(frozen=True)
class Votes:
    """Each gives one weight to one target, if a row reaches its node."""

    nodes: Array
    targets: Array
    weights: Array


@dataclass(frozen=True)
class Leaves:
    """A leaf's weights are runs of one length. Nearly always a leaf has just one. Run 0 changes nothing."""

    first_runs: Array  # For each node.
    runs: Array  # Each one's first target, and how many runs its leaf has.
    weights: Array


def leaves_of(votes: Votes, nodes: int, targets: int, kind: str) -> Leaves:
    order = np.lexsort((votes.targets, votes.nodes))
    owners, wanted = votes.nodes[order], votes.targets[order]
    leaves, starts, counts = np.unique(owners, return_index=True, return_counts=True)
    width = int((wanted[starts + counts - 1] - wanted[starts]).max(initial=0)) + 1
    first_runs = np.zeros(nodes, np.int64)
    if width * len(leaves) <= _PADDING * len(order):
        first_runs[leaves] = np.arange(len(leaves)) + 1
        run, firsts, counts = first_runs[owners], np.minimum(wanted[starts], targets - width), np.ones_like(counts)
    else:
        first_runs[leaves] = starts + 1
        width, run, firsts, counts = 1, np.arange(len(order)) + 1, wanted, counts.repeat(counts)
    runs = np.concatenate([[[0, 1]], np.stack([firsts, counts], 1)]).astype(INT32)
    combine, neutral = _COMBINE[kind]
    weights = np.full((len(runs), width), neutral, votes.weights.dtype)
    combine.at(weights, (run, wanted - runs[run, 0]), votes.weights[order])
    return Leaves(first_runs, runs, weights)


def heights_of(children: Array) -> Array:
    """The most tests between each node and a leaf. Nodes are peeled off from the leaves up, and a cycle never is."""
    edges = np.flatnonzero(children.ravel() >= 0)
    edges = edges[np.argsort(children.ravel()[edges], kind="stable")]
    parents, starts = edges // 2, np.searchsorted(children.ravel()[edges], np.arange(len(children) + 1))
    waiting, heights = np.where(children[:, 0] < 0, 0, 2), np.zeros(len(children), np.int64)
    level, height = np.flatnonzero(waiting == 0), 0
    while len(level):
        heights[level], height = height, height + 1
        counts = starts[level + 1] - starts[level]
        own = np.arange(counts.sum()) + np.repeat(starts[level] - np.cumsum(counts) + counts, counts)
        above, times = np.unique(parents[own], return_counts=True)
        waiting[above] -= times
        level = above[waiting[above] == 0]
    if waiting.any():
        raise ModelError("the children of one of its trees form a cycle")
    return heights


class Layout:
    """The children of a test have two slots side by side, and each root has one. So a shared node has several."""

    def __init__(self, tests: Tests, first_runs: Array) -> None:
        self._children, self._heights = tests.children, heights_of(tests.children)
        is_test, kind = tests.children[:, 0] >= 0, tests.lows.dtype
        self.columns, own = np.unique(tests.features[is_test], return_inverse=True)
        self.columns = self.columns if len(self.columns) else np.zeros(1, np.int64)
        # A last node, without weights, stands in for the trees that fill up the last group of walkers.
        self._roots = np.append(tests.roots, np.full(-len(tests.roots) % WALKERS, len(is_test)))
        self._nodes = np.concatenate([self._roots, tests.children[is_test].ravel()])
        if len(self._nodes) * _WORDS + len(self.columns) * KEYS_APART > highest(INT32):
            raise UnsupportedError(f"its {len(is_test):,} nodes are too many")
        self._children, self._heights = np.append(tests.children, [[-1, -1]], 0), np.append(self._heights, 0)
        records = np.zeros((len(is_test) + 1, _WORDS), kind)
        records[: len(first_runs), LOW], records[:, SPAN] = first_runs, -1
        lows, spans = tests.lows[is_test], (tests.highs - tests.lows)[is_test]
        records[np.flatnonzero(is_test)] = np.stack([own, lows, spans, len(self._roots) + 2 * np.arange(len(own))], 1)
        self.slots = records[self._nodes]
        self._is_leaf = self._children[self._nodes, 0] < 0
        self.slots[self._is_leaf, NEXT] = np.flatnonzero(self._is_leaf)
        self.trees, self.depths = len(tests.roots), self._heights[self._roots]
        self.one_sided = bool((lows == lowest(kind)).all())

    def _crown(self, root: int, slots: list[int], masks: list[int], exits: list[int]) -> None:
        """Appends the tests that vectors take, with the exits that failing each closes, and then those exits."""
        pairs: dict[tuple[int, ...], int] = {}
        # The rows that walk side by side all wait for the one with the longest way, so that is shortened first.
        waiting: list[tuple[int, tuple[int, ...], int]] = [(-int(self._heights[self._nodes[root]]), (), root)]
        while waiting[0][0] and len(waiting) < _EXITS:
            _, path, slot = heappop(waiting)
            pairs[path] = first = int(self.slots[slot, NEXT])
            for side in (0, 1):
                heappush(waiting, (-int(self._heights[self._nodes[first + side]]), (*path, side), first + side))
        start = len(exits)

        def visit(path: tuple[int, ...], slot: int) -> None:
            if path not in pairs:
                exits.append(slot)
                return
            before = len(exits)
            visit((*path, 0), pairs[path])
            slots.append(slot)
            masks.append((1 << len(exits) - start) - (1 << before - start))
            visit((*path, 1), pairs[path] + 1)

        visit((), root)

    def for_procedure(self) -> list[Array]:
        """As `procedures/forest.py` reads them: the numbers of trees and of columns followed by the columns' features,
        the slots, the trees, the tests of their crowns, and the exits."""
        crowns, masks, exits, trees = list[int](), list[int](), list[int](), []
        for root, depth in enumerate(self.depths):
            firsts = len(crowns), len(exits)
            self._crown(root, crowns, masks, exits)
            trees.append((root * _WORDS, depth, *firsts, self._heights[self._nodes[exits[firsts[1] :]]].max()))
        trees.append((0, 0, len(crowns), 0, 0))
        slots = self.slots.copy()
        slots[:, COLUMN] *= KEYS_APART
        slots[:, NEXT] *= _WORDS
        if self.one_sided:  # The span gives way to the high end, which saves a subtraction.
            slots[:, SPAN] += int(lowest(slots.dtype))
        tests = slots[[*crowns, 0]]
        tests[:-1, NEXT] = np.array(masks, np.int64).astype(slots.dtype)
        columns = np.append([self.trees, len(self.columns)], self.columns)
        return [columns, slots, np.array(trees, INT32), tests, np.array(exits, INT32) * _WORDS]
