"""The ways to quantize in which each layer stands alone: dynamic activations, and weights only."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import onnx

from tensmith.graph.nodes import Graph, Value
from tensmith.tools.compress import qdq
from tensmith.tools.compress.layers import Layer, rebuilt, replacing, vector_or_none
from tensmith.tools.compress.network import Network
from tensmith.tools.compress.rounding import Quantized, round_product, round_stored
from tensmith.tools.compress.samples import Samples
from tensmith.tools.compress.statistics import moments_of

# The first opsets with a scale for each channel, and with int4 in blocks.
_PER_CHANNEL_OPSET, _INT4_OPSET = 13, 21
# An integer kernel sums four channels in each lane and has more to do for each result. These are its break-even sizes.
_FEWEST_CHANNELS, _SHORTEST_DEPTH, _FEWEST_OUTPUTS = 8, 16, 8


@dataclass(frozen=True)
class Recipe:
    """What `quantize` is asked for."""

    mode: str
    bits: int = 8
    symmetric: bool = False
    aim: str = "speed"

    @property
    def opset(self) -> int:
        return 0 if self.mode == "fp16" else _INT4_OPSET if self.bits == 4 else _PER_CHANNEL_OPSET


@dataclass
class Scheme:
    """How each of `layers` is quantized. `left` says why others stay in float32, and `kept` why other nodes do.

    As it stands, it quantizes only the weights. Each other mode is a subclass.
    """

    network: Network
    recipe: Recipe
    stored: dict[Layer, Quantized] = field(default_factory=dict)
    left: dict[Layer, str] = field(default_factory=dict)
    kept: dict[str, str] = field(default_factory=dict)

    def calibrate(self, samples: Samples) -> None:
        """Chooses the layers, and rounds their weights."""
        bits, products = self.recipe.bits, self.network.products
        self.stored = {layer: round_stored(layer, bits) for layer in self.network.layers if not layer.is_product}
        for layer, moments in moments_of(self.network, samples, products):
            self.stored[layer] = round_product(layer, moments, bits=bits)

    @property
    def layers(self) -> list[Layer]:
        return [layer for layer in self.network.layers if layer not in self.left]

    def precision(self, layer: Layer) -> str:
        return f"{self.stored[layer].integers.dtype} weights"

    def model(self, layers: Sequence[Layer]) -> onnx.ModelProto:
        """With these layers quantized."""
        return self.network.export(self.graph(layers))

    def graph(self, layers: Sequence[Layer]) -> Graph:
        return rebuilt(self.network.graph, replacing(layers, self.alone))

    def alone(self, layer: Layer, x: Value) -> Value:
        """One quantized layer between float neighbours."""
        return layer.applied(x, qdq.dequantized(self.stored[layer]), vector_or_none(self.stored[layer].bias))


@dataclass
class IntegerScheme(Scheme):
    """The layers of `integer` multiply in integers. The others only store their weights so."""

    integer: list[Layer] = field(default_factory=list)

    def choose(self, eligible: Iterable[Layer]) -> None:
        for_size, per_tensor = self.recipe.aim == "size", self.recipe.symmetric
        self.integer = [layer for layer in eligible if gains_from_int8(layer)]
        for layer in self.network.layers:
            if layer.role == "table" or (for_size and not layer.is_product):
                self.stored[layer] = round_stored(layer, per_tensor=per_tensor)
            elif layer not in self.integer and for_size:
                self.stored[layer] = round_product(layer, None, per_tensor=per_tensor)
            elif layer not in self.integer:
                self.left[layer] = "int8 would not speed it up"

    def precision(self, layer: Layer) -> str:
        return "int8" if layer in self.integer else super().precision(layer)

    def alone(self, layer: Layer, x: Value) -> Value:
        return qdq.looked_up(self.stored[layer], x) if layer.role == "table" else super().alone(layer, x)


@dataclass
class Dynamic(IntegerScheme):
    _rows: dict[Value, tuple[Value, Value]] = field(default_factory=dict)  # Layers with one input quantize it once.

    def calibrate(self, samples: Samples) -> None:
        self.choose(layer for layer in self.network.products if layer.role == "MatMul")
        for layer, moments in moments_of(self.network, samples, self.integer):
            self.stored[layer] = round_product(layer, moments, integer_kernel=True)
        self.left |= {layer: 'a convolution needs the mode "static"' for layer in self.left if layer.role == "Conv"}

    def alone(self, layer: Layer, x: Value) -> Value:
        if layer not in self.integer:
            return super().alone(layer, x)
        if x not in self._rows:
            self._rows[x] = qdq.quantized_rows(x)
        return qdq.dynamic_product(layer, self._rows[x], self.stored[layer])


def gains_from_int8(layer: Layer) -> bool:
    """A layer of many small groups gains by leaving its neighbours' activations in bytes."""
    _, depth, outputs = layer.matrix.shape
    is_large = layer.channels >= _FEWEST_CHANNELS and depth >= _SHORTEST_DEPTH and outputs >= _FEWEST_OUTPUTS
    return is_large or layer.groups >= _FEWEST_CHANNELS
