"""Products and attention against float64 NumPy."""

import numpy as np
import pytest

from tests.backends.cpu.harness import (
    RUNNABLE,
    assert_computes,
    compiled,
    kinds,
    on_each_instruction_set,
    without_pairing,
)
from tests.support import check, one_node, parse, random


@on_each_instruction_set
@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (7, 17), (33, 96), (1500, 65)])
def test_product_with_weights_and_an_epilogue(isa, depth, columns):
    w, bias = random(depth, columns), random(columns)
    text = f"""g (float[b,m,{depth}] x, float[b,m,{columns}] r) => (y) {{
        p = MatMul(x, w)  s = Add(p, c)  t = Relu(s)  y = Sub(t, r) }}"""
    model = compiled(parse(text, w=w, c=bias), isa)
    assert len(kinds(model)) == 1
    for batch, rows in [(1, 1), (1, 7), (3, 67), (2, 0), (1, 401)]:
        x, r = random(batch, rows, depth), random(batch, rows, columns, seed=1)
        assert_computes(model, {"x": x, "r": r}, np.maximum(x.astype(float) @ w + bias, 0) - r)


@on_each_instruction_set
def test_product_of_activations_of_any_shape(isa):
    model = compiled(one_node("MatMul", [random(2, 2, 2, 2), random(2, 2, 2)], fed=2)[0], isa)
    generator = np.random.default_rng(0)
    for _ in range(25):
        outer, heads = generator.integers(1, 4, 2)
        rows, depth, columns = generator.choice([0, 1, 5, 6, 7, 16, 63, 65, 131], 3)
        a, b = random(outer, heads, rows, depth), random(generator.choice([1, heads]), depth, columns)
        assert_computes(model, {"x0": a, "x1": b}, a.astype(float) @ b)
    a, b = random(1, 1, 13, 4100), random(1, 4100, 70)
    assert_computes(model, {"x0": a, "x1": b}, a.astype(float) @ b)


@pytest.mark.parametrize(("flip_a", "flip_b"), [(0, 1), (1, 0)])
def test_gemm_with_transposed_operands(flip_a, flip_b):
    a, b, c = random(13, 37), random(37, 19), random(13, 1)
    operands = [a.T.copy() if flip_a else a, b.T.copy() if flip_b else b, c]
    proto, feeds = one_node("Gemm", operands, fed=1 + flip_a, transA=flip_a, transB=flip_b, alpha=0.5, beta=2.0)
    assert_computes(compiled(proto, RUNNABLE[0]), feeds, 0.5 * a.astype(float) @ b + 2 * c)


@on_each_instruction_set
@pytest.mark.parametrize(("depth", "width"), [(64, 64), (13, 70)])
def test_masked_attention_keeps_no_score_matrix(isa, depth, width):
    text = f"""g (float[b,3,l,{depth}] q, float[b,3,s,{depth}] k, float[b,3,s,{width}] v, float[b,1,l,s] mask) => (y) {{
        t = Transpose<perm=[0,1,3,2]>(k)  p = MatMul(q, t)  c = Mul(p, scale)  m = Add(c, mask)
        w = Softmax(m)  y = MatMul(w, v) }}"""
    model = compiled(parse(text, scale=np.float32(0.2)), isa)
    assert {kind.split()[0] for kind in kinds(model)} == {"FusedAttention"}
    for batch, queries, keys in [(1, 1, 1), (2, 25, 67), (1, 7, 200), (1, 130, 5)]:
        q, k, v = (
            random(batch, 3, queries, depth),
            random(batch, 3, keys, depth, seed=1),
            random(batch, 3, keys, width, seed=2),
        )
        mask = np.where(random(batch, 1, queries, keys) * np.arange(keys) > 1, -np.inf, 0).astype(np.float32)
        weights = np.exp(q.astype(float) @ k.swapaxes(2, 3) * 0.2 + mask)
        assert_computes(model, {"q": q, "k": k, "v": v, "mask": mask}, weights / weights.sum(-1, keepdims=True) @ v)


