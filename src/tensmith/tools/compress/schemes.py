"""The ways to quantize in which each layer stands alone: dynamic activations, and weights only."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx

from tensmith.graph.nodes import Graph, Value
from tensmith.ops.build import apply
from tensmith.tools.compress import forms
from tensmith.tools.compress.layers import Current, Layer, with_layers
from tensmith.tools.compress.network import Network
from tensmith.tools.compress.rounding import Packed, pack_product, pack_stored
from tensmith.tools.compress.samples import Spool
from tensmith.tools.compress.statistics import Moments, moments_of

# An integer kernel sums four channels in each lane and has more to do for each result. These are its break-even sizes.
_FEWEST_CHANNELS, _SHORTEST_DEPTH, _FEWEST_OUTPUTS = 8, 16, 8


@dataclass
class Scheme:
    """How each of `layers` is quantized. `left` says why others stay in float32, and `kept` why other nodes do."""

    network: Network
    packed: dict[Layer, Packed] = field(default_factory=dict)
    left: dict[Layer, str] = field(default_factory=dict)
    kept: dict[str, str] = field(default_factory=dict)

    @property
    def layers(self) -> list[Layer]:
        return [layer for layer in self.network.layers if layer not in self.left]

    def precision(self, layer: Layer) -> str:
        return f"{self.packed[layer].integers.dtype} weights"

    def model(self, layers: Sequence[Layer]) -> onnx.ModelProto:
        """With these layers quantized."""
        return self.network.export(self.graph(layers))

    def graph(self, layers: Sequence[Layer]) -> Graph:
        return with_layers(self.network.graph, layers, self.alone)

    def alone(self, layer: Layer, current: Current) -> Value:
        """One layer between float neighbours, as `with_layers` wants it."""
        packed = self.packed[layer]
        if layer.is_product:
            return layer.product(current(layer.input), forms.dequantized(packed), forms.float_bias(packed))
        if layer.role == "table":
            return apply("Gather", forms.dequantized(packed), current(layer.node.operands[1]), axis=0)
        return forms.dequantized(packed)


@dataclass
class IntegerScheme(Scheme):
    """The layers of `integer` multiply in integers. The others only store their weights so."""

    integer: list[Layer] = field(default_factory=list)

    def choose(self, eligible: Iterable[Layer], for_size: bool, per_tensor: bool = False) -> None:
        self.integer = [layer for layer in eligible if gains_from_int8(layer)]
        for layer in self.network.layers:
            if layer.role == "table" or (for_size and not layer.is_product):
                self.packed[layer] = pack_stored(layer, per_tensor=per_tensor)
            elif layer not in self.integer and for_size:
                self.packed[layer] = pack_product(layer, None, per_tensor=per_tensor)
            elif layer not in self.integer:
                self.left[layer] = "int8 would not speed it up"

    def precision(self, layer: Layer) -> str:
        return "int8" if layer in self.integer else super().precision(layer)

    def alone(self, layer: Layer, current: Current) -> Value:
        if layer.role == "table":
            return forms.looked_up(self.packed[layer], current(layer.node.operands[1]))
        return super().alone(layer, current)


@dataclass
class _Dynamic(IntegerScheme):
    _rows: dict[Value, tuple[Value, Value]] = field(default_factory=dict)  # Layers with one input quantize it once.

    def alone(self, layer: Layer, current: Current) -> Value:
        if layer not in self.integer:
            return super().alone(layer, current)
        x = current(layer.input)
        if x not in self._rows:
            self._rows[x] = forms.quantized_rows(x)
        return forms.dynamic_product(layer, self._rows[x], self.packed[layer])


def gains_from_int8(layer: Layer) -> bool:
    """A layer of many small groups gains by leaving its neighbours' activations in bytes."""
    _, depth, outputs = layer.matrix.shape
    is_large = layer.channels >= _FEWEST_CHANNELS and depth >= _SHORTEST_DEPTH and outputs >= _FEWEST_OUTPUTS
    return is_large or layer.groups >= _FEWEST_CHANNELS


def dynamic_scheme(network: Network, samples: Spool | None, for_size: bool) -> Scheme:
    scheme = _Dynamic(network)
    scheme.choose((layer for layer in network.products if layer.role == "MatMul"), for_size)
    for layer, moments in _with_moments(network, samples, scheme.integer):
        scheme.packed[layer] = pack_product(layer, moments, integer_kernel=True)
    convolutions = [layer for layer in scheme.left if layer.role == "Conv"]
    scheme.left |= dict.fromkeys(convolutions, 'a convolution needs the mode "static"')
    return scheme


def weights_scheme(network: Network, samples: Spool | None, bits: int) -> Scheme:
    packed: Mapping[Layer, Packed] = {
        layer: pack_product(layer, moments, bits=bits)
        for layer, moments in _with_moments(network, samples, network.products)
    }
    return Scheme(network, {layer: packed.get(layer) or pack_stored(layer, bits) for layer in network.layers})


def _with_moments(
    network: Network, samples: Spool | None, layers: Sequence[Layer]
) -> Iterable[tuple[Layer, Moments | None]]:
    return moments_of(network, samples, layers) if samples else ((layer, None) for layer in layers)
