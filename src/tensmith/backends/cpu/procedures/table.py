"""The generators of procedures, by name."""

from collections.abc import Callable

from tensmith.backends.cpu.abi import Code, Target
from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.language import Pointer
from tensmith.schedule.work import Procedure

Generator = Callable[[Procedure, Target], list[Code]]

GENERATORS: dict[str, Generator] = {}


def generates(name: str) -> Callable[[Generator], Generator]:
    """Declares the kernels of a procedure. They run in order, and may pass buffers of their own to each other."""

    def register(generator: Generator) -> Generator:
        GENERATORS[name] = generator
        return generator

    return register


def pointers(k: Emitter, work: Procedure) -> list[Pointer]:
    """To the inputs that are present, and then to the results."""
    return [k.pointer(buffer) for buffer in (*work.inputs, *work.results) if buffer]
