"""Scatters and one-hot encodings."""

from typing import Any

from tensmith.errors import ModelError
from tensmith.frontend.read.binding import reader
from tensmith.frontend.read.scope import Scope
from tensmith.graph.dtypes import FLOAT32, FLOATS, HALVES, INT64, NATIVE, DType
from tensmith.graph.nodes import Value, constant, size_constant
from tensmith.ops.build import apply, cast, reshape
from tensmith.ops.tensor import NotNative


@reader("Scatter", "ScatterElements", "ScatterND")
def scatter(data: Value, indices: Value, updates: Value, *, op: str, reduction: str = "none", **axis: Any) -> Value:
    op = "ScatterElements" if op == "Scatter" else op
    if reduction != "mean":
        return apply(op, data, indices, updates, reduction=reduction, **axis)
    narrow_integer = data.dtype not in FLOATS and data.dtype.itemsize < 8
    wide = FLOAT32 if data.dtype in HALVES else INT64 if narrow_integer else data.dtype
    total = apply(op, cast(data, wide), indices, cast(updates, wide), reduction="add", **axis)
    once, each = (apply("Expand", constant(1, wide), shape=x.shape) for x in (data, updates))
    count = apply(op, once, indices, each, reduction="add", **axis)
    if wide not in FLOATS:  # The mean rounds down, but Div rounds toward zero.
        total = apply("Sub", total, apply("Mod", total, count))
    return cast(apply("Div", total, count), data.dtype)


@reader("OneHot")
def one_hot(indices: Value, classes: Value, values: Value, *, version: int, scope: Scope, axis: int = -1) -> Value:
    (depth,) = scope.sizes_of(cast(reshape(classes), INT64))
    if version < 11:  # A negative index did not yet count from the end.
        indices = cast(indices, INT64)
        indices = apply("Where", apply("Less", indices, 0), size_constant([depth], (), INT64), indices)
    return apply("OneHot", indices, values, depth=depth, axis=axis)


@reader("EyeLike")
def eye_like(x: Value, *, dtype: DType | None = None, k: int = 0) -> Value:
    if x.rank != 2:
        raise ModelError(f"it takes a matrix, not a tensor of rank {x.rank}")
    if dtype is not None and dtype not in NATIVE:
        raise NotNative(f"generated code has no {dtype}")
    rows, columns = (apply("Range", start=at, limit=at + n, delta=1) for at, n in zip((k, 0), x.shape, strict=True))
    return cast(apply("Equal", reshape(rows, x.shape[0], 1), columns), x.dtype if dtype is None else dtype)
