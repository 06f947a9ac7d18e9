"""What quantizing and pruning cost in accuracy and gain in size and speed, on classifiers and an encoder.

The data folder holds photos/NNN.jpg, NNN being the ImageNet class, and sst2-dev.tsv, with a sentence and a label on
each line after the first. Some samples calibrate, and the others are scored. The compressed files are left beside
the models, and `--only speed` times those that are there.
"""

import argparse
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

import tensmith
from benchmarks.common import milliseconds, model_and_feeds, parser_with_models, print_header, print_machine, print_row
from benchmarks.photos import DEVIATION, MEAN, read_photo
from tensmith.runtime.pool import thread_count
from tensmith.tools.measure.engines import PEERS, Job, open_engine
from tensmith.tools.measure.feeds import Feeds
from tensmith.tools.measure.worker import Worker, take_turns

SAMPLES = {"quantize": 60, "prune": 128}
TOKENIZER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"  # MiniLM has the same vocabulary.
MODES = {"resnet50": "static", "vit": "dynamic", "distilbert": "dynamic", "minilm": "dynamic"}
PRUNED = ("resnet50", "distilbert")
AMOUNTS = {"magnitude": (0.2, 0.5, 0.8), "channels": (0.1, 0.3, 0.5)}
WAYS = {"plain": {"refit": False}, "refitted": {}, "spread": {"spread": True}}


def photos(data: Path, name: str) -> Iterator[tuple[Feeds, int]]:
    for path in sorted(path for path in (data / "photos").glob("*.jpg") if path.stem.isdecimal()):
        image = read_photo(path)
        image = (image * DEVIATION[:, None, None] + MEAN[:, None, None]) * 2 - 1 if name == "vit" else image
        yield {"input": image[None].astype(np.float32, order="C")}, int(path.stem)


