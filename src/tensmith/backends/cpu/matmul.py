"""MatMul, against packed weights or against another activation."""

from tensmith.backends.cpu.abi import Code, Target
from tensmith.backends.cpu.operands import Preparation
from tensmith.backends.cpu.product import Product, packed_weights, product_kernel
from tensmith.backends.cpu.tile import Panels
from tensmith.graph import sizes
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.tensor import follow
from tensmith.schedule.storage import whole
from tensmith.schedule.work import Tuned


def matmul_kernels(work: Tuned, target: Target) -> list[Code]:
    (a, b), weights = work.operands, work.node.operands[1].array
    assert a and b
    before, (*batch, height, columns), depth = Preparation(target), work.out.shape, b.shape[-2]
    left = before.strided(a)
    panels = Panels.of(columns, target.isa)
    if weights is None:
        panels = Panels(columns, panels.width, panels.width)
        packed = before.packed(b, panels).buffer
    else:
        packed = packed_weights(b.shape[:-2], 1, weights.shape[-2], panels, target, lambda: weights[..., None, :, :])
    # Batch axes along which the right side does not change just add rows.
    changing = [axis for axis, extent in enumerate(b.shape[:-2], len(batch) + 2 - b.rank) if extent != 1]
    stacked = changing[-1] + 1 if changing else 0

    def start_in(shape: Shape, strides: Shape, position: Shape) -> Size:
        return sizes.total(i * s for i, s in zip(follow(shape, tuple(batch), position), strides, strict=False))

    def row_start(stack: Shape, row: Shape, tap: Shape) -> tuple[Size, Size]:
        matrix = left.start + start_in(a.shape[:-2], left.strides, (*stack, *row[:-1]))
        return sizes.recombine(matrix + row[-1] * left.strides[-2]), 1

    product = Product(
        stack=tuple(batch[:stacked]),
        rows=(*batch[stacked:], height),
        taps=(),
        depth=depth,
        panels=panels,
        a=left.buffer,
        row_start=row_start,
        b=packed,
        b_start=lambda stack: start_in(b.shape[:-2], whole(packed).strides, (*stack, *(0,) * (len(batch) - stacked))),
        store=lambda stack, row, column: work.store(*stack, *row, column),
    )
    return before.then([product_kernel(product, target)])
