"""Scales and shifts by constants, folded into each other and into neighbouring weights."""

import numpy as np

from tensmith.graph.dtypes import Array
from tensmith.graph.nodes import Value, constant
from tensmith.ops.build import apply
from tensmith.rewrite.algebra import unscaled
from tensmith.rewrite.axes import static
from tensmith.rewrite.constants import count_of, derived, is_constant, scalar, uniform
from tensmith.rewrite.exactness import NORMS
from tensmith.rewrite.linear import (
    NARROW,
    REALS,
    Layer,
    biased,
    combined,
    is_weighted,
    layer_from,
    layer_of,
    summed,
    varies_only_along,
)
from tensmith.rewrite.rounding import (
    BOTH_SIGNS,
    IN_RANGE,
    NOT_WHOLE,
    ROUNDED_PRODUCTS,
    ROUNDED_SUMS,
    WIDE,
    Case,
    is_power_of_two,
    rounds,
)
from tensmith.rewrite.rule import SHARED, Declined, Match, Result, attrs, operands, redo, rule, simplification

# Folded into a bias, a shift cancels only after rounding. Up to this size that costs a result near 1 about 4e-6.
_LARGEST_FOLDED_SHIFT = 64


def _gain_of(op: str | None, c: Value) -> Value | None:
    """What a Mul or a Div by the constant multiplies by, if that is finite."""
    if c.array is None:
        return None
    with np.errstate(all="ignore"):
        gain = c.array if op == "Mul" else 1 / c.array
    return constant(gain, c.dtype) if np.isfinite(gain).all() else None


def _shift_of(op: str | None, c: Value) -> Value:
    return c if op == "Add" else derived(c.shape, np.negative, c)


@simplification(
    "(Mul | Div)(y, c)",
    rounding=rounds(NOT_WHOLE, ROUNDED_SUMS, IN_RANGE),
    examples=[
        "(conv(x(n, 4, a, b), w(6, 2, 3, 3), pad=1, group=2) + w(6, 1, 1)) * w(6, 1, 1)",
        "(x(n, a, b) @ w(b, c) + w(a, 1)) / gain(c)",
        "0.5 * (x(n, a) @ w(a, b))",
        "deconv(x(n, 4, a), w(4, 3, 2), stride=2, output_padding=(0,), group=2) * w(6, 1)",
    ],
    near_misses=[
        "conv(x(n, a, a, a), w(a, a, 1, 1)) * w(a)",
        "(x(a, a) @ w(a, a)) * w(a, 1)",
        "(x(n, a) @ w(a, 1)) * w(b)",
        "gain(b) / (x(n, a) @ w(a, b))",
        "(x(n, a) @ w(a, b)) * inf",
        "(y := x(n, a) @ w(a, b)) * w(b), y",
        "(x(n, 3) @ floats([[1], [2], [4]])) / 7",
        "Floor(Relu((x(n, a) @ w(a, b)) / 7))",
    ],
)
def scale_into_weights(m: Match, y: Value, c: Value) -> Result:
    """(x @ w + b) * c == x @ (w * c) + b * c, for one c to a channel"""
    if c.array is None or (layer := layer_of(m, y)) is None:
        return None
    if m.shared(y):
        return SHARED
    if not varies_only_along(c, y, layer.axis):
        return Declined("the factor is not one number for each channel")
    if (gain := _gain_of(m.node.op, c)) is None:
        return Declined("the factor is not finite")
    if layer.is_kept_narrow(m):
        return NARROW
    bias = layer.bias and combined(np.multiply if m.node.op == "Mul" else np.divide, layer.bias, c)
    return biased(redo(layer.product, layer.x, layer.weights_times(gain, side="result")), bias)


@simplification(
    "(Add | Sub)(y, c)",
    rounding=rounds(NOT_WHOLE, ROUNDED_SUMS, exact=Case("where there is no bias yet", lambda m, y, c: is_weighted(y))),
    examples=["conv(x(n, a, 5), w(b, a, 3)) - w(b, 1)", "w(a, c) + (x(n, a, b) @ w(b, c) + w(c))"],
    near_misses=["x(n, a) @ w(a, b) + w(b)", "w(b) - x(n, a) @ w(a, b)", "(x(n, a, b) @ w(b, c) + w(c)) + w(a, 1)"],
)
def shift_into_bias(m: Match, y: Value, c: Value) -> Result:
    """(x @ w + b) + c == x @ w + (b + c)"""
    if not is_constant(c) or (layer := layer_of(m, y)) is None or y.shape != m.value.shape:
        return None
    if layer.bias is None:
        return biased(y, _shift_of("Sub", c)) if m.node.op == "Sub" else None
    if m.shared(y):
        return SHARED
    bias = combined(np.add, layer.bias, _shift_of(m.node.op, c))
    # A runtime fuses a bias for each channel into a convolution, but no other.
    stays_fused = m.target == "kernels" or varies_only_along(bias, y, layer.axis) or not layer.has_channel_bias
    if not stays_fused or count_of(bias) > max(count_of(layer.bias), count_of(c)):
        return Declined("the sum of the two constants would cost more than they do")
    return biased(layer.product, bias)


