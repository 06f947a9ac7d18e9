"""Tensmith for PyTorch programs. Needs the extra `torch`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensmith.torch.norm_dropout import InstanceNormDropout

__all__ = ["InstanceNormDropout"]


def __getattr__(name: str) -> Any:
    # Imported on first use, since `norm_graphs` needs no PyTorch.
    if name not in __all__:
        raise AttributeError(f"module 'tensmith.torch' has no attribute {name!r}")
    from tensmith.torch import norm_dropout

    return getattr(norm_dropout, name)
