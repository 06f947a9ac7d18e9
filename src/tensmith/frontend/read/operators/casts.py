"""Casts. Exporters compute sizes such as ceil(height / 2) in floats; the cast back to an integer folds that too."""

import math
from typing import Any

import numpy as np

from tensmith.frontend.read.binding import not_covered, reader
from tensmith.frontend.read.scope import Scope
from tensmith.frontend.read.small_types import decoded, encoded
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import FLOAT32, FLOAT64, HALVES, INT32, INT64, SMALL, DType, arithmetic_type
from tensmith.graph.expr import Expr
from tensmith.graph.nodes import Value, size_constant
from tensmith.graph.sizes import Size
from tensmith.ops.build import apply, index_map
from tensmith.ops.folding import SHAPE_ELEMENTS_LIMIT
from tensmith.ops.quantization import EXACT_IN_FLOAT32
from tensmith.ops.tensor import Tensor, placeholder

_FOLLOWED = frozenset(["Cast", "Add", "Sub", "Mul", "Div", "Neg", "Floor", "Ceil", "Concat", "Reshape", "Slice"])
_DEEPEST = 10  # More steps than exporters take from a shape to a size. It bounds the work at each Cast.
_LARGEST_FACTOR = 1024  # Times this, a size of up to 16,384 is still exact in float32.

Fraction = tuple[Size, int]  # The denominator is a power of two.


class _NotExact(Exception):
    pass


def _require_numbers(x: Value) -> None:
    if not (x.is_native or x.is_small):
        raise not_covered(x)


@reader("Cast", any_type=True)
def read_cast(x: Value, *, scope: Scope, to: DType, **attrs: Any) -> Value:
    _require_numbers(x)
    if x.dtype == to:
        return x
    if x.is_small:
        return read_cast(decoded(scope, x), scope=scope, to=to, **attrs)
    if to in SMALL:
        wide = read_cast(x, scope=scope, to=arithmetic_type(x.dtype))
        return encoded(scope, wide, to, bool(attrs.get("saturate", 1)))
    shape = tuple(n for n in x.shape if isinstance(n, int))
    is_short = len(shape) == x.rank and math.prod(shape) <= SHAPE_ELEMENTS_LIMIT
    if x.data is None and is_short and x.dtype in (FLOAT32, FLOAT64) and to in (INT32, INT64):
        numerators: list[Size] = []
        try:
            tensor = _inlined(x, _DEEPEST)
            elements = [_rounded(tensor[position], "trunc", numerators) for position in np.ndindex(*shape)]
        except _NotExact:
            pass
        else:
            magnitudes = (sizes.maximum(n, -n) for n in numerators)
            if all(facts.assume(sizes.less(magnitude, EXACT_IN_FLOAT32)) for magnitude in magnitudes):
                return size_constant(elements, shape, to)
    stated = not HALVES.isdisjoint((x.dtype, to)) and scope.block.stands_for is None
    return apply("Cast", x, to=to, **attrs, stated=stated)


@reader("CastLike", any_type=True)
def read_cast_like(x: Value, target_type: Value, *, scope: Scope, **attrs: Any) -> Value:
    _require_numbers(target_type)
    return read_cast(x, scope=scope, to=target_type.dtype, **attrs)


def _inlined(value: Value, depth: int) -> Tensor:
    if value.data is not None:
        return placeholder(value)
    if value.node is None or value.op not in _FOLLOWED or depth == 0:
        raise _NotExact
    tensor = index_map(value.node, [_inlined(operand, depth - 1) for operand in value.node.operands])
    assert isinstance(tensor, Tensor)
    return tensor


def _rounded(e: Expr, direction: str, numerators: list[Size]) -> Size:
    """The last operation may be inexact: rounding a quotient of exact floats never carries it past an integer."""
    if e.op == "div" and e.dtype in (FLOAT32, FLOAT64):
        (a, below_a), (b, below_b) = (_exact(arg, numerators) for arg in e.args)
        top, bottom = a * below_b, b * below_a
        _note(top, numerators)
    else:
        top, bottom = _exact(e, numerators, product_may_round=direction != "ceil")
    down, up = sizes.floordiv(top, bottom), -sizes.floordiv(-top, bottom)
    if direction == "trunc":
        return sizes.select(sizes.equal(sizes.at_least(top, 0), sizes.at_least(bottom, 0)), down, up)
    return down if direction == "floor" else sizes.ceildiv(top, bottom) if sizes.never_negative(bottom - 1) else up


def _exact(e: Expr, numerators: list[Size], product_may_round: bool = False) -> Fraction:
    """The value of `e`, provided that every size which this adds to `numerators` is small enough to be a float."""
    found: Fraction
    if e.dtype not in (FLOAT32, FLOAT64, INT32, INT64):
        raise _NotExact
    if e.op == "const" or (e.op == "load" and all(isinstance(i, int) for i in e.indices)):
        number = (e.value if e.op == "const" else e.label.data[e.indices]).item()
        if not math.isfinite(number):
            raise _NotExact
        return number.as_integer_ratio()  # type: ignore[no-any-return]
    if e.op == "size":
        found = e.indices[0], 1
    elif e.op in ("floor", "ceil") or (e.op == "cast" and e.dtype in (INT32, INT64)):
        found = _rounded(e.args[0], "trunc" if e.op == "cast" else e.op, numerators), 1
    elif e.op in ("cast", "neg"):
        top, bottom = _exact(e.args[0], numerators)
        found = -top if e.op == "neg" else top, bottom
    elif e.op in ("add", "sub", "mul", "div") and e.dtype in (FLOAT32, FLOAT64):
        (a, below_a), (b, below_b) = (_exact(arg, numerators) for arg in e.args)
        if e.op == "mul" and product_may_round and e.dtype == FLOAT32:
            for (size, unit), (factor, below) in (((a, below_a), (b, below_b)), ((b, below_b), (a, below_a))):
                if unit == 1 and sizes.never_negative(size) and isinstance(factor, int) and factor > _LARGEST_FACTOR:
                    return sizes.scaled(size, factor, below), 1
        found = _combined(e.op, (a, below_a), (b, below_b))
    else:
        raise _NotExact
    _note(found[0], numerators)
    return found


def _note(numerator: Size, numerators: list[Size]) -> None:
    if any(abs(coefficient) > _LARGEST_FACTOR for monomial, coefficient in sizes.terms(numerator) if monomial):
        raise _NotExact  # Real sizes would soon break the assumption.
    numerators.append(numerator)


def _combined(op: str, left: Fraction, right: Fraction) -> Fraction:
    (a, below_a), (b, below_b) = left, right
    if op == "mul":
        return a * b, below_a * below_b
    if op == "div" and isinstance(b, int) and b > 0 and b.bit_count() == 1:
        return a * below_b, below_a * b
    if op == "div":
        raise _NotExact
    common = max(below_a, below_b)
    return a * (common // below_a) + b * (common // below_b) * (1 if op == "add" else -1), common
