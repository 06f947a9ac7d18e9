"""Reshapes a loop nest, without changing what it stores, so that its indices are linear and its inner loops long."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import cast

from tensmith.graph import expr, sizes
from tensmith.graph.expr import Expr
from tensmith.graph.sizes import Atom, Size
from tensmith.schedule.storage import Store
from tensmith.schedule.work import Loops

# Up to a 3x3 window, a reduction is cheaper written out than as loops.
UNROLLED_TERMS = 9
# An axis this short would leave most lanes idle.
SHORT_AXIS = 4


def loads_under(*roots: Expr) -> list[Expr]:
    return [e for e in expr.walk(*roots) if e.op == "load"]


def hoistable(roots: Iterable[Expr], ready: Callable[[Expr], bool]) -> Iterator[Expr]:
    """The outermost parts that are `ready`. Nothing is taken from under a `when`, which may be guarding an index."""
    seen: set[Expr] = set()
    waiting = list(roots)[::-1]
    while waiting:
        if (e := waiting.pop()) in seen:
            continue
        seen.add(e)
        if ready(e):
            yield e
        elif e.op != "when":
            waiting += [*e.args, *(source for i in e.indices for source in sizes.data_sources(i))][::-1]


def atom_of(variable: Size) -> Atom:
    atom = sizes.as_atom(variable)
    assert atom is not None
    return atom


def extent_of(variable: Size) -> Size:
    return atom_of(variable).args[0]


def contiguous_loads(variable: Size, roots: Sequence[Expr]) -> int:
    """How many of the loads under `roots` move on by one element with the variable."""
    return sum(sizes.coefficient(load.indices[0], atom_of(variable)) == 1 for load in loads_under(*roots))


def loops_of(variables: Sequence[Size]) -> tuple[Size, ...]:
    """Without the variables of extent 1, which are the constant 0."""
    return tuple(v for v in variables if not isinstance(v, int))


def grouped_terms(size: Size) -> dict[tuple[Atom, ...], Size]:
    """For each product of atoms that move within a kernel, its factor. That is worked out once for each shape."""
    groups: dict[tuple[Atom, ...], Size] = {}
    for monomial, scale in sizes.terms(size):
        moving = tuple(a for a in monomial if not sizes.is_invariant(a))
        fixed = sizes.product(sizes.of_atom(a) for a in monomial if a not in moving) * scale
        groups[moving] = groups.get(moving, 0) + fixed
    return groups


def conjuncts(condition: Size) -> list[Size]:
    """Conditions that all hold exactly when this one does."""
    atom = sizes.as_atom(condition)
    if atom and atom.op == "min" and all(sizes.bounds(part) == (0, 1) for part in atom.args):
        return [each for part in atom.args for each in conjuncts(part)]
    return [condition]


def _indices(roots: Sequence[Expr]) -> list[Size]:
    return [i for e in expr.walk(*roots) if e.op != "reduce" for i in e.indices]


def _divisions(size: Size) -> Iterator[Atom]:
    for atom in {a: None for monomial, _ in sizes.terms(size) for a in monomial if a.op not in ("index", "data")}:
        if atom.op in ("div", "mod"):
            yield atom
        for arg in atom.args:
            yield from _divisions(arg)


def _simplification(variables: Sequence[Size], indices: list[Size]) -> tuple[list[Size], dict[Atom, Size]] | None:
    """One variable split where indices divide it, or two joined where every index runs on from one to the other."""
    for division in (d for index in indices for d in _divisions(index)):
        inner = division.args[1]
        for place, variable in enumerate(variables):
            atom = atom_of(variable)
            gap, extent = division.args[0] - variable, extent_of(variable)
            divides = gap == 0 or (isinstance(gap, int) and isinstance(inner, int) and extent != inner)
            if sizes.is_invariant(inner) and divides and extent % inner == 0:
                high = sizes.index(f"{atom.label}h", extent_of(variable) // inner)
                low = sizes.index(f"{atom.label}l", inner)
                return [*variables[:place], high, low, *variables[place + 1 :]], {atom: high * inner + low}
    for place, (outer, inner) in enumerate(itertools.pairwise(variables)):
        a, b = atom_of(outer), atom_of(inner)
        steps = [(sizes.coefficient(index, a), sizes.coefficient(index, b)) for index in indices]
        if all(big is not None and small is not None and big == small * extent_of(inner) for big, small in steps):
            joined = sizes.index(f"{b.label}j", extent_of(outer) * extent_of(inner))
            return [*variables[:place], joined, *variables[place + 2 :]], {a: 0, b: joined}
    return None


def _static_count(variables: Sequence[Size]) -> float:
    return math.prod(n if isinstance(n := extent_of(v), int) else math.inf for v in variables)


def _every_value(variables: Sequence[Size]) -> list[dict[Atom, Size]]:
    ranges = (range(cast(int, extent_of(v))) for v in variables)
    return [dict(zip(map(atom_of, variables), values, strict=True)) for values in itertools.product(*ranges)]


def _tidy_reduction(e: Expr, typical: Callable[[Size], int]) -> Expr:
    if e.op != "reduce":
        return e
    body, variables = e.args[0], e.indices
    if _static_count(variables) <= UNROLLED_TERMS:
        first, *rest = [expr.substitute(body, v) for v in _every_value(variables)] or [expr.neutral(e.label, e.dtype)]
        for term in rest:
            first = expr.call(e.label, first, term)
        return first
    offsets = [load.indices[0] for load in loads_under(body)]

    def stride(variable: Size) -> int:
        steps = (sizes.coefficient(offset, atom_of(variable)) for offset in offsets)
        fixed = [s for s in steps if s is not None and sizes.is_invariant(s)]
        return next((abs(typical(s)) for s in fixed if s != 0), 0)

    variables = tuple(sorted(variables, key=stride, reverse=True))
    while step := _simplification(variables, _indices([body])):
        variables, body = loops_of(step[0]), expr.substitute(body, step[1])
    return expr.make("reduce", e.dtype, (body,), variables, e.label) if variables else body


def substituted(stores: Sequence[Store], values: Mapping[Atom, Size]) -> tuple[Store, ...]:
    offsets = [expr.substitute(expr.load(None, s.value.dtype, s.offset), values).indices[0] for s in stores]
    return tuple(Store(s.buffer, at, expr.substitute(s.value, values)) for s, at in zip(stores, offsets, strict=True))


def reductions_in(stores: Sequence[Store]) -> list[Expr]:
    return [e for e in expr.walk(*(s.value for s in stores)) if e.op == "reduce"]


def tidy(loops: Loops, typical: Callable[[Size], int]) -> Loops:
    variables = loops_of(loops.variables)
    if loops.ordered:
        return Loops(variables, loops.stores, ordered=True)
    stores = tuple(
        Store(s.buffer, s.offset, expr.rewrite(s.value, lambda e: _tidy_reduction(e, typical))) for s in loops.stores
    )
    while step := _simplification(variables, [*(s.offset for s in stores), *_indices([s.value for s in stores])]):
        variables, stores = loops_of(step[0]), substituted(stores, step[1])
    # A short axis becomes several stores: if it is innermost, or if it picks among results that share reductions.
    reductions = reductions_in(stores)
    for variable in reversed(variables):
        shares = reductions and all(atom_of(variable) not in r.variables for r in reductions)
        if len(variables) > 1 and 0 < _static_count([variable]) <= SHORT_AXIS and (shares or variable == variables[-1]):
            stores = tuple(s for values in _every_value([variable]) for s in substituted(stores, values))
            return Loops(tuple(v for v in variables if v != variable), stores)
    return Loops(variables, stores)
