"""Puts a program for a device together."""

import hashlib
from collections.abc import Container
from dataclasses import replace

from tensmith.backends.assembly import Assembler
from tensmith.backends.triton.abi import Code, Target
from tensmith.backends.triton.attention import attention_kernels
from tensmith.backends.triton.loops import loop_kernels
from tensmith.backends.triton.operators import as_loops, convolution_kernels, matmul_kernels
from tensmith.backends.triton.plan import Planned
from tensmith.backends.triton.precision import narrowed_buffers
from tensmith.backends.triton.primitives import type_name
from tensmith.backends.triton.recurrent import recurrence_kernels
from tensmith.backends.triton.updates import update_kernels
from tensmith.backends.weight_store import WeightStore
from tensmith.graph import sizes
from tensmith.graph.dtypes import BOOL, INT64, UINT8
from tensmith.graph.sizes import Size
from tensmith.runtime.device.kernels import POINTER_ALIGNMENT, KernelSource
from tensmith.runtime.program import Program
from tensmith.schedule.caches import with_room
from tensmith.schedule.storage import Buffer
from tensmith.schedule.work import Loops, Schedule, Tuned, Updating

_PLANNED = {
    "ByteConv": convolution_kernels,
    "ByteMatMul": matmul_kernels,
    "Conv": convolution_kernels,
    "FusedAttention": attention_kernels,
    "MatMul": matmul_kernels,
}


def _word(place: int, argument: Size | Buffer) -> str:
    """Reads an argument from the launch's row."""
    word = f"tl.load(row + {place})"
    if not isinstance(argument, Buffer):
        return f"{word}.to(INDEX)"
    pointer = f"{word}.to(tl.pointer_type({type_name(UINT8 if argument.dtype == BOOL else argument.dtype)}))"
    return pointer if argument.inside else f"tl.multiple_of({pointer}, {POINTER_ALIGNMENT})"


class _Assembler(Assembler[Code]):
    def __init__(self, target: Target, store: WeightStore) -> None:
        super().__init__(target.typical, store)
        self.target = target
        self.sources: dict[str, KernelSource] = {}

    def generate(self, work: Loops | Tuned) -> list[Code]:
        if isinstance(work, Updating):
            return update_kernels(work, self.target)
        if isinstance(work, Loops):
            return loop_kernels(work, self.target)
        if isinstance(work, Planned):
            return _PLANNED[work.node.op](work, self.target)
        return (recurrence_kernels if work.node.op == "Recurrence" else as_loops)(work, self.target)

    def function(self, code: Code, passed: Container[Buffer]) -> str:
        vendor, own = self.target.hardware.vendor, code.arguments[1:]
        lines = [f"a{n} = {_word(n + 1, argument)}" for n, argument in enumerate(own, 1)]
        lines += [f"faults = {_word(1, Buffer(INT64, ()))}"] if code.blamed else []
        # A graph's grid may have more blocks than there are tasks.
        lines += [f"block = tl.program_id(0) + piece.to(tl.int64) * {vendor.grid}", "if block >= tl.load(row):"]
        lines += ["    return", "task = block.to(INDEX)"]
        body = "".join(f"    {line}\n" for line in (*lines, *code.lines))
        warps = min(vendor.warps, key=lambda n: abs(n - code.warps))
        source = KernelSource("", [isinstance(argument, Buffer) for argument in own], body, warps, code.stages)
        name = "kernel_" + hashlib.blake2b(source.encoded(), digest_size=10).hexdigest()
        self.sources[name] = replace(source, name=name)
        return name


def assemble(planned: Schedule, target: Target, store: WeightStore) -> Program:
    """The schedule is `planned`, and of a graph that has been through `lower_for_device`."""
    roomy = {
        buffer: sizes.product(with_room(buffer.shape, cache.axis))
        for cache in planned.caches
        for buffer in (cache.past, cache.present)
    }
    assembler = _Assembler(replace(target, narrowed=narrowed_buffers(planned, target.factor_type), roomy=roomy), store)
    main = assembler.routine(planned)
    sources = tuple(source.encoded() for source in assembler.sources.values())
    return Program((), (), main, sources, b"", store.finish())
