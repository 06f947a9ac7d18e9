"""Views and casts that cancel or combine."""

import numpy as np

from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import BFLOAT16, BOOL, FLOAT32, FLOAT64, FLOATS, DType
from tensmith.graph.nodes import Value, constant
from tensmith.graph.sizes import Shape
from tensmith.ops.build import apply, cast, narrow, reshape, transpose
from tensmith.ops.tensor import broadcast_shapes
from tensmith.rewrite.axes import carried_order, cuts_of, inverse, sliced
from tensmith.rewrite.rounding import (
    EXACT,
)
from tensmith.rewrite.rule import Declined, Match, Result, attrs, operands, redo, simplification


@simplification(
    "(Reshape | Expand | Cast | Concat)(x)",
    rounding=EXACT,
    examples=["Expand(x(n, a), shape=(1, a))", "Concat(x(n, a), axis=0)", "Cast(x(a), to=f64)"],
    near_misses=["x(2, 3).reshape(3, 2)", "Cast(x(a), to=i64)"],
)
def drop_idle_view(m: Match, x: Value) -> Result:
    """A view or a cast that keeps the shape and the type changes nothing"""
    return x if x.type == m.value.type else None


@simplification(
    "(Reshape | Expand)(inner := (Reshape | Expand)(x))",
    rounding=EXACT,
    examples=["x(n, a, b).reshape(n * a, b).reshape(n, a * b)", "Expand(Expand(x(1, 1), shape=(a, 1)), shape=(a, n))"],
    near_misses=["Expand(x(1, a), shape=(b, a)).reshape(a * b)"],
)
def merge_reshapes(m: Match, inner: Value, x: Value) -> Result:
    """x.reshape(a).reshape(b) == x.reshape(b), and likewise for Expand"""
    return redo(m.value, x, shape=m.value.shape) if inner.op == m.node.op else None


@simplification(
    "Transpose(inner := Transpose(x))", rounding=EXACT, examples=["x(n, a, b).transpose(1, 2, 0).transpose(0, 2, 1)"]
)
def merge_transposes(m: Match, inner: Value, x: Value) -> Result:
    """x.transpose(p).transpose(q) == x.transpose(p[q])"""
    return transpose(x, *(attrs(inner)["perm"][axis] for axis in m.attrs["perm"]))


@simplification(
    "Transpose(x)",
    rounding=EXACT,
    examples=["x(n, 1, a).transpose(1, 0, 2)"],
    near_misses=["x(a, 1, a).transpose(2, 1, 0)"],
)
def transpose_as_reshape(m: Match, x: Value) -> Result:
    """A Transpose that moves only axes of size 1 is a Reshape"""
    order = [axis for axis in m.attrs["perm"] if x.shape[axis] != 1]
    return reshape(x, *m.value.shape) if order == sorted(order) else None


def _holds_every(wide: DType, own: DType) -> bool:
    if own == BFLOAT16 or wide == BFLOAT16:
        return own == BOOL or wide in (FLOAT32, FLOAT64)
    # NumPy calls int64 to float64 safe, though it rounds.
    return np.can_cast(own, wide) and (own in FLOATS or wide not in FLOATS or own.itemsize < wide.itemsize)


@simplification(
    "Cast(inner := Cast(x))",
    rounding=EXACT,
    examples=["Cast(Cast(flags(n, a), to=i64), to=f64)", "Cast(Cast(Cast(x(a), to=f32), to=f64), to=f32)"],
    near_misses=["Cast(Cast(x(a), to=i64), to=f64)", "Cast(Cast(x(a), to=f32), to=f64)"],
)
def merge_casts(m: Match, inner: Value, x: Value) -> Result:
    """x.astype(a).astype(b) == x.astype(b) when the first cast is exact"""
    # Out of range, an integer wraps round and a float does not.
    changes_overflow = inner.dtype in FLOATS and x.dtype.kind in "iu" and m.value.dtype.kind in "iu"
    if changes_overflow or not _holds_every(inner.dtype, x.dtype):
        return Declined("the first cast changes values")
    return cast(x, m.value.dtype)


