"""Kernels as source text, and what their generators and the runtime agree on."""

from __future__ import annotations

import json
import linecache
import threading
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tensmith.graph.dtypes import DType

# A launch in which any size or index could reach this takes the 64-bit form of its kernel.
NARROW_INDICES = 2**31 - 2**17
# Of every pointer that a kernel gets, in bytes.
POINTER_ALIGNMENT = 16
# For each index check: one more than the extent, or 0 while all is well; then the index.
FAULT_WORDS = 2

_TRIGONOMETRY = [a + f + h for a in ("", "a") for f in ("sin", "cos", "tan") for h in ("", "h")]
FROM_LIBDEVICE = ("expm1", "log1p", *_TRIGONOMETRY)  # Functions of one operand that keep their names there.
# Triton writes these in its own language, so the interpreter needs them in another form.
LIBRARY = {"total": "sum", "greatest": "max", "least": "min", "running": "cumsum"}
# The interpreter patches Triton's modules while it runs, so nothing else may compile or interpret meanwhile.
triton_in_use = threading.RLock()


@dataclass(frozen=True)
class KernelSource:
    """Every kernel has the same two parameters, so that Triton has just one launcher to build.

    `piece` counts the launches of a grid that is too large for one. `row` points at the number of tasks, the address
    of the faults, and then the kernel's own words.
    """

    name: str
    addresses: Sequence[bool]  # Which of its own words are.
    body: str  # `INDEX` stands for the type of indices.
    warps: int
    stages: int

    def encoded(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @staticmethod
    def decoded(data: bytes) -> KernelSource:
        return KernelSource(**json.loads(data))

    def text(self, wide: bool) -> str:
        return f"def {self.name}(piece, row):\n{self.body.replace('INDEX', 'tl.int64' if wide else 'tl.int32')}"

    def function(self, wide: bool, names: dict[str, Any]) -> Any:
        """A Python function that sees those global names."""
        text, path = self.text(wide), f"<tensmith {self.name}{' wide' * wide}>"
        linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path  # Triton reads the source back.
        namespace = {"__name__": "tensmith_kernels", **names}
        exec(compile(text, path, "exec"), namespace)
        return namespace[self.name]


def pointee(dtype: DType | str) -> Any:
    """The PyTorch type in which kernels see elements."""
    import torch

    return torch.uint8 if str(dtype) == "bool" else getattr(torch, str(dtype))
