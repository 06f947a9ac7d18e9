"""Hugging Face models through `compile_module`, beside PyTorch eager on the same threads.

    pip install -r benchmarks/pytorch_requirements.txt
    python -m benchmarks.pytorch_models --sentences sst2-dev.tsv

Each model is compiled from one example, and then checked and timed on that and at three other shapes. A second process
then shows how soon it has the compiled module from the cache. Last come `SentenceTransformer.encode` and the
text-classification pipeline. The first run downloads and compiles, and leaves about 4 GB in `--cache`.
"""

import argparse
import csv
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers

from benchmarks.common import ROOT, cache_in, milliseconds, print_header, print_machine, print_row

TOLERANCE = 1e-4
MINILM, CLASSIFIER = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
)


def tokens(batch, length, answer=None):
    """Every row but the first is padded."""
    mask = torch.arange(length) < torch.tensor([length - row * length // (2 * batch) for row in range(batch)])[:, None]
    inputs = {"input_ids": torch.randint(1000, 20000, (batch, length)), "attention_mask": mask.long()}
    return inputs | ({"decoder_input_ids": torch.randint(1000, 20000, (batch, answer))} if answer else {})


def images(batch, height=224, width=224):
    return {"pixel_values": torch.randn(batch, 3, height, width)}


def speech(batch):
    return {"input_features": torch.randn(batch, 80, 3000)}


_TEXTS = [(1, 12), (1, 1), (4, 33), (1, 128)]
# The class, the checkpoint, what makes inputs, and its arguments: first for the example, then for the other shapes.
MODELS = {
    "minilm": ("AutoModel", MINILM, tokens, _TEXTS),
    "bert-ner": ("AutoModelForTokenClassification", "dslim/bert-base-NER", tokens, _TEXTS),
    "vit": ("AutoModelForImageClassification", "google/vit-base-patch16-224", images, [(1,), (2,), (3,), (4,)]),
    "resnet-50": (
        "AutoModelForImageClassification",
        "microsoft/resnet-50",
        images,
        [(1,), (4,), (1, 320, 256), (2, 161, 193)],
    ),
    "whisper-encoder": ("AutoModel", "openai/whisper-tiny", speech, [(1,), (2,), (3,), (4,)]),
    "distilgpt2": ("AutoModelForCausalLM", "distilbert/distilgpt2", tokens, _TEXTS),
    "flan-t5-small": (
        "AutoModelForSeq2SeqLM",
        "google/flan-t5-small",
        tokens,
        [(1, 12, 5), (1, 7, 1), (4, 33, 9), (1, 128, 32)],
    ),
}


def loaded(name):
    """The module, and its inputs at each shape."""
    kind, checkpoint, make, sizes = MODELS[name]
    module = getattr(transformers, kind).from_pretrained(checkpoint, dtype=torch.float32).eval()
    torch.manual_seed(0)
    return module.encoder if make is speech else module, [make(*each) for each in sizes]


def compile_module(module, *example):
    from tensmith.torch import compile_module

    return compile_module(module, *example, threads=torch.get_num_threads())


def side_by_side(calls, seconds):
    """The median milliseconds of each. They take turns, with a pause in which the other's threads stop spinning."""
    times = [[] for _ in calls]
    for _ in range(3):
        for call, own in zip(calls, times, strict=True):
            time.sleep(0.02)
            end = time.perf_counter() + seconds / 3
            while True:
                start = time.perf_counter()
                call()
                own.append(time.perf_counter() - start)
                if time.perf_counter() > end:
                    break
    return [1e3 * statistics.median(own) for own in times]


def error_of(found, expected):
    """The largest relative error among the tensors of two results."""
    pairs = ((found[key], y) for key, y in expected.items() if torch.is_tensor(y))
    return max(float((ours - theirs).norm() / theirs.norm()) for ours, theirs in pairs)


def seconds_until_ready(name):
    """From having the module to having the compiled one, with Tensmith's imports."""
    module, inputs = loaded(name)
    start = time.perf_counter()
    compile_module(module, inputs[0])
    return time.perf_counter() - start


def measure_model(name, arguments):
    from tensmith.compiler.entry import Compiler

    module, inputs = loaded(name)
    compiled, is_right = compile_module(module, inputs[0]), True
    command = [sys.executable, "-m", __spec__.name, "--ready", name, "--threads", str(torch.get_num_threads())]
    ready = f"{float(subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout):.2f}"
    for given in inputs:
        with mock.patch.object(Compiler, "__call__", autospec=True, side_effect=Compiler.__call__) as compiles:
            error = error_of(compiled(**given), module(**given))
        is_right &= error <= TOLERANCE and not compiles.call_count
        calls = [lambda each=each, given=given: each(**given) for each in (module, compiled)]
        eager, ours = side_by_side(calls, arguments.seconds)
        shapes = ", ".join("x".join(map(str, x.shape)) for key, x in given.items() if key != "attention_mask")
        times = milliseconds(eager), milliseconds(ours), f"{eager / ours:.2f}x"
        print_row(name, shapes, f"{error:.0e}", compiles.call_count, *times, ready if given is inputs[0] else "")
    return is_right


def programs():
    """The title of each, what makes it from a change to its model, and its batch size."""
    from sentence_transformers import SentenceTransformer

    def encoder(change, batch):
        model = change(SentenceTransformer(MINILM, device="cpu"))
        return lambda sentences: model.encode(sentences, batch_size=batch)

    def classifier(change, batch):
        pipe = transformers.pipeline("text-classification", CLASSIFIER, device="cpu")
        pipe.model = change(pipe.model)
        signs = {"POSITIVE": 1, "NEGATIVE": -1}
        return lambda sentences: np.array([signs[r["label"]] * r["score"] for r in pipe(sentences, batch_size=batch)])

    return [("SentenceTransformer.encode", encoder, 32), *(("pipeline", classifier, batch) for batch in (1, 32))]


def measure_programs(file, count):
    with file.open(encoding="utf-8", newline="") as lines:
        rows = list(csv.reader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))
    sentences, is_right = [max(row, key=len) for row in rows[1:]][:count], True
    print_header("Program", "Batch", "Largest difference", "Eager, s", "Tensmith, s", "Speedup")
    for title, make, batch in programs():
        results, times = [], []
        for change in (lambda module: module, compile_module):
            run = make(change, batch)
            run(sentences[: 2 * batch])
            start = time.perf_counter()
            results.append(run(sentences))
            times.append(time.perf_counter() - start)
        is_right &= (difference := np.abs(results[0] - results[1]).max()) <= TOLERANCE
        print_row(title, batch, f"{difference:.0e}", *(f"{t:.2f}" for t in times), f"{times[0] / times[1]:.2f}x")
    return is_right


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="*", choices=MODELS, default=list(MODELS), help="with no name, no model")
    parser.add_argument("--sentences", type=Path, help="a .tsv with a header; without it the programs are left out")
    parser.add_argument("--count", type=int, default=500, help="of the sentences")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each engine at each shape")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--cache", type=Path, default=ROOT / "build/pytorch-cache")
    parser.add_argument("--ready", choices=MODELS, help=argparse.SUPPRESS)
    arguments = parser.parse_args(argv)
    torch.set_num_threads(arguments.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "axis .* fixed at")
    if arguments.ready:
        print(seconds_until_ready(arguments.ready))
        return 0
    with cache_in(str(arguments.cache.resolve())), torch.no_grad():
        titles = "Shape", "Error", "Further compiles", "Eager, ms", "Tensmith, ms", "Speedup", "Second process, s"
        print_header("Model", *titles)
        checks = [measure_model(name, arguments) for name in arguments.only]
        if arguments.sentences:
            print()
            checks.append(measure_programs(arguments.sentences, arguments.count))
    print_machine(["torch", "transformers"])
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
