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


def rows_at(table: Value, positions: Value | Size, count: Size) -> Value:
    """The rows of a table for (batch, tokens) positions, or else for `count` tokens from one position on."""
    if table.rank != 2:
        raise ModelError(f"a table must be a matrix, not of rank {table.rank}")
    rows, pairs = table.shape
    if isinstance(positions, Value):
        return apply("Gather", table, apply("CheckPositions", positions, extent=rows))
    end = positions + count
    facts.require(sizes.at_least(rows, end), "its table has rows for {} positions, and {} are needed", rows, end)
    return reshape(narrow(table, 0, positions, count), 1, count, pairs)


def turned(x: Value, cos: Value, sin: Value, positions: Value | Size, interleaved: int) -> Value:
    """`x` is (batch, heads, tokens, depth). As much of a head is turned as the tables have angles for."""
    cos, sin = (rows_at(table, positions, x.shape[2]) for table in (cos, sin))
    return _rotated(x, cos, sin, 0, interleaved)


def _width(table: Value) -> Size:
    return 2 * table.shape[-1]


def _in_rows_of(table: Value, pairs: Size) -> Value:
    """ONNX Runtime reads a table that is too wide as one run of numbers, and does not skip the ends of its rows."""
    if table.rank != 2 or table.shape[1] == pairs:
        return table
    rows, columns = table.shape
    fits = sizes.all_of(sizes.at_least(columns, pairs), sizes.at_least(pairs, 0))
    facts.require(fits, "it needs {} angles for a position, and has {}", pairs, columns)
    return reshape(narrow(reshape(table, rows * columns), 0, 0, rows * pairs), rows, pairs)


def _rotated(x: Value, cos: Value, sin: Value, heads: Size, interleaved: int) -> Value:
    """`x` has its heads apart or joined. Without their number, a head is as wide as the angles are for."""
    heads = heads or x.shape[-1] // sizes.maximum(_width(cos), 1)
    attrs = {"interleaved": interleaved, "num_heads": heads if x.rank == 3 else 0, "rotary_embedding_dim": _width(cos)}
    return apply("RotaryEmbedding", x, cast(cos, x.dtype), cast(sin, x.dtype), **attrs)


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
    cos, sin = (rows_at(_in_rows_of(table, width // 2), positions, tokens) for table in (cos_cache, sin_cache))
    return _rotated(x, cos, sin, num_heads if rotary_embedding_dim else 0, interleaved)


@contributed("MRotaryEmbedding")
def multimodal_rotary_embedding(
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    mrope_section: tuple[int, ...],
    mrope_layout: int = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Value:
    """A token has a time, a row and a column. Each pair is turned by one of the three."""
    if x.rank not in (3, 4) or position_ids.rank != 3 or len(mrope_section) != 3 or min(mrope_section) < 0:
        raise ModelError("it takes a tensor of rank 3 or 4, three matrices of positions, and three sections")
    facts.same(position_ids.shape[0], 3, "the numbers of positions given and needed for a token")
    times, rows, columns = mrope_section
    pairs = facts.same(sum(mrope_section), (rotary_embedding_dim or _width(cos_cache)) // 2, "its sections and pairs")
    pair = apply("Range", start=0, limit=pairs, delta=1)
    if mrope_layout:
        by_row, by_column = (
            apply("And", apply("Equal", apply("Mod", pair, 3), turn), apply("Less", pair, 3 * count))
            for turn, count in ((1, rows), (2, columns))
        )
    else:
        by_row, by_column = (apply("GreaterOrEqual", pair, first) for first in (times, times + rows))

    def mixed(table: Value) -> Value:
        each = rows_at(_in_rows_of(table, pairs), position_ids, 0)
        time, row, column = (reshape(narrow(each, 0, n, 1), *each.shape[1:]) for n in range(3))
        return apply("Mul", apply("Where", by_column, column, apply("Where", by_row, row, time)), scale)

    return _rotated(x, mixed(cos_cache), mixed(sin_cache), num_heads if rotary_embedding_dim else 0, interleaved)
