"""ONNX Runtime's integer operators, against ONNX Runtime. Weights have 7 bits, since it saturates on more."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxruntime import GraphOptimizationLevel, InferenceSession, SessionOptions, quantization

import tensmith
from tests.backends.cpu.harness import kinds
from tests.frontend.read.contributed.nodes import Fed, Nodes
from tests.support import onnxruntime_outputs, parse, random

f32, u8, i8 = np.float32, np.uint8, np.int8


def codes(*shape, dtype=u8, seed=0):
    info = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(info.min, info.max + 1, shape).astype(dtype)


def weights(*shape, dtype=i8):
    return codes(*shape, dtype=dtype) // 2


def scales(*shape):
    return f32(0.002) + np.abs(random(*shape)) / 500


def products_in(model):
    return sum(kind.startswith("Byte") and "copy" not in kind for kind in kinds(model))


def check_codes(nodes):
    """A result that lands on a half may round to either side."""
    model = tensmith.compile(nodes.model, strict=True)
    expected = onnxruntime_outputs(nodes.model, nodes.feeds)
    for (name, actual), right in zip(model.run(nodes.feeds).items(), expected, strict=True):
        assert (actual.dtype, actual.shape) == (right.dtype, right.shape), name
        gaps = np.abs(actual.astype(int) - right)
        assert gaps.max() <= 1 and gaps.mean() < 0.03 and len(np.unique(right)) > 2, name
    return model


@pytest.mark.parametrize("dtype", [u8, i8])
def test_the_qlinear_family(dtype):
    nodes, middle = Nodes(), 128 * (dtype is u8)
    image = nodes.name(Fed(codes(2, 5, 7, 9, dtype=dtype), 0))
    x, y = (image, f32(0.031), dtype(middle - 9)), (codes(7, 1, dtype=dtype), f32(0.017), dtype(middle + 30))
    out = f32(0.0413), dtype(middle + 3)
    for op in ("QLinearAdd", "QLinearMul"):
        nodes.add(op, *x, *y, *out)
    nodes.add("QLinearSigmoid", *x, f32(1 / 256), dtype(middle - 128))
    nodes.add("QLinearLeakyRelu", *x, *out, alpha=0.3)
    nodes.add("QLinearLeakyRelu", *x, f32(0.002), out[1])
    for opset, axis in [(13, 1), (11, 2), (13, -1)]:
        nodes.add("QLinearSoftmax", *x, f32(1 / 256), dtype(middle - 128), opset=opset, axis=axis)
    nodes.add("QLinearWhere", Fed(random(5, 1, 9, dtype=bool)), *x, *y, *out)
    nodes.add("QLinearConcat", *out, *x, image, *out, image, *y[1:], axis=-3)
    for channels_last in (0, 1):
        nodes.add("QLinearGlobalAveragePool", *x, f32(0.0051), out[1], channels_last=channels_last)
        window = {"kernel_shape": [3, 2], "strides": [2, 2], "channels_last": channels_last}
        nodes.add("QLinearAveragePool", *x, *out, pads=[1, 0, 1, 1], count_include_pad=channels_last, **window)
        nodes.add("QLinearAveragePool", *x, *out, ceil_mode=1, **window)
        nodes.add("QLinearAveragePool", *x, *out, auto_pad="SAME_LOWER", **window)
    nodes.add("NhwcMaxPool", image, kernel_shape=[2, 3], strides=[2, 1], pads=[1, 0, 0, 1], ceil_mode=1)
    nodes.add("NhwcMaxPool", image, kernel_shape=[2, 2], dilations=[2, 1], auto_pad="VALID")
    check_codes(nodes)


@pytest.mark.parametrize("dtype", [u8, i8])
def test_quantized_layers_run_on_integer_kernels(dtype):
    nodes, zero = Nodes(), dtype(101)
    x, out = (nodes.name(Fed(codes(2, 7, 9, 12, dtype=dtype), 0)), f32(0.02), zero), (f32(0.07), dtype(60))
    bias = codes(10, dtype=np.int16).astype(np.int32) // 8
    last = {"channels_last": 1, "pads": [1, 0, 1, 2]}
    nodes.add("QLinearConv", *x, weights(10, 12, 3, 3), scales(10), np.zeros(10, i8), *out, bias, **last)
    nodes.add("QLinearConv", *x, weights(10, 6, 3, 2), f32(0.003), i8(0), *out, group=2, dilations=[2, 1], **last)
    nodes.add("QLinearConv", *x, weights(10, 7, 2, 2), f32(0.003), i8(0), *out, auto_pad="SAME_UPPER", strides=[2, 3])
    a = nodes.name(Fed(codes(37, 37, dtype=dtype))), f32(0.02), zero
    nodes.add("QGemm", *a, weights(10, 37), scales(10), np.zeros(10, i8), bias, *out, transB=1, alpha=0.7)
    nodes.add("QGemm", *a, weights(37, 10), f32(0.003), i8(2), None, *out, transA=1)
    assert products_in(check_codes(nodes)) == 5


def test_products_with_float_results():
    nodes = Nodes()
    x, a, bias = nodes.name(Fed(random(2, 5, 67), 0, 1)), nodes.name(Fed(codes(5, 67), 0)), random(19)
    nodes.add("DynamicQuantizeMatMul", x, weights(67, 19), scales(19))
    nodes.add("DynamicQuantizeMatMul", x, codes(67, 19), scales(19), codes(19), bias)
    nodes.add("DynamicQuantizeMatMul", Fed(random(67)), codes(67, 19), scales(1), codes(1), bias)
    nodes.add("MatMulIntegerToFloat", a, weights(67, 19), Fed(scales(1)), scales(19), Fed(codes(1)), None, bias)
    nodes.add("MatMulIntegerToFloat", a, codes(67, 19), scales(5, 1), f32(0.01), None, u8(77))
    nodes.add("QGemm", a, f32(0.02), u8(3), codes(67, 19), scales(19), codes(19), np.arange(5, dtype=np.int32)[:, None])
    nodes.add("MatMulIntegerToFloat", a, Fed(codes(2, 67, 19)), f32(0.02), scales(2, 1, 19), u8(9), codes(2, 1, 19))
    assert products_in(nodes.check()) == 6


def test_what_onnx_runtime_does_not_run():
    nodes, x, shorts = Nodes(), codes(3, 4, 5), [codes(3, 37, dtype=np.int16), codes(37, 5, dtype=np.uint16)]
    nodes.add("QLinearReduceMean", Fed(x), f32(0.5), u8(7), f32(0.37), u8(1), axes=[0, -1], keepdims=0)
    nodes.add("MulInteger", Fed(x), u8(200), x[0], None)
    nodes.add("ReduceSumInteger", Fed(x), axes=[1], keepdims=1)
    expected = [(((x - 7.0) * 0.5).mean((0, 2)) / 0.37).round().astype(u8) + 1, (x.astype(np.int32) - 200) * x[0]]
    nodes.add("QLinearAdd", Fed(x.view(i8)), f32(1), None, i8(9), f32(2), None, f32(1))
    expected += [x.sum(1, np.uint32, keepdims=True), (x.view(i8).astype(int) + 18).clip(max=127).astype(i8)]
    for left, right, result in [
        (np.int16, np.int16, np.int32),
        (np.int16, np.uint16, np.int32),
        (np.uint16,) * 2 + (np.uint32,),
    ]:
        a, b = shorts[0].view(left), shorts[1].view(right)
        nodes.add("MatMulInteger16", Fed(a, 0), b)
        expected.append((a.astype(int) @ b).astype(result))
    assert products_in(nodes.check(expected=expected)) == 12


def test_a_product_with_half_scales_sums_beyond_their_range():
    nodes, a, b, scale = Nodes(), codes(3, 67), codes(67, 19), np.float16(2**-7)
    nodes.add("MatMulIntegerToFloat", Fed(a), b, Fed(scale), np.full(19, scale), None, None, np.ones(19, np.float16))
    nodes.check(expected=[(a.astype(float) @ b / 2**14 + 1).astype(np.float16)], rtol=1e-3)


def test_sixteen_and_four_bits():
    nodes = Nodes(opset=17)
    x = nodes.name(Fed(random(3, 5, 7) * 4, 0))
    for dtype, step in [(np.int16, 1e-4), (np.uint16, 3e-4), (ml_dtypes.int4, 0.6), (ml_dtypes.uint4, 0.6), (i8, 0.02)]:
        for scale, zero in [(f32(step), np.array(3, dtype)), (scales(7) * f32(300 * step), np.arange(7).astype(dtype))]:
            rounded = nodes.add("QuantizeLinear", x, scale, zero, axis=-1, shown=np.dtype(dtype).kind in "iu")
            nodes.add("DequantizeLinear", rounded, scale, zero, axis=-1)
    nodes.add("DequantizeLinear", Fed(codes(4, 5, dtype=np.int32)), scales(5))
    nodes.add(
        "DequantizeLinear", (codes(4, 5) % 16).astype(ml_dtypes.uint4), scales(4), np.ones(4, ml_dtypes.uint4), axis=0
    )
    nodes.check()


def test_attention_and_embedding():
    nodes = Nodes()
    x, bias, mask = nodes.name(Fed(codes(2, 5, 24), 0, 1)), random(72), np.array([[1] * 5, [1, 1, 1, 0, 0]], np.int32)
    scale, past = f32(0.01), Fed(random(2, 2, 3, 4, 8), 3)
    nodes.add("QAttention", x, weights(24, 72), bias, scale, scales(72), Fed(mask), u8(120), num_heads=3, scale=0.2)
    given = x, codes(24, 72), bias, scale, f32(0.002)
    nodes.add("QAttention", *given, Fed(mask.sum(1, np.int32)), u8(9), u8(131), num_heads=2, mask_filter_value=-3.0)
    nodes.add("QAttention", *given, None, u8(128), u8(131), past, num_heads=3, unidirectional=1, outputs=2)
    ids, segments = Fed(codes(2, 5).astype(np.int32) % 11, 0, 1), Fed(1 - mask, 0, 1)
    for dtype, full in [(u8, True), (i8, False)]:
        tables = [
            codes(*shape, dtype=dtype, seed=n) for n, shape in enumerate([(11, 19), (6, 19), (2, 19), (19,), (19,)])
        ]
        parts = [tables, list(scales(5) * 5), list(codes(5, dtype=dtype))]
        for part in parts if not full else ():
            part[2] = None
        optional = (segments, Fed(mask, 0, 1)) if full else (None, None)
        inputs = ids, optional[0], *parts[0], optional[1], *parts[1], *parts[2]
        nodes.add("QEmbedLayerNormalization", *inputs, epsilon=1e-3, outputs=2)
    assert products_in(nodes.check(atol=1e-4)) == 3


def test_a_quantized_lstm_is_as_accurate_as_in_onnx_runtime():
    quantized, exact, x = Nodes(), Nodes(), random(7, 3, 37)
    options = [
        ({"direction": "bidirectional"}, i8, (2,), False),
        (
            {
                "direction": "reverse",
                "clip": 1.5,
                "activations": ["HardSigmoid", "Tanh", "Softsign"],
                "activation_alpha": [0.3],
                "activation_beta": [0.4],
            },
            i8,
            (1, 44),
            True,
        ),
        ({"input_forget": 1}, u8, (1,), True),
    ]
    for attrs, dtype, shape, full in options:
        ways, zero = shape[0], np.full(shape, 70 * (dtype is u8), dtype)
        w, r, scale = weights(ways, 37, 44, dtype=dtype), weights(ways, 11, 44, dtype=dtype), scales(*shape)
        state, lengths = random(ways, 3, 11), Fed(np.array([7, 2, 5], np.int32))
        optional = [random(ways, 88), lengths, state, -state, random(ways, 33)] if full else [None] * 5
        attrs |= {"hidden_size": 11, "outputs": 3}
        quantized.add("DynamicQuantizeLSTM", Fed(x, 0), w, r, *optional, scale, zero, scale, zero, **attrs)
        floats = (((m - f32(zero.flat[0])) * scale.reshape(ways, 1, -1)).swapaxes(1, 2) for m in (w, r))
        exact.add("LSTM", Fed(x, 0), *floats, *optional, domain="", **attrs)
    model = tensmith.compile(quantized.model, strict=True)
    assert products_in(model) == 4
    theirs, right = (onnxruntime_outputs(nodes.model, nodes.feeds) for nodes in (quantized, exact))
    for ours, other, truth in zip(model.run(quantized.feeds).values(), theirs, right, strict=True):
        assert np.linalg.norm(ours - truth) < min(1.25 * np.linalg.norm(other - truth), 0.02 * np.linalg.norm(truth))


@pytest.mark.parametrize(
    ("op", "inputs", "words"),
    [
        ("QLinearSigmoid", [codes(3), scales(3), None, f32(1)], "scales or zero points"),
        ("QLinearAdd", [random(3), f32(1), None, codes(3), f32(1), None, f32(1)], "8-bit integers"),
        ("DynamicQuantizeMatMul", [random(3, 8), codes(9, 4), f32(1)], "inner sizes"),
        ("DynamicQuantizeMatMul", [random(3, 8), codes(8, 4), scales(5)], "broadcast"),
        ("QEmbedLayerNormalization", [codes(1, 2), None, codes(3, 3)], "must be 18"),
    ],
)
def test_bad_nodes_are_named(op, inputs, words):
    nodes = Nodes()
    nodes.add(op, Fed(inputs[0]), *inputs[1:])
    with pytest.raises(tensmith.ModelError, match=f"{op}0.*{words}"):
        tensmith.compile(nodes.model)


RESIDUAL = """g (float[2,16,12,12] x) => (float[2,10] y) {
    a = Conv<pads=[1,1,1,1]>(x, w1, b)  r = Relu(a)  p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
    c = Conv<pads=[1,1,1,1]>(p, w2)  s = Add(c, p)  l = LeakyRelu(s)  j = Concat<axis=1>(l, p)  d = Conv(j, w3)
    m = GlobalAveragePool(d)  f = Flatten(m)  y = Gemm(f, head) }"""


@pytest.mark.parametrize(
    ("form", "activations", "level"), [("QOperator", "QUInt8", "ALL"), ("QDQ", "QInt8", "EXTENDED")]
)
def test_what_the_quantizer_and_the_optimizer_write(tmp_path, form, activations, level):
    shapes = {"w1": (16, 16, 3, 3), "w2": (16, 16, 3, 3), "w3": (24, 32, 1, 1), "b": (16,), "head": (24, 10)}
    source = parse(RESIDUAL, **{name: random(*shape, seed=ord(name[-1])) / 9 for name, shape in shapes.items()})
    samples, feeds = iter([{"x": random(2, 16, 12, 12, seed=n)} for n in range(3)]), {"x": random(2, 16, 12, 12)}
    reader = type("Reader", (), {"get_next": lambda self: next(samples, None)})()
    (truth,), options = onnxruntime_outputs(source, feeds), SessionOptions()
    chosen = {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType[activations]}
    quantization.quantize_static(source, tmp_path / "q.onnx", reader, per_channel=True, reduce_range=True, **chosen)
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "saved.onnx"), 4
    options.graph_optimization_level = getattr(GraphOptimizationLevel, f"ORT_ENABLE_{level}")
    (theirs,) = InferenceSession(tmp_path / "q.onnx", options).run(None, feeds)
    assert any(node.domain for node in onnx.load(tmp_path / "saved.onnx").graph.node)
    for name in ("q.onnx", "saved.onnx"):
        model = tensmith.compile(tmp_path / name, strict=True)
        assert products_in(model) == 4
        assert np.linalg.norm(model.run(feeds)["y"] - truth) < 1.25 * np.linalg.norm(theirs - truth)
