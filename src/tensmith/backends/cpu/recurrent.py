"""The steps of a recurrent layer, all in one task for each tile of examples."""

from __future__ import annotations

from collections.abc import Iterator

from tensmith.backends.cpu.abi import Code, Target
from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.language import WORD, Register
from tensmith.backends.cpu.microkernels import Microkernel
from tensmith.backends.cpu.operands import Preparation
from tensmith.backends.cpu.panels import Panels
from tensmith.backends.cpu.tile import Tile, point_at_rows
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32, Array
from tensmith.graph.expr import Expr
from tensmith.graph.sizes import Size
from tensmith.ops.recurrent import Stage, next_state
from tensmith.ops.tensor import Tensor
from tensmith.schedule.storage import Buffer, allocate
from tensmith.schedule.weights import Constant, Weight
from tensmith.schedule.work import Tuned


def _in_panels(matrix: Array, panels: Panels) -> Iterator[Array]:
    return panels.pack(len(matrix), lambda some: matrix[:, some])


def recurrence_kernels(work: Tuned, target: Target) -> list[Code]:
    (given, weights, start, *_), known = work.operands, work.node.operands[1].array
    assert given and weights and start
    before, k, history, microkernel = Preparation(target), Emitter(target), work.out, Microkernel(target.isa)
    height = microkernel.rows
    (steps, batch, _), hidden = given.shape, weights.shape[0]
    t, b, j = sizes.index("step", steps), sizes.index("example", batch), sizes.index("unit", hidden)
    first, starts = k.task * height, k.f.local(WORD, height)
    rows = (k.size(batch) - first).at_most(height)

    def store_rows(step: Size, values: dict[int, Expr]) -> None:
        def store(_: Register) -> None:
            for row, value in values.items():
                k.store(history.store((step, row, b, j), value))

        with k.loop(first, first + rows, variable=b):
            k.vector_loop(j, 0, k.extent(hidden), target.isa.lanes, store)

    def run(stage: Stage) -> None:
        skipped, columns = stage.gates.start * hidden, len(stage.gates) * hidden
        width = microkernel.panels(columns).width
        panels = Panels(columns, width, width)
        if known is None:
            packed = before.packed(
                Tensor((hidden, columns), FLOAT32, lambda d, c: weights[d, skipped + c]), panels
            ).buffer
        else:
            form = Weight(Constant(known[:, skipped:][:, :columns]), _in_panels, (panels,))
            packed = Buffer(FLOAT32, (hidden * panels.padded,), form)
        sums = allocate(FLOAT32, (batch, panels.padded))
        source = history.offset((t, 0, 0, 0) if stage.source is None else (t + 1, stage.source, 0, 0))
        stride = k.size(history.strides[2])
        point_at_rows(microkernel, starts, k.pointer(history.buffer) + (k.size(source) + first * stride), stride)
        with k.loop(0, k.size(panels.padded), width) as column:
            Tile(microkernel, starts, k.size(hidden), k.pointer(packed) + column * k.size(hidden), width).into(
                k, rows, k.pointer(sums.buffer) + (first * k.size(panels.padded) + column), k.size(panels.padded)
            )
        store_rows(
            t + 1,
            next_state(
                work.operands,
                history.tensor,
                stage,
                (t, b, j),
                lambda gate: sums.tensor[b, gate * hidden - skipped + j],
            ),
        )

    store_rows(0, {row: start[row, b, j] for row in range(work.node.attrs["cell"].rows)})
    with k.loop(0, k.size(steps), variable=t):
        for stage in work.node.attrs["cell"].stages:
            run(stage)
    return before.then([k.finish(sizes.ceildiv(batch, height))])
