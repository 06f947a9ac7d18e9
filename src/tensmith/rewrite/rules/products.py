"""Products, reassociated, distributed, split and merged."""

from functools import partial, reduce
from itertools import groupby

import numpy as np

from tensmith.graph import sizes
from tensmith.graph.dtypes import Array
from tensmith.graph.nodes import Value
from tensmith.ops.build import apply, narrow, reshape
from tensmith.ops.tensor import broadcast_shapes, replaced
from tensmith.rewrite.constants import derived, is_constant
from tensmith.rewrite.linear import (
    NOT_REAL,
    QUANTIZED,
    REALS,
    biased,
    channel_axis,
    is_pointwise,
    is_quantized,
    is_weighted,
    layer_from,
    layer_of,
)
from tensmith.rewrite.rounding import (
    BOTH_SIGNS,
    EXACT,
    IN_RANGE,
    NO_ZEROS,
    NOT_WHOLE,
    ROUNDED_PRODUCTS,
    ROUNDED_SUMS,
    rounds,
)
from tensmith.rewrite.rule import SHARED, Declined, Match, Result, attrs, operands, redo, rule, simplification

# Operators whose result is mostly repetition. A product is cheaper before them.
_SPREADING = ("Expand", "Resize")
# Each part of a Concat adds a pass over the result, so many small parts never pay.
_MOST_PARTS = 6

_TOO_NARROW_FOR_FAST_METHODS = 15  # Columns.


def _product(a: Value, b: Value) -> Value:
    if is_constant(a) and is_constant(b):
        return derived(
            (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), np.matmul, a, b, multiplies=True
        )
    return apply("MatMul", a, b)


def _stays_associated(m: Match, inner: Value) -> Declined | None:
    if inner.dtype not in REALS:
        return NOT_REAL
    return SHARED if m.shared(inner) else QUANTIZED if is_quantized(inner, m.value) else None


@simplification(
    "Reshape(y := (MatMul | Add)(...))",
    rounding=EXACT,
    only="kernels",
    examples=["(x(n, a, b).reshape(n * a, b) @ w(b, c) + w(1, c)).reshape(n, a, c)"],
    near_misses=[
        "(x(2, 3, b).reshape(6, b) @ w(b, c) + w(6, 1)).reshape(2, 3, c)",
        "(x(n, a, b).reshape(n * a, b) @ w(b, 6)).reshape(n, a, 2, 3)",
    ],
)
def unflatten_product(m: Match, y: Value) -> Result:
    """(x.reshape(-1, k) @ w + b).reshape(..., n) == x @ w + b, so that what follows fuses with the product"""
    layer = layer_of(m, y)
    if not layer or layer.product.op != "MatMul" or layer.x.op != "Reshape" or m.shared(y):
        return None
    if m.value.rank < 2 or m.value.shape[-1] != y.shape[-1] or not layer.has_channel_bias:
        return None
    x = reshape(operands(layer.x)[0], *m.value.shape[:-1], layer.x.shape[-1])
    return biased(apply("MatMul", x, layer.weights), layer.bias and reshape(layer.bias, *layer.bias.shape[-1:]))


@rule(
    "MatMul(inner := MatMul(a, b), c)",
    rounding=rounds(ROUNDED_PRODUCTS, NOT_WHOLE, IN_RANGE),
    examples=["(Tanh(x(n, a, b)) @ x(n, b, c)) @ x(c, d)", "(x(n, a) @ w(a, b)) @ w(b, c)"],
    near_misses=["(y := x(a, b) @ w(b, c)) @ x(c, d), y", "(x(a, b) @ x(b, c)) @ x(c, d)"],
)
def reassociate_to_the_right(m: Match, inner: Value, a: Value, b: Value, c: Value) -> Result:
    """(a @ b) @ c == a @ (b @ c)"""
    return _stays_associated(m, inner) or _product(a, _product(b, c))


@rule(
    "MatMul(a, inner := MatMul(b, c))",
    rounding=rounds(ROUNDED_PRODUCTS, NOT_WHOLE, NO_ZEROS, IN_RANGE),
    examples=["x(a, b) @ (x(n, b, c) @ w(c, d))"],
    near_misses=["x(a, b) @ (y := x(b, c) @ w(c, d)), y"],
)
def reassociate_to_the_left(m: Match, a: Value, inner: Value, b: Value, c: Value) -> Result:
    """a @ (b @ c) == (a @ b) @ c"""
    return _stays_associated(m, inner) or _product(_product(a, b), c)


