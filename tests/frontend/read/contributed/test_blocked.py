"""Files that ONNX Runtime saved at its full level, with their channels in blocks."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest

import tensmith
from tensmith.frontend.read.contributed.block_size import BLOCKED, block_size
from tensmith.frontend.read.model import import_graph
from tensmith.frontend.source import Source
from tests.frontend.read.contributed.nodes import Fed, Nodes
from tests.support import assert_same, onnxruntime_outputs, parse, random

NETWORK = """
net (float[n, 3, h, 10] x) => (float[n, 20, ?, ?] y, float[n, ?, ?, 48] z) <float[4] twice = {1, 1, 2, 2}> {
    a = Conv<pads = [1, 1, 1, 1]>(x, first, bias)
    b = Relu(a)
    c = Conv<group = 32, pads = [1, 1, 1, 1]>(b, depthwise)
    d = Add(c, b)
    mean = GlobalAveragePool(d)
    e = Conv(mean, square)
    gate = Sigmoid(e)
    f = Mul(d, gate)
    g = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(f)
    h = Conv(g, narrow)
    i = Concat<axis = 1>(g, h)
    j = Tanh(i)
    k = Resize<mode = "nearest", coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(j, , twice)
    l = AveragePool<kernel_shape = [3, 3]>(k)
    z = Transpose<perm = [0, 2, 3, 1]>(l)
    m = Conv(l, last)
    n = Softmax<axis = 1>(m)
    y = Conv(n, odd)
}"""
SHAPES = {"first": (32, 3, 3, 3), "bias": (32,), "depthwise": (32, 1, 3, 3), "square": (32, 32, 1, 1)}
SHAPES |= {"narrow": (16, 32, 1, 1), "last": (20, 48, 3, 1), "odd": (20, 20, 1, 1)}


def test_a_saved_network_is_read_as_the_plain_one(tmp_path):
    plain, feeds = parse(NETWORK, **{name: random(*s) / 4 for name, s in SHAPES.items()}), {"x": random(2, 3, 12, 10)}
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "saved.onnx"), 4
    onnxruntime.InferenceSession(plain.SerializeToString(), options)
    saved = onnx.load(tmp_path / "saved.onnx")
    if not any(node.domain == BLOCKED for node in saved.graph.node):
        pytest.skip("ONNX Runtime has no blocked layout on this processor")
    ours = tensmith.compile(saved, strict=True).run(feeds)
    for actual, expected in zip(ours.values(), onnxruntime_outputs(plain, feeds), strict=True):
        assert_same(actual, expected)
    assert max(node.outputs[0].rank for node in import_graph(Source(saved)).nodes) == 4  # Nothing is reordered.
    small = tensmith.quantize(saved, "weights", inputs=feeds, seconds=0).model
    assert not any(node.domain for node in small.graph.node)
    assert_same(onnxruntime_outputs(small, feeds)[1], ours["z"], rtol=0, atol=0.1)


def in_blocks(filters, block):
    _, inputs, height, width = filters.shape
    return (
        filters.reshape(-1, block, inputs // block, block, height, width)
        .transpose(0, 2, 4, 5, 3, 1)
        .reshape(filters.shape)
    )


def layer(filters, block, channels=None):
    nodes, hidden = Nodes(), {"domain": BLOCKED, "shown": False}
    x = nodes.add("ReorderInput", Fed(random(1, filters.shape[1], 2, 3)), **hidden)
    y = nodes.add("Conv", x, in_blocks(filters, block), **hidden)
    nodes.add("ReorderOutput", y, channels=channels or len(filters), domain=BLOCKED)
    return nodes, y


@pytest.fixture
def blocks_of_eight_here(monkeypatch):
    monkeypatch.setattr(f"{block_size.__module__}.host_architecture", lambda: "x86_64")
    monkeypatch.setattr(f"{block_size.__module__}.host_features", frozenset)


def test_the_block_size_shows_in_trained_filters(blocks_of_eight_here):
    filters = random(512, 64, 1, 1) * np.exp(random(512, 1, 1, 1)) * np.exp(random(1, 64, 1, 1) / 4)
    with warnings.catch_warnings(action="error"):
        assert block_size(Source(layer(filters, 8)[0].model)) == 8
    with pytest.warns(UserWarning, match="as its filters suggest"):
        assert block_size(Source(layer(filters, 16)[0].model)) == 16


def test_the_block_size_shows_in_the_padding_and_other_nodes_see_the_blocks():
    filters = random(32, 16, 1, 1)
    nodes, blocked = layer(filters, 16, channels=20)
    nodes.add("Identity", blocked, domain="")
    y = np.einsum("oi,nihw->nohw", filters[:, :, 0, 0], nodes.feeds["x0"])
    with warnings.catch_warnings(action="error"):
        nodes.check(expected=[y[:, :20], y.reshape(1, 2, 16, 2, 3).transpose(0, 1, 3, 4, 2).reshape(y.shape)])


@pytest.mark.parametrize("block", [8, 16])
def test_a_block_size_that_does_not_show_is_warned_of(block, blocks_of_eight_here):
    untrained = random(512, 64, 1, 1)
    for filters in (untrained, untrained / np.linalg.norm(untrained, axis=1, keepdims=True)):
        with pytest.warns(UserWarning, match="as on this machine.*ORT_ENABLE_EXTENDED"):
            assert block_size(Source(layer(filters, block)[0].model)) == 8
