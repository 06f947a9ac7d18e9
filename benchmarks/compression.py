"""What quantizing and pruning cost in accuracy and gain in size and speed, on ResNet-50 and distilbert.

The data folder holds photos/NNN.jpg, NNN being the ImageNet class, and sst2-dev.tsv, with a sentence and a label on
each line after the first. Sixty samples calibrate, and the others are scored. The compressed files are left beside
the models, and `--only speed` times those that are there.
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

import tensmith
from benchmarks.common import milliseconds, model_and_feeds, parser_with_models, print_header, print_machine, print_row
from benchmarks.photos import read_photo
from tensmith.runtime.pool import thread_count
from tensmith.tools.measure.engines import PEERS, Job, open_engine
from tensmith.tools.measure.feeds import Feeds
from tensmith.tools.measure.worker import Worker, take_turns

CALIBRATION_SAMPLES = 60
TOKENIZER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MODES = {"resnet50": "static", "distilbert": "dynamic"}
AMOUNTS = {"magnitude": (0.2, 0.5, 0.8), "channels": (0.1, 0.3, 0.5)}


def photos(data: Path) -> Iterator[tuple[Feeds, int]]:
    for path in sorted(path for path in (data / "photos").glob("*.jpg") if path.stem.isdecimal()):
        yield {"input": read_photo(path)[None].copy()}, int(path.stem)


def sentences(data: Path) -> Iterator[tuple[Feeds, int]]:
    from huggingface_hub import hf_hub_download
    from tokenizers import BertWordPieceTokenizer

    tokenizer = BertWordPieceTokenizer(hf_hub_download(TOKENIZER, "vocab.txt"))
    for line in (data / "sst2-dev.tsv").read_text(encoding="utf-8").splitlines()[1:]:
        sentence, label = line.split("\t")
        ids = np.array([tokenizer.encode(sentence).ids])
        yield {"input_ids": ids, "attention_mask": np.ones_like(ids)}, int(label)


@dataclass
class Task:
    """A model, its labelled data, and the command's options."""

    name: str
    arguments: argparse.Namespace

    def __post_init__(self) -> None:
        self.path, self.feeds = model_and_feeds(self.arguments.models, self.name)

    @cached_property
    def split(self) -> tuple[list[Feeds], list[tuple[Feeds, int]]]:
        """Evenly spaced samples for calibration, and a seeded choice of the others for scoring."""
        items = list((photos if self.name == "resnet50" else sentences)(self.arguments.data))
        places = range(len(items))
        chosen = places[:: max(len(items) // CALIBRATION_SAMPLES, 1)][:CALIBRATION_SAMPLES]
        others = np.random.default_rng(0).permutation([place for place in places if place not in chosen])
        return [items[place][0] for place in chosen], [items[place] for place in others[: self.arguments.count]]

    def compressed(self, suffix: str, compress: Callable) -> Path:
        path = self.path.with_stem(f"{self.name}-{suffix}")
        if not (path.exists() and (self.arguments.reuse or self.arguments.only == "speed")):
            compress(self.path, calibration=self.split[0], seconds=0).save(path)
        return path

    def accuracy(self, path: Path, engine: str = "tensmith") -> str:
        model = open_engine(Job(engine, str(path), {}, self.arguments.threads))
        right = [model.named(model.call(feeds))["output"].argmax() == label for feeds, label in self.split[1]]
        return f"{np.mean(right):.2%}"

    def timed(self, runs: Sequence[tuple[str, Path]]) -> tuple[list[float], list[np.ndarray]]:
        """The median milliseconds and the output of each engine and file. They take turns, each in its own process."""
        with ExitStack() as stack:
            jobs = (Job(engine, str(path), self.feeds, self.arguments.threads) for engine, path in runs)
            workers = [stack.enter_context(Worker(job)) for job in jobs]
            times = take_turns(workers, self.arguments.seconds, None, 3, lambda done, total: None)
            return [1e3 * float(np.median(own)) for own in times], [w.started.outputs["output"] for w in workers]


def distance(found: np.ndarray, expected: np.ndarray) -> str:
    return f"{np.linalg.norm(found - expected) / np.linalg.norm(expected):.1e}"


def quantized(task: Task) -> None:
    mode, only = MODES[task.name], task.arguments.only
    small = task.compressed("int8", partial(tensmith.quantize, mode=mode))
    print(f"\n{task.name}, {mode}: {task.path.stat().st_size / small.stat().st_size:.2f}x smaller")
    labels = {task.path: "float", small: "int8"}
    if only != "speed":
        print()
        print_header("File and engine", f"Accuracy on {len(task.split[1])}")
        for engine, path in (("tensmith", task.path), ("tensmith", small), (PEERS[0], small)):
            print_row(f"{labels[path]}, {engine}", task.accuracy(path, engine))
    if only != "accuracy":
        runs = [*((engine, small) for engine in ("tensmith", *PEERS)), (PEERS[0], task.path)]
        times, outputs = task.timed(runs)
        print()
        print_header("File and engine", "ms", "Tensmith's lead", "Distance from Tensmith's output")
        for (engine, path), time, output in zip(runs, times, outputs, strict=True):
            lead = f"{time / times[0]:.2f}x"
            print_row(f"{labels[path]}, {engine}", milliseconds(time), lead, distance(outputs[0], output))


def pruned(task: Task) -> None:
    def file(mode: str, amount: float, refit: bool = True) -> Path:
        suffix = f"{mode}-{100 * amount:g}{'' if refit else '-plain'}"
        return task.compressed(suffix, partial(tensmith.prune, amount=amount, mode=mode, refit=refit))

    arguments = task.arguments
    modes = [arguments.mode] if arguments.mode else AMOUNTS
    cases = {f"{a:.0%} by {mode}": (mode, a) for mode in modes for a in arguments.amounts or AMOUNTS[mode]}
    if arguments.only != "speed":
        print(f"\n{task.name}, scored on {len(task.split[1])}; unpruned: {task.accuracy(task.path)}\n")
        print_header("Pruned", "Without refitting", "Refitted")
        for label, case in cases.items():
            print_row(label, *(task.accuracy(file(*case, refit)) for refit in (False, True)))
    if arguments.only != "accuracy":
        print(f"\n{task.name}, in Tensmith\n")
        print_header("Pruned", "Dense, ms", "Pruned, ms", "Gain", "Distance from ONNX Runtime's output")
        for label, case in cases.items():
            path = file(*case)
            (dense, ours), outputs = task.timed([("tensmith", task.path), ("tensmith", path)])
            peer = open_engine(Job(PEERS[0], str(path), {}, 1))
            apart = distance(outputs[1], peer.named(peer.call(task.feeds))["output"])
            print_row(label, milliseconds(dense), milliseconds(ours), f"{dense / ours:.2f}x", apart)


def main(argv: list[str] | None = None) -> int:
    parser = parser_with_models(__doc__)
    parser.add_argument("what", choices=("quantize", "prune"))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", choices=("accuracy", "speed"), help="default: both")
    parser.add_argument("--model", choices=MODES, help="default: both")
    parser.add_argument("--mode", choices=AMOUNTS, help="of pruning; default: both")
    parser.add_argument("--amounts", type=float, nargs="+", help="to prune")
    parser.add_argument("--count", type=int, help="score only this many samples")
    parser.add_argument("--seconds", type=float, default=3.0, help="about how long to time each engine")
    parser.add_argument("--threads", type=int, default=thread_count(None))
    parser.add_argument("--reuse", action="store_true", help="score the files that an earlier run left")
    arguments = parser.parse_args(argv)
    if not ((arguments.data / "photos").is_dir() and (arguments.data / "sst2-dev.tsv").is_file()):
        parser.error(f"{arguments.data} must hold photos/ and sst2-dev.tsv")
    if arguments.count is not None and arguments.count < 1:
        parser.error("the count must be at least 1")
    for name in [arguments.model] if arguments.model else MODES:
        (quantized if arguments.what == "quantize" else pruned)(Task(name, arguments))
    print_machine(("tensmith", *PEERS))
    return 0


if __name__ == "__main__":
    sys.exit(main())
