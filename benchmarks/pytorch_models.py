"""Hugging Face models through `compile_module`, beside PyTorch eager on the same threads.

    pip install -r benchmarks/pytorch_requirements.txt
    python -m benchmarks.pytorch_models --sentences sst2-dev.tsv

Each model is compiled from one example, and then checked and timed on that and at three other shapes. A second process
then shows how soon it has the compiled module from the cache. Last come `SentenceTransformer.encode` and the
text-classification pipeline. The first run downloads and compiles, and leaves about 4 GB in `--cache`.
"""

import argparse
import csv
import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers

from benchmarks.common import ROOT, cache_in, milliseconds, print_header, print_machine, print_row
from benchmarks.pytorch_cases import MINILM, MODELS, loaded
from tensmith.compiler.entry import Compiler
from tensmith.timing import in_turns, median_ratio, time_call, time_calls
from tensmith.torch import compile_module

TOLERANCE = 1e-4
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def stand_in(module, *example):
    return compile_module(module, *example, threads=torch.get_num_threads())


def median_after_a_pause(call, seconds):
    time.sleep(0.02)  # Until the other engine's threads have stopped spinning.
    return np.median(time_calls(call, 1, seconds))


def error_of(found, expected):
    """The largest relative error among the tensors of two results."""
    pairs = ((found[key], y) for key, y in expected.items() if torch.is_tensor(y))
    return max(float((ours - theirs).norm() / theirs.norm()) for ours, theirs in pairs)


def measure_model(name, arguments):
    module, inputs = loaded(name)
    compiled, is_right = stand_in(module, inputs[0]), True
    command = [sys.executable, "-W", "ignore", "-m", "benchmarks.pytorch_cases", name, str(arguments.threads)]
    ready = f"{float(subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout):.2f}"
    for given in inputs:
        calls = [partial(each, **given) for each in (compiled, module)]
        with mock.patch.object(Compiler, "__call__", autospec=True, side_effect=Compiler.__call__) as compiles:
            error = error_of(*(call() for call in calls))
        is_right &= error <= TOLERANCE and not compiles.call_count
        timers = [partial(median_after_a_pause, call, arguments.seconds) for call in calls]
        ours, eager = in_turns(timers, 0, arguments.rounds)
        shapes = ", ".join("x".join(map(str, x.shape)) for key, x in given.items() if key != "attention_mask")
        times = *(milliseconds(1e3 * np.median(own)) for own in (eager, ours)), f"{median_ratio(eager, ours):.2f}x"
        print_row(name, shapes, f"{error:.0e}", compiles.call_count, *times, ready if given is inputs[0] else "")
    return is_right


def programs():
    """The name of each, what makes it from a change to its model, and its batch size."""

    def encoder(change, batch):
        from sentence_transformers import SentenceTransformer

        model = change(SentenceTransformer(MINILM, device="cpu"))
        return lambda sentences: model.encode(sentences, batch_size=batch)

    def classifier(change, batch):
        pipe = transformers.pipeline("text-classification", CLASSIFIER, device="cpu")
        pipe.model = change(pipe.model)
        signs = {"POSITIVE": 1, "NEGATIVE": -1}
        return lambda sentences: np.array([signs[r["label"]] * r["score"] for r in pipe(sentences, batch_size=batch)])

    return [("encode", encoder, 32), ("pipeline", classifier, 1), ("batched-pipeline", classifier, 32)]


def measure_programs(arguments):
    with arguments.sentences.open(encoding="utf-8", newline="") as lines:
        rows = list(csv.reader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))
    sentences, is_right = [max(row, key=len) for row in rows[1:]][: arguments.count], True
    print_header("Program", "Batch", "Largest difference", "Eager, s", "Tensmith, s", "Speedup")
    for title, make, batch in (each for each in programs() if each[0] in arguments.only):
        runs = [partial(make(change, batch), sentences) for change in (lambda module: module, stand_in)]
        is_right &= (difference := np.abs(runs[0]() - runs[1]()).max()) <= TOLERANCE
        times = np.transpose([[time_call(run) for run in runs] for _ in range(arguments.rounds)])
        seconds = (f"{np.median(own):.2f}" for own in times)
        print_row(title, batch, f"{difference:.0e}", *seconds, f"{median_ratio(*times):.2f}x")
    return is_right


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = [*MODELS, *(name for name, _, _ in programs())]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--sentences", type=Path, help="a .tsv with a header; without it the programs are left out")
    parser.add_argument("--count", type=int, default=500, help="of the sentences")
    parser.add_argument("--seconds", type=float, default=0.15, help="of one engine's turn at one shape")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--cache", type=Path, default=ROOT / "build/pytorch-cache")
    arguments = parser.parse_args(argv)
    torch.set_num_threads(arguments.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "axis .* fixed at")
    with cache_in(str(arguments.cache.resolve())), torch.no_grad():
        titles = "Shape", "Error", "Further compiles", "Eager, ms", "Tensmith, ms", "Speedup", "Second process, s"
        print_header("Model", *titles)
        checks = [measure_model(name, arguments) for name in arguments.only if name in MODELS]
        if arguments.sentences:
            print()
            checks.append(measure_programs(arguments))
    print_machine(["torch", "transformers"])
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
