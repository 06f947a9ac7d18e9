"""One level of Strassen's method: a large product in seven half-size products instead of eight.

Rows go in pairs, and the depth and the columns in halves. The weights' sums are made when they are packed, and the
rows' while they are copied into the thread's cache.

A pair's rounding errors mix, so two rows pair up only if they are alike in energy, once each input is scaled as
`balance.py` describes. A row on its own needs just the first four products, which is also how a few rows run: then
nothing is saved, and nothing is lost. A row that is not finite, or is ruled by inputs that some output ignores,
runs as plain sums.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import cast

import numpy as np

from tensmith.backends.cpu.abi import CACHE_LINE, Code, Target, threads
from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.epilogue import finish_row, no_wishes, wish_for
from tensmith.backends.cpu.isa import InstructionSet
from tensmith.backends.cpu.language import WORD, Function, Register, Variable
from tensmith.backends.cpu.methods import remade
from tensmith.backends.cpu.methods.balance import Balance, balanced
from tensmith.backends.cpu.methods.layer import Layer
from tensmith.backends.cpu.methods.method import (
    Method,
    needs_one_float_matrix,
    needs_ordinary_weights,
    solid_steps,
    tile_cost,
)
from tensmith.backends.cpu.pairing import HEADROOM, LARGEST, MOST_ENERGY, SMALLEST
from tensmith.backends.cpu.panels import LANE, Panels
from tensmith.backends.cpu.primitives import across_lanes
from tensmith.backends.cpu.product import Product, padding_row, row_or_padding
from tensmith.backends.cpu.tile import Tile, point_at_rows, share_of_next
from tensmith.graph import sizes
from tensmith.graph.dtypes import BOOL, FLOAT32, Array
from tensmith.graph.expr import Expr
from tensmith.graph.sizes import Size
from tensmith.ops.tensor import loop_variables
from tensmith.schedule.storage import Buffer, plain_weight
from tensmith.schedule.weights import Weight
from tensmith.schedule.work import Loops

# With fewer rows, fetching 7/4 as many weights takes longer than the multiplications that are saved.
FEWEST_ROWS = 64
PRODUCTS, PRODUCTS_ALONE = 7, 4
# The cost of the additions, for each input and each output. It is twice their time, so that a slight gain is forgone.
ADDING_ROWS, ADDING_SUMS = 15, 13


def _most_pairs(isa: InstructionSet) -> int:
    """In a block: enough to fetch each line of the next weights meanwhile, few enough for the sums to stay in cache."""
    return 24 if isa.panel_width * LANE <= CACHE_LINE else 36


def _right_factors(matrices: Array, scales: Balance, taps: int, panels: Panels) -> Iterator[Array]:
    half, depth = cast(int, panels.columns), len(scales.steps)

    def quarters(some: slice) -> Array:
        return balanced(matrices, scales, some).reshape(taps, 2, depth // taps // 2, -1).swapaxes(0, 1)

    def sums(some: slice) -> Array:
        (b11, b21), (b12, b22) = quarters(some), quarters(slice(some.start + half, some.stop + half))
        factors = np.empty((PRODUCTS, *b11.shape), FLOAT32)
        factors[0], factors[3] = b11, b22
        for n, x, y in (1, b21, b11), (2, b12, b22):
            np.subtract(x, y, out=factors[n])
        for n, x, y in (4, b11, b22), (5, b11, b12), (6, b21, b22):
            np.add(x, y, out=factors[n])
        return factors.reshape(-1, b11.shape[-1])

    return panels.pack(PRODUCTS * depth // 2, sums)


class Strassen(Method):
    name = "Strassen"

    def declines(self, layer: Layer, isa: InstructionSet) -> str | None:
        if reason := needs_one_float_matrix(layer):
            return reason
        if layer.depth // layer.pieces % (2 * isa.lanes) != 0 or layer.columns % (2 * isa.lanes) != 0:
            return "its depth and its columns cannot both be halved into whole vectors"
        return f"it has fewer than {FEWEST_ROWS} rows" if cast(int, layer.rows) < FEWEST_ROWS else None

    def inaccurate(self, layer: Layer) -> str | None:
        return needs_ordinary_weights(layer)

    def cost(self, layer: Layer, isa: InstructionSet) -> Size:
        additions = layer.rows * (ADDING_ROWS * layer.depth + ADDING_SUMS * layer.columns)
        fetching = isa.strassen_fetch * layer.depth * layer.columns + remade.cost(layer)
        return tile_cost(layer.rows, layer.depth, layer.columns, isa) * PRODUCTS // 8 + additions + fetching

    def weights(self, layer: Layer, isa: InstructionSet) -> tuple[Buffer, ...]:
        scales, panels = layer.balance, layer.microkernel(isa).panels(layer.columns // 2)
        form = Weight(layer.known, _right_factors, (scales, layer.pieces, panels))
        factors = Buffer(FLOAT32, (PRODUCTS * layer.depth * layer.columns // 4,), form)
        sources = remade.kept(layer) if remade.is_remade(layer) else (factors,)
        return *sources, plain_weight(scales.columns), plain_weight(scales.steps), *solid_steps(layer)

    def prepared(
        self, layer: Layer, isa: InstructionSet, weights: Sequence[Buffer]
    ) -> tuple[list[Loops], Sequence[Buffer]]:
        if not remade.is_remade(layer):
            return [], weights
        steps, half, weight = cast(int, layer.depth) // 2, layer.columns // 2, remade.balanced(weights)

        def sums(step: Size, column: Size) -> Iterator[tuple[Size, Expr]]:
            b11, b12, b21, b22 = (weight(step + down, column + right) for down in (0, steps) for right in (0, half))
            each = b11, b21 - b11, b12 - b22, b22, b11 + b22, b11 + b12, b21 + b22
            return ((n * steps + step, factor) for n, factor in enumerate(each))

        factors, panels = Buffer(FLOAT32, (PRODUCTS * steps * half,)), layer.microkernel(isa).panels(half)
        return remade.in_panels(factors, 0, panels, PRODUCTS * steps, steps, sums), (factors, *weights[3:])

    def generate(self, product: Product, weights: Sequence[Buffer], target: Target) -> Code:
        return _Kernel(product, weights, target).generate()


@cache
def _plain_function(isa: InstructionSet, width: int) -> tuple[str, str]:
    """One row, given in halves, by plain sums. The weights come back out of the first four factors, zeros exactly."""
    f = Function(6)
    (first, second, scale, factors, out), steps = (p.pointer(FLOAT32) for p in f.parameters[:5]), f.parameters[5]
    inverse = f.constant(1, FLOAT32).binary("fdiv", scale[0])
    sums = {c: Variable(f.constant(0, FLOAT32, isa.lanes)) for c in range(0, 2 * width, isa.lanes)}
    with f.loop(0, steps) as d:
        left, right = first[d] * inverse, second[d] * inverse
        for c in range(0, width, isa.lanes):
            b11, lower, upper, b22 = ((factors + ((steps * n + d) * width + c)).load(isa.lanes) for n in range(4))
            for total, above, below in (sums[c], b11, lower + b11), (sums[width + c], upper + b22, b22):
                total.set(below.fma(right, above.fma(left, total.get())))
    for c, total in sums.items():
        (out + c).store(total.get())
    name = f"strassen_plain_{isa.name}_{width}"
    return name, f.text(name)


class _Kernel:
    """A task is a block of rows against one panel from each half of the columns."""

    def __init__(self, p: Product, weights: Sequence[Buffer], target: Target) -> None:
        self.p, self.k = p, Emitter(target)
        k, columns = self.k, cast(int, p.layer.columns)
        self.half, self.steps = cast(int, p.depth) // 2, cast(int, p.layer.depth) // 2
        self.panels = p.microkernel.panels(columns // 2)
        self.weights, self.scales, self.step_scales, *self.solid = map(k.pointer, weights)
        self.rows = sizes.product(p.rows)
        self.row, self.column = sizes.index("row", self.rows), sizes.index("column", columns)
        self.stack, self.position = (0,) * len(p.stack), sizes.unflatten(self.row, p.rows)
        self.store = p.store(self.stack, self.position, self.column)
        # Each slot holds a pair, or a row on its own. A line of slack keeps rows out of each other's cache sets.
        slots, self.length = 2 * _most_pairs(k.isa), self.steps + CACHE_LINE // LANE
        self.in_plane, self.out_plane = slots * self.length, slots * self.panels.width + CACHE_LINE // LANE
        self.inputs, self.products = k.scratch(PRODUCTS * self.in_plane), k.scratch(PRODUCTS * self.out_plane)
        self.members, self.fit, self.used = k.scratch(2 * slots, WORD), k.scratch(slots, BOOL), k.scratch(1, WORD)
        self.row_scales = k.scratch(slots)
        self.paired = k.size(self.rows) >= FEWEST_ROWS

    def generate(self) -> Code:
        k, pairs, count = self.k, sizes.ceildiv(self.rows, 2), cast(int, self.panels.count)
        fewest, smallest = sizes.ceildiv(pairs, _most_pairs(k.isa)), _most_pairs(k.isa) * 2 // 3
        # Threads that have rows of their own do not repeat each other's additions.
        blocks = sizes.maximum(fewest, sizes.minimum(sizes.round_up(fewest, threads), pairs // smallest))
        block, panel = k.task // count, k.task % count
        first, end = (((block + n) * k.size(pairs) // k.size(blocks) * 2).at_most(k.size(self.rows)) for n in (0, 1))
        with k.when(k.opens_run(count)):
            self._fill_slots(first, end)

        def run(width: int, _: Register | int) -> None:
            self._multiply(panel, width)
            self._finish(panel, width)

        self.panels.each_kind(k, panel, run)
        return k.finish(blocks * count)

    def _fill_slots(self, first: Register, end: Register) -> None:
        k = self.k
        row, slot, may_pair = Variable(first), Variable(k.f.constant(0)), Variable(self.paired)
        with k.f.forever() as done, k.scope():
            top = row.get()
            k.f.leave_if(top >= end, done)
            bottom = (may_pair.get() & (top + 1 < end) & (top & 1).equals(0)).choose(top + 1, top)
            self.fit[slot.get()] = fit = self._add_rows(top, bottom, slot.get())
            kept = fit | top.equals(bottom)
            self.members[slot.get() * 2], self.members[slot.get() * 2 + 1] = top, bottom
            row.set(kept.choose(bottom + 1, top))
            slot.set(kept.choose(slot.get() + 1, slot.get()))
            may_pair.set(kept & self.paired)
        self.used[0] = slot.get()

    def _add_rows(self, top: Register, bottom: Register, slot: Register) -> Register:
        """Writes the seven left factors, and says whether the two rows, which may be one, are fit for the method."""
        k, p, lanes, tap = self.k, self.p, self.k.isa.lanes, loop_variables(self.p.taps, "tap")
        offset, real = p.row_start(self.stack, self.position, tap)
        padding = None if real == 1 else padding_row(2 * self.half)
        energies, felt = ([Variable(k.f.constant(0, FLOAT32, lanes)) for _ in range(2)] for _ in range(2))

        def start_of(row: Register) -> Callable[[Register], Register]:
            with k.scope():
                k.bind(self.row, row)
                start = row_or_padding(k, p.x.buffer, offset, real, padding).pointer(FLOAT32)
            return lambda d: (start + d).load(lanes)

        with k.loops(tap):
            reads = start_of(top), start_of(bottom)
            done = k.size(sizes.flatten(tap, p.taps) * self.half)
            out = self.inputs + (slot * self.length + done)
            with k.loop(0, self.half, lanes) as d:
                places = d, d + self.half
                scales = [(self.step_scales + (done * 2 + at)).load(lanes) for at in places]
                halves = [[read(at) * scale for at, scale in zip(places, scales, strict=True)] for read in reads]
                (a11, a12), (a21, a22) = halves
                for n, factor in enumerate([a21 + a22, a22, a11, a11 + a12, a11 + a22, a21 - a11, a12 - a22]):
                    (out + (d + n * self.in_plane)).store(factor)
                for (left, right), energy, own in zip(halves, energies, felt, strict=True):
                    energy.set(left.fma(left, right * right) + energy.get())
                    for solid in self.solid:
                        weighed = [
                            x * (solid + (done * 2 + at)).load(lanes)
                            for x, at in zip((left, right), places, strict=True)
                        ]
                        own.set(left.fma(weighed[0], right * weighed[1]) + own.get())
        both = across_lanes(Register.__add__, energies[0].get() + energies[1].get())
        a, b = (across_lanes(Register.__add__, x.get()) for x in (felt if self.solid else energies))
        least = a.at_most(b)
        self.row_scales[slot] = (both < LARGEST).choose(k.f.constant(1, FLOAT32), k.f.constant(2**HEADROOM, FLOAT32))
        # A NaN fails every comparison. A row of zeros is fit on its own, and gives zeros.
        return (both <= least * MOST_ENERGY) & (both < LARGEST) & ((least > SMALLEST) | top.equals(bottom))

    def _multiply(self, panel: Register, width: int) -> None:
        k, height, slots = self.k, self.p.microkernel.rows, self.used[0]
        starts, wishes = k.f.local(WORD, height), no_wishes(k)
        tiles = (slots + (height - 1)) // height
        passes = -(-self.steps * width * LANE // (k.isa.cache // 4))
        stretch, products = -(-self.steps // passes), self.paired.choose(PRODUCTS, PRODUCTS_ALONE)
        weights = self.weights + panel * (PRODUCTS * self.steps * self.panels.width)
        with k.loop(0, products) as n, k.loop(0, self.steps, stretch) as done, k.loop(0, tiles) as tile:
            first, end = (tile * slots // tiles, (tile + 1) * slots // tiles)
            # The last four products each fetch one quarter of what the epilogue will touch.
            with k.when((n >= products - 4) & done.equals(0)), k.loop(0, end - first) as r:
                k.bind(self.row, self.members[(first + r) * 2 + n // 2 % 2])
                k.bind(self.column, panel * self.panels.width + n % 2 * cast(int, self.panels.columns))
                wish_for(k, self.store, self.column, height, width, wishes, r)
            depth, b = (done * -1 + self.steps).at_most(stretch), weights + (n * self.steps + done) * width
            point_at_rows(
                self.p.microkernel, starts, self.inputs + (n * self.in_plane + first * self.length), self.length
            )
            stream = share_of_next(b + depth * width, depth, width, tile, tiles)
            out = self.products + (n * self.out_plane + first * self.panels.width)
            product = Tile(self.p.microkernel, starts, depth, b, width, shift=done, stream=stream, wishes=wishes)
            product.into(k, end - first, out, self.panels.width, resume=done)

    def _finish(self, panel: Register, width: int) -> None:
        k, quarters, first_column = self.k, self.k.f.local(FLOAT32, 4 * width), panel * self.panels.width
        with k.loop(0, self.used[0]) as slot:
            top, bottom = self.members[slot * 2], self.members[slot * 2 + 1]
            line = self.products + slot * self.panels.width
            for c in range(0, width, k.isa.lanes):
                m = [(line + (n * self.out_plane + c)).load(k.isa.lanes) for n in range(PRODUCTS_ALONE)]
                (quarters + c).store(m[0] + m[1])
                (quarters + (width + c)).store(m[2] + m[3])
            with k.when(~self.fit[slot]):
                first, second = (self.inputs + (slot * self.length + n * self.in_plane) for n in (2, 1))
                scale, factors = self.row_scales + slot, self.weights + first_column * (PRODUCTS * self.steps)
                k.run(_plain_function(k.isa, width), first, second, scale, factors, quarters, self.steps)
            with k.when(top < bottom):
                for c in range(0, width, k.isa.lanes):
                    m = [(line + (n * self.out_plane + c)).load(k.isa.lanes) for n in range(PRODUCTS)]
                    (quarters + (2 * width + c)).store((m[4] + m[1]) + (m[6] - m[3]))
                    (quarters + (3 * width + c)).store((m[4] - m[0]) + (m[2] + m[5]))
            # In order: bottom left, top right, top left, bottom right.
            with k.loop(0, (top < bottom).choose(4, 2)) as n:
                k.bind(self.row, ((n + 1) & 2).equals(0).choose(bottom, top))
                column = first_column + n % 2 * cast(int, self.panels.columns)
                sums = quarters + n * width
                sums.store(sums.load(width) * ((self.scales + column).load(width) * self.row_scales[slot]))
                finish_row(k, self.store, self.column, column, width, sums)
