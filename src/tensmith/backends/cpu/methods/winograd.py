"""Winograd's F(2,3) and F(4,3): along one axis, 2 or 1.5 multiplications an output where three taps take 3.

It runs along the last one or two axes, if they have stride 1. A longer kernel is cut into threes, whose products add
up like more channels, as do the taps of the other axes. A task transforms a block of input tiles, multiplies each of
their points by that point's weights, and transforms back, all in its own cache. A tile that `winograd_guard.py`
turns down runs as plain sums, on weights that are kept for that.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from typing import cast

import numpy as np

from tensmith.backends.cpu import narrowing
from tensmith.backends.cpu.abi import CACHE_LINE, Code, Target, threads
from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.epilogue import finish_row, streams_of
from tensmith.backends.cpu.isa import InstructionSet
from tensmith.backends.cpu.language import WORD, Function, Pointer, Register
from tensmith.backends.cpu.methods.balance import Balance, power_of_two, reciprocal
from tensmith.backends.cpu.methods.direct import in_passes
from tensmith.backends.cpu.methods.layer import Layer
from tensmith.backends.cpu.methods.method import (
    Method,
    needs_one_float_matrix,
    needs_ordinary_weights,
    needs_trained_weights,
    tile_cost,
)
from tensmith.backends.cpu.methods.narrow import narrow_cost, needs_precision
from tensmith.backends.cpu.methods.winograd_guard import guard_function, has_weak_taps, weighing
from tensmith.backends.cpu.microkernels import Microkernel, narrow_microkernel
from tensmith.backends.cpu.panels import LANE
from tensmith.backends.cpu.product import Product, padding_row, row_or_padding
from tensmith.backends.cpu.tile import Stream, Tile, point_at_rows, share_of_next
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32, Array
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.tensor import loop_variables
from tensmith.ops.window import Window
from tensmith.schedule.storage import Buffer, plain_weight
from tensmith.schedule.weights import Weight

Line = Sequence[Register]
# F(4,3) interpolates at 0, ±NEAR, ±FAR and infinity. Along each axis, the usual 1 and 2 round half as much again.
NEAR, FAR = 5 / 8, 3 / 2
# The way back magnifies the rounding of the sums, which grows with their length. So they start afresh this often.
LONGEST_SUM = 192
# The cost of transforming one point of one channel, on its way in or out.
TRANSFORM_COST = 10
# Register tiles in a block.
MOST_TILES = 6


def _input_2(d: Line) -> Line:
    return [d[2] - d[0], d[1] + d[2], d[2] - d[1], d[3] - d[1]]


def _output_2(m: Line) -> Line:
    return [m[0] + m[1] + m[2], m[1] - m[2] + m[3]]


def _input_4(d: Line) -> Line:
    def at_both_signs(point: float, other: float) -> Line:
        even, odd = d[2].fma(-(other**2), d[4]), d[1].fma(-(other**2), d[3])
        return [odd.fma(point, even), odd.fma(-point, even)]

    first, last = (d[n].fma((NEAR * FAR) ** 2, d[n + 2].fma(-(NEAR**2) - FAR**2, d[n + 4])) for n in (0, 1))
    return [first, *at_both_signs(NEAR, FAR), *at_both_signs(FAR, NEAR), last]


def _output_4(m: Line) -> Line:
    near_sum, near_gap, far_sum, far_gap = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + near_sum + far_sum,
        far_gap.fma(FAR, near_gap * NEAR),
        far_sum.fma(FAR**2, near_sum * NEAR**2),
        far_gap.fma(FAR**3, near_gap.fma(NEAR**3, m[5])),
    ]


def _lagrange(*points: float) -> tuple[Array, Array]:
    """What three taps come to at each point and at infinity, and the divisors: each point's distances from the others.

    Both are exact in float32. Their quotients are not, and would bias every weight of a layer alike.
    """
    powers = [[p**power for power in range(3)] for p in points]
    distances = [[math.prod(p - other for other in points if other != p)] for p in points]
    return np.array([*powers, [0, 0, 1]], FLOAT32), np.array([*distances, [1]], FLOAT32)


_TRANSFORMS = {2: (_input_2, _output_2), 4: (_input_4, _output_4)}
WEIGHT_TRANSFORMS = {2: _lagrange(0, 1, -1), 4: _lagrange(0, NEAR, -NEAR, FAR, -FAR)}


@dataclass(frozen=True)
class Winograd(Method):
    """Tiles of `tile` outputs along each of the last `axes` axes."""

    tile: int
    axes: int
    # The precisions under which its products are in int16. Without any, they are in float32.
    narrow_for: tuple[str, ...] = ()

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"Winograd F({self.tile},3)" + " 1-D" * (self.axes == 1) + " int16" * bool(self.narrow_for)

    def microkernel(self, isa: InstructionSet) -> Microkernel:
        """The way back would magnify bfloat16's rounding beyond what was asked for, but not int16's."""
        return narrow_microkernel(replace(isa, precision="int16")) if self.narrow_for else Microkernel(isa)

    def lanes(self, layer: Layer, isa: InstructionSet) -> int:
        """Of a point's depth."""
        depth = self.depth(layer)
        return cast(int, narrowing.lanes_for(self.microkernel(isa), depth)) if self.narrow_for else depth

    @property
    def points(self) -> int:
        return int((self.tile + 2) ** self.axes)

    def declines(self, layer: Layer, isa: InstructionSet) -> str | None:
        if self.narrow_for and (reason := needs_precision(isa, *self.narrow_for)):
            return reason
        if self.narrow_for and not replace(isa, precision="int16").narrow:
            return "this processor has no step for int16"
        along = list(zip(cast(tuple[int, ...], layer.window.kernel), layer.window.strides, strict=True))[::-1]
        if len(along) < self.axes or not all(taps >= 3 and stride == 1 for taps, stride in along[: self.axes]):
            return f"it needs 3 or more taps and stride 1 along {('the last axis', 'two axes')[self.axes - 1]}"
        return needs_one_float_matrix(layer)

    def per_axis(self, rank: int, along: int) -> tuple[int, ...]:
        return (1,) * (rank - self.axes) + (along,) * self.axes

    def pieces(self, window: Window) -> Shape:
        return tuple(map(sizes.ceildiv, window.kernel, self.per_axis(len(window.kernel), 3)))

    def grid(self, extents: Shape, window: Window) -> Shape:
        """With dilation, a tile's outputs are that far apart, and as many tiles interleave."""
        each = zip(extents, self.per_axis(len(extents), self.tile), window.dilations, strict=True)
        return tuple(n if tile == 1 else sizes.ceildiv(n, tile * gap) * gap for n, tile, gap in each)

    def _weighing(self, layer: Layer) -> Array:
        return weighing(layer.balance, cast(tuple[int, ...], layer.window.kernel), self.axes)

    def inaccurate(self, layer: Layer) -> str | None:
        if reason := (needs_trained_weights if self.narrow_for else needs_ordinary_weights)(layer):
            return reason
        return "some of its taps are zero or nearly so" if has_weak_taps(self._weighing(layer)) else None

    def depth(self, layer: Layer) -> int:
        return cast(int, sizes.product(self.pieces(layer.window)) * layer.channels)

    def pass_channels(self, layer: Layer, isa: InstructionSet) -> int:
        """Of the plain weights."""
        return cast(int, layer.channels)

    def tiles(self, layer: Layer) -> Size:
        return layer.batch * sizes.product(self.grid(layer.extents, layer.window))

    def transforming(self, layer: Layer, isa: InstructionSet) -> Size:
        """The cost of one point of all tiles, on their way in and out."""
        return self.tiles(layer) * TRANSFORM_COST * (self.depth(layer) + sizes.round_up(layer.columns, isa.lanes))

    def cost(self, layer: Layer, isa: InstructionSet) -> Size:
        tiles, depth, transforms = self.tiles(layer), self.depth(layer), self.transforming(layer, isa)
        if self.narrow_for:
            return self.points * (narrow_cost(tiles, depth, layer.columns, self.microkernel(isa).isa) + transforms)
        return self.points * (tile_cost(tiles, depth, layer.columns, isa) + transforms)

    def weights(self, layer: Layer, isa: InstructionSet) -> tuple[Buffer, ...]:
        panels, steps, microkernel = layer.panels(isa), self.points * self.lanes(layer, isa), self.microkernel(isa)
        factors = (
            (_factors(layer.balance, cast(tuple[int, ...], layer.window.kernel), self),) if self.narrow_for else ()
        )
        form = Weight(layer.known, _transformed, (self, layer.window.kernel, steps, microkernel, layer.balance))
        packed = Buffer(microkernel.step.dtype, (steps * panels.padded,), form)
        return (
            packed,
            in_passes(layer, isa, self.pass_channels(layer, isa)),
            *map(plain_weight, (self._weighing(layer), *factors)),
        )

    def generate(self, product: Product, weights: Sequence[Buffer], target: Target) -> Code:
        return Kernel(product, weights, self, target).generate()


