"""The index arithmetic of a kernel: its parameters, its loop variables and where they lie in a tile."""

import math
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

from tensmith.backends.loop_nests import atom_of, extent_of, grouped_terms, loops_of
from tensmith.backends.triton.abi import Target
from tensmith.backends.triton.primitives import truncated_division
from tensmith.backends.triton.writer import COLUMNS, ROWS, Term, Writer
from tensmith.graph import sizes
from tensmith.graph.expr import Expr
from tensmith.graph.sizes import Atom, Shape, Size
from tensmith.runtime.device.kernels import NARROW_INDICES
from tensmith.schedule.storage import Buffer

# Triton widens a load to as much as 16 bytes where it can see that offsets are multiples.
VISIBLE_MULTIPLE = 16


def count_of(variables: Sequence[Size]) -> Size:
    return sizes.product(map(extent_of, loops_of(variables)))


def offset_of(variables: Sequence[Size]) -> Size:
    return sizes.flatten(variables, (count_of([v]) for v in variables))


def _magnitude(size: Size) -> Size:
    """A bound on the absolute value, in terms of symbols alone."""

    def of(atom: Atom) -> Size:
        if (largest := max(map(abs, atom.bounds))) < 2**16:
            return int(largest)
        if sizes.is_invariant(atom):
            itself = sizes.of_atom(atom)
            return itself if atom.bounds[0] >= 0 else sizes.maximum(itself, -itself)
        if atom.op in ("div", "mod"):
            return _magnitude(atom.args[atom.op == "mod"])
        return sizes.total(map(_magnitude, atom.args))

    return sizes.total(sizes.product(map(of, monomial)) * abs(scale) for monomial, scale in sizes.terms(size))


