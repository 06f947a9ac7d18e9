"""Drives the register tile over a whole product. MatMul and direct convolution differ only in how rows are found."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from tensmith.backends.cpu.abi import Code, Target, threads
from tensmith.backends.cpu.emitter import Emitter, Lanes
from tensmith.backends.cpu.language import WORD, Pointer, Register
from tensmith.backends.cpu.multiply import ACTIVATION_OFFSETS, as_words, step_for
from tensmith.backends.cpu.tile import CACHE_LINE, WISHES, Panels, Tile, widest_for
from tensmith.backends.nests import loads_under
from tensmith.graph import expr, sizes
from tensmith.graph.dtypes import FLOAT32, INT32, Array, DType
from tensmith.graph.expr import Expr
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.tensor import loop_variables
from tensmith.schedule.storage import Buffer, Store, whole

# Multiply-adds in the smallest task worth handing to another core: about two microseconds.
TASK_WORK = 1 << 17
# Enough tasks for a thread that finishes early to take some over from one that was held up.
TASKS_PER_THREAD = 8
# Fetching a weight from memory takes as long as this many multiply-adds with it, and overlaps with them.
FETCH_COST = 14
# Bytes in a lane, whether it holds a float or four int8 weights.
LANE = 4
# Tiles that a thread needs, to hide fetching all of the weights for itself.
OWN_ROWS = 4
# Up to this many steps, and this many operations after them, a tile's epilogue is worth running in registers.
SHALLOW, SIMPLE_EPILOGUE = 128, 16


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


def _pass_depth(taps: Size, depth: Size, panels: Panels, budget: int) -> Size:
    """The steps of each tap in one pass, for a panel that must fit in `budget` bytes."""
    most = sizes.maximum(budget // (LANE * panels.width) // taps, 1)
    return sizes.maximum(sizes.ceildiv(depth, sizes.maximum(sizes.ceildiv(depth, most), 1)), 1)


def _panel_budget(target: Target) -> int:
    """The panel in use and the next, being fetched, share half of the cache."""
    return target.isa.cache // 4


def with_weights(p: Product, matrices: Array, which: Callable[[Shape], Shape], target: Target) -> Product:
    """`matrices` is (..., taps, depth, columns). They are stored in the order in which the passes read them."""
    *stack, taps, depth, columns = matrices.shape
    depth, step = depth * matrices.itemsize // LANE, step_for(matrices, -2, target.isa)
    block = cast(int, _pass_depth(taps, depth, p.panels, _panel_budget(target)))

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


def padding_row(length: Size, dtype: DType = FLOAT32, fill: int = 0) -> Buffer:
    """What a window reads in the padding."""
    assert isinstance(length, int)
    return Buffer(dtype, (length,), lambda: np.full(length, fill, dtype))


def row_or_padding(k: Emitter, source: Buffer, offset: Size, real: Size, padding: Buffer | None) -> Register:
    address = (k.pointer(source) + k.size(offset)).address
    return address if padding is None or real == 1 else k.holds(real).choose(address, k.pointer(padding).address)


def streams_of(store: Store, column: Size) -> list[tuple[Buffer, Size]]:
    """The activations that an epilogue reads or writes along a row. They are worth fetching ahead."""
    atom, loads = sizes.as_atom(column), loads_under(store.value)
    touched = [*((e.label, e.indices[0]) for e in loads if e.label.contents is None), (store.buffer, store.offset)]
    along = [(buffer, offset) for buffer, offset in touched if atom and sizes.coefficient(offset, atom) == 1]
    return [(buffer, offset) for buffer, offset in along if all(v.op != "data" for v in sizes.variables(offset))][-2:]


def wish_for(k: Emitter, store: Store, column: Size, width: int, wishes: Pointer, row: Register) -> None:
    """Lists the cache lines that the epilogue will touch in one row of a tile."""
    place, height = 0, k.isa.tile_rows
    for buffer, offset in streams_of(store, column):
        lines = min(-(-width * buffer.dtype.itemsize // CACHE_LINE), WISHES // (2 * height))
        first = (k.pointer(buffer) + k.size(offset)).address
        (wishes + (row * lines + place)).store(first + k.f.counting(lines) * CACHE_LINE)
        place += height * lines


def finish_row(k: Emitter, store: Store, column: Size, first: Register, columns: Register | int, sums: Pointer) -> None:
    """Applies the epilogue to one row of sums, which is still in the nearest cache, and stores it."""

    def finish(offset: Register) -> None:
        k.bind_computed((sums + offset).load(k.lanes.count))
        k.store(store)

    k.hoist([store.value])
    k.vector_loop(column, first, columns, widest_for(k, columns), finish)


class _Driver:
    """A task is a block of row tiles against a group of panels."""

    def __init__(self, p: Product, target: Target) -> None:
        self.p, self.k, self.height = p, Emitter(target), target.isa.tile_rows
        k, panels = self.k, p.panels
        self.taps, self.rows = sizes.product(p.taps), sizes.product(p.rows)
        self.tiles, self.steps = sizes.ceildiv(self.rows, self.height), self.taps * p.depth
        self.block = _pass_depth(self.taps, p.depth, panels, _panel_budget(target))
        self.one_pass = self.block == sizes.maximum(p.depth, 1)
        # Shallow panels go in groups: a tile then writes long runs of each row, and reads its input once.
        fitting = target.isa.cache // 8 // (LANE * panels.width * sizes.maximum(self.steps, 1))
        self.group = sizes.clamp(fitting, 1, 8) if self.one_pass and p.packed else 1
        self.groups = sizes.ceildiv(panels.count, self.group)
        others = sizes.maximum(sizes.product(p.stack) * self.groups, 1)
        worthwhile = self.rows * self.steps * sizes.minimum(panels.padded, self.group * panels.width) // TASK_WORK
        wanted = sizes.minimum(
            sizes.ceildiv(TASKS_PER_THREAD * threads, others), sizes.minimum(worthwhile, self.tiles // 4)
        )
        fewest = sizes.maximum(sizes.ceildiv(self.tiles, target.tile_block), wanted)
        # A thread that has the same rows in every layer finds its input in its own cache.
        self.blocks = sizes.maximum(fewest, sizes.minimum(sizes.round_up(fewest, threads), self.tiles // OWN_ROWS))
        self.tasks = sizes.product(p.stack) * self.blocks * self.groups

        self.stack = loop_variables(p.stack, "stack")
        self.row, self.column = sizes.index("row", self.rows), sizes.index("column", panels.columns)
        block, group = sizes.index("block", self.blocks), sizes.index("group", self.groups)
        k.bind_all([*self.stack, block, group], k.task)
        self.first_tile, self.end_tile = (k.size((block + n) * self.tiles) // k.size(self.blocks) for n in (0, 1))
        self.first_panel = k.size(group * self.group)
        self.starts = k.scratch(target.tile_block * self.taps * self.height, WORD)
        self.sums = k.scratch((1 if self.one_pass else target.tile_block) * self.height * panels.width)
        self.store = p.store(self.stack, sizes.unflatten(self.row, p.rows), self.column)
        self.wishes = k.f.local(WORD, WISHES)
        self.own_panel = k.scratch(0 if p.packed else self.taps * self.block * panels.width)

    def _rows_of(self, tile: Register) -> Register:
        return (self.k.size(self.rows) - tile * self.height).at_most(self.height)

    def _starts_of(self, tile: Register) -> Pointer:
        return self.starts + (tile - self.first_tile) * self.k.size(self.taps * self.height)

    def find_rows(self) -> None:
        """Notes where each row of the block starts at each tap, unless the last task had the same rows."""
        k, p, tap = self.k, self.p, loop_variables(self.p.taps, "tap")
        offset, real = p.row_start(self.stack, sizes.unflatten(self.row, p.rows), tap)
        padding = None if real == 1 else padding_row(p.depth * LANE // p.a.dtype.itemsize, p.a.dtype, p.fill)
        groups = k.size(self.groups)
        same_rows = (k.previous_task >= 0) & (k.previous_task // groups).equals(k.task // groups)
        with k.when(~same_rows), k.loop(self.first_tile, self.end_tile) as tile, k.loop(0, self._rows_of(tile)) as r:
            k.bind(self.row, tile * self.height + r)
            with k.loops(tap):
                place = k.size(sizes.flatten(tap, p.taps) * self.height) + r
                self._starts_of(tile)[place] = row_or_padding(k, p.a, offset, real, padding)

    def _pack_panel(self, done: Register, depth: Register, width: int, columns: Register | int) -> None:
        k, p, first = self.k, self.p, self.first_panel * self.p.panels.width
        assert p.element
        tap, step = sizes.index("tap", self.taps), sizes.index("step", p.depth)
        element = p.element(self.stack, tap * p.depth + step, self.column)
        with k.loop(0, k.size(self.taps), variable=tap) as t, k.loop(0, depth) as d:
            k.bind(step, done + d)
            line = self.own_panel + (t * depth + d) * width
            if not isinstance(columns, int) or columns < width:
                line.store(k.f.constant(0, FLOAT32, width))
            k.hoist([element])
            k.vector_loop(
                self.column, first, columns, widest_for(k, columns),
                lambda offset: (line + offset).store(k.value(element).spread(k.lanes.count), k.lanes.mask),
            )  # fmt: skip

    def _finishes_in_registers(self) -> bool:
        """Passing the sums through memory costs a shallow product a fifth of its time. A copy of the epilogue for
        each register avoids that, but takes longer to compile."""
        shallow = isinstance(self.steps, int) and self.steps <= SHALLOW and self.one_pass
        simple = sum(e.op != "const" for e in expr.walk(self.store.value)) <= SIMPLE_EPILOGUE
        return shallow and simple and self.k.target.typical(self.tiles) >= SHALLOW // 8

    def _finish_in_registers(self, product: Tile, tile: Register, first_column: Register) -> None:
        k, lanes = self.k, self.k.isa.lanes
        sums = product.zeros(k.f, k.isa, self.height)
        product.accumulate(k.f, k.isa, sums)
        for r, row in enumerate(sums):
            for v, total in enumerate(row):
                with k.scope(Lanes(sizes.as_atom(self.column), lanes)):
                    k.bind(self.row, tile * self.height + r)
                    k.bind(self.column, first_column + v * lanes)
                    k.bind_computed(total.get())
                    k.store(self.store)

    def multiply(self) -> None:
        k, p, panels, height = self.k, self.p, self.p.panels, self.height
        end_panel = (self.first_panel + k.size(self.group)).at_most(k.size(panels.count))
        # Each tile of the block fetches its share of the weights that the next pass will need.
        tiles = self.end_tile - self.first_tile
        share = ((tiles + (panels.width * LANE - 1)) // tiles).at_most(CACHE_LINE)
        self.wishes.store(self.wishes.address.spread(WISHES))

        def run(width: int, columns: Register | int) -> None:
            with k.when(last_pass), k.loop(0, count) as r:
                k.bind(self.row, tile * height + r)
                k.bind(self.column, first_column)
                wish_for(k, self.store, self.column, width, self.wishes, r)
            b, stream, steps = self.own_panel, None, depth * k.size(self.taps)
            if p.packed:
                b = k.pointer(p.packed[0]) + k.size(p.packed[1](self.stack))
                b += first_column * k.size(self.steps) + done * k.size(self.taps * width)
                stream = b + steps * (k.size(self.group * width) + nth * share // LANE), share
            product = Tile(self._starts_of(tile), depth, b, width, k.size(self.taps), done, stream, self.wishes, p.step)
            inline = count.equals(height if columns == width and self._finishes_in_registers() else -1)
            if columns == width and self._finishes_in_registers():
                with k.when(inline):
                    self._finish_in_registers(product, tile, first_column)
            with k.when(~inline):
                product.into(k, count, out, panels.width, resume=done)
                with k.when(last_pass), k.loop(0, count) as r:
                    k.bind(self.row, tile * height + r)
                    finish_row(k, self.store, self.column, first_column, columns, out + r * panels.width)

        with k.loop(0, k.size(sizes.maximum(p.depth, 1)), k.size(self.block)) as counter:
            done = k.f.constant(0) if self.one_pass else counter
            depth = (k.size(p.depth) - done).at_most(k.size(self.block))
            last_pass = done + depth >= k.size(p.depth)
            if not p.packed:
                panels.each_kind(k, self.first_panel, lambda *kind: self._pack_panel(done, depth, *kind))
            with k.loop(self.first_tile, self.end_tile) as tile, k.loop(self.first_panel, end_panel) as panel:
                nth, count, first_column = tile - self.first_tile, self._rows_of(tile), panel * panels.width
                out = self.sums if self.one_pass else self.sums + nth * (height * panels.width)
                panels.each_kind(k, panel, run)


def product_kernel(p: Product, target: Target, detail: str = "") -> Code:
    driver = _Driver(p, target)
    driver.find_rows()
    driver.multiply()
    return driver.k.finish(driver.tasks, detail)
