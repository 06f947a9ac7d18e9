"""Fused layers, norms, and the small and old operators."""

import numpy as np
import pytest

import tensmith
from tests.frontend.read.contributed.nodes import Fed, Nodes
from tests.support import assert_same, onnxruntime_outputs, parse, random

IMAGE, ROWS = Fed(random(2, 4, 7, 5), 0, 2), Fed(random(2, 3, 13), 0, 1)
GAIN, BIAS = random(13), random(13, seed=1)
PLAIN = {"domain": "", "shown": False}


def test_fused_convolutions_and_products():
    nodes, w, b = Nodes(), random(6, 2, 3, 3), random(6)
    nodes.add("FusedConv", IMAGE, w, b, Fed(random(2, 6, 7, 5)), group=2, pads=[1] * 4, activation="Relu")
    for activation, parameters in (("Clip", [-0.5, 1.0]), ("HardSigmoid", [0.3, 0.4]), ("LeakyRelu", [0.2])):
        nodes.add("FusedConv", IMAGE, w, group=2, strides=[2, 1], activation=activation, activation_params=parameters)
    a, both = Fed(random(13, 3), 1), {"activation_alpha": 0.3, "activation_beta": 0.7}
    for activation, more in (("Tanh", {}), ("HardSigmoid", both), ("ScaledTanh", both), ("ParametricSoftplus", both),
                             ("Selu", {"activation_alpha": 1.5, "activation_gamma": 2.0})):  # fmt: skip
        nodes.add("FusedGemm", a, random(6, 13), b, transA=1, transB=1, beta=0.5, activation=activation, **more)
    nodes.add("FusedMatMul", ROWS, Fed(random(2, 5, 13)), transB=1, alpha=0.25)
    nodes.add("FusedMatMul", Fed(random(13, 2, 3)), Fed(random(13, 2, 5)), transA=1, transBatchA=1, transBatchB=1)
    nodes.add("TransposeMatMul", ROWS, GAIN, transB=1)
    nodes.add("ConvTransposeWithDynamicPads", IMAGE, random(4, 6, 3, 3), np.int64([1, 0, 0, 1]), b, strides=[2, 2])
    nodes.check()


def test_activations_norms_and_gates():
    nodes, other = Nodes(opset=12), Fed(random(2, 3, 13, seed=1))
    for op in ("BiasGelu", "FastGelu"):
        nodes.add(op, ROWS, BIAS)
    nodes.add("QuickGelu", ROWS)
    nodes.add("SkipLayerNormalization", ROWS, other, GAIN, BIAS, GAIN, outputs=4, epsilon=0.1)
    nodes.add("SkipLayerNormalization", ROWS, Fed(random(3, 13)), GAIN)
    nodes.add("SkipSimplifiedLayerNormalization", ROWS, other, GAIN, BIAS, outputs=4, epsilon=0.1)
    nodes.add("LayerNormalization", ROWS, random(3, 13), outputs=3, axis=1, domain="")
    nodes.add("SimplifiedLayerNormalization", ROWS, GAIN, outputs=2, domain="")
    for activation in ("silu", "sigmoid"):
        nodes.add("GatedRMSNorm", Fed(random(2, 26)), GAIN, Fed(random(2, 26, seed=1)), activation=activation)
    nodes.add("GatedAdd", ROWS, other, Fed(random(2, 3, 1)))
    nodes.add("ScaledSiLU", ROWS, alpha=0.5)
    nodes.add("ScaledSiLU", ROWS, np.float32(3))
    nodes.add("LinearAttentionGate", ROWS, BIAS, GAIN, other, outputs=2)
    nodes.check()


def test_operators_that_only_the_gpu_runs_equal_what_they_were_fused_from():
    fused, plain, x = Nodes(), Nodes(), IMAGE.array
    last, gain, bias, skip, w = (
        Fed(x.transpose(0, 2, 3, 1), 0),
        random(4),
        random(4, seed=1),
        random(2, 4),
        random(6, 4, 3, 3),
    )

    def show(name, *perm):
        plain.add("Transpose", name, perm=perm, domain="")

    fused.add("GroupNorm", IMAGE, gain, bias, groups=2, activation=0, channels_last=0)
    plain.add("GroupNormalization", IMAGE, gain, bias, num_groups=2, domain="")
    fused.add("SkipGroupNorm", last, gain, bias, Fed(skip), gain, groups=2, activation=1, outputs=2)
    total = plain.name(Fed(x + (skip + gain)[:, :, None, None]))
    norm = plain.add("GroupNormalization", total, gain, bias, num_groups=2, **PLAIN)
    show(plain.add("QuickGelu", norm, alpha=1.0, shown=False), 0, 2, 3, 1)
    show(total, 0, 2, 3, 1)
    fused.add("NhwcConv", last, w.transpose(0, 2, 3, 1), random(6), strides=[2, 1])
    show(plain.add("Conv", IMAGE, w, random(6), strides=[2, 1], **PLAIN), 0, 2, 3, 1)
    fused.add("NhwcFusedConv", last, w, activation="Tanh")
    show(plain.add("FusedConv", IMAGE, w, activation="Tanh", shown=False), 0, 2, 3, 1)
    fused.add("BiasAdd", last, bias, last)
    plain.add("Add", Fed(last.array + bias), last, domain="")
    fused.add("BiasSplitGelu", last, bias)
    left, right = np.split(last.array + bias, 2, axis=3)
    plain.add("Mul", left, plain.add("Gelu", Fed(right), **PLAIN), domain="")
    fused.add("BiasSoftmax", last, bias, axis=3, is_inner_broadcast=0)
    plain.add("Softmax", Fed(last.array + bias), domain="")
    fused.add("GemmFastGelu", last, skip.T, bias[:2])
    plain.add("FastGelu", Fed(last.array @ skip.T), bias[:2])
    fused.add("FusedMatMulActivation", last, skip, transB=1, activation="Softmax", activation_axis=1)
    plain.add("Softmax", Fed(last.array @ skip.T), axis=1, domain="")
    fused.check(expected=onnxruntime_outputs(plain.model, plain.feeds))


