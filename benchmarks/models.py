"""The benchmark models: `python -m benchmarks.models DIR [NAME...]` writes NAME.onnx and its inputs, NAME.npz.

Needs torch, transformers and onnx. Pretrained weights come from huggingface.co.
"""

import argparse
import shutil
import warnings
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import transformers as tf
from huggingface_hub import hf_hub_download
from torch import nn

from benchmarks.detector import Detector
from benchmarks.diffusion import CONTEXT, Denoiser
from tensmith.files import atomic_write


class First(nn.Module):
    """Calls a transformers model by keyword and keeps its first output."""

    def __init__(self, model, *names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *args):
        return self.model(**dict(zip(self.names, args, strict=True)))[0]


class ResBlock(nn.Module):
    def __init__(self, cin, cout, emb):
        super().__init__()
        self.a = nn.Sequential(nn.GroupNorm(32, cin), nn.SiLU(), nn.Conv2d(cin, cout, 3, padding=1))
        self.b = nn.Sequential(nn.GroupNorm(32, cout), nn.SiLU(), nn.Conv2d(cout, cout, 3, padding=1))
        self.t, self.skip = nn.Linear(emb, cout), nn.Conv2d(cin, cout, 1)

    def forward(self, x, t):
        return self.b(self.a(x) + self.t(t)[:, :, None, None]) + self.skip(x)


def heads(z):
    return z.unflatten(2, (4, -1)).transpose(1, 2)


