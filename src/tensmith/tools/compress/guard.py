"""The accuracy guard: returns the most harmful layers to float32 until the budget holds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensmith.errors import CheckError
from tensmith.frontend.write.saving import size_on_disk
from tensmith.tools.compress.evaluation import Baseline, Candidate
from tensmith.tools.compress.layers import Layer
from tensmith.tools.compress.ranking import harms_of
from tensmith.tools.compress.schemes import Scheme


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
    harms = harms_by_layer(scheme, baseline)
    ranked = sorted(scheme.units, key=lambda unit: -harms[unit[0]])

    def without(count: int) -> Candidate:
        return baseline.evaluate(scheme.model([layer for unit in ranked[count:] for layer in unit]))

    def outcome() -> Guarded:
        return Guarded(best, harms, [layer for unit in ranked[:count] for layer in unit])

    # A few layers usually do most of the harm, so the count doubles first and is then narrowed down.
    failing, count, best = 0, 0, first
    while not budget.holds(best.accuracy):
        if size_on_disk(best.model) > max_size:
            return outcome()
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
    if baseline.calibration and (rest := [layer for unit in ranked[count:] for layer in unit]):
        scheme.round_weights(baseline.calibration, rest)
        best = min(best, without(count), key=lambda each: budget.excess(each.accuracy))
    return outcome()


def harms_by_layer(scheme: Scheme, baseline: Baseline) -> dict[Layer, float]:
    """The error in the model's outputs when only that layer's weight is quantized, the worst first.

    A layer that has made up for those before it would be blamed for that, so from here on each is rounded apart.
    """
    if baseline.calibration:
        scheme.round_weights(baseline.calibration, apart=True)
    harms = zip(harms_of(scheme.network, baseline, scheme.alone, scheme.units), scheme.units, strict=True)
    return {layer: harm for harm, unit in sorted(harms, key=lambda entry: -entry[0]) for layer in unit}
