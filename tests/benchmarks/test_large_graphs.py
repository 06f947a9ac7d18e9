from dataclasses import replace

import numpy as np
import onnx
import pytest

import tensmith
from benchmarks.random_graphs.__main__ import main
from benchmarks.random_graphs.large.comparison import in_onnxruntime, judge
from benchmarks.random_graphs.large.generator import RELATIVES, large_graph
from benchmarks.random_graphs.large.oracle import Oracle
from benchmarks.random_graphs.large.promises import broken_promise
from tensmith.backends.cpu.isa import INSTRUCTION_SETS

REACHING = {0: "Winograd F(4,3)", 33: "Winograd F(4,3) 1-D", 73: "Winograd F(2,3)", 71: "Strassen", 21: "paired"}


@pytest.mark.parametrize(("seed", "method"), [*REACHING.items(), (9, "sparse"), (27, "in bands")])
def test_each_method_is_reached_and_keeps_the_promises(seed, method):
    case = large_graph(seed)
    isa = replace(INSTRUCTION_SETS["plain"], pairs=case.options.isa.pairs)  # The choices are then alike on any host.
    verdicts, seen = judge(replace(case, options=replace(case.options, isa=isa)), ["compiled"])
    assert verdicts["compiled"].kind == "agreed" and seen["method", method]


@pytest.mark.parametrize("seed", [7, 52, 57, 78, 88, 243, 488, 843])
def test_a_graph_that_once_failed(capsys, seed):
    assert main(["--large", "--first", str(seed), "--count", "1"]) == 0
    assert "compiled agreed 1; optimized agreed 1" in capsys.readouterr().out


def test_plain_bits_that_depend_on_the_batch_are_a_failure(monkeypatch):
    run = tensmith.Model.run

    def nudged_alone(*arguments):
        return {name: y if len(y) > 1 else np.nextafter(y, np.inf) for name, y in run(*arguments).items()}

    monkeypatch.setattr(tensmith.Model, "run", nudged_alone)
    assert "other bits alone" in judge(large_graph(12), ["compiled"])[0]["compiled"].problem


def test_graphs_are_valid_and_fixed_by_their_seed():
    one, again, relative = map(large_graph, (0, 0, 1))
    onnx.checker.check_model(one.model, full_check=True)
    assert one.model == again.model != relative.model
    np.testing.assert_equal(one.feed_sets, again.feed_sets)


def test_plain_float32_keeps_every_promise_of_the_oracle():
    for seed in range(0, 25 * RELATIVES, RELATIVES):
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
