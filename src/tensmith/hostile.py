"""Inputs that are ordinary but badly scaled, and the judge of what a model makes of them.

Noise of size 1 hides every fault of rounding, and a norm over a whole output hides what happens in its quiet parts.
A *position* is a row or a pixel: the elements that differ only in their channel.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Variant: TypeAlias = Callable[[Array, np.random.Generator, float], Array]

# "Clearly worse" is this many times the original's error. Another order of one sum stays well below it.
CLEARLY = 16
# With fewer channels than this, a position's norm may be small by chance, so it is judged with its neighbours.
_FEW_CHANNELS, _NEIGHBOURS = 8, 2
# Any rounding puts about one value in a million on the other side of a step, as of Floor or Relu.
_BY_CHANCE = 1e-3


def channel_axis(rank: int) -> int:
    """Images have their channels first, as in ONNX, and rows have them last."""
    return 1 if rank > 3 else rank - 1


def _offset(x: Array, random: np.random.Generator, large: float) -> Array:
    return x + large


def _units(x: Array, random: np.random.Generator, large: float) -> Array:
    shape = [size if axis == channel_axis(x.ndim) else 1 for axis, size in enumerate(x.shape)]
    return np.asarray(x * large ** random.uniform(-2 / 3, 2 / 3, shape))


def _whole(x: Array, random: np.random.Generator, large: float) -> Array:
    return random.integers(0, 10, x.shape)


def _blank(x: Array, random: np.random.Generator, large: float) -> Array:
    """Half of each axis of positions, at a place that is no multiple of a tile."""
    starts = [int(random.integers(size - size // 2 + 1)) if size > 1 else 0 for size in x.shape]
    box = [slice(start, start + max(size // 2, 1)) for start, size in zip(starts, x.shape, strict=True)]
    if math.prod(x.shape) > x.shape[channel_axis(x.ndim)]:  # A lone row is only half blanked.
        box[channel_axis(x.ndim)] = slice(None)
    x[tuple(box)] = 0
    return x


def _huge(x: Array, random: np.random.Generator, large: float) -> Array:
    x.flat[random.integers(x.size)] = 1 - 10 * large  # -9999999, a usual mark for "no data"
    return x


def _nan(x: Array, random: np.random.Generator, large: float) -> Array:
    x.flat[random.integers(x.size)] = np.nan
    return x


_VARIANTS: dict[str, Variant] = {
    "a large common offset": _offset,
    "features in unlike units": _units,
    "whole numbers": _whole,
    "blank regions": _blank,
    "one huge value": _huge,
    "one NaN": _nan,
}
KINDS = OFFSET, UNITS, WHOLE, BLANK, HUGE, NAN = tuple(_VARIANTS)


def variant(kind: str, x: Array, seed: int = 0) -> Array:
    """A new array of the shape and float type of `x`, made hostile in one of the `KINDS` of ways."""
    if not x.size:
        return x.copy()
    large = 1e6 if x.dtype.itemsize > 2 else 1e2  # 16 bits have neither the range nor the digits for more.
    random = np.random.default_rng([seed, KINDS.index(kind)])
    with np.errstate(all="ignore"):
        return _VARIANTS[kind](np.atleast_1d(x).astype(np.float64), random, large).astype(x.dtype).reshape(x.shape)


class Fault(NamedTuple):
    """`at` is the worst element of the first wrong position. `problem` reads on from an output's name."""

    at: tuple[int, ...]
    problem: str

    def __str__(self) -> str:
        return self.problem


