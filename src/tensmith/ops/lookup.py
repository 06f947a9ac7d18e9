"""Several lookup tables stacked as one."""

from itertools import accumulate

from tensmith.graph import sizes
from tensmith.graph.dtypes import INT64
from tensmith.graph.expr import Expr, checked_index, of_size, when
from tensmith.graph.sizes import Shape
from tensmith.ops.registry import Kind, operator
from tensmith.ops.tensor import Tensor


@operator("StackedRows", Kind.MAPPED)
def stacked_rows(indices: Tensor, *, tables: tuple[tuple[int, int, int, str], ...]) -> Tensor:
    """The row of the stack that each index means. It is checked against its own table, and blames its own node.

    Each table has a number of columns of `indices`, its first row in the stack, its number of rows, and a node.
    """
    starts = list(accumulate((columns for columns, *_ in tables), initial=0))

    def among(low: int, high: int, i: Shape) -> Expr:
        if high - low == 1:
            _, first, rows, node = tables[low]
            return of_size(first + checked_index(indices[i], rows, node))
        middle = (low + high) // 2
        return when(sizes.less(i[-1], starts[middle]), among(low, middle, i), among(middle, high, i))

    return Tensor(indices.shape, INT64, lambda *i: among(0, len(tables), i))
