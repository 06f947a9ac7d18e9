"""Layers inside If, Loop, Scan and functions, and weights with several readers."""

import numpy as np
import onnx
import pytest

import tensmith
from tensmith.frontend.structure import all_nodes
from tests.support import parse, random
from tests.tools.compress.models import error, rows, weight

STEP = "m = MatMul(h, w)  b = Add(m, bias)  next = Tanh(b)"
BODIES = {
    "If": """c = ReduceMean<keepdims=0>(x)  positive = Greater(c, zero)
        y = If(positive) <then_branch = t () => (float[n, 192] r) { m = MatMul(a, w)  r = Tanh(m) },
                          else_branch = e () => (float[n, 192] s) { k = MatMul(a, other)  s = Relu(k) }>""",
    "Loop": f"""y = Loop(three, , a) <body = b (int64 i, bool go, float[n, 192] h) => (bool on, float[n, 192] next) {{
        on = Identity(go)  {STEP} }}>""",
    "shared with a Loop": f"""first = MatMul(a, w)
        y = Loop(three, , first) <body = b (int64 i, bool go, float[n, 192] h) => (bool on, float[n, 192] next) {{
        on = Identity(go)  {STEP} }}>""",
    "Scan": """ramp = Constant<value_floats=[0.5, 1, 2]>()
        y = Scan(a, ramp) <num_scan_inputs=1, scan_input_directions=[1],
            body = b (float[n, 192] s, float gain) => (float[n, 192] next) { h = Mul(s, gain) """
    + STEP
    + "}>",
    "If in a Loop": """
        y = Loop(three, , a) <body = b (int64 i, bool go, float[n, 192] h) => (bool on, float[n, 192] v) {
        on = Identity(go)  later = Cast<to=9>(i)
        v = If(later) <then_branch = t () => (float[n, 192] r) { m = MatMul(h, w)  r = Tanh(m) },
                       else_branch = e () => (float[n, 192] s) { k = MatMul(h, w)  s = Relu(k) }> }>""",
}


def with_body(kind):
    text = f"""g (float[n, 48] x) => (float[n, 192] y) <float zero = {{0}}, int64 three = {{3}}> {{
        p = MatMul(x, first_weight)  a = Relu(p)  {BODIES[kind]} }}"""
    weights = {"first_weight": weight(48, 192), "w": weight(192, 192), "bias": random(192) / 4}
    weights |= {"other": weight(192, 192, seed=1)}
    return parse(text, **{name: w for name, w in weights.items() if name in text})


def changed(tool, model, *arguments, **options):
    result = tool(model, *arguments, seconds=0, **options)
    onnx.checker.check_model(result.model, full_check=True)
    return result


@pytest.mark.parametrize(
    ("kind", "mode"),
    [*((kind, "static") for kind in BODIES), ("If", "weights"), ("shared with a Loop", "dynamic")],
)
def test_layers_in_bodies_are_calibrated_and_stored_once(kind, mode):
    model, feeds = with_body(kind), rows(9, seed=5)
    result = changed(tensmith.quantize, model, mode, rows(64))
    assert {row.precision for row in result.report.layers} == {"int8 weights" if mode == "weights" else "int8"}
    assert model.ByteSize() / result.model.ByteSize() > 3
    for sign in 1, -1:
        assert error(result.model, model, {"x": sign * feeds["x"]}) < 0.1  # Each step magnifies the error.


def test_four_bits_in_a_body_load_in_onnxruntime():
    model = with_body("If")
    assert error(changed(tensmith.quantize, model, "weights", bits=4).model, model, rows(9)) < 0.25


def test_a_branch_that_no_sample_takes_keeps_its_input_in_floats():
    model, x = with_body("If"), rows(32)["x"]
    x += 0.01 - x.mean(1, keepdims=True)
    result = changed(tensmith.quantize, model, "static", x)
    assert sorted((row.precision, row.why or "") for row in result.report.layers)[1:] == [
        ("int8", ""),
        ("int8 weights", "no sample reaches it"),
    ]
    assert error(result.model, model, {"x": x - 0.02}) < 0.05


