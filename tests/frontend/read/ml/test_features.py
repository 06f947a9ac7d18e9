import numpy as np
import pytest

import tensmith
from tests.frontend.read.ml.nodes import node, side_by_side
from tests.support import assert_same, check, random


def compare(nodes, *inputs, ml=3, constants=None, **options):
    return check(side_by_side(nodes, {"x": inputs[0]}, ml, **constants or {}), *({"x": x} for x in inputs), **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_scaling_and_selecting(dtype):
    x = (random(11, 3) * 4).astype(dtype)
    x[0], x[1], x[2] = 0, [-1, -4, -2], [0, -2, -1]
    nodes = [node("Scaler", offset=[1.0, -2.0, 0.5], scale=[2.0, 0.1, -1.0]), node("Scaler", offset=[1.0], scale=[3.0])]
    nodes += [node("Normalizer", norm=norm) for norm in ("MAX", "L1", "L2")]
    nodes += [node("ArrayFeatureExtractor", "x", name) for name in ("one", "some")]
    nodes += [node("FeatureVectorizer", "x", "x", "x", inputdimensions=[2, 5, 3])]
    nodes += [node("OneHotEncoder", cats_int64s=[2, -1, 0, 3, 2])]
    compare(nodes, x, x[:1], constants={"one": 1, "some": [[2, 0], [0, 1]]})


def test_missing_values():
    x = np.float32([[np.nan, 0, 1], [2, np.nan, -np.inf], [0.5, 0.25, np.nan]])
    nodes = [node("Imputer", imputed_value_floats=[7.0, 8.0, 9.0], replaced_value_float=old) for old in (np.nan, 0.5)]
    nodes += [
        node("Imputer", imputed_value_floats=[7.0]),
        node("Normalizer"),
        node("OneHotEncoder", cats_int64s=[0, 2]),
    ]
    compare(nodes, x)
    compare([node("Imputer", imputed_value_int64s=[2**60, 5], replaced_value_int64=-1)], np.array([[-1, 2], [0, -1]]))
    compare([node("Binarizer"), node("Binarizer", threshold=0.5)], np.nan_to_num(x))


def test_one_row_may_be_a_vector():
    nodes = [node("Normalizer", norm="L1"), node("ArrayFeatureExtractor", "x", "some")]
    nodes += [node("FeatureVectorizer", inputdimensions=[4]), node("LinearRegressor", coefficients=[1.0, 2.0, 3.0])]
    compare(nodes, random(3), constants={"some": [2, 0]})


@pytest.mark.parametrize("count", [1, 2, 7, 5000])
def test_labels_are_looked_up_among_any_number_of_keys(count):
    keys = np.random.default_rng(0).permutation(count) * 3 - count
    nodes = [node("LabelEncoder", keys_int64s=keys.tolist(), values_floats=random(count).tolist(), default_float=9.0)]
    nodes += [node("LabelEncoder", keys_tensor=keys, values_tensor=keys[::-1], default_tensor=np.array([-7]))]
    compare(nodes, np.array([*range(-count - 2, 2 * count + 2), -(2**63), 2**63 - 1]), ml=4)


def test_nan_is_a_key_and_the_last_of_equal_keys_counts():
    keys, x = [np.nan, 1.0, -np.inf, 1.0, 0.0], np.float32([-np.nan, 1, -0.0, -np.inf, np.inf, 1e-45])
    nodes = [node("LabelEncoder", keys_floats=keys, values_int64s=range(5))]
    nodes += [node("LabelEncoder", keys_floats=keys, values_strings=list("abcde"))]
    for version in (2, 4):
        numbers, names = tensmith.compile(side_by_side(nodes, {"x": x}, version))(x)
        assert (numbers.tolist(), names.tolist()) == ([0, 3, 4, 2, -1, -1], [*"adec", "_Unused", "_Unused"])


def test_bad_features_are_errors():
    x = np.array([[1, 2, 3]])
    with pytest.raises(tensmith.ModelError, match="features and of offsets must be equal, but are 3 and 2"):
        tensmith.compile(side_by_side([node("Scaler", offset=[1.0, 2.0], scale=[1.0, 2.0])], {"x": x}))
    with pytest.raises(tensmith.TensmithError, match="index 3 is out of range"):
        tensmith.compile(side_by_side([node("ArrayFeatureExtractor", "x", "i")], {"x": x}, i=[3]))(x)
    compiled = compare([node("OneHotEncoder", cats_int64s=[3, 2, 1], zeros=0)], x)
    with pytest.raises(tensmith.InputError, match="node0"):
        compiled(x + 1)


def numbers(count, scale=1.0, seed=0):
    return (random(count, seed=seed) * scale).tolist()


def test_linear_models():
    nodes = []
    for how in ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"):
        for count, labels in [(1, [7, 5]), (3, [4, 2, 9])]:
            given = {"coefficients": numbers(5 * count), "intercepts": numbers(count), "post_transform": how}
            nodes += [node("LinearClassifier", classlabels_ints=labels, **given)]
            nodes += [node("LinearRegressor", targets=count, **given)]
    nodes += [node("LinearRegressor", coefficients=numbers(5, 0.05), intercepts=[0.5], post_transform="PROBIT")]
    compare(nodes, random(13, 5), random(1, 5), atol=1e-4)


def test_a_scaler_subtracts_ahead_of_a_product():
    x, offset = random(9, 5) / 100 + np.float32(4000), [4000.0] * 5
    nodes = [node("Scaler", offset=offset, scale=[100.0] * 5), node("LinearRegressor", "y0_0", coefficients=numbers(5))]
    model = side_by_side(nodes, {"x": x})
    del model.graph.output[0]
    check(model, {"x": x}, rtol=1e-5)


def machine(counts, kernel="RBF", probabilities=False, shift=0, **attributes):
    classes, total, pairs = len(counts), sum(counts), len(counts) * (len(counts) - 1) // 2
    given = {
        "vectors_per_class": counts,
        "support_vectors": (random(total * 5) + shift).tolist(),
        "rho": numbers(pairs),
    }
    given |= {"coefficients": numbers((classes - 1) * total), "classlabels_ints": range(classes + 3, 3, -1)}
    given |= {"prob_a": numbers(pairs, 3, 1), "prob_b": numbers(pairs, seed=2)} if probabilities else {}
    return node("SVMClassifier", kernel_type=kernel, kernel_params=[0.3, 0.5, 3.0], **given | attributes)


def test_support_vector_machines():
    nodes = [machine([3, 34], post_transform=how) for how in ("NONE", "LOGISTIC", "SOFTMAX")]
    nodes += [machine([3, 0, 4, 2], kernel) for kernel in ("LINEAR", "POLY", "SIGMOID")]
    nodes += [
        node("SVMClassifier", coefficients=numbers(15), rho=[0.5], classlabels_ints=[4, 2, 9], kernel_params=[0.0] * 3)
    ]
    given = {"coefficients": numbers(7), "support_vectors": numbers(35), "n_supports": 7, "rho": [0.1]}
    given |= {"kernel_type": "RBF", "kernel_params": [0.3, 0.0, 0.0]}
    nodes += [node("SVMRegressor", **given, one_class=flag) for flag in (0, 1)]
    nodes += [node("SVMRegressor", coefficients=numbers(5), rho=[0.1], kernel_params=[0.0] * 3)]
    compare(nodes, random(37, 5), random(1, 5), atol=1e-4)


@pytest.mark.parametrize("counts", [[3, 4], [3, 4, 2], [2] * 9 + [0, 2]], ids=len)
def test_probabilities_are_coupled_from_pairs(counts):
    compiled = compare([machine(counts, probabilities=True)], random(301, 5), random(1, 5))
    assert [y.shape for y in compiled(random(0, 5))] == [(0,), (0, len(counts))]
    x = random(3, 5)
    x[1, 0] = np.nan
    assert np.isnan(compiled(x)[1]).all(1).tolist() == [False, True, False]
    assert_same(compiled(x)[1][::2], compiled(x[::2])[1])


def test_probabilities_on_a_device_and_of_constants():
    check(side_by_side([machine([3, 4, 2], probabilities=True)], {}, x=random(9, 5)), {})
    pytest.importorskip("triton")
    compare([machine([3, 4, 2], probabilities=True)], random(9, 5), device="triton-interpreter", strict=False)


def test_the_sums_of_two_large_classes_cancel_without_loss():
    compare([machine([2000, 2000], coefficients=[1.0] * 2000 + [-1.0] * 2000)], random(37, 5) / 2, rtol=0, atol=5e-5)


def test_distances_far_from_the_origin_keep_their_digits():
    compare([machine([3, 4, 2], shift=3000)], random(9, 5) + np.float32(3000))


@pytest.mark.parametrize(
    "changed", [{"rho": [0.0]}, {"vectors_per_class": [9, 1, -1]}, {"support_vectors": [1.0]}, {"prob_a": [1.0]}]
)
def test_a_damaged_machine_is_refused(changed):
    with pytest.raises(tensmith.ModelError, match="SVMClassifier"):
        tensmith.compile(side_by_side([machine([3, 4, 2], **changed)], {"x": random(1, 5)}))
