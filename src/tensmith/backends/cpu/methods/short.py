"""Integer products with 16-bit sums, which `short_sums.py` explains. Here are their price, weights and tasks."""

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from tensmith.backends.cpu.abi import CACHE_LINE, TASK_WORK, TASKS_PER_THREAD, Code, Target, threads
from tensmith.backends.cpu.driver import LARGEST_GROUP, MOST_TILES, OWN_TILES
from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.epilogue import finish_row
from tensmith.backends.cpu.isa import InstructionSet
from tensmith.backends.cpu.language import Pointer, Register
from tensmith.backends.cpu.methods.layer import Layer
from tensmith.backends.cpu.methods.method import Method
from tensmith.backends.cpu.panels import LANE, Panels
from tensmith.backends.cpu.product import Product, padding_row, row_or_padding
from tensmith.backends.cpu.short_sums import CHUNK, CHUNK_BYTES, LIFT, Prepared, limits_and_mean, multiplying, preparing
from tensmith.graph import sizes
from tensmith.graph.dtypes import INT8, INT32, UINT8, Array
from tensmith.graph.sizes import Size
from tensmith.ops.tensor import loop_variables
from tensmith.runtime.system import host_architecture
from tensmith.schedule.storage import Buffer
from tensmith.schedule.weights import Weight

# Its time as a share of the plain tile's, and of that tile's on weights that cannot saturate.
PERCENT, PERCENT_OF_PAIRS = 45, 72
# Preparing a byte of a row takes as long as this many multiply-adds, and starting a sum as long as this many.
PREPARING, STARTING = 9, 8
# Up to this standard deviation of the weights, most chunks pass. One that fails is slower than the step "pairs".
SMALL_WEIGHTS = 20
# With fewer tiles in a block, fetching the weights would show.
FEWEST_TILES = 6


def _panels(columns: Size, isa: InstructionSet) -> Panels:
    return Panels(columns, isa.panel_width, isa.panel_width)


