"""The normal form of a size, its bounds, and sums, products and divisions."""

from __future__ import annotations

import math
import operator
import zlib
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache, reduce, wraps
from itertools import chain
from typing import Any, TypeAlias, TypeVar, cast
from weakref import WeakValueDictionary

from tensmith.graph.arithmetic import OPERATIONS

# No dimension comes near this, so clamping one to INT64_MAX, as exporters do, simplifies away.
LARGEST_DIMENSION = 2**48

Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "tuple[tuple[Monomial, int], ...]"
Bounds: TypeAlias = tuple[float, float]
F = TypeVar("F", bound=Callable[..., Any])

_atoms: WeakValueDictionary[Any, Atom] = WeakValueDictionary()
_polynomials: WeakValueDictionary[Any, Sym] = WeakValueDictionary()
_recent_call = lru_cache(2048, typed=True)(operator.call)


class Atom:
    """A variable ("symbol", "index", "data") or an operation that a polynomial cannot express."""

    def __init__(self, op: str, args: tuple[Size, ...], label: Any, bounds: Bounds) -> None:
        self.op, self.args, self.label, self.bounds = op, args, label, bounds
        # Terms are sorted by a digest of their structure, so that generated code is the same in every process.
        name = label if isinstance(label, str) else ""
        digests = (a if isinstance(a, int) else a.digest for a in args)
        self.digest: int = hash((zlib.crc32(f"{op} {name}".encode(errors="replace")), *digests))
        inner = [label.variables] if op == "data" else []
        self._inner = frozenset[Atom]().union(*inner, *map(variables, args if op != "index" else ()))

    @property
    def variables(self) -> frozenset[Atom]:
        # Stored, this would be a cycle, and a data index would hold its buffers until the collector came.
        return self._inner | {self} if self.op in ("symbol", "index", "data") else self._inner

    def __repr__(self) -> str:
        return str(self.label) if self.op in ("symbol", "index") else f"{self.op}({', '.join(map(str, self.args))})"


