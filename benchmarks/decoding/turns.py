"""How engines take turns, and how their outputs are judged."""

from collections.abc import Callable, Mapping

import numpy as np

from tensmith.tools.measure.compare import FLOAT32_TOLERANCE


def medians(timers: Mapping[object, Callable[[], object]], rounds: int) -> dict:
    """Of each timer's number, or of each of its numbers. Nobody always goes first."""
    names, times = list(timers), {name: [] for name in timers}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            times[name].append(timers[name]())
    return {name: np.median(own, axis=0) for name, own in times.items()}


def error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found.astype(float) - expected) / np.linalg.norm(expected.astype(float)))


def mismatches(
    outputs: Mapping[str, np.ndarray], expected: np.ndarray, allowed: float = FLOAT32_TOLERANCE
) -> list[str]:
    errors = {name: error(found, expected) for name, found in outputs.items()}
    return [f"{name} is off by {off:.1e}" for name, off in errors.items() if not off <= allowed]
