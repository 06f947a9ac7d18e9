"""The sums from which a layer's weights are fitted by least squares."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tensmith.graph.dtypes import FLOAT32, Array
from tensmith.graph.nodes import Value
from tensmith.tools.compress.layers import Layer
from tensmith.tools.compress.network import Network
from tensmith.tools.compress.samples import Samples

# The covariances that are gathered in one pass over the data may take this much memory.
_COVARIANCE_BYTES = 1 << 30
# A covariance is estimated from about this many rows for each of its own, and at least the second number.
_ROWS_PER_DEPTH, _FEWEST_ROWS = 8, 16384
# With fewer, adding them to a large covariance waits for memory.
_ROWS_PER_UPDATE = 1024
# Variances are raised by this share, so that a covariance can be inverted in float32. For each column that there is
# per row, up to a limit, they are raised by a share of their own and by a multiple of the usual one: an input that
# was quiet in a few samples may speak in others.
_DAMPING, _SHRINKAGE, _RIDGE, _MOST_DOUBT = 0.01, 0.15, 2, 4
# NumPy inverts in float64, and slowly. Larger matrices are halved.
_INVERTED_AT_ONCE = 128
# What still counts of an error that a Relu hides, and how far beyond its own estimate a round of forgiving goes.
_HIDDEN_WEIGHT, _OVERSHOOT = 0.03, 1.8


class Cut(NamedTuple):
    """A layer with fewer channels, and which of the old ones those are."""

    layer: Layer
    inputs: Array
    outputs: Array


class Moments:
    """Of what a layer's matrix is multiplied by, for each of its groups, and of what its outputs then lack."""

    def __init__(self, layer: Layer) -> None:
        groups, depth, outputs = layer.matrix.shape
        self.layer, self._count = layer, 0
        self._waiting: list[list[Array]] = []
        self._origin: Array | None = None  # Near the mean, so that float32 sums of products lose nothing to it.
        self._sum, self._lacking = np.zeros((groups, 1, depth)), np.zeros((groups, 1, outputs))
        self._products = np.zeros((groups, depth, depth), FLOAT32)
        self._with_lack: Array | None = None
        self._rectified: list[tuple[Array, Array, Array, Array]] = []  # What `add` got, and the lack as it now counts.

    def add(self, rows: Array, lack: Array | None = None, rectified: Array | None = None) -> None:
        """Each is (groups, count, ...), and is given in all calls or none. `rectified` is what a Relu should get."""
        given = [rows[..., :0] if each is None else each for each in (rows, lack, rectified)]
        finite = np.all([np.isfinite(each).all((0, 2)) for each in given], 0)
        if finite.any():
            self._waiting.append(given if finite.all() else [each[:, finite] for each in given])
        if sum(parts[0].shape[1] for parts in self._waiting) >= _ROWS_PER_UPDATE:
            self.settled()

    def settled(self) -> Moments | None:
        """Itself, unless it has seen nothing."""
        if self._waiting:
            rows, lack, rectified = (np.concatenate(parts, 1) for parts in zip(*self._waiting, strict=True))
            self._waiting = []
            if self._origin is None:
                self._origin = rows.mean(1, keepdims=True)
            rows -= self._origin
            self._count += rows.shape[1]
            self._sum += rows.sum(1, keepdims=True)
            self._products += rows.mT @ rows
            if lack.size:
                self._lacking += lack.sum(1, keepdims=True)
                self._with_lack = rows.mT @ lack + (0 if self._with_lack is None else self._with_lack)
            if rectified.size:
                self._rectified.append((rows, lack, rectified, lack.copy()))
        return self if self._count else None

    def forgive(self, matrix: Array) -> bool:
        """Behind a Relu, any negative number will do for another. So `aim` moves toward what `matrix` gives there."""
        change, shift = matrix - self.layer.matrix, self._offset(matrix)
        for rows, lack, wanted, counted in self._rectified:
            made = rows @ change + shift
            enough = np.minimum(made, lack - wanted) * (1 - _HIDDEN_WEIGHT) + lack * _HIDDEN_WEIGHT
            step = (enough - counted) * (wanted < 0) * np.float32(_OVERSHOOT)
            counted += step
            self._lacking += step.sum(1, keepdims=True)
            self._with_lack = self._with_lack + rows.mT @ step
            vars(self).pop("aim", None)
        return bool(self._rectified)

    def _offset(self, matrix: Array) -> Array:
        """What the best bias adds, to a product with rows that are counted from the origin."""
        return np.asarray(
            (self._lacking - self._sum.astype(FLOAT32) @ (matrix - self.layer.matrix)) / self._count, FLOAT32
        )

    def narrowed(self, cut: Cut) -> Moments:
        """What the lost inputs gave is what is then lacking."""
        assert self._origin is not None
        old, new, by_group = self.layer, Moments(cut.layer), self.layer.along_depth(cut.inputs)[..., 0]
        groups, kept = by_group.any(1), by_group.any(0)
        lost = old.matrix[groups][:, ~kept][..., cut.outputs.reshape(old.groups, -1).any(0)]
        sums, origin, products = self._sum[groups], self._origin[groups], self._products[groups][:, kept]
        new._count, new._sum, new._origin = self._count, sums[..., kept], origin[..., kept]
        new._products, offset = products[..., kept], origin[..., ~kept] @ lost
        new._lacking = sums[..., ~kept] @ lost + self._count * offset
        new._with_lack = products[..., ~kept] @ lost + new._sum.mT * offset
        return new

    @cached_property
    def covariance(self) -> Array:
        """Shrunk toward its diagonal, the more the fewer rows there were, or a fit would learn the samples by heart."""
        offset, depth = (self._sum / self._count).astype(FLOAT32), self._products.shape[-1]
        covariance: Array = self._products / self._count - offset.mT * offset
        if not np.isfinite(covariance).all():
            covariance[:] = 0
        diagonal = np.einsum("gii->gi", covariance)
        variances, doubt = np.maximum(diagonal, 0), min(depth / self._count, _MOST_DOUBT)
        usual = np.median(variances, 1, keepdims=True)
        floor = (_DAMPING + _RIDGE * doubt) * usual + 1e-6 * variances.mean(1, keepdims=True)
        diagonal[:] = variances * (1 + _DAMPING + _SHRINKAGE * doubt) + np.where(floor > 1e-30, floor, 1)
        return covariance

    @cached_property
    def inverse(self) -> Array:
        factor = _whitening(self.covariance)
        return np.asarray(factor.mT @ factor)

    @cached_property
    def aim(self) -> Array:
        """The matrix that best makes up for what is lacking."""
        matrix = np.ascontiguousarray(self.layer.matrix)
        if self._with_lack is None or not np.isfinite(self._with_lack).all():
            return matrix
        centred = (self._with_lack - self._sum.mT * self._lacking / self._count) / self._count
        return np.asarray(matrix + self.inverse @ centred.astype(FLOAT32))

    def bias_for(self, matrix: Array) -> Array:
        """The one with which the outputs have the means that they should."""
        assert self._origin is not None
        mean = (self._sum / self._count + self._origin).astype(FLOAT32)
        shift = mean @ (self.layer.matrix - matrix) + self._lacking / self._count
        return np.asarray(self.layer.bias + shift.ravel(), FLOAT32)


