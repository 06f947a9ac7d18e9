"""What calibration measures. Every summary has a fixed size, however many samples stream through it."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tensmith.graph.dtypes import FLOAT32, INT8, UINT8, Array, DType
from tensmith.graph.nodes import Value
from tensmith.tools.compress.layers import Layer
from tensmith.tools.compress.network import Network
from tensmith.tools.compress.samples import Samples

# Half are for each sign and half of those may be empty, which leaves eight for each step of a grid over the rest.
_BINS = 8192
# A range should hold for this many times the data that it saw, but is widened by at most the second factor: one bit.
_FORESIGHT, _MOST_HEADROOM = 6, 2
# Rounding errors cancel in the sums and means that follow. Clipping errors all have one sign, so they add up.
_CLIPPING_HARM = 8
# The covariances that are gathered in one pass over the data may take this much memory.
_COVARIANCE_BYTES = 1 << 30
# A covariance is estimated from about this many rows for each of its own, and at least the second number.
_ROWS_PER_DEPTH, _FEWEST_ROWS = 4, 8192
# With fewer, adding them to a large covariance waits for memory.
_ROWS_PER_UPDATE = 1024
# Variances are raised by this share, so that a covariance can be factorised in float32, and by the second share for
# each column that there is per row.
_DAMPING, _SHRINKAGE = 0.01, 0.15


class ChannelStats:
    """The peak, the mean and the mean square of each channel. `half_peak` is over every other batch."""

    def __init__(self, axis: int) -> None:
        self._axis, self._count, self._batches = axis, 0, 0
        self.peak: Array = np.zeros(1)
        self.half_peak: Array = np.zeros(1)
        self._sum: Array = np.zeros(1)
        self._squares: Array = np.zeros(1)

    def add(self, x: Array) -> None:
        x = x.reshape(math.prod(x.shape[: self._axis]), x.shape[self._axis], math.prod(x.shape[self._axis + 1 :]))
        if not np.isfinite(peak := np.abs(x).max((0, 2), initial=0)).all():
            x = np.nan_to_num(x, posinf=0, neginf=0)
            peak = np.abs(x).max((0, 2))
        self.peak = np.maximum(self.peak, peak)
        if self._batches % 2 == 0:
            self.half_peak = np.maximum(self.half_peak, peak)
        self._batches += 1
        self._sum = self._sum + x.sum((0, 2))
        self._squares = self._squares + np.einsum("ncs,ncs->c", x, x)
        self._count += x.shape[0] * x.shape[2]

    @property
    def power(self) -> Array:
        return self._squares / max(self._count, 1)

    @property
    def variance(self) -> Array:
        return np.asarray(np.maximum(self.power - (self._sum / max(self._count, 1)) ** 2, 0))


@dataclass(frozen=True)
class Grid:
    """The 256 values that an activation is rounded to."""

    scale: float
    zero_point: int
    dtype: DType

    def rounded(self, x: Array) -> Array:
        low = np.iinfo(self.dtype).min - self.zero_point
        return np.asarray(np.clip(np.rint(x / self.scale), low, low + 255) * self.scale)


def _headroom(extremes: Sequence[float]) -> float:
    """From a k-th of the data to all of it, the peak grew from about the k-th largest. It will grow on like that.

    A bounded value, such as a pixel or a Relu6, gets none.
    """
    peak = max(extremes, default=0)
    return peak / max(min(extremes), peak / _MOST_HEADROOM) if peak else 1


class Histogram:
    """Of the elements that are not 0, which every grid holds exactly. Its range doubles when it must."""

    def __init__(self) -> None:
        self._counts, self._reach = np.zeros(_BINS), 0.0
        self._below, self._above = list[float](), list[float]()  # How far the few furthest batches went from 0.
        self.is_finite = True

    def add(self, x: Array) -> None:
        low, high = float(x.min(initial=0)), float(x.max(initial=0))
        self.is_finite &= math.isfinite(low) and math.isfinite(high)
        if not self.is_finite or max(-low, high) < 1e-20:
            return
        self._below = heapq.nlargest(_FORESIGHT, [*self._below, -low])
        self._above = heapq.nlargest(_FORESIGHT, [*self._above, high])
        self._reach = self._reach or max(-low, high) * 1.001
        while max(-low, high) * 1.001 > self._reach:
            self._counts = np.pad(self._counts.reshape(-1, 2).sum(1), _BINS // 4)
            self._reach *= 2
        places = x.ravel() * np.float32(_BINS / 2 / self._reach) + np.float32(_BINS / 2)
        self._counts += np.bincount(places.astype(np.intp), minlength=_BINS)
        self._counts[_BINS // 2] -= np.count_nonzero(x == 0)

    def grid(self, symmetric: bool) -> Grid:
        """The one with the least error on data to come: rounding inside the range, against clipping outside it."""
        centres = ((np.arange(_BINS) + 0.5) / _BINS * 2 - 1) * self._reach
        centres *= np.where(centres < 0, _headroom(self._below), _headroom(self._above))
        low, high = (max(side, default=0) * _headroom(side) for side in (self._below, self._above))
        shares = np.geomspace(1, 0.1, 48)

        def outside(values: Array, ends: Array) -> Array:
            return np.asarray(_CLIPPING_HARM * np.maximum(values - ends[:, None], 0) ** 2 @ self._counts)

        def rounding(span: Array) -> Array:
            return np.asarray((span / 255) ** 2 / 12 * self._counts.sum())

        if symmetric:
            ends = shares * max(low, high)
            return Grid(float(ends[np.argmin(outside(abs(centres), ends) + rounding(2 * ends))]) / 127 or 1, 0, INT8)
        lows, highs = low * shares, high * shares
        errors = outside(-centres, lows)[:, None] + outside(centres, highs) + rounding(lows[:, None] + highs)
        below, above = np.unravel_index(np.argmin(errors), errors.shape)
        scale = float(lows[below] + highs[above]) / 255 or 1
        return Grid(scale, round(lows[below] / scale), UINT8)


def input_stats(network: Network, samples: Samples, layers: Iterable[Layer]) -> dict[Value, ChannelStats]:
    stats = {layer.input: ChannelStats(layer.axis) for layer in layers}
    for seen in network.activations(stats, samples):
        for value, own in stats.items():
            own.add(seen[value])
    return stats


class Moments:
    """The mean and the covariance of what a layer's matrix is multiplied by, for each of its groups."""

    def __init__(self, layer: Layer, grid: Grid | None) -> None:
        groups, depth = layer.groups, layer.depth
        self._layer, self.grid, self._count = layer, grid, 0
        self._waiting: list[Array] = []
        self._origin: Array | None = None  # Near the mean, so that float32 sums of products lose nothing to it.
        self._sum, self._rounding = np.zeros((2, groups, 1, depth))
        self._products = np.zeros((groups, depth, depth), FLOAT32)

    def add(self, rows: Array) -> None:
        """`rows` is (groups, count, depth)."""
        finite = np.isfinite(rows).all((0, 2))
        if finite.any():
            self._waiting.append(rows if finite.all() else rows[:, finite])
        if sum(part.shape[1] for part in self._waiting) >= _ROWS_PER_UPDATE:
            self.settle()

    def settle(self) -> None:
        if not self._waiting:
            return
        rows, self._waiting = np.concatenate(self._waiting, 1), []
        if self.grid:
            self._rounding += (self.grid.rounded(rows) - rows).sum(1, keepdims=True)
        if self._origin is None:
            self._origin = rows.mean(1, keepdims=True)
        rows -= self._origin
        self._count += rows.shape[1]
        self._sum += rows.sum(1, keepdims=True)
        self._products += rows.mT @ rows

    def covariance(self) -> Array:
        """Shrunk toward its diagonal, the more the fewer rows there were, or a fit would learn the samples by heart."""
        count, depth = max(self._count, 1), self._products.shape[-1]
        offset = (self._sum / count).astype(FLOAT32)
        covariance: Array = self._products / count - offset.mT * offset
        if not np.isfinite(covariance).all():
            covariance[:] = 0
        diagonal = np.einsum("gii->gi", covariance)
        variances = np.maximum(diagonal, 0)
        floor = 1e-3 * variances.mean(1, keepdims=True)  # For inputs that never varied.
        diagonal[:] = variances * (1 + _DAMPING + min(_SHRINKAGE * depth / count, 1)) + np.where(
            floor > 1e-30, floor, 1
        )
        return covariance

    def corrected_bias(self, before: Array, after: Array) -> Array:
        """The one with which the outputs keep their means when the matrix changes."""
        mean = self._sum / max(self._count, 1) + (0 if self._origin is None else self._origin)
        shift = mean.astype(FLOAT32) @ (before - after) - (self._rounding / max(self._count, 1)).astype(FLOAT32) @ after
        return np.asarray(self._layer.bias + shift.ravel())


