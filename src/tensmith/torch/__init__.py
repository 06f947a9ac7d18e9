"""Tensmith for PyTorch programs. Needs the extra `torch`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensmith.torch.module import compile_module
    from tensmith.torch.norm_dropout import InstanceNormDropout

__all__ = ["InstanceNormDropout", "compile_module"]

# Imported on first use, since `norm_graphs` needs no PyTorch.
_HOMES = {"InstanceNormDropout": "norm_dropout", "compile_module": "module"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tensmith.torch' has no attribute {name!r}")
    return getattr(import_module(f"tensmith.torch.{_HOMES[name]}"), name)
