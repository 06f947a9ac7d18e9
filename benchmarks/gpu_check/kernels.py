"""A small seeded model for every kind of device kernel. Sizes are awkward, and the first axis is symbolic."""

from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun


class MatMulNBits(OpRun):
    """For ONNX's reference, which lacks it. Only 4 bits, without zero points."""

    op_domain = "com.microsoft"

    def _run(self, x, codes, scales, K, N, block_size):
        numbers = np.stack([codes & 15, codes >> 4], -1).reshape(N, -1, block_size) - np.float32(8)
        return (x @ (numbers * scales.reshape(N, -1, 1)).reshape(N, K).T,)


def reference(model: onnx.ModelProto, feeds: dict) -> list:
    return ReferenceEvaluator(model, new_ops=[MatMulNBits]).run(None, feeds)


@dataclass(frozen=True)
class Case:
    nodes: str  # In ONNX's text syntax. The result is y.
    feeds: dict
    weights: dict = field(default_factory=dict)
    product: str | None = None  # "float" or "int8", if it should use tensor cores.
    method: str = ""  # What a large card runs it by, as the kind of a launch says. Such cases are for that alone.
    has_batch: bool = True  # Whether rows along the first axis are independent.

    def model(self) -> onnx.ModelProto:
        text = f'<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]> case () => (y) {{ {self.nodes} }}'
        model = onnx.parser.parse_model(text)
        for name, array in self.feeds.items():
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            model.graph.input.append(helper.make_tensor_value_info(name, kind, ["batch", *array.shape[1:]]))
        model.graph.initializer.extend(numpy_helper.from_array(np.asarray(a), n) for n, a in self.weights.items())
        return model