@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [
        ("LSTM", 4, {"direction": "bidirectional"}),
        ("LSTM", 4, {"clip": 0.7, "input_forget": 1}),
        ("GRU", 3, {"direction": "reverse"}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("RNN", 1, {"activations": ["LeakyRelu"], "activation_alpha": [0.3]}),
    ],
)
def test_recurrent_layers_with_lengths(op, gates, attributes):
    ways, hidden, steps, batch = 1 + (attributes.get("direction") == "bidirectional"), 19, 5, 7
    w, r, b = (
        0.3 * random(ways, gates * hidden, 11),
        0.3 * random(ways, gates * hidden, hidden),
        random(ways, 2 * gates * hidden),
    )
    operands = [random(steps, batch, 11), w, r, b, np.int32([5, 1, 3, 5, 2, 4, 5]), random(ways, batch, hidden)]
    operands += [random(ways, batch, hidden, seed=1), random(ways, 3 * hidden)] * (op == "LSTM")
    outputs = 2 + (op == "LSTM")
    check(
        *one_node(
            op, operands, fed=1 + 2 * (op == "GRU"), dynamic=(0,), outputs=outputs, hidden_size=hidden, **attributes
        )
    )


def test_strassen_keeps_small_columns_accurate():
    x, w = random(128, 256), random(256, 256) * np.geomspace(1e-12, 1e12, 256, dtype=np.float32)
    w[:, 7] = 0
    model = compiled(one_node("MatMul", [x, w], dynamic=False)[0], without_pairing(RUNNABLE[0]))
    expected = x.astype(float) @ w
    assert kinds(model) == ["MatMul Strassen"]
    assert (np.abs(model(x) - expected).max(0) <= 2e-5 * np.abs(expected).max(0)).all()


def test_a_recurrent_layer_in_float64_runs_as_loops():
    from tests.support import reference_outputs

    operands = [random(*shape, dtype=np.float64) for shape in [(3, 2, 4), (1, 15, 4), (1, 15, 5)]]
    check(*one_node("GRU", operands, outputs=2, hidden_size=5), oracle=reference_outputs, rtol=1e-9, atol=1e-9)


@on_each_instruction_set
@pytest.mark.parametrize(("depth", "columns"), [(256, 224), (2304, 160)])
def test_strassen_keeps_each_row_accurate_and_to_itself(isa, depth, columns):
    w, bias = random(depth, columns), random(columns)
    text = f"g (float[b,m,{depth}] x) => (y) {{ p = MatMul(x, w)  y = Add(p, c) }}"
    model = compiled(parse(text, w=w, c=bias), without_pairing(isa))
    assert kinds(model) == ["MatMul Strassen"]
    for rows in (0, 1, 63, 64, 109, 333):
        x = random(1, rows, depth)
        assert_computes(model, {"x": x}, x.astype(float) @ w + bias)
    x[0, 10] *= 1e9
    x[0, 21, 5], x[0, 30], x[0, 100::2] = np.nan, 0, 0
    expected = x.astype(float) @ w + bias
    errors = np.abs(model(x) - expected).max(-1) / np.abs(expected).max(-1)
    assert np.flatnonzero(~(errors < 2e-5)).tolist() == [21]


@pytest.mark.parametrize("isa", [RUNNABLE[0], without_pairing(RUNNABLE[0])], ids=["best", "unpaired"])
@pytest.mark.parametrize("pattern", ["halves", "corner", "triangle"])
def test_a_zero_weight_keeps_a_large_input_from_a_small_output(isa, pattern):
    step, column = np.ogrid[:256, :256]
    edge = {"halves": 128, "corner": 16, "triangle": 128}[pattern]
    w = random(256, 256) * (step <= column if pattern == "triangle" else (step < edge) == (column < edge))
    x = random(128, 256, seed=1)
    x[:, edge:] *= 1e9
    model = compiled(one_node("MatMul", [x, w], dynamic=False)[0], isa)
    np.testing.assert_allclose(model(x)[:, :edge], (x.astype(float) @ w)[:, :edge], atol=1e-4)