def sentences(data: Path, names: Iterable[str]) -> Iterator[tuple[Feeds, int]]:
    from huggingface_hub import hf_hub_download
    from tokenizers import BertWordPieceTokenizer

    tokenizer = BertWordPieceTokenizer(hf_hub_download(TOKENIZER, "vocab.txt"))
    for line in (data / "sst2-dev.tsv").read_text(encoding="utf-8").splitlines()[1:]:
        sentence, label = line.split("\t")
        ids = np.array([tokenizer.encode(sentence).ids])
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        yield {name: feeds[name] for name in names}, int(label)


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
        data, count = self.arguments.data, self.arguments.samples or SAMPLES[self.arguments.what]
        items = list(photos(data, self.name) if "input" in self.feeds else sentences(data, self.feeds))
        places = range(len(items))
        chosen = places[:: max(len(items) // count, 1)][:count]
        others = np.random.default_rng(0).permutation([place for place in places if place not in chosen])
        return [items[place][0] for place in chosen], [items[place] for place in others[: self.arguments.count]]

    def compressed(self, suffix: str, compress: Callable) -> Path:
        path = self.path.with_stem(f"{self.name}-{suffix}")
        if not (path.exists() and (self.arguments.reuse or self.arguments.only == "speed")):
            compress(self.path, calibration=self.split[0], seconds=0).save(path)
        return path

    def accuracy(self, path: Path, engine: str = "tensmith") -> str:
        """For the encoder, the mean cosine between its sentence embeddings and the float model's."""
        outputs = self.outputs(path, engine)
        if self.name != "minilm":
            return f"{np.mean([y.argmax() == label for y, (_, label) in zip(outputs, self.split[1], strict=True)]):.2%}"
        ours, exact = (
            np.stack([y.reshape(-1, y.shape[-1]).mean(0) for y in own]) for own in (outputs, self.outputs(self.path))
        )
        return f"{np.mean((ours * exact).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(exact, axis=1)):.4f}"

    def outputs(self, path: Path, engine: str = "tensmith") -> list[np.ndarray]:
        model = open_engine(Job(engine, str(path), {}, self.arguments.threads))
        return [first(model.named(model.call(feeds))).copy() for feeds, _ in self.split[1]]

    def timed(self, runs: Sequence[tuple[str, Path]]) -> tuple[list[float], list[np.ndarray]]:
        """The median milliseconds and the output of each engine and file. They take turns, each in its own process."""
        with ExitStack() as stack:
            jobs = (Job(engine, str(path), self.feeds, self.arguments.threads) for engine, path in runs)
            workers = [stack.enter_context(Worker(job)) for job in jobs]
            times = take_turns(workers, self.arguments.seconds, None, 3, lambda done, total: None)
            return [1e3 * float(np.median(own)) for own in times], [first(w.started.outputs) for w in workers]


def first(outputs: Feeds) -> np.ndarray:
    return next(iter(outputs.values()))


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
        runs = ("tensmith", task.path), ("tensmith", small), (PEERS[0], small)
        for engine, path in runs[: 3 if task.arguments.with_peer else 2]:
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
    def file(mode: str, amount: float, way: str = "refitted") -> Path:
        prune = partial(tensmith.prune, amount=amount, mode=mode, **WAYS[way])
        return task.compressed(f"{mode}-{100 * amount:g}-{way}", prune)

    arguments = task.arguments
    modes = [arguments.mode] if arguments.mode else AMOUNTS
    cases = {f"{a:.0%} by {mode}": (mode, a) for mode in modes for a in arguments.amounts or AMOUNTS[mode]}
    if arguments.only != "speed":
        print(f"\n{task.name}, scored on {len(task.split[1])}; unpruned: {task.accuracy(task.path)}\n")
        print_header("Pruned", *map(str.title, arguments.ways))
        for label, case in cases.items():
            print_row(label, *(task.accuracy(file(*case, way)) for way in arguments.ways))
    if arguments.only != "accuracy":
        print(f"\n{task.name}, in Tensmith\n")
        print_header("Pruned", "Dense, ms", "Pruned, ms", "Gain", "Distance from ONNX Runtime's output")
        for label, case in cases.items():
            path = file(*case)
            (dense, ours), outputs = task.timed([("tensmith", task.path), ("tensmith", path)])
            peer = open_engine(Job(PEERS[0], str(path), {}, 1))
            apart = distance(outputs[1], first(peer.named(peer.call(task.feeds))))
            print_row(label, milliseconds(dense), milliseconds(ours), f"{dense / ours:.2f}x", apart)


def main(argv: list[str] | None = None) -> int:
    parser = parser_with_models(__doc__)
    parser.add_argument("what", choices=("quantize", "prune"))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", choices=("accuracy", "speed"), help="default: both")
    parser.add_argument("--model", choices=MODES, help="default: all")
    parser.add_argument("--mode", choices=AMOUNTS, help="of pruning; default: both")
    parser.add_argument("--amounts", type=float, nargs="+", help="to prune")
    parser.add_argument("--ways", choices=WAYS, nargs="+", default=list(WAYS), help="to prune")
    parser.add_argument("--samples", type=int, help=f"to calibrate on; default: {SAMPLES}")
    parser.add_argument("--with-peer", action="store_true", help="score the int8 file in ONNX Runtime too")
    parser.add_argument("--count", type=int, help="score only this many samples")
    parser.add_argument("--seconds", type=float, default=3.0, help="about how long to time each engine")
    parser.add_argument("--threads", type=int, default=thread_count(None))
    parser.add_argument("--reuse", action="store_true", help="score the files that an earlier run left")
    arguments = parser.parse_args(argv)
    if not ((arguments.data / "photos").is_dir() and (arguments.data / "sst2-dev.tsv").is_file()):
        parser.error(f"{arguments.data} must hold photos/ and sst2-dev.tsv")
    if arguments.count is not None and arguments.count < 1:
        parser.error("the count must be at least 1")
    for name in [arguments.model] if arguments.model else MODES if arguments.what == "quantize" else PRUNED:
        (quantized if arguments.what == "quantize" else pruned)(Task(name, arguments))
    print_machine(("tensmith", *PEERS))
    return 0


if __name__ == "__main__":
    sys.exit(main())
