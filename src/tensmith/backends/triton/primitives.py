"""The primitive operations of expressions, in Triton."""

import numpy as np

from tensmith.backends.triton.writer import COLUMNS, Term, Writer
from tensmith.graph.dtypes import BOOL, FLOAT32, FLOATS, HALVES, DType
from tensmith.graph.expr import Expr
from tensmith.runtime.device.kernels import FROM_LIBDEVICE

_ANY_TYPE = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "abs": "tl.abs({})",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "shl": "{} << {}",
    "shr": "{} >> {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "where": "tl.where({}, {}, {})",
}
_INTEGER = _ANY_TYPE | {
    "fma": "{} * {} + {}",
    "neg": "(0 - {0}).to({0}.dtype)",
    "max": "tl.maximum({}, {})",
    "min": "tl.minimum({}, {})",
    **dict.fromkeys(("round", "floor", "ceil"), "{}"),
}
_BOOLEAN = _ANY_TYPE | {
    **dict.fromkeys(("add", "max"), "{} | {}"),
    **dict.fromkeys(("mul", "min"), "{} & {}"),
    "lt": "({} == 0) & {}",
    "le": "({} == 0) | {}",
}
_FLOAT = _ANY_TYPE | {
    "div": "{} / {}",
    "fma": "tl.fma({}, {}, {})",
    "neg": "{} * -1.0",  # Triton's minus subtracts from zero, which loses the sign of a zero.
    "max": "tl.maximum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "min": "tl.minimum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "rem": "libdevice.fmod({}, {})",
    "pow": "libdevice.pow({}, {})",
    "round": "libdevice.rint({})",
    **{name: f"tl.{name}({{}})" for name in ("floor", "ceil", "sqrt", "exp", "log", "erf")},
    **{name: f"libdevice.{name}({{}})" for name in FROM_LIBDEVICE},
}
# Triton's plain forms of these are approximate.
_FLOAT32 = _FLOAT | {"div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}
_BY_TYPE = {BOOL: _BOOLEAN, FLOAT32: _FLOAT32}


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"


def constant(w: Writer, e: Expr) -> Term:
    if e.dtype in HALVES or (e.dtype in FLOATS and (not np.isfinite(e.value) or (e.value == 0 and any(e.label)))):
        bits = np.frombuffer(e.label, f"i{e.dtype.itemsize}")
        return w(f"tl.full((), {bits[0]}, {type_name(bits.dtype)}).to({type_name(e.dtype)}, bitcast=True)")
    return w(f"tl.full((), {e.value.item()!r}, {type_name(e.dtype)})")


def truncated_division(w: Writer, op: str, a: Term, b: Term, signed: bool) -> Term:
    """Zero where `b` is. The two cases that processors leave undefined never reach them."""
    odd = w("({0} == 0) | ({0} == -1)" if signed else "{} == 0", b)
    result = w("{} // {}" if op == "div" else "{} % {}", a, w("tl.where({0}, 1, {1}).to({1}.dtype)", odd, b))
    return w("tl.where({}, {} * {}, {})", odd, a, b, result) if op == "div" else result


def _integer_power(w: Writer, base: Term, exponent: Term, dtype: DType) -> Term:
    result = w.variable(f"({base} + {exponent}) * 0 + 1", base.axes | exponent.axes)
    square, rest = w.variable(base.text), w.variable(exponent.text)
    with w.loop(Term(str(8 * dtype.itemsize))):
        w.line(f"{result} = tl.where(({rest} & 1) == 1, {result} * {square}, {result})")
        w.line(f"{square} = {square} * {square}")
        w.line(f"{rest} = {rest} >> 1")
    return w("tl.where(({0} < 0) & (tl.abs({1}) != 1), {2} * 0, {2})", exponent, base, result)


def template(op: str, dtype: DType) -> str:
    """`dtype` is that of the last operand."""
    return _BY_TYPE.get(dtype, _FLOAT if dtype in FLOATS else _INTEGER)[op]


def primitive(w: Writer, op: str, dtype: DType, *operands: Term) -> Term:
    if dtype not in FLOATS and op in ("div", "rem"):
        return truncated_division(w, op, operands[0], operands[1], dtype.kind == "i")
    if dtype not in FLOATS and op == "pow":
        return _integer_power(w, operands[0], operands[1], dtype)
    return w(template(op, dtype), *operands)


def across_columns(w: Writer, kind: str, dtype: DType, x: Term) -> Term:
    """Reduces by "add", "max" or "min"."""
    left = x.axes - {COLUMNS}
    along = "1, keep_dims=True" if left else "None"
    if dtype == BOOL:
        return w(f"{'least' if kind == 'min' else 'greatest'}({{}}.to(tl.int32), {along}) != 0", x, axes=left)
    function = {"add": "total", "max": "greatest", "min": "least"}[kind]
    result = w(f"{function}({{}}, {along}).to({type_name(dtype)})", x, axes=left)
    if dtype not in FLOATS or kind == "add":
        return result
    # Triton's extremes skip NaN. A sum of nothing but the NaNs brings them back.
    nans = w(f"total(tl.where({{0}} != {{0}}, {{0}}, 0.0), {along})", x, axes=left)
    return w("tl.where({0} != {0}, {0}, {1})", nans, result)
