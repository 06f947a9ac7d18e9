"""What quantizing costs distilgpt2 and SmolLM2-135M, as Markdown tables.

Python's manual is cut into passages of 128 tokens: 128 of them calibrate, and others, from later on, are scored. With
--data, so are sentences of sst2-dev.tsv, which are another kind of text. Files are left beside the models.
"""

import argparse
import subprocess
import sys
import time
from functools import cached_property, partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import tensmith
from benchmarks.common import ROOT, milliseconds, parser_with_models, print_header, print_machine, print_row
from benchmarks.published.language_models import FORMS, SMOL
from tensmith.timing import in_turns, median_ratio
from tensmith.tools.measure.engines import onnxruntime_session

LENGTH, SAMPLES = 128, 128
# The options of each row, and whether it gets the calibration data.
ROWS = {
    "dynamic-no-data": ({"mode": "dynamic"}, False),
    "dynamic": ({"mode": "dynamic"}, True),
    "static": ({"mode": "static"}, True),
    "4-bits": ({"mode": "weights", "bits": 4, "aim": "onnxruntime"}, True),
}
REPOSITORIES = {"distilgpt2": "distilbert/distilgpt2", "smol": SMOL}


class Runner:
    """A file in ONNX Runtime, which judges here as another engine."""

    def __init__(self, path: Path, threads: int) -> None:
        self.session = onnxruntime_session(str(path), {}, threads)
        self.caches = [port for port in self.session.get_inputs() if port.name.startswith("past")]

    def __call__(self, ids: np.ndarray, past: list[np.ndarray] | None = None) -> list[np.ndarray]:
        past = past or [np.zeros((1, port.shape[1], 0, 64), "f") for port in self.caches]
        positions = past[0].shape[2] + np.arange(len(ids))
        feeds = {"input_ids": ids, "attention_mask": np.ones(positions[-1] + 1, int), "position_ids": positions}
        feeds = {port.name: feeds[port.name][None] for port in self.session.get_inputs() if port.name in feeds}
        return self.session.run(None, feeds | {port.name: x for port, x in zip(self.caches, past, strict=True)})

    def log_probabilities(self, ids: np.ndarray) -> np.ndarray:
        logits = self(ids)[0][0]
        shifted = logits - logits.max(1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))

    def seconds_for(self, ids: np.ndarray, steps: int) -> float:
        """For the prompt if there are no steps, and else for one of those."""
        time.sleep(0.1)  # Until the other file's threads have stopped spinning.
        times, past = [], None
        for some in [ids, *ids[:steps, None]]:
            start = time.perf_counter()
            past = self(some, past)[1:]
            times.append(time.perf_counter() - start)
        return float(np.median(times[bool(steps) :]))


