"""Defines ResNet in PyTorch, exports it, optimizes the file, runs it in Tensmith and compares with PyTorch.

Run it as `python examples/resnet.py`; it needs the extra `torch`. The weights are random, so nothing is downloaded.
"""

import argparse
import statistics
import sys
import tempfile
import timeit
from pathlib import Path

import torch
from torch import nn

import tensmith

BLOCKS = {26: (2, 2, 2, 2), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}


def convolution(inputs, outputs, kernel, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.narrow = convolution(inputs, width, 1)
        self.mix = convolution(width, width, 3, stride)
        self.widen = convolution(width, 4 * width, 1)
        self.skip = nn.Identity() if (inputs, stride) == (4 * width, 1) else convolution(inputs, 4 * width, 1, stride)

    def forward(self, x):
        return (self.widen(self.mix(self.narrow(x).relu()).relu()) + self.skip(x)).relu()


def resnet(depth, width):
    layers, channels = [convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], width
    for stage, count in enumerate(BLOCKS[depth]):
        for block in range(count):
            layers.append(Bottleneck(channels, width << stage, 2 if stage and not block else 1))
            channels = 4 * width << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)).eval()


def milliseconds(call):
    return 1e3 * statistics.median(timeit.repeat(call, repeat=11, number=1))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, choices=BLOCKS, default=50)
    parser.add_argument("--width", type=int, default=64, help="the channels of the first layer")
    parser.add_argument("--size", type=int, default=224, help="the side of the image")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the two ONNX files here")
    arguments = parser.parse_args(argv)
    torch.manual_seed(0)
    network, image = resnet(arguments.depth, arguments.width), torch.randn(1, 3, arguments.size, arguments.size)

    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        exported, optimized = folder / "resnet.onnx", folder / "resnet.optimized.onnx"
        tensmith.export(network, (image,), exported, input_names=["image"], dynamic_axes={"image": {0: "batch"}})
        print(f"Exported ResNet-{arguments.depth}: {exported.stat().st_size / 1e6:.1f} MB, checked against PyTorch")

        result = tensmith.optimize(exported)
        result.save(optimized)
        report = result.report
        print(f"Optimized: {report.before.nodes} nodes became {report.after.nodes}; the check {report.check.status}")

        model = tensmith.compile(optimized)

    with torch.no_grad():
        expected, found = network(image), model(image)
        error = float((found - expected).norm() / expected.norm())
        print(f"Class {int(found.argmax())} in Tensmith, {int(expected.argmax())} in PyTorch; error {error:.1e}")
        ours, theirs = milliseconds(lambda: model(image)), milliseconds(lambda: network(image))
    print(f"Tensmith takes {ours:.1f} ms, PyTorch {theirs:.1f} ms")
    return 0 if error <= 1e-4 else 1


if __name__ == "__main__":
    sys.exit(main())
