"""Arithmetic, comparisons and casts."""

import math
from functools import partial, reduce

from tensmith.errors import ModelError
from tensmith.graph.dtypes import BOOL, FLOAT64, FLOATS, INTEGERS, NATIVE, DType
from tensmith.graph.expr import Expr, bitcast, call, const, is_nan, maximum, minimum, sqrt, where
from tensmith.graph.nodes import Value
from tensmith.ops.build import apply
from tensmith.ops.registry import alias, elementwise
from tensmith.ops.tensor import NotNative

elementwise("Add")(lambda a, b: a + b)
elementwise("Sub")(lambda a, b: a - b)
elementwise("Mul")(lambda a, b: a * b)
elementwise("Div")(lambda a, b: a / b)
elementwise("Neg")(lambda x: -x)
elementwise("Abs")(lambda x: abs(x))
elementwise("Reciprocal", floats_only=True)(lambda x: 1 / x)
elementwise("Max")(lambda *xs: reduce(maximum, xs))
elementwise("Min")(lambda *xs: reduce(minimum, xs))
elementwise("Sign")(lambda x: where(x > 0, 1, where(x < 0, const(-1, x.dtype), x)))

_TRIGONOMETRY = ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh", "Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh")
for _name in ("Sqrt", "Exp", "Expm1", "Log", "Log1p", "Erf", "Floor", "Ceil", "Round", *_TRIGONOMETRY):
    elementwise(_name, floats_only=True)(partial(lambda op, x: call(op, x), _name.lower()))

elementwise("Equal")(lambda a, b: a.equals(b))
elementwise("Less")(lambda a, b: a < b)
elementwise("LessOrEqual")(lambda a, b: a <= b)
elementwise("Greater")(lambda a, b: a > b)
elementwise("GreaterOrEqual")(lambda a, b: a >= b)
elementwise("IsNaN", floats_only=True)(lambda x: is_nan(x))


def _bits(x: Expr) -> Expr:
    if x.dtype in FLOATS:
        raise ModelError(f"it cannot take {x.dtype}")
    return x


for _prefix in ("", "Bitwise"):
    elementwise(f"{_prefix}And")(lambda a, b: _bits(a) & b)
    elementwise(f"{_prefix}Or")(lambda a, b: _bits(a) | b)
    elementwise(f"{_prefix}Xor")(lambda a, b: _bits(a) ^ b)
    elementwise(f"{_prefix}Not")(lambda x: ~_bits(x))


@elementwise("BitShift")
def bit_shift(x: Expr, y: Expr, *, direction: str) -> Expr:
    if x.dtype not in INTEGERS or direction not in ("LEFT", "RIGHT"):
        raise ModelError(f"it cannot shift {x.dtype} to the {direction!r}")
    width = 8 * x.dtype.itemsize
    # Processors disagree about a shift by the whole width or more. It moves every bit out.
    within, amount = (y >= 0) & (y < width), y & (width - 1)
    if direction == "LEFT":
        return where(within, x << amount, 0)
    return where(within, x >> amount, x >> (width - 1) >> 1)


@elementwise("Mod")
def mod(a: Expr, b: Expr, *, fmod: int = 0) -> Expr:
    """Takes the sign of the divisor, or with `fmod` that of the dividend."""
    rest = call("rem", a, b)
    if fmod or a.dtype.kind == "u":
        return rest
    floored = where(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)
    return where(rest.equals(0), where(b < 0, const(-0.0, a.dtype), 0), floored) if a.dtype in FLOATS else floored


@elementwise("IsInf", floats_only=True)
def is_inf(x: Expr, *, detect_negative: int = 1, detect_positive: int = 1) -> Expr:
    negative, positive = (const(bool(detect), BOOL) for detect in (detect_negative, detect_positive))
    return (x.equals(-math.inf) & negative) | (x.equals(math.inf) & positive)


@elementwise("Where", mixed=True)
def choose(condition: Expr, x: Expr, y: Expr) -> Expr:
    if condition.dtype != BOOL or x.dtype != y.dtype:
        raise ModelError(f"it cannot choose between {x.dtype} and {y.dtype} by {condition.dtype}")
    return where(condition, x, y)


@alias("Sum")
def sum_of(*terms: Value) -> Value:
    return reduce(partial(apply, "Add"), terms)


@alias("Mean")
def mean_of(*terms: Value) -> Value:
    return apply("Div", sum_of(*terms), len(terms))


@elementwise("Cast", mixed=True)
def cast(x: Expr, *, to: DType, saturate: int = 1, round_mode: str = "up", stated: bool = False) -> Expr:
    """`stated` marks a Cast from or to 16-bit floats that the model asks for, unlike those inside an operator."""
    if to not in NATIVE:
        raise NotNative(f"generated code has no {to}")
    return x.to(to)


@elementwise("BitCast", mixed=True)
def bit_cast(x: Expr, *, to: DType) -> Expr:
    if to not in NATIVE or to == BOOL:
        raise NotNative(f"generated code does not reinterpret bits as {to}")
    if to.itemsize != x.dtype.itemsize:
        raise ModelError(f"{x.dtype} and {to} differ in width")
    return x.to(to) if x.dtype in (to, BOOL) else bitcast(x, to)


@elementwise("Clip")
def clip(x: Expr, min: Expr | None = None, max: Expr | None = None) -> Expr:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


@elementwise("Pow", mixed=True)
def power(x: Expr, y: Expr) -> Expr:
    base = x.widened()
    if y.op == "const" and y.value in (1, 2, 3, 4):
        return reduce(Expr.__mul__, [base] * int(y.value)).to(x.dtype)
    if y.op == "const" and y.value in (0.5, -0.5, -1) and x.dtype in FLOATS:
        # Unlike a square root, a power of one half takes -0 to 0 and -inf to inf.
        root = base if y.value == -1 else where(base.equals(-math.inf), math.inf, abs(sqrt(base)))
        return (root if y.value > 0 else 1 / root).to(x.dtype)
    if x.dtype not in FLOATS and y.dtype in FLOATS:
        base = x.to(FLOAT64)
    return call("pow", base, y.to(base.dtype)).to(x.dtype)
