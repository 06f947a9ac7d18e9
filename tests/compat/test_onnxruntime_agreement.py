"""The same calls on the face and on the real package: their results, types and classes of errors are compared."""

import enum
import inspect
import json
import pickle
import queue
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import tensmith.compat.onnxruntime as ours
from tensmith.runtime import segment
from tensmith.runtime.device.vendors import INTERPRETER
from tests.support import assert_same, parse, random

f32, state = np.float32, ours.capi.onnxruntime_pybind11_state
X, W = f32([[1, 2], [3, 4]]), f32([5, 6])
AFFINE = parse(
    """g (float[batch, 2] x, int64 k, float[2] bias, float[n, 3] unread) => (float[batch, 2] y, float[] turned) {
        f = Cast <to = 1> (k)  h = Mul(x, f)  g = Add(h, bias)  y = Mul(g, w)  turned = Transpose(x) }""",
    bias=np.ones(2, f32),
    w=f32([1, -1]),
)
EXTERNAL = onnx.ModelProto.FromString(AFFINE.SerializeToString())
onnx.external_data_helper.set_external_data(EXTERNAL.graph.initializer[1], "w.bin")
EXTERNAL.graph.initializer[1].ClearField("raw_data")
MAPS = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 1]>
    g (map(int64, float[]) x) => (seq(map(string, float[])) y) {
        row = ai.onnx.ml.DictVectorizer <int64_vocabulary = [3, 4]> (x)
        y = ai.onnx.ml.ZipMap <classlabels_strings = ["a", "b"]> (row) }""")
# Each model, with inputs that it accepts.
MODELS = {
    "affine": (AFFINE, {"x": X, "k": np.array(2), "unread": np.zeros((1, 3), f32)}),
    "external": (EXTERNAL, {"x": X, "k": np.array(2), "unread": None}),
    "scalar": (parse("g (float x) => (float y) { y = Neg(x) }"), {"x": np.array(1, f32)}),
    "range": (parse("g (int64 x) => (int64[?] y) { y = Range(a, x, b) }", a=0, b=1), {}),
    "vectors": (
        parse("""g (float[n] x, float[m] z, int64[1] i) => (float[?] y, float[1] picked, int64[?, ?] places) {
            y = Add(x, z)  picked = Gather(x, i)  places = NonZero(x) }"""),
        {"x": W, "z": W, "i": np.array([0])},
    ),
    "types": (
        parse("""g (string[n] s, bool[m] b, int32[k] i) => (string[n] t, bool[m] c, int32[k] j) {
            t = Identity(s)  c = Not(b)  j = Neg(i) }"""),
        {"s": ["a"], "b": [True], "i": [1]},
    ),
    "containers": (
        parse(
            """g (seq(float[?]) s, optional(float[2]) o) => (seq(float[?]) t, bool has, optional(float[2]) p) {
                t = SequenceErase(s)  has = OptionalHasElement(o)  p = Identity(o) }""",
            opset=18,
        ),
        {"s": [W, X[0, :1]]},
    ),
    "maps": (MAPS, {"x": {4: 2.0}}),
    "bfloat": (parse("g (bfloat16[n] x) => (float[n] y) { y = Cast <to = 1> (x) }"), {}),
    "unknown": (parse("g (float[1] x) => (float[1] y) { y = Unheard(x) }"), {}),
    "swap": (parse("g (float[n, 2] a, float[n, 2] b) => (float[n, 2] c, float[n, 2] d) { c = Neg(a) d = Abs(b) }"), {}),
}


class Calls:
    """Shorthands for one of the two packages, whose other names it passes on."""

    def __init__(self, ort):
        self.ort, self._kept = ort, []  # ONNX Runtime does not keep alive the values that it is lent.
        self.session = cache(self.new)

    def __getattr__(self, name):
        return getattr(self.ort, name)

    def new(self, model, *calls, **fields):
        return self.ort.InferenceSession(MODELS[model][0].SerializeToString(), self.options(*calls, **fields))

    def options(self, *calls, **fields):
        options = self.ort.SessionOptions()
        for name, value in ({"log_severity_level": 4} | fields).items():
            setattr(options, name, value)
        for method, *arguments in calls:
            getattr(options, method)(*arguments)
        return options

    def run(self, model, names=None, **changes):
        return self.session(model).run(names, MODELS[model][1] | changes)

    def run_with(self, model, *calls):
        return self.new(model, *calls).run(None, MODELS[model][1])

    def value(self, array):
        self._kept.append(self.ort.OrtValue.ortvalue_from_numpy(np.array(array)))
        return self._kept[-1]

    def bound(self, model, inputs, run=True, **outputs):
        binding = self.session(model).io_binding()
        for name, array in inputs.items():
            binding.bind_ortvalue_input(name, self.value(array))
        for name, array in outputs.items():
            binding.bind_output(name) if array is None else binding.bind_ortvalue_output(name, self.value(array))
        if run:
            self.session(model).run_with_iobinding(binding)
        self._kept.append(binding)
        return binding


OURS, THEIRS = Calls(ours), Calls(onnxruntime)
BOUND = {"x": X, "k": np.array(2)}
FILES = "add_external_initializers_from_files_in_memory"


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


def described(result):
    """With every type spelled out, since `==` takes 1 for 1.0 and True."""
    if isinstance(result, np.ndarray):
        return "array", result.dtype.name, result.shape, described(result.tolist())
    if isinstance(result, list | tuple | dict):
        return type(result), [described(part) for part in (result.items() if isinstance(result, dict) else result)]
    if type(result).__name__ == "OrtValue":
        return "value", result.has_value() and described(result.numpy())
    return type(result).__name__, str(result)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("weights").mkdir()
    W.tofile("weights/w.bin")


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


@pytest.mark.parametrize(
    "call",
    [
        lambda o: o.SparseTensor.sparse_coo_from_numpy(),
        lambda o: o.LoraAdapter(),
        lambda o: o.RunOptions().add_active_adapter(None),
        lambda o: o.ModelCompiler(o.SessionOptions(), "model.onnx"),
        lambda o: o.register_execution_provider_library("name", "library.so"),
        lambda o: o.session("scalar").get_provider_graph_assignment_info(),
        lambda o: o.session("scalar").io_binding().bind_input("x", "cpu", 0, 22, [8], X.ctypes.data),
    ],
)
def test_what_is_not_offered_raises(call):
    with pytest.raises(state.NotImplemented):
        call(OURS)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda o: o.new("scalar", log_severity_level=0), "no log"),
        (lambda o: o.set_default_logger_callback(print), "no log"),
        (lambda o: o.new("scalar", optimized_model_filepath="model.ort"), "saved as ONNX"),
        (lambda o: o.new("scalar", ("add_session_config_entry", "ep.context_enable", "1")), "tensmith build"),
        (lambda o: o.create_and_register_allocator(None, o.OrtArenaCfg({"max_mem": 1})), "memory_limit"),
        (lambda o: o.session("scalar").set_tuning_results([{}]), "tune"),
        (lambda o: o.session("scalar").set_providers(["CPUExecutionProvider"] * 2), "twice"),
    ],
)
def test_what_has_no_effect_warns(call, words):
    with pytest.warns(UserWarning, match=words):
        call(OURS)


def test_a_file_in_the_ort_format_is_named_as_such():
    THEIRS.new("scalar", optimized_model_filepath="model.ort")
    with pytest.raises(state.InvalidProtobuf, match=r"\.ort format"):
        ours.InferenceSession("model.ort")


def test_a_weight_of_another_shape_is_refused():
    with pytest.raises(state.Fail, match=r'"w" is float32 \(2,\)'):
        OURS.new("affine", ("add_initializer", "w", OURS.value(X)))


def test_the_saved_model_has_the_supplied_weights():
    OURS.new("external", (FILES, ["w.bin"], [W], [8]), optimized_model_filepath="saved.onnx")
    expected = THEIRS.run_with("affine", ("add_initializer", "w", THEIRS.value(W)))
    assert_same(onnxruntime.InferenceSession("saved.onnx").run(None, MODELS["affine"][1])[0], expected[0])


def test_the_global_pool_sets_the_threads_of_those_that_ask_for_it():
    ours.set_global_thread_pool_sizes(3)
    try:
        own, shared = (OURS.new("scalar", intra_op_num_threads=1, use_per_session_threads=x) for x in (True, False))
    finally:
        ours.set_global_thread_pool_sizes()
    assert (own._model.threads, shared._model.threads) == (1, 3)


def test_a_session_survives_pickling():
    session = pickle.loads(pickle.dumps(OURS.new("scalar", enable_profiling=True)))
    assert_same(session.run(None, {"x": W})[0], -W)


@pytest.mark.parametrize("o", [OURS, THEIRS], ids=["tensmith", "onnxruntime"])
def test_an_output_may_be_bound_to_its_input(o):
    session, a, b = o.session("swap"), o.OrtValue.from_dlpack(tensor := torch.tensor(X)), o.value(-X)
    binding = session.io_binding()
    for source, target, value in ("a", "c", a), ("b", "d", b):
        binding.bind_ortvalue_input(source, value)
        binding.bind_ortvalue_output(target, value)
    for sign in -1, 1, -1:
        session.run_with_iobinding(binding)
        assert_same(tensor.numpy(), sign * X)
        assert_same(b.numpy(), X)


def test_outputs_may_be_bound_to_each_others_inputs():
    memory = random(5, 2)
    before, binding = memory.copy(), OURS.session("swap").io_binding()
    for name, rows in {"a": memory[:2], "b": memory[2:4]}.items():
        binding.bind_cpu_input(name, rows)
    for name, rows in {"c": memory[3:], "d": memory[1:3]}.items():
        binding.bind_output(name, "cpu", 0, f32, rows.shape, rows.ctypes.data)
    OURS.session("swap").run_with_iobinding(binding)
    assert_same(memory, np.concatenate([before[:1], abs(before[2:4]), -before[:2]]))


def test_a_failed_run_fills_no_buffer():
    binding = OURS.bound("affine", BOUND, run=False, y=X, turned=W)
    with pytest.raises(RuntimeError, match='"turned"'):
        OURS.session("affine").run_with_iobinding(binding)
    assert_same(binding.get_outputs()[0].numpy(), X)


def trace_of(session, feeds):
    results = [session.run(None, each) for each in feeds]
    name = session.end_profiling()
    assert name.startswith("weights/trace_") and session.end_profiling() == ""
    results.append(session.run(None, feeds[0]))
    return results, json.loads(Path(name).read_text())


@pytest.mark.parametrize("device", ["cpu", INTERPRETER])
def test_a_trace_has_the_events_that_onnx_runtimes_has(device, monkeypatch):
    monkeypatch.setattr("tensmith.compat.onnxruntime._session.compile_options", lambda _: {"device": device})
    feeds = [MODELS["affine"][1], MODELS["affine"][1] | {"bias": W}]  # The second needs another program.
    (results, own), (expected, theirs) = (
        trace_of(o.new("affine", enable_profiling=True, profile_file_prefix="weights/trace"), feeds)
        for o in (OURS, THEIRS)
    )
    assert described(results) == described(expected)
    assert {frozenset(event) for event in own} == {frozenset(event) for event in theirs}
    for events in own, theirs:
        runs = [(e["ts"], e["ts"] + e["dur"]) for e in events if e["name"] == "model_run"]
        kernels = [e for e in events if e["cat"] == "Node" and e["name"].endswith("_kernel_time")]
        assert len(runs) == 2 and all(any(start <= e["ts"] <= end for e in kernels) for start, end in runs)
        assert all(e["args"]["op_name"] and e["args"]["provider"] == "CPUExecutionProvider" for e in kernels)


def test_a_trace_is_finished_when_its_session_goes():
    OURS.new("scalar", enable_profiling=True).run(None, MODELS["scalar"][1])
    (path,) = Path().glob("onnxruntime_profile_*.json")
    assert "model_run" in [event["name"] for event in json.loads(path.read_text())]


class StopsLater:
    """Run options that are stopped while the run is in flight, with no clock to depend on."""

    looks = 0

    @property
    def terminate(self):
        self.looks += 1
        return self.looks > 5


@pytest.mark.parametrize(
    "graph",
    [
        "{ a = MatMul(x, x)  b = MatMul(a, x)  c = MatMul(b, a)  d = MatMul(c, b)  e = MatMul(d, c) y = MatMul(e, d) }",
        """{ y = Loop(turns, , x) <body = b (int64 i, bool go, float[64, 64] v) => (bool on, float[64, 64] w) {
            on = Identity(go)  w = Tanh(v) }> }""",
    ],
    ids=["kernels", "loop"],
)
def test_terminate_ends_a_run_in_flight_on_any_thread(graph, monkeypatch):
    monkeypatch.setattr(segment, "PIECE_WORK", 1000)
    model = parse(f"g (float[64, 64] x) => (float[64, 64] y) {graph}", turns=200).SerializeToString()
    session, feeds, reports = ours.InferenceSession(model), {"x": random(64, 64) / 8}, queue.Queue()
    for _ in range(2):  # A second call takes a shorter way.
        session.run_async(None, feeds, lambda *report: reports.put(report), None, StopsLater())
        assert "terminate" in reports.get(timeout=60)[2]
        expected = onnxruntime.InferenceSession(model).run(None, feeds)[0]
        assert_same(session.run(None, feeds, ours.RunOptions())[0], expected, atol=1e-4)
