"""Trains a small network in PyTorch, quantizes it to int8, compares size and accuracy, exports it and times it.

Run it as `python examples/pytorch_int8.py`; it needs the extra `torch`. It makes up its own images.
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tensmith
from tensmith.torch import compile_module

CLASSES, SIDE = 8, 24


def stripes(count):
    """Noisy stripes, whose direction is the label."""
    labels = torch.randint(CLASSES, (count,))
    angle, places = labels.view(-1, 1, 1, 1) * math.pi / CLASSES, torch.arange(SIDE)
    waves = torch.sin(angle.cos() * places + angle.sin() * places[:, None] + 2 * math.pi * torch.rand(count, 1, 1, 1))
    return TensorDataset(waves + 2 * torch.randn(count, 3, SIDE, SIDE), labels)


def trained(width, data):
    layers = []
    for inputs, outputs, stride in [(3, width, 2), (width, 2 * width, 1), (2 * width, 2 * width, 2)]:
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    module = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * width, CLASSES))
    optimizer = torch.optim.Adam(module.parameters(), 3e-3)
    for images, labels in DataLoader(data, batch_size=32, shuffle=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(images), labels).backward()
        optimizer.step()
    return module.eval()


@torch.no_grad()
def accuracy(module, loader):
    """The same code serves the original and the int8 module."""
    return sum(int((module(images).argmax(1) == labels).sum()) for images, labels in loader) / len(loader.dataset)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=64, help="the channels of the first layer")
    parser.add_argument("--samples", type=int, default=4096, help="the images to train on")
    parser.add_argument("--seconds", type=float, default=1, help="to time each file for")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the two ONNX files here")
    arguments = parser.parse_args(argv)
    torch.manual_seed(0)
    module = trained(arguments.width, stripes(arguments.samples))
    calibration, test = (DataLoader(stripes(count), batch_size=16) for count in (64, arguments.samples // 4))

    result = tensmith.quantize(module, calibration=calibration, seconds=0)
    small = compile_module(result)
    scores = accuracy(module, test), accuracy(small, test)

    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        files, (images, _) = (
            {"float32": folder / "stripes.onnx", "int8": folder / "stripes.int8.onnx"},
            next(iter(test)),
        )
        tensmith.export(module, images, files["float32"], dynamic_axes={"input": {0: "batch"}})
        result.save(files["int8"])
        for (name, file), score in zip(files.items(), scores, strict=True):
            report = tensmith.benchmark(file, inputs={"input": images.numpy()}, seconds=arguments.seconds)
            size, time = file.stat().st_size / 1e3, report.tensmith.median_ms
            print(f"{name:>7}: {size:6.0f} kB, accuracy {score:.1%}, {time:.2f} ms for {len(images)} images")
    return 0 if scores[1] >= scores[0] - 0.05 else 1


if __name__ == "__main__":
    sys.exit(main())