def _whitening(covariance: Array) -> Array:
    """The inverse of its Cholesky factor."""
    if covariance.shape[-1] <= _INVERTED_AT_ONCE:
        return np.linalg.inv(np.linalg.cholesky(covariance))
    half = covariance.shape[-1] // 2
    first = _whitening(covariance[:, :half, :half])
    across = first @ covariance[:, :half, half:]
    second = _whitening(covariance[:, half:, half:] - across.mT @ across)
    return np.block([[first, np.zeros_like(across)], [-second @ (across.mT @ first), second]])


def moments_of(network: Network, samples: Samples, layers: Sequence[Layer]) -> Iterator[tuple[Layer, Moments | None]]:
    """In the model as it is, pooled over each layer's twins. A large model takes several passes over the samples."""
    fed = network.fed(samples) if samples and layers else {}
    runs = {node: len(own) for part, own in fed.items() for node in network.graphs[part].nodes}
    watched = [watched_for(twin) for layer in layers for twin in network.twins(layer)]
    for batch in _within_memory(layers):
        # Twins draw the same rows, so that they come to the same weights.
        gathered = {layer: (Moments(layer), np.random.default_rng(0)) for layer in batch}
        for seen in network.activations(watched, samples):
            for layer, (moments, random) in gathered.items():
                for twin in (twin for twin in network.twins(layer) if watched_for(twin) in seen):
                    windows = windows_of(twin, seen[watched_for(twin)])
                    moments.add(rows_at(twin, windows, some_places(twin, windows, runs[twin.node], random)))
        for layer in batch:
            yield layer, gathered.pop(layer)[0].settled()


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


