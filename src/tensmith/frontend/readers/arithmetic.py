"""Products and reductions."""

from tensmith.errors import ModelError
from tensmith.frontend.binding import reader
from tensmith.graph.nodes import Value
from tensmith.ops.build import apply, reshape
from tensmith.ops.tensor import resolve_axis


@reader("MatMul")
def matmul(a: Value, b: Value) -> Value:
    if a.rank == 0 or b.rank == 0:
        raise ModelError("it cannot multiply a scalar")
    y = apply("MatMul", reshape(a, 1, *a.shape) if a.rank == 1 else a, reshape(b, *b.shape, 1) if b.rank == 1 else b)
    return reshape(y, *y.shape[:-2], *y.shape[-2:-1] * (a.rank > 1), *y.shape[-1:] * (b.rank > 1))


@reader("ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin", "ReduceMean")
def reduction(
    x: Value, *, op: str, axes: tuple[int, ...] = (), keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    chosen = axes if axes or noop_with_empty_axes else range(x.rank)
    return apply(op, x, axes=tuple(sorted({resolve_axis(a, x.rank) for a in chosen})), keepdims=keepdims)
