"""Limits that no real model comes near, and that keep a small file from taking all of a machine. See docs/limits.md."""

import math
from collections.abc import Iterable
from functools import cached_property

from onnx import ModelProto

from tensmith.errors import UnsupportedError
from tensmith.frontend.external_data import all_tensors
from tensmith.graph.nodes import Value

# Functions that call each other can spell an enormous graph in a few lines.
NODE_LIMIT = 1_000_000
CALL_DEPTH_LIMIT = 40
NESTING_LIMIT = 16
RANK_LIMIT = 32
TENSOR_BYTES_LIMIT = 2**40
DENSIFIED_BYTES_LIMIT = 2**34
# A few Concats can double a constant again and again. Real models only cast and rearrange their weights a few times.
FOLDED_BYTES_LIMIT, FOLDED_BYTES_PER_STORED_ELEMENT = 2**28, 64


class Allowance:
    """Checks each value of one reading of a model."""

    def __init__(self, model: ModelProto) -> None:
        self._model, self._folded = model, 0

    @cached_property
    def _limit(self) -> int:
        stored: int = sum(max(math.prod(tensor.dims), 0) for tensor in all_tensors(self._model))
        return FOLDED_BYTES_LIMIT + FOLDED_BYTES_PER_STORED_ELEMENT * stored

    def check(self, values: Iterable[Value | None]) -> None:
        for value in values:
            if value is None or value.type.dtype is None or value.type.shape is None:
                continue
            if value.rank > RANK_LIMIT:
                raise UnsupportedError(f"a tensor has {value.rank} axes, and the limit is {RANK_LIMIT}")
            # An empty tensor's other axes count too, since they make its strides.
            size = value.dtype.itemsize * math.prod(max(n, 1) for n in value.shape if isinstance(n, int))
            if size > TENSOR_BYTES_LIMIT:
                raise UnsupportedError(f"a tensor of shape {value.shape} is over the limit of 1 TiB")
            self._folded += 0 if value.data is None else value.data.nbytes
            if self._folded > FOLDED_BYTES_LIMIT and self._folded > self._limit:
                raise UnsupportedError(
                    f"the constants that the model computes are over its limit of {self._limit >> 20:,} MiB"
                )
