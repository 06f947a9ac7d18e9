"""Before opset 13 these treat their input as a matrix, which onnx.reference misses."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensmith.graph.dtypes import Array
from tensmith.runtime.numpy_ops.table import implements


def _rows(x: Array, axis: int) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])).astype(np.float64)


@implements("LogSoftmax")
def log_softmax(x: Array, *, axis: int = 1) -> Array:
    rows = _rows(x, axis)
    rows -= rows.max(1, keepdims=True, initial=-np.inf)
    rows -= np.log(np.exp(rows).sum(1, keepdims=True))
    return rows.reshape(x.shape)


@implements("Softmax")
def softmax(x: Array, *, axis: int = 1) -> Any:
    return np.exp(log_softmax(x, axis=axis))


@implements("Hardmax")
def hardmax(x: Array, *, axis: int = 1) -> Any:
    rows = _rows(x, axis)
    return (np.arange(rows.shape[1]) == rows.argmax(1, keepdims=True)).reshape(x.shape) if x.size else x
