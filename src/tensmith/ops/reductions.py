"""Sums, means, norms and extremes over axes, and running totals along one."""

import math
from collections.abc import Callable
from functools import partial

from tensmith.errors import ModelError
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import FLOAT64, FLOATS, INT64, DType
from tensmith.graph.expr import Expr, call, exp, is_nan, neutral, of_size, reduce, sqrt, when, where
from tensmith.graph.nodes import Value
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.build import apply, cast, per_channel
from tensmith.ops.registry import Kind, Update, composite, operator
from tensmith.ops.tensor import Tensor, replaced, resolve_axis

Term = Callable[..., Expr]
Combine = Callable[[Shape, Term], Expr]  # What becomes of `term(*position)` over the reduced extents.


def _reduced(x: Tensor, axes: tuple[int, ...], keepdims: int, combine: Combine, dtype: DType) -> Tensor:
    reduced = sorted({x.axis(a) for a in axes})
    shown = [a for a in range(x.rank) if keepdims or a not in reduced]

    def at(*i: Size) -> Expr:
        def term(*r: Size) -> Expr:
            position = dict(zip(shown, i, strict=True)) | dict(zip(reduced, r, strict=True))
            return x[(position[a] for a in range(x.rank))].widened()

        return combine(tuple(x.shape[a] for a in reduced), term).to(dtype)

    return Tensor(tuple(1 if a in reduced else x.shape[a] for a in shown), dtype, at)


def mean(extents: Shape, term: Term) -> Expr:
    total = reduce("add", extents, term)
    return total / of_size(sizes.product(extents), total.dtype)


def _real(x: Expr) -> Expr:
    return x if x.dtype in FLOATS else x.to(FLOAT64)


def _sum_of_squares(extents: Shape, term: Term) -> Expr:
    return reduce("add", extents, lambda *r: term(*r) * term(*r))


def _log_sum_exp(extents: Shape, term: Term) -> Expr:
    top = _real(reduce("max", extents, term))
    shift = where(abs(top) < math.inf, top, 0)  # Shifting by an infinity would give NaN.
    return call("log", reduce("add", extents, lambda *r: exp(_real(term(*r)) - shift))) + shift


def _declare_reduction(name: str, combine: Combine) -> None:
    @operator(name, Kind.REDUCTION)
    def define(x: Tensor, *, axes: tuple[int, ...], keepdims: int = 1) -> Tensor:
        """`axes` is explicit."""
        return _reduced(x, axes, keepdims, combine, x.dtype)


_declare_reduction("ReduceSum", partial(reduce, "add"))
_declare_reduction("ReduceProd", partial(reduce, "mul"))
_declare_reduction("ReduceMax", partial(reduce, "max"))
_declare_reduction("ReduceMin", partial(reduce, "min"))
_declare_reduction("ReduceMean", mean)
_declare_reduction("ReduceL1", lambda extents, term: reduce("add", extents, lambda *r: abs(term(*r))))
_declare_reduction("ReduceL2", lambda extents, term: sqrt(_sum_of_squares(extents, lambda *r: _real(term(*r)))))
_declare_reduction("ReduceSumSquare", _sum_of_squares)
_declare_reduction("ReduceLogSum", lambda extents, term: call("log", _real(reduce("add", extents, term))))
_declare_reduction("ReduceLogSumExp", _log_sum_exp)


def _declare_position_of(name: str, kind: str) -> None:
    @operator(name, Kind.REDUCTION)
    def define(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        """A NaN counts as the extreme, as in NumPy."""
        extent = x.shape[x.axis(axis)]
        pick, otherwise = ("max", of_size(0)) if select_last_index else ("min", of_size(extent - 1))

        def position(extents: Shape, term: Term) -> Expr:
            top = reduce(kind, extents, term)
            return reduce(pick, extents, lambda r: where(term(r).equals(top) | is_nan(term(r)), of_size(r), otherwise))

        y = _reduced(x, (axis,), keepdims, position, INT64)
        possible = sizes.any_of(sizes.less(0, extent), sizes.equal(sizes.product(y.shape), 0))
        facts.require(possible, "an empty axis has no extreme")
        return y


_declare_position_of("ArgMax", "max")
_declare_position_of("ArgMin", "min")


@composite("Hardmax")
def hardmax(x: Value, *, axis: int = -1) -> Value:
    axis = resolve_axis(axis, x.rank)
    positions = per_channel(apply("Range", start=0, limit=x.shape[axis], delta=1), x.rank, axis)
    is_largest = apply("Equal", x, apply("ReduceMax", x, axes=(axis,)))
    first = apply("ReduceMin", apply("Where", is_largest, positions, sizes.LARGEST_DIMENSION), axes=(axis,))
    return cast(apply("Equal", first, positions), x.dtype)


@composite("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    if p not in (1, 2):
        raise ModelError(f"p is {p}, not 1 or 2")
    norm = apply(f"ReduceL{p}", x, axes=(resolve_axis(axis, x.rank),))
    return apply("Where", apply("Equal", norm, 0), 0, apply("Div", x, norm))


def _declare_running(name: str, kind: str) -> None:
    @operator(name, Kind.UPDATE)
    def define(x: Tensor, *, axis: int, exclusive: int = 0, reverse: int = 0) -> Update:
        axis = x.axis(axis)
        extent = x.shape[axis]

        def shifted(*i: Size) -> Expr:
            source = i[axis] + (1 if reverse else -1)
            exists = sizes.less(source, extent) if reverse else sizes.at_least(source, 0)
            return when(exists, x[replaced(i, axis, source)], neutral(kind, x.dtype))

        def write(current: Tensor, *i: Size) -> tuple[Shape, Expr]:
            steps = (extent - 1 - i[axis], extent - 2 - i[axis]) if reverse else (i[axis], i[axis] + 1)
            done, target = (replaced(i, axis, step) for step in steps)
            return target, call(kind, current[done].widened(), current[target].widened()).to(x.dtype)

        initial = Tensor(x.shape, x.dtype, shifted) if exclusive else x
        return Update(initial, replaced(x.shape, axis, sizes.maximum(extent - 1, 0)), write)


_declare_running("CumSum", "add")
_declare_running("CumProd", "mul")
