"""Convolution and pooling."""

from typing import Any

from tensmith.frontend.read.operators.windows import window_attributes
from tensmith.frontend.write.builder import Writer, Written
from tensmith.frontend.write.operators.table import changed_attributes, writes
from tensmith.graph.dtypes import FLOAT32
from tensmith.graph.nodes import Node, Value
from tensmith.ops.build import apply, reshape


def along_channels(operand: Value, y: Value) -> Value | None:
    """As a vector, if the operand has one element for each channel of `y`, or one for all."""
    shape = (1,) * (y.rank - operand.rank) + operand.shape
    if y.rank < 2 or not isinstance(y.shape[1], int) or shape[:1] + shape[2:] != (1,) * (y.rank - 1):
        return None
    if shape[1] == 1 and operand.array is not None:
        return apply("Expand", reshape(operand, 1), shape=y.shape[1:2])
    return reshape(operand, shape[1]) if shape[1] == y.shape[1] else None


@writes("Add")
def write_biased_convolution(writer: Writer, node: Node) -> Written | None:
    for product, term in (node.operands, node.operands[::-1]):
        inner = writer.only_use(product, "Conv") or writer.only_use(product, "ConvTranspose")
        # A bias that is computed at run time would keep a runtime from repacking the weights.
        view = writer.made_by(term, "Reshape")
        is_stored = term.array is not None or (view and view.operands[0].rank == 1)
        if inner and is_stored and product.type == node.outputs[0].type and (bias := along_channels(term, product)):
            writer.take_over(inner)
            return write_window(writer, inner, bias)
    return None


@writes("Conv", "ConvTranspose", "MaxPool", "AveragePool")
def write_window(writer: Writer, node: Node, bias: Value | None = None) -> Written:
    x, *weights = node.operands
    attrs: dict[str, Any] = changed_attributes(writer, node)
    kernel = weights[0].shape[2:] if weights else attrs["kernel_shape"]
    if all(isinstance(n, int) for n in kernel):
        attrs["kernel_shape"] = kernel
    if not weights and set(attrs["dilations"]) == {1}:
        del attrs["dilations"]  # Pooling had none before opset 10, or 19.
    if node.op != "ConvTranspose" and not all(isinstance(n, int) for n in attrs["pads"]):
        pads = {mode: window_attributes(x, kernel, mode, **node.attrs)["pads"] for mode in ("SAME_UPPER", "SAME_LOWER")}
        if mode := next((mode for mode in pads if pads[mode] == attrs["pads"]), None):
            attrs |= {"auto_pad": mode, "pads": None}
        elif node.op == "Conv":
            starts, ends = attrs["pads"][: len(kernel)], attrs.pop("pads")[len(kernel) :]
            x = apply("Pad", x, pads=(0, 0, *starts, 0, 0, *ends))
    return writer.emit(node.op, x, *weights, *[bias] if bias else [], **attrs)


@writes("ReduceMean")
def write_global_pool(writer: Writer, node: Node) -> Written | None:
    """Runtimes keep their blocked layouts through a pool, but not through a reduction."""
    x = node.operands[0]
    if x.dtype != FLOAT32 or x.rank < 4 or node.attrs["axes"] != tuple(range(2, x.rank)):
        return None
    if not node.attrs["keepdims"]:
        return reshape(apply("ReduceMean", x, axes=node.attrs["axes"]), *node.outputs[0].shape)
    return writer.emit("GlobalAveragePool", x)
