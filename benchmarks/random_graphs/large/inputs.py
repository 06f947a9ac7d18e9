"""Hostile inputs: those that `optimize` checks with, and others that are aimed at a graph's own weights."""

import numpy as np

from tensmith import hostile

KINDS = {}
SETS = 4  # Of inputs for one graph. Half of them are of the kinds that are telling for it.


def kind(function):
    """It changes noise in place, whose channels are last."""
    KINDS[function.__name__.replace("_", " ")] = function
    return function


def _region(b, x):
    """Some of the positions, with all of their channels."""
    box = [slice(None)] * (x.ndim - 1)
    for axis in b.numbers.permutation(range(x.ndim > 2, x.ndim - 1))[: b.draw(1, 3)]:
        cut = b.numbers.integers(x.shape[axis] + 1)
        box[axis] = b.draw(slice(cut), slice(cut, None), slice(cut, cut + 1))
    return tuple(box)


@kind
def noise(b, x):
    pass


@kind
def fitting_units(b, x):
    x *= b.units(x.shape[-1])


@kind
def timestamp(b, x):
    x[..., b.odd_channel(x.shape[-1])] = b.draw(1.7e9, 1e5)


@kind
def huge_feature(b, x):
    x[*_region(b, x), b.odd_channel(x.shape[-1])] *= 10.0 ** b.draw(3, 5, 8)


@kind
def loud_region(b, x):
    x[_region(b, x)] *= 10.0 ** b.draw(-20, -4, 1, 2, 3, 4, 6, 20)


@kind
def fading(b, x):
    """By a steady factor from each position to the next."""
    steps = np.arange(x.shape[-2]) % 24
    x *= (b.draw(1.5, 2.0, 4.0) ** -steps)[:, None]


@kind
def no_data(b, x):
    x[_region(b, x)] = b.draw(-9999, -9999999, np.finfo(np.float32).min, np.nan, np.inf)


@kind
def events(b, x):
    x[:] = b.numbers.random(x.shape) < b.draw(0.002, 0.05, 0.5)
    x[_region(b, x)] = b.draw(0, 1, 255)


@kind
def energies(b, x):
    x[:] = x ** b.draw(2, 8) * (b.numbers.random(x.shape) < b.draw(0.01, 0.1, 1))


def _made(b, name, shape, channel_axis):
    x = b.numbers.standard_normal(shape)
    if name in KINDS:
        KINDS[name](b, np.moveaxis(x, channel_axis, -1))
        return x
    # With one more axis, the channels of a series are taken to be where those of an image are.
    return hostile.variant(name, x[..., None] if channel_axis == 1 else x, b.numbers.integers(2**32)).reshape(shape)


@np.errstate(all="ignore")
def hostile_feeds(b, ordinary, channel_axis):
    """Sets of inputs with the shapes and types of `ordinary`, by their kind."""
    telling = b.numbers.permutation(sorted(set(b.telling)))[: SETS // 2]
    names = list(dict.fromkeys(map(str, [*telling, *b.numbers.permutation([*hostile.KINDS, *KINDS])])))[:SETS]
    sets = {}
    for name in names:
        is_near_baseline = b.has_baseline and b.draw(True, True, False)
        feeds = sets[name + " on the baseline" * is_near_baseline] = {}
        for port, like in ordinary.items():
            x = _made(b, name, like.shape, channel_axis)
            if is_near_baseline:
                np.moveaxis(x, channel_axis, -1)[:] += b.baseline(x.shape[channel_axis])
            feeds[port] = x.astype(like.dtype)
    return sets
