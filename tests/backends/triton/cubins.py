"""Compiles a program's kernels for a card that need not be there, by the path that a real one takes."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from tensmith.compiler.stages import build_program
from tensmith.frontend.source import load_source
from tensmith.options import Options
from tensmith.runtime.device.compiled import CompiledKernel
from tensmith.runtime.device.kernels import KernelSource
from tensmith.runtime.device.vendors import VENDORS, Hardware

# For each architecture: the shared memory that a block may have, and the multiprocessors of a typical card.
CARDS = {61: (48 << 10, 20), 80: (163 << 10, 108), 90: (227 << 10, 132)}


@dataclass(frozen=True)
class Cubin:
    shared: int
    registers: int
    spilled: int  # Bytes of stack and local memory.
    ptx: str


def program_for(model, architecture, precision="fp32", cores=None, shapes=None, **options):
    source = load_source(model)
    hardware = Hardware(VENDORS["cuda"], cores or CARDS[architecture][1], architecture >= 80)
    device = SimpleNamespace(hardware=hardware, precision=precision)
    return build_program(source, Options(1, True, shapes or {}, device=device, **options))


def dumped(cubin: bytes, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        command = [Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump", option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def usage_of(cubin: bytes) -> tuple[int, int]:
    """The registers of a thread, and its bytes of stack and local memory."""
    usage = dumped(cubin, "-res-usage")
    registers, stack, local = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK", "LOCAL"))
    return registers, stack + local


def compile_kernel(encoded: bytes, architecture: int, wide: bool = False) -> Cubin:
    """As loading does, it compiles once more if there are spills."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    with mock.patch("triton.runtime.jit.driver", SimpleNamespace(active=driver)):
        kernel = CompiledKernel(KernelSource.decoded(encoded), wide)
        if (usage := usage_of(kernel.compile().asm["cubin"]))[1]:
            usage = usage_of(kernel.with_all_registers().asm["cubin"])
    return Cubin(kernel.binary.metadata.shared, *usage, kernel.binary.asm["ptx"])
