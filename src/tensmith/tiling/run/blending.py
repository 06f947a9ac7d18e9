"""Overlapping tiles that each go through the whole model and are faded into each other. The result is approximate."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensmith.errors import InputError, quoted
from tensmith.graph.arrays import Array
from tensmith.runtime.feeds import check_destination
from tensmith.tiling.run.limits import Tiling, with_bar

# Neighbours share at least one part in this many of a tile's side.
_OVERLAP = 4


def checked_tile(size: Any) -> tuple[int, ...] | None:
    sides = tuple(size) if isinstance(size, tuple | list) else (size,)
    if size is not None and not (sides and all(isinstance(n, int | np.integer) and n >= _OVERLAP for n in sides)):
        raise InputError(
            f"blended_tiles must be a size such as 512 or (512, 768), at least {_OVERLAP}, not {quoted(str(size))}"
        )
    return None if size is None else tuple(map(int, sides))


def _starts(extent: int, side: int) -> list[int]:
    """The last tile is moved back, so that all are of one size."""
    return [*range(0, extent - side, side - side // _OVERLAP), extent - side]


def _fades(starts: Sequence[int], side: int, extent: int) -> list[Array]:
    """Each tile's weights along one axis. At every position they add up to 1."""
    tent, total = np.minimum(np.arange(1, side + 1), np.arange(side, 0, -1)), np.zeros(extent)
    for start in starts:
        total[start : start + side] += tent
    return [(tent / total[start : start + side]).astype(np.float32) for start in starts]


def _tile_at(place: Sequence[int], starts: Sequence[list[int]], sides: Sequence[int]) -> Any:
    """The index of a tile in its image."""
    return ..., *(slice(along[n], along[n] + side) for along, n, side in zip(starts, place, sides, strict=True))


class _Canvas:
    """One output. It may be larger or smaller than the image, by a factor that its first tile shows."""

    def __init__(self, name: str, first: Any, starts: Sequence[list[int]], sides: Sequence[int], out: Any) -> None:
        is_float = isinstance(first, np.ndarray) and "float" in first.dtype.name
        if not is_float or first.ndim < len(sides) or not first.size:
            raise InputError(f"output {quoted(name)} is not an image of floats, so its tiles cannot be blended")
        self.sides, self.starts = first.shape[-len(sides) :], []
        for along, side, own in zip(starts, sides, self.sides, strict=True):
            if len(along) > 1 and own < _OVERLAP:
                raise InputError(f"output {quoted(name)} has tiles of shape {first.shape}, too small to be blended")
            self.starts.append([start * own // side for start in along])
        extents = [along[-1] + own for along, own in zip(self.starts, self.sides, strict=True)]
        self.fades = list(map(_fades, self.starts, self.sides, extents))
        shape = (*first.shape[: -len(sides)], *extents)
        self.array: Array = np.empty(shape, first.dtype) if out is None else out
        check_destination(name, self.array, np.broadcast_to(first.flat[0], shape))
        self.array[...] = 0

    def add(self, tile: Array, place: Sequence[int]) -> None:
        for fade in np.ix_(*(along[n] for along, n in zip(self.fades, place, strict=True))):
            tile *= fade
        self.array[_tile_at(place, self.starts, self.sides)] += tile


def run_blended(
    run: Callable[[Mapping[str, Any]], dict[str, Any]],
    feeds: Mapping[str, Any],
    out: Mapping[str, Array],
    size: tuple[int, ...],
) -> tuple[dict[str, Any], Tiling]:
    """The image is the largest input of the highest rank. Inputs of its height and width are cut with it."""
    arrays = {name: x for name, x in feeds.items() if isinstance(x, np.ndarray) and x.ndim > 2}
    image = max(arrays.values(), key=lambda x: (x.ndim, x.size), default=None)
    if image is None or len(size) not in (1, image.ndim - 2):
        raise InputError(f"blended tiles of size {size} need an input of shape (batch, channels, ...) to match")
    if any(np.may_share_memory(x, y) for x in arrays.values() for y in out.values()):
        raise InputError("blended tiles cannot be written over their input")
    extents = image.shape[2:]
    sides = list(map(min, itertools.cycle(size), extents))
    starts = [_starts(extent, side) if extent > side else [0] for extent, side in zip(extents, sides, strict=True)]
    count = math.prod(map(len, starts))
    report = Tiling(1, count, 1, None, round(count * math.prod(sides) / max(math.prod(extents), 1), 2), True)
    canvases: dict[str, _Canvas] = {}
    for place in with_bar(itertools.product(*(range(len(along)) for along in starts)), count, str(report)):
        tiles = {name: x[_tile_at(place, starts, sides)] for name, x in arrays.items() if x.shape[2:] == extents}
        for name, tile in run({**feeds, **tiles}).items():
            if name not in canvases:
                canvases[name] = _Canvas(name, tile, starts, sides, out.get(name))
            canvases[name].add(tile, place)
    return {name: canvas.array for name, canvas in canvases.items()}, report
