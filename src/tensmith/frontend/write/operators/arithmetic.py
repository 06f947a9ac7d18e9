"""Products, reductions and activations. What an opset lacks is spelled as ONNX Runtime recognises and fuses it."""

import math

import numpy as np

from tensmith.frontend.write.builder import Writer, Written
from tensmith.frontend.write.operators.table import changed_attributes, writes
from tensmith.graph.dtypes import FLOATS
from tensmith.graph.nodes import Node, Value, constant
from tensmith.ops.attention import repeat_heads
from tensmith.ops.build import apply, cast, matrix_transpose, reshape, transpose


@writes("Add")
def write_gemm(writer: Writer, node: Node) -> Written | None:
    y = node.outputs[0]
    for product, term in (node.operands, node.operands[::-1]):
        inner = writer.only_use(product, "MatMul")
        if inner and product.type == y.type and y.rank == 2 and y.dtype in FLOATS and inner.operands[0].shape[1] != 0:
            writer.take_over(inner)
            return _gemm(writer, inner, term)
    return None


@writes("MatMul")
def write_transposed_product(writer: Writer, node: Node) -> Written | None:
    y = node.outputs[0]
    if y.rank == 2 and y.dtype in FLOATS and writer.opset >= 11 and any(v.op == "Transpose" for v in node.operands):
        return _gemm(writer, node, None)
    return None


def _gemm(writer: Writer, product: Node, term: Value | None) -> str:
    (a, flip_a), (b, flip_b) = (
        (flip.operands[0], 1) if (flip := writer.made_by(v, "Transpose")) and flip.attrs["perm"] == (1, 0) else (v, 0)
        for v in product.operands
    )
    return writer.emit("Gemm", a, b, term, transA=flip_a, transB=flip_b)


@writes("ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin", "ReduceMean")
def write_reduction(writer: Writer, node: Node) -> Written | None:
    return None if node.attrs["axes"] else node.operands[0]


@writes("Softmax", "LogSoftmax")
def write_softmax(writer: Writer, node: Node) -> Written:
    """Before opset 13, `axis` and all after it count as one."""
    x = node.operands[0]
    axis, last = node.attrs["axis"] % x.rank, x.rank - 1
    if writer.opset >= 13 or all(n == 1 for n in x.shape[axis + 1 :]):
        return writer.emit(node.op, x, axis=axis)
    swap = [{axis: last, last: axis}.get(a, a) for a in range(x.rank)]
    return transpose(apply(node.op, transpose(x, *swap), axis=last), *swap)


@writes("Gelu")
def write_gelu(writer: Writer, node: Node) -> Written | None:
    x = node.operands[0]
    if writer.has("Gelu"):
        return None
    if node.attrs["approximate"] == "tanh":
        cubic = apply("Add", x, apply("Mul", apply("Pow", x, 3), 0.044715))
        curve = apply("Tanh", apply("Mul", cubic, math.sqrt(2 / math.pi)))
        return apply("Mul", apply("Mul", x, 0.5), apply("Add", curve, 1))
    return apply("Mul", apply("Mul", x, apply("Add", apply("Erf", apply("Div", x, math.sqrt(2))), 1)), 0.5)


@writes("Swish")
def write_swish(writer: Writer, node: Node) -> Written:
    x, alpha = node.operands[0], node.attrs["alpha"]
    return apply("Mul", x, apply("Sigmoid", x if alpha == 1 else apply("Mul", x, alpha)))


@writes("HardSwish")
def write_hard_swish(writer: Writer, node: Node) -> Written | None:
    x = node.operands[0]
    return None if writer.has("HardSwish") else apply("Mul", x, apply("HardSigmoid", x, alpha=1 / 6))


@writes("Mish")
def write_mish(writer: Writer, node: Node) -> Written | None:
    x = node.operands[0]
    return None if writer.has("Mish") else apply("Mul", x, apply("Tanh", apply("Softplus", x)))


@writes("PRelu")
def write_prelu(writer: Writer, node: Node) -> Written | None:
    """ONNX's broadcasts only its slope."""
    x, slope = node.operands
    if x.shape == node.outputs[0].shape:
        return None
    return apply("Where", apply("Less", x, 0), apply("Mul", x, slope), x)


@writes("Clip")
def write_clip(writer: Writer, node: Node) -> Written | None:
    """ONNX's bounds are scalars."""
    x, *bounds = node.inputs
    if not any(bound and bound.rank for bound in bounds):
        return None
    assert x is not None
    for op, bound in zip(("Max", "Min"), bounds, strict=False):
        x = apply(op, x, bound) if bound else x
    return x


@writes("FusedAttention")
def write_attention(writer: Writer, node: Node) -> Written:
    """The standard Attention operator cannot say all of this, and few runtimes have it."""
    q, k, v = node.operands[:3]
    bias, keep = (*node.inputs[3:], None, None)[:2]
    k, v, scale = repeat_heads(k, q), repeat_heads(v, q), node.attrs["scale"]
    scores = apply("MatMul", q if scale == 1 else apply("Mul", q, scale), matrix_transpose(k))
    if keep:
        scores = apply("Where", keep, scores, node.attrs["fill"])
    weights = apply("Softmax", apply("Add", scores, bias) if bias else scores, axis=-1)
    y = apply("MatMul", weights, v)
    if not node.attrs["nan_to_zero"]:
        return y
    # A row of weights is NaN throughout or nowhere, so the smaller result can be cleared instead of the weights.
    lost = apply("IsNaN", apply("ReduceSum", weights, axes=(weights.rank - 1,)))
    return apply("Where", lost, constant(np.zeros((), y.dtype)), y)


@writes("CheckPositions")
def write_positions(writer: Writer, node: Node) -> Written:
    """What they index checks them in the other runtime."""
    return cast(node.operands[0], node.outputs[0].dtype)


@writes("Pad")
def write_pad(writer: Writer, node: Node) -> Written:
    x, *fill = node.operands
    writer.sizes.learn(x)
    return writer.emit("Pad", x, *map(reshape, fill), **node.attrs)


@writes("Cast")
def write_cast(writer: Writer, node: Node) -> Written:
    attrs = {key: a for key, a in changed_attributes(writer, node).items() if key != "stated"}
    return writer.emit_all("Cast", node.inputs, attrs, 1)