@simplification(
    "Gather(x, indices)",
    rounding=EXACT,
    examples=["Gather(x(n, 5, a), ints(-2), axis=1)", "Gather(x(a, n), ints(0), axis=1)", "Gather(x(7), ints([1, 4]))"],
    near_misses=["Gather(x(7, a), ints([0, 1, 3]))", "Gather(x(n, a), ints(1))", "Gather(x(7), ints([-1, 0]))"],
)
def gather_as_slice(m: Match, x: Value, indices: Value) -> Result:
    """x[[i, i + s, ...]] == x[i::s][:count], for indices that are surely in range"""
    if indices.array is None or not indices.array.size:
        return None
    axis, chosen = m.attrs["axis"] % x.rank, indices.array.ravel().astype(np.int64)
    first, last, extent = int(chosen[0]), int(chosen[-1]), x.shape[axis]
    step = int(chosen[1]) - first if len(chosen) > 1 else 1
    if step < 1 or (np.diff(chosen) != step).any() or first < 0 <= last:
        return None
    # A Gather itself requires an axis that is not empty.
    if (needed := max(last + 1, -first)) > 1 and not facts.current().holds(sizes.at_least(extent, needed)):
        return Declined("the index may be out of range")
    return reshape(narrow(x, axis, first + extent if first < 0 else first, len(chosen), step), *m.value.shape)


@simplification(
    "Elementwise(...)",
    rounding=EXACT,
    examples=["Expand(x(1, a), shape=(n, a)) + x(n, a)", "Relu(Expand(x(a, 1), shape=(a, n)))"],
    near_misses=["x(1, a) + x(n, a)"],
)
def broadcast_last(m: Match) -> Result:
    """f(expand(x), y) == expand(f(x, y))"""
    if not any(v.op == "Expand" for v in m.node.operands):
        return None
    inputs = [operands(v)[0] if v and v.op == "Expand" else v for v in m.node.inputs]
    if broadcast_shapes(*(v.shape for v in inputs if v)) == m.value.shape:
        return redo(m.value, *inputs)
    if m.shared(*(v for v in m.node.operands if v.op == "Expand")) and m.target == "onnx":
        return None
    return apply("Expand", redo(m.value, *inputs), shape=m.value.shape)


@simplification(
    "Concat(...)",
    rounding=EXACT,
    examples=["Concat(Concat(x(n, a), x(n, b), axis=1), x(n, c), axis=-1)", "Concat(x(a, 0), x(a, b), axis=1)"],
    near_misses=["Concat(Concat(x(a, a), x(a, a), axis=0), x(2 * a, a), axis=1)"],
)
def flatten_concats(m: Match) -> Result:
    """concat(concat(a, b), c, empty) == concat(a, b, c)"""
    axis = m.attrs["axis"] % m.value.rank
    parts: list[Value] = []
    for part in m.node.operands:
        if part.op == "Concat" and attrs(part)["axis"] % part.rank == axis and not m.shared(part):
            parts += operands(part)
        elif part.shape[axis] != 0:
            parts.append(part)
    return redo(m.value, *parts) if parts and tuple(parts) != m.node.operands else None


def _cut_of(value: Value, axis: int) -> tuple[Value, sizes.Size]:
    """The tensor of which `value` is an unbroken run along `axis`, and where the run starts."""
    if value.op == "Slice" and (attrs(value)["axes"], attrs(value)["steps"]) == ((axis,), (1,)):
        return operands(value)[0], attrs(value)["starts"][0]
    return value, 0


@simplification(
    "Concat(...)",
    rounding=EXACT,
    examples=["Concat((y := x(n, 7))[:, 1:3], y[:, 3:6], x(n, a), axis=1)"],
    near_misses=["Concat((y := x(n, 6))[:, 3:], y[:, :3], axis=1)", "Concat((y := x(a, 6))[:, :3], y[:, 3:], axis=0)"],
)
def join_adjacent_slices(m: Match) -> Result:
    """concat(x[a:b], x[b:c]) == x[a:c]"""
    axis = m.attrs["axis"] % m.value.rank
    runs: list[tuple[Value, sizes.Size, sizes.Size]] = []
    for part in m.node.operands:
        whole, start = _cut_of(part, axis)
        if runs and runs[-1][0] is whole and runs[-1][1] + runs[-1][2] == start:
            runs[-1] = (whole, runs[-1][1], runs[-1][2] + part.shape[axis])
        else:
            runs.append((whole, start, part.shape[axis]))
    if len(runs) == len(m.node.operands):
        return None
    return redo(m.value, *(narrow(whole, axis, start, count) for whole, start, count in runs))


@simplification(
    "Slice(x)",
    rounding=EXACT,
    examples=[
        "x(9, 8)[1::2, 1:][::-1, 2:5]",
        "Slice(x(n, a), axes=(0,), starts=(0,), counts=(n,), steps=(1,))",
        "Slice(x(n, 4), axes=(0, 1), starts=(0, 1), counts=(n, 2), steps=(1, 1))",
    ],
    near_misses=["x(a, b)[::-1]"],
)
def merge_slices(m: Match, x: Value) -> Result:
    """x[a::s][b::t] == x[a + b*s :: s*t], and x[:] == x"""
    cuts = cuts_of(m.value)
    if x.op == "Slice":
        inner, x = cuts_of(x), operands(x)[0]
        for axis, (first, count, step) in inner.items():
            start, count, stride = cuts.get(axis, (0, count, 1))
            cuts[axis] = (first + start * step, count, step * stride)
    cuts = {axis: cut for axis, cut in sorted(cuts.items()) if cut != (0, x.shape[axis], 1)}
    if x is m.node.inputs[0] and len(cuts) == len(m.attrs["axes"]):
        return None
    return sliced(x, cuts)


