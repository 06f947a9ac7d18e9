import math

import numpy as np
import onnx
import pytest

import tensmith
from tensmith.graph.expr import const
from tensmith.ops.dropout import philox
from tensmith.ops.interpret import materialize
from tensmith.ops.tensor import Tensor
from tests.support import assert_same, one_node, onnxruntime_outputs, parse, random

UINT64 = np.dtype(np.uint64)
ONES = np.ones((8, 250, 501), np.float32)


def dropout(ratio, x=ONES, fed=1, **attributes):
    return one_node("Dropout", [x, np.float32(ratio), np.array(True)], fed=fed, outputs=2, **attributes)


def masks(model, feeds, calls=1, **options):
    compiled = tensmith.compile(model, strict=True, **options)
    return np.array([compiled.run(feeds)["y1"] for _ in range(calls)])


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [  # Random123's known answers for Philox2x32-10.
        (0, 0, [0xFF1DAE59, 0x6CD10DF2]),
        (2**64 - 1, 2**32 - 1, [0x2C3F628B, 0xAB4FD7AD]),
        (0x85A308D3_243F6A88, 0x13198A2E, [0xDD7CE038, 0xF62A4C12]),
    ],
)
def test_philox_gives_the_published_numbers(counter, key, expected):
    words = philox(const(counter, UINT64), const(key, UINT64))
    assert [materialize(Tensor((), UINT64, lambda word=word: word), None) for word in words] == expected


def test_the_mask_is_the_documented_function_of_seed_call_and_index():
    def words(counter, key):
        first, second = counter % 2**32, counter // 2**32 % 2**32
        for step in range(10):
            high, low = divmod(first * 0xD256D193, 2**32)
            first, second = high ^ (key + step * 0x9E3779B9) % 2**32 ^ second, low
        return first, second

    seed = 0x12345678_9ABCDEF0
    for call, mask in enumerate(masks(*dropout(0.25, random(3, 37), seed=seed), calls=2)):
        low, high = words(call, seed >> 32)
        assert mask.ravel().tolist() == [words((high << 32) + low + i, seed)[0] >= 2**30 for i in range(mask.size)]


def test_the_share_is_right_and_masks_are_independent():
    first, second = masks(*dropout(0.1), calls=2, seed=0)
    (other_seed,) = masks(*dropout(0.1), seed=1)
    assert_independent(first, second, other_seed)


def assert_independent(*kept):
    """Of three masks of `ONES`, with a ratio of 0.1. Each statistic is normal, and may stray by 4.5 deviations."""
    a, b, c = ((mask - 0.9) / 0.3 for mask in kept)
    neighbours = [a * np.roll(a, shift) for shift in (1, 2, 3, 16, 64, 501, 250 * 501)]
    for terms in (a, b, a * b, a * c, *neighbours):
        assert abs(terms.mean()) * terms.size**0.5 < 4.5
    rows = a.sum(axis=2) ** 2 / a.shape[2]
    assert abs(rows.mean() - 1) * (rows.size / 2) ** 0.5 < 4.5


def test_a_seed_repeats_the_masks_whatever_the_threads():
    model, feeds = dropout(0.5)
    assert np.array_equal(masks(model, feeds, 2, seed=3, threads=1), masks(model, feeds, 2, seed=3, threads=3))
    assert not np.array_equal(masks(model, feeds), masks(model, feeds))


def test_a_seed_also_fixes_other_random_nodes():
    model, feeds = one_node("RandomNormalLike", [random(9)])
    a, b, c = (tensmith.compile(model, seed=seed).run(feeds)["y0"] for seed in (1, 1, 2))
    assert np.array_equal(a, b) and not np.array_equal(a, c)


def test_ratio_and_mode_may_come_at_run_time():
    model, feeds = dropout(0.5, x := random(5, 67), fed=3)
    compiled = tensmith.compile(model, strict=True)
    for ratio, training, share in ((0.25, True, 0.75), (0.25, False, 1), (0, True, 1), (1, True, 0)):
        y, mask = compiled.run(feeds | {"x1": np.float32(ratio), "x2": np.array(training)}).values()
        assert mask.mean() == pytest.approx(share, abs=0.1 if 0 < share < 1 else 0)
        assert_same(y, x * mask / np.float32(share or 1))
    with pytest.raises(tensmith.InputError, match=r'node "node".*from 0 to 1, not 1.5'):
        compiled.run(feeds | {"x1": np.float32(1.5)})


def test_a_bad_ratio_or_seed_is_refused():
    with pytest.raises(tensmith.ModelError, match="from 0 to 1"):
        tensmith.compile(dropout(-0.5)[0])
    with pytest.raises(tensmith.InputError, match="seed must be a whole number"):
        tensmith.compile(dropout(0.5)[0], seed="x")


def norm_then(tail):
    text = f"g (float[n, 3, h, w] x) => (float[n, 3, h, w] y) {{ z = InstanceNormalization(x, s, s) {tail} }}"
    return parse(text, s=random(3), p=np.float32(0.5), on=np.array(True))


def test_a_norm_and_its_dropout_are_one_kernel():
    feeds, compiled = {"x": random(2, 3, 9, 11)}, tensmith.compile(norm_then("y = Dropout(z, p, on)"))
    (y,), (z,) = compiled.run(feeds).values(), onnxruntime_outputs(norm_then("y = Identity(z)"), feeds)
    assert_same(y, 2 * z * (y != 0))
    steps = compiled._executors[0].program.main.steps
    assert sum(len(getattr(step, "launches", ())) for step in steps) == 1


def test_two_dropouts_of_one_value_differ_and_survive_optimize():
    model = norm_then("a = Dropout(z, p, on) b = Dropout(z, p, on) y = Sub(a, b)")
    assert 0.4 < (tensmith.compile(model)(random(2, 3, 19, 21)) != 0).mean() < 0.6
    optimized = tensmith.optimize(model).model
    onnx.checker.check_model(optimized)
    assert [node.op_type for node in optimized.graph.node].count("Dropout") == 2


@pytest.mark.parametrize("dtype", [1, 11])
def test_random_tensors_are_native_and_follow_their_distributions(dtype):
    model = parse(
        f"""g (float[N, 100] x) => (normal, other, uniform) {{
            normal = RandomNormalLike <dtype = {dtype}> (x)  other = RandomNormalLike <dtype = {dtype}> (x)
            uniform = RandomUniform <dtype = {dtype}, shape = [50000], low = -1.0, high = 3.0> () }}"""
    )
    normal, other, uniform = (v.ravel() for v in tensmith.compile(model, strict=True, seed=1)(random(500, 100)))
    ranks = np.arange(50000) / 50000
    # Kolmogorov and Smirnov's test, at one in a thousand.
    assert abs(np.vectorize(math.erf)(np.sort(normal) / 2**0.5) / 2 + 0.5 - ranks).max() < 0.0087
    assert abs((np.sort(uniform) + 1) / 4 - ranks).max() < 0.0087 and uniform.min() >= -1 and uniform.max() < 3
    assert abs(np.corrcoef([normal, other, uniform, np.roll(normal, 1)]) - np.eye(4)).max() < 0.02
    assert normal.dtype == uniform.dtype == {1: np.float32, 11: np.float64}[dtype]
