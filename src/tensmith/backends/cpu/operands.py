"""Brings the operands of tuned kernels into the form that those read."""

from collections.abc import Iterable
from dataclasses import replace

from tensmith.backends.cpu.abi import Code, Target
from tensmith.backends.cpu.loops import loop_kernel
from tensmith.backends.cpu.panels import Panels
from tensmith.backends.loop_nests import loads_under
from tensmith.graph import sizes
from tensmith.graph.expr import Expr, when
from tensmith.graph.sizes import Size
from tensmith.ops.tensor import Tensor, loop_variables
from tensmith.schedule.storage import Order, View, allocate, as_view
from tensmith.schedule.work import filling


class Preparation:
    """Collects the kernels that must run first."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.codes: list[Code] = []

    def copy(self, tensor: Tensor, order: Order | None = None) -> View:
        view = allocate(tensor.dtype, tensor.shape, order)
        self._fill(view, tensor, order)
        return view

    def strided(self, tensor: Tensor, order: Order | None = None) -> View:
        """A view that is contiguous along the fastest axis of `order`: the tensor itself if it can be."""
        return as_view(tensor, order[-1] if order else -1) or self.copy(tensor, order)

    def right_side(self, tensor: Tensor, order: Order | None = None) -> Tensor:
        """What a task packs its panels from. Compressed weights are expanded only there."""
        loads = loads_under(tensor[loop_variables(tensor.shape)])
        compressed = all(load.label.contents for load in loads) and any(load.dtype.itemsize == 1 for load in loads)
        return tensor if compressed else self.strided(tensor, order).tensor

    def packed(self, matrix: Tensor, panels: Panels) -> View:
        """(..., depth, columns) as (..., panel, depth, width), for panels that are all of one width."""
        *stack, depth, columns = matrix.shape

        def at(*i: Size) -> Expr:
            column = i[-3] * panels.width + i[-1]
            return when(sizes.less(column, columns), matrix[(*i[:-3], i[-2], column)], 0)

        return self.copy(Tensor((*stack, panels.count, depth, panels.width), matrix.dtype, at))

    def _fill(self, view: View, tensor: Tensor, order: Order | None) -> None:
        self.codes.append(replace(loop_kernel(filling(view, tensor, order), self.target), detail="copy"))

    def then(self, codes: Iterable[Code]) -> list[Code]:
        return [*self.codes, *codes]
