"""Scalar expressions: what one element of a tensor is. Operators are written in them; back ends turn them into code."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from tensmith.graph import sizes
from tensmith.graph.dtypes import BOOL, FLOAT32, HALVES, INT64, DType, highest, lowest
from tensmith.graph.sizes import Atom, Shape, Size, Sym

Operand: TypeAlias = "Expr | float"

_interned: WeakValueDictionary[Any, Expr] = WeakValueDictionary()


def _operator(op: str, swapped: bool = False) -> Callable[[Expr, Operand], Expr]:
    def method(self: Expr, other: Operand) -> Expr:
        return call(op, other, self) if swapped else call(op, self, other)

    return method


class Expr:
    """Interned, so equal expressions are one object and are computed once.

    | op | args | indices | label |
    |---|---|---|---|
    | const | | | the value's bytes |
    | size | | the size | |
    | load | | position or offset | what is read |
    | when | then, otherwise | the condition | |
    | checked | an index | the extent, then 0 if it may not be negative | the node to blame |
    | reduce | the body | the variables | add, mul, max or min |
    | any other | its operands | | |
    """

    __array_priority__ = 1

    def __init__(self, op: str, dtype: DType, args: tuple[Expr, ...], indices: Shape, label: Any) -> None:
        self.op, self.dtype, self.args, self.indices, self.label = op, dtype, args, indices, label
        own = frozenset[Atom]().union(*map(sizes.variables, indices))
        inner = frozenset[Atom]().union(*(a.variables for a in args))
        self.variables: frozenset[Atom] = inner - own if op == "reduce" else inner | own

    @cached_property
    def value(self) -> Any:
        """A constant's value, as a NumPy scalar."""
        return np.frombuffer(self.label, self.dtype)[0]

    def to(self, dtype: DType) -> Expr:
        """Converts as ONNX's Cast does."""
        if self.dtype == dtype:
            return self
        if self.op == "const":
            return const(self.value, dtype)
        if FLOAT32 not in (self.dtype, dtype) and (self.dtype in HALVES or dtype in HALVES):
            return self.to(FLOAT32).to(dtype)
        return make("cast", dtype, (self,))

    def widened(self) -> Expr:
        """In the type in which arithmetic on it is done."""
        return self.to(FLOAT32) if self.dtype in HALVES else self

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    # Integers round toward zero, and give 0 when divided by zero.
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    equals = _operator("eq")

    def __neg__(self) -> Expr:
        return call("neg", self)

    def __abs__(self) -> Expr:
        return call("abs", self)

    def __invert__(self) -> Expr:
        return self ^ const(-1, self.dtype)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value; use where()")

    def __repr__(self) -> str:
        parts = [self.value] if self.op == "const" else [*self.args, *self.indices]
        return f"{self.op}({', '.join(map(str, parts))})"


def make(op: str, dtype: DType, args: tuple[Expr, ...] = (), indices: Shape = (), label: Any = None) -> Expr:
    key = (op, dtype, args, indices, label)
    found = _interned.get(key)
    return _interned.setdefault(key, Expr(*key)) if found is None else found


def const(value: Any, dtype: DType) -> Expr:
    with np.errstate(all="ignore"):
        return make("const", dtype, label=np.asarray(value).astype(dtype).tobytes())


def of_size(size: Size, dtype: DType = INT64) -> Expr:
    return make("size", INT64, indices=(size,)).to(dtype) if isinstance(size, Sym) else const(size, dtype)


def load(source: Any, dtype: DType, *indices: Size) -> Expr:
    return make("load", dtype, indices=indices, label=source)


def _typed(operands: tuple[Operand, ...]) -> tuple[Expr, ...]:
    dtype = next(x.dtype for x in operands if isinstance(x, Expr))
    typed = tuple(x if isinstance(x, Expr) else const(x, dtype) for x in operands)
    assert all(x.dtype == dtype for x in typed), [x.dtype for x in typed]
    return typed


def call(op: str, *operands: Operand) -> Expr:
    """A primitive of `tensmith.ops.interpret.PRIMITIVES`, on operands of one type."""
    args = _typed(operands)
    return make(op, BOOL if op in ("lt", "le", "eq") else args[0].dtype, args)


def bitcast(x: Expr, dtype: DType) -> Expr:
    return make("bitcast", dtype, (x,))


def maximum(a: Operand, b: Operand) -> Expr:
    """NaN if either is."""
    return call("max", a, b)


def minimum(a: Operand, b: Operand) -> Expr:
    return call("min", a, b)


