"""Puts a program for a device together."""

import hashlib
from collections.abc import Container
from dataclasses import replace

from tensmith.backends.assembly import Assembler
from tensmith.backends.triton.abi import Code, Target
from tensmith.backends.triton.attention import attention_kernels
from tensmith.backends.triton.loops import loop_kernels
from tensmith.backends.triton.operators import as_loops, convolution_kernels, matmul_kernels
from tensmith.backends.triton.precision import narrowed_buffers
from tensmith.backends.triton.recurrent import recurrence_kernels
from tensmith.backends.weight_store import WeightStore
from tensmith.runtime.device.kernels import POINTER_ALIGNMENT, KernelSource
from tensmith.runtime.program import Program
from tensmith.schedule.storage import Buffer
from tensmith.schedule.work import Loops, Schedule, Tuned

_TUNED = {
    "ByteConv": convolution_kernels,
    "ByteMatMul": matmul_kernels,
    "Conv": convolution_kernels,
    "FusedAttention": attention_kernels,
    "MatMul": matmul_kernels,
    "Recurrence": recurrence_kernels,
}


class _Assembler(Assembler[Code]):
    def __init__(self, target: Target, store: WeightStore) -> None:
        super().__init__(target.typical, store)
        self.target = target
        self.sources: dict[str, KernelSource] = {}

    def generate(self, work: Loops | Tuned) -> list[Code]:
        if isinstance(work, Loops):
            return loop_kernels(work, self.target)
        return _TUNED.get(work.node.op, as_loops)(work, self.target)

    def function(self, code: Code, passed: Container[Buffer]) -> str:
        """A captured graph fixes its arguments, so the caller's arrays are found through a table in device memory."""
        parameters = {"first": "", "places": "int64", "faults": "int64"}
        lines = ["task = tl.program_id(0).to(INDEX) + first.to(INDEX)"]
        for number, argument in enumerate(code.arguments[1:], 1):
            name = f"a{number}"
            parameters[name] = argument.dtype.name if isinstance(argument, Buffer) else ""
            if isinstance(argument, Buffer) and argument in passed:
                parameters[f"{name}_place"] = ""
                lines.append(
                    f"{name} += tl.load(places + {name}_place) * {POINTER_ALIGNMENT // argument.dtype.itemsize}"
                )
        body = "".join(f"    {line}\n" for line in (*lines, *code.lines))
        vendor = self.target.hardware.vendor
        source = KernelSource("", parameters, body, min(vendor.warps, key=lambda n: abs(n - code.warps)), code.stages)
        name = "kernel_" + hashlib.blake2b(source.encoded(), digest_size=10).hexdigest()
        self.sources[name] = replace(source, name=name)
        return name


def assemble(planned: Schedule, target: Target, store: WeightStore) -> Program:
    """The schedule is of a graph that has been through `lower_for_device`."""
    assembler = _Assembler(replace(target, narrowed=narrowed_buffers(planned, target.factor_type)), store)
    main = assembler.routine(planned)
    sources = tuple(source.encoded() for source in assembler.sources.values())
    return Program((), (), main, sources, b"", store.finish())
