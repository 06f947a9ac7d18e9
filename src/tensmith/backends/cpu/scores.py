"""What the attention kernels share: how a product of a query and a key becomes a score."""

import math
from typing import cast

from tensmith.graph import expr
from tensmith.graph.expr import Expr
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.tensor import Tensor
from tensmith.schedule.work import COMPUTED, Tuned


class Scores:
    def __init__(self, work: Tuned) -> None:
        _, keys, values, self._bias, self._keep = (*work.operands, None, None)[:5]
        assert keys and values
        self.stack, self.queries, self._count = work.out.shape[:-2], work.out.shape[-2], keys.shape[-2]
        self.scale, self._fill = work.node.attrs["scale"], work.node.attrs["fill"]
        self.is_masked = bool(self._bias or self._keep)
        # How many neighbouring heads have the same keys and values.
        heads = [shape[-1] for shape in (self.stack, keys.shape[:-2], values.shape[:-2]) if shape]
        known = heads and all(isinstance(n, int) and n > 0 for n in heads)
        self.shared = math.gcd(*(cast(int, heads[0] // n) for n in heads[1:])) if known else 1

    def at(self, head: Shape, query: Size, key: Size, product: Expr = COMPUTED) -> Expr:
        def element(x: Tensor) -> Expr:
            return x.broadcast_to((*self.stack, self.queries, self._count))[(*head, query, key)]

        score = (
            expr.where(element(self._keep), product * self.scale, self._fill) if self._keep else product * self.scale
        )
        return score + element(self._bias) if self._bias else score
