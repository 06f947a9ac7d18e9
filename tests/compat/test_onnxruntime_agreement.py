"""The same calls on the face and on the real package: their results, types and classes of errors are compared."""

import enum
import inspect
import pickle
import queue

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
import torch

import tensmith.compat.onnxruntime as ours
from tests.compat.onnxruntime_calls import (
    AFFINE,
    BOUND,
    FILES,
    MODELS,
    OURS,
    THEIRS,
    W,
    X,
    described,
    f32,
    in_a_folder,  # noqa: F401  (a fixture)
    state,
)
from tests.support import random


def updated(value, source):
    value.update_inplace(source)
    return value


def run_async(o, names):
    reports = queue.Queue()
    session = o.new("affine", intra_op_num_threads=2)
    session.run_async(names, MODELS["affine"][1], lambda *report: reports.put(report), "mine")
    results, data, error = reports.get(timeout=60)
    return results, data, bool(error)


def stopped(o):
    options = o.RunOptions()
    options.terminate = True
    return options


def bfloats(o):
    return o.OrtValue.ortvalue_from_numpy_with_onnx_type(W.astype(ml_dtypes.bfloat16).view(np.uint16), 16)


def about(value):
    return value.data_type(), value.element_type(), value.shape(), value.tensor_size_in_bytes(), value.has_value()


def fields(things, names):
    return [[getattr(thing, name) for name in names.split()] for thing in things]


def providers_after(o, *call):
    options = o.options(call)
    session = o.InferenceSession(MODELS["scalar"][0].SerializeToString(), options)
    return options.has_providers(), session.get_providers()


