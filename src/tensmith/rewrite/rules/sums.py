"""Sums of products that share an operand, and means that move before a product."""

from __future__ import annotations

from functools import partial, reduce
from itertools import permutations

import numpy as np

from tensmith.graph import sizes
from tensmith.graph.dtypes import Array
from tensmith.graph.nodes import Value
from tensmith.ops.build import apply, reshape
from tensmith.rewrite.algebra import is_finite
from tensmith.rewrite.axes import static
from tensmith.rewrite.constants import derived, filled, is_constant
from tensmith.rewrite.linear import (
    REALS,
    biased,
    channel_axis,
    combined,
    is_pointwise,
    is_quantized,
    is_weighted,
    summed,
    varies_only_along,
)
from tensmith.rewrite.rounding import (
    IN_RANGE,
    NO_ZEROS,
    NOT_WHOLE,
    ROUNDED_PRODUCTS,
    ROUNDED_SUMS,
    rounds,
)
from tensmith.rewrite.rule import SHARED, Match, Result, attrs, operands, redo, rule

_DEPTH = 3  # Of nested Adds. Every pair of their terms is tried, and RepVGG's block has only six.


def _terms(m: Match, total: Value, depth: int = _DEPTH) -> list[Value]:
    found = []
    for term in operands(total):
        opens = depth and term.op == "Add" and not m.shared(term) and operands(total).count(term) == 1
        found += _terms(m, term, depth - 1) if opens else [term]
    return found


def _sum(terms: list[Value]) -> Value:
    """Constants are added first, to the first term, where they can be a product's bias."""
    first, *rest = (term for term in terms if not is_constant(term))
    bias = reduce(summed, filter(is_constant, terms), None)
    return reduce(partial(apply, "Add"), rest, biased(first, bias))


def _taps_within(wide: Value, narrow_taps: list[int], narrow_pads: list[int]) -> tuple[slice, ...] | None:
    """Where a smaller, undilated window lies among the taps of a convolution."""
    window, taps = attrs(wide), static(*operands(wide)[1].shape[2:])
    pads = static(*window["pads"])
    if taps is None or pads is None:
        return None
    places = []
    for axis, (own, outer, dilation) in enumerate(zip(narrow_taps, taps, window["dilations"], strict=True)):
        before, after = (pads[side + axis] - narrow_pads[side + axis] for side in (0, len(taps)))
        first, skew = divmod(before, dilation)
        if skew or min(before, after) < 0 or (dilation > 1 and own > 1) or before + after != (outer - own) * dilation:
            return None
        places.append(slice(first, first + own))
    return tuple(places)


def _merged_weights(a: Value, b: Value) -> Value | None:
    """The weights with which `a` would compute a + b, for products of one input."""
    own, other = operands(a)[1], operands(b)[1]
    if a.op == "MatMul":
        return combined(np.add, own, other)
    taps, pads = static(*other.shape[2:]), static(*attrs(b)["pads"])
    if any(attrs(a)[name] != attrs(b)[name] for name in ("strides", "group")) or not taps or not pads:
        return None
    if attrs(a) == attrs(b) and own.shape == other.shape:
        return combined(np.add, own, other)
    is_dilated = any(d > 1 and n > 1 for d, n in zip(attrs(b)["dilations"], taps, strict=True))
    if is_dilated or (place := _taps_within(a, taps, pads)) is None:
        return None

    def added(wide: Array, small: Array) -> Array:
        total = wide.copy()
        total[(slice(None), slice(None), *place)] += small
        return total

    return derived(own.shape, added, own, other)


def _with_diagonal(product: Value, gain: Value) -> Value | None:
    """The weights with which `product` would also add its input, times a gain for each channel."""
    weights, axes = operands(product)[1], product.rank - 2
    place = () if product.op == "MatMul" else _taps_within(product, [1] * axes, [0] * 2 * axes)
    if place is None or set(attrs(product).get("strides", [1])) != {1}:
        return None

    def added(w: Array, g: Array) -> Array:
        total, channels = w.copy(), np.arange(len(w))
        total[(channels, channels % w.shape[1], *(tap.start for tap in place))] += g.ravel()
        return total

    return derived(weights.shape, added, weights, gain)


