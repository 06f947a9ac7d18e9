"""Notices when the weights that were compiled in have changed."""

import weakref
from collections.abc import Sequence
from typing import Any

from tensmith.frontend.calls import to_numpy

# Elements of each weight that every call compares: enough to notice an optimizer's step, and nearly free.
_SAMPLES = 4


class Weights:
    """Tells whether tensors have changed. A write through `.data` leaves no trace, so a few elements are kept too."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self._tensors = [weakref.ref(tensor) for tensor in tensors]
        self._marks = self._marks_of(tensors)
        on_host = (t.detach() for t in tensors if t.is_cpu and t.is_contiguous() and t.numel())
        flat = (to_numpy(tensor).reshape(-1) for tensor in on_host)
        self._views = [array[:: -(-array.size // _SAMPLES)] for array in flat]
        self._samples = self._sample()

    def holds(self, tensors: Sequence[Any]) -> bool:
        same = all(known() is tensor for known, tensor in zip(self._tensors, tensors, strict=True))
        return same and self._marks == self._marks_of(tensors) and self._samples == self._sample()

    def overlaps(self, tensors: Sequence[Any]) -> bool:
        """Whether most of it is among the tensors, unchanged. A model that extends its weights keeps all of them."""
        ours, theirs = [x for known in self._tensors if (x := known()) is not None], set(map(id, tensors))
        if len(ours) < len(self._tensors) or not self.holds(ours):
            return False
        return 2 * sum(x.nbytes for x in ours if id(x) in theirs) > sum(x.nbytes for x in ours)

    @property
    def is_alive(self) -> bool:
        return all(known() is not None for known in self._tensors)

    def _sample(self) -> list[bytes]:
        return [view.tobytes() for view in self._views]

    @staticmethod
    def _marks_of(tensors: Sequence[Any]) -> list[tuple[int, int]]:
        return [(tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version) for tensor in tensors]


class Contents:
    """The weights and submodules of a module. It keeps the tables that hold them, since a walk is slow."""

    def __init__(self, module: Any) -> None:
        parts = list(module.modules())
        self._tables = [table for part in parts for table in (part._parameters, part._buffers) if table]
        self._children = [(part._modules, list(part._modules.values())) for part in parts if part._modules]
        self._count = len(tensors := self._tensors())
        self._weights = Weights(tensors)

    def hold(self) -> bool:
        tensors = self._tensors()
        same = all(list(table.values()) == children for table, children in self._children)
        return same and len(tensors) == self._count and self._weights.holds(tensors)

    def _tensors(self) -> list[Any]:
        return [tensor for table in self._tables for tensor in table.values() if tensor is not None]
