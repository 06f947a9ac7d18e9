"""Memory limits as people write them, and the report of how one was kept."""

import math
import numbers
import re
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from tensmith.errors import InputError, quoted

T = TypeVar("T")

_AMOUNT = re.compile(r"\s*([0-9]{1,18}(?:\.[0-9]*)?|\.[0-9]+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE | re.ASCII)
# A run that is over sooner shows no bar.
_PATIENCE = 1.0


@dataclass(frozen=True)
class Tiling:
    """How a call was cut up."""

    passes: int  # How often the image was gone over in tiles; 1 if it was not cut.
    tiles: int  # In the pass with the most.
    batch_parts: int
    memory: int | None  # Bytes of working memory.
    work: float  # An estimate, as a multiple of the work without tiles.
    approximate: bool = False

    def __str__(self) -> str:
        parts = f"{self.batch_parts} parts of the batch, each in " * (self.batch_parts > 1)
        passes = f"{self.passes} pass{'es' * (self.passes > 1)} of {'up to ' * (self.passes > 1)}{self.tiles} tile"
        memory = "" if self.memory is None else f", {shown(self.memory)} of working memory"
        kind = "approximate (blended)" if self.approximate else "exact"
        return f"{kind}: {parts}{passes}{'s' * (self.tiles > 1)}{memory}, about {self.work:.1f}x the work"


def in_bytes(amount: Any, option: str) -> int:
    """A number of bytes, or text such as "200MB" or "1.5 GiB"."""
    count = math.nan
    if isinstance(amount, str) and (match := _AMOUNT.fullmatch(amount)):
        count = float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index((match[2] or " ").lower())
    elif isinstance(amount, numbers.Real) and not isinstance(amount, bool):
        count = float(amount)
    if not 1 <= count < 2**62:
        raise InputError(f'{option} must be a positive amount such as "200MB" or "1.5GiB", not {quoted(str(amount))}')
    return round(count)


def shown(count: int) -> str:
    """Rounded up to three digits, so that it serves as a limit."""
    step = 10 ** max(len(str(count)) - 3, 0)
    count = -(-count // step) * step
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:g}{('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def with_bar(steps: Iterable[T], total: int, title: str) -> Iterator[T]:
    """On a terminal, a long run shows how far it is."""
    remaining, start = iter(steps), time.monotonic()
    for done, step in enumerate(remaining, 1):
        yield step
        if time.monotonic() - start > _PATIENCE and sys.stderr and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import track

            yield from track(remaining, title, total, completed=done, console=Console(stderr=True), transient=True)