def _absorbed(m: Match, a: Value, b: Value) -> list[Value] | None:
    """Fewer products that sum to a + b."""
    if a.op not in ("MatMul", "Conv") or a.shape != b.shape or a is b or m.shared(a) or is_quantized(a):
        return None
    x, weights = operands(a)
    if b.op == a.op and not m.shared(b) and not is_quantized(b):
        y, other = operands(b)
        if x is y and is_weighted(a) and is_weighted(b):
            merged = _merged_weights(a, b)
            return [redo(a, x, merged)] if merged else None
        if x is y and a.op == "MatMul" and weights.shape == other.shape:
            return [redo(a, x, apply("Add", weights, other))]
        if weights is other and x.shape == y.shape and attrs(a) == attrs(b):
            return [redo(a, apply("Add", x, y), weights)]
    if not is_weighted(a) or x.shape != a.shape:
        return None
    gain = centre = None
    if b.op == "Mul" and not m.shared(b):
        b, gain = sorted(operands(b), key=is_constant)
    if b.op == "Sub" and is_constant(operands(b)[1]) and not m.shared(b):
        b, centre = operands(b)
    if b is not x or (gain and not (is_constant(gain) and varies_only_along(gain, x, channel_axis(a)))):
        return None
    gain = gain or filled(1, x)
    shifts = [combined(lambda c, g: -c * g, centre, gain)] if centre else []
    return [redo(a, x, merged), *shifts] if (merged := _with_diagonal(a, gain)) else None


@rule(
    "Add(...)",
    rounding=rounds(ROUNDED_SUMS, NOT_WHOLE, NO_ZEROS, IN_RANGE),
    examples=[
        "(y := x(n, a)) @ w(a, b) + w(b) + x(n, b) + y @ w(a, b)",
        "(y := Tanh(x(n, a, b))) @ Tanh(x(b, c)) + y @ x(b, c)",
        "x(n, a) @ (k := w(a, b)) + x(n, a) @ k",
        "conv(y := x(n, a, 6, 5), w(b, a, 1, 1), stride=2) + (conv(y, w(b, a, 3, 3), pad=1, stride=2) + w(b, 1, 1))",
        "conv(y := x(n, a, 7), w(b, a, 3), pad=2, dilation=2) + conv(y, w(b, a, 1))",
        "conv(y := x(n, a, 7), w(b, a, 5), pad=2) + conv(y, w(b, a, 3), pad=1)",
        "conv(y := Tanh(x(n, 6, 5, 4)), w(6, 2, 3, 3), pad=1, group=3) + ((y - w(6, 1, 1)) * w(6, 1, 1) + w(6, 1, 1))",
        "(y := x(n, a)) + y @ w(a, a)",
    ],
    near_misses=[
        "x(n, a) @ w(a, b) + x(n, a) @ w(a, b)",
        "(y := x(n, a)) @ w(a, b) + (y @ w(a, b) + (x(n, b) + Neg(x(n, b))))",
        "(y := x(n, a)) @ w(a, a) + (y - w(a))",
        "conv(y := x(n, a, 7), w(b, a, 3), pad=2, dilation=2) + conv(y, w(b, a, 3), pad=1)",
        "conv(y := x(n, 4, 7), w(4, 2, 3), pad=1, group=2) + conv(y, w(4, 4, 1))",
        "(y := x(a, a)) * w(a, 1) + y @ w(a, a)",
        "conv(y := x(n, a, 7), w(a, a, 2), pad=1, dilation=2) + y",
    ],
)
def factor_sum(m: Match) -> Result:
    """x @ a + x @ b + x * g == x @ (a + b + diag(g)), and a @ w + b @ w == (a + b) @ w"""
    if m.value.dtype not in REALS:
        return None
    terms = _terms(m, m.value)
    for i, j in permutations(range(len(terms)), 2):
        if terms.count(terms[i]) == 1 and (fewer := _absorbed(m, terms[i], terms[j])):
            return _sum([*fewer, *(term for place, term in enumerate(terms) if place not in (i, j))])
    return None


