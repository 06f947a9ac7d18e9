"""Each test that takes `ort` runs on the real package too, which is what makes it a test of compatibility."""

import queue
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import tensmith
import tensmith.compat.onnxruntime as ours
from tensmith.frontend.source import load_source
from tensmith.tools.measure.oracle import ask_oracle
from tests.support import assert_same, parse, random

X = random(3, 2)
FEEDS = {"x": X, "k": np.array(2)}


@pytest.fixture(scope="module", params=[ours, onnxruntime], ids=["tensmith", "onnxruntime"])
def ort(request):
    return request.param


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    model = parse(
        """scaler (float[batch, 2] x, int64 k, float[2] bias) => (float[batch, 2] y, float[batch, 2] same) {
            f = Cast <to = 1> (k)
            h = Mul(x, f)
            y = Add(h, bias)
            same = Identity(x)
        }""",
        bias=np.ones(2, np.float32),
    )
    model.producer_name, model.doc_string = "tests", "scales"
    onnx.helper.set_model_props(model, {"character": "a\nb"})
    onnx.save(model, path := tmp_path_factory.mktemp("model") / "scaler.onnx")
    return path


@pytest.fixture(scope="module")
def session(ort, path):
    return ort.InferenceSession(path, providers=[("CPUExecutionProvider", {})])


def state(ort):
    return ort.capi.onnxruntime_pybind11_state


def test_a_model_is_a_string_or_bytes_and_the_class_can_be_extended(ort, path):
    class Own(ort.InferenceSession):
        pass

    for model in (str(path), path.read_bytes()):
        made = Own(model, sess_options=ort.SessionOptions(), providers=["CPUExecutionProvider"], provider_options=[{}])
        assert_same(made.run(["y"], FEEDS)[0], 2 * X + 1)


def test_outputs_come_as_asked_fresh_and_writable(ort, session):
    for names in (None, []):
        assert len(session.run(names, FEEDS, ort.RunOptions())) == 2
    same, y = session.run(["same", "y"], input_feed=FEEDS)
    assert_same(same, X)
    same[...] = y[...] = 0
    assert X.all()
    assert_same(session.run(None, FEEDS)[0], 2 * X + 1)


def test_nested_lists_take_the_inputs_type_and_defaults_can_be_overridden(session):
    (y,) = session.run(["y"], {"x": [[1, 2.5]], "k": np.array(2), "bias": np.zeros(2, np.float32)})
    assert_same(y, np.float32([[2, 5]]))


def test_the_session_describes_its_model(session):
    def described(args):
        return [(arg.name, arg.shape, arg.type) for arg in args]

    session.get_inputs()[0].shape[0] = 1
    assert described(session.get_inputs()) == [("x", ["batch", 2], "tensor(float)"), ("k", [], "tensor(int64)")]
    assert described(session.get_outputs())[0] == ("y", ["batch", 2], "tensor(float)")
    assert described(session.get_overridable_initializers()) == [("bias", [2], "tensor(float)")]
    meta = session.get_modelmeta()
    assert (meta.producer_name, meta.graph_name, meta.description) == ("tests", "scaler", "scales")
    assert (meta.custom_metadata_map, meta.version) == ({"character": "a\nb"}, 2**63 - 1)
    assert session.get_providers() == list(session.get_provider_options()) == ["CPUExecutionProvider"]


def test_sequences_and_optionals(ort):
    model = parse(
        """g (seq(double[?]) s, optional(bool[2]) o) => (seq(double[?]) t, bool has) {
            t = SequenceErase(s)
            has = OptionalHasElement(o)
        }""",
        opset=18,
    )
    made = ort.InferenceSession(model.SerializeToString())
    assert [arg.type for arg in made.get_inputs()] == ["seq(tensor(double))", "optional(tensor(bool))"]
    rest, has = made.run(None, {"s": [np.ones(2), np.zeros(3)]})
    assert [part.tolist() for part in rest] == [[1, 1]] and not has


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_options_have_the_same_fields_and_defaults(name):
    theirs, own = getattr(onnxruntime, name)(), getattr(ours, name)()
    for field in (f for f in dir(theirs) if not f.startswith("_") and not callable(getattr(theirs, f))):
        expected = getattr(theirs, field)
        assert getattr(own, field) == getattr(expected, "value", expected)
        setattr(own, field, expected)
    with pytest.raises(AttributeError):
        own.intra_op_threads = 1


@pytest.mark.parametrize("name", ["GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"])
def test_enums_have_the_same_members(name):
    assert {k: int(v) for k, v in getattr(onnxruntime, name).__members__.items()} == getattr(ours, name).__members__


def test_every_exception_exists():
    names = [n for n, x in vars(state(onnxruntime)).items() if isinstance(x, type) and issubclass(x, Exception)]
    assert len(names) > 10 and all(issubclass(getattr(state(ours), name), Exception) for name in names)


def test_session_options_take_effect(ort, path, tmp_path):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    options.add_free_dimension_override_by_name("batch", 3)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    made = ort.InferenceSession(path, options)
    assert made.get_inputs()[0].shape == [3, 2]
    assert made.get_session_options().get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert_same(onnxruntime.InferenceSession(tmp_path / "optimized.onnx").run(["y"], FEEDS)[0], 2 * X + 1)


