"""Small models, and short ways to call the face or the real package on them."""

from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import tensmith.compat.onnxruntime as ours
from tests.support import parse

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


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("weights").mkdir()
    W.tofile("weights/w.bin")


def described(result):
    """With every type spelled out, since `==` takes 1 for 1.0 and True."""
    if isinstance(result, np.ndarray):
        return "array", result.dtype.name, result.shape, described(result.tolist())
    if isinstance(result, list | tuple | dict):
        return type(result), [described(part) for part in (result.items() if isinstance(result, dict) else result)]
    if type(result).__name__ == "OrtValue":
        return "value", result.has_value() and described(result.numpy())
    return type(result).__name__, str(result)
