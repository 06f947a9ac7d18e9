"""What each operation on sizes means for plain integers. The compiler and the runtime share this one definition."""

import operator
from collections.abc import Callable

import numpy as np

OPERATIONS: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else a,
    "min": min,
    "max": max,
    "nonnegative": lambda a: int(a >= 0),
    "zero": lambda a: int(a == 0),
    "select": lambda condition, a, b: a if condition else b,
    "scaled": lambda a, numerator, denominator: int(np.float32(a) * np.float32(numerator / denominator)),
}
