"""GroupQueryAttention and SparseAttention, with which generative models attend to their cache and extend it."""

from collections.abc import Sequence

from tensmith.errors import ModelError, quoted
from tensmith.frontend.read.binding import contributed
from tensmith.frontend.read.contributed.caches import Appending, arrangement, from_codes, to_codes
from tensmith.frontend.read.contributed.rotary import counted_from, turned
from tensmith.frontend.read.operators.attention import attend, join_heads, positions, split_heads
from tensmith.frontend.read.scope import Scope
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import BOOL, INT64
from tensmith.graph.nodes import Value, constant, size_constant
from tensmith.graph.sizes import Size
from tensmith.ops.build import apply, cast, narrow, reshape
from tensmith.ops.tensor import NotNative


def _in_heads(query: Value, key: Value | None, value: Value | None, heads: int, shared: int) -> list[Value]:
    if query.rank != 3 or min(heads, shared) < 1 or bool(key) != bool(value):
        raise ModelError("it needs queries of rank 3, at least one head, and keys and values together")
    if key and value:
        return [split_heads(query, heads), split_heads(key, shared), split_heads(value, shared)]
    packed = split_heads(query, heads + 2 * shared)
    return [narrow(packed, 1, 0, heads), *(narrow(packed, 1, heads + n * shared, shared) for n in (0, 1))]


def _held(past_key: Value | None, past_value: Value | None) -> Size:
    if not (past_key or past_value):
        return 0
    if not (past_key and past_value and past_key.rank == past_value.rank == 4):
        raise ModelError("it needs past keys and values together, each of rank 4")
    facts.same(past_key.shape[2], past_value.shape[2], "the lengths of the past keys and values")
    return past_key.shape[2]


def _rotated(x: Value, cos: Value | None, sin: Value | None, places: Value | Size, interleaved: int) -> Value:
    if not (cos and sin):
        raise ModelError("with do_rotary, it needs the inputs 'cos_cache' and 'sin_cache'")
    return turned(x, cos, sin, places, interleaved)


def _extended(
    cache: Appending, past: Value | None, new: Value, kind: str, scale: Value | None, bits: int
) -> tuple[Value, Value]:
    if kind.upper() == "NONE":
        return cache.extended(past, new)
    if kind.upper() not in ("PER_TENSOR", "PER_CHANNEL"):
        raise NotNative(f"Tensmith lacks caches that are quantized {quoted(kind)}")
    if scale is None:
        raise ModelError("a quantized cache needs the inputs 'k_scale' and 'v_scale'")
    present, seen = cache.extended(past, to_codes(new, scale, bits))
    return present, from_codes(seen, scale, bits)