def _along_each(transform: Callable[[Line], Line], element: Callable[[int], Register], form: Winograd) -> Line:
    side = form.tile + 2
    if form.axes == 1:
        return transform([element(i) for i in range(side)])
    columns = [transform([element(i * side + j) for i in range(side)]) for j in range(side)]
    return [value for row in zip(*columns, strict=True) for value in transform(row)]


@cache
def _input_function(isa: InstructionSet, form: Winograd, ragged: bool) -> tuple[str, str]:
    f = Function(4)
    pixels, channels, out, plane = f.parameters
    with f.loop(0, channels, isa.lanes) as c:
        mask = f.first_lanes(channels - c, isa.lanes) if ragged else None

        def element(point: int) -> Register:
            return (pixels.pointer(WORD)[point].pointer(FLOAT32) + c).load(isa.lanes, mask)

        for point, value in enumerate(_along_each(_TRANSFORMS[form.tile][0], element, form)):
            (out.pointer(FLOAT32) + c + plane * point).store(value)
    name = f"winograd_in_{isa.name}_{form.tile}_{form.axes}_{int(ragged)}"
    return name, f.text(name)


@cache
def _output_function(isa: InstructionSet, form: Winograd) -> tuple[str, str]:
    f = Function(4)
    products, plane, width, out = f.parameters
    with f.loop(0, width, isa.lanes) as c:

        def element(point: int) -> Register:
            return (products.pointer(FLOAT32) + c + plane * point).load(isa.lanes)

        for pixel, value in enumerate(_along_each(_TRANSFORMS[form.tile][1], element, form)):
            (out.pointer(FLOAT32) + c + pixel * isa.panel_width).store(value)
    name = f"winograd_out_{isa.name}_{form.tile}_{form.axes}"
    return name, f.text(name)


