"""MatMul: against packed weights (float, int8 or sparse), compressed weights, or another activation."""

from dataclasses import replace

from tensmith.backends.cpu.abi import Code, Target
from tensmith.backends.cpu.driver import product_kernel
from tensmith.backends.cpu.methods import sparse, strassen
from tensmith.backends.cpu.operands import Preparation
from tensmith.backends.cpu.product import FETCH_COST, Product, with_paired_weights, with_weights
from tensmith.backends.cpu.tile import Panels
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.tensor import follow
from tensmith.schedule.work import Tuned


def matmul_kernels(work: Tuned, target: Target) -> list[Code]:
    (a, b), weights = work.operands, work.node.operands[1].array
    assert a and b
    before, (*batch, height, columns) = Preparation(target), work.out.shape
    left = before.strided(a)
    # Batch axes along which the right side does not change just add rows.
    changing = [axis for axis, extent in enumerate(b.shape[:-2], len(batch) + 2 - b.rank) if extent != 1]
    stacked = changing[-1] + 1 if changing else 0

    def row_start(stack: Shape, row: Shape, tap: Shape) -> tuple[Size, Size]:
        return left.offset((*follow(a.shape[:-2], tuple(batch), (*stack, *row[:-1])), row[-1], 0)), 1

    def matrix_of(stack: Shape) -> Shape:
        return follow(b.shape[:-2], tuple(batch), (*stack, *(0,) * (len(batch) - stacked)))

    product = Product(
        stack=tuple(batch[:stacked]),
        rows=(*batch[stacked:], height),
        taps=(),
        depth=b.shape[-2],
        panels=Panels.of(columns, target.isa),
        a=left.buffer,
        row_start=row_start,
        store=lambda stack, row, column: work.store(*stack, *row, column),
    )
    if weights is None:
        right = before.right_side(b)
        product = replace(product, element=lambda stack, step, column: right[(*matrix_of(stack), step, column)])
        return before.then([product_kernel(product, target)])
    rows = target.typical(sizes.product(product.rows))
    may_be_sparse = weights.dtype == FLOAT32 and not stacked
    if may_be_sparse and sparse.is_cheaper(weights, rows, max(rows, FETCH_COST) * weights.size):
        return before.then([sparse.sparse_kernel(product, lambda: weights, target)])
    if weights.ndim == 2 and (paired := with_paired_weights(product, weights, target)):
        return before.then([product_kernel(paired, target)])
    if weights.ndim == 2 and strassen.pays(product, weights[None], target):
        return before.then([strassen.strassen_kernel(product, weights[None], target)])
    return before.then([product_kernel(with_weights(product, weights[..., None, :, :], matrix_of, target), target)])
