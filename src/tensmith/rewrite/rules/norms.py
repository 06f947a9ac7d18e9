"""Norms, softmax and GELU that an exporter spelled out."""

import math

import numpy as np

from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT64, FLOATS
from tensmith.graph.nodes import Value
from tensmith.ops.build import apply, reshape, transpose
from tensmith.rewrite.algebra import as_power, is_close, is_polynomial, polynomial, unscaled
from tensmith.rewrite.axes import inverse, static
from tensmith.rewrite.constants import derived, filled, is_constant, scalar, uniform
from tensmith.rewrite.rounding import (
    rounds,
)
from tensmith.rewrite.rule import Declined, Match, Result, attrs, operands, simplification


def _averaged(value: Value) -> tuple[float, Value, tuple[int, ...]] | None:
    """(c, x, axes) if `value` is c * mean(x, axes), with the axes kept."""
    factor, total = unscaled(value)
    if total.op not in ("ReduceMean", "ReduceSum") or not attrs(total)["keepdims"]:
        return None
    x = operands(total)[0]
    axes = tuple(sorted(axis % x.rank for axis in attrs(total)["axes"]))
    count = sizes.product(x.shape[axis] for axis in axes) if total.op == "ReduceSum" else 1
    return (factor * count, x, axes) if isinstance(count, int) and axes else None


def _is_mean(value: Value, x: Value, axes: tuple[int, ...]) -> bool:
    found = _averaged(value)
    return found is not None and found[1:] == (x, axes) and is_close(found[0], 1, x.dtype)


def _mean_square(variance: Value, y: Value) -> tuple[float, tuple[int, ...]] | None:
    """(c, axes) if `variance` is c * mean(y ** 2, axes)."""
    if variance.op == "Max" and len(operands(variance)) == 2:  # Guards a difference of means against rounding.
        a, b = operands(variance)
        variance = b if scalar(a) == 0 else a if scalar(b) == 0 else variance
    if variance.op == "Sub" and y.op == "Sub":
        (squares, squared_mean), (x, centre) = operands(variance), operands(y)
        found = _averaged(squares)
        if found and as_power(found[1]) == (x, 2) and as_power(squared_mean) == (centre, 2):
            return (1, found[2]) if is_close(found[0], 1, x.dtype) and _is_mean(centre, x, found[2]) else None
    found = _averaged(variance)
    return (found[0], found[2]) if found and found[0] > 0 and as_power(found[1]) == (y, 2) else None


def _standardized(m: Match, y: Value, axes: tuple[int, ...], epsilon: float) -> Value | Declined:
    centred = y.op == "Sub" and _is_mean(operands(y)[1], operands(y)[0], axes)
    x = operands(y)[0] if centred else y
    op, extents = "LayerNormalization" if centred else "RMSNormalization", static(*(x.shape[axis] for axis in axes))
    if centred and x.rank > 2 and axes == tuple(range(2, x.rank)) and (x.rank > 3 or extents is None):
        if channels := static(x.shape[1]):
            return apply("InstanceNormalization", x, filled(1, x, *channels), filled(0, x, *channels), epsilon=epsilon)
    elif extents and axes == tuple(range(axes[0], x.rank)):
        return apply(op, x, filled(1, x, *extents), axis=axes[0] - x.rank, epsilon=epsilon)
    elif extents and axes == (1,) and x.rank > 3 and m.target == "kernels":  # Images are kept channels last.
        order = (0, *range(2, x.rank), 1)
        return transpose(apply(op, transpose(x, *order), filled(1, x, *extents), epsilon=epsilon), *inverse(order))
    return Declined("it does not normalise the last axes, or their size is not known")


