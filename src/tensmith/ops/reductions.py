"""Sums, means and extremes over axes."""

from collections.abc import Callable

from tensmith.graph import sizes
from tensmith.graph.expr import Expr, of_size, reduce
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.registry import Kind, operator
from tensmith.ops.tensor import Tensor

Term = Callable[..., Expr]


def reduction(name: str) -> Callable[[Callable[[Shape, Term], Expr]], None]:
    """Declares an operator by what it makes of `term(*position)` over the reduced extents. `axes` is explicit."""

    def register(combine: Callable[[Shape, Term], Expr]) -> None:
        @operator(name, Kind.REDUCTION)
        def define(x: Tensor, *, axes: tuple[int, ...], keepdims: int = 1) -> Tensor:
            reduced = sorted({x.axis(a) for a in axes})
            shown = [a for a in range(x.rank) if keepdims or a not in reduced]

            def at(*i: Size) -> Expr:
                def term(*r: Size) -> Expr:
                    position = dict(zip(shown, i, strict=True)) | dict(zip(reduced, r, strict=True))
                    return x[(position[a] for a in range(x.rank))].widened()

                return combine(tuple(x.shape[a] for a in reduced), term).to(x.dtype)

            return Tensor(tuple(1 if a in reduced else x.shape[a] for a in shown), x.dtype, at)

    return register


def mean(extents: Shape, term: Term) -> Expr:
    total = reduce("add", extents, term)
    return total / of_size(sizes.product(extents), total.dtype)


reduction("ReduceSum")(lambda extents, term: reduce("add", extents, term))
reduction("ReduceProd")(lambda extents, term: reduce("mul", extents, term))
reduction("ReduceMax")(lambda extents, term: reduce("max", extents, term))
reduction("ReduceMin")(lambda extents, term: reduce("min", extents, term))
reduction("ReduceMean")(mean)
