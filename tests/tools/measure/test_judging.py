import numpy as np
import pytest

import tensmith
from benchmarks.random_graphs.generator import random_graph
from tensmith import hostile
from tensmith.frontend.source import Source
from tensmith.tools.measure import judging
from tensmith.tools.measure.compare import tolerance_at
from tensmith.tools.measure.float64 import in_float64
from tensmith.tools.measure.hostile_feeds import NEAR_BASELINE, hostile_feeds
from tensmith.tools.measure.oracle import RejectedError
from tensmith.tools.optimize.checking import Checker
from tests.support import assert_same, one_node, onnxruntime_outputs, parse, random

W, BASELINE = random(32, 24), 3000 + 50 * random(32)
COUNTS, SEVEN = np.round(3 * W), np.float32(7)


def model(body, **weights):
    return parse(f"g (float[40, 32] x, float[40, 32] z) => (float[40, ?] y) {{ {body} }}", **weights)


PAIRS = {
    hostile.OFFSET: (
        model("d = Sub(x, z) y = MatMul(d, w)", w=W),
        model("a = MatMul(x, w) b = MatMul(z, w) y = Sub(a, b)", w=W),
    ),
    NEAR_BASELINE: (
        model("d = Sub(x, c) y = MatMul(d, w)", w=W, c=BASELINE * 3),
        model("a = MatMul(x, w) y = Sub(a, c)", w=W, c=BASELINE * 3 @ W),
    ),
    hostile.WHOLE: (
        model("p = MatMul(x, w) q = Div(p, c) y = Floor(q)", w=COUNTS, c=SEVEN),
        model("q = MatMul(x, w) y = Floor(q)", w=COUNTS / SEVEN),
    ),
    hostile.NAN: (
        model("y = Relu(x)"),
        model("t = ReduceSum(x) n = Mul(t, c) r = Relu(x) y = Add(r, n)", c=np.float32(0)),
    ),
}
FEEDS = {"x": random(40, 32), "z": random(40, 32, seed=1)}


@pytest.mark.parametrize("kind", PAIRS)
def test_a_model_that_is_right_only_on_noise_fails_on_the_input_that_shows_it(kind):
    right, wrong = map(Source, PAIRS[kind])
    assert Checker(right, [FEEDS], None, hostile=False).check(wrong).status == "passed"
    checker = Checker(right, [FEEDS], None)
    assert kind in checker.check(wrong).note
    assert kind in checker.check(right).hostile


def test_verify_tries_hostile_inputs_and_allows_what_the_original_loses():
    right, wrong = PAIRS[hostile.OFFSET]
    assert tensmith.verify(wrong, right, hostile=False)
    assert not (result := tensmith.verify(wrong, right)) and hostile.OFFSET in result.note
    assert tensmith.verify(right, wrong).hostile == hostile.KINDS
    far = {name: x + 1e5 for name, x in FEEDS.items()}
    assert tensmith.verify(right, wrong, inputs=far).note == judging.LOSES_TOO
    assert not tensmith.verify(wrong, right, inputs=far)


def test_a_lucky_rounding_of_the_original_is_no_fault():
    source, (feeds, *_) = random_graph(2323)  # A norm of one row, whose mean happens to be nearly exact.
    assert hostile.OFFSET in tensmith.optimize(source, inputs=feeds, seconds=0).report.check.hostile


def test_one_quiet_row_that_is_wrong_fails():
    scale = np.ones((40, 1), np.float32)
    scale[7] = 1.1
    feeds = FEEDS | {"x": FEEDS["x"] * np.where(scale == 1, 1e6, 1).astype(np.float32)}
    result = tensmith.verify(model("y = Mul(x, s)", s=scale), model("y = Identity(x)"), inputs=feeds, hostile=False)
    assert not result and result.outputs[0].first_index[0] == 7


def test_the_report_says_when_there_is_no_float64_answer(monkeypatch):
    def refuse(source, feeds):
        raise RejectedError("no such operator")

    monkeypatch.setattr(judging, "in_float64", refuse)
    result = tensmith.verify(*PAIRS[hostile.OFFSET][::-1])
    assert result and "no float64 answer" in result.note


def test_masks_indices_and_sizes_stay_as_they_are():
    source = parse(
        """g (float[4, 3] x, float[4, 3] mask, float[2] scales, float[4, 3] table) => (float[?, ?] y, float[4, 3] t) {
            m = Mul(x, mask) y = Resize(m, , scales) i = Cast<to = 7>(table) t = Gather(w, i) }""",
        w=random(9),
    )
    table = random(4, 3)
    table[:, 0] = range(4)
    feeds = {"x": random(4, 3), "mask": np.ones((4, 3), np.float32), "scales": np.float32([1, 2]), "table": table}
    variants = dict(hostile_feeds(Source(source), feeds))
    assert tuple(variants) == hostile.KINDS and variants[hostile.OFFSET]["table"][:, 1:].min() > 1e5
    for varied in variants.values():
        assert varied["mask"] is feeds["mask"] and varied["scales"] is feeds["scales"]
        assert list(varied["table"][:, 0]) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("op", "shapes", "attributes"),
    [
        ("Conv", [(2, 4, 9, 8), (6, 2, 3, 2), (6,)], {"group": 2, "strides": [2, 1], "pads": [1, 0, 2, 1]}),
        ("Conv", [(1, 3, 11), (6, 1, 3)], {"group": 3, "dilations": [2]}),
        ("ConvTranspose", [(2, 4, 5), (4, 3, 3)], {"group": 2, "strides": [2], "pads": [1, 2], "output_padding": [1]}),
        ("MaxPool", [(1, 2, 7, 7)], {"kernel_shape": [3, 3]}),
        ("Erf", [(3, 5)], {}),
        ("LayerNormalization", [(3, 5), (5,)], {}),
    ],
)
def test_float64_agrees_with_onnxruntime(op, shapes, attributes):
    proto, feeds = one_node(op, [random(*shape) for shape in shapes], **attributes)
    (found,) = in_float64(Source(proto), feeds).values()
    assert found.dtype == np.float64
    assert_same(found.astype(np.float32), onnxruntime_outputs(proto, feeds)[0])


def test_float64_keeps_what_float32_loses():
    found = in_float64(Source(model("a = Add(x, c) y = Sub(a, c)", c=np.float32(1e8))), FEEDS)["y"]
    np.testing.assert_allclose(found, FEEDS["x"], atol=1e-7)


def test_a_lower_precision_has_its_own_tolerance_unless_one_is_given():
    assert [tolerance_at("fp32", None), tolerance_at("bf16", None), tolerance_at("bf16", 0.0)] == [None, 4e-2, 0.0]
