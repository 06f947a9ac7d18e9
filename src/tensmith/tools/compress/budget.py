"""How accurate a changed model is, and how accurate it must be."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tensmith.errors import InputError
from tensmith.tools.compress.statistics import ChannelStats
from tensmith.tools.measure.array_files import flattened
from tensmith.tools.measure.feeds import Feeds

# By default, the error may be this share of an output's standard deviation. An offset that all scores have in common
# would hide it: ResNet-50's logits lie about -10, and at a relative error of 0.065 it loses 2.5 points.
_SHARE_OF_DEVIATION = 0.2
# The default stays between int8's own noise and what, for an embedding, is a cosine of 0.99.
_LEAST_DEFAULT_ERROR, _MOST_DEFAULT_ERROR = 0.02, 0.15
_DEFAULT_MAX_DROP = 0.01  # One point of accuracy.
# For a language model, by the bits of its weights. A divergence of 0.025 raises the perplexity by about 2.5%.
_DEFAULT_DIVERGENCE, _DIVERGENCE_IN_4_BITS = 0.025, 0.2


@dataclass(frozen=True)
class Accuracy:
    """`error` and `agreement` are as in `Drift`. The scores are the metric's.

    `divergence` is that of a language model's next-token distribution, in nats.
    """

    measured_on: Literal["held-out samples", "the given inputs", "made-up inputs", "unchecked"]
    error: float | None = None
    agreement: float | None = None
    score_before: float | None = None
    score: float | None = None
    divergence: float | None = None


@dataclass(frozen=True)
class Budget:
    """Limits on the error, on the metric's drop and on the divergence."""

    max_error: float | None
    max_drop: float | None
    max_divergence: float | None = None

    def excess(self, accuracy: Accuracy) -> float:
        """What is used of the tighter limit: 1 or less if the budget holds."""
        before, after = accuracy.score_before, accuracy.score
        drop = None if before is None or after is None else before - after
        limits = (accuracy.error, self.max_error), (drop, self.max_drop), (accuracy.divergence, self.max_divergence)
        used = [
            0 if found <= 0 else found / limit if limit and not math.isnan(found) else math.inf
            for found, limit in limits
            if found is not None and limit is not None
        ]
        return max(used, default=0)

    def holds(self, accuracy: Accuracy) -> bool:
        return self.excess(accuracy) <= 1


def with_defaults(given: Budget, outputs: Iterable[Feeds], has_metric: bool, is_language: bool, bits: int) -> Budget:
    """They apply if no limit is given. `outputs` are the original's."""
    if given.max_divergence is not None and not is_language:
        raise InputError("max_divergence is for a model that scores the next token; use max_error")
    if has_metric:
        return replace(given, max_drop=_DEFAULT_MAX_DROP) if given.max_drop is None else given
    if given.max_error is not None or given.max_divergence is not None:
        return given
    if is_language:
        return replace(given, max_divergence=_DIVERGENCE_IN_4_BITS if bits == 4 else _DEFAULT_DIVERGENCE)
    return replace(given, max_error=_default_error(outputs))


def _default_error(batches: Iterable[Feeds]) -> float:
    stats: dict[str, ChannelStats] = {}
    for name, array in (entry for outputs in batches for entry in flattened(outputs) if entry[1].dtype.kind == "f"):
        stats.setdefault(name, ChannelStats(axis=0)).add(array.astype(float).reshape(1, -1))
    shares = (math.sqrt(own.variance[0] / own.power[0]) for own in stats.values() if own.power[0])
    error = np.clip(_SHARE_OF_DEVIATION * min(shares, default=1), _LEAST_DEFAULT_ERROR, _MOST_DEFAULT_ERROR)
    return float(f"{error:.2g}")
