"""Puts a program for the CPU together."""

from __future__ import annotations

import hashlib
from collections.abc import Container
from dataclasses import replace

from tensmith.backends.assembly import Assembler
from tensmith.backends.cpu.abi import Code, Target
from tensmith.backends.cpu.generate import generate
from tensmith.backends.cpu.isa import INSTRUCTION_SETS
from tensmith.backends.cpu.methods.bands import chained
from tensmith.backends.cpu.objects import object_code, processor_of
from tensmith.backends.cpu.pool import pool_source
from tensmith.progress import Progress
from tensmith.runtime.program import Port, Program, Routine
from tensmith.runtime.spool import Spool
from tensmith.schedule.storage import Buffer
from tensmith.schedule.work import Loops, Schedule, Tuned


class _Assembler(Assembler[Code]):
    def __init__(self, target: Target, beside: Program | None) -> None:
        super().__init__(target.typical, beside)
        self.target = target
        self.sources: dict[str, str] = {}

    def routine(self, schedule: Schedule) -> Routine:
        with schedule.facts.active():
            steps = tuple(chained(schedule.steps, self.target))
        return super().routine(replace(schedule, steps=steps))

    def generate(self, work: Loops | Tuned) -> list[Code]:
        return generate(work, self.target)

    def function(self, code: Code, passed: Container[Buffer]) -> str:
        """Kernels with the same text, as in the repeated blocks of a network, are compiled once."""
        name = "kernel_" + hashlib.blake2b(code.text.encode(), digest_size=10).hexdigest()
        self.sources |= {**code.callees, name: code.text.replace("@kernel(", f"@{name}(")}
        return name


def assemble(
    schedule: Schedule,
    inputs: tuple[Port, ...],
    outputs: tuple[Port, ...],
    target: Target,
    progress: Progress,
    spool: Spool,
    beside: Program | None = None,
) -> Program:
    assembler = _Assembler(target, beside)
    main = assembler.routine(schedule)
    objects = []
    for text in assembler.sources.values():
        objects.append(object_code(text, target.isa))
        progress("compiling kernels", len(objects), len(assembler.sources))
    processor, weights = processor_of(target.isa), assembler.packed_weights(progress, spool)
    # The same for every instruction set of an architecture, so that all models share one pool.
    plain = replace(INSTRUCTION_SETS["plain"], architecture=processor.architecture)
    pool = object_code(pool_source(processor.architecture), plain)
    return Program(inputs, outputs, main, tuple(objects), pool, weights, (), processor, tuple(assembler.extents))
