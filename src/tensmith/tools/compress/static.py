"""Static quantization: activations get fixed scales, and stay in bytes from one convolution to the next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tensmith.graph.nodes import Graph, Node, Value, ancestors
from tensmith.tools.compress import forms
from tensmith.tools.compress.equalizing import equalized
from tensmith.tools.compress.layers import Current, Layer, built, by_last_node, only_reader, remade, unchanged
from tensmith.tools.compress.network import Network
from tensmith.tools.compress.rounding import pack_product
from tensmith.tools.compress.samples import Spool
from tensmith.tools.compress.schemes import IntegerScheme, Scheme, gains_from_int8
from tensmith.tools.compress.statistics import Grid, Histogram, moments_of


def static_scheme(network: Network, samples: Spool, for_size: bool, symmetric: bool, integers_only: bool) -> Scheme:
    network = equalized(network, samples, list(filter(gains_from_int8, network.products)), symmetric)
    scheme = _Static(network, integers_only=integers_only)
    scheme.choose(network.products, for_size, symmetric)
    carried = _carried_in_bytes(network.graph, scheme.integer, integers_only)
    histograms = {value: Histogram() for value in (*(layer.input for layer in scheme.integer), *carried)}
    partners = _rectified_terms(network.graph, carried)
    probe = network.probe([*histograms, *partners.values()])
    for feeds in samples:
        seen = probe(feeds)
        for value, histogram in histograms.items():
            x = seen[value]
            histogram.add(np.maximum(x, -np.maximum(seen[partners[value]], 0)) if value in partners else x)
    scheme.grids = {value: seen.grid(symmetric) for value, seen in histograms.items() if seen.is_finite}
    for value, node in carried.items():
        if node.op == "MaxPool" and node.operands[0] in scheme.grids:  # With one grid, it can compare the bytes.
            scheme.grids[value] = scheme.grids[node.operands[0]]
    for layer in [layer for layer in scheme.integer if layer.input not in scheme.grids]:
        scheme.integer.remove(layer)
        scheme.left[layer] = "its input is not always finite"
    for layer, moments in moments_of(network, samples, scheme.integer, scheme.grids):
        scale = scheme.grids[layer.input].scale
        scheme.packed[layer] = pack_product(
            layer, moments, integer_kernel=True, per_tensor=symmetric, input_scale=scale
        )
    return scheme


def _activated(graph: Graph, value: Value) -> Value:
    """After the Relu or Clip that follows, if any: rounding to a grid does their work too."""
    reader = only_reader(graph, value)
    is_clamp = reader and reader.op in ("Relu", "Clip") and all(v.array is not None for v in reader.operands[1:])
    return reader.outputs[0] if reader and is_clamp else value


def _carried_in_bytes(graph: Graph, layers: Sequence[Layer], integers_only: bool) -> dict[Value, Node]:
    """The values that every reader gets rounded, each with the convolution, residual sum or pool that makes it.

    Runtimes have an integer convolution only with a quantized result. What leads to no more integer layers is spared.
    So is one term of a sum, unless `integers_only`: it can be added where it is made, and rounding it as well as the
    sum is where a residual network gets most of its noise.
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
        if terms and not integers_only:  # The smaller layer, since ONNX Runtime will run it in float.
            del carried[min(terms, key=lambda layer: layer.weight.size).output]
    return carried


def _rectified_terms(graph: Graph, carried: Mapping[Value, Node]) -> dict[Value, Value]:
    """The values that are read only by a Relu(a + b), each with the other term.

    Below minus the other term, one makes no difference. A residual branch goes far below, and would spend its range.
    """
    sums = (node for value, node in carried.items() if value.op == "Relu" and node.op == "Add")
    pairs = (pair for node in sums for pair in (node.operands, node.operands[::-1]))
    return {a: b for a, b in pairs if a in carried and only_reader(graph, a)}


@dataclass
class _Static(IntegerScheme):
    grids: dict[Value, Grid] = field(default_factory=dict)
    integers_only: bool = False

    def graph(self, layers: Sequence[Layer]) -> Graph:
        integer = [layer for layer in layers if layer in self.integer]
        carried = _carried_in_bytes(self.network.graph, integer, self.integers_only).keys() & self.grids.keys()
        by_node = by_last_node(layers)
        floating = {layer.node for layer in self.network.products if layer not in integer}
        exact: dict[Value, Value] = {}
        rounded: dict[Value, Value] = {}

        def build(layer: Layer, current: Current) -> Value:
            if layer not in integer:
                return self.alone(layer, lambda value: exact.get(value) or current(value))
            x, grid = layer.input, self.grids[layer.input]
            if x not in rounded:
                rounded[x] = forms.on_grid(current(x), grid)
            return forms.static_product(layer, rounded[x], grid, self.packed[layer])

        def change(node: Node, current: Current) -> Sequence[Value]:
            if node in by_node:
                outputs = built(by_node[node], current, build)
            else:
                # ONNX Runtime would quantize the weights of a float layer that it found between DQ and Q.
                outputs = unchanged(node, (lambda v: exact.get(v) or current(v)) if node in floating else current)
            if (y := node.outputs[0]) not in carried:
                return outputs
            exact[y], rounded[y] = outputs[0], forms.on_grid(outputs[0], self.grids[y])
            return [rounded[y]]

        return remade(self.network.graph, change)

    def alone(self, layer: Layer, current: Current) -> Value:
        if layer not in self.integer:
            return super().alone(layer, current)
        grid = self.grids[layer.input]
        y = forms.static_product(layer, forms.on_grid(current(layer.input), grid), grid, self.packed[layer])
        after = self.grids.get(_activated(self.network.graph, layer.output)) if layer.role == "Conv" else None
        return forms.on_grid(y, after) if after else y
