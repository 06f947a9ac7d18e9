"""A model's answer in float64, which shows how much of a float32 answer is rounding.

ONNX Runtime lacks float64 for many operators. So onnx.reference runs one node at a time on widened values, which also
keeps only the live ones in memory. Where it would loop in Python over every element, something else stands in.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from tensmith.errors import quoted
from tensmith.frontend.external_data import all_tensors, is_external
from tensmith.frontend.source import Source
from tensmith.frontend.structure import all_nodes, domain_of, name_of, names_read, needed_in_order
from tensmith.graph.arrays import Array
from tensmith.tools.measure.engines import failure_text
from tensmith.tools.measure.feeds import Feeds
from tensmith.tools.measure.oracle import Oracle, RejectedError

_NARROW = (np.float16, np.float32)
# These pick or average neighbours, so one rounding to float32 is all that they lose in ONNX Runtime.
_SAMPLERS = {"MaxPool", "AveragePool", "LpPool", "LRN", "Resize", "Upsample", "GridSample", "RoiAlign", "Col2Im"}


class UndefinedError(RejectedError):
    """ONNX does not say what the answer is on these inputs."""


def in_float64(source: Source, feeds: Feeds) -> dict[str, Any]:
    """Raises RejectedError if there is no such answer."""
    source = source.outline
    graph = source.proto.graph
    wanted = [output.name for output in graph.output]
    nodes = [graph.node[place] for place in needed_in_order(graph.node, wanted)[0]]
    last_use = {name: step for step, node in enumerate(nodes) for name in names_read(node)}
    stored, values = {tensor.name: tensor for tensor in graph.initializer}, dict(feeds)

    def value(name: str) -> Any:
        return values[name] if name in values else source.array(stored[name])

    for step, node in enumerate(nodes):
        try:
            with np.errstate(all="ignore"):
                given = {name: _widened(value(name)) for name in names_read(node)}
                values |= zip(filter(None, node.output), _results(source, node, given), strict=True)
        except RejectedError:
            raise
        except Exception as error:  # onnx.reference has no base class for its errors
            raise RejectedError(f"node {quoted(name_of(node))} fails in float64: {failure_text(error)}") from None
        for name in given:
            if last_use[name] == step and name not in wanted:
                values.pop(name, None)
    return {name: _widened(value(name)) for name in wanted if name in values or name in stored}


def _widened(x: Any) -> Any:
    if isinstance(x, list):
        return [_widened(each) for each in x]
    return np.asarray(x, np.float64) if getattr(x, "dtype", None) in _NARROW else x


def _results(source: Source, node: NodeProto, given: dict[str, Any]) -> Sequence[Any]:
    op = "" if domain_of(node.domain) else node.op_type
    attrs = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    operands: list[Any] = [given.get(name) for name in node.input]
    x, *rest = operands or [np.empty(0)]
    if op == "Erf":  # onnx.reference rounds this one to float32.
        return [np.fromiter(map(math.erf, np.ravel(x).tolist()), np.float64).reshape(np.shape(x))]
    has_pads = attrs.get("auto_pad", b"NOTSET") in (b"NOTSET", b"VALID") and "output_shape" not in attrs
    if op in ("Conv", "ConvTranspose") and has_pads:
        return [_convolution(op == "ConvTranspose", attrs, np.asarray(x), *rest)]
    if op in _SAMPLERS:
        return _sampled(source, node, given)
    if op == "Cast" and np.asarray(x).dtype.kind == "f":
        _require_in_range(np.asarray(x), helper.tensor_dtype_to_np_dtype(attrs["to"]))
    model = _alone(source, node, given)
    if op == "DequantizeLinear":  # onnx.reference has it only from opset 19, which changed nothing that it had.
        for opset in (opset for opset in model.opset_import if not domain_of(opset.domain)):
            opset.version = max(opset.version, 19)
    for tensor in all_tensors(model):
        if is_external(tensor) or tensor.data_type in (TensorProto.FLOAT, TensorProto.FLOAT16):
            tensor.CopyFrom(numpy_helper.from_array(_widened(source.array(tensor)), tensor.name))
    for inner in all_nodes([*model.graph.node, *(n for function in model.functions for n in function.node)]):
        for attribute in inner.attribute:
            if (inner.op_type, attribute.name, attribute.i) == ("Cast", "to", TensorProto.FLOAT):
                attribute.i = TensorProto.DOUBLE
    from onnx.reference import ReferenceEvaluator

    return list(ReferenceEvaluator(model).run(None, given))


def _require_in_range(x: Array, dtype: np.dtype[Any]) -> None:
    if dtype.kind in "iu" and not ((x > np.iinfo(dtype).min - 1.0) & (x < np.iinfo(dtype).max + 1.0)).all():
        raise UndefinedError(f"a value is cast to {dtype}, which cannot hold it")


def _alone(source: Source, node: NodeProto, given: dict[str, Any]) -> onnx.ModelProto:
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        if isinstance(x, np.ndarray)
        else onnx.ValueInfoProto(name=name)
        for name, x in given.items()
    ]
    graph = helper.make_graph([node], "node", inputs, [onnx.ValueInfoProto(name=name) for name in node.output if name])
    whole = source.proto
    functions = whole.functions if node.domain or node.op_type in ("If", "Loop", "Scan") else ()
    return onnx.ModelProto(
        ir_version=whole.ir_version, opset_import=whole.opset_import, graph=graph, functions=functions
    )


def _sampled(source: Source, node: NodeProto, given: dict[str, Any]) -> Sequence[Any]:
    """ONNX Runtime's maximum may drop a NaN. So it is tried as a high and a low value, and marks what it moves."""
    narrow = {name: np.asarray(x, np.float32) if x.dtype == np.float64 else x for name, x in given.items()}
    oracle, data = Oracle(Source(_alone(source, node, narrow))), node.input[0]
    if not np.isnan(narrow[data]).any():
        return list(oracle.ask(narrow).outputs.values())
    high, low = (
        oracle.ask(narrow | {data: np.where(np.isnan(narrow[data]), np.float32(far), narrow[data])}).outputs.values()
        for far in (1e30, -1e30)
    )
    if len(high) > 1:
        raise UndefinedError("the place of a maximum is asked for among NaN")
    return [np.where(a == b, a, np.nan) for a, b in zip(high, low, strict=True)]


