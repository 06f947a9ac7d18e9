import numpy as np
import pytest

from tensmith.compress.judging import differences
from tensmith.compress.statistics import Histogram


@pytest.mark.parametrize("symmetric", [False, True])
def test_a_streamed_range_is_as_good_as_the_best_for_all_the_data(symmetric):
    generator = np.random.default_rng(0)
    parts = [((generator.laplace(size=100_000) + 0.5) * gain).astype(np.float32) for gain in (0.3, 1, 0.5, 2)]
    histogram = Histogram()
    for part in parts:
        histogram.add(part)
    x = np.concatenate(parts)
    least = min(
        np.square(np.clip(np.rint(x / step), -128, 127) * step - x).mean() for step in np.linspace(0.05, 0.25, 21)
    )
    assert np.square(histogram.grid(symmetric).rounded(x) - x).mean() < 1.05 * least


def test_an_activation_that_is_always_zero_has_a_usable_range():
    histogram = Histogram()
    histogram.add(np.zeros(5, np.float32))
    assert histogram.grid(False).scale > 0


@pytest.mark.parametrize(
    ("found", "expected", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([np.nan, -np.inf, 1], [np.nan, -np.inf, 1], 0),
        ([np.nan, 1], [1.0, 1], np.inf),
        ([1, 2, 3, 9], [1, 2, 3, 4], 0.25),
        ([1.0], [1.0, 2.0], 1),
    ],
)
def test_the_error_of_awkward_outputs(found, expected, error):
    assert differences([({"y": np.array(found)}, {"y": np.array(expected)})])[0] == pytest.approx(error)
