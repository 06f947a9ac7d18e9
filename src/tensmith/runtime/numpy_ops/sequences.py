"""Sequences are lists, and an empty optional is None."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tensmith.graph.dtypes import Array
from tensmith.runtime.numpy_ops.table import implements

T = TypeVar("T")


def position_in(length: int, position: Array | None, slack: int = 0) -> int:
    """A place in a sequence, by default the last. With `slack` 1, the end is a place too."""
    place = length - 1 + slack if position is None else int(position.item())
    if not -length <= place < length + slack:
        raise ValueError(f"position {place} is out of range for a sequence of {length}")
    return place + length if place < 0 else place


@implements("SequenceEmpty", "SequenceConstruct")
def sequence_construct(*tensors: Array, dtype: int = 0) -> list[Array]:
    return list(tensors)


@implements("SequenceAt")
def sequence_at(sequence: list[Array], position: Array) -> Array:
    return sequence[position_in(len(sequence), position)]


@implements("SequenceInsert")
def sequence_insert(sequence: list[T], tensor: T, position: Array | None = None) -> list[T]:
    place = position_in(len(sequence), position, slack=1)
    return [*sequence[:place], tensor, *sequence[place:]]


@implements("SequenceErase")
def sequence_erase(sequence: list[T], position: Array | None = None) -> list[T]:
    place = position_in(len(sequence), position)
    return [*sequence[:place], *sequence[place + 1 :]]


@implements("SequenceLength")
def sequence_length(sequence: list[Array]) -> int:
    return len(sequence)


@implements("ConcatFromSequence")
def concat_from_sequence(sequence: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    return np.stack(sequence, axis) if new_axis else np.concatenate(sequence, axis)


@implements("SplitToSequence")
def split_to_sequence(x: Array, split: Array | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Array]:
    lengths = split_lengths(x.shape[normalize_axis_index(axis, x.ndim)], split)
    parts = np.split(x, np.cumsum(lengths, dtype=int), axis)[:-1]
    return [(part.squeeze(axis) if split is None and not keepdims else part).copy() for part in parts]


def split_lengths(extent: int, split: Array | None) -> list[int]:
    if split is not None and split.ndim:
        if split.sum() != extent or (split < 0).any():
            raise ValueError(f"an axis of size {extent} cannot be split into {split.tolist()}")
        return list(split.tolist())
    chunk = 1 if split is None else int(split)
    if chunk < 1:
        raise ValueError(f"an axis cannot be split into parts of {chunk}")
    return [min(chunk, extent - start) for start in range(0, extent, chunk)]


@implements("Optional")
def optional(x: Any = None, *, type: Any = None) -> Any:
    return x


@implements("OptionalHasElement")
def optional_has_element(x: Any = None) -> bool:
    return x is not None


@implements("OptionalGetElement")
def optional_get_element(x: Any) -> Any:
    if x is None:
        raise ValueError("the optional is empty")
    return x
