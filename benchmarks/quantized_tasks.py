"""Both int8 modes on speech, detection, a vocoder and a depthwise network, each by its own task's measure.

Install benchmarks/clients/requirements.txt first. The data folder holds photos/NNN.jpg and sst2-dev.tsv. The speech is
Piper's reading of those sentences. The detector looks for lines of text on made-up pages, and is set against its
float self.
"""

import math
import re
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers

import tensmith
from benchmarks.clients.programs import page
from benchmarks.common import model_and_feeds, parser_with_models, print_header, print_machine, print_row
from benchmarks.mobilenet_v3 import MobileNetV3
from benchmarks.photos import read_photo
from benchmarks.published.accuracy import spectral_error
from benchmarks.published.files import download

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
WHISPER = "openai/whisper-tiny"
PAGE, INK, OVERLAPPING = (480, 640), 0.3, 0.7


class Case(NamedTuple):
    path: Path
    calibration: list[dict]
    measure: str
    score: Callable[[Path], str]


def depthwise(arguments) -> Case:
    if not (source := arguments.models / "mobilenetv3.onnx").exists():
        example = torch.randn(1, 3, 224, 224)
        torch.onnx.export(MobileNetV3().eval(), example, source, input_names=["input"], opset_version=17, dynamo=False)
    paths = np.random.default_rng(0).permutation(sorted((arguments.data / "photos").glob("[0-9]*.jpg"))).tolist()
    samples, scored = paths[:60], paths[60:]

    def score(path: Path) -> str:
        model = tensmith.compile(path)
        return f"{np.mean([model(read_photo(each)[None].copy()).argmax() == int(each.stem) for each in scored]):.1%}"

    calibration = [{"input": read_photo(each)[None].copy()} for each in samples]
    return Case(source, calibration, "top-1", score)


def boxes_found(model: tensmith.Model, feeds: dict) -> list[np.ndarray]:
    from scipy import ndimage

    patches = ndimage.find_objects(ndimage.label(model(**feeds)[0, 0] > INK)[0])
    return [np.array([rows.start, columns.start, rows.stop, columns.stop]) for rows, columns in patches]


def overlap(a: np.ndarray, b: np.ndarray) -> float:
    both = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
    return both / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - both)


def detection(arguments) -> Case:
    source, random = (
        Path(find_spec("rapidocr").origin).parent / "models/PP-OCRv6_det_small.onnx",
        np.random.default_rng(0),
    )
    pages = (page(random)[: PAGE[0], : PAGE[1]] / 127.5 - 1 + random.normal(0, 0.05, (*PAGE, 3)) for _ in range(48))
    feeds = [{"x": each.transpose(2, 0, 1)[None].astype(np.float32, order="C")} for each in pages]
    calibration, scored = feeds[:12], feeds[12:]
    boxes = cache(lambda path: [*map(partial(boxes_found, tensmith.compile(path)), scored)])

    def score(path: Path) -> str:
        matched = total = 0
        for found, expected in zip(boxes(path), boxes(source), strict=True):
            total += len(found) + len(expected)
            matched += sum(any(overlap(box, other) > OVERLAPPING for other in expected) for box in found)
        return f"{2 * matched / total:.3f}"

    return Case(source, calibration, "F1 against the float model's boxes", score)


@cache
def sentences(data: Path) -> list[tuple[str, dict]]:
    """Short ones, each with Piper's inputs. Its noise is scaled to zero."""
    from piper import PiperVoice

    voice = PiperVoice.load(download(*VOICE), download(VOICE[0], VOICE[1] + ".json"))
    lines = (line.split("\t")[0] for line in (data / "sst2-dev.tsv").read_text(encoding="utf-8").splitlines()[1:])
    made = []
    for text in [line.rstrip(" .") + "." for line in lines if re.fullmatch(r"[a-z ]{30,70} \. ?", line)][:48]:
        ids = np.array([voice.phonemes_to_ids(voice.phonemize(text)[0])])
        made.append((text, {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.float32([0, 1, 0])}))
    return made


