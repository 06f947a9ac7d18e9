"""Single nodes on row-major tensors, each timed beside ONNX Runtime. No neighbour hides a poor layout here."""

import argparse
import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx

import tensmith
from benchmarks.blocks import Block
from benchmarks.common import milliseconds, print_header, print_machine, print_row

IMAGE = (1, 64, 112, 112)


def given(b: Block, array: np.ndarray) -> str:
    name = b.input(*array.shape)
    b.feeds[name] = array.astype(np.float32)
    return name


def pad(b: Block, mode: str, shape: tuple[int, ...] = IMAGE, width: int = 1) -> str:
    return b("Pad", b.input(*shape), b.constant([0, 0, *[width] * (len(shape) - 2)] * 2, np.int64), mode=mode)


def pool(
    b: Block, side: int, stride: int, padding: int, shape: tuple[int, ...] = IMAGE, op: str = "AveragePool"
) -> str:
    return b(op, b.input(*shape), kernel_shape=[side] * 2, strides=[stride] * 2, pads=[padding] * 4)


def grid_sample(b: Block, channels: int, side: int, **attributes: str) -> str:
    """A flow field that moves each pixel by a few."""
    still = np.stack(np.meshgrid(*[np.linspace(-1, 1, side)] * 2), -1)[None]
    grid = still + b.random.standard_normal(still.shape) * 4 / side
    return b("GridSample", b.input(1, channels, side, side), given(b, grid), **attributes)


