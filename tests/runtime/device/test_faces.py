"""Devices through the command line, the ONNX Runtime face and the GPU check."""

import subprocess
import sys
import time
import zipfile
from contextlib import nullcontext

import onnx
import pytest

import tensmith
from benchmarks.gpu_check import bare, checks, plans, timings
from benchmarks.gpu_check import report as gpu_check
from benchmarks.gpu_check.kernels import CASES, SPREAD_CASES
from tensmith.cli.bench import print_benchmark
from tensmith.cli.main import main
from tensmith.compat import onnxruntime
from tensmith.compat.onnxruntime import _providers
from tensmith.compiler import tuning
from tensmith.frontend.read.model import import_graph
from tensmith.frontend.source import load_source
from tensmith.options import Options
from tensmith.runtime.device.device import open_device
from tensmith.runtime.device.vendors import INTERPRETER
from tensmith.tools.measure.resnet import resnet50
from tests.backends.triton.harness import guarded_device
from tests.support import assert_same, onnxruntime_outputs, parse, random

CASE = CASES["int8 weights"]


def test_devices_are_timed_side_by_side_and_checked_against_the_first(capsys):
    result = tensmith.benchmark(CASE.model(), device=f"cpu,{INTERPRETER}", precision="fp16", batch=3, runs=1, warmup=0)
    (other,) = result.other_devices
    assert result.ok and (result.tensmith.device, other.device) == ("cpu", INTERPRETER)
    assert 1e-5 < other.relative_error < 1e-3
    print_benchmark(result)
    assert "output difference" in capsys.readouterr().out


def test_the_cuda_provider_compiles_for_the_card_that_it_names(monkeypatch):
    opened = []
    monkeypatch.setattr(_providers, "_obstacle", lambda device: None)
    monkeypatch.setattr(
        "tensmith.runtime.device.device.open_device", lambda *asked: opened.append(asked) or open_device(INTERPRETER)
    )
    assert onnxruntime.get_available_providers() == ["CUDAExecutionProvider", "CPUExecutionProvider"]
    providers = [("CUDAExecutionProvider", {"device_id": 1, "enable_cuda_graph": False})]
    session = onnxruntime.InferenceSession(CASE.model().SerializeToString(), providers=providers)
    assert opened == [("cuda:1", "fp32", False)]
    assert session.get_providers() == ["CUDAExecutionProvider", "CPUExecutionProvider"]
    assert_same(session.run(None, CASE.feeds)[0], onnxruntime_outputs(CASE.model(), CASE.feeds)[0], atol=1e-4)
    session.set_providers(["CPUExecutionProvider"])
    assert session._model.device == "cpu"


CHILD = """
import json, os, sys
for title in sys.argv[2:]:
    if title == "crashes":
        os._exit(3)
    print("row: " + json.dumps({"result": "FAILED" if title == "fails" else "ok", "note": title}), flush=True)
    if title == "fails":
        break
"""


def test_the_gpu_check_carries_on_past_a_failure_and_a_crash():
    titles = ["first", "fails", "second", "crashes", "last"]
    rows = gpu_check.run_group(titles, [sys.executable, "-S", "-c", CHILD], time.monotonic() + 60)
    assert [row["result"] for row in rows.values()] == ["ok", "FAILED", "ok", "FAILED", "ok"]
    assert "| crashes | FAILED | the process ended with status 3 |" in gpu_check.table("", rows)
    assert gpu_check.run_group(["late"], [], time.monotonic())["late"]["note"] == "out of time"


@pytest.mark.filterwarnings("ignore")
def test_the_gpu_check_times_a_network_whose_answer_it_has_checked():
    row = timings.network("bert", 2, INTERPRETER, True, nullcontext)
    assert row["result"] == "ok" and set(row["ms"]) == {"tensmith", "eager"} and "fp16, error" in row["note"]


def test_a_peer_that_did_not_run_is_no_target_met():
    times = [{"tensmith": 1, "eager": 3}] * 2
    assert timings._row(times, {"eager": 0.5, "torch.compile": 1.05}, "")["result"] == "no peer"
    assert timings._row(times, {"eager": 0.3}, "")["result"] == "slow"


def test_the_gpu_checks_decoder_is_right_token_by_token():
    assert checks.decoding("fp16", INTERPRETER, small=True).startswith("error")


def test_a_bare_python_is_told_which_wheels_to_bring_and_then_uses_them(tmp_path):
    program = f"""
from pathlib import Path
from benchmarks.gpu_check import bare
bare.prepare(Path({str(tmp_path / "scratch")!r}), Path({str(tmp_path)!r}))
import llvmlite, tensmith
print(llvmlite.origin)"""

    def attempt():
        command = [sys.executable, "-S", "-E", "-c", program]
        return subprocess.run(command, cwd=bare.ROOT, capture_output=True, text=True, check=False)

    assert "lacks platformdirs and llvmlite" in (refusal := attempt().stderr) and "pip download" in refusal
    for name in bare.NEEDED:
        with zipfile.ZipFile(tmp_path / f"{name}-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}/__init__.py", "origin = 'a wheel'")
    assert attempt().stdout == "a wheel\n"


def test_one_image_fills_a_large_card():
    assert plans.share_in_many_blocks(resnet50(), {"input": (1, 3, 224, 224)}) >= 0.9


def test_one_text_fills_a_large_card():
    """A layer of BERT-base."""
    nodes = """q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        a = Attention <q_num_heads = 12, kv_num_heads = 12> (q, k, v)  o = MatMul(a, wo)  n = RMSNormalization(o, gain)
        u = MatMul(n, up)  g = Gelu(u)  y = MatMul(g, down)"""
    weights = {f"w{part}": random(768, 768, seed=n) for n, part in enumerate("qkvo")}
    weights |= {"gain": random(768), "up": random(768, 3072), "down": random(3072, 768)}
    model = parse(f"g (float[b, 128, 768] x) => (y) {{ {nodes} }}", opset=23, **weights)
    assert plans.share_in_many_blocks(model, {"x": (1, 128, 768)}) >= 0.9


@pytest.mark.parametrize("command", [["inspect", "--stage", "methods"], ["profile", "--runs", "1"]], ids=lambda c: c[0])
def test_the_commands_say_why_a_device_takes_its_method(command, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("tensmith.runtime.device.device.open_device", lambda *_: guarded_device("fp16", 20)[0])
    onnx.save(SPREAD_CASES["one row"].model(), path := tmp_path / "model.onnx")
    with pytest.raises(SystemExit, match="0"):
        main([*command, str(path), "--device", INTERPRETER, "--why"])
    shown = capsys.readouterr().out
    assert ": by rows, or " in shown and "not 64x64: it would take" in shown


def test_the_tuner_tries_a_device_without_its_splits():
    graph = import_graph(load_source(SPREAD_CASES["deep matmul"].model()))
    names = tuning._finalists(graph, Options(1, device=guarded_device("fp16", 132)[0]), {"x[0]": 1})
    assert any(name.startswith("without") and name.endswith("split") for name in names) and "more tasks" in names
    assert set(names) <= set(tuning.VARIANTS)