def _lifted(matrices: Array, panels: Panels) -> Iterator[Array]:
    depth = matrices.shape[1] * matrices.shape[2]
    steps = -(-depth // CHUNK_BYTES) * CHUNK

    def columns_of(some: slice) -> Array:
        stored = np.ascontiguousarray(matrix[..., some]).reshape(depth, -1).view(UINT8)
        words = np.zeros((steps, stored.shape[1], LANE), UINT8)
        for byte in range(LANE):
            words[: depth // LANE, :, byte] = stored[byte::LANE]
        return (words ^ LIFT).view(INT32)[..., 0]

    for matrix in matrices:  # noqa: B007  (`columns_of` reads it)
        yield from panels.pack(steps, columns_of)


def _column_totals(matrices: Array, padded: int) -> Iterator[Array]:
    yield np.pad(matrices.sum((1, 2), dtype=INT32), [(0, 0), (0, padded - matrices.shape[-1])])


class ShortSums(Method):
    name = "short sums"

    def declines(self, layer: Layer, isa: InstructionSet) -> str | None:
        if layer.dtype != INT8:
            return "its weights are not integers"
        if isa.byte_step != "words":
            return "this processor sums bytes in another way"
        if isa.architecture != host_architecture():
            return "LLVM can read the assembly of its host alone"
        if layer.is_depthwise(isa):
            return "it is a convolution in narrow groups"
        if layer.microkernel(isa).name == "pairs" and layer.known.sample.std() > SMALL_WEIGHTS:
            return "its weights cannot saturate the usual step, and are too large to be sure of a gain"
        return None

    def cost(self, layer: Layer, isa: InstructionSet) -> Size:
        depth, columns = sizes.round_up(layer.depth, CHUNK_BYTES), _panels(layer.columns, isa).padded
        percent = PERCENT_OF_PAIRS if layer.microkernel(isa).name == "pairs" else PERCENT
        each_row = PREPARING * (depth + 4 * CHUNK_BYTES) + STARTING * columns
        # Rows count as they do in the plain tile, so that one of the two wins at every batch and is the only one kept.
        return layer.groups * sizes.maximum(layer.rows, isa.fetch_cost) * (depth * columns * percent // 100 + each_row)

    def weights(self, layer: Layer, isa: InstructionSet) -> tuple[Buffer, ...]:
        panels, chunks, count = _panels(layer.columns, isa), sizes.ceildiv(layer.depth, CHUNK_BYTES), layer.groups
        return (
            Buffer(INT32, (count, chunks * CHUNK * panels.padded), Weight(layer.known, _lifted, (panels,))),
            Buffer(INT32, (count, panels.padded), Weight(layer.known, _column_totals, (panels.padded,))),
            Buffer(INT32, (count, chunks + 1), Weight(layer.known, limits_and_mean)),
        )

    def generate(self, product: Product, weights: Sequence[Buffer], target: Target) -> Code:
        """A task is a block of rows against a group of panels."""
        k, p, isa, height = Emitter(target), product, target.isa, target.isa.tile_rows
        depth, columns, pieces = cast(tuple[int, int, int], (p.layer.depth, p.layer.columns, p.layer.pieces))
        chunks, padded = -(-depth // CHUNK_BYTES), cast(int, _panels(columns, isa).padded)
        line, piece, length = chunks * CHUNK_BYTES, depth // pieces, Prepared.length(isa, chunks)
        rows = sizes.product(p.rows)
        tiles = sizes.ceildiv(rows, height)
        most_tiles = min(max(isa.cache // 2 // (line * (height + 1)), FEWEST_TILES), MOST_TILES)
        # A group of panels shares the nearest cache with a tile. Equal groups need only one epilogue.
        fitting = min(max(isa.cache // 10 // (line * isa.panel_width), 1), LARGEST_GROUP)
        span = next(n * isa.panel_width for n in range(fitting, 0, -1) if padded % (n * isa.panel_width) == 0)
        groups = padded // span
        wanted = sizes.minimum(
            sizes.ceildiv(TASKS_PER_THREAD * threads, sizes.maximum(sizes.product(p.stack) * groups, 1)),
            sizes.minimum(rows * (line * span) // (4 * TASK_WORK), tiles // OWN_TILES),
        )
        fewest = sizes.maximum(sizes.ceildiv(tiles, most_tiles), wanted)
        blocks = sizes.maximum(fewest, sizes.minimum(sizes.round_up(fewest, threads), tiles // OWN_TILES))

        stack, tap = loop_variables(p.stack, "stack"), loop_variables(p.taps, "tap")
        block, group = sizes.index("block", blocks), sizes.index("group", groups)
        row, column = sizes.index("row", rows), sizes.index("column", columns)
        k.bind_all([*stack, block, group], k.task)
        first, end = ((k.size((block + n) * tiles) // k.size(blocks) * height).at_most(k.size(rows)) for n in (0, 1))
        packed, totals, limits = (k.pointer(w) + k.size(p.matrix(stack) * w.shape[1]) for w in weights)
        lines, sums = k.scratch(height * line, UINT8), k.scratch(height * span)
        prepared = k.scratch(sizes.minimum(tiles, most_tiles) * length, INT32)
        offset, real = p.row_start(stack, sizes.unflatten(row, p.rows), tap)
        padding = None if real == 1 else padding_row(piece, UINT8, p.fill)

        def each_tile() -> Iterator[tuple[Register, Register, Pointer]]:
            with k.loop(first, end, height) as top:
                yield top, (end - top).at_most(height), prepared + (top - first) // height * length

        with k.when(k.opens_run(groups)):
            for top, count, tile in each_tile():
                with k.loop(0, count) as r:
                    k.bind(row, top + r)
                    (lines + (r * line + (line - CHUNK_BYTES))).store(k.f.constant(0, UINT8, CHUNK_BYTES))
                    with k.loops(tap):
                        source = row_or_padding(k, p.x.buffer, offset, real, padding).pointer(UINT8)
                        _copy(k, source, lines + (r * line + k.size(sizes.flatten(tap, p.taps) * piece)), piece)
                k.run(preparing(isa), tile, lines, count, depth, limits)

        left, store = k.size(group * span), p.store(stack, sizes.unflatten(row, p.rows), column)
        panels, turns = packed + left * (chunks * CHUNK), chunks * span // isa.panel_width
        # The tiles share the fetching of the next group's weights.
        chunk_lines = CHUNK_BYTES * isa.panel_width // CACHE_LINE
        share = k.f.constant(chunk_lines - 1) // ((end - first + (height - 1)) // height).at_least(1) + 1
        heights = range(1, height + 1) if not isinstance(rows, int) else {min(rows, height), rows % height} - {0}
        for top, count, tile in each_tile():
            stream = panels + span * chunks * CHUNK + (top - first) // height * share * (turns * CACHE_LINE // LANE)
            fetched = (stream.address < (panels + 2 * span * chunks * CHUNK).address).choose(share, 0)
            for n in heights:
                with k.when(count.equals(n)):
                    k.run(multiplying(isa, n), tile, chunks, panels, span, totals + left, sums, span, stream, fetched)
            with k.loop(0, count) as r:
                k.bind(row, top + r)
                used = span if columns == padded else (k.f.constant(columns) - left).at_most(span)
                finish_row(k, store, column, left, used, sums + r * span)
        return k.finish(sizes.product(p.stack) * blocks * groups)


def _copy(k: Emitter, source: Pointer, destination: Pointer, count: int) -> None:
    """In the longest runs that fit. The last may overlap the one before it."""
    run = min(1 << count.bit_length() - 1, CHUNK_BYTES)
    with k.loop(0, count - run, run) as at:
        (destination + at).store((source + at).load(run))
    (destination + (count - run)).store((source + (count - run)).load(run))
