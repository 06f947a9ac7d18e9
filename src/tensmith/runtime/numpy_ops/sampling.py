"""Random numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensmith.graph.dtypes import FLOAT64, Array, DType
from tensmith.runtime.numpy_ops.softmax import softmax
from tensmith.runtime.numpy_ops.table import implements

if TYPE_CHECKING:
    from numpy.random import Generator


def _drawn_as(dtype: DType) -> Any:
    return np.float64 if dtype == FLOAT64 else np.float32


@implements("RandomNormal", "RandomNormalLike")
def random_normal(
    *like: Array, generator: Generator, dtype: DType, shape: Sequence[int] = (), mean: float = 0.0, scale: float = 1.0
) -> Any:
    return generator.standard_normal(like[0].shape if like else shape, _drawn_as(dtype)) * scale + mean


@implements("RandomUniform", "RandomUniformLike")
def random_uniform(
    *like: Array, generator: Generator, dtype: DType, shape: Sequence[int] = (), low: float = 0.0, high: float = 1.0
) -> Any:
    return generator.random(like[0].shape if like else shape, _drawn_as(dtype)) * (high - low) + low


@implements("Bernoulli")
def bernoulli(x: Array, *, generator: Generator, dtype: DType) -> Any:
    return generator.random(x.shape) < x.astype(np.float64)


@implements("Multinomial")
def multinomial(x: Array, *, generator: Generator, dtype: DType, sample_size: int = 1) -> Array:
    totals = np.cumsum(softmax(x), 1)
    draws = (np.searchsorted(row, generator.random(sample_size) * row[-1], "right") for row in totals)
    return np.array(list(draws), dtype).reshape(len(x), sample_size)
