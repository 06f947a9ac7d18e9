"""A product whose weights are mostly zero. Vectors run across rows, so each weight that is left is one broadcast.

A task transposes a block of rows, walks the nonzero weights of a panel's columns, and transposes the sums back.
"""

from collections.abc import Sequence
from functools import cache
from typing import cast

import numpy as np

from tensmith.backends.cpu.abi import Code, Target
from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.epilogue import finish_row
from tensmith.backends.cpu.isa import InstructionSet
from tensmith.backends.cpu.language import WORD, Function, Register, Variable
from tensmith.backends.cpu.methods.layer import Layer
from tensmith.backends.cpu.methods.method import (
    Method,
    needs_one_float_matrix,
)
from tensmith.backends.cpu.primitives import transposed
from tensmith.backends.cpu.product import Product, padding_row, row_or_padding
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32, INT32, Array
from tensmith.graph.sizes import Size
from tensmith.ops.tensor import loop_variables
from tensmith.runtime.memory import release_pages
from tensmith.schedule.storage import Buffer, plain_weight

ROWS = 64
# Steps of depth in a pass: 112 of them, for 64 rows, fill 28 kB of a 32 kB first-level cache.
PASS_DEPTH = 112
COLUMNS = 128
# Weights come from memory, and are asked for this many ahead.
AHEAD = 256


