"""Brings each opset's way of writing an operator to the one form in the operator table."""

from tensmith.frontend.readers import arithmetic, shapes, windows

__all__ = ["arithmetic", "shapes", "windows"]