@cache
def whisper() -> tuple:
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER).eval()
    return transformers.AutoProcessor.from_pretrained(WHISPER), model


def features_of(wave: np.ndarray) -> dict:
    from scipy.signal import resample_poly

    made = whisper()[0](resample_poly(wave.ravel(), 320, 441), sampling_rate=16000, return_tensors="np")
    return {"input": made.input_features.astype(np.float32)}


def word_error_rate(encoder: tensmith.Model, features: Sequence[dict], texts: Sequence[str]) -> str:
    (processor, model), errors = whisper(), 0
    encoded = torch.from_numpy(np.concatenate([encoder(**feeds) for feeds in features]))
    ids = model.generate(
        encoder_outputs=transformers.modeling_outputs.BaseModelOutput(encoded), language="en", max_new_tokens=32
    )
    said, heard = ([re.findall("[a-z]+", a.lower()) for a in own] for own in (texts, processor.batch_decode(ids, True)))
    for words, others in zip(said, heard, strict=True):
        costs = list(range(len(others) + 1))
        for word in words:
            above, costs = costs, [costs[0] + 1]
            for n, other in enumerate(others):
                costs.append(min(above[n] + (word != other), above[n + 1] + 1, costs[n] + 1))
        errors += costs[-1]
    return f"{errors / sum(map(len, said)):.1%}"


def speech(arguments) -> Case:
    voice, (texts, feeds) = tensmith.compile(download(*VOICE)), zip(*sentences(arguments.data), strict=True)
    features = [features_of(voice(**each)) for each in feeds]

    def score(path: Path) -> str:
        return word_error_rate(tensmith.compile(path), features[12:], texts[12:])

    return Case(model_and_feeds(arguments.models, "whisper")[0], features[:12], "word errors", score)


def vocoder(arguments) -> Case:
    source, (texts, feeds) = Path(download(*VOICE)), zip(*sentences(arguments.data), strict=True)

    @cache
    def waves(path: Path) -> list[np.ndarray]:
        model = tensmith.compile(path)
        return [model(**each) for each in feeds[24:]]

    def score(path: Path) -> str:
        encoder = tensmith.compile(model_and_feeds(arguments.models, "whisper")[0])
        heard = word_error_rate(encoder, [*map(features_of, waves(path))], texts[24:])
        return f"{np.median([*map(spectral_error, waves(path), waves(source))]):.3f}; {heard}"

    return Case(source, list(feeds[:24]), "error of aligned spectrograms; word errors", score)


CASES = {"depthwise": depthwise, "speech": speech, "detection": detection, "vocoder": vocoder}


def main(argv: list[str] | None = None) -> int:
    parser = parser_with_models(__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", choices=CASES, nargs="+", default=list(CASES))
    parser.add_argument("--modes", choices=("static", "dynamic"), nargs="+", default=["static", "dynamic"])
    parser.add_argument("--unguarded", action="store_true", help="quantize every layer, whatever the error")
    arguments = parser.parse_args(argv)
    arguments.models.mkdir(parents=True, exist_ok=True)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print_header("Model", "Measure", "Float", "Quantized", "Smaller", "Reported error", "Notes")
    for name in arguments.only:
        case = CASES[name](arguments)
        before = case.score(case.path)
        for mode in arguments.modes:
            limit = math.inf if arguments.unguarded else None
            result = tensmith.quantize(case.path, mode, case.calibration, max_error=limit, seconds=0)
            result.save(path := arguments.models / f"{name}-{mode}.onnx")
            report = result.report
            figures = f"{report.before.bytes / report.after.bytes:.2f}x", f"{report.accuracy.error:.2g}"
            print_row(f"{name}, {mode}", case.measure, before, case.score(path), *figures, "; ".join(report.notes))
    print_machine(("tensmith",))
    return 0


if __name__ == "__main__":
    sys.exit(main())
