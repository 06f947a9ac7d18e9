"""Walks a forest, as `frontend/read/ml/layout.py` lays it out. The code is the same for every forest, and has no
branch on a comparison.

A task takes a block of rows. For each tree, vectors of rows take every test of its crown, which leaves each row with
one way out of it. From there, several rows at a time step down side by side, so that their loads overlap. Rows that are
too few for that walk several trees at a time instead. Either way, a row's leaves are summed in the order of the trees.
"""

from collections.abc import Sequence
from functools import reduce
from typing import cast

from tensmith.backends.cpu.abi import TASK_WORK, Code, Target, threads
from tensmith.backends.cpu.emitter import CHAINS, Emitter
from tensmith.backends.cpu.language import WORD, Pointer, Register, Variable
from tensmith.backends.cpu.primitives import primitive
from tensmith.backends.cpu.procedures.table import generates
from tensmith.graph import expr, sizes
from tensmith.graph.dtypes import FLOAT64, INT32
from tensmith.ops.tables import BLOCK, COLUMN, KEYS_APART, LOW, NEXT, SPAN, WALKERS, order_key, unsigned
from tensmith.schedule.storage import whole
from tensmith.schedule.work import Procedure

# Levels between two looks at whether all walkers have arrived. Each look is a branch that cannot be predicted.
_STRIDE = 6


