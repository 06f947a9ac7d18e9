"""The steps of an LSTM, GRU or RNN in one kernel. Each example is a task, which walks through time."""

from tensmith.backends.triton.abi import Code, Target, power_of_two
from tensmith.backends.triton.emitter import Emitter
from tensmith.backends.triton.loops import TILE, loop_kernels
from tensmith.backends.triton.writer import ROWS
from tensmith.ops.build import index_map
from tensmith.ops.recurrent import next_state
from tensmith.ops.registry import Update
from tensmith.ops.tensor import loop_variables
from tensmith.schedule.work import Tuned, filling

# Hidden units that are computed together, and the warps that they take.
UNITS, WARPS = 128, 8


def recurrence_kernels(work: Tuned, target: Target) -> list[Code]:
    result, given, history = index_map(work.node, work.operands), work.operands[0], work.out.tensor
    assert isinstance(result, Update) and given
    (steps, batch, _depth), hidden = given.shape, history.shape[-1]
    step, example, unit = position = loop_variables((steps, batch, hidden))
    height = power_of_two(target.typical(hidden), 16, UNITS)
    k = Emitter(target, 4 * TILE // height)
    k.bind([example], k.task)
    with k.loop([step]):
        for stage in work.node.attrs["cell"].stages:
            with k.sweep(ROWS, [unit], height):
                for row, value in next_state(work.operands, history, stage, position).items():
                    k.store(work.out.store((step + 1, row, example, unit), value))
            k.w.line("tl.debug_barrier()")  # The next stage reads what every thread has written.
    return [*loop_kernels(filling(work.out, result.initial), target), k.finish(batch, WARPS)]
