"""The layout in which the register tile reads a matrix."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import cast

import numpy as np

from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.language import Register
from tensmith.graph import sizes
from tensmith.graph.dtypes import Array
from tensmith.graph.expr import Expr
from tensmith.graph.sizes import Size
from tensmith.schedule.weights import PIECE_BYTES

# Bytes in a lane, whether it holds a float or four int8 weights.
LANE = 4
# An element of a packed matrix, by its step and column.
Reader = Callable[[Size, Size], Expr]


@dataclass(frozen=True)
class Panels:
    """How a matrix's columns are cut into panels, each stored as (depth, width) and padded with zeros."""

    columns: Size
    width: int
    last_width: int

    @property
    def count(self) -> Size:
        return sizes.ceildiv(self.columns, self.width)

    @property
    def padded(self) -> Size:
        return (self.count - 1) * self.width + self.last_width

    def offset(self, depth: int, step: Size, column: Size) -> Size:
        """Of an element of the packed matrix."""
        panel = column // self.width
        width = sizes.select(sizes.less(panel, self.count - 1), self.width, self.last_width)
        return panel * (depth * self.width) + step * width + column % self.width

    def pack(self, depth: int, columns_of: Callable[[slice], Array]) -> Iterator[Array]:
        """The panels, a few at a time. `columns_of` makes or picks those columns of the (depth, columns) matrix."""
        columns = cast(int, self.columns)
        whole, run = columns - columns % self.width, max(PIECE_BYTES // (LANE * self.width * max(depth, 1)), 1)
        for first in range(0, whole, run * self.width):
            end = min(first + run * self.width, whole)
            yield columns_of(slice(first, end)).reshape(depth, (end - first) // self.width, self.width).swapaxes(0, 1)
        if whole < columns:
            yield np.pad(columns_of(slice(whole, columns)), [(0, 0), (0, whole + self.last_width - columns)])

    def each_kind(self, k: Emitter, panel: Register, body: Callable[[int, Register | int], None]) -> None:
        """Runs `body(width, columns in use)` for a panel. A last one that differs gets code of its own."""
        if not isinstance(self.columns, int):
            body(self.width, (k.size(self.columns) - panel * self.width).at_most(self.width))
            return
        full, rest = divmod(self.columns, self.width)
        if full:
            with k.when(panel < full):
                body(self.width, self.width)
        if rest:
            with k.when(panel.equals(full)):
                body(self.last_width, rest)
