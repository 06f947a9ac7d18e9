"""Small operators for shapes and linear algebra. Most came before ONNX had its own."""

from onnx import parser

from tensmith.errors import ModelError, quoted
from tensmith.frontend.read.binding import contributed
from tensmith.frontend.read.operators.attention import positions
from tensmith.frontend.read.scope import Scope
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import FLOAT64, INT64
from tensmith.graph.nodes import Value, size_constant
from tensmith.ops.build import apply, cast, narrow, reshape, transpose, widened
from tensmith.ops.tensor import resolve_axis

# One step of Gauss-Jordan elimination on a stack of matrices, with the largest pivot that is left in its column.
_ELIMINATION = """
step (int64 i, bool going, double[b, n, m] before, int64[1, n, 1] rows)
=> (bool on, double[b, n, m] after, int64[1, n, 1] same)
<int64[1] one = {1}, double none = {-1}> {
    at = Reshape(i, one)
    column = Gather<axis = 2>(before, at)
    sizes = Abs(column)
    done = Less(rows, i)
    left = Where(done, none, sizes)
    best = ArgMax<axis = 1>(left)
    is_own = Equal(rows, i)
    is_best = Equal(rows, best)
    others = Where(is_best, i, rows)
    order = Where(is_own, best, others)
    shape = Shape(before)
    places = Expand(order, shape)
    swapped = GatherElements<axis = 1>(before, places)
    row = Gather<axis = 1>(swapped, at)
    pivot = Gather<axis = 2>(row, at)
    unit = Div(row, pivot)
    factors = Gather<axis = 2>(swapped, at)
    shares = Mul(factors, unit)
    cleared = Sub(swapped, shares)
    after = Where(is_own, unit, cleared)
    on = Identity(going)
    same = Identity(rows)
}"""


@contributed("Inverse")
def inverse(x: Value, *, scope: Scope) -> Value:
    if x.rank < 2:
        raise ModelError(f"it takes matrices, not a tensor of rank {x.rank}")
    n, count = facts.same(x.shape[-2], x.shape[-1], "the numbers of rows and columns"), sizes.product(x.shape[:-2])
    rows = reshape(positions(n), 1, n, 1)
    unit = apply("Expand", cast(apply("Equal", rows, positions(n)), FLOAT64), shape=(count, n, n))
    both = apply("Concat", reshape(cast(x, FLOAT64), count, n, n), unit, axis=2)
    operands = size_constant([n], (), INT64), None, both, rows
    solved, _ = scope.standard_outputs("Loop", operands, 2, {"body": parser.parse_graph(_ELIMINATION)})
    return reshape(cast(narrow(reshape(solved, count, n, 2 * n), 2, n, n), x.dtype), *x.shape)


@contributed("CDist")
def distances(a: Value, b: Value, *, metric: str = "sqeuclidean") -> Value:
    if (a.rank, b.rank) != (2, 2) or metric not in ("sqeuclidean", "euclidean"):
        raise ModelError(f"it takes two matrices, and the metric sqeuclidean or euclidean; it has {quoted(metric)}")
    squares = apply("SquaredDistances", widened(a), transpose(widened(b), 1, 0))
    return cast(apply("Sqrt", squares) if metric == "euclidean" else squares, a.dtype)


@contributed("Range")
def numbers(start: Value, limit: Value, delta: Value | None = None, *, scope: Scope) -> Value:
    return scope.standard("Range", start, limit, delta or 1)


@contributed("Trilu", any_type=True)
def triangle(x: Value, k: Value | None = None, *, scope: Scope, upper: int = 1) -> Value:
    return scope.standard("Trilu", x, k and reshape(k), upper=upper)


@contributed("GatherND", any_type=True)
def gather_nd(data: Value, indices: Value, *, scope: Scope) -> Value:
    return scope.standard("GatherND", data, cast(indices, INT64) if indices.is_native else indices)


@contributed("GridSample")
def grid_sample(
    x: Value, grid: Value, *, scope: Scope, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: int = 0
) -> Value:
    attrs = {"mode": mode.removeprefix("bi"), "padding_mode": padding_mode, "align_corners": align_corners}
    return scope.standard("GridSample", x, grid, **attrs)


@contributed("ExpandDims", any_type=True)
def expand_dims(x: Value, axis: Value, *, scope: Scope) -> Value:
    return scope.standard("Unsqueeze", x, reshape(cast(axis, INT64), 1))


@contributed("Pad")
def pad(x: Value, pads: Value, value: Value | None = None, *, scope: Scope, mode: str = "constant") -> Value:
    return scope.standard("Pad", x, reshape(pads, 2 * x.rank), value and reshape(value), mode=mode)


@contributed("UnfoldTensor")
def unfold(x: Value, *, size: int, dim: int = -1, step: int = 1) -> Value:
    """Windows along one axis, whose elements go to a new last axis."""
    axis = resolve_axis(dim, x.rank)
    if min(size, step) < 1:
        raise ModelError("its size and its step must be positive")
    facts.require(sizes.at_least(x.shape[axis], size), "a window of {} is longer than {}", size, x.shape[axis])
    count = sizes.maximum(x.shape[axis] - size, 0) // step + 1
    places = apply("Add", reshape(apply("Mul", positions(count), step), count, 1), positions(size))
    return transpose(apply("Gather", x, places, axis=axis), *range(axis + 1), *range(axis + 2, x.rank + 1), axis + 1)
