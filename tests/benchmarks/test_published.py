import numpy as np
import onnx
import onnxruntime
import pytest

from benchmarks.published import __main__ as published
from benchmarks.published import accuracy, files, language_models
from tests.support import assert_same, onnxruntime_outputs, parse, random

DENSE = "g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }"
WEIGHTS = random(64, 64)


def put(folder, name, model, **feeds):
    onnx.save(model, folder / f"{name}.onnx")
    np.savez(folder / f"{name}.npz", **feeds)


def test_the_tables_show_ratios_errors_and_failures_and_nothing_is_written(tmp_path, capsys, monkeypatch):
    put(tmp_path, "minilm", parse(DENSE, w=WEIGHTS), x=random(3, 64))
    put(tmp_path, "minilm-fp16", parse(DENSE, w=WEIGHTS * 1.01), x=random(3, 64))
    put(tmp_path, "piper", parse("g (float[1] x) => (float[1] y) { y = Unheard(x) }"), x=random(1))
    put(tmp_path, "forest", parse(DENSE, w=WEIGHTS), x=random(3, 64))
    monkeypatch.setitem(published.BATCHES, "forest", (1000,))
    before = sorted(tmp_path.iterdir())
    assert published.main([str(tmp_path), "--seconds", "0", "minilm-fp16", "piper", "forest"]) == 1
    out, err = capsys.readouterr()
    rows = {row[0]: row[1:] for row in (line.strip("| ").split(" | ") for line in out.splitlines())}
    assert rows["minilm-fp16"][2].endswith("x") and rows["minilm-fp16"][4:] == ["0.01", "0.01", "-"]
    assert rows["piper"] == ["fails", *"------"] and "Unheard" in err and "only 1 of 2" in out
    assert rows["forest, 1,000 rows"][2].endswith("x") and sorted(tmp_path.iterdir()) == before


def test_a_missing_file_is_built_once(tmp_path):
    path, feeds = files.published(tmp_path, "nms")
    made = path.stat().st_mtime_ns
    assert 30 <= len(onnxruntime.InferenceSession(path).run(None, feeds)[0]) < 600
    assert files.published(tmp_path, "nms")[0].stat().st_mtime_ns == made


def test_further_rows_are_all_different():
    x = random(10, 3)
    assert published.with_rows({"x": x}, 1)["x"].tolist() == x[:1].tolist()
    more = published.with_rows({"x": x}, 500)["x"]
    assert more.dtype == x.dtype and more[:10].tolist() == x.tolist() and len(np.unique(more, axis=0)) == 500


def melody(*notes, phase=0.0):
    return np.concatenate([np.sin(pitch * np.arange(length) + phase) for pitch, length in notes])


def test_the_spectral_error_forgives_phase_and_timing_but_not_pitch_or_loudness():
    notes = (0.3, 8192), (0.9, 8192), (0.5, 8192)
    tune = melody(*notes)
    assert accuracy.spectral_error(melody(*notes, phase=2), tune) < 0.05
    assert accuracy.spectral_error(melody((0.3, 9216), *notes[1:]), tune) < 0.05
    assert accuracy.spectral_error(1.5 * tune, tune) == pytest.approx(0.5, abs=0.02)
    assert accuracy.spectral_error(melody(notes[0], (0.7, 8192), notes[2]), tune) > 0.5
    assert accuracy.spectral_error(tune[:8192], tune) > 0.5


def test_a_chaotic_float_model_is_measured_against_its_own_rounding(tmp_path):
    text = """g (float[1] pitch, int64[1, 7] input_ids) => (float[4096] wave) {
        phase = Mul(pitch, time)  wave = Sin(phase) }"""
    onnx.save(parse(text, time=np.arange(4096, dtype=np.float32) ** 1.5), path := tmp_path / "chirp.onnx")
    feeds = {"pitch": np.float32([0.01]), "input_ids": np.arange(7)[None]}
    errors = accuracy.errors_against(path, path, feeds, True, 1)
    assert 1e-5 < errors.theirs < 0.1 and errors.ours == pytest.approx(errors.theirs, rel=0.05)


def test_settling_phases_lifts_only_the_real_bins_above_zero():
    text = "g (float[1, 99, 1] x) => (float[1, ?, 11, 2] y) { y = STFT(x, step, window) }"
    model, feeds = parse(text, step=5, window=np.hanning(20).astype(np.float32)), {"x": random(1, 99, 1)}
    (before,), (after,) = (
        onnxruntime_outputs(model, feeds),
        onnxruntime_outputs(accuracy.with_settled_phases(model), feeds),
    )
    assert (before[:, :, -1, 1] < 0).any() and (after[:, :, [0, -1], 1] > 0).all()
    assert_same(after, before, atol=1e-4)


def test_a_step_continues_where_the_cache_ends():
    past = [np.zeros((1, 3, 7, 64), np.float32)] * len(language_models.PAST)
    feeds = language_models.step_feeds(["input_ids", "attention_mask", "position_ids"], np.array([[5, 6]]), past)
    assert feeds["position_ids"].tolist() == [[7, 8]] and feeds["attention_mask"].shape == (1, 9)
    assert list(language_models.step_feeds(["input_ids"], np.array([[5]]))) == ["input_ids", *language_models.PAST]
