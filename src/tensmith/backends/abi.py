"""What the targets of all back ends have in common, and what their kernels have."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from tensmith.graph import sizes
from tensmith.graph.sizes import Size
from tensmith.schedule.storage import Buffer


@dataclass(frozen=True, kw_only=True)
class BaseTarget:
    symbols: Mapping[str, int] = field(default_factory=dict)  # Typical values. They guide choices and restrict nothing.

    def typical(self, size: Size) -> int:
        return sizes.evaluate(size, lambda name: self.symbols.get(name, 64))


@dataclass(frozen=True, eq=False)
class Repeat:
    turns: Size


@dataclass(frozen=True)
class BaseCode:
    """What a kernel is launched with."""

    arguments: tuple[Size | Buffer, ...]  # A buffer takes two words: which base address, and the offset from it.
    tasks: Size
    blamed: tuple[str, ...]  # For each index that it checks, the node to name.
    detail: str
    scratch: Size = field(default=0, kw_only=True)
    shifts: Mapping[Buffer, Size] = field(default_factory=dict, kw_only=True)  # Elements by which an address is moved.
    reread: Size = field(default=0, kw_only=True)  # Bytes that it fetches beyond one pass over each buffer.
    repeat: Repeat | None = field(default=None, kw_only=True)  # The loop that it shares with its neighbours.

    @property
    def buffers(self) -> list[Buffer]:
        return [a.inside[0] if a.inside else a for a in self.arguments if isinstance(a, Buffer)]


Code = TypeVar("Code", bound=BaseCode)


def repeated(codes: Iterable[Code], turns: Size) -> list[Code]:
    """A loop that launches these kernels in order, `turns` times. For the CPU, where `Emitter.turn` counts the turns.

    Each launch is shared among the threads, and Ctrl-C is seen between turns.
    """
    repeat = Repeat(turns)
    return [replace(code, repeat=repeat) for code in codes]
