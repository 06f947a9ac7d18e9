"""The ways to quantize in which each layer stands alone: dynamic activations, and weights only."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx

from tensmith.graph.nodes import Graph, Value
from tensmith.tools.compress import onnxruntime_forms, qdq
from tensmith.tools.compress.layers import Layer, behind_lengths, rebuilt, replacing, vector_or_none
from tensmith.tools.compress.moments import Moments
from tensmith.tools.compress.network import Network
from tensmith.tools.compress.refitting import Refit
from tensmith.tools.compress.rounding import Quantized, in_blocks, round_product, round_stored, round_to_int4
from tensmith.tools.compress.rows import Readers, RowForm, rows_of, without_units
from tensmith.tools.compress.samples import Samples
from tensmith.tools.compress.statistics import Grid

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
    max_size: int | None = None
    keeps_lengths: bool = False

    @property
    def rounds_both_terms(self) -> bool:
        """Of a residual sum."""
        return self.symmetric or self.aim in ("portability", "onnxruntime")

    @property
    def opset(self) -> int:
        return 0 if self.mode == "fp16" else _INT4_OPSET if self.bits == 4 else _PER_CHANNEL_OPSET


@dataclass
class Scheme:
    """How each of `layers` is quantized. `left` says why others stay in float32, and `kept` why other nodes do.

    `spared` says why a layer keeps more bits than its mode gives. As it stands, it quantizes only the weights. Each
    other mode is a subclass.
    """

    network: Network
    recipe: Recipe
    stored: dict[Layer, Quantized] = field(default_factory=dict)
    left: dict[Layer, str] = field(default_factory=dict)
    kept: dict[str, str] = field(default_factory=dict)
    spared: dict[Layer, str] = field(default_factory=dict)
    most_noise: float = 0.02  # That rounding rows may add, as a share of the power of their layer's outputs.

    def calibrate(self, samples: Samples, made_up: Samples = ()) -> None:
        """Chooses the layers, and rounds their weights. `made_up` inputs may stand in for missing samples."""
        self.leave_lengths()
        self.round_weights(samples)

    def leave_lengths(self) -> None:
        deciding = behind_lengths(self.network.graph) if self.recipe.keeps_lengths else ()
        for layer in (layer for layer in self.network.layers if layer.node in deciding):
            self.left |= dict.fromkeys(
                self.network.sharers[layer], "it decides a length; to quantize it, give a metric"
            )

    def _rounded(self, layer: Layer, moments: Moments | None) -> Quantized:
        is_tied = self.network.is_tied(layer)
        if self.recipe.bits == 4 and in_blocks(layer) and layer not in self.spared:
            return round_to_int4(layer, moments, is_tied)
        per_tensor = self.recipe.symmetric
        if layer.is_product:
            return round_product(layer, moments, None, per_tensor, is_tied)
        return round_stored(layer, per_tensor)

    def round_weights(self, samples: Samples, layers: Sequence[Layer] | None = None, apart: bool = False) -> None:
        """Of `layers`, while the others stay float. `apart` is as in `Refit`.

        Layers that use a weight in another way than its first does get the first one's integers.
        """
        network, layers = self.network, self.layers if layers is None else layers

        def fit(layer: Layer, moments: Moments | None) -> None:
            self.stored[layer] = stored = self._rounded(layer, moments)
            for other, transposed in network.sharers[layer].items():
                if not network.leads(other):
                    self.stored[other] = replace(stored.transposed() if transposed else stored, bias=other.bias)

        leading = list(filter(network.leads, layers))
        for layer in (layer for layer in leading if not layer.is_product):
            fit(layer, None)
        products = [layer for layer in leading if layer.is_product]
        Refit(network, products, fit, layers, self.alone, grids=self.on_grids, only_rounds=True).run(samples, apart)

    @property
    def on_grids(self) -> dict[Layer, Grid]:
        """The layers whose inputs have one fixed scale."""
        return {}

    @property
    def layers(self) -> list[Layer]:
        return [layer for layer in self.network.layers if layer not in self.left]

    @property
    def units(self) -> list[list[Layer]]:
        """The layers, with those that share a weight together."""
        groups = (list(self.network.sharers[layer]) for layer in self.layers)
        return list({group[0]: [layer for layer in group if layer not in self.left] for group in groups}.values())

    def precision(self, layer: Layer) -> str:
        return f"{self.stored[layer].integers.dtype} weights"

    def model(self, layers: Sequence[Layer]) -> onnx.ModelProto:
        """With these layers quantized."""
        return self.network.export(self.graph(layers))

    def graph(self, layers: Sequence[Layer]) -> Graph:
        return rebuilt(self.network.graph, replacing(layers, self.alone), self.for_other_readers(layers))

    def for_other_readers(self, layers: Iterable[Layer]) -> dict[Value, Value]:
        """Nodes that are no layers get the rounded weights too, so that those are stored once."""
        return {a.source: qdq.dequantized(self.stored[a]) for a in layers if self.network.is_shared(a)}

    def alone(self, layer: Layer, x: Value) -> Value:
        """One quantized layer between float neighbours."""
        stored = self.stored[layer]
        if (self.recipe.mode, self.recipe.aim) == ("weights", "onnxruntime") and (
            own := onnxruntime_forms.spelled(layer, x, stored)
        ):
            return own
        if layer.role == "table" and not stored.block:
            return qdq.looked_up(stored, x)
        return layer.applied(x, qdq.dequantized(stored), vector_or_none(stored.bias))


@dataclass
class IntegerScheme(Scheme):
    """`inputs` says how the input of a layer is rounded for an integer product. Other layers only store weights so."""

    inputs: dict[Layer, Grid | RowForm] = field(default_factory=dict)
    _rows: dict[Value, tuple[Value, Value]] = field(default_factory=dict)  # Layers with one input quantize it once.

    def choose(self, eligible: Iterable[Layer]) -> list[Layer]:
        """Those that could gain by integer products."""
        self.leave_lengths()
        network = self.network
        gaining = [a for a in eligible if gains_from_int8(a) and network.leads(a) and a not in self.left]
        for layer in network.layers if self.recipe.aim != "size" else ():
            if not any(each in gaining or each.role == "table" for each in network.sharers[layer]):
                self.left.setdefault(layer, "int8 would not speed it up")
        return gaining

    def readers(self, samples: Samples, layers: Collection[Layer]) -> dict[Value, Readers]:
        rows = rows_of(self.network, samples, layers)
        return {x: Readers([layer for layer in layers if layer.input is x], own) for x, own in rows.items()}

    def by_rows(self, layers: Collection[Layer], readers: Mapping[Value, Readers]) -> None:
        """Gives each a scale for each row, unless even that would lose too much."""
        shared = {layer.input for layer in layers if self.network.is_shared(layer)}
        forms = {x: readers[x].best_form(x not in shared) for x in {layer.input for layer in layers} & readers.keys()}
        for layer in layers:
            self.inputs[layer] = form = forms.get(layer.input, RowForm())
            if form.noise > self.most_noise:
                self.inputs[layer] = replace(form, is_rounded=False)
                self.spared[layer] = "its input would lose too much in 8 bits"

    def _rounded(self, layer: Layer, moments: Moments | None) -> Quantized:
        # Twins must come to the same integers, also if only one of them multiplies by those.
        if not any(twin in self.inputs for twin in self.network.twins(layer)):
            return super()._rounded(layer, moments)
        rounding = self.inputs.get(layer, RowForm())
        return round_product(layer, moments, rounding, self.recipe.symmetric, self.network.is_tied(layer))

    @property
    def on_grids(self) -> dict[Layer, Grid]:
        return {layer: rounding for layer, rounding in self.inputs.items() if isinstance(rounding, Grid)}

    def precision(self, layer: Layer) -> str:
        rounding = self.inputs.get(layer)
        return "int8" if isinstance(rounding, Grid) or (rounding and rounding.is_rounded) else super().precision(layer)

    def alone(self, layer: Layer, x: Value) -> Value:
        if not isinstance(form := self.inputs.get(layer), RowForm):
            return super().alone(layer, x)
        if not form.is_rounded:
            return super().alone(layer, qdq.in_form(x, form))
        if x not in self._rows:
            self._rows[x] = qdq.quantized_rows(qdq.in_form(x, form))
        return qdq.dynamic_product(layer, self._rows[x], self.stored[layer])


class Dynamic(IntegerScheme):
    def calibrate(self, samples: Samples, made_up: Samples = ()) -> None:
        layers = self.choose(layer for layer in self.network.products if layer.role == "MatMul")
        trusted = without_units(self.network.graph)
        self.by_rows(layers, self.readers(samples or made_up, [a for a in layers if samples or a.input in trusted]))
        self.round_weights(samples)
        self.left |= {layer: 'a convolution needs the mode "static"' for layer in self.left if layer.role == "Conv"}


def gains_from_int8(layer: Layer) -> bool:
    """A layer of many small groups gains by leaving its neighbours' activations in bytes."""
    _, depth, outputs = layer.matrix.shape
    is_large = layer.channels >= _FEWEST_CHANNELS and depth >= _SHORTEST_DEPTH and outputs >= _FEWEST_OUTPUTS
    return is_large or layer.groups >= _FEWEST_CHANNELS
