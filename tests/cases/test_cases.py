"""Small valid models of kinds that other runtimes have got wrong. Each file says at its top what the trap is."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensmith
from tests.support import assert_same

FOLDER = Path(__file__).with_name("models")


def as_written(model, feeds):
    return model, feeds


def with_dynamic_axes(model, feeds):
    for port in model.graph.input:
        for dimension in port.type.tensor_type.shape.dim[:1]:
            dimension.dim_param = f"{port.name}_rows"
    return model, feeds


def with_inputs_as_constants(model, feeds):
    """So that the constant folder gives the answer, and not a kernel."""
    weights = [tensor for tensor in model.graph.initializer if tensor.name not in feeds]
    weights += [onnx.numpy_helper.from_array(array, name) for name, array in feeds.items()]
    graph = onnx.helper.make_graph(model.graph.node, "folded", [], model.graph.output, weights)
    return onnx.helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import), {}


def optimized(model, feeds):
    return tensmith.optimize(model).model, feeds


@pytest.mark.parametrize("form", [as_written, with_dynamic_axes, with_inputs_as_constants, optimized])
@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.onnxtxt")))
def test_case_gives_its_expected_outputs(name, form):
    data = json.loads((FOLDER / f"{name}.json").read_text("utf-8"))
    inputs, expected = (
        {key: np.array(t["values"], t["dtype"]).reshape(t["shape"]) for key, t in data[part].items()}
        for part in ("inputs", "expected")
    )
    model, feeds = form(onnx.parser.parse_model((FOLDER / f"{name}.onnxtxt").read_text("utf-8")), inputs)
    outputs = tensmith.compile(model, strict=True).run(feeds)
    assert outputs.keys() == expected.keys()
    for key, array in expected.items():
        assert_same(outputs[key], array, rtol=1e-3, atol=1e-4)
