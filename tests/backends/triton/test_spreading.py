"""Long reductions, running sums and scatters, at sizes where they take many blocks."""

import numpy as np
import pytest

import tensmith
from benchmarks.gpu_check.checks import launched
from benchmarks.gpu_check.kernels import normal, whole
from tests.backends.triton.harness import compiled, guarded_device, run_by
from tests.support import assert_same, one_node

F = np.float32


@pytest.mark.parametrize(
    ("op", "oracle", "shape", "axes"),
    [
        ("ReduceSum", np.sum, (3, 30_011), [1]),
        ("ReduceMax", np.max, (701, 3, 11), [0]),
        ("ReduceMin", np.min, (23, 2, 1009), [0, 2]),
    ],
)
def test_a_long_reduction_keeps_whole_numbers_and_its_own_nan(op, oracle, shape, axes):
    x = whole(-999, 999, *shape).astype(F)
    x.flat[-1] = np.nan
    assert_same(run_by("split", *one_node(op, [x, axes], keepdims=0)), oracle(x, tuple(axes)), 0, 0)


def test_a_long_norm_takes_its_variance_about_the_mean():
    x = normal(1, 30_011) + F(1e4)
    found = run_by("split", *one_node("LayerNormalization", [x, np.ones(30_011, F)], dynamic=False))
    assert_same(found, F((x - x.mean(dtype=float)) / x.std(dtype=float)), atol=2e-3)


def test_the_first_of_equal_maxima_wins_across_parts():
    x = normal(30_011)
    x[[2500, 29_000]] = 9
    assert run_by("split", *one_node("ArgMax", [x], keepdims=0)) == 2500


@pytest.mark.parametrize(("options", "rows"), [({}, 200), ({"arithmetic": "plain"}, 1)])
def test_rows_stay_whole_if_there_are_many_or_the_arithmetic_is_plain(options, rows):
    model = compiled(one_node("ReduceSum", [normal(1, 9), [1]])[0], guarded_device()[0], **options)
    (loaded,) = model._executors[0].segments.values()
    plan = loaded.plan(tuple({"x0[0]": rows, "x0[1]": 10**6}[name] for name in loaded.segment.tape.symbols))
    assert np.count_nonzero(plan.rows.tasks) == 1 and plan.arena == 0


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "attributes"),
    [((2, 25_013), 1, F, {}), ((4201, 3), 0, np.int64, {"reverse": 1, "exclusive": 1})],
)
def test_a_long_running_sum_starts_each_part_from_those_before(shape, axis, dtype, attributes):
    x = whole(-99, 200, *shape).astype(dtype)
    if dtype is F:
        x[0, 20_000] = np.inf
    expected = np.cumsum(x[::-1], 0)[::-1] - x if attributes else np.cumsum(x, axis)
    assert_same(run_by("join", *one_node("CumSum", [x, axis], dynamic=False, **attributes)), expected, 0, 0)


def test_running_sums_of_every_small_size():
    device, bands = guarded_device()
    model = compiled(one_node("CumSum", [normal(1, 1), 1])[0], device)
    for shape in (0, 3), (2, 0), (1, 1), (3, 2), (2, 1025):
        assert_same(model(x := whole(-9, 9, *shape).astype(F)), np.cumsum(x, 1), 0, 0)
        assert "CumSum join" not in launched(model)
    bands.assert_intact()


def in_order(data, places, updates, combine):
    result = data.copy()
    for place, new in zip(places, updates, strict=True):
        result[place] = combine(result[place], new)
    return result


WAYS = [("none", "by claims", lambda old, new: new), ("add", "by owners", np.add), ("max", "by owners", np.maximum)]


@pytest.mark.parametrize(("reduction", "method", "combine"), WAYS)
def test_a_long_scatter_of_rows_gives_the_bits_of_one_in_order(reduction, method, combine):
    data, places = normal(13, 37), whole(-13, 13, 61)
    updates = normal(61, 37) * 10 ** np.linspace(6, -6, 61, dtype=F)[:, None]  # Their order shows in a sum.
    updates[7, 3] = np.nan
    model = one_node("ScatterND", [data, places[:, None], updates], fed=3, dynamic=False, reduction=reduction)
    assert_same(run_by(method, *model, cores=1), in_order(data, places, updates, combine), 0, 0)


@pytest.mark.parametrize(("reduction", "method", "combine"), WAYS[:2])
def test_each_column_of_a_long_scatter_has_its_own_places(reduction, method, combine):
    data, places, updates = normal(9, 3), whole(0, 9, 41, 2), normal(41, 2)
    expected = in_order(data, [(row, [0, 1]) for row in places], updates, combine)
    model, feeds = one_node("ScatterElements", [data, places, updates], fed=3, reduction=reduction)
    assert_same(run_by(method, model, feeds, cores=2), expected, 0, 0)
    places[40, 1] = 9
    with pytest.raises(tensmith.InputError, match="index 9 is out of range"):
        run_by(method, model, feeds, cores=2)
