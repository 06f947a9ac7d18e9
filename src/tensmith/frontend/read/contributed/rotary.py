"""Rotary position embedding, with its tables of angles given whole."""

from tensmith.errors import ModelError
from tensmith.frontend.read.binding import contributed
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import INT64
from tensmith.graph.nodes import Value
from tensmith.graph.sizes import Size
from tensmith.ops.build import apply, cast, narrow, reshape


def counted_from(first: Value, count: Size) -> Value:
    """A row of `count` positions for each element of `first`."""
    steps = apply("Range", start=0, limit=count, delta=1)
    return apply("Add", reshape(cast(first, INT64), sizes.product(first.shape), 1), steps)


def angles_at(table: Value, positions: Value | Size, count: Size) -> Value:
    """The rows of a table for (batch, tokens) positions, or else for `count` tokens from one position on."""
    if table.rank != 2:
        raise ModelError(f"its cosines and sines must be matrices, not of rank {table.rank}")
    rows, pairs = table.shape
    if isinstance(positions, Value):
        return apply("Gather", table, apply("CheckPositions", positions, extent=rows))
    end = positions + count
    facts.require(sizes.at_least(rows, end), "it has angles for {} positions, and needs them for {}", rows, end)
    return reshape(narrow(table, 0, positions, count), 1, count, pairs)


def turned(x: Value, cos: Value, sin: Value, positions: Value | Size, interleaved: int) -> Value:
    """`x` is (batch, heads, tokens, depth). As much of a head is turned as the tables have angles for."""
    cos, sin = (cast(angles_at(table, positions, x.shape[2]), x.dtype) for table in (cos, sin))
    return apply("RotaryEmbedding", x, cos, sin, interleaved=interleaved, rotary_embedding_dim=_width(cos))


def _width(table: Value) -> Size:
    return 2 * table.shape[-1]


def _in_rows_of(table: Value, pairs: Size) -> Value:
    """ONNX Runtime reads a table that is too wide as one run of numbers, and does not skip the ends of its rows."""
    if table.rank != 2 or table.shape[1] == pairs:
        return table
    rows, columns = table.shape
    facts.require(sizes.at_least(columns, pairs), "it needs {} angles for a position, and has {}", pairs, columns)
    return reshape(narrow(reshape(table, rows * columns), 0, 0, rows * pairs), rows, pairs)


@contributed("RotaryEmbedding")
def rotary_embedding(
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,  # It only lifts a check on the number of tokens.
    scale: float = 1.0,  # No kernel of ONNX Runtime's uses it.
) -> Value:
    if x.rank not in (3, 4) or position_ids.rank > 2:
        raise ModelError("it takes a tensor of rank 3 or 4, and either a first position or a matrix of them")
    tokens = x.shape[-2]
    positions = position_ids if position_ids.rank == 2 else counted_from(reshape(position_ids, 1), tokens)
    width = rotary_embedding_dim or _width(cos_cache)
    cos, sin = (angles_at(_in_rows_of(table, width // 2), positions, tokens) for table in (cos_cache, sin_cache))
    heads = num_heads if rotary_embedding_dim else x.shape[-1] // sizes.maximum(width, 1)
    attrs = {"interleaved": interleaved, "num_heads": heads if x.rank == 3 else 0, "rotary_embedding_dim": width}
    return apply("RotaryEmbedding", x, cos, sin, **attrs)
