"""Tensmith for PyTorch programs. Needs the extra `torch`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensmith.torch.norm_dropout import InstanceNormDropout

__all__ = ["InstanceNormDropout"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the other modules here can say in their own words that PyTorch is missing.
    if name not in __all__:
        raise AttributeError(f"module 'tensmith.torch' has no attribute {name!r}")
    from tensmith.torch import norm_dropout

    return getattr(norm_dropout, name)
