"""Seeded inputs for a model whose user gave none."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensmith.errors import InputError, quoted
from tensmith.runtime.feeds import check_names, conform, fits, shape_text
from tensmith.runtime.program import Port

Feeds: TypeAlias = Mapping[str, Any]
Shapes: TypeAlias = Mapping[str, Sequence[int]]

# The sizes of dynamic axes that nobody chose.
_IMAGE_SIDE, _VOLUME_SIDE, _CHANNELS, _LENGTH = 224, 32, 3, 128


def shapes_of(feeds: Feeds) -> dict[str, tuple[int, ...]]:
    return {name: value.shape for name, value in feeds.items() if isinstance(value, np.ndarray)}


def given_or_made_up(
    ports: Sequence[Port],
    inputs: Feeds | None,
    shapes: Shapes | None = None,
    batch: int | None = None,
    seed: int | None = None,
) -> dict[str, Any]:
    if inputs is None:
        return make_feeds(ports, shapes, batch, seed)
    if shapes or batch is not None:
        raise InputError("a shape or a batch size is for made-up inputs; give either that or the inputs")
    if not hasattr(inputs, "keys"):
        raise InputError(f"inputs must be a dict from names to arrays, not {quoted(type(inputs).__name__)}")
    feeds = dict(inputs)
    # Peers take only arrays, where Tensmith also takes nested lists, scalars and whatever has __array__.
    for port in (port for port in ports if port.name in feeds and port.dtype is not None):
        feeds[port.name] = np.asarray(feeds[port.name] if hasattr(feeds[port.name], "dtype") else conform(port, feeds))
    return feeds


def make_feeds(
    ports: Sequence[Port], shapes: Shapes | None = None, batch: int | None = None, seed: int | None = None
) -> dict[str, NDArray[Any]]:
    """An array for each input: normal noise, or what the input's name and type call for."""
    if (seed or 0) < 0 or (batch is not None and batch < 1):
        raise InputError("the seed must be at least 0, and the batch size at least 1")
    random = np.random.default_rng(seed or 0)
    chosen = choose_shapes(ports, shapes, batch)
    feeds = {}
    for port in ports:
        if port.dtype is None or port.name not in chosen:
            raise InputError(
                f"cannot make up input {quoted(port.name)}, which is no tensor of known rank; give its value or shape"
            )
        try:
            values = _values(str(port.name).lower(), port.dtype, chosen[port.name], random)
            feeds[port.name] = np.asarray(values, port.dtype, order="C")
        except (MemoryError, ValueError, OverflowError) as error:
            raise InputError(f"input {quoted(port.name)} of shape {chosen[port.name]} is too large to make") from error
    return feeds


def choose_shapes(
    ports: Sequence[Port], shapes: Shapes | None = None, batch: int | None = None
) -> dict[str, tuple[int, ...]]:
    """A shape for each input of known rank: the given one, else one whose named axes agree with the others'."""
    chosen = {name: tuple(shape) for name, shape in (shapes or {}).items()}
    check_names(chosen, ports, "input")
    declared_shapes = {port.name: port.shape for port in ports}
    named: dict[str, int] = {}
    for name, shape in chosen.items():
        declared = declared_shapes[name]
        if min(shape, default=0) < 0 or not (declared is None or fits(shape, declared)):
            expected = shape_text(declared)
            raise InputError(f"input {quoted(name)} cannot have shape {shape}; the model expects {expected}")
        named |= {axis: size for axis, size in zip(declared or (), shape, strict=False) if isinstance(axis, str)}
    # Highest rank first: there an axis's position says most about its meaning.
    for port in sorted(ports, key=lambda port: -len(port.shape or ())):
        if port.name not in chosen and port.shape is not None:
            sizes = []
            for position, axis in enumerate(port.shape):
                size = axis if isinstance(axis, int) else _usual_size(port.shape, position, batch)
                is_shared = isinstance(axis, str) and any(c.isalnum() for c in axis)  # "?" names no one size
                sizes.append(named.setdefault(str(axis), size) if is_shared else size)
            chosen[port.name] = tuple(sizes)
    if batch is not None and not any(shape[:1] == (batch,) for shape in chosen.values()):
        raise InputError(f"cannot use batch {batch}: every input's first axis is fixed, by the model or a given shape")
    return chosen


def _usual_size(shape: Sequence[int | str | None], position: int, batch: int | None) -> int:
    name = str(shape[position]).lower()
    if "past" in name and "+" not in name:
        return 0  # a decoder's first step, the only one where its mask is as long as its tokens
    if "batch" in name or (position == 0 and len(shape) > 1):
        return batch or 1
    if position == 0:
        return batch or _LENGTH
    if len(shape) < 4:
        return _LENGTH
    if "channel" in name or (position == 1 and not isinstance(shape[-1], int)):
        return _CHANNELS
    return _IMAGE_SIDE if len(shape) == 4 else _VOLUME_SIDE


def _values(name: str, dtype: np.dtype[Any], shape: tuple[int, ...], random: np.random.Generator) -> Any:
    if dtype.kind in "OUS":
        return random.choice(["one", "two", "three"], shape)
    if "mask" in name:
        return np.ones(shape)
    if dtype.kind == "b":
        return random.integers(0, 2, shape)
    if "int" not in dtype.name:
        return random.standard_normal(shape, np.float32)
    if "type" in name or "segment" in name:
        return np.zeros(shape)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape)
    if dtype.kind in "iu" and dtype.itemsize == 1:  # pixels or quantized values
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, endpoint=True)
    if "ids" in name or "token" in name:
        return random.integers(0, 100, shape)
    return random.integers(1, 4, shape)  # valid as an index, a size and a divisor