@rule(
    "Conv(inner := Conv(x, first), second)",
    rounding=rounds(NOT_WHOLE, IN_RANGE),
    examples=[
        "conv(conv(x(n, a, 7, 6), w(b, a, 3, 2), pad=1, stride=2), w(c, b, 1, 1))",
        "conv(conv(x(n, a, 7), w(b, a, 1)), w(c, b, 3), pad=2, dilation=2)",
    ],
    near_misses=[
        "conv(conv(x(n, a, 7), w(b, a, 3)), w(c, b, 3))",
        "conv(conv(x(n, a, 7), w(a, 1, 3), group=a), w(c, a, 1))",
        "conv(conv(x(n, a, 7), w(b, a, 1), stride=2), w(c, b, 3))",
    ],
)
def compose_convolutions(m: Match, inner: Value, x: Value, first: Value, second: Value) -> Result:
    """Two convolutions in a row, of which one is pointwise, are one"""
    if not (is_weighted(inner) and is_weighted(m.value)) or attrs(inner)["group"] != 1 or m.attrs["group"] != 1:
        return None
    windowed = inner if is_pointwise(m.value) else m.value if is_pointwise(inner) else None
    if windowed is None or m.shared(inner):
        return None
    shape = (second.shape[0], first.shape[1], *operands(windowed)[1].shape[2:])
    return redo(
        windowed,
        x,
        derived(shape, partial(np.einsum, "fm...,mc...->fc...", optimize=True), second, first, multiplies=True),
    )


def _simplifies_in_a_product(m: Match, term: Value, whole: Value) -> bool:
    is_smaller = sizes.product(term.shape) != sizes.product(whole.shape)
    return is_smaller or term.op in _SPREADING or (not m.shared(term) and layer_of(m, term) is not None)


@rule(
    "(MatMul | Conv)(total := (Add | Sub)(a, b), weights)",
    rounding=rounds(ROUNDED_SUMS, NOT_WHOLE, BOTH_SIGNS),
    examples=[
        "(x(n, 1, d) @ w(d, b) - x(a, b)) @ w(b, c)",
        "conv(conv(x(n, a, 5), w(b, a, 1)) + x(n, b, 5), w(c, b, 3), pad=1)",
        "conv(x(n, a, 4, 5) + Tanh(x(n, a, 1, 1)), w(b, a, 1, 1))",
    ],
    near_misses=[
        "conv(Tanh(x(n, a, 5)) + x(n, a, 1), w(b, a, 3), pad=1)",
        "(Tanh(x(n, a, b)) + x(n, a, 1)) @ w(b, c)",
        "(x(n, 1, b) - x(a, b)) @ w(b, c)",
        "(Exp(x(n, 1, b)) - x(a, b)) @ gain(b, c)",
    ],
)
def distribute_product(m: Match, total: Value, a: Value, b: Value, weights: Value) -> Result:
    """(a + b) @ w == a @ w + b @ w"""
    if not is_weighted(m.value) or m.shared(total) or is_constant(a) or is_constant(b):
        return None
    axis = channel_axis(m.value)
    terms = [reshape(v, *(1,) * (total.rank - v.rank), *v.shape) for v in (a, b)]
    by_position = m.node.op == "MatMul" or is_pointwise(m.value)
    needed = slice(axis, axis + 1 if by_position else None)
    if any(v.shape[needed] != total.shape[needed] for v in terms):
        return None
    if not any(_simplifies_in_a_product(m, v, total) for v in (a, b)):
        return None
    return redo(total, *(redo(m.value, v, weights) for v in terms))


