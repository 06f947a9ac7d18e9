"""Both engines' errors against a float model, for the files whose outputs cannot be expected to agree.

The float model's answer is ONNX Runtime's. A model that is *chaotic* turns a difference in the last digit into other
phases and loudnesses, as Kokoro does, so even its float file has an error. That is measured on magnitude spectrograms.
It is the median over several sentences, because without a real voice Kokoro now and then screams, in either engine.
"""

import math
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view

from tensmith.tools.measure.compare import drift
from tensmith.tools.measure.engines import TENSMITH, Job, open_engine

_WINDOW, _HOP = 1024, 256
_SENTENCES, _NUDGE = 5, 1e-6


class Errors(NamedTuple):
    ours: float
    theirs: float
    ours_by_their_phases: float | None = None  # Against the float answer just as ONNX Runtime gives it.


def spectrogram(wave: np.ndarray) -> np.ndarray:
    frames = sliding_window_view(np.pad(wave.ravel().astype(float), _WINDOW // 2), _WINDOW)[::_HOP]
    return np.abs(np.fft.rfft(frames * np.hanning(_WINDOW)))


def spectral_error(found: np.ndarray, expected: np.ndarray) -> float:
    """‖a-b‖/‖b‖ after aligning the frames, since one phoneme's length that is rounded otherwise shifts all the rest.

    Each expected frame is matched once and in order, with the first and last frames paired.
    """
    a, b = spectrogram(found), spectrogram(expected)
    costs = np.maximum(np.square(b).sum(1)[:, None] + np.square(a).sum(1) - 2 * b @ a.T, 0)
    best = np.where(np.arange(len(a)) == 0, costs[0], math.inf)
    for row in costs[1:]:  # From one expected frame to the next, the match moves on by 0, 1 or 2 frames.
        best = row + sliding_window_view(np.pad(best, (2, 0), constant_values=math.inf), 3).min(1)
    return math.sqrt(best[-1]) / float(np.linalg.norm(b))


def _sentence(feeds: dict, number: int) -> dict:
    """The tokens between the first and the last, rotated."""
    ids = feeds["input_ids"].copy()
    ids[:, 1:-1] = np.roll(ids[:, 1:-1], number * ids.shape[1] // _SENTENCES, 1)
    return feeds | {"input_ids": ids}


def _nudged(feeds: dict) -> dict:
    rng = np.random.default_rng(0)
    floats = {name: x for name, x in feeds.items() if x.dtype.kind == "f"}
    return feeds | {name: (x + _NUDGE * rng.standard_normal(x.shape)).astype(x.dtype) for name, x in floats.items()}


def _answers(engine: str, path: Path, draws: list[dict], threads: int | None) -> list[dict]:
    opened = open_engine(Job(engine, str(path), {}, threads, options={"strict": True}))
    return [opened.named(opened.call(feeds)) for feeds in draws]


def _median_spectral_error(found: list[dict], expected: list[dict]) -> float:
    pairs = zip(found, expected, strict=True)
    return float(np.median([spectral_error(own[name], wave) for own, waves in pairs for name, wave in waves.items()]))


def with_settled_phases(model: onnx.ModelProto) -> onnx.ModelProto:
    """The first and last bins of each one-sided STFT, which are real, get the phase that PyTorch gives them.

    A negative one has phase pi, as in Tensmith. In ONNX Runtime the sign of a rounding error chooses between pi and
    -pi, mostly the latter, and that alone moves Kokoro's spectrogram twice as far as all other rounding does.
    """
    graph = model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for place, node in reversed([each for each in enumerate(graph.node) if each[1].op_type == "STFT"]):
        name, length = node.output[0], stored[node.input[2]].dims[0]
        is_real = np.zeros((length // 2 + 1, 2), bool)
        is_real[[0, 0 if length % 2 else -1], 1] = True
        for suffix, array in (".is_real", is_real), (".tiny", np.float32(1e-30)):
            graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name + suffix))
        node.output[0] = f"{name}.raw"
        settled = onnx.helper.make_node("Where", [f"{name}.is_real", f"{name}.tiny", f"{name}.raw"], [name])
        graph.node.insert(place + 1, settled)
    return model


def errors_against(float_model: Path, path: Path, feeds: dict, is_chaotic: bool, threads: int | None) -> Errors:
    draws = [_sentence(feeds, n) for n in range(_SENTENCES)] if is_chaotic else [feeds]
    expected = _answers("onnxruntime", float_model, draws, threads)
    # Without the nudge, ONNX Runtime would round just as it did for the float model's answer.
    given = [_nudged(draw) for draw in draws] if is_chaotic else draws
    ours, theirs = (_answers(engine, path, given, threads) for engine in (TENSMITH, "onnxruntime"))
    if not is_chaotic:
        return Errors(*(drift(zip(found, expected, strict=True)).error for found in (ours, theirs)))
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(with_settled_phases(onnx.load(float_model)), settled := Path(folder, "model.onnx"))
        with_our_phases = _answers("onnxruntime", settled, draws, threads)
    pairs = (ours, with_our_phases), (theirs, expected), (ours, expected)
    return Errors(*(_median_spectral_error(*pair) for pair in pairs))
