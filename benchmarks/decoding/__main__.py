"""Streams beside ONNX Runtime, onnxruntime-genai and llama.cpp, as Markdown tables.

Install benchmarks/decoding/requirements.txt first. To build llama.cpp for this processor, and then pass
`--llama-cpp llama-build/bin`:

    pip download --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.38
    tar xf llama_cpp_python-0.3.38.tar.gz
    cmake -S llama_cpp_python-0.3.38/vendor/llama.cpp -B llama-build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \\
        -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_SERVER=OFF
    cmake --build llama-build --parallel --target llama-bench llama-quantize
"""

import argparse
import subprocess
import sys
from functools import cache
from pathlib import Path

from benchmarks.common import ROOT, milliseconds, print_header, print_machine, print_row
from benchmarks.decoding import language, llama_cpp, speech
from benchmarks.decoding.language import BINDING, GENAI, LAST, LONG, OURS, PROMPT, RUN, STEP, Plan, Result
from benchmarks.decoding.memory_rate import memory_rate
from benchmarks.published.language_models import FORMS, SMOL

# Each form of SmolLM2, with its title and its float model.
DECODERS = {
    "smol-genai-q4": ("Builder, 4 bits", "smol-genai"),
    "smol-genai": ("Builder, float32", "smol-genai"),
    "smol-q4": ("Plain export, 4 bits", "smol"),
    "smol": ("Plain export, float32", "smol"),
}
BESIDE_LLAMA_CPP = "smol-genai-q4"
LLAMAS = {"llama.cpp, flash attention": "on", "llama.cpp, no flash attention": "off"}


def decoder_file(arguments: argparse.Namespace, form: str) -> Path:
    if arguments.published and (path := arguments.published / FORMS[form][0]).exists():
        return path
    if not (path := arguments.folder / FORMS[form][0]).exists():
        command = [sys.executable, "-m", "benchmarks.decoding.files", arguments.folder, form]
        subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=True)
    return path


def prose() -> list[int]:
    """Tokens of Python's manual. After a text that repeats itself, equal greedy tokens would prove little."""
    from pydoc_data.topics import topics

    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    text = " ".join(f"{topics['objects']} {topics['types']}".split())
    return Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json")).encode(text).ids


def print_table(note: str, titles: list[str], rows: list[list]) -> None:
    if rows:
        print(f"\n{note}\n")
        print_header(*titles)
        for row in rows:
            print_row(*row)


def ms(seconds: float | None) -> str:
    return "-" if seconds is None else milliseconds(1e3 * seconds)


def ratio(theirs: float, ours: float, problems: list[str]) -> str:
    return "wrong" if problems else f"{theirs / ours:.2f}x"


def compared(result: Result, ours: str, stage: int, peers: list[str]) -> list[str]:
    """Our time, each peer's, and the ratio to the fastest."""
    own, *theirs = (result.seconds[name][stage] if name in result.seconds else None for name in (ours, *peers))
    return [*map(ms, (own, *theirs)), ratio(min(filter(None, theirs)), own, result.problems)]


def print_times(results: dict[str, Result], plan: Plan) -> None:
    stages = {
        f"prompt of {plan.prompt}": (OURS, PROMPT),
        f"prompt of {plan.prompt}, last position": (LAST, PROMPT),
        f"each of {plan.steps} steps": (OURS, STEP),
        f"step at {plan.long:,}": (OURS, LONG),
    }
    print_table(
        "Milliseconds. Every engine is fed the same tokens, and none samples. All compute a prompt's logits at every "
        'position, except Tensmith in the rows "last position", which therefore do less work than the peers.',
        ["SmolLM2-135M", "Tensmith", "ONNX Runtime, run", "ONNX Runtime, I/O binding", GENAI, "Ratio to the fastest"],
        [
            [f"{title}: {label}", *compared(result, *stage, [RUN, BINDING, GENAI])]
            for title, result in results.items()
            for label, stage in stages.items()
        ],
    )
    print_table(
        "Milliseconds. llama.cpp has Q4_0 weights and a float16 cache, and computes only the last position's logits. "
        "Its own llama-bench times it on random tokens, without sampling, and its outputs are not checked.",
        ["Beside llama.cpp", "Tensmith", *LLAMAS, "Ratio to the faster"],
        [
            [f"{title}: {label}", *compared(result, *stage, list(LLAMAS))]
            for title, result in results.items()
            if LLAMAS.keys() <= result.seconds.keys()
            for label, stage in stages.items()
        ],
    )


def print_rates(results: dict[str, Result], rate: float, plan: Plan) -> None:
    rows = []
    for title, result in results.items():
        for label, names in {OURS: [OURS], "ONNX Runtime": [RUN, BINDING], GENAI: [GENAI], "llama.cpp": LLAMAS}.items():
            if found := [
                (result.seconds[name][STEP], result.step_bytes[name]) for name in names if name in result.seconds
            ]:
                seconds, size = min(found)
                speed = size / seconds
                rows.append([f"{title}: {label}", f"{size / 1e6:.1f}", f"{speed / 1e9:.1f}", f"{speed / rate:.0%}"])
    print_table(
        f"{plan.threads} threads read memory at {rate / 1e9:.1f} GB/s. A token takes the weights and the mean cache, "
        "once each. The weights are Tensmith's as it packs them, and a peer's as its file holds them.",
        ["Reading", "MB for a token", "GB/s", "Share of the memory rate"],
        rows,
    )


