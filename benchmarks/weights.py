"""What weights and repeated layers cost: a very large model, a shared layer, an unrolled recurrence, ten servers."""

import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import tensmith
from benchmarks.common import (
    cache_in,
    first_answer,
    model_and_feeds,
    parser_with_models,
    print_header,
    print_machine,
    print_row,
)
from tensmith.tools.measure.compare import compare_outputs
from tensmith.tools.measure.engines import TENSMITH, Job

RANDOM = np.random.default_rng(0)
SERVER = """import sys, numpy, tensmith
model = tensmith.compile(sys.argv[1])
model.run(dict(numpy.load(sys.argv[2])))
print(flush=True)
sys.stdin.read()"""


def matrix(width: int) -> np.ndarray:
    return RANDOM.standard_normal((width, width), np.float32) / np.float32(width**0.5)


def write(path: Path, nodes: list, shapes: dict, weights: dict, external: bool = False) -> dict:
    """Saves the model, whose output is its last node's, and gives inputs for it. The first axis is dynamic."""
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", *s[1:]]) for name, s in shapes.items()]
    output = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "g", inputs, [output], [numpy_helper.from_array(a, n) for n, a in weights.items()])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, path, save_as_external_data=external, location=f"{path.stem}.data")
    return {name: RANDOM.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def write_layers(path: Path, width: int, layers: int, shared: bool = False, external: bool = False) -> dict:
    weights, nodes = {f"w{n}": matrix(width) for n in range(1 if shared else layers)}, []
    for n in range(layers):
        nodes.append(helper.make_node("MatMul", [f"h{n}", f"w{n % len(weights)}"], [f"p{n}"]))
        nodes.append(helper.make_node("Tanh", [f"p{n}"], [f"h{n + 1}"]))
    return write(path, nodes, {"h0": (1, 128, width)}, weights, external)


def write_recurrence(path: Path, steps: int, width: int = 128) -> dict:
    weights, nodes = {"w": matrix(width), "u": matrix(width) / 2, "b": matrix(width)[0]}, []
    for t in range(steps):
        weights[f"t{t}"] = np.array(t)
        nodes.append(helper.make_node("Gather", ["x", f"t{t}"], [f"x{t}"], axis=1))
        nodes.append(helper.make_node("MatMul", [f"x{t}", "w"], [f"a{t}"]))
        nodes.append(helper.make_node("MatMul", [f"h{t}", "u"], [f"c{t}"]))
        nodes.append(helper.make_node("Sum", [f"a{t}", f"c{t}", "b"], [f"s{t}"]))
        nodes.append(helper.make_node("Tanh", [f"s{t}"], [f"h{t + 1}"]))
    return write(path, nodes, {"x": (1, steps, width), "h0": (1, width)}, weights)


def cold_start(path: Path, feeds: dict):
    """With an empty cache, and checked against ONNX Runtime."""
    with tempfile.TemporaryDirectory() as folder, cache_in(folder):
        ours = first_answer(Job(TENSMITH, str(path), feeds))
    if not compare_outputs(ours.outputs, first_answer(Job("onnxruntime", str(path), feeds)).outputs).ok:
        sys.exit(f"{path.name}: the outputs differ from ONNX Runtime's")
    return ours


def mapped_weights(path: Path, count: int) -> tuple[float, float]:
    """The megabytes of cached weights that servers started together have resident: in all, and each. For Linux."""
    command = [sys.executable, "-c", SERVER, str(path), str(path.with_suffix(".npz"))]
    with tempfile.TemporaryDirectory() as folder, cache_in(folder):
        servers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(count)]
        totals, ours = {"Pss:": 0, "Rss:": 0}, False
        for server in servers:
            server.stdout.readline()
        for line in (line for each in servers for line in Path(f"/proc/{each.pid}/smaps").read_text().splitlines()):
            key, size, *_ = [*line.split(), ""]
            ours = ours if key.endswith(":") else folder in line
            if ours and key in totals:
                totals[key] += int(size) * 1024 / 1e6
        for server in servers:
            server.communicate()
    return totals["Pss:"], totals["Rss:"] / count


def main(argv: list[str] | None = None) -> int:
    parser = parser_with_models(__doc__)
    parser.add_argument("name", nargs="?", default="minilm", metavar="MODEL", help="the one to compare and to serve")
    parser.add_argument("--scale", type=float, default=1.0, help="shrinks the widths and the counts, for a quick try")
    arguments = parser.parse_args(argv)
    width, steps, servers, repeats = (max(int(n * arguments.scale), 1) for n in (2048, 1000, 10, 3))
    usual = model_and_feeds(arguments.models, arguments.name)
    print_header("Check", "Result")
    with tempfile.TemporaryDirectory() as folder:
        path, built = Path(folder) / "model.onnx", Path(folder) / "model.tsm"
        for external in False, True:
            peak = cold_start(path, write_layers(path, width, 90, external=external)).peak_megabytes
            label = f"{90 * 4 * width**2 / 1e6:,.0f} MB of {'external' if external else 'inline'} weights"
            print_row(f"Peak memory up to the first answer, with {label}", f"{peak:,.0f} MB")
        write_layers(path, width, 12, shared=True)
        with cache_in(folder):
            tensmith.compile(path).save(built)
        ratio = built.stat().st_size / path.stat().st_size
        print_row(f"A {width}-wide layer used 12 times: built file against source", f"{ratio:.2f}x")
        feeds = write_recurrence(path, steps)
        ratio = median(cold_start(path, feeds).seconds / cold_start(*usual).seconds for _ in range(repeats))
        print_row(f"A recurrence of {steps:,} unrolled steps: first answer against {arguments.name}'s", f"{ratio:.1f}x")
    if sys.platform == "linux":
        total, each = mapped_weights(usual[0], servers)
        label = f"{servers} servers that start {arguments.name} together on an empty cache"
        print_row(f"{label}: resident weights in all, and for each", f"{total:.0f} MB, {each:.0f} MB")
    print_machine((TENSMITH, "onnxruntime"))
    return 0


if __name__ == "__main__":
    sys.exit(main())
