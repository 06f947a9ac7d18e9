"""Constants as rules see them. New weights are only described, and computed if they end up in the result."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensmith.graph import sizes
from tensmith.graph.dtypes import Array
from tensmith.graph.nodes import Node, Type, Value, constant
from tensmith.graph.sizes import Shape
from tensmith.runtime.memory import release_pages

DEFERRED = "Deferred"
# Up to this many elements, computing at once is quicker than keeping a node.
_EAGER_ELEMENTS = 1 << 13


def derived(shape: Shape, compute: Callable[..., Array], *sources: Value, multiplies: bool = False) -> Value:
    """The constant that `compute` makes of the arrays of others, in the type of the first.

    It moves or adds their elements, or else `multiplies` those of the first by the others'.
    """
    node = Node(DEFERRED, sources, {"compute": compute, "multiplies": multiplies}, [Type(sources[0].dtype, shape)])
    small = sizes.bounds(sizes.product(shape))[1] <= _EAGER_ELEMENTS
    ready = all(source.array is not None and source.array.size <= _EAGER_ELEMENTS for source in sources)
    return computed(node, *sources) if small and ready else node.outputs[0]


def computed(node: Node, *sources: Value) -> Value:
    (result,) = node.outputs
    with np.errstate(all="ignore"):
        array = node.attrs["compute"](*(source.array for source in sources))
    for source in sources:
        release_pages(source.array)
    return constant(np.reshape(array, result.shape), result.dtype)


def is_constant(value: Value) -> bool:
    node = value.node
    if node is None:
        return value.array is not None
    if node.op in ("Reshape", "Transpose", "Slice"):
        static = all(isinstance(n, int) for numbers in node.attrs.values() for n in numbers)
        return static and is_constant(node.operands[0])
    return node.op == DEFERRED


def fixed_shape(value: Value) -> tuple[int, ...]:
    """That of a constant, in which no size is symbolic."""
    shape = tuple(n for n in value.shape if isinstance(n, int))
    assert len(shape) == value.rank, value.shape
    return shape


def count_of(value: Value) -> int:
    """Of a constant's elements."""
    return math.prod(fixed_shape(value))


def uniform(value: Value | None) -> Any:
    """The number that fills a constant, as a Python number, or None."""
    while value is not None and value.node and value.op in ("Expand", "Reshape"):
        value = value.node.operands[0]
    array = None if value is None else value.array
    if array is None or not array.size:
        return None
    first = array.flat[0]
    return array.item(0) if array.size == 1 or (first == array.flat[-1] and (array == first).all()) else None


def scalar(value: Value) -> Any:
    """The one element of a constant, or None."""
    return value.array.item() if value.array is not None and value.array.size == 1 else None


def filled(number: float, like: Value, *shape: int) -> Value:
    return constant(np.full(shape, number, like.dtype))
