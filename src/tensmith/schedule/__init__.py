"""Fusion groups and layouts: what becomes one kernel."""