@rule(
    "(ReduceMean | ReduceSum)(y := (MatMul | Conv | Add | Sub | Mul | Div)(a, b))",
    rounding=rounds(ROUNDED_SUMS, ROUNDED_PRODUCTS, NOT_WHOLE, NO_ZEROS, IN_RANGE),
    examples=[
        "mean(x(n, a, b) @ w(b, c), 1)",
        "ReduceSum(x(n, a, b) @ w(b, c), axes=(0, 1), keepdims=0)",
        "mean(conv(x(n, 4, a, b), w(6, 2, 1, 1), group=2), 2, 3, keepdims=0)",
        "mean(Tanh(x(n, a, b)) + w(b), 1, keepdims=0)",
        "mean(Tanh(x(n, 1, b)) + x(a, b), 0, 1)",
        "ReduceSum(Tanh(x(n, a, b)) - x(n, a, 1), axes=(1,))",
        "ReduceSum(Tanh(x(n, a, b)) / gain(b), axes=(1,))",
    ],
    near_misses=[
        "mean(x(n, a, b) @ w(b, c), 2)",
        "mean(conv(x(n, a, 5), w(b, a, 3), pad=1), 2)",
        "ReduceSum(Tanh(x(n, a, b)) + w(b), axes=(1,))",
        "mean(Tanh(x(n, a, b)) * w(a, 1), 1)",
        "mean(w(b) / Exp(x(n, a, b)), 1)",
        "mean(x(n, a, b) - x(n, a, b), 1)",
        "mean(x(n, a, b) * 3, 1)",
        "mean((y := Tanh(x(n, a, b))) - ReduceMin(y, axes=(1,)), 1)",
    ],
)
def reduce_first(m: Match, y: Value, a: Value, b: Value) -> Result:
    """mean(x @ w + r) == mean(x) @ w + mean(r)"""
    if y.dtype not in REALS:
        return None
    if m.shared(y):
        return SHARED
    axes = sorted(axis % y.rank for axis in m.attrs["axes"])

    def reduced(x: Value) -> Value:
        own = tuple(axis - y.rank + x.rank for axis in axes if axis >= y.rank - x.rank)
        return redo(m.value, x, axes=own, keepdims=1) if any(x.shape[axis] != 1 for axis in own) else x

    def extents(x: Value) -> list[sizes.Size]:
        return [((1,) * (y.rank - x.rank) + x.shape)[axis] for axis in axes]

    if y.op in ("MatMul", "Conv"):
        if not is_weighted(y) or channel_axis(y) in axes or (y.op == "Conv" and not is_pointwise(y)):
            return None
        inputs = [reduced(a), b]
    elif y.op in ("Add", "Sub"):
        # A term that is broadcast counts once in a mean, but many times in a sum. Nor would it be rounded as the mean
        # that it is taken from is, so differences of one sign could come out with the other.
        if (m.node.op == "ReduceSum" or y.op == "Sub") and not extents(a) == extents(b) == extents(y):
            return None
        inputs = [reduced(a), reduced(b)]
    else:
        # The factor must be finite: a sum of infinite terms may be NaN where an infinite multiple of the sum is not.
        a, b = (b, a) if y.op == "Mul" and a.array is not None else (a, b)
        if b.array is None or set(extents(b)) - {1} or not (is_finite(b.array) and b.array.all()):
            return None
        inputs = [reduced(a), b]
    return reshape(redo(y, *inputs), *m.value.shape)