@simplification(
    "(Mul | Div)(y, deviation)",
    rounding=rounds(),
    examples=[
        "(y := (z := x(n, a, b)) - mean(z, 2)) / Sqrt(mean(y ** 2, 2) + 1e-3)",
        "(y := (z := x(n, a, b)) - mean(z, 1, 2)) * (1e-3 + mean(y * y, 1, 2) * 1.5) ** -0.5",
        "(y := (z := x(n, a, b, c)) - mean(z, 2, 3)) / Sqrt(mean(y ** 2, 2, 3) + 1e-3)",
        "(y := (z := x(n, a, b, c)) - mean(z, 1)) / Sqrt(mean(y ** 2, 1) + 1e-3)",
        "(y := x(n, a)) * (1 / Sqrt(ReduceSum(y ** 2, axes=(1,)) / a + 1e-3))",
        "((z := x(n, a)) - (u := mean(z, 1))) * (Reciprocal(Sqrt(Max(mean(z * z, 1) - u * u, 0) + 1e-3)) * w(a))",
    ],
    near_misses=[
        "(y := (z := x(n, a, b)) - mean(z, 1)) / Sqrt(mean(y ** 2, 1) + 1e-3)",
        "(y := (z := x(a, a)) - mean(z, 1, keepdims=0)) / Sqrt(mean(y ** 2, 1, keepdims=0) + 1e-3)",
        "(y := x(n, a)) / (Sqrt(mean(y ** 2, 1)) + 1e-3)",
        "(y := x(n, a)) / Sqrt(mean(y ** 4, 1) + 1e-3)",
        "x(n, a) / Sqrt(mean(x(n, a) ** 2, 1) + 1e-3)",
    ],
)
def recognise_norm(m: Match, y: Value, deviation: Value) -> Result:
    """(x - mean(x)) / sqrt(var(x) + eps) is LayerNorm or InstanceNorm, and x / sqrt(mean(x * x) + eps) RMSNorm"""
    gain = None
    if m.node.op == deviation.op == "Mul" and any(map(is_constant, operands(deviation))):
        deviation, gain = sorted(operands(deviation), key=is_constant)
    padded, exponent = as_power(deviation)
    if exponent != (0.5 if m.node.op == "Div" else -0.5) or padded.op != "Add" or y.dtype not in FLOATS:
        return None
    variance, epsilon = sorted(operands(padded), key=is_constant)
    if (number := scalar(epsilon)) is None or not number >= 0 or y.shape != m.value.shape:
        return None
    if (found := _mean_square(variance, y)) is None:
        return Declined("the divisor is not the root mean square of the dividend")
    if m.target == "onnx" and y.dtype == FLOAT64:
        return Declined("ONNX's norms compute in float32")
    factor, axes = (1, found[1]) if is_close(found[0], 1, y.dtype) else found
    result = _standardized(m, y, axes, number / factor)
    if isinstance(result, Declined):
        return result
    result = result if factor == 1 else apply("Mul", result, factor**-0.5)
    return result if gain is None else apply("Mul", result, gain)


@simplification(
    "Add(scaled := Mul(x, gain), shift := Sub(bias, moved := Mul(centre := ReduceMean(x), gain)))",
    rounding=rounds(),
    examples=["(y := x(n, a)) * (g := x(n, a)) + (w(a) - mean(y, 1) * g)"],
    near_misses=["(y := x(n, a)) * x(n, a) + (w(a) - mean(y, 1) * x(n, a))"],
)
def centre_before_scaling(
    m: Match, scaled: Value, x: Value, gain: Value, shift: Value, bias: Value, moved: Value, centre: Value
) -> Result:
    """x * g + (b - mean * g) == (x - mean) * g + b, which is how TensorFlow's norms come to be recognised"""
    if m.shared(scaled, shift, moved) or x.dtype not in FLOATS:
        return None
    return apply("Add", apply("Mul", apply("Sub", x, centre), gain), bias)


