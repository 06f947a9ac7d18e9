"""What a compilation is asked for. It is checked once, and imports no compiler stage, so a cache hit stays quick."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from tensmith.backends.cpu.isa import PRECISIONS, InstructionSet, best_for_host
from tensmith.errors import InputError, quoted
from tensmith.rewrite.settings import TYPICAL_LENGTH, Settings
from tensmith.runtime.feeds import check_names
from tensmith.runtime.pool import thread_count
from tensmith.runtime.program import Port, axis_symbol
from tensmith.runtime.seeds import checked_seed
from tensmith.tiling.run.blending import checked_tile
from tensmith.tiling.run.limits import in_bytes

if TYPE_CHECKING:
    from tensmith.runtime.device.device import Device

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Options:
    """Its `repr` is part of the cache's key, so a new field is too."""

    threads: int
    strict: bool = False
    shapes: Shapes = field(default_factory=dict)
    isa: InstructionSet = field(default_factory=best_for_host)
    search: Settings = field(default_factory=Settings)
    device: Device | None = None  # None for the CPU.
    memory_limit: int | None = None
    blended_tiles: tuple[int, ...] | None = None
    seed: int | None = None
    tune: bool = False
    arithmetic: str = "fast"
    without_methods: tuple[str, ...] = ()  # By name.
    last_position: tuple[str, ...] = ()  # Outputs.
    library_system: str | None = None  # If the programs are for a C library: where that runs, as in `sys.platform`.

    @staticmethod
    def of(
        device: str = "cpu",
        *,
        threads: int | None = None,
        precision: str = "fp32",
        shapes: Shapes | None = None,
        tune: bool = False,
        strict: bool = False,
        graphs: bool = True,
        memory_limit: int | str | None = None,
        blended_tiles: int | Sequence[int] | None = None,
        seed: int | None = None,
        arithmetic: str = "fast",
        last_position: str | Sequence[str] = (),
    ) -> Options:
        """From the arguments of `tensmith.compile`."""
        if device == "cpu" and precision != "fp32" and arithmetic == "plain":
            raise InputError(
                f'arithmetic "plain" keeps float32, so it cannot go with precision {quoted(str(precision))}'
            )
        return Options(
            device=_accelerator(device, precision, graphs),
            isa=replace(best_for_host(), precision=precision if device == "cpu" else "fp32"),
            threads=thread_count(threads),
            strict=bool(strict),
            shapes=_checked_shapes(shapes or {}),
            memory_limit=None if memory_limit is None else in_bytes(memory_limit, "memory_limit"),
            blended_tiles=checked_tile(blended_tiles),
            seed=checked_seed(seed),
            tune=bool(tune),
            arithmetic=checked_arithmetic(arithmetic),
            last_position=_checked_names(last_position),
        )

    def for_processor(self, isa: InstructionSet) -> Options:
        """The precision is the compilation's, so it stays."""
        return replace(self, isa=replace(isa, precision=self.isa.precision))

    @property
    def is_plain(self) -> bool:
        return self.arithmetic == "plain"


def checked_arithmetic(arithmetic: object) -> str:
    if arithmetic not in ("fast", "plain"):
        raise InputError(f'arithmetic must be "fast" or "plain", not {quoted(str(arithmetic))}')
    return str(arithmetic)


def _accelerator(device: str, precision: str, graphs: bool) -> Device | None:
    if device != "cpu":
        from tensmith.runtime.device.device import open_device

        return open_device(device, precision, graphs)
    if precision not in PRECISIONS:
        raise InputError(
            f"precision {quoted(str(precision))} is not available on the CPU. Use {', '.join(map(quoted, PRECISIONS))}."
        )
    return None


def _checked_names(given: str | Sequence[str]) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise InputError('last_position must name one output or several, as in last_position="logits"')
    return tuple(names)


def _checked_shapes(shapes: Shapes) -> Shapes:
    try:
        return {name: tuple(shape) for name, shape in shapes.items()}
    except (AttributeError, TypeError):
        raise InputError('shapes must give a shape for each input\'s name, as in {"x": (1, 3, 224, 224)}') from None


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
