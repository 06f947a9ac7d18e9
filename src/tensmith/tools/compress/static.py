"""Static quantization: activations get fixed scales, and stay in bytes from one convolution to the next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tensmith.graph.nodes import Graph, Node, Value, ancestors
from tensmith.tools.compress import qdq
from tensmith.tools.compress.equalizing import equalized
from tensmith.tools.compress.layers import Current, Layer, only_reader, rebuilt, replacing, unchanged
from tensmith.tools.compress.samples import Samples
from tensmith.tools.compress.schemes import IntegerScheme, Recipe, gains_from_int8
from tensmith.tools.compress.statistics import ChannelStats, Grid, Histogram

# That one fixed scale may add, as a share of the power of what follows. The other ways are only a little slower.
_MOST_NOISE = 1e-3


@dataclass
class Static(IntegerScheme):
    grids: dict[Value, Grid] = field(default_factory=dict)

    def calibrate(self, samples: Samples, made_up: Samples = ()) -> None:
        symmetric, products = self.recipe.symmetric, self.network.products
        self.network = equalized(self.network, samples, list(filter(gains_from_int8, products)), symmetric)
        layers = self.choose(self.network.products)
        unusable = self._find_grids(samples, layers)
        readers = {} if symmetric else self.readers(samples, [layer for layer in layers if layer.role == "MatMul"])
        uneven = {
            x
            for x, own in readers.items()
            if x in self.grids and own.noise_on(self.grids[x]) > min(self.most_noise, _MOST_NOISE)
        }
        for layer in layers:
            if layer.input not in self.grids:
                self.spared[layer] = unusable[layer.input]
            elif layer.input not in uneven or layer.role == "Conv":
                self.inputs[layer] = self.grids[layer.input]
        self.by_rows([layer for layer in layers if layer not in self.inputs and layer not in self.spared], readers)
        self.spared = (
            dict.fromkeys(self.inputs.keys() - self.on_grids.keys(), "one scale does not suit all rows") | self.spared
        )
        self.round_weights(samples)

    def _find_grids(self, samples: Samples, layers: Sequence[Layer]) -> dict[Value, str]:
        """The result says why a value gets none."""
        graph, symmetric = self.network.graph, self.recipe.symmetric
        carried = _carried_in_bytes(graph, layers, self.recipe)
        histograms = {value: Histogram() for value in (*(layer.input for layer in layers), *carried)}
        partners, unusable = _rectified_terms(graph, carried), {}
        apart = {value: ChannelStats(1) for value in _read_by_channel(graph, layers, carried) if not symmetric}
        for seen in self.network.activations([*histograms, *partners.values()], samples):
            for value in seen.keys() & histograms.keys():
                x = seen[value]
                histograms[value].add(np.maximum(x, -np.maximum(seen[partners[value]], 0)) if value in partners else x)
            for value in seen.keys() & apart.keys():
                apart[value].add(seen[value])
        for value, histogram in histograms.items():
            if histogram.is_empty:
                unusable[value] = "no sample reaches it"
            elif not histogram.is_finite:  # A byte could not pass a NaN on.
                unusable[value] = "its input is not always finite"
            elif value in apart and apart[value].noise_on(histogram.grid(symmetric)) > _MOST_NOISE:
                unusable[value] = "one scale does not suit all of its channels"
            else:
                self.grids[value] = histogram.grid(symmetric)
        for value, node in carried.items():
            if node.op == "MaxPool" and node.operands[0] in self.grids:  # With one grid, it can compare the bytes.
                self.grids[value] = self.grids[node.operands[0]]
        return unusable

    def graph(self, layers: Sequence[Layer]) -> Graph:
        integer = [layer for layer in layers if isinstance(self.inputs.get(layer), Grid)]
        carried = _carried_in_bytes(self.network.graph, integer, self.recipe).keys() & self.grids.keys()
        floating = {layer.node for layer in self.network.products if layer not in integer}
        exact: dict[Value, Value] = {}
        rounded: dict[Value, Value] = {}

        def build(layer: Layer, x: Value) -> Value:
            if layer not in integer:
                return self.alone(layer, exact.get(layer.input, x))
            grid = self.grids[layer.input]
            if layer.input not in rounded:
                rounded[layer.input] = qdq.on_grid(x, grid)
            return qdq.static_product(layer, rounded[layer.input], grid, self.stored[layer])

        def others(node: Node, current: Current) -> Sequence[Value]:
            # ONNX Runtime would quantize the weights of a float layer that it found between DQ and Q.
            return unchanged(node, (lambda v: exact.get(v) or current(v)) if node in floating else current)

        unrounded = replacing(layers, build, others)

        def change(node: Node, current: Current) -> Sequence[Value]:
            outputs = unrounded(node, current)
            if (y := node.outputs[0]) not in carried:
                return outputs
            exact[y], rounded[y] = outputs[0], qdq.on_grid(outputs[0], self.grids[y])
            return [rounded[y]]

        return rebuilt(self.network.graph, change, self.for_other_readers(layers))

    def alone(self, layer: Layer, x: Value) -> Value:
        if not isinstance(grid := self.inputs.get(layer), Grid):
            return super().alone(layer, x)
        y = qdq.static_product(layer, qdq.on_grid(x, grid), grid, self.stored[layer])
        after = self.grids.get(_activated(self.network.graph, layer.output)) if layer.role == "Conv" else None
        return qdq.on_grid(y, after) if after else y


def _activated(graph: Graph, value: Value) -> Value:
    """After the Relu or Clip that follows, if any: rounding to a grid does their work too."""
    reader = only_reader(graph, value)
    is_clamp = reader and reader.op in ("Relu", "Clip") and all(v.array is not None for v in reader.operands[1:])
    return reader.outputs[0] if reader and is_clamp else value


def _carried_in_bytes(graph: Graph, layers: Sequence[Layer], recipe: Recipe) -> dict[Value, Node]:
    """The values that every reader gets rounded, each with the convolution, residual sum or pool that makes it.

    Runtimes have an integer convolution only with a quantized result. What leads to no more integer layers is spared.
    So is one term of a sum, unless the recipe wants only integers: it can be added where it is made, and rounding it
    as well as the sum is where a residual network gets most of its noise.
    """
    convolutions = {layer.last: layer for layer in layers if layer.role == "Conv"}
    early = set(ancestors(layer.input for layer in layers))
    carried: dict[Value, Node] = {}
    for node in graph.nodes:
        follows = node.op in ("Add", "MaxPool") and all(value in carried for value in node.operands)
        if node in early and (node in convolutions or follows):
            value = node.outputs[0] if node.op == "MaxPool" else _activated(graph, node.outputs[0])
            if value not in graph.outputs:
                carried[value] = node
    for node in [node for node in carried.values() if node not in convolutions and node.op == "Add"]:
        terms = [convolutions[v.node] for v in node.operands if v.node in convolutions and only_reader(graph, v)]
        if terms and not recipe.rounds_both_terms:  # The smaller layer, since ONNX Runtime will run it in float.
            del carried[min(terms, key=lambda layer: layer.weight.size).output]
    return carried


def _read_by_channel(graph: Graph, layers: Sequence[Layer], carried: Mapping[Value, Node]) -> list[Value]:
    """Where a quiet channel counts as much as a loud one: what a depthwise layer or an activation reads."""
    activated = (
        v for v in carried if any(a and a.op not in ("Conv", "Add", "MaxPool", "Concat") for a in graph.consumers[v])
    )
    return [
        *(layer.input for layer in layers if layer.is_depthwise),
        *(v for v in activated if v.op in ("Conv", "Add")),
    ]


def _rectified_terms(graph: Graph, carried: Mapping[Value, Node]) -> dict[Value, Value]:
    """The values that are read only by a Relu(a + b), each with the other term.

    Below minus the other term, one makes no difference. A residual branch goes far below, and would spend its range.
    """
    sums = (node for value, node in carried.items() if value.op == "Relu" and node.op == "Add")
    pairs = (pair for node in sums for pair in (node.operands, node.operands[::-1]))
    return {a: b for a, b in pairs if a in carried and only_reader(graph, a)}
