"""A weight is a source and a form. Equal pairs are stored once, and nothing is packed until it is stored."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tensmith.graph.dtypes import Array
from tensmith.runtime.memory import release_pages, same_bytes

# Weights are packed in pieces of about this many bytes, which stay in a core's cache.
PIECE_BYTES = 1 << 21
# A sample is a few runs of elements, so that taking it reads few pages.
_RUNS, _RUN_LENGTH, _GOLDEN_RATIO = 32, 32, (5**0.5 - 1) / 2
_STARTS = np.arange(_RUNS) * _GOLDEN_RATIO % 1
T = TypeVar("T")


class Constant:
    """An array that compares by its contents, as an exporter may write one tensor under several names."""

    def __init__(self, array: Array) -> None:
        self.array = array = np.atleast_1d(array)
        self.sample = array
        if array.size > _RUNS * _RUN_LENGTH:
            starts = (_STARTS * (array.size - _RUN_LENGTH)).astype(np.intp)
            self.sample = array.flat[(starts[:, None] + np.arange(_RUN_LENGTH)).ravel()]
            release_pages(array)
        self._summary = array.dtype, array.shape, self.sample.tobytes()
        self._findings: dict[Hashable, Any] = {}

    def __hash__(self) -> int:
        return hash(self._summary)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Constant) or self._summary != other._summary:
            return False
        a, b = self.array, other.array
        return self.sample is a or (a.ctypes.data, a.strides) == (b.ctypes.data, b.strides) or same_bytes(a, b)

    def examined(self, question: Callable[[Array], T]) -> T:
        """What a function of the array gives, worked out once."""
        if question not in self._findings:
            self._findings[question] = question(self.array)
            release_pages(self.array)
        answer: T = self._findings[question]
        return answer


def unchanged(array: Array) -> Iterator[Array]:
    rows = max(len(array) * PIECE_BYTES // max(array.nbytes, 1), 1)
    return (array[start : start + rows] for start in range(0, len(array), rows))


@dataclass(frozen=True)
class Weight:
    """`form(source, *parameters)` gives the stored elements in order, piece by piece."""

    source: Constant
    form: Callable[..., Iterable[Array]] = unchanged
    parameters: tuple[Hashable, ...] = ()

    def pieces(self) -> Iterator[Array]:
        for piece in self.form(self.source.array, *self.parameters):
            yield piece
            release_pages(piece)
        release_pages(self.source.array)
