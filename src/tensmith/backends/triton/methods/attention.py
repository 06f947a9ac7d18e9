"""The methods of attention. A tiling's rows are queries, and each step takes `columns` keys."""

from collections.abc import Iterator
from typing import cast

from tensmith.backends.triton import costs
from tensmith.backends.triton.abi import Target, power_of_two
from tensmith.backends.triton.methods.method import Extents, Method, Tiling
from tensmith.graph import sizes
from tensmith.graph.sizes import Size

MOST_STRETCHES = 32
# For each score: its mask, maximum, exponential and sum.
SOFTMAX = 12


def stretches(layer: Extents, tiling: Tiling, target: Target) -> Size:
    """Of the keys, for each block of queries: enough to give every core a block, and none without a step."""
    blocks = sizes.maximum(layer.stack * sizes.ceildiv(layer.rows, tiling.rows), 1)
    wanted = sizes.minimum(sizes.ceildiv(target.hardware.cores, blocks), sizes.ceildiv(layer.columns, tiling.columns))
    return sizes.clamp(wanted, 1, tiling.parts) if tiling.parts > 1 else 1


class Queries(Method):
    """A block takes some queries through all the keys, or through one stretch of them."""

    def __init__(self, rows: int, splits: bool) -> None:
        self.name, self.splits, self._rows = f"{rows} queries" + " split" * splits, splits, rows

    def declines(self, layer: Extents, target: Target) -> str | None:
        if target.hardware.wide_tiles != (self._rows > 64):
            return "the interpreter is quicker with wide tiles" if self._rows <= 64 else "they fit only the interpreter"
        if self._rows == 64 and not target.uses_tensor_cores(layer.dtype):
            return "without tensor cores it would not fit the registers"
        if self._rows == 16 and target.is_plain and target.uses_tensor_cores(layer.dtype):
            return 'the arithmetic is "plain"'
        return None

    def tilings(self, layer: Extents, target: Target) -> Iterator[Tiling]:
        depth, parts = power_of_two(cast(int, layer.depth), 16, 128), MOST_STRETCHES if self.splits else 1
        if target.hardware.wide_tiles:
            keys, warps = self._rows, 1
        elif target.uses_tensor_cores(layer.dtype):
            keys, warps = 64 if depth * layer.dtype.itemsize <= 128 else 32, 4
        else:
            keys, warps = 16, 4 if depth <= 64 else 8
        yield Tiling(self._rows, keys, depth, warps, 2, parts)

    def time(self, layer: Extents, tiling: Tiling, target: Target) -> Size:
        parts, scores = stretches(layer, tiling, target), tiling.rows * tiling.columns
        steps = sizes.ceildiv(sizes.ceildiv(layer.columns, tiling.columns), parts)
        computing = costs.multiplying(2 * scores * tiling.depth, layer.dtype, target)
        fetching = 2 * tiling.columns * tiling.depth * layer.dtype.itemsize // costs.CACHE_BYTES
        step = max(computing + scores * SOFTMAX // costs.OPERATIONS, fetching)
        blocks = layer.stack * sizes.ceildiv(layer.rows, tiling.rows) * parts
        # The second product of a step waits for the first.
        time = costs.launch_time(blocks, steps * step, steps * costs.FETCH, target, resident=3)
        partial_sums = 4 * parts * layer.stack * layer.rows * tiling.depth
        return time + costs.pass_time(partial_sums, target) if self.splits else time