class UNet(nn.Module):
    """A toy denoiser of three inputs: latent, timestep, text context."""

    def __init__(self, c=64):
        super().__init__()
        self.register_buffer("freq", torch.exp(-torch.arange(c // 2) / 4))
        self.time = nn.Sequential(nn.Linear(c, 4 * c), nn.SiLU(), nn.Linear(4 * c, 4 * c))
        self.stem, self.head = nn.Conv2d(4, c, 3, padding=1), nn.Conv2d(c, 4, 3, padding=1)
        self.d1, self.d2 = ResBlock(c, c, 4 * c), ResBlock(c, 2 * c, 4 * c)
        self.mid = ResBlock(2 * c, 4 * c, 4 * c)
        self.q, self.kv, self.o = nn.Linear(4 * c, 4 * c), nn.Linear(768, 8 * c), nn.Linear(4 * c, 4 * c)
        self.u2, self.u1 = ResBlock(6 * c, 2 * c, 4 * c), ResBlock(3 * c, c, 4 * c)

    def forward(self, x, t, context):
        f = nn.functional
        angle = t[:, None].float() * self.freq
        t = self.time(torch.cat([angle.sin(), angle.cos()], 1))
        a = self.d1(self.stem(x), t)
        b = self.d2(f.avg_pool2d(a, 2), t)
        m = self.mid(f.avg_pool2d(b, 2), t)
        k, v = self.kv(context).chunk(2, -1)
        att = f.scaled_dot_product_attention(heads(self.q(m.flatten(2).transpose(1, 2))), heads(k), heads(v))
        m = m + self.o(att.transpose(1, 2).flatten(2)).transpose(1, 2).reshape(m.shape)
        b = self.u2(torch.cat([f.interpolate(m, scale_factor=2), b], 1), t)
        return self.head(self.u1(torch.cat([f.interpolate(b, scale_factor=2), a], 1), t))


class WideDeep(nn.Module):
    """A click model: 13 dense and 26 sparse fields in one float row."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(1000, 8) for _ in range(26))
        sizes = [13 + 26 * 8, 256, 128, 64]
        layers = [m for a, b in pairwise(sizes) for m in (nn.Linear(a, b), nn.ReLU())]
        self.deep, self.wide = nn.Sequential(*layers, nn.Linear(64, 1)), nn.Linear(13, 1)

    def forward(self, x):
        dense, ids = x[:, :13], x[:, 13:].long()
        rows = [table(ids[:, i]) for i, table in enumerate(self.tables)]
        return torch.sigmoid(0.5 * (self.wide(dense) + self.deep(torch.cat([*rows, dense], 1))))


def image(model, size=224):
    return First(model, "pixel_values"), {"input": torch.randn(1, 3, size, size)}


def text(model, length=128):
    feeds = {"input_ids": torch.randint(1000, 20000, (1, length)), "attention_mask": torch.ones(1, length).long()}
    return First(model, *feeds), feeds


def mobilenet():
    model = tf.MobileNetV2ForImageClassification(tf.MobileNetV2Config(num_labels=1000, tf_padding=False))
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    return image(model)


def denoiser(model, side):
    feeds = {"input": torch.randn(1, 4, side, side), "timestep": torch.tensor([500])}
    return model, feeds | {"context": torch.randn(1, 77, CONTEXT)}


def detector(side=640):
    model, pixels = Detector(side), torch.rand(1, 3, side, side)
    with torch.no_grad():
        model(pixels)  # The norms take its statistics. Otherwise the signal would fade, and hide any error.
    return model, {"input": pixels}


def widedeep():
    return WideDeep(), {"input": torch.cat([torch.rand(32, 13), torch.randint(0, 1000, (32, 26)).float()], 1)}


def minilm():
    ids = torch.randint(1000, 20000, (1, 128))
    feeds = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), feeds


def vocoder():
    model = tf.SpeechT5HifiGan(tf.SpeechT5HifiGanConfig(normalize_before=False))
    for layer in model.modules():
        if isinstance(layer, nn.Conv1d | nn.ConvTranspose1d):
            layer.reset_parameters()
    return model


TINY_VIT = {
    "hidden_size": 192,
    "num_attention_heads": 3,
    "intermediate_size": 768,
    "use_mid_position_embeddings": False,
}
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MODELS = {
    "resnet50": lambda: image(tf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")),
    "mobilenetv2": mobilenet,
    "vit": lambda: image(tf.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")),
    "distilbert": lambda: text(tf.AutoModelForSequenceClassification.from_pretrained(DISTILBERT)),
    "minilm": minilm,
    "whisper": lambda: (
        First(tf.AutoModel.from_pretrained("openai/whisper-tiny").encoder, "input_features"),
        {"input": torch.randn(1, 80, 3000)},
    ),
    "diffusion": lambda: denoiser(Denoiser(), 32),
    "yolo": detector,
    "widedeep": widedeep,
}
# Of other kinds, with seeded weights, and never tuned on: they show whether gains carry over.
UNSEEN = {
    "yolos": lambda: image(tf.YolosForObjectDetection(tf.YolosConfig(image_size=[416, 416], **TINY_VIT)), 416),
    "wav2vec2": lambda: (
        First(tf.Wav2Vec2ForCTC(tf.Wav2Vec2Config()), "input_values"),
        {"input": torch.randn(1, 48000)},
    ),
    "hifigan": lambda: (vocoder(), {"input": torch.randn(1, 100, 80)}),
    "convnext": lambda: image(
        tf.ConvNextForImageClassification(tf.ConvNextConfig(num_labels=1000, layer_scale_init_value=1.0))
    ),
}
# The toy is small enough to run on large images.
ALL = MODELS | UNSEEN | {"unet": lambda: denoiser(UNet(), 64)}


def export(name: str, folder: Path) -> None:
    torch.manual_seed(0)
    model, feeds = ALL[name]()
    path = folder / f"{name}.onnx"
    if isinstance(model, str):
        shutil.copyfile(model, path)
    else:
        axes = {
            key: {0: "batch", **({1: "sequence"} if key in ("input_ids", "attention_mask") else {})} for key in feeds
        }
        if name in ("diffusion", "unet"):
            axes["input"] |= {2: "height", 3: "width"}
        torch.onnx.export(
            model.eval(),
            tuple(feeds.values()),
            path,
            input_names=list(feeds),
            output_names=["output"],
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
    # Written last and whole: its presence says that the export finished.
    with atomic_write(folder / f"{name}.npz") as file:
        np.savez(file, **{key: value.numpy() for key, value in feeds.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(MODELS)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(ALL):
        parser.error(f"unknown model {', '.join(sorted(unknown))}; choose from {', '.join(ALL)}")
    warnings.filterwarnings("ignore")  # the tracer warns of every Python condition in transformers
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or MODELS:
        if not (arguments.folder / f"{name}.npz").exists():
            export(name, arguments.folder)


if __name__ == "__main__":
    main()
