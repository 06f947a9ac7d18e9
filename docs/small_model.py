"""Writes small.onnx, the model that architecture.md follows through the compiler."""

import numpy as np
import onnx

TEXT = """<ir_version: 8, opset_import: ["" : 17]>
small (float[n, 32, 16, 16] x) => (float[n, 10] y) {
    [conv] c = Conv<pads = [1, 1, 1, 1]>(x, filters)
    [scale] s = Mul(c, scales)
    [relu] r = Relu(s)
    [pool] p = ReduceMean<axes = [2, 3], keepdims = 0>(r)
    [head] y = MatMul(p, matrix)
}"""
SHAPES = {"filters": (32, 32, 3, 3), "scales": (32, 1, 1), "matrix": (32, 10)}


def small_model() -> onnx.ModelProto:
    model, random = onnx.parser.parse_model(TEXT), np.random.default_rng(0)
    for name, shape in SHAPES.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.standard_normal(shape, np.float32), name))
    return model


if __name__ == "__main__":
    onnx.save(small_model(), "small.onnx")
