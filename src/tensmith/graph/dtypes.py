"""Element types. They are NumPy's; this names those that generated code handles."""

import ml_dtypes
import numpy as np

from tensmith.graph.arrays import Array as Array
from tensmith.graph.arrays import DType as DType

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

# Stored in 16 bits and computed in float32.
HALVES = frozenset([FLOAT16, BFLOAT16])
FLOATS = HALVES | {FLOAT32, FLOAT64}
INTEGERS: frozenset[DType] = frozenset(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
NATIVE = FLOATS | INTEGERS | {BOOL}


def _named(*names: str) -> frozenset[DType]:
    return frozenset(np.dtype(getattr(ml_dtypes, name)) for name in names)


# Stored a byte each. Generated code only casts them.
SMALL_INTEGERS = _named("int2", "uint2", "int4", "uint4")
SMALL = SMALL_INTEGERS | _named(
    "float4_e2m1fn", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"
)


def arithmetic_type(dtype: DType) -> DType:
    return FLOAT32 if dtype in HALVES else dtype


def lowest(dtype: DType) -> float:
    """The value that loses every comparison for the maximum."""
    return -np.inf if dtype in FLOATS else 0 if dtype == BOOL else int(np.iinfo(dtype).min)


def highest(dtype: DType) -> float:
    return np.inf if dtype in FLOATS else 1 if dtype == BOOL else int(np.iinfo(dtype).max)
