"""`arithmetic="plain"`: a row's bits depend on nothing but the row, and each operation rounds as it is written."""

import numpy as np
import pytest

import tensmith
from tests.backends.cpu.harness import compiled, kinds, on_each_instruction_set
from tests.support import parse, random

IMAGES = parse(
    """g (float[n, 16, h, w] x) => (y) {
    a = Conv<pads=[1,1,1,1]>(x, u) b = Relu(a) c = Conv(b, v) d = Conv<group=96, pads=[1,1,1,1]>(c, e)
    p = GlobalAveragePool(d) f = Flatten(p) y = MatMul(f, m) }""",
    u=random(64, 16, 3, 3),
    v=random(96, 64, 1, 1),
    e=random(96, 1, 3, 3),
    m=random(96, 40),
)
TOKENS = parse(
    """g (float[n, t, 256] x) => (y) {
    q = MatMul(x, u) k = MatMul(x, v) kt = Transpose<perm=[0,2,1]>(k) s = MatMul(q, kt) a = Softmax(s)
    o = MatMul(a, x) r = Add(o, x) z = LayerNormalization(r, g) y = ReduceMean<axes=[1]>(z) }""",
    u=random(256, 256) / 64,
    v=random(256, 256, seed=1) / 16,
    g=random(256),
)


@on_each_instruction_set
@pytest.mark.parametrize(("model", "shape"), [(IMAGES, (19, 16, 37, 41)), (TOKENS, (19, 150, 256))], ids=range(2))
def test_a_rows_bits_depend_on_neither_batch_nor_threads_nor_hints(isa, model, shape):
    x = random(*shape)
    alone = compiled(model, isa, threads=1, arithmetic="plain")
    together = compiled(model, isa, threads=2, arithmetic="plain", shapes={"x": shape})
    assert not any(name in kind for kind in kinds(together) for name in ("Winograd", "Strassen", "paired", "sparse"))
    assert np.array_equal(np.concatenate([alone(x[n : n + 1]) for n in range(len(x))]), together(x))


@pytest.mark.parametrize(("arithmetic", "last"), [("plain", "Identity"), ("fast", "Ceil")])
def test_a_scale_and_a_shift_after_a_product_round_as_written(arithmetic, last):
    text = f"""g (float[n, 4] x, float[4] a, float[4] b) => (y) {{
        p = MatMul(x, w) s = Mul(p, a) t = Add(s, b) y = {last}(t) }}"""
    x, a, b = np.arange(400, dtype=np.float32).reshape(100, 4) * 10, np.float32([0.1] * 4), np.float32([-2] * 4)
    model = tensmith.compile(parse(text, w=np.eye(4, dtype=np.float32)), arithmetic=arithmetic)
    assert np.array_equal(model(x, a, b), x * a + b if last == "Identity" else np.ceil(x * a + b))


def test_another_arithmetic_is_refused():
    with pytest.raises(tensmith.InputError, match='"fast" or "plain"'):
        tensmith.compile(IMAGES, arithmetic="exact")
