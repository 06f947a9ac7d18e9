"""Undoes what a reader normalised, and spells what an opset lacks. Most operators need no writer."""

from tensmith.frontend.write.operators import arithmetic, normalization, views, windows
from tensmith.frontend.write.operators.table import can_write, write_node

__all__ = ["arithmetic", "can_write", "normalization", "views", "windows", "write_node"]
