"""Walks a forest, as `frontend/read/ml/layout.py` lays it out. The code is the same for every forest, and has no
branch on a comparison.

A task takes a block of rows. For each tree, vectors of rows take every test of its crown, which leaves each row with
one way out of it. From there, several rows at a time step down side by side, so that their loads overlap. Rows that are
too few for that walk several trees at a time instead. Either way, a row's leaves are summed in the order of the trees.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import astuple, dataclass
from functools import lru_cache, reduce
from typing import cast

from tensmith.backends.cpu.abi import TASK_WORK, Code, Target, threads
from tensmith.backends.cpu.emitter import CHAINS, Emitter
from tensmith.backends.cpu.language import WORD, Function, Pointer, Register, Variable
from tensmith.backends.cpu.primitives import primitive
from tensmith.backends.cpu.procedures.table import generates
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT64, INT32, DType
from tensmith.graph.expr import neutral
from tensmith.graph.sizes import Size
from tensmith.ops.tables import BLOCK, COLUMN, KEYS_APART, LOW, NEXT, SPAN, WALKERS, order_key, unsigned
from tensmith.schedule.work import Procedure

# Levels between two looks at whether all walkers have arrived. Each look is a branch that cannot be predicted.
_STRIDE = 6


@dataclass(frozen=True)
class _Kind:
    """All that the code of a walk depends on. An isolation forest is hundreds of nodes, which share one."""

    lanes: int
    key: DType
    weight: DType
    targets: int
    width: int
    combine: str
    one_sided: bool
    has_several_runs: bool


class _Walk:
    def __init__(self, kind: _Kind) -> None:
        self.kind, self.f = kind, Function(11)
        *addresses, self.tree_count, self.rows = self.f.parameters
        types = (kind.key, INT32, kind.key, INT32, INT32, kind.weight, kind.key, FLOAT64, INT32)
        pointers = list(map(Register.pointer, addresses, types))
        self.slots, self.trees, self.tests, self.exits, self.runs, self.weights = pointers[:6]
        self.keys, self.sums, self.places = pointers[6:]

    def number(self, table: Pointer, place: Register) -> Register:
        return table[place].to(unsigned(table.dtype)).to(WORD)

    def tree(self, tree: Register) -> list[Register]:
        """Its root, its depth, its first test, its first exit, and its depth below those."""
        return [self.number(self.trees, tree * 5 + word) for word in range(5)]

    def fails(self, record: Pointer, key: Register) -> Register:
        """A slot or a crown's test, on a key or a vector of them."""
        if self.kind.one_sided:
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
        f, kind, first = self.f, self.kind, self.number(self.slots, leaf + LOW)
        several = kind.has_several_runs
        with f.loop(first, first + self.number(self.runs, first * 2 + 1)) if several else nullcontext(first) as run:
            sums, weights = self.sums + row * kind.targets, self.weights + run * kind.width
            sums += 0 if kind.width == kind.targets else self.number(self.runs, run * 2)
            # Whole vectors and then smaller ones, since a masked store would hold up the next tree's load.
            done, lanes = 0, kind.lanes
            while done < kind.width:
                if (end := kind.width // lanes * lanes) > done:
                    with f.loop(done, end, lanes) if end > done + lanes else nullcontext(f.constant(done)) as offset:
                        weight = (weights + offset).load(lanes).to(FLOAT64)
                        (sums + offset).store(primitive(kind.combine, (sums + offset).load(lanes), weight))
                done, lanes = end, lanes // 2

    def through_crown(self, tree: Register, rows: Register) -> None:
        """Each exit has a bit. A failed test closes those on its true side, and the first still open is taken."""
        f, lanes = self.f, self.kind.lanes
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
        f = self.f
        with f.loop(0, self.tree_count) as tree:
            *_, first_exit, depth = self.tree(tree)
            self.through_crown(tree, rows)
            with f.loop(0, rows, WALKERS) as first:
                ways = (f.call("llvm.cttz.i32", INT32, self.places[first + n], "i1 true") for n in range(WALKERS))
                starts = [self.number(self.exits + first_exit, way.to(WORD)) for way in ways]
                leaves = self.descend(starts, [self.keys + first + n for n in range(WALKERS)], depth)
                for n, leaf in enumerate(leaves):
                    self.add_leaf(leaf, first + n)

    def across_trees(self, rows: Register) -> None:
        with self.f.loop(0, self.tree_count, WALKERS) as first:
            roots, depths, *_ = zip(*(self.tree(first + n) for n in range(WALKERS)), strict=True)
            deepest = reduce(Register.at_least, depths)
            with self.f.loop(0, rows) as row:
                for leaf in self.descend(roots, [self.keys + row] * WALKERS, deepest):
                    self.add_leaf(leaf, row)


@lru_cache(64)
def _walk_function(kind: _Kind) -> tuple[str, str]:
    walk, name = _Walk(kind), "walk_" + "_".join(map(str, astuple(kind)))
    with walk.f.when(walk.rows < WALKERS):
        walk.across_trees(walk.rows)
    with walk.f.when(walk.rows >= WALKERS):
        walk.across_rows(walk.rows)
    return name, walk.f.text(name)


@generates("Forest")
def forest(work: Procedure, target: Target) -> list[Code]:
    k, x, (out,), attrs, lanes = Emitter(target), work.operands[0], work.results, work.node.attrs, target.isa.lanes
    columns, *tables = filter(None, work.inputs[1:])
    (total, targets), key, (_, width) = cast(tuple[Size, int], out.shape), tables[0].dtype, tables[-1].shape
    assert x and isinstance(width, int)
    kind = _Kind(lanes, key, out.dtype, targets, width, attrs["kind"], attrs["one_sided"], attrs["most_runs"] > 1)
    # Rows are shared evenly among the threads, as long as each share is work enough.
    least, share = min(-(-TASK_WORK // attrs["row_work"]), BLOCK), sizes.ceildiv(total, threads)
    share = sizes.maximum(share, least)
    block = sizes.minimum(sizes.select(sizes.less(share, WALKERS), share, sizes.round_up(share, WALKERS)), BLOCK)
    first = k.task * k.size(block)
    rows = (k.size(total) - first).at_most(k.size(block))
    sums, places = k.scratch((BLOCK + WALKERS) * targets, FLOAT64), k.scratch(BLOCK, INT32)
    keys = k.scratch((columns.shape[0] - 2) * KEYS_APART, key)
    row, feature = sizes.index("row", total), sizes.index("feature", x.shape[1] + 1)

    # Vectors also read past the last row. Whatever keys they find there lead to some leaf, whose sums nothing reads.
    with k.loop(0, k.pointer(columns)[1]) as column:
        k.bind(feature, k.pointer(columns)[column + 2])
        own = keys + column * KEYS_APART
        k.vector_loop(row, first, rows, lanes, lambda offset: (own + offset).store(k.value(order_key(x[row, feature]))))
    with k.loop(0, (rows + WALKERS) * targets) as offset:
        sums[offset] = k.value(neutral(kind.combine, FLOAT64))
    k.run(_walk_function(kind), *map(k.pointer, tables), keys, sums, places, k.pointer(columns)[0], rows)
    with k.loop(0, rows * targets) as offset:
        k.pointer(out)[first * targets + offset] = sums[offset].to(out.dtype)
    return [k.finish(sizes.ceildiv(total, block))]
