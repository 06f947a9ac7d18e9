"""Products and reductions."""

from tensmith.errors import ModelError
from tensmith.frontend.binding import reader
from tensmith.graph import sizes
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


@reader("Softmax", "LogSoftmax", "Hardmax")
def softmax(x: Value, *, op: str, version: int, axis: int | None = None) -> Value:
    """Before opset 13, `axis` and all after it count as one."""
    axis = resolve_axis((-1 if version >= 13 else 1) if axis is None else axis, x.rank)
    if version >= 13 or all(n == 1 for n in x.shape[axis + 1 :]):
        return apply(op, x, axis=axis)
    return reshape(apply(op, reshape(x, *x.shape[:axis], sizes.product(x.shape[axis:])), axis=axis), *x.shape)
