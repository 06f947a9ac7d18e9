"""Constants, shape arithmetic and views."""

from typing import Any

from tensmith.errors import ModelError
from tensmith.frontend.binding import reader
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import FLOAT32, INT64
from tensmith.graph.nodes import Value, constant, size_constant
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.build import apply, reshape, transpose
from tensmith.ops.tensor import NotNative


@reader("Constant")
def read_constant(**attrs: Any) -> Value:
    if len(attrs) != 1:
        raise ModelError("it must have exactly one value")
    ((kind, value),) = attrs.items()
    if kind == "sparse_value":
        raise NotNative("it is sparse")
    return constant(value, {"value_float": FLOAT32, "value_int": INT64}.get(kind.rstrip("s")))


@reader("Identity", any_type=True)
def identity(x: Value) -> Value:
    return x


@reader("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return size_constant(x.shape[start:end], (len(x.shape[start:end]),), INT64)


@reader("Reshape")
def read_reshape(x: Value, *, shape: Shape, allowzero: int = 0) -> Value:
    def explicit(axis: int, size: Size) -> Size:
        if allowzero or axis >= x.rank or size == x.shape[axis]:
            return size
        if isinstance(size, int) or sizes.bounds(size)[0] < -1 or not facts.assume(sizes.less(0, size)):
            return sizes.select(sizes.equal(size, 0), x.shape[axis], size)
        return size

    given = [explicit(*place) for place in enumerate(shape)]
    for size in given:
        facts.require(sizes.at_least(size, -1), "a size of {} is negative", size)
    inferred = [sizes.equal(size, -1) for size in given]
    facts.require(sizes.at_least(1, sizes.total(inferred)), "only one size may be -1")
    known = sizes.product(sizes.select(unknown, 1, size) for unknown, size in zip(inferred, given, strict=True))
    rest = sizes.product(x.shape) // known
    return reshape(x, *(sizes.select(unknown, rest, size) for unknown, size in zip(inferred, given, strict=True)))


@reader("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    return reshape(x, sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:]))


@reader("Transpose")
def read_transpose(x: Value, *, perm: tuple[int, ...] | None = None) -> Value:
    return transpose(x, *(reversed(range(x.rank)) if perm is None else perm))


@reader("Pad")
def pad(x: Value, value: Value | None = None, *, pads: Shape, mode: str = "constant") -> Value:
    return apply("Pad", x, value, pads=pads, mode=mode)
