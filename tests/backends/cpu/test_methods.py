"""The chooser, and what the plan promises of weights and kernels: each is made once, however often it is used."""

from dataclasses import replace

import numpy as np
import pytest

from tensmith.backends.cpu import generate, plan
from tensmith.backends.cpu.isa import INSTRUCTION_SETS
from tensmith.backends.cpu.methods.choice import METHODS
from tensmith.frontend.source import load_source
from tensmith.options import Options
from tensmith.rewrite.costs import KernelCosts
from tensmith.tools.measure.listings import Listing
from tests.backends.cpu.harness import RUNNABLE, assert_computes, compiled, kinds, on_each_instruction_set
from tests.support import check, one_node, parse, random

AVX2 = INSTRUCTION_SETS["avx2"]


def layers(model, isa=AVX2, **options):
    return Listing(load_source(model), Options(2, isa=isa, **options)).layers()


def stored(model):
    return model._programs[0].weights.nbytes


def product(x, w, op="MatMul", **attributes):
    return one_node(op, [random(*x), w], dynamic=False, **attributes)[0]


@pytest.mark.parametrize(
    ("model", "isa", "method"),
    [
        (product((1, 512), random(512, 512)), "avx2", "direct"),
        (product((128, 512), random(512, 512)), "avx2", "Strassen"),
        (product((128, 512), random(512, 512)), "avx512", "direct"),
        (product((2048, 512), random(512, 512)), "avx512", "Strassen"),
        (product((128, 512), random(512, 512).round()), "avx2", "direct"),
        (product((128, 512), random(512, 512) * (random(512, 512, seed=1) > 1.4)), "avx2", "sparse"),
        (one_node("MatMul", [random(9, 9), random(9, 9)], fed=2)[0], "avx2", "repacked"),
        (product((1, 64, 34, 34), random(64, 64, 3, 3), "Conv"), "neon", "Winograd F(4,3)"),
        (product((1, 64, 34, 34), random(64, 1, 3, 3), "Conv", group=64), "avx2", "depthwise"),
    ],
    ids=range(9),
)
def test_one_method_is_chosen_and_every_other_gives_its_reason(model, isa, method):
    (layer,) = layers(model, INSTRUCTION_SETS[isa])
    assert layer.method == method
    assert sorted([method, *layer.declined]) == sorted(each.name for each in METHODS) and all(layer.declined.values())


def test_a_method_that_is_switched_off_is_neither_used_nor_counted_on_by_the_search():
    model, off = product((1, 64, 34, 34), random(64, 64, 3, 3), "Conv"), tuple(m.name for m in METHODS)
    (layer,) = layers(model, without_methods=off)
    assert layer.method == "direct" and layer.declined["Winograd F(4,3)"] == "it is switched off"
    (node,) = Listing(load_source(model), Options(2))._rewritten.graph.nodes
    assert (
        KernelCosts({}, AVX2).arithmetic(node) < KernelCosts({}, AVX2, dict.fromkeys(off, "off")).arithmetic(node) / 2
    )


def test_larger_weights_go_where_they_gain_most_within_the_allowance(monkeypatch):
    text = "g (float[1,64,18,18] small, float[1,64,66,66] large) => (a, b) { a = Conv(small, u) b = Conv(large, v) }"
    model = parse(text, u=random(64, 64, 3, 3), v=random(64, 64, 3, 3, seed=1))
    assert all("Winograd" in layer.method for layer in layers(model))
    monkeypatch.setattr(plan, "MOST_GROWTH", 4 * 64 * 64 * 36)
    assert [layer.method for layer in layers(model)] == ["Winograd F(4,3) remade", "Winograd F(4,3)"]
    narrow = layers(model, replace(AVX2, precision="int16"), without_methods=("Winograd F(4,3) remade",))
    assert [layer.method for layer in narrow] == ["Winograd F(4,3) 1-D int16", "Winograd F(4,3)"]


@on_each_instruction_set
@pytest.mark.parametrize("spelling", ["one name", "copies", "transposed"])
def test_a_layer_that_is_used_again_is_stored_once(isa, spelling):
    w, x = random(512, 512) / 22, random(3, 512)
    names = [f"w{n if spelling == 'copies' else 0}" for n in range(6)]
    op = "Gemm<transB=1>" if spelling == "transposed" else "MatMul"
    steps = " ".join(f"p{n} = {op}(h{n}, {name}) h{n + 1} = Tanh(p{n})" for n, name in enumerate(names))
    weights = dict.fromkeys(names, w.T if spelling == "transposed" else w)
    model = compiled(parse(f"g (float[n, 512] h0) => (h6) {{ {steps} }}", **weights), isa)
    expected = x.astype(float)
    for _ in names:
        expected = np.tanh(expected @ w)
    assert_computes(model, {"h0": x}, expected)
    assert stored(model) < 1.01 * w.nbytes


