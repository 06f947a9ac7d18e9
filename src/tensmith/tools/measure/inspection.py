"""What is in a model, found without generating any code."""

import math
from collections import Counter
from dataclasses import dataclass

import onnx

from tensmith.errors import InputError, UnsupportedError
from tensmith.frontend.external_data import all_tensors, bits_per_element
from tensmith.frontend.read.model import ports
from tensmith.frontend.source import SourceLike, load_source
from tensmith.frontend.structure import all_nodes, domain_of
from tensmith.options import Options
from tensmith.runtime.program import Port
from tensmith.tools.measure.feeds import choose_shapes
from tensmith.tools.measure.flops import count_flops
from tensmith.tools.measure.listings import LayerRow, Listing


@dataclass(frozen=True)
class Inspection:
    """`flops` is counted at `shapes`. Where it cannot be, it is None and `note` says why."""

    producer: str
    opsets: dict[str, int]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    operators: dict[str, int]
    parameters: int
    megabytes: float
    shapes: dict[str, tuple[int, ...]]
    flops: int | None
    note: str | None
    layers: tuple[LayerRow, ...]


def inspect(source: SourceLike, options: Options, batch: int | None = None) -> Inspection:
    """The layers get the methods that compiling with the `options` would give them."""
    model = load_source(source)
    proto = model.outline.proto
    inputs, outputs = ports(model)
    chosen = choose_shapes(inputs, options.shapes, batch)
    flops, note, layers = None, None, tuple[LayerRow, ...]()
    try:
        layers = Listing(model, options).layers()
        flops = count_flops(model, chosen)
    except (UnsupportedError, InputError) as error:  # a model that cannot be run is well worth a look
        note = str(error)
    tensors = all_tensors(proto)
    return Inspection(
        producer=f"{proto.producer_name} {proto.producer_version}".strip(),
        opsets={opset.domain or "ai.onnx": opset.version for opset in proto.opset_import},
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        operators=dict(Counter(map(_operator_of, all_nodes(proto.graph.node))).most_common()),
        parameters=sum(math.prod(tensor.dims) for tensor in tensors),
        megabytes=sum(math.prod(tensor.dims) * bits_per_element(tensor) for tensor in tensors) / 8e6,
        shapes=chosen,
        flops=flops,
        note=note,
        layers=layers,
    )


def _operator_of(node: onnx.NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if domain_of(node.domain) else f"{node.op_type}"
