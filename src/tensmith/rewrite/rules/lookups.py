"""Lookups: many as one, and one in place of a product."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np

from tensmith.graph import sizes
from tensmith.graph.dtypes import INT64
from tensmith.graph.nodes import Value, constant
from tensmith.graph.sizes import Shape
from tensmith.ops.build import apply, cast, reshape
from tensmith.ops.tensor import replaced
from tensmith.rewrite.algebra import is_finite
from tensmith.rewrite.axes import static
from tensmith.rewrite.constants import derived
from tensmith.rewrite.linear import is_weighted
from tensmith.rewrite.rounding import (
    EXACT,
)
from tensmith.rewrite.rule import Declined, Match, Result, attrs, operands, producer, redo, rule

# A list of all row numbers up to this length stays in the cache, and adds little to a file.
_LISTED_ROWS = 1 << 14


@dataclass(frozen=True)
class _Lookup:
    table: Value
    indices: Value
    rows: int
    width: int  # Elements in a row.
    columns: int  # Lookups for each position of the axes before the Concat's.
    node: str


def _as_lookup(m: Match, part: Value, axis: int) -> _Lookup | None:
    found = operands(part)[0] if part.op == "Reshape" else part
    if found.op != "Gather" or m.shared(part, found):
        return None
    table, indices = operands(found)
    if table.array is None or not table.array.size or attrs(found)["axis"] % table.rank:
        return None
    rows, joined = len(table.array), static(*part.shape[axis:])
    if not joined or 0 in joined:
        return None
    columns, rest = divmod(int(np.prod(joined)), table.array.size // rows)
    if rest or sizes.product(indices.shape) != sizes.product(part.shape[:axis]) * columns:
        return None
    return _Lookup(table, indices, rows, table.array.size // rows, columns, next(iter(producer(found).origins), ""))


def _side_by_side(lookups: list[_Lookup], lead: Shape) -> Value:
    """All the indices. Where each was cast on its own, they are cast together."""
    indices = [each.indices for each in lookups]
    sources = {(operands(v)[0].dtype, v.dtype) if v.op == "Cast" else None for v in indices}
    is_cast = len(sources) == 1 and None not in sources
    parts = [operands(v)[0] if is_cast else cast(v, INT64) for v in indices]
    joined = apply("Concat", *(reshape(v, *lead, n.columns) for v, n in zip(parts, lookups, strict=True)), axis=-1)
    return cast(redo(indices[0], joined) if is_cast else joined, INT64)


def _rows_in_standard_operators(indices: Value, lookups: list[_Lookup], firsts: list[int], total: int) -> Value:
    """An index that is out of range for its own table is sent past the end of the stack, where it is still an error."""
    columns = [each.columns for each in lookups]
    first, rows = np.repeat(firsts, columns), np.repeat([each.rows for each in lookups], columns)
    if (rows == rows[0]).all() and rows[0] <= _LISTED_ROWS:  # A lookup then checks bounds and wraps negative indices.
        # For single numbers, ONNX Runtime's GatherElements takes a fraction of the time of its Gather.
        wrapped = apply(
            "GatherElements", constant(np.arange(rows[0]), INT64), reshape(indices, sizes.product(indices.shape))
        )
        return apply("Add", reshape(wrapped, *indices.shape), constant(first, INT64))
    above, below = (constant(bound, INT64) for bound in (rows, -rows - 1))
    valid = apply("And", apply("Less", indices, above), apply("Greater", indices, below))
    start = apply("Where", apply("Less", indices, 0), constant(first + rows, INT64), constant(first, INT64))
    return apply("Where", valid, apply("Add", indices, start), total)


def _merged(m: Match, lookups: list[_Lookup], lead: Shape) -> Value:
    starts, total, width = {}, 0, lookups[0].width
    for each in lookups:
        if each.table not in starts:
            starts[each.table], total = total, total + each.rows
    stack = derived((total, width), lambda *tables: np.concatenate([t.reshape(-1, width) for t in tables]), *starts)
    indices = _side_by_side(lookups, lead)
    if m.target == "kernels":
        tables = tuple((each.columns, starts[each.table], each.rows, each.node) for each in lookups)
        return apply("StackedGather", stack, indices, tables=tables)
    if len(starts) > 1:
        indices = _rows_in_standard_operators(indices, lookups, [starts[each.table] for each in lookups], total)
    return apply("Gather", stack, indices)


@rule(
    "Concat(...)",
    rounding=EXACT,
    examples=[
        "Concat(Gather(w(7, a), ids(7, n)), Gather(w(3, a), ids(3, n)), x(n, b), Gather(w(4, a), ids(4, n)), axis=1)",
        "Concat(Gather(t := w(7, a), ids(7, n, 2)), Gather(w(2, a), ids(2, n, 1)), Gather(t, ids(7, n, b)), axis=1)",
        "Concat(*(Gather(w(9, a, b), Cast(Tanh(x(n)) * 8, to=i64)).reshape(n, 1, a, b) for _ in range(3)), axis=1)",
    ],
    near_misses=[
        "Concat(Gather(w(7, 2), ids(7, n)), Gather(w(7, 3), ids(7, n)), axis=1)",
        "Concat(Gather(w(a, 7), ids(7, a), axis=1), Gather(w(a, 7), ids(7, a), axis=1), axis=1)",
        "Concat(Gather(w(7, 4), ids(7, n)).reshape(n, 2, 2), Gather(w(7, 4), ids(7, n)).reshape(n, 2, 2), axis=2)",
    ],
)
def merge_lookups(m: Match) -> Result:
    """concat(a[i], b[j]) == concat(a, b)[concat(i, len(a) + j)], with each index checked against its own table"""
    axis = m.attrs["axis"] % m.value.rank
    found = [(part, _as_lookup(m, part, axis)) for part in m.node.operands]
    parts: list[Value] = []
    for width, group in groupby(found, lambda pair: pair[1] and pair[1].width):
        run = list(group)
        if width and len(run) > 1:
            rows = _merged(m, [each for _, each in run if each], m.value.shape[:axis])
            parts.append(reshape(rows, *replaced(m.value.shape, axis, sizes.total(v.shape[axis] for v, _ in run))))
        else:
            parts += [part for part, _ in run]
    return redo(m.value, *parts) if len(parts) < len(found) else None


def _hot_positions(hot: Value) -> tuple[Value, int] | None:
    """The indices that `hot` marks with 1 along its last axis, and the lowest that marks anything."""
    inner = operands(hot)[0] if hot.op == "Cast" else hot
    depth = inner.shape[-1]
    if not isinstance(depth, int) or inner.op not in ("OneHot", "Equal"):
        return None
    if inner.op == "OneHot":
        indices, values = operands(inner)
        is_plain = values.array is not None and values.array.tolist() == [0, 1]
        return (indices, -depth) if is_plain and attrs(inner)["axis"] % inner.rank == inner.rank - 1 else None
    indices, classes = sorted(operands(inner), key=lambda v: v.array is not None)
    if classes.array is None or classes.shape[-1:] != (depth,) or indices.shape != (*inner.shape[:-1], 1):
        return None
    counts_up = np.array_equal(classes.array.ravel(), np.arange(depth)) and indices.dtype.kind == "i"
    return (reshape(indices, *inner.shape[:-1]), 0) if counts_up else None


@rule(
    "MatMul(hot := (OneHot | Cast)(...), table)",
    rounding=EXACT,
    examples=[
        "OneHot(ids(9, n, a), floats([0, 1]), depth=5) @ w(5, b)",
        "Cast(OneHot(x(n), ints([0, 1]), depth=3), to=f64) @ w(3, b)",
        "Cast(Equal(ids(9, n, a, 1), ints([0, 1, 2, 3])), to=f64) @ w(4, b)",
    ],
    near_misses=[
        "OneHot(ids(4, n), floats([0.1, 0.9]), depth=4) @ w(4, b)",
        "OneHot(ids(4, 4), floats([0, 1]), depth=4, axis=0) @ w(4, b)",
        "OneHot(ids(2, n), floats([0, 1]), depth=2) @ floats([[1], [inf]])",
        "Cast(Equal(ids(3, n, 1), ints([0, 2, 1])), to=f64) @ w(3, b)",
    ],
)
def one_hot_as_lookup(m: Match, hot: Value, table: Value) -> Result:
    """one_hot(i) @ w == w[i], or zeros where i is out of range"""
    if not is_weighted(m.value) or (found := _hot_positions(hot)) is None:
        return None
    if table.array is None or not is_finite(table.array):
        return Declined("the table may hold a value that is not finite, and a product would spread it")
    indices, (rows, width) = cast(found[0], INT64), table.array.shape
    valid = apply("And", apply("Less", indices, rows), apply("Greater", indices, found[1] - 1))
    # The table gains a last row of zeros, so negative indices can no longer be left to Gather.
    wrapped = apply("Where", apply("Less", indices, 0), apply("Add", indices, rows), indices) if found[1] else indices
    padded = derived((rows + 1, width), lambda w: np.pad(w, ((0, 1), (0, 0))), table)
    return apply("Gather", padded, apply("Where", valid, wrapped, rows))
