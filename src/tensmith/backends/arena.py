"""Shares one block of memory among buffers whose lifetimes do not overlap."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from tensmith.graph import sizes
from tensmith.graph.sizes import Size
from tensmith.runtime.program import ALIGNMENT
from tensmith.schedule.storage import Buffer


def plan_arena(
    uses: Sequence[Sequence[Buffer]], typical: Callable[[Size], int]
) -> tuple[dict[Buffer, int], list[Size]]:
    """Given the buffers that each launch touches: the cell of each buffer, and the bytes of each cell.

    Cells are assigned once, so a new shape only has to add up their sizes.
    """
    last = {buffer: place for place, touched in enumerate(uses) for buffer in touched}
    cells: dict[Buffer, int] = {}
    tenants: list[dict[Size, int]] = []
    free: list[int] = []

    def misfit(cell: int, needed: int) -> tuple[int, int]:
        """Growing a cell costs memory. Among those that are large enough, a tight fit leaves the big ones free."""
        size = max(tenants[cell].values())
        return max(needed - size, 0), size

    for place, touched in enumerate(uses):
        for buffer in (b for b in touched if b not in cells):
            needed = typical(buffer.bytes)
            if not free:
                free.append(len(tenants))
                tenants.append({0: 0})
            # Of equal cells, the one freed last is the likeliest to be in cache.
            cells[buffer] = cell = min(reversed(free), key=lambda cell: misfit(cell, needed))
            free.remove(cell)
            tenants[cell][buffer.bytes] = needed
        free += [cells[buffer] for buffer in dict.fromkeys(touched) if last[buffer] == place]
    return cells, [sizes.round_up(reduce(sizes.maximum, cell), ALIGNMENT) for cell in tenants]
