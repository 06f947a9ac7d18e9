"""Immutable nodes and values, symbolic sizes and scalar expressions."""
