"""Tensmith: a superoptimizing compiler and runtime for neural-network inference.

The public interface is what `__all__` lists, `tensmith.compat` and `tensmith.torch`. Every other module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tensmith.errors import CheckError, InputError, ModelError, TensmithError, UnsupportedError

if TYPE_CHECKING:
    from tensmith.compiling import compile
    from tensmith.compress.fitting import fit
    from tensmith.compress.pruning import prune
    from tensmith.compress.quantizing import quantize
    from tensmith.measure.benchmarking import benchmark
    from tensmith.measure.verification import verify
    from tensmith.optimizer.optimizing import optimize
    from tensmith.runtime.model import Model, load
    from tensmith.torch.exporting import export

__version__ = "0.1.0"
__all__ = [
    "CheckError",
    "InputError",
    "Model",
    "ModelError",
    "TensmithError",
    "UnsupportedError",
    "benchmark",
    "compile",
    "export",
    "fit",
    "load",
    "optimize",
    "prune",
    "quantize",
    "verify",
]

# Imported on first use: running a compiled program must not pay for importing the compiler and onnx.
_HOMES = {
    "Model": "tensmith.runtime.model",
    "benchmark": "tensmith.measure.benchmarking",
    "compile": "tensmith.compiling",
    "export": "tensmith.torch.exporting",
    "fit": "tensmith.compress.fitting",
    "load": "tensmith.runtime.model",
    "optimize": "tensmith.optimizer.optimizing",
    "prune": "tensmith.compress.pruning",
    "quantize": "tensmith.compress.quantizing",
    "verify": "tensmith.measure.verification",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tensmith' has no attribute {name!r}")
    globals()[name] = found = getattr(import_module(_HOMES[name]), name)
    return found