def normal(*shape, scale=1.0, seed=0):
    return (scale * np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(np.float32)


def whole(low, high, *shape, dtype=np.int64):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def _attention(depth: int) -> Case:
    q, k, v = (normal(2, 3, n, depth, seed=seed) for seed, n in enumerate((67, 75, 75)))
    nodes = """kt = Transpose <perm = [0, 1, 3, 2]> (k)  s = MatMul(q, kt)  t = Mul(s, scale)  u = Add(t, mask)
               p = Softmax <axis = -1> (u)  y = MatMul(p, v)"""
    mask = np.where(normal(2, 1, 1, 75) > 1, np.finfo(np.float32).min, 0).astype(np.float32)
    return Case(nodes, {"q": q, "k": k, "v": v, "mask": mask}, {"scale": np.float32(depth**-0.5)}, "float")


def four_bits(rows: int, depth: int, columns: int, **kind) -> Case:
    nodes = f"y = com.microsoft.MatMulNBits <K = {depth}, N = {columns}, block_size = 32> (x, codes, scales)"
    codes, scales = whole(0, 256, columns, depth // 32, 16, dtype=np.uint8), normal(columns * depth // 32, scale=0.02)
    return Case(nodes, {"x": normal(rows, depth)}, {"codes": codes, "scales": scales}, **kind)


_SCALES = {"scale": np.abs(normal(72, scale=0.01)) + np.float32(0.001)}
_LAST = "x = Transpose <perm = [0, 3, 1, 2]> (image)"

CASES = {
    "elementwise": Case(
        "a = Add(x, b)  g = Gelu(a)  t = Tanh(x)  s = Sigmoid(g)  y = Mul(s, t)",
        {"x": normal(3, 7, 67)},
        {"b": normal(67)},
    ),
    "movement": Case(
        't = Transpose <perm = [0, 2, 1]> (x)  p = Pad <mode = "reflect"> (t, pads)  y = Concat <axis = 2> (p, t)',
        {"x": normal(2, 37, 45)},
        {"pads": np.array([0, 0, 2, 0, 0, 3])},
    ),
    "lookup": Case("y = Gather(table, ids)", {"ids": whole(-50, 50, 3, 11)}, {"table": normal(50, 24)}),
    "running sum": Case("y = CumSum(x, axis)", {"x": normal(3, 9, 5)}, {"axis": np.array(1)}),
    "reduction": Case("y = ReduceMax(x, axes)", {"x": normal(3, 131, 40)}, {"axes": np.array([1])}),
    "softmax": Case("y = Softmax(x)", {"x": normal(5, 1001, scale=4)}),
    "layer norm": Case(
        "y = LayerNormalization(x, w, b)", {"x": normal(2, 5, 768) + 30}, {"w": normal(768), "b": normal(768, seed=1)}
    ),
    "pooling": Case(
        f"{_LAST}  y = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (x)",
        {"image": normal(2, 9, 11, 24)},
    ),
    "depthwise": Case(
        f"{_LAST}  c = Conv <group = 24, pads = [2, 2, 2, 2]> (x, w, b)  y = Relu(c)",
        {"image": normal(2, 9, 7, 24)},
        {"w": normal(24, 1, 5, 5), "b": normal(24)},
    ),
    "matmul": Case(
        "p = MatMul(x, w)  a = Add(p, b)  y = Gelu(a)",
        {"x": normal(2, 67, 144)},
        {"w": normal(144, 136, scale=0.1), "b": normal(136)},
        "float",
    ),
    "convolution": Case(
        f"{_LAST}  c = Conv <pads = [1, 1, 1, 1], strides = [2, 1]> (x, w, b)  y = Relu(c)",
        {"image": normal(2, 11, 7, 64)},
        {"w": normal(72, 64, 3, 3, scale=0.05), "b": normal(72)},
        "float",
    ),
    "stem": Case(
        "y = Conv <pads = [3, 3, 3, 3], strides = [2, 2]> (x, w)",
        {"x": normal(1, 3, 15, 13)},
        {"w": normal(64, 3, 7, 7, scale=0.1)},
        "float",
    ),
    "attention": _attention(64),
    "int8 matmul": Case(
        "y = MatMulInteger(x, w, zero)",
        {"x": whole(0, 256, 37, 288, dtype=np.uint8)},
        {"w": whole(-128, 128, 288, 72, dtype=np.int8), "zero": np.uint8(7)},
        "int8",
    ),
    "int8 convolution": Case(
        f"{_LAST}  y = ConvInteger <pads = [1, 1, 1, 1]> (x, w, zero)",
        {"image": whole(0, 256, 2, 5, 7, 32, dtype=np.uint8)},
        {"w": whole(-128, 128, 24, 32, 3, 3, dtype=np.int8), "zero": np.uint8(7)},
        "int8",
    ),
    "int8 weights": Case(
        "w = DequantizeLinear <axis = 1> (codes, scale)  y = MatMul(x, w)",
        {"x": normal(37, 144)},
        {"codes": whole(-128, 128, 144, 72, dtype=np.int8), **_SCALES},
        "float",
    ),
    "4-bit weights": four_bits(37, 96, 72, product="float"),
    "lstm": Case(
        "y = LSTM <hidden_size = 20> (x, w, r)",
        {"x": normal(4, 3, 9)},
        {"w": normal(1, 80, 9, scale=0.3), "r": normal(1, 80, 20, scale=0.3)},
        has_batch=False,
    ),
}


def _scatter(reduction: str, method: str) -> Case:
    feeds = {"x": normal(1, 37, 5), "places": whole(-37, 37, 1, 150, 5), "new": normal(1, 150, 5)}
    nodes = f'y = ScatterElements <axis = 1, reduction = "{reduction}"> (x, places, new)'
    return Case(nodes, feeds, method=method)


_STEP = {"q": normal(1, 2, 1, 32), "k": normal(1, 2, 1001, 32), "v": normal(1, 2, 1001, 32, seed=1)}

# Too little work for whole tiles or rows to fill a card.
SPREAD_CASES = {
    "deep matmul": Case(
        "p = MatMul(x, w)  a = Add(p, b)  y = Relu(a)",
        {"x": normal(1, 67, 2100)},
        {"w": normal(2100, 72, scale=0.02), "b": normal(72)},
        method="split",
    ),
    "deep convolution": Case(
        f"{_LAST}  y = Conv <pads = [1, 1, 1, 1]> (x, w)",
        {"image": normal(1, 5, 7, 448)},
        {"w": normal(72, 448, 3, 3, scale=0.02)},
        method="split",
    ),
    "one row": Case("y = MatMul(x, w)", {"x": normal(1, 300)}, {"w": normal(300, 73, scale=0.1)}, method="by rows"),
    "4-bit weights, one row": four_bits(1, 192, 72, method="by rows"),
    "attention to many keys": Case(
        "kt = Transpose <perm = [0, 1, 3, 2]> (k)  s = MatMul(q, kt)  p = Softmax(s)  y = MatMul(p, v)",
        _STEP,
        method="split",
    ),
    "long softmax": Case("y = Softmax(x)", {"x": normal(1, 40_001, scale=4)}, method="split"),
    "long columns": Case("y = ReduceMean(x, axes)", {"x": normal(1, 1001, 40) + 3}, {"axes": [1]}, method="split"),
    "long running sum": Case("y = CumSum(x, axis)", {"x": normal(1, 20_011) + 1}, {"axis": 1}, method="join"),
    "scatter": _scatter("none", "by claims"),
    "scatter of sums": _scatter("add", "by owners"),
}
