"""Positions in a tensor as offsets into its memory, and back."""

from collections.abc import Iterable

from tensmith.graph.sizes.operations import BUILDERS
from tensmith.graph.sizes.polynomials import (
    Atom,
    Shape,
    Size,
    floordiv,
    memoized,
    modulo,
    of_atom,
    polynomial,
    product,
    terms,
    total,
)


def coefficient(size: Size, variable: Atom) -> Size | None:
    """The step of `size` per step of `variable`, or None if it is not linear in it."""
    steps = []
    for monomial, scale in terms(size):
        varying = [a for a in monomial if variable in a.variables]
        if varying and varying != [variable]:
            return None
        if varying:
            steps.append((tuple(a for a in monomial if a is not variable), scale))
    return polynomial(steps)


def complexity(size: Size) -> int:
    """How many operations other than sums and products stand at the top of `size`."""
    return len({a for m, _ in terms(size) for a in m if a.op in BUILDERS})


@memoized
def recombine(size: Size) -> Size:
    """Undoes the splitting of an index into digits: (i // n) * n + i % n is i."""
    if complexity(size) < 2:
        return size

    def unfolded(atom: Atom) -> Size:
        if atom.op != "mod":
            return of_atom(atom)
        return atom.args[0] - floordiv(*atom.args) * atom.args[1]

    joined = total(product(map(unfolded, m)) * c for m, c in terms(size))
    return recombine(joined) if complexity(joined) < complexity(size) else size


def flatten(position: Iterable[Size], shape: Iterable[Size]) -> Size:
    """The row-major offset of a position."""
    offset: Size = 0
    for i, extent in zip(position, shape, strict=True):
        offset = offset * extent + i
    return recombine(offset)


def unflatten(offset: Size, shape: Shape) -> Shape:
    """The position at a row-major offset, which must lie inside the shape."""
    position: list[Size] = []
    for axis, extent in enumerate(shape):
        digit = 0 if extent == 1 else floordiv(offset, product(shape[axis + 1 :]))
        position.append(digit if all(d == 1 for d in shape[:axis]) else modulo(digit, extent))
    return tuple(position)
