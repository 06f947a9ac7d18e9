import sys

import numpy as np
import onnx
import pytest

import tensmith
from tests.tools.measure.models import WEIGHT, dense, parse


@pytest.mark.parametrize("oracle", ["onnxruntime", "onnx.reference"])
def test_a_model_with_external_data_passes_and_a_changed_node_is_found(tmp_path, monkeypatch, oracle):
    if oracle == "onnx.reference":
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    path = tmp_path / "m.onnx"
    onnx.save(dense(), path, save_as_external_data=True, size_threshold=0)
    result = tensmith.verify(path, batch=3)
    assert result and (result.against, result.shapes) == (oracle, {"x": (3, 7)})

    result = tensmith.verify(dense(offset=0.75), path, inputs={"x": np.zeros((2, 7), np.float32)})
    assert not result and result.status == "failed"
    assert (result.outputs[0].largest_error, result.outputs[0].first_index) == (0.25, (0, 0))
    assert (result.first_node.node, result.first_node.op) == ("make_s", "Add")


def test_a_second_model_may_use_other_names():
    text = "g (float[n, 7] a) => (float[n, 5] z) { t = Gemm(a, w, b) z = Relu(t) }"
    other = parse(text, w=WEIGHT, b=np.full(5, 0.5, np.float32))
    assert tensmith.verify(dense(), other, batch=3)
    result = tensmith.verify(dense(offset=2), other)
    assert result.status == "failed" and result.first_node is None and "no value names in common" in result.note


def test_nan_fails_and_its_origin_is_named():
    model = parse("g (float[50] x) => (float[50] y) { r = Sqrt(x) y = Add(r, x) }")
    result = tensmith.verify(model)
    assert result.status == "failed" and result.first_node.op == "Sqrt" and "NaN" in str(result)


def test_made_up_inputs_that_the_model_rejects_leave_it_unchecked():
    model = parse("g (float[n, m] x) => (float[n, 5] y) { y = MatMul(x, w) }", w=WEIGHT)
    result = tensmith.verify(model)
    assert not result and result.status == "unchecked" and "made up" in result.note
    assert tensmith.verify(model, shapes={"x": (2, 7)})


def test_a_mistake_in_given_inputs_raises():
    with pytest.raises(tensmith.InputError, match='"x"'):
        tensmith.verify(dense(), inputs={"x": np.zeros((2, 8), np.float32)})
