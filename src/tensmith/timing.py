"""The project's one timer: a block, a call, repeated calls, and engines that take turns. Times are in seconds."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Self, TypeAlias

import numpy as np

# Runs something and says how long it took, as `partial(time_call, call)` does. It may ask another process.
Timer: TypeAlias = Callable[[], float]

# A median needs three, and does not get better after a few hundred.
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 200


class Stopwatch:
    """Sums the time spent inside `with` blocks."""

    seconds = 0.0

    def __enter__(self) -> Self:
        self._began = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter() - self._began


def rounds(seconds: float, fewest: int, most: float = math.inf) -> Iterator[int]:
    """Counts from 0 until the time is up, but to at least `fewest` and at most `most`."""
    done, end = 0, time.perf_counter() + seconds
    while done < fewest or (done < most and time.perf_counter() < end):
        yield done
        done += 1


def time_call(call: Callable[..., object], *args: object) -> float:
    began = time.perf_counter()
    call(*args)
    return time.perf_counter() - began


def time_calls(call: Callable[[], object], fewest: int, seconds: float = 0) -> list[float]:
    return [time_call(call) for _ in rounds(seconds, fewest)]


def in_turns(timers: Sequence[Timer], seconds: float, fewest: int, most: float = math.inf) -> list[list[float]]:
    """Each timer's time in each round. They take turns, so that a change in the machine's load falls on all."""
    for timer in timers:
        timer()  # A first run allocates.
    times = [[timer() for timer in timers] for _ in rounds(seconds, fewest, most)]
    return [list(own) for own in zip(*times, strict=True)]


def median_milliseconds(timers: Sequence[Timer], seconds: float) -> list[float]:
    """What a report says of each of several engines, after about `seconds` in all."""
    return [1e3 * float(np.median(own)) for own in in_turns(timers, seconds, _FEWEST_ROUNDS, _MOST_ROUNDS)]


def median_ratio(first: Sequence[float], second: Sequence[float]) -> float:
    """Of times from the same rounds, which is steadier than the ratio of their medians."""
    return float(np.median(np.divide(first, second)))
