"""Computes nodes at compile time: constants with NumPy, and shape arithmetic as symbolic sizes."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from tensmith.graph import expr, sizes
from tensmith.graph.dtypes import BOOL, INT32, INT64, Array
from tensmith.graph.expr import Expr
from tensmith.graph.nodes import Value, constant, size_constant
from tensmith.graph.sizes import Size, Sym
from tensmith.ops.interpret import lowest_index, materialize
from tensmith.ops.registry import Kind, Operator, Update
from tensmith.ops.tensor import Tensor, loop_variables
from tensmith.runtime.memory import release_pages

# A result may outgrow its operands by this many elements. Beyond it, computing at run time saves memory and traffic.
GROWTH_LIMIT = 1 << 16
# Interpreting a reduction holds all of its terms in memory at once.
REDUCTION_LIMIT = 1 << 22
# Shape arithmetic works on lists about as long as a rank, or twice that for pads.
SHAPE_ELEMENTS_LIMIT = 32


def fold(
    operator: Operator, inputs: Sequence[Value | None], attrs: Mapping[str, Any], result: Tensor | Update
) -> Value | None:
    present = [v for v in inputs if v is not None]
    if isinstance(result, Update) or any(v.data is None for v in present):
        return None
    if any(isinstance(extent, Sym) for extent in result.shape):
        return None
    shape = cast(tuple[int, ...], result.shape)
    count = math.prod(shape)
    if count > sum(v.data.size for v in set(present) if v.data is not None) + GROWTH_LIMIT:
        return None
    if count == 0:
        return constant(np.empty(shape, result.dtype))
    if any(v.is_symbolic for v in present) or _mentions_symbols(tuple(attrs.values())):
        return _fold_sizes(result, shape)
    if operator.numpy:
        with np.errstate(all="ignore"):
            array = operator.numpy(*(v and v.data for v in inputs), **attrs)
    elif operator.kind is Kind.REDUCTION and _terms(result[loop_variables(shape)]) > REDUCTION_LIMIT:
        return None
    else:
        array = materialize(result, lambda value: cast(Array, value.data))
    folded = constant(array, result.dtype)
    for value in present:
        release_pages(value.data)
    return folded


def _mentions_symbols(attribute: Any) -> bool:
    return any(map(_mentions_symbols, attribute)) if isinstance(attribute, tuple) else isinstance(attribute, Sym)


def _terms(element: Expr) -> int:
    spans = ([v.args[0] for v in e.variables if v.op == "index"] for e in expr.walk(element))
    return max(cast(int, sizes.product(span)) for span in spans)


class _NotASize(Exception):
    pass


def _truncated(a: Size, b: Size) -> Size:
    positive = sizes.equal(sizes.at_least(a, 0), sizes.at_least(b, 0))
    return sizes.select(positive, a // b, -((-a) // b))


_AS_SIZES: dict[str, Callable[..., Size]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": _truncated,
    "rem": lambda a, b: a - _truncated(a, b) * b,
    "neg": lambda a: -a,
    "abs": lambda a: sizes.maximum(a, -a),
    "max": sizes.maximum,
    "min": sizes.minimum,
    "lt": sizes.less,
    "le": lambda a, b: sizes.at_least(b, a),
    "eq": sizes.equal,
    "where": sizes.select,
}
_AS_CONDITIONS: dict[str, Callable[..., Size]] = {
    "and": sizes.all_of,
    "or": sizes.any_of,
    "xor": lambda a, b: 1 - a if b == 1 else 1 - sizes.equal(a, b),
}


def _fold_sizes(tensor: Tensor, shape: tuple[int, ...]) -> Value | None:
    if math.prod(shape) > SHAPE_ELEMENTS_LIMIT:
        return None
    try:
        return size_constant([_as_size(tensor[position]) for position in np.ndindex(*shape)], shape, tensor.dtype)
    except _NotASize:
        return None


def _resolved(size: Size) -> Size:
    return sizes.rewrite(size, lambda atom: _as_size(atom.label) if atom.op == "data" else None)


def _as_size(e: Expr) -> Size:
    # Narrower types would wrap round, which sizes do not. No dimension of a real tensor overflows int32.
    if e.dtype not in (INT64, INT32, BOOL):
        raise _NotASize
    indices = tuple(map(_resolved, e.indices))
    match e.op:
        case "const":
            return int(e.value)
        case "size":
            return indices[0]
        case "cast":
            return 1 - sizes.equal(_as_size(e.args[0]), 0) if e.dtype == BOOL else _as_size(e.args[0])
        case "load" if all(isinstance(i, int) for i in indices):
            return int(e.label.data[indices])
        case "when" if isinstance(indices[0], int):
            return _as_size(e.args[0 if indices[0] else 1])
        case "checked":
            given, extent = _as_size(e.args[0]), indices[0]
            if isinstance(given, int) and isinstance(extent, int) and lowest_index(e, extent) <= given < extent:
                return given % extent
        case "reduce":
            atoms = [atom for v in e.indices if (atom := sizes.as_atom(v))]
            extents = [atom.args[0] for atom in atoms]
            if all(isinstance(n, int) and 0 < n <= SHAPE_ELEMENTS_LIMIT for n in extents):
                places = (dict(zip(atoms, p, strict=True)) for p in np.ndindex(*cast(list[int], extents)))
                first, *rest = (_as_size(expr.substitute(e.args[0], place)) for place in places)
                for term in rest:
                    first = _AS_SIZES[e.label](first, term)
                return first
        case op if function := _AS_SIZES.get(op) or (_AS_CONDITIONS.get(op) if e.dtype == BOOL else None):
            return function(*map(_as_size, e.args))
    raise _NotASize