class Decoder:
    def __init__(self, name: str, arguments: argparse.Namespace) -> None:
        self.name, self.arguments = name, arguments
        self.path = self.file("smol-genai") if name == "smol" else arguments.models / "distilgpt2.onnx"
        if not self.path.exists():
            subprocess.run([sys.executable, "-m", "benchmarks.decoder_model", self.path.parent], cwd=ROOT, check=True)

    def file(self, form: str) -> Path:
        folder = self.arguments.published or self.arguments.models
        if not (folder / FORMS[form][0]).exists():
            subprocess.run([sys.executable, "-m", "benchmarks.decoding.files", folder, form], cwd=ROOT, check=True)
        return folder / FORMS[form][0]

    def passages(self, text: str) -> np.ndarray:
        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer

        ids = Tokenizer.from_file(hf_hub_download(REPOSITORIES[self.name], "tokenizer.json")).encode(text).ids
        return np.reshape(ids[: len(ids) // LENGTH * LENGTH], (-1, LENGTH))

    @cached_property
    def texts(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """To calibrate on, and to score. Topics repeat each other's paragraphs, so each of those is taken once."""
        paragraphs = dict.fromkeys(" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
        early, late = np.array_split(self.passages("\n".join(paragraphs)), 2)
        scored = {"manual": late}
        if self.arguments.data:
            lines = (self.arguments.data / "sst2-dev.tsv").read_text(encoding="utf-8").splitlines()[1:]
            scored["reviews"] = self.passages(" ".join(line.split("\t")[0] for line in lines))
        return evenly(early, SAMPLES), {name: evenly(own, self.arguments.count) for name, own in scored.items()}

    def quantized(self, row: str) -> Path:
        path, (options, has_data) = self.arguments.models / f"{self.name}-{row}.onnx", ROWS[row]
        if not (path.exists() and self.arguments.reuse):
            calibration = list(self.texts[0]) if has_data else None
            tensmith.quantize(self.path, calibration=calibration, seconds=0, **options).save(path)
        return path

    def scores(self, path: Path) -> list[str]:
        """For each text: the perplexity, its rise, and the divergence from the float model."""
        cells, runners = [], [Runner(each, self.arguments.threads) for each in (self.path, path)]
        for passages in self.texts[1].values():
            losses, divergences = [], []
            for ids in passages:
                p, q = (runner.log_probabilities(ids) for runner in runners)
                losses.append([-each[np.arange(LENGTH - 1), ids[1:]].mean() for each in (p, q)])
                divergences.append((np.exp(p) * (p - q)).sum(1).mean())
            before, after = np.exp(np.mean(losses, 0))
            cells += [f"{before:.1f} to {after:.1f}, {after / before - 1:+.1%}", f"{np.mean(divergences):.4f}"]
        return cells


def evenly(passages: np.ndarray, count: int) -> np.ndarray:
    return passages[:: max(len(passages) // count, 1)][:count]


def print_speeds(files: dict[str, Path], ids: np.ndarray, threads: int) -> None:
    runners = [Runner(path, threads) for path in files.values()]
    print()
    print_header("In ONNX Runtime, ms", *files, "Speed")
    for title, steps in {f"prompt of {LENGTH}": 0, "one step": 32}.items():
        ours, theirs = in_turns([partial(runner.seconds_for, ids, steps) for runner in runners], 0, 9)
        times = (milliseconds(1e3 * np.median(own)) for own in (ours, theirs))
        print_row(title, *times, f"{median_ratio(theirs, ours):.2f}x")


def main(argv: list[str] | None = None) -> int:
    parser = parser_with_models(__doc__)
    parser.add_argument("--only", choices=REPOSITORIES, nargs="+", default=list(REPOSITORIES))
    parser.add_argument("--rows", choices=ROWS, nargs="+", default=list(ROWS))
    parser.add_argument("--data", type=Path, help="a folder with sst2-dev.tsv")
    parser.add_argument("--published", type=Path, help="a folder of benchmarks.published.files")
    parser.add_argument("--count", type=int, default=24, help="passages of each text to score")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--reuse", action="store_true", help="score the files that an earlier run left")
    arguments = parser.parse_args(argv)
    arguments.models.mkdir(parents=True, exist_ok=True)
    for decoder in (Decoder(name, arguments) for name in arguments.only):
        print()
        titles = (f"{what}, {text}" for text in decoder.texts[1] for what in ("Perplexity", "Divergence"))
        print_header(decoder.name, "MB", "Smaller", *titles)
        files = {row: partial(decoder.quantized, row) for row in arguments.rows}
        if is_beside_builder := decoder.name == "smol" and "4-bits" in files:
            files["the builder's 4 bits"] = partial(decoder.file, "smol-genai-q4")
        for row, make in files.items():
            files[row] = path = make()
            size = path.stat().st_size
            print_row(row, f"{size / 1e6:.1f}", f"{decoder.path.stat().st_size / size:.2f}x", *decoder.scores(path))
        if is_beside_builder:
            pair = {row: path for row, path in files.items() if "bits" in row}
            print_speeds(pair, decoder.texts[0][0], arguments.threads)
    print_machine(("tensmith", "onnxruntime"))
    return 0


if __name__ == "__main__":
    sys.exit(main())
