"""Quantization to 2 and 4 bits. Generated code has no such types, so it holds the numbers in bytes."""

from typing import Any

from onnx import helper

from tensmith.frontend.read.binding import reader
from tensmith.frontend.read.scope import Scope
from tensmith.frontend.read.small_types import decoded, range_of
from tensmith.graph.dtypes import INT8, SMALL_INTEGERS, DType
from tensmith.graph.nodes import Value, constant
from tensmith.ops.build import apply
from tensmith.ops.tensor import NotNative

_NOT_COVERED = "generated code does not cover the type of an input, or its rank is unknown"


def _is_four_bit_constant(value: Value) -> bool:
    return value.array is not None and value.dtype.name in ("int4", "uint4")


def _in_bytes(scope: Scope, value: Value | None) -> Value | None:
    if value is None or value.is_native:
        return value
    if not value.is_small or value.dtype not in SMALL_INTEGERS:
        raise NotNative(_NOT_COVERED)
    return decoded(scope, value) if value.array is None else constant(value.array.astype(INT8))


@reader("QuantizeLinear", any_type=True)
def quantize(
    x: Value,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    scope: Scope,
    output_dtype: DType | None = None,
    **attrs: Any,
) -> Value:
    """A DequantizeLinear looks back through the last cast, so the pair stays in one kernel."""
    if not (x.is_native and y_scale.is_native):
        raise NotNative(_NOT_COVERED)
    dtype, zero = y_zero_point.dtype if y_zero_point else output_dtype, _in_bytes(scope, y_zero_point)
    if dtype is None or dtype not in SMALL_INTEGERS:
        return apply("QuantizeLinear", x, y_scale, zero, output_dtype=output_dtype, **attrs)
    codes = apply("QuantizeLinear", x, y_scale, zero, output_dtype=INT8, **attrs)
    return scope.standard("Cast", apply("Clip", codes, *range_of(dtype)), to=helper.np_dtype_to_tensor_dtype(dtype))


@reader("DequantizeLinear", any_type=True)
def dequantize(x: Value, x_scale: Value, x_zero_point: Value | None = None, *, scope: Scope, **attrs: Any) -> Value:
    """Constant 4-bit weights stay as they are: they are unpacked by the kernel that reads them."""
    operands = x, x_scale, x_zero_point
    if _is_four_bit_constant(x):
        return apply(
            "DequantizeLinear",
            *(v if v and _is_four_bit_constant(v) else _in_bytes(scope, v) for v in operands),
            **attrs,
        )
    return apply("DequantizeLinear", *(_in_bytes(scope, v) for v in operands), **attrs)
