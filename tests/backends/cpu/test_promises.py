"""The promises of docs/arithmetic.md, for each method at a size where it is chosen, against float64 NumPy."""

from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import pytest

from tests.backends.cpu.harness import compiled, kinds, on_rows_that_differ_in
from tests.backends.cpu.test_convolution import convolve
from tests.support import one_node, random

SEEDS = range(3)


@dataclass(frozen=True, eq=False)
class Case:
    """Inputs and outputs have their channels on axis 1, and weights are (filters, channels, taps...)."""

    method: str
    x: tuple
    w: tuple
    window: dict = field(default_factory=dict)

    def weights(self):
        w = random(*self.w)
        return w * (random(*self.w, seed=1) > 1.3) if self.method == "sparse" else w

    def model(self, w, isa, bias=None):
        isa = replace(isa, pairs=self.method == "paired", fetch_cost=14, strassen_fetch=0)
        if len(self.w) > 2:
            node = one_node("Conv", [random(*self.x), w, bias], dynamic=False, **self.window)[0]
        else:
            node = one_node("Gemm", [random(*self.x), w, bias], dynamic=False, transB=1)[0]
        return compiled(node, isa)

    def exact(self, x, w):
        with np.errstate(invalid="ignore"):
            if len(self.w) == 2:
                return np.einsum("rc,fc->rf", x.astype(float), w.astype(float))
            return convolve(x, w, **{"pads": (0, 0) * (len(self.w) - 2), **self.window})


CASES = {
    "F(4,3)": Case("Winograd F(4,3)", (1, 32, 30, 33), (32, 32, 3, 3), {"pads": (1, 1, 1, 1)}),
    "F(2,3)": Case("Winograd F(2,3)", (20, 43, 4, 4), (48, 43, 3, 3)),
    "remade": Case("Winograd F(4,3) remade", (1, 83, 8, 16), (80, 83, 3, 3), {"pads": (1, 1, 1, 1)}),
    "long": Case(
        "Winograd F(4,3) 1-D", (2, 64, 301), (64, 64, 11), {"pads": (10, 10), "dilations": (2,), "strides": (1,)}
    ),
    "Strassen": Case("Strassen", (131, 256), (320, 256)),
    "strided": Case("Strassen", (1, 64, 19, 19), (192, 64, 3, 3), {"strides": (2, 2), "pads": (1, 1, 1, 1)}),
    "paired": Case("paired", (67, 250), (200, 250)),
    "paired taps": Case("paired", (1, 37, 19, 19), (192, 37, 3, 3), {"strides": (2, 2), "pads": (1, 1, 1, 1)}),
    "sparse": Case("sparse", (131, 203), (150, 203)),
}
pytestmark = [
    pytest.mark.parametrize("case", CASES.values(), ids=CASES),
    on_rows_that_differ_in("lanes", "tile_vectors"),
]


def chosen(case, isa, w, bias=None):
    model = case.model(w, isa, bias)
    assert any(kind.split(" ", 1)[-1] == case.method for kind in kinds(model)), kinds(model)
    return model


@cache
def usual(case, isa):
    return chosen(case, isa, case.weights(), random(case.w[0]))


def along(values, like):
    return np.reshape(values, (-1, *[1] * (like.ndim - 2))).astype(np.float32)


def region(x, generator):
    """A mask of a box of positions."""
    mask = np.zeros((len(x), 1, *x.shape[2:]), bool)
    ends = [sorted(generator.choice(n + 1, 2, replace=False)) for n in mask.shape]
    mask[tuple(slice(*each) for each in ends)] = True
    return mask


def assert_own_scale(case, model, x, w, bias=0, filters=slice(None)):
    """At each position, within 1e-4 of the sum of |x| |w|, as norms over the channels."""
    expected = case.exact(x, w) + along(bias, x)
    bound = case.exact(np.abs(x), np.abs(w)) + np.abs(along(bias, x))
    error, bound = (np.linalg.norm(each[:, filters], axis=1) for each in (model(x) - expected, bound))
    assert (error <= 1e-4 * bound).all(), np.nanmax(error / bound)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_quiet_region_is_accurate_beside_a_loud_one_of_any_strength(case, isa, seed):
    generator, w = np.random.default_rng(seed), case.weights()
    model = chosen(case, isa, w)
    for loudness in 10, 40, 200, 1e3, 1e4, 1e7, 1e-30, 1e25:
        x = random(*case.x, seed=seed)
        # With one channel alone, the errors of the terms do not average out.
        x *= along(np.arange(case.x[1]) == seed, x) if seed else 1
        assert_own_scale(case, model, np.where(region(x, generator), x * np.float32(loudness), x), w)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, -9999999, 3e35])
