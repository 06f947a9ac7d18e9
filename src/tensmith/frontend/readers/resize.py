"""Resize and Upsample."""

from typing import Any

from tensmith.frontend.binding import reader
from tensmith.graph.nodes import Value
from tensmith.ops.build import apply
from tensmith.ops.tensor import NotNative


@reader("Resize")
def resize(x: Value, roi: Value | None = None, scales: Value | None = None, **attrs: Any) -> Value:
    plain = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
    if scales is None or scales.array is None or (scales.array % 1).any() or not plain.items() <= attrs.items():
        raise NotNative("it is not nearest by whole factors")
    return apply("Resize", x, None, scales, sizes=(), **attrs)
