"""Puts a program for the CPU together."""

from __future__ import annotations

import hashlib
from collections.abc import Container

from tensmith.backends.assembly import Assembler, Progress
from tensmith.backends.cpu.abi import Code, Target
from tensmith.backends.cpu.generate import generate
from tensmith.backends.cpu.objects import architecture_of, object_code
from tensmith.backends.cpu.pool import pool_source
from tensmith.runtime.program import Port, Program
from tensmith.schedule.storage import Buffer
from tensmith.schedule.work import Loops, Schedule, Tuned


class _Assembler(Assembler[Code]):
    def __init__(self, target: Target) -> None:
        super().__init__(target.typical)
        self.target = target
        self.sources: dict[str, str] = {}

    def generate(self, work: Loops | Tuned) -> list[Code]:
        return generate(work, self.target)

    def function(self, code: Code, passed: Container[Buffer]) -> str:
        """Kernels with the same text, as in the repeated blocks of a network, are compiled once."""
        name = "kernel_" + hashlib.blake2b(code.text.encode(), digest_size=10).hexdigest()
        self.sources |= {**code.callees, name: code.text.replace("@kernel(", f"@{name}(")}
        return name


def assemble(
    schedule: Schedule, inputs: tuple[Port, ...], outputs: tuple[Port, ...], target: Target, progress: Progress
) -> Program:
    assembler = _Assembler(target)
    main = assembler.routine(schedule)
    objects = []
    for text in assembler.sources.values():
        objects.append(object_code(text, target.isa))
        progress("compiling kernels", len(objects), len(assembler.sources))
    pool = object_code(pool_source(architecture_of(target.isa)), target.isa)
    return Program(inputs, outputs, main, tuple(objects), pool, assembler.packed_weights(progress))
