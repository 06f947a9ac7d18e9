import numpy as np
import pytest

from tensmith import hostile
from tensmith.hostile import KINDS, first_fault, variant


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (1, 9), (5, 9), (2, 3, 8, 8)])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_variant_is_seeded_and_leaves_its_source_alone(kind, shape, dtype):
    x = noise(*shape).astype(dtype)
    changed = variant(kind, x, 1)
    assert (changed.shape, changed.dtype) == (shape, dtype)
    np.testing.assert_array_equal(changed, variant(kind, x, 1))
    np.testing.assert_array_equal(x, noise(*shape).astype(dtype))
    assert (changed != x).any() == bool(x.size)
    assert np.count_nonzero(~np.isfinite(changed)) == (kind == hostile.NAN and x.size > 0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("columns", [1, 3, 64])
def test_another_order_of_a_sum_is_no_fault(kind, columns):
    for seed in range(5):
        x, w = variant(kind, noise(2000, 48, seed=seed), seed), noise(48, columns, seed=9)
        answers = x[:, :20] @ w[:20] + x[:, 20:] @ w[20:], x.astype(float) @ w, x @ w
        assert first_fault(*answers) is None
        assert first_fault(*(np.maximum(y, 0) for y in answers)) is None


def test_a_quiet_pixel_is_judged_by_its_own_size():
    original = noise(1, 16, 6, 6)
    original[..., :4] *= 1e6
    found = original.copy()
    found[0, 5, 2, 4] += 0.01
    assert first_fault(found, original.astype(float), original).at == (0, 5, 2, 4)


def test_what_the_original_loses_too_is_allowed():
    exact = noise(4, 16).astype(float)
    assert first_fault(exact + 0.02, exact, exact - 0.01) is None
    assert "less accurate" in first_fault(exact + 0.02, exact, exact - 0.0001).problem


@pytest.mark.parametrize(
    ("right", "wrong", "problem"), [(0, 1e-9, "exact zero"), (7, 6.9999995, "whole number"), (0.5, np.nan, "finite")]
)
def test_what_the_original_keeps_must_be_kept(right, wrong, problem):
    original = noise(4, 16)
    original[2] = right
    found = original.copy()
    found[2, 3] = wrong
    fault = first_fault(found, original.astype(float), original)
    assert fault.at == (2, 3)
    assert problem in fault.problem
    assert first_fault(found, original.astype(float), found) is None