def test_small_operators():
    nodes = Nodes()
    nodes.add("Inverse", Fed(np.float32([[[0, 2, 1], [1, 0, 3], [4, 1, 0]], random(3, 3)]), 0, 1, 2))
    for metric in ("sqeuclidean", "euclidean"):
        nodes.add("CDist", Fed(random(3, 13), 0), random(5, 13), metric=metric)
    nodes.add("Range", Fed(np.int32(2)), np.int32(7))
    nodes.add("Range", Fed(np.float32(2)), np.float32(-1), np.float32(-0.5))
    nodes.add("Trilu", ROWS, Fed(np.int64([1])), upper=0)
    nodes.add("GatherND", ROWS, Fed(np.int32([[1, 2], [0, -1]])))
    for mode in ("bilinear", "bicubic", "nearest"):
        nodes.add("GridSample", IMAGE, Fed(random(2, 3, 2, 2)), mode=mode, padding_mode="border")
    nodes.add("ExpandDims", ROWS, np.int32(-2))
    nodes.add("Pad", ROWS, np.int64([0, 1, 2, 0, 0, -1]), np.float32([3]))
    nodes.add("UnfoldTensor", IMAGE, dim=2, size=3, step=2)
    boxes = np.float32([[1, 0, 0, 9, 13], [0, 1, 3, 5, 3], [1, -7, -3, 3, 50], [0, 40, 40, 50, 50], [0, 7, 9, 1, 2]])
    nodes.add("MaxRoiPool", IMAGE, Fed(boxes, 0), pooled_shape=[3, 2], spatial_scale=0.5, domain="")
    nodes.check()


def test_operators_of_old_opsets():
    nodes = Nodes(opset=8)
    for op in ("Affine", "ScaledTanh", "ParametricSoftplus"):
        nodes.add(op, ROWS, alpha=0.5, beta=-2.0, domain="")
    nodes.add("Scale", ROWS, scale=3.0, domain="")
    nodes.add("ThresholdedRelu", ROWS, alpha=0.3, domain="")
    nodes.add("ImageScaler", IMAGE, scale=0.5, bias=[1.0, 2.0, 3.0, 4.0], domain="")
    nodes.add("Crop", IMAGE, border=[1, 2, 0, 1], domain="")
    nodes.add("Crop", IMAGE, border=[1, 2, 0, 0], scale=[2, 3], domain="")
    nodes.add("DynamicSlice", ROWS, Fed(np.int32([1])), Fed(np.int32([-2])), np.int32([2]), domain="")
    for across, variance in ((0, 1), (1, 1), (0, 0)):
        nodes.add("MeanVarianceNormalization", IMAGE, across_channels=across, normalize_variance=variance, domain="")
    nodes.check()


def test_an_old_operator_survives_the_conversion_of_its_opset():
    model = parse(
        "g (float[1, 2, 3, 3] x) => (float[1, 2, 3, 3] y) { s = Scale<scale = 2.0>(x)  y = Relu(s) }", opset=1
    )
    x = random(1, 2, 3, 3)
    assert_same(tensmith.compile(model, strict=True)(x), np.maximum(2 * x, 0))


def test_a_box_in_an_image_that_is_not_there_is_refused():
    nodes = Nodes()
    nodes.add("MaxRoiPool", IMAGE, Fed(np.float32([[2, 0, 0, np.nan, 1e30]])), pooled_shape=[1, 1], domain="")
    with pytest.raises(tensmith.InputError, match="index 2 is out of range"):
        tensmith.compile(nodes.model).run(nodes.feeds)


