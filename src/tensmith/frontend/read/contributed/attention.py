"""ONNX Runtime's Attention and its multi-head forms. They add their mask of padding, as the exported models did."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensmith.errors import ModelError
from tensmith.frontend.read.binding import contributed
from tensmith.frontend.read.operators.attention import attend, join_heads, positions, split_heads, visible
from tensmith.frontend.read.scope import Scope
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import FLOAT32, INT64, arithmetic_type
from tensmith.graph.nodes import Value, constant, size_constant
from tensmith.graph.sizes import Size
from tensmith.ops.build import apply, cast, narrow, reshape

_ROTARY_BASE = 10000.0


def _unpadded(mask: Value, batch: Size, queries: Size, keys: Size) -> Value:
    """Which keys count, from any form of mask."""
    if mask.rank == 1:  # The ends, then perhaps the starts. A list of 3 * batch + 2 has offsets for packing there.
        (count,), mask, key = mask.shape, cast(mask, INT64), positions(keys)
        fits = sizes.any_of(*(sizes.equal(count, n) for n in (batch, 2 * batch, 3 * batch + 2)))
        facts.require(fits, "a mask of {} lengths does not fit a batch of {}", count, batch)
        within = apply("Less", key, reshape(narrow(mask, 0, 0, batch), batch, 1, 1, 1))
        if count == batch:
            return within
        has_starts = sizes.equal(count, 2 * batch)
        starts = apply("Mul", narrow(mask, 0, has_starts * batch, batch), size_constant([has_starts], (), INT64))
        return apply("And", within, apply("GreaterOrEqual", key, reshape(starts, batch, 1, 1, 1)))
    if mask.rank == 4:  # It is made for the longest sequence.
        shorter = sizes.minimum(*mask.shape[2:])
        facts.require(sizes.at_least(shorter, keys), "a mask for {} tokens does not cover {}", shorter, keys)
        facts.require(sizes.at_least(keys, queries), "such a mask needs keys for all {} queries", queries)
        mask = narrow(narrow(mask, 2, keys - queries, queries), 3, 0, keys)
    elif mask.rank in (2, 3):
        mask = reshape(mask, mask.shape[0], *(1,) * (4 - mask.rank), *mask.shape[1:])
    else:
        raise ModelError(f"its mask has rank {mask.rank}")
    return apply("Greater", mask, 0)


def _attended(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    bias: Value | None,
    past: Size,
    *,
    with_scores: bool = False,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> tuple[Value, Value | None]:
    """The joined heads, and the masked scores."""
    (batch, _, queries, _), keys, wide = q.shape, k.shape[2], arithmetic_type(q.dtype)
    if mask:
        padding = apply("Where", _unpadded(mask, batch, queries, keys), 0, constant(mask_filter_value, wide))
        bias = apply("Add", cast(bias, wide), padding) if bias else padding
    if keys != past + queries:  # A lone query sees every key.
        past = sizes.select(sizes.equal(queries, 1), keys, past)
    conditions = visible(queries, keys, past, None, -1, 0) if unidirectional else []
    y, *stages = attend(q, k, v, bias, conditions, scale=scale or None, in_stages=with_scores)
    scores = cast(apply("Max", stages[2], float(np.finfo(FLOAT32).min)), q.dtype) if stages else None
    return join_heads(cast(y, q.dtype)), scores


def _held(scope: Scope, past: Value, count: Value | None, new: Size) -> Size:
    """How many tokens a cache holds. With a `count`, it is a buffer of fixed length."""
    if count is None:
        return past.shape[-2]
    (held,), room = scope.sizes_of(count), past.shape[-2]
    fits = sizes.all_of(sizes.at_least(held, 0), sizes.at_least(room, held + new))
    facts.require(fits, "{} past tokens and {} new ones do not fit in a cache of {}", held, new, room)
    return sizes.maximum(held, 0)


def _extended(past: Value, new: Value, held: Size, is_buffer: bool) -> Value:
    if past.rank != 4:
        raise ModelError("its past must be (batch, heads, tokens, depth)")
    if not is_buffer:
        return apply("Concat", past, new, axis=2)
    starts = apply("Expand", size_constant([held], (), INT64), shape=past.shape[:1])
    return apply("TensorScatter", past, new, starts, axis=2)


def _thirds(x: Value, widths: Sequence[Size] = ()) -> list[Value]:
    """Queries, keys and values that lie side by side along the last axis."""
    widths = widths or (x.shape[-1] // 3,) * 3
    fits = sizes.all_of(int(len(widths) == 3), *(sizes.at_least(width, 0) for width in widths))
    facts.require(fits, "it needs one size each for its queries, keys and values, none of them negative")
    facts.same(x.shape[-1], sizes.total(widths), "the widths of its projection and of the three parts")
    return [narrow(x, -1, sizes.total(widths[:n]), width) for n, width in enumerate(widths)]


def _turned(x: Value, first: Size, width: Size) -> Value:
    tokens = x.shape[2]
    exponents = apply(
        "Div", cast(positions(width // 2), FLOAT32), cast(size_constant([width // -2], (), INT64), FLOAT32)
    )
    rates = apply("Pow", constant(_ROTARY_BASE, FLOAT32), exponents)
    angles = apply("Mul", reshape(cast(positions(tokens, first), FLOAT32), 1, tokens, 1), rates)
    cos, sin = (cast(apply(wave, angles), x.dtype) for wave in ("Cos", "Sin"))
    return apply("RotaryEmbedding", x, cos, sin, rotary_embedding_dim=width)


def self_attention(
    projected: Value,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    scope: Scope,
    num_heads: int,
    qkv_hidden_sizes: tuple[int, ...] = (),
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    **attrs: Any,
) -> list[Value]:
    """All of Attention that follows its projection: the output, and the present keys and values as one tensor."""
    if projected.rank != 3 or num_heads < 1 or (past and (past.rank != 5 or sizes.equal(past.shape[0], 2) == 0)):
        raise ModelError(
            "it needs an input of rank 3, a head at least, and any past as (2, batch, heads, tokens, depth)"
        )
    if past and past_present_share_buffer and not past_sequence_length:
        raise ModelError("its input 'past_sequence_length' is missing")
    q, k, v = (split_heads(x, num_heads) for x in _thirds(projected, qkv_hidden_sizes))
    tokens, count = q.shape[2], past_sequence_length if past_present_share_buffer else None
    held = _held(scope, past, count, tokens) if past else 0
    if do_rotary and rotary_embedding_dim < 0:
        raise ModelError("its rotary_embedding_dim is negative")
    if do_rotary:
        q, k = (_turned(x, held, rotary_embedding_dim or x.shape[3]) for x in (q, k))
    if past:
        facts.same(past.shape[0], 2, "the parts of the past that are given and needed")
        halves = (reshape(narrow(past, 0, n, 1), *past.shape[1:]) for n in (0, 1))
        k, v = (_extended(half, new, held, bool(count)) for half, new in zip(halves, (k, v), strict=True))
    y, _ = _attended(
        q, narrow(k, 2, 0, held + tokens), narrow(v, 2, 0, held + tokens), mask_index, attention_bias, held, **attrs
    )
    if sizes.equal(k.shape[3], v.shape[3]) == 0:
        return [y]
    return [y, apply("Concat", *(reshape(x, 1, *x.shape) for x in (k, v)), axis=0)]


@contributed("Attention")
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    scope: Scope,
    num_heads: int,
    qkv_hidden_sizes: tuple[int, ...] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Value]:
    projected = scope.standard("MatMul", x, weights)
    return self_attention(
        apply("Add", projected, bias) if bias else projected,
        mask_index,
        past,
        attention_bias,
        past_sequence_length,
        scope=scope,
        num_heads=num_heads,
        qkv_hidden_sizes=qkv_hidden_sizes,
        unidirectional=unidirectional,
        scale=scale,
        mask_filter_value=mask_filter_value,
        do_rotary=do_rotary,
        rotary_embedding_dim=rotary_embedding_dim,
        past_present_share_buffer=past_present_share_buffer,
    )


def _unpacked(x: Value, count: int) -> list[Value]:
    """The parts of (batch, tokens, heads, count, depth), with their heads joined."""
    batch, tokens, heads, parts, depth = x.shape
    facts.same(parts, count, "the numbers of packed tensors given and needed")
    return [reshape(narrow(x, 3, n, 1), batch, tokens, heads * depth) for n in range(count)]


def _in_heads(query: Value, key: Value | None, value: Value | None, bias: Value | None, heads: int) -> list[Value]:
    if key and value:
        parts = [query, key, value]
    elif key and key.rank == 5:
        parts = [query, *_unpacked(key, 2)]
    elif not (key or value) and query.rank in (3, 5):
        parts = _unpacked(query, 3) if query.rank == 5 else _thirds(query)
    else:
        raise ModelError("its keys and values must be given apart, packed together, or packed with the queries")
    if parts[0].rank != 3 or heads < 1:
        raise ModelError("it needs queries of rank 3, and at least one head")
    if bias:  # Keys and values whose heads are apart come from a cache, and have had theirs.
        width = parts[0].shape[2]
        offsets = _thirds(bias, (width, width, bias.shape[-1] - 2 * width))
        parts = [apply("Add", x, offset) if x.rank == 3 else x for x, offset in zip(parts, offsets, strict=True)]
    return [split_heads(x, heads) for x in parts]


def _along_beams(cache: Value, sources: Value, held: Size, total: Size) -> Value:
    """Each past token is read from the beam that `sources` names for it. The new ones are a beam's own."""
    if sources.rank != 3:
        raise ModelError("its cache_indirection must be (batch, beams, tokens)")
    (rows, heads, _, depth), (batch, beams, room) = cache.shape, sources.shape
    facts.require(sizes.at_least(room, total), "its cache_indirection has {} places for {} tokens", room, total)
    named = cast(narrow(sources, 2, 0, total), INT64)
    beam = apply(
        "Where",
        apply("Less", positions(total), size_constant([held], (), INT64)),
        named,
        reshape(positions(beams), beams, 1),
    )
    beam = reshape(apply("CheckPositions", beam, extent=beams), batch, beams, 1, total, 1)
    facts.same(rows, batch * beams, "the numbers of sequences and of beams")
    shape = batch, beams, heads, total, depth
    chosen = apply(
        "GatherElements", reshape(narrow(cache, 2, 0, total), *shape), apply("Expand", beam, shape=shape), axis=1
    )
    return reshape(chosen, rows, heads, total, depth)


