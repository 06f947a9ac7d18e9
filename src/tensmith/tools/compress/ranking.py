"""Measures what a change to one layer does to the model's outputs, and shares out a budget by that."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tensmith.graph.dtypes import BOOL, Array
from tensmith.graph.nodes import Type, Value
from tensmith.ops.build import apply, narrow, reshape
from tensmith.tools.compress.evaluation import Baseline
from tensmith.tools.compress.layers import Layer, rebuilt, replacing
from tensmith.tools.compress.network import Network
from tensmith.tools.compress.probes import compiled

_SWITCHES = "tensmith.switches"
# The square of a layer's error grows about as this power of the odds amount / (1 - amount), plus one.
_GROWTH = 2.5
_MOST_AMOUNT = 0.95


def harms_of(
    network: Network, baseline: Baseline, build: Callable[[Layer, Value], Value], units: Sequence[Sequence[Layer]]
) -> list[float]:
    """For each unit, the error in the outputs when only its layers are as `build` makes them.

    Compiling takes far longer than running, so one model holds every layer in both forms, and an input chooses.
    """
    layers = {layer: place for place, layer in enumerate(dict.fromkeys(layer for unit in units for layer in unit))}
    switches = Value(Type(BOOL, (len(layers),)), name=_SWITCHES)

    def either(layer: Layer, x: Value) -> Value:
        switch = reshape(narrow(switches, 0, layers[layer], 1))
        return apply("Where", switch, build(layer, x), layer.in_float(x, layer.weight, layer.bias))

    graph = rebuilt(network.graph, replacing(layers, either))
    model = compiled(network.export(replace(graph, inputs=(*graph.inputs, switches))), network.shapes)
    batches = baseline.few_batches()
    expected = [model.run({**feeds, _SWITCHES: np.zeros(len(layers), BOOL)}) for feeds in batches]
    harms = []
    for place, unit in enumerate(units):
        baseline.progress("ranking the layers", place, len(units))
        chosen = np.isin(np.arange(len(layers)), [layers[layer] for layer in unit])
        found = (model.run({**feeds, _SWITCHES: chosen}) for feeds in batches)
        harms.append(baseline.harm(zip(found, expected, batches, strict=True)))
    return harms


def spread_amounts(amount: float, sizes: Sequence[int], harms: Sequence[float]) -> Array:
    """Shares that take as many weights in all, where a further weight costs each unit the same harm.

    `harms` are those of `amount` in each unit alone.
    """
    counts, errors = np.array(sizes, float), np.nan_to_num(np.array(harms), posinf=1e30)
    if not 0 < amount < _MOST_AMOUNT or not errors.any():
        return np.full(len(counts), amount)
    spare = (counts / np.square(np.maximum(errors, 1e-6 * np.median(errors[errors > 0])))) ** (1 / _GROWTH)
    low, high = -100.0, 100.0
    for _ in range(60):
        odds = spare * np.exp(middle := (low + high) / 2)
        shares: Array = np.minimum(odds / (1 + odds), _MOST_AMOUNT)
        low, high = (middle, high) if shares @ counts < amount * counts.sum() else (low, middle)
    return shares
