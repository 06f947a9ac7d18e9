"""`generate()` of a `transformers` model through `compile_module`, beside PyTorch eager on the same threads."""

import argparse
import sys
import time
from functools import partial

import numpy as np
import torch
import transformers

from benchmarks.common import milliseconds, print_header, print_machine, print_row
from tensmith.timing import in_turns, median_ratio, time_call
from tensmith.torch import compile_module

CASES = {
    "distilgpt2": (
        transformers.AutoModelForCausalLM,
        "distilbert/distilgpt2",
        "The history of the printing press begins in the fifteenth century, when",
    ),
    "flan-t5-small": (
        transformers.AutoModelForSeq2SeqLM,
        "google/flan-t5-small",
        "Translate to German: The printing press made books cheap, and within fifty years there were workshops in more "
        "than two hundred cities, which printed millions of copies.",
    ),
}


def measure(name: str, arguments: argparse.Namespace) -> bool:
    """Prints a row, and says whether the tokens are the same."""
    loader, address, prompt = CASES[name]
    module = loader.from_pretrained(address, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(address)
    inputs = tokenizer([prompt] * arguments.batch, return_tensors="pt")
    settings = {"max_new_tokens": arguments.tokens, "do_sample": False, "num_beams": arguments.beams}
    calls = [
        partial(model.generate, **inputs, **settings)
        for model in (module, compile_module(module, threads=arguments.threads))
    ]

    def timed(call) -> float:
        time.sleep(0.1)  # Until the other engine's threads have stopped spinning.
        return time_call(call)

    first_call = time_call(calls[1])
    expected, found = (call() for call in calls)
    tokens = expected.shape[1] - (1 if module.config.is_encoder_decoder else inputs["input_ids"].shape[1])
    times = in_turns([partial(timed, call) for call in calls], 0, arguments.rounds)
    each = (milliseconds(1e3 * np.median(own) / tokens) for own in times)
    same = torch.equal(found, expected)
    print_row(name, tokens, *each, f"{median_ratio(*times):.2f}x", "yes" if same else "NO", f"{first_call:.1f}")
    return same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CASES, nargs="+", default=list(CASES))
    for name, default in {"threads": 2, "tokens": 48, "rounds": 7, "batch": 1, "beams": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print_header("Model", "New tokens", "Eager, ms a token", "Tensmith", "Speedup", "Same tokens", "First call, s")
    same = [measure(name, arguments) for name in arguments.only]
    print_machine(["torch", "transformers"])
    sys.exit(not all(same))


if __name__ == "__main__":
    main()
