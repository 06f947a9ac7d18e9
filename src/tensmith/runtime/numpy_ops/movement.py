"""Operators that arrange elements of any type: strings, 4- and 8-bit numbers, and tensors of unknown rank."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensmith.graph.arrays import Array
from tensmith.runtime.numpy_ops.sequences import split_lengths
from tensmith.runtime.numpy_ops.table import implements

Numbers = Array | Sequence[int]  # An input, or in an older opset the attribute of that name.


def _listed(numbers: Numbers) -> list[int]:
    return list(np.ravel(numbers).tolist())


@implements("Identity")
def identity(x: Any) -> Any:
    return x


@implements("Shape")
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@implements("Size")
def size_of(x: Array) -> int:
    return x.size


@implements("Reshape")
def reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    wanted = [x.shape[axis] if n == 0 and not allowzero else n for axis, n in enumerate(_listed(shape))]
    if min(wanted, default=0) < -1:
        raise ValueError(f"a size of {min(wanted)} is negative")
    return x.reshape(wanted)


@implements("Flatten")
def flatten(x: Array, *, axis: int = 1) -> Array:
    if abs(axis) > x.ndim:
        raise ValueError(f"axis {axis} is out of range for rank {x.ndim}")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@implements("Squeeze")
def squeeze(x: Array, axes: Numbers = ()) -> Array:
    return x.squeeze(tuple(_listed(axes)) or None)


@implements("Unsqueeze")
def unsqueeze(x: Array, axes: Numbers) -> Array:
    return np.expand_dims(x, _listed(axes))


@implements("Transpose")
def transpose(x: Array, *, perm: Sequence[int] | None = None) -> Array:
    return x.transpose(perm)


@implements("Concat")
def concat(*parts: Array, axis: int) -> Array:
    return np.concatenate(parts, axis)


@implements("Split")
def split_(x: Array, split: Numbers = (), *, axis: int = 0, num_outputs: int) -> tuple[Array, ...]:
    extent = x.shape[axis]
    lengths = split_lengths(extent, np.asarray(split)) if len(split) else [-(-extent // num_outputs)] * num_outputs
    return tuple(np.split(x, np.cumsum(lengths)[:-1], axis))


@implements("Slice")
def slice_(x: Array, starts: Numbers, ends: Numbers, axes: Numbers | None = None, steps: Numbers | None = None) -> Any:
    count, cuts = len(starts), [slice(None)] * x.ndim
    given = range(count) if axes is None else axes, starts, ends, [1] * count if steps is None else steps
    for axis, start, end, step in zip(*map(_listed, given), strict=True):
        # A start before the axis is its first element, even going backward.
        cuts[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(cuts)]


@implements("Expand")
def expand(x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, _listed(shape))).copy()


@implements("Tile")
def tile(x: Array, repeats: Array) -> Array:
    if len(repeats) != x.ndim:
        raise ValueError(f"it has {len(repeats)} repeats for a tensor of rank {x.ndim}")
    return np.tile(x, repeats)


@implements("Gather")
def gather(x: Array, indices: Array, *, axis: int = 0) -> Any:
    return x.take(indices, axis)


@implements("ArrayFeatureExtractor")
def array_feature_extractor(x: Array, indices: Array) -> Any:
    return np.atleast_2d(x).take(indices.ravel(), -1)


implements("Where")(np.where)
implements("Equal")(np.equal)