@contributed("MultiHeadAttention")
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    scope: Scope,
    outputs: Sequence[str],
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> list[Value | None]:
    if bool(past_key) != bool(past_value):
        raise ModelError("it needs past keys and values together")
    q, k, v = _in_heads(query, key, value, bias, num_heads)
    held: Size
    held, new, seen = 0, k.shape[2], [k, v]
    if past_key and past_value:
        held = _held(scope, past_key, past_sequence_length, new)
        k, v = (_extended(*pair, held, bool(past_sequence_length)) for pair in ((past_key, k), (past_value, v)))
        facts.same(k.shape[2], v.shape[2], "the numbers of keys and of values")
        seen = [narrow(x, 2, 0, held + new) for x in (k, v)]
        if cache_indirection:
            seen = [_along_beams(x, cache_indirection, held, held + new) for x in (k, v)]
    if past_sequence_length and key_padding_mask and key_padding_mask.rank == 2:
        key_padding_mask = _up_to(key_padding_mask, held + new)
    if past_sequence_length and attention_bias:
        attention_bias = _up_to(attention_bias, held + new)
    attrs: dict[str, Any] = {"unidirectional": unidirectional, "scale": scale, "mask_filter_value": mask_filter_value}
    y, scores = _attended(
        q, seen[0], seen[1], key_padding_mask, attention_bias, held, with_scores=any(outputs[3:]), **attrs
    )
    return [y, k, v, scores]


def _up_to(x: Value, keys: Size) -> Value:
    """Beside a buffer, a mask or a bias may be as long as the buffer."""
    facts.require(sizes.at_least(x.shape[-1], keys), "a mask or bias of {} does not cover {} keys", x.shape[-1], keys)
    return narrow(x, -1, 0, keys)


@contributed("DecoderMaskedMultiHeadAttention")
def decoder_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    mask_index: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    beam_width: Value | None = None,  # The shape of cache_indirection tells it.
    cache_indirection: Value | None = None,
    bias: Value | None = None,
    *,
    scope: Scope,
    outputs: Sequence[str],
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    output_qk: int = 0,
) -> list[Value | None]:
    """Its past keys are in the order of the CPU's kernel, which is the plain one."""
    count = past_sequence_length if past_present_share_buffer else None
    inputs = query, key, value, bias, mask_index, attention_bias, past_key, past_value, count, cache_indirection
    return multi_head_attention(
        *inputs, scope=scope, outputs=outputs, num_heads=num_heads, scale=scale, mask_filter_value=mask_filter_value
    )
