"""Attention as one operator, so that a back end can compute it in tiles."""

from typing import Any

from tensmith.graph import sizes
from tensmith.graph.nodes import Value
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.build import apply, matrix_transpose, reshape
from tensmith.ops.registry import composite
from tensmith.ops.tensor import follow


def _flops(y: Value, q: Value, k: Value, *others: Value | None, **attrs: Any) -> Size:
    return 2 * sizes.product(y.shape[:-1]) * k.shape[-2] * (q.shape[-1] + y.shape[-1])


@composite("FusedAttention", flops=_flops)
def attention(
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None = None,
    keep: Value | None = None,
    *,
    scale: float,
    fill: float = float("-inf"),
    nan_to_zero: bool = False,
) -> Value:
    """softmax(where(keep, q @ k^T * scale, fill) + bias) @ v.

    q is (..., queries, depth), k is (..., keys, depth) and v is (..., keys, width), all of one rank. The leading axes
    broadcast, except that k and v may have a divisor of q's number of heads, the last of those axes. With
    `nan_to_zero`, a row whose weights are NaN, as when every key is masked, gives 0.
    """
    k, v = (repeat_heads(x, q) for x in (k, v))
    scores = apply("Mul", apply("MatMul", q, matrix_transpose(k)), scale)
    if keep is not None:
        scores = apply("Where", keep, scores, fill)
    weights = apply("Softmax", scores if bias is None else apply("Add", scores, bias), axis=-1)
    y = apply("MatMul", weights, v)
    return apply("Where", apply("IsNaN", apply("ReduceSum", weights, axes=(q.rank - 1,))), 0, y) if nan_to_zero else y


def _shares_heads(own: Shape, stack: Shape) -> bool:
    return bool(own) and isinstance(own[-1], int) and isinstance(stack[-1], int) and 1 < own[-1] < stack[-1]


def head_in(own: Shape, stack: Shape, head: Shape) -> Shape:
    """Where a head of the result's `stack` is among an operand's `own` leading axes, which may broadcast or share."""
    if _shares_heads(own, stack):
        head, stack = (*head[:-1], head[-1] // (stack[-1] // own[-1])), (*stack[:-1], own[-1])
    return follow(own, stack, head)


def repeat_heads(x: Value, q: Value) -> Value:
    """Keys or values of grouped heads, with one head for each of the queries'."""
    if not _shares_heads(x.shape[:-2], q.shape[:-2]):
        return x
    (*batch, own, keys, width), heads = x.shape, q.shape[-3]
    spread = apply("Expand", reshape(x, *batch, own, 1, keys, width), shape=(*batch, own, heads // own, keys, width))
    return reshape(spread, *batch, heads, keys, width)
