"""Statistics over whole planes, restated as totals that each tile adds its share to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensmith.graph import expr, sizes
from tensmith.graph.dtypes import FLOAT64, FLOATS, INT64, arithmetic_type
from tensmith.graph.expr import Expr
from tensmith.graph.nodes import Node, Value, size_constant
from tensmith.graph.sizes import Size
from tensmith.ops.build import apply, cast, narrow, reshape, standing_for, widened
from tensmith.ops.normalization import row_moments
from tensmith.ops.rebuild import with_inputs
from tensmith.ops.registry import Kind, operator
from tensmith.ops.tensor import Tensor, replaced
from tensmith.schedule.storage import Order, View, allocate
from tensmith.schedule.work import Loops, filling
from tensmith.tiling.compile.axes import Axes

FOLD = "Totals"
# A kind of total besides those of `expr.reduce`: the sum and the sum of squares. In float64, their difference keeps
# more digits of a variance than float32 data has.
_MOMENTS = "moments"
_KINDS = {"ReduceMax": "max", "ReduceMin": "min", "ReduceProd": "mul"} | dict.fromkeys(
    ["ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare"], "add"
)


def _rows(x: Tensor, axis: int, kind: str) -> Tensor:
    """Totals along one axis, which leaves the others to divide among threads."""
    if kind == _MOMENTS:
        moved = Tensor(
            (*replaced(x.shape, axis), x.shape[axis]), x.dtype, lambda *i: x[(*i[:axis], i[-1], *i[axis:-1])]
        )
        moments = row_moments(moved)
        return Tensor(replaced(x.shape, axis, 2), moments.dtype, lambda *i: moments[(*replaced(i, axis), i[axis])])

    def at(*i: Size) -> Expr:
        return expr.reduce(kind, (x.shape[axis],), lambda r: x[replaced(i, axis, r)].widened())

    return Tensor(replaced(x.shape, axis, 1), arithmetic_type(x.dtype), at)


def _of_rows(rows: Tensor, length: Size, axes: tuple[int, ...], kind: str) -> Tensor:
    *across, along = axes
    dtype = FLOAT64 if rows.dtype in FLOATS and kind in ("add", _MOMENTS) else rows.dtype

    def at(*i: Size) -> Expr:
        def row(which: Size, r: Sequence[Size]) -> Expr:
            position = {**dict(enumerate(i)), **dict(zip(across, r, strict=True)), along: which}
            return rows[position.values()].to(dtype)

        extents = tuple(rows.shape[axis] for axis in across)
        if kind != _MOMENTS:
            return expr.reduce(kind, extents, lambda *r: row(0, r))
        plain = expr.reduce("add", extents, lambda *r: row(0, r))
        squared = expr.reduce("add", extents, lambda *r: row(1, r) + row(0, r) * row(0, r))
        return expr.when(sizes.equal(i[along], 0), plain, squared) * expr.of_size(length, dtype)

    return Tensor(tuple(1 if axis in across else n for axis, n in enumerate(rows.shape)), dtype, at)


@operator(FOLD, Kind.REDUCTION)
def totals(x: Tensor, *, axes: tuple[int, ...], kind: str) -> Tensor:
    return _of_rows(_rows(x, axes[-1], kind), x.shape[axes[-1]], axes, kind)


def accumulating(node: Node, tile: Tensor, order: Order | None, into: View, is_first: Size) -> list[Loops]:
    """Adds one tile's share to the totals. The first tile starts them."""
    axes, kind = node.attrs["axes"], node.attrs["kind"]
    rows = _rows(tile, axes[-1], kind)
    stored = allocate(rows.dtype, rows.shape, order)
    share, combine = _of_rows(stored.tensor, tile.shape[axes[-1]], axes, kind), "add" if kind == _MOMENTS else kind

    def at(*i: Size) -> Expr:
        return expr.call(combine, expr.when(is_first, expr.neutral(combine, share.dtype), into.tensor[i]), share[i])

    return [filling(stored, rows, order), filling(into, Tensor(share.shape, share.dtype, at), order)]


def _per_element(total: Value, x: Value, axes: tuple[int, ...]) -> Value:
    count = size_constant([sizes.product(x.shape[axis] for axis in axes)], (), INT64)
    return apply("Div", total, cast(count, total.dtype))


def _moments(x: Value, axes: tuple[int, ...]) -> tuple[Value, Value]:
    """The mean and the variance, in float64."""
    both = apply(FOLD, x, axes=axes, kind=_MOMENTS)
    centre, square = (_per_element(narrow(both, axes[-1], which, 1), x, axes) for which in (0, 1))
    return centre, apply("Max", apply("Sub", square, apply("Mul", centre, centre)), 0)


def _reduced(node: Node, x: Value, axes: tuple[int, ...]) -> Value:
    terms = widened(x)
    if node.op in ("ReduceL1", "ReduceL2", "ReduceSumSquare"):
        terms = apply("Abs", terms) if node.op == "ReduceL1" else apply("Mul", terms, terms)
    # Even a Reshape that changes nothing keeps what follows from being fused into totals that are not yet complete.
    total = apply("Reshape", apply(FOLD, terms, axes=axes, kind=_KINDS[node.op]), shape=node.outputs[0].shape)
    if node.op == "ReduceMean":
        total = _per_element(total, x, axes)
    return cast(apply("Sqrt", cast(total, FLOAT64)) if node.op == "ReduceL2" else total, x.dtype)


def _standardized(x: Value, axes: tuple[int, ...], epsilon: float, centred: bool, **unused: Any) -> Value:
    (centre, variance), y = _moments(x, axes), widened(x)
    if centred:
        y = apply("Sub", y, cast(centre, y.dtype))
    else:
        variance = apply("Add", variance, apply("Mul", centre, centre))
    inverse = apply("Reciprocal", apply("Sqrt", apply("Add", variance, epsilon)))
    return cast(apply("Mul", y, cast(inverse, y.dtype)), x.dtype)


def _group_moments(node: Node, x: Value) -> Value:
    moments = (reshape(moment, *x.shape[:2], 1) for moment in _moments(x, tuple(range(2, x.rank))))
    return cast(apply("GroupMoments", apply("Concat", *moments, axis=2), **node.attrs), node.outputs[0].dtype)


def with_folds(nodes: Sequence[Node], outputs: Sequence[Value], tiled: Axes) -> list[Value]:
    """The outputs, with every statistic over an axis that may be cut computed from totals."""
    new: dict[Value, Value] = {}

    def folded(node: Node) -> Value | None:
        if node.op in _KINDS:
            x = node.operands[0]
            axes = tuple(sorted({axis % x.rank for axis in node.attrs["axes"]}))
            return _reduced(node, new.get(x, x), axes) if set(axes) & set(tiled.get(x, ())) else None
        if node.op == "Standardize":
            x = node.operands[0]
            axes = tuple(range(node.attrs["axis"] % x.rank, x.rank))
            return _standardized(new.get(x, x), axes, **node.attrs) if set(axes) & set(tiled.get(x, ())) else None
        if node.op == "GroupMoments" and (rows := node.operands[0].node) and rows.op == "RowMoments":
            x = rows.operands[0]
            return _group_moments(node, new.get(x, x)) if max(tiled.get(x, ()), default=0) >= 2 else None
        return None

    for node in nodes:
        with standing_for(node.origins):
            new[node.outputs[0]] = folded(node) or with_inputs(node, [v and new.get(v, v) for v in node.inputs])[0]
    return [new[value] for value in outputs]
