"""MobileNetV3-Small with timm's trained weights. timm itself would need a torchvision that matches PyTorch's build."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.published.files import download

STRIDED = ("blocks.0.0", "blocks.1.0", "blocks.2.0", "blocks.4.0")


class MobileNetV3(nn.Module):
    def __init__(self):
        super().__init__()
        from safetensors.torch import load_file

        self.stored = load_file(download("timm/mobilenetv3_small_100.lamb_in1k", "model.safetensors"))

    def conv(self, x, name, norm=None, stride=1):
        w, bias = self.stored[f"{name}.weight"], self.stored.get(f"{name}.bias")
        y = functional.conv2d(x, w, bias, stride, int(w.shape[-1]) // 2, groups=int(x.shape[1]) // int(w.shape[1]))
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(y, *(self.stored[f"{norm}.{part}"] for part in parts)) if norm else y

    def block(self, x, name):
        activation = functional.relu if name < "blocks.2" else functional.hardswish
        widens, norms = f"{name}.conv_pwl.weight" in self.stored, (f"{name}.bn{n}" for n in (1, 2, 3))
        y = activation(self.conv(x, f"{name}.conv_pw", next(norms))) if widens else x
        y = activation(self.conv(y, f"{name}.conv_dw", next(norms), 1 + (name in STRIDED)))
        if f"{name}.se.conv_reduce.weight" in self.stored:
            squeezed = self.conv(y.mean((2, 3), keepdim=True), f"{name}.se.conv_reduce").relu()
            y = y * functional.hardsigmoid(self.conv(squeezed, f"{name}.se.conv_expand"))
        y = self.conv(y, f"{name}.conv_pw{'l' * widens}", next(norms))
        return y if name.endswith(".0") else x + y

    def forward(self, image):
        x = functional.hardswish(self.conv(image, "conv_stem", "bn1", 2))
        for name in sorted(key.removesuffix(".conv_dw.weight") for key in self.stored if "conv_dw" in key):
            x = self.block(x, name)
        x = functional.hardswish(self.conv(x, "blocks.5.0.conv", "blocks.5.0.bn1")).mean((2, 3), keepdim=True)
        features = torch.flatten(functional.hardswish(self.conv(x, "conv_head")), 1)
        return functional.linear(features, self.stored["classifier.weight"], self.stored["classifier.bias"])
