"""The operators, one file for each family. Importing the package fills the table."""

from tensmith.ops import convolution, elementwise, movement, pooling, products, reductions

__all__ = ["convolution", "elementwise", "movement", "pooling", "products", "reductions"]
