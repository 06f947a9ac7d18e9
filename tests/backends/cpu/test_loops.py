"""Generated loops against float64 NumPy: broadcasting, movement, reductions and the vectorised functions."""

import math

import ml_dtypes
import numpy as np
import onnx
import pytest

from tests.backends.cpu.harness import RUNNABLE, assert_computes, compiled, kinds, on_each_instruction_set
from tests.support import one_node, parse, random

EXTENTS = [1, 2, 3, 7, 16, 17, 67]


@pytest.mark.parametrize("seed", range(9))
def test_a_broadcasting_chain_fuses(seed):
    generator = np.random.default_rng(seed)
    full = generator.choice(EXTENTS, generator.integers(1, 5))
    shapes = [[int(n) if generator.random() < 0.7 else 1 for n in full[generator.integers(0, 2) :]] for _ in range(3)]
    declared = [
        f"float[{','.join('?' if n > 1 and seed % 2 else str(n) for n in s)}]" if s else "float" for s in shapes
    ]
    text = "g ({} a, {} b, {} c) => (y) {{ p = Mul(a, b)  s = Sub(p, c)  y = Max(s, a) }}".format(*declared)
    model = compiled(parse(text), RUNNABLE[seed % len(RUNNABLE)])
    a, b, c = (np.asarray(random(*shape, seed=n)) for n, shape in enumerate(shapes))
    # A product that is smaller than the result is stored, rather than computed again for each use.
    assert len(kinds(model)) == 1 + ((a * b).size < (a * b - c).size)
    assert_computes(model, {"a": a, "b": b, "c": c}, np.asarray(np.maximum(a.astype(float) * b - c, a)))


@on_each_instruction_set
def test_a_dynamic_size_may_turn_out_to_be_one_or_zero(isa):
    model = compiled(one_node("Add", [random(2, 2), random(2, 2)], fed=2)[0], isa)
    for left, right in [((5, 19), (5, 19)), ((5, 1), (1, 19)), ((1, 1), (3, 70)), ((0, 4), (1, 4)), ((300, 301),) * 2]:
        a, b = random(*left), random(*right, seed=1)
        assert_computes(model, {"x0": a, "x1": b}, a.astype(float) + b)


