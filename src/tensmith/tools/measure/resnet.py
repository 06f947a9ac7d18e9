"""ResNet-50 with seeded weights, built with nothing but NumPy, for the demo."""

import math
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

_STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))  # width and number of blocks
_EXPANSION, _CLASSES = 4, 1000


class _Builder:
    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self.model = helper.make_model(
            helper.make_graph([], "resnet50", [], []), opset_imports=[helper.make_opsetid("", 17)], ir_version=8
        )

    def node(self, op: str, name: str, *inputs: str, **attributes: Any) -> str:
        self.model.graph.node.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def weight(self, name: str, values: NDArray[Any]) -> str:
        self.model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
        return name

    def normal(self, name: str, shape: tuple[int, ...], deviation: float) -> str:
        return self.weight(name, self.random.standard_normal(shape, np.float32) * deviation)

    def conv_norm(
        self, name: str, x: str, channels: tuple[int, int], size: int, stride: int = 1, gain: float = 1.0
    ) -> str:
        before, after = channels
        # He's scale, which keeps the mean square constant through a convolution and a ReLU.
        weight = self.normal(f"{name}.weight", (after, before, size, size), math.sqrt(2 / (before * size * size)))
        x = self.node("Conv", name, x, weight, kernel_shape=[size] * 2, strides=[stride] * 2, pads=[size // 2] * 4)
        return self.node(
            "BatchNormalization",
            f"{name}.norm",
            x,
            self.weight(f"{name}.scale", gain * self.random.uniform(0.8, 1.2, after)),
            self.normal(f"{name}.bias", (after,), 0.05),
            self.normal(f"{name}.mean", (after,), 0.05),
            self.weight(f"{name}.variance", self.random.uniform(0.8, 1.2, after)),
        )

    def bottleneck(self, name: str, x: str, channels: int, width: int, stride: int) -> str:
        wide = width * _EXPANSION
        y = self.node("Relu", f"{name}.relu1", self.conv_norm(f"{name}.conv1", x, (channels, width), 1))
        y = self.node("Relu", f"{name}.relu2", self.conv_norm(f"{name}.conv2", y, (width, width), 3, stride))
        # A weak branch, as training leaves it: at full gain, each of the 16 sums would double the variance.
        y = self.conv_norm(f"{name}.conv3", y, (width, wide), 1, gain=0.25)
        if channels != wide:
            x = self.conv_norm(f"{name}.shortcut", x, (channels, wide), 1, stride, gain=0.8)
        return self.node("Relu", f"{name}.relu3", self.node("Add", f"{name}.add", y, x))


def resnet50(seed: int = 0) -> onnx.ModelProto:
    """ResNet-50 v1.5: "input" (batch, 3, 224, 224) to "output" (batch, 1000)."""
    net = _Builder(seed)
    x = net.node("Relu", "stem.relu", net.conv_norm("stem", "input", (3, 64), 7, stride=2))
    x = net.node("MaxPool", "stem.pool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    channels = 64
    for stage, (width, blocks) in enumerate(_STAGES, 1):
        for block in range(blocks):
            x = net.bottleneck(f"stage{stage}.{block}", x, channels, width, 2 if stage > 1 and block == 0 else 1)
            channels = width * _EXPANSION
    x = net.node("Flatten", "flatten", net.node("GlobalAveragePool", "pool", x))
    weight = net.normal("classifier.weight", (_CLASSES, channels), channels**-0.5)
    net.node("Gemm", "output", x, weight, net.normal("classifier.bias", (_CLASSES,), 0.05), transB=1)
    graph = net.model.graph
    graph.input.append(helper.make_tensor_value_info("input", onnx.TensorProto.FLOAT, ["batch", 3, 224, 224]))
    graph.output.append(helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, ["batch", _CLASSES]))
    return net.model
