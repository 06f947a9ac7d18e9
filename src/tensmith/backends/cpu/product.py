"""A product as the kernels see it. MatMul and direct convolution differ only in how rows are found."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from tensmith.backends.cpu import pairing
from tensmith.backends.cpu.abi import Target
from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.language import Register
from tensmith.backends.cpu.microkernels import ACTIVATION_OFFSETS, as_words, step_for
from tensmith.backends.cpu.tile import LANE, Panels
from tensmith.graph import expr, sizes
from tensmith.graph.dtypes import FLOAT32, INT32, Array, DType
from tensmith.graph.expr import Expr
from tensmith.graph.sizes import Shape, Size
from tensmith.schedule.storage import Buffer, Store, whole

# Fetching a weight from memory takes as long as this many multiply-adds with it, and overlaps with them.
FETCH_COST = 14
# A weight this far below the mean of its row and column counts as 0. So many rows are looked at.
NEGLIGIBLE, SAMPLED_STEPS = 2**-8, 128


@dataclass(frozen=True)
class Product:
    """For each position of `stack` and of `rows`: the sum over `taps` and `depth` of a row times a matrix.

    The matrix is either `packed` already, or is packed by each task from `element(stack, step, column)`.
    """

    stack: Shape
    rows: Shape
    taps: Shape
    depth: Size  # In lanes.
    panels: Panels
    a: Buffer
    row_start: Callable[[Shape, Shape, Shape], tuple[Size, Size]]  # Offset in `a`, and whether it is real or padding.
    store: Callable[[Shape, Shape, Size], Store]
    fill: int = 0  # What the padding holds.
    step: str = "float"
    packed: tuple[Buffer, Callable[[Shape], Size]] | None = None  # With the offset of each matrix.
    element: Callable[[Shape, Size, Size], Expr] | None = None
    paired: Buffer | None = None  # The steps' scales, for `pairing.py`. Then `packed` starts with the columns' terms.


def pass_depth(taps: Size, depth: Size, panels: Panels, target: Target) -> Size:
    """The steps of each tap in one pass. The panel in use and the next, being fetched, share half of the cache."""
    most = sizes.maximum(target.isa.cache // 4 // (LANE * panels.width) // taps, 1)
    return sizes.maximum(sizes.ceildiv(depth, sizes.maximum(sizes.ceildiv(depth, most), 1)), 1)


def with_weights(p: Product, matrices: Array, which: Callable[[Shape], Shape], target: Target) -> Product:
    """`matrices` is (..., taps, depth, columns). They are stored in the order in which the passes read them."""
    *stack, taps, depth, columns = matrices.shape
    depth, step = depth * matrices.itemsize // LANE, step_for(matrices, -2, target.isa)
    block = cast(int, pass_depth(taps, depth, p.panels, target))

    def contents() -> Array:
        words = as_words(matrices)
        if taps == 1 or block >= depth:
            return p.panels.pack(words.reshape(*stack, taps * depth, columns))
        passes = [words[..., d : d + block, :].reshape(*stack, -1, columns) for d in range(0, depth, block)]
        return p.panels.pack(np.concatenate(passes, -2))

    packed = whole(Buffer(FLOAT32 if step == "float" else INT32, (*stack, taps * depth * p.panels.padded), contents))
    product = replace(p, depth=depth, step=step, packed=(packed.buffer, lambda at: packed.offset((*which(at), 0))))
    if step not in ACTIVATION_OFFSETS:
        return product
    owed = whole(
        Buffer(INT32, (*stack, columns), lambda: matrices.sum((-3, -2), dtype=INT32) * ACTIVATION_OFFSETS[step])
    )

    def store(at: Shape, row: Shape, column: Size) -> Store:
        plain, due = p.store(at, row, column), owed.tensor[(*which(at), column)]
        return replace(
            plain, value=expr.rewrite(plain.value, lambda _: None, lambda e: e + due if e.op == "computed" else e)
        )

    return replace(product, store=store)


def may_mix(matrix: Array) -> bool:
    """Whether each input of a (depth, columns) matrix may reach each output through rounding, as in the fast methods.

    That does no harm where it reaches it through a weight anyway. But a selection, a filter bank or a block diagonal
    keeps a large input away from a small output, and whole numbers are there to be multiplied exactly.
    """
    sample = np.abs(matrix[:: -(-len(matrix) // SAMPLED_STEPS)], dtype=np.float64)
    if not np.isfinite(sample).all() or np.array_equal(sample, sample.round()):
        return False
    sample = sample[sample.any(1)][:, sample.any(0)]
    sample /= sample.mean(0)
    negligible = sample < NEGLIGIBLE * sample.mean(1, keepdims=True)
    return bool(negligible.mean() < 1 / 3 and negligible.mean(0).max() < 0.9)


def with_paired_weights(p: Product, matrix: Array, target: Target) -> Product | None:
    """If pairing pays, and suits the (taps, depth, columns) weights."""
    matrix = matrix.reshape(-1, matrix.shape[-1])
    if matrix.dtype != FLOAT32 or not pairing.saves(*matrix.shape, target.isa):
        return None
    if target.typical(sizes.product(p.rows)) < FETCH_COST or not may_mix(matrix):
        return None
    if not (balanced := pairing.Balanced(matrix)).in_range:
        return None
    scales, padded = balanced.step_scales, p.panels.padded

    def contents() -> Array:
        weights = balanced.weights()
        return np.concatenate([p.panels.pack(balanced.column_terms(weights)), p.panels.pack(weights)])

    packed = Buffer(FLOAT32, ((2 + pairing.padded_depth(len(matrix))) * padded,), contents)
    return replace(p, packed=(packed, lambda _: 2 * padded), paired=Buffer(FLOAT32, scales.shape, scales.copy))


def padding_row(length: Size, dtype: DType = FLOAT32, fill: int = 0) -> Buffer:
    """What a window reads in the padding."""
    assert isinstance(length, int)
    return Buffer(dtype, (length,), lambda: np.full(length, fill, dtype))


def row_or_padding(k: Emitter, source: Buffer, offset: Size, real: Size, padding: Buffer | None) -> Register:
    address = (k.pointer(source) + k.size(offset)).address
    return address if padding is None or real == 1 else k.holds(real).choose(address, k.pointer(padding).address)
