"""What the fast methods must know of a layer's weights to keep the promises of docs/arithmetic.md.

Their rounding is relative to a whole row or tile of inputs, not to each term. That cannot be told from plain sums if
the inputs are alike in what they contribute, and if every output would feel each of them anyway. So weights whose
sums are exact are declined, and each input is weighed by the size of its weights, which makes its unit drop out.
At run time a kernel compares the energy of what it mixes with the energy of the solid inputs of each output.
"""

from dataclasses import dataclass

import numpy as np

from tensmith.graph.dtypes import FLOAT32, Array
from tensmith.schedule.weights import PIECE_BYTES

_SAMPLED_STEPS = 64
# Beside the others of its row and column, a weight this small is as good as 0 for a large input, or for a pattern.
_AS_ZERO, _NEGLIGIBLE = 2.0**-24, 2.0**-8
# Scales stay within these, so that neither they nor their reciprocals overflow in a kernel.
_SMALLEST_STEP, _SMALLEST_COLUMN, _LARGEST_COLUMN = 2.0**-60, 2.0**-100, 2.0**50
_PATTERN = "its weights keep inputs apart by zeros"


@dataclass(frozen=True, eq=False)
class Balance:
    """The (depth, columns) matrix is `steps[:, None] * balanced * columns`, with `balanced` of a mean square near 1."""

    steps: Array  # Powers of two up to 1, which round nothing. 0 if all of the step's weights are.
    columns: Array
    energies: Array  # Of each step's weights: about the squares of `steps`.
    solid: Array  # Whether a step's input reaches every output: none of its weights is 0.


def balance_of(matrices: Array) -> Balance | str:
    """For the one matrix of a layer. Or else why no fast method may be used."""
    _, taps, channels, _ = matrices.shape
    picked = np.unique(np.linspace(0, taps * channels - 1, _SAMPLED_STEPS).astype(int))
    sample = matrices[0, picked // channels, picked % channels]
    with np.errstate(all="ignore"):
        if reason := _exact_sums(matrices[0], sample):
            return reason
        guess = _column_sizes(matrices[0], np.abs(sample))
        return guess if isinstance(guess, str) else _balanced(matrices[0], guess)


def _exact_sums(matrix: Array, sample: Array) -> str | None:
    """Only the columns that the sample cannot clear are read in full."""

    def kinds(weights: Array) -> tuple[Array, Array]:
        flat = weights.reshape(-1, weights.shape[-1])
        # From 2**24 on, every float is whole.
        whole = (flat == flat.round()) & (np.abs(flat) < 2**24)
        return whole.all(0), (flat.min(0) >= 0) | (flat.max(0) <= 0)

    suspects = np.flatnonzero(np.logical_or(*kinds(sample)))
    for first in range(0, len(suspects), 16):
        weights = matrix[..., suspects[first : first + 16]]
        (whole, one_sign), alive = kinds(weights), np.abs(weights).max((0, 1)) > _SMALLEST_COLUMN
        if (whole & alive).any():
            return "some output's weights are whole numbers, whose sums must stay exact"
        if (one_sign & alive).any():
            return "some output's weights are all of one sign, which its sum must keep"
    return None


def _column_sizes(matrix: Array, magnitudes: Array) -> Array | str:
    """Roughly, whatever the units of the steps. A column that is as good as empty gets 0."""
    alive = magnitudes.max(0) > _SMALLEST_COLUMN
    if not np.isfinite(magnitudes).all():
        return "its weights are not finite"
    if 2 * alive.sum() < len(alive) or not (np.abs(matrix[..., ~alive]) <= _SMALLEST_COLUMN / _AS_ZERO).all():
        return _PATTERN
    even = magnitudes[magnitudes.any(1)][:, alive]
    sizes = np.zeros(len(alive), FLOAT32)
    sizes[alive] = (even / (even / even.mean(0)).mean(1, keepdims=True).clip(_SMALLEST_STEP)).mean(0)
    even /= sizes[alive]
    negligible = even < _NEGLIGIBLE * even.mean(1, keepdims=True)
    return sizes if negligible.mean() < 1 / 3 and negligible.mean(0).max() < 0.9 else _PATTERN


def _balanced(matrix: Array, guess: Array) -> Balance | str:
    """One pass over the weights, a few steps at a time."""
    alive = guess > 0
    shares, inverse = np.square(guess[alive] / guess.max()), 1 / guess[alive]
    rows = max(PIECE_BYTES // 8 // (4 * len(guess)), 1)
    found, by_column = [], np.zeros(len(shares))
    for piece in (tap[first : first + rows] for tap in matrix for first in range(0, len(tap), rows)):
        squares = np.multiply(piece if alive.all() else piece[:, alive], inverse, order="C")
        squares *= squares
        energies = np.einsum("dc->d", squares) / len(shares)
        # A step that matters only to the smallest columns gives the others' errors nothing to hide behind.
        felt = 64 * np.einsum("dc,c->d", squares, shares) >= energies * shares.sum()
        # Nor may a whole group of columns all but ignore it, as one of two merged layers might.
        some = squares[:, :: max(len(shares) // _SAMPLED_STEPS, 1)]
        felt &= (some < _NEGLIGIBLE**2 * energies[:, None]).mean(1) < 1 / 5
        used = energies > 0
        used[~used] = piece[~used].any(1)
        found.append((energies, felt & (squares.min(1) > _AS_ZERO**2 * energies), used))
        by_column += np.einsum("dc,d->c", squares, reciprocal(energies))
    energies, solid, used = map(np.concatenate, zip(*found, strict=True))
    if not np.isfinite(energies).all() or not np.isfinite(by_column).all():
        return "its weights are not finite, or lie too far apart"
    if 2 * solid.sum() < used.sum():
        return _PATTERN
    top, columns = energies.max(), np.zeros(len(guess))
    energies = np.where(used, (energies / top).clip(_SMALLEST_STEP**2), 0)
    steps = power_of_two(np.sqrt(energies))
    columns[alive] = guess[alive] * np.sqrt(by_column / used.sum() * top)
    columns[~alive] = (np.abs(matrix[..., ~alive]).reshape(len(steps), -1) * reciprocal(steps)[:, None]).max(0)
    if columns.max() > _LARGEST_COLUMN:
        return "its weights are so large that a transform could overflow"
    return Balance(steps, power_of_two(np.where(columns, columns.clip(_SMALLEST_COLUMN), 0)), energies, solid)


def power_of_two(sizes: Array) -> Array:
    """The nearest, or 0 for 0."""
    nearest: Array = np.ldexp(np.sign(sizes), np.frexp(sizes * 2**0.5)[1] - 1).astype(FLOAT32)
    return nearest


def reciprocal(scales: Array) -> Array:
    return 1 / np.where(scales >= np.finfo(FLOAT32).tiny, scales, np.inf)


def balanced(matrices: Array, balance: Balance, some: slice) -> Array:
    """Some columns, as (depth, columns)."""
    weights = matrices[0, ..., some]
    even: Array = np.multiply(weights, reciprocal(balance.steps).reshape(*weights.shape[:2], 1), order="C")
    even *= reciprocal(balance.columns[some])
    return even.reshape(len(balance.steps), -1)
