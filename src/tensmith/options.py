"""What a compilation is asked for, and the checks of the caller's arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tensmith.backends.cpu.isa import InstructionSet, best_for_host
from tensmith.errors import InputError, quoted
from tensmith.frontend.read.model import axis_symbol, ports
from tensmith.frontend.source import Source
from tensmith.rewrite.costs import TYPICAL_LENGTH
from tensmith.rewrite.search import Settings
from tensmith.runtime.device.device import Device, open_device
from tensmith.runtime.feeds import check_names
from tensmith.runtime.pool import thread_count
from tensmith.runtime.program import Port
from tensmith.tiling.run.limits import in_bytes

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Options:
    threads: int
    strict: bool = False
    typical: Mapping[str, int] = field(default_factory=dict)
    isa: InstructionSet = field(default_factory=best_for_host)
    search: Settings = field(default_factory=Settings)
    device: Device | None = None  # None for the CPU.
    memory_limit: int | None = None
    blended_tiles: tuple[int, ...] | None = None
    seed: int | None = None


def checked_options(
    source: Source, threads: int | None, shapes: Shapes | None, strict: bool, memory_limit: int | str | None = None
) -> Options:
    limit = None if memory_limit is None else in_bytes(memory_limit, "memory_limit")
    return Options(thread_count(threads), strict, typical_sizes(ports(source)[0], shapes), memory_limit=limit)


def accelerator(device: str, precision: str, graphs: bool) -> Device | None:
    """None for the CPU."""
    if device != "cpu":
        return open_device(device, precision, graphs)
    if precision != "fp32":
        raise InputError(f'precision {quoted(str(precision))} is not available on the CPU. Use "fp32".')
    return None


def typical_sizes(inputs: Sequence[Port], shapes: Shapes | None) -> dict[str, int]:
    """A value for the symbol of each input axis."""
    check_names(shapes or {}, inputs, "input")
    typical: dict[str, int] = {}
    for port in inputs:
        rank = len(port.shape or ())
        given = (shapes or {}).get(port.name, (1, *[TYPICAL_LENGTH] * rank)[:rank])
        if port.shape is not None and (len(given) != rank or any(int(n) != n or n < 0 for n in given)):
            raise InputError(f"the shape for input {quoted(port.name)} must be {rank} whole numbers, not {given!r}")
        typical |= {axis_symbol(port.name, axis): int(n) for axis, n in enumerate(given)}
    return typical
