"""Tensmith: a superoptimizing compiler and runtime for neural-network inference.

The public interface is what `__all__` lists, `tensmith.compat` and `tensmith.torch`. Every other module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tensmith.errors import CheckError, InputError, ModelError, TensmithError, UnsupportedError

if TYPE_CHECKING:
    from tensmith.compiler.entry import compile
    from tensmith.runtime.model import Model, load
    from tensmith.tools.compress.fitting import fit
    from tensmith.tools.compress.pruning import prune
    from tensmith.tools.compress.quantizing import quantize
    from tensmith.tools.measure.benchmarking import benchmark
    from tensmith.tools.measure.verification import verify
    from tensmith.tools.optimize.main import optimize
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
    "benchmark": "tensmith.tools.measure.benchmarking",
    "compile": "tensmith.compiler.entry",
    "export": "tensmith.torch.exporting",
    "fit": "tensmith.tools.compress.fitting",
    "load": "tensmith.runtime.model",
    "optimize": "tensmith.tools.optimize.main",
    "prune": "tensmith.tools.compress.pruning",
    "quantize": "tensmith.tools.compress.quantizing",
    "verify": "tensmith.tools.measure.verification",
}


def __getattr__(name: str) -> Any:
    if name == "torch":
        return import_module("tensmith.torch")
    if name not in _HOMES:
        raise AttributeError(f"module 'tensmith' has no attribute {name!r}")
    globals()[name] = found = getattr(import_module(_HOMES[name]), name)
    return found
