"""Chats with a small language model, through one stream that keeps the conversation's cache between turns.

    pip install tokenizers jinja2 huggingface-hub
    python examples/chat.py [MODEL] [--prompt TEXT]

MODEL is a repository on huggingface.co, a folder or an ONNX file. One without an ONNX file is converted once, which
also needs `pip install onnxruntime-genai onnx-ir torch transformers`. Ctrl-C stops an answer, and /new starts over.
"""

import argparse
import hashlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import platformdirs

import tensmith

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A terminal would obey these: every control character but tab and newline, and those that reorder text.
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
PIECE = 256  # A long prompt goes in by pieces of this many tokens, between which Ctrl-C is noticed.


class ChatError(Exception):
    pass


def require(purpose: str, *packages: str) -> None:
    if missing := [name for name in packages if not find_spec(name.replace("-", "_"))]:
        raise ChatError(f"{purpose} needs more packages: pip install {' '.join(missing)}")


def onnx_file(folder: Path, float32: bool) -> Path | None:
    names = ["model.onnx"] if float32 else ["model_q4.onnx", "model.onnx"]
    return next((path for name in names for path in (folder / "onnx" / name, folder / name) if path.exists()), None)


def convert(weights: Path, folder: Path, float32: bool) -> None:
    require("Converting a model", "onnxruntime-genai", "onnx-ir", "torch", "transformers")
    print("Converting the model to ONNX. This is done once.", file=sys.stderr)
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", weights, "-o", folder, "-e", "cpu"]
    command += ["-c", folder / "scratch", "-p", "fp32" if float32 else "int4"]
    command += ["--extra_options", "hf_token=false", "hf_remote=false"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"})
    if done.returncode:
        raise ChatError("The model could not be converted: " + done.stderr.strip().rpartition("\n")[2])


def download(repository: str, folder: Path, float32: bool) -> None:
    require("Downloading a model", "huggingface-hub")
    from huggingface_hub import snapshot_download

    published = "onnx/model.onnx*" if float32 else "onnx/model_q4.onnx*"
    snapshot_download(
        repository, allow_patterns=["*config.json", "tokenizer.json", "*.jinja", published], local_dir=folder
    )
    if not onnx_file(folder, float32):
        weights = snapshot_download(repository, allow_patterns=["*.json", "*.jinja", "*.safetensors"])
        convert(Path(weights), folder, float32)


def find_model(name: str, float32: bool) -> Path:
    """What is downloaded or converted is kept for the next start."""
    source = Path(name).absolute()
    if found := source if source.is_file() else onnx_file(source, float32):
        return found
    weights = sorted(source.glob("*.safetensors"))
    if not weights and (source.exists() or source.suffix == ".onnx" or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)):
        raise ChatError(f"{name} is not an ONNX file, a folder with a model, or a repository such as {DEFAULT_MODEL}")
    version = hashlib.sha256(repr([(path, path.stat().st_mtime_ns) for path in weights] or name).encode()).hexdigest()
    kept = platformdirs.user_cache_path("tensmith-chat") / f"{source.name}-{version[:8]}-{'fp32' if float32 else 'q4'}"
    if not onnx_file(kept, float32):
        (unfinished := Path(f"{kept}.part")).mkdir(parents=True, exist_ok=True)
        if weights:
            convert(source, unfinished, float32)
        else:
            download(name, unfinished, float32)
        unfinished.replace(kept)
    return onnx_file(kept, float32)


def sample(logits: np.ndarray, temperature: float, top_k: int, top_p: float, rng: np.random.Generator) -> int:
    if temperature == 0:
        return int(logits.argmax())
    best = np.argpartition(logits, -top_k)[-top_k:] if 0 < top_k < len(logits) else np.arange(len(logits))
    best = best[np.argsort(-logits[best])]
    sums = np.cumsum(np.exp((logits[best].astype(float) - logits[best[0]]) / temperature))
    enough = sums[np.searchsorted(sums, top_p * sums[-1])]
    return int(best[np.searchsorted(sums, rng.random() * enough)])