def test_one_wild_value_reaches_only_the_outputs_that_read_it(case, isa, value):
    generator, model, w = np.random.default_rng(0), usual(case, isa), case.weights()
    clean = model(x := random(*case.x))
    for place in zip(*(generator.choice([0, n - 1, *range(n)], 12) for n in case.x), strict=True):
        spoiled, marked = x.copy(), np.zeros_like(x)
        spoiled[place], marked[place] = value, 1
        reached = case.exact(marked, np.ones_like(w)) > 0
        found = model(spoiled)
        np.testing.assert_allclose(found[~reached], clean[~reached], rtol=0, atol=2e-5 * np.abs(clean).max())
        if not np.isfinite(value):  # The sparse method may miss it where it meets a zero.
            felt = case.exact(marked, np.abs(w)) > 0
            np.testing.assert_array_equal(found[felt], case.exact(spoiled, w)[felt])


def test_units_drop_out(case, isa):
    x, w = random(*case.x), case.weights()
    units, scales = (10 ** np.random.default_rng(0).uniform(-5, 5, n) for n in case.w[1::-1])
    w = w / along(units, w) * along(scales, w)[:, None]
    model, x = chosen(case, isa, w), x * along(units, x)
    for some in slice(None), np.argsort(scales)[:9]:
        assert_own_scale(case, model, x, w, filters=some)


@pytest.mark.parametrize("zeros", [(5, 7), (slice(9), 7), (slice(1, None), 7), (slice(None), 7), (3, slice(7, 12))])
def test_a_large_input_that_meets_only_zeros_is_not_felt(case, isa, zeros):
    w = case.weights()
    w[(*zeros, *[0] * (w.ndim > 2))] = 0
    model = chosen(case, isa, w)
    for size in 30, 1e3, 1.7e9:
        x, large = random(*case.x), np.zeros(case.x, np.float32)
        large[:, 7] = size * (random(*case.x, seed=1)[:, 7] > (1.5 if x.ndim > 2 else -1))
        unfelt, error = case.exact(large, np.abs(w)) == 0, np.abs(model(x + large) - case.exact(x, w))
        assert unfelt.any() and (error <= 1e-4 * case.exact(np.abs(x), np.abs(w)))[unfelt].all()
        assert_own_scale(case, model, x + large, w)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_window_of_zeros_gives_the_bias(case, isa, seed):
    x = random(*case.x)
    x = np.where(region(x, np.random.default_rng(seed)), x, 0)
    x[-1, :, *[slice(None) if len(x) > 1 else slice(-3, None)] * (x.ndim > 2)] = 0
    blank = case.exact(np.abs(x), np.ones(case.w)) == 0
    assert blank.any()
    assert (usual(case, isa)(x) == along(random(case.w[0]), x))[blank].all()


@pytest.mark.parametrize("filters", [slice(None), slice(11, 12)], ids=["all", "one"])
def test_whole_sums_stay_whole_and_signs_stay(case, isa, filters):
    counts, w = np.abs(3 * random(*case.x)).round() * (random(*case.x, seed=1) > 0), case.weights()
    w[filters] = (3 * w[filters]).round()
    assert (case.model(w, isa)(counts) == case.exact(counts, w))[:, filters].all()
    w[filters] = np.abs(case.weights()[filters]) ** 12
    energies = counts * (random(*case.x, seed=2) > 2.5)
    assert (case.model(w, isa)(energies)[:, filters] >= 0).all()


def test_masked_taps_and_blocks_keep_inputs_apart(case, isa):
    x, w = random(*case.x), case.weights()
    if w.ndim > 2:
        w[:, :, -1], x[:, :, case.x[2] // 2 :] = 0, x[:, :, case.x[2] // 2 :] * 1e6
    else:
        w[:50, 100:], x[:, 100:] = 0, x[:, 100:] * 1e6
    assert (np.abs(case.model(w, isa)(x) - case.exact(x, w)) <= 1e-4 * case.exact(np.abs(x), np.abs(w))).all()


def test_the_largest_float_overflows_no_sum_that_small_weights_keep_finite(case, isa):
    x, w = random(*case.x), case.weights() / np.float32(1e4)
    x[-1, :, *[slice(2)] * (x.ndim - 2)] = np.finfo(np.float32).min
    assert_own_scale(case, chosen(case, isa, w), x, w)


def test_each_of_two_merged_layers_keeps_its_own_scale(case, isa):
    x, w, half = random(*case.x), case.weights(), case.w[0] // 2
    w[:half, 7], x[:, 7] = w[:half, 7] * 1e-5, x[:, 7] * 1e6
    assert_own_scale(case, chosen(case, isa, w), x, w, filters=slice(half))
