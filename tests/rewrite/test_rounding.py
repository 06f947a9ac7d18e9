"""Rewriting keeps what plain float32 gets right: differences, counts, signs and ranges."""

import numpy as np
import pytest

import tensmith
from tensmith.frontend.read.model import import_graph
from tensmith.frontend.source import load_source
from tensmith.graph.dtypes import FLOAT32
from tensmith.rewrite.examples import instantiate
from tensmith.rewrite.rule import RULES
from tensmith.rewrite.search import superoptimize
from tensmith.rewrite.settings import Settings
from tests.support import calls_made, onnxruntime_outputs, parse, random

SCALED = "((x(n, a) @ w(a, b)) / 7)"


def fired(graph, **settings):
    return superoptimize(graph, Settings(**settings), target="kernels", typical={"n": 200}).fired


def answers(model, feeds):
    """Compiled, and from the optimized file."""
    optimized = tensmith.optimize(model, inputs=feeds, seconds=0).model
    return tensmith.compile(model).run(feeds)["y"], onnxruntime_outputs(optimized, feeds)[0]


def relative_error(found, right):
    return np.linalg.norm(found - right) / np.linalg.norm(right)


def test_offsets_between_far_points_are_taken_first():
    text = """g (float[60, 16] x) => (float[60, 60, 64] y) {
        a = Unsqueeze(x, one)  b = Unsqueeze(x, zero)  d = Sub(a, b)  y = MatMul(d, w) }"""
    x, w = random(60, 16) + 1e6, random(16, 64)
    for y in answers(parse(text, w=w, one=[1], zero=[0]), {"x": x}):
        assert relative_error(y, (x[:, None].astype(float) - x) @ w) < 1e-6


def test_a_baseline_is_taken_off_before_small_weights_and_a_mean():
    text = """g (float[50, 64] x) => (float[1, 8] y) {
        d = Sub(x, base)  h = MatMul(d, w)  y = ReduceMean<axes = [0]>(h) }"""
    base, w = random(64) + 1e5, random(64, 8) * 1e-5
    x = base + random(50, 64)
    for y in answers(parse(text, w=w, base=base), {"x": x}):
        assert relative_error(y, ((x.astype(float) - base) @ w).mean(0)) < 1e-5


def test_a_quotient_of_counts_is_whole_at_the_output():
    text = "g (float[200, 7] x) => (float[200, 3] y) { s = MatMul(x, w)  y = Div(s, seven) }"
    w = np.column_stack([np.ones(7), random(7, 2)]).astype(np.float32)
    x = np.arange(200, dtype=np.float32)[:, None].repeat(7, 1)
    for y in answers(parse(text, w=w, seven=np.float32(7)), {"x": x}):
        np.testing.assert_array_equal(y[:, 0], np.arange(200))


def test_a_feature_that_zero_weights_ignore_may_be_the_lowest_float():
    text = "g (float[300, 32] x) => (float[1, 32] y) { h = MatMul(x, w)  y = ReduceMean<axes = [0]>(h) }"
    x, w = random(300, 32), random(32, 32)
    x[:, 3], w[3] = np.finfo(np.float32).min, 0
    for y in answers(parse(text, w=w), {"x": x}):
        assert relative_error(y, (x.astype(float) @ w).mean(0)) < 1e-5


@pytest.mark.parametrize(("size", "factor"), [(1e25, 1e-25), (1e-25, 1e25)])
def test_a_scale_stays_out_of_weights_that_it_would_take_out_of_range(size, factor):
    text = "g (float[9, 16] x) => (float[9, 16] y) { h = MatMul(x, w)  y = Mul(h, c) }"
    x, w = random(9, 16) * size, random(16, 16) * factor
    for y in answers(parse(text, w=w, c=np.float32(factor)), {"x": x}):
        assert relative_error(y.astype(float), x.astype(float) @ w * factor) < 1e-6


@pytest.mark.parametrize("others", ["", ", y"])
def test_the_range_is_kept_even_where_the_scaled_input_has_another_reader(others):
    def reasons(factor):
        graph = instantiate(f"(y := x(n, a) * {factor}) @ (w(a, b) * {factor}){others}", 0, real=FLOAT32).graph
        outcome = superoptimize(graph, Settings(), target="kernels", typical={"n": 200})
        return "".join(outcome.declined.get("scale_input_into_weights", {}))

    assert "underflow" in reasons(1e-25) and "underflow" not in reasons(1e-3)