class Chat:
    def __init__(self, path: Path, options: argparse.Namespace) -> None:
        from jinja2.sandbox import ImmutableSandboxedEnvironment
        from tokenizers import Tokenizer

        folder = next((each for each in path.parents[:2] if (each / "tokenizer.json").exists()), None)
        if folder is None:
            raise ChatError(f"There is no tokenizer.json beside {path}, or in the folder above.")

        def read(name: str) -> str:
            return (folder / name).read_text("utf-8") if (folder / name).exists() else ""

        names = ("tokenizer_config", "config", "generation_config", "genai_config")
        spelling, config, generation, genai = (json.loads(read(f"{name}.json") or "{}") for name in names)
        config |= generation | genai.get("model", {})
        if not isinstance(template := read("chat_template.jinja") or spelling.get("chat_template"), str):
            raise ChatError("This model has no chat template. Choose one that was tuned to follow instructions.")
        special = {k: v["content"] if isinstance(v, dict) else v for k, v in spelling.items() if k.endswith("_token")}
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self.template = jinja.from_string(template, special | {"strftime_now": time.strftime})
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.ends = {*np.ravel(config.get("eos_token_id")), self.tokenizer.token_to_id(special.get("eos_token") or "")}
        self.context = config.get("context_length") or config.get("max_position_embeddings") or 2048

        model = tensmith.compile(path, threads=options.threads, last_position="logits")
        self.stream, self.input_names = model.stream(), {port.name for port in model.inputs}
        self.options, self.rng = options, np.random.default_rng(options.seed)
        self.start_over()

    def start_over(self) -> None:
        self.messages = [{"role": "system", "content": self.options.system}] if self.options.system else []
        # The stream has seen `length` tokens. Those and the ones that are waiting spell `text`.
        self.text, self.length, self.waiting = "", 0, []
        self.stream.reset()

    def ask(self, question: str) -> None:
        """Queues what the template adds to the conversation so far."""
        messages = [*self.messages, {"role": "user", "content": question.encode(errors="replace").decode()}]
        text = self.template.render(messages=messages, add_generation_prompt=True)
        goes_on = text.startswith(self.text)  # Some templates rewrite earlier turns.
        length, waiting, new = (self.length, self.waiting, text[len(self.text) :]) if goes_on else (0, [], text)
        waiting = waiting + self.tokenizer.encode(new, add_special_tokens=False).ids
        if length + len(waiting) >= self.context:
            raise ChatError(f"The context of {self.context:,} tokens is full. Say less, or start over with /new.")
        if not goes_on:
            self.stream.reset()
        self.messages, self.text, self.length, self.waiting = messages, text, length, waiting

    def step(self) -> np.ndarray:
        """Feeds tokens that are waiting, and returns the scores for the next one."""
        ids = self.waiting[:PIECE]
        end = self.length + len(ids)
        feeds = {
            "input_ids": np.array([ids], np.int64),
            "attention_mask": np.ones((1, end), np.int64),
            "position_ids": np.arange(self.length, end, dtype=np.int64)[None],
        }
        logits = self.stream.run({name: x for name, x in feeds.items() if name in self.input_names})["logits"]
        self.length, self.waiting = end, self.waiting[PIECE:]
        return logits[0, -1]

    def answer(self, question: str) -> None:
        from tokenizers.decoders import DecodeStream

        self.ask(question)
        options, decoder = self.options, DecodeStream(skip_special_tokens=False)
        answer, stops, times, asked, began = "", [], [], len(self.waiting), time.perf_counter()
        # Ctrl-C only leaves a note, so that the stream and the text never part ways.
        handler = signal.signal(signal.SIGINT, lambda *_: stops.append("stopped"))
        try:
            while not stops:
                logits = self.step()
                if self.waiting:
                    continue
                times.append(time.perf_counter())
                if (token := sample(logits, options.temperature, options.top_k, options.top_p, self.rng)) in self.ends:
                    break
                self.waiting = [token]
                answer += (piece := decoder.step(self.tokenizer, token) or "")  # Nothing until a character is whole.
                print(CONTROLS.sub("", piece), end="", flush=True)
                if self.length + 1 >= self.context:
                    stops.append("the context is full; start over with /new")
                elif len(times) == options.max_tokens:
                    stops.append("cut short by --max-tokens")
        finally:
            self.text += answer
            self.messages.append({"role": "assistant", "content": answer})
            signal.signal(signal.SIGINT, handler)
        notes = [f"read {asked} tokens in {times[0] - began:.2f} s"] if times else []
        if len(times) > 1:
            notes.append(f"wrote {len(times)} at {(len(times) - 1) / (times[-1] - times[0]):.0f} tokens/s")
        print(flush=True)
        print(f"[{'; '.join(notes + stops[:1])}]", file=sys.stderr)


def converse(chat: Chat) -> None:
    while True:
        question = input("> ").strip()
        try:
            if question == "/new":
                chat.start_over()
            elif question:
                chat.answer(question)
        except ChatError as error:
            print(error, file=sys.stderr)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, metavar="MODEL", help="default: %(default)s")
    parser.add_argument("--prompt", help="answer this, and end")
    parser.add_argument("--system", help="the system message, in place of the model's own")
    parser.add_argument("--float32", action="store_true", help="download or convert to float32, not 4 bits")
    parser.add_argument("--temperature", type=float, default=0.3, help="0 takes the likeliest token (%(default)s)")
    parser.add_argument(
        "--top-k", type=int, default=50, help="choose among this many tokens, or all if 0 (%(default)s)"
    )
    parser.add_argument("--top-p", type=float, default=0.9, help="and the fewest with this probability (%(default)s)")
    parser.add_argument("--max-tokens", type=int, default=512, help="of one answer (%(default)s)")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args(argv)
    if not (options.temperature >= 0 and options.top_k >= 0 and 0 < options.top_p <= 1 and options.max_tokens > 0):
        parser.error("--temperature and --top-k must be 0 or more, --top-p in (0, 1], and --max-tokens 1 or more")
    try:
        require("This example", "tokenizers", "jinja2")
        chat = Chat(find_model(options.model, options.float32), options)
        if options.prompt is None:
            converse(chat)
        else:
            chat.answer(options.prompt)
    except (EOFError, KeyboardInterrupt):
        print()
    except Exception as error:  # The hub, the tokenizer and the template have no base class for their errors.
        print(CONTROLS.sub("", str(error)), file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")
    sys.exit(main())
