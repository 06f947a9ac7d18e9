"""The methods of MatMul and convolution."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

from tensmith.backends.triton import costs
from tensmith.backends.triton.abi import Target, power_of_two
from tensmith.backends.triton.methods.method import Extents, Method, Tiling
from tensmith.graph import sizes
from tensmith.graph.dtypes import INT8
from tensmith.graph.sizes import Size

# The join has a load in flight for each part.
PARTS = (2, 3, 4, 6, 8, 12, 16)
# To take a code from its byte, convert it and scale it.
DECODING = 4


class _Blocks(Method):
    """Each block sums a tile of the result, over the whole depth or over one part of it."""

    def __init__(self, name: str, splits: bool) -> None:
        self.name, self.splits = name + " split" * splits, splits

    def described(self, tiling: Tiling) -> str:
        return f"{self.name} in {tiling.parts}" if self.splits else self.name

    @abstractmethod
    def shapes(self, layer: Extents, target: Target) -> Iterator[Tiling]: ...

    @abstractmethod
    def step(self, layer: Extents, tiling: Tiling, target: Target) -> tuple[int, int, int]:
        """The cycles that a step computes and that it waits, and the blocks that fit in a core."""

    def declines(self, layer: Extents, target: Target) -> str | None:
        if layer.untiled:
            return layer.untiled
        if target.hardware.wide_tiles:
            return "the interpreter is quicker with wide tiles"
        return None if any(self.tilings(layer, target)) else "its depth is a single step"

    def tilings(self, layer: Extents, target: Target) -> Iterator[Tiling]:
        for shape in self.shapes(layer, target):
            steps = cast(int, sizes.ceildiv(layer.depth, shape.depth))
            # No part is left without a step.
            counts = (n for n in PARTS if -(-steps // n) * (n - 1) < steps) if self.splits else (1,)
            yield from (replace(shape, parts=n) for n in counts)

    def time(self, layer: Extents, tiling: Tiling, target: Target) -> Size:
        rows, columns, parts = tiling.rows, tiling.columns, tiling.parts
        blocks = layer.stack * sizes.ceildiv(layer.rows, rows) * sizes.ceildiv(layer.columns, columns) * parts
        steps = sizes.ceildiv(layer.depth, tiling.depth * parts)
        computing, waiting, resident = self.step(layer, tiling, target)
        computing += columns * tiling.depth * DECODING // costs.OPERATIONS if layer.codes else 0
        fetching = tiling.depth * (rows * layer.dtype.itemsize + columns * layer.weight_bits // 8) // costs.CACHE_BYTES
        storing = rows * columns * (4 if parts > 1 else layer.dtype.itemsize) // costs.SHARED_CACHE_BYTES
        busy = steps * max(computing, fetching) + storing
        time = costs.launch_time(blocks, busy, (steps - 1) * waiting, target, resident)
        weights = layer.stack * layer.columns * layer.depth * layer.weight_bits // 8
        from_memory = weights // (costs.MEMORY_BYTES * target.hardware.cores)
        time += sizes.maximum(from_memory - time * 3 // 4, 0)  # Most of the launch overlaps with fetching them.
        partial_sums = 4 * parts * layer.stack * layer.rows * layer.columns
        return time + costs.pass_time(partial_sums, target) if parts > 1 else time


class Tiles(_Blocks):
    """A product of tiles in each step, on the tensor cores if the precision allows."""

    def __init__(self, rows: int, columns: int, depth_bytes: int, stages: int, splits: bool) -> None:
        super().__init__(f"{rows}x{columns}", splits)
        self._rows, self._columns, self._depth_bytes, self._stages = rows, columns, depth_bytes, stages

    def declines(self, layer: Extents, target: Target) -> str | None:
        if self._rows > 64 and not target.uses_tensor_cores(layer.dtype):
            return "without tensor cores it would not fit the registers"
        if self._columns > 64 >= cast(int, layer.columns):
            return "the layer has no more than 64 columns"
        return super().declines(layer, target)

    def shapes(self, layer: Extents, target: Target) -> Iterator[Tiling]:
        rows, columns = self._rows, power_of_two(cast(int, layer.columns), 16, self._columns)
        if target.uses_tensor_cores(layer.dtype):  # A thread holds at most 64 sums.
            depth, stages = self._depth_bytes // layer.dtype.itemsize, self._stages
            warps = 8 if rows * columns > 64 * 64 else 4
        else:  # Plain multiply-adds also keep their rows and columns of both operands in registers.
            depth, stages, warps = 32 if layer.dtype == INT8 else 16, 2, 8 if rows * columns > 32 * 32 else 4
        if layer.codes and layer.codes.block:
            depth = power_of_two(layer.codes.block, 16, depth)
        yield Tiling(rows, columns, depth, min(warps, rows * columns // 128), stages)

    def step(self, layer: Extents, tiling: Tiling, target: Target) -> tuple[int, int, int]:
        held = tiling.stages * (tiling.rows + tiling.columns) * tiling.depth * layer.dtype.itemsize
        resident = min(max(costs.SHARED_BYTES // held, 2), costs.RESIDENT * 2 // tiling.warps)
        computing = costs.multiplying(tiling.rows * tiling.columns * tiling.depth, layer.dtype, target)
        return computing, costs.STALL if tiling.stages > 2 else costs.FETCH // 2, resident


class ByRows(_Blocks):
    """A block multiplies one row by a few columns, lane by lane. For one row, a tile would be 15/16 empty."""

    # The weights of a step: 16 for each thread. Of codes, a step takes up to this many blocks.
    WEIGHTS, MOST_BLOCKS = 2048, 16
    # Columns that lie side by side are at least one load wide.
    LOAD_BITS = 128

    def __init__(self, splits: bool) -> None:
        super().__init__("by rows", splits)

    def declines(self, layer: Extents, target: Target) -> str | None:
        if layer.is_convolution or layer.dtype == INT8:
            return "it is not a MatMul of floats"
        return super().declines(layer, target)

    def shapes(self, layer: Extents, target: Target) -> Iterator[Tiling]:
        runs_along_depth = target.uses_tensor_cores(layer.dtype) and not layer.codes
        least = 4 if runs_along_depth else self.LOAD_BITS // max(layer.weight_bits, 8)
        for most_columns in least, 2 * least, 4 * least:
            columns, depth = power_of_two(cast(int, layer.columns), 1, most_columns), cast(int, layer.depth)
            if layer.codes and (block := layer.codes.block):
                most = min(self.MOST_BLOCKS, max(4 * self.WEIGHTS // (block * columns), 1))
                yield Tiling(1, columns, block * max(n for n in range(1, most + 1) if depth // block % n == 0), 4)
            else:
                yield Tiling(1, columns, power_of_two(depth, 16, self.WEIGHTS // columns), 4)

    def step(self, layer: Extents, tiling: Tiling, target: Target) -> tuple[int, int, int]:
        return tiling.columns * tiling.depth // costs.OPERATIONS, costs.FETCH, costs.RESIDENT


class WideTiles(Method):
    """The interpreter pays for each operation, whatever its size."""

    name = "wide tiles"

    def declines(self, layer: Extents, target: Target) -> str | None:
        return layer.untiled or (None if target.hardware.wide_tiles else "they fit only the interpreter")

    def tilings(self, layer: Extents, target: Target) -> Iterator[Tiling]:
        rows = 64 if target.is_plain else power_of_two(cast(int, layer.rows), 16, 1024)
        yield Tiling(rows, power_of_two(cast(int, layer.columns), 16, 512), 2048 // layer.dtype.itemsize, 1)

    def time(self, layer: Extents, tiling: Tiling, target: Target) -> Size:
        return 1


class AsLoops(Method):
    """Through the operator's index map, in float32."""

    name = "loops"

    def declines(self, layer: Extents, target: Target) -> str | None:
        return None if layer.untiled else "it is a product of tiles"

    def tilings(self, layer: Extents, target: Target) -> Iterator[Tiling]:
        yield Tiling(1, 1, 1, 1)

    def time(self, layer: Extents, tiling: Tiling, target: Target) -> Size:
        return costs.pass_time(4 * layer.stack * layer.rows * layer.columns * layer.depth, target)
