"""The primitive operations of expressions, on registers."""

from collections.abc import Callable, Sequence

from tensmith.backends.cpu.language import Register, Variable, is_float
from tensmith.graph.dtypes import BOOL, FLOAT32


def _extreme(a: Register, b: Register, clamp: Callable[[Register, Register], Register]) -> Register:
    # A clamp keeps a NaN in its first operand, and is one instruction. Only a literal is known not to be NaN.
    if not a.name.startswith("%"):
        a, b = b, a
    if is_float(a.dtype) and (b.name.startswith("%") or "0x7ff8" in b.name or "0xfff8" in b.name):
        return b.equals(b).choose(clamp(a, b), b)
    return clamp(a, b)


def _divided(a: Register, b: Register, op: str) -> Register:
    if is_float(a.dtype):
        return a.binary("f" + op, b)
    # The processor traps on a zero divisor, and on the most negative integer over -1.
    zero = b.equals(0)
    if a.dtype.kind == "u":
        return zero.choose(0, a.binary("u" + op, zero.choose(1, b)))
    negation = b.equals(-1)
    result = a.binary("s" + op, (zero | negation).choose(1, b))
    return zero.choose(0, negation.choose(result * -1, result))


def _shifted(a: Register, count: Register, instruction: str) -> Register:
    bits = 8 * a.dtype.itemsize
    in_range = count.binary("icmp ult", bits, BOOL)
    return in_range.choose(a.binary(instruction, count), a.binary("ashr", bits - 1) if instruction == "ashr" else 0)


def _integer_power(base: Register, exponent: Register) -> Register:
    f = base.f
    base, exponent = f.matched(base, exponent)
    result, square = Variable(f.constant(1, base.dtype, base.lanes)), Variable(base)
    with f.loop(0, 8 * base.dtype.itemsize) as bit:
        odd = (exponent.binary("lshr", bit.to(base.dtype)) & 1).equals(1)
        result.set(odd.choose(result.get() * square.get(), result.get()))
        square.set(square.get() * square.get())
    return ((exponent < 0) & ~(base.equals(1) | base.equals(-1))).choose(0, result.get())


def _from_c_library(name: str, *operands: Register) -> Register:
    f, dtype = operands[0].f, operands[0].dtype
    operands = tuple(f.matched(*operands))
    symbol = name + ("f" if dtype == FLOAT32 else "")
    lanes = [f.call(symbol, dtype, *(x.lane(n) for x in operands)) for n in range(operands[0].lanes)]
    return f.vector(lanes) if len(lanes) > 1 else lanes[0]


def _negated(a: Register) -> Register:
    return a.f.value(f"fneg {a}", a.dtype, a.lanes) if is_float(a.dtype) else a * -1


def _rounding(intrinsic: str) -> Callable[[Register], Register]:
    return lambda a: a.f.intrinsic(intrinsic, a) if is_float(a.dtype) else a


_PRIMITIVES: dict[str, Callable[..., Register]] = {
    "add": lambda a, b: a | b if a.dtype == BOOL else a + b,
    "sub": Register.__sub__,
    "mul": Register.__mul__,
    "div": lambda a, b: _divided(a, b, "div"),
    "rem": lambda a, b: _divided(a, b, "rem"),
    "fma": lambda a, b, c: a.fma(b, c) if is_float(a.dtype) else a * b + c,
    "neg": _negated,
    "abs": lambda a: a.f.intrinsic("fabs", a) if is_float(a.dtype) else (a < 0).choose(a * -1, a),
    "max": lambda a, b: _extreme(a, b, Register.at_least),
    "min": lambda a, b: _extreme(a, b, Register.at_most),
    "and": Register.__and__,
    "or": Register.__or__,
    "xor": lambda a, b: a.binary("xor", b),
    "shl": lambda a, b: _shifted(a, b, "shl"),
    "shr": lambda a, b: _shifted(a, b, a.by_kind("", "ashr", "lshr")),
    "lt": Register.__lt__,
    "le": Register.__le__,
    "eq": Register.equals,
    "where": Register.choose,
    "pow": lambda a, b: _from_c_library("pow", a, b) if is_float(a.dtype) else _integer_power(a, b),
    "sqrt": lambda a: a.f.intrinsic("sqrt", a),
    "round": _rounding("rint"),
    "floor": _rounding("floor"),
    "ceil": _rounding("ceil"),
}


def primitive(op: str, *operands: Register) -> Register:
    """Functions that have no instruction and no approximation come from the C library, a lane at a time."""
    return _PRIMITIVES[op](*operands) if op in _PRIMITIVES else _from_c_library(op, *operands)


def across_lanes(combine: Callable[[Register, Register], Register], x: Register, keep: int = 1) -> Register:
    """Combines the lanes of a vector, by halves, until `keep` are left."""
    while x.lanes > keep:
        half = x.lanes // 2
        x = combine(x.shuffled(range(half)), x.shuffled(range(half, x.lanes)))
    return x


def floor_division(a: Register, b: Register) -> tuple[Register, Register]:
    """The quotient and remainder as Python has them, for operands of any sign."""
    quotient = _divided(a, b, "div")
    remainder = a - quotient * b
    behind = ~remainder.equals(0) & (remainder.binary("xor", b) < 0)
    return behind.choose(quotient - 1, quotient), behind.choose(remainder + b, remainder)


def transposed(square: Sequence[Register]) -> list[Register]:
    """As many vectors as they have lanes. Zipping the two halves together, log2(lanes) times, transposes them."""
    lanes, half = len(square), len(square) // 2
    zips = [[first + n // 2 + n % 2 * lanes for n in range(lanes)] for first in (0, half)]
    for _ in range(half.bit_length()):
        square = [square[n].shuffled(places, square[n + half]) for n in range(half) for places in zips]
    return list(square)
