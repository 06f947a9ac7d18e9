import numpy as np
import pytest

from tensmith.graph.dtypes import FLOAT32
from tensmith.graph.nodes import Type, Value, constant
from tensmith.ops.build import apply
from tests.support import calls_made, check, needs_new_onnx, one_node, random, reference_outputs

Q, K, V = random(2, 4, 5, 8), random(2, 2, 7, 8), random(2, 2, 7, 3)
PAST = [random(2, 2, 3, 8), random(2, 2, 3, 3)]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("more", "outputs", "attributes"),
    [
        ([], 1, {"is_causal": 1}),
        ([(random(5, 6) > 0) & (np.arange(5) != 2)[:, None]], 1, {"scale": 0.3}),
        ([random(2, 1, 5, 10), *PAST], 3, {"is_causal": 1, "left_window_size": 2}),
        ([None, None, None, np.array([7, 3])], 1, {"is_causal": 1}),
        ([random(5, 10) > 0, *PAST], 4, {"softcap": 1.5, "qk_matmul_output_mode": 3}),
    ],
)
def test_attention_with_grouped_heads_masks_and_caches(more, outputs, attributes, dynamic):
    model, feeds = one_node(
        "Attention", [Q, K, V, *more], fed=7, dynamic=dynamic, outputs=outputs, opset=25, **attributes
    )
    check(model, feeds, oracle=reference_outputs)


@needs_new_onnx
def test_attention_splits_and_joins_heads():
    inputs = [random(2, 5, 32), random(2, 7, 16), random(2, 7, 6)]
    check(*one_node("Attention", inputs, fed=3, opset=23, q_num_heads=4, kv_num_heads=2), oracle=reference_outputs)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("shape", "attributes"), [((2, 3, 5, 20), {"rotary_embedding_dim": 18}), ((2, 5, 36), {"num_heads": 2})]
)
def test_rotary_embedding_turns_pairs_by_position(interleaved, shape, attributes):
    inputs = [random(*shape), random(10, 9), random(10, 9, seed=1), random(2, 5, dtype=np.uint8).astype(np.int64)]
    check(*one_node("RotaryEmbedding", inputs, fed=4, opset=23, interleaved=interleaved, **attributes))


def test_layer_norm_gives_its_statistics():
    check(*one_node("LayerNormalization", [random(2, 3, 11), random(3, 11), random(3, 11, seed=1)], outputs=3, axis=1))


def test_group_norm_had_one_scale_for_each_group_before_opset_21():
    x, scale, bias = random(2, 6, 5), random(3), random(3, seed=1)
    groups = x.reshape(2, 3, 10)
    standard = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    model, feeds = one_node("GroupNormalization", [x, scale, bias], opset=18, num_groups=3)
    check(model, feeds, oracle=lambda *_: [(standard * scale[:, None] + bias[:, None]).reshape(x.shape)])


def test_batch_norm_in_training_mode_updates_its_statistics():
    inputs = [random(2, 3, 5), *(1 + abs(random(3, seed=n)) for n in range(4))]
    check(*one_node("BatchNormalization", inputs, outputs=3, training_mode=1), oracle=reference_outputs)


def test_dropout_changes_nothing_outside_training():
    check(*one_node("Dropout", [random(3, 5), np.float32(0.5), np.array(False)], outputs=2))


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_cross_entropy_skips_the_ignored_label(reduction):
    inputs = [random(4, 5), np.array([4, -100, 0, 2]), abs(random(5))]
    check(*one_node("SoftmaxCrossEntropyLoss", inputs, fed=2, ignore_index=-100, reduction=reduction))


def test_an_instance_norm_takes_no_longer_to_make_deep_in_a_network():
    def calls(depth):
        x, gain = Value(Type(FLOAT32, (1, 3, 5, 5))), constant(random(3))
        for _ in range(depth):
            x = apply("Relu", x)
        return calls_made(apply, "InstanceNormalization", x, gain, gain)

    assert calls(4000) < 1.2 * calls(500)
