"""Models of many independent nodes, since compiling takes longer than running."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support import IR_VERSION

_CONTRIBUTED = ("Tokenizer", "MurmurHash3")


def node(op, *inputs, outputs=None, **attributes):
    """Reads the input "x" unless others are named. Arrays among the attributes become tensors."""
    domain = "com.microsoft" if op in _CONTRIBUTED else "" if onnx.defs.has(op) else "ai.onnx.ml"
    given = {name: numpy_helper.from_array(a) if isinstance(a, np.ndarray) else a for name, a in attributes.items()}
    count = outputs or 1 + op.endswith("Classifier")
    return helper.make_node(op, inputs or ["x"], [""] * count, domain=domain, **given)


def side_by_side(nodes, feeds, ml=3, opset=21, **constants):
    """Every output of every node is one of the model's. The first axis of each input is dynamic."""
    for place, each in enumerate(nodes):
        each.name, each.output[:] = f"node{place}", [f"y{place}_{n}" for n in range(len(each.output))]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [None, *x.shape[1:]])
        for name, x in feeds.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for each in nodes for name in each.output]
    weights = [numpy_helper.from_array(np.asarray(a), name) for name, a in constants.items()]
    opsets = [helper.make_opsetid(*pair) for pair in [("", opset), ("ai.onnx.ml", ml), ("com.microsoft", 1)]]
    graph = helper.make_graph(nodes, "nodes", inputs, outputs, weights)
    return helper.make_model(graph, ir_version=IR_VERSION, opset_imports=opsets)
