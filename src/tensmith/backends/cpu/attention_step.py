"""Attention for a few queries, as in a decoder's step. Keys and values are read once, where they lie.

A task takes a stretch of the keys for all the heads that share them. A second kernel joins the stretches.
"""

from __future__ import annotations

from dataclasses import replace
from typing import cast

from tensmith.backends.cpu.abi import CACHE_LINE, Code, Target, threads
from tensmith.backends.cpu.emitter import Emitter, Lanes
from tensmith.backends.cpu.halves import widened
from tensmith.backends.cpu.language import Pointer, Register, Variable
from tensmith.backends.cpu.loops import loop_kernel
from tensmith.backends.cpu.primitives import across_lanes
from tensmith.backends.cpu.scores import Scores
from tensmith.backends.cpu.softmax import exp_of_nonpositive
from tensmith.graph import expr, sizes
from tensmith.graph.dtypes import FLOAT32
from tensmith.graph.expr import Expr
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.attention import head_in
from tensmith.ops.tensor import loop_variables
from tensmith.schedule.storage import View, allocate
from tensmith.schedule.work import COMPUTED, Loops, Tuned

# Up to this many queries, packing the keys for the register tile would take longer than it saves.
FEW_QUERIES = 4
# The keys of a stretch: enough to be worth a task, and few enough for its values to stay in a core's cache.
FEWEST_KEYS, MOST_KEYS = 32, 512
# Values that stay in the nearest cache while each row takes its turn.
VALUES_AT_ONCE = 32
# How many rows ahead keys and values are asked for.
AHEAD = 16
# Vectors of a row's sums that are held in registers.
WIDEST = 8