def fma(a: Operand, b: Operand, c: Operand) -> Expr:
    """a * b + c, rounded once where the processor can."""
    return call("fma", a, b, c)


def exp(x: Expr) -> Expr:
    return call("exp", x)


def sqrt(x: Expr) -> Expr:
    return call("sqrt", x)


def is_nan(x: Expr) -> Expr:
    return ~x.equals(x)


def where(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    """Computes both sides and keeps one."""
    a, b = _typed((then, otherwise))
    if condition.op == "const":
        return a if condition.value else b
    return make("where", a.dtype, (condition, a, b))


def when(condition: Size, then: Operand, otherwise: Operand) -> Expr:
    """Chooses by position. The side that is not chosen reads no memory, so it may index out of range."""
    a, b = _typed((then, otherwise))
    if isinstance(condition, int) or a is b:
        return b if condition == 0 else a
    return make("when", a.dtype, (a, b), (condition,))


def checked_index(value: Expr, extent: Size, node: str) -> Size:
    """An index from tensor data. A negative one counts from the end; one out of range raises and names `node`."""
    if value.op == "const" and isinstance(extent, int) and -extent <= int(value.value) < extent:
        return int(value.value) % extent
    return sizes.data_index(make("checked", INT64, (value.to(INT64),), (extent,), node), extent)


def clamped_index(value: Expr, extent: Size) -> Size:
    """An index from a computed integer, moved to the nearest position in range."""
    return sizes.data_index(maximum(minimum(value.to(INT64), of_size(extent - 1)), 0), extent)


def neutral(kind: str, dtype: DType) -> Expr:
    """What a reduction of nothing gives."""
    return const({"add": 0, "mul": 1, "max": lowest(dtype), "min": highest(dtype)}[kind], dtype)


def reduce(kind: str, extents: Shape, body: Callable[..., Expr]) -> Expr:
    """Combines `body(*position)` over all positions, by "add", "mul", "max" or "min"."""
    # Naming variables by how deeply reductions nest below makes equal reductions one object, without capture.
    marker = f"bound{id(body)}"
    provisional = [sizes.index(f"{marker}.{axis}", extent) for axis, extent in enumerate(extents)]
    inner = body(*provisional)
    depth = max((int(str(e.indices[0]).split(".")[0][1:]) + 1 for e in walk(inner) if e.op == "reduce"), default=0)
    renamed = {
        atom: sizes.index(f"r{depth}.{axis}", extents[axis])
        for axis, variable in enumerate(provisional)
        if (atom := sizes.as_atom(variable))
    }
    if not renamed:
        return inner
    return make("reduce", inner.dtype, (substitute(inner, renamed),), tuple(renamed.values()), kind)


def walk(*roots: Expr) -> Iterator[Expr]:
    """Every expression under the roots, once, also those that compute indices."""
    seen, stack = set(roots), list(dict.fromkeys(roots))
    while stack:
        expr = stack.pop()
        yield expr
        computed = [v.label for i in expr.indices for v in sizes.variables(i) if v.op == "data"]
        for child in (*expr.args, *computed):
            if child not in seen:
                seen.add(child)
                stack.append(child)


def rewrite(root: Expr, on_expr: Callable[[Expr], Expr], values: Mapping[Atom, Size] | None = None) -> Expr:
    """Rebuilds `root` from the leaves up, through `on_expr`, and with `values` for atoms."""
    done: dict[Expr, Expr] = {}
    atoms: dict[Atom, Size] = {}

    def replace(atom: Atom) -> Size | None:
        if atom.op == "data":
            return sizes.data_index(visit(atom.label), sizes.rewrite(atom.args[0], replace, atoms))
        return values.get(atom) if values else None

    def visit(expr: Expr) -> Expr:
        if expr not in done:
            args = tuple(map(visit, expr.args))
            indices = tuple(sizes.recombine(sizes.rewrite(i, replace, atoms)) for i in expr.indices)
            if expr.op == "when":
                new = when(indices[0], *args)
            elif expr.op == "size":
                new = of_size(indices[0])
            else:
                new = make(expr.op, expr.dtype, args, indices, expr.label)
            done[expr] = on_expr(new)
        return done[expr]

    return visit(root)


def substitute(root: Expr, values: Mapping[Atom, Size]) -> Expr:
    return root if root.variables.isdisjoint(values) else rewrite(root, lambda expr: expr, values)


def replaced(root: Expr, old: Expr, new: Expr) -> Expr:
    return rewrite(root, lambda expr: new if expr is old else expr)