def _blocking(isa: InstructionSet) -> tuple[int, int]:
    """The vectors of rows and the columns whose sums take half of the registers."""
    vectors = min(8, ROWS // isa.lanes)
    return vectors, isa.registers // 2 // vectors


@cache
def _pass_function(isa: InstructionSet) -> tuple[str, str]:
    f, (most, together) = Function(8), _blocking(isa)
    rows, inputs, entries, bounds, order, columns, out, resume = f.parameters

    def walk(first: Register, vectors: int) -> None:
        with f.loop(0, columns // together) as team:
            places = (order.pointer(INT32)[team * together + n].to(WORD) * ROWS + first for n in range(together))
            lines = [out.pointer(FLOAT32) + place for place in places]
            sums = [[Variable(f.constant(0, FLOAT32, isa.lanes)) for _ in range(vectors)] for _ in lines]
            cells = [(x, line + v * isa.lanes) for line, xs in zip(lines, sums, strict=True) for v, x in enumerate(xs)]
            with f.when(~resume.equals(0)):
                for total, cell in cells:
                    total.set(cell.load(isa.lanes))
            start, end = (bounds.pointer(INT32)[team + n].to(WORD) for n in (0, 1))
            with f.loop(start, end, together) as entry:
                pairs = entries.pointer(INT32) + entry * 2
                (pairs + 2 * AHEAD).prefetch()
                for n, totals in enumerate(sums):
                    source, weight = (
                        inputs.pointer(FLOAT32) + first + pairs[2 * n].to(WORD),
                        pairs.of(FLOAT32)[2 * n + 1],
                    )
                    for v, total in enumerate(totals):
                        total.set((source + v * isa.lanes).load(isa.lanes).fma(weight, total.get()))
            for total, cell in cells:
                cell.store(total.get())

    with f.loop(0, rows, most * isa.lanes) as first:
        few = rows - first <= most // 2 * isa.lanes
        with f.when(few):
            walk(first, most // 2)
        with f.when(~few):
            walk(first, most)
    name = f"sparse_pass_{isa.name}"
    return name, f.text(name)


def _compressed(matrix: Array, together: int) -> tuple[Array, Array, Array]:
    """For each panel and pass, the columns form teams that are about equally full, and are walked in one loop.

    Gives the teams' interleaved pairs of (offset of the input, weight), where each team starts, and its columns.
    """
    depth, columns = matrix.shape
    padded = np.pad(matrix, [(0, -depth % PASS_DEPTH), (0, -columns % COLUMNS)])
    passes = len(padded) // PASS_DEPTH
    runs = padded.reshape(passes, PASS_DEPTH, -1, COLUMNS).transpose(2, 0, 3, 1).reshape(-1, PASS_DEPTH)
    kept = runs != 0
    counts = kept.sum(1)
    order = np.argsort(-counts.reshape(-1, COLUMNS), 1, kind="stable")
    seats = (order + np.arange(0, len(runs), COLUMNS)[:, None]).ravel()
    bounds = np.concatenate([[0], np.cumsum(counts[seats[::together]] * together)])
    firsts = np.empty_like(seats)
    firsts[seats] = (bounds[:-1, None] + np.arange(together)).ravel()
    places = np.flatnonzero(kept)
    run, step = np.divmod(places, PASS_DEPTH)
    offsets = (run // COLUMNS % passes * PASS_DEPTH + step) * ROWS
    # A column that has run out multiplies the row of zeros after the inputs.
    entries = np.tile(np.array([len(padded) * ROWS, 0], INT32), (bounds[-1], 1))
    at = (firsts - (np.cumsum(counts) - counts) * together)[run] + np.arange(len(run)) * together
    entries[at, 0], entries[at, 1] = offsets, runs.ravel()[places].view(INT32)
    return entries, bounds.astype(INT32), order.astype(INT32)


class Sparse(Method):
    name = "sparse"

    def declines(self, layer: Layer, isa: InstructionSet) -> str | None:
        if reason := needs_one_float_matrix(layer):
            return reason
        # A sample spares dense weights the count.
        likely = layer.weights and np.count_nonzero(layer.weights.sample) < 0.8 * layer.weights.sample.size
        mostly_zero = likely and 2 * layer.known.examined(np.count_nonzero) < layer.known.array.size
        return None if mostly_zero else "no more than half of its weights are zero"

    def cost(self, layer: Layer, isa: InstructionSet) -> Size:
        """Each multiply-add needs a load, and few rows hide no latency."""
        per_row = 1.5 * layer.known.examined(np.count_nonzero) + 0.1 * layer.known.array.size
        return sizes.maximum(layer.rows, ROWS // 2) * int(per_row)

    def weights(self, layer: Layer, isa: InstructionSet) -> tuple[Buffer, ...]:
        """Their size shows only once they are made, so these alone are made at once."""
        matrix = layer.known.array.reshape(cast(int, layer.pieces), -1, cast(int, layer.columns))
        padded = np.pad(matrix, [(0, 0), (0, -matrix.shape[1] % isa.lanes), (0, 0)])
        release_pages(layer.known.array)
        return tuple(map(plain_weight, _compressed(padded.reshape(-1, matrix.shape[2]), _blocking(isa)[1])))

    def generate(self, product: Product, weights: Sequence[Buffer], target: Target) -> Code:
        return _kernel(product, weights, target)


def _kernel(p: Product, weights: Sequence[Buffer], target: Target) -> Code:
    k, lanes, together = Emitter(target), target.isa.lanes, _blocking(target.isa)[1]
    taps, depth, columns = cast(tuple[int, int, int], (sizes.product(p.taps), p.depth, p.panels.columns))
    deep = -(-depth // lanes) * lanes
    entries, bounds, order = map(k.pointer, weights)
    rows, panels, passes = sizes.product(p.rows), -(-columns // COLUMNS), -(-taps * deep // PASS_DEPTH)
    row, column, tap = sizes.index("row", rows), sizes.index("column", columns), loop_variables(p.taps, "tap")
    stack, position = (0,) * len(p.stack), sizes.unflatten(row, p.rows)
    offset, real = p.row_start(stack, position, tap)
    padding = None if real == 1 else padding_row(depth)

    inputs, sums, lines = (
        k.scratch((passes * PASS_DEPTH + 1) * ROWS),
        k.scratch(COLUMNS * ROWS),
        k.scratch(lanes * COLUMNS),
    )
    starts, first_row, panel = k.f.local(WORD, lanes), k.task // panels * ROWS, k.task % panels
    count = (k.size(rows) - first_row).at_most(ROWS)
    # Rows beyond the last repeat it, so that no lane computes on leftovers, which might be slow subnormals.
    filled = (count + (ROWS // 2 - 1)) & -(ROWS // 2)
    with k.when(k.opens_run(panels)), k.loop(0, filled, lanes) as r, k.loop(0, taps) as t:
        k.bind_all(tap, t)
        with k.loop(0, lanes) as n:
            k.bind(row, first_row + (r + n).at_most(count - 1))
            starts[n] = row_or_padding(k, p.x.buffer, offset, real, padding)
        with k.loop(0, depth, lanes) as d:
            mask = k.f.first_lanes(d * -1 + depth, lanes) if depth % lanes else None
            square = [(starts[n].pointer(FLOAT32) + d).load(lanes, mask) for n in range(lanes)]
            for step, line in enumerate(transposed(square)):
                (inputs + ((t * deep + d + step) * ROWS + r)).store(line)

    (inputs + passes * PASS_DEPTH * ROWS).store(k.f.constant(0, FLOAT32, ROWS))
    used = (panel * -COLUMNS + columns).at_most(COLUMNS)
    with k.loop(0, passes) as n:
        first, whole = (panel * passes + n) * COLUMNS, (used + (lanes - 1)) & -lanes
        k.run(
            _pass_function(target.isa),
            count,
            inputs,
            entries,
            bounds + first // together,
            order + first,
            whole,
            sums,
            n,
        )
    store = p.store(stack, position, column)
    with k.loop(0, count, lanes) as r:
        with k.loop(0, used, lanes) as c:
            for m, line in enumerate(transposed([(sums + ((c + n) * ROWS + r)).load(lanes) for n in range(lanes)])):
                (lines + (c + m * COLUMNS)).store(line)
        with k.loop(0, (count - r).at_most(lanes)) as n:
            k.bind(row, first_row + r + n)
            finish_row(k, store, column, panel * COLUMNS, used, lines + n * COLUMNS)
    return k.finish(sizes.ceildiv(rows, ROWS) * panels)
