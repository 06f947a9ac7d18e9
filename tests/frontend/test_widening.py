import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest

import tensmith
from tensmith.compiler import stages
from tensmith.frontend.read.model import import_graph
from tensmith.frontend.source import load_source
from tensmith.frontend.widening import widened_graph
from tensmith.options import Options
from tests.support import assert_same, check, onnxruntime_outputs, parse, random

H = np.float16
ATTENTION = """g (float16[1,2,n,64] q, float16[1,2,n,64] k, float16[1,2,n,64] v, float16[n,n] mask)
    => (float16[1,2,n,64] y) {
    t = Transpose <perm = [0, 1, 3, 2]> (k)  s = MatMul(q, t)  z = Div(s, root)  m = Add(z, mask)
    wide = Cast <to = 1> (m)  p = Softmax(wide)  narrow = Cast <to = 10> (p)  y = MatMul(narrow, v) }"""
UNIT_LENGTH = """g (float16[n,256] x) => (float16[n,256] y) {
    s = Mul(x, x)  total = ReduceSum(s, last)  norm = Sqrt(total)  y = Div(x, norm) }"""


def operators(model):
    return [node.op for node in stages.rewritten(import_graph(load_source(model)), {}, Options(1)).graph.nodes]


def each_way(model, feeds):
    """The first output: compiled, compiled plainly, and from the optimized file in both runtimes."""
    written = tensmith.optimize(model, inputs=feeds, seconds=0).model
    assert {t.data_type for t in written.graph.initializer} <= {t.data_type for t in model.graph.initializer} | {7}
    yield onnxruntime_outputs(written, feeds)[0]
    for source, arithmetic in ((model, "fast"), (model, "plain"), (written, "fast")):
        yield next(iter(tensmith.compile(source, strict=True, arithmetic=arithmetic).run(feeds).values()))


def test_attention_is_fused_and_its_scores_may_pass_the_range_of_float16():
    model = parse(ATTENTION, root=H(8))
    q, k, v = (random(1, 2, 12, 64, dtype=H, seed=n) + H(offset) for n, offset in enumerate((40, 40, 0)))
    mask = np.triu(np.full((12, 12), -65504, H), 1)
    scores = q.astype(float) @ k.astype(float).swapaxes(2, 3) / 8 + mask
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    for y in each_way(model, {"q": q, "k": k, "v": v, "mask": mask}):
        assert_same(y, (weights / weights.sum(-1, keepdims=True) @ v).astype(H), atol=5e-3)
    assert "FusedAttention" in operators(model)


def test_a_sum_of_squares_may_pass_the_range_of_float16():
    x = random(4, 256, dtype=H) * H(300)
    for y in each_way(parse(UNIT_LENGTH, last=[-1]), {"x": x}):
        assert_same(y, (x / np.linalg.norm(x.astype(float), axis=1, keepdims=True)).astype(H), rtol=1e-3)


def test_a_norm_of_values_beyond_float16_is_not_fused_in_a_file():
    text = """g (float16[8,64] x) => (float16[8,64] y) {
        z = Mul(x, x)  m = ReduceMean <axes = [-1]> (z)  d = Sub(z, m)  q = Mul(d, d)  v = ReduceMean <axes = [-1]> (q)
        u = Add(v, epsilon)  s = Sqrt(u)  n = Div(d, s)  y = Mul(n, gain) }"""
    x, gain = random(8, 64, dtype=H) * H(300), random(64, dtype=H)
    model, z = parse(text, epsilon=H(1e-3), gain=gain), x.astype(float) ** 2
    written = tensmith.optimize(model, seconds=0).model  # Its check does not see `x`.
    for y in (onnxruntime_outputs(written, {"x": x})[0], tensmith.compile(model)(x)):
        assert_same(y, H((z - z.mean(1, keepdims=True)) / z.std(1, keepdims=True) * gain), rtol=2e-3, atol=1e-4)
    assert "LayerNormalization" in operators(model)


