"""Drives the register tile over a whole product."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

from tensmith.backends.cpu.abi import CACHE_LINE, FETCHED_AHEAD, TASK_WORK, TASKS_PER_THREAD, Code, Target, threads
from tensmith.backends.cpu.emitter import Emitter, Lanes
from tensmith.backends.cpu.epilogue import finish_row, no_wishes, wish_for
from tensmith.backends.cpu.halves import widening_function
from tensmith.backends.cpu.language import WORD, Pointer, Register
from tensmith.backends.cpu.microkernels import Microkernel
from tensmith.backends.cpu.panels import LANE, Panels
from tensmith.backends.cpu.product import Product, padding_row, row_or_padding
from tensmith.backends.cpu.tile import Tile, share_of_next, widest_for
from tensmith.graph import expr, sizes
from tensmith.graph.dtypes import BOOL, FLOAT32, HALVES
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.tensor import loop_variables
from tensmith.schedule.storage import Buffer

# The most row tiles that pass over a panel of weights while it is in cache.
MOST_TILES = 32
# Tiles that a thread needs, to hide fetching all of the weights for itself, and to hide widening them too.
OWN_TILES, OWN_TILES_TO_WIDEN = 6, 16
# Rows that are prepared take half of the cache, but more if fewer than this would not hide the weights.
FEWEST_PREPARED_TILES = 11
# Up to this many steps, and this many operations after them, a tile's epilogue is worth running in registers,
# in a product of at least this many tiles.
SHALLOW, SIMPLE_EPILOGUE, MANY_TILES = 128, 16, 16
# Beyond this many panels, longer runs of a row gain nothing.
LARGEST_GROUP = 8
# Paired steps take few turns of the loop, so in a shallow product each must wish for this many lines.
WISHED_AT_ONCE = 4
# Weights within this share of the cache stay there from one block to the next, and need no fetching.
NEAR_WEIGHTS = 1 / 3
# A block that has to pack its panel itself is this many times as long, to spread that cost.
LONGER_TO_PACK = 4
# The steps of a panel that is being packed lie too far apart for the processor to foresee them.
PACKED_AHEAD = 48
# Up to this many tiles widen 16-bit weights as they read them. For more, a panel is widened once.
NARROW_TILES = 2


@dataclass(frozen=True)
class Preparing:
    """How each row is copied, with its taps joined, before the tile reads it. The numbers count lanes."""

    depth: int
    length: int  # From one row to the next.
    unit: int  # A pass takes a multiple of this many steps.
    write: Callable[[Emitter, Callable[[Register], Pointer], Pointer], None]  # From where each tap starts, to a row.


@dataclass(frozen=True)
class Packed:
    """Weights in panels. Without them, each task packs the product's `element`s."""

    buffer: Buffer
    start: Callable[[Shape], Size]  # Of the matrix for a position of the stack.
    preparing: Preparing | None = None
    microkernel: Microkernel | None = None  # For prepared rows, if it is not the layer's own.
    is_paired: bool = False  # The buffer then starts with the columns' terms.


