"""If, Loop and Scan beside ONNX Runtime, as a Markdown table."""

import argparse
import re
import sys

import numpy as np
import onnx
from onnx import numpy_helper

import tensmith
from benchmarks.common import milliseconds, print_header, print_machine, print_row

STEP = "p = MatMul(h, w) s = Add(p, x) k = Tanh(s)"
PORTS = "(int64 i, bool c, float[1, 16] h) => (bool d, float[1, 16] k)"
GIVEN = "(int64 n, float[1, 16] x)"
# The text of each graph, after its name. `n` is the number of steps.
GRAPHS = {
    "Loop of small tensors": f"""{GIVEN} => (float[1, 16] y) {{
        y = Loop(n, yes, x) <body = b {PORTS} {{ d = Identity(c) {STEP} }}> }}""",
    "Scan": f"""(float[T, 1, 16] rows, float[1, 16] start) => (float[1, 16] y, float[T, 1, 16] all) {{
        y, all = Scan(start, rows) <num_scan_inputs = 1,
            body = b (float[1, 16] h, float[1, 16] x) => (float[1, 16] k, float[1, 16] o) {{
                {STEP} o = Identity(k) }}> }}""",
    "Loop with a condition on data, and stacked steps": f"""{GIVEN} => (float[1, 16] y, float[T, 1, 16] all) {{
        goal = Cast<to=1>(n)
        y, spent, all = Loop("", yes, x, nothing) <body = b (int64 i, bool c, float[1, 16] h, float t)
            => (bool d, float[1, 16] k, float u, float[1, 16] o) {{
            {STEP} o = Identity(k) a = Abs(k) top = ReduceMax<keepdims=0>(a) unit = Sign(top)
            u = Add(t, unit) d = Less(u, goal) }}> }}""",
    "If on data inside a Loop": f"""{GIVEN} => (float[1, 16] y) {{
        y = Loop(n, yes, x) <body = b {PORTS} {{
            d = Identity(c) p = MatMul(h, w) sum = ReduceSum<keepdims=0>(p) above = Greater(sum, nothing)
            k = If(above) <then_branch = t () => (float[1, 16] r) {{ s = Sub(p, x) r = Tanh(s) }},
                           else_branch = e () => (float[1, 16] r) {{ s = Add(p, x) r = Sigmoid(s) }}> }}> }}""",
    "Loops of ten steps inside a Loop": f"""{GIVEN} => (float[1, 16] y) {{
        outer = Div(n, ten)
        y = Loop(outer, yes, x) <body = o (int64 j, bool e, float[1, 16] g) => (bool f, float[1, 16] z) {{
            f = Identity(e) v = Loop(ten, yes, g) <body = b {PORTS} {{ d = Identity(c) {STEP} }}> z = Neg(v) }}> }}""",
    "Loop that appends a row in each step": f"""{GIVEN} => (float[T, 16] y) {{
        y = Loop(n, yes, x) <body = b (int64 i, bool c, float[?, 16] all) => (bool d, float[?, 16] more) {{
            d = Identity(c) h = ReduceMean<axes=[0]>(all) {STEP} more = Concat<axis=0>(all, k) }}> }}""",
    "Loop that slices by its counter": f"""(int64 n, float[T, 1, 16] rows, float[1, 16] start) => (float[1, 16] y) {{
        y = Loop(n, yes, start) <body = b {PORTS} {{
            d = Identity(c) from = Unsqueeze(i, zero) to = Add(from, one) row = Slice(rows, from, to, zero)
            x = Squeeze(row, zero) {STEP} }}> }}""",
    "Loop of large products, a hundredth as long": """(int64 n, float[512, 512] large) => (float[512, 512] y) {
        few = Div(n, hundred)
        y = Loop(few, yes, large) <body = b (int64 i, bool c, float[512, 512] h) => (bool d, float[512, 512] k) {
            d = Identity(c) p = MatMul(h, wide) s = Add(p, large) k = Tanh(s) }> }""",
}


def model_and_feeds(text: str, steps: int) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    def normal(*shape: int) -> np.ndarray:
        return np.random.default_rng(shape).standard_normal(shape, np.float32)

    # The weights are small, so that rounding errors die away over the steps.
    arrays = {"w": normal(16, 16) / 8, "wide": normal(512, 512) / 64, "yes": True, "nothing": np.float32(0)}
    arrays |= {"zero": [0], "one": [1], "ten": 10, "hundred": 100}
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> g {text}')
    words = set(re.findall(r"\w+", text))
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(arrays[n]), n) for n in arrays if n in words)
    feeds = {"n": np.array(steps), "x": normal(1, 16), "start": normal(1, 16), "rows": normal(steps, 1, 16)}
    feeds["large"] = normal(512, 512)
    return model, {port.name: feeds[port.name] for port in model.graph.input}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", metavar="WORD", help="only the rows whose titles have one of these")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seconds", type=float, default=2.0, help="about how long to time each engine on each row")
    arguments = parser.parse_args(argv)
    print_header(f"{arguments.steps:,} steps", "Tensmith, ms", "ONNX Runtime, ms", "Ratio", "Error")
    problems = []
    for title, text in GRAPHS.items():
        if arguments.words and not any(word in title for word in arguments.words):
            continue
        model, feeds = model_and_feeds(text, arguments.steps)
        timing = {"threads": arguments.threads, "seconds": arguments.seconds}
        result = tensmith.benchmark(model, inputs=feeds, against="onnxruntime", strict=True, **timing)
        if result.speedup is None:
            causes = (*result.failures.values(), *(peer.mismatch for peer in result.peers))
            problems += [f"{title}: {cause}" for cause in causes]
            continue
        (peer,) = result.peers
        times = (milliseconds(engine.median_ms) for engine in (result.tensmith, peer))
        print_row(title, *times, f"{result.speedup:.2f}x", f"{peer.relative_error:.0e}")
    print_machine(["tensmith", "onnxruntime"])
    for problem in problems:
        print(problem, file=sys.stderr)
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