class Indexer(ABC):
    def __init__(self, target: Target) -> None:
        self.w, self.target = Writer(), target
        self.task = Term("task")
        self.parameters: dict[Size | Buffer, Term] = {}
        self.known: ChainMap[Any, Term] = ChainMap()
        # For each axis in use: its length, and which of its lanes are in range, unless all are.
        self.spans: dict[int, tuple[int, Term | None]] = {}
        self._reached: dict[Size, None] = {}

    @abstractmethod
    def value(self, e: Expr) -> Term: ...

    @property
    def reach(self) -> Size:
        """While this fits in 32 bits, indices may be that narrow."""
        return sizes.total(self._reached)

    def unwrapped(self, size: Size) -> Term:
        """A size that must not overflow. Sums and products may, as long as their end result does not."""
        if max(map(abs, sizes.bounds(size))) >= NARROW_INDICES:
            self._reached[_magnitude(size)] = None
        return self.size(size)

    def parameter(self, argument: Size | Buffer) -> Term:
        if argument not in self.parameters:
            name = f"a{len(self.parameters) + 1}"
            if isinstance(argument, Buffer):
                self._reached[_magnitude(self.target.roomy.get(argument, sizes.product(argument.shape)))] = None
            self.parameters[argument] = Term(name)
        return self.parameters[argument]

    def _fixed(self, size: Size) -> Term:
        """What depends on symbols alone is worked out once for each shape, outside the kernel."""
        if isinstance(size, int):
            return Term(str(size)) if abs(size) < NARROW_INDICES else self.parameter(size)
        multiple = math.gcd(VISIBLE_MULTIPLE, *(scale for _, scale in size.terms))
        given = self.parameter(size // multiple)
        return given if multiple == 1 else self.w("{} * {}", given, multiple)

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer = self.known, self.spans
        self.known, self.spans = self.known.new_child(), dict(self.spans)
        yield
        self.known, self.spans = outer

    def bind(self, variables: Sequence[Size], offset: Term) -> None:
        """Gives loop variables the position at a row-major offset."""
        variables = loops_of(variables)
        for variable in reversed(variables[1:]):
            extent = self.size(extent_of(variable))
            self.known[atom_of(variable)] = self.w("{} % {}", offset, extent)
            offset = self.w("{} // {}", offset, extent)
        for variable in variables[:1]:
            self.known[atom_of(variable)] = offset

    def spread(self, axis: int, variables: Sequence[Size], length: int, first: Size | Term = 0) -> None:
        """Lays `length` consecutive positions of the variables along an axis. `first` is a multiple of `length`."""
        count, position = count_of(variables), first if isinstance(first, Term) else self.size(first)
        if length == 1 and not position.text.isdigit():
            return self.bind(variables, position)
        index = "[:, None]" if axis == ROWS else "[None, :]"
        lanes = self.w(f"tl.arange(0, {length}).to(INDEX){index}", axes=frozenset([axis]))
        position = lanes if position.text == "0" else self.w("{} + {}", position, lanes)
        end = self.unwrapped(count)
        self.spans[axis] = length, None if count != 0 and count % length == 0 else self.w("{} < {}", position, end)
        return self.bind(variables, position)

    def place(self, stack: Shape, rows: Shape, height: int, columns: Shape = (), width: int = 1) -> Size:
        """Gives this task a position in `stack`, and its tile there. Returns the number of tasks."""
        row = sizes.index("row_tile", sizes.ceildiv(count_of(rows), height))
        column = sizes.index("column_tile", sizes.ceildiv(count_of(columns), width))
        self.bind([*stack, row, column], self.task)
        if rows:
            self.spread(ROWS, rows, height, row * height)
        if columns:
            self.spread(COLUMNS, columns, width, column * width)
        return count_of([*stack, row, column])

    @contextmanager
    def loop(self, variables: Sequence[Size], part: Size = 0) -> Iterator[None]:
        """Runs what is written inside at each position in turn, or at those of one `part`, which is a variable."""
        count = count_of(variables)
        each = sizes.ceildiv(count, count_of([part]))
        end = count if isinstance(part, int) else sizes.minimum(part * each + each, count)
        with self.w.loop(self.unwrapped(end), start=self.unwrapped(part * each)) as offset, self.scope():
            self.bind(variables, offset)
            yield

    @contextmanager
    def sweep(self, axis: int, variables: Sequence[Size], length: int) -> Iterator[None]:
        """Runs what is written inside over all positions, `length` at a time along an axis."""
        count = count_of(variables)
        if isinstance(count, int) and count <= length:
            with self.scope():
                self.spread(axis, variables, length)
                yield
        else:
            with self.w.loop(self.unwrapped(count), length) as first, self.scope():
                self.spread(axis, variables, length, first)
                yield

    def shape(self, axes: frozenset[int]) -> tuple[int, ...]:
        return tuple(self.spans[axis][0] if axis in axes else 1 for axis in (0, 1)) if axes else ()

    def size(self, size: Size) -> Term:
        # Terms along one axis are added first, so that only the last sum is as large as the tile.
        sums: dict[tuple[int, ...], list[Term]] = {}
        for moving, fixed in grouped_terms(size).items():
            factors = [*map(self._atom, moving), *([self._fixed(fixed)] if fixed != 1 or not moving else [])]
            part = self.joined("*", factors)
            sums.setdefault(tuple(sorted(part.axes)), []).append(part)
        return self.joined("+", [self.joined("+", sums[axes]) for axes in sorted(sums)])

    def joined(self, operator: str, terms: Sequence[Term]) -> Term:
        return reduce(lambda a, b: self.w(f"{{}} {operator} {{}}", a, b), terms)

    def typed(self, term: Term) -> Term:
        """A literal has no methods."""
        return self.w("tl.full((), {}, INDEX)", term) if term.text.lstrip("-").isdigit() else term

    def holds(self, condition: Size) -> Term:
        atom = sizes.as_atom(condition)
        if atom and not sizes.is_invariant(atom):
            if atom.op in ("nonnegative", "zero"):
                return self.w("{} == 0" if atom.op == "zero" else "{} >= 0", self.unwrapped(atom.args[0]))
            if atom.op in ("min", "max") and all(sizes.bounds(arg) == (0, 1) for arg in atom.args):
                return self.joined("&" if atom.op == "min" else "|", [self.holds(arg) for arg in atom.args])
        return self.w("{} != 0", self.typed(self.size(condition)))

    def _atom(self, atom: Atom) -> Term:
        if atom not in self.known:
            self.known[atom] = self._compute_atom(atom)
        return self.known[atom]

    def _compute_atom(self, atom: Atom) -> Term:
        if atom.op == "data":
            return self.w("{}.to(INDEX)", self.value(atom.label))
        if atom.op in ("nonnegative", "zero"):
            return self.w("{}.to(INDEX)", self.holds(sizes.of_atom(atom)))
        if atom.op == "select":
            return self.w("tl.where({}, {}, {}).to(INDEX)", self.holds(atom.args[0]), *map(self.size, atom.args[1:]))
        a, b = map(self.unwrapped, atom.args)
        if atom.op in ("min", "max"):
            return self.w(f"tl.{atom.op}imum({{}}, {{}})", a, b)
        if all(map(sizes.never_negative, atom.args)):
            safe = b if isinstance(atom.args[1], int) else self.w("tl.maximum({}, 1)", b)
            return self.w("{} // {}" if atom.op == "div" else "{} % {}", a, safe)
        # Triton rounds toward zero, and sizes round down.
        quotient = truncated_division(self.w, "div", self.typed(a), self.typed(b), signed=True)
        rest = self.w("{} - {} * {}", a, quotient, b)
        behind = self.w("(({0} != 0) & (({0} ^ {1}) < 0)).to(INDEX)", rest, b)
        return self.w("{} - {}", quotient, behind) if atom.op == "div" else self.w("{} + {} * {}", rest, behind, b)
