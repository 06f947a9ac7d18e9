"""Which channels belong together: those that must be removed, or rescaled, all at once.

Every output channel of a layer gets a label. Labels follow the data through the graph, are tied where channels meet
(a residual sum, a head, a group), and are locked where an operator would notice the change.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tensmith.graph import sizes
from tensmith.graph.dtypes import Array
from tensmith.graph.nodes import Node, Value
from tensmith.ops.registry import Kind, kind_of
from tensmith.rewrite.axes import cuts_of
from tensmith.rewrite.exactness import Steps
from tensmith.rewrite.weights import has_whole_weights
from tensmith.tools.compress.layers import Layer
from tensmith.tools.compress.network import Network

LOCKED = 0
# A convolution with this many groups loses whole ones. One with fewer loses the same channels of each.
_MANY_GROUPS = 8
_REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin")
_POOLS = ("MaxPool", "AveragePool")
# f(s * x) = s * f(x) for s > 0, given that a constant term is scaled too.
_HOMOGENEOUS = {"Add", "Sub", "Relu", "LeakyRelu", "Reshape", "Transpose", "Concat", "Slice", *_POOLS, *_REDUCTIONS}


@dataclass(frozen=True)
class Track:
    """The label of each position along one axis of a value."""

    axis: int
    labels: Array


@dataclass(frozen=True)
class Channels:
    tracks: dict[Value, Track]  # Channels that are tied have one label.
    count: int  # Labels are below it.

    def families(self) -> list[Array]:
        """The labels that can be changed, grouped by the values that they pass through."""
        places: dict[int, list[tuple[int, int]]] = {}
        for place, track in enumerate(self.tracks.values()):
            for label, width in sorted(Counter(track.labels.tolist()).items()):
                places.setdefault(label, []).append((place, width))
        families: dict[tuple[tuple[int, int], ...], list[int]] = {}
        for label, where in places.items():
            if label != LOCKED:
                families.setdefault(tuple(where), []).append(label)
        return [np.array(labels) for labels in families.values()]

    def made_by(self, layer: Layer) -> Array:
        return self.tracks[layer.node.outputs[0]].labels

    def read_by(self, layer: Layer) -> Array:
        track = self.tracks.get(layer.input)
        return track.labels if track and track.axis == layer.axis else np.full(layer.groups * layer.channels, LOCKED)


def trace_channels(network: Network, scaling: bool) -> Channels:
    """For removing channels or, with `scaling`, for multiplying each by a positive number."""
    graph, products = network.graph, network.products
    tracer, layers = _Tracer(scaling), {layer.node: layer for layer in products}
    for node in graph.nodes:
        track = tracer.through_layer(layers[node]) if node in layers else tracer.through(node)
        if track:
            tracer.tracks[node.outputs[0]] = track
        else:
            tracer.lock(node.operands)
    tracer.lock(graph.roots)
    for layer in kept_exact(network, products) if scaling else filter(network.is_tied, products):
        tracer.lock([layer.input, layer.node.outputs[0]])
    for twins in (twins for layer in products if len(twins := network.twins(layer)) > 1):
        for labels_of in Channels(tracer.tracks, 0).read_by, Channels(tracer.tracks, 0).made_by:
            tracer.tie(np.stack([*map(labels_of, twins)], 1))
    roots = np.array([tracer.root(label) for label in range(len(tracer.parents))])
    return Channels({value: Track(t.axis, roots[t.labels]) for value, t in tracer.tracks.items()}, len(roots))


def kept_exact(network: Network, products: Sequence[Layer]) -> list[Layer]:
    """The layers into which no scale may be folded: they share a weight, or the rules of rewriting would fold none."""
    steps = Steps(network.graph.nodes)
    return [a for a in products if network.is_shared(a) or (y := a.node.outputs[0]) in steps or has_whole_weights(y)]


def own_axis(operand: Value, node: Node, axis: int) -> int | None:
    """The axis of an operand that broadcasts to `axis` of the result, unless it is the same all along that."""
    own = axis - (node.outputs[0].rank - operand.rank)
    return own if own >= 0 and operand.shape[own] != 1 else None


def broadcasts(node: Node) -> bool:
    return kind_of(node) is Kind.ELEMENTWISE or node.op in ("MatMul", "FusedAttention")


class _Tracer:
    def __init__(self, scaling: bool) -> None:
        self._scaling = scaling
        self.parents = [LOCKED]
        self.tracks: dict[Value, Track] = {}

    def root(self, label: int) -> int:
        while self.parents[label] != label:
            self.parents[label] = self.parents[self.parents[label]]
            label = self.parents[label]
        return label

    def tie(self, rows: Array) -> None:
        """The labels in each row become one."""
        for row in rows.tolist():
            roots = {self.root(label) for label in row}
            least = min(roots)
            for root in roots:
                self.parents[root] = least

    def lock(self, values: Iterable[Value]) -> None:
        for value in values:
            if value in self.tracks:
                self.tie(np.append(self.tracks[value].labels, LOCKED)[None])

    def through_layer(self, layer: Layer) -> Track:
        made = np.arange(len(self.parents), len(self.parents) + len(layer.bias))
        self.parents += made.tolist()
        read = self.tracks.get(layer.input)
        if read is None or read.axis != layer.axis:
            self.lock([layer.input])
            read = Track(layer.axis, np.full(layer.groups * layer.channels, LOCKED))
        if layer.groups > 1 and not self._scaling:
            sides = [labels.reshape(layer.groups, -1) for labels in (read.labels, made)]
            whole = layer.is_depthwise or layer.groups >= _MANY_GROUPS
            for rows in [np.hstack(sides)] if whole else [side.T for side in sides]:
                self.tie(rows)
        return Track(layer.axis, made)

    def through(self, node: Node) -> Track | None:
        """None if the node must see its operands as they are."""
        first = next((value for value in node.operands if value in self.tracks), None)
        if first is None or (self._scaling and node.op not in _HOMOGENEOUS):
            return None
        if broadcasts(node):
            return self._broadcast(node)
        if node.op == "Concat":
            return self._joined(node, self.tracks[first].axis)
        if any(value in self.tracks for value in node.operands[1:]):
            return None
        track = self.tracks[first]
        if node.op == "Reshape":
            return self._reshaped(first, track, node.outputs[0])
        if node.op == "Transpose":
            return Track(node.attrs["perm"].index(track.axis), track.labels)
        if node.op == "Slice" and (cut := cuts_of(node.outputs[0]).get(track.axis)):
            start, count, step = cut
            is_plain = isinstance(start, int) and isinstance(count, int) and step == 1 and count > 1
            return Track(track.axis, track.labels[start : start + count]) if is_plain else None
        if node.op in _REDUCTIONS and track.axis not in (axes := [a % first.rank for a in node.attrs["axes"]]):
            dropped = 0 if node.attrs["keepdims"] else sum(axis < track.axis for axis in axes)
            return Track(track.axis - dropped, track.labels)
        return track if _leaves_alone(node, track.axis) else None

    def _broadcast(self, node: Node) -> Track | None:
        y, tracked = node.outputs[0], [value for value in node.operands if value in self.tracks]
        widest = max(tracked, key=lambda value: len(self.tracks[value].labels))
        axis, labels = self.tracks[widest].axis + y.rank - widest.rank, self.tracks[widest].labels
        if y.shape[axis] != len(labels) or (node.op in ("MatMul", "FusedAttention") and axis >= y.rank - 2):
            return None
        for value in node.operands:
            own, track = own_axis(value, node, axis), self.tracks.get(value)
            if track and track.axis == own:
                # Keys and values may have one head for several of the queries'.
                self.tie(np.hstack([labels.reshape(len(track.labels), -1), track.labels[:, None]]))
            elif value.array is None and (own is not None or self._scaling):
                return None
            else:
                self.lock([value])
        return Track(axis, labels)

    def _joined(self, node: Node, axis: int) -> Track | None:
        parts = []
        for value in node.operands:
            track, size = self.tracks.get(value), value.shape[axis]
            if (track and track.axis != axis) or not isinstance(size, int):
                return None
            parts.append(track.labels if track else np.full(size, LOCKED))
        if node.attrs["axis"] % node.outputs[0].rank == axis:
            return Track(axis, np.concatenate(parts))
        self.tie(np.stack(parts, 1))
        return Track(axis, parts[0])

    def _reshaped(self, x: Value, track: Track, y: Value) -> Track | None:
        """The axis may be split, as into heads, or joined with those after it."""
        before, count = sizes.product(x.shape[: track.axis]), len(track.labels)
        for axis, size in enumerate(y.shape):
            if isinstance(size, int) and size > 1 and sizes.product(y.shape[:axis]) == before:
                if size % count == 0:
                    return Track(axis, np.repeat(track.labels, size // count))
                if count % size == 0:
                    self.tie(track.labels.reshape(size, -1))
                    return Track(axis, track.labels[:: count // size])
        return None


def _leaves_alone(node: Node, axis: int) -> bool:
    """Whether the node treats every position along this axis of its first operand alike, and apart from the others."""
    attrs, x = node.attrs, node.operands[0]
    if node.op in _POOLS:
        return axis < 2
    if node.op in ("Softmax", "LogSoftmax"):
        return bool(attrs["axis"] % x.rank != axis)
    if node.op in ("LayerNormalization", "RMSNormalization", "Standardize"):
        return bool(axis < attrs["axis"] % x.rank) and all(own_axis(v, node, axis) is None for v in node.operands[1:])
    if node.op == "InstanceNormalization":
        return axis == 1 and all(value.array is not None for value in node.operands[1:])
    if node.op == "Pad":
        return bool(attrs["pads"][axis] == attrs["pads"][axis + x.rank] == 0)
    if node.op == "Repeat":
        return bool(attrs["repeats"][axis] == 1)
    if node.op == "Resize":
        return axis < 2 and node.outputs[0].shape[axis] == x.shape[axis]
    return node.op == "Slice"
