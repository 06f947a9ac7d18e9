"""Each tool takes a precision, keeps it, and says what became of it."""

import json
import pickle
from dataclasses import replace

import numpy as np
import onnx
import pytest

import tensmith
from tensmith.backends.cpu.isa import INSTRUCTION_SETS, best_for_host
from tensmith.cli.main import main
from tensmith.compat import onnxruntime
from tensmith.compiler import tuning
from tensmith.tools.measure import benchmarking, verification
from tensmith.tools.measure.engines import Job, import_peer, open_engine
from tensmith.tools.measure.worker import Worker
from tests.support import parse, random

with_int16 = pytest.mark.skipif(
    not replace(best_for_host(), precision="int16").narrow, reason="int16 does not gain here"
)
X, W = random(96, 256), random(256, 192)


def product(w=W):
    return parse("g (float[96, 256] x) => (float[96, 192] y) { y = MatMul(x, w) }", w=w)


def is_rounded_to_int16(y):
    exact = X.astype(float) @ W
    return 1e-5 < np.linalg.norm(y - exact) / np.linalg.norm(exact) < 1e-3


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(product(), "m.onnx")

    def run(line, status=0):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        assert (stop.value.code or 0) == status
        return capsys.readouterr().out

    return run


def test_another_processor_keeps_the_precision(command):
    assert ": bf16" in command("inspect m.onnx --cpu zen4 --precision bf16")
    assert json.loads(command("build m.onnx -o m.tsm --cpu avx2 --precision int16 --json"))["precision"] == "int16"
    assert json.loads(command("inspect m.tsm --json"))["precision"] == "int16"
    assert "runs in float32, because avx2 is no faster" in command("build m.onnx -o m.tsm --cpu avx2 --precision bf16")
    command("inspect m.tsm --precision int16", status=2)


@with_int16
def test_a_built_file_is_verified_and_profiled_at_its_own_precision(command):
    command("build m.onnx -o m.tsm --precision int16")
    assert json.loads(command("verify m.tsm m.onnx --json"))["hostile"] == ["blank regions", "one NaN"]
    report = json.loads(command("profile m.tsm --runs 1 --json"))
    (kernel,) = report["kernels"]
    assert report["share_in_16_bits"] == 1 and "100.0% of the FLOPs ran in int16" in report["note"]
    compute, memory = (kernel[rate] / report[f"peak_{rate}"] for rate in ("gflops_per_second", "gigabytes_per_second"))
    assert kernel["share_of_peak"] == pytest.approx(max(compute / 2, memory))


def test_profile_says_when_a_precision_runs_in_float32(command, monkeypatch):
    for module in ("options", "tools.measure.profile"):
        monkeypatch.setattr(f"tensmith.{module}.best_for_host", lambda: INSTRUCTION_SETS["plain"])
    assert "ran in float32: bf16 is no faster on this processor" in command("profile m.onnx --precision bf16 --runs 1")


@with_int16
def test_verify_finds_one_quiet_row_that_is_wrong(monkeypatch):
    x = X.copy()
    x[5] *= 1e-3
    assert tensmith.verify(product(), inputs={"x": x}, precision="int16", hostile=False)
    model = tensmith.compile(product(), precision="int16")
    y = model(x)
    y[5] *= 1.02
    monkeypatch.setattr(model, "run", lambda feeds: {"y": y})
    monkeypatch.setattr(verification, "load_or_compile", lambda *_, **__: model)
    result = tensmith.verify(product(), inputs={"x": x}, precision="int16", hostile=False)
    assert not result and result.outputs[0].first_index[0] == 5


@with_int16
def test_pickles_limits_and_tuning_keep_the_precision(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSMITH_CACHE", str(tmp_path))
    monkeypatch.setenv("TENSMITH_CACHE_MB", "100")
    tournaments = []
    monkeypatch.setattr(tuning, "_tournament", lambda first, *_: tournaments.append(first.isa.precision) or [])
    tensmith.compile(product(), tune=True)
    for _ in range(2):
        model = tensmith.compile(product(), precision="int16", tune=True, memory_limit="20MB")
    assert tournaments == ["fp32", "int16"]
    assert is_rounded_to_int16(pickle.loads(pickle.dumps(model))(X))


@with_int16
def test_a_session_takes_the_precision_of_exec_unless_it_is_to_be_deterministic(monkeypatch):
    monkeypatch.setattr(onnxruntime.InferenceSession, "_usual_precision", "int16")
    options = onnxruntime.SessionOptions()
    for options.use_deterministic_compute in (False, True):
        (y,) = onnxruntime.InferenceSession(product().SerializeToString(), options).run(None, {"x": X})
        assert is_rounded_to_int16(y) != options.use_deterministic_compute


def test_a_session_s_fast_math_entry_allows_bfloat16(monkeypatch):
    asked, compile = [], tensmith.compile
    monkeypatch.setattr(
        tensmith, "compile", lambda source, **options: asked.append(options) or compile(source, **options)
    )
    options = onnxruntime.SessionOptions()
    for value in "01":
        options.add_session_config_entry("mlas.enable_gemm_fastmath_arm64_bfloat16", value)
        onnxruntime.InferenceSession(product().SerializeToString(), options)
    assert [each["precision"] for each in asked] == ["fp32", "bf16"]


@pytest.mark.parametrize(
    ("precision", "at_default", "hint"), [("fp32", False, "f32"), ("int16", False, "bf16"), ("fp32", True, None)]
)
def test_openvino_is_given_the_like_precision(command, monkeypatch, precision, at_default, hint):
    core, given = import_peer("openvino").Core, []
    get, compile = core.get_property, core.compile_model
    monkeypatch.setattr(core, "get_property", lambda *a: ["BF16"] if a[2] == "OPTIMIZATION_CAPABILITIES" else get(*a))
    monkeypatch.setattr(core, "compile_model", lambda *a: given.append(a[3]) or compile(*a[:3]))
    open_engine(Job("openvino", "m.onnx", {"x": X}, 1, options={"precision": precision}, at_default=at_default))
    assert given[0].get("INFERENCE_PRECISION_HINT") == hint


def test_a_peer_is_also_shown_at_its_default(command, monkeypatch):
    """The peer here would choose bfloat16, and be off by a hundredth in it."""
    onnx.save(product(W * np.float32(1.01)), "coarse.onnx")

    def worker(job):
        started = Worker(replace(job, path="coarse.onnx") if job.at_default else job)
        if job.engine != "tensmith":
            precision = "bf16" if job.at_default else "fp32"
            started.started = replace(started.started, precision=precision, default_precision="bf16")
        return started

    monkeypatch.setattr(benchmarking, "Worker", worker)
    report = json.loads(command("bench m.onnx --against onnxruntime --runs 1 --json"))
    ours, (pinned,), (default,) = report["tensmith"], report["peers"], report["peers_at_default"]
    assert report["speedup"] == pinned["median_ms"] / ours["median_ms"] and report["float32_engine"] == "onnxruntime"
    assert default["precision"] == "bf16" and default["error_against_float32"] == pytest.approx(0.01, rel=0.01)
    assert ours["error_against_float32"] < 1e-5 and default["mismatch"] is None


@with_int16
def test_alone_in_16_bits_the_error_is_against_our_own_float32():
    result = tensmith.benchmark(product(), precision="int16", runs=1)
    assert (result.tensmith.precision, result.float32_engine) == ("int16", "tensmith")
    assert 1e-5 < result.tensmith.error_against_float32 < 1e-3