def transposed(
    b: Block, shape: tuple[int, ...], filters: int, side: int, stride: int, padding: int, group: int = 1
) -> str:
    axes, w = len(shape) - 2, b.weight(shape[1], filters // group, *[side] * (len(shape) - 2))
    geometry = {"strides": [stride] * axes, "pads": [padding] * 2 * axes, "group": group}
    return b("ConvTranspose", b.input(*shape), w, b.weight(filters), **geometry)


def roi_align(b: Block, side: int, boxes: int, sampling_ratio: int) -> str:
    corners = b.random.uniform(0, side * 0.7, (boxes, 2))
    rois = given(b, np.hstack([corners, corners + b.random.uniform(2, side * 0.3, (boxes, 2))]))
    bins = {"output_height": 7, "output_width": 7, "sampling_ratio": sampling_ratio}
    return b("RoiAlign", b.input(1, 256, side, side), rois, b.constant([0] * boxes, np.int64), **bins)


def top_k(b: Block, shape: tuple[int, ...], k: int) -> str:
    values = b("TopK", b.input(*shape), b.constant([k], np.int64))
    b.nodes[-1].output.append("places")
    return values


def suppression(b: Block, classes: int, least: float) -> str:
    """The 8,400 boxes of a YOLO detector."""
    boxes = given(b, np.hstack([b.random.uniform(0, 640, (8400, 2)), b.random.uniform(10, 120, (8400, 2))])[None])
    scores = given(b, b.random.beta(0.3, 12, (1, classes, 8400)))
    limits = b.constant([100], np.int64), b.constant([0.45]), b.constant([least])
    return b("NonMaxSuppression", boxes, scores, *limits, center_point_box=1)


def stft(b: Block, frame: int) -> str:
    """30 seconds at 16 kHz."""
    return b("STFT", b.input(1, 480_000, 1), b.constant(160, np.int64), b.constant(np.hanning(frame)))


def recurrent(b: Block, op: str, batch: int, hidden: int, ways: int = 1) -> str:
    gates = {"LSTM": 4, "GRU": 3}[op] * hidden
    weights = (b.weight(ways, gates, hidden, fan_in=hidden) for _ in range(2))
    direction = "forward" if ways == 1 else "bidirectional"
    return b(op, b.input(100, batch, hidden), *weights, hidden_size=hidden, direction=direction)


NODES: dict[str, Callable[[Block], str]] = {
    **{f"pad-{mode}": partial(pad, mode=mode) for mode in ("constant", "reflect", "edge", "wrap")},
    "pad-reflect-small-planes": partial(pad, mode="reflect", shape=(1, 512, 28, 28), width=3),
    "pad-constant-small-planes": partial(pad, mode="constant", shape=(1, 512, 14, 14)),
    "pad-reflect-1d": partial(pad, mode="reflect", shape=(1, 80, 8000), width=3),
    "average-2x2": partial(pool, side=2, stride=2, padding=0),
    "average-3x3": partial(pool, side=3, stride=1, padding=1),
    "average-3x3-stride-2": partial(pool, side=3, stride=2, padding=1),
    "average-3x3-small-planes": partial(pool, side=3, stride=1, padding=1, shape=(1, 768, 17, 17)),
    "average-7x7": partial(pool, side=7, stride=1, padding=3),
    "max-3x3-stride-2": partial(pool, side=3, stride=2, padding=1, op="MaxPool"),
    "grid-sample-features": partial(grid_sample, channels=64, side=128),
    "grid-sample-image": partial(grid_sample, channels=3, side=512, padding_mode="border"),
    "grid-sample-nearest": partial(grid_sample, channels=16, side=256, mode="nearest"),
    "grid-sample-cubic": partial(grid_sample, channels=16, side=128, mode="cubic", padding_mode="reflection"),
    "transposed-2x2": partial(transposed, shape=(1, 64, 56, 56), filters=32, side=2, stride=2, padding=0),
    "transposed-3x3": partial(transposed, shape=(1, 32, 64, 64), filters=16, side=3, stride=2, padding=1),
    "transposed-4x4": partial(transposed, shape=(1, 128, 32, 32), filters=64, side=4, stride=2, padding=1),
    "transposed-one-filter": partial(transposed, shape=(1, 32, 128, 128), filters=1, side=2, stride=2, padding=0),
    "transposed-one-filter-3x3": partial(transposed, shape=(1, 64, 96, 96), filters=1, side=3, stride=1, padding=1),
    "transposed-one-filter-1d": partial(transposed, shape=(1, 512, 4000), filters=1, side=16, stride=8, padding=0),
    "transposed-depthwise": partial(
        transposed, shape=(1, 64, 56, 56), filters=64, side=4, stride=2, padding=1, group=64
    ),
    "roi-align": partial(roi_align, side=100, boxes=300, sampling_ratio=2),
    "roi-align-adaptive": partial(roi_align, side=50, boxes=100, sampling_ratio=0),
    "roi-align-few-boxes": partial(roi_align, side=200, boxes=10, sampling_ratio=2),
    "top-k-vocabulary": partial(top_k, shape=(1, 50_257), k=50),
    "top-k-boxes": partial(top_k, shape=(1, 8400), k=300),
    "top-k-experts": partial(top_k, shape=(2048, 64), k=4),
    "top-k-sort": partial(top_k, shape=(16, 4096), k=4096),
    "suppression": partial(suppression, classes=80, least=0.25),
    "suppression-of-all": partial(suppression, classes=8, least=0),
    "stft-400": partial(stft, frame=400),
    "stft-512": partial(stft, frame=512),
    "dft-long": lambda b: b("DFT", b.input(1, 1 << 18, 2)),
    "dft-prime": lambda b: b("DFT", b.input(256, 251, 2)),
    "pow": lambda b: b("Pow", given(b, b.random.uniform(0, 4, IMAGE)), b.constant(2.2)),
    "non-zero": lambda b: b("NonZero", given(b, b.random.random((512, 512)) < 0.1)),
    "lstm": partial(recurrent, op="LSTM", batch=1, hidden=512),
    "lstm-small": partial(recurrent, op="LSTM", batch=1, hidden=64),
    "lstm-bidirectional": partial(recurrent, op="LSTM", batch=1, hidden=256, ways=2),
    "gru-batch-4": partial(recurrent, op="GRU", batch=4, hidden=256),
    "lstm-batch-32": partial(recurrent, op="LSTM", batch=32, hidden=256),
}


def node_and_feeds(name: str) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    block = Block()
    model = block.model(NODES[name](block))
    model.opset_import[0].version = 20
    model.graph.output[0].ClearField("type")
    return model, block.feeds


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the nodes whose names begin so")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each node")
    options = parser.parse_args(argv)
    print_header("Node", "Tensmith, ms", "ONNX Runtime, ms", "Speed-up", "Error")
    for name in (name for name in NODES if name.startswith(tuple(options.names) or "")):
        model, feeds = node_and_feeds(name)
        found = tensmith.benchmark(
            model, inputs=feeds, against="onnxruntime", threads=options.threads, seconds=options.seconds
        )
        if not found.ok:
            raise SystemExit(f"{name}: {found.failures or found.peers[0].mismatch}")
        ours, theirs = (milliseconds(timing.median_ms) for timing in (found.tensmith, *found.peers))
        print_row(name, ours, theirs, f"{found.speedup:.2f}x", f"{found.peers[0].relative_error:.0e}")
    print_machine(["onnxruntime"])
    return 0


if __name__ == "__main__":
    sys.exit(main())
