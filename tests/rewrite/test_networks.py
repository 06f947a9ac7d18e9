"""Parts of real networks, from both PyTorch exporters, reach the same operators and keep their answers."""

import math
import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import tensmith
from benchmarks.blocks import block_and_feeds
from tensmith.frontend.read.model import import_graph
from tensmith.frontend.source import load_source
from tensmith.rewrite.search import superoptimize
from tensmith.rewrite.settings import Settings
from tests.support import assert_same, check, onnxruntime_outputs, parse, random


def rewritten(model, target="kernels", **options):
    return superoptimize(import_graph(load_source(model)), Settings(**options), target=target, typical={})


def operators(graph):
    return Counter(node.op for node in graph.nodes)


def heads(x, count):
    return x.unflatten(2, (count, -1)).transpose(1, 2)


class Decoder(nn.Module):
    """RMSNorm, grouped heads over past keys with a boolean mask, causal attention, and GroupNorm with GELU."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(24))
        self.q, self.k, self.v = nn.Linear(24, 24), nn.Linear(24, 12), nn.Linear(24, 12)
        self.norm = nn.GroupNorm(2, 4)

    def forward(self, x, past, mask):
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.gain
        k, v = (torch.cat([past, heads(layer(x), 2)], 2) for layer in (self.k, self.v))
        k, v = (z[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for z in (k, v))
        y = functional.scaled_dot_product_attention(heads(self.q(x), 4), k, v, mask[:, None, None])
        y = functional.scaled_dot_product_attention(y, y, y, is_causal=True)
        return functional.gelu(self.norm(y), approximate="tanh")


@pytest.mark.parametrize("dynamo", [False, True])
def test_both_exporters_reach_the_same_fused_operators(dynamo, tmp_path):
    torch.manual_seed(0)
    feeds = {"x": random(2, 5, 24), "past": random(2, 2, 3, 6), "mask": random(2, 8) > -0.5}
    axes = {"x": {0: "batch", 1: "new"}, "past": {0: "batch", 2: "old"}, "mask": {0: "batch", 1: "all"}}
    free = {name: dict.fromkeys(own, torch.export.Dim.DYNAMIC) for name, own in axes.items()}
    settings = {"dynamic_shapes": free, "verbose": False} if dynamo else {"dynamic_axes": axes, "opset_version": 17}
    with warnings.catch_warnings(action="ignore"):
        arguments = tuple(map(torch.from_numpy, feeds.values()))
        torch.onnx.export(
            Decoder().eval(), arguments, tmp_path / "m.onnx", input_names=[*feeds], dynamo=dynamo, **settings
        )
    model = onnx.load(tmp_path / "m.onnx")
    graph = rewritten(model).graph
    found = operators(graph)
    assert [found[op] for op in ("FusedAttention", "RMSNormalization", "GroupNormalization", "Gelu")] == [2, 1, 1, 1]
    assert not found.keys() & {"Softmax", "ReduceMean", "InstanceNormalization", "Tanh", "IsNaN"}
    assert next(node for node in graph.nodes if node.op == "FusedAttention").inputs[1].shape[1] == 2
    check(model, feeds, {"x": random(1, 1, 24), "past": random(1, 2, 8, 6), "mask": random(1, 9) > -9}, atol=1e-4)


def classifier():
    """One encoder layer of which only the first token is read."""
    text = """
    g (float[batch, length, 64] x, float[batch, 1, 1, length] mask) => (float[batch, 64] y) {
        q0 = MatMul(x, wq)  q1 = Add(q0, bq)  q2 = Reshape(q1, cut)  q = Transpose<perm = [0, 2, 1, 3]>(q2)
        k0 = MatMul(x, wk)  k1 = Add(k0, bk)  k2 = Reshape(k1, cut)  k = Transpose<perm = [0, 2, 3, 1]>(k2)
        v0 = MatMul(x, wv)  v1 = Add(v0, bv)  v2 = Reshape(v1, cut)  v = Transpose<perm = [0, 2, 1, 3]>(v2)
        s0 = MatMul(q, k)  s1 = Div(s0, root)  s = Add(s1, mask)
        p0 = Softmax(s)  nan = IsNaN(p0)  p = Where(nan, zero, p0)
        a0 = MatMul(p, v)  a1 = Transpose<perm = [0, 2, 1, 3]>(a0)  a = Reshape(a1, joined)
        r = Add(a, x)  h = LayerNormalization(r, gain, shift)
        f0 = MatMul(h, up)  f1 = Relu(f0)  f = MatMul(f1, down)  out = Add(f, h)
        y = Gather<axis = 1>(out, first)
    }"""
    shapes = {"wq": (64, 64), "wk": (64, 64), "wv": (64, 64), "up": (64, 96), "down": (96, 64)}
    shapes |= dict.fromkeys(["bq", "bk", "bv", "gain", "shift"], (64,))
    weights = {name: random(*shape, seed=seed) / 8 for seed, (name, shape) in enumerate(shapes.items())}
    numbers = {"root": np.float32(math.sqrt(32)), "zero": np.float32(0), "first": 0}
    return parse(text, cut=[0, 0, 2, 32], joined=[0, 0, 64], **numbers, **weights)


@pytest.mark.parametrize("target", ["kernels", "onnx"])
def test_a_classifier_multiplies_only_its_first_token(target):
    graph = rewritten(classifier(), target).graph
    rows = {node.outputs[0].shape[-2] for node in graph.nodes if node.op == "MatMul"}
    assert rows <= {1, graph.inputs[0].shape[0]}


def test_a_classifier_keeps_its_answers_even_for_a_fully_masked_row():
    mask = np.where(random(3, 1, 1, 7) > -0.5, 0, -np.inf).astype(np.float32)
    mask[1] = -np.inf
    check(classifier(), {"x": random(3, 7, 64), "mask": mask}, {"x": random(1, 1, 64), "mask": mask[:1, ..., :1]})


def lookups(rows, opset):
    steps = "".join(f"c{i} = Gather<axis = 1>(ids, i{i})  e{i} = Gather(t{i}, c{i})\n" for i in range(len(rows)))
    parts = ", ".join(f"e{i}" for i in range(len(rows)))
    text = f"g (int64[batch, {len(rows)}] ids) => (float[batch, n] y) {{ {steps} y = Concat<axis = 1>({parts}) }}"
    tables = {f"t{i}": random(count, 5, seed=i) for i, count in enumerate(rows)}
    return parse(text, opset=opset, **tables, **{f"i{i}": i for i in range(len(rows))})


@pytest.mark.parametrize(("rows", "opset"), [((3, 9, 5, 7, 2, 4, 6, 8), 17), ((6,) * 8, 17), ((6,) * 8, 10)])
def test_merged_lookups_keep_each_tables_bounds_and_negative_indices(rows, opset):
    model, limits = lookups(rows, opset), np.array(rows)
    assert operators(rewritten(model).graph) == {"StackedGather": 1, "Reshape": 1}
    result = tensmith.optimize(model, inputs={"ids": np.zeros((2, 8), np.int64)}, seconds=0)
    assert "merge_lookups" in result.report.fired
    feeds = {"ids": np.stack([limits - 1, -limits, 0 * limits, 0 * limits - 1])}
    compiled = check(model, feeds)
    assert_same(onnxruntime_outputs(result.model, feeds)[0], onnxruntime_outputs(model, feeds)[0])
    assert onnxruntime_outputs(result.model, {"ids": feeds["ids"][:0]})[0].shape == (0, 40)
    for column, index in ((0, rows[0]), (2, -rows[2] - 1), (5, 2**62), (7, -(2**63))):
        ids = feeds["ids"].copy()
        ids[1, column] = index
        with pytest.raises(tensmith.TensmithError, match=f'e{column}": index {index} .* size {rows[column]}'):
            compiled.run({"ids": ids})
        with pytest.raises(Exception, match=r"out of data bounds|Out of range"):
            onnxruntime_outputs(result.model, {"ids": ids})


@pytest.mark.parametrize("name", ["lora", "segformer_head", "yolo_neck", "resnet_v1_boundary"])
def test_search_finds_a_cheaper_program_than_greed(name):
    model, feeds = block_and_feeds(name)
    assert rewritten(model).cost_after < 0.9 * rewritten(model, uphill=False).cost_after
    check(model, feeds, atol=1e-4)
