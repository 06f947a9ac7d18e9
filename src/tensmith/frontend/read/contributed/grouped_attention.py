"""GroupQueryAttention, with which generative models attend to their cache and extend it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tensmith.errors import ModelError
from tensmith.frontend.read.binding import contributed
from tensmith.frontend.read.contributed.rotary import counted_from, turned
from tensmith.frontend.read.operators.attention import attend, join_heads, split_heads
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import INT64
from tensmith.graph.nodes import Value, constant, size_constant
from tensmith.graph.sizes import Size
from tensmith.ops.build import apply, cast, narrow, reshape
from tensmith.ops.tensor import NotNative
from tensmith.runtime.program import UNUSUAL_DATA

if TYPE_CHECKING:
    from tensmith.frontend.read.scope import Scope


def _number(size: Size) -> Value:
    return size_constant([size], (), INT64)


def _between(values: Value, low: Size, end: Size, blame: str = "") -> Value:
    """The same integers, checked at run time."""
    shift = size_constant([low], (), values.dtype)
    checked = apply("CheckPositions", apply("Sub", values, shift), extent=end - low, blame=blame)
    return apply("Add", checked, _number(low))


def _assume_unpadded(last: Value, total: Size) -> bool:
    """Whether to take it that a lone sequence has no padding. Where only the data can tell, a kernel must check it."""
    known = facts.current()
    if not facts.assume(sizes.equal(last.shape[0], 1)):
        return False
    if last.data is not None:
        return facts.assume(sizes.equal(last.data.item(), total - 1))
    return not known.general and UNUSUAL_DATA not in known.example


def _placed(past: Value, new: Value, starts: Value, length: Size) -> Value:
    """Each sequence's past up to its start, then its new rows, then zeros."""
    longer = apply("Pad", past, pads=(0, 0, 0, 0, 0, 0, length - past.shape[2], 0))
    is_past = apply(
        "Less",
        reshape(apply("Range", start=0, limit=length, delta=1), length, 1),
        reshape(starts, starts.shape[0], 1, 1, 1),
    )
    return apply("TensorScatter", apply("Where", is_past, longer, 0), new, starts, axis=2)


@contributed("GroupQueryAttention")
def group_query_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    seqlens_k: Value | None = None,
    total_sequence_length: Value | None = None,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    scope: Scope,
    outputs: Sequence[str],
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    sliding_window_cache: int = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
) -> list[Value | None]:
    if not (seqlens_k and total_sequence_length):
        raise ModelError("its inputs 'seqlens_k' and 'total_sequence_length' are missing")
    if sliding_window_cache or k_quant_type != "NONE" or v_quant_type != "NONE":
        raise NotNative("Tensmith has no windowed or quantized cache")
    if query.rank != 3 or min(num_heads, kv_num_heads) < 1:
        raise ModelError("it needs queries of rank 3, and at least one head")
    if key and value:
        q, k, v = split_heads(query, num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    else:
        packed = split_heads(query, num_heads + 2 * kv_num_heads)
        q = narrow(packed, 1, 0, num_heads)
        k, v = (narrow(packed, 1, num_heads + n * kv_num_heads, kv_num_heads) for n in (0, 1))
    if q_norm_weight and k_norm_weight:
        q = apply("RMSNormalization", q, q_norm_weight, epsilon=q_norm_epsilon or qk_norm_epsilon)
        k = apply("RMSNormalization", k, k_norm_weight, epsilon=k_norm_epsilon or qk_norm_epsilon)

    batch, _, tokens, _ = q.shape
    (total,), held = scope.sizes_of(total_sequence_length), past_key.shape[2] if past_key else 0
    facts.require(sizes.at_least(total, tokens), "a total length of {} cannot include {} new tokens", total, tokens)
    last = reshape(seqlens_k, batch)
    if bool(past_key) != bool(past_value) or any(x and x.rank != 4 for x in (past_key, past_value)):
        raise ModelError("it needs past keys and values together, each of rank 4")
    if past_value:
        facts.same(held, past_value.shape[2], "the lengths of the past keys and values")
    is_appended = not query_seqlens and (held == 0 or _assume_unpadded(last, total))
    is_appended = is_appended and facts.assume(sizes.equal(total, held + tokens))
    # Only a first prompt may be padded at its end.
    is_prompt = sizes.equal(total, tokens)
    start: Value | Size
    if is_appended:
        start, last = (
            held,
            _between(last, sizes.select(is_prompt, 0, total - 1), total, "" if held == 0 else UNUSUAL_DATA),
        )
        first = _number(held)
    elif query_seqlens:
        last = _between(last, 0, total)
        first = apply("Sub", apply("Add", last, 1), _between(reshape(query_seqlens, batch), 0, tokens + 1))
        start = first = _between(first, 0, held + 1)
    else:
        last = _between(last, sizes.select(is_prompt, 0, tokens - 1), sizes.minimum(total, held + tokens))
        start = first = apply("Max", apply("Sub", last, _number(tokens - 1)), 0)
    places = counted_from(first, tokens)

    if do_rotary:
        if not (cos_cache and sin_cache):
            raise ModelError("with do_rotary, it needs the inputs 'cos_cache' and 'sin_cache'")
        positions = position_ids or (places if isinstance(start, Value) else start)
        q, k = (turned(x, cos_cache, sin_cache, positions, rotary_interleaved) for x in (q, k))
    if past_key and past_value and isinstance(start, Value):
        length = sizes.maximum(total, held)
        k, v = _placed(past_key, k, start, length), _placed(past_value, v, start, length)
    elif past_key and past_value:
        k, v = apply("Concat", past_key, k, axis=2), apply("Concat", past_value, v, axis=2)
    else:
        facts.require(is_prompt, "without a past, its total length of {} must be its {} tokens", total, tokens)

    at_key = apply("Range", start=0, limit=total, delta=1)
    if isinstance(start, Value):
        at_query = reshape(places, batch, 1, tokens, 1)
    else:
        at_query = reshape(apply("Range", start=start, limit=start + tokens, delta=1), tokens, 1)
    conditions = [apply("LessOrEqual", at_key, at_query)] if causal else []
    if local_window_size >= 0:
        conditions.append(apply("GreaterOrEqual", at_key, apply("Sub", at_query, local_window_size - 1)))
    conditions.append(apply("LessOrEqual", at_key, reshape(last, batch, 1, 1, 1)))
    sinks = reshape(head_sink, num_heads, 1, 1) if head_sink else constant(0, q.dtype) if smooth_softmax == 1 else None
    y, *stages = attend(
        q,
        narrow(k, 2, 0, total),
        narrow(v, 2, 0, total),
        attention_bias,
        conditions,
        scale=scale or None,
        softcap=softcap,
        sinks=sinks,
        may_see_nothing=local_window_size >= 0,
        in_stages=any(outputs[3:]),
    )
    shown = cast(stages[1 + qk_output], q.dtype) if stages and qk_output in (1, 2) else None
    for condition in conditions if shown and qk_output == 1 else ():
        shown = apply("Where", condition, shown, 0)
    return [join_heads(cast(y, q.dtype)), k, v, shown]
