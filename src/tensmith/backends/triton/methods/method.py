"""What a method is on a device. To add one, write its class and list it in `choice.py`."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from tensmith.backends.choice import BaseMethod
from tensmith.backends.triton.abi import Target
from tensmith.graph.dtypes import DType
from tensmith.graph.sizes import Size


@dataclass(frozen=True)
class Codes:
    """Weights that stay compressed."""

    bits: int
    block: int | None  # The steps of the depth that share a scale, if they fill whole bytes and the depth evenly.


@dataclass(frozen=True)
class Extents:
    """`stack` products of `rows` by `columns`. In an attention, those are the queries and the keys."""

    stack: Size
    rows: Size
    columns: Size
    depth: Size  # In an attention, the wider of its two heads.
    dtype: DType  # What operands are converted to.
    is_convolution: bool = False
    untiled: str | None = None  # Why it is no product of tiles.
    codes: Codes | None = None

    def at(self, number: Callable[[Size], int]) -> Extents:
        """With numbers for its sizes."""
        stack, rows, columns, depth = (max(number(n), 1) for n in (self.stack, self.rows, self.columns, self.depth))
        return replace(self, stack=stack, rows=rows, columns=columns, depth=depth)

    @property
    def weight_bits(self) -> int:
        return self.codes.bits if self.codes else 8 * self.dtype.itemsize


@dataclass(frozen=True)
class Tiling:
    """What one block does."""

    rows: int
    columns: int
    depth: int  # Of a step of its loop.
    warps: int
    stages: int = 1  # The steps whose operands it holds at once.
    parts: int = 1  # The blocks that share a sum, or the most that may. A second kernel joins their results, in order.


class Method(BaseMethod[Extents, Target]):
    """One family of tilings. Costs are in the cycles of `costs.py`."""

    @abstractmethod
    def tilings(self, layer: Extents, target: Target) -> Iterable[Tiling]:
        """For a layer that it does not decline, whose sizes are numbers."""

    @abstractmethod
    def time(self, layer: Extents, tiling: Tiling, target: Target) -> Size: ...

    def described(self, tiling: Tiling) -> str:
        return self.name

    def tiling(self, layer: Extents, target: Target) -> Tiling:
        return min(self.tilings(layer, target), key=lambda each: target.typical(self.time(layer, each, target)))

    def cost(self, layer: Extents, target: Target) -> Size:
        return self.time(layer, self.tiling(layer, target), target)