def _factors(balance: Balance, kernel: tuple[int, ...], form: Winograd) -> Array:
    """For each channel of each piece: the size of its weights, by which it is scaled before it is rounded."""
    return power_of_two(np.sqrt(weighing(balance, kernel, form.axes)[:, 0])).ravel()


def _transformed(
    matrices: Array, form: Winograd, kernel: tuple[int, ...], steps: int, microkernel: Microkernel, balance: Balance
) -> Iterator[Array]:
    """(point, piece, channel) by filter."""
    matrix, divisors = (reduce(np.kron, [part] * form.axes) for part in WEIGHT_TRANSFORMS[form.tile])
    cuts, ends = list(zip(kernel, form.per_axis(len(kernel), 3), strict=True)), 2 * len(kernel)

    def columns_of(some: slice) -> Array:
        weights = matrices[..., some].reshape(*kernel, -1)
        if any(taps % three for taps, three in cuts):
            weights = np.pad(weights, [*((0, -taps % three) for taps, three in cuts), (0, 0)])
        cut = weights.reshape(*(n for taps, three in cuts for n in (-(-taps // three), three)), -1)
        taps = np.ascontiguousarray(cut.transpose(*range(1, ends, 2), *range(0, ends, 2), ends)).reshape(
            3**form.axes, -1
        )
        # einsum, because a BLAS call would leave its threads spinning while the model first runs.
        points: Array = np.einsum("pt,tw->pw", matrix, taps)
        points /= divisors
        if not form.narrow_for:
            return points.reshape(steps, -1)
        even = points.reshape(form.points, len(inverse), -1) * inverse
        return np.concatenate([narrowing.narrowed(microkernel, point) for point in even])

    inverse = reciprocal(_factors(balance, kernel, form))[:, None]
    return microkernel.panels(matrices.shape[-1]).pack(steps, columns_of)


class Kernel:
    def __init__(self, p: Product, weights: Sequence[Buffer], form: Winograd, target: Target) -> None:
        self.work, self.x, self.window, self.form, self.k = p.work, p.x, p.window, form, Emitter(target)
        self.microkernel, self.panels, self.depth = form.microkernel(target.isa), p.panels, form.depth(p.layer)
        self.packed, self.plain, self.weighing, *self.factors = weights
        k, self.channels, extents, window = self.k, cast(int, p.layer.channels), p.layer.extents, p.window
        self.padding, self.pass_channels = padding_row(self.channels), form.pass_channels(p.layer, k.isa)
        self.tile = form.per_axis(len(extents), form.tile)
        self.grid = (p.layer.batch, *form.grid(extents, window))
        self.place = loop_variables(self.grid)
        each = zip(self.place[1:], self.tile, window.dilations, strict=True)
        self.corner = tuple(t if tile == 1 else t // gap * (tile * gap) + t % gap for t, tile, gap in each)

        # Weights that stay in cache leave little room for a block. Others need a long block to hide their fetching.
        self.most = 2 if cast(int, self.packed.bytes) < 0.6 * k.isa.cache else MOST_TILES
        # A line of slack keeps the planes of the points out of each other's cache sets.
        self.floats = cast(int, sizes.round_up(self.depth + -self.channels % k.isa.lanes, k.isa.lanes))
        self.lanes = form.lanes(p.layer, k.isa)
        self.length = narrowing.row_length(self.microkernel, self.depth) if form.narrow_for else self.floats
        rows, slack = self.most * self.microkernel.rows, CACHE_LINE // LANE
        self.in_plane, self.out_plane = (rows * length + slack for length in (self.length, self.panels.width))
        self.inputs, self.products = k.scratch(form.points * self.in_plane), k.scratch(form.points * self.out_plane)
        self.fit, self.starts = k.scratch(rows, WORD), k.f.local(WORD, self.microkernel.rows)

    def generate(self) -> Code:
        k, height, count, total = self.k, self.microkernel.rows, self.panels.count, sizes.product(self.grid)
        row_tiles = sizes.ceildiv(total, height)
        blocks = sizes.round_up(sizes.ceildiv(row_tiles, self.most), sizes.ceildiv(threads, count))
        blocks = sizes.minimum(blocks, row_tiles)
        block, panel = k.task // k.size(count), k.task % k.size(count)
        first, end = (
            ((block + n) * k.size(row_tiles) // k.size(blocks) * height).at_most(k.size(total)) for n in (0, 1)
        )
        with k.when(k.opens_run(count)), k.loop(first, end) as t:
            k.bind_all(self.place, t)
            self._transform_input(t - first)

        def run(width: int, columns: Register | int) -> None:
            self._multiply(end - first, panel, width)
            with k.loop(first, end) as t:
                k.bind_all(self.place, t)
                self._finish(t - first, panel * self.panels.width, width, columns)

        self.panels.each_kind(k, panel, run)
        return k.finish(blocks * count)

    def _pixel(self, position: Shape, tap: Shape) -> Register:
        """The address of what an output reads at a tap."""
        x, source = self.x, self.window.source(position, tap)
        real = self.window.covers(source, x.shape[2:], overhang=True)
        return row_or_padding(self.k, x.buffer, x.offset((self.place[0], 0, *source)), real, self.padding)

    def _transform_input(self, slot: Register) -> None:
        k, form, rank, ragged = self.k, self.form, len(self.tile), self.channels % self.k.isa.lanes != 0
        pieces, sides, count = form.pieces(self.window), form.per_axis(rank, form.tile + 2), self.depth // self.channels
        piece, line = loop_variables(pieces, "piece"), loop_variables(sides[:-1], "line")
        every_pixel = k.scratch(count * form.points, WORD)
        row = self.inputs + slot * self.length
        plane = self.floats + CACHE_LINE // LANE if form.narrow_for else self.in_plane
        floats = k.scratch(form.points * plane) if form.narrow_for else row
        with k.loops(piece):
            nth = k.size(sizes.flatten(piece, pieces))
            pixels = every_pixel + nth * form.points
            with k.loops(line):
                for last in range(sides[-1]):
                    each = zip(piece, form.per_axis(rank, 3), (*line, last), strict=True)
                    address = self._pixel(self.corner, tuple(p * three + i for p, three, i in each))
                    pixels[k.size(sizes.flatten((*line, last), sides))] = address
            k.run(_input_function(k.isa, form, ragged), pixels, self.channels, floats + nth * self.channels, plane)
        for factors in self.factors:
            with k.loop(0, form.points) as point:
                rounding = narrowing.row_function(self.microkernel, self.depth, weighted=True)
                k.run(rounding, row + point * self.in_plane, floats + point * plane, k.pointer(factors))
        along = zip(self.work.out.shape[2:], self.corner, self.window.dilations, strict=True)
        existing = [k.size(sizes.ceildiv(n - first, gap)) for n, first, gap in list(along)[-form.axes :]]
        guard, weights = guard_function(k.isa, form.tile, form.axes, ragged), k.pointer(self.weighing)
        k.run(guard, every_pixel, count, self.channels, weights, *[k.f.constant(1), *existing][-2:], self.fit + slot)

    def _run_plainly(self, pixel: Shape, position: Shape, first_column: Register, width: int, results: Pointer) -> None:
        k, height, count = self.k, self.microkernel.rows, math.prod(self.tile)
        tap, taps = loop_variables(self.window.kernel, "tap"), cast(int, sizes.product(self.window.kernel))
        starts, panel = k.scratch(taps * height, WORD), k.pointer(self.plain) + first_column * (taps * self.channels)
        with k.loop(0, count, height) as top:
            rows = (top * -1 + count).at_most(height)
            with k.loop(0, rows) as r, k.loops(tap):
                k.bind_all(pixel, top + r)
                starts[k.size(sizes.flatten(tap, self.window.kernel) * height) + r] = self._pixel(position, tap)
            with k.loop(0, self.channels, self.pass_channels) as done:
                steps = (done * -1 + self.channels).at_most(self.pass_channels)
                tile = Tile(Microkernel(k.isa), starts, steps, panel + done * (taps * width), width, taps, shift=done)
                tile.into(k, rows, results + top * k.isa.panel_width, k.isa.panel_width, resume=done)

    def _multiply(self, slots: Register, panel: Register, width: int) -> None:
        k, height, depth, points = self.k, self.microkernel.rows, self.lanes, self.form.points
        weights = k.pointer(self.packed) + panel * (points * depth * self.panels.width)
        stretch = depth if self.form.narrow_for else -(-depth // -(-depth // LONGEST_SUM))
        # Between them, a block's tiles must ask for all lines of the next panel, however few tiles there are.
        lines = 1 if k.target.typical(sizes.product(self.grid)) > height * (width * LANE // CACHE_LINE - 1) else 2
        with k.loop(0, points) as point, k.loop(0, depth, stretch) as done:
            b, steps = weights + (point * depth + done) * width, (done * -1 + depth).at_most(stretch)
            stream = partial(share_of_next, b + steps * width, steps, width, lines=lines)
            self._add(
                slots, point, Tile(self.microkernel, self.starts, steps, b, width, shift=done, streamed=lines), stream
            )

    def _add(
        self, slots: Register, point: Register, tile: Tile, stream: Callable[[Register, Register], Stream]
    ) -> None:
        """One pass of a point, for the whole block. `stream` is given a tile's number and how many there are."""
        k, height = self.k, self.microkernel.rows
        with k.loop(0, slots, height) as r:
            first = self.inputs + (point * self.in_plane + r * self.length)
            point_at_rows(self.microkernel, self.starts, first, self.length)
            out = self.products + (point * self.out_plane + r * self.panels.width)
            own = replace(tile, stream=stream(r // height, (slots + (height - 1)) // height))
            own.into(k, (slots - r).at_most(height), out, self.panels.width, resume=tile.shift)

    def _finish(self, slot: Register, first_column: Register, width: int, columns: Register | int) -> None:
        k, results = self.k, self.k.f.local(FLOAT32, math.prod(self.tile) * self.k.isa.panel_width)
        pixel, column = loop_variables(self.tile, "pixel"), sizes.index("column", self.panels.columns)
        position = tuple(c + i * gap for c, i, gap in zip(self.corner, pixel, self.window.dilations, strict=True))
        store = self.work.store(self.place[0], column, *position)
        exists = sizes.all_of(*map(sizes.less, position, self.work.out.shape[2:]))
        with k.loops(pixel):
            k.bind(column, first_column)
            for buffer, offset in streams_of(store, column):
                for line in range(0, width, CACHE_LINE // buffer.dtype.itemsize):
                    (k.pointer(buffer) + k.size(offset) + line).prefetch()
        products = self.products + slot * self.panels.width
        k.run(_output_function(k.isa, self.form), products, self.out_plane, width, results)
        with k.when(self.fit[slot].equals(0)):
            self._run_plainly(pixel, position, first_column, width, results)
        with k.loops(pixel), k.when(k.holds(exists)):
            sums = results + k.size(sizes.flatten(pixel, self.tile) * k.isa.panel_width)
            finish_row(k, store, column, first_column, columns, sums)
