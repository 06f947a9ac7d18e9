"""Flattens symbolic sizes into the straight-line arithmetic that the runtime evaluates."""

from collections.abc import Iterable
from functools import reduce

from tensmith.graph import sizes
from tensmith.graph.sizes import Atom, Size
from tensmith.runtime.program import Tape

# A register before the registers are numbered: its kind, and its place among those of that kind.
_Place = tuple[int, int]
_SYMBOL, _CONSTANT, _RESULT = range(3)


def record(wanted: Iterable[Size]) -> tuple[Tape, dict[Size, int]]:
    """The tape, and the register that holds each size."""
    tables: tuple[dict[str, int], dict[int, int], dict[tuple[str, tuple[_Place, ...]], int]] = ({}, {}, {})
    symbols, constants, results = tables
    atoms: dict[Atom, _Place] = {}

    def operation(op: str, *operands: _Place) -> _Place:
        return _RESULT, results.setdefault((op, operands), len(results))

    def of_atom(atom: Atom) -> _Place:
        if atom.op == "symbol":
            return _SYMBOL, symbols.setdefault(atom.label, len(symbols))
        if atom not in atoms:
            atoms[atom] = operation(atom.op, *map(of_size, atom.args))
        return atoms[atom]

    def of_size(size: Size) -> _Place:
        if isinstance(size, int):
            return _CONSTANT, constants.setdefault(size, len(constants))
        factors = ([*map(of_atom, m), *([of_size(c)] if c != 1 or not m else [])] for m, c in sizes.terms(size))
        products = [reduce(lambda a, b: operation("mul", a, b), each) for each in factors]
        return reduce(lambda a, b: operation("add", a, b), products)

    places = {size: of_size(size) for size in dict.fromkeys(wanted)}
    first = (0, len(symbols), len(symbols) + len(constants))
    operations = tuple((op, tuple(first[kind] + n for kind, n in operands)) for op, operands in results)
    return Tape(tuple(symbols), tuple(constants), operations), {
        size: first[kind] + n for size, (kind, n) in places.items()
    }
