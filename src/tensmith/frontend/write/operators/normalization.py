"""The norms, in the spellings that ONNX Runtime turns back into one kernel."""

import numpy as np

from tensmith.frontend.write.builder import Writer, Written
from tensmith.frontend.write.operators.table import writes
from tensmith.frontend.write.operators.windows import along_channels
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32, HALVES
from tensmith.graph.nodes import Node, Value, constant
from tensmith.ops.build import apply, cast, per_channel, reshape


@writes("Standardize")
def write_standardize(writer: Writer, node: Node) -> Written:
    x, axis, epsilon = node.operands[0], node.attrs["axis"], node.attrs["epsilon"]
    row = x.shape[axis:]
    if not all(isinstance(n, int) for n in row):
        return _standardized(writer, x, axis, epsilon, node.attrs["centred"])
    ones, zeros = (constant(np.full(row, fill, x.dtype)) for fill in (1, 0))
    if node.attrs["centred"]:
        return apply("LayerNormalization", x, ones, zeros, axis=axis, epsilon=epsilon)
    return apply("RMSNormalization", x, ones, axis=axis, epsilon=epsilon)


@writes("LayerNormalization", "RMSNormalization")
def write_row_norm(writer: Writer, node: Node) -> Written | None:
    (x, scale, *bias), axis = node.operands, node.attrs["axis"]
    if writer.has(node.op) and all(v.shape == x.shape[axis:] for v in (scale, *bias)):
        return None
    y = _standardized(writer, x, axis, node.attrs["epsilon"], centred=node.op == "LayerNormalization")
    y = apply("Mul", cast(y, scale.dtype), scale)
    return apply("Add", y, *bias) if bias else y


def _standardized(writer: Writer, x: Value, axis: int, epsilon: float, centred: bool) -> Value:
    def mean(terms: Value) -> Value:
        axes = range(axis % x.rank, x.rank)
        return apply("ReduceMean", terms, axes=tuple(a - x.rank if writer.opset >= 11 else a for a in axes))

    wide = cast(x, FLOAT32) if x.dtype in HALVES else x
    deviation = apply("Sub", wide, mean(wide)) if centred else wide
    spread = apply("Sqrt", apply("Add", mean(apply("Pow", deviation, 2)), epsilon))
    return cast(apply("Div", deviation, spread), x.dtype)


@writes("GroupNormalization")
def write_group_norm(writer: Writer, node: Node) -> Written:
    """The standard operator changed its meaning between opsets, and runtimes run it as a dozen nodes."""
    (x, scale, bias), groups, epsilon = node.operands, node.attrs["num_groups"], node.attrs["epsilon"]
    if groups == x.shape[1] and x.rank > 2:
        return apply("InstanceNormalization", x, scale, bias, epsilon=epsilon)
    rows = reshape(x, x.shape[0], groups, x.shape[1] // groups * sizes.product(x.shape[2:]))
    ones, zeros = (apply("Expand", constant(fill, x.dtype), shape=(groups,)) for fill in (1, 0))
    y = reshape(apply("InstanceNormalization", rows, ones, zeros, epsilon=epsilon), *x.shape)
    return apply("Add", apply("Mul", y, per_channel(scale, x.rank)), per_channel(bias, x.rank))


@writes("Add")
def write_residual(writer: Writer, node: Node) -> Written | None:
    """ONNX Runtime would fuse an Add with the norm after it, into a CPU kernel that is 1.5 times as slow as the two."""
    y = node.outputs[0]
    readers = {reader.op if reader else None for reader in writer.graph.consumers.get(y, ())}
    is_residual = y.rank == 3 and y.dtype == FLOAT32 and all(v.rank == 3 and v.data is None for v in node.operands)
    if is_residual and readers and readers <= {"LayerNormalization", "Standardize"} and writer.opset >= 8:
        return writer.emit("Sum", *node.operands)
    return None


@writes("Add")
def write_batch_norm(writer: Writer, node: Node) -> Written | None:
    """(x - centre) * gain + bias, with constants for each channel, is one pass instead of three."""
    y = node.outputs[0]

    def split(step: Node | None) -> tuple[Value, Value] | None:
        if step and step.operands[0].type == y.type and step.operands[1].array is not None:
            vector = along_channels(step.operands[1], y) if step.operands[1].array.size > 1 else None
            return (step.operands[0], vector) if vector else None
        return None

    if y.dtype != FLOAT32 or not (shifted := split(node)):
        return None
    if not (product := writer.only_use(shifted[0], "Mul")) or not (scaled := split(product)):
        return None
    centred = split(writer.only_use(scaled[0], "Sub"))
    if y.rank < 4 and not centred:  # It may be the end of a spelled-out norm, or of a product, that a runtime fuses.
        return None
    (x, centre), gain = centred or (scaled[0], constant(np.zeros(scaled[1].shape, FLOAT32))), scaled[1]
    epsilon = 2.0**-16  # Some runtimes refuse 0. This one adds up to exactly 1 with the variance.
    variance = constant(np.full(gain.shape, 1 - epsilon, FLOAT32))
    writer.take_over(product)
    return writer.emit("BatchNormalization", x, gain, shifted[1], centre, variance, epsilon=epsilon)
