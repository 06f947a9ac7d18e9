"""Chains of convolutions that run a band of rows at a time, against PyTorch in float64."""

from dataclasses import replace

import numpy as np
import pytest

from tests.backends.cpu.harness import RUNNABLE, assert_computes, compiled, kinds, on_each_instruction_set
from tests.support import parse, random

torch = pytest.importorskip("torch")
conv2d, pad = torch.nn.functional.conv2d, torch.nn.functional.pad


def with_small_cache(isa):
    """Small images then make many bands."""
    return replace(isa, cache=1 << 16)


def convolved(x, w, stride=1, pads=(0, 0, 0, 0), dilation=1):
    top, left, bottom, right = pads
    padded = pad(torch.from_numpy(x).double(), (left, right, top, bottom))
    return conv2d(padded, torch.from_numpy(w).double(), None, stride, 0, dilation, x.shape[1] // w.shape[1]).numpy()


@on_each_instruction_set
def test_an_inverted_residual_block_is_one_kernel(isa):
    wide, each, narrow = random(72, 12, 1, 1), random(72, 1, 3, 3), random(12, 72, 1, 1)
    text = """g (float[n,3,h,w] image) => (y) { x = Conv(image, stem)
        a = Conv(x, wide)  b = Relu(a)  c = Conv<group=72, pads=[1,1,1,1]>(b, each)  d = Relu(c)
        e = Conv(d, narrow)  y = Add(e, x) }"""
    stem = random(12, 3, 3, 3)
    model = compiled(parse(text, stem=stem, wide=wide, each=each, narrow=narrow), with_small_cache(isa))
    assert kinds(model).count("Conv in bands") == 1 and "Conv depthwise" not in kinds(model)
    for shape in [(1, 3, 3, 3), (2, 3, 39, 15), (1, 3, 70, 131), (3, 3, 4, 9), (0, 3, 9, 9)]:
        image = random(*shape)
        x = convolved(image, stem)
        filtered = convolved(np.maximum(convolved(x, wide), 0), each, pads=(1, 1, 1, 1))
        assert_computes(model, {"image": image}, convolved(np.maximum(filtered, 0), narrow) + x)


@pytest.mark.parametrize("seed", range(8))
def test_random_windows(seed):
    generator = np.random.default_rng(seed)
    weights, windows, lines = {"w0": random(24, 3, 3, 3)}, [(2, (1, 1, 1, 1), 1)], []
    for n in (1, 2, 3):
        size, stride, dilation = (int(generator.choice(each)) for each in ([1, 2, 3, 5], [1, 1, 2, 3], [1, 2]))
        weights[f"w{n}"] = random(24, 24, 1, 1, seed=n) if n == 2 else random(24, 1, size, size, seed=n)
        windows.append((stride, tuple(int(p) for p in generator.integers(0, 7, 4)), dilation))
    for n, (stride, pads, dilation) in enumerate(windows):
        attributes = f"group={24 if n % 2 else 1}, strides={[stride] * 2}, pads={[*pads]}, dilations={[dilation] * 2}"
        lines.append(f"c{n} = Conv<{attributes}>(x{n}, w{n})  x{n + 1} = Abs(c{n})")
    proto = parse(f"g (float[n,3,h,w] x0) => (x4) {{ {' '.join(lines)} }}", **weights)
    model = compiled(proto, with_small_cache(RUNNABLE[0]), threads=1 + seed % 3)
    assert "Conv in bands" in kinds(model)
    for shape in [(2, 3, 301, 160), (1, 3, 160, 333)]:
        x = expected = random(*shape)
        for w, window in zip(weights.values(), windows, strict=True):
            expected = np.abs(convolved(expected, w, *window))
        assert_computes(model, {"x0": x}, expected)


def test_a_tensor_that_is_also_an_output_is_stored_whole():
    text = "g (float[1,16,64,64] x) => (y, b) { a = Conv(x, wide)  b = Relu(a)  y = Conv<group=64>(b, each) }"
    x, wide = random(1, 16, 64, 64), random(64, 16, 1, 1)
    model = compiled(parse(text, wide=wide, each=random(64, 1, 3, 3)), with_small_cache(RUNNABLE[0]))
    np.testing.assert_allclose(model.run({"x": x})["b"], np.maximum(convolved(x, wide), 0), atol=1e-4)


def test_a_signal_of_one_long_row_is_not_left_to_one_thread():
    text = "g (float[1,16,1,9000] x) => (y) { a = Conv(x, wide)  b = Relu(a)  y = Conv<group=64>(b, each) }"
    model = compiled(parse(text, wide=random(64, 16, 1, 1), each=random(64, 1, 1, 3)), RUNNABLE[0])
    assert "Conv depthwise" in kinds(model)