def watched_for(layer: Layer) -> Value:
    """Its input. But a classifier gets one row from an image, too few to fit it to, and a mean passes through a
    product. So it is fitted to the pixels."""
    x = layer.input
    while (
        layer.role == "MatMul"
        and x.rank == 2
        and x.node
        and x.op == "Reshape"
        and x.node.operands[0].shape[:2] == x.shape
    ):
        x = x.node.operands[0]
    if layer.role == "MatMul" and layer.input.rank == 2 and x.node and x.op == "ReduceMean":
        image = x.node.operands[0]
        if sorted(axis % image.rank for axis in x.node.attrs["axes"]) == [*range(2, image.rank)]:
            return image
    return layer.input


def windows_of(layer: Layer, x: Array) -> Array:
    """What the layer sees, as (positions..., channels, taps...)."""
    if layer.role == "MatMul":
        x = np.moveaxis(x, 1, -1) if x.ndim > layer.input.rank else x
        return x.reshape(-1, x.shape[-1])
    attrs, axes = layer.node.attrs, x.ndim - 2
    spans = [(k - 1) * d + 1 for k, d in zip(layer.weight.shape[2:], attrs["dilations"], strict=True)]
    # Padding that depends on the size is of the kind "same".
    pads = [p if isinstance(p, int) else spans[place % axes] // 2 for place, p in enumerate(attrs["pads"])]
    x = np.moveaxis(x, 1, -1)
    if any(pads):
        x = np.pad(x, [(0, 0), *np.maximum(pads, 0).reshape(2, axes).T, (0, 0)])
    steps = (1, *attrs["strides"], 1, *attrs["dilations"])
    return sliding_window_view(x, spans, tuple(range(1, 1 + axes)))[tuple(slice(None, None, step) for step in steps)]


def positions_of(windows: Array) -> tuple[int, ...]:
    return tuple(windows.shape[: windows.ndim // 2])


def some_places(layer: Layer, windows: Array, batches: int, random: np.random.Generator) -> tuple[Array, ...]:
    """One batch's share of the rows that a fit needs."""
    positions, most = positions_of(windows), -(-max(_ROWS_PER_DEPTH * layer.depth, _FEWEST_ROWS) // batches)
    chosen = np.sort(random.permutation(math.prod(positions))[:most])
    return np.unravel_index(chosen, positions) if len(chosen) else (chosen,) * len(positions)


def rows_at(layer: Layer, windows: Array, places: tuple[Array, ...]) -> Array:
    """As (groups, places, depth)."""
    count = len(places[0])
    grouped = windows[places].reshape(count, layer.groups, layer.channels, layer.depth // layer.channels)
    return np.asarray(grouped.transpose(1, 0, 3, 2).reshape(layer.groups, count, layer.depth))
