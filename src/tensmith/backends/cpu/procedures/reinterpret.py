"""The way in and out for types that are only stored: their bytes are copied to a tensor of another type."""

from tensmith.backends.cpu.abi import Code, Target
from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.procedures.table import generates, pointers
from tensmith.graph import sizes
from tensmith.graph.dtypes import UINT8
from tensmith.schedule.work import Procedure

_TASK_BYTES = 1 << 16


@generates("Reinterpret")
def reinterpret(work: Procedure, target: Target) -> list[Code]:
    k, count = Emitter(target), sizes.product(work.results[0].shape)
    first = k.task * _TASK_BYTES
    source, result = (pointer.of(UINT8) + first for pointer in pointers(k, work))
    result.move_from(source, (k.size(count) - first).at_most(_TASK_BYTES))
    return [k.finish(sizes.ceildiv(count, _TASK_BYTES))]
