"""Devices through the command line, the ONNX Runtime face and `make gpu-check`."""

import sys
import time
from contextlib import nullcontext

import pytest

import tensmith
from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check import timings
from benchmarks.gpu_check.kernels import CASES
from tensmith.cli.bench import print_benchmark
from tensmith.compat import onnxruntime
from tensmith.compat.onnxruntime import _providers
from tensmith.runtime.device.device import open_device
from tensmith.runtime.device.vendors import INTERPRETER
from tests.support import assert_same, onnxruntime_outputs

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
