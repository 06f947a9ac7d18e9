"""The steps of a recurrent layer, as a loop of launches.

A narrow layer gives each task some examples for many steps. A wide one has a launch for each step, in which the
threads share the units too, so each keeps its part of the weights in its own cache.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tensmith.backends.abi import repeated
from tensmith.backends.cpu.abi import Code, Target, threads
from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.language import WORD, Pointer, Register, Variable
from tensmith.backends.cpu.loops import loop_kernel
from tensmith.backends.cpu.microkernels import Microkernel
from tensmith.backends.cpu.operands import Preparation
from tensmith.backends.cpu.tile import Tile, point_at_rows
from tensmith.backends.loop_nests import loads_under
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32, Array
from tensmith.graph.expr import Expr, when
from tensmith.graph.sizes import Size
from tensmith.ops.recurrent import Stage, next_state
from tensmith.ops.tensor import Tensor
from tensmith.schedule.storage import Buffer, whole
from tensmith.schedule.weights import Constant, Weight
from tensmith.schedule.work import Tuned, filling

# The weights of a step for which another thread is worth waking: about a microsecond's work for one example.
_SHARE = 1 << 15
# The most steps, and multiply-adds, in a launch of a narrow layer. They hide its cost, and Ctrl-C is seen in time.
_STEPS, _TURN_WORK = 256, 1 << 26
# A step of the narrowest layer still takes as long as fetching this much, which tells when to look for Ctrl-C.
_LEAST_STEP_BYTES = 1 << 12
# The tiles of examples in a task. All use a block of weights while it is in cache.
_TILES = 8


def _in_panels(matrix: Array, width: int) -> Iterator[Array]:
    """(hidden, gates * hidden) as (block of units, gate, hidden, width)."""
    by_gate = matrix.reshape(len(matrix), -1, len(matrix)).swapaxes(0, 1)
    for first in range(0, len(matrix), width):
        block = by_gate[..., first : first + width]
        yield np.pad(block, [(0, 0), (0, 0), (0, width - block.shape[2])])


class _Layer:
    def __init__(self, work: Tuned, target: Target) -> None:
        given, weights, *_ = work.operands
        assert given and weights
        self.work, self.target, self.given, self.weights = work, target, given, weights
        self.before = Preparation(target)
        (self.steps, self.batch, _), self.hidden = given.shape, weights.shape[0]
        self.microkernel = Microkernel(target.isa)
        self.width = self.microkernel.panels(self.hidden).width
        self.blocks = sizes.ceildiv(self.hidden, self.width)

    def _packed(self, stage: Stage) -> Buffer:
        hidden, width, gates, known = self.hidden, self.width, stage.gates, self.work.node.operands[1].array
        shape = (self.blocks, len(gates), hidden, width)
        if known is not None:
            columns = known[:, gates.start * len(known) : gates.stop * len(known)]
            return Buffer(FLOAT32, shape, Weight(Constant(columns), _in_panels, (width,)))

        def at(block: Size, gate: Size, d: Size, lane: Size) -> Expr:
            unit = block * width + lane
            return when(sizes.less(unit, hidden), self.weights[d, (gates.start + gate) * hidden + unit], 0)

        return self.before.copy(Tensor(shape, FLOAT32, at)).buffer

    def _multiply(self, k: Emitter, gates: int, state: Pointer, rows: Register, panels: Pointer, sums: Pointer) -> None:
        f, width, lanes, depth = k.f, self.width, k.isa.lanes, k.size(self.hidden)
        with k.when(rows.equals(1)):
            # A tile of one row has too few sums to hide their latency, so all gates run at once.
            places = [(gate, first) for gate in range(gates) for first in range(0, width, lanes)]
            totals = [Variable(f.constant(0, FLOAT32, lanes)) for _ in places]
            with f.loop(0, depth) as d:
                for total, (gate, first) in zip(totals, places, strict=True):
                    weight = (panels + ((depth * gate + d) * width + first)).load(lanes)
                    total.set(state[d].fma(weight, total.get()))
            for total, (gate, first) in zip(totals, places, strict=True):
                (sums + (gate * width + first)).store(total.get())
        with k.when(rows > 1), k.loop(0, gates) as number:
            starts = f.local(WORD, self.microkernel.rows)
            point_at_rows(self.microkernel, starts, state, k.size(self.work.out.strides[2]))
            tile = Tile(self.microkernel, starts, depth, panels + number * depth * width, width)
            tile.into(k, rows, sums + number * width, gates * width)

    def _run(self, k: Emitter, stage: Stage, t: Size, examples: tuple[Register, Register], block: Register) -> None:
        """One step of a stage, for a tile of examples and a block of units."""
        (first, rows), history, width, gates = examples, self.work.out, self.width, len(stage.gates)
        b, j = sizes.index("example", self.batch), sizes.index("unit", self.hidden)
        state = k.size(history.offset((t, 0, 0, 0) if stage.source is None else (t + 1, stage.source, 0, 0)))
        panels = k.pointer(self._packed(stage)) + block * k.size(gates * self.hidden * width)
        held = k.f.local(FLOAT32, self.microkernel.rows * gates * width)
        sums = whole(Buffer(FLOAT32, (self.batch, gates, width)))
        k.relocate(sums.buffer, held + (first * gates + block) * -width)
        values = next_state(
            self.work.operands,
            history.tensor,
            stage,
            (t, b, j),
            lambda gate: sums.tensor[b, gate - stage.gates.start, j],
        )

        def store(_: Register) -> None:
            for row, value in values.items():
                k.store(history.store((t + 1, row, b, j), value))

        with k.when(rows > 1), k.loop(first, first + rows, variable=b):
            k.bind(j, block * width)
            for load in loads_under(*(self.given[t, b, gate * self.hidden + j] for gate in stage.gates)):
                (k.pointer(load.label) + k.size(load.indices[0])).prefetch(level=2)
        self._multiply(
            k, gates, k.pointer(history.buffer) + (state + first * k.size(history.strides[2])), rows, panels, held
        )
        units = width if self.hidden % width == 0 else (k.size(self.hidden) - block * width).at_most(width)
        with k.loop(first, first + rows, variable=b):
            k.vector_loop(j, block * width, units, k.isa.lanes, store)

    def kernel(self, stages: Sequence[Stage], steps: Size, parts: Size) -> Code:
        """A turn takes `steps`. A task has some examples, and one of the `parts` into which the units are cut."""
        k, t, height = Emitter(self.target), sizes.index("step", self.steps), self.microkernel.rows
        examples = sizes.clamp(sizes.ceildiv(self.batch * parts, threads), 1, _TILES * height)
        groups = sizes.ceildiv(self.batch, examples)
        top, part = k.task % k.size(groups) * k.size(examples), k.task // k.size(groups)
        bottom = (top + k.size(examples)).at_most(k.size(self.batch))
        since = k.turn * k.size(steps)
        start, end = ((part + n) * k.size(self.blocks) // k.size(parts) for n in (0, 1))
        with k.loop(since, (since + k.size(steps)).at_most(k.size(self.steps)), variable=t) as step:
            for stage in stages:
                with k.loop(start, end) as nth, k.loop(top, bottom, height) as first:
                    # To and fro, so that weights which overflow a cache are not all gone when they are next needed.
                    block = (step & 1).equals(0).choose(nth, start + end - 1 - nth)
                    self._run(k, stage, t, (first, (bottom - first).at_most(height)), block)
        weights = sizes.maximum(sizes.product(self.weights.shape) * FLOAT32.itemsize, _LEAST_STEP_BYTES)
        code = k.finish(groups * parts * sizes.less(0, self.hidden))
        return replace(code, reread=self.steps * sizes.ceildiv(self.batch, height) * weights)


def recurrence_kernels(work: Tuned, target: Target) -> list[Code]:
    layer, start, stages = _Layer(work, target), work.operands[2], work.node.attrs["cell"].stages
    assert start
    first_state = Tensor((1, *start.shape), FLOAT32, lambda _, *i: start[i])
    opening = replace(loop_kernel(filling(work.out.narrowed(0, 0, 1), first_state), target), detail="copy")
    shares = sizes.product(layer.weights.shape) // _SHARE
    if target.typical(shares) < 2:
        each = sizes.clamp(_TURN_WORK // sizes.maximum(layer.batch * sizes.product(layer.weights.shape), 1), 1, _STEPS)
        steps = repeated([layer.kernel(stages, each, 1)], sizes.ceildiv(layer.steps, each))
    else:
        parts = sizes.maximum(sizes.minimum(sizes.minimum(shares, layer.blocks), threads), 1)
        steps = repeated([layer.kernel([stage], 1, parts) for stage in stages], layer.steps)
    return layer.before.then([opening, *steps])
