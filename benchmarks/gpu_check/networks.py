"""ResNet-50, a BERT-base encoder and a decoder with seeded weights, written out so that they need no other package."""

import io
import warnings

import numpy as np
import onnx
import torch
from torch import nn

from benchmarks.gpu_check.kernels import normal, whole


def _conv_norm(before, after, size, stride=1, gain=1.0):
    conv, norm = nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after)
    nn.init.kaiming_normal_(conv.weight)
    nn.init.uniform_(norm.weight, 0.8 * gain, 1.2 * gain)
    nn.init.normal_(norm.bias, std=0.05)
    return nn.Sequential(conv, norm)


class _Bottleneck(nn.Module):
    def __init__(self, channels, width, stride):
        super().__init__()
        self.a, self.b = _conv_norm(channels, width, 1), _conv_norm(width, width, 3, stride)
        self.c = _conv_norm(width, 4 * width, 1, gain=0.25)  # Weak, as training leaves it.
        self.shortcut = nn.Identity() if channels == 4 * width else _conv_norm(channels, 4 * width, 1, stride, 0.8)

    def forward(self, x):
        return (self.c(self.b(self.a(x).relu_()).relu_()) + self.shortcut(x)).relu_()


def resnet50(batch, small=False):
    layers, channels = [_conv_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 1),) if small else ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(_Bottleneck(channels, width, 2 if width > 64 and block == 0 else 1))
            channels = 4 * width
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))
    return network, {"image": torch.randn(batch, 3, *(16, 16) if small else (224, 224))}


class _EncoderLayer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.dense = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x, bias):
        q, k, v = (each(x).unflatten(2, (-1, 64)).transpose(1, 2) for each in (self.q, self.k, self.v))
        attended = nn.functional.scaled_dot_product_attention(q, k, v, bias)
        x = self.first(x + self.out(attended.transpose(1, 2).flatten(2)))
        return self.second(x + self.dense(x))


class _Encoder(nn.Module):
    def __init__(self, words, length, width, layers):
        super().__init__()
        self.words, self.norm = nn.Embedding(words, width), nn.LayerNorm(width)
        self.positions = nn.Parameter(torch.randn(length, width))
        self.layers = nn.ModuleList(_EncoderLayer(width) for _ in range(layers))

    def forward(self, ids, mask):
        x = self.norm(self.words(ids) + self.positions)
        bias = ((mask[:, None, None] - 1) * 10_000).to(x.dtype)
        for layer in self.layers:
            x = layer(x, bias)
        return x


def bert(batch, small=False):
    words, length, width, layers = (100, 19, 128, 1) if small else (30_522, 128, 768, 12)
    mask = (torch.arange(length) < length - 5).long().repeat(batch, 1)
    return _Encoder(words, length, width, layers), {"ids": torch.randint(words, (batch, length)), "mask": mask}


NETWORKS = {"resnet50": resnet50, "bert": bert}


def build(name, batch, small=False):
    """The module, its inputs, and the same as an ONNX file with a symbolic batch."""
    torch.manual_seed(0)
    network, feeds = NETWORKS[name](batch, small)
    file, axes = io.BytesIO(), {key: {0: "batch"} for key in feeds}
    with warnings.catch_warnings(action="ignore"):
        examples = tuple(x[:1] for x in feeds.values())
        torch.onnx.export(
            network.eval(), examples, file, input_names=list(feeds), dynamic_axes=axes, opset_version=17, dynamo=False
        )
    return network, feeds, file.getvalue()


def decoder(small=False):
    """With 4-bit weights and shared heads, as an ONNX model; and its empty caches."""
    words, heads, shared, layers = (50, 2, 1, 1) if small else (4096, 9, 3, 8)
    width, nodes, weights = 64 * heads, ["h0 = Gather(words, input_ids)"], {"words": normal(words, 64 * heads)}

    def dense(y, x, depth, columns):
        weights[f"{y}_codes"] = np.roll(whole(1, 256, columns, depth // 32, 16, dtype=np.uint8), len(weights))
        weights[f"{y}_scales"] = normal(columns * depth // 32, scale=0.15 * depth**-0.5, seed=len(weights))
        form = f"K = {depth}, N = {columns}, block_size = 32"
        nodes.append(f"{y} = com.microsoft.MatMulNBits <{form}> ({x}, {y}_codes, {y}_scales)")

    weights["gain"], caches = np.ones(width, np.float32), [f"{part}{n}" for n in range(layers) for part in "kv"]
    for n in range(layers):
        nodes.append(f"a{n} = RMSNormalization(h{n}, gain)")
        for part, count in ("q", heads), ("k", shared), ("v", shared):
            dense(f"{part}{n}", f"a{n}", width, 64 * count)
        form = f"q_num_heads = {heads}, kv_num_heads = {shared}, is_causal = 1"
        given = f'q{n}, k{n}, v{n}, "", past_k{n}, past_v{n}'
        nodes.append(f"b{n}, present_k{n}, present_v{n} = Attention <{form}> ({given})")
        dense(f"c{n}", f"b{n}", width, 3 * width)
        nodes.append(f"d{n} = Gelu(c{n})")
        dense(f"e{n}", f"d{n}", 3 * width, width)
        nodes.append(f"h{n + 1} = Add(h{n}, e{n})")
    dense("logits", f"h{layers}", width, words)
    pasts = ", ".join(f"float[batch, {shared}, past, 64] past_{name}" for name in caches)
    presents = ", ".join(f"present_{name}" for name in caches)
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 23, "com.microsoft": 1]>'
        f"decoder (int64[batch, count] input_ids, {pasts}) => (logits, {presents}) {{ {' '.join(nodes)} }}"
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model, {f"past_{name}": np.zeros((1, shared, 0, 64), np.float32) for name in caches}
