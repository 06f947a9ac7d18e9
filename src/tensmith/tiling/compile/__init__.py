"""Compiles a graph into stages that can each compute any box of their value."""
