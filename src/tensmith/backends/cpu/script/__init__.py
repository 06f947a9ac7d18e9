"""Sizes, guards and control flow as instructions, and the native interpreter that runs them."""
