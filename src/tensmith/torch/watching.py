"""Notices when the weights and settings that were compiled in have changed."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from tensmith.frontend.calls import to_numpy

# Elements of each weight that every call compares: enough to notice an optimizer's step, and nearly free.
_SAMPLES = 4
_TABLES = ("_modules", "_forward_hooks", "_forward_pre_hooks")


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
    """A module's weights, layers, hooks and attributes, and those of its `config`.

    A walk at each call would be slow. So it keeps the dicts that hold them, and compares those with copies.
    """

    def __init__(self, module: Any) -> None:
        parts = [vars(part) for part in module.modules() if not isinstance(part, torch.jit.ScriptModule)]
        configs = {id(config): vars(config) for part in parts if hasattr(config := part.get("config"), "__dict__")}
        self._tables = [*parts, *configs.values(), *(part[name] for part in parts for name in _TABLES)]
        self._copies = [table.copy() for table in self._tables]
        self._holders = [table for part in module.modules() for table in (part._parameters, part._buffers) if table]
        self._loose = [x for part in parts for x in part.values() if torch.is_tensor(x) and x.layout == torch.strided]
        self._count = len(tensors := self._tensors())
        self._weights = Weights(tensors)

    def hold(self) -> bool:
        if not self._tables_hold():
            for table, copy in zip(self._tables, self._copies, strict=True):
                if "training" in table:  # What is compiled is in eval mode either way.
                    copy["training"] = table["training"]
            if not self._tables_hold():
                return False
        return len(tensors := self._tensors()) == self._count and self._weights.holds(tensors)

    def _tensors(self) -> list[Any]:
        return [x for table in self._holders for x in table.values() if x is not None] + self._loose

    def _tables_hold(self) -> bool:
        try:
            return self._tables == self._copies
        except (RuntimeError, ValueError):  # An array was replaced, and the comparison has many answers.
            return False
