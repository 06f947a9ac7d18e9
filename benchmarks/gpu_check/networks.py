"""ResNet-50 and a BERT-base encoder with seeded weights, written out so that they need only PyTorch."""

import io
import warnings

import torch
from torch import nn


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
