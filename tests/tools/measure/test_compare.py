import ml_dtypes
import numpy as np
import pytest

from tensmith.tools.measure.compare import compare_outputs, compare_values, drift

X = np.random.default_rng(0).standard_normal((3, 7), dtype=np.float32)


def changed(index, value, array=X):
    array = array.copy()
    array[index] = value
    return array


def compare(found, expected, tolerance=None):
    (difference,) = compare_values("y", found, expected, tolerance)
    return difference


def test_the_three_errors_and_the_first_place():
    found = changed((2, 0), 9.0, changed((1, 4), X[1, 4] + 0.5))
    error = found.astype(float) - X
    difference = compare(found, X)
    assert difference.largest_error == pytest.approx(np.abs(error).max())
    assert difference.relative_error == pytest.approx(np.linalg.norm(error) / np.linalg.norm(X))
    assert difference.mean_squared_error == pytest.approx(np.mean(error**2))
    assert not difference.ok and difference.first_index == (1, 4)


@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e200])
def test_the_tolerance_is_relative_at_any_scale(scale):
    expected = X.astype(float) * scale
    assert compare(expected * (1 + 9e-5), expected).ok
    assert not compare(expected * (1 + 11e-5), expected).ok
    assert compare(expected * (1 + 11e-5), expected, tolerance=1e-3).ok


@pytest.mark.parametrize(
    ("found", "expected", "problem"),
    [
        (changed((0, 1), np.nan), X, "[0, 1]: nan"),
        (X, changed((0, 1), np.nan), "expected nan"),
        (changed((0, 1), np.nan), changed((0, 1), np.nan), "NaN on both sides"),
        (changed((0, 1), np.inf), changed((0, 1), -np.inf), "expected -inf"),
        (changed((0, 1), np.inf, 2 * X), changed((0, 1), np.inf), "first differs"),
        (X[None], X, "shape (1, 3, 7)"),
        (X.astype(float), X, "type float64"),
        (X, 0 * X, "first differs"),
        (np.int64([2**60 + 1]), np.int64([2**60]), "[0]"),
        (np.array(True), np.array(False), "True, expected False"),
        (np.array(["a", "b"], object), np.array(["a", "c"]), '"b", expected "c"'),
        ([X], [X, X], "sequence of 1"),
        (None, X, "absent"),
    ],
)
def test_what_fails(found, expected, problem):
    assert problem in compare(found, expected).problem


@pytest.mark.parametrize(
    "value", [changed((0, 1), -np.inf), 0 * X, X[:0], np.float32(2), X.astype(ml_dtypes.bfloat16), [X], [], None]
)
def test_a_value_equals_itself(value):
    assert compare(value, value).ok


def test_outputs_pair_by_name_and_then_in_order():
    assert all(d.ok for d in compare_outputs({"a": X, "b": -X, "c": 2 * X}, {"b": -X, "first": X, "last": 2 * X}))
    assert [d.ok for d in compare_outputs({"a": X}, {"a": X, "b": X})] == [True, False]
    assert [d.ok for d in compare_outputs({"a": X, "b": X}, {"a": X})] == [True, False]


def test_nan_matches_only_nan_and_only_when_asked():
    holed = {"y": [changed((0, 1), np.nan)]}
    assert compare_outputs(holed, holed, equal_nan=True).ok
    assert 'output "y[0]" is NaN' in compare_outputs(holed, holed).problem
    assert not compare_outputs(holed, {"y": [X]}, equal_nan=True).ok
    assert not compare_outputs({"y": [X]}, holed, equal_nan=True).ok


def test_batches_pool_as_if_they_were_one():
    found = X + np.float32(0.7) * X[::-1]
    pooled = drift(({"y": found[rows]}, {"y": X[rows]}) for rows in (slice(1), slice(1, 1), slice(1, 3)))
    assert pooled.error == pytest.approx(np.linalg.norm(found - X) / np.linalg.norm(X))
    assert pooled.agreement == np.mean(found.argmax(1) == X.argmax(1))


@pytest.mark.parametrize(
    ("found", "expected", "error"),
    [
        (np.int64([1, 2, 3, 4]), np.int64([1, 2, 3, 5]), 0.25),
        (np.float64([3, 4.5]), np.float64([3, 4]), 0.1),
        (np.float64([np.nan, -np.inf, 1]), np.float64([np.nan, -np.inf, 1]), 0),
        (X[:2], X, 1),
        (changed((0, 1), np.nan), X, np.inf),
        (changed((0, 1), np.nan), changed((0, 1), np.nan), 0),
        (X, 0 * X, np.inf),
    ],
)
def test_the_drift_of_awkward_outputs(found, expected, error):
    assert drift([({"y": found}, {"y": expected})]).error == pytest.approx(error)
