"""Finds the weights that a model uses more than once, under any name, as they are or transposed."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tensmith.frontend.source import Source
from tensmith.frontend.structure import all_initializers, all_nodes
from tensmith.graph.dtypes import Array

# A smaller matrix takes less room than the node that would transpose it.
_FEWEST_ELEMENTS = 1024


class Same(NamedTuple):
    place: int  # Of the first array with these contents.
    transposed: bool


def firsts(arrays: Iterable[Array]) -> Iterator[Same]:
    known: dict[tuple[object, ...], list[tuple[int, Array]]] = {}
    for place, array in enumerate(arrays):
        ends = array.flat[[0, -1]].tobytes() if array.size else b""
        alike = known.setdefault((array.dtype, *sorted(array.shape), ends), [])
        forms = [array, array.T] if array.ndim == 2 else [array]
        found = (Same(n, form is not array) for n, other in alike for form in forms if np.array_equal(form, other))
        if not (same := next(found, None)):
            alike.append((place, array))
        yield same or Same(place, False)


def shared_names(source: Source) -> set[str]:
    """In all of its graphs."""
    readers = Counter(name for node in all_nodes(source.proto.graph.node) for name in set(node.input))
    tensors = all_initializers(source.proto.graph)
    shapes = Counter(tuple(sorted(tensor.dims)) for tensor in tensors)
    tensors = [tensor for tensor in tensors if len(tensor.dims) > 1 and shapes[tuple(sorted(tensor.dims))] > 1]
    twins = ((place, same.place) for place, same in enumerate(firsts(map(source.array, tensors))) if same.place < place)
    return {name for name, count in readers.items() if count > 1} | {tensors[n].name for pair in twins for n in pair}


def store_transposes_once(model: onnx.ModelProto) -> None:
    """Runtimes transpose a constant as they load it. A table is the one to keep, since its rows are read in place."""
    graph = model.graph
    tables = {node.input[0] for node in all_nodes(graph.node) if node.op_type == "Gather"}
    large = [t for t in graph.initializer if len(t.dims) == 2 and t.dims[0] * t.dims[1] >= _FEWEST_ELEMENTS]
    shapes = Counter(tuple(tensor.dims) for tensor in large)
    paired = [t for t in large if shapes[t.dims[1], t.dims[0]] > (t.dims[0] == t.dims[1])]
    paired.sort(key=lambda tensor: tensor.name not in tables)
    found = zip(paired, firsts(map(numpy_helper.to_array, paired)), strict=True)
    sources = {tensor.name: paired[same.place].name for tensor, same in found if same.transposed}
    for place in reversed(range(len(graph.initializer))):
        if (name := graph.initializer[place].name) in sources:
            del graph.initializer[place]
            graph.node.insert(0, helper.make_node("Transpose", [sources[name]], [name], perm=(1, 0)))
