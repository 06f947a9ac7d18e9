"""Symbolic sizes as the ONNX nodes that compute them. Each size is computed once, as an int64 tensor of one element."""

from __future__ import annotations

from functools import partial, reduce
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np

from tensmith.errors import UnsupportedError
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32, INT64
from tensmith.graph.nodes import Value
from tensmith.graph.sizes import Atom, Shape, Size

if TYPE_CHECKING:
    from tensmith.frontend.write.builder import Writer


class UnwritableError(UnsupportedError):
    """The opset has no way to say this."""


class SizeTensors:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._places: dict[Size, tuple[Value, int]] = {}  # A tensor and an axis that have each size.
        self._vectors: dict[Shape, str] = {}
        self._shapes: dict[Value, str] = {}
        for definition in writer.graph.definitions:
            self.learn(definition.value, every=True)

    def learn(self, value: Value, every: bool = False) -> None:
        """Notes the sizes that are quicker to read from this tensor than to compute."""
        for axis, size in enumerate(value.shape):
            if isinstance(size, sizes.Sym) and (every or sizes.complexity(size)):
                self._places.setdefault(size, (value, axis))

    def tensor(self, value: Value) -> str:
        """A value that is shape arithmetic."""
        assert value.data is not None
        name = self.vector(tuple(value.data.ravel().tolist()))
        name = name if value.rank == 1 else self._writer.emit("Reshape", name, shape=value.shape)
        return name if value.dtype == INT64 else self._writer.emit("Cast", name, to=value.dtype)

    def scalar(self, size: Size) -> str:
        if isinstance(size, int):
            return self._writer.constant(np.array(size, INT64))
        return self._writer.emit("Squeeze", self._one(size), axes=(0,))

    def vector(self, elements: Shape) -> str:
        if elements not in self._vectors:
            self._vectors[elements] = self._new_vector(elements)
        return self._vectors[elements]

    def _one(self, size: Size) -> str:
        return self.vector((size,))

    def _new_vector(self, elements: Shape) -> str:
        emit = self._writer.emit
        if all(isinstance(size, int) for size in elements):
            return self._writer.constant(np.array(elements, INT64))
        owners = (self._places[size][0] for size in elements if size in self._places)
        if whole := next((value for value in owners if value.shape == elements), None):
            return self._shape_of(whole)
        runs = [tuple(run) for _, run in groupby(elements, self._run_key)]
        if len(runs) > 1:
            return emit("Concat", *map(self.vector, runs), axis=0)
        if elements[0] in self._places:
            axes = tuple(self._places[size][1] for size in elements)
            return emit("Gather", self._shape_of(self._places[elements[0]][0]), self.vector(axes))
        if len(elements) > 1:
            return emit("Concat", *map(self._one, elements), axis=0)
        return self._polynomial(elements[0])

    def _run_key(self, size: Size) -> object:
        """Neighbours with one key come from one node: a constant, or a Gather from one shape."""
        return int if isinstance(size, int) else self._places[size][0] if size in self._places else None

    def _shape_of(self, value: Value) -> str:
        if value not in self._shapes:
            self._shapes[value] = self._writer.emit("Shape", value)
        return self._shapes[value]

    def _polynomial(self, size: Size) -> str:
        (monomial, scale), *others = sizes.terms(size)
        if others:
            parts = [sizes.product(map(sizes.of_atom, m)) * c for m, c in sizes.terms(size)]
            return reduce(partial(self._writer.emit, "Add"), map(self._one, parts))
        factors = [*map(sizes.of_atom, monomial), *[scale] * (scale != 1)]
        if len(factors) > 1:
            return reduce(partial(self._writer.emit, "Mul"), map(self._one, factors))
        return self._atom(monomial[0])

    def _atom(self, atom: Atom) -> str:
        emit, one = self._writer.emit, self._one
        match atom.op, atom.args:
            case "div", (a, b):
                return self._floor_division(a, b)
            case "mod", (a, b):
                return emit("Sub", one(a), emit("Mul", self._floor_division(a, b), one(b)))
            case "min" | "max", (a, b) if self._writer.opset >= 12:
                return emit(atom.op.title(), one(a), one(b))
            case "min" | "max", (a, b):
                return emit("Where", emit("Less" if atom.op == "min" else "Greater", one(a), one(b)), one(a), one(b))
            case "select", (condition, a, b):
                return emit("Where", self._truth(condition), one(a), one(b))
            case "zero" | "nonnegative", _:
                return emit("Cast", self._truth(sizes.of_atom(atom)), to=INT64)
            case "scaled", (a, int(numerator), int(denominator)):
                factor = self._writer.constant(np.array(numerator / denominator, FLOAT32))
                return emit("Cast", emit("Mul", emit("Cast", one(a), to=FLOAT32), factor), to=INT64)
        raise UnwritableError(f"nothing in the graph gives the size {atom}")

    def _truth(self, condition: Size) -> str:
        atom = sizes.as_atom(condition)
        if atom and atom.op == "zero":
            return self._writer.emit("Equal", self._one(atom.args[0]), self._one(0))
        if atom and atom.op == "nonnegative":
            return self._writer.emit("Greater", self._one(atom.args[0]), self._one(-1))
        return self._writer.emit("Greater", self._one(condition), self._one(0))

    def _floor_division(self, a: Size, b: Size) -> str:
        """ONNX rounds towards zero, and traps where a size's division by zero gives 0."""
        emit, one = self._writer.emit, self._one
        (low, _), (least, most) = sizes.bounds(a), sizes.bounds(b)
        if least <= 0 <= most:
            a, b = a * (1 - sizes.equal(b, 0)), b + sizes.equal(b, 0)
        if low >= 0 and least >= 0:
            return emit("Div", one(a), one(b))
        if isinstance(b, int) and b > 0 and low > -sizes.LARGEST_DIMENSION:
            lift = -int(low // b)
            return emit("Sub", emit("Div", one(a + lift * b), one(b)), one(lift))
        return emit("Div", emit("Sub", one(a), emit("Mod", one(a), one(b))), one(b))