@pytest.mark.parametrize("place", range(0, 300 * 300, 9973))
def test_weights_that_differ_in_one_element_stay_apart(place):
    u, x = random(300, 300), random(2, 300)
    v = u.copy()
    v.flat[place] += 100
    text = "g (float[n, 300] x, float[n, 300] z) => (a, b) { a = MatMul(x, u) b = MatMul(z, v) }"
    check(parse(text, u=u, v=v), {"x": x, "z": x}, atol=1e-3)


@on_each_instruction_set
@pytest.mark.parametrize("head", ["Gemm<transB=1>(t, table)", "MatMul(t, copy)"])
@pytest.mark.parametrize("words", [4099, 4096])
def test_a_tied_embedding_is_stored_once(isa, head, words):
    table = random(words, 72)
    text = f"g (int64[n] ids) => (y) {{ e = Gather(table, ids) t = Tanh(e) y = {head} }}"
    model = compiled(parse(text, table=table, copy=table.T), isa, shapes={"ids": (300,)})
    ids = np.array([0, 1, 17, words - 20, words - 4, words - 1, -1, -words])
    assert_computes(model, {"ids": ids}, np.tanh(table[ids].astype(float)) @ table.T)
    assert stored(model) < 1.05 * table.nbytes
    with pytest.raises(ValueError, match=f"index {words} is out of range"):
        model(np.array([words]))


def test_the_steps_of_an_unrolled_recurrence_are_generated_once(monkeypatch):
    made, product_of = [], generate.product_of
    monkeypatch.setattr(generate, "product_of", lambda *given: made.append(1) or product_of(*given))
    step = "x{0} = Gather<axis=0>(x, t{0}) a{0} = MatMul(h{0}, u) s{0} = Add(a{0}, x{0}) h{1} = Tanh(s{0}) "
    text = f"g (float[40, n, 24] x, float[n, 24] h0) => (h40) {{ {''.join(step.format(t, t + 1) for t in range(40))} }}"
    model = parse(text, u=random(24, 24) / 9, **{f"t{t}": np.array(t) for t in range(40)})
    built = check(model, *({"x": random(40, n, 24), "h0": random(n, 24)} for n in (1, 7)))
    assert len(kinds(built)) == 40 and len(made) == 1


def test_a_kernel_that_serves_two_nodes_blames_the_right_one():
    text = "g (int64[n] i, int64[n] j) => (a, b) { [first] a = Gather(u, i) [second] b = Gather(v, j) }"
    model, good, bad = compiled(parse(text, u=random(5, 9), v=random(5, 9, seed=1)), RUNNABLE[0]), [4], [5]
    for name, given in ("first", (bad, good)), ("second", (good, bad)):
        with pytest.raises(ValueError, match=f'node "{name}"'):
            model(*given)


def test_a_narrow_layer_does_not_drown_beside_a_wide_one_on_the_same_input():
    wide, narrow, x = random(256, 480), random(256, 32), random(128, 256)
    narrow[7], x[:, 7] = narrow[7] * 1e-5, x[:, 7] * 1e5
    text = "g (float[128, 256] x) => (a, b) { p = MatMul(x, u) q = MatMul(x, v) a = Relu(p) b = Relu(q) }"
    model = compiled(parse(text, u=wide, v=narrow), replace(RUNNABLE[0], strassen_fetch=0))
    assert {"MatMul Strassen", "MatMul paired"} & set(kinds(model))
    np.testing.assert_allclose(model(x)[1], np.maximum(x.astype(float) @ narrow, 0), atol=1e-4)


def test_weights_are_packed_alike_in_pieces_of_any_size(monkeypatch):
    text = """g (float[2,96,20,20] x) => (y) { a = Conv(x, u) b = Conv<strides=[2,2]>(a, v) y = Conv(b, w) }"""
    model = parse(text, u=random(100, 96, 3, 3), v=random(512, 100, 3, 3), w=random(512, 512, 1, 1))
    isa = replace(RUNNABLE[0], strassen_fetch=0)
    whole = compiled(model, isa)._programs[0].weights
    monkeypatch.setattr("tensmith.backends.cpu.panels.PIECE_BYTES", 1)
    assert np.array_equal(compiled(model, isa)._programs[0].weights, whole)
