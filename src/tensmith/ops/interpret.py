"""Evaluates expressions, and so every operator, with NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensmith.errors import ModelError
from tensmith.graph import expr, sizes
from tensmith.graph.dtypes import FLOATS, Array
from tensmith.graph.expr import Expr
from tensmith.graph.nodes import Value
from tensmith.graph.sizes import Atom, Size
from tensmith.ops.tensor import Tensor, loop_variables


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype in FLOATS else (a - np.fmod(a, b)) // b


def _integer_power(a: Array, b: Array) -> Any:
    return np.where(b < 0, np.where(abs(a) == 1, a ** (b & 1), 0), a ** np.maximum(b, 0))


PRIMITIVES: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,  # Takes the sign of the dividend.
    "fma": lambda a, b, c: a * b + c,
    "neg": np.negative,
    "abs": np.abs,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "where": np.where,
    "cast": lambda a: a,
    "round": np.rint,  # Halves go to the even neighbour.
    "pow": lambda a, b: np.power(a, b) if a.dtype in FLOATS else _integer_power(a, b),
    "erf": np.vectorize(math.erf, otypes=[float]),
    **{name: getattr(np, name) for name in ("floor", "ceil", "sqrt", "exp", "expm1", "log", "log1p")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
}

_ON_SIZES: dict[str, Callable[..., Any]] = {
    "div": np.floor_divide,
    "mod": np.mod,
    "min": np.minimum,
    "max": np.maximum,
    "select": np.where,
    "nonnegative": lambda a: a >= 0,
    "zero": lambda a: a == 0,
}


def lowest_index(checked: Expr, extent: int) -> int:
    """A check with a 0 after its extent takes no negative index. In any other, those count from the end."""
    return -extent if len(checked.indices) == 1 else 0


class _Grid:
    """Evaluates at all positions at once. Each loop variable is an array along an axis of its own."""

    def __init__(self, read: Callable[[Value], Array], loops: Mapping[Atom, Array], active: Any = True) -> None:
        self.read, self.loops, self.active = read, loops, active
        self.done: dict[Expr | Atom, Array] = dict(loops.items())

    def size(self, size: Size) -> Array:
        return np.asarray(sum(math.prod(map(self.atom, m), start=np.asarray(c)) for m, c in sizes.terms(size)))

    def atom(self, atom: Atom) -> Array:
        if atom not in self.done:
            found = self.value(atom.label) if atom.op == "data" else _ON_SIZES[atom.op](*map(self.size, atom.args))
            self.done[atom] = np.asarray(found, np.int64)
        return self.done[atom]

    def value(self, e: Expr) -> Array:
        if e not in self.done:
            self.done[e] = np.asarray(self.compute(e)).astype(e.dtype, copy=False)
        return self.done[e]

    def compute(self, e: Expr) -> Any:
        match e.op:
            case "const":
                return e.value
            case "size":
                return self.size(e.indices[0])
            case "bitcast":
                return self.value(e.args[0]).view(e.dtype)
            case "load":
                source = self.read(e.label)
                # Only a side that `when` discards is ever out of range.
                position = (np.clip(self.size(i), 0, n - 1) for i, n in zip(e.indices, source.shape, strict=True))
                return source[tuple(position)] if source.size else 0
            case "when":
                chosen = self.size(e.indices[0]) != 0
                sides = (_Grid(self.read, self.loops, self.active & mask) for mask in (chosen, ~chosen))
                return np.where(chosen, *(side.value(arg) for side, arg in zip(sides, e.args, strict=True)))
            case "checked":
                given, extent = self.value(e.args[0]), int(self.size(e.indices[0]))
                lowest = lowest_index(e, extent)
                given, bad = np.broadcast_arrays(given, ((given < lowest) | (given >= extent)) & self.active)
                if bad.any():
                    raise ModelError(f"index {given[bad].flat[0]} is out of range for an axis of size {extent}")
                return np.where(given < 0, given + extent, given)
            case "reduce":
                return self.reduction(e)
        return PRIMITIVES[e.op](*map(self.value, e.args))

    def reduction(self, e: Expr) -> Any:
        inner, extents = self.extended(e.indices)
        body = inner.value(e.args[0])
        body = np.broadcast_to(body, np.broadcast_shapes(body.shape, extents + (1,) * self.depth))
        start = expr.neutral(e.label, e.dtype).value
        return PRIMITIVES[e.label].reduce(body, tuple(range(len(extents))), initial=start)  # type: ignore[attr-defined]

    @property
    def depth(self) -> int:
        return max((grid.ndim for grid in self.loops.values()), default=0)

    def extended(self, variables: tuple[Size, ...]) -> tuple[_Grid, tuple[int, ...]]:
        """With more loop variables, on new leading axes."""
        atoms = [atom for v in variables if (atom := sizes.as_atom(v))]
        extents = tuple(int(self.size(atom.args[0])) for atom in atoms)
        grids = (g.reshape(g.shape + (1,) * self.depth) for g in np.indices(extents, sparse=True))
        return _Grid(self.read, {**self.loops, **dict(zip(atoms, grids, strict=True))}, self.active), extents


def materialize(tensor: Tensor, read: Callable[[Value], Array]) -> Array:
    """All elements of a tensor of static shape."""
    position = loop_variables(tensor.shape)
    grid, extents = _Grid(read, {}).extended(position)
    with np.errstate(all="ignore"):
        elements = np.broadcast_to(grid.value(tensor[position]), extents)
    return np.array(elements.reshape(tensor.shape), order="C")  # type: ignore[arg-type]
