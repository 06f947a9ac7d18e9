"""Small networks with every kind of geometry, and how they are checked."""

import re

import numpy as np
import pytest

import tensmith
from tests.support import assert_same, onnxruntime_outputs, parse, random

C = 8
WEIGHTS = {
    "w": random(C, C, 3, 3) / 8,
    "v": random(C, C, 3, 3, seed=1) / 8,
    "w4": random(C, C, 4, 4) / 8,
    "w2": random(C, 2 * C, 1, 1) / 4,
    "depthwise": random(C, 1, 5, 5) / 5,
    "stem": random(C, 2, 3, 3) / 4,
    "line": random(C, C, 7) / 7,
    "m": random(C, C) / 3,
    "columns": random(67, 21) / 8,
    "s": random(C),
    "twice": np.float32([1, 1, 2, 2]),
    "odd": np.float32([1, 1, 1.7, 0.6]),
    "frame": np.int64([0, 0, 3, 1, 0, 0, 2, 4]),
    "tokens": np.int64([0, 0, -1]),
    "half": np.float32(0.5),
    "on": np.array(True),
}
SAME = "Conv<pads = [1, 1, 1, 1]>"
MODELS = {
    "strides, dilation and a skip": f"""
        a = {SAME}(x, w) b = Conv<strides = [2, 2], pads = [1, 0, 1, 2]>(a, v) r = Relu(b)
        c = Conv<dilations = [3, 2], pads = [3, 2, 3, 2]>(r, w) size = Shape(a)
        d = Resize<mode = "linear">(c, , , size) e = Concat<axis = 1>(d, a) y = Conv(e, w2)""",
    "pooling": f"""
        a = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(x)
        b = Conv<group = {C}, pads = [2, 2, 2, 2]>(a, depthwise)
        y = AveragePool<kernel_shape = [3, 2], pads = [1, 0, 1, 1]>(b)""",
    "transposed convolutions": """
        a = ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w4)
        b = ConvTranspose<strides = [2, 1], output_padding = [1, 0]>(a, w) y = Conv<strides = [3, 3]>(b, v)""",
    "resizing": """
        a = Resize<mode = "cubic">(x, , odd) b = Resize<mode = "nearest">(a, , twice)
        c = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(b, , odd) y = Conv(c, w)""",
    "padding and pixel shuffle": """
        a = Pad<mode = "reflect">(x, frame) b = Conv(a, w) c = DepthToSpace<blocksize = 2, mode = "CRD">(b)
        d = Pad<mode = "edge">(c, frame) y = Conv<auto_pad = "SAME_LOWER", strides = [2, 2]>(d, stem)""",
    "norms": f"""
        n = InstanceNormalization(x, s, s) a = {SAME}(n, w) b = InstanceNormalization(a, s, s) r = Relu(b)
        c = {SAME}(r, v) d = GroupNormalization<num_groups = 2>(c, s, s) y = Add(d, a)""",
    "squeeze and excite": f"""
        a = {SAME}(x, w) mean = GlobalAveragePool(a) top = GlobalMaxPool(a) both = Concat<axis = 1>(mean, top)
        b = Conv(both, w2) gate = Sigmoid(b) c = Mul(a, gate) y = {SAME}(c, v)""",
    "self-attention at the bottom": f"""
        a = {SAME}(x, w) b = AveragePool<kernel_shape = [8, 8], strides = [8, 8]>(a) c = Reshape(b, tokens)
        t = Transpose<perm = [0, 2, 1]>(c) q = MatMul(t, m) scores = MatMul(q, c) p = Softmax(scores) d = MatMul(p, t)
        e = Transpose<perm = [0, 2, 1]>(d) small = Shape(b) f = Reshape(e, small) size = Shape(a)
        g = Resize<mode = "nearest">(f, , , size) y = Add(g, a)""",
    "a product whose columns are then convolved": f"a = MatMul(x, columns) b = Relu(a) y = {SAME}(b, v)",
    "a softmax along rows": f"a = {SAME}(x, w) b = Softmax<axis = 3>(a) y = {SAME}(b, v)",
}


def model_of(body, inputs=f"float[n, {C}, h, wide] x", outputs="float[?, ?, ?, ?] y"):
    used = {name: array for name, array in WEIGHTS.items() if re.search(rf"[(, ]{name}[,)]", body)}
    return parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", opset=21, **used)


def smallest_limit(model, feeds, **options):
    with pytest.raises(tensmith.InputError, match=r'node ".+" cannot be tiled exactly') as refusal:
        tensmith.compile(model, memory_limit=100, **options).run(feeds)
    return re.search(r"smallest limit that works is ([0-9.]+\w+)", str(refusal.value))[1]


def check_tiled(model, feeds, limit=None):
    compiled = tensmith.compile(model, memory_limit=limit or smallest_limit(model, feeds, threads=1), threads=1)
    expected = onnxruntime_outputs(model, feeds)
    poisoned = {port.name: np.full_like(y, 99) for port, y in zip(compiled.outputs, expected, strict=True)}
    for actual, wanted in zip(compiled.run(feeds, poisoned).values(), expected, strict=True):
        assert_same(actual, wanted, atol=1e-4)
    return compiled
