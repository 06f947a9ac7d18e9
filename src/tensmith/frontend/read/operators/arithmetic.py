"""Products and reductions."""

from typing import Any

from tensmith.errors import ModelError
from tensmith.frontend.read.binding import reader
from tensmith.frontend.read.operators.axes import listed, marked, normalized, pick, unmarked
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32, HALVES
from tensmith.graph.nodes import Value
from tensmith.graph.sizes import Shape
from tensmith.ops.build import apply, as_column, cast, reshape
from tensmith.ops.registry import OPERATORS
from tensmith.ops.tensor import resolve_axis


@reader("MatMul", "MatMulInteger", "QLinearMatMul")
def matmul(a: Value, second: Value, *rest: Any, op: str) -> Value:
    """A vector counts as a matrix of one row on the left, and of one column on the right."""
    operands, place = [a, second, *rest], 3 if op == "QLinearMatMul" else 1
    b = operands[place]
    if a.rank == 0 or b.rank == 0:
        raise ModelError("it cannot multiply a scalar")
    operands[0] = reshape(a, 1, *a.shape) if a.rank == 1 else a
    operands[place] = as_column(b)
    y = apply(op, *operands)
    return reshape(y, *y.shape[:-2], *y.shape[-2:-1] * (a.rank > 1), *y.shape[-1:] * (b.rank > 1))


@reader(*(name for name in OPERATORS if name.startswith("Reduce")))
def reduction(x: Value, *, op: str, axes: Shape = (), keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
    chosen = listed(axes) or (() if noop_with_empty_axes else tuple(range(x.rank)))
    marks = marked(chosen, x.rank, repeats_allowed=True)
    if chosen and all(isinstance(mark, int) for mark in marks):
        return apply(op, x, axes=tuple(axis for axis, mark in enumerate(marks) if mark), keepdims=keepdims)
    if not chosen:  # Each element is reduced on its own, which still squares it, say.
        return apply(op, reshape(x, *x.shape, 1), axes=(x.rank,), keepdims=0)
    # Each axis becomes a kept one and a reduced one, of which one has size 1.
    pairs = [(sizes.select(mark, 1, n), sizes.select(mark, n, 1)) for mark, n in zip(marks, x.shape, strict=True)]
    y = apply(op, reshape(x, *(n for pair in pairs for n in pair)), axes=tuple(range(1, 2 * x.rank, 2)), keepdims=0)
    return y if keepdims else reshape(y, *unmarked(x.shape, marked(chosen, x.rank), x.rank - len(chosen)))


@reader("CumSum", "CumProd")
def running(x: Value, *, op: str, axis: Shape, exclusive: int = 0, reverse: int = 0) -> Value:
    if len(listed(axis)) != 1:
        raise ModelError("it needs exactly one axis")
    if x.dtype in HALVES:  # A float16 total would stop growing at 2048 times its terms.
        return cast(running(cast(x, FLOAT32), op=op, axis=axis, exclusive=exclusive, reverse=reverse), x.dtype)
    (along,) = normalized(axis, x.rank)
    if isinstance(along, int):
        return apply(op, x, axis=along, exclusive=exclusive, reverse=reverse)
    before = sizes.product(sizes.select(sizes.less(own, along), n, 1) for own, n in enumerate(x.shape))
    after = sizes.product(sizes.select(sizes.less(along, own), n, 1) for own, n in enumerate(x.shape))
    rows = reshape(x, before, pick(x.shape, along, 1), after)
    return reshape(apply(op, rows, axis=1, exclusive=exclusive, reverse=reverse), *x.shape)


@reader("Softmax", "LogSoftmax", "Hardmax")
def softmax(x: Value, *, op: str, version: int, axis: int | None = None) -> Value:
    """Before opset 13, `axis` and all after it count as one."""
    axis = resolve_axis((-1 if version >= 13 else 1) if axis is None else axis, x.rank)
    if version >= 13 or all(n == 1 for n in x.shape[axis + 1 :]):
        return apply(op, x, axis=axis)
    return reshape(apply(op, reshape(x, *x.shape[:axis], sizes.product(x.shape[axis:])), axis=axis), *x.shape)
