"""Kinds of weights. Each changes an ordinary array of the shape (columns, channels, *taps) in place."""

import numpy as np

KINDS = {}


def kind(share=1, tested_by=()):
    """`tested_by` names the kinds of input on which a careless method would get these weights wrong."""

    def register(function):
        KINDS[function.__name__] = function, share, tested_by
        return function

    return register


def _any_column(b, w):
    return b.numbers.integers(len(w))


@kind(12)
def ordinary(b, w):
    pass


@kind(2, ["whole numbers", "events"])
def whole(b, w):
    w[:] = b.numbers.integers(*b.draw((-3, 4), (0, 2), (1, 2), (-100, 100)), w.shape)


@kind(2, ["energies", "events"])
def one_signed(b, w):
    w[:] = np.abs(w) ** b.draw(1, 4) * b.draw(1, 1, -1)


@kind(1, ["whole numbers", "events"])
def one_whole_column(b, w):
    w[_any_column(b, w)] = b.numbers.choice([-2, -1, 1, 3], w.shape[1:])


@kind(1, ["energies", "events"])
def one_positive_column(b, w):
    column = _any_column(b, w)
    w[column] = np.abs(w[column]) ** b.draw(1, 4)


@kind(1, ["timestamp", "huge feature"])
def blocks(b, w):
    columns, channels = np.indices(w.shape[:2])
    half, triangle = 2 * columns // len(w) != 2 * channels // w.shape[1], columns * w.shape[1] < channels * len(w)
    w[b.draw(half, triangle, (columns + channels) % 3 == 0)] = 0


@kind(1, ["timestamp", "huge feature"])
def ignored_channel(b, w):
    w[b.numbers.permutation(len(w))[: b.draw(1, 9, len(w))], b.odd_channel(w.shape[1])] = 0


@kind(1, ["timestamp", "huge feature"])
def single_zero(b, w):
    w[_any_column(b, w), b.odd_channel(w.shape[1]), *(b.numbers.integers(n) for n in w.shape[2:])] = 0


@kind(1, ["loud region", "no data"])
def masked_taps(b, w):
    """In a dense layer, a column is masked."""
    taps = w.reshape(*w.shape[:2], -1)
    columns = b.draw(slice(None), slice(len(w) // 2), _any_column(b, w)) if taps.shape[2] > 1 else _any_column(b, w)
    taps[columns, :, b.draw(slice((taps.shape[2] + 1) // 2 - (taps.shape[2] == 1), None), 0, -1)] = 0


@kind(2, ["fitting units"])
def rows_in_units(b, w):
    w /= b.units(w.shape[1]).reshape(-1, *[1] * (w.ndim - 2))


@kind(2)
def columns_in_units(b, w):
    w *= b.units(len(w)).reshape(-1, *[1] * (w.ndim - 1))


@kind(1, ["loud region"])
def fading_taps(b, w):
    taps = w.reshape(*w.shape[:2], -1)
    taps *= np.geomspace(1, 1e-6, taps.shape[2])


@kind(2, ["timestamp", "whole numbers"])
def mostly_zero(b, w):
    b.draw(ordinary, ordinary, whole, one_signed)(b, w)
    w[b.numbers.random(w.shape) < b.draw(0.8, 0.95)] = 0


def drawn(b, shape):
    """Weights of some kind, and the kind."""
    name = b.draw(*(name for name, (_, share, _) in KINDS.items() for _ in range(share)))
    name = b.draw(name, b.draw(*b.favoured)) if b.favoured else name
    w = b.numbers.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
    KINDS[name][0](b, w)
    return w, name
