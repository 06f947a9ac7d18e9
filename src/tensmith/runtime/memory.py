"""Aligned memory."""

import numpy as np

from tensmith.graph.arrays import Array
from tensmith.runtime.program import ALIGNMENT


def aligned_bytes(count: int, zeroed: bool = False) -> Array:
    """NumPy asks the system for huge pages when it is large."""
    memory = (np.zeros if zeroed else np.empty)(count + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + count]
