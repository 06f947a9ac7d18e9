import dataclasses

import numpy as np
import onnx
import pytest

import tensmith
from tensmith.tools.measure import benchmarking
from tensmith.tools.measure.child import EngineError
from tensmith.tools.measure.engines import Job
from tensmith.tools.measure.worker import Worker, take_turns
from tests.tools.measure.models import dense


def test_every_engine_is_timed_and_checked_on_equal_terms():
    result = tensmith.benchmark(dense(), against="onnxruntime,openvino", batch=3, threads=1, runs=7)
    timings = (result.tensmith, *result.peers)
    assert [timing.engine for timing in timings] == ["tensmith", "onnxruntime", "openvino"]
    for timing in timings:
        assert (timing.device, timing.threads, timing.runs) == ("cpu", 1, 7)
        assert 0 < timing.min_ms <= timing.median_ms <= timing.p99_ms <= timing.max_ms
        assert timing.samples_per_second == pytest.approx(3e3 / timing.mean_ms)
        assert timing.startup_seconds > 0 and timing.peak_memory_bytes > 1e7
    assert all(peer.relative_error < 1e-6 for peer in result.peers)
    assert result.ok and result.speedup == min(peer.median_ms for peer in result.peers) / result.tensmith.median_ms


def test_a_peer_with_other_outputs_or_none_gives_no_ratio(tmp_path, monkeypatch):
    onnx.save(dense(offset=3), tmp_path / "onnxruntime.onnx")
    onnx.save(dense(), tmp_path / "tensmith.onnx")  # and no file for OpenVINO
    monkeypatch.setattr(
        benchmarking, "Worker", lambda job: Worker(dataclasses.replace(job, path=str(tmp_path / f"{job.engine}.onnx")))
    )
    result = tensmith.benchmark(dense(), against=["onnxruntime", "openvino"], threads=1, runs=1)
    assert not result.ok and result.speedup is None
    assert "first differs" in result.peers[0].mismatch and list(result.failures) == ["openvino"]


def test_an_error_in_the_engine_s_process_keeps_its_type():
    with pytest.raises(tensmith.InputError, match='"x"'):
        tensmith.benchmark(dense(), inputs={"x": np.zeros((1, 2), np.float32)})


@pytest.mark.parametrize("options", [{"against": "tvm"}, {"runs": 0}, {"seconds": float("nan")}, {"batch": 0}])
def test_bad_options_are_refused(options):
    with pytest.raises(tensmith.InputError):
        tensmith.benchmark(dense(), **options)


def test_an_engine_that_dies_is_reported(tmp_path):
    onnx.save(dense(), tmp_path / "m.onnx")
    with Worker(Job("onnxruntime", str(tmp_path / "m.onnx"), {"x": np.ones((1, 7), np.float32)}, 1)) as worker:
        worker._child._process.kill()
        with pytest.raises(EngineError, match="onnxruntime's process ended"):
            worker.time_calls(0, 1)


def test_engines_alternate_and_nobody_always_goes_first():
    order = []

    @dataclasses.dataclass
    class Recorder:
        name: str

        def time_calls(self, seconds, calls, warmup=0):
            order.append(self.name)
            return [0.001] * calls

    times = take_turns([Recorder("a"), Recorder("b")], seconds=0, runs=13)
    assert [len(each) for each in times] == [13, 13]
    assert "".join(order) == "ab" + "abbaabbaab"
