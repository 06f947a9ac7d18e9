import numpy as np
import pytest

import tensmith
from tensmith.backends.cpu.isa import INSTRUCTION_SETS
from tensmith.compiler.entry import compile_model, programs_for_file
from tensmith.frontend.read.ml.branches import MODES
from tensmith.frontend.source import load_source
from tensmith.options import Options
from tests.frontend.read.ml.nodes import node, side_by_side
from tests.support import assert_same, calls_made, check, onnxruntime_outputs, random

FEATURES = 5
VALUES = np.float32([-np.inf, -2, -1e-42, -0.0, 0, 0.1, 1, 1, 2, 3, 3e38, np.inf, np.nan])
ROWS = [0, 1, 7, 9, 131, 300]


def rows(count, dtype=np.float32):
    values = VALUES if np.dtype(dtype).kind == "f" else np.arange(-2, 4)
    return np.random.default_rng(count).choice(values, (count, FEATURES)).astype(dtype)


def grown(prefix, trees=11, leaves=45, modes=MODES[:6], votes=lambda draw, tree: [0], low=-1.0, missing=True):
    """The attributes of random trees, from a lone leaf to ones that reach well below a crown."""
    draw, nodes, weights = np.random.default_rng([trees, leaves]), [], []
    for tree in range(trees):
        children, waiting = {}, [0]
        for count in range(1, 2 * (leaves * tree // max(trees - 1, 1)), 2):
            children[waiting.pop(-1 if tree % 3 == 0 else draw.integers(len(waiting)))] = count, count + 1
            waiting += [count, count + 1]
        for place in range(2 * len(children) + 1):
            mode = str(draw.choice(modes)) if place in children else "LEAF"
            test = int(draw.integers(FEATURES)), float(draw.choice(VALUES)), int(draw.integers(1 + missing))
            nodes.append((3 * tree, place, mode, *test, *children.get(place, (0, 0))))
        weights += [(3 * tree, leaf, int(to), draw.uniform(low, 0.2)) for leaf in waiting for to in votes(draw, tree)]
    names = ("treeids", "nodeids", "modes", "featureids", "values", "missing_value_tracks_true")
    names += ("truenodeids", "falsenodeids")
    found = {f"nodes_{name}": column for name, column in zip(names, zip(*nodes, strict=True), strict=True)}
    names = ("treeids", "nodeids", "ids", "weights")
    return found | {f"{prefix}_{name}": column for name, column in zip(names, zip(*weights, strict=True), strict=True)}


def regressor(targets=1, trees=None, **attributes):
    return node("TreeEnsembleRegressor", n_targets=targets, **{**(trees or grown("target")), **attributes})


def compare(nodes, dtype=np.float32, counts=ROWS, ml=3, **options):
    return check(side_by_side(nodes, {"x": rows(1, dtype)}, ml), *({"x": rows(n, dtype)} for n in counts), **options)


def assorted():
    """Dense leaves, a target for each tree, and leaves whose few targets lie far apart."""
    kinds = [(3, lambda draw, tree: range(3)), (4, lambda draw, tree: [tree % 3])]
    kinds += [(41, lambda draw, tree: draw.choice(41, draw.integers(1, 3), replace=False))]
    bases = {3: random(3).tolist()}  # ONNX Runtime leaves out the base value of a target that has no vote.
    return [
        regressor(targets, grown("target", votes=votes), aggregate_function=how, base_values=bases.get(targets))
        for (targets, votes), hows in zip(kinds, ["SUM MIN", "AVERAGE MAX", "SUM MAX"], strict=True)
        for how in hows.split()
    ]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_mode_with_missing_and_extreme_values(dtype):
    plain = grown("target", modes=MODES[:1], missing=False)
    plain["nodes_values"] = np.nan_to_num(plain["nodes_values"]).tolist()
    compare([regressor(), regressor(trees=plain), regressor(trees=grown("target", 1, 0))], dtype)


def test_targets_and_aggregates():
    compare(assorted())


def classifier(labels, votes, low=-0.2, **attributes):
    kind = "classlabels_strings" if isinstance(labels[0], str) else "classlabels_int64s"
    return node("TreeEnsembleClassifier", **grown("class", 5, 9, votes=votes, low=low), **{kind: labels}, **attributes)


def test_two_classes_follow_the_conventions_of_onnx_runtime():
    nodes = [
        classifier([7, 5], lambda draw, tree, voted=voted: [voted], low, base_values=base, post_transform=how)
        for voted, base in [(0, None), (0, [0.05]), (0, [0.01, 0.04]), (1, None)]
        for low, how in [(0, "NONE"), (0, "LOGISTIC"), (-0.2, "NONE"), (-0.2, "SOFTMAX"), (-0.2, "LOGISTIC")]
    ]
    compare(nodes, counts=[67])


def test_many_classes_with_each_transform_on_integer_features():
    nodes = [classifier([4, 2, 9], lambda draw, tree: range(3), post_transform=how) for how in ("LOGISTIC", "SOFTMAX")]
    nodes += [classifier([4, 2, 9], lambda draw, tree: range(3), 0, post_transform="PROBIT")]
    nodes += [classifier(["a", "é", "c"], lambda draw, tree: [tree % 3], base_values=[0.1, 0.0, -0.1])]
    # Classes without a vote stay at 0, which is above these scores, and yet do not win.
    nodes += [classifier(list(range(9)), lambda draw, tree: [draw.integers(9)], -3, post_transform="SOFTMAX_ZERO")]
    compiled = compare(nodes, np.int64, [1, 67], strict=False, atol=1e-4)
    assert [fallback.reason for fallback in compiled.fallbacks] == ["its labels are strings"]


def test_of_two_classes_that_both_have_scores_the_higher_wins():
    model = side_by_side([classifier([7, 5], lambda draw, tree: [0, 1])], feeds := {"x": rows(67)})
    labels, scores = tensmith.compile(model).run(feeds).values()
    assert_same(scores, onnxruntime_outputs(model, feeds)[1])
    assert_same(labels, np.array([7, 5])[scores.argmax(1)])


def stump(mode="BRANCH_LEQ", **changed):
    tree = {"nodes_treeids": [0] * 3, "nodes_nodeids": [0, 1, 2], "nodes_featureids": [0] * 3}
    tree |= {"nodes_modes": [mode, "LEAF", "LEAF"], "nodes_truenodeids": [1, 0, 0], "nodes_falsenodeids": [2, 0, 0]}
    tree |= {"target_treeids": [0, 0], "target_nodeids": [1, 2], "target_ids": [0, 0], "target_weights": [1.0, 0.0]}
    return regressor(trees=tree | {"nodes_values": [0.5] * 3} | changed)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_double_thresholds_are_not_rounded(dtype):
    near = np.float32(0.1)
    x = np.array([[np.nextafter(near, np.float32(0))], [near], [0.1], [np.nextafter(near, np.float32(1))]], dtype)
    doubles = {"nodes_values": None, "nodes_values_as_tensor": np.full(3, 0.1), "base_values_as_tensor": np.ones(1)}
    doubles |= {"target_weights": None, "target_weights_as_tensor": np.array([1.0, 0])}
    results = tensmith.compile(side_by_side([stump(mode, **doubles) for mode in MODES[:6]], {"x": x}))(x)
    tests = np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal
    for result, test in zip(results, tests, strict=True):
        assert_same(result, 1 + test(x.astype(float), 0.1).astype(np.float32))


def ensemble(dtype, count=60, **changed):
    """In the newer form. Nodes share their children, and some test membership."""
    draw = np.random.default_rng(0)
    children = np.arange(count)[:, None] + draw.integers(1, 9, (count, 2))
    is_leaf, modes = (children >= count) | (draw.random((count, 2)) < 0.15), draw.integers(7, size=count)
    children[is_leaf] = draw.integers(13, size=is_leaf.sum())
    members = [[*draw.choice(VALUES[1:-3], draw.integers(1, 7)), np.nan] for _ in range((modes == 6).sum())]
    attributes = {"tree_roots": [0, 3, 20], "n_targets": 3, "nodes_modes": modes.astype(np.uint8)}
    attributes |= {"nodes_splits": draw.choice(VALUES[1:-3], count).astype(dtype)}
    attributes |= {"membership_values": np.concatenate(members).astype(dtype)}
    attributes |= {"leaf_targetids": (np.arange(13) % 3).tolist(), "leaf_weights": random(13).astype(dtype)}
    attributes |= {"nodes_featureids": draw.integers(FEATURES, size=count).tolist()}
    attributes |= {"nodes_missing_value_tracks_true": draw.integers(2, size=count).tolist()}
    for side, name in enumerate(["true", "false"]):
        attributes[f"nodes_{name}nodeids"] = children[:, side].tolist()
        attributes[f"nodes_{name}leafs"] = is_leaf[:, side].astype(int).tolist()
    return attributes | changed


def walked(given, x, combine):
    """The specification, row by row."""
    sets = iter(np.split(given["membership_values"], np.flatnonzero(np.isnan(given["membership_values"])) + 1))
    against = [
        next(sets) if mode == 6 else split
        for mode, split in zip(given["nodes_modes"], given["nodes_splits"], strict=True)
    ]
    tests = np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal, np.isin
    found = [[[] for _ in range(given["n_targets"])] for _ in x]
    for row, votes in zip(x, found, strict=True):
        for place in given["tree_roots"]:
            is_leaf = False
            while not is_leaf:
                value = row[given["nodes_featureids"][place]]
                passes = tests[given["nodes_modes"][place]](value, against[place])
                side = (
                    "true"
                    if passes or (np.isnan(value) and given["nodes_missing_value_tracks_true"][place])
                    else "false"
                )
                is_leaf, place = given[f"nodes_{side}leafs"][place], given[f"nodes_{side}nodeids"][place]
            votes[given["leaf_targetids"][place]].append(float(given["leaf_weights"][place]))
    return np.array([[combine(own or [0]) for own in votes] for votes in found], x.dtype)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_newer_form_with_sets_and_shared_nodes(dtype):
    with np.errstate(over="ignore"):
        given, x = ensemble(dtype), rows(203, dtype)
    model = side_by_side([node("TreeEnsemble", **given, aggregate_function=n) for n in range(4)], {"x": x}, ml=5)
    compiled = tensmith.compile(model, strict=True)
    for some in (x, x[:3]):
        for result, combine in zip(compiled(some), [lambda v: sum(v) / 3, sum, min, max], strict=True):
            assert_same(result, walked(given, some, combine), rtol=2e-3 if dtype == np.float16 else 1e-6)


def test_the_newer_form_numbers_its_transforms():
    given = ensemble(np.float32, 12, tree_roots=[0], leaf_weights=abs(random(13)) / 4)
    given["nodes_modes"], given["membership_values"] = given["nodes_modes"] % 4, None

    def oracle(model, feeds):
        """ONNX Runtime swaps the numbers that the specification gives to SOFTMAX and LOGISTIC."""
        return [onnxruntime_outputs(model, feeds)[n] for n in (0, 2, 1, 3, 4)]

    nodes = [node("TreeEnsemble", **given, post_transform=n) for n in range(5)]
    compare(nodes, counts=[31], ml=5, atol=1e-4, oracle=oracle)


def chain(depth):
    """Leaf n is reached by the numbers from n - 1 to n."""
    tests, count = np.arange(depth), 2 * depth + 1
    tree = {"nodes_treeids": [0] * count, "nodes_nodeids": range(count), "nodes_featureids": [0] * count}
    tree |= {"nodes_modes": ["BRANCH_LEQ"] * depth + ["LEAF"] * (depth + 1), "nodes_values": map(float, range(count))}
    tree["nodes_truenodeids"] = [*(tests + depth), *[0] * (depth + 1)]
    tree["nodes_falsenodeids"] = [*tests[1:], count - 1, *[0] * (depth + 1)]
    tree |= {"target_nodeids": range(depth, count), "target_weights": map(float, range(depth + 1))}
    tree |= dict.fromkeys(["target_treeids", "target_ids"], (0,) * (depth + 1))
    return side_by_side([regressor(trees={name: list(column) for name, column in tree.items()})], {"x": random(1, 1)})


def test_a_very_deep_tree_takes_linear_time_and_memory():
    x = np.linspace(-5, 3005, 77, dtype=np.float32)[:, None]
    small, large = (calls_made(tensmith.compile, chain(depth)) for depth in (1000, 3000))
    assert large < 3 * small
    compiled = tensmith.compile(chain(3000))
    assert_same(compiled(x), np.ceil(x).clip(0, 3000))
    assert len(compiled.__reduce__()[1][0]) < 100 * 3000


def test_a_scaler_is_not_folded_into_thresholds_or_weights_ahead_of_a_tree():
    x = np.float32(1000) + np.arange(-200, 200, dtype=np.float32)[:, None] * np.float32(2**-14)
    scaled = (x - np.float32(999.99)) * np.float32(1 / 0.007)
    trees = [stump(nodes_values=[float(edge)] * 3) for edge in scaled[::57, 0]]
    for tree in trees:
        tree.input[0] = "y0_0"
    check(side_by_side([node("Scaler", offset=[999.99], scale=[1 / 0.007]), *trees], {"x": x}), {"x": x}, atol=0)


def test_a_row_does_not_depend_on_its_batch_or_the_threads():
    model, x = side_by_side([regressor()], {"x": rows(1)}), rows(300)
    whole, alone = (tensmith.compile(model, arithmetic="plain", threads=threads) for threads in (2, 1))
    assert np.array_equal(whole(x), np.concatenate([alone(row[None]) for row in x]))


def test_constant_rows_are_folded():
    model = side_by_side(assorted()[3:], {}, x=rows(9))
    check(model, {})


def test_on_a_device():
    pytest.importorskip("triton")
    trees = grown("target", 3, 4, votes=lambda draw, tree: [0, 40][: 1 + tree % 2])
    compare([regressor(41, trees, aggregate_function="MIN")], counts=[5], device="triton-interpreter")


@pytest.mark.parametrize("name", ["avx512", "neon", "plain"])
def test_other_vector_widths(name):
    model = side_by_side([regressor(3, grown("target", votes=lambda draw, tree: range(3)))], feeds := {"x": rows(131)})
    options = Options(2, isa=INSTRUCTION_SETS[name])
    assert programs_for_file(load_source(model), options)[0].objects
    if INSTRUCTION_SETS[name].runs_here():
        assert_same(compile_model(model, options)(feeds["x"]), onnxruntime_outputs(model, feeds)[0])


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "form a cycle"),
        ({"nodes_modes": ["BRANCH_LT", "BRANCH_GT", "LEAF"], "nodes_falsenodeids": [2, 2, 0]}, "form a cycle"),
        ({"nodes_falsenodeids": [3, 0, 0]}, "a child points outside tree 0, which has no node 3"),
        ({"nodes_falsenodeids": [-1, 0, 0]}, "a child points outside"),
        ({"nodes_treeids": [0, 0, 1]}, "a child points outside"),
        ({"target_nodeids": [1, 9]}, "a weight points outside"),
        ({"nodes_nodeids": [0, 1, 1]}, "have one number"),
        ({"nodes_featureids": [5, 0, 0]}, "tests feature 5, but rows have only 5"),
        ({"nodes_featureids": [-1, 0, 0]}, "negative"),
        ({"target_ids": [0, 1]}, "one of 1 targets"),
        ({"nodes_values": [0.5]}, '"nodes_values" has 1 elements'),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, '"BRANCH" is not a mode'),
    ],
)
def test_a_damaged_tree_is_refused(changed, message):
    with pytest.raises(tensmith.ModelError, match=message):
        tensmith.compile(side_by_side([stump(**changed)], {"x": rows(1)}))


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"nodes_truenodeids": [0] * 60}, "form a cycle"),
        ({"nodes_truenodeids": [60] * 60}, "points outside"),
        ({"tree_roots": [60]}, "points outside"),
        ({"membership_values": np.float32([1, np.nan])}, "1 sets for"),
    ],
)
def test_a_damaged_tree_of_the_newer_form_is_refused(changed, message):
    with pytest.raises(tensmith.ModelError, match=message):
        tensmith.compile(side_by_side([node("TreeEnsemble", **ensemble(np.float32, **changed))], {"x": rows(1)}, ml=5))


def test_rows_that_lack_a_feature_are_refused():
    model = side_by_side([regressor()], {"x": rows(1)})
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "features"
    with pytest.raises(tensmith.InputError, match="tests feature 4, but rows have only 3"):
        check(model, {"x": rows(9)})(random(2, 3))
