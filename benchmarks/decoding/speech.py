"""Whisper-tiny's decoder and Silero's voice detector, as streams."""

from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.common import model_and_feeds
from benchmarks.decoding.engines import Binding, Contender, Network, PlainRun, Stream
from benchmarks.decoding.turns import error, medians, mismatches

WHISPER_START = 50258
WHISPER_POSITIONS = 448
RATE, FRAME, CONTEXT = 16000, 512, 64
FRAMES_PER_STEP = 16  # A frame takes so little time that many more are needed.


def whisper(folder: Path, steps: int) -> tuple[Network, list[dict]]:
    path, caches = model_and_feeds(folder, "whisper-decoder", builder="benchmarks.decoding.files")
    carry = {name.replace("past_key_values", "present"): name for name in caches if ".decoder." in name}
    tokens = [WHISPER_START, *np.random.default_rng(0).integers(10_000, size=min(steps, WHISPER_POSITIONS) - 1)]
    return Network(path, "logits", carry, caches), [{"input_ids": np.array([[token]], np.int64)} for token in tokens]


def silero(folder: Path, steps: int) -> tuple[Network, list[dict]]:
    if not (package := find_spec("silero_vad")):
        raise SystemExit("Silero's file comes with a package. Install benchmarks/decoding/requirements.txt.")
    # A hum that comes and goes like syllables, so that the answer varies.
    time = np.arange(CONTEXT + steps * FRAMES_PER_STEP * FRAME) / RATE
    phase = 2 * np.pi * 130 * time + 10 * np.sin(2 * np.pi * 2 * time)
    hum = sum(np.sin(n * phase) / (1 + abs(n - 5)) for n in range(1, 20)) * np.sin(2 * np.pi * 1.5 * time).clip(0)
    sound = (hum / 10 + np.random.default_rng(0).normal(0, 0.003, time.shape)).astype(np.float32)
    frames = [{"input": sound[None, at : at + CONTEXT + FRAME]} for at in range(0, len(sound) - CONTEXT, FRAME)]
    initial = {"state": np.zeros((2, 1, 128), np.float32), "sr": np.array(RATE, np.int64)}
    return Network(Path(package.origin).parent / "data/silero_vad.onnx", "output", {"stateN": "state"}, initial), frames


NETWORKS = {"whisper": whisper, "silero": silero}


def measure(
    network: Network, steps: list[dict], threads: int, rounds: int
) -> tuple[dict[str, float], float, list[str]]:
    """Each engine's seconds for a step, ours first; our difference from ONNX Runtime; and any problems."""
    ways = {"Tensmith": (Stream, threads), "run": (PlainRun, threads), "I/O binding": (Binding, threads)}
    # So small a step may be faster without the other threads, and Silero's own package asks for that.
    ways |= {f"{name}, one thread": (way, 1) for name, (way, _) in ways.items() if way is not Stream}
    with ExitStack() as stack:
        engines = {name: stack.enter_context(Contender(name, way, network, n)) for name, (way, n) in ways.items()}
        outputs = {name: engine.outputs(steps) for name, engine in engines.items()}
        timers = {name: partial(lambda engine: np.mean(engine.seconds(steps)), each) for name, each in engines.items()}
        return medians(timers, rounds), error(outputs["Tensmith"], outputs["run"]), mismatches(outputs, outputs["run"])