def test_the_guard_and_other_types_reach_into_bodies():
    model = with_body("shared with a Loop")
    result = changed(tensmith.quantize, model, "weights", rows(32), bits=4, max_error=0.02)
    assert [row.precision for row in result.report.layers][:2] == ["float32"] * 2
    assert result.model.ByteSize() < 1.01 * model.ByteSize() and error(result.model, model, rows(9, seed=5)) < 0.03
    half = changed(tensmith.quantize, model, "fp16").model
    assert model.ByteSize() / half.ByteSize() > 1.9 and error(half, model, rows(9, seed=5)) < 0.005


def test_a_shared_weight_is_pruned_once():
    model = with_body("shared with a Loop")
    plain, fitted = (changed(tensmith.prune, model, 0.5, "magnitude", data) for data in (None, rows(256)))
    assert [row.kept * 2 for row in fitted.report.layers] == [row.weights for row in fitted.report.layers]
    assert fitted.model.ByteSize() < 1.05 * model.ByteSize()
    assert error(fitted.model, model, rows(9, seed=5)) < 0.6 * error(plain.model, model, rows(9, seed=5))


def test_channels_go_from_a_function_that_a_body_calls_twice():
    text = """g (float[n, 48] x) => (float[n, 48] y) <int64 two = {2}> {
        y = Loop(two, , x) <body = b (int64 i, bool go, float[n, 48] h) => (bool on, float[n, 48] next) {
            on = Identity(go)  once = own.Block(h, up, down)  next = own.Block(once, up, down) }> }
        <domain: "own", opset_import: ["" : 17]>
        Block (x, u, d) => (y) { a = MatMul(x, u)  b = Relu(a)  c = MatMul(b, d)  y = Add(x, c) }"""
    model = parse(text, up=weight(48, 512), down=weight(512, 48))
    model.opset_import.add(domain="own", version=1)
    plain, fitted = (changed(tensmith.prune, model, 0.5, "channels", data).model for data in (None, rows(512)))
    assert sorted(tuple(t.dims) for t in fitted.graph.initializer if len(t.dims) == 2) == [(48, 256), (256, 48)]
    assert error(fitted, model, rows(9, seed=5)) < 0.6 * error(plain, model, rows(9, seed=5))
    assert "Block" not in {node.op_type for node in all_nodes(fitted.graph.node)}


@pytest.mark.parametrize(
    ("options", "smaller"),
    [({"mode": "dynamic"}, 3), ({"mode": "fp16"}, 1.9), ({"mode": "weights", "bits": 4, "aim": "onnxruntime"}, 6)],
)
@pytest.mark.parametrize(
    "nodes",
    [
        "back = Transpose(table)  e = Gather(table, ids)",
        "t = Transpose(back)  e = Gather(t, ids)",
        "e = Gather(table, ids)",
    ],
    ids=["table", "matrix", "both"],
)
def test_a_tied_table_is_stored_once(nodes, options, smaller):
    table = weight(128, 700).T
    stored = {name: w for name, w in {"table": table, "back": table.T}.items() if f"{name} =" not in nodes}
    text = f"g (int64[n, t] ids) => (float[n, t, 700] y) {{ {nodes}  h = Tanh(e)  y = MatMul(h, back) }}"
    model = parse(text, **{name: w for name, w in stored.items() if name == "back" or name in nodes})
    result, feeds = changed(tensmith.quantize, model, **options).model, {"ids": np.arange(12).reshape(3, 4) * 50}
    assert table.nbytes / result.ByteSize() > smaller
    assert error(result, model, feeds) < (0.15 if "bits" in options else 0.03)


def test_a_weight_that_another_operator_reads_is_stored_once():
    text = 'g (float[n, 48] x) => (float[n, 48] y) { a = MatMul(x, w)  y = Einsum<equation="nk,dk->nd">(a, w) }'
    model = parse(text, w=weight(48, 400))
    result = changed(tensmith.quantize, model, "dynamic").model
    assert model.ByteSize() / result.ByteSize() > 3 and error(result, model, rows(5)) < 0.02


def test_a_result_that_is_no_smaller_names_what_was_left():
    text = """g (float[n, 4] x) => (float[n, 300] y) {
        [thin] a = MatMul(x, w)  y = Einsum<equation="nk,kd->nd">(a, mixer) }"""
    result = changed(tensmith.quantize, parse(text, w=weight(4, 40), mixer=weight(40, 300)), "dynamic")
    note = result.report.notes[-1]
    assert "no smaller" in note and '"mixer" (12,000 weights): it is read by "Einsum"' in note
    assert '"thin" (160 weights): int8 would not speed it up' in note
