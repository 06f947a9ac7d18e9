"""Integer, compressed and sparse products. Integer results must be exact, at the ends of their ranges too."""

import ml_dtypes
import numpy as np
import pytest

from tests.backends.cpu.harness import (
    RUNNABLE,
    assert_computes,
    compiled,
    kinds,
    on_each_byte_step,
    on_each_instruction_set,
)
from tests.backends.cpu.test_convolution import convolve
from tests.support import one_node, onnxruntime_outputs, parse, random, reference_outputs


def extreme(*shape, dtype, shrink=1):
    """Bytes of which half are at an end of their range."""
    info, generator = np.iinfo(dtype), np.random.default_rng(shape)
    return (generator.integers(2 * info.min - 128, 2 * info.max, shape).clip(info.min, info.max) // shrink).astype(
        dtype
    )


@on_each_byte_step
@pytest.mark.parametrize(
    ("left", "right", "depth", "shrink", "zero"),
    [(np.uint8, np.int8, 4100, 1, 0), (np.uint8, np.int8, 64, 2, 0), (np.int8, np.uint8, 37, 1, 3)],
)
def test_integer_products_never_saturate(isa, left, right, depth, shrink, zero):
    a, b = extreme(2, 13, depth, dtype=left), extreme(depth, 70, dtype=right, shrink=shrink)
    proto = one_node("MatMulInteger", [a, b, left(5), right(zero)], dynamic=False)[0]
    model = compiled(proto, isa, without_methods=("short sums",))
    assert "ByteMatMul direct" in kinds(model)
    assert_computes(model, {"x0": a}, (a.astype(int) - 5) @ (b.astype(int) - zero), tolerance=0, dtype=np.int32)


@on_each_byte_step
@pytest.mark.parametrize(("group", "depth", "filters"), [(1, 3, 17), (2, 12, 70), (19, 1, 19)])
def test_integer_convolution_pads_with_its_zero_point(isa, group, depth, filters):
    x, w = extreme(2, group * depth, 9, 11, dtype=np.uint8), extreme(filters, depth, 3, 3, dtype=np.int8)
    window = {"strides": [2, 1], "pads": [1, 1, 0, 2], "group": group}
    model = compiled(one_node("ConvInteger", [x, w, np.uint8(77)], dynamic=False, **window)[0], isa)
    assert any(kind.startswith("ByteConv") for kind in kinds(model))
    assert_computes(model, {"x0": x}, convolve(x.astype(int) - 77, w, **window), tolerance=0, dtype=np.int32)


@pytest.mark.parametrize(
    ("shape", "group", "window"),
    [
        ((70, 22, 12), 1, {"strides": [6], "pads": [3, 3]}),
        ((38, 30, 3), 2, {"dilations": [5], "pads": [5, 2]}),
        ((6, 1, 2, 3), 3, {"pads": [1, 0, 0, 2]}),
        ((5, 1, 3), 5, {"pads": [1, 1]}),
    ],
)
def test_integer_convolution_with_any_zero_points(shape, group, window):
    x = extreme(2, group * shape[1], *[29] * (len(shape) - 2), dtype=np.uint8)
    w, zeros = extreme(*shape, dtype=np.uint8), np.arange(150, 150 + shape[0], dtype=np.uint8)
    proto, feeds = one_node("ConvInteger", [x, np.uint8(201), w, zeros], fed=2, dynamic=False, group=group, **window)
    proto.graph.node[0].input[:] = ["x0", "x2", "x1", "x3"]
    model, centred = compiled(proto, RUNNABLE[0]), (w.T.astype(float) - zeros).T
    assert any(kind.startswith("ByteConv") for kind in kinds(model))
    (expected,) = reference_outputs(*one_node("Conv", [x - 201.0, centred], group=group, **window))
    assert_computes(model, feeds, expected, tolerance=0, dtype=np.int32)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_activations_stay_bytes_between_quantized_layers(dtype):
    def through(name):
        return f"{name}q = QuantizeLinear({name}, s, z)  {name}d = DequantizeLinear({name}q, s, z)"

    text = f"""g (float[n,16,h,w] x) => (ad, cd) {{ {through("x")}
        wd = DequantizeLinear<axis=0>(w, ws)  a = Conv<pads=[1,1,1,1]>(xd, wd, bias)  {through("a")}
        p = MaxPool<kernel_shape=[1,1]>(ad)  {through("p")}
        b = Conv<pads=[1,1,1,1]>(pd, wd)  t = Add(b, xd)  c = Relu(t)  {through("c")} }}"""
    weights = {"w": extreme(16, 16, 3, 3, dtype=np.int8), "ws": np.linspace(4e-4, 8e-4, 16, dtype=np.float32)}
    proto = parse(text, s=np.float32(0.03), z=dtype(100), bias=random(16), **weights)
    model, feeds = compiled(proto, RUNNABLE[0]), {"x": random(2, 16, 9, 7)}
    assert sum(kind.startswith("ByteConv") for kind in kinds(model)) == 2
    for actual, expected in zip(model.run(feeds).values(), onnxruntime_outputs(proto, feeds), strict=True):
        # A sum that lands on a half may round to either side.
        assert np.abs(actual - expected).max() < 0.031 and (actual != expected).mean() < 0.005


