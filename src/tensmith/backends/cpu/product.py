"""Drives the register tile over a whole product. MatMul and direct convolution differ only in how rows are found."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from tensmith.backends.cpu.abi import Code, Target, threads
from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.language import WORD, Pointer, Register
from tensmith.backends.cpu.tile import CACHE_LINE, Panels, multiply_tile, widest_for
from tensmith.backends.nests import atom_of, loads_under
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32, Array
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.tensor import loop_variables
from tensmith.schedule.storage import Buffer, Store

# Multiply-adds in the smallest task worth handing to another core: about two microseconds.
TASK_WORK = 1 << 17
# Enough tasks for a thread that finishes early to take some over from one that was held up.
TASKS_PER_THREAD = 8


@dataclass(frozen=True)
class Product:
    """For each position of `stack` and of `rows`: the sum over `taps` and `depth` of a row times a matrix."""

    stack: Shape
    rows: Shape
    taps: Shape
    depth: Size
    panels: Panels
    a: Buffer
    row_start: Callable[[Shape, Shape, Shape], tuple[Size, Size]]  # Offset in `a`, and whether it is real or padding.
    b: Buffer
    b_start: Callable[[Shape], Size]
    store: Callable[[Shape, Shape, Size], Store]


def depth_block(taps: Size, depth: Size, panels: Panels, target: Target) -> Size:
    """The steps of each tap in one pass. The panel in use and the next, being fetched, share half of the cache."""
    most = sizes.maximum(target.isa.cache // (4 * FLOAT32.itemsize * panels.width) // taps, 1)
    return sizes.maximum(sizes.ceildiv(depth, sizes.maximum(sizes.ceildiv(depth, most), 1)), 1)


def packed_weights(
    stack: Shape, taps: int, depth: int, panels: Panels, target: Target, weights: Callable[[], Array]
) -> Buffer:
    """`weights` gives (..., taps, depth, columns). They are stored in the order in which the passes read them."""
    block = depth_block(taps, depth, panels, target)
    assert isinstance(block, int)

    def contents() -> Array:
        matrix = weights()
        shape = (*matrix.shape[:-3], taps * depth, matrix.shape[-1])
        if taps == 1 or block >= depth:
            return panels.pack(matrix.reshape(shape))
        passes = [matrix[..., d : d + block, :].reshape(*shape[:-2], -1, shape[-1]) for d in range(0, depth, block)]
        return panels.pack(np.concatenate(passes, -2))

    return Buffer(FLOAT32, (*stack, taps * depth * panels.padded), contents)


def zero_row(length: Size) -> Buffer:
    """What a window reads in the padding."""
    assert isinstance(length, int)
    return Buffer(FLOAT32, (length,), lambda: np.zeros(length, FLOAT32))


def row_or_zeros(k: Emitter, source: Buffer, offset: Size, real: Size, zeros: Buffer | None) -> Register:
    address = (k.pointer(source) + k.size(offset)).address
    return address if zeros is None or real == 1 else k.holds(real).choose(address, k.pointer(zeros).address)


def prefetch_epilogue(k: Emitter, store: Store, column: Size, first: Register, width: int) -> None:
    """Asks for one row's residual and destination, so that they arrive while the tile is being computed."""
    atom = sizes.as_atom(column)
    streams = [(store.buffer, store.offset, True)]
    streams += [(e.label, e.indices[0], False) for e in loads_under(store.value) if e.label.contents is None]
    with k.scope():
        k.bind(column, first)
        for buffer, offset, write in streams:
            if atom and sizes.coefficient(offset, atom) == 1 and all(v.op != "data" for v in sizes.variables(offset)):
                row = k.pointer(buffer) + k.size(offset)
                for place in range(0, width, CACHE_LINE // buffer.dtype.itemsize):
                    (row + place).prefetch(write=write)


def finish_row(k: Emitter, store: Store, column: Size, first: Register, columns: Register | int, sums: Pointer) -> None:
    """Applies the epilogue to one row of sums, which is still in the nearest cache, and stores it."""

    def finish(offset: Register) -> None:
        k.bind_computed((sums + offset).load(k.lanes.count))
        k.store(store)

    k.hoist([store.value])
    k.vector_loop(column, first, columns, widest_for(k, columns), finish)


def product_kernel(p: Product, target: Target, detail: str = "") -> Code:
    """A task is a block of row tiles against a group of panels."""
    k, isa, panels = Emitter(target), target.isa, p.panels
    height, taps, rows = isa.tile_rows, sizes.product(p.taps), sizes.product(p.rows)
    tiles, steps, block = sizes.ceildiv(rows, height), taps * p.depth, depth_block(taps, p.depth, panels, target)
    if p.b.contents is None and taps != 1:
        block = p.depth
    one_pass = block == sizes.maximum(p.depth, 1)
    # Shallow panels go in groups: a tile then writes long runs of each row, and reads its input once.
    group = (
        sizes.clamp(isa.cache // 8 // (FLOAT32.itemsize * panels.width * sizes.maximum(steps, 1)), 1, 8)
        if one_pass
        else 1
    )
    groups = sizes.ceildiv(panels.count, group)
    others = sizes.maximum(sizes.product(p.stack) * groups, 1)
    worthwhile = rows * steps * sizes.minimum(panels.padded, group * panels.width) // TASK_WORK
    wanted = sizes.minimum(sizes.ceildiv(TASKS_PER_THREAD * threads, others), sizes.minimum(worthwhile, tiles // 4))
    blocks = sizes.maximum(sizes.ceildiv(tiles, target.tile_block), wanted)

    stack, tap = loop_variables(p.stack, "stack"), loop_variables(p.taps, "tap")
    row, column = sizes.index("row", rows), sizes.index("column", panels.columns)
    position = sizes.unflatten(row, p.rows)
    store = p.store(stack, position, column)
    offset, real = p.row_start(stack, position, tap)
    zeros = None if real == 1 else zero_row(p.depth)

    which_block, which_group = sizes.index("block", blocks), sizes.index("group", groups)
    k.bind_all([*stack, which_block, which_group], k.task)
    first_tile, end_tile = (k.size((which_block + n) * tiles) // k.size(blocks) for n in (0, 1))
    first_panel = k.size(which_group * group)
    end_panel = (first_panel + k.size(group)).at_most(k.size(panels.count))
    starts = k.scratch(target.tile_block * taps * height, WORD)
    sums = k.scratch((1 if one_pass else target.tile_block) * height * panels.width)

    def tile_rows(tile: Register) -> Register:
        return (k.size(rows) - tile * height).at_most(height)

    def starts_of(tile: Register) -> Pointer:
        return starts + (tile - first_tile) * k.size(taps * height)

    same_rows = (k.previous_task >= 0) & (k.previous_task // k.size(groups)).equals(k.task // k.size(groups))
    with k.when(~same_rows), k.loop(first_tile, end_tile) as tile, k.loop(0, tile_rows(tile)) as r, ExitStack() as nest:
        k.bind(row, tile * height + r)
        for variable in (v for v in tap if not isinstance(v, int)):
            nest.enter_context(k.loop(0, k.size(atom_of(variable).args[0]), variable=variable))
        starts_of(tile)[k.size(sizes.flatten(tap, p.taps) * height) + r] = row_or_zeros(k, p.a, offset, real, zeros)

    weights = k.pointer(p.b) + k.size(p.b_start(stack))
    # Each tile of the block fetches its share of the weights that the next pass will need.
    share = (k.f.constant(panels.width * FLOAT32.itemsize) + (end_tile - first_tile) - 1) // (end_tile - first_tile)
    share = share.at_most(CACHE_LINE)
    with k.loop(0, k.size(sizes.maximum(p.depth, 1)), k.size(block)) as done:
        depth = (k.size(p.depth) - done).at_most(k.size(block))
        last_pass = done + depth >= k.size(p.depth)
        with k.loop(first_tile, end_tile) as tile, k.loop(first_panel, end_panel) as panel:
            out = sums if one_pass else sums + (tile - first_tile) * (height * panels.width)
            count, first_column = tile_rows(tile), panel * panels.width

            def run(width: int, columns: Register | int) -> None:
                with k.when(last_pass), k.loop(0, count) as r:
                    k.bind(row, tile * height + r)
                    prefetch_epilogue(k, store, column, first_column, width)
                b = weights + (first_column * k.size(steps) + done * k.size(taps * width))
                ahead = (
                    b + depth * k.size(taps * group * width) + (tile - first_tile) * depth * k.size(taps) * share // 4
                )
                multiply_tile(
                    k, rows=count, starts=starts_of(tile), taps=k.size(taps), shift=done, depth=depth, panel=b,
                    width=width, out=out, out_stride=panels.width, resume=done, prefetch=(ahead, share),
                )  # fmt: skip
                with k.when(last_pass), k.loop(0, count) as r:
                    k.bind(row, tile * height + r)
                    finish_row(k, store, column, first_column, columns, out + r * panels.width)

            panels.each_kind(k, panel, run)
    return k.finish(sizes.product(p.stack) * blocks * groups, detail)
