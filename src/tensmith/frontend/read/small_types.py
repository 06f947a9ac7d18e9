"""Floats of 4 to 8 bits and integers of 2 and 4. NumPy gives each a byte, and generated code works on those bytes."""

import ml_dtypes
import numpy as np

from tensmith.frontend.read.procedures import leave_constants_to_numpy, procedure
from tensmith.frontend.read.scope import Scope
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32, FLOAT64, FLOATS, INT8, INT32, SMALL_INTEGERS, UINT8, Array, DType
from tensmith.graph.nodes import Type, Value, constant
from tensmith.ops.build import apply, cast
from tensmith.ops.tensor import NotNative

_UINT32 = np.dtype(np.uint32)


def _every_number(dtype: DType) -> Array:
    """By its byte."""
    return np.arange(256, dtype=UINT8).view(dtype).astype(FLOAT32)


def range_of(dtype: DType) -> tuple[int, int]:
    """The least and the greatest finite number, which are whole for all but float8_e8m0."""
    numbers = _every_number(dtype)
    finite = numbers[np.isfinite(numbers)]
    return int(finite.min()), int(finite.max())


def _reinterpreted(scope: Scope, x: Value, dtype: DType) -> Value:
    return procedure(scope, "Reinterpret", [x], [Type(dtype, x.shape)], sizes.product(x.shape))[0]


def _bytes_of(scope: Scope, x: Value) -> Value:
    """Those that it was made from, if it was. On a device, that took a Cast which falls back."""
    makers = ("Reinterpret", "Cast") if x.dtype in SMALL_INTEGERS else ("Reinterpret",)
    source = x.node.operands[0] if x.node and x.node.attrs.get("op") in makers else x
    return source if source.is_native and source.dtype == INT8 else _reinterpreted(scope, x, INT8)


def decoded(scope: Scope, x: Value) -> Value:
    """The same numbers in int8 or float32."""
    leave_constants_to_numpy(x)
    codes = _bytes_of(scope, x)
    if x.dtype in SMALL_INTEGERS:
        least, most = range_of(x.dtype)
        return apply("Add", apply("BitwiseAnd", apply("Sub", codes, least), most - least), least)
    return apply("Gather", constant(_every_number(x.dtype)), cast(codes, INT32))


def encoded(scope: Scope, x: Value, to: DType, saturate: bool) -> Value:
    """Numbers are rounded to the nearest, and an integer then keeps its low bits. `x` is no 16-bit float."""
    leave_constants_to_numpy(x)
    least, most = range_of(to)
    if to in SMALL_INTEGERS:
        whole = apply("Round", x) if x.dtype in FLOATS else x
        return _reinterpreted(scope, apply("BitwiseAnd", cast(cast(whole, INT32), INT8), most - least), to)
    if x.dtype == FLOAT64 or to == ml_dtypes.float8_e8m0fnu:
        raise NotNative(f"generated code does not round {x.dtype} to {to}")
    # The upper half of a float32 decides the result, once its last bit also says whether any lower bit is set.
    bits = apply("BitCast", cast(x, FLOAT32), to=_UINT32)
    rest = apply("Min", apply("BitwiseAnd", bits, 0xFFFF), 1)
    places = apply("BitwiseOr", apply("BitShift", bits, 16, direction="RIGHT"), rest)
    numbers = (np.arange(1 << 16, dtype=_UINT32) << 16).view(FLOAT32)
    with np.errstate(all="ignore"):
        table = (np.clip(numbers, least, most) if saturate else numbers).astype(to).view(INT8)
    return _reinterpreted(scope, apply("Gather", constant(table), cast(places, INT32)), to)
