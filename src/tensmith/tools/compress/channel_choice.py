"""Which channels are missed least."""

from collections.abc import Sequence

import numpy as np

from tensmith.graph.dtypes import Array
from tensmith.tools.compress.channels import Channels
from tensmith.tools.compress.layers import Layer
from tensmith.tools.compress.moments import Moments, moments_of
from tensmith.tools.compress.network import Network
from tensmith.tools.compress.samples import Samples
from tensmith.tools.compress.statistics import input_stats

# Channels go in this many rounds. Of two that stand in for each other, the second is needed once the first has gone.
_ROUNDS = 12


def importance_of(network: Network, channels: Channels, samples: Samples) -> tuple[Array, dict[Layer, Array]]:
    """For each label, the shares that it has in the variance of its readers' outputs; and each reader's mean input.

    Without samples, a channel's variance is taken to be the squared length of the weights that make it.
    """
    guessed, importance = np.zeros((2, channels.count))
    for layer in network.products:
        np.add.at(guessed, channels.made_by(layer), np.square(layer.matrix).sum(1).ravel())
    readers = [layer for layer in network.products if channels.read_by(layer).any()]
    stats, means = input_stats(network, samples, readers), {}
    for layer in readers:
        labels, seen = channels.read_by(layer), stats[layer.input]
        shares = (seen.variance if seen.variance.any() else guessed[labels]) * layer.energy
        np.add.at(importance, labels, shares / (shares.sum() or 1))
        means[layer] = np.broadcast_to(seen.mean, len(labels))
    return importance, means


def least_needed(
    network: Network, channels: Channels, samples: Samples, losses: Sequence[tuple[Array, int]], keep: Array
) -> None:
    """Chooses anew in `keep`, for each family, so many labels: those that its readers miss least once refitted."""
    waiting = [
        (family, count, readers)
        for family, count in losses
        if count and (readers := [a for a in network.products if _mixes(a, channels.read_by(a), family)])
    ]
    layers = [layer for layer in network.products if any(layer in readers for _, _, readers in waiting)]
    held: dict[Layer, _Reader | None] = {}
    for layer, moments in moments_of(network, samples, layers):
        held[layer] = _Reader(moments, channels.read_by(layer)) if moments else None
        ready = [entry for entry in waiting if held.keys() >= set(entry[2])]
        waiting = [entry for entry in waiting if not held.keys() >= set(entry[2])]
        for family, count, readers in ready:
            if reached := list(filter(None, map(held.get, readers))):
                keep[family] = np.isin(family, _survivors(family, count, reached))
        held = {a: reader for a, reader in held.items() if any(a in readers for _, _, readers in waiting)}


def _mixes(layer: Layer, labels: Array, family: Array) -> bool:
    """Whether each of its groups reads all of the family. Where whole groups go, it only passes channels on."""
    return bool(np.isin(family, labels[: layer.channels]).all()) and not layer.is_depthwise


def _survivors(family: Array, count: int, readers: Sequence["_Reader"]) -> Array:
    for some in filter(len, np.array_split(np.arange(count), _ROUNDS)):
        order = np.argsort(sum(reader.losses(family) for reader in readers), kind="stable")
        for reader in readers:
            reader.remove(family[order[: len(some)]])
        family = family[order[len(some) :]]
    return family


class _Reader:
    """With H the inverse covariance, losing the inputs g adds W[g]ᵀ H[g, g]⁻¹ W[g] to the error after a refit."""

    def __init__(self, moments: Moments, labels: Array) -> None:
        self._labels, self._matrix = moments.layer.along_depth(labels)[0, :, 0], moments.layer.matrix.copy()
        self._inverse = moments.inverse
        self._power = float(np.vdot(self._matrix, moments.covariance @ self._matrix)) or 1

    def losses(self, family: Array) -> Array:
        """As shares of the outputs' variance."""
        order = np.argsort(self._labels, kind="stable")
        width = int((self._labels == family[0]).sum())
        rows = order[np.searchsorted(self._labels[order], family)[:, None] + np.arange(width)]
        blocks, weights = self._inverse[:, rows[:, :, None], rows[:, None]], self._matrix[:, rows]
        return np.asarray(np.einsum("glij,glij->l", np.linalg.inv(blocks), weights @ weights.mT) / self._power)

    def remove(self, labels: Array) -> None:
        lost = np.isin(self._labels, labels)
        across, kept = self._inverse[:, lost], np.flatnonzero(~lost)
        effects = np.linalg.solve(across[..., lost], across[..., kept]).mT
        self._matrix = self._matrix[:, kept] - effects @ self._matrix[:, lost]
        self._inverse = self._inverse[:, kept[:, None], kept] - effects @ across[..., kept]
        self._labels = self._labels[kept]