def moments_of(
    network: Network, samples: Samples, layers: Sequence[Layer], grids: Mapping[Value, Grid] | None = None
) -> Iterator[tuple[Layer, Moments | None]]:
    """`grids` says how the layers' inputs will be rounded. A large model takes several passes over the samples."""
    if not samples:
        yield from dict.fromkeys(layers).items()
        return
    random, grids = np.random.default_rng(0), grids or {}
    for batch in _within_memory(layers):
        gathered = {layer: Moments(layer, grids.get(layer.input)) for layer in batch}
        for seen in network.activations((layer.input for layer in layers), samples):
            for layer, moments in gathered.items():
                wanted = max(_ROWS_PER_DEPTH * layer.depth, _FEWEST_ROWS)
                moments.add(_rows(layer, seen[layer.input], -(-wanted // len(samples)), random))
        for layer in batch:
            gathered[layer].settle()
            yield layer, gathered.pop(layer)


def _within_memory(layers: Iterable[Layer]) -> Iterator[list[Layer]]:
    batch: list[Layer] = []
    used = 0
    for layer in layers:
        needed = 4 * layer.groups * layer.depth * (layer.depth + _ROWS_PER_UPDATE)
        if batch and used + needed > _COVARIANCE_BYTES:
            yield batch
            batch, used = [], 0
        batch.append(layer)
        used += needed
    if batch:
        yield batch


def _rows(layer: Layer, x: Array, most: int, random: np.random.Generator) -> Array:
    """What the layer sees at up to `most` random positions, as (groups, positions, depth)."""
    if layer.role == "MatMul":
        rows = x.reshape(-1, x.shape[-1])
        return rows[None, random.permutation(len(rows))[:most]]
    attrs, axes = layer.node.attrs, x.ndim - 2
    spans = [(k - 1) * d + 1 for k, d in zip(layer.weight.shape[2:], attrs["dilations"], strict=True)]
    # Padding that depends on the size is of the kind "same".
    pads = [p if isinstance(p, int) else spans[place % axes] // 2 for place, p in enumerate(attrs["pads"])]
    if any(pads):
        x = np.pad(x, [(0, 0), (0, 0), *np.maximum(pads, 0).reshape(2, axes).T])
    windows = sliding_window_view(np.moveaxis(x, 1, -1), spans, tuple(range(1, 1 + axes)))
    steps = (1, *attrs["strides"], 1, *attrs["dilations"])
    windows = windows[tuple(slice(None, None, step) for step in steps)]
    positions = windows.shape[: 1 + axes]
    chosen = windows[np.unravel_index(random.permutation(math.prod(positions))[:most], positions)]
    grouped = chosen.reshape(len(chosen), layer.groups, layer.channels, layer.depth // layer.channels)
    return np.asarray(grouped.transpose(1, 0, 3, 2).reshape(layer.groups, len(chosen), layer.depth))
