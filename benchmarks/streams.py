"""Speed on streams of shapes that the engine has not seen, and memory over a thousand of them."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.common import ROOT, model_and_feeds, parser_with_models, print_header, print_machine, print_row
from benchmarks.drop_in import LAUNCHERS, compare, started

# "The history of the printing press begins", in GPT-2's vocabulary.
PROMPT = (464, 2106, 286, 262, 13570, 1803, 6140)
NEW_TOKENS = 32


def session_for(path: Path):
    import onnxruntime

    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def stream(path: Path, shapes: list[tuple[int, ...]], count: int, feeds_for):
    """After one first call, each round runs `count` shapes. None comes twice until all have been used."""
    session, rng = session_for(path), np.random.default_rng(0)
    first, *rest = (shapes[place] for place in rng.permutation(len(shapes)))
    session.run(None, feeds_for(rng, *first))

    def work(number, watch):
        answers = {}
        for place in range(number * count, (number + 1) * count):
            feeds = feeds_for(rng, *rest[place % len(rest)])
            with watch:
                outputs = session.run(None, feeds)
            answers[str(place)] = outputs[0].ravel()[:: 1 + outputs[0].size // 100_000].copy()
        return answers

    return work


def sentences(rng: np.random.Generator, batch: int, length: int) -> dict[str, np.ndarray]:
    """Padded to the longest, as a tokenizer gives them."""
    lengths = np.append(rng.integers(1, length + 1, batch - 1), length)
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    ids = rng.integers(1000, 20000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}


def ocr_model(name: str) -> Path:
    return Path(find_spec("rapidocr").origin).parent / "models" / f"PP-OCRv6_{name}_small.onnx"


def text_image(rng: np.random.Generator, batch: int, height: int, width: int) -> dict[str, np.ndarray]:
    """On noise the detector's answer is zero everywhere, which would check nothing."""
    from benchmarks.clients.programs import page

    crops = [np.tile(page(rng)[10:], (2, 2, 1))[:height, :width] for _ in range(batch)]
    return {"x": np.ascontiguousarray(np.stack(crops).transpose(0, 3, 1, 2) / 127.5 - 1, np.float32)}


def minilm(folder: Path):
    return stream(folder / "minilm.onnx", [(b, n) for b in range(1, 5) for n in range(4, 129)], 60, sentences)


def detector(folder: Path):
    shapes = [(1, height, width) for height in range(160, 737, 32) for width in range(160, 737, 32)]
    return stream(ocr_model("det"), shapes, 6, text_image)


def recogniser(folder: Path):
    shapes = [(batch, 48, width) for batch in range(1, 7) for width in range(160, 641)]
    return stream(ocr_model("rec"), shapes, 6, text_image)


def decoder(folder: Path):
    session = session_for(folder / "distilgpt2.onnx")
    cached = [port for port in session.get_inputs() if port.name.startswith("past_key_values")]

    def generate(tokens: list[int], count: int) -> dict[str, np.ndarray]:
        past = {port.name: np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32) for port in cached}
        seen = 0
        for _ in range(count):
            feeds = {
                "input_ids": np.array([tokens[seen:]]),
                "attention_mask": np.ones((1, len(tokens)), np.int64),
                "position_ids": np.arange(seen, len(tokens))[None],
            }
            logits, *present = session.run(None, feeds | past)
            past, seen = dict(zip(past, present, strict=True)), len(tokens)
            tokens = [*tokens, int(logits[0, -1].argmax())]
        return {"tokens": np.array(tokens), "last logits": logits}

    generate(list(PROMPT[:3]), 1)

    def work(number, watch):
        with watch:
            return generate(list(PROMPT), NEW_TOKENS)

    return work


def memory(folder: Path):
    """Each round runs a hundred new shapes, and answers with the resident memory."""
    work = stream(
        folder / "minilm.onnx", [(b, n) for b in range(1, 17) for n in range(1, 1 + 320 // b)], 100, sentences
    )

    def measured(number, watch):
        work(number, watch)
        return {"MB": int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0]) // 1024}

    return measured


STREAMS = {
    "minilm": ("minilm, 60 new shapes", minilm),
    "detector": ("rapidocr's detector, 6 new sizes", detector),
    "recogniser": ("rapidocr's recogniser, 6 new sizes", recogniser),
    "decoder": (f"distilgpt2, {NEW_TOKENS} tokens", decoder),
}


def main(argv: list[str] | None = None) -> int:
    parser = parser_with_models(__doc__)
    known = [*STREAMS, "memory"]
    parser.add_argument("names", nargs="*", default=known, metavar="NAME", help=", ".join(known))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args(argv)
    names, folder = arguments.names, arguments.models.resolve()
    if unknown := set(names) - set(known):
        parser.error(f"unknown stream {', '.join(sorted(unknown))}")
    if {"detector", "recogniser"} & set(names) and not find_spec("rapidocr"):
        parser.error("rapidocr is not installed; `make clients` installs it")
    if {"minilm", "memory"} & set(names):
        model_and_feeds(folder, "minilm")
    if "decoder" in names and not (folder / "distilgpt2.onnx").exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, "-m", "benchmarks.decoder_model", str(folder)], cwd=ROOT, check=True)
    timed = dict(STREAMS[name] for name in names if name in STREAMS)
    agreed = not timed or compare(timed, folder, arguments.rounds)
    if "memory" in names:
        print()
        print_header("Resident MB after shape", *(f"{count:,}" for count in range(100, 1001, 100)))
        for engine in LAUNCHERS:
            with started(engine, memory, folder) as play:
                print_row(engine, *(play(number).answers["MB"] for number in range(10)))
    print_machine(["tensmith", "onnxruntime"])
    return int(not agreed)


if __name__ == "__main__":
    sys.exit(main())
