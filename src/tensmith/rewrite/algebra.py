"""Reads a tree of arithmetic by its meaning, so that one rule covers every order in which it can be written."""

import math

import ml_dtypes
import numpy as np
from numpy.polynomial import polynomial as polynomials

from tensmith.graph.dtypes import FLOATS, HALVES, Array, DType
from tensmith.graph.nodes import Value
from tensmith.rewrite.constants import scalar
from tensmith.rewrite.rule import operands

# Deeper than any spelling of a norm or an activation. It bounds the work at each node.
_DEPTH = 6


def is_close(a: float, b: float, dtype: DType) -> bool:
    """Whether two numbers differ by no more than a few roundings."""
    rounding = float(ml_dtypes.finfo(dtype).eps)  # type: ignore[no-untyped-call]
    return math.isclose(a, b, rel_tol=rounding * (2 if dtype in HALVES else 16))


def is_finite(array: Array) -> bool:
    """Of weights, without making an array of their size."""
    return not array.size or (math.isfinite(array.min()) and math.isfinite(array.max()))


def unscaled(value: Value) -> tuple[float, Value]:
    """A finite number and a tensor of the same shape, whose product is `value`."""
    if value.op in ("Mul", "Div") and value.dtype in FLOATS:
        a, b = operands(value)
        for rest, factor in ((a, b), (b, a))[: 2 if value.op == "Mul" else 1]:
            number = scalar(factor)
            if number and math.isfinite(number) and rest.shape == value.shape:
                return (number if value.op == "Mul" else 1 / number), rest
    return 1, value


def polynomial(value: Value, x: Value, depth: int = _DEPTH) -> Array | None:
    """The coefficients of `value` in powers of `x`, lowest first, if it is such a sum."""
    if value is x:
        return np.array([0.0, 1.0])
    if (number := scalar(value)) is not None:
        return np.array([float(number)])
    if not depth or value.op not in ("Add", "Sub", "Mul", "Div", "Pow"):
        return None
    a, b = (polynomial(part, x, depth - 1) for part in operands(value))
    if a is None or b is None or not (np.isfinite(a).all() and np.isfinite(b).all()):
        return None
    if value.op == "Div":
        return a / b[0] if len(b) == 1 and b[0] else None
    if value.op == "Pow":
        return polynomials.polypow(a, int(b[0])) if len(b) == 1 and b[0] in (2, 3) else None
    combine = {"Add": polynomials.polyadd, "Sub": polynomials.polysub, "Mul": polynomials.polymul}[value.op]
    return np.asarray(combine(a, b))


def is_polynomial(value: Value, x: Value, *coefficients: float) -> bool:
    found = polynomial(value, x)
    if found is None or len(found) != len(coefficients):
        return False
    return all(is_close(a, b, x.dtype) for a, b in zip(found, coefficients, strict=True))


def as_power(value: Value) -> tuple[Value, float]:
    """A base and an exponent."""
    if value.op in ("Sqrt", "Reciprocal"):
        inner, exponent = operands(value)[0], 0.5 if value.op == "Sqrt" else -1
    elif value.op == "Div" and scalar(operands(value)[0]) == 1:
        inner, exponent = operands(value)[1], -1
    elif value.op == "Pow" and (number := scalar(operands(value)[1])) is not None:
        inner, exponent = operands(value)[0], number
    elif value.op == "Mul" and operands(value)[0] is operands(value)[1]:
        inner, exponent = operands(value)[0], 2
    else:
        return value, 1
    if exponent == -1 and inner.op == "Sqrt":
        return operands(inner)[0], -0.5
    return inner, exponent
