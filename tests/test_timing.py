import time
from functools import partial

import pytest

from tensmith import timing


@pytest.fixture
def spend(monkeypatch):
    """Moves a clock that nothing else moves."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return lambda seconds: now.insert(0, now[0] + seconds)


def test_a_stopwatch_sums_its_blocks_only(spend):
    watch = timing.Stopwatch()
    for seconds in (1, 2):
        with watch:
            spend(seconds)
        spend(100)
    assert watch.seconds == 3


@pytest.mark.parametrize(("fewest", "seconds", "count"), [(0, 0, 0), (3, 0, 3), (3, 9, 5), (7, 9, 7)])
def test_calls_go_on_until_both_the_count_and_the_time_are_reached(spend, fewest, seconds, count):
    assert timing.time_calls(partial(spend, 2), fewest, seconds) == [2] * count


def test_engines_alternate_after_a_round_that_does_not_count():
    clock = iter(range(100)).__next__
    assert timing.in_turns([clock, clock], 0, 3) == [[2, 4, 6], [3, 5, 7]]


def test_medians_stop_before_the_time_is_up_once_they_are_steady(spend):
    timers = [partial(timing.time_call, spend, seconds) for seconds in (0.25, 0.5)]
    assert timing.median_milliseconds(timers, 1e6) == [250, 500]
    assert time.perf_counter() < 1000
