"""Operators that Python runs by our own code.

Inputs are positional and attributes are keywords. Several results are a tuple. No function changes its arguments.
"""

from tensmith.runtime.numpy_ops import (  # noqa: F401  (they fill the table)
    coupling,
    encoders,
    movement,
    sampling,
    selection,
    sequences,
    softmax,
    strings,
    text_features,
)
from tensmith.runtime.numpy_ops.table import NUMPY_OPS, RANDOM, is_ours

__all__ = ["NUMPY_OPS", "RANDOM", "is_ours"]
