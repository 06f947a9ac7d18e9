"""Whether Tensmith and ONNX Runtime pick the same ImageNet class for each photo, NNN.jpg being of class NNN."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from benchmarks.common import model_and_feeds, parser_with_models, print_machine
from tensmith.backends.cpu.isa import PRECISIONS
from tensmith.tools.measure.engines import Job, open_engine

SIDE = 224
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])  # of ImageNet's pixels
LEAST_AGREEMENT = {"fp32": 1.0, "int16": 0.998}  # bfloat16 has no target.


def read_photo(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        pixels = np.asarray(ImageOps.fit(image.convert("RGB"), (SIDE, SIDE)), np.float32)
    return ((pixels / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)


def batches(paths: Sequence[Path], size: int) -> Iterator[dict[str, np.ndarray]]:
    for start in range(0, len(paths), size):
        yield {"input": np.ascontiguousarray([read_photo(path) for path in paths[start : start + size]])}


def disagreements(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The rows whose top class in `found` is not the top, or exactly tied with it, in `expected`."""
    picked = expected[np.arange(len(found)), found.argmax(1)]
    return np.flatnonzero((picked != expected.max(1)) | np.isnan(found).any(1))


def main(argv: list[str] | None = None) -> int:
    parser = parser_with_models(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of photos, or one with photos/ in it")
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--precision", choices=PRECISIONS, default="fp32", help="ours; ONNX Runtime's is float32")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--start", type=int, default=0, help="skip this many photos")
    parser.add_argument("--count", type=int, help="use only this many photos")
    arguments = parser.parse_args(argv)
    folder = arguments.data / "photos" if (arguments.data / "photos").is_dir() else arguments.data
    paths = sorted(path for path in folder.glob("*.jpg") if path.stem.isdecimal())[arguments.start :][: arguments.count]
    if not paths:
        parser.error(f"no NNN.jpg in {folder}")

    path, _ = model_and_feeds(arguments.models, arguments.model)
    model = open_engine(Job("tensmith", str(path), {}, options={"precision": arguments.precision, "strict": True}))
    found = np.concatenate([model.call(feeds)["output"] for feeds in batches(paths, arguments.batch)])
    peer = open_engine(Job("onnxruntime", str(path), {}, model.threads))
    expected = np.concatenate([peer.call(feeds)[0] for feeds in batches(paths, arguments.batch)])

    labels = np.array([int(path.stem) for path in paths])
    different = disagreements(found, expected)
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    same = len(paths) - len(different)
    print(f"Tensmith ran in {model.precision}, and ONNX Runtime in fp32")
    print(f"Same class as ONNX Runtime on {same} of {len(paths)} photos ({same / len(paths):.1%})")
    print(f"Largest relative error of a photo's logits: {errors.max():.1e}")
    ours, theirs = (np.mean(logits.argmax(1) == labels) for logits in (found, expected))
    print(f"Top-1: Tensmith {ours:.1%}, ONNX Runtime {theirs:.1%}")
    for index in different:
        print(f"{paths[index].name}: class {found[index].argmax()}, ONNX Runtime {expected[index].argmax()}")
    print_machine(("tensmith", "onnxruntime"))
    return 1 if same / len(paths) < LEAST_AGREEMENT.get(model.precision, 0) else 0


if __name__ == "__main__":
    sys.exit(main())
