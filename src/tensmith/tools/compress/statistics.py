"""What calibration measures. Every summary has a fixed size, however many samples stream through it."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tensmith.graph.dtypes import INT8, UINT8, Array, DType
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
    def mean(self) -> Array:
        return self._sum / max(self._count, 1)

    @property
    def power(self) -> Array:
        return self._squares / max(self._count, 1)

    @property
    def variance(self) -> Array:
        return np.asarray(np.maximum(self.power - self.mean**2, 0))

    def noise_on(self, grid: Grid) -> float:
        """The mean share of a channel's variance that rounding adds."""
        varying = self.variance[self.variance > 0]
        return float(np.minimum(grid.scale**2 / 12 / varying, 1).sum() / max(len(varying), 1))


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
    """Of the finite elements that are not 0, which every grid holds exactly. Its range doubles when it must."""

    def __init__(self) -> None:
        self._counts, self._reach = np.zeros(_BINS), 0.0
        self._below, self._above = list[float](), list[float]()  # How far the few furthest batches went from 0.
        self.is_finite = self.is_empty = True

    def add(self, x: Array) -> None:
        low, high = float(x.min(initial=0)), float(x.max(initial=0))
        if not (math.isfinite(low) and math.isfinite(high)):
            self.is_finite, x = False, x[np.isfinite(x)]
            low, high = float(x.min(initial=0)), float(x.max(initial=0))
        self.is_empty &= not x.size
        if max(-low, high) < 1e-20:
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
        for value, x in seen.items():
            stats[value].add(x)
    return stats
