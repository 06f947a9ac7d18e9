"""Puts a program for the CPU together."""

import hashlib
from collections.abc import Callable, Container
from concurrent.futures import Future
from dataclasses import replace
from functools import cache, partial

from tensmith.backends.assembly import Assembler
from tensmith.backends.cpu.abi import Code, Target
from tensmith.backends.cpu.bands import Chain
from tensmith.backends.cpu.generate import generate
from tensmith.backends.cpu.isa import INSTRUCTION_SETS
from tensmith.backends.cpu.objects import compiled, object_code, processor_of
from tensmith.backends.cpu.pool import pool_source
from tensmith.backends.cpu.reuse import Reuse
from tensmith.backends.cpu.script.runs import scripted
from tensmith.backends.weight_store import WeightStore
from tensmith.graph import facts
from tensmith.runtime.program import Program
from tensmith.runtime.workers import Workers
from tensmith.schedule.storage import Buffer
from tensmith.schedule.work import Loops, Procedure, Schedule, Tuned


class KernelAssembler(Assembler[Code]):
    def __init__(self, target: Target, store: WeightStore, workers: Workers, compiler: Callable[..., bytes]) -> None:
        super().__init__(target.typical, store)
        self.target, self._workers, self._compiler = target, workers, compiler
        self.objects: dict[str, Future[bytes]] = {}
        self._names: dict[str, str] = {}
        self._reuse: dict[int, Reuse] = {}

    def generate(self, work: Loops | Tuned) -> list[Code]:
        reuse = self._reuse.setdefault(id(facts.current()), Reuse(partial(generate, target=self.target)))
        codes = generate(work, self.target) if isinstance(work, Chain | Procedure) else reuse(work)
        for code in (code for code in codes if code.tasks != 0 and code.text not in self._names):
            name = self._names[code.text] = "kernel_" + hashlib.blake2b(code.text.encode(), digest_size=10).hexdigest()
            for function, text in {**code.callees, name: code.text.replace("@kernel(", f"@{name}(")}.items():
                if function not in self.objects:
                    self.objects[function] = self._workers.start(self._compiler, text, self.target.isa)
        return codes

    def function(self, code: Code, passed: Container[Buffer]) -> str:
        return self._names[code.text]


@cache
def pool_code(architecture: str) -> bytes:
    """The same for every instruction set of an architecture, so that all models share one pool."""
    plain = replace(INSTRUCTION_SETS["plain"], architecture=architecture)
    return compiled(pool_source(architecture), plain, as_written=True)


def assemble(schedule: Schedule, target: Target, store: WeightStore, workers: Workers) -> Program:
    """The schedule has been through `planned`. The caller fills in the program's ports and its pool."""
    assembler = KernelAssembler(target, store, workers, object_code)
    main, weights = scripted(assembler.routine(schedule), assembler.kinds), store.finish()
    objects = tuple(job.result() for job in assembler.objects.values())
    return Program((), (), main, objects, b"", weights, (), processor_of(target.isa), tuple(store.extents))