def _merges_exactly(m: Match, inner: Value, c: Value) -> bool:
    exact = {v: is_power_of_two(unscaled(v)[0]) for v in (m.value, inner)}
    return any(exact.values()) and all(v.op == "Mul" or own for v, own in exact.items())


@simplification(
    "(Mul | Div)(inner := (Mul | Div)(...), c)",
    rounding=rounds(ROUNDED_PRODUCTS, exact=Case("if a factor is a power of two, and every divisor", _merges_exactly)),
    examples=["Tanh(x(n, a)) * 3 / 7", "0.5 * (2 * x(a))", "x(a) / 4 * 3"],
    near_misses=["x(a) * 3 / 21", "x(a) * 1e200 * 1e200", "3 / x(a) * 2", "Cast(x(a), to=i64) / 2 * 2"],
)
def merge_factors(m: Match, inner: Value, c: Value) -> Result:
    """(x * a) * b == x * (a * b), for numbers"""
    (outer_factor, rest), (inner_factor, x) = unscaled(m.value), unscaled(inner)
    if rest is not inner or x is inner or scalar(c) is None or m.shared(inner):
        return None
    factor = outer_factor * inner_factor
    if factor == 1:
        return x
    if x.dtype not in REALS or not np.finfo(x.dtype).tiny <= abs(factor) <= float(np.finfo(x.dtype).max):
        return Declined("the product of the factors would not fit their type")
    return apply("Mul", x, factor)


def _fills_a_blank(m: Match, y: Value, c: Value) -> bool:
    _, scale, *bias = operands(y)
    keeps_scale = m.node.op in ("Add", "Sub") or (m.node.op == "Mul" and uniform(scale) == 1)
    return keeps_scale and all(uniform(b) == 0 for b in bias)


@simplification(
    f"(Mul | Div | Add | Sub)(y := ({' | '.join(NORMS)})(...), c)",
    rounding=rounds(WIDE, IN_RANGE, exact=Case("where it replaces a scale of 1 or a bias of 0", _fills_a_blank)),
    examples=[
        "LayerNormalization(x(n, a, b), w(b), w(b)) * w(b)",
        "LayerNormalization(x(n, a, b), w(a, b), axis=1) - w(b)",
        "LayerNormalization(x(n, 3), floats([1, 1, 1])) * w(3)",
        "w(1, 1, b) * RMSNormalization(x(n, a, b), w(b))",
        "GroupNormalization(x(n, 6, a), w(6), w(6), num_groups=2) / gain(6, 1)",
        "InstanceNormalization(x(n, a, b, c), w(a), w(a)) + 2",
    ],
    near_misses=[
        "LayerNormalization(x(n, a, a), w(a)) * w(a, 1)",
        "RMSNormalization(x(n, a), w(a)) + w(a)",
        "InstanceNormalization(x(n, a, a), w(a), w(a)) * w(a)",
    ],
)
def affine_into_norm(m: Match, y: Value, c: Value) -> Result:
    """norm(x, g, b) * c + d == norm(x, g * c, b * c + d)"""
    x, scale, *rest = operands(y)
    bias, scales = rest[0] if rest else None, m.node.op in ("Mul", "Div")
    if c.array is None or y.shape != m.value.shape or not all(map(is_constant, (scale, *rest))):
        return None
    if y.op == "RMSNormalization" and not scales:
        return None
    if m.shared(y):
        return SHARED
    if "axis" in attrs(y):  # Its scale spans the last axes. That of the others is for each channel.
        shape = static(*y.shape[attrs(y)["axis"] :])
        own = c.array.reshape(c.array.shape[-len(shape) :]) if shape and set(c.shape[: -len(shape)]) <= {1} else None
    else:
        shape, own = static(*scale.shape), c.array.ravel() if varies_only_along(c, y, 1) else None
    if own is None or shape is None:
        return Declined("the constant varies along an axis that the norm's own do not")
    number = constant(np.broadcast_to(own, shape))
    if not scales:
        return redo(y, x, scale, summed(bias, _shift_of(m.node.op, number)))
    if (gain := _gain_of(m.node.op, number)) is None:
        return Declined("the factor is not finite")
    return redo(y, x, combined(np.multiply, scale, gain), bias and combined(np.multiply, bias, gain))


