"""ONNX's Attention: its masks become one bias and one set of keys to keep, and the rest is FusedAttention."""

import functools
import math
from collections.abc import Sequence

from onnx import TensorProto

from tensmith.errors import ModelError
from tensmith.frontend.read.binding import reader
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import BOOL, FLOAT32, FLOAT64, HALVES, INT64
from tensmith.graph.nodes import Value, constant, size_constant
from tensmith.graph.sizes import Size
from tensmith.ops.build import apply, cast, narrow, reshape, transpose


def split_heads(x: Value, heads: int) -> Value:
    if x.rank == 3 and heads > 0:
        return transpose(reshape(x, *x.shape[:2], heads, x.shape[2] // heads), 0, 2, 1, 3)
    if x.rank != 4:
        raise ModelError("it takes tensors of rank 4, or of rank 3 and the numbers of heads")
    return x


def join_heads(x: Value) -> Value:
    return reshape(transpose(x, 0, 2, 1, 3), x.shape[0], x.shape[2], x.shape[1] * x.shape[3])


def _for_each_head(x: Value, heads: Size) -> Value:
    batch, own, keys, width = x.shape
    if own == heads:
        return x
    spread = apply("Expand", reshape(x, batch, own, 1, keys, width), shape=(batch, own, heads // own, keys, width))
    return reshape(spread, batch, heads, keys, width)


def _padded(mask: Value, keys: Size) -> Value:
    """Keys beyond the end of a mask are masked."""
    if mask.rank == 0 or facts.assume(sizes.equal(mask.shape[-1], keys)):
        return mask
    facts.require(sizes.at_least(keys, mask.shape[-1]), "a mask of {} is longer than {} keys", mask.shape[-1], keys)
    fill = constant(False if mask.dtype == BOOL else -math.inf, mask.dtype)
    return apply("Pad", mask, fill, pads=(*(0,) * (2 * mask.rank - 1), keys - mask.shape[-1]))


def positions(count: Size, first: Size = 0) -> Value:
    return apply("Range", start=first, limit=first + count, delta=1)


def visible(queries: Size, keys: Size, past: Size, lengths: Value | None, left: int, right: int) -> list[Value]:
    """The conditions under which a query sees a key, by their positions."""
    key, query = positions(keys), reshape(positions(queries, past), queries, 1)
    conditions = []
    if lengths is not None:
        lengths = reshape(lengths, sizes.product(lengths.shape), 1, 1, 1)
        conditions.append(apply("Less", key, lengths))
        query = apply("Add", query, apply("Sub", lengths, size_constant([queries], (), INT64)))
    if left >= 0:
        conditions.append(apply("GreaterOrEqual", key, apply("Sub", query, left)))
    if right >= 0:
        conditions.append(apply("LessOrEqual", key, apply("Add", query, right) if right else query))
    return conditions


@reader("Attention")
def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    outputs: Sequence[str],
    scale: float | None = None,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Value]:
    if (past_key is None) != (past_value is None) or not 0 <= qk_matmul_output_mode <= 3:
        raise ModelError("it needs past keys and values together, and an output mode from 0 to 3")
    joined, dtype = q.rank == 3, q.dtype
    q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    if past_key and past_value:
        k, v = apply("Concat", past_key, k, axis=2), apply("Concat", past_value, v, axis=2)
    queries, keys, past = q.shape[2], k.shape[2], past_key.shape[2] if past_key else 0
    conditions = visible(queries, keys, past, lengths, left_window_size, 0 if is_causal else right_window_size)
    bias = None
    if mask is not None and mask.dtype == BOOL:
        conditions.append(_padded(mask, keys))
    elif mask is not None:
        bias = _padded(mask, keys)
    y, *stages = attend(
        cast(q, FLOAT64) if softmax_precision == TensorProto.DOUBLE else q,
        k,
        v,
        bias,
        conditions,
        scale=scale,
        softcap=softcap,
        may_see_nothing=mask is not None or lengths is not None or left_window_size >= 0,
        in_stages=any(outputs[3:]),
    )
    y, *shown = (cast(x, dtype) for x in (join_heads(y) if joined else y, *stages[qk_matmul_output_mode:][:1]))
    return [y, k, v, *shown]


def attend(
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None,
    conditions: Sequence[Value],
    *,
    scale: float | None,
    softcap: float = 0.0,
    sinks: Value | None = None,
    may_see_nothing: bool = False,
    in_stages: bool = False,
) -> list[Value]:
    """The result for tensors of (batch, heads, tokens, depth), in at least 32 bits. With `in_stages`, `_stages` follow.

    A query sees the keys that meet all `conditions`. `sinks` are scores that take a share of the weight, for no value.
    """
    _, heads, _, depth = q.shape
    for x in (k, v):
        facts.require(sizes.equal(heads % x.shape[1], 0), "{} heads cannot share {} heads of keys", heads, x.shape[1])
    wide = FLOAT32 if q.dtype in HALVES else q.dtype
    q, k, v = (cast(x, wide) for x in (q, k, v))
    bias, sinks = (x and cast(x, wide) for x in (bias, sinks))
    if scale is None and isinstance(depth, int):
        scale = 1 / math.sqrt(max(depth, 1))
    elif scale is None:
        q, scale = apply("Div", q, apply("Sqrt", cast(size_constant([depth], (), INT64), wide))), 1.0
    keep = functools.reduce(functools.partial(apply, "And"), conditions) if conditions else None

    is_fused = not (softcap > 0 or sinks or in_stages)
    if not is_fused or not all(isinstance(x.shape[1], int) for x in (q, k, v)):
        k, v = _for_each_head(k, heads), _for_each_head(v, heads)
    if is_fused:
        return [apply("FusedAttention", q, k, v, bias, keep, scale=scale, nan_to_zero=may_see_nothing)]
    stages = _stages(apply("Mul", apply("MatMul", q, transpose(k, 0, 1, 3, 2)), scale), softcap, bias, keep, sinks)
    return [apply("MatMul", stages[3], v), *stages]


def _stages(scores: Value, softcap: float, bias: Value | None, keep: Value | None, sinks: Value | None) -> list[Value]:
    """The scores as they are, capped, masked, and as weights."""
    capped = apply("Mul", apply("Tanh", apply("Div", scores, softcap)), softcap) if softcap > 0 else scores
    masked = capped if bias is None else apply("Add", capped, bias)
    masked = masked if keep is None else apply("Where", keep, masked, constant(-math.inf, scores.dtype))
    if sinks is not None:
        column = apply("Expand", sinks, shape=(*masked.shape[:3], 1))
        weights = apply("Softmax", apply("Concat", masked, column, axis=3), axis=3)
        return [scores, capped, masked, narrow(weights, 3, 0, masked.shape[3])]
    sees_nothing = apply("Equal", apply("ReduceMax", masked, axes=(3,)), -math.inf)
    return [scores, capped, masked, apply("Where", sees_nothing, 0, apply("Softmax", masked, axis=3))]
