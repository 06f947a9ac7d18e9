"""Resident memory, time and error under `memory_limit`, against the same model without one. Needs Linux."""

import multiprocessing
import re
import statistics
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import onnx

import tensmith
from benchmarks.common import milliseconds, model_and_feeds, parser_with_models, print_header, print_machine, print_row
from tensmith.timing import time_call

CHANNELS, LIMIT = 48, 200_000_000
CASES = ("convolutional", "norms", "unet", "tenfold")


def network(norms: bool) -> onnx.ModelProto:
    """Down by a stride, through dilated convolutions, and up again to meet a skip connection."""
    first, second, third = (
        ("InstanceNormalization({}, scale, shift)", "GroupNormalization<num_groups = 8>({}, scale, shift)")[n % 2]
        if norms
        else "Identity({})"
        for n in range(3)
    )
    same = "Conv<pads = [1, 1, 1, 1]>"
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        network (float[batch, 3, height, width] input) => (float[batch, 3, height, width] output) {{
            a = {same}(input, stem) an = {first.format("a")} skip = Relu(an)
            b = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(skip, w0) bn = {second.format("b")} br = Relu(bn)
            c = Conv<pads = [2, 2, 2, 2], dilations = [2, 2]>(br, w1) cr = Relu(c)
            d = Conv<pads = [4, 4, 4, 4], dilations = [4, 4]>(cr, w2) dr = Relu(d)
            size = Shape(skip) up = Resize<mode = "linear">(dr, , , size) sum = Add(up, skip)
            e = {same}(sum, w3) en = {third.format("e")} er = Relu(en)
            output = {same}(er, head)
        }}""")
    shapes = {"stem": (CHANNELS, 3, 3, 3), "head": (3, CHANNELS, 3, 3)}
    shapes |= {f"w{n}": (CHANNELS, CHANNELS, 3, 3) for n in range(4)}
    shapes |= {"scale": (CHANNELS,), "shift": (CHANNELS,)} if norms else {}
    generator = np.random.default_rng(0)
    for name, shape in shapes.items():
        weights = generator.standard_normal(shape) * np.sqrt(2 / np.prod(shape[1:]))
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights.astype(np.float32), name))
    return model


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def serve(built: Path, inputs: Path, pipe: Connection) -> None:
    """Runs when asked. Memory is how far the resident peak rises above the loaded model, its input and its output."""
    model, feeds = tensmith.load(built), dict(np.load(inputs))
    out = {"output": np.full_like(feeds["input"], np.nan)}
    model._programs[0].weights.max()  # A limit leaves the weights out, and they become resident only when read.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident("VmRSS")
    while pipe.recv():
        seconds = time_call(model.run, feeds, out)
        pipe.send((1000 * seconds, resident("VmHWM") - before, str(model.tiling)))
    np.save(built.with_suffix(".npy"), out["output"])


class Contender:
    """A built model in a fresh process, which has made its first call."""

    def __init__(self, source: object, limit: int | None, folder: Path) -> None:
        self.built, self.times = folder / f"{limit}.tsm", []
        tensmith.compile(source, memory_limit=limit).save(self.built)
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(self.built, folder / "inputs.npz", theirs), daemon=True)
        self.process.start()
        theirs.close()
        self.call()

    def call(self) -> None:
        self.pipe.send(True)
        elapsed, self.memory, self.tiling = self.pipe.recv()
        self.times.append(elapsed)

    def output(self) -> np.ndarray:
        self.pipe.send(False)
        self.process.join()
        return np.load(self.built.with_suffix(".npy"))


def compare(case: str, models: Path, folder: Path, rounds: int) -> None:
    generator = np.random.default_rng(1)
    if case == "unet":
        source, feeds = model_and_feeds(models, "unet")
        feeds["input"] = generator.standard_normal((1, 4, 256, 256), np.float32)
    else:
        size = (4747, 6321) if case == "tenfold" else (1501, 1999)
        source, feeds = network(case != "convolutional"), {"input": generator.random((1, 3, *size), np.float32)}
    np.savez(folder / "inputs.npz", **feeds)
    if case == "tenfold":  # Untiled, it would need 20 GB.
        tiled = Contender(source, LIMIT, folder)
        assert np.isfinite(tiled.output()).all()
        row = "-", LIMIT // 10**6, f"{tiled.memory / 1e6:.1f}", "-", milliseconds(tiled.times[0]), "-", "-", "-"
        print_row(case, *row, tiled.tiling)
        return
    whole = Contender(source, None, folder)
    tiled = Contender(source, limit := whole.memory // 3 if case == "unet" else LIMIT, folder)
    for contender in (whole, tiled) * rounds:
        contender.call()
    expected = whole.output().astype(float)
    gap = tiled.output() - expected
    before, after = (statistics.median(contender.times[1:]) for contender in (whole, tiled))
    megabytes = (f"{count / 1e6:.1f}" for count in (whole.memory, limit, tiled.memory))
    ratios = f"{after / before:.2f}x ({tiled.times[0] / whole.times[0]:.2f}x)"
    errors = f"{np.linalg.norm(gap) / np.linalg.norm(expected):.0e}", f"{np.abs(gap).max():.0e}"
    print_row(case, *megabytes, milliseconds(before), milliseconds(after), ratios, *errors, tiled.tiling)


def main() -> None:
    parser = parser_with_models(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    memory, times = ("Untiled, MB", "Limit, MB", "Tiled, MB"), ("Untiled, ms", "Tiled, ms", "Ratio (first call)")
    print_header("Network", *memory, *times, "Relative error", "Largest error", "Tiling")
    for case in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            compare(case, options.models, Path(folder), options.rounds)
    print_machine(["tensmith"])


if __name__ == "__main__":
    main()
