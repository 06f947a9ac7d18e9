"""Small models for the tests of measuring and of the commands."""

import numpy as np
import onnx.parser
from onnx import numpy_helper

WEIGHT = np.random.default_rng(0).standard_normal((7, 5), dtype=np.float32)


def parse(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    for node in model.graph.node:
        node.name = f"make_{node.output[0]}"
    return model


def dense(offset=0.5):
    """y = relu(x @ WEIGHT + offset)"""
    text = "g (float[batch, 7] x) => (float[batch, 5] y) { p = MatMul(x, w) s = Add(p, b) y = Relu(s) }"
    return parse(text, w=WEIGHT, b=np.full(5, offset, np.float32))
