"""What becomes one kernel, and that fusing never changes a result."""

import numpy as np

from tests.backends.cpu.harness import kinds
from tests.support import check, parse, random


def test_batchnorm_residual_and_activation_leave_one_kernel_for_each_convolution():
    text = """g (float[n,16,6,6] x) => (y) {
        a = Conv(x, w)  b = BatchNormalization(a, s, t, m, v)  c = Relu(b)
        d = Conv(c, w)  e = Add(d, c)  f = Relu(e)  y = GlobalAveragePool(f) }"""
    vectors = {name: random(16, seed=n) ** 2 + 0.1 for n, name in enumerate("stmv")}
    model = check(parse(text, w=random(16, 16, 1, 1), **vectors), {"x": random(3, 16, 6, 6)})
    assert kinds(model) == ["Conv copy", "Conv direct", "Conv direct", "ReduceMean"]


def test_a_value_that_escapes_ends_the_epilogue():
    text = "g (float[n,5] x) => (a, y) { p = MatMul(x, w)  a = Relu(p)  s = Sigmoid(a)  y = Mul(s, p) }"
    check(parse(text, w=random(5, 7)), {"x": random(9, 5)})


def test_products_write_straight_into_a_concat():
    text = """g (float[n,5] x, float[n,3] z) => (y) {
        a = MatMul(x, w)  b = MatMul(z, v)  r = Relu(b)  y = Concat<axis=1>(a, r) }"""
    model = check(parse(text, w=random(5, 7), v=random(3, 18)), {"x": random(9, 5), "z": random(9, 3)})
    assert kinds(model) == ["MatMul direct", "MatMul direct"]


def test_a_long_chain_that_uses_each_value_twice_compiles():
    steps = "  ".join(f"t{n} = Tanh(v{n})  v{n + 1} = Sub(v{n}, t{n})" for n in range(120))
    model = check(parse(f"g (float[n] v0) => (v120) {{ {steps} }}"), {"v0": 200 * random(33)}, atol=1e-3)
    assert len(kinds(model)) < 20


def test_neighbouring_slices_do_not_recompute_their_input():
    steps = "  ".join(
        f"a{n} = Slice(v{n}, one, end)  b{n} = Slice(v{n}, zero, last)  v{n + 1} = Add(a{n}, b{n})" for n in range(24)
    )
    bounds = {"zero": [0], "one": [1], "last": [-1], "end": [99]}
    check(parse(f"g (float[40] v0) => (v24) {{ {steps} }}", **bounds), {"v0": np.abs(random(40))})


def test_an_index_that_padding_replaces_is_never_read():
    text = """g (float[n,20] table, int64[5] map, int64[m] ids) => (y) {
        mapped = Gather(map, ids)  padded = Pad(mapped, pads)  y = Gather(table, padded) }"""
    memory = np.int64([10**9, 10**9, 4, 0, 2, 10**9])
    feeds = {"table": random(6, 20), "map": np.int64([5, 4, 3, 2, 1]), "ids": memory[2:5]}
    check(parse(text, pads=np.int64([2, 1])), feeds)
