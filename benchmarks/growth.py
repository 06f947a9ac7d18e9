"""How compile time and memory grow with the graph: a model is chained to itself, up to ten times over."""

import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.common import first_answer, model_and_feeds, parser_with_models, print_header, print_machine, print_row
from tensmith.tools.measure.engines import TENSMITH, Job


def write_chained(source: Path, copies: int, path: Path) -> int:
    """Each copy takes the input plus the mean of the last one's output. Gives the number of nodes.

    Each copy's weights are scaled a little, since equal ones would be stored once.
    """
    model = onnx.load(source)
    graph = model.graph
    first = next(port for port in graph.input if port.type.tensor_type.elem_type == onnx.TensorProto.FLOAT)
    nodes, tensors = [], [numpy_helper.from_array(np.float32(0), "mean0")]
    for n in range(copies):
        copy = onnx.compose.add_prefix_graph(graph, f"{n}/")
        nodes.append(helper.make_node("Add", [first.name, f"mean{n}"], [f"{n}/{first.name}"]))
        nodes += [helper.make_node("Identity", [p.name], [f"{n}/{p.name}"]) for p in graph.input if p != first]
        nodes += [*copy.node, helper.make_node("ReduceMean", [copy.output[0].name], [f"mean{n + 1}"], keepdims=0)]
        for tensor in copy.initializer:
            if tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.dims) > 1:
                scaled = numpy_helper.to_array(tensor) * np.float32(1 + n / 1000)
                tensor.CopyFrom(numpy_helper.from_array(scaled, tensor.name))
                onnx.external_data_helper.set_external_data(tensor, f"{path.stem}.data")
                onnx.external_data_helper.save_external_data(tensor, str(path.parent))
                tensor.ClearField("raw_data")
            tensors.append(onnx.TensorProto.FromString(tensor.SerializeToString()))  # Without what it once held.
    graph.CopyFrom(helper.make_graph(nodes, "chained", graph.input, copy.output[:1], tensors))
    path.write_bytes(model.SerializeToString())
    return len(nodes)


def main(argv: list[str] | None = None) -> int:
    parser = parser_with_models(__doc__)
    parser.add_argument("name", nargs="?", default="vit", metavar="MODEL", help="one with a float input")
    parser.add_argument("--copies", type=int, nargs="+", default=[1, 3, 10])
    arguments = parser.parse_args(argv)
    source, feeds = model_and_feeds(arguments.models, arguments.name)
    print_header("Model", "Nodes", "Seconds to first answer", "Per copy", "Peak MB", "Per copy")
    for copies in arguments.copies:
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TENSMITH_CACHE_MB="0"):
            nodes = write_chained(source, copies, path := Path(folder) / "chained.onnx")
            seconds, peak, _ = first_answer(Job(TENSMITH, str(path), feeds))
        figures = f"{seconds:.1f}", f"{seconds / copies:.2f}", f"{peak:,.0f}", f"{peak / copies:,.0f}"
        print_row(f"{arguments.name} x {copies}", f"{nodes:,}", *figures)
    print_machine([TENSMITH])
    return 0


if __name__ == "__main__":
    sys.exit(main())
