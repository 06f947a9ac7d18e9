"""The stages of a tiled program at the sizes of one call: what each holds, costs and reads, for many tiles at once."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tensmith.graph.arithmetic import OPERATIONS
from tensmith.graph.arrays import Array
from tensmith.runtime.program import Stage

# Integers of shape (2, axes, boxes): where each box starts and ends along the axes that may be cut.
Boxes: TypeAlias = Array
# Into how many parts each axis is cut.
Grid: TypeAlias = tuple[int, ...]

# Tiles whose boxes are worked out together.
_SLAB = 512
_NOWHERE = 2**62

_ON_ARRAYS: dict[str, Callable[..., Any]] = OPERATIONS | {
    "div": lambda a, b: a // np.where(b, b, _NOWHERE) * (b != 0),
    "mod": lambda a, b: np.where(b, a % np.where(b, b, 1), a),
    "min": np.minimum,
    "max": np.maximum,
    "nonnegative": lambda a: (a >= 0) * 1,
    "zero": lambda a: (a == 0) * 1,
    "select": np.where,
}


def tile_symbols(stage: int, axis: int) -> tuple[str, str]:
    """The start and the extent of the box that a stage is to compute."""
    return f"<tile {stage}.{axis} start>", f"<tile {stage}.{axis} extent>"


def held_symbols(stage: int, axis: int) -> tuple[str, str]:
    """The start and the extent of the box that a stage's memory holds."""
    return f"<held {stage}.{axis} start>", f"<held {stage}.{axis} extent>"


def bound(names: Callable[[int, int], tuple[str, str]], stage: int, box: Any) -> dict[str, Any]:
    """Values for those symbols."""
    spans = enumerate(zip(*box, strict=True))
    return {name: n for axis, (a, b) in spans for name, n in zip(names(stage, axis), (a, b - a), strict=True)}


def volumes(boxes: Boxes) -> Array:
    counted: Array = (boxes[1] - boxes[0]).prod(axis=0)
    return counted


def _whole(extents: Sequence[int], count: int = 1) -> Boxes:
    return np.array([[0] * len(extents), extents], np.int64).reshape(2, -1, 1).repeat(count, axis=2)