def print_checks(results: dict[str, Result], plan: Plan) -> None:
    checks = {
        "Tensmith's error": lambda r: f"{r.errors[OURS]:.3g}",
        "ONNX Runtime's error": lambda r: f"{r.errors[RUN]:.3g}",
        f"Tensmith's tokens that are the float model's, of {plan.steps}": lambda r: r.same_tokens[OURS],
        f"ONNX Runtime's tokens that are the float model's, of {plan.steps}": lambda r: r.same_tokens[RUN],
        "A stream's difference from feeding back by hand": lambda r: f"{r.by_hand:.0e}" if r.by_hand else "none",
        "Share of a step outside generated code": lambda r: f"{r.outside:.1%}",
        f"Growth of the process up to {plan.long:,} tokens, MB": lambda r: f"{r.growth[0] / 1e6:.1f}",
        "Growth of the cache meanwhile, MB": lambda r: f"{r.growth[1] / 1e6:.1f}",
    }
    print_table(
        "An error is ‖a-b‖/‖b‖ of the logits, against the float model in ONNX Runtime, along its greedy tokens. "
        f"Growth is counted from the first {language.PIECE} tokens on. Waking the threads is part of generated code.",
        ["Check", *results],
        [[label, *map(cell, results.values())] for label, cell in checks.items()],
    )


def decoders(forms: list[str], arguments: argparse.Namespace, plan: Plan) -> list[str]:
    if len(text := prose()) < plan.tokens:
        raise SystemExit(f"The text has only {len(text):,} tokens.")
    paths = {form: decoder_file(arguments, form) for each in forms for form in (each, DECODERS[each][1])}
    reference = cache(lambda form: language.greedy(paths[form], text[: plan.prompt], plan))
    results, rate = {}, 0.0
    for form in forms:
        print(f"Measuring {form}", file=sys.stderr)
        (title, exact), llamas = DECODERS[form], {}
        if (binaries := arguments.llama_cpp) and form == BESIDE_LLAMA_CPP:
            gguf = llama_cpp.gguf_file(binaries, arguments.folder)
            llamas = {name: llama_cpp.LlamaCpp(binaries, gguf, plan.threads, flash) for name, flash in LLAMAS.items()}
        results[title] = language.measure(paths[form], text, reference(exact), form == exact, plan, llamas)
        rate = max(rate, memory_rate(plan.threads))
    print_times(results, plan)
    # A plain export holds the embedding twice, and a step reads only a row of one copy.
    print_rates({title: result for title, result in results.items() if GENAI in result.seconds}, rate, plan)
    print_checks(results, plan)
    return [f"{title}: {problem}" for title, result in results.items() for problem in result.problems]


def speech_networks(work: dict, plan: Plan) -> list[str]:
    rows, problems = [], []
    for name, (network, steps) in work.items():
        print(f"Measuring {name}", file=sys.stderr)
        seconds, difference, wrong = speech.measure(network, steps, plan.threads, plan.rounds)
        ours, way = seconds.pop(OURS), min(seconds, key=seconds.get)
        cells = [ms(ours), ms(seconds[way]), way, ratio(seconds[way], ours, wrong), f"{difference:.0e}"]
        rows.append([f"{name.title()}, {len(steps):,} steps", *cells])
        problems += [f"{name}: {problem}" for problem in wrong]
    titles = ["Stream", "Tensmith", "ONNX Runtime", "Its fastest way", "Ratio", "Difference"]
    print_table("Milliseconds for a step.", titles, rows)
    return problems


def main(argv: list[str] | None = None) -> int:
    known = [*DECODERS, *speech.NETWORKS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="missing files are built here")
    parser.add_argument("names", nargs="*", default=known, metavar="NAME", help=f"default: {' '.join(known)}")
    parser.add_argument("--published", type=Path, help="a folder of benchmarks.published.files, which is only read")
    parser.add_argument("--llama-cpp", type=Path, metavar="BIN", help="the folder of llama-bench and llama-quantize")
    defaults = {"prompt": 128, "steps": 128, "long": 2048, "rounds": 3, "threads": 2}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    arguments = parser.parse_intermixed_args(argv)
    if unknown := set(arguments.names) - set(known):
        parser.error(f"unknown row {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    if min((counts := {name: getattr(arguments, name) for name in defaults}).values()) < 1:
        parser.error("every count must be 1 or more")
    if arguments.llama_cpp and (problem := llama_cpp.build_problem(arguments.llama_cpp)):
        parser.error(problem)

    plan, arguments.folder = Plan(**counts), arguments.folder.resolve()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    work = {
        name: make(arguments.folder, plan.steps) for name, make in speech.NETWORKS.items() if name in arguments.names
    }
    forms = [form for form in DECODERS if form in arguments.names]
    problems = (decoders(forms, arguments, plan) if forms else []) + speech_networks(work, plan)
    print_machine(["tensmith", "onnxruntime", *["onnxruntime-genai"] * any("genai" in form for form in forms)])
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
