"""Parts of published networks, at their real sizes and with seeded weights, on which rewriting has a choice to make."""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class Block:
    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.feeds: dict[str, np.ndarray] = {}

    def input(self, *shape: int) -> str:
        self.feeds[name := f"x{len(self.feeds)}"] = self.random.standard_normal(shape, np.float32)
        return name

    def constant(self, data: object, dtype: type = np.float32) -> str:
        self.weights.append(numpy_helper.from_array(np.asarray(data, dtype), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, *shape: int, fan_in: int = 100) -> str:
        return self.constant(self.random.standard_normal(shape, np.float32) / fan_in**0.5)

    def __call__(self, op: str, *inputs: str, **attributes: object) -> str:
        self.nodes.append(helper.make_node(op, inputs, [f"y{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def linear(self, x: str, before: int, after: int, bias: bool = True) -> str:
        y = self("MatMul", x, self.weight(before, after, fan_in=before))
        return self("Add", y, self.weight(after)) if bias else y

    def conv(self, x: str, before: int, after: int, side: int = 1, stride: int = 1, group: int = 1) -> str:
        w = self.weight(after, before // group, side, side, fan_in=before // group * side * side)
        return self("Conv", x, w, self.weight(after), pads=[side // 2] * 4, strides=[stride] * 2, group=group)

    def resize(self, x: str, factor: int, mode: str) -> str:
        return self("Resize", x, "", self.constant([1, 1, factor, factor]), mode=mode)

    def model(self, *outputs: str) -> onnx.ModelProto:
        inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape) for name, x in self.feeds.items()]
        results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "block", inputs, results, self.weights)
        return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])


def lora(b: Block) -> list[str]:
    """A projection of BERT-base with a LoRA adapter of rank 64, on 128 tokens."""
    x = b.input(1, 128, 768)
    side = b.linear(b.linear(x, 768, 64, bias=False), 64, 768, bias=False)
    return [b("Add", b.linear(x, 768, 768), b("Mul", side, b.constant(0.25)))]


def segformer_head(b: Block) -> list[str]:
    """SegFormer-B0's decoder at 256x256: four stages are projected, upsampled, joined and fused."""
    stages = [(256, 8), (160, 4), (64, 2), (32, 1)]
    projected = [(b.conv(b.input(1, c, 64 // factor, 64 // factor), c, 256), factor) for c, factor in stages]
    joined = b("Concat", *(b.resize(y, factor, "linear") if factor > 1 else y for y, factor in projected), axis=1)
    return [b.conv(b("Relu", b.conv(joined, 1024, 256)), 256, 150)]


def yolo_neck(b: Block) -> list[str]:
    """The start of a C3 block in YOLOv5s's neck: two pointwise convolutions read an upsampled map and a skip."""
    joined = b("Concat", b.resize(b.input(1, 256, 20, 20), 2, "nearest"), b.input(1, 256, 40, 40), axis=1)
    return [b("Mul", y, b("Sigmoid", y)) for y in (b.conv(joined, 512, 128), b.conv(joined, 512, 128))]


def convnext_tail(b: Block) -> list[str]:
    """ConvNeXt-T's last block, and the global mean that follows it."""
    x = b.input(1, 768, 7, 7)
    y = b("Transpose", b.conv(x, 768, 768, 7, group=768), perm=[0, 2, 3, 1])
    y = b.linear(b("LayerNormalization", y, b.weight(768, fan_in=1), b.weight(768)), 768, 3072)
    gate = b("Add", b("Erf", b("Div", y, b.constant(2**0.5))), b.constant(1))
    y = b("Mul", b.linear(b("Mul", b("Mul", y, gate), b.constant(0.5)), 3072, 768), b.weight(768))
    return [b("ReduceMean", b("Add", x, b("Transpose", y, perm=[0, 3, 1, 2])), axes=[2, 3], keepdims=0)]


def resnet_v1_boundary(b: Block) -> list[str]:
    """The last bottleneck of the original ResNet-50's first stage, and the two strided convolutions that read it."""
    x = b.input(1, 256, 56, 56)
    y = b("Relu", b.conv(b("Relu", b.conv(x, 256, 64)), 64, 64, 3))
    y = b("Relu", b("Add", b.conv(y, 64, 256), x))
    return [b("Relu", b.conv(y, 256, 128, stride=2)), b.conv(y, 256, 512, stride=2)]


def din_attention(b: Block) -> list[str]:
    """The Deep Interest Network's unit that scores a candidate against each of 100 past items, at batch 32."""
    keys = b.input(32, 100, 128)
    query = b("Expand", b.input(32, 1, 128), b.constant([32, 100, 128], np.int64))
    features = b("Concat", query, keys, b("Sub", query, keys), b("Mul", query, keys), axis=-1)
    return [b.linear(b("Sigmoid", b.linear(b("Sigmoid", b.linear(features, 512, 80)), 80, 40)), 40, 1)]


BLOCKS: dict[str, Callable[[Block], list[str]]] = {
    make.__name__: make for make in (lora, segformer_head, yolo_neck, convnext_tail, resnet_v1_boundary, din_attention)
}


def block_and_feeds(name: str) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    block = Block()
    return block.model(*BLOCKS[name](block)), block.feeds
