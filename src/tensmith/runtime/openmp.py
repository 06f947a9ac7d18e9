"""PyTorch's threads spin for milliseconds after each operator, on the very cores that a compiled model then needs."""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache

_SOFT = 1


@cache
def _pause() -> Callable[[int], int] | None:
    """Of GNU's OpenMP, which PyTorch's builds for Linux use."""
    try:
        return ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all if sys.platform == "linux" else None
    except (OSError, AttributeError):
        return None


def dismiss_openmp_threads() -> None:
    """Ends those of the calling thread. PyTorch starts them again when it next needs them."""
    if pause := _pause():
        pause(_SOFT)
