"""Comparisons and choices between sizes, and how a size is rebuilt with other values for its variables."""

from collections.abc import Callable, Mapping
from functools import reduce

from tensmith.graph.arithmetic import OPERATIONS
from tensmith.graph.sizes.polynomials import (
    LARGEST_DIMENSION,
    Atom,
    Size,
    Sym,
    as_atom,
    bounds,
    floordiv,
    is_invariant,
    make_atom,
    memoized,
    modulo,
    never_negative,
    of_atom,
    product,
    terms,
    total,
    variables,
)


@memoized
def _extreme(op: str, a: Size, b: Size) -> Size:
    for low, high in ((a, b), (b, a)):
        if never_negative(high - low):
            return low if op == "min" else high
    for outer, other in ((a, b), (b, a)):
        if (atom := as_atom(outer)) and atom.op == op and other in atom.args:
            return outer
    pick = min if op == "min" else max
    span = pick(bounds(a)[0], bounds(b)[0]), pick(bounds(a)[1], bounds(b)[1])
    return make_atom(op, tuple(sorted((a, b), key=lambda s: s if isinstance(s, int) else s.digest)), span)


def minimum(a: Size, b: Size) -> Size:
    return _extreme("min", a, b)


def maximum(a: Size, b: Size) -> Size:
    return _extreme("max", a, b)


def clamp(size: Size, low: Size, high: Size) -> Size:
    return minimum(maximum(size, low), high)


@memoized
def at_least(a: Size, b: Size) -> Size:
    gap = a - b
    if never_negative(gap):
        return 1
    return 0 if never_negative(-1 - gap) else make_atom("nonnegative", (gap,), (0, 1))


def less(a: Size, b: Size) -> Size:
    return at_least(b, a + 1)


def equal(a: Size, b: Size) -> Size:
    gap = 0 if a is b else a - b
    if isinstance(gap, int) or not gap.bounds[0] <= 0 <= gap.bounds[1]:
        return int(gap == 0)
    return make_atom("zero", (gap if gap.terms[-1][1] > 0 else -gap,), (0, 1))


def all_of(*conditions: Size) -> Size:
    return reduce(minimum, [1, *conditions])


def any_of(*conditions: Size) -> Size:
    return reduce(maximum, [0, *conditions])


def _equal_where(condition: Sym, a: Size, b: Size) -> bool:
    """Whether a == b follows from a condition that fixes a dimension: h * w is h, where h is 0."""
    test = condition.atom
    if not test or test.op != "zero" or not (is_invariant(test) and is_invariant(a - b)):
        return False
    *rest, (monomial, scale) = terms(test.args[0])
    if rest and (len(rest) > 1 or rest[0][0] or len(monomial) > 1 or rest[0][1] % scale):
        return False
    root = -rest[0][1] // scale if rest else 0
    return all(rewrite(a - b, {factor: root}.get) == 0 for factor in monomial)


def select(condition: Size, then: Size, otherwise: Size) -> Size:
    if isinstance(condition, int) or then == otherwise:
        return otherwise if condition == 0 else then
    if _equal_where(condition, then, otherwise):
        return otherwise
    span = min(bounds(then)[0], bounds(otherwise)[0]), max(bounds(then)[1], bounds(otherwise)[1])
    return make_atom("select", (condition, then, otherwise), span)


def scaled(size: Size, numerator: Size, denominator: Size) -> Size:
    """floor(size * numerator / denominator), with the product rounded to float32 as ONNX's Resize has it."""
    assert isinstance(numerator, int) and isinstance(denominator, int)
    if isinstance(size, int):
        return OPERATIONS["scaled"](size, numerator, denominator)
    if numerator <= 64:  # Exact in float32 up to a dimension of 2**18.
        return floordiv(size * numerator, denominator)
    return make_atom("scaled", (size, numerator, denominator), (0, LARGEST_DIMENSION))


BUILDERS: dict[str, Callable[..., Size]] = {
    "div": floordiv,
    "mod": modulo,
    "min": minimum,
    "max": maximum,
    "select": select,
    "scaled": scaled,
    "nonnegative": lambda gap: at_least(gap, 0),
    "zero": lambda gap: equal(gap, 0),
}


def rewrite(size: Size, replace: Callable[[Atom], Size | None], memo: dict[Atom, Size] | None = None) -> Size:
    """Rebuilds `size`, and simplifies it, with each atom for which `replace` gives a size swapped for that."""
    done = {} if memo is None else memo

    def visit(atom: Atom) -> Size:
        if atom not in done:
            new = replace(atom)
            if new is None and atom.op in BUILDERS:
                args = tuple(rewrite(a, replace, done) for a in atom.args)
                new = BUILDERS[atom.op](*args) if args != atom.args else None
            done[atom] = of_atom(atom) if new is None else new
        return done[atom]

    return size if isinstance(size, int) else total(product(map(visit, m)) * c for m, c in size.terms)


def substitute(size: Size, values: Mapping[Atom, Size]) -> Size:
    return size if variables(size).isdisjoint(values) else rewrite(size, values.get)


def evaluate(size: Size, value_of: Callable[[str], int]) -> int:
    """The number that `size` is when each symbol has the value of its name."""
    result = rewrite(size, lambda atom: value_of(atom.label) if atom.op == "symbol" else None)
    assert isinstance(result, int)
    return result
