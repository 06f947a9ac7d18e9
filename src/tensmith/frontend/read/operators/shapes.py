"""Constants, shape arithmetic and views."""

from typing import Any

import numpy as np

from tensmith.errors import ModelError
from tensmith.frontend.read.binding import reader
from tensmith.frontend.read.operators.axes import follows_from_dimensions, listed, marked, pick, unmarked
from tensmith.frontend.read.scope import Scope
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import FLOAT32, FLOAT64, FLOATS, HALVES, INT64, Array
from tensmith.graph.nodes import Value, constant, size_constant
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.build import apply, cast, reshape, transpose
from tensmith.ops.tensor import NotNative


@reader("Constant")
def read_constant(**attrs: Any) -> Value:
    if len(attrs) != 1:
        raise ModelError("it must have exactly one value")
    ((kind, value),) = attrs.items()
    dtypes = {"value_float": FLOAT32, "value_int": INT64, "value_string": np.dtype(object)}
    return constant(value, dtypes.get(kind.rstrip("s")))


@reader("Identity", any_type=True)
def identity(x: Value) -> Value:
    return x


def _known_shape(x: Value) -> Shape:
    if x.type.shape is None or x.type.dtype is None:
        raise NotNative("the rank of its input is unknown")
    return x.shape


@reader("Shape", any_type=True)
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    chosen = _known_shape(x)[start:end]
    return size_constant(chosen, (len(chosen),), INT64)


@reader("Size", any_type=True)
def size_of(x: Value) -> Value:
    return size_constant([sizes.product(_known_shape(x))], (), INT64)


@reader("ConstantOfShape")
def constant_of_shape(*, input: Shape, value: Array | None = None) -> Value:
    fill = constant(0, FLOAT32) if value is None else constant(value.ravel()[0])
    if not fill.is_native:
        raise NotNative(f"generated code has no {fill.dtype}")
    return apply("Expand", fill, shape=listed(input))


@reader("Range")
def read_range(start: Value, limit: Value, delta: Value, *, scope: Scope, stash_type: int = 1) -> Value:
    ends = [reshape(v) for v in (start, limit, delta)]
    whole = [_whole_number(v, scope) for v in ends]
    if None not in whole:
        return cast(apply("Range", start=whole[0], limit=whole[1], delta=whole[2]), start.dtype)
    first, last, step = (cast(v, FLOAT32) if v.dtype in HALVES else v for v in ends)
    span = apply("Div", cast(apply("Sub", last, first), FLOAT64), cast(step, FLOAT64))
    (count,) = scope.sizes_of(cast(apply("Ceil", span), INT64))
    is_finite = sizes.less(sizes.maximum(count, -count), sizes.LARGEST_DIMENSION)
    facts.require(is_finite, "its step is 0, or its bounds are not finite")
    steps = cast(apply("Range", start=0, limit=count, delta=1), step.dtype)
    return cast(apply("Add", apply("Mul", steps, step), first), start.dtype)


def _whole_number(scalar: Value, scope: Scope) -> Size | None:
    if scalar.dtype not in FLOATS:
        return scope.sizes_of(scalar)[0]
    if scalar.array is not None:
        return int(scalar.array) if float(scalar.array).is_integer() else None
    if scalar.node and scalar.op == "Cast" and scalar.dtype not in HALVES and scalar.node.operands[0].is_symbolic:
        return scope.sizes_of(scalar.node.operands[0])[0]
    return None


@reader("Expand")
def expand(x: Value, *, shape: Shape) -> Value:
    y = apply("Expand", x, shape=listed(shape))
    return x if y.shape == x.shape else y


@reader("Squeeze")
def squeeze(x: Value, *, axes: Shape | None = None) -> Value:
    if axes is None:
        return reshape(x, *(n for n in x.shape if not facts.decide(sizes.equal(n, 1), usual=False)))
    dropped = marked(axes, x.rank)
    for drop, n in zip(dropped, x.shape, strict=True):
        facts.require(sizes.any_of(1 - drop, sizes.equal(n, 1)), "an axis of size {} cannot be squeezed", n)
    return reshape(x, *unmarked(x.shape, dropped, x.rank - len(listed(axes))))


@reader("Unsqueeze")
def unsqueeze(x: Value, *, axes: Shape) -> Value:
    added = marked(axes, x.rank + len(listed(axes)))
    own = (pick(x.shape, axis - sizes.total(added[:axis]), 1) for axis in range(len(added)))
    return reshape(x, *(sizes.select(new, 1, n) for new, n in zip(added, own, strict=True)))


@reader("Reshape")
def read_reshape(x: Value, *, shape: Shape, allowzero: int = 0) -> Value:
    def explicit(axis: int, size: Size) -> tuple[Size, Size]:
        """The size with a 0 replaced, and whether it is -1."""
        copies = not allowzero and axis < x.rank and size != x.shape[axis]
        if size in x.shape and not copies:
            return size, 0
        if (
            isinstance(size, sizes.Sym)
            and follows_from_dimensions(size)
            and facts.assume(sizes.at_least(size, int(copies)))
        ):
            return size, 0
        facts.require(sizes.at_least(size, -1), "a size of {} is negative", size)
        return sizes.select(sizes.equal(size, 0), x.shape[axis], size) if copies else size, sizes.equal(size, -1)

    pairs = [explicit(*place) for place in enumerate(listed(shape))]
    given, inferred = [size for size, _ in pairs], [unknown for _, unknown in pairs]
    facts.require(sizes.at_least(1, sizes.total(inferred)), "only one size may be -1")
    known = [sizes.select(unknown, 1, size) for unknown, size in zip(inferred, given, strict=True)]
    # An empty axis on both sides cancels, as a symbolic batch does: (0, 3, 4) reshaped to (0, -1) is (0, 12).
    before, after = ([n for n in side if n != 0 or 0 not in known] for side in (x.shape, known))
    rest = sizes.floordiv(sizes.product(before), sizes.product(after))
    return reshape(x, *(sizes.select(unknown, rest, size) for unknown, size in zip(inferred, given, strict=True)))


@reader("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    if not -x.rank <= axis <= x.rank:
        raise ModelError(f"axis {axis} is out of range for rank {x.rank}")
    return reshape(x, sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:]))


@reader("Transpose")
def read_transpose(x: Value, *, perm: tuple[int, ...] | None = None) -> Value:
    return transpose(x, *(reversed(range(x.rank)) if perm is None else perm))
