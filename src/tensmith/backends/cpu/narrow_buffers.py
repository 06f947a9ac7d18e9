"""A tensor that only bfloat16 layers read is stored so. Its producer rounds it, and the tile reads it where it lies.

That changes no answer. int16 has no such pass: a block's scale depends on more columns than a producer's tile holds.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

from tensmith.backends.cpu.abi import Target
from tensmith.backends.cpu.methods.layer import FEW_CHANNELS
from tensmith.backends.cpu.plan import Planned
from tensmith.backends.loop_nests import loads_under
from tensmith.graph import expr
from tensmith.graph.dtypes import BFLOAT16, FLOAT32
from tensmith.ops.tensor import Tensor, loop_variables
from tensmith.schedule.storage import Buffer, Store, View, as_view
from tensmith.schedule.work import Binding, Held, HostWork, Kernel, Loops, Schedule, Step, Tuned


def _rounded_input(work: Loops | Tuned) -> View | None:
    """The rows of a layer that could read them in bfloat16 as they lie."""
    if not isinstance(work, Planned) or any(variant.method.name != "bf16" for variant in work.plan.variants):
        return None
    layer, x = work.plan.layer, cast(Tensor, work.operands[0])
    channels = cast(int, layer.channels)
    return as_view(x, 1 if layer.window.kernel else -1) if channels % 2 == 0 and channels >= FEW_CHANNELS else None


def _needed_as_they_are(schedule: Schedule) -> Iterator[Held | None]:
    yield from (*schedule.inputs, *schedule.outputs)
    for step in schedule.steps:
        if isinstance(step, Binding):
            yield step.source
        elif isinstance(step, HostWork):
            yield from (*step.inputs, *step.outputs)
            for body in step.bodies.values():
                yield from _needed_as_they_are(body)


def _touched_as_they_are(kernel: Kernel) -> list[Buffer]:
    """What it reads, other than such rows, and what it writes in a way of its own."""
    work = kernel.work
    if isinstance(work, Loops):
        places = [expr.load(store.buffer, store.buffer.dtype, store.offset) for store in work.stores]
        indices = [load for place in places for load in loads_under(place) if work.ordered or load is not place]
        return [load.label for load in (*indices, *loads_under(*(store.value for store in work.stores)))]
    tensors = [*work.operands[_rounded_input(work) is not None :], work.epilogue]
    read = [load.label for x in tensors if x for load in loads_under(x[loop_variables(x.shape)])]
    if isinstance(work, Planned) or work.node.op == "FusedAttention":
        return read
    return [*read, work.out.buffer, *getattr(work, "results", ())]


def with_narrow_buffers(schedule: Schedule, target: Target) -> Schedule:
    """The schedule has been through `planned`."""
    if target.isa.precision != "bf16":
        return schedule
    kept = {*_needed_as_they_are(schedule), *(b for each in schedule.each_kernel(_touched_as_they_are) for b in each)}
    read = (view.buffer for view in schedule.each_kernel(lambda kernel: _rounded_input(kernel.work)) if view)
    narrow = {
        buffer: Buffer(BFLOAT16, buffer.shape)
        for buffer in read
        if buffer not in kept and buffer.dtype == FLOAT32 and not (buffer.contents or buffer.inside)
    }

    def changed(work: Loops | Tuned) -> Loops | Tuned:
        if isinstance(work, Loops):
            stores = (
                Store(narrow[s.buffer], s.offset, s.value.to(BFLOAT16)) if s.buffer in narrow else s
                for s in work.stores
            )
            return replace(work, stores=tuple(stores))
        if isinstance(work, Planned) and (view := _rounded_input(work)) and view.buffer in narrow:
            plan = work.plan.for_layer(replace(work.plan.layer, given=BFLOAT16), target.isa)
            work = replace(
                work, operands=(replace(view, buffer=narrow[view.buffer]).tensor, *work.operands[1:]), plan=plan
            )
        if work.out.buffer in narrow:
            floats = work.epilogue
            epilogue = Tensor(floats.shape, BFLOAT16, lambda *i: floats[i].to(BFLOAT16))
            work = replace(work, epilogue=epilogue, out=replace(work.out, buffer=narrow[work.out.buffer]))
        return work

    def changed_step(step: Step) -> Step:
        return replace(step, work=changed(step.work)) if isinstance(step, Kernel) else step

    return schedule.with_steps(lambda steps: map(changed_step, steps))