def test_bfloat16_keeps_the_digits_of_an_intermediate():
    x = random(7, 5).astype(ml_dtypes.bfloat16)
    text = "g (bfloat16[n,5] x) => (bfloat16[n,5] y) { far = Add(x, offset)  y = Sub(far, offset) }"
    y = tensmith.compile(parse(text, offset=np.array(256, x.dtype)), strict=True)(x)
    assert_same(y, x, rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize(
    "nodes",
    [
        "h = Cast <to = 10> (x)  y = Cast <to = 1> (h)",
        "h = Cast <to = 10> (x)  r = Reshape(h, flat)  y = Cast <to = 1> (r)",
        "h = Cast <to = 10> (x)  r = Sqrt(h)  y = Cast <to = 1> (r)",
        "h = Cast <to = 10> (x)  r = Mul(h, h)  i = Cast <to = 7> (r)  y = Cast <to = 1> (i)",
    ],
)
def test_a_cast_rounds_where_it_does_in_onnx_runtime(nodes):
    model, feeds = (
        parse(f"g (float[3] x) => (float[3] y) {{ {nodes} }}", flat=[-1]),
        {"x": np.float32([7e4, 1.0001, 300])},
    )
    for y in each_way(model, feeds):
        assert_same(y, onnxruntime_outputs(model, feeds)[0], rtol=1e-6, atol=0)


def test_bits_are_those_of_the_stored_value():
    text = """g (uint16[n] bits, float16[n] x) => (uint16[n] same, uint16[n] doubled) {
        h = BitCast <to = 10> (bits)  t = Concat <axis = 0> (h, h)  a, b = Split <num_outputs = 2> (t)
        same = BitCast <to = 4> (b)  twice = Add(x, x)  doubled = BitCast <to = 4> (twice) }"""
    bits, x = np.arange(1 << 16, dtype=np.uint16), random(1 << 16, dtype=H)
    found = tensmith.compile(parse(text, opset=26), strict=True).run({"bits": bits, "x": x})
    assert_same(found["same"], bits)
    assert_same(found["doubled"], (x + x).view(np.uint16))


def test_constants_are_folded_in_float32():
    text = """g (float16[n,2] x) => (float16[n,2] y) {
        square = Mul(w, w)  tiny = Gemm <alpha = 1e-9> (x, square)  y = Mul(tiny, large) }"""
    x, w = random(3, 2, dtype=H), H([[300, 400], [500, 600]])
    y = tensmith.compile(parse(text, w=w, large=H(1000)))(x)
    assert_same(y, (x.astype(float) @ w.astype(float) ** 2 * 1e-6).astype(H), rtol=1e-3)


@pytest.mark.parametrize("steps", [0, 3])
def test_values_stay_wide_through_loops_branches_and_fallbacks(steps):
    text = """g (float16[5] x, int64 steps, bool flag) => (float16[2] y, float16[m,5] trace) {
        square = Mul(x, x)
        total, trace = Loop(steps, , square) <body = step (int64 i, bool go, float16[5] sum)
            => (bool on, float16[5] more, float16[5] root) {
            on = Identity(go)  more = Add(sum, square)  root = Sqrt(more) }>
        chosen = If(flag) <then_branch = a () => (float16[5] p) { p = Add(total, square) },
                           else_branch = b () => (float16[5] q) { q = Neg(total) }>
        top, places = TopK(chosen, two)  y = Sqrt(top) }"""
    x = H([300, 700, 400, 600, 500])
    found = tensmith.compile(parse(text, two=[2])).run({"x": x, "steps": np.array(steps), "flag": np.array(True)})
    assert_same(found["y"], H(np.array([700, 600]) * np.sqrt(steps + 2)), rtol=1e-3)
    assert_same(found["trace"], H(np.sqrt(np.arange(2, steps + 2))[:, None] * x), rtol=1e-3)


def test_a_sequence_holds_16_bits():
    text = "g (float16[3] x) => (seq(float16[3]) y) { twice = Add(x, x)  y = SequenceConstruct(x, twice) }"
    x = random(3, dtype=H)
    assert_same(np.stack(tensmith.compile(parse(text)).run({"x": x})["y"]), np.stack([x, x + x]))


def test_quantized_weights_with_half_scales_stay_bytes():
    text = "g (float16[n,256] x) => (float16[n,256] y) { w = DequantizeLinear(codes, scales)  y = MatMul(x, w) }"
    codes, scales, x = random(256, 256, dtype=np.int8), abs(random(256, dtype=H)), random(3, 256, dtype=H)
    model = tensmith.compile(parse(text, opset=21, codes=codes, scales=scales), strict=True)
    assert_same(model(x), H(x.astype(float) @ (codes * scales.astype(float))), rtol=1e-3, atol=1e-3)
    assert len(model._programs[0].weights) < 1.1 * codes.nbytes


@pytest.mark.parametrize("head", ["y = Neg(e)", "t = Transpose(table)  y = MatMul(e, t)"])
def test_a_table_is_stored_once_and_in_16_bits(head):
    table = random(2048, 128, dtype=H)
    model = parse(f"g (int64[n] ids) => (float16[n,m] y) {{ e = Gather(table, ids)  {head} }}", table=table)
    compiled = check(model, {"ids": np.array([5, 2047, 0])}, rtol=2e-3, atol=1e-3)
    assert len(compiled._programs[0].weights) == table.nbytes


def test_layers_are_folded_and_packed_as_in_float32():
    text = """g (float16[1,32,16,16] x) => (float16[1,32,16,16] y) {
        c = Conv <pads = [1, 1, 1, 1]> (x, w)  n = BatchNormalization(c, gain, shift, shift, gain)  y = Relu(n) }"""
    weights = {"w": random(32, 32, 3, 3, dtype=H), "gain": 1 + abs(random(32, dtype=H)), "shift": random(32, dtype=H)}
    half = parse(text, **weights)
    full = parse(text.replace("float16", "float"), **{name: a.astype(np.float32) for name, a in weights.items()})
    x = random(1, 32, 16, 16, dtype=H)
    narrow, wide = tensmith.compile(half), tensmith.compile(full)
    assert_same(narrow(x), onnxruntime_outputs(full, {"x": x.astype(np.float32)})[0].astype(H), rtol=1e-3, atol=1e-3)
    assert np.array_equal(narrow._programs[0].weights, wide._programs[0].weights)


def test_widened_weights_are_not_held_in_memory(tmp_path):
    weights = {f"w{n}": np.full((1024, 1024), n, H) for n in range(8)}
    nodes = " ".join(f"x{n + 1} = MatMul(x{n}, w{n})" for n in range(8))
    onnx.save(parse(f"g (float16[n,1024] x0) => (float16[n,1024] x8) {{ {nodes} }}", **weights), tmp_path / "m.onnx")
    graph = import_graph(load_source(tmp_path / "m.onnx"))
    tracemalloc.start()
    wide = widened_graph(graph)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [node.operands[1].array[3, 5] for node in wide.nodes if node.op == "MatMul"] == list(range(8))
    assert peak < 3 * 4 << 20
