"""Picks the generator for each unit of work."""

from collections.abc import Callable

from tensmith.backends.cpu.abi import Code, Target
from tensmith.backends.cpu.attention import attention_kernels
from tensmith.backends.cpu.convolution import convolution_kernels
from tensmith.backends.cpu.loops import loop_kernel
from tensmith.backends.cpu.matmul import matmul_kernels
from tensmith.backends.cpu.methods.bands import Chain, chain_kernels
from tensmith.backends.cpu.recurrent import recurrence_kernels
from tensmith.schedule.work import Loops, Tuned

_TUNED: dict[str, Callable[[Tuned, Target], list[Code]]] = {
    "ByteConv": convolution_kernels,
    "ByteMatMul": matmul_kernels,
    "Conv": convolution_kernels,
    "FusedAttention": attention_kernels,
    "MatMul": matmul_kernels,
    "Recurrence": recurrence_kernels,
}


def generate(work: Loops | Tuned, target: Target) -> list[Code]:
    if isinstance(work, Chain):
        return chain_kernels(work, target)
    return [loop_kernel(work, target)] if isinstance(work, Loops) else _TUNED[work.node.op](work, target)
