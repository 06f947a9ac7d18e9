"""Operators behind classical models: keys that sort as numbers do, searches, distances and steps down a tree."""

import numpy as np

from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import FLOAT64, FLOATS, INT64, Array, DType, highest
from tensmith.graph.expr import Expr, bitcast, clamped_index, const, is_nan, neutral, of_size, reduce, where
from tensmith.graph.sizes import Size
from tensmith.ops.registry import Kind, elementwise, operator
from tensmith.ops.tensor import Tensor

# The words of a slot, which is a node's place in a forest. Its test is whether the key in COLUMN lies from LOW to
# LOW + SPAN, counting round the end of the integers. If so, a row goes on to the slot NEXT, and else to the one after.
# A leaf takes every key and leads to itself, so its LOW is free to say where its weights are.
COLUMN, LOW, SPAN, NEXT = range(4)
# The CPU walks this many rows, or trees, side by side: as many as x86 has registers for.
WALKERS = 8
# It keeps the keys of a block of rows column by column. With a power of two between those, they would share cache sets.
BLOCK = 128
KEYS_APART = BLOCK + 16


def key_type(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")


def unsigned(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


@elementwise("OrderKey")
def order_key(x: Expr) -> Expr:
    """An integer that compares as the float does. Both zeros have one key, and NaN has the highest."""
    if x.dtype not in FLOATS:
        return x
    bits, top = bitcast(x, key_type(x.dtype)), highest(key_type(x.dtype))
    return where(is_nan(x), top, where(bits < 0, -(bits & top), bits))


def order_keys(x: Array) -> Array:
    """The same for an array."""
    if x.dtype not in FLOATS:
        return x
    bits, top = x.view(key_type(x.dtype)), highest(key_type(x.dtype))
    return np.where(np.isnan(x), top, np.where(bits < 0, -(bits & top), bits))


@operator("FindSorted", Kind.MAPPED)
def find_sorted(keys: Tensor, x: Tensor) -> Tensor:
    """The place of each element among keys that rise, or their number if it is not among them."""
    (count,) = keys.shape
    assert isinstance(count, int) and count

    def at(*i: Size) -> Expr:
        place, left = const(0, INT64), count
        while left > 1:
            half = left // 2
            place, left = where(keys[clamped_index(place + half, count)] <= x[i], place + half, place), left - half
        return where(keys[clamped_index(place, count)].equals(x[i]), place, count)

    return Tensor(x.shape, INT64, at)


@operator("LookUp", Kind.MAPPED)
def look_up(table: Tensor, places: Tensor) -> Tensor:
    """A place outside the table gives its last element."""
    (count,) = table.shape
    return Tensor(
        places.shape,
        table.dtype,
        lambda *i: table[clamped_index(where(places[i] < 0, of_size(count), places[i]), count)],
    )


@operator("SquaredDistances", Kind.REDUCTION, flops=lambda y, x, points: 3 * sizes.product(y.shape) * x.shape[1])
def squared_distances(x: Tensor, points: Tensor) -> Tensor:
    """From each row of `x` to each column of `points`. As a product, near points far from 0 would lose every digit."""
    depth = facts.same(x.shape[1], points.shape[0], "the numbers of features given and needed")

    def at(row: Size, column: Size) -> Expr:
        return reduce("add", (depth,), lambda d: (gap := x[row, d] - points[d, column]) * gap)

    return Tensor((x.shape[0], points.shape[1]), x.dtype, at)


@operator("TreeStep", Kind.MAPPED)
def tree_step(places: Tensor, keys: Tensor, slots: Tensor) -> Tensor:
    """Moves each row one level down each tree. The CPU has a procedure for the whole walk."""

    def at(row: Size, tree: Size) -> Expr:
        slot, wide = clamped_index(places[row, tree], slots.shape[0]), unsigned(keys.dtype)
        key = keys[row, clamped_index(slots[slot, COLUMN], keys.shape[1])]
        return slots[slot, NEXT] + (key.to(wide) - slots[slot, LOW].to(wide) > slots[slot, SPAN].to(wide)).to(key.dtype)

    return Tensor(places.shape, places.dtype, at)


@operator("CombineLeaves", Kind.REDUCTION)
def combine_leaves(
    places: Tensor, slots: Tensor, runs: Tensor, weights: Tensor, *, targets: int, kind: str, most_runs: int
) -> Tensor:
    """The sum, minimum or maximum, for each row and target, of the weights of the leaves that it has reached."""
    count, width = weights.shape

    def at(row: Size, target: Size) -> Expr:
        def term(tree: Size, later: Size) -> Expr:
            first = slots[clamped_index(places[row, tree], slots.shape[0]), LOW].to(INT64)
            run = clamped_index(first + of_size(later), count)
            within = of_size(target) - runs[run, 0].to(INT64)
            exists = of_size(later) < runs[clamped_index(first, count), 1].to(INT64)
            weight = weights[run, clamped_index(within, width)].to(FLOAT64)
            return where(exists & (within >= 0) & (within < of_size(width)), weight, neutral(kind, FLOAT64))

        return reduce(kind, (places.shape[1], most_runs), term).to(weights.dtype)

    return Tensor((places.shape[0], targets), weights.dtype, at)
