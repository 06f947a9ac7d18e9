"""Einsum, as transposes, sums and matrix products."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tensmith.errors import ModelError, quoted
from tensmith.graph import facts, sizes
from tensmith.graph.nodes import Value
from tensmith.graph.sizes import Size
from tensmith.ops.build import apply, narrow, reshape, transpose
from tensmith.ops.registry import alias
from tensmith.ops.tensor import broadcast_size

Labels = tuple[str, ...]

_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"


@dataclass(frozen=True)
class _Operand:
    value: Value
    labels: Labels

    def extents(self, labels: Sequence[str]) -> list[Size]:
        """1 for a label that it lacks."""
        return [self.value.shape[self.labels.index(a)] if a in self.labels else 1 for a in labels]

    def ordered(self, labels: Sequence[str]) -> Value:
        return transpose(self.value, *(self.labels.index(a) for a in labels if a in self.labels))

    def summed_to(self, needed: Collection[str]) -> _Operand:
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in needed)
        value = apply("ReduceSum", self.value, axes=axes, keepdims=0) if axes else self.value
        return _Operand(value, tuple(label for label in self.labels if label in needed))

    def diagonal(self) -> _Operand:
        """With one axis for each repeated label."""
        repeated = next((label for label in self.labels if self.labels.count(label) > 1), None)
        if repeated is None:
            return self
        pair = [axis for axis, label in enumerate(self.labels) if label == repeated][:2]
        others = [axis for axis in range(self.value.rank) if axis not in pair]
        moved = transpose(self.value, *others, *pair)
        n = facts.same(moved.shape[-2], moved.shape[-1], f"the sizes labelled {repeated}")
        picked = narrow(reshape(moved, *moved.shape[:-2], n * n), -1, 0, n, n + 1)
        return _Operand(picked, (*(self.labels[axis] for axis in others), repeated)).diagonal()


def _labels(term: str, hidden: int) -> Labels:
    """The axes behind an ellipsis are numbered from its end, because they broadcast."""
    before, _, after = term.partition("...")
    return (*before, *(f".{n}" for n in range(hidden, 0, -1)), *after)


def _parse(equation: str, operands: Sequence[Value]) -> tuple[list[Labels], Labels]:
    text = "".join(equation.split())
    left, arrow, right = text.partition("->")
    terms = left.split(",")
    if not re.fullmatch(f"{_TERM}(?:,{_TERM})*(?:->{_TERM})?", text) or len(terms) != len(operands):
        raise ModelError(f"{quoted(equation)} is not an equation for {len(operands)} inputs")
    hidden = [x.rank - len(term.replace("...", "")) for term, x in zip(terms, operands, strict=True)]
    if any(n < 0 or (n and "..." not in term) for term, n in zip(terms, hidden, strict=True)):
        raise ModelError(f"{quoted(equation)} does not match the ranks of its inputs")
    if not arrow:
        right = "..." + "".join(sorted(a for a in left if a.isalpha() and left.count(a) == 1))
    if any(a.isalpha() and (a not in left or right.count(a) > 1) for a in right):
        raise ModelError(f"the result of {quoted(equation)} has a label that is repeated or unknown")
    return list(map(_labels, terms, hidden)), _labels(right, max(hidden) if "..." in right else 0)


def _contract(a: _Operand, b: _Operand, needed: Collection[str]) -> _Operand:
    a, b = a.summed_to({*needed, *b.labels}), b.summed_to({*needed, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows, columns = ([label for label in x.labels if label not in y.labels] for x, y in ((a, b), (b, a)))
    labels = (*batch, *rows, *columns)
    if not inner:
        return _Operand(apply("Mul", *(reshape(x.ordered(labels), *x.extents(labels)) for x in (a, b))), labels)
    depth = dict(zip(inner, map(broadcast_size, a.extents(inner), b.extents(inner)), strict=True))

    def matrices(x: _Operand, first: list[str], second: list[str]) -> Value:
        order = (*batch, *first, *second)
        value, shape = x.ordered(order), tuple(depth.get(label, x.extents([label])[0]) for label in order)
        full = value if value.shape == shape else apply("Expand", value, shape=shape)
        cut = len(batch) + len(first)
        return reshape(full, *shape[: len(batch)], sizes.product(shape[len(batch) : cut]), sizes.product(shape[cut:]))

    product = apply("MatMul", matrices(a, rows, inner), matrices(b, inner, columns))
    return _Operand(reshape(product, *product.shape[:-2], *a.extents(rows), *b.extents(columns)), labels)


@alias("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    """Multiplies from left to right, and sums over each label as soon as nothing later needs it."""
    terms, wanted = _parse(equation, operands)
    result, *rest = (_Operand(*pair).diagonal() for pair in zip(operands, terms, strict=True))
    for place, operand in enumerate(rest):
        result = _contract(result, operand, {*wanted, *(a for later in rest[place + 1 :] for a in later.labels)})
    return result.summed_to(wanted).ordered(wanted)