@pytest.mark.parametrize("seed", range(12))
def test_reductions_of_a_transposed_tensor(seed):
    generator = np.random.default_rng(seed)
    op, oracle = [("ReduceSum", np.sum), ("ReduceMax", np.max), ("ReduceMean", np.mean)][seed % 3]
    shape, perm = generator.choice(EXTENTS, 4), generator.permutation(4).tolist()
    axes = generator.permutation(4)[: generator.integers(1, 5)]
    declared = ",".join("?" if seed % 2 else str(n) for n in shape)
    text = f"""g (float[{declared}] x) => (y) {{
        t = Transpose<perm={perm}>(x)  y = {op}<keepdims={seed // 2 % 2}>(t, axes) }}"""
    x = np.round(64 * random(*shape))  # Whole numbers sum exactly in any order, however much they cancel.
    expected = oracle(x.astype(float).transpose(perm), tuple(axes), keepdims=bool(seed // 2 % 2))
    assert_computes(
        compiled(parse(text, opset=18, axes=axes), RUNNABLE[seed % len(RUNNABLE)]), {"x": x}, np.asarray(expected)
    )


@pytest.mark.parametrize("seed", range(8))
def test_transposing_reshaping_and_transposing_again(seed):
    generator = np.random.default_rng(seed)
    x, first, second = random(*generator.choice([2, 3, 4, 18], 4)), generator.permutation(4), generator.permutation(3)
    shape = np.int64([x.shape[first[1]], -1, x.shape[first[2]]])
    text = f"""g (float{list(x.shape)} x) => (y) {{
        t = Transpose<perm={first.tolist()}>(x)  r = Reshape(t, shape)  y = Transpose<perm={second.tolist()}>(r) }}"""
    model = compiled(parse(text, shape=shape), RUNNABLE[seed % len(RUNNABLE)])
    assert_computes(model, {"x": x}, x.transpose(first).reshape(shape).transpose(second), tolerance=0)


@on_each_instruction_set
def test_a_long_sum_stays_accurate(isa):
    x = np.full(1 << 24, 0.1, np.float32)
    model = compiled(one_node("ReduceSum", [x], keepdims=0)[0], isa)
    assert_computes(model, {"x0": x}, np.asarray(x.sum(dtype=float)))


@on_each_instruction_set
@pytest.mark.parametrize(
    ("op", "exact", "error"),
    [
        ("Exp", np.exp, 3e-7),
        ("Log", np.log, 3e-7),
        ("Tanh", np.tanh, 5e-7),
        ("Sin", np.sin, 3e-7),
        ("Cos", np.cos, 3e-7),
        ("Erf", np.vectorize(math.erf), 5e-7),
        ("Sigmoid", lambda x: 1 / (1 + np.exp(-x)), 4e-7),
    ],
)
def test_functions_keep_their_stated_relative_error(isa, op, exact, error):
    magnitudes = np.concatenate([np.geomspace(1e-30, 1e30, 5000), np.linspace(0, 90, 20000), [1e-42, np.inf, np.nan]])
    roots = np.arange(0, 1e5, 7) * np.pi / 2
    x = np.concatenate([magnitudes, -magnitudes, roots]).astype(np.float32)
    y = compiled(one_node(op, [x])[0], isa)(x)
    with np.errstate(all="ignore"):
        expected = exact(x.astype(float))
        expected = np.where(np.isinf(expected.astype(np.float32)), np.sign(expected) * np.inf, expected)
    np.testing.assert_allclose(y, expected, rtol=error, atol=2e-38)


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_converts_exactly(half):
    every = np.arange(1 << 16, dtype=np.uint16).view(half)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        ties = wide[:-1] / 2 + wide[1:] / 2
        samples = np.concatenate([wide, ties, np.nextafter(ties, 0), np.float32([65520, 1e30, -1e-30])])
        for x, dtype in ((every, np.float32), (samples, half)):
            proto, _ = one_node("Cast", [x], to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
            np.testing.assert_array_equal(compiled(proto, RUNNABLE[0])(x).astype(float), x.astype(dtype).astype(float))


@pytest.mark.parametrize("op", ["Max", "Min"])
def test_extremes_keep_nan_from_either_side(op):
    a, b = np.float32([np.nan, 1, 2] * 7), np.float32([1, np.nan, 3] * 7)
    y = compiled(one_node(op, [a, b], fed=2)[0], RUNNABLE[0])(a, b)
    np.testing.assert_array_equal(y, (np.maximum if op == "Max" else np.minimum)(a, b))


def test_integer_division_never_traps():
    a, b = np.int32([7, -(2**31), -7]), np.int32([0, -1, 2])
    assert compiled(one_node("Div", [a, b], fed=2)[0], RUNNABLE[0])(a, b).tolist() == [0, -(2**31), -3]


@pytest.mark.parametrize("length", [1, 19, 64, 5000])
def test_softmax_keeps_its_terms_in_the_output_whatever_follows_it(length):
    text = "g (float[a,b,n] x, float[a,b,n] r) => (y) { s = Softmax(x)  u = Mul(s, r)  y = Add(u, x) }"
    model = compiled(parse(text), RUNNABLE[0])
    x, r = random(2, 3, length), random(2, 3, length, seed=1)
    terms = np.exp(x.astype(float))
    expected = terms / terms.sum(-1, keepdims=True) * r + x
    assert kinds(model) == ["Softmax"]
    assert_computes(model, {"x": x, "r": r}, expected)
    np.testing.assert_allclose(model.run({"x": x, "r": r}, out={"y": x})["y"], expected, atol=1e-5)
