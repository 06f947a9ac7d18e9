"""What quantizing and pruning cost in accuracy and gain in size and speed, on ResNet-50 and distilbert.

The data folder holds photos/NNN.jpg, NNN being the ImageNet class, and sst2-dev.tsv, with a sentence and a label on
each line after the first. Sixty samples calibrate, and the others are scored.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import tensmith
from benchmarks.common import milliseconds, model_and_feeds, parser_with_models, print_header, print_machine, print_row
from benchmarks.photos import read_photo
from tensmith.measure.engines import PEERS, Job, open_engine
from tensmith.measure.worker import Worker, take_turns
from tensmith.runtime.pool import thread_count

CALIBRATION_SAMPLES = 60
TOKENIZER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MODES = {"resnet50": "static", "distilbert": "dynamic"}
AMOUNTS = {"magnitude": (0.2, 0.5, 0.65, 0.8), "channels": (0.1, 0.3, 0.5)}


@dataclass(frozen=True)
class Task:
    """Labelled items, and how one becomes a model's inputs."""

    items: Sequence[tuple[object, int]]
    feeds: Callable[[object], dict[str, np.ndarray]]

    def split(self, count: int | None = None) -> tuple["Task", "Task"]:
        """Evenly spaced ones for calibration, and up to `count` of the others for scoring."""
        places = range(len(self.items))
        chosen = places[:: max(len(places) // CALIBRATION_SAMPLES, 1)][:CALIBRATION_SAMPLES]
        others = np.random.default_rng(0).permutation([place for place in places if place not in chosen])[:count]
        return tuple(Task([self.items[place] for place in part], self.feeds) for part in (chosen, others))

    def __iter__(self):
        return (self.feeds(item) for item, _ in self.items)

    def accuracy(self, engine: str, path: Path, threads: int) -> float:
        model = open_engine(Job(engine, str(path), {}, threads))
        found = (model.named(model.call(feeds))["output"].argmax() for feeds in self)
        return float(np.mean([best == label for best, (_, label) in zip(found, self.items, strict=True)]))


def task_of(name: str, data: Path) -> Task:
    if name == "resnet50":
        paths = sorted(path for path in (data / "photos").glob("*.jpg") if path.stem.isdecimal())
        return Task([(path, int(path.stem)) for path in paths], lambda path: {"input": read_photo(path)[None].copy()})
    from huggingface_hub import hf_hub_download
    from tokenizers import BertWordPieceTokenizer

    tokenizer = BertWordPieceTokenizer(hf_hub_download(TOKENIZER, "vocab.txt"))

    def feeds(sentence):
        ids = np.array([tokenizer.encode(sentence).ids])
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}

    lines = (line.split("\t") for line in (data / "sst2-dev.tsv").read_text(encoding="utf-8").splitlines()[1:])
    return Task([(sentence, int(label)) for sentence, label in lines], feeds)


def timed(jobs: Sequence[Job], seconds: float) -> tuple[list[float], list[np.ndarray]]:
    """The median milliseconds and the output of each. They take turns, each in its own process."""
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(job)) for job in jobs]
        times = take_turns(workers, seconds, None, 3, lambda done, total: None)
        return [1e3 * float(np.median(own)) for own in times], [w.started.outputs["output"] for w in workers]


def made(path: Path, make: Callable[[], object], reuse: bool) -> Path:
    if not (reuse and path.exists()):
        make().save(path)
    return path


def quantized(name: str, arguments) -> None:
    (path, feeds), threads = model_and_feeds(arguments.models, name), arguments.threads
    calibration, scored = task_of(name, arguments.data).split(arguments.count)
    small = made(
        path.with_stem(f"{name}-int8"),
        lambda: tensmith.quantize(path, MODES[name], calibration, seconds=0),
        arguments.reuse,
    )
    print(f"\n{name}, {MODES[name]}: {path.stat().st_size / small.stat().st_size:.2f}x smaller\n")
    if scored.items:
        print_header("File and engine", f"Accuracy on {len(scored.items)}")
        for label, engine, file in (
            ("float", "tensmith", path),
            ("int8", "tensmith", small),
            ("int8", PEERS[0], small),
        ):
            print_row(f"{label}, {engine}", f"{scored.accuracy(engine, file, threads):.1%}")
        print()
    if arguments.seconds:
        runs = [("int8", "tensmith", small), *(("int8", peer, small) for peer in PEERS), ("float", PEERS[0], path)]
        times, outputs = timed([Job(engine, str(file), feeds, threads) for _, engine, file in runs], arguments.seconds)
        print_header("File and engine", "ms", "Tensmith's lead", "Output's distance from Tensmith's")
        for (label, engine, _), time, output in zip(runs, times, outputs, strict=True):
            distance = np.linalg.norm(output - outputs[0]) / np.linalg.norm(output)
            print_row(f"{label}, {engine}", milliseconds(time), f"{time / times[0]:.2f}x", f"{distance:.1e}")


def pruned(name: str, arguments) -> None:
    (path, feeds), threads = model_and_feeds(arguments.models, name), arguments.threads
    calibration, scored = task_of(name, arguments.data).split(arguments.count)

    def score(file: Path) -> str:
        return f"{scored.accuracy('tensmith', file, threads):.1%}" if scored.items else "-"

    print(f"\n{name}, scored on {len(scored.items)}; unpruned: {score(path)}\n")
    print_header("Pruned", "Without refitting", "Refitted", "Speed against our dense")
    for mode in [arguments.mode] if arguments.mode else AMOUNTS:
        for amount in arguments.amounts or AMOUNTS[mode]:
            files = [
                made(
                    path.with_stem(f"{name}-{mode}-{amount:.0%}{'-refitted' * refit}".replace("%", "")),
                    lambda: tensmith.prune(path, amount, mode, calibration, refit=refit, seconds=0),  # noqa: B023
                    arguments.reuse,
                )
                for refit in (False, True)
            ]
            speed = "-"
            if arguments.seconds:
                dense, ours = timed(
                    [Job("tensmith", str(f), feeds, threads) for f in (path, files[1])], arguments.seconds
                )[0]
                speed = f"{dense / ours:.2f}x"
            print_row(f"{amount:.0%} by {mode}", *map(score, files), speed)


def main(argv: list[str] | None = None) -> int:
    parser = parser_with_models(__doc__)
    parser.add_argument("what", choices=("quantize", "prune"))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", choices=MODES, help="default: both")
    parser.add_argument("--mode", choices=AMOUNTS, help="of pruning; default: both")
    parser.add_argument("--amounts", type=float, nargs="+", help="to prune")
    parser.add_argument("--count", type=int, help="score only this many samples")
    parser.add_argument("--seconds", type=float, default=3.0, help="about how long to time each engine; 0 does not")
    parser.add_argument("--threads", type=int, default=thread_count(None))
    parser.add_argument(
        "--reuse", action="store_true", help="take the files that an earlier run left beside the models"
    )
    arguments = parser.parse_args(argv)
    if not ((arguments.data / "photos").is_dir() and (arguments.data / "sst2-dev.tsv").is_file()):
        parser.error(f"{arguments.data} must hold photos/ and sst2-dev.tsv")
    for name in [arguments.model] if arguments.model else MODES:
        (quantized if arguments.what == "quantize" else pruned)(name, arguments)
    print_machine(("tensmith", *PEERS))
    return 0


if __name__ == "__main__":
    sys.exit(main())