def _convolution(is_transposed: bool, attrs: dict[str, Any], x: Array, w: Any, bias: Any = None) -> Array:
    """One product for each tap of the kernel."""
    rank, groups, batch = x.ndim - 2, attrs.get("group", 1), len(x)
    strides, dilations = (np.array(attrs.get(name, [1] * rank)) for name in ("strides", "dilations"))
    before, after = np.reshape(attrs.get("pads", [0] * 2 * rank), (2, rank))
    reach = dilations * (np.array(w.shape[2:]) - 1) + 1

    def taps(counts: Any) -> Iterator[tuple[Array, tuple[Any, ...]]]:
        """Each tap's weights by group, and where it falls in the larger of the two images."""
        for tap in np.ndindex(w.shape[2:]):
            starts = dilations * tap
            weights = np.ascontiguousarray(w[(..., *tap)]).reshape(groups, -1, w.shape[1])
            yield weights, (..., *map(slice, starts, starts + strides * (counts - 1) + 1, strides))

    def product(weights: Array, image: Array) -> Array:
        rows = image.reshape(batch, groups, weights.shape[2], -1)
        return np.reshape(weights * rows if weights.shape[2] == 1 else weights @ rows, (batch, -1, *image.shape[2:]))

    if is_transposed:
        sizes = strides * (np.array(x.shape[2:]) - 1) + reach + attrs.get("output_padding", 0)
        y = np.zeros((batch, groups * w.shape[1], *sizes))
        for weights, window in taps(np.array(x.shape[2:])):
            y[window] += product(weights.swapaxes(1, 2), x)
        inside: tuple[Any, ...] = (..., *map(slice, before, sizes - after))
        y = y[inside]
    else:
        x = np.pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)])
        sizes = (x.shape[2:] - reach) // strides + 1
        y = np.zeros((batch, len(w), *sizes))
        for weights, window in taps(sizes):
            y += product(weights, x[window])
    return y if bias is None else np.asarray(y + bias.reshape(-1, *[1] * rank))
