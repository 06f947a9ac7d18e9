"""Channel pruning: channels, hidden units and heads are removed, so that every runtime does less work."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from tensmith.graph.dtypes import Array
from tensmith.graph.nodes import Graph, Node, Value, constant
from tensmith.ops.build import apply
from tensmith.ops.tensor import replaced
from tensmith.rewrite.axes import cuts_of, sliced
from tensmith.tools.compress.channels import Channels, broadcasts, own_axis, trace_channels
from tensmith.tools.compress.layers import Current, Layer, rebuilt, replacing, unchanged
from tensmith.tools.compress.network import Network
from tensmith.tools.compress.samples import Samples
from tensmith.tools.compress.statistics import Moments, input_stats, moments_of

# Floats in the widest vector, AVX-512's. The file may run anywhere, so this machine's width does not count.
_VECTOR = 16
# A narrower layer is cut in steps of half a vector, or most amounts would leave it as it is.
_NARROW = 64


def without_channels(network: Network, amount: float, samples: Samples, refit: bool) -> tuple[Graph, dict[Layer, int]]:
    """The graph, and how many weights each layer keeps."""
    channels = trace_channels(network.graph, network.products, scaling=False)
    keep = np.ones(channels.count, bool)
    importance = _importance(network, channels, samples)
    for family in channels.families():
        widths = (np.count_nonzero(channels.made_by(layer) == family[0]) for layer in network.products)
        count = _kept(len(family), math.gcd(*map(int, widths)), amount)
        keep[family[np.argsort(-importance[family], kind="stable")[count:]]] = False
    inputs = {layer: keep[channels.read_by(layer)] for layer in network.products}
    weights = {layer: (layer.weight, layer.bias) for layer in network.products}
    readers = [layer for layer in network.products if refit and _loses_inputs(layer, inputs[layer])]
    for layer, moments in moments_of(network, samples, readers):
        if moments:
            weights[layer] = _refitted(layer, inputs[layer], moments)
    for layer, (weight, bias) in weights.items():
        outputs = keep[channels.made_by(layer)]
        weights[layer] = _cut(layer, weight, inputs[layer], outputs), bias[outputs]
    change = replacing(weights, lambda layer, x: layer.in_float(x, *weights[layer]), partial(_narrowed, channels, keep))
    return rebuilt(network.graph, change), {layer: weight.size for layer, (weight, _) in weights.items()}


def _kept(count: int, width: int, amount: float) -> int:
    """Of `count` units that each span `width` channels, so that the channels fill whole vectors."""
    vector = _VECTOR if count * width >= _NARROW else _VECTOR // 2
    step, wanted = vector // math.gcd(vector, width), count * (1 - amount)
    return min([count, *range(step, count, step)], key=lambda kept: abs(kept - wanted))


def _importance(network: Network, channels: Channels, samples: Samples) -> Array:
    """For each label, the shares that it has in the variance of its readers' outputs.

    Without samples, a channel's variance is taken to be the squared length of the weights that make it.
    """
    guessed, importance = np.zeros((2, channels.count))
    for layer in network.products:
        np.add.at(guessed, channels.made_by(layer), np.square(layer.matrix).sum(1).ravel())
    readers = [layer for layer in network.products if channels.read_by(layer).any()]
    stats = input_stats(network, samples, readers)
    for layer in readers:
        labels = channels.read_by(layer)
        shares = (stats[layer.input].variance if samples else guessed[labels]) * layer.energy
        np.add.at(importance, labels, shares / (shares.sum() or 1))
    return importance


def _loses_inputs(layer: Layer, inputs: Array) -> bool:
    """Other than with the whole group that they feed."""
    by_group = inputs.reshape(layer.groups, -1)
    return bool((by_group.any(1) & ~by_group.all(1)).any())


def _refitted(layer: Layer, inputs: Array, moments: Moments) -> tuple[Array, Array]:
    """The weights of each lost input go to the kept ones that predict it best. The shapes are still the old ones."""
    matrix, covariance = np.ascontiguousarray(layer.matrix), moments.covariance()
    kept = layer.along_depth(inputs)[0, :, 0]  # Every group loses the same.
    fitted = np.zeros_like(matrix)
    lost = covariance[:, kept][:, :, ~kept] @ matrix[:, ~kept]
    fitted[:, kept] = matrix[:, kept] + np.linalg.solve(covariance[:, kept][:, :, kept], lost)
    return layer.weight_of(fitted), moments.corrected_bias(matrix, fitted)


def _cut(layer: Layer, weight: Array, inputs: Array, outputs: Array) -> Array:
    if layer.role == "MatMul":
        return np.asarray(weight[inputs][:, outputs])
    return np.asarray(weight[outputs][:, inputs.reshape(layer.groups, -1).any(0)])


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
