import numpy as np
import pytest

from tensmith.tools.compress.statistics import Histogram


@pytest.mark.parametrize("symmetric", [False, True])
def test_a_streamed_range_is_nearly_as_good_as_the_best_for_more_data(symmetric):
    generator = np.random.default_rng(0)
    parts = [((generator.laplace(size=500) + 0.5) * generator.lognormal(0, 0.3)).astype(np.float32) for _ in range(900)]
    histogram = Histogram()
    for part in parts[:45]:
        histogram.add(part)
    x = np.concatenate(parts)
    least = min(
        np.square(np.clip(np.rint(x / step), -128, 127) * step - x).mean() for step in np.linspace(0.05, 0.25, 21)
    )
    assert np.square(histogram.grid(symmetric).rounded(x) - x).mean() < 2 * least  # Half a bit.


def test_a_bounded_value_gets_no_headroom():
    histogram = Histogram()
    for seed in range(8):
        histogram.add(np.random.default_rng(seed).normal(3, 3, 1000).clip(0, 6).astype(np.float32))
    assert histogram.grid(False).scale == pytest.approx(6 / 255)


def test_an_activation_that_is_always_zero_has_a_usable_range():
    histogram = Histogram()
    histogram.add(np.zeros(5, np.float32))
    assert histogram.grid(False).scale > 0
