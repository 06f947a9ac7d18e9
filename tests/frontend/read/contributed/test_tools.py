"""What is said of nodes that cannot be read, and what the tools do with those that can."""

import numpy as np
import pytest

import tensmith
from tensmith.frontend.read.model import import_graph
from tensmith.frontend.source import Source
from tests.frontend.read.contributed.nodes import Fed, Nodes
from tests.support import assert_same, onnxruntime_outputs, random

X, GAIN = Fed(random(2, 3, 8), 0, 1), random(8)


def test_unknown_operators_are_named_with_their_tools():
    nodes = Nodes()
    for op, domain in (("BeamSearch", "com.microsoft"), ("PagedAttention", "com.microsoft"), ("Mine", "my.own")):
        nodes.add(op, X, domain=domain)
    model = nodes.model
    model.producer_name = "a\nlab"
    with pytest.raises(tensmith.UnsupportedError) as raised:
        tensmith.compile(model)
    for part in ('"com.microsoft.BeamSearch" (1 node)', "convert_generation", "-e cpu", '"my.own.Mine"', r'"a\nlab"'):
        assert part in str(raised.value)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("QuickGelu", [X], {"beta": 1.0}, 'lacks the attribute "beta" of "com.microsoft.QuickGelu", probably written'),
        ("QuickGelu", [X], {"alpha": "big"}, '"alpha" must be of type FLOAT, not STRING'),
        ("QuickGelu", [X, X], {}, "inputs is 2, but must be at most 1"),
        ("SkipLayerNormalization", [X, X], {}, "input 'gamma' is missing"),
        ("SkipLayerNormalization", [X, None, GAIN], {}, "input 'skip' is missing"),
        ("MultiHeadAttention", [X, X, X], {}, "attribute 'num_heads' is missing"),
        ("MultiHeadAttention", [X, X, X], {"num_heads": 0}, "at least one head"),
        ("MultiHeadAttention", [X, X, X, random(5)], {"num_heads": 2}, "one size each"),
        (
            "MultiHeadAttention",
            [X, X, X, None, None, None, random(2, 2, 9, 4), random(2, 2, 4, 4), np.int32([5])],
            {"num_heads": 2},
            "numbers of keys and of values",
        ),
        (
            "LinearAttention",
            [random(1, 3, 4), *[random(1, 2, 4)] * 2],
            {"q_num_heads": 1, "kv_num_heads": 1, "update_rule": "linear"},
            "numbers of tokens",
        ),
        ("FusedConv", [X, random(2, 3, 1)], {"tiles": 2}, 'attribute "tiles" of "com.microsoft.FusedConv"'),
        ("FusedGemm", [random(2, 2)] * 2, {"activation": "Add"}, 'lacks its activation "Add"'),
    ],
)
def test_a_wrong_node_gets_a_clear_error(op, inputs, attributes, message):
    nodes = Nodes()
    nodes.add(op, *inputs, **attributes)
    with pytest.raises(tensmith.TensmithError, match=f"node .*{message}"):
        import_graph(Source(nodes.model))


def test_an_input_of_unknown_rank_falls_back_or_is_explained():
    nodes = Nodes()
    x = nodes.name(X)
    nodes.graph.input[0].type.tensor_type.ClearField("shape")
    y = nodes.add("SkipLayerNormalization", nodes.add("BiasGelu", x, GAIN), x, GAIN)
    nodes.add("FusedMatMul", y, random(8, 2), alpha=2.0)
    ours = tensmith.compile(nodes.model).run(nodes.feeds)
    for actual, expected in zip(ours.values(), onnxruntime_outputs(nodes.model, nodes.feeds), strict=True):
        assert_same(actual, expected)
    nodes.add("MultiHeadAttention", x, x, x, num_heads=2)
    with pytest.raises(tensmith.UnsupportedError, match='rank of its input "x0", which is unknown; declare a shape'):
        tensmith.compile(nodes.model)


def encoder(dtype=np.float32):
    nodes, plain = Nodes(opset=14), {"domain": "", "shown": False}
    x, gain = nodes.name(Fed(X.array.astype(dtype), 0, 1)), GAIN.astype(dtype)
    y = nodes.add("Attention", x, random(8, 24, dtype=dtype), random(24, dtype=dtype), num_heads=2, shown=False)
    y = nodes.add("SkipLayerNormalization", y, x, gain, shown=False)
    y = nodes.add("Mul", nodes.add("MatMul", y, random(8, 8, dtype=dtype), **plain), gain, **plain)
    nodes.add("LayerNormalization", nodes.add("BiasGelu", y, gain, shown=False), gain, domain="")
    return nodes


def test_optimize_keeps_fused_nodes_and_rewrites_between_them():
    nodes = encoder()
    model = tensmith.optimize(nodes.model, inputs=nodes.feeds, seconds=0, hostile=False).model
    ops = ["Attention", "SkipLayerNormalization", "MatMul", "BiasGelu", "LayerNormalization"]
    assert [node.op_type for node in model.graph.node] == ops
    assert_same(*(onnxruntime_outputs(m, nodes.feeds)[0] for m in (model, nodes.model)))


def test_fused_nodes_in_16_bits():
    full = encoder()
    expected = onnxruntime_outputs(full.model, full.feeds)[0].astype(np.float16)
    encoder(np.float16).check(expected=[expected], rtol=1e-2, atol=1e-2)


def test_the_layers_inside_fused_nodes_are_compressed():
    nodes = Nodes(opset=12)
    ids, norm = Fed(random(2, 5, dtype=np.uint8).astype(np.int32), 0, 1), (random(64), random(64, seed=1))
    x = nodes.add(
        "EmbedLayerNormalization", ids, None, random(99, 64), random(9, 64), None, *norm, outputs=2, shown=False
    )
    y = nodes.add("Attention", x, random(64, 192) / 8, random(192), num_heads=2, shown=False)
    nodes.add(
        "LayerNormalization", nodes.add("FusedMatMul", y, random(64, 64), transB=1, shown=False), *norm, domain=""
    )
    (expected,), options = onnxruntime_outputs(nodes.model, nodes.feeds), {"inputs": nodes.feeds, "seconds": 0}
    small = tensmith.quantize(nodes.model, "weights", **options).model
    assert small.ByteSize() < nodes.model.ByteSize() / 2
    assert_same(onnxruntime_outputs(small, nodes.feeds)[0], expected, rtol=0, atol=0.2)
