"""Keeps a call inside a memory limit. `compile` cuts a graph into stages, and `run` chooses their tiles."""