def _shifted(layer: Layer, shift: Value) -> Value | Declined:
    """What the product makes of an input that is `shift` everywhere, as a bias."""
    product, groups = layer.product, layer.groups
    if product.op == "ConvTranspose" or (product.op == "Conv" and set(attrs(product)["pads"]) != {0}):
        return Declined("the padding would be shifted too")

    def response(w: Array, s: Array) -> Array:
        each = np.broadcast_to(s.ravel(), len(w) if w.ndim == 2 else w.shape[1] * groups)
        if w.ndim == 2:
            return np.asarray(each @ w)
        taps = w.reshape(groups, w.shape[0] // groups, w.shape[1], -1).sum(-1)
        return np.asarray(taps @ each.reshape(groups, -1, 1))

    return derived(
        (layer.channels, *(1,) * (product.rank - 1 - layer.axis)), response, layer.weights, shift, multiplies=True
    )


@rule(
    "(MatMul | Conv | ConvTranspose)(y := (Mul | Div)(x, c), _)",
    rounding=rounds(NOT_WHOLE, IN_RANGE),
    examples=["(x(n, a, b) * w(b)) @ w(b, c)", "conv(x(n, 4, a, b) / gain(4, 1, 1), w(6, 2, 3, 3), pad=1, group=2)"],
    near_misses=["(x(a, a) * w(a, 1)) @ w(a, b)", "(x(n, 1) * w(a)) @ w(a, b)"],
)
def scale_input_into_weights(m: Match, y: Value, x: Value, c: Value) -> Result:
    """(x * c) @ w == x @ (c[:, None] * w)"""
    if c.array is None or not is_weighted(m.value) or x.shape != y.shape:
        return None
    layer = Layer(m.value, m.value)
    if not varies_only_along(c, x, layer.axis) or (gain := _gain_of(y.op, c)) is None:
        return Declined("the factor is not one finite number for each channel")
    return NARROW if layer.is_kept_narrow(m) else redo(m.value, x, layer.weights_times(gain, side="input"))


@rule(
    "(MatMul | Conv)(y := (Add | Sub)(x, c), weights)",
    rounding=rounds(ROUNDED_SUMS, NOT_WHOLE, BOTH_SIGNS),
    examples=[
        "(Tanh(x(n, a, b)) - w(b)) @ w(b, c) + w(c)",
        "conv(Tanh(x(n, 4, 5, 6)) + w(4, 1, 1), w(6, 2, 3, 3), group=2)",
    ],
    near_misses=[
        "conv(Tanh(x(n, a, 5)) + w(a, 1), w(b, a, 3), pad=1)",
        "(Tanh(x(n, a)) - 1e4) @ w(a, b)",
        "(x(n, a) - 3) @ w(a, b)",
        "(Tanh(x(n, a)) + 1) @ gain(a, b)",
    ],
)
def shift_input_into_bias(m: Match, y: Value, x: Value, c: Value, weights: Value) -> Result:
    """(x + c) @ w == x @ w + c @ w"""
    if c.array is None or not is_weighted(m.value) or x.shape != y.shape or m.shared(y):
        return None
    layer = layer_from(m, m.value)
    if not varies_only_along(c, x, layer.axis):
        return None
    if isinstance(shift := _shifted(layer, _shift_of(y.op, c)), Declined):
        return shift
    array = weights.array
    if array is None or not abs(c.array).max() * max(array.max(), -array.min()) <= _LARGEST_FOLDED_SHIFT:
        return Declined("the shift may cancel a large mean, and must do so before the sum is rounded")
    return {layer.result: biased(redo(m.value, x, weights), summed(layer.bias, shift))}


@rule(
    "(LayerNormalization | RMSNormalization)(x, scale, ...)",
    rounding=rounds(NOT_WHOLE, BOTH_SIGNS, IN_RANGE),
    examples=[
        "(y := LayerNormalization(x(n, a, b), w(b), w(b))) @ w(b, c) + w(c), y @ w(b, d)",
        "RMSNormalization(x(n, a), w(a)) @ w(a, b)",
    ],
    near_misses=[
        "(y := LayerNormalization(x(n, a), w(a), w(a))) @ w(a, a) + y",
        "LayerNormalization(x(n, a, b), w(a, b), axis=1) @ w(b, c)",
    ],
)
def norm_affine_into_weights(m: Match, x: Value, scale: Value) -> Result:
    """(standardize(x) * g + b) @ w == standardize(x) @ (g[:, None] * w) + b @ w"""
    readers, constants = m.users[m.value], m.node.operands[1:]
    if not all(r.op == "MatMul" and r.inputs[0] is m.value and is_weighted(r.outputs[0]) for r in readers):
        return None
    if not all(v.array is not None and varies_only_along(v, x, x.rank - 1) for v in constants):
        return None
    # The affine is nearly free where it is. Without it, this norm may turn out to be the same as another.
    if sum(reader.op == m.node.op for reader in m.users[x]) < 2 and m.target == "onnx":
        return None
    if len(constants) == 1 and uniform(scale) == 1:
        return None
    if any(layer_from(m, reader.outputs[0]).is_kept_narrow(m) for reader in readers):
        return NARROW
    plain = redo(m.value, x, derived(scale.shape, np.ones_like, scale))
    replacements = {}
    for layer in (layer_from(m, reader.outputs[0]) for reader in readers):
        shifts = [shift for c in constants[1:] if isinstance(shift := _shifted(layer, c), Value)]
        product = apply("MatMul", plain, layer.weights_times(scale, side="input"))
        replacements[layer.result] = biased(product, summed(layer.bias, shifts[0] if shifts else None))
    return replacements
