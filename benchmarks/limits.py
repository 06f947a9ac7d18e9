"""How close single kernels come to the machine's limits, and what a call costs beside ONNX Runtime's."""

import argparse
import sys
from functools import partial
from statistics import median

import numpy as np
import onnx

import tensmith
from benchmarks.common import print_header, print_machine, print_row
from tensmith.backends.cpu.peak import measure_peak
from tensmith.timing import time_calls
from tensmith.tools.measure.compare import compare_outputs
from tensmith.tools.measure.engines import onnxruntime_session

GENERATOR = np.random.default_rng(0)
# A shared machine's limits drift, so each kernel takes turns with its yardstick.
TURNS = 5


def random(*shape: int) -> np.ndarray:
    return GENERATOR.standard_normal(shape, np.float32)


def checked(body: str, feeds: dict[str, np.ndarray], **weights: np.ndarray):
    """Our model, ONNX Runtime's session, and an array for the output, once the two agree."""
    inputs = ", ".join(f"float{list(x.shape)} {name}" for name, x in feeds.items())
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> g ({inputs}) => (y) {{ y = {body} }}')
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(w, name) for name, w in weights.items())
    model = tensmith.compile(proto, strict=True)
    session = onnxruntime_session(proto.SerializeToString(), {"session.force_spinning_stop": "1"})
    ours = model.run(feeds)
    if not compare_outputs(ours, {"y": session.run(None, feeds)[0]}).ok:
        raise SystemExit(f"{body}: the outputs differ")
    return model, session, ours


def seconds(call, repeats: int) -> float:
    return median(time_calls(call, repeats))


def main(argv: list[str] | None = None) -> int:
    argparse.ArgumentParser(description=__doc__).parse_args(argv)
    print_header("Kernel", "Rate", "Limit", "Share")
    # Far larger than any cache. Results go into an array that exists, since new pages cost more than the kernels.
    x = random(32768, 1024)
    products = [
        ("MatMul 1024³, weights", "MatMul(a, w)", {"a": random(1024, 1024)}, {"w": random(1024, 1024)}),
        ("MatMul 1024³, two inputs", "MatMul(a, b)", {"a": random(1024, 1024), "b": random(1024, 1024)}, {}),
    ]
    streams = [
        ("Add", "Add(a, b)", {"a": x, "b": x + 1}, {}),
        ("Gelu", "Gelu(a)", {"a": x}, {}),
        ("LayerNormalization", "LayerNormalization(a, w)", {"a": x}, {"w": random(1024)}),
        ("Softmax", "Softmax(a)", {"a": x}, {}),
        ("ReduceSum", "ReduceSum(a, w)", {"a": x}, {"w": np.int64([1])}),
    ]
    for label, body, feeds, weights in (*products, *streams):
        model, _, out = checked(body, feeds, **weights)
        call = partial(model.run, feeds, out=out)
        peaks, times = zip(*((measure_peak(model.threads), seconds(call, 10)) for _ in range(TURNS)), strict=True)
        if body.startswith("MatMul"):
            work, limit, unit = 2 * 1024**3, median(peak.flops_per_second for peak in peaks), "GFLOP/s"
        else:
            work = sum(a.nbytes for a in (*feeds.values(), out["y"]))
            limit, unit = median(peak.bytes_per_second for peak in peaks), "GB/s"
        rate = work / median(times)
        print_row(label, f"{rate / 1e9:.0f} {unit}", f"{limit / 1e9:.0f} {unit}", f"{rate / limit:.0%}")

    feeds = {"a": random(1, 8)}
    model, session, _ = checked("Relu(a)", feeds)
    turns = [
        (seconds(lambda: model.run(feeds), 2000), seconds(lambda: session.run(None, feeds), 2000)) for _ in range(TURNS)
    ]
    ours, theirs = (1e6 * median(side) for side in zip(*turns, strict=True))
    print(f"\nA call of one Relu on 8 numbers: {ours:.1f} µs, and {theirs:.1f} µs in ONNX Runtime.")
    print_machine(("tensmith", "onnxruntime"))
    return 0


if __name__ == "__main__":
    sys.exit(main())
