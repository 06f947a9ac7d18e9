"""Several lookup tables stacked as one."""

from itertools import accumulate

from tensmith.graph import sizes
from tensmith.graph.dtypes import INT64
from tensmith.graph.expr import Expr, make, when
from tensmith.graph.sizes import Shape, Size, data_index
from tensmith.ops.registry import Kind, operator
from tensmith.ops.tensor import Tensor


@operator("StackedGather", Kind.MAPPED)
def stacked_gather(stack: Tensor, indices: Tensor, *, tables: tuple[tuple[int, int, int, str], ...]) -> Tensor:
    """The row of `stack` that each index means. An index is checked against its own table, and blames its node.

    Each table has its number of columns of `indices`, its first row in the stack, its number of rows, and a node.
    """
    starts = list(accumulate((columns for columns, *_ in tables), initial=0))

    def among(low: int, high: int, i: Shape) -> Expr:
        if high - low == 1:
            _, first, rows, node = tables[low]
            return make("checked", INT64, (indices[i],), (rows,), node) + first
        middle = (low + high) // 2
        return when(sizes.less(i[-1], starts[middle]), among(low, middle, i), among(middle, high, i))

    def at(*i: Size) -> Expr:
        return stack[data_index(among(0, len(tables), i[:-1]), stack.shape[0]), i[-1]]

    return Tensor((*indices.shape, stack.shape[1]), stack.dtype, at)
