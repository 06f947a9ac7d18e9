"""The operators, one file for each family. Importing the package fills the table."""

from tensmith.ops import attention, convolution, elementwise, movement, normalization, pooling, products, reductions

__all__ = ["attention", "convolution", "elementwise", "movement", "normalization", "pooling", "products", "reductions"]