@rule(
    "(MatMul | Conv)(joined := Concat(...), weights)",
    rounding=rounds(),
    examples=[
        "Concat(x(n, a), x(n, b), x(n, c), axis=1) @ w(a + b + c, d)",
        "conv(Concat(x(n, a, 5), x(n, 1, 5), Expand(x(n, b, 1), shape=(n, b, 5)), axis=1), w(c, a + b + 1, 3), pad=1)",
    ],
    near_misses=[
        "Concat(x(a, b), x(c, b), axis=0) @ w(b, d)",
        "conv(Concat(x(n, 1, 5), x(n, 3, 5), axis=1), w(4, 2, 3), group=2)",
    ],
)
def split_product_over_concat(m: Match, joined: Value, weights: Value) -> Result:
    """concat(a, b) @ w == a @ w[:k] + b @ w[k:]"""
    if not is_weighted(m.value):
        return None
    layer = layer_from(m, m.value)
    if attrs(joined)["axis"] % joined.rank != layer.axis or layer.groups != 1:
        return None
    parts = operands(joined)
    if not all(isinstance(part.shape[layer.axis], int) for part in parts):
        return None
    if any(part.op in _SPREADING for part in parts):  # Only those are worth parting from their neighbours.
        runs = [list(run) for _, run in groupby(parts, lambda part: part.op in _SPREADING and id(part))]
        parts = tuple(redo(joined, *run) if len(run) > 1 else run[0] for run in runs)
    if len(parts) > _MOST_PARTS:
        return Declined("the Concat has too many parts")
    terms, start = [], sizes.total([])
    for part in parts:
        count = part.shape[layer.axis]
        terms.append(redo(m.value, part, narrow(weights, 0 if m.node.op == "MatMul" else 1, start, count)))
        start += count
    # A plain part takes the bias and comes last, so that the sum is its epilogue.
    terms.sort(key=lambda term: operands(term)[0].op not in _SPREADING)
    terms[-1] = biased(terms[-1], layer.bias)
    return {layer.result: reduce(partial(apply, "Add"), terms)}


def _alike(a: Value, b: Value) -> bool:
    """Whether two products of one input can be computed side by side."""
    if b.op != a.op or not is_weighted(b) or operands(b)[0] is not operands(a)[0] or attrs(a) != attrs(b):
        return False
    return attrs(b).get("group", 1) == 1 and operands(a)[1].shape[2:] == operands(b)[1].shape[2:]


@rule(
    "(MatMul | Conv)(x, _)",
    rounding=EXACT,
    examples=[
        "(y := x(n, a, b)) @ w(b, c) + w(c), y @ w(b, d), y @ w(b, 2) + 1",
        "conv(y := x(n, a, 5), w(b, a, 3), pad=1) + w(b, 1), conv(y, w(c, a, 3), pad=1) + w(c, 5)",
    ],
    near_misses=[
        "conv(y := x(n, a, 5), w(b, a, 3), pad=1), conv(y, w(b, a, 3))",
        "conv(y := x(n, 4, 5), w(2, 2, 3), group=2), conv(y, w(2, 2, 3), group=2)",
        "(y := x(n, a)) @ w(a, b), y @ x(a, b)",
    ],
)
def merge_siblings(m: Match, x: Value) -> Result:
    """x @ a, x @ b == split(x @ concat(a, b))"""
    if not m.shared(x) or not is_weighted(m.value):
        return None
    products = [v for reader in m.users[x] for v in reader.outputs[:1] if _alike(m.value, v)]
    if len(products) < 2:
        return None
    layers = [layer_from(m, product) for product in products]
    axis, stacked = layers[0].axis, 1 if m.node.op == "MatMul" else 0
    widths = [layer.channels for layer in layers]
    # The guards of the fast methods see what a wide group of columns ignores, but not a narrow one.
    if m.target == "kernels" and sum(widths) > max(4 * min(widths), _TOO_NARROW_FOR_FAST_METHODS):
        return Declined("a narrow product could drown in the rounding of the wide ones")
    shape = replaced(layers[0].weights.shape, stacked, sum(widths))
    weights = derived(shape, lambda *parts: np.concatenate(parts, stacked), *(layer.weights for layer in layers))

    def joined_biases(*given: Array) -> Array:
        remaining = iter(given)
        each = (next(remaining).ravel() if layer.bias else 0 for layer in layers)
        return np.concatenate([np.broadcast_to(b, width) for b, width in zip(each, widths, strict=True)])

    biases = [layer.bias for layer in layers if layer.bias]
    bias = derived((shape[stacked], *(1,) * (x.rank - 1 - axis)), joined_biases, *biases) if biases else None
    y = biased(redo(m.value, x, weights), bias)
    return {layer.result: narrow(y, axis, sum(widths[:n]), widths[n]) for n, layer in enumerate(layers)}
