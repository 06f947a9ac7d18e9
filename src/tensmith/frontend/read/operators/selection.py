"""Operators that pick elements by their values."""

from tensmith.errors import ModelError
from tensmith.frontend.read.binding import reader
from tensmith.frontend.read.procedures import leave_constants_to_numpy, procedure
from tensmith.frontend.read.scope import Scope
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import BOOL, FLOAT32, INT32, INT64
from tensmith.graph.nodes import Type, Value, constant
from tensmith.graph.sizes import Size
from tensmith.ops.build import apply, cast, reshape, transpose, widened
from tensmith.ops.tensor import resolve_axis

# The kernels keep a position in 32 bits.
_LONGEST = 2**31 - 1


def _flat(x: Value) -> Value:
    return reshape(x, sizes.product(x.shape))


def _total(scope: Scope, counts: Value) -> Size:
    return scope.count_of(apply("ReduceSum", cast(_flat(counts), INT64), axes=(0,)))


def _true_positions(scope: Scope, x: Value) -> Value:
    """The row-major offsets of the elements that are not zero."""
    mask = _flat(cast(x, BOOL))
    return procedure(scope, "NonZero", [mask], [Type(INT64, (_total(scope, mask),))])[0]


@reader("NonZero")
def non_zero(x: Value, *, scope: Scope) -> Value:
    leave_constants_to_numpy(x)
    return apply("Coordinates", _true_positions(scope, x), shape=x.shape)


@reader("Compress")
def compress(x: Value, condition: Value, *, scope: Scope, axis: int | None = None) -> Value:
    if condition.rank != 1 or condition.dtype != BOOL:
        raise ModelError("its condition must be a vector of bool")
    known = condition.array
    places = _true_positions(scope, condition) if known is None else constant(known.nonzero()[0], INT64)
    return apply("Gather", _flat(x) if axis is None else x, places, axis=axis or 0)


@reader("TopK")
def top_k(
    x: Value,
    count: Value | None = None,
    *,
    scope: Scope,
    k: Size = 0,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,
) -> list[Value]:
    """The result is always sorted, which is one of the orders that an unsorted one may have."""
    leave_constants_to_numpy(x, count)
    if count is not None:
        if count.dtype != INT64:
            raise ModelError(f"its k must be int64, not {count.dtype}")
        (k,) = scope.sizes_of(reshape(count, 1))
    axis = resolve_axis(axis, x.rank)
    order, length = [*(a for a in range(x.rank) if a != axis), axis], x.shape[axis]
    fits = sizes.all_of(sizes.at_least(k, 0), sizes.at_least(length, k))
    facts.require(fits, "k is {}, but the axis has {} elements", k, length)
    facts.require(sizes.at_least(_LONGEST, length), "an axis of {} elements is too long to sort", length)
    rows = transpose(widened(x), *order)
    types = [Type(dtype, (*rows.shape[:-1], k)) for dtype in (rows.dtype, INT64)]
    results = procedure(scope, "TopK", [rows], types, 32 * sizes.product(x.shape), largest=bool(largest))
    values, places = (transpose(v, *map(order.index, range(x.rank))) for v in results)
    return [cast(values, x.dtype), places]


@reader("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    limit: Value | None = None,
    overlap: Value | None = None,
    least: Value | None = None,
    *,
    scope: Scope,
    center_point_box: int = 0,
) -> Value:
    leave_constants_to_numpy(boxes, scores, limit, overlap, least)
    if (boxes.rank, scores.rank) != (3, 3):
        raise ModelError(f"its boxes and scores must have rank 3, not {boxes.rank} and {scores.rank}")
    batch = facts.same(boxes.shape[0], scores.shape[0], "the batch sizes of boxes and scores")
    count = facts.same(boxes.shape[1], scores.shape[2], "the numbers of boxes and of scores")
    facts.same(boxes.shape[2], 4, "the numbers of coordinates given and needed")
    facts.require(sizes.at_least(_LONGEST, count), "{} boxes are too many to sort", count)
    limit = constant(0, INT64) if limit is None else cast(reshape(limit), INT64)
    room = count if limit.data is None else sizes.clamp(limit.data.item(), 0, count)
    thresholds = (v and cast(reshape(v), FLOAT32) for v in (overlap or constant(0, FLOAT32), least))
    inputs, groups = [cast(boxes, FLOAT32), cast(scores, FLOAT32), limit, *thresholds], (batch, scores.shape[1])
    types, work = [Type(INT32, (*groups, room)), Type(INT32, groups)], sizes.product(scores.shape) * (room + 32)
    kept, counts = procedure(scope, "NonMaxSuppression", inputs, types, work, centred=bool(center_point_box))
    return procedure(scope, "ListKept", [kept, counts], [Type(INT64, (_total(scope, counts), 3))])[0]
