import numpy as np
import onnx
import pytest

from benchmarks.random_graphs.large.comparison import in_onnxruntime
from benchmarks.random_graphs.large.generator import RELATIVES, large_graph
from benchmarks.random_graphs.large.oracle import Oracle
from benchmarks.random_graphs.large.promises import broken_promise


def test_graphs_are_valid_and_fixed_by_their_seed():
    one, again, relative = map(large_graph, (0, 0, 1))
    onnx.checker.check_model(one.model, full_check=True)
    assert one.model == again.model != relative.model
    np.testing.assert_equal(one.feed_sets, again.feed_sets)


def test_plain_float32_keeps_every_promise_of_the_oracle():
    for seed in range(0, 40 * RELATIVES, RELATIVES):
        case = large_graph(seed)
        oracle, run = Oracle(case.model), in_onnxruntime(case.model)
        for kind, feeds in case.feed_sets.items():
            assert broken_promise(run(feeds), oracle.ask(feeds), case.channel_axis) is None, (seed, kind)


def _judged(body, x, w, change, plain=False):
    """What is said of the true output once `change` is added to it."""
    header = '<ir_version: 10, opset_import: ["" : 18]> g (float[n, 2] x) => (float[n, 2] y)'
    model = onnx.parser.parse_model(f"{header} <float[2, 2] w = {{{w}}}, float seven = {{7}}> {{ {body} }}")
    feeds = {"x": np.float32(x)}
    y, known = in_onnxruntime(model)(feeds), Oracle(model).ask(feeds)
    assert broken_promise(y, known, -1) is None
    changed = y + np.float32(change)
    return broken_promise(changed, known, -1, changed if plain else y)


PRODUCT, ORDINARY = "y = MatMul(x, w)", "0.3, -0.7, -0.9, 0.2"
BREACHES = [
    ("own scale", PRODUCT, [[1e6, 1e6], [1.5, 1]], ORDINARY, [[0, 0], [1e-3, 0]]),
    ("own scale", PRODUCT, [[0, 0]], ORDINARY, 1e-20),
    ("own scale", "d = Sub(x, seven) y = MatMul(d, w)", [[7.00001, 7]], ORDINARY, 1e-7),
    ("own inputs", PRODUCT, [[1e6, 1]], "0, 0.5, 0.3, -0.2", [1e-3, 0]),
    ("own inputs (not finite)", PRODUCT, [[np.nan, 1], [1, 2]], ORDINARY, np.nan),
    ("exact stays exact", PRODUCT, [[3, 1]], "1, 0.3, 2, -0.2", [1e-6, 0]),
    ("exact stays exact (sign)", PRODUCT, [[1, 0]], "1e-9, 0.5, 0.3, -0.2", [-1e-8, 0]),
    ("own scale", "p = MatMul(x, w) q = Div(p, seven) y = Floor(q)", [[7, 14]], "1, 2, 3, 4", -1),
]


@pytest.mark.parametrize(("promise", "body", "x", "w", "change"), BREACHES)
def test_a_broken_promise_is_named_unless_plain_float32_breaks_it_too(promise, body, x, w, change):
    assert _judged(body, x, w, change).startswith(f"{promise}: ")
    assert _judged(body, x, w, change, plain=True) is None


def test_rounding_in_the_last_digits_is_allowed():
    assert _judged(PRODUCT, [[1e6, 1e6], [1.5, 1]], ORDINARY, [[10], [1e-5]]) is None
