"""Both engines' errors against a float model, for the files whose outputs cannot be expected to agree.

The float model's answer is ONNX Runtime's. A model that is *chaotic* turns a difference in the last digit into other
phases and loudnesses, as Kokoro does. Its error is that of magnitude spectrograms, pooled over several inputs that
differ only by rounding, and even the float model has one: against itself, on two such inputs.
"""

import math
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tensmith.tools.measure.compare import drift
from tensmith.tools.measure.engines import TENSMITH, Job, open_engine

_WINDOW, _HOP = 1024, 256
_DRAWS, _NUDGE = 4, 1e-6


class Errors(NamedTuple):
    ours: float
    theirs: float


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


def _nudged(feeds: dict, seed: int) -> dict:
    rng = np.random.default_rng(seed)
    floats = {name: x for name, x in feeds.items() if x.dtype.kind == "f"}
    return feeds | {name: (x + _NUDGE * rng.standard_normal(x.shape)).astype(x.dtype) for name, x in floats.items()}


def _answers(engine: str, path: Path, draws: list[dict], threads: int | None) -> list[dict]:
    opened = open_engine(Job(engine, str(path), {}, threads, options={"strict": True}))
    return [opened.named(opened.call(feeds)) for feeds in draws]


def _pooled_spectral_error(found: list[dict], expected: list[dict]) -> float:
    """Over the pairs of different draws, so that no engine gains by rounding just as the float model's run did."""
    pairs = permutations(range(len(found)), 2)
    errors = [spectral_error(found[i][name], wave) for i, j in pairs for name, wave in expected[j].items()]
    return math.sqrt(np.mean(np.square(errors)))


def errors_against(float_model: Path, path: Path, feeds: dict, is_chaotic: bool, threads: int | None) -> Errors:
    draws = [_nudged(feeds, seed) for seed in range(_DRAWS)] if is_chaotic else [feeds]
    expected = _answers("onnxruntime", float_model, draws, threads)
    ours = _answers(TENSMITH, path, draws, threads)
    theirs = expected if path == float_model else _answers("onnxruntime", path, draws, threads)
    if is_chaotic:
        return Errors(*(_pooled_spectral_error(found, expected) for found in (ours, theirs)))
    return Errors(*(drift(zip(found, expected, strict=True)).error for found in (ours, theirs)))