class _Walk:
    def __init__(self, work: Procedure, k: Emitter) -> None:
        self.k, self.f, self.attrs = k, k.f, work.node.attrs
        _, columns, slots, trees, tests, exits, runs, weights = filter(None, work.inputs)
        self.slots, self.trees, self.tests, self.exits, self.runs, self.weights = map(
            k.pointer, (slots, trees, tests, exits, runs, weights)
        )
        self.tree_count, self.width, self.targets = (
            trees.shape[0] - 1,
            cast(int, weights.shape[1]),
            work.results[0].shape[1],
        )
        self.keys = k.scratch(columns.shape[0] * KEYS_APART, slots.dtype)
        self.sums = k.scratch((BLOCK + WALKERS) * self.targets, FLOAT64)
        self.places = k.scratch(BLOCK + WALKERS, INT32)

    def number(self, table: Pointer, place: Register) -> Register:
        return table[place].to(unsigned(table.dtype)).to(WORD)

    def tree(self, tree: Register) -> list[Register]:
        """Its root, its depth, its first test, its first exit, and its depth below those."""
        return [self.number(self.trees, tree * 5 + word) for word in range(5)]

    def fails(self, record: Pointer, key: Register) -> Register:
        """A slot or a crown's test, on a key or a vector of them."""
        if self.attrs["one_sided"]:
            return key > record[SPAN]
        return (key - record[LOW]).to(unsigned(key.dtype)) > record[SPAN].to(unsigned(key.dtype))

    def descend(self, starts: Sequence[Register], keys: Sequence[Pointer], depth: Register) -> list[Register]:
        """The leaves below these slots, for the rows of those keys."""
        f, places, left = self.f, [Variable(start) for start in starts], Variable(depth)
        with f.forever() as arrived:
            f.leave_if(left.get() <= 0, arrived)
            with f.loop(0, left.get().at_most(_STRIDE)):
                for place, own in zip(places, keys, strict=True):
                    slot = self.slots + place.get()
                    failed = self.fails(slot, own[self.number(slot, f.constant(COLUMN))])
                    place.set(self.number(slot, f.constant(NEXT)) + failed.to(WORD) * 4)
            left.set(left.get() - _STRIDE)
            f.leave_if(left.get() <= 0, arrived)
            moves = [self.number(self.slots, place.get() + NEXT) - place.get() for place in places]
            f.leave_if(sum(moves[1:], moves[0]).equals(0), arrived)
        return [place.get() for place in places]

    def add_leaf(self, leaf: Register, row: Register) -> None:
        k, run = self.k, self.number(self.slots, leaf + LOW)
        count = self.number(self.runs, run * 2 + 1) if self.attrs["most_runs"] > 1 else 1
        with k.loop(run, run + count) as each:
            sums = self.sums + row * k.size(self.targets)
            sums += 0 if self.width == self.targets else self.number(self.runs, each * 2)
            weights = self.weights + each * self.width

            # Whole vectors and then smaller ones, since a masked store would hold up the next tree's load.
            done, lanes = 0, k.isa.lanes
            while lanes:
                with k.loop(done, end := self.width // lanes * lanes, lanes) as offset:
                    weight = (weights + offset).load(lanes).to(FLOAT64)
                    (sums + offset).store(primitive(self.attrs["kind"], (sums + offset).load(lanes), weight))
                done, lanes = end, lanes // 2

    def through_crown(self, tree: Register, rows: Register) -> None:
        """Each exit has a bit. A failed test closes those on its true side, and the first still open is taken."""
        f, lanes = self.f, self.k.isa.lanes
        with f.loop(0, rows, lanes * CHAINS) as first:
            masks = [Variable(f.constant(0, INT32, lanes)) for _ in range(CHAINS)]
            with f.loop(self.tree(tree)[2], self.tree(tree + 1)[2]) as number:
                test = self.tests + number * 4
                keys, closed = self.keys + (self.number(test, f.constant(COLUMN)) + first), test[NEXT].to(INT32)
                for chain, mask in enumerate(masks):
                    mask.set(mask.get() | self.fails(test, (keys + chain * lanes).load(lanes)).choose(closed, 0))
            for chain, mask in enumerate(masks):
                (self.places + (first + chain * lanes)).store(~mask.get())

    def across_rows(self, rows: Register) -> None:
        k, f = self.k, self.f
        with k.loop(0, k.size(self.tree_count)) as tree:
            *_, first_exit, depth = self.tree(tree)
            self.through_crown(tree, rows)
            with k.loop(0, rows, WALKERS) as first:
                ways = (f.call("llvm.cttz.i32", INT32, self.places[first + n], "i1 true") for n in range(WALKERS))
                starts = [self.number(self.exits + first_exit, way.to(WORD)) for way in ways]
                leaves = self.descend(starts, [self.keys + first + n for n in range(WALKERS)], depth)
                for n, leaf in enumerate(leaves):
                    self.add_leaf(leaf, first + n)

    def across_trees(self, rows: Register) -> None:
        k = self.k
        with k.loop(0, k.size(self.tree_count), WALKERS) as first:
            roots, depths, *_ = zip(*(self.tree(first + n) for n in range(WALKERS)), strict=True)
            deepest = reduce(Register.at_least, depths)
            with k.loop(0, rows) as row:
                for leaf in self.descend(roots, [self.keys + row] * WALKERS, deepest):
                    self.add_leaf(leaf, row)


@generates("Forest")
def forest(work: Procedure, target: Target) -> list[Code]:
    k, (x, columns, *_), out = Emitter(target), work.operands, whole(work.results[0])
    assert x and columns
    f, walk, (total, targets), group = k.f, _Walk(work, k), out.shape, target.isa.lanes * CHAINS
    # Rows are shared evenly among the threads, in whole groups unless each row is work enough.
    few = max(TASK_WORK // (16 * work.node.attrs["steps"]), 1)
    share = sizes.ceildiv(total, threads)
    block = sizes.clamp(
        sizes.select(sizes.less(share, WALKERS), share, sizes.round_up(share, WALKERS)), min(few, group), BLOCK
    )
    first = k.task * k.size(block)
    rows = (k.size(total) - first).at_most(k.size(block))
    row, column = sizes.index("row", total), sizes.index("column", columns.shape[0])
    key = order_key(x[row, expr.clamped_index(columns[column], x.shape[1])])

    def stage(offset: Register) -> None:
        (walk.keys + (k.size(column) * KEYS_APART + offset)).store(k.value(key))

    # Vectors also read past the last row. Whatever keys they find there lead to some leaf, whose sums nothing reads.
    with k.loop(0, k.size(columns.shape[0]), variable=column):
        k.vector_loop(row, first, rows, target.isa.lanes, stage)
    with f.loop(0, (rows + WALKERS) * k.size(targets)) as offset:
        walk.sums[offset] = k.value(expr.neutral(work.node.attrs["kind"], FLOAT64))
    with k.when(rows < WALKERS):
        walk.across_trees(rows)
    with k.when(rows >= WALKERS):
        walk.across_rows(rows)
    with f.loop(0, rows * k.size(targets)) as offset:
        k.pointer(out.buffer)[first * k.size(targets) + offset] = walk.sums[offset].to(out.buffer.dtype)
    return [k.finish(sizes.ceildiv(total, block))]
