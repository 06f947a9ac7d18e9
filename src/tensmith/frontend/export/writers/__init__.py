"""Undoes what a reader normalised, and spells what an opset lacks. Most operators need no writer."""

from tensmith.frontend.export.writers import arithmetic, normalization, views, windows
from tensmith.frontend.export.writers.table import can_write, write_node

__all__ = ["arithmetic", "can_write", "normalization", "views", "windows", "write_node"]