ANSWERED = {
    "all outputs": lambda o: o.run("affine"),
    "outputs in another order": lambda o: o.run("affine", ("turned", "y")),
    "an output twice": lambda o: (both := o.run("affine", ["y", "y"]), both[0] is both[1]),
    "None for a default": lambda o: o.run("affine", bias=None),
    "None for an unread input": lambda o: o.run("affine", unread=None),
    "None for an unknown input": lambda o: o.run("affine", other=None),
    "a strided array": lambda o: o.run("affine", x=X.T[::-1]),
    "an empty batch": lambda o: o.run("affine", x=X[:0]),
    "a value as a feed": lambda o: o.run("affine", x=o.value(X)),
    "a vector of one for a scalar": lambda o: o.run("scalar", x=f32([3])),
    "a list of one for a scalar": lambda o: o.run("scalar", x=[3]),
    "matrices for a scalar": lambda o: [o.run("scalar", x=x) for x in (X, random(3, 5), X[:1, :1])],
    "a scalar that broadcasts": lambda o: o.run("affine", k=np.array([2])),
    "a scalar that must stay one": lambda o: o.run("range", x=np.array([3])),
    "lists": lambda o: o.run("types", s=["é", ""], b=[1, 0, 2], i=[1.5, True]),
    "empty lists": lambda o: o.run("types", s=[], b=[], i=[]),
    "an array of text": lambda o: o.run("types", s=np.array(["a", "été"])),
    "objects for text": lambda o: o.run("types", s=np.array([b"a", 1, None, 2.5], object)),
    "a missing optional": lambda o: o.run("containers"),
    "None for an optional": lambda o: o.run("containers", o=None),
    "a list for an optional": lambda o: o.run("containers", o=[1, 2]),
    "maps": lambda o: o.run("maps"),
    "asynchronously": lambda o: [run_async(o, ["y"]), run_async(o, ["absent"])],
    "inputs": lambda o: [o.session(name).get_inputs() for name in ("affine", "containers", "maps", "types")],
    "inferred outputs": lambda o: [
        o.session(name).get_outputs() for name in ("affine", "vectors", "containers", "maps")
    ],
    "metadata": lambda o: fields(
        [o.session("affine").get_modelmeta()], "graph_name domain version custom_metadata_map"
    ),
    "fixed sizes": lambda o: o.new(
        "affine", *[("add_free_dimension_override_by_name", "batch", size) for size in (3, 4)]
    ).get_outputs(),
    "a shared weight": lambda o: o.run_with(
        "affine", *[("add_initializer", n, o.value(W)) for n in ("w", "bias", "no")]
    ),
    "an external weight": lambda o: o.run_with("external", ("add_external_initializers", ["w"], [o.value(W)])),
    "a file in memory": lambda o: o.run_with("external", (FILES, ["w.bin"], [W], [W.nbytes])),
    "a folder of weights": lambda o: o.run_with(
        "external", ("add_session_config_entry", "session.model_external_initializers_file_folder_path", "weights")
    ),
    "a provider in the options": lambda o: providers_after(o, "add_provider", "CPUExecutionProvider", {}),
    "a provider by its device": lambda o: providers_after(o, "add_provider_for_devices", o.get_ep_devices()[:1], {}),
    "a policy": lambda o: providers_after(
        o, "set_provider_selection_policy", o.OrtExecutionProviderDevicePolicy.PREFER_CPU
    ),
    "a delegate": lambda o: providers_after(o, "set_provider_selection_policy_delegate", lambda found, *_: found[:1]),
    "the CPU": lambda o: [(d.ep_name, d.device.type, d.ep_options) for d in o.get_ep_devices()[:1]],
    "devices": lambda o: [
        (d.device_id(), d.device_type(), d.device_vendor_id(), d.device_mem_type())
        for d in (o.OrtDevice.make(name, 1) for name in ("cpu", "cuda", "gpu", "npu", "dml", "cann", "webgpu"))
    ],
    "memory": lambda o: fields(
        [
            *o.session("affine").get_input_memory_infos(),
            *o.session("affine").get_output_memory_infos(),
            o.OrtMemoryInfo("Cuda", o.OrtAllocatorType.ORT_DEVICE_ALLOCATOR, 1, o.OrtMemType.DEFAULT),
        ],
        "name allocator_type mem_type device_id device_mem_type device_vendor_id",
    ),
    "arenas": lambda o: fields(
        [o.OrtArenaCfg({"max_mem": 3}), o.OrtArenaCfg(1, 0, 3, 4)],
        "max_mem arena_extend_strategy initial_chunk_size_bytes max_dead_bytes_per_chunk",
    ),
    "no trace": lambda o: (o.session("scalar").end_profiling(), o.session("scalar").get_profiling_start_time_ns()),
    "no tuning": lambda o: (o.session("scalar").get_tuning_results(), o.session("scalar").set_tuning_results([])),
    "a value": lambda o: [about(o.value(x)) for x in (X, X[:0], np.array(True), X.astype(np.float16))],
    "a value as an array": lambda o: (np.asarray(o.value(X)), np.array(o.value(X), np.float64)),
    "shared memory": lambda o: np.shares_memory(np.asarray(o.OrtValue.ortvalue_from_numpy(X)), X),
    "a new value": lambda o: [
        about(o.OrtValue.ortvalue_from_shape_and_type([2, 3], 7)),
        about(o.session("scalar").create_ortvalue_from_shape_and_type([2], f32, "cpu")),
    ],
    "bytes as another type": lambda o: (about(value := bfloats(o)), o.run("bfloat", x=value)),
    "packed bytes": lambda o: about(o.OrtValue.ortvalue_from_numpy_with_onnx_type(np.uint8([1, 2, 3]), 22)),
    "an update": lambda o: [updated(o.value(X), source) for source in (o.value(-X), X.T, X.ravel())],
    "DLPack out": lambda o: [(np.from_dlpack(o.value(x)), o.value(x).__dlpack_device__()) for x in (X, X > 2)],
    "DLPack in": lambda o: [o.OrtValue.from_dlpack(x) for x in (X, X.__dlpack__(), torch.tensor([True]), o.value(X))],
    "DLPack shares": lambda o: o.OrtValue.from_dlpack(X).data_ptr() == X.ctypes.data,
    "DLPack of bfloat16": lambda o: (
        str(torch.from_dlpack(bfloats(o))),
        o.run("bfloat", x=o.OrtValue.from_dlpack(torch.tensor(W).bfloat16())),
    ),
    "values in and out": lambda o: o.session("scalar").run_with_ort_values(None, {"x": o.value(f32(2))}),
    "bound outputs": lambda o: o.bound("affine", BOUND, turned=None, y=X).get_outputs(),
    "bound outputs, copied": lambda o: o.bound("affine", BOUND, turned=X, y=None).copy_outputs_to_cpu(),
    "bound outputs before a run": lambda o: o.bound("affine", {}, run=False, turned=None, y=X).get_outputs(),
}
REFUSED = {
    "None for an input that is read": lambda o: o.run("affine", x=None),
    "None for a sequence": lambda o: o.run("containers", s=None),
    "a scalar for a vector of one": lambda o: o.run("vectors", i=np.array(0)),
    "a number for a vector": lambda o: o.run("vectors", i=0),
    "a ragged list": lambda o: o.run("affine", x=[[1], [1, 2]]),
    "a number too large": lambda o: o.run("types", i=[2**40]),
    "a lone string": lambda o: o.run("types", s="a"),
    "numbers for text": lambda o: o.run("types", s=W),
    "a map for a tensor": lambda o: o.run("affine", x={1: 2.0}),
    "a weight as a feed": lambda o: o.run("affine", w=W),
    "sizes that do not broadcast": lambda o: o.run("vectors", z=f32([1, 2, 3])),
    "an index out of range": lambda o: o.run("vectors", i=np.array([7])),
    "an inner value as an output": lambda o: o.run("affine", ["h"]),
    "a name for a list of names": lambda o: o.run("affine", "turned"),
    "a list of feeds": lambda o: o.session("scalar").run(None, [X]),
    "a number for run options": lambda o: o.session("scalar").run(None, MODELS["scalar"][1], 3),
    "providers for options": lambda o: o.InferenceSession(AFFINE.SerializeToString(), ["CPUExecutionProvider"]),
    "an empty model": lambda o: o.InferenceSession(b""),
    "an unknown operator": lambda o: o.new("unknown"),
    "missing external data": lambda o: o.new("external"),
    "a cancelled load": lambda o: o.new("scalar", ("set_load_cancellation_flag", True)),
    "an array as a weight": lambda o: o.options(("add_initializer", "w", W)),
    "a weight twice": lambda o: o.options(*[("add_initializer", "w", o.value(W))] * 2),
    "a name without a weight": lambda o: o.options(("add_external_initializers", ["w"], [])),
    "a weight that is not external": lambda o: o.new("affine", ("add_external_initializers", ["w"], [o.value(W)])),
    "a weight of another shape": lambda o: o.new("external", ("add_external_initializers", ["w"], [o.value(X)])),
    "a short file": lambda o: o.new("external", (FILES, ["w.bin"], [W], [4])),
    "another file": lambda o: o.new("external", (FILES, ["v.bin"], [W], [8])),
    "an unknown provider": lambda o: o.options(("add_provider", "Unheard", {})),
    "no device": lambda o: o.options(("add_provider_for_devices", [], {})),
    "a library of operators": lambda o: o.options(("register_custom_ops_library", "absent.so")),
    "an unknown entry": lambda o: o.options().get_session_config_entry("absent"),
    "a value on a GPU": lambda o: o.OrtValue.ortvalue_from_numpy(X, "cuda"),
    "a negative size": lambda o: o.OrtValue.ortvalue_from_shape_and_type([-2], f32),
    "an unknown type": lambda o: o.OrtValue.ortvalue_from_shape_and_type([2], 999),
    "bytes as a wider type": lambda o: o.OrtValue.ortvalue_from_numpy_with_onnx_type(np.uint8([1, 2]), 10),
    "an update of another size": lambda o: updated(o.value(X), W),
    "an update from a list": lambda o: updated(o.value(W), [1, 2]),
    "DLPack of a number": lambda o: o.OrtValue.from_dlpack(3),
    "DLPack with gaps": lambda o: o.OrtValue.from_dlpack(random(3, 3)[:, :2]),
    "no bound output": lambda o: o.bound("affine", BOUND),
    "an unknown bound output": lambda o: o.bound("affine", BOUND, absent=None),
    "an unbound input": lambda o: o.bound("affine", {"x": X}, y=None),
    "a bound input of another rank": lambda o: o.bound("affine", BOUND | {"x": W}, y=None),
    "a buffer of another shape": lambda o: o.bound("affine", BOUND, y=X[:1]),
    "a buffer of another type": lambda o: o.bound("affine", BOUND, y=X.astype(np.float64)),
    "a stopped bound run": lambda o: o.session("affine").run_with_iobinding(o.bound("affine", BOUND, y=X), stopped(o)),
}
# ONNX Runtime refuses these, and programs written for Tensmith may rely on them. Each stands beside its usual form.
TOLERATED = {
    "a number": (lambda o: o.run("scalar", x=1.0), lambda o: o.run("scalar")),
    "a NumPy scalar": (lambda o: o.run("scalar", x=f32(1)), lambda o: o.run("scalar")),
    "a tuple": (lambda o: o.run("vectors", x=(5, 6)), lambda o: o.run("vectors")),
    "a PyTorch tensor": (lambda o: o.run("affine", x=torch.tensor(X)), lambda o: o.run("affine")),
    "a list for a default": (lambda o: o.run("affine", bias=[5, 6]), lambda o: o.run("affine", bias=W)),
    "lists in a sequence": (lambda o: o.run("containers", s=[[5, 6], [1]]), lambda o: o.run("containers")),
    "an array of bfloat16": (lambda o: o.run("bfloat", x=W.astype(ml_dtypes.bfloat16)), lambda o: [W]),
    "a value from a list": (lambda o: o.OrtValue.ortvalue_from_numpy([1.0]), lambda o: o.value([1.0])),
    "an older keyword": (lambda o: o.value(X).update_inplace(np_arr=X), lambda o: None),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("call", ANSWERED.values(), ids=ANSWERED)
def test_both_give_the_same_answer(call):
    assert described(call(OURS)) == described(call(THEIRS))


@pytest.mark.parametrize("call", REFUSED.values(), ids=REFUSED)
def test_both_raise_the_same_class_of_error(call):
    with pytest.raises(Exception) as theirs:
        call(THEIRS)
    expected = getattr(state, theirs.type.__name__, theirs.type)
    with pytest.raises(expected) as own:
        call(OURS)
    assert type(pickle.loads(pickle.dumps(own.value))) is own.type


@pytest.mark.parametrize(("call", "usual"), TOLERATED.values(), ids=TOLERATED)
def test_the_face_accepts_more(call, usual):
    with pytest.raises((RuntimeError, TypeError)):
        call(THEIRS)
    assert described(call(OURS)) == described(usual(THEIRS))


@pytest.mark.parametrize(
    "name",
    ["None for an input that is read", "a ragged list", "sizes that do not broadcast", "a buffer of another type"],
)
def test_every_wrong_input_is_also_an_invalid_argument(name):
    with pytest.raises(state.InvalidArgument):
        REFUSED[name](OURS)


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_every_public_name_exists():
    names = {name for name in public(onnxruntime) if not inspect.ismodule(getattr(onnxruntime, name))}
    assert names - public(ours) == {"import_capi_exception"}
    session = OURS.session("scalar")
    # Some attributes belong to the instances.
    examples = [session.get_inputs()[0], session.get_modelmeta(), session.get_input_memory_infos()[0]]
    examples += [device := ours.get_ep_devices()[0], device.device, ours.OrtArenaCfg({})]
    examples = {type(example).__name__: example for example in examples}
    for name in (name for name in names if isinstance(getattr(onnxruntime, name), type)):
        theirs, own = getattr(onnxruntime, name), examples.get(name, getattr(ours, name))
        if isinstance(own, enum.EnumType):
            assert {k: (int(v), str(v)) for k, v in theirs.__members__.items()} == {
                k: (int(v), str(v)) for k, v in own.__members__.items()
            }
        else:
            assert [member for member in public(theirs) if not hasattr(own, member)] == [], name