class Sym:
    """A sum of products of atoms, with integer coefficients. Never a constant."""

    __array_priority__ = 1  # NumPy scalars defer to the operators below.

    def __init__(self, terms: Terms) -> None:
        self.terms = terms

    @cached_property
    def digest(self) -> int:
        return hash(tuple((c, *(a.digest for a in m)) for m, c in self.terms))

    @cached_property
    def reads_data(self) -> bool:
        return any(v.op == "data" for v in self.variables)

    @cached_property
    def variables(self) -> frozenset[Atom]:
        return frozenset[Atom]().union(*(a.variables for m, _ in self.terms for a in m))

    @cached_property
    def bounds(self) -> Bounds:
        spans = [reduce(_times, [(c, c), *(a.bounds for a in m)]) for m, c in self.terms]
        return sum(s[0] for s in spans), sum(s[1] for s in spans)

    @cached_property
    def atom(self) -> Atom | None:
        """The atom, if this is exactly one."""
        (monomial, coefficient), *rest = self.terms
        return monomial[0] if not rest and coefficient == 1 and len(monomial) == 1 else None

    def __add__(self, other: Size) -> Size:
        if isinstance(other, int) and other == 0:
            return self
        return polynomial((*self.terms, *terms(other)))

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):  # The terms stay in their order.
            return self if other == 1 else _interned(tuple([(m, c * other) for m, c in self.terms])) if other else 0
        return polynomial(
            (tuple(sorted(m + n, key=_digest)) if m and n else m or n, c * d)
            for m, c in self.terms
            for n, d in terms(other)
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return 0 if other is self else polynomial([*self.terms, *[(m, -c) for m, c in terms(other)]])

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return modulo(self, other)

    def __rmod__(self, other: Size) -> Size:
        return modulo(other, self)

    def __bool__(self) -> bool:
        raise TypeError(f"the size {self} is not known until run time; compare it with == or use `facts`")

    def __repr__(self) -> str:
        parts = ["*".join([*([str(c)] if c != 1 or not m else []), *map(str, m)]) for m, c in reversed(self.terms)]
        return " + ".join(parts).replace("+ -", "- ")


Size: TypeAlias = int | Sym
Shape: TypeAlias = tuple[Size, ...]


def _digest(atom: Atom) -> int:
    return atom.digest


def memoized(function: F) -> F:
    """For simplifications, which the blocks of a network repeat. A data index holds buffers, and so is never kept."""

    @wraps(function)
    def call(*arguments: Any) -> Any:
        keep = not any(isinstance(a, Sym) and a.reads_data for a in arguments)
        return _recent_call(function, *arguments) if keep else function(*arguments)

    return cast(F, call)


def _order(term: tuple[Monomial, int]) -> tuple[int, list[int]]:
    return len(term[0]), [a.digest for a in term[0]]


def _times(a: Bounds, b: Bounds) -> Bounds:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def polynomial(parts: Iterable[tuple[Monomial, int]]) -> Size:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in parts:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    kept = [term for term in sums.items() if term[1]]
    if not kept or (len(kept) == 1 and not kept[0][0]):
        return kept[0][1] if kept else 0
    return _interned(tuple(sorted(kept, key=_order)))


def _interned(key: Terms) -> Sym:
    found = _polynomials.get(key)
    return _polynomials.setdefault(key, Sym(key)) if found is None else found


def make_atom(op: str, args: tuple[Size, ...], span: Bounds, label: Any = None) -> Size:
    if span[0] == span[1]:
        return int(span[0])
    key = (op, args, label, span)
    found = _atoms.get(key)
    return of_atom(_atoms.setdefault(key, Atom(op, args, label, span)) if found is None else found)


def of_atom(atom: Atom) -> Size:
    return _interned((((atom,), 1),))


def as_atom(size: Size) -> Atom | None:
    return size.atom if isinstance(size, Sym) else None


def terms(size: Size) -> Terms:
    return size.terms if isinstance(size, Sym) else (((), int(size)),)


def variables(size: Size) -> frozenset[Atom]:
    return size.variables if isinstance(size, Sym) else frozenset()


def is_invariant(size: Size | Atom) -> bool:
    """Whether it depends on symbols alone, and so is the same throughout a kernel."""
    return not isinstance(size, Sym | Atom) or all(v.op == "symbol" for v in size.variables)


def bounds(size: Size) -> Bounds:
    return size.bounds if isinstance(size, Sym) else (size, size)


def symbol(name: str, signed: bool = False) -> Size:
    """A number that is bound at run time: a dimension, or (`signed`) an element of an integer tensor."""
    return make_atom("symbol", (), (-(2**63), 2**63 - 1) if signed else (0, LARGEST_DIMENSION), name)


def index(name: str, extent: Size) -> Size:
    """A loop variable that runs from 0 up to `extent`."""
    # Only a loop that is sure to run once may lose its variable: one that may not run at all must stay a loop.
    return make_atom("index", (extent,), (0, 0 if extent == 1 else max(bounds(extent)[1] - 1, 1)), name)


def data_index(source: Any, extent: Size) -> Size:
    """An index that the integer expression `source` computes from tensor data, known to lie below `extent`."""
    return make_atom("data", (extent,), (0, max(bounds(extent)[1] - 1, 1)), source)


def data_sources(size: Size) -> list[Any]:
    """The expressions of the data indices in `size`, but not of those inside them."""
    atoms = dict.fromkeys(atom for monomial, _ in terms(size) for atom in monomial)
    return [s for a in atoms for s in ([a.label] if a.op == "data" else chain(*map(data_sources, a.args)))]


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def total(sizes: Iterable[Size]) -> Size:
    return polynomial(term for size in sizes for term in terms(size))


def _divide(a: Size, b: Size) -> tuple[Size, Size]:
    """Polynomial division: q and r with a == q*b + r, where b's leading term divides no term of r."""
    lead, scale = terms(b)[-1]
    quotient: Size = 0
    while True:
        for monomial, coefficient in reversed(terms(a)):
            rest = list(monomial)
            for atom in lead:
                if atom not in rest:
                    break
                rest.remove(atom)
            else:
                if coefficient and coefficient % scale == 0:
                    step = polynomial([(tuple(rest), coefficient // scale)])
                    quotient, a = quotient + step, a - step * b
                    break
        else:
            return quotient, a


@memoized
def _largest(size: Size) -> Size:
    """An upper bound that is free of loop variables where their extents allow it."""

    def of(atom: Atom) -> Size:
        if atom.op in ("index", "data"):
            return atom.args[0] - 1
        if atom.op == "mod" and bounds(atom.args[1])[0] >= 0:
            return atom.args[1] - 1
        if atom.op == "div" and atom.bounds[0] >= 0 and bounds(atom.args[1])[0] >= 0:
            quotient, rest = _divide(_largest(atom.args[0]) + 1, atom.args[1])
            if rest == 0 and any(v.op == "index" for v in atom.variables):
                return quotient - 1
        return of_atom(atom)

    def grows(monomial: Monomial, coefficient: int) -> bool:
        return coefficient > 0 and all(a.bounds[0] >= 0 for a in monomial)

    return total(product(map(of, m)) * c if grows(m, c) else polynomial([(m, c)]) for m, c in terms(size))


def never_negative(size: Size) -> bool:
    return bounds(size)[0] >= 0 or (not is_invariant(size) and bounds(_largest(-size))[1] <= 0)


def _split_division(a: Size, b: Size) -> tuple[Size, Size, Size, Size]:
    """(q, r, d, low) such that a // b == q + r // d and a % b == (r % d) * (b / d) + low."""
    quotient, rest = _divide(a, b)
    if not isinstance(b, int) or b < 0:
        return quotient, rest, b, 0
    carry = next((c for m, c in terms(rest) if not m), 0) // b
    quotient, rest = quotient + carry, rest - carry * b
    # (4*i + j) // 12 == i // 3 when j < 4.
    for factor in sorted({math.gcd(c, b) for m, c in terms(rest) if m} - {1}, reverse=True):
        high, low = _divide(rest, factor)
        if bounds(low)[0] >= 0 and bounds(low)[1] < factor:
            return quotient, high, b // factor, low
    return quotient, rest, b, 0


def _below(a: Size, b: Size) -> bool:
    return a == 0 or (never_negative(a) and never_negative(b - 1 - a))


@memoized
def floordiv(a: Size, b: Size) -> Size:
    """Rounds down. Division by zero gives 0; where it can happen and matters, a requirement rules it out."""
    if b == 0 or (isinstance(a, int) and isinstance(b, int)):
        return OPERATIONS["div"](a, b) if b != 0 else 0
    if isinstance(b, int) and b < 0:
        return floordiv(-a, -b)
    if _below(a, b):
        return 0
    quotient, rest, b, _ = _split_division(a, b)
    if _below(rest, b):
        return quotient
    if bounds(a)[0] >= 0 > bounds(rest)[0] and not isinstance(b, int):
        quotient, rest = 0, a
    inner = as_atom(rest)
    if inner and inner.op == "div" and bounds(inner.args[1])[0] >= 0 and bounds(b)[0] >= 0:
        return quotient + floordiv(inner.args[0], inner.args[1] * b)
    low, high = bounds(rest)
    if isinstance(b, int):
        span: Bounds = (low // b, high // b)
    else:
        span = (0, high) if low >= 0 and bounds(b)[0] >= 0 else (-max(-low, high), max(-low, high))
    return quotient + make_atom("div", (rest, b), span)


@memoized
def modulo(a: Size, b: Size) -> Size:
    """Takes the sign of `b`, as in Python."""
    if b == 0 or (isinstance(a, int) and isinstance(b, int)):
        return OPERATIONS["mod"](a, b) if b != 0 else a
    if _below(a, b):
        return a
    _, rest, divisor, low = _split_division(a, b)
    if not _below(rest, divisor):
        if bounds(a)[0] >= 0 > bounds(rest)[0] and not isinstance(b, int):
            rest = a
        least, most = bounds(divisor)
        rest = make_atom("mod", (rest, divisor), (min(least + 1, 0), max(most - 1, 0)))
    return rest * (1 if divisor == b else floordiv(b, divisor)) + low


def ceildiv(a: Size, b: Size) -> Size:
    return floordiv(a + b - 1, b)


def round_up(a: Size, multiple: Size) -> Size:
    return ceildiv(a, multiple) * multiple
