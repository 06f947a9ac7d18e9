import re

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from tests.backends.triton.harness import compiled, guarded_device, outputs
from tests.support import assert_same, one_node, parse, random

F = np.float32


def run(op, *inputs, **attributes):
    return outputs(*one_node(op, inputs, **attributes))[0]


def test_each_row_of_a_product_has_its_own_inputs_and_scale():
    units = 10 ** np.linspace(-4, 4, 70, dtype=F)
    x, w = random(37, 70) * units * 10 ** np.linspace(-6, 6, 37, dtype=F)[:, None], random(70, 35) / units[:, None]
    x[:, 7], w[7, :9] = 1.7e9, 0
    x[5, 0], x[6, -1] = np.nan, np.inf
    y, clean = run("MatMul", x, w), np.isfinite(x).all(1)
    x = x[clean].astype(float)
    assert (abs(y[clean] - x @ w) <= 1e-5 * (abs(x) @ abs(w))).all()
    assert not np.isfinite(y[~clean]).any()


@pytest.mark.parametrize("channels", [3, 19])
def test_a_convolution_keeps_whole_numbers_blanks_and_windows(channels):
    x, w = random(2, channels, 9, 11, dtype=np.int32).astype(F), random(5, channels, 3, 3, dtype=np.int32).astype(F)
    x[:, :, :4], x[0, 0, 8, 10], x[1, -1, 6, 0] = 0, np.nan, np.nan
    windows = sliding_window_view(np.pad(x.astype(float), [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    y = run("Conv", x, w, F([0.5] * 5), pads=[1] * 4)
    assert_same(y, F(np.einsum("ncijab,fcab->nfij", windows, w) + 0.5), rtol=0, atol=0)


def test_attention_ignores_masked_keys_and_other_heads_however_large():
    q, k, v = (random(1, 2, 37, 20, seed=seed) for seed in range(3))
    q, k = q + 30, k + np.linspace(0, 30, 37, dtype=F)[:, None]  # Each block of keys outweighs those before it.
    keep = np.arange(37) >= 18  # A whole block is masked.
    scores = np.where(keep, q.astype(float) @ k.swapaxes(2, 3) / 20**0.5, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    expected = F(weights / weights.sum(-1, keepdims=True) @ v)
    k[..., :18, :], v[..., :18, :], v[:, 1], q[:, 0, 3] = np.nan, -9999999, np.nan, 1e30
    y = run("Attention", q, k, v, np.tile(keep, (37, 1)), fed=4, dynamic=False, opset=23)
    assert_same(np.delete(y[0, 0], 3, 0), np.delete(expected[0, 0], 3, 0), atol=1e-4)


def test_even_attention_to_whole_values_gives_their_whole_mean():
    q, v = np.zeros((1, 1, 41, 64), F), np.tile(np.arange(64, dtype=F), (1, 1, 41, 1))
    assert_same(run("Attention", q, q, v, fed=3, dynamic=False, opset=23), v, rtol=0, atol=0)


def test_a_long_sum_keeps_its_small_terms_and_its_infinities():
    x = np.full((32 * 100, 32), 0.75, F)
    x[:32], x[40, 1], x[50, 2] = 2**24, np.inf, np.nan
    model = parse("g (float[n,32] x) => (float[32] y) { y = ReduceSum <keepdims = 0> (x, first) }", first=[0])
    assert_same(outputs(model, {"x": x})[0], F(x.sum(0, float)), rtol=5e-7)


def test_a_float16_model_holds_float32_between_its_products():
    text = "g (float16[n,32] x) => (float16[n,32] y) { large = MatMul(x, w)  y = MatMul(large, small) }"
    x, w, small = (np.float16(random(32, 32, seed=n) * size) for n, size in enumerate((300, 300, 1e-3)))
    (y,) = outputs(parse(text, w=w, small=small), {"x": x})
    assert_same(y, np.float16(x.astype(float) @ w @ small), rtol=1e-3, atol=0.1)


LAYERS = """g (float[{0},48,20] x) => (float[{0},130] y) {{
    mean = ReduceMean <axes = [2], keepdims = 0> (x)  h = MatMul(mean, w)
    n = LayerNormalization(h, gain)  y = Softmax(n) }}"""


def test_plain_arithmetic_gives_a_row_the_same_bits_in_every_batch():
    model, (device, bands) = parse(LAYERS.format("n"), w=random(48, 130), gain=random(130)), guarded_device()
    plain, x = compiled(model, device, arithmetic="plain"), random(70, 48, 20)
    whole = plain(x)
    for rows in (np.s_[:1], np.s_[67:68], np.s_[50:69]):
        assert_same(plain(x[rows]), whole[rows], rtol=0, atol=0)
    bands.assert_intact()
    launches = [
        len(next(iter(m._executors[0].segments.values())).segment.launches) for m in (plain, compiled(model, device))
    ]
    assert launches[0] < launches[1]


def test_plain_arithmetic_takes_the_same_tiles_for_every_fixed_batch():
    def tiles(batch, arithmetic):
        model = parse(LAYERS.format(batch), w=random(48, 130), gain=random(130))
        sources = compiled(model, guarded_device()[0], arithmetic=arithmetic)._programs[0].objects
        return [re.findall(rb"tl.arange\(0, \d+\)", source) for source in sources]

    assert tiles(2, "plain") == tiles(500, "plain")
    assert tiles(2, "fast") != tiles(500, "fast")
