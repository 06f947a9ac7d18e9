import numpy as np
import onnx
import pytest
import torch

import tensmith
from tensmith.compat.infinitensor import OnnxStub, backend
from tests.support import assert_same, onnxruntime_outputs, parse, random

WEIGHT = random(3, 2)


@pytest.fixture
def stub():
    text = "g (float[n, 3] x) => (float[n, 2] y) { p = MatMul(x, w) same = Identity(p) y = Relu(same) }"
    return OnnxStub(parse(text, w=WEIGHT), backend.cpu_runtime())


def test_a_program_for_pyinfinitensor(stub):
    assert (stub.getShape("x"), stub.getShape("y")) == ([1, 3], [1, 2])
    stub.init()
    stub.optimize()
    x, (given,), (result,) = random(5, 3), stub.inputs.values(), stub.outputs.values()
    stub.set_input([[5, 3]])
    assert (given.shape(), result.shape(), given.dtype()) == ([5, 3], [5, 2], onnx.TensorProto.FLOAT)
    given.copyin_float(x.ravel().tolist())
    stub.init()
    stub.run()
    stub.init()
    assert_same(np.array(result.copyout_float(), np.float32), np.maximum(x @ WEIGHT, 0).ravel())
    given.copyin_numpy(-x)
    stub.run_with_cudagraph()
    assert_same(result.copyout_numpy(), np.maximum(-x @ WEIGHT, 0))
    assert stub.get_perf_time() > 0


def test_tuning_keeps_the_values(stub):
    stub.inputs["x"].copyin_numpy(x := random(1, 3))
    stub.tune()
    stub.run()
    assert_same(stub.outputs["y"].copyout_numpy(), np.maximum(x @ WEIGHT, 0))


def test_to_onnx_gives_the_optimized_graph_once_asked(stub):
    assert len(stub.to_onnx("first").graph.node) == 3
    stub.optimize()
    model, x = stub.to_onnx("second"), random(4, 3)
    assert (model.graph.name, len(model.graph.node)) == ("second", 2)
    assert_same(onnxruntime_outputs(model, {"x": x})[0], np.maximum(x @ WEIGHT, 0))


@pytest.mark.parametrize("kind", ["int32", "int64", "int8", "uint8"])
def test_integer_lists(kind):
    stub = OnnxStub(parse(f"g ({kind}[2, 2] x) => ({kind}[2, 2] y) {{ y = Transpose(x) }}"), backend.cpu_runtime())
    top = int(np.iinfo(kind).max)
    getattr(stub.inputs["x"], f"copyin_{kind}")([0, top, 2, 3])
    stub.run()
    assert getattr(stub.outputs["y"], f"copyout_{kind}")() == [0, 2, top, 3]


def test_arrays_are_copied(stub):
    x = random(1, 3)
    stub.inputs["x"].copyin_numpy(x)
    x[:] = stub.inputs["x"].copyout_numpy()[:] = 0
    assert_same(stub.inputs["x"].copyout_numpy(), random(1, 3))


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda stub: stub.inputs["x"].copyin_float([1.0, 2.0]), "takes 3 values"),
        (lambda stub: stub.inputs["x"].copyin_int64([1, 2, 3]), "holds float32"),
        (lambda stub: stub.inputs["x"].copyin_numpy(random(2, 3)), "set_input"),
        (lambda stub: stub.set_input([[2, 4]]), "cannot have shape"),
        (lambda stub: stub.getShape("z"), "no input or output"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(stub, mistake, words):
    with pytest.raises(tensmith.InputError, match=words):
        mistake(stub)
    assert stub.getShape("x") == [1, 3]


@pytest.mark.parametrize(("runtime", "device"), [(backend.cuda_runtime, "cuda"), (backend.bang_runtime, "mlu")])
def test_an_absent_device_is_an_error(runtime, device):
    if hasattr(torch, device) and getattr(torch, device).is_available():
        pytest.skip(f"this machine has {device}")
    with pytest.raises(tensmith.TensmithError, match=f"(?i){device}"):
        runtime()


def test_an_array_of_int8_fills_a_tensor_of_bools():
    stub = OnnxStub(parse("g (bool[2] x) => (bool[2] y) { y = Not(x) }"), backend.cpu_runtime())
    stub.inputs["x"].copyin_numpy(np.int8([0, 1]))
    stub.run()
    assert stub.outputs["y"].copyout_int8() == [1, 0]
