"""Channel pruning: channels, hidden units and heads are removed, so that every runtime does less work."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from tensmith.graph.dtypes import Array
from tensmith.graph.nodes import Node, Value, constant
from tensmith.ops.build import apply
from tensmith.ops.tensor import replaced
from tensmith.rewrite.axes import cuts_of, sliced
from tensmith.tools.compress.channel_choice import importance_of, least_needed
from tensmith.tools.compress.channels import Channels, broadcasts, own_axis, trace_channels
from tensmith.tools.compress.layers import Current, Layer, rebuilt, replacing, unchanged
from tensmith.tools.compress.moments import Cut, Moments
from tensmith.tools.compress.network import Network
from tensmith.tools.compress.pruned import Pruned, Request
from tensmith.tools.compress.refitting import Refit

# Floats in the widest vector, AVX-512's. The file may run anywhere, so this machine's width does not count.
_VECTOR = 16
# A narrower layer is cut in steps of half a vector, or most amounts would leave it as it is.
_NARROW = 64
_ROUNDS_OF_FORGIVING = 8


def without_channels(network: Network, request: Request) -> Pruned:
    channels, products = trace_channels(network, scaling=False), network.products
    families = channels.families()
    widths = [math.gcd(*(int((channels.made_by(a) == family[0]).sum()) for a in products)) for family in families]

    def losses(amounts: Sequence[float]) -> list[int]:
        return [len(a) - _kept(len(a), width, n) for a, width, n in zip(families, widths, amounts, strict=True)]

    importance, means = importance_of(network, channels, request.samples)

    def least_important(counts: Sequence[int]) -> Array:
        keep = np.ones(channels.count, bool)
        for family, count in zip(families, counts, strict=True):
            keep[family[np.argsort(-importance[family], kind="stable")[len(family) - count :]]] = False
        return keep

    def unread(layer: Layer, x: Value) -> Value:
        """With the means in place of the channels that would go."""
        lost = layer.matrix * ~layer.along_depth(evenly[channels.read_by(layer)])
        bias = layer.bias + (lost * layer.along_depth(means[layer])).sum(1).ravel()
        return layer.in_float(x, layer.weight_of(layer.matrix - lost), bias)

    evenly = least_important(losses([request.amount] * len(families)))
    readers = [[a for a in products if family[0] in channels.read_by(a) and not a.is_depthwise] for family in families]
    sizes = [sum(_weights_on(layer, channels, family) for layer in products) for family in families]
    counts = losses(request.amounts(network, unread, readers, sizes))
    keep = least_important(counts)
    if request.refits:
        least_needed(network, channels, request.samples, list(zip(families, counts, strict=True)), keep)

    cuts = {layer: _cut(layer, keep[channels.read_by(layer)], keep[channels.made_by(layer)]) for layer in products}
    weights = {layer: (cut.layer.weight, cut.layer.bias) for layer, cut in cuts.items()}

    def fit(layer: Layer, moments: Moments | None) -> None:
        if moments:
            for _ in range(_ROUNDS_OF_FORGIVING):
                moments.forgive(moments.aim)
            weights[layer] = moments.layer.weight_of(moments.aim), moments.bias_for(moments.aim)

    def build(layer: Layer, x: Value) -> Value:
        return layer.in_float(x, *weights[layer])

    others = partial(_narrowed, channels, keep)
    if request.refits and not keep.all():
        fitted = [layer for layer in products if not network.is_tied(layer)]
        Refit(network, fitted, fit, products, build, others, cuts).run(request.samples)
    graph = rebuilt(network.graph, replacing(products, build, others))
    return Pruned(graph, {layer: weight.size for layer, (weight, _) in weights.items()})


def _weights_on(layer: Layer, channels: Channels, family: Array) -> int:
    shares = (np.isin(labels, family).mean() for labels in (channels.read_by(layer), channels.made_by(layer)))
    return int(layer.weight.size * max(shares))


def _kept(count: int, width: int, amount: float) -> int:
    """Of `count` units that each span `width` channels, so that the channels fill whole vectors."""
    vector = _VECTOR if count * width >= _NARROW else _VECTOR // 2
    step, wanted = vector // math.gcd(vector, width), count * (1 - amount)
    return min([count, *range(step, count, step)], key=lambda kept: abs(kept - wanted))


def _cut(layer: Layer, inputs: Array, outputs: Array) -> Cut:
    by_group = inputs.reshape(layer.groups, -1)
    weight = layer.weight[inputs][:, outputs] if layer.role == "MatMul" else layer.weight[outputs][:, by_group.any(0)]
    return Cut(layer.with_weights(weight, layer.bias[outputs], int(by_group.any(1).sum())), inputs, outputs)


def _narrowed(channels: Channels, keep: Array, node: Node, current: Current) -> Sequence[Value]:
    """A node between layers, for the channels that are kept."""
    y = node.outputs[0]
    if y not in channels.tracks:
        return unchanged(node, current)
    axis, kept = channels.tracks[y].axis, keep[channels.tracks[y].labels]
    operands, attrs, count = [v and current(v) for v in node.inputs], dict(node.attrs), int(kept.sum())
    if node.op == "Slice" and axis in (cuts := cuts_of(y)):
        x = node.operands[0]
        start = int(keep[channels.tracks[x].labels[: cuts[axis][0]]].sum())
        return [sliced(current(x), cuts | {axis: (start, count, 1)})]
    if node.op == "Reshape":
        attrs["shape"] = replaced(y.shape, axis, count)
    elif node.op == "Resize" and axis in (axes := [a % y.rank for a in attrs["axes"] or range(y.rank)]):
        attrs["sizes"] = replaced(attrs["sizes"], axes.index(axis), count)
    elif broadcasts(node) or node.op == "InstanceNormalization":
        for slot, value in enumerate(node.inputs):
            if value and value.array is not None:
                own = own_axis(value, node, axis) if broadcasts(node) else 0
                operands[slot] = value if own is None else constant(value.array.compress(kept, own))
    return [apply(node.op, *operands, **attrs)]
