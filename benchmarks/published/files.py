"""`python -m benchmarks.published.files DIR [NAME...]` writes NAME.onnx and its inputs, NAME.npz.

Piper, and the float and "quantized" files of MiniLM and Kokoro, are downloaded from huggingface.co. The others are made
with the tools that publishers use, so they are stand-ins, not the published bytes. All of them take 4 GB of disk.
"""

import argparse
import logging
import os
import shutil
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benchmarks.common import model_and_feeds
from benchmarks.published import language_models
from benchmarks.published.common import TEXT, eight_bits, four_bits
from tensmith.files import atomic_write
from tensmith.tools.measure.engines import NO_TELEMETRY


def published(folder: Path, name: str) -> tuple[Path, dict[str, np.ndarray]]:
    """A file and its inputs. It is built first, in a process of its own, if the folder lacks it."""
    return model_and_feeds(folder, name, builder="benchmarks.published.files")


def download(repository: str, file: str) -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, file)


def half(model: onnx.ModelProto) -> onnx.ModelProto:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    return convert_float_to_float16(model, keep_io_types=True, disable_shape_infer=True)


def normal_floats(source: str) -> onnx.ModelProto:
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    quantizer = MatMulBnb4Quantizer(onnx.load(source), MatMulBnb4Quantizer.NF4, 64)
    quantizer.process()
    return quantizer.model.model


def minilm(path: Path, file: str = "model", convert=shutil.copyfile) -> dict:
    from transformers import AutoTokenizer

    convert(download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"), path)
    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    return dict(tokenizer([TEXT], truncation=True, max_length=128, return_tensors="np", return_token_type_ids=True))


def kokoro(path: Path, file: str = "model") -> dict:
    shutil.copyfile(download("onnx-community/Kokoro-82M-v1.0-ONNX", f"onnx/{file}.onnx"), path)
    phonemes = [50, 157, 43, 135, 16, 53, 135, 46, 16, 43, 102, 16, 56, 156, 57, 135, 6, 16, 102, 62, 61, 16, 70, 56, 4]
    # A style of zeros needs no voice file.
    return {"input_ids": np.array([[0, *phonemes, 0]]), "style": np.zeros((1, 256), "f"), "speed": np.ones(1, "f")}


def piper(path: Path) -> dict:
    shutil.copyfile(download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"), path)
    phonemes = np.random.default_rng(0).integers(14, 39, (1, 100))
    # Its noise is still drawn, but scaled by zero, so that two engines can give the same samples.
    return {"input": phonemes, "input_lengths": np.array([100]), "scales": np.array([0, 1, 0], "f")}


def table() -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import make_classification

    rows, classes = make_classification(5000, 30, n_informative=15, random_state=0)
    return rows.astype("f"), classes


def from_scikit_learn(path: Path, estimator) -> dict:
    from skl2onnx import to_onnx

    rows, classes = table()
    onnx.save(to_onnx(estimator.fit(rows, classes), rows[:1], options={"zipmap": False}), path)
    return {"X": rows[:100]}


def forest(path: Path) -> dict:
    from sklearn.ensemble import RandomForestClassifier

    return from_scikit_learn(path, RandomForestClassifier(100, max_depth=10, random_state=0))


def svm(path: Path) -> dict:
    from sklearn.svm import SVC

    return from_scikit_learn(path, SVC(probability=True, random_state=0))


def lightgbm(path: Path) -> dict:
    from lightgbm import LGBMClassifier
    from onnxmltools import convert_lightgbm
    from onnxmltools.convert.common.data_types import FloatTensorType

    rows, classes = table()
    boosted = LGBMClassifier(n_estimators=100, verbose=-1, n_jobs=1).fit(rows, classes)
    onnx.save(convert_lightgbm(boosted, initial_types=[("X", FloatTensorType([None, 30]))], zipmap=False), path)
    return {"X": rows[:100]}


def nms(path: Path) -> dict:
    """A YOLO's last step: 8,400 boxes and 80 classes, with 30 objects that 20 boxes each have found."""
    rng = np.random.default_rng(0)
    boxes = np.concatenate([rng.uniform(0, 640, (8400, 2)), rng.uniform(20, 200, (8400, 2))], 1)
    scores = rng.uniform(0, 0.01, (80, 8400))
    for found in rng.permutation(8400)[:600].reshape(30, 20):
        boxes[found] = boxes[found[0]] + rng.normal(0, 3, (20, 4))
        scores[rng.integers(80), found] = rng.uniform(0.3, 0.95, 20)
    text = """<ir_version: 8, opset_import: ["": 17]>
        nms (float[1, N, 4] boxes, float[1, 80, N] scores) => (int64[K, 3] kept)
        <int64[1] most = {100}, float[1] overlap = {0.45}, float[1] least = {0.25}>
        { kept = NonMaxSuppression<center_point_box = 1>(boxes, scores, most, overlap, least) }"""
    onnx.save(onnx.parser.parse_model(text), path)
    return {"boxes": boxes[None].astype("f"), "scores": scores[None].astype("f")}


# Each is called with the path NAME.onnx, writes that file, and returns its inputs.
BUILDERS = {
    "minilm": minilm,
    "minilm-quantized": partial(minilm, file="model_quantized"),
    "minilm-int8": partial(minilm, convert=lambda source, path: eight_bits(source, True, path)),
    "minilm-uint8": partial(minilm, convert=lambda source, path: eight_bits(source, False, path)),
    "minilm-fp16": partial(minilm, convert=lambda source, path: onnx.save(half(onnx.load(source)), path)),
    "minilm-q4": partial(minilm, convert=lambda source, path: onnx.save(four_bits(source), path)),
    "minilm-q4f16": partial(minilm, convert=lambda source, path: onnx.save(half(four_bits(source)), path)),
    "minilm-bnb4": partial(minilm, convert=lambda source, path: onnx.save(normal_floats(source), path)),
    "kokoro": kokoro,
    "kokoro-quantized": partial(kokoro, file="model_quantized"),
    "piper": piper,
    "forest": forest,
    "lightgbm": lightgbm,
    "svm": svm,
    "nms": nms,
    **language_models.BUILDERS,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(BUILDERS)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BUILDERS):
        parser.error(f"unknown file {', '.join(sorted(unknown))}; choose from {', '.join(BUILDERS)}")
    os.environ.update(NO_TELEMETRY)
    logging.disable(logging.WARNING)  # The quantizers log every node.
    warnings.filterwarnings("ignore")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or BUILDERS:
        if not (inputs := arguments.folder / f"{name}.npz").exists():
            feeds = BUILDERS[name](arguments.folder / f"{name}.onnx")
            # Written last and whole: its presence says that the model is complete.
            with atomic_write(inputs) as file:
                np.savez(file, **feeds)


if __name__ == "__main__":
    main()
