"""Generates equal kernels once. Two are equal if they differ only in which buffers they touch, and where in them."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace

from tensmith.backends.cpu.abi import Code
from tensmith.backends.cpu.plan import Planned
from tensmith.graph import expr, sizes
from tensmith.graph.expr import Expr
from tensmith.graph.sizes import Size
from tensmith.ops.tensor import Tensor, loop_variables
from tensmith.schedule.storage import Buffer
from tensmith.schedule.work import Loops, Tuned


class _Pattern:
    """A unit of work with its buffers and its checked nodes numbered, and its offsets counted from their first."""

    def __init__(self, work: Loops | Tuned) -> None:
        self.origins: dict[Buffer, Size] = {}
        self.blamed: dict[str, int] = {}
        self._numbers: dict[Buffer, Hashable] = {}
        self.key = self._of_loops(work) if isinstance(work, Loops) else self._of_tuned(work)

    def _of_loops(self, loops: Loops) -> Hashable:
        places = [expr.load(store.buffer, store.value.dtype, store.offset) for store in loops.stores]
        values = [store.value for store in loops.stores]
        return loops.variables, loops.ordered, *map(self._generic, (*places, *values))

    def _of_tuned(self, work: Tuned) -> Hashable:
        operands, rest = work.operands, tuple[Hashable, ...]()
        self.blamed[next(iter(work.node.origins), "")] = 0  # Its generator may check indices itself.
        if isinstance(work, Planned):
            layer, operands = work.plan.layer, operands[:1] if work.plan.layer.weights else operands
            variants = [(v.method, v.condition, *(self._number(w, 0) for w in v.weights)) for v in work.plan.variants]
            rest = (layer.without_weights(), work.node.operands[1].shape, work.plan.microkernel, *variants)
        else:  # Its generator may pack constants itself.
            rest = tuple(v for v in work.node.operands[1:2] if v.data is not None)
        tensors = (*operands, work.epilogue, work.out.tensor)
        return work.node.op, *work.node.attrs.items(), *rest, *(x and self._of_tensor(x) for x in tensors)

    def _of_tensor(self, tensor: Tensor) -> Hashable:
        return tensor.shape, self._generic(tensor[loop_variables(tensor.shape)])

    def _number(self, buffer: Buffer, offset: Size) -> Hashable:
        if buffer not in self._numbers:
            self._numbers[buffer] = len(self._numbers), buffer.dtype, buffer.shape, buffer.contents is None
            fixed = (term for term in sizes.terms(offset) if all(map(sizes.is_invariant, term[0])))
            self.origins[buffer] = sizes.total(sizes.product(map(sizes.of_atom, atoms)) * n for atoms, n in fixed)
        return self._numbers[buffer]

    def _generic(self, root: Expr) -> Expr:
        def numbered(e: Expr) -> Expr:
            if e.op == "checked" and isinstance(e.label, str):
                return expr.make(e.op, e.dtype, e.args, e.indices, self.blamed.setdefault(e.label, len(self.blamed)))
            if not isinstance(e.label, Buffer):
                return e
            number = self._number(e.label, e.indices[0])
            return expr.load(number, e.dtype, e.indices[0] - self.origins[e.label])

        return expr.rewrite(root, numbered)


class Reuse:
    """For the kernels of one graph, which share its facts."""

    def __init__(self, generate: Callable[[Loops | Tuned], list[Code]]) -> None:
        self._generate = generate
        self._made: dict[Hashable, tuple[_Pattern, list[Code]]] = {}

    def __call__(self, work: Loops | Tuned) -> list[Code]:
        pattern = _Pattern(work)
        if pattern.key not in self._made:
            self._made[pattern.key] = pattern, self._generate(work)
        first, codes = self._made[pattern.key]
        buffers = dict(zip(first.origins, pattern.origins, strict=True))
        shifts = {new: pattern.origins[new] - first.origins[old] for old, new in buffers.items()}
        names = dict(zip(first.blamed, pattern.blamed, strict=True))

        def counterpart(argument: Size | Buffer) -> Size | Buffer:
            if not isinstance(argument, Buffer):
                return argument
            # A buffer that the generator added is a constant, which serves as it is, or a temporary.
            return buffers.setdefault(argument, argument if argument.contents else replace(argument))

        return [
            replace(
                code,
                arguments=tuple(map(counterpart, code.arguments)),
                shifts=shifts,
                blamed=tuple(names[name] for name in code.blamed),
            )
            for code in codes
        ]
