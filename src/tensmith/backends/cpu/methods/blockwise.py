"""A MatMul whose weights stay compressed. A few rows decode them as they arrive; many rows expand each panel once."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import cast

from tensmith.backends.cpu import coding, decoding, rounding
from tensmith.backends.cpu.abi import TASK_WORK, TASKS_PER_THREAD, Code, Target, threads
from tensmith.backends.cpu.driver import pass_depth
from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.epilogue import finish_row
from tensmith.backends.cpu.isa import InstructionSet
from tensmith.backends.cpu.language import WORD, Pointer, Register
from tensmith.backends.cpu.methods.layer import Layer
from tensmith.backends.cpu.methods.method import Method
from tensmith.backends.cpu.panels import LANE, Reader
from tensmith.backends.cpu.product import Product
from tensmith.backends.cpu.tile import Tile
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32, INT32
from tensmith.graph.sizes import Size
from tensmith.schedule.storage import Buffer
from tensmith.schedule.weights import Constant

# Expanding a weight takes as long as this many multiply-adds with it.
EXPANDING_COST = 3
# Tiles in a block of rows. Each block expands the weights again, so threads share the columns before the rows.
MOST_TILES = 48
# As measured: the time of a multiply-add in int8, as a share of one in float32.
ROUNDED_PERCENT = 35
_NOT_CODES = "its weights are not codes in blocks"


class Blockwise(Method):
    name = "blockwise"

    def declines(self, layer: Layer, isa: InstructionSet) -> str | None:
        return None if layer.coding else _NOT_CODES

    def cost(self, layer: Layer, isa: InstructionSet) -> Size:
        return (layer.rows + EXPANDING_COST) * layer.depth * sizes.round_up(layer.columns, isa.lanes)

    def weights(self, layer: Layer, isa: InstructionSet) -> tuple[Buffer, ...]:
        assert layer.coding
        return coding.packed(layer.coding, (layer.known, *layer.scales), cast(int, layer.depth), layer.panels(isa))

    def readers(self, layer: Layer, isa: InstructionSet) -> dict[Constant, Reader]:
        assert layer.coding
        return coding.readers(layer.coding, (layer.known, *layer.scales), cast(int, layer.depth), layer.panels(isa))

    def generate(self, product: Product, weights: Sequence[Buffer], target: Target) -> Code:
        return _InFloats(product, weights, target).generate()


class BlockwiseInt8(Blockwise):
    name = "blockwise int8"

    def declines(self, layer: Layer, isa: InstructionSet) -> str | None:
        if not layer.coding:
            return _NOT_CODES
        if not layer.coding.may_round:
            return "the file does not allow its inputs to be rounded"
        return rounding.declines(layer.coding, isa)

    def cost(self, layer: Layer, isa: InstructionSet) -> Size:
        return super().cost(layer, isa) * ROUNDED_PERCENT // 100

    def generate(self, product: Product, weights: Sequence[Buffer], target: Target) -> Code:
        return _InBytes(product, weights, target).generate()


class _Kernel(ABC):
    """A task is a block of rows against a run of panels."""

    def __init__(self, p: Product, weights: Sequence[Buffer], target: Target, height: int, most_tiles: int) -> None:
        assert p.layer.coding
        self.p, self.k, self.coding, self.weights = p, Emitter(target), p.layer.coding, weights
        self.depth, self.rows, self.height = cast(int, p.layer.depth), sizes.product(p.rows), height
        self.padded, self.tiles = self.coding.padded(self.depth), sizes.ceildiv(self.rows, height)
        self.most_tiles, self.held = most_tiles, sizes.minimum(self.tiles, most_tiles) * height
        self.row, self.column = sizes.index("row", self.rows), sizes.index("column", p.layer.columns)
        self.store = p.store((), sizes.unflatten(self.row, p.rows), self.column)

    @abstractmethod
    def prepare(self, place: Register, row: Pointer, count: Register) -> None:
        """Gets one of a block's `count` rows ready."""

    @abstractmethod
    def multiply(self, panel: Sequence[Pointer], width: int, count: Register, sums: Pointer) -> None:
        """Leaves the block's product with one panel in `sums`, row after row."""

    def generate(self) -> Code:
        k, p, count = self.k, self.p, cast(int, self.p.panels.count)
        blocks = sizes.maximum(
            sizes.ceildiv(self.tiles, self.most_tiles), sizes.minimum(2 * threads // count, self.tiles)
        )
        work = sizes.maximum(self.rows, k.isa.fetch_cost // 4) * self.depth * p.panels.padded
        runs = sizes.clamp(sizes.minimum(work // TASK_WORK, 2 * TASKS_PER_THREAD * threads), 1, count)
        block, run, sums = sizes.index("block", blocks), sizes.index("run", runs), k.scratch(self.held * p.panels.width)
        k.bind_all([block, run], k.task)
        first, end = (
            (k.size((block + n) * self.tiles) // k.size(blocks) * self.height).at_most(k.size(self.rows))
            for n in (0, 1)
        )
        with k.when(k.opens_run(runs)), k.loop(first, end, variable=self.row) as row:
            start = p.row_start((), sizes.unflatten(self.row, p.rows), ())[0]
            self.prepare(row - first, k.pointer(p.x.buffer) + k.size(start), end - first)

        def finish(width: int, columns: Register | int) -> None:
            self.multiply(self._panel(panel * p.panels.width), width, end - first, sums)
            with k.loop(first, end, variable=self.row) as row:
                finish_row(k, self.store, self.column, panel * p.panels.width, columns, sums + (row - first) * width)

        first_panel, end_panel = (k.size((run + n) * count) // k.size(runs) for n in (0, 1))
        with k.loop(first_panel, end_panel) as panel:
            p.panels.each_kind(k, panel, finish)
        return k.finish(blocks * runs)

    def _panel(self, column: Register) -> list[Pointer]:
        """The three addresses that `CodedPanel` takes."""
        (codes, scales, *extra), blocks = map(self.k.pointer, self.weights), self.coding.blocks(self.depth)
        last = scales if not extra else extra[0] if self.coding.has_table else extra[0] + column * blocks
        return [codes + column * (self.padded * self.coding.bits // 8), scales + column * blocks, last]


class _InFloats(_Kernel):
    def __init__(self, p: Product, weights: Sequence[Buffer], target: Target) -> None:
        super().__init__(p, weights, target, p.microkernel.rows, MOST_TILES)
        k = self.k
        self.stretch = self.coding.padded(cast(int, pass_depth(1, self.depth, p.panels, p.microkernel)))
        self.starts, self.floats = k.scratch(self.held, WORD), k.scratch(self.stretch * p.panels.width)
        # Plain arithmetic gives a row the same bits in any batch, so it has one way only.
        self.few = 0 if target.plain or sizes.bounds(self.rows)[0] > decoding.FEW_ROWS else decoding.FEW_ROWS
        self.copies = k.scratch(self.few * self.padded)

    def prepare(self, place: Register, row: Pointer, count: Register) -> None:
        k = self.k
        self.starts[place] = row.address
        with k.when(count <= self.few):
            copy = self.copies + place * self.padded
            (copy + (self.padded - self.coding.span)).store(k.f.constant(0, FLOAT32, self.coding.span))
            copy.move_from(row, k.f.constant(self.depth))

    def multiply(self, panel: Sequence[Pointer], width: int, count: Register, sums: Pointer) -> None:
        k = self.k
        if self.few:
            with k.when(count <= self.few), k.loop(0, count, decoding.AT_A_TIME) as top:
                rows, copies = (count - top).at_most(decoding.AT_A_TIME), self.copies + top * self.padded
                function = decoding.few_rows_function(k.isa, self.coding, width)
                k.run(function, *panel, rows, copies, self.padded, sums + top * width)
        with k.when(count > self.few), k.loop(0, self.depth, self.stretch) as done:
            end = (done + self.stretch).at_most(self.depth)
            k.run(decoding.expanding_function(k.isa, self.coding, width), *panel, done, end, self.floats)
            with k.loop(0, count, self.height) as top:
                tile = Tile(self.p.microkernel, self.starts + top, end - done, self.floats, width, shift=done)
                tile.into(k, (count - top).at_most(self.height), sums + top * width, width, resume=done)


class _InBytes(_Kernel):
    def __init__(self, p: Product, weights: Sequence[Buffer], target: Target) -> None:
        assert p.layer.coding
        code, height = p.layer.coding, rounding.tile_rows(target.isa)
        self.length = code.padded(cast(int, p.layer.depth)) // code.span * rounding.record_words(code)
        fitting = target.isa.cache // (LANE * height * self.length)
        super().__init__(p, weights, target, height, min(max(fitting, MOST_TILES // 4), MOST_TILES))
        self.records = self.k.scratch(self.held * self.length, INT32)
        self.bytes = self.k.scratch(self.padded // LANE * p.panels.width, INT32)

    def prepare(self, place: Register, row: Pointer, count: Register) -> None:
        within = place % self.height
        records = self.records + ((place - within) * self.length + within * rounding.record_words(self.coding))
        self.k.run(rounding.rounding_function(self.k.isa, self.coding), records, row, self.depth)

    def multiply(self, panel: Sequence[Pointer], width: int, count: Register, sums: Pointer) -> None:
        k = self.k

        def tiles(function: tuple[str, str], codes: Pointer) -> None:
            with k.loop(0, count, self.height) as top:
                rows, records = (count - top).at_most(self.height), self.records + top * self.length
                k.run(function, codes, *panel[1:], rows, records, self.padded, sums + top * width)

        few = count <= 2 * self.height if self.coding.bits < 8 else count > 0
        with k.when(few):
            tiles(rounding.rounded_tile_function(k.isa, self.coding, width, fetch=True), panel[0])
        if self.coding.bits < 8:
            with k.when(~few):
                k.run(rounding.spreading_function(k.isa, self.coding, width), *panel, self.padded, self.bytes)
                tiles(
                    rounding.rounded_tile_function(k.isa, rounding.in_bytes(self.coding), width, fetch=False),
                    self.bytes,
                )
