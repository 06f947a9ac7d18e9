"""Shares one block of memory among buffers whose lifetimes do not overlap."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Sequence
from functools import reduce
from operator import itemgetter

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
    # By size, and of equal cells the one freed last comes last: it is the likeliest to be in cache.
    free: list[tuple[int, int]] = []
    by_size = itemgetter(0)

    def take(needed: int) -> int:
        """Growing a cell costs memory. Among those that are large enough, a tight fit leaves the big ones free."""
        if not free:
            tenants.append({0: 0})
            return len(tenants) - 1
        size, _ = free[min(bisect_left(free, needed, key=by_size), len(free) - 1)]
        return free.pop(bisect_right(free, size, key=by_size) - 1)[1]

    for place, touched in enumerate(uses):
        for buffer in (b for b in touched if b not in cells):
            needed = typical(buffer.bytes)
            cells[buffer] = cell = take(needed)
            tenants[cell][buffer.bytes] = needed
        for cell in (cells[buffer] for buffer in dict.fromkeys(touched) if last[buffer] == place):
            insort(free, (max(tenants[cell].values()), cell), key=by_size)
    return cells, [sizes.round_up(reduce(sizes.maximum, cell), ALIGNMENT) for cell in tenants]
