"""Winograd's F(2,3) and F(4,3): a 3x3 convolution in 4 or 2.25 multiplications an output, where direct takes 9.

A task transforms a block of input tiles, multiplies each of their points by that point's weights, and transforms
back, all in its own cache.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import cast

import numpy as np

from tensmith.backends.cpu.abi import Code, Target, threads
from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.isa import InstructionSet
from tensmith.backends.cpu.language import WORD, Function, Register
from tensmith.backends.cpu.product import FETCH_COST, finish_row, padding_row, row_or_padding, streams_of
from tensmith.backends.cpu.tile import CACHE_LINE, Panels, Tile, point_at_rows
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32, Array
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.tensor import loop_variables
from tensmith.ops.window import Window
from tensmith.schedule.storage import Buffer, View
from tensmith.schedule.work import Tuned

# Outputs along each side of a tile. 1 stands for direct convolution.
TILES = (1, 2, 4)
Line = Sequence[Register]


def _input_2(d: Line) -> Line:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _output_2(m: Line) -> Line:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


def _input_4(d: Line) -> Line:
    even, odd = d[2].fma(-4, d[4]), d[1].fma(-4, d[3])
    far_even, far_odd = d[4] - d[2], d[3] - d[1]
    first, last = (d[0] - d[2]).fma(4, far_even), far_odd.fma(-4, d[5] - d[3])
    return [first, even + odd, even - odd, far_odd.fma(2, far_even), far_odd.fma(-2, far_even), last]


def _output_4(m: Line) -> Line:
    near_sum, near_gap, far_sum, far_gap = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + near_sum + far_sum,
        far_gap.fma(2, near_gap),
        far_sum.fma(4, near_sum),
        far_gap.fma(8, near_gap) + m[5],
    ]


# Interpolation at 0, ±1 and infinity; and at 0, ±1, ±2 and infinity.
_TRANSFORMS = {2: (_input_2, _output_2), 4: (_input_4, _output_4)}
_WEIGHT_TRANSFORMS = {
    2: np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
    4: np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
}


def applies(window: Window) -> bool:
    return (window.kernel, window.strides, window.dilations) == ((3, 3), (1, 1), (1, 1))


def cost(tile: int, out: Shape, weights: Shape, target: Target) -> Size:
    """In multiply-adds of the register tile. `weights` is the shape of one filter."""
    (batch, filters, *extents), (channels, *kernel) = out, weights
    points = sizes.product(kernel) if tile == 1 else (tile + 2) ** 2
    tiles = batch * sizes.product(sizes.ceildiv(extent, tile) for extent in extents)
    padded = sizes.round_up(filters, target.isa.lanes)
    # Transforming one point of one channel, on its way in or out.
    transform = 0 if tile == 1 else 10
    return points * (sizes.maximum(tiles, FETCH_COST) * channels * padded + tiles * transform * (channels + padded))


def _both_ways(transform: Callable[[Line], Line], element: Callable[[int, int], Register], side: int) -> list[Line]:
    columns = [transform([element(i, j) for i in range(side)]) for j in range(side)]
    return [transform([column[i] for column in columns]) for i in range(len(columns[0]))]


@cache
def _input_function(isa: InstructionSet, tile: int, ragged: bool) -> tuple[str, str]:
    f, side = Function(4), tile + 2
    pixels, channels, out, plane = f.parameters
    with f.loop(0, channels, isa.lanes) as c:
        mask = f.first_lanes(channels - c, isa.lanes) if ragged else None

        def element(i: int, j: int) -> Register:
            return (pixels.pointer(WORD)[i * side + j].pointer(FLOAT32) + c).load(isa.lanes, mask)

        for point, value in enumerate(v for line in _both_ways(_TRANSFORMS[tile][0], element, side) for v in line):
            (out.pointer(FLOAT32) + c + plane * point).store(value)
    name = f"winograd_in_{isa.name}_{tile}_{int(ragged)}"
    return name, f.text(name)


@cache
def _output_function(isa: InstructionSet, tile: int) -> tuple[str, str]:
    f, side = Function(4), tile + 2
    products, plane, width, out = f.parameters
    with f.loop(0, width, isa.lanes) as c:

        def element(i: int, j: int) -> Register:
            return (products.pointer(FLOAT32) + c + plane * (i * side + j)).load(isa.lanes)

        for pixel, value in enumerate(v for line in _both_ways(_TRANSFORMS[tile][1], element, side) for v in line):
            (out.pointer(FLOAT32) + c + pixel * isa.panel_width).store(value)
    name = f"winograd_out_{isa.name}_{tile}"
    return name, f.text(name)


def _transformed_weights(weights: Array, tile: int, panels: Panels) -> Buffer:
    filters, channels = weights.shape[:2]
    both_axes = np.kron(_WEIGHT_TRANSFORMS[tile], _WEIGHT_TRANSFORMS[tile]).astype(FLOAT32)

    def contents() -> Array:
        taps = weights.reshape(filters, channels, 9).T.reshape(9, -1)
        # einsum, because a BLAS call would leave its threads spinning while the model first runs.
        return panels.pack(np.einsum("pt,tw->pw", both_axes, taps).reshape(-1, filters))

    return Buffer(FLOAT32, (len(both_axes) * channels * panels.padded,), contents)


def kernel(work: Tuned, x: View, weights: Array, window: Window, tile: int, target: Target) -> Code:
    k, isa, side = Emitter(target), target.isa, tile + 2
    (filters, channels), points, height = weights.shape[:2], side * side, isa.tile_rows
    panels = Panels.of(filters, isa)
    packed, zeros = _transformed_weights(weights, tile, panels), padding_row(channels)
    grid = (work.out.shape[0], *(sizes.ceildiv(extent, tile) for extent in work.out.shape[2:]))
    total = sizes.product(grid)
    row_tiles = sizes.ceildiv(total, height)
    # Weights that stay in cache leave little room for a block. Others need a long block to hide their fetching.
    most = 2 if cast(int, packed.bytes) < 0.6 * isa.cache else 6
    blocks = sizes.ceildiv(row_tiles, most)
    blocks = sizes.minimum(sizes.round_up(blocks, sizes.ceildiv(threads, panels.count)), row_tiles)

    # A line of slack keeps the planes of the points out of each other's cache sets.
    row_length, slack = cast(int, sizes.round_up(channels, isa.lanes)), CACHE_LINE // FLOAT32.itemsize
    in_plane, out_plane = (most * height * length + slack for length in (row_length, panels.width))
    inputs, products = k.scratch(points * in_plane), k.scratch(points * out_plane)
    pixels, starts, results = (
        k.f.local(WORD, points),
        k.f.local(WORD, height),
        k.f.local(FLOAT32, tile * tile * isa.panel_width),
    )

    n, down, across = place = loop_variables(grid)
    block, panel = k.task // k.size(panels.count), k.task % k.size(panels.count)
    first, end = (((block + b) * k.size(row_tiles) // k.size(blocks) * height).at_most(k.size(total)) for b in (0, 1))
    transformed_already = (k.previous_task >= 0) & (k.previous_task // k.size(panels.count)).equals(block)
    with k.when(~transformed_already), k.loop(first, end) as t:
        k.bind_all(place, t)
        i = sizes.index("row", side)
        with k.loop(0, side, variable=i) as row:
            for j in range(side):
                source = window.source((down * tile, across * tile), (i, j))
                real = window.covers(source, x.shape[2:], overhang=True)
                pixels[row * side + j] = row_or_padding(k, x.buffer, x.offset((n, 0, *source)), real, zeros)
        transform = _input_function(isa, tile, channels % isa.lanes != 0)
        k.run(transform, pixels, channels, inputs + (t - first) * row_length, in_plane)

    def run(width: int, columns: Register | int) -> None:
        passes = (end - first + (height - 1)) // height
        share = ((passes + (width * FLOAT32.itemsize - 1)) // passes).at_most(CACHE_LINE)
        with k.loop(0, points) as point, k.loop(0, end - first, height) as r:
            b = k.pointer(packed) + (panel * (points * channels * panels.width) + point * (channels * width))
            Tile(
                point_at_rows(k, starts, inputs + (point * in_plane + r * row_length), row_length),
                channels,
                b,
                width,
                stream=(b + channels * width + r // height * share * channels // FLOAT32.itemsize, share),
            ).into(
                k, (end - first - r).at_most(height), products + (point * out_plane + r * panels.width), panels.width
            )
        i, j, column = sizes.index("row", tile), sizes.index("pixel", tile), sizes.index("column", filters)
        store = work.store(n, column, down * tile + i, across * tile + j)
        with k.loop(first, end) as t:
            k.bind_all(place, t)
            rows, count = (
                k.size(sizes.minimum(e - p * tile, tile)) for e, p in zip(work.out.shape[2:], place[1:], strict=True)
            )
            with k.loop(0, rows, variable=i), k.loop(0, count, variable=j):
                k.bind(column, panel * panels.width)
                for buffer, offset in streams_of(store, column):
                    for line in range(0, width, CACHE_LINE // buffer.dtype.itemsize):
                        (k.pointer(buffer) + k.size(offset) + line).prefetch()
            k.run(_output_function(isa, tile), products + (t - first) * panels.width, out_plane, width, results)
            with k.loop(0, rows, variable=i), k.loop(0, count, variable=j):
                finish_row(
                    k, store, column, panel * panels.width, columns, results + k.size((i * tile + j) * isa.panel_width)
                )

    panels.each_kind(k, panel, run)
    return k.finish(blocks * panels.count, f"Winograd F({tile},3)")
