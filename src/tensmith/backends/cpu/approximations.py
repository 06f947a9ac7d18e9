"""Float32 functions, and 16-bit floats, in terms of arithmetic that vectorises.

The polynomials are minimax fits of relative error, by iteratively reweighted least squares. docs/architecture.md states
the errors, which tests measure against float64.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from tensmith.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, HALVES, INT32, INT64
from tensmith.graph.expr import Expr, bitcast, call, const, fma, is_nan, maximum, minimum, where

_UINT16 = np.dtype(np.uint16)
_SIGN = -(2**31)
# ln 2 in two parts. The first has few enough bits that its product with any exponent is exact.
_LN2_HIGH = 0.693145751953125
_LN2_LOW = math.log(2) - _LN2_HIGH
# Likewise pi, for up to this many radians. The sine of float64's pi is what that lacks.
SINE_RANGE = 2.0**17
_PI_HIGH = math.floor(math.pi * 2**30) / 2**30
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)
# exp(r) for |r| up to ln(2) / 2.
EXP_SERIES = (1, 0.999999707, 0.499991495, 0.166676362, 0.0418979315, 0.0082903142)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    return reduce(lambda total, c: fma(total, x, c), reversed(coefficients[:-1]), const(coefficients[-1], x.dtype))


def _exp(x: Expr) -> Expr:
    # exp(x) = 2^(n-1) * 2 exp(r). Adding `magic` rounds to n and leaves the exponent field of 2^(n-1) in the low bits.
    # At the clamps that field is 0 or the product overflows, which gives 0 and infinity without a test.
    magic = 1.5 * 2**23 + 126
    x = minimum(maximum(x, -87.3), 89)
    shifted = fma(x, 1 / math.log(2), magic)
    n = shifted - magic
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    doubled = _polynomial(r, [2 * c for c in EXP_SERIES])
    return doubled * bitcast(bitcast(shifted, INT32) << 23, FLOAT32)


def _expm1(x: Expr) -> Expr:
    return where(abs(x) < 0.5, x * _polynomial(x, [1 / math.factorial(n) for n in range(1, 9)]), _exp(x) - 1)


def _split(x: Expr) -> tuple[Expr, Expr]:
    """n and m, for x = 2^n * m with m near 1."""
    subnormal = x < 2.0**-126
    bits = bitcast(where(subnormal, x * 2.0**23, x), INT32)
    exponent = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> 23
    return where(subnormal, exponent - 23, exponent).to(FLOAT32), bitcast(bits - (exponent << 23), FLOAT32)


def _log(x: Expr) -> Expr:
    # log m = 2 atanh((m - 1) / (m + 1)).
    n, m = _split(x)
    s = (m - 1) / (m + 1)
    finite = fma(n, _LN2_HIGH, fma(n, _LN2_LOW, s * _polynomial(s * s, [2 / k for k in (1, 3, 5, 7, 9)])))
    return where(x > 0, where(x < math.inf, finite, x), where(x.equals(0), const(-math.inf, FLOAT32), math.nan))


def _pow(x: Expr, y: Expr) -> Expr:
    """2^(y log2 x). In float64 that is within 1e-9, so a power that float32 can hold comes out exactly."""
    size, magic = abs(x), 1.5 * 2**52 + 1023
    n, m = _split(size)
    n = where(size.equals(0), -math.inf, where(size < math.inf, n, size))
    s = (m - 1).to(FLOAT64) / (m.to(FLOAT64) + 1)
    log = fma(s, _polynomial(s * s, [2 / k / math.log(2) for k in range(1, 15, 2)]), n.to(FLOAT64))
    power = minimum(maximum(y.to(FLOAT64) * log, -200), 200)
    shifted = power + magic
    fraction = _polynomial(power - (shifted - magic), [math.log(2) ** k / math.factorial(k) for k in range(9)])
    result = (fraction * bitcast(bitcast(shifted, INT64) << 52, FLOAT64)).to(FLOAT32)
    result = where(y.equals(0) | x.equals(1) | (size.equals(1) & abs(y).equals(math.inf)), 1, result)
    whole = call("floor", y).equals(y)
    odd = whole & ~call("floor", y * 0.5).equals(y * 0.5)
    signed = where(odd & (bitcast(x, INT32) < 0), -result, result)
    return where((x < 0) & (x > -math.inf) & ~whole, math.nan, signed)


def _log1p(x: Expr) -> Expr:
    # The quotient makes up for what rounding 1 + x lost.
    u = x + 1
    return where(u.equals(1) | u.equals(math.inf), x, _log(u) * (x / (u - 1)))


def sine_within_range(x: Expr, quarter_turns: int) -> Expr:
    """sin(x + quarter_turns * pi / 2), for |x| up to `SINE_RANGE`."""
    # Whole half turns come off in float64, because next to a root nearly all the digits cancel.
    magic, wide = 1.5 * 2**23, x.to(FLOAT64)
    shifted = fma(x, 1 / math.pi, quarter_turns / 2) + magic
    turns = (shifted - magic - quarter_turns / 2).to(FLOAT64)
    r = fma(turns, -_PI_LOW, fma(turns, -_PI_HIGH, wide)).to(FLOAT32)
    sine = r * _polynomial(r * r, [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)])
    return bitcast(bitcast(sine, INT32) ^ bitcast(shifted, INT32) << 31, FLOAT32)


def _saturating(limit: float, numerator: Sequence[float], denominator: Sequence[float]) -> Callable[[Expr], Expr]:
    """An odd rational function that is exactly 1 beyond `limit`, where the true one rounds to 1."""

    def function(x: Expr) -> Expr:
        square = x * x
        one = bitcast(bitcast(x, INT32) & _SIGN | 0x3F800000, FLOAT32)
        ratio = x * _polynomial(square, numerator) / _polynomial(square, denominator)
        return where(square > limit**2, one, minimum(maximum(ratio, -1), 1))

    return function


_FLOAT32_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "pow": _pow,
    "erf": _saturating(
        3.92,
        (1.12837915, 0.190406781, 0.0527487685, 0.00376563136, 0.000284883203, 2.05008692e-06),
        (1.0, 0.502076357, 0.114109245, 0.0149692455, 0.00116253928, 3.80917362e-05),
    ),
    "tanh": _saturating(
        9.02,
        (0.999999979, 0.133797205, 0.00349403749, 2.05835258e-05, 1.33191267e-08),
        (1.0, 0.467130357, 0.0258710846, 0.000328309747, 7.76204334e-07),
    ),
}


def _from_half(x: Expr) -> Expr:
    bits = bitcast(x, _UINT16).to(INT32)
    if x.dtype == BFLOAT16:
        return bitcast(bits << 16, FLOAT32)
    # Scaling by the difference of the two exponent biases also normalises subnormals.
    moved = (bits & 0x7FFF) << 13
    magnitude = where(moved < 0x7C00 << 13, bitcast(bitcast(moved, FLOAT32) * 2.0**112, INT32), moved | 0x7F800000)
    return bitcast(magnitude | (bits << 16) & _SIGN, FLOAT32)


def _to_half(x: Expr, wide_exponent: bool) -> Expr:
    """Rounds to nearest, and halves to even."""
    bits = bitcast(abs(x), INT32)
    if wide_exponent:
        rounded = where(is_nan(x), 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
    else:
        normal = minimum((bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13, 0x7C00)
        # Next to 0.5, float32's spacing is that of float16's subnormals, so the addition does the rounding.
        subnormal = bitcast(abs(x) + 0.5, INT32) - 0x3F000000
        rounded = where(is_nan(x), 0x7E00, where(abs(x) < 2.0**-14, subnormal, normal))
    signed = rounded | (bitcast(x, INT32) >> 16) & 0x8000
    return bitcast(signed.to(_UINT16), BFLOAT16 if wide_exponent else FLOAT16)


def spelled_out(e: Expr) -> Expr | None:
    """`e` in simpler operations, if it is one of those that this file covers."""
    if e.op == "cast" and e.args[0].dtype in HALVES:
        return _from_half(e.args[0])
    if e.op == "cast" and e.dtype in HALVES:
        return _to_half(e.args[0], e.dtype == BFLOAT16)
    return _FLOAT32_FUNCTIONS[e.op](*e.args) if e.dtype == FLOAT32 and e.op in _FLOAT32_FUNCTIONS else None
