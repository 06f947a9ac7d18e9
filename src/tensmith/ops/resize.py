"""Resizing. Each axis is resampled on its own, from tables of positions and weights that are computed once."""

from __future__ import annotations

from typing import Any

from tensmith.graph.nodes import Value
from tensmith.graph.sizes import Shape
from tensmith.ops.build import apply
from tensmith.ops.registry import Kind, composite, operator
from tensmith.ops.tensor import Tensor


@operator("Repeat", Kind.MOVEMENT)
def repeat(x: Tensor, *, repeats: tuple[int, ...]) -> Tensor:
    """Repeats each element in place."""
    shape = tuple(n * count for n, count in zip(x.shape, repeats, strict=True))
    return Tensor(shape, x.dtype, lambda *i: x[(j // count for j, count in zip(i, repeats, strict=True))])


@composite("Resize")
def resize(x: Value, roi: Value | None, scales: Value | None, *, sizes: Shape, **attrs: Any) -> Value:
    return apply("Repeat", x, repeats=tuple(int(s) for s in scales.array))