@simplification(
    "Reshape(norm := (InstanceNormalization | LayerNormalization)(grouped := Reshape(x), scale, ...))",
    rounding=rounds(),
    examples=[
        "InstanceNormalization(x(n, 6, a, b).reshape(n, 2, 3 * a * b), w(2), w(2)).reshape(n, 6, a, b)",
        "InstanceNormalization(x(a, 6, n).reshape(a, 3, 2, n), w(3), w(3), epsilon=0.1).reshape(a, 6, n)",
        "LayerNormalization(x(n, 6, 2).reshape(n, 3, 4), floats([1] * 4)).reshape(n, 6, 2)",
    ],
    near_misses=[
        "InstanceNormalization(x(n, 3, 4).reshape(n, 2, 6), w(2), w(2)).reshape(n, 3, 4)",
        "InstanceNormalization(x(2, 4, 3).reshape(1, 4, 6), w(4), w(4)).reshape(2, 4, 3)",
        "LayerNormalization(x(n, 6, 2).reshape(n, 3, 4), w(4)).reshape(n, 6, 2)",
    ],
)
def recognise_group_norm(m: Match, norm: Value, grouped: Value, x: Value, scale: Value) -> Result:
    """InstanceNorm over x.reshape(batch, groups, -1) is GroupNorm"""
    # The Reshape before or after may have merged with another, so either end may show the channels.
    ends = [v.shape for v in (m.value, x) if v.rank > 1 and grouped.rank > 2 and v.shape[0] == grouped.shape[0]]
    groups = grouped.shape[1] if ends else None
    if not isinstance(groups, int) or not groups or m.shared(norm) or not all(map(is_constant, operands(norm)[1:])):
        return None
    shape = next((s for s in ends if isinstance(s[1], int) and s[1] % groups == 0), None)
    if shape is None:
        return Declined("the groups do not hold whole channels")
    (channels,) = static(shape[1]) or []
    if norm.op == "InstanceNormalization":
        gain, bias = (derived((channels,), lambda v: np.repeat(v, channels // groups), v) for v in operands(norm)[1:])
    elif attrs(norm)["axis"] % norm.rank == 2 and len(operands(norm)) == 2 and uniform(scale) == 1:
        gain, bias = filled(1, x, channels), filled(0, x, channels)
    else:
        return None
    y = apply("GroupNormalization", reshape(x, *shape), gain, bias, num_groups=groups, epsilon=attrs(norm)["epsilon"])
    return reshape(y, *m.value.shape)


@simplification(
    "Div(e := Exp(x), total := ReduceSum(e))",
    rounding=rounds(),
    examples=[
        "(e := Exp((y := x(n, a, b)) - ReduceMax(y, axes=(1,)))) / ReduceSum(e, axes=(1,))",
        "(e := Exp((y := x(n, a, b)) - ReduceMax(y, axes=(1,)))) / ReduceSum(e, axes=(2,))",
        "(e := Exp(x(n, a))) / ReduceSum(e, axes=(1,))",
    ],
    near_misses=[
        "(e := Exp(x(a, a))) / ReduceSum(e, axes=(1,), keepdims=0)",
        "(e := Exp(x(n, a, b))) / ReduceSum(e, axes=(1, 2))",
    ],
)
def recognise_softmax(m: Match, e: Value, x: Value, total: Value) -> Result:
    """exp(x - max(x)) / sum(exp(x - max(x))) is Softmax"""
    return _as_softmax("Softmax", x, total)


def _as_softmax(op: str, x: Value, total: Value) -> Value | Declined:
    """Over the axis of `total`, and on what `x` was before its maximum along that axis was taken off."""
    axes = attrs(total)["axes"]
    if len(axes) != 1 or not attrs(total)["keepdims"]:
        return Declined("the sum is not over one axis that it keeps")
    if x.op == "Sub":
        logits, top = operands(x)
        x = logits if top.op == "ReduceMax" and operands(top)[0] is logits and attrs(top) == attrs(total) else x
    return apply(op, x, axis=axes[0] % x.rank)


@simplification(
    "Sub(x, Log(total := ReduceSum(Exp(x))))",
    rounding=rounds(),
    examples=["(d := (y := x(n, a, b)) - ReduceMax(y, axes=(1,))) - Log(ReduceSum(Exp(d), axes=(1,)))"],
    near_misses=["(y := x(a, a)) - Log(ReduceSum(Exp(y), axes=(1,), keepdims=0))"],
)
def recognise_log_softmax(m: Match, x: Value, total: Value) -> Result:
    """x - log(sum(exp(x))) is LogSoftmax"""
    return _as_softmax("LogSoftmax", x, total)


_ROOT = math.sqrt(2 / math.pi)
_GELU_ARGUMENTS = {"Erf": (0, math.sqrt(0.5)), "Tanh": (0, _ROOT, 0, 0.044715 * _ROOT)}


@simplification(
    "Mul(left, right := (Add | Mul)(...))",
    rounding=rounds(),
    examples=[
        "(y := x(n, a)) * (Erf(y / 2 ** 0.5) + 1)",
        "0.5 * (y := x(n, a)) * (1 + Tanh((2 / pi) ** 0.5 * (y + 0.044715 * y ** 3)))",
        "(y := x(n, a) * 3) * (0.5 * (1 + Erf(y * 0.5 ** 0.5)))",
        "(y := x(a)) * (0.5 + 0.5 * Tanh(y * (2 / pi) ** 0.5 * (1 + 0.044715 * y * y)))",
    ],
    near_misses=[
        "(y := x(n, a)) * (Erf(y / 1.41) + 1)",
        "(y := x(n, a)) * (Erf(y / 2 ** 0.5) + 2)",
        "x(n, a) * (Erf(x(n, a) / 2 ** 0.5) + 1)",
        "(y := x(n, a)) * (1 + Tanh(y / 2 ** 0.5))",
    ],
)
def recognise_gelu(m: Match, left: Value, right: Value) -> Result:
    """x * (1 + erf(x / sqrt(2))) / 2 is GELU, and so is its approximation by tanh"""
    gate = unscaled(right)[1]
    curves = [unscaled(part)[1] for part in operands(gate)] if gate.op == "Add" else []
    curve = next((part for part in curves if part.op in _GELU_ARGUMENTS), None)
    if curve is None or (line := polynomial(right, curve)) is None or len(line) != 2 or line[0] != line[1]:
        return None
    for factor, x in ((1, left), unscaled(left)):
        if x.shape == m.value.shape and is_polynomial(operands(curve)[0], x, *_GELU_ARGUMENTS[str(curve.op)]):
            y = apply("Gelu", x, approximate="none" if curve.op == "Erf" else "tanh")
            return apply("Mul", y, 2 * factor * line[0])
    return Declined("its constants or its operands are not GELU's")
