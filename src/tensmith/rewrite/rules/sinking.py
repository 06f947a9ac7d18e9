"""Views and casts move down, towards another with which they may cancel."""

from tensmith.graph import sizes
from tensmith.graph.nodes import Value
from tensmith.ops.build import reshape, transpose
from tensmith.rewrite.axes import inverse
from tensmith.rewrite.rounding import (
    EXACT,
    Case,
    rounds,
)
from tensmith.rewrite.rule import Match, Result, attrs, operands, redo, rule


def _undone(x: Value, perm: tuple[int, ...]) -> Value:
    """What `perm` would turn into `x`."""
    if x.op == "Transpose" and attrs(x)["perm"] == perm:
        return operands(x)[0]
    if sizes.product(x.shape) == 1:
        return x
    return transpose(reshape(x, *(1,) * (len(perm) - x.rank), *x.shape), *inverse(perm))


@rule(
    "(Elementwise | Concat)(...)",
    rounding=EXACT,
    examples=[
        "x(n, a, b).transpose(2, 0, 1) * w(a)",
        "Clip(x(n, a).transpose(1, 0), None, 0.5)",
        "x(a, b, c).transpose(1, 2, 0) + x(b, c, a)",
        "Concat(x(n, a, b).transpose(2, 0, 1), x(n, c, b).transpose(2, 0, 1), axis=-1)",
    ],
    near_misses=["x(a, b).transpose(1, 0) + x(n, b, a)"],
)
def sink_transpose(m: Match) -> Result:
    """f(x.transpose(p), y) == f(x, y.transpose(p^-1)).transpose(p)"""
    moved = next((v for v in m.node.operands if v.op == "Transpose" and v.rank == m.value.rank), None)
    if moved is None:
        return None
    perm = attrs(moved)["perm"]
    changed = {"axis": perm[m.attrs["axis"]]} if m.node.op == "Concat" else {}
    return transpose(redo(m.value, *(v and _undone(v, perm) for v in m.node.inputs), **changed), *perm)


def _keeps_the_order(m: Match, moved: Value, x: Value) -> bool:
    sums = m.node.op.startswith("Reduce") and m.node.op not in ("ReduceMax", "ReduceMin")
    axes = [attrs(moved)["perm"][axis] for axis in sorted(a % x.rank for a in m.attrs["axes"])] if sums else []
    return axes == sorted(axes)


@rule(
    "(Reduction | Pad | LayerNormalization | RMSNormalization)(moved := Transpose(x), ...)",
    rounding=rounds(exact=Case("unless the axes of a sum change places", _keeps_the_order)),
    examples=[
        "mean(x(n, a, b, c).transpose(0, 3, 1, 2), 2, 3)",
        "ReduceSum(x(n, a, b).transpose(0, 2, 1), axes=(1, 2))",
        "ReduceMax(x(n, a, b, c).transpose(3, 0, 2, 1), axes=(1,), keepdims=0)",
        "Softmax(x(n, a, b).transpose(2, 0, 1), axis=-1)",
        "Pad(x(n, a, b).transpose(2, 0, 1), floats(2), pads=(1, 0, 2, 3, 0, 0))",
        "x(n, a, b).transpose(1, 0, 2) @ w(b, c)",
        "LayerNormalization(x(n, a, b).transpose(1, 0, 2), w(b), w(b))",
    ],
    near_misses=[
        "x(n, a, b).transpose(0, 2, 1) @ w(a, c)",
        "x(a, a, b).transpose(1, 0, 2) @ w(a, b, c)",
        "LayerNormalization(x(n, a, b).transpose(0, 2, 1), w(a))",
    ],
)
def sink_transpose_by_axes(m: Match, moved: Value, x: Value) -> Result:
    """f(x.transpose(p), axes) == f(x, p[axes]).transpose(p)"""
    op, perm, rest = m.node.op, attrs(moved)["perm"], m.node.inputs[1:]
    if op.startswith("Reduce"):
        axes = tuple(sorted(perm[axis] for axis in m.attrs["axes"]))
        kept = [axis for axis in range(x.rank) if m.attrs["keepdims"] or axis not in axes]
        return transpose(redo(m.value, x, axes=axes), *(kept.index(axis) for axis in perm if axis in kept))
    if op in ("Softmax", "LogSoftmax"):
        y = redo(m.value, x, axis=perm[m.attrs["axis"]])
    elif op == "Pad":
        pads = m.attrs["pads"]
        y = redo(m.value, x, *rest, pads=tuple(pads[side + axis] for side in (0, x.rank) for axis in inverse(perm)))
    elif op in ("MatMul", "LayerNormalization", "RMSNormalization") and perm[-1] == x.rank - 1:
        by_rows = m.attrs.get("axis", -1) % x.rank == x.rank - 1
        if not by_rows or any(v.rank > (2 if op == "MatMul" else 1) for v in m.node.operands[1:]):
            return None
        y = redo(m.value, x, *rest)
    else:
        return None
    return transpose(y, *perm)


@rule(
    "Elementwise(...)",
    rounding=EXACT,
    examples=[
        "Relu(x(n, a * b).reshape(n, a, b))",
        "x(n, a, b).reshape(n * a, b) * w(1, b)",
        "x(n, a * b).reshape(n, a, b) + x(n, a * b).reshape(n, a, b)",
    ],
    near_misses=["x(n, 6).reshape(n, 2, 3) * w(3)", "x(a, 1).reshape(1, a) + x(a, 1)"],
)
def sink_reshape(m: Match) -> Result:
    """f(x.reshape(s)) == f(x).reshape(s)"""
    shape = m.value.shape
    inner = next((operands(v)[0] for v in m.node.operands if v.op == "Reshape" and v.shape == shape), None)
    if inner is None:
        return None

    def unreshaped(v: Value) -> Value | None:
        count = sizes.product(v.shape)
        if v.op == "Reshape" and v.shape == shape and operands(v)[0].shape == inner.shape:
            return operands(v)[0]
        if count == 1:
            return reshape(v)
        return reshape(v, count) if v.shape[-1:] == inner.shape[-1:] == shape[-1:] == (count,) else None

    inputs = {v: unreshaped(v) for v in m.node.operands}
    if None in inputs.values():
        return None
    return reshape(redo(m.value, *(v and inputs[v] for v in m.node.inputs)), *shape)


@rule(
    "(Transpose | Reshape | Expand | Concat)(first := Cast(x), ...)",
    rounding=EXACT,
    examples=[
        "Cast(flags(n, a), to=f64).transpose(1, 0)",
        "Concat(Cast(ids(9, n, a), to=f64), Cast(ids(9, n, b), to=f64), axis=1)",
    ],
    near_misses=[
        "Concat(Cast(ids(9, a), to=f64), Cast(flags(b), to=f64), axis=0)",
        "Cast(x(a, b), to=f32).transpose(1, 0)",
    ],
)
def sink_cast(m: Match, first: Value, x: Value) -> Result:
    """Elements are moved before they are widened, and joined before they are cast"""
    if not all(v.op == "Cast" and operands(v)[0].dtype == x.dtype for v in m.node.operands):
        return None
    if m.shared(*m.node.operands) or (m.node.op != "Concat" and x.dtype.itemsize >= first.dtype.itemsize):
        return None
    return redo(first, redo(m.value, *(operands(v)[0] for v in m.node.operands)))
