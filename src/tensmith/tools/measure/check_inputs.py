"""The inputs on which a new model is compared with the old: the first set, and that set at other sizes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensmith.frontend.write.round_trip import shared_axis_names
from tensmith.graph.facts import Facts
from tensmith.runtime.program import Port, axis_symbol
from tensmith.tools.measure.feeds import Feeds, Shapes, shapes_of

# Convolutional networks halve an image about five times, and often need that to come out even.
_IMAGE_STEP = 32

Resize = Callable[[int, int, int], int]  # From a size, its axis and the tensor's rank to a new size.


def _other_batch(size: int, axis: int, rank: int) -> int:
    return size if axis else 2 if size != 2 else 3


def _other_extent(size: int, axis: int, rank: int) -> int:
    if axis == 0 or size == 0 or (rank > 3 and axis == 1):
        return size
    if rank > 3 and size % _IMAGE_STEP == 0:
        return _IMAGE_STEP * (2 + axis % 2)
    return min(size + 3, 11) + 2 * (axis - 1)


def _other_everything(size: int, axis: int, rank: int) -> int:
    return (3 if size != 3 else 5) if axis == 0 else _other_extent(size, axis, rank)


def _single(size: int, axis: int, rank: int) -> int:
    return 1


def symbol_values(shapes: Shapes) -> dict[str, int]:
    return {axis_symbol(name, axis): size for name, shape in shapes.items() for axis, size in enumerate(shape)}


def at_several_sizes(ports: Sequence[Port], first: Feeds, facts: Facts) -> list[Feeds]:
    """`first`, and then at other sizes. None breaks a requirement: a lenient engine might still give an answer."""
    by_shapes = {str(shapes_of(first)): first}
    for resize in (_other_batch, _other_everything, _single):
        feeds = _resized(ports, first, resize)
        at_these_sizes = replace(facts, example=symbol_values(shapes_of(feeds)))
        if all(at_these_sizes.in_example(condition) is not False for condition in facts.checks):
            by_shapes.setdefault(str(shapes_of(feeds)), feeds)
    return list(by_shapes.values())


def with_small_indices(feeds: Feeds) -> Feeds:
    """For a model whose tables are too short for the usual made-up indices."""
    return {name: np.asarray(x % 2) if x.dtype.kind in "iu" else x for name, x in feeds.items()}


def _resized(ports: Sequence[Port], feeds: Feeds, resize: Resize) -> dict[str, Any]:
    """Elements are repeated or left out, so that indices among them stay valid."""
    shared, changed = shared_axis_names(ports), dict(feeds)
    named: dict[int | str | None, int] = {}
    for port in sorted(ports, key=lambda port: -len(port.shape or ())):
        array = feeds.get(port.name)
        if not isinstance(array, np.ndarray) or len(port.shape or ()) != array.ndim:
            continue
        shape = []
        for axis, (declared, size) in enumerate(zip(port.shape or (), array.shape, strict=True)):
            new = size if isinstance(declared, int) or not size else resize(size, axis, array.ndim)
            shape.append(named.setdefault(declared, new) if declared in shared else new)
        if tuple(shape) != array.shape:
            changed[port.name] = _varied(str(port.name), array, shape)
    return changed


def _varied(name: str, array: np.ndarray[Any, Any], shape: Sequence[int]) -> np.ndarray[Any, Any]:
    varied = array
    for axis, size in enumerate(shape):
        varied = np.take(varied, range(size), axis, mode="wrap") if varied.size else np.resize(varied, shape)
    # Rows that are all alike would hide a mix-up among them, and a mask of ones would hide that it was dropped.
    if "mask" in name.lower() and varied.shape[-1] > 1 and varied.dtype.kind in "biuf" and (varied == 1).all():
        varied[-1, ..., varied.shape[-1] * 2 // 3 :] = 0 if varied.ndim > 1 else 1
    elif varied.dtype.kind == "f" and shape[0] > array.shape[0] and not (varied == np.round(varied)).all():
        varied[array.shape[0] :] *= 0.75
    elif varied.ndim == 2 and varied.dtype.kind in "iu" and "ids" in name.lower() and "position" not in name.lower():
        varied[array.shape[0] :] = varied[array.shape[0] :, ::-1].copy()
    return varied
