"""The notation of rule examples: a Python expression for the outputs of a small graph.

| Name | Meaning |
|---|---|
| `Relu(y)`, `Softmax(y, axis=1)` | any operator; also `+ - * / @ **`, slicing, `.reshape` and `.transpose` |
| `x(2, 3)`, `flags(2)`, `ids(9, 2)` | a new input: of floats, of booleans, of indices into an axis of 9 |
| `w(2, 3)`, `gain(3)`, `ints(1)`, `floats([1])` | a constant: random, random and positive, or as given |
| `a`, `b`, `c`, `d` | random sizes from 2 to 5 |
| `n` | a size that is symbolic when the rule runs |
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tensmith.graph import sizes
from tensmith.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT64, Array, DType
from tensmith.graph.facts import Facts
from tensmith.graph.nodes import Graph, Type, Value, constant
from tensmith.graph.sizes import Size
from tensmith.ops.build import apply, narrow, reshape, transpose
from tensmith.ops.registry import OPERATORS


def _call(op: str, *operands: Any, **attrs: Any) -> Term:
    return Term(apply(op, *(x.value if isinstance(x, Term) else x for x in operands), **attrs))


def _binary(op: str, flipped: bool = False) -> Callable[[Term, Any], Term]:
    return lambda self, other: _call(op, other, self) if flipped else _call(op, self, other)


@dataclass(frozen=True)
class Term:
    value: Value

    __add__, __radd__ = _binary("Add"), _binary("Add", flipped=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", flipped=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", flipped=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", flipped=True)
    __matmul__, __pow__ = _binary("MatMul"), _binary("Pow")

    def __getitem__(self, cuts: slice | tuple[slice, ...]) -> Term:
        value = self.value
        for axis, cut in enumerate(cuts if isinstance(cuts, tuple) else (cuts,)):
            if isinstance(extent := value.shape[axis], int):
                chosen = range(extent)[cut]
                value = narrow(value, axis, chosen.start, len(chosen), chosen.step)
            else:
                start, stop, step = cut.start or 0, extent if cut.stop is None else cut.stop, cut.step or 1
                value = narrow(value, axis, start, sizes.ceildiv(stop - start, step), step)
        return Term(value)

    def reshape(self, *shape: Size) -> Term:
        return Term(reshape(self.value, *shape))

    def transpose(self, *perm: int) -> Term:
        return Term(transpose(self.value, *perm))


def _window(x: Term, pad: int, stride: int, dilation: int = 1) -> dict[str, Any]:
    axes = x.value.rank - 2
    return {"pads": (pad,) * 2 * axes, "strides": (stride,) * axes, "dilations": (dilation,) * axes}


def _conv(op: str, x: Term, w: Term, pad: int = 0, stride: int = 1, dilation: int = 1, **attrs: Any) -> Term:
    return _call(op, x, w, **_window(x, pad, stride, dilation) | attrs)


def _pool(op: str, x: Term, size: int, stride: int, pad: int = 0) -> Term:
    return _call(op, x, kernel_shape=(size,) * (x.value.rank - 2), **_window(x, pad, stride))


_NAMES: dict[str, Any] = {
    "ints": lambda data: Term(constant(data, INT64)),
    "true": Term(constant(True)),
    "mean": lambda x, *axes, keepdims=1: _call("ReduceMean", x, axes=axes, keepdims=keepdims),
    "conv": partial(_conv, "Conv"),
    "deconv": partial(_conv, "ConvTranspose"),
    "maxpool": partial(_pool, "MaxPool"),
    "avgpool": partial(_pool, "AveragePool"),
    "f32": FLOAT32,
    "i64": INT64,
    "inf": math.inf,
    "pi": math.pi,
}


def _both_signs(w: Array) -> Array:
    """Along every axis. Few weights would often be of one sign by chance, which some rules decline."""
    return np.asarray(abs(w) * (-1.0) ** np.indices(w.shape).sum(0)) if np.ndim(w) > 1 else w


@dataclass(frozen=True)
class Instance:
    graph: Graph
    feeds: Mapping[Value, Array]
    symbols: Mapping[str, int]


def instantiate(
    example: str, seed: int, hidden: float = 0, real: DType = FLOAT64, weights: Callable[[Array], Array] | None = None
) -> Instance:
    """`example` is code: it must come from the source of a rule or a test, never from a model.

    The `hidden` share of the inputs' axes is symbolic too. Even seeds may assume things of those, as `compile` does.
    Floats are of the type `real`. `weights` changes those that `w` draws for a layer.
    """
    random = np.random.default_rng(seed)
    symbols = {"n": int(random.integers(1, 5))}
    feeds: dict[Value, Array] = {}

    def hide(size: int) -> Size:
        symbols[name := f"hidden{len(symbols)}"] = size
        return sizes.symbol(name)

    def new_input(draw: Callable[[list[int]], Array], *shape: Size) -> Term:
        array = np.asarray(draw([sizes.evaluate(n, symbols.__getitem__) for n in shape]))
        if hidden:
            shape = tuple(hide(n) if isinstance(n, int) and random.random() < hidden else n for n in shape)
        value = Value(Type(array.dtype, shape), name=f"x{len(feeds)}")
        feeds[value] = array
        return Term(value)

    def drawn(numbers: Array | float) -> Array:
        """The same in both types, so that one instance can be the oracle of the other."""
        return np.asarray(numbers, FLOAT32).astype(real)

    def new_weights(*shape: int) -> Term:
        w = _both_signs(random.normal(0, 1, shape))
        return Term(constant(drawn(weights(w) if weights and len(shape) > 1 else w)))

    names = _NAMES | {op: partial(_call, op) for op in OPERATORS}
    names |= {letter: int(random.integers(2, 6)) for letter in "abcd"} | {"n": sizes.symbol("n")}
    names |= {
        "x": partial(new_input, lambda shape: drawn(random.normal(0, 2, shape))),
        "flags": partial(new_input, lambda shape: np.asarray(random.random(shape) < 0.6, BOOL)),
        "ids": lambda rows, *shape: new_input(lambda shape: random.integers(-rows, rows, shape), *shape),
        "w": new_weights,
        "floats": lambda data: Term(constant(data, real)),
        "f64": real,
        "gain": lambda *shape: Term(constant(drawn(random.uniform(0.5, 2, shape)))),
    }
    with Facts(example=symbols, general=bool(seed % 2)).active() as facts:
        made = eval(example, names)
    outputs = tuple(term.value for term in (made if isinstance(made, tuple) else (made,)))
    return Instance(Graph(tuple(feeds), outputs, facts=replace(facts, closed=True)), feeds, symbols)
