"""Brings each opset's way of writing an operator to the one form in the operator table."""

from tensmith.frontend.read.operators import (
    arithmetic,
    attention,
    casts,
    indexing,
    layers,
    resize,
    shapes,
    slices,
    windows,
)

__all__ = ["arithmetic", "attention", "casts", "indexing", "layers", "resize", "shapes", "slices", "windows"]
