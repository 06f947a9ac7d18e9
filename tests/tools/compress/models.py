"""Small networks with the structures that compression must handle, and data for them."""

import numpy as np
import onnxruntime

from tests.support import parse, random


def weight(*shape, seed=0):
    depth = np.prod(shape[1:]) if len(shape) > 2 else shape[0]
    return (random(*shape, seed=seed) / np.sqrt(depth)).astype(np.float32)


def mlp(opset=17, **replaced):
    """48 -> 96 -> 64 -> 10."""
    text = """g (float[n, 48] x) => (float[n, 10] y) {
        [first] a = Gemm(x, w1, b1)  h = Relu(a)
        [second] c = MatMul(h, w2)  d = Add(c, b2)  e = Relu(d)
        [last] y = Gemm(e, w3, b3) }"""
    weights = {"w1": weight(48, 96), "w2": weight(96, 64), "w3": weight(64, 10)}
    weights |= {"b1": random(96) / 4, "b2": random(64) / 4, "b3": random(10) / 4}
    return parse(text, opset, **weights | replaced)


def residual(**replaced):
    """A stem, a pool, a residual block with a depthwise and a grouped layer, and a classifier."""
    text = """g (float[n, 3, h, w] x) => (float[n, 10] y) {
        [stem] s0 = Conv<pads=[1,1,1,1]>(x, w0)  s1 = BatchNormalization(s0, gain, b0, b0, variance)  s2 = Relu(s1)
        [widen] t0 = Conv<pads=[1,1,1,1]>(s2, w1, b1)  t1 = Relu(t0)
        t = MaxPool<kernel_shape=[2,2], strides=[2,2]>(t1)
        [depthwise] d0 = Conv<group=32, pads=[1,1,1,1]>(t, wd, b1)  d = Relu(d0)
        [expand] e0 = Conv(d, w2, b2)  e = Relu(e0)
        [grouped] f0 = Conv<group=2, dilations=[2,2], pads=[2,2,2,2]>(e, wg)  f = Relu(f0)
        [project] p = Conv(f, w3, b1)  r0 = Add(p, t)  r = Relu(r0)
        m = GlobalAveragePool(r)  v = Flatten(m)
        [classifier] y = Gemm<transB=1>(v, w4) }"""
    weights = {"w0": weight(16, 3, 3, 3), "gain": 1 + random(16) / 4, "b0": random(16) / 4}
    weights |= {"variance": np.full(16, 0.5, np.float32), "w1": weight(32, 16, 3, 3), "b1": random(32) / 4}
    weights |= {"wd": weight(32, 1, 3, 3), "w2": weight(64, 32, 1, 1), "b2": random(64) / 4}
    weights |= {"wg": weight(64, 32, 3, 3), "w3": weight(32, 64, 1, 1), "w4": weight(10, 32)}
    return parse(text, **weights | replaced)


def transformer(**replaced):
    """A table, one block with 4 heads of 16, and a mask that adds the lowest float."""
    text = """g (int64[n, t] input_ids, int64[n, t] attention_mask) => (float[n, t, 64] y)
        <int64[4] split = {0, 0, 4, 16}, int64[3] joined = {0, 0, 64}, int64[2] axes = {1, 2},
         float one = {1}, float quarter = {0.25}> {
        [embed] x = Gather(table, input_ids)
        m0 = Cast<to=1>(attention_mask)  m1 = Sub(one, m0)  [mask] m2 = Mul(m1, lowest)  m = Unsqueeze(m2, axes)
        [query] q0 = MatMul(x, wq)  q1 = Add(q0, b)  q2 = Reshape(q1, split)  q = Transpose<perm=[0,2,1,3]>(q2)
        [key] k0 = MatMul(x, wk)  k2 = Reshape(k0, split)  k = Transpose<perm=[0,2,3,1]>(k2)
        [value] v0 = MatMul(x, wv)  v2 = Reshape(v0, split)  v = Transpose<perm=[0,2,1,3]>(v2)
        s0 = MatMul(q, k)  s1 = Mul(s0, quarter)  s2 = Add(s1, m)  s = Softmax(s2)
        a0 = MatMul(s, v)  a1 = Transpose<perm=[0,2,1,3]>(a0)  a = Reshape(a1, joined)
        [out] o = MatMul(a, wo)  r0 = Add(o, x)  r = LayerNormalization(r0, gain, b)
        [up] u0 = MatMul(r, w1)  u = Tanh(u0)
        [down] d = MatMul(u, w2)  z = Add(d, r)  y = LayerNormalization(z, gain, b) }"""
    weights = {name: weight(64, 64, seed=seed) for seed, name in enumerate(("wq", "wk", "wv", "wo"))}
    weights |= {"table": random(500, 64), "w1": weight(64, 128), "w2": weight(128, 64), "b": random(64) / 4}
    weights |= {"gain": 1 + random(64, seed=1) / 4, "lowest": np.finfo(np.float32).min}
    return parse(text, **weights | replaced)


def rows(count, seed=0):
    """Correlated, as real features are."""
    return {"x": random(count, 8, seed=seed) @ weight(8, 48) + random(count, 48, seed=seed) / 10}


def images(count, seed=0):
    return [{"x": random(2, 3, 8 + place % 3, 11, seed=seed + place)} for place in range(count)]


def sentences(count, seed=0):
    generator = np.random.default_rng(seed)
    return [
        {
            "input_ids": generator.integers(0, 500, (2, length)),
            "attention_mask": (np.arange(length) < [[length], [length - 2]]).astype(np.int64),
        }
        for length in generator.integers(5, 24, count)
    ]


def answer(model, feeds):
    """The first output in ONNX Runtime, with its own fusions on: that is how the file will be run."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)[0]


def error(model, original, feeds):
    found, expected = answer(model, feeds), answer(original, feeds)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def stored(model, op, slot=1):
    """The constant operand of each node of a kind, through a DequantizeLinear if there is one."""
    from onnx.numpy_helper import to_array

    arrays = {tensor.name: to_array(tensor) for tensor in model.graph.initializer}
    arrays |= {node.output[0]: arrays.get(node.input[0]) for node in model.graph.node if "Dequant" in node.op_type}
    found = (arrays.get(node.input[slot]) for node in model.graph.node if node.op_type in op.split())
    return [array for array in found if array is not None]
