"""Attention, recognised by its structure, and what can be left out of it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from tensmith.graph import sizes
from tensmith.graph.nodes import Value
from tensmith.graph.sizes import Shape
from tensmith.ops.build import apply, matrix_transpose, reshape
from tensmith.rewrite.algebra import unscaled
from tensmith.rewrite.axes import static
from tensmith.rewrite.constants import derived, is_constant, scalar, uniform
from tensmith.rewrite.linear import NOT_REAL, REALS, Layer, biased, layer_of
from tensmith.rewrite.rounding import (
    EXACT,
    IN_RANGE,
    NOT_WHOLE,
    is_power_of_two,
    rounds,
)
from tensmith.rewrite.rule import SHARED, Declined, Match, Result, attrs, operands, redo, rule, simplification

# More steps than any exporter puts between the product and the softmax.
_DEPTH = 8
# A score filled with this or less weighs exactly nothing beside any real one, as if it were -inf.
_MASKED = -1e30


@dataclass(frozen=True)
class _Scores:
    """where(keep, q @ kt * scale, fill) + bias, of `shape`. The graph may have grouped its leading axes otherwise."""

    q: Value
    kt: Value
    shape: Shape
    scale: float = 1
    keep: Value | None = None
    fill: float = -np.inf
    bias: Value | None = None

    def shaped_like(self, value: Value) -> _Scores | None:
        if self.shape == value.shape:
            return self
        if self.keep or self.bias or not self.q.shape[:-2] == self.kt.shape[:-2] == self.shape[:-2]:
            return None
        q, kt = (reshape(x, *value.shape[:-2], *x.shape[-2:]) for x in (self.q, self.kt))
        return replace(self, q=q, kt=kt, shape=value.shape)

    def times(self, factor: float) -> _Scores:
        with np.errstate(over="ignore"):
            fill = float(np.multiply(self.fill, factor, dtype=self.q.dtype))
        return replace(self, scale=self.scale * factor, fill=fill, bias=self.bias and apply("Mul", self.bias, factor))

    def plus(self, bias: Value) -> _Scores:
        return replace(self, bias=bias if self.bias is None else apply("Add", self.bias, bias))

    def masked(self, keep: Value, fill: float) -> _Scores | None:
        if self.keep and fill != self.fill:
            return None
        bias = self.bias and apply("Where", keep, self.bias, 0)
        return replace(self, keep=apply("And", self.keep, keep) if self.keep else keep, fill=fill, bias=bias)


def _scores(m: Match, value: Value, depth: int = _DEPTH) -> _Scores | None:
    if not depth or value.node is None or m.shared(value):
        return None
    if value.op == "MatMul":
        q, kt = operands(value)
        return None if is_constant(kt) and kt.rank == 2 else _Scores(q, kt, value.shape)
    if value.op == "Reshape":
        inner = operands(value)[0]
        return _scores(m, inner, depth - 1) if inner.shape[-2:] == value.shape[-2:] else None

    def below(inner: Value) -> _Scores | None:
        found = _scores(m, inner, depth - 1) if inner.shape == value.shape else None
        return found and found.shaped_like(value)

    factor, rest = unscaled(value)
    if rest is not value:
        found = _scores(m, rest, depth - 1)
        # The factor would be multiplied into a sum, whose terms may cancel exactly.
        parts_a_sum = found and found.bias and not is_power_of_two(factor) and not m.is_rounded(rest)
        return found.times(factor) if found and not parts_a_sum else None
    if value.op == "Add":
        for inner, bias in (operands(value), operands(value)[::-1]):
            if inner is not bias and (found := below(inner)):
                return found.plus(bias)
    if value.op == "Where":
        condition, then, otherwise = operands(value)
        if (fill := uniform(otherwise)) is not None and (found := below(then)):
            return found.masked(condition, fill)
        if (fill := uniform(then)) is not None and (found := below(otherwise)):
            return found.masked(apply("Not", condition), fill)
    return None


def _unguarded(m: Match, weights: Value) -> Value | None:
    """p, if `weights` is where(isnan(p), 0, p) and nothing else reads p."""
    if weights.op != "Where":
        return None
    test, zero, p = operands(weights)
    if test.op == "Equal":
        zero, p = p, zero
    guards = test.op in ("IsNaN", "Equal") and set(operands(test)) == {p} and scalar(zero) == 0
    return p if guards and p.shape == weights.shape and len(m.users[p]) == 2 else None


_QK = "x(n, 2, a, c) @ x(n, 2, c, b)"
_V = "x(n, 2, b, d)"


@simplification(
    "MatMul(weights := (Softmax | Where | Reshape)(...), v)",
    rounding=rounds(),
    examples=[
        f"Softmax({_QK} / 3 + x(n, 1, 1, b)) @ {_V}",
        f"Softmax(Where(flags(n, 1, a, b), -1e30, {_QK} + x(a, b)) * 0.5 + x(b)) @ {_V}",
        f"Softmax(Where(flags(a, b), Where(flags(n, 1, 1, b), {_QK}, -9.0) + x(b), -9.0)) @ {_V}",
        f"Where(IsNaN(p := Softmax({_QK} + Where(flags(a, 1), floats(0), -inf))), 0, p) @ {_V}",
        f"Softmax(Where(flags(a, 1), {_QK}, -inf)) @ {_V}",
        "Softmax(((x(2 * n, a, c) @ x(2 * n, c, b)).reshape(n, 2, a, b) + x(n, 1, a, b)).reshape(2 * n, a, b))"
        " @ x(2 * n, b, d)",
        "Softmax(x(a, c) @ x(n, c, b)) @ x(1, b, d)",
    ],
    near_misses=[
        f"Softmax({_QK}, axis=2) @ {_V}",
        f"Softmax(Tanh({_QK})) @ {_V}",
        f"Softmax(({_QK} + x(a, b)) / 3) @ {_V}",
        f"Softmax({_QK} * x(b)) @ {_V}",
        f"(p := Softmax({_QK})) @ {_V}, p",
        f"Where(IsNaN(p := Softmax({_QK})), 1, p) @ {_V}",
        f"Softmax(Where(flags(a, b), Where(flags(b), {_QK}, -inf), -9.0)) @ {_V}",
    ],
)
def recognise_attention(m: Match, weights: Value, v: Value) -> Result:
    """softmax(mask(q @ k^T * scale)) @ v is one operator, which stores no scores"""
    outer = weights
    if weights.op == "Reshape" and operands(weights)[0].shape[-2:] == weights.shape[-2:]:
        weights = operands(weights)[0]
    p = _unguarded(m, weights) or weights
    if p.op != "Softmax":
        return None
    if m.shared(outer, weights):
        return SHARED
    return _fused(m, p, outer.shape, v, nan_to_zero=p is not weights)


def _fused(m: Match, p: Value, shape: Shape, v: Value, nan_to_zero: bool) -> Result:
    """p.reshape(shape) @ v, for a Softmax p."""
    if attrs(p)["axis"] % p.rank != p.rank - 1:
        return Declined("the softmax is not over the keys")
    if p.dtype not in REALS:
        return NOT_REAL
    if (scores := _scores(m, operands(p)[0])) is None:
        return Declined("the scores are not a scaled and masked product that nothing else reads")
    if scores.shape != shape:
        if v.shape[:-2] != shape[:-2]:
            return Declined("the values are broadcast over axes that are grouped in another way than the scores'")
        v = reshape(v, *scores.shape[:-2], *v.shape[-2:])
    rank = max(len(scores.shape), v.rank)
    q, kt, v = (reshape(x, *(1,) * (rank - x.rank), *x.shape) for x in (scores.q, scores.kt, v))
    settings = {"scale": float(scores.scale), "nan_to_zero": nan_to_zero}
    fill = float(scores.fill) if scores.keep else -np.inf
    y = apply("FusedAttention", q, matrix_transpose(kt), v, scores.bias, scores.keep, fill=fill, **settings)
    return reshape(y, *m.value.shape)


@simplification(
    "Where(lost := IsNaN(...), zero, y := MatMul(...))",
    rounding=rounds(),
    examples=[f"Where(IsNaN(ReduceSum(p := Softmax(Where(flags(a, 1), {_QK}, -inf)), axes=(3,))), 0, p @ {_V})"],
    near_misses=[f"Where(IsNaN(ReduceSum(p := Softmax(Where(flags(a, 1), {_QK}, -inf)), axes=(1,))), 0, p @ x(b, b))"],
)
def guard_weights_not_result(m: Match, lost: Value, zero: Value, y: Value) -> Result:
    """A row of a softmax is NaN throughout or nowhere, so attention that clears such rows of its result is fused too"""
    (p, v), (total,) = operands(y), operands(lost)
    if p.op != "Softmax" or total.op != "ReduceSum" or operands(total)[0] is not p or scalar(zero) != 0:
        return None
    along_rows = attrs(total)["axes"] == (attrs(p)["axis"] % p.rank,) == (p.rank - 1,) and attrs(total)["keepdims"]
    if not along_rows or m.shared(y) or len(m.users[p]) > 2 or y.shape != m.value.shape:
        return None
    return _fused(m, p, p.shape, v, nan_to_zero=True)


def _without_factor(m: Match, x: Value) -> tuple[float, Value]:
    """Takes a factor out from under any views."""
    if x.op in ("Transpose", "Reshape") and not m.shared(x):
        factor, rest = _without_factor(m, operands(x)[0])
        return (factor, redo(x, rest)) if factor != 1 else (1, x)
    return unscaled(x)


@simplification(
    "FusedAttention(q, k, ...)",
    rounding=rounds(IN_RANGE),
    examples=["FusedAttention(x(n, a, c) * 3, (x(n, c, b) / 2).transpose(0, 2, 1), x(n, b, d), x(b), scale=0.5)"],
    near_misses=["FusedAttention(x(n, a, c) * w(c), x(n, b, c), x(n, b, d) * 2, scale=0.5)"],
)
def gather_attention_scales(m: Match, q: Value, k: Value) -> Result:
    """(q * a) @ (k * b)^T == q @ k^T * (a * b)"""
    (a, q), (b, k) = _without_factor(m, q), _without_factor(m, k)
    return None if a == b == 1 else redo(m.value, q, k, *m.node.inputs[2:], scale=m.attrs["scale"] * a * b)


def _unrepeated(x: Value) -> Value:
    """Keys or values from before their heads were repeated."""
    spread = operands(x)[0] if x.op == "Reshape" else x
    if spread.op != "Expand" or x.rank < 3:
        return x
    own, batch, tail = operands(spread)[0], x.shape[:-3], x.shape[-2:]
    groups = own.shape[-4] if spread is not x and own.rank > 3 else 1
    expected = (*batch, 1, *tail) if spread is x else (*batch, groups, 1, *tail)
    keeps_batch = spread.shape[: len(batch)] == batch and spread.shape[-2:] == tail and spread.rank == own.rank
    if own.shape == expected and keeps_batch and isinstance(groups, int) and isinstance(x.shape[-3], int):
        return reshape(own, *batch, groups, *tail) if spread is x or spread.shape[-4] == groups else x
    return x


_REPEATED = "Expand(x(n, 2, 1, b, {0}), shape=(n, 2, 3, b, {0})).reshape(n, 6, b, {0})"
_TILED = "Expand(x(n, 1, 2, b, {0}), shape=(n, 3, 2, b, {0})).reshape(n, 6, b, {0})"


@simplification(
    "FusedAttention(q, k, v, ...)",
    rounding=EXACT,
    examples=[
        f"FusedAttention(x(n, 6, a, c), {_REPEATED.format('c')}, {_REPEATED.format('d')}, scale=0.5)",
        "FusedAttention(x(3, a, c), y := Expand(x(1, b, c), shape=(3, b, c)), y, scale=0.5)",
    ],
    near_misses=[f"FusedAttention(x(n, 6, a, c), {_TILED.format('c')}, {_TILED.format('d')}, scale=0.5)"],
)
def share_grouped_heads(m: Match, q: Value, k: Value, v: Value) -> Result:
    """Keys and values that are repeated for a group of heads are read in place"""
    keys, values = _unrepeated(k), _unrepeated(v)
    if keys is k or values is v or keys.shape[-3] != values.shape[-3] or q.shape[-3] != k.shape[-3]:
        return None
    return redo(m.value, q, keys, values, *m.node.inputs[3:])


@simplification(
    "FusedAttention(q, k, v, ...)",
    rounding=EXACT,
    examples=[
        "FusedAttention(x(n, a, c), x(n, b, c), x(n, b, d), Expand(x(n, 1, b), shape=(n, a, b)), scale=0.5)",
        "FusedAttention(x(a, c), x(b, c), x(b, d), floats([0] * b), Expand(true, shape=(a, b)), scale=0.5)",
    ],
    near_misses=["FusedAttention(x(n, a, c), x(n, b, c), x(n, b, d), floats(-inf), scale=0.5)"],
)
def simplify_masks(m: Match, q: Value, k: Value, v: Value) -> Result:
    """Attention broadcasts its masks itself, and needs none that masks nothing"""
    masks = (*m.node.inputs[3:], None, None)[:2]
    simpler = [
        None if mask is None or uniform(mask) == idle else operands(mask)[0] if mask.op == "Expand" else mask
        for mask, idle in zip(masks, (0, True), strict=True)
    ]
    return None if tuple(simpler) == masks else redo(m.value, q, k, v, *simpler)


def _projection(m: Match, heads: Value) -> Layer | None:
    """The layer whose result was cut into `heads`, of shape (batch, heads, keys, depth)."""
    if heads.op != "Transpose" or attrs(heads)["perm"] != (0, 2, 1, 3) or operands(heads)[0].op != "Reshape":
        return None
    cut = operands(heads)[0]
    layer = layer_of(m, operands(cut)[0])
    if not layer or layer.product.op != "MatMul" or not layer.has_channel_bias or m.shared(heads, cut, layer.result):
        return None
    return layer if layer.result.shape == (*cut.shape[:2], cut.shape[2] * cut.shape[3]) else None


_HEADS = "({} @ w(c, 8) + w(8)).reshape(n, b, 2, 4).transpose(0, 2, 1, 3)"
_KEYS_AND_VALUES = f"{_HEADS.format('(y := x(n, b, c))')}, {_HEADS.format('y')}"


@rule(
    "FusedAttention(q, k, v, ...)",
    rounding=rounds(NOT_WHOLE),
    examples=[
        f"FusedAttention(x(n, 2, 1, 4), {_KEYS_AND_VALUES}, x(n, 1, 1, b), scale=0.5)",
        f"FusedAttention(x(n, 2, 3, 4), {_KEYS_AND_VALUES}, x(2, 1, b), flags(3, 1), scale=0.5, nan_to_zero=True)",
    ],
    near_misses=[
        f"FusedAttention(x(n, 2, 1, 4), {_KEYS_AND_VALUES}, None, flags(b), scale=0.5, fill=-1.0)",
        f"FusedAttention(x(n, 2, n, 4), {_KEYS_AND_VALUES}, scale=0.5)",
    ],
)
def project_queries_not_keys(m: Match, q: Value, k: Value, v: Value) -> Result:
    """softmax(q @ (x @ K)^T) @ (x @ V) == softmax((q @ K^T) @ x^T) @ x @ V, which is less work for few queries"""
    keys, values, masks = _projection(m, k), _projection(m, v), m.node.inputs[3:]
    if not keys or not values or not q.shape[:2] == k.shape[:2] == v.shape[:2]:
        return None
    if (numbers := static(*q.shape[1:], v.shape[-1])) is None or numbers[1] >= numbers[2]:
        return None
    heads, queries, _, width = numbers
    # The keys' bias shifts each row of scores as a whole, and softmax ignores that, unless some are filled in.
    if keys.bias and masks[1:] and m.attrs["fill"] > _MASKED:
        return Declined("the masked scores are finite, so the bias of the keys matters")
    batch, inner, x, table = q.shape[0], keys.x.shape[-1], values.x, values.weights
    bias = values.bias and derived((heads * width,), lambda b: np.broadcast_to(b.ravel(), heads * width), values.bias)
    # The values' bias comes out whole if the weights sum to 1. Where they may all be 0, a column of ones sums them.
    if bias and (m.attrs["nan_to_zero"] or sizes.bounds(x.shape[1])[0] < 1):
        x = apply("Pad", x, 1, pads=(0, 0, 0, 0, 0, 1))
        table, bias = derived((table.shape[0] + 1, heads * width), lambda w, b: np.vstack([w, b]), table, bias), None

    def by_head(weights: Value, *order: int) -> Value:
        shape = (weights.shape[0], heads, weights.shape[1] // heads)
        return derived(
            tuple(shape[axis] for axis in order),
            lambda w: np.ascontiguousarray(w.reshape(len(w), heads, -1).transpose(order)),
            weights,
        )

    wide = apply("MatMul", q, by_head(keys.weights, 1, 2, 0))
    if all(set(mask.shape[-3:-1]) <= {1} for mask in masks if mask):  # The heads can then be rows of one product.
        wide = reshape(wide, batch, 1, heads * queries, inner)
    mixed = redo(m.value, wide, *(reshape(y, batch, 1, *y.shape[1:]) for y in (keys.x, x)), *masks)
    y = apply("MatMul", reshape(mixed, batch, heads, queries, x.shape[-1]), by_head(table, 1, 0, 2))
    return biased(y, bias and reshape(bias, heads, 1, width))
