"""Writes the lines of a Triton function, each distinct computation once."""

from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

# Every value is a scalar or has two axes, of which it may span either or both.
ROWS, COLUMNS = 0, 1


@dataclass(frozen=True)
class Term:
    text: str
    axes: frozenset[int] = frozenset()

    def __str__(self) -> str:
        return self.text


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._named: ChainMap[str, Term] = ChainMap()
        self._numbers = count()

    def line(self, text: str) -> None:
        self.lines.append("    " * (len(self._named.maps) - 1) + text)

    def variable(self, text: str, axes: frozenset[int] = frozenset()) -> Term:
        """A name of its own, which a loop may assign to."""
        term = Term(f"v{next(self._numbers)}", axes)
        self.line(f"{term} = {text}")
        return term

    def __call__(self, template: str, *operands: Term | int, axes: frozenset[int] | None = None) -> Term:
        """The value of an expression. It spans the axes of its operands, unless `axes` says otherwise."""
        text = template.format(*operands)
        if text not in self._named:
            spanned = frozenset[int]().union(*(x.axes for x in operands if isinstance(x, Term)))
            self._named[text] = self.variable(text, spanned if axes is None else axes)
        return self._named[text]

    @contextmanager
    def loop(self, end: Term, step: int = 1, start: Term | int = 0) -> Iterator[Term]:
        counter = f"n{next(self._numbers)}"
        self.line(f"for {counter} in range({start}, {end}, {step}):")
        self._named = self._named.new_child()
        yield self.variable(f"{counter} + tl.full((), 0, INDEX)")
        self._named = self._named.parents