def test_a_row_that_attention_clears_stays_clear_of_a_nan_among_the_values():
    text = """g (float[2, 5, 8] q, float[2, 8, 6] k, float[2, 6, 8] v, float[5, 6] mask) => (float[2, 5, 8] y) {
        s = MatMul(q, k)  t = Add(s, mask)  p = Softmax(t)  a = MatMul(p, v)
        total = ReduceSum(p, last)  lost = IsNaN(total)  y = Where(lost, zero, a) }"""
    model = parse(text, last=[2], zero=np.float32(0))
    feeds = {"q": random(2, 5, 8), "k": random(2, 8, 6), "v": random(2, 6, 8), "mask": random(5, 6)}
    feeds["mask"][1], feeds["v"][0, 2, 3] = -np.inf, np.nan
    assert "guard_weights_not_result" in fired(import_graph(load_source(model)))
    found = tensmith.compile(model).run(feeds)["y"]
    np.testing.assert_allclose(found, onnxruntime_outputs(model, feeds)[0], atol=1e-5)


@pytest.mark.parametrize(
    "step",
    [
        *(f"{op}({{}})" for op in ("Floor", "Ceil", "Round", "Sign", "Hardmax", "ArgMax")),
        "Mod({}, 2, fmod=1)",
        "Cast({}, to=i64)",
        "Less(x(b), {})",
        "Floor(Concat(Relu({} + x(b)).transpose(1, 0), x(2, n), axis=0)[1:])",
        "Floor(mean({} @ floats([[1, 2]] * b), 0))",
        "Floor(Neg(Neg(y := {}))), y",
    ],
)
def test_nothing_is_folded_ahead_of_a_step(step):
    assert "scale_into_weights" not in fired(instantiate(step.format(SCALED), 0).graph)


@pytest.mark.parametrize("rest", ["{}", "IsNaN({})", "ArgMax(Relu({}) @ w(b, c))", "Where(Less(x(b), 0), {}, 0)"])
def test_a_step_protects_only_what_decides_it(rest):
    assert "scale_into_weights" in fired(instantiate(rest.format(SCALED), 0).graph)


_IF = """{} = If(c) <then_branch = t () => (float[4, 4] a) {{ {} }},
    else_branch = e () => (float[4, 4] b) {{ b = Neg(x) }}>"""
_LOOP = """y = Loop(three, c, x) <body = l (int64 i, bool go, float[4, 4] s) => (bool on, float[4, 4] t) {
    on = Identity(go)  f = STEP(s)  h = MatMul(f, w)  t = Div(h, seven) }>"""


@pytest.mark.parametrize(
    "nodes",
    [
        "h = MatMul(x, w)  q = Div(h, seven)  " + _IF.format("y", "a = STEP(q)"),
        _IF.format("q", "h = MatMul(x, w)  a = Div(h, seven)") + "  y = STEP(q)",
        _LOOP,
    ],
    ids=["into a branch", "out of a branch", "round a loop"],
)
def test_a_step_is_seen_across_the_border_of_a_subgraph(nodes):
    def folds(op):
        text = f"g (float[4, 4] x, bool c) => (float[4, 4] y) {{ {nodes.replace('STEP', op)} }}"
        model = parse(text, w=random(4, 4), seven=np.float32(7), three=3)
        return "scale_into_weights" in fired(import_graph(load_source(model)))

    assert folds("Relu") and not folds("Floor")


@pytest.mark.parametrize(
    ("term", "distributes"),
    [
        ("Tanh(x(1, a))", True),
        ("x(1, a) + x(1, b) @ w(b, a)", True),
        ("Cast(ids(9, 1, a), to=f64)", False),
        ("mean(x(n, a), 0)", False),
        ("x(1, b) @ floats([[1] * a] * b)", False),
        ("Where(flags(a), Tanh(x(1, a)), x(1, a))", False),
        ("x(1, a) + Tanh(x(1, a)) * x(1, a)", False),
    ],
)
def test_a_difference_is_taken_apart_only_if_an_operand_is_surely_rounded(term, distributes):
    graph = instantiate(f"(({term}) - x(n, 1, a)) @ w(a, c)", 0).graph
    outcome = superoptimize(graph, Settings(), target="kernels", typical={"n": 200})
    refusals = outcome.declined.get("distribute_product", {})
    assert any("exact operands" in reason for reason in refusals) != distributes


def test_plain_arithmetic_keeps_to_exact_rules():
    always_rounding = {name for name, rule in RULES.items() if rule.rounding.changes and not rule.rounding.exact}
    for name in always_rounding:
        assert always_rounding.isdisjoint(fired(instantiate(RULES[name].examples[0], 0).graph, exact=True))
    assert fired(instantiate("Tanh(x(a)) * 3 / 7", 0).graph, exact=True) == {}
    assert fired(instantiate("Neg(Neg(x(a))) * 3 / 4", 0).graph, exact=True).keys() == {
        "cancel_negations",
        "merge_factors",
    }


def test_the_work_ahead_of_a_step_is_linear():
    def work(count):
        steps = ", ".join(["(y := Tanh(y) * 3 / 7 + y)"] * count)
        return calls_made(fired, instantiate(f"Floor([y := x(n, a), {steps}][-1])", 0).graph)

    assert work(160) < 4.5 * work(40)