@pytest.mark.parametrize(("dtype", "block"), [(np.int8, 0), (ml_dtypes.int4, 32), (ml_dtypes.uint4, 16)])
def test_quantized_weights_stay_compressed(dtype, block):
    info, depth, columns = ml_dtypes.iinfo(dtype), 449, 207
    codes = np.random.default_rng(0).integers(int(info.min), int(info.max) + 1, (depth, columns))
    scales = random(-(-depth // block), columns) if block else random(columns)
    expanded = codes * (np.repeat(scales, block, 0)[:depth] if block else scales)
    text = f"""g (float[n,{depth}] x, int64[n] ids) => (y) {{
        w = DequantizeLinear<axis={int(not block)}, block_size={block}>(codes, scales)
        p = MatMul(x, w)  e = Gather(w, ids)  y = Add(p, e) }}"""
    model = compiled(parse(text, opset=21, codes=codes.astype(dtype), scales=scales), RUNNABLE[0])
    assert model._executors[0].program.weights.nbytes < expanded.size * (info.bits / 8 + 0.3)
    for rows in (1, 50):
        x, ids = random(rows, depth), np.arange(rows) * 5 - 1
        assert_computes(model, {"x": x, "ids": ids}, x.astype(float) @ expanded + expanded[ids])


@pytest.mark.parametrize(("shape", "group"), [((70, 37, 3, 3), 1), ((64, 3, 7, 7), 1), ((96, 20, 1, 2), 2)])
@pytest.mark.parametrize("memory_limit", [None, 1 << 20])
def test_quantized_filters_stay_compressed(shape, group, memory_limit):
    codes, scales = extreme(*shape, dtype=np.uint8), random(shape[0])
    zeros, channels = np.arange(100, 100 + shape[0], dtype=np.uint8), shape[1] * group
    expanded = (codes.T.astype(int) - zeros).T * scales[:, None, None, None]
    text = f"""g (float[n,{channels},h,w] x) => (y) {{ f = DequantizeLinear<axis=0>(codes, scales, zeros)
        y = Conv<group={group}, strides=[2,1], pads=[1,0,1,2]>(x, f) }}"""
    model = compiled(parse(text, codes=codes, scales=scales, zeros=zeros), RUNNABLE[0], memory_limit=memory_limit)
    assert model._executors[0].program.weights.nbytes < 1.4 * codes.size
    x = random(2, channels, 61, 47)
    assert_computes(model, {"x": x}, convolve(x, expanded, group=group, strides=(2, 1), pads=(1, 0, 1, 2)))


def test_filters_of_four_bits_stay_compressed():
    codes, scales = np.random.default_rng(0).integers(-8, 8, (50, 64, 3, 3)), random(50, 2, 3, 3)
    text = """g (float[n,64,h,w] x) => (y) { f = DequantizeLinear<axis=1, block_size=32>(codes, scales)
        y = Conv<pads=[1,1,1,1]>(x, f) }"""
    model = compiled(parse(text, opset=21, codes=codes.astype(ml_dtypes.int4), scales=scales), RUNNABLE[0])
    assert model._executors[0].program.weights.nbytes < 0.7 * codes.size
    x = random(2, 64, 9, 11)
    assert_computes(model, {"x": x}, convolve(x, codes * np.repeat(scales, 32, 1)))


def mostly_zero(*shape):
    return random(*shape) * (random(*shape, seed=1) > 1.4)


@on_each_instruction_set
def test_sparse_weights_get_the_sparse_kernel(isa):
    w, bias = mostly_zero(203, 150), random(150)
    text = "g (float[b,m,203] x) => (y) { p = MatMul(x, w)  s = Add(p, c)  y = Relu(s) }"
    model = compiled(parse(text, w=w, c=bias), isa)
    assert kinds(model) == ["MatMul sparse"]
    for batch, rows in [(1, 1), (1, 33), (3, 67), (0, 5)]:
        x = random(batch, rows, 203)
        assert_computes(model, {"x": x}, np.maximum(x.astype(float) @ w + bias, 0))


def test_a_sparse_convolution():
    x, w = random(2, 19, 12, 9), mostly_zero(33, 19, 3, 3)
    model = compiled(one_node("Conv", [x, w], strides=[2, 1], pads=[1, 1, 1, 1])[0], RUNNABLE[0])
    assert "Conv sparse" in kinds(model)
    assert_computes(model, {"x0": x}, convolve(x, w, strides=(2, 1)))
