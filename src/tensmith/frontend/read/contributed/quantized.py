"""The QLinear family: each is its float operator between a dequantization and a quantization."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tensmith.errors import ModelError
from tensmith.frontend.read.binding import contributed
from tensmith.frontend.read.operators.arithmetic import softmax
from tensmith.frontend.read.scope import Scope
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import INT64
from tensmith.graph.nodes import Value, constant
from tensmith.ops.build import apply, reshape, transpose
from tensmith.ops.quantization import require_bytes

Quantized = tuple[Value, Value, Value | None]  # Bytes, their scale and their zero point.


def single(x: Value) -> Value:
    facts.same(sizes.product(x.shape), 1, "the numbers of scales or zero points given and needed")
    return reshape(x)


def dequantized(x: Value, scale: Value, zero: Value | None) -> Value:
    require_bytes(x)
    return apply("DequantizeLinear", x, single(scale), zero and single(zero))


def _requantized(function: Callable[..., Value], scale: Value, zero: Value | None, *operands: Quantized) -> Value:
    floats = function(*(dequantized(*operand) for operand in operands))
    return apply("QuantizeLinear", floats, single(scale), single(zero) if zero else constant(0, operands[0][0].dtype))


def _elementwise(op: str, scale: Value, zero: Value | None, *operands: Quantized, **attrs: Any) -> Value:
    """It goes ahead of a transposition that its operands share, where it can be a convolution's epilogue."""
    perms = {x.node.attrs["perm"] if x.node and x.op == "Transpose" else None for x, _, _ in operands}
    if len(perms) == 1 and (perm := perms.pop()):
        before = ((x.node.operands[0], *rest) for x, *rest in operands if x.node)
        return transpose(_elementwise(op, scale, zero, *before, **attrs), *perm)  # type: ignore[arg-type]
    return _requantized(lambda *floats: apply(op, *floats, **attrs), scale, zero, *operands)


def _with_channels_first(function: Callable[[Value], Value], x: Value, channels_last: int) -> Value:
    if x.rank < 3:
        raise ModelError(f"it needs an input of rank 3 or more, not {x.rank}")
    if not channels_last:
        return function(x)
    last = (0, *range(2, x.rank), 1)
    was_first = x.node and x.op == "Transpose" and x.node.attrs["perm"] == last
    first = x.node.operands[0] if x.node and was_first else transpose(x, 0, x.rank - 1, *range(1, x.rank - 1))
    return transpose(function(first), *last)


@contributed("QuantizeLinear", "DequantizeLinear", any_type=True)
def linear(x: Value, scale: Value, zero_point: Value | None = None, *, op: str, scope: Scope, axis: int = 1) -> Value:
    """These had 16 and 4 bits before ONNX's did."""
    return scope.standard(op, x, scale, zero_point, axis=axis)


@contributed("QLinearAdd", "QLinearMul")
def binary(
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    op: str,
) -> Value:
    return _elementwise(op.removeprefix("QLinear"), scale, zero, (a, a_scale, a_zero), (b, b_scale, b_zero))


@contributed("QLinearSigmoid")
def sigmoid(x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value | None = None) -> Value:
    return _elementwise("Sigmoid", scale, zero, (x, x_scale, x_zero))


@contributed("QLinearLeakyRelu")
def leaky_relu(
    x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value | None = None, *, alpha: float = 0.01
) -> Value:
    return _elementwise("LeakyRelu", scale, zero, (x, x_scale, x_zero), alpha=alpha)


@contributed("QLinearSoftmax")
def quantized_softmax(
    x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value, *, opset: int, axis: int = -1
) -> Value:
    return _requantized(lambda f: softmax(f, op="Softmax", version=opset, axis=axis), scale, zero, (x, x_scale, x_zero))


@contributed("QLinearWhere")
def where(
    condition: Value,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    scale: Value,
    zero: Value,
    *,
    scope: Scope,
) -> Value:
    operands = (x, x_scale, x_zero), (y, y_scale, y_zero)
    return _requantized(lambda *floats: scope.standard("Where", condition, *floats), scale, zero, *operands)


@contributed("QLinearConcat")
def concat(scale: Value, zero: Value, *inputs: Value, scope: Scope, axis: int) -> Value:
    """Each part is requantized on its own, so that its producer can write bytes straight to their place."""
    if not inputs or len(inputs) % 3 or not all(inputs):
        raise ModelError("each tensor that it joins needs a scale and a zero point")
    triples = zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True)
    return scope.standard("Concat", *(_requantized(lambda f: f, scale, zero, part) for part in triples), axis=axis)


@contributed("QLinearReduceMean")
def mean(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    scope: Scope,
    axes: tuple[int, ...] = (),
    keepdims: int = 1,
) -> Value:
    along = constant(axes, INT64) if axes else None
    return _requantized(
        lambda f: scope.standard("ReduceMean", f, along, keepdims=keepdims), scale, zero, (x, x_scale, x_zero)
    )


@contributed("QLinearAveragePool", "QLinearGlobalAveragePool")
def average_pool(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    op: str,
    scope: Scope,
    channels_last: int = 0,
    **window: Any,
) -> Value:
    def pooled(image: Value) -> Value:
        pool = partial(scope.standard, op.removeprefix("QLinear"), **window)
        return _requantized(pool, scale, zero, (image, x_scale, x_zero))

    return _with_channels_first(pooled, x, channels_last)


@contributed("NhwcMaxPool")
def max_pool(x: Value, *, scope: Scope, **window: Any) -> Value:
    return _with_channels_first(partial(scope.standard, "MaxPool", **window), x, channels_last=1)


@contributed("QLinearConv")
def conv(x: Value, *others: Value | None, scope: Scope, channels_last: int = 0, **window: Any) -> Value:
    return _with_channels_first(lambda image: scope.standard("QLinearConv", image, *others, **window), x, channels_last)
