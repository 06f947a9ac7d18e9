"""What all the scopes of one reading of a model share."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np
from onnx import GraphProto, SparseTensorProto

from tensmith.errors import ModelError, UnsupportedError, quoted
from tensmith.frontend.read.limits import DENSIFIED_BYTES_LIMIT, Allowance
from tensmith.frontend.read.validation import functions_of
from tensmith.frontend.source import Source
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import Array
from tensmith.graph.nodes import Value, constant
from tensmith.graph.sizes import Atom, Size


class ImportContext:
    def __init__(self, source: Source, input_sizes: Collection[Atom], contrary: Collection[Size]) -> None:
        self.source, self.functions = source, functions_of(source.proto)
        self.allowance = Allowance(source.proto)
        self.guesses: list[Size] = []  # The conditions that were settled without an example to go by.
        self._input_sizes, self._contrary = frozenset(input_sizes), contrary

    def is_of_inputs(self, size: Size) -> bool:
        """Whether the shapes of the model's inputs alone determine it."""
        return sizes.variables(size) <= self._input_sizes

    def decide(self, condition: Size, usual: bool) -> bool:
        """As `facts.decide`, but against `usual` where that has led to an error in an earlier reading."""
        known = facts.current()
        if known.in_example(condition) is None and not (known.holds(condition) or known.holds(1 - condition)):
            self.guesses.append(condition)
        return facts.decide(condition, usual != (condition in self._contrary))


def initializers(source: Source, graph: GraphProto) -> dict[str, Value]:
    arrays = {tensor.name: source.array(tensor) for tensor in graph.initializer}
    arrays |= {sparse.values.name: densified(source, sparse) for sparse in graph.sparse_initializer}
    return {name: constant(array, name=name) for name, array in arrays.items()}


def densified(source: Source, sparse: SparseTensorProto) -> Array:
    values, indices, shape = source.array(sparse.values), source.array(sparse.indices), tuple(sparse.dims)
    if math.prod(shape) * values.itemsize > DENSIFIED_BYTES_LIMIT:
        raise UnsupportedError(f"the sparse tensor {quoted(sparse.values.name)} is over the limit of 16 GiB when dense")
    try:
        dense = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
        places = np.ravel_multi_index(tuple(indices.T), shape) if indices.ndim == 2 else indices
        if places.shape != values.shape or ((places < 0) | (places >= math.prod(shape))).any():
            raise ValueError
        dense.reshape(-1)[places] = values
    except (ValueError, TypeError, IndexError, MemoryError) as error:
        raise ModelError(
            f"the sparse tensor {quoted(sparse.values.name)} is damaged: its indices do not fit its values and {shape}"
        ) from error
    return dense