def first_fault(
    found: Array,
    exact: Array,
    original: Array,
    tolerance: float = 1e-4,
    *,
    axis: int | None = None,
    scale: Array | None = None,
    rounding: float = 0.0,
    keeps_whole: bool = True,
) -> Fault | None:
    """Where `found` first loses something of the float64 answer `exact` that the `original` model's answer keeps.

    That is finiteness, a position of zeros or whole numbers, or accuracy: an error above `tolerance` times the norm of
    the position, and `CLEARLY` above the original's. `axis` holds the channels. `scale`, such as Σ|x||w| for each
    element, takes the place of the answer in that norm. Elements that are not finite in either answer are not judged.
    `rounding` is the relative error of what a Floor or a cast was given, so a large result may be off by one.
    Unless `keeps_whole`, zeros and whole numbers are judged as any others are.
    """
    if not exact.size:
        return None
    shape = exact.shape or (1,)
    channels = channel_axis(len(shape)) if axis is None else axis % len(shape)

    def by_position(array: Array) -> Array:
        moved = np.moveaxis(np.broadcast_to(array, shape), channels, -1)
        return moved.astype(np.float64, order="C").reshape(-1, shape[channels])

    def fault(wrong: Array, badness: Array, problem: str) -> Fault:
        position = int(np.argmax(wrong))
        at = [int(i) for i in np.unravel_index(position, shape[:channels] + shape[channels + 1 :])]
        at.insert(channels, int(np.argmax(badness[position])))
        index = tuple(at[: exact.ndim])
        return Fault(index, f"{problem}, at {list(index)}: {found[index]!s} for {exact[index]:.9g}")

    with np.errstate(all="ignore"):
        ours, right, theirs = by_position(found), by_position(exact), by_position(original)
        judged = np.isfinite(right) & np.isfinite(theirs)
        if (lost := judged & ~np.isfinite(ours)).any():
            return fault(np.asarray(lost.any(1)), lost, "is not finite where the original is")
        ours, right, theirs = (np.where(judged, x, 0) for x in (ours, right, theirs))
        errors, losses = np.abs(ours - right), np.abs(theirs - right)
        errors[errors < 1e-31] = 0  # What a flushed subnormal, times a weight, may change.

        is_whole = ((right == np.round(right)) & (np.abs(right) < 2**24)).all(1) & judged.any(1)
        is_thin = np.count_nonzero(right, 1) < _FEW_CHANNELS
        if shape[channels] < _FEW_CHANNELS:  # One quotient in seven is whole by chance.
            is_whole &= ~_around(~is_whole & judged.any(1))
        missed = is_whole & errors.any(1) & ~losses.any(1)
        if (slipped := missed & (errors.max(1) == 1)).sum() <= rounding * np.abs(right[is_whole]).sum():
            missed &= ~slipped
        if keeps_whole and missed.sum() > _BY_CHANCE * is_whole.sum() + CLEARLY * (is_whole & losses.any(1)).sum():
            kept = "a whole number" if right[np.argmax(missed)].any() else "an exact zero"
            return fault(missed, errors, f"loses {kept} that the original keeps")
        errors[(right == np.round(right)).all(1, keepdims=True) & (errors == 1)] = 0  # Those steps, by chance.

        sizes = _norms(right if scale is None else np.where(judged, by_position(scale), 0))
        allowed = np.maximum(tolerance * sizes, CLEARLY * _norms(losses))
        if is_thin.any() and allowed.any():
            usual = np.quantile(allowed[allowed > 0], 0.25, method="lower")
            allowed = np.where(is_thin, np.maximum(_around(allowed), usual), allowed)
        wrong = _norms(errors) > allowed
        return fault(wrong, errors, "is less accurate than the original") if wrong.any() else None


def worst_loss(exact: Array, original: Array) -> float:
    """The greatest relative error of a position. Small positions count as middling: they may be so by cancellation."""
    with np.errstate(all="ignore"):
        judged = np.isfinite(exact) & np.isfinite(original)
        right, theirs = (np.atleast_1d(np.where(judged, x, 0)).astype(np.float64) for x in (exact, original))
        sizes, losses = (np.linalg.norm(x, axis=channel_axis(x.ndim), keepdims=True) for x in (right, theirs - right))
        return float(np.max(losses / np.maximum(sizes, np.median(sizes[sizes > 0])))) if np.any(sizes) else 0.0


def _norms(rows: Array) -> Array:
    largest = np.abs(rows).max(1, keepdims=True)  # Scaled, so that the squares neither overflow nor vanish.
    return np.asarray(largest[:, 0] * np.linalg.norm(rows / np.where(largest, largest, 1), axis=1))


def _around(values: Array) -> Array:
    """For each position, the greatest value among it and its neighbours."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(values, _NEIGHBOURS), 2 * _NEIGHBOURS + 1)
    return np.asarray(windows.max(1))
