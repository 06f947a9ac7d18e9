"""The generators of procedures, by name."""

from collections.abc import Callable

from tensmith.backends.cpu.abi import Code, Target
from tensmith.schedule.work import Procedure

Generator = Callable[[Procedure, Target], list[Code]]

GENERATORS: dict[str, Generator] = {}


def generates(name: str) -> Callable[[Generator], Generator]:
    """Declares the kernels of a procedure. They run in order, and may pass buffers of their own to each other."""

    def register(generator: Generator) -> Generator:
        GENERATORS[name] = generator
        return generator

    return register
