"""Evens out the ranges of channels before they are rounded. The model computes what it did.

An activation has one scale for all its channels, so a few large ones leave the rest with few levels. Dividing a
channel by s and multiplying the weights that read it by s moves that difficulty into the weights.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tensmith.graph.dtypes import FLOAT32, Array
from tensmith.graph.nodes import Node, Value, constant
from tensmith.ops.build import apply, per_channel
from tensmith.tools.compress.channels import LOCKED, Channels, kept_exact, trace_channels
from tensmith.tools.compress.layers import Current, Layer, rebuilt, replacing, unchanged
from tensmith.tools.compress.network import Network
from tensmith.tools.compress.samples import Samples
from tensmith.tools.compress.statistics import ChannelStats, input_stats

# s = activation peak ** a / weight peak ** b. Below a = 1, a channel that calibration saw little of keeps headroom.
_EXPONENTS = ((0.25, 0), (0.5, 0), (0.25, 0.25), (0.5, 0.25), (0.5, 0.5), (0.75, 0.25))
# A channel counts as at least this share of the largest: it may only have been quiet on these samples.
_QUIETEST = 1 / 256
# What is left of the weights' rounding noise after each row has made up for those before it.
_WEIGHT_NOISE = 0.5
# Gains must cut the predicted noise by more than its own error, and by far more if they need a node of their own.
_WORTH_A_CHANGE, _WORTH_A_NODE = 1.05, 3


def equalized(network: Network, samples: Samples, layers: Sequence[Layer], per_tensor: bool) -> Network:
    """For the sake of `layers`, which are the products that will be quantized."""
    stats = input_stats(network, samples, layers)
    layers = [layer for layer in layers if len(stats[layer.input].peak) > 1]  # Others were never reached.
    exact = kept_exact(network, layers)
    layers = [a for a in layers if a not in exact and all(a.axis == b.axis for b in layers if a.input is b.input)]
    channels = trace_channels(network, scaling=True)
    read = {layer: channels.read_by(layer) for layer in layers}
    gains = np.ones(channels.count, FLOAT32)
    for family in channels.families():
        if readers := {layer: labels for layer, labels in read.items() if family[0] in labels}:
            gains = _best_gains(gains, family, readers, stats, per_tensor, _WORTH_A_CHANGE)
    unfolded: dict[Layer, Array] = {}
    for value, seen in stats.items():
        own = np.arange(len(seen.peak))
        if readers := {layer: own for layer in layers if layer.input is value and (read[layer] == LOCKED).all()}:
            found = _best_gains(np.ones(len(own), FLOAT32), own, readers, stats, per_tensor, _WORTH_A_NODE)
            unfolded |= dict.fromkeys(readers, found) if (found != 1).any() else {}
    return _rescaled(network, channels, gains, unfolded)


def _best_gains(
    gains: Array,
    family: Array,
    readers: Mapping[Layer, Array],
    stats: Mapping[Value, ChannelStats],
    per_tensor: bool,
    worthwhile: float,
) -> Array:
    """`gains` with new values for the labels of `family`. `readers` gives the label of each input of each layer.

    Gains come from half of the samples, and are judged on all. A channel that answers to a rare feature is quiet on
    most, and gains fitted to every sample would raise it until it is clipped whenever that feature does appear.
    """
    activations, weights = np.zeros((2, len(gains)))
    magnitudes = {layer: np.abs(layer.matrix) for layer in readers}
    for layer, labels in readers.items():
        peak, sizes = stats[layer.input].half_peak, magnitudes[layer]
        np.maximum.at(activations, labels, peak / (peak.max() or 1))
        shares = sizes / np.maximum(sizes.max(None if per_tensor else 1, keepdims=True), 1e-30)
        np.maximum.at(weights, labels, layer.by_input(shares).max(1))
    candidates = [gains]
    for a, b in _EXPONENTS:
        found = np.maximum(activations[family], _QUIETEST) ** a / np.maximum(weights[family], _QUIETEST) ** b
        candidates.append(gains.copy())
        candidates[-1][family] = found / found.max()
    noises = sum(
        _noises(layer, magnitudes[layer], stats[layer.input], [c[labels] for c in candidates], per_tensor)
        for layer, labels in readers.items()
    )
    best = int(np.argmin(np.nan_to_num(noises * np.array([1, *[worthwhile] * len(_EXPONENTS)]), nan=np.inf)))
    return candidates[best]


def _noises(layer: Layer, magnitudes: Array, seen: ChannelStats, candidates: list[Array], per_tensor: bool) -> Array:
    """For each set of gains, the power of the rounding noise in the layer's output, as a share of the signal's."""
    energy, found = layer.energy, []
    for gains in candidates:
        from_input = ((seen.peak / gains).max() / 255) ** 2 * (energy * gains**2).sum()
        steps = (magnitudes * layer.along_depth(gains)).max(1) / 100  # No pair may pass 128, so few weights reach 127.
        steps = np.full_like(steps, steps.max()) if per_tensor else steps
        from_weights = (np.square(steps).sum(1) * layer.along_depth(seen.power / gains**2).sum((1, 2))).sum()
        found.append(from_input + _WEIGHT_NOISE * from_weights)
    return np.asarray(np.array(found) / max(energy @ seen.power, 1e-30))


def _rescaled(network: Network, channels: Channels, gains: Array, unfolded: Mapping[Layer, Array]) -> Network:
    """Each tracked channel is divided by its label's gain. The layers of `unfolded` divide their inputs themselves."""
    divided: dict[Value, Value] = {}

    def is_changed(layer: Layer) -> bool:
        return layer in unfolded or bool(
            (gains[np.append(channels.read_by(layer), channels.made_by(layer))] != 1).any()
        )

    def build(layer: Layer, x: Value) -> Value:
        inward = gains[channels.read_by(layer)]
        if layer in unfolded:
            inward = unfolded[layer]
            if x not in divided:
                divided[x] = apply("Mul", x, per_channel(constant(1 / inward, FLOAT32), x.rank, layer.axis))
            x = divided[x]
        outward = gains[channels.made_by(layer)]
        matrix = layer.matrix * layer.along_depth(inward) / outward.reshape(layer.groups, 1, -1)
        return layer.in_float(x, layer.weight_of(matrix), layer.bias / outward)

    def others(node: Node, current: Current) -> Sequence[Value]:
        y, track = node.outputs[0], channels.tracks.get(node.outputs[0])
        if track is None or node.op not in ("Add", "Sub") or (gains[track.labels] == 1).all():
            return unchanged(node, current)
        divisor = per_channel(constant(gains[track.labels]), y.rank, track.axis)
        terms = (current(v) if v.array is None else apply("Div", v, divisor) for v in node.operands)
        return [apply(node.op, *terms)]

    changed = filter(is_changed, network.products)
    return replace(network, graph=rebuilt(network.graph, replacing(changed, build, others)))