@contributed("GroupQueryAttention")
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: Value,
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
    kv_cache_bit_width: int = 8,
) -> list[Value | None]:
    q, k, v = _in_heads(query, key, value, num_heads, kv_num_heads)
    (batch, _, tokens, _), (total,) = q.shape, scope.sizes_of(total_sequence_length)
    if sliding_window_cache and (local_window_size < 1 or not past_key or any(outputs[3:])):
        raise ModelError("with sliding_window_cache, it needs a past and a local_window_size, and gives no scores")
    window = local_window_size if sliding_window_cache else 0
    cache = arrangement(tokens, _held(past_key, past_value), total, reshape(seqlens_k, batch), query_seqlens, window)
    if q_norm_weight:
        q = apply("RMSNormalization", q, q_norm_weight, epsilon=q_norm_epsilon or qk_norm_epsilon)
    if k_norm_weight:
        k = apply("RMSNormalization", k, k_norm_weight, epsilon=k_norm_epsilon or qk_norm_epsilon)
    if do_rotary and position_ids:  # Of a first prompt's positions, only the very first is read.
        is_prompt = size_constant([0 if query_seqlens else sizes.equal(total, tokens)], (), BOOL)
        first = apply("Gather", reshape(position_ids, sizes.product(position_ids.shape)), constant([0], INT64))
        position_ids = apply("Where", is_prompt, counted_from(first, tokens), cast(position_ids, INT64))
    if do_rotary:
        q, k = (_rotated(x, cos_cache, sin_cache, position_ids or cache.places, rotary_interleaved) for x in (q, k))
    facts.same(k.shape[2], tokens, "the numbers of new keys and of queries")
    present_key, k = _extended(cache, past_key, k, k_quant_type, k_scale, kv_cache_bit_width)
    present_value, v = _extended(cache, past_value, v, v_quant_type, v_scale, kv_cache_bit_width)

    at_key, at_query = cache.keys_at(), cache.queries_at()
    conditions = [apply("LessOrEqual", at_key, at_query)] if causal else []
    if local_window_size >= 0:
        conditions.append(apply("GreaterOrEqual", at_key, apply("Sub", at_query, local_window_size - 1)))
    conditions += cache.real_keys()
    sinks = reshape(head_sink, num_heads, 1, 1) if head_sink else constant(0, q.dtype) if smooth_softmax == 1 else None
    y, *stages = attend(
        q,
        k,
        v,
        attention_bias and cache.for_keys(attention_bias),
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
    return [join_heads(cast(y, q.dtype)), present_key, present_value, shown]


def _block_masks(row_starts: Value, columns: Value) -> Value:
    """(layouts, blocks, blocks), from the compressed rows of each layout."""
    if (row_starts.rank, columns.rank) != (2, 2):
        raise ModelError("the rows and the columns of its layouts must be matrices")
    layouts, blocks, count = row_starts.shape[0], row_starts.shape[1] - 1, columns.shape[1]
    facts.require(sizes.at_least(blocks, 1), "its layouts have no blocks")
    ends = reshape(cast(narrow(row_starts, 1, 1, blocks), INT64), layouts, 1, blocks)
    rows = apply(
        "ReduceSum", cast(apply("LessOrEqual", ends, reshape(positions(count), count, 1)), INT64), axes=(2,), keepdims=0
    )
    # The padding after a layout's last block goes to a spare row.
    side = size_constant([blocks], (), INT64)
    places = apply("Add", apply("Mul", rows, side), apply("Max", cast(columns, INT64), 0))
    blank = apply("Expand", constant(False, BOOL), shape=(layouts, (blocks + 1) * blocks))
    marked = apply("ScatterElements", blank, places, apply("Expand", constant(True, BOOL), shape=places.shape), axis=1)
    return reshape(narrow(marked, 1, 0, blocks * blocks), layouts, blocks, blocks)


@contributed("SparseAttention")
def sparse_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value,
    past_value: Value,
    block_row_indices: Value,
    block_col_indices: Value,
    total_sequence_length: Value,
    key_total_sequence_lengths: Value,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    *,
    scope: Scope,
    num_heads: int,
    kv_num_heads: int,
    sparse_block_size: int,
    scale: float = 0.0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
) -> list[Value]:
    q, k, v = _in_heads(query, key, value, num_heads, kv_num_heads)
    (batch, _, tokens, _), (total,), held = q.shape, scope.sizes_of(total_sequence_length), _held(past_key, past_value)
    last = apply("Sub", reshape(key_total_sequence_lengths, batch), 1)
    cache = arrangement(tokens, held, total, last, grows=False)
    if do_rotary:
        q, k = (_rotated(x, cos_cache, sin_cache, cache.places, rotary_interleaved) for x in (q, k))
    (present_key, k), (present_value, v) = cache.extended(past_key, k), cache.extended(past_value, v)

    if sparse_block_size < 1:
        raise ModelError("its sparse_block_size must be positive")
    masks, at_key, at_query = _block_masks(block_row_indices, block_col_indices), cache.keys_at(), cache.queries_at()
    layouts, blocks, _ = masks.shape
    layout = apply("Mod", reshape(positions(num_heads), num_heads, 1), size_constant([layouts], (), INT64))
    row = apply("CheckPositions", apply("Div", reshape(at_query, batch, 1, tokens), sparse_block_size), extent=blocks)
    rows = apply("Add", apply("Mul", layout, size_constant([blocks], (), INT64)), row)
    lines = apply("Gather", reshape(masks, layouts * blocks, blocks), rows)
    in_layout = apply("Gather", lines, apply("Div", at_key, sparse_block_size), axis=3)
    conditions = [apply("LessOrEqual", at_key, at_query), *cache.real_keys(), in_layout]
    (y,) = attend(q, k, v, None, conditions, scale=scale or None, may_see_nothing=True)
    return [join_heads(cast(y, q.dtype)), present_key, present_value]