def test_a_provider_that_is_not_there_is_a_warning(ort, path):
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        made = ort.InferenceSession(path, providers=["CUDAExecutionProvider", "CPUExecutionProvider"])
    assert made.get_providers() == ["CPUExecutionProvider"]


@pytest.mark.parametrize("change", [{"x": X.astype(np.float64)}, {"x": X.T}, {"x": X[0]}, {"other": X}])
def test_a_wrong_input_is_an_invalid_argument(ort, session, change):
    with pytest.raises(state(ort).InvalidArgument):
        session.run(None, FEEDS | change)


def test_other_failures_of_a_run(ort, session):
    with pytest.raises(ValueError, match=r"Required inputs \(\['k'\]\) are missing"):
        session.run(None, {"x": X})
    with pytest.raises(state(ort).InvalidArgument):
        session.run(["absent"], FEEDS)
    options = ort.RunOptions()
    options.terminate = True
    with pytest.raises(state(ort).Fail):
        session.run(None, FEEDS, options)


def test_failures_of_loading(ort, tmp_path):
    with pytest.raises(state(ort).NoSuchFile):
        ort.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(state(ort).InvalidProtobuf):
        ort.InferenceSession(b"not a model")
    with pytest.raises(state(ort).InvalidGraph):
        ort.InferenceSession(parse("g (float[2] x) => (float[2] y) { y = Add(x) }").SerializeToString())
    with pytest.raises(TypeError):
        ort.InferenceSession(3)


def test_values_and_bindings(ort, session):
    values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in FEEDS.items()}
    (y,) = session.run_with_ort_values(["y"], values)
    assert (y.shape(), y.data_type(), y.device_name()) == ([3, 2], "tensor(float)", "cpu")
    binding, target = session.io_binding(), np.zeros_like(X)
    binding.bind_input("x", "cpu", 0, np.float32, X.shape, X.ctypes.data)
    binding.bind_ortvalue_input("k", values["k"])
    binding.bind_output("y", "cpu", 0, np.float32, X.shape, target.ctypes.data)
    binding.bind_output("same")
    session.run_with_iobinding(binding)
    assert_same(target, 2 * X + 1)
    assert_same(binding.copy_outputs_to_cpu()[1], X)


def test_run_async_reports_results_and_failures(path):
    made, calls = ours.InferenceSession(path), queue.Queue()
    for feeds in (FEEDS, {}):
        made.run_async(["y"], feeds, lambda *arguments: calls.put(arguments), "mine")
        results, data, error = calls.get(timeout=30)
        assert (len(results), data, bool(error)) == (bool(feeds), "mine", not feeds)


def test_tensmith_is_never_its_own_oracle(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", ours)
    monkeypatch.setattr(ours.InferenceSession, "run", None)
    assert ask_oracle(load_source(path), FEEDS).engine == "onnxruntime"


def launch(*arguments, cwd):
    command = [sys.executable, "-m", "tensmith", "exec", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


@pytest.mark.parametrize("target", [["app/main.py"], ["-m", "app.main"]])
def test_exec_runs_a_program_on_tensmith_with_its_own_arguments(tmp_path, target):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/main.py").write_text(
        "import sys, importlib.util, onnxruntime as ort\n"
        "from onnxruntime.capi.onnxruntime_pybind11_state import Fail\n"
        "from onnxruntime.capi import _pybind_state\n"
        "assert Fail is ort.capi.onnxruntime_pybind11_state.Fail is _pybind_state.Fail\n"
        "assert importlib.util.find_spec('onnxruntime') and importlib.util.find_spec(__package__ or 'main')\n"
        "ort.disable_telemetry_events(), ort.set_default_logger_severity(3)\n"
        "print(__name__, ort.get_build_info().split()[0], ort.get_device(), *sys.argv[1:])\n"
        "sys.exit(7)\n"
    )
    done = launch(*target, "--help", "-m", "--", "x", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (7, "__main__ Tensmith CPU --help -m -- x\n"), done.stderr


def test_exec_shows_the_programs_own_traceback_and_names_a_missing_one(tmp_path):
    (tmp_path / "fails.py").write_text("raise OSError('mine')\n")
    done = launch("fails.py", cwd=tmp_path)
    assert done.returncode == 1 and done.stderr.count("File ") == 1 and done.stderr.endswith("OSError: mine\n")
    for arguments in (["absent.py"], ["-m", "absent"]):
        done = launch(*arguments, cwd=tmp_path)
        assert done.returncode == 2 and "absent" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("settings", "arithmetic"),
    [
        ({}, "fast"),
        ({"graph_optimization_level": ours.GraphOptimizationLevel.ORT_DISABLE_ALL}, "plain"),
        ({"use_deterministic_compute": True}, "plain"),
    ],
)
def test_options_that_ask_for_repeatable_answers_select_plain_arithmetic(path, monkeypatch, settings, arithmetic):
    asked, compile = [], tensmith.compile
    monkeypatch.setattr(tensmith, "compile", lambda *a, **k: asked.append(k["arithmetic"]) or compile(*a, **k))
    ours.InferenceSession(path, ours.SessionOptions(**settings))
    assert asked == [arithmetic]
