"""The accuracy guard: returns the most harmful layers to float32 until the budget holds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from tensmith.errors import CheckError
from tensmith.frontend.write.saving import size_on_disk
from tensmith.graph.dtypes import BOOL
from tensmith.graph.nodes import Type, Value
from tensmith.ops.build import apply, narrow, reshape
from tensmith.tools.compress.evaluation import Baseline, Candidate
from tensmith.tools.compress.layers import Layer, rebuilt, replacing
from tensmith.tools.compress.network import compiled
from tensmith.tools.compress.schemes import Scheme
from tensmith.tools.measure.compare import drift

# Ranking runs the model once for each layer and each of this many batches.
_RANKING_BATCHES = 4
_SWITCHES = "tensmith.switches"


@dataclass(frozen=True)
class Guarded:
    candidate: Candidate
    harms: Mapping[Layer, float]  # The worst first. Empty if the budget held at once.
    returned: Sequence[Layer]


def guarded(scheme: Scheme, baseline: Baseline, first: Candidate, max_size: float = math.inf) -> Guarded:
    """`first` has all of the scheme's layers quantized. Once the model is above `max_size`, it gives up."""
    budget = baseline.budget
    if budget.holds(first.accuracy):
        return Guarded(first, {}, ())
    harms = harms_of(scheme, baseline)
    ranked = list(harms)

    def without(count: int) -> Candidate:
        return baseline.evaluate(scheme.model(ranked[count:]))

    # A few layers usually do most of the harm, so the count doubles first and is then narrowed down.
    failing, count, best = 0, 0, first
    while not budget.holds(best.accuracy):
        if size_on_disk(best.model) > max_size:
            return Guarded(best, harms, ranked[:count])
        if count == len(ranked):
            raise CheckError(
                f"the budget does not hold even with every layer in float32 (error {best.accuracy.error or 0:.2g}); "
                "allow more"
            )
        failing, count = count, min(2 * count or 1, len(ranked))
        best = without(count)
    while count - failing > 1:
        middle = (failing + count) // 2
        if budget.holds((candidate := without(middle)).accuracy):
            count, best = middle, candidate
        else:
            failing = middle
    return Guarded(best, harms, ranked[:count])


def harms_of(scheme: Scheme, baseline: Baseline) -> dict[Layer, float]:
    """The error in the model's outputs when only that layer is quantized.

    Compiling takes far longer than running, so one model holds every layer in both forms, and an input chooses.
    """
    layers, network = scheme.layers, scheme.network
    switches = Value(Type(BOOL, (len(layers),)), name=_SWITCHES)

    def either(layer: Layer, x: Value) -> Value:
        switch = reshape(narrow(switches, 0, layers.index(layer), 1))
        return apply("Where", switch, scheme.alone(layer, x), layer.in_float(x, layer.weight, layer.bias))

    graph = rebuilt(network.graph, replacing(layers, either))
    model = compiled(network.export(replace(graph, inputs=(*graph.inputs, switches))), network.shapes)
    batches = list(islice(baseline.validation, _RANKING_BATCHES))
    expected = [model.run({**feeds, _SWITCHES: np.zeros(len(layers), BOOL)}) for feeds in batches]
    harms = {}
    for place, layer in enumerate(layers):
        baseline.progress("ranking the layers", place, len(layers))
        found = (model.run({**feeds, _SWITCHES: np.arange(len(layers)) == place}) for feeds in batches)
        harms[layer] = drift(zip(found, expected, strict=True)).error
    return dict(sorted(harms.items(), key=lambda entry: -entry[1]))
