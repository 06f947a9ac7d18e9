"""Seeded random valid graphs, on which optimized and compiled results must agree with an independent oracle."""
