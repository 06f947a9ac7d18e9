import ml_dtypes
import numpy as np
import onnx
import pytest

import tensmith
from tests.support import assert_same, check, one_node, onnxruntime_outputs, parse, random


def check_node(op, inputs, **options):
    model, feeds = one_node(op, inputs, **options)
    assert [fallback.op for fallback in check(model, feeds, strict=False).fallbacks] == [op]


@pytest.mark.parametrize("options", [{}, {"sorted": 0}, {"axis": 1}, {"axis": -1, "sorted": 0}])
def test_unique(options):
    check_node("Unique", [random(2, 31, dtype=np.int64) % 3], outputs=4, **options)


def test_kernels_follow_a_size_that_depends_on_values():
    model = parse(
        """g (float[N, 3] x) => (y, total) {
            rows, places = Unique <axis = 0> (x)
            y = MatMul(rows, w)
            total = ReduceSum(places)
        }""",
        w=random(3, 4),
    )
    check(model, *({"x": random(7, 3)[np.arange(7) % n]} for n in (3, 7, 1)), strict=False)
    with pytest.raises(tensmith.UnsupportedError, match="Unique"):
        tensmith.compile(model, strict=True)


def test_top_k_of_a_count_from_shape_arithmetic_keeps_the_other_sizes():
    model = parse(
        """g (float[N, 3] x) => (y) {
            n = Shape <end = 1> (x)
            k = Min(n, four)
            best, places = TopK <axis = 0> (x, k)
            y = MatMul(best, w)
        }""",
        four=[4],
        w=random(3, 2),
    )
    check(model, {"x": random(9, 3)}, {"x": random(2, 3)}, strict=False)


def test_a_failing_fallback_names_its_node_and_leaves_the_model_usable():
    compiled = tensmith.compile(
        parse("g (float[N] x) => (seq(float[?]) y) { y = SplitToSequence(x, parts) }", parts=[2, 3])
    )
    with pytest.raises(tensmith.InputError, match=r'node ".*" \(SplitToSequence\): an axis of size 2 cannot'):
        compiled(random(2))
    assert_same(compiled(random(5))[1], random(5)[2:])


def test_constants_of_exotic_types_are_folded():
    weights = np.arange(-3, 3).reshape(3, 2).astype(ml_dtypes.int4)
    text = "g (float[N, 3] x) => (y) { w = DequantizeLinear(q, scale) y = MatMul(x, w) }"
    compiled = tensmith.compile(parse(text, 21, q=weights, scale=np.float32(0.5)), strict=True)
    assert_same(compiled(random(4, 3)), random(4, 3) @ (weights.astype(np.float32) / 2))


def test_random_nodes_draw_afresh_and_a_seed_repeats_the_stream():
    model = parse("g () => (y) { y = RandomNormal <shape = [20000], mean = 3.0, scale = 2.0, seed = 1.5> () }")
    one, other = tensmith.compile(model), tensmith.compile(model)
    first, second = one(), one()
    assert first.dtype == np.float32 and abs(first.mean() - 3) < 0.1 and abs(first.std() - 2) < 0.1
    assert not np.array_equal(first, second)
    assert np.array_equal([first, second], [other(), other()])


def test_random_choices_follow_their_probabilities():
    chances = np.array([[0.1, 0.0, 0.9]], np.float32)
    with np.errstate(divide="ignore"):
        model, feeds = one_node("Multinomial", [np.log(chances)], sample_size=10000, seed=0.0)
    (drawn,) = tensmith.compile(model).run(feeds).values()
    np.testing.assert_allclose(np.bincount(drawn[0]) / 10000, chances[0], atol=0.02)
    model, feeds = one_node("Bernoulli", [chances.repeat(10000, 0)], seed=0.0)
    np.testing.assert_allclose(tensmith.compile(model).run(feeds)["y0"].mean(0), chances[0], atol=0.02)


def test_sequences_are_lists_and_are_never_changed():
    model = parse("g (seq(float[N]) s, float[M] x, int64 at) => (seq(float[?]) t) { t = SequenceInsert(s, x, at) }")
    feeds = {"s": [random(2), random(3)], "x": random(4), "at": np.array(-1)}
    compiled = tensmith.compile(model)
    for actual, expected in zip(compiled.run(feeds)["t"], onnxruntime_outputs(model, feeds)[0], strict=True):
        assert_same(actual, expected)
    assert len(feeds["s"]) == 2
    with pytest.raises(tensmith.InputError, match="position 3 is out of range for a sequence of 2"):
        compiled.run(feeds | {"at": np.array(3)})


def test_an_empty_optional_is_none():
    compiled = tensmith.compile(parse("g (optional(float[2]) x) => (y) { y = OptionalHasElement(x) }"))
    assert [bool(compiled(x)) for x in (None, random(2))] == [False, True]


def test_strings_and_maps_as_scikit_learn_exports_them():
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 20, "ai.onnx.ml": 3]>
        g (string[N] words) => (seq(map(string, float)) scores, string[N] doubled) {
            doubled = StringConcat(words, words)
            ids = ai.onnx.ml.CategoryMapper <cats_strings = ["é", "b"], cats_int64s = [1, 2], default_int64 = 0> (words)
            table = Constant <value = float[3, 2] {0, 1, 2, 3, 4, 5}> ()
            rows = Gather(table, ids)
            scores = ai.onnx.ml.ZipMap <classlabels_strings = ["no", "yes"]> (rows)
        }"""
    )
    feeds = {"words": np.array(["b", "é", "other"], object)}
    (scores, doubled), expected = tensmith.compile(model).run(feeds).values(), onnxruntime_outputs(model, feeds)
    assert (scores, doubled.tolist()) == (expected[0], expected[1].tolist())