def pass_depth(taps: Size, depth: Size, panels: Panels, microkernel: Microkernel) -> Size:
    """The steps of each tap in one pass. The panel in use and the next, being fetched, share half of the cache."""
    most = sizes.maximum(microkernel.isa.cache // 4 // (LANE * panels.width) // taps, 1)
    each = sizes.ceildiv(depth, sizes.maximum(sizes.ceildiv(depth, most), 1))
    # Steps that go two by two must not be parted.
    return sizes.maximum(sizes.minimum(sizes.round_up(each, 2), depth) if microkernel.step.lanewise else each, 1)


class Driver:
    """Multiplies a block of rows, of at most `most_tiles`, by one of the `groups` of panels."""

    def __init__(self, p: Product, packed: Packed | None, k: Emitter) -> None:
        self.p, self.packed, self.k, self.height = p, packed, k, p.microkernel.rows
        self.preparing, self.microkernel = packed and packed.preparing, (packed and packed.microkernel) or p.microkernel
        self.taps, self.depth, self.rows = sizes.product(p.taps), p.depth, sizes.product(p.rows)
        self.most_tiles, self.row_length, panels = MOST_TILES, 0, p.panels
        self.is_narrow = packed is not None and packed.buffer.dtype in HALVES
        if not self.packed:
            self.most_tiles *= LONGER_TO_PACK
        if self.preparing:
            self.taps, self.depth, self.row_length = 1, self.preparing.depth, self.preparing.length
            fitting = k.isa.cache // 2 // (LANE * self.height * self.row_length)
            self.most_tiles = min(self.most_tiles, max(fitting, FEWEST_PREPARED_TILES))
        self.tiles, self.steps = sizes.ceildiv(self.rows, self.height), self.taps * self.depth
        stretch = pass_depth(self.taps, self.depth, panels, self.microkernel)
        self.stretch = (
            sizes.minimum(sizes.round_up(stretch, self.preparing.unit), self.depth) if self.preparing else stretch
        )
        self.one_pass = self.stretch == sizes.maximum(self.depth, 1)
        # Shallow panels go in groups: a tile then writes long runs of each row, and reads its input once.
        together = k.isa.cache // 8 // (LANE * panels.width * sizes.maximum(self.steps, 1))
        self.group = sizes.clamp(together, 1, LARGEST_GROUP) if self.one_pass and self.packed else 1
        self.groups = sizes.ceildiv(panels.count, self.group)

        self.stack = loop_variables(p.stack, "stack")
        self.row, self.column = sizes.index("row", self.rows), sizes.index("column", panels.columns)
        self.store = p.store(self.stack, sizes.unflatten(self.row, p.rows), self.column)
        held = sizes.minimum(self.tiles, self.most_tiles) * self.height
        self.starts = k.scratch(held * self.taps, WORD)
        self.sums = k.scratch((self.height if self.one_pass else held) * panels.width)
        own_panels = self.group if self.is_narrow else int(not self.packed)
        self.own_panel = k.scratch(own_panels * self.taps * self.stretch * panels.width)
        self.prepared = k.scratch(held * self.row_length) + k.isa.lanes

    def find_rows(self, first: Register, end: Register) -> None:
        """Notes where each row of a block starts at each tap."""
        k, p, tap = self.k, self.p, loop_variables(self.p.taps, "tap")
        offset, real = p.row_start(self.stack, sizes.unflatten(self.row, p.rows), tap)
        padding = (
            None if real == 1 else padding_row(p.depth * LANE // p.x.buffer.dtype.itemsize, p.x.buffer.dtype, p.fill)
        )

        def piece(nth_tap: Register) -> Pointer:
            with k.scope():
                k.bind_all(tap, nth_tap)
                return row_or_padding(k, p.x.buffer, offset, real, padding).pointer(FLOAT32)

        with k.loop(first, end, self.height) as top, k.loop(0, (end - top).at_most(self.height)) as r:
            k.bind(self.row, top + r)
            starts = self.starts + ((top - first) * k.size(self.taps) + r)
            if self.preparing:
                self.preparing.write(k, piece, row := self.prepared + (top - first + r) * self.row_length)
                starts[0] = row.address
            else:
                with k.loops(tap):
                    starts[k.size(sizes.flatten(tap, p.taps) * self.height)] = row_or_padding(
                        k, p.x.buffer, offset, real, padding
                    )

    def _pack_panel(
        self, panel: Register, done: Register, depth: Register, width: int, columns: Register | int
    ) -> None:
        k, p, first = self.k, self.p, panel * self.p.panels.width
        tap, step = sizes.index("tap", self.taps), sizes.index("step", p.depth)
        element = p.element(self.stack, tap * p.depth + step, self.column)
        k.ahead = {atom: step + PACKED_AHEAD} if (atom := sizes.as_atom(step)) else {}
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
        k.ahead = {}

    def _finishes_in_registers(self) -> bool:
        """Passing the sums through memory costs a shallow product a fifth of its time. A copy of the epilogue for
        each register avoids that, but takes longer to compile."""
        shallow = (
            isinstance(self.steps, int) and self.steps <= SHALLOW + self.microkernel.step.leading and self.one_pass
        )
        simple = sum(e.op != "const" for e in expr.walk(self.store.value)) <= SIMPLE_EPILOGUE
        return shallow and simple and self.k.target.typical(self.tiles) >= MANY_TILES

    def _finish_in_registers(self, product: Tile, top: Register, first_column: Register) -> None:
        k, lanes = self.k, self.k.isa.lanes
        for r, row in enumerate(product.in_registers(k.f, self.height)):
            for v, total in enumerate(row):
                with k.scope(Lanes(sizes.as_atom(self.column), lanes)):
                    k.bind(self.row, top + r)
                    k.bind(self.column, first_column + v * lanes)
                    k.bind_computed(total)
                    k.store(self.store)

    def _of_prepared(self, tile: Tile, panel: Register, last_pass: Register, next_rows: Register) -> Tile:
        k, p, step = self.k, self.p, self.microkernel.step
        assert self.packed
        weights, size = k.pointer(self.packed.buffer), cast(int, self.packed.buffer.bytes)
        if self.packed.is_paired:
            tile = replace(tile, terms=last_pass.choose((weights + panel * (2 * p.panels.width)).address, 0))
        if (self.packed.is_paired or step.paired) and cast(int, self.steps) <= SHALLOW + 2:
            tile = replace(tile, wished=WISHED_AT_ONCE)
        if size > NEAR_WEIGHTS * k.isa.cache:
            return tile
        # A block's rows are prepared in one burst, which would wait for memory if the block before did not fetch them.
        pace = min(-(-self.height * LANE * step.per_lane // cast(int, p.panels.count)), CACHE_LINE)
        with k.scope():
            k.bind(self.row, next_rows)
            offset = p.row_start(self.stack, sizes.unflatten(self.row, p.rows), (0,) * len(p.taps))[0]
            return replace(
                tile,
                stream=(
                    k.pointer(p.x.buffer) + k.size(offset) + panel * k.size(pace * p.depth // (LANE * step.per_lane)),
                    pace,
                ),
            )

    def _weights(self, panel: Register, done: Register, width: int) -> Pointer:
        """Those of a panel's pass."""
        k = self.k
        assert self.packed
        start = k.pointer(self.packed.buffer) + k.size(self.packed.start(self.stack))
        return start + (panel * k.size(self.p.panels.width * self.steps) + done * k.size(self.taps * width))

    def multiply(self, first: Register, end: Register, group: Register) -> None:
        """The rows that `find_rows` was last given."""
        k, panels, height = self.k, self.p.panels, self.height
        first_panel, tiles, wishes = group * k.size(self.group), (end - first + (height - 1)) // height, no_wishes(k)
        end_panel = (first_panel + k.size(self.group)).at_most(k.size(panels.count))

        reads_narrow = tiles <= NARROW_TILES if self.is_narrow else k.f.constant(0, BOOL)

        def widen(width: int, _: Register | int) -> None:
            source, floats = (
                self._weights(panel, done, width),
                self.own_panel + (panel - first_panel) * steps * panels.width,
            )
            k.run(widening_function(k.isa, source.dtype), floats, source, steps * width)

        def run(width: int, columns: Register | int) -> None:
            with k.when(last_pass), k.loop(0, count) as r:
                k.bind(self.row, top + r)
                k.bind(self.column, first_column)
                wish_for(k, self.store, self.column, height, width, wishes, r)
            b, stream = self.own_panel, None
            if self.packed:
                b = self._weights(panel, done, width)
                stream = share_of_next(b + steps * k.size(self.group * width), steps, panels.width, tile, tiles)
                # One tile reads as fast as memory gives, and then does best to ask for what it will need soon.
                stream = (tiles > 1).choose(stream[0].address, b.address + FETCHED_AHEAD).pointer(b.dtype), stream[1]
            starts = self.starts + tile * k.size(self.taps * height)
            product = Tile(self.microkernel, starts, depth, b, width, k.size(self.taps), done, stream, wishes)
            if self.preparing:
                product = self._of_prepared(product, panel, last_pass, top + (end - first))
            narrow = product
            if self.is_narrow:
                product = replace(product, panel=self.own_panel + (panel - first_panel) * steps * panels.width)
            in_registers = columns == width and self._finishes_in_registers()
            inline = count.equals(height if in_registers else -1) & ~reads_narrow
            if in_registers:
                with k.when(inline):
                    self._finish_in_registers(product, top, first_column)
            with k.when(~inline):
                if self.is_narrow:
                    with k.when(reads_narrow):
                        narrow.into(k, count, out, panels.width, resume=done)
                with k.when(~reads_narrow):
                    product.into(k, count, out, panels.width, resume=done)
                with k.when(last_pass), k.loop(0, count) as r:
                    k.bind(self.row, top + r)
                    finish_row(k, self.store, self.column, first_column, columns, out + r * panels.width)

        with k.loop(0, k.size(sizes.maximum(self.depth, 1)), k.size(self.stretch)) as counter:
            done = k.f.constant(0) if self.one_pass else counter
            depth = (k.size(self.depth) - done).at_most(k.size(self.stretch))
            last_pass, steps = done + depth >= k.size(self.depth), depth * k.size(self.taps)
            if self.is_narrow:
                with k.when(~reads_narrow), k.loop(first_panel, end_panel) as panel:
                    panels.each_kind(k, panel, widen)
            if not self.packed:
                panels.each_kind(k, first_panel, lambda *kind: self._pack_panel(first_panel, done, depth, *kind))
            with k.loop(0, tiles) as tile, k.loop(first_panel, end_panel) as panel:
                top, first_column = first + tile * height, panel * panels.width
                count = (end - top).at_most(height)
                out = self.sums if self.one_pass else self.sums + tile * (height * panels.width)
                panels.each_kind(k, panel, run)

    def run_rows(self, first: Register, end: Register) -> None:
        """Any number of rows, against all panels."""
        k, most = self.k, self.most_tiles * self.height
        with k.loop(first, end, most) as top:
            bottom = (top + most).at_most(end)
            self.find_rows(top, bottom)
            with k.loop(0, k.size(self.groups)) as group:
                self.multiply(top, bottom, group)


def product_kernel(p: Product, packed: Packed | None, target: Target) -> Code:
    """A task is a block of rows against a group of panels."""
    k = Emitter(target)
    driver = Driver(p, packed, k)
    tiles, groups = driver.tiles, driver.groups
    others = sizes.maximum(sizes.product(p.stack) * groups, 1)
    worthwhile = driver.rows * driver.steps * sizes.minimum(p.panels.padded, driver.group * p.panels.width) // TASK_WORK
    wanted = sizes.minimum(
        sizes.ceildiv(TASKS_PER_THREAD * threads, others), sizes.minimum(worthwhile, tiles // OWN_TILES)
    )
    fewest = sizes.maximum(sizes.ceildiv(tiles, driver.most_tiles), wanted)
    # A thread that has the same rows in every layer finds its input in its own cache.
    own = OWN_TILES_TO_WIDEN if driver.is_narrow else OWN_TILES
    blocks = sizes.maximum(fewest, sizes.minimum(sizes.round_up(fewest, threads), tiles // own))

    block, group = sizes.index("block", blocks), sizes.index("group", groups)
    k.bind_all([*driver.stack, block, group], k.task)
    first, end = (
        (k.size((block + n) * tiles) // k.size(blocks) * driver.height).at_most(k.size(driver.rows)) for n in (0, 1)
    )
    with k.when(k.opens_run(groups)):
        driver.find_rows(first, end)
    driver.multiply(first, end, k.size(group))
    return k.finish(sizes.product(p.stack) * blocks * groups)
