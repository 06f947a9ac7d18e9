"""Arithmetic, comparisons and casts."""

from functools import reduce

from tensmith.graph.dtypes import FLOAT64, FLOATS, NATIVE, DType
from tensmith.graph.expr import Expr, call, maximum, minimum, sqrt, where
from tensmith.ops.registry import elementwise
from tensmith.ops.tensor import NotNative

elementwise("Add")(lambda a, b: a + b)
elementwise("Sub")(lambda a, b: a - b)
elementwise("Mul")(lambda a, b: a * b)
elementwise("Div")(lambda a, b: a / b)
elementwise("Neg")(lambda x: -x)
elementwise("Abs")(lambda x: abs(x))
elementwise("Sqrt", floats_only=True)(lambda x: sqrt(x))
elementwise("Max")(lambda *xs: reduce(maximum, xs))
elementwise("Min")(lambda *xs: reduce(minimum, xs))
elementwise("Relu")(lambda x: maximum(x, 0))
elementwise("Equal")(lambda a, b: a.equals(b))
elementwise("Where", mixed=True)(lambda condition, x, y: where(condition, x, y))


@elementwise("Cast", mixed=True)
def cast(x: Expr, *, to: DType, saturate: int = 1, round_mode: str = "up") -> Expr:
    if to not in NATIVE:
        raise NotNative(f"generated code has no {to}")
    return x.to(to)


@elementwise("Clip")
def clip(x: Expr, min: Expr | None = None, max: Expr | None = None) -> Expr:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


@elementwise("Pow", mixed=True)
def power(x: Expr, y: Expr) -> Expr:
    base = x.widened()
    if y.op == "const" and y.value in (1, 2, 3, 4):
        return reduce(Expr.__mul__, [base] * int(y.value)).to(x.dtype)
    if x.dtype not in FLOATS and y.dtype in FLOATS:
        base = x.to(FLOAT64)
    return call("pow", base, y.to(base.dtype)).to(x.dtype)
