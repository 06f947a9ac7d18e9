import json

import numpy as np
import onnx
import pytest

from benchmarks.decoding import __main__ as decoding
from benchmarks.decoding import language, llama_cpp, memory_rate, turns
from benchmarks.decoding.language import OURS, RUN
from tests.support import reads_proc
from tests.tools.measure.models import parse

DECODER = """g (int64[1, n] input_ids, float[1, 1, past, 8] "past_key_values.0.key")
    => (float[1, n, 11] logits, float[1, 1, total, 8] "present.0.key") {
    x = Gather(table, input_ids)
    key = Unsqueeze(x, one)
    "present.0.key" = Concat<axis = 2>("past_key_values.0.key", key)
    mean = ReduceMean<axes = [2], keepdims = 0>("present.0.key")
    mixed = Add(x, mean)
    logits = MatMul(mixed, head)
}"""


@reads_proc
def test_a_decoder_is_timed_and_checked(tmp_path, monkeypatch, capsys):
    table, head = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in [(11, 8), (8, 11)])
    (tmp_path / "smol").mkdir()
    onnx.save(parse(DECODER, table=table, head=head, one=np.array([1])), tmp_path / "smol/model.onnx")
    monkeypatch.setattr(decoding, "prose", lambda: [n % 11 for n in range(99)])
    monkeypatch.setattr(decoding, "memory_rate", lambda threads: 1e9)
    options = ["--published", str(tmp_path), "--prompt", "3", "--steps", "5", "--long", "7", "--rounds", "1"]
    assert decoding.main([str(tmp_path / "built"), "smol", *options]) == 0
    rows = {row[0]: row[1:] for row in (x.strip("| ").split(" | ") for x in capsys.readouterr().out.splitlines())}
    for stage in ("prompt of 3", "prompt of 3, last position", "each of 5 steps", "step at 7"):
        assert rows[f"Plain export, float32: {stage}"][-1].endswith("x")
    assert rows["Tensmith's tokens that are the float model's, of 5"] == ["5"]


@pytest.mark.parametrize(
    ("ours", "theirs", "is_float", "problems"),
    [(1e-6, 0, True, 0), (1e-3, 0, True, 1), (np.nan, 0, True, 2), (0.11, 0.1, False, 0), (0.2, 0.1, False, 1)],
)
def test_wrong_logits_are_problems(ours, theirs, is_float, problems):
    expected, result = np.random.default_rng(0).standard_normal((5, 7)), language.Result()
    language.judge(result, {OURS: expected * (1 + ours), RUN: expected * (1 + theirs)}, expected, is_float)
    assert len(result.problems) == problems


def test_nobody_always_goes_first():
    order = []
    timers = {name: lambda name=name: order.append(name) or len(order) for name in "ab"}
    assert turns.medians(timers, 3) == {"a": 4, "b": 3} and "".join(order) == "abbaab"


@pytest.mark.parametrize("streams", memory_rate.STREAMS)
def test_the_memory_rate_counts_the_bytes_that_are_read(streams, monkeypatch):
    monkeypatch.setattr(memory_rate, "_best_time", lambda task, threads: len([task(n) for n in range(threads)]))
    data = np.ones((2, 16 * 1009), np.float32)
    assert 0.97 * data.nbytes < 2 * memory_rate.rate_of_streams(data, streams) <= data.nbytes


def test_llama_cpp_must_be_native_and_all_in_four_bits(tmp_path, monkeypatch):
    (binaries := tmp_path / "bin").mkdir()
    for name in ("llama-bench", "llama-quantize"):
        assert name in llama_cpp.build_problem(binaries)
        (binaries / name).touch()
    for setting in ("OFF", "ON"):
        (tmp_path / "CMakeCache.txt").write_text(f"GGML_NATIVE:BOOL={setting}\n")
        assert bool(llama_cpp.build_problem(binaries)) == (setting == "OFF")

    report = {"model_size": 18, "model_n_params": 32, "samples_ns": [8e9, 4e9]}
    monkeypatch.setattr(llama_cpp, "output_of", lambda *_: json.dumps([report]))
    llama = llama_cpp.LlamaCpp(binaries, tmp_path / "model.gguf", 2, "on")
    assert llama.seconds(steps=4) == [2, 1] and llama.seconds(prompt=4) == [8, 4]
    report["model_size"] = 21
    with pytest.raises(SystemExit, match="not all Q4_0"):
        llama.seconds(steps=4)
