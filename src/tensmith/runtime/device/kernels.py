"""Kernels as source text, and how that text becomes something to launch."""

from __future__ import annotations

import json
import linecache
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from tensmith.errors import UnsupportedError, quoted
from tensmith.graph.dtypes import DType

# A launch in which any size or index could reach this takes the 64-bit form of its kernel.
NARROW_INDICES = 2**31 - 2**17
# Of every pointer that a kernel gets, in bytes.
POINTER_ALIGNMENT = 16
# For each index check: one more than the extent, or 0 while all is well; then the index.
FAULT_WORDS = 2
KEPT_KERNELS = 4096

_TRIGONOMETRY = [a + f + h for a in ("", "a") for f in ("sin", "cos", "tan") for h in ("", "h")]
FROM_LIBDEVICE = ("expm1", "log1p", *_TRIGONOMETRY)  # Functions of one operand that keep their names there.
_REDUCTIONS = {"total": "sum", "greatest": "max", "least": "min"}
# The interpreter patches Triton's modules while it runs, so nothing else may compile or interpret meanwhile.
_triton_in_use = threading.RLock()


@dataclass(frozen=True)
class KernelSource:
    name: str
    parameters: dict[str, str]  # For each, the type that it points at, or "" for an integer.
    body: str  # `INDEX` stands for the type of indices.
    warps: int
    stages: int

    def encoded(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @staticmethod
    def decoded(data: bytes) -> KernelSource:
        return KernelSource(**json.loads(data))

    def text(self, wide: bool) -> str:
        body = self.body.replace("INDEX", "tl.int64" if wide else "tl.int32")
        return f"def {self.name}({', '.join(self.parameters)}):\n{body}"


def pointee(dtype: DType | str) -> Any:
    """The PyTorch type in which kernels see elements."""
    import torch

    return torch.uint8 if str(dtype) == "bool" else getattr(torch, str(dtype))


def _function(source: KernelSource, wide: bool, names: dict[str, Any]) -> Any:
    text, path = source.text(wide), f"<tensmith {source.name}{' wide' * wide}>"
    linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path  # Triton reads the source back.
    namespace = {"__name__": "tensmith_kernels", **names}
    exec(compile(text, path, "exec"), namespace)
    return namespace[source.name]


class CompiledKernel:
    def __init__(self, source: KernelSource, wide: bool) -> None:
        import triton
        import triton.language as tl
        from triton.language.extra import libdevice

        names = {"tl": tl, "libdevice": libdevice} | {name: getattr(tl, own) for name, own in _REDUCTIONS.items()}
        # Otherwise Triton would compile again for sizes that are 1, or multiples of 16.
        integers = [name for name, dtype in source.parameters.items() if not dtype]
        self._function = triton.jit(_function(source, wide, names), do_not_specialize=integers)
        self._options = {"num_warps": source.warps, "num_stages": source.stages, "enable_fp_fusion": True}
        self._parameters, self._too_large = source.parameters, triton.OutOfResources

    def prepare(self) -> Any:
        """Compiles for the current device."""
        examples = [pointee(dtype) if dtype else 0 for dtype in self._parameters.values()]
        with _triton_in_use:
            return self._function.warmup(*examples, grid=(1,), **self._options)

    def launch(self, tasks: int, arguments: Sequence[Any]) -> None:
        try:
            self._function[(tasks,)](*arguments, **self._options)
        except self._too_large as error:
            if self._options["num_stages"] == 1:
                raise UnsupportedError(f"a kernel does not fit this device: {quoted(str(error))}") from None
            self._options["num_stages"] = 1  # Fetching ahead is what takes the shared memory.
            self.launch(tasks, arguments)


def _through_numpy(function: Callable[..., Any], *tiles: Any) -> Any:
    import triton.language as tl

    first, *others = tl.broadcast(*tiles) if len(tiles) > 1 else tiles
    result = function(first.handle.data, *(tile.handle.data for tile in others))
    return tl.tensor(replace(first.handle, data=result), first.type)


def _counting(*bounds: Any) -> range:
    return range(*(n if isinstance(n, int) else n.handle.data.item() for n in bounds))


class InterpretedKernel:
    """Runs in Triton's interpreter, without the environment variable that would make the whole process do so."""

    def __init__(self, source: KernelSource, wide: bool) -> None:
        import triton.language as tl
        from triton.runtime.interpreter import InterpretedFunction

        # It has no libdevice, and its `range` takes no run-time bound under NumPy 2.4.
        used = (*FROM_LIBDEVICE, "fmod", "rint", "pow")
        libdevice = SimpleNamespace(**{name: partial(_through_numpy, getattr(np, name)) for name in used})
        names = {"tl": tl, "core": tl.core, "libdevice": libdevice, "range": _counting}
        names |= {name: getattr(tl, own).fn for name, own in _REDUCTIONS.items()}
        self._function = InterpretedFunction(_function(source, wide, names))

    def prepare(self) -> None:
        pass

    def launch(self, tasks: int, arguments: Sequence[Any]) -> None:
        with _triton_in_use, np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All-NaN")
            self._function[(tasks,)](*arguments)


@lru_cache(KEPT_KERNELS)
def load_kernel(encoded: bytes, wide: bool, interpreted: bool) -> CompiledKernel | InterpretedKernel:
    return (InterpretedKernel if interpreted else CompiledKernel)(KernelSource.decoded(encoded), wide)
