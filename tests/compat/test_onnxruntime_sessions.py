"""What the face does of its own: refusals and warnings, saved models, bindings, traces and ending a run."""

import json
import pickle
import queue
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import tensmith.compat.onnxruntime as ours
from tensmith.runtime import segment
from tensmith.runtime.device.vendors import INTERPRETER
from tests.compat.onnxruntime_calls import (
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
from tests.support import assert_same, needs_triton, parse, random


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


@pytest.mark.parametrize("device", ["cpu", pytest.param(INTERPRETER, marks=needs_triton)])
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