def _reshape_last(x: Value, perm: tuple[int, ...], result: Value) -> Value | None:
    """Transpose(Reshape(x)) as Reshape(Transpose(x))."""
    reshaped = tuple(result.shape[axis] for axis in inverse(perm))
    order = carried_order(x.shape, reshaped, perm)
    return None if order is None else reshape(transpose(x, *order), *result.shape)


def _transpose_last(x: Value, perm: tuple[int, ...], shape: Shape) -> Value | None:
    """Reshape(Transpose(x)) as Transpose(Reshape(x))."""
    order = carried_order(shape, tuple(x.shape[axis] for axis in perm), inverse(perm))
    return None if order is None else transpose(reshape(x, *(shape[axis] for axis in order)), *inverse(order))


@simplification(
    "Reshape(moved := Transpose(inner := Reshape(x)))",
    rounding=EXACT,
    examples=[
        "x(n, a, b, c).reshape(n * a, b, c).transpose(0, 2, 1).reshape(n, a, c, b)",
        "x(b, n, a * c).reshape(b, n * a, c).transpose(1, 0, 2).reshape(n, a, b, c)",
    ],
    near_misses=["x(n, a * b, c).reshape(n, a, b, c).transpose(0, 2, 1, 3).reshape(n, a * b, c)"],
)
def merge_reshapes_round_transpose(m: Match, moved: Value, inner: Value, x: Value) -> Result:
    """A Transpose changes places with a Reshape whose runs of axes it keeps whole, so that two Reshapes meet"""
    if m.shared(moved):
        return None
    if (exchanged := _reshape_last(x, attrs(moved)["perm"], moved)) is not None:
        return reshape(exchanged, *m.value.shape)
    return _transpose_last(inner, attrs(moved)["perm"], m.value.shape)


@simplification(
    "Transpose(reshaped := Reshape(inner := Transpose(x)))",
    rounding=EXACT,
    examples=[
        "x(n, a, b, c).transpose(0, 3, 1, 2).reshape(n, c, a * b).transpose(0, 2, 1)",
        "x(n, a * b, c).transpose(1, 0, 2).reshape(a, b, n, 1, c).transpose(1, 2, 3, 0, 4)",
    ],
    near_misses=["x(2, 3, 5).transpose(1, 0, 2).reshape(2, 3, 5).transpose(1, 0, 2)"],
)
def merge_transposes_round_reshape(m: Match, reshaped: Value, inner: Value, x: Value) -> Result:
    """A Reshape changes places with a Transpose that keeps its runs of axes whole, so that two Transposes meet"""
    if m.shared(reshaped):
        return None
    if (exchanged := _reshape_last(inner, m.attrs["perm"], m.value)) is not None:
        return exchanged
    exchanged = _transpose_last(x, attrs(inner)["perm"], reshaped.shape)
    return exchanged and redo(m.value, exchanged)


@simplification(
    "Concat(Neg(second := Slice(x)), first := Slice(_))",
    rounding=EXACT,
    only="kernels",
    examples=["Concat(Neg((y := x(n, a, 6))[:, :, 3:]), y[:, :, :3], axis=-1)"],
    near_misses=[
        "Concat(Neg((y := x(n, 5))[:, 3:]), y[:, :3], axis=1)",
        "Concat(Neg(x(n, 6)[:, 3:]), x(n, 6)[:, :3], axis=1)",
    ],
)
def rotate_halves_in_a_view(m: Match, second: Value, x: Value, first: Value) -> Result:
    """concat(-x[h:], x[:h]) == x.reshape(2, h)[::-1] * [[-1], [1]], which a rotary embedding need not store"""
    last, half = x.rank - 1, first.shape[-1]
    if operands(first)[0] is not x or m.attrs["axis"] % x.rank != last or x.shape != m.value.shape:
        return None
    if x.dtype not in FLOATS or (cuts_of(first), cuts_of(second)) != ({last: (0, half, 1)}, {last: (half, half, 1)}):
        return None
    swapped = narrow(reshape(x, *x.shape[:-1], 2, half), last, 1, 2, -1)
    return reshape(apply("Mul", swapped, constant([[-1], [1]], x.dtype)), *x.shape)
