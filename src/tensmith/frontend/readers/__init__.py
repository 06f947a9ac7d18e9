"""Brings each opset's way of writing an operator to the one form in the operator table."""

from tensmith.frontend.readers import arithmetic, resize, shapes, slices, windows

__all__ = ["arithmetic", "resize", "shapes", "slices", "windows"]
