"""Decides which float32 tensors are kept in 16 bits: those that products read or write, and no others.

Masks, positions and the statistics of norms therefore keep their range and accuracy, as do the model's inputs and
outputs. Whatever is stored, kernels compute in float32.
"""

from collections.abc import Iterator

from tensmith.backends.triton.plan import Planned
from tensmith.graph.dtypes import FLOAT32, DType
from tensmith.ops.tensor import loop_variables
from tensmith.schedule.storage import Buffer
from tensmith.schedule.work import Binding, Held, HostWork, Kernel, Schedule, Tuned


def _schedules(main: Schedule) -> Iterator[Schedule]:
    yield main
    for step in main.steps:
        for body in step.bodies.values() if isinstance(step, HostWork) else ():
            yield from _schedules(body)


def _factors(work: Tuned) -> Iterator[Buffer]:
    for operand in work.operands[: 3 if work.node.op == "FusedAttention" else 2]:
        if operand and (element := operand[loop_variables(operand.shape)]).op == "load":
            yield element.label


def narrowed_buffers(main: Schedule, dtype: DType) -> dict[Buffer, Buffer]:
    exposed: set[Held | None] = set()
    touched: set[Buffer] = set()
    for schedule in _schedules(main) if dtype != FLOAT32 else ():
        exposed.update(schedule.inputs, schedule.outputs)
        for step in schedule.steps:
            if not isinstance(step, Kernel):
                exposed.update([step.source] if isinstance(step, Binding) else (*step.inputs, *step.outputs))
            elif isinstance(step.work, Planned) and not step.work.plan.layer.untiled:
                touched.update(_factors(step.work), [step.work.out.buffer])
    return {
        b: Buffer(dtype, b.shape) for b in touched if b.dtype == FLOAT32 and b.contents is None and b not in exposed
    }
