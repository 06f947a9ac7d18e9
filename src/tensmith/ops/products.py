"""Matrix products."""

import numpy as np

from tensmith.errors import ModelError
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import FLOAT32, HALVES
from tensmith.graph.expr import Expr, reduce
from tensmith.graph.nodes import Value, constant
from tensmith.graph.sizes import Size
from tensmith.ops.build import apply, cast, matrix_transpose, reshape, transpose
from tensmith.ops.registry import Kind, alias, operator
from tensmith.ops.tensor import Tensor, broadcast_shapes


@operator("MatMul", Kind.REDUCTION, numpy=np.matmul, flops=lambda y, a, b: 2 * sizes.product(y.shape) * a.shape[-1])
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Both operands have rank 2 or more."""
    if a.dtype != b.dtype:
        raise ModelError(f"it cannot multiply {a.dtype} by {b.dtype}")
    depth = facts.same(a.shape[-1], b.shape[-2], "the inner sizes of a matrix product")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    left, right = a.broadcast_to((*batch, *a.shape[-2:])), b.broadcast_to((*batch, *b.shape[-2:]))

    def at(*i: Size) -> Expr:
        def term(d: Size) -> Expr:
            return left[(*i[:-1], d)].widened() * right[(*i[:-2], d, i[-1])].widened()

        return reduce("add", (depth,), term).to(a.dtype)

    return Tensor((*batch, a.shape[-2], b.shape[-1]), a.dtype, at)


@alias("Gemm")
def gemm(
    a: Value, b: Value, c: Value | None = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Value:
    if a.rank == 0 or b.rank != 2:
        raise ModelError(f"it takes vectors and a matrix, not tensors of rank {a.rank} and {b.rank}")

    def times(x: Value, factor: float) -> Value:
        if x.dtype in HALVES and factor != 1:  # The factor itself is a float32.
            return apply("Mul", x, cast(constant(factor, FLOAT32), x.dtype))
        exact = x.dtype.kind not in "iu" or factor == int(factor)
        return x if factor == 1 else cast(apply("Mul", x if exact else cast(x, np.dtype(float)), factor), x.dtype)

    if a.rank > 1 and transA:
        a = matrix_transpose(a)
    product = apply("MatMul", a if a.rank > 1 else reshape(a, 1, *a.shape), transpose(b, 1, 0) if transB else b)
    y = times(reshape(product, *product.shape[-a.rank :]), alpha)
    return y if c is None or beta == 0 else apply("Add", y, times(c, beta))
