"""Patterns over nodes, written as Python expressions.

| Pattern | Matches |
|---|---|
| `Mul(x, y)` | a Mul, and binds its operands. Those of a commutative operator match in either order |
| `(Add | Sub)(x, x)` | either operator; a name that comes twice is one value |
| `Slice(y := Conv(...))` | binds an inner result; `...` stands for any further operands and `_` for one |
| `Elementwise(...)` | any operator of that `Kind` |
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from tensmith.graph.nodes import Value
from tensmith.ops.registry import OPERATORS

Bindings = dict[str, Value]

COMMUTATIVE = frozenset(["Add", "Mul", "And", "Or", "Equal"])


@cache
def labels(op: str | None) -> tuple[str, ...]:
    """The words by which a pattern can name an operator."""
    return (op, OPERATORS[op].kind.name.title()) if op in OPERATORS else ()


@dataclass(frozen=True)
class Pattern:
    name: str = "_"
    ops: frozenset[str] = frozenset()  # Empty for a leaf, which matches any value.
    operands: tuple[Pattern, ...] = ()
    open_ended: bool = False

    def matches(self, value: Value | None, bound: Bindings) -> list[Bindings]:
        if value is None or bound.get(self.name, value) is not value:
            return []
        node = value.node
        if self.ops and (node is None or self.ops.isdisjoint(labels(node.op))):
            return []
        if self.name != "_":
            bound = {**bound, self.name: value}
        if not self.ops or node is None:
            return [bound]
        found = self._operands_match(node.inputs, bound)
        if node.op in COMMUTATIVE and self.operands and node.inputs[0] is not node.inputs[1]:
            found += self._operands_match(node.inputs[::-1], bound)
        return found

    def _operands_match(self, inputs: Sequence[Value | None], bound: Bindings) -> list[Bindings]:
        unnamed = len(inputs) - len(self.operands)
        found = [bound] if unnamed == 0 or (unnamed > 0 and self.open_ended) else []
        for pattern, value in zip(self.operands, inputs, strict=False):
            found = found and [more for each in found for more in pattern.matches(value, each)]
        return found


def parse(text: str) -> Pattern:
    return _read(ast.parse(text, mode="eval").body)


def _read(tree: ast.expr) -> Pattern:
    match tree:
        case ast.Name(name):
            return Pattern(name)
        case ast.NamedExpr(ast.Name(name), inner):
            return replace(_read(inner), name=name)
        case ast.Call(head, arguments):
            ops = frozenset(part.id for part in ast.walk(head) if isinstance(part, ast.Name))
            listed = [argument for argument in arguments if not isinstance(argument, ast.Constant)]
            return Pattern("_", ops, tuple(map(_read, listed)), len(listed) < len(arguments))
    raise ValueError(f"{ast.unparse(tree)} is not a pattern")
