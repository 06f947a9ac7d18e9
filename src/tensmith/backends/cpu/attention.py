"""Attention, a block of queries at a time. Their scores live only in the thread's cache, never in the arena."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce
from typing import cast

from tensmith.backends.cpu import narrowing
from tensmith.backends.cpu.abi import TASKS_PER_THREAD, Code, Target, threads
from tensmith.backends.cpu.attention_step import step_kernels, takes_few_queries
from tensmith.backends.cpu.driver import SHALLOW
from tensmith.backends.cpu.emitter import CHAINS, Emitter, Lanes
from tensmith.backends.cpu.epilogue import finish_row
from tensmith.backends.cpu.halves import readable, widened
from tensmith.backends.cpu.language import WORD, Pointer, Register, Variable
from tensmith.backends.cpu.microkernels import Microkernel, narrow_microkernel
from tensmith.backends.cpu.operands import Preparation
from tensmith.backends.cpu.primitives import across_lanes, primitive, transposed
from tensmith.backends.cpu.scores import Scores
from tensmith.backends.cpu.softmax import weights_function
from tensmith.backends.cpu.tile import Tile, point_at_rows, share_of_next
from tensmith.graph import expr, sizes
from tensmith.graph.dtypes import BOOL, FLOAT32, HALVES, INT32
from tensmith.graph.expr import Expr
from tensmith.ops.attention import head_in
from tensmith.ops.tensor import Tensor, loop_variables
from tensmith.schedule.storage import View, as_view
from tensmith.schedule.work import Tuned

# Row tiles that share each panel of keys or values while it is near.
QUERY_TILES = 4
# Keys are skipped where the mask alone puts their scores below the first number, and another key's above the second.
# No product of queries and keys whose elements are at most `TAME` can close that gap.
MASKED, SEEN, TAME = -1e29, -1e20, 1e9
# For 16 bits: the fewest queries and keys, and the least product of a head's depth and the percentage that is saved.
FEWEST_TO_NARROW, NARROW_GAIN = 48, 1500


class _Attention:
    """A task is some blocks of one head's queries. Its thread packs the head's keys and values, unless it just has."""

    def __init__(self, work: Tuned, q: View, keys: View, values: View, target: Target) -> None:
        self.work, self.q, self.keys, self.values = work, q, keys, values
        self.k = k = Emitter(target)
        self.microkernel, self.score = Microkernel(k.isa), Scores(work)
        self.stack, (self.queries, columns) = work.out.shape[:-2], work.out.shape[-2:]
        self.depth, self.count = cast(int, q.shape[-1]), keys.shape[-2]
        self.deep = cast(int, sizes.round_up(self.depth, k.isa.lanes))
        self.panels, self.block = self.microkernel.panels(columns), QUERY_TILES * self.microkernel.rows
        self.head = loop_variables(self.stack, "head")
        self.query, self.key = sizes.index("query", self.queries), sizes.index("key", self.count)

        padded = sizes.round_up(self.count, k.isa.lanes)
        # An odd number of vectors keeps the rows of scores out of each other's cache sets.
        stride = sizes.round_up(self.count, CHAINS * k.isa.lanes) + k.isa.lanes
        self.padded, self.stride = k.size(padded), k.size(stride)
        self.packed_keys, self.packed_values = k.scratch(padded * self.deep), k.scratch(self.count * self.panels.padded)
        self.scores, self.sums = k.scratch(self.block * stride), k.scratch(self.block * self.panels.width)
        self.per_row, self.starts = k.f.local(FLOAT32, self.block), k.f.local(WORD, self.microkernel.rows)
        # Plain arithmetic sums over all keys, whichever queries share a block.
        self.skips = self.score.is_masked and not target.plain and 0 < self.score.scale * self.depth < TAME
        self.largest = k.scratch(k.isa.lanes, INT32)  # The bits of the greatest magnitudes among the keys and values.
        self.first_key, self.end_key, self.key_unit = k.f.constant(0), k.size(self.count), CHAINS * k.isa.lanes

    def generate(self) -> Code:
        k, blocks, heads = self.k, sizes.ceildiv(self.queries, self.block), sizes.product(self.stack)
        # Heads are cut up only as far as it takes to keep all threads busy.
        parts = sizes.minimum(sizes.ceildiv(2 * TASKS_PER_THREAD * threads, sizes.maximum(heads, 1)), blocks)
        part = sizes.index("part", parts)
        k.bind_all([*self.head, part], k.task)
        with k.when(k.opens_run(parts * self.score.shared)):
            self.largest.store(k.f.constant(0, INT32, k.isa.lanes))
            self._pack()
        first_block, end_block = (k.size((part + n) * blocks) // k.size(parts) for n in (0, 1))
        with k.loop(first_block * self.block, end_block * self.block, self.block) as first:
            rows = (k.size(self.queries) - first).at_most(self.block)
            if self.skips:
                self._find_keys(first, rows)
            self._score(first, rows)
            self._weigh(first, rows)
            with k.loop(0, k.size(self.panels.count)) as panel:
                self.panels.each_kind(k, panel, lambda width, used: self._combine(first, rows, panel, width, used))
        return k.finish(heads * parts)

    def _matrix(self, view: View) -> tuple[Pointer, Register]:
        """Where this head's matrix starts, allowing for heads that share keys, and the stride of its rows."""
        start = view.offset((*head_in(view.shape[:-2], self.stack, self.head), 0, 0))
        return self.k.pointer(view.buffer) + self.k.size(start), self.k.size(view.strides[-2])

    def _noted(self, vectors: list[Register]) -> list[Register]:
        if self.skips:
            self.largest.store(
                reduce(Register.at_least, [*map(_magnitude, vectors), self.largest.load(self.k.isa.lanes)])
            )
        return vectors

    def _find_keys(self, first: Register, rows: Register) -> None:
        """The run of whole panels outside which the mask leaves none of these queries any weight."""
        k, lanes, count, (q, stride) = self.k, self.k.isa.lanes, self.k.size(self.count), self._matrix(self.q)
        mask = self.score.at(self.head, self.query, self.key, expr.const(0, FLOAT32))
        low, high, largest = Variable(count), Variable(k.f.constant(0)), Variable(self.largest.load(lanes))

        def scan(start: Register, step: int) -> Register:
            """The first vector of keys from there on that is not all masked. The whole row counts unless it is seen."""
            place, is_seen = Variable(start), Variable(k.f.constant(0, BOOL))
            with k.f.forever() as found:
                k.f.leave_if((place.get() < 0) | (place.get() >= count), found)
                inside = k.f.first_lanes((count - place.get()).at_most(lanes), lanes)
                with k.scope(Lanes(sizes.as_atom(self.key), lanes, inside)):
                    k.bind(self.key, place.get())
                    scores = inside.choose(k.value(mask), MASKED * 2)
                is_seen.set((scores > SEEN).any())
                k.f.leave_if((~(scores < MASKED)).any(), found)
                place.set(place.get() + step)
            return is_seen.get().choose(place.get(), start)

        with k.loop(0, rows) as r:
            k.bind(self.query, first + r)
            low.set(low.get().at_most(scan(k.f.constant(0), lanes)))
            high.set(high.get().at_least(scan(self.padded - lanes, -lanes) + lanes))
        with k.when((low.get() >= self.key_unit) | (high.get() < count)), k.loop(first, first + rows) as r:
            for d in range(0, self.depth, lanes):
                part = (q + (r * stride + d)).load(
                    lanes, k.f.first_lanes(self.depth - d, lanes) if d + lanes > self.depth else None
                )
                largest.set(largest.get().at_least(_magnitude(part)))
        is_tame = across_lanes(Register.at_least, largest.get()).converted("bitcast", FLOAT32) <= TAME
        self.first_key = is_tame.choose(low.get() & -self.key_unit, 0)
        # The own products of paired values are summed over whole blocks.
        end = (high.get() + (self.key_unit - 1)) & -self.key_unit if self.microkernel.step.paired else high.get()
        self.end_key = is_tame.choose(end.at_most(count), count)

    def _pack(self) -> None:
        self._pack_keys()
        self._pack_values()

    def _pack_keys(self) -> None:
        """Transposes them into panels, a square of vectors at a time. The padding repeats the last key."""
        k, lanes, (keys, stride) = self.k, self.k.isa.lanes, self._matrix(self.keys)
        with k.loop(0, self.padded, lanes) as first, k.loop(0, self.depth, lanes) as d:
            mask = k.f.first_lanes(d * -1 + self.depth, lanes) if self.depth % lanes else None
            places = ((first + n).at_most(k.size(self.count) - 1) * stride + d for n in range(lanes))
            panel = first & -k.isa.panel_width
            width = (self.padded - panel).at_most(k.isa.panel_width)
            corner = self.packed_keys + (panel * self.deep + d * width + (first - panel))
            square = self._noted([widened((keys + place).load(lanes, mask)) for place in places])
            for n, line in enumerate(transposed(square)):
                (corner + width * n).store(line)

    def _pack_values(self) -> None:
        k, lanes, panels, (values, stride) = self.k, self.k.isa.lanes, self.panels, self._matrix(self.values)

        def copy(width: int, used: Register | int) -> None:
            with k.loop(0, k.size(self.count)) as key:
                columns, row = range(0, width, lanes), values + (key * stride + panel * panels.width)
                masks = (
                    k.f.first_lanes(used - c, lanes) if cast(int, panels.columns) % lanes else None for c in columns
                )
                lines = [widened((row + c).load(lanes, mask)) for c, mask in zip(columns, masks, strict=True)]
                for c, line in zip(columns, self._noted(lines), strict=True):
                    (self.packed_values + (panel * k.size(self.count * panels.width) + key * width + c)).store(line)

        with k.loop(0, k.size(panels.count)) as panel:
            panels.each_kind(k, panel, copy)

    def _multiply(
        self, rows: Register, a: Pointer, a_stride: Register, b: Pointer, depth: Register | int, width: int,
        out: Pointer, out_stride: Register | int,
    ) -> None:  # fmt: skip
        """All tiles of a block against one panel, while they fetch the panel after it."""
        k, height = self.k, self.microkernel.rows
        with k.loop(0, rows, height) as r:
            starts = point_at_rows(self.microkernel, self.starts, a + r * a_stride, a_stride)
            stream = share_of_next(b + depth * width, depth, width, r // height, k.f.constant(QUERY_TILES))
            tile = Tile(self.microkernel, starts, depth, b, width, stream=stream)
            # A call costs a shallow product a few percent.
            is_shallow = isinstance(depth, int) and depth <= SHALLOW and width == k.isa.panel_width
            inline = rows - r >= height if is_shallow else k.f.constant(0, BOOL)
            with k.when(inline):
                for n, row in enumerate(tile.in_registers(k.f, height) if is_shallow else ()):
                    for v, total in enumerate(row):
                        (out + ((r + n) * out_stride + v * k.isa.lanes)).store(total)
            with k.when(~inline):
                tile.into(k, (rows - r).at_most(height), out + r * out_stride, out_stride)

    def _queries(self, first: Register, rows: Register) -> tuple[Pointer, Register, int]:
        """Where the tile finds a block's queries, their stride, and their depth."""
        q, stride = self._matrix(self.q)
        return q + first * stride, stride, self.depth

    def _key_panel(self, key: Register) -> Pointer:
        return self.packed_keys + key * self.deep

    def _value_panel(self, panel: Register, width: int) -> tuple[Pointer, Register]:
        """From the first key on, and its depth."""
        start = panel * self.k.size(self.count * self.panels.width) + self.first_key * width
        return self.packed_values + start, self.end_key - self.first_key

    def _score(self, first: Register, rows: Register) -> None:
        k, (q, stride, depth) = self.k, self._queries(first, rows)
        with k.loop(self.first_key, self.end_key, k.isa.panel_width) as key:
            for width in range(k.isa.panel_width, 0, -k.isa.lanes):
                with k.when((self.padded - key).at_most(k.isa.panel_width).equals(width)):
                    self._multiply(rows, q, stride, self._key_panel(key), depth, width, self.scores + key, self.stride)

    def _greatest(self, row: Pointer, score: Expr | None) -> Register:
        """Of a row's products, after replacing each with its `score`. A NaN need not win: it reaches the sum anyway."""
        k = self.k
        start = k.f.constant(-math.inf, FLOAT32)
        top = Variable(start.spread(k.isa.lanes))

        def step(offset: Register) -> None:
            value = (row + offset).load(k.lanes.count)
            if score is not None:
                k.bind_computed(value)
                value = k.value(score).spread(k.lanes.count)
                (row + offset).store(value)
            value = value if k.lanes.mask is None else k.lanes.mask.choose(value, start)
            top.set(
                top.get().at_least(across_lanes(Register.at_least, value, 1 if value.lanes < top.lanes else top.lanes))
            )

        count = self.end_key - self.first_key
        k.vector_loop(self.key, self.first_key, count, k.isa.lanes * min(CHAINS, k.isa.tile_vectors), step)
        return across_lanes(Register.at_least, top.get())

    def _weigh(self, first: Register, rows: Register) -> None:
        """Turns scores into weights that are not yet normalised, and leaves each row's factor in `per_row`."""
        k, attrs, score = self.k, self.work.node.attrs, self.score.at(self.head, self.query, self.key)
        # Unless something is added after it, the scale can wait for the exponential, which multiplies anyway.
        deferred, count = not self.score.is_masked and attrs["scale"] > 0, self.end_key - self.first_key
        with k.loop(0, rows) as r:
            k.bind(self.query, first + r)
            row = self.scores + (r * self.stride + self.first_key)
            self.per_row[r] = self._greatest(row, None if deferred else score)
        function = weights_function(self.microkernel, attrs["scale"] if deferred else 1)
        k.run(function, self.scores + self.first_key, self.stride, rows, count, self.per_row)
        with k.loop(0, rows) as r:
            total = self.per_row[r]
            self.per_row[r] = total.equals(0).choose(total, primitive("div", k.f.constant(1, FLOAT32), total))
            if attrs["nan_to_zero"]:
                with k.when(~total.equals(total)):
                    self.per_row[r] = 0

    def _combine(self, first: Register, rows: Register, panel: Register, width: int, used: Register | int) -> None:
        k, panels, (values, depth) = self.k, self.panels, self._value_panel(panel, width)
        self._multiply(rows, self.scores + self.first_key, self.stride, values, depth, width, self.sums, panels.width)
        column = sizes.index("column", panels.columns)
        with k.loop(0, rows) as r:
            k.bind(self.query, first + r)
            line = self.sums + r * panels.width
            line.store(line.load(width) * self.per_row[r])
            with k.when(self.per_row[r].equals(0)):  # A cleared row, whose sums may be NaN.
                line.store(k.f.constant(0, FLOAT32, width))
            finish_row(k, self.work.store(*self.head, self.query, column), column, panel * panels.width, used, line)


class _NarrowAttention(_Attention):
    """Both products on operands of 16 bits. The softmax between them is in float32."""

    def __init__(self, work: Tuned, q: View, keys: View, values: View, target: Target) -> None:
        super().__init__(work, q, keys, values, target)
        k, self.microkernel = self.k, narrow_microkernel(target.isa).lanewise
        self.key_unit, self.length = narrowing.BLOCK, cast(int, narrowing.lanes_for(self.microkernel, self.depth))
        self.height = narrowing.lanes_for(self.microkernel, self.count)
        self.narrow_keys = k.scratch(sizes.round_up(self.count, k.isa.lanes) * self.length)
        self.narrow_values = k.scratch(self.height * self.panels.padded)
        self.narrow_queries = k.scratch(self.block * self.length + 2 * k.isa.lanes)

    def generate(self) -> Code:
        return replace(super().generate(), detail=self.k.isa.precision)

    def _pack(self) -> None:
        super()._pack()
        k, narrow, panels = self.k, narrowing.panel_function(self.microkernel), self.panels
        with k.loop(0, self.padded, k.isa.panel_width) as key:
            width = (self.padded - key).at_most(k.isa.panel_width)
            k.run(narrow, self._key_panel(key), super()._key_panel(key), self.depth, width)
        with k.loop(0, k.size(panels.padded), panels.width) as column:
            floats, width = (
                self.packed_values + column * k.size(self.count),
                (k.size(panels.padded) - column).at_most(panels.width),
            )
            k.run(narrow, self.narrow_values + column * k.size(self.height), floats, k.size(self.count), width)

    def _queries(self, first: Register, rows: Register) -> tuple[Pointer, Register, int]:
        k, (q, stride, depth) = self.k, super()._queries(first, rows)
        with k.loop(0, rows) as r:
            row = self.narrow_queries + r * self.length
            k.run(narrowing.row_function(self.microkernel, depth), row, q + r * stride, 0)
        return self.narrow_queries, k.f.constant(self.length), self.length

    def _key_panel(self, key: Register) -> Pointer:
        return self.narrow_keys + key * self.length

    def _value_panel(self, panel: Register, width: int) -> tuple[Pointer, Register]:
        first, end = (narrowing.lanes_at(self.microkernel, key) for key in (self.first_key, self.end_key))
        return self.narrow_values + (panel * self.k.size(self.height * self.panels.width) + first * width), end - first


def _kind_for(work: Tuned, keys: View, target: Target) -> type[_Attention]:
    """Rounding the scores costs as much as it saves unless a head is deep, or the step is very quick."""
    narrow, fewest = target.isa.narrow, min(map(target.typical, (work.out.shape[-2], keys.shape[-2])))
    pays = (
        narrow and fewest >= FEWEST_TO_NARROW and target.typical(keys.shape[-1]) * (100 - narrow.percent) >= NARROW_GAIN
    )
    return _NarrowAttention if pays else _Attention


def _magnitude(x: Register) -> Register:
    """As integers, which keep their order. NaN is the greatest."""
    return x.converted("bitcast", INT32) & 0x7FFFFFFF


def _as_stored(x: Tensor, target: Target) -> View | None:
    """If it is 16-bit floats, widened."""
    element = x[loop_variables(x.shape)]
    if element.op != "cast" or (dtype := element.args[0].dtype) not in HALVES or readable(dtype, target.isa) != dtype:
        return None
    return as_view(Tensor(x.shape, dtype, lambda *i: x[i].args[0]), -1)


def attention_kernels(work: Tuned, target: Target) -> list[Code]:
    before, for_tiles, (q, *operands) = Preparation(target), Preparation(target), filter(None, work.operands)
    keys, values = (_as_stored(x, target) or before.strided(x) for x in operands[:2])
    few = takes_few_queries(work, keys, target)
    steps = step_kernels(work, keys, values, target) if few != 0 else []
    tiles = (
        for_tiles.then([_kind_for(work, keys, target)(work, for_tiles.strided(q), keys, values, target).generate()])
        if few != 1
        else []
    )
    return before.then(
        replace(code, tasks=code.tasks * runs, scratch=code.scratch * runs)
        for codes, runs in ((steps, few), (tiles, 1 - few))
        for code in codes
    )
