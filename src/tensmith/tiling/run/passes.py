"""One pass over the image: the ways to cut it into tiles, and the memory and work that each way takes."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from tensmith.graph.arrays import Array
from tensmith.runtime.program import ALIGNMENT
from tensmith.tiling.run.geometry import Boxes, Geometry, Grid, cut, volumes

# The bytes that a stage's kernels need for themselves to compute one box.
Workspace: TypeAlias = Callable[[int, Boxes], int]
# Bytes, and the first and last moment at which they are in use.
Allocation: TypeAlias = tuple[int, int, int]

# Starting a stage's kernels from Python takes as long as this many FLOPs.
LAUNCH_WORK = 3e7
# Smaller or more tiles would save little memory, and take for ever.
_FEWEST_POSITIONS, _MOST_TILES = 256, 1 << 16
# Neighbouring tiles in the middle, which meet strides at different phases, stand for a whole grid.
_SAMPLES = 3
WORKSPACE = -1


def packed(allocations: Mapping[int, Allocation], taken: Sequence[tuple[int, int]] = ()) -> tuple[dict[int, int], int]:
    """An offset for each, clear of the byte ranges that are `taken`, and the end of the highest. Largest first."""
    offsets, top = {}, max((end for _, end in taken), default=0)
    in_use: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for key, (size, first, last) in sorted(allocations.items(), key=lambda item: -item[1][0]):
        offset, size = 0, -(-size // ALIGNMENT) * ALIGNMENT
        for start, end in sorted({*taken, *(span for moment in range(first, last + 1) for span in in_use[moment])}):
            if offset + size <= start:
                break
            offset = max(offset, end)
        for moment in range(first, last + 1):
            in_use[moment].append((offset, offset + size))
        offsets[key], top = offset, max(top, offset + size)
    return offsets, top


def _grids(extents: Sequence[int], most: float) -> Iterator[Grid]:
    """Ever finer: square tiles, which overlap least, and strips, for operators that read whole rows or columns."""
    long = [axis for axis, extent in enumerate(extents) if extent > 1]
    yield (1,) * len(extents)
    for axes in (long, *([axis] for axis in long if len(long) > 1)):
        grid = [1] * len(extents)
        while axes and math.prod(grid) < most:
            axis = max(axes, key=lambda axis: extents[axis] / grid[axis])
            if grid[axis] == extents[axis]:
                break
            grid[axis] = min(math.ceil(grid[axis] * 1.15), extents[axis])
            yield tuple(grid)


class Estimates(NamedTuple):
    """For each of some grids. The first is one tile."""

    grids: list[Grid]
    memory: Array
    work: Array


class Choice(NamedTuple):
    grid: Grid
    memory: float
    excess: float  # Bytes by which it is too large.
    work: float
    overlap: float  # The work that one tile would not have.


class Part:
    """One part of the batch, as large as any: what estimates are made for."""

    def __init__(self, geometry: Geometry, parts: int, workspace: Workspace) -> None:
        self.geometry, self.parts, self.workspace = geometry, parts, workspace
        self.regions, stages = geometry.regions(parts, [parts - 1]), list(enumerate(geometry.stages))
        self.positions = [int(volumes(self.regions[n])[0]) for n, _ in stages]
        self.bytes = [int(volumes(self.regions[n][:, : s.axes])[0]) * s.cell for n, s in stages]
        self.work = [self.positions[n] * s.unit_work for n, s in stages]

    @cached_property
    def workspaces(self) -> list[tuple[int, int]]:
        """For one position of each stage, and for all of them."""
        boxes = [self.regions[number][..., 0] for number in range(len(self.work))]
        return [(self.workspace(n, np.minimum(box, box[0] + 1)), self.workspace(n, box)) for n, box in enumerate(boxes)]


class Pass:
    """Computes `targets` tile by tile. The other `members` exist only as tiles; whatever else they read is kept."""

    def __init__(self, part: Part, targets: tuple[int, ...], members: tuple[int, ...]) -> None:
        self.part, self.targets, self.members = part, targets, members
        last = {source: moment for moment, n in enumerate(members) for source in part.geometry.stages[n].sources}
        self._lives = {n: (moment, last[n]) for moment, n in enumerate(members) if n not in targets}

    def _estimate(self, grids: list[Grid], positions: Mapping[int, Array]) -> Estimates:
        part, changes = self.part, np.zeros((len(self.members) + 1, len(grids)))
        work, workspace = np.zeros(len(grids)), np.zeros(len(grids))
        for number in self.members:
            stage, (least, most) = part.geometry.stages[number], part.workspaces[number]
            work += positions[number] * stage.unit_work + LAUNCH_WORK
            workspace = np.maximum(
                workspace, least + (most - least) / max(part.positions[number], 1) * positions[number]
            )
            if life := self._lives.get(number):
                changes[life[0]] += positions[number] * stage.cell
                changes[life[1] + 1] -= positions[number] * stage.cell
        return Estimates(grids, changes.cumsum(axis=0).max(axis=0) + workspace, work * [math.prod(g) for g in grids])

    @cached_property
    def _uncut(self) -> Estimates:
        grid = (1,) * self.part.regions[self.targets[0]].shape[1]
        return self._estimate([grid], {n: np.array([self.part.positions[n]], float) for n in self.members})

    @cached_property
    def _for_all_grids(self) -> Estimates:
        regions = {number: self.part.regions[number] for number in self.targets}
        extents = np.max([box[1, :, 0] - box[0, :, 0] for box in regions.values()], axis=0).tolist()
        most = min(max(self.part.positions[number] for number in self.members) / _FEWEST_POSITIONS, _MOST_TILES)
        grids = list(dict.fromkeys(_grids(extents, most)))
        counts = np.array(grids, np.int64).reshape(len(grids), -1).T.repeat(_SAMPLES, axis=1)
        places = ((counts - 1) // 2 + np.arange(counts.shape[1]) % _SAMPLES) % counts
        boxes = self.part.geometry.needed({n: cut(box, counts, places) for n, box in regions.items()}, self.members)
        return self._estimate(grids, {n: volumes(b).reshape(-1, _SAMPLES).max(axis=1) * 1.0 for n, b in boxes.items()})

    def best(self, room: float) -> Choice:
        """Of the grids that exceed the room by the least, the one with the least work."""
        grids, memory, work = self._uncut if self._uncut.memory[0] <= room else self._for_all_grids
        excess = np.maximum(memory - room, 0)
        best = np.lexsort((work, excess))[0]
        return Choice(grids[best], *map(float, (memory[best], excess[best], work[best], work[best] - work[0])))

    def allocations(self, regions: Mapping[int, Boxes], grid: Grid) -> dict[int, Allocation]:
        """The memory for the largest tile of each member, found by going through them all."""
        geometry, largest = self.part.geometry, dict[int, tuple[int, Boxes]]()
        for boxes in geometry.tiles(regions, range(self.part.parts), self.targets, self.members, grid):
            for number in self.members:
                tile = int((counts := volumes(boxes[number])).argmax())
                if number not in largest or counts[tile] > largest[number][0]:
                    largest[number] = int(counts[tile]), boxes[number][..., tile].copy()
        workspace = max(self.part.workspace(number, box) for number, (_, box) in largest.items())
        tiles = {n: (largest[n][0] * geometry.stages[n].cell, *life) for n, life in self._lives.items()}
        return tiles | {WORKSPACE: (workspace, 0, len(self.members) - 1)}