class _Step:
    def __init__(self, work: Tuned, keys: View, values: View, target: Target) -> None:
        self.work, self.keys, self.values, self.k = work, keys, values, Emitter(target)
        k, lanes, self.scores = self.k, target.isa.lanes, Scores(work)
        self.depth, self.width, self.count = cast(int, keys.shape[-1]), cast(int, values.shape[-1]), keys.shape[-2]
        self.deep, self.wide = self.depth + -self.depth % lanes, self.width + -self.width % lanes
        self.groups = (
            (*self.scores.stack[:-1], self.scores.stack[-1] // self.scores.shared) if self.scores.stack else ()
        )
        self.rows = self.scores.shared * sizes.minimum(self.scores.queries, FEW_QUERIES)
        wanted = sizes.round_up(sizes.maximum(sizes.ceildiv(self.count, MOST_KEYS), 1), _even_split(self.groups))
        self.parts = sizes.clamp(self.count // FEWEST_KEYS, 1, wanted)
        self.length = sizes.round_up(sizes.ceildiv(self.count, self.parts), lanes)
        # For each row and stretch: the weighted values, the greatest score, and the sum of the weights.
        self.partial = allocate(FLOAT32, (sizes.product(self.groups), self.parts, self.rows, self.wide + lanes))
        self.queries, self.weights = k.scratch(self.rows * self.deep), k.scratch(self.rows * self.length)
        self.group, self.row = loop_variables(self.groups, "group"), sizes.index("row", self.rows)
        self.key = sizes.index("key", self.count)

    def _place(self) -> tuple[Shape, Size]:
        """The head and the query of the current row."""
        member, query = self.row % self.scores.shared, self.row // self.scores.shared
        return (*self.group[:-1], *(last * self.scores.shared + member for last in self.group[-1:])), query

    def generate(self) -> Code:
        k, part = self.k, sizes.index("part", self.parts)
        k.bind_all([*self.group, part], k.task)
        first = k.size(part * self.length).at_most(k.size(self.count))
        count = (k.size(self.count) - first).at_most(k.size(self.length))
        out = k.pointer(self.partial.buffer) + k.task * k.size(self.partial.strides[1])
        self._read_queries()
        self._score(first, count)
        self._weigh(first, count, out)
        self._combine(first, count, out)
        return k.finish(sizes.product(self.groups) * self.parts, "step")

    def _matrix(self, view: View, first: Register) -> tuple[Pointer, Register]:
        head = (*self.group[:-1], *(last * self.scores.shared for last in self.group[-1:]))
        start = view.offset((*head_in(view.shape[:-2], self.scores.stack, head), 0, 0))
        stride = self.k.size(view.strides[-2])
        return self.k.pointer(view.buffer) + (self.k.size(start) + first * stride), stride

    def _vector(self, row: Pointer, place: int, length: int) -> Register:
        lanes = self.k.isa.lanes
        mask = self.k.f.first_lanes(length - place, lanes) if place + lanes > length else None
        return widened((row + place).load(lanes, mask))

    def _fetch(self, row: Pointer, length: int, level: int) -> None:
        for place in range(0, length, CACHE_LINE // row.dtype.itemsize):
            (row + place).prefetch(level)

    def _read_queries(self) -> None:
        k, q, (head, query) = self.k, self.work.operands[0], self._place()
        assert q
        column = sizes.index("depth", self.depth)
        element = q[(*head_in(q.shape[:-2], self.scores.stack, head), query, column)]
        with k.loop(0, k.size(self.rows), variable=self.row) as r:
            line = self.queries + r * self.deep
            (line + (self.deep - k.isa.lanes)).store(k.f.constant(0, FLOAT32, k.isa.lanes))
            k.hoist([element])
            k.vector_loop(
                column, 0, self.depth, k.isa.lanes,
                lambda offset: (line + offset).store(k.value(element).spread(k.lanes.count), k.lanes.mask),
            )  # fmt: skip

    def _score(self, first: Register, count: Register) -> None:
        """A vector of keys at a time. Past the end, the last key stands in."""
        k, lanes = self.k, self.k.isa.lanes
        (keys, stride), (values, value_stride) = self._matrix(self.keys, first), self._matrix(self.values, first)
        with k.loop(0, count, lanes) as start:
            rows = [keys + (start + n).at_most(count - 1) * stride for n in range(lanes)]
            with k.loop(start, start + lanes) as n:
                self._fetch(keys + (n + AHEAD) * stride, self.depth, level=1)
                self._fetch(values + n * value_stride, self.width, level=2)
            with k.loop(0, k.size(self.rows)) as r:
                sums = [Variable(k.f.constant(0, FLOAT32, lanes)) for _ in rows]

                def add(d: Register | int, length: int) -> None:
                    query = (self.queries + (r * self.deep + d)).load(lanes)
                    for row, total in zip(rows, sums, strict=True):
                        total.set(self._vector(row + d, 0, length).fma(query, total.get()))

                with k.loop(0, self.depth - self.depth % lanes, lanes) as d:
                    add(d, lanes)
                if rest := self.depth % lanes:
                    add(self.depth - rest, rest)
                (self.weights + (r * k.size(self.length) + start)).store(_totals([total.get() for total in sums]))

    def _weigh(self, first: Register, count: Register, out: Pointer) -> None:
        k, lanes, (head, query) = self.k, self.k.isa.lanes, self._place()
        score, lowest = self.scores.at(head, query, self.key), k.f.constant(float("-inf"), FLOAT32, lanes)
        with k.loop(0, k.size(self.rows), variable=self.row) as r:
            row, top = self.weights + r * k.size(self.length), Variable(lowest)
            with (
                k.loop(0, count, lanes) as n,
                k.scope(Lanes(sizes.as_atom(self.key), lanes, k.f.first_lanes(count - n, lanes))),
            ):
                k.bind(self.key, first + n)
                k.bind_computed((row + n).load(lanes))
                (row + n).store(value := cast(Register, k.lanes.mask).choose(k.value(score), lowest))
                top.set(top.get().at_least(value))  # A NaN need not win: it reaches the sum by itself.
            greatest, total = across_lanes(Register.at_least, top.get()), Variable(k.f.constant(0, FLOAT32, lanes))
            shift = greatest.equals(float("-inf")).choose(0, greatest)  # Another stretch may have a key to see.
            with k.loop(0, count, lanes) as n:
                (row + n).store(weight := exp_of_nonpositive((row + n).load(lanes) - shift))
                total.set(total.get() + weight)
            line = out + r * (self.wide + lanes)
            line.store(k.f.constant(0, FLOAT32, self.wide))
            line[self.wide], line[self.wide + 1] = greatest, across_lanes(Register.__add__, total.get())

    def _combine(self, first: Register, count: Register, out: Pointer) -> None:
        k, lanes, (values, stride) = self.k, self.k.isa.lanes, self._matrix(self.values, first)
        with k.loop(0, count, VALUES_AT_ONCE) as start, k.loop(0, k.size(self.rows)) as r:
            line, weights = out + r * (self.wide + lanes), self.weights + r * k.size(self.length)
            for column in range(0, self.width, WIDEST * lanes):
                places = range(column, min(column + WIDEST * lanes, self.width), lanes)
                sums = {place: Variable(k.f.constant(0, FLOAT32, lanes)) for place in places}
                with k.loop(start, (start + VALUES_AT_ONCE).at_most(count)) as n:
                    for place, total in sums.items():
                        total.set(self._vector(values + n * stride, place, self.width).fma(weights[n], total.get()))
                for place, total in sums.items():
                    (line + place).store((line + place).load(lanes) + total.get())

    def joining(self) -> Loops:
        (head, query), partial = self._place(), self.partial.tensor
        group, column = sizes.flatten(self.group, self.groups), sizes.index("column", self.width)
        top = expr.reduce("max", (self.parts,), lambda part: partial[group, part, self.row, self.wide])

        def total(place: Size) -> Expr:
            def term(part: Size) -> Expr:
                return expr.exp(partial[group, part, self.row, self.wide] - top) * partial[group, part, self.row, place]

            return expr.reduce("add", (self.parts,), term)

        weight = total(self.wide + 1)
        mean = total(column) * (1 / weight)
        mean = expr.where(expr.is_nan(weight), 0, mean) if self.work.node.attrs["nan_to_zero"] else mean
        store = self.work.store(*head, query, column)
        return Loops(
            (*self.group, self.row, column), (replace(store, value=expr.replaced(store.value, COMPUTED, mean)),)
        )


def _even_split(groups: Shape) -> Size:
    """The stretches of each group that give every thread the same share."""
    count = sizes.maximum(sizes.product(groups), 1)
    return sizes.select(sizes.any_of(sizes.equal(count % threads, 0), sizes.at_least(count, 8 * threads)), 1, threads)


def _totals(vectors: list[Register]) -> Register:
    """The sum of each of as many vectors as they have lanes. Shuffles stay inside 128 bits for as long as they can."""
    lanes, run = vectors[0].lanes, 1
    while len(vectors) > 1:
        # Of each pair, lanes `run` apart are added, and the two results are interleaved in runs.
        picks = [
            [n - n % (2 * run) + n % run + side * run + (n // run % 2) * lanes for n in range(lanes)] for side in (0, 1)
        ]
        vectors = [
            a.shuffled(picks[0], b) + a.shuffled(picks[1], b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
        run *= 2
    return vectors[0]


def takes_few_queries(work: Tuned, keys: View, target: Target) -> Size:
    """The condition under which these kernels run. Without a cache, few queries have few keys, and any way is quick."""
    if target.plain or keys.shape[-2] == (queries := work.out.shape[-2]):
        return 0
    return sizes.all_of(sizes.at_least(FEW_QUERIES, queries), sizes.less(0, keys.shape[-2]))


def step_kernels(work: Tuned, keys: View, values: View, target: Target) -> list[Code]:
    step = _Step(work, keys, values, target)
    return [step.generate(), replace(loop_kernel(step.joining(), target), detail="copy")]