class Sized:
    """A stage, with all of its arithmetic that does not depend on the tile done."""

    def __init__(self, stage: Stage, symbols: Mapping[str, int]) -> None:
        self.stage, tape = stage, stage.tape
        values: list[Any] = [*map(symbols.get, tape.symbols), *tape.constants]
        self._left: list[tuple[int, Callable[..., Any], tuple[int, ...]]] = []
        for op, operands in tape.operations:
            known = [values[n] for n in operands]
            if None in known:
                self._left.append(
                    (len(values), np.floor_divide if op == "div" and known[1] else _ON_ARRAYS[op], operands)
                )
            values.append(None if None in known else OPERATIONS[op](*known))
        self._values = values
        self.shape: tuple[int, ...] = tuple(values[n] for n in stage.shape)
        self.axes, self.sources = len(stage.axes), [source for source, _ in stage.reads]
        self.whole = _whole([self.shape[axis] for axis in stage.axes])
        self.folded: list[int] = [values[n] for n in stage.folded]
        self.cell = math.prod(n for a, n in enumerate(self.shape) if a not in stage.axes) * stage.dtype.itemsize
        self.unit_work: float = values[stage.work] / max(int(volumes(self.whole)[0]) * math.prod(self.folded), 1)

    def domain(self, boxes: Boxes) -> Boxes:
        """What must be gone through to compute boxes of the value. For a fold, that has more axes."""
        return np.concatenate([boxes, _whole(self.folded, boxes.shape[2])], axis=1) if self.folded else boxes

    def reads(self, number: int, boxes: Boxes) -> Iterator[tuple[int, Boxes]]:
        """Empty boxes come inside out, so that they drop out of a union."""
        values, tile = list(self._values), bound(tile_symbols, number, boxes)
        for place, name in enumerate(self.stage.tape.symbols):
            values[place] = tile.get(name, values[place])
        for place, operation, operands in self._left:
            values[place] = operation(*[values[n] for n in operands])
        idle = (boxes[1] <= boxes[0]).any(axis=0)
        for source, edges in self.stage.reads:
            read = np.empty((2, len(edges) // 2, boxes.shape[2]), np.int64)
            for place, register in enumerate(edges):
                read[place % 2, place // 2] = values[register]
            empty = idle | (read[1] <= read[0]).any(axis=0)
            read[0, :, empty], read[1, :, empty] = _NOWHERE, 0
            yield source, read


def cut(boxes: Boxes, grid: Array, places: Array) -> Boxes:
    """The parts at `places` in a grid. Both have shape (axes, boxes)."""
    return np.stack([boxes[0] + (boxes[1] - boxes[0]) * (places + side) // grid for side in (0, 1)])


class Geometry:
    def __init__(self, stages: Sequence[Stage], results: Sequence[int], symbols: Mapping[str, int]) -> None:
        self.stages, self.results = [Sized(stage, symbols) for stage in stages], results
        self.wholes = {number: stage.whole[..., 0].tolist() for number, stage in enumerate(self.stages)}

    def needed(
        self, wanted: Mapping[int, Boxes], members: Collection[int], inside: Callable[[int], Boxes] | None = None
    ) -> dict[int, Boxes]:
        """The boxes that each of `members` must go through, for the `wanted` boxes of some of them.

        Boxes are bounds, and can be loose. `inside` cuts them down to those for which all that they read exists.
        """
        found = dict(wanted)
        for number in sorted(members, reverse=True):
            stage = self.stages[number]
            boxes = found.get(number, np.zeros((2, stage.axes, next(iter(wanted.values())).shape[2]), np.int64))
            boxes = np.stack([np.minimum(*boxes), boxes[1]])
            found[number] = stage.domain(boxes) if boxes.shape[1] == stage.axes else boxes
            if inside:
                found[number] = np.clip(found[number], *inside(number))
            for source, read in stage.reads(number, found[number]):
                if source in found:
                    read = np.stack([np.minimum(read[0], found[source][0]), np.maximum(read[1], found[source][1])])
                if source in members:
                    found[source] = read
        return found

    @property
    def batch(self) -> int:
        return max((self.stages[n].shape[0] for n in self.results if 0 in self.stages[n].stage.axes), default=1)

    def regions(self, parts: int, which: Sequence[int]) -> dict[int, Boxes]:
        """What is needed of every stage for some of the parts that the batch is cut into."""
        wanted = {}
        for number in self.results:
            stage = self.stages[number]
            grid, places = np.ones((stage.axes, 1), np.int64), np.zeros((stage.axes, len(which)), np.int64)
            if 0 in stage.stage.axes:
                grid[0], places[0] = parts, which
            wanted[number] = cut(stage.whole, grid, places)
        return self.needed(wanted, range(len(self.stages)))

    def tiles(
        self, regions: Mapping[int, Boxes], parts: range, targets: Sequence[int], members: Collection[int], grid: Grid
    ) -> Iterator[dict[int, Boxes]]:
        """The boxes of a pass over some parts of the batch, a slab of tiles at a time."""
        each, counts = math.prod(grid), np.array(grid, np.int64)[:, None]
        for first in range(parts.start * each, parts.stop * each, _SLAB):
            numbers = np.arange(first, min(first + _SLAB, parts.stop * each))
            part, *places = np.unravel_index(numbers, (parts.stop, *grid))
            chosen = np.array(places, np.int64).reshape(len(grid), len(numbers))
            region = partial(lambda part, number: regions[number][..., part], part)
            yield self.needed({number: cut(region(number), counts, chosen) for number in targets}, members, region)
