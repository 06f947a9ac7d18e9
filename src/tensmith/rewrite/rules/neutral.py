"""Operations that do nothing, or whose result is known without their operand."""

import numpy as np

from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOATS
from tensmith.graph.nodes import Value, constant
from tensmith.ops.build import apply, reshape
from tensmith.rewrite.constants import scalar, uniform
from tensmith.rewrite.rounding import (
    EXACT,
)
from tensmith.rewrite.rule import Match, Result, attrs, operands, simplification

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": True, "Or": False}


def _broadcast(x: Value, like: Value) -> Value:
    """`x`, broadcast to the shape of `like`."""
    if x.shape == like.shape or (1,) * (like.rank - x.rank) + x.shape == like.shape:
        return reshape(x, *like.shape)
    return apply("Expand", x, shape=like.shape)


@simplification(
    "(Add | Sub | Mul | Div | Pow | And | Or)(x, c)",
    rounding=EXACT,
    examples=["0 + x(n, a)", "x(a) * floats([[1.0], [1.0]])", "x(a) / floats([[1.0]])", "And(true, flags(n))"],
    near_misses=["0 - x(a)", "1 / x(a)", "x(a) * 0", "x(3) * floats([1, 2, 1])"],
)
def drop_neutral_operand(m: Match, x: Value, c: Value) -> Result:
    """x + 0 == x - 0 == x * 1 == x / 1 == x ** 1 == x"""
    return _broadcast(x, m.value) if uniform(c) == _NEUTRAL[m.node.op] else None


@simplification(
    "(Neg | Not)(inner := (Neg | Not)(x))",
    rounding=EXACT,
    examples=["Neg(Neg(x(n, a)))", "Not(Not(flags(a)))"],
    near_misses=["Neg(Abs(x(a)))"],
)
def cancel_negations(m: Match, inner: Value, x: Value) -> Result:
    """--x == x"""
    return x if inner.op == m.node.op else None


@simplification(
    "Where(condition, x, y)",
    rounding=EXACT,
    examples=[
        "Where(true, x(1, a), x(n, a))",
        "Where(Not(flags(n, a)), x(a), x(n, 1))",
        "Where(flags(a), y := x(a), y)",
    ],
    near_misses=["Where(flags(a), x(a), x(a))"],
)
def simplify_choice(m: Match, condition: Value, x: Value, y: Value) -> Result:
    """where(true, x, y) == where(c, x, x) == x, and where(not c, x, y) == where(c, y, x)"""
    if (known := uniform(condition)) is not None or x is y:
        return _broadcast(x if known else y, m.value)
    return apply("Where", operands(condition)[0], y, x) if condition.op == "Not" else None


@simplification(
    "(GreaterOrEqual | Less)(x, c)",
    rounding=EXACT,
    examples=[
        "GreaterOrEqual(Range(start=0, limit=n, delta=1).reshape(n, 1), 0)",
        "Less(Range(start=3, limit=n + 3, delta=1), 2)",
    ],
    near_misses=["GreaterOrEqual(Range(start=0, limit=n, delta=1), 1)"],
)
def compare_positions(m: Match, x: Value, c: Value) -> Result:
    """arange(start, ...) >= c everywhere if start >= c, as in the masks that transformers builds"""
    counter = operands(x)[0] if x.op == "Reshape" else x
    if counter.op != "Range" or counter.dtype in FLOATS or (bound := scalar(c)) is None:
        return None
    start, delta = attrs(counter)["start"], attrs(counter)["delta"]
    if sizes.bounds(delta)[0] <= 0 or sizes.bounds(start)[0] < bound:
        return None
    return _broadcast(constant(np.bool_(m.node.op == "GreaterOrEqual")), m.value)


@simplification(
    "Pad(x, ...)",
    rounding=EXACT,
    examples=["Pad(x(n, a), pads=(0, 0, 0, 0))"],
    near_misses=["Pad(x(a, b), pads=(0, 1, 0, -1))"],
)
def drop_idle_pad(m: Match, x: Value) -> Result:
    """Padding by nothing changes nothing"""
    return x if set(m.attrs["pads"]) <= {0} else None