def test_experts():
    nodes, x, scores = Nodes(), Fed(random(1, 7, 16), 1), Fed(random(7, 3).round(), 0)
    first, second = (random(3, 12, 16) / 4, random(3, 12)), (random(3, 16, 12), random(3, 16))
    nodes.add("MoE", x, scores, *first, *second, activation_type="gelu")
    gating = {"swiglu_fusion": 1, "swiglu_limit": 0.8, "activation_alpha": 1.7, "activation_beta": 1.0}
    weights = first[0], None, random(3, 16, 6)
    nodes.add("MoE", x, scores, *weights, k=2, normalize_routing_weights=1, activation_type="swiglu", **gating)
    nodes.add("MoE", x, scores, *first, *second, k=2, activation_type="silu", use_sparse_mixer=1)
    nodes.check({name: a[..., :1, :] for name, a in nodes.feeds.items()})


def test_quantized_experts():
    nodes, x, scores = Nodes(), Fed(random(5, 32), 0), Fed(random(5, 2), 0)
    options = {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2, "normalize_routing_weights": 1}

    def codes(*shape):
        return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)

    for bits, blocks in ((4, (2,)), (8, ())):
        first, second = ((codes(2, n, 4 * bits), abs(random(2, n, *blocks)) / 2**bits, random(2, n)) for n in (64, 32))
        zeros = [codes(2, n, 1) if blocks else codes(2, n * bits // 8) for n in (64, 32)]
        inputs = x, scores, *first, *second, None, None, None, *zeros, None, None if blocks else Fed(abs(random(5, 2)))
        nodes.add("QMoE", *inputs, expert_weight_bits=bits, block_size=16 if blocks else None, **options)
    nodes.check(atol=1e-4)


def test_layers_with_a_state():
    nodes, q, k = Nodes(), Fed(random(2, 3, 8), 1), Fed(random(2, 3, 8, seed=1) / 3, 1)
    v, state, decay, beta = (
        Fed(random(2, 3, 12), 1),
        random(2, 4, 4, 3),
        Fed(-abs(random(2, 3, 4))),
        Fed(abs(random(2, 3, 4))),
    )
    nodes.add("LinearAttention", q, k, v, Fed(state), decay, beta, outputs=2, q_num_heads=2, kv_num_heads=4)
    nodes.add(
        "LinearAttention",
        q,
        Fed(k.array[..., :4]),
        v,
        outputs=2,
        q_num_heads=2,
        kv_num_heads=1,
        update_rule="linear",
        scale=2.0,
    )
    q, k, v = (Fed(x.array.reshape(2, 3, heads, -1)) for x, heads in ((q, 2), (k, 2), (v, 4)))
    gates = None, decay, beta, Fed(state.swapaxes(2, 3)), random(4), random(4, seed=1)
    nodes.add(
        "GatedDeltaNet", q, k, v, *gates, outputs=2, gate_activation="softplus", beta_activation="sigmoid", qk_l2_norm=1
    )
    packed = Fed(np.concatenate([x.array.reshape(2, 3, -1) for x in (q, k, v)], 2))
    nodes.add("GatedDeltaNet", packed, None, None, *gates, outputs=2, gate_activation="sigmoid")
    nodes.add(
        "CausalConvWithState",
        Fed(random(2, 5, 2), 2),
        random(5, 1, 4),
        random(5),
        Fed(random(2, 5, 3)),
        outputs=2,
        activation="silu",
    )
    nodes.add("CausalConvWithState", Fed(random(2, 7, 3, 2)), random(6, 1, 3), outputs=2, channels_last=1, dilation=2)
    nodes.check()


def test_a_window_of_states_holds_the_state_after_each_of_the_last_tokens():
    x, heads = random(1, 2, 4), {"q_num_heads": 1, "kv_num_heads": 1, "update_rule": "linear"}
    plain, nodes = Nodes(), Nodes()
    for tokens in (1, 2):
        plain.add("LinearAttention", *[Fed(x[:, :tokens])] * 3, outputs=2, **heads)
        plain.add("CausalConvWithState", Fed(x[:, :tokens]), random(4, 1, 3), outputs=2, channels_last=1)
    nodes.add("LinearAttention", *[Fed(x, 1)] * 3, outputs=2, state_window=3, **heads)
    nodes.add("CausalConvWithState", Fed(x, 1), random(4, 1, 3), outputs=2, channels_last=1, state_window=3)
    _, a1, _, b1, a, a2, b, b2 = onnxruntime_outputs(plain.model, plain.feeds)
    nodes.check(expected=[a, np.stack([0 * a1, a1, a2]), b, np.stack([0 * b1, b1, b2])])


def test_the_general_forms_that_a_device_takes_equal_the_kernels():
    nodes, x = Nodes(), Fed(random(1, 3, 4))
    nodes.add("MaxRoiPool", IMAGE, Fed(np.float32([[1, 0, 1, 4, 5], [0, 9, 9, 9, 9]])), pooled_shape=[2, 2], domain="")
    nodes.add("LinearAttention", x, x, x, None, x, outputs=2, q_num_heads=1, kv_num_heads=1, update_rule="gated")
    nodes.check()
    pytest.importorskip("triton")
    nodes.check(device="triton-interpreter")
