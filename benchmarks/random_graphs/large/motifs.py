"""What stands before, among and after the layers. Each motif tempts some rule to reorder a sum or to fold a constant.

Every function takes the builder and the graph's main layer. Those in BEFORE make the inputs, and the others go on from
a tensor.
"""

from dataclasses import replace

import numpy as np
from onnx import TensorProto

from benchmarks.random_graphs.builder import need

BEFORE, CORES, AFTER, ENDS = [], [], [], []
# The kinds of weights that a motif is usually found with.
COUNTING, WEIGHING = ["whole", "whole", "one_whole_column"], ["one_signed", "one_positive_column"]


def motif(table, share=1):
    def register(function):
        table.extend([function] * share)
        return function

    return register


def _input(b, layer, channels=None, positions=None):
    return b.input(layer.shape(channels or layer.channels, positions or layer.positions))


def _broadcast_input(b, layer):
    """One value for each example and channel."""
    need(len(layer.positions) > 1)
    return _input(b, layer, positions=(layer.positions[0], *[1] * (len(layer.positions) - 1)))


def _channels(layer, x):
    return x.fixed(layer.channel_axis)


def _position_axes(layer, x):
    need(x.rank > 2)
    return [axis for axis in range(1, x.rank) if axis != layer.channel_axis % x.rank]


def _factors(b, channels):
    noise = b.numbers.standard_normal(channels)
    return b.draw(noise, 0.5 + np.abs(noise), b.units(channels), b.numbers.integers(1, 12, channels) * 1.0)


def _shifts(b, channels):
    noise = b.numbers.standard_normal(channels)
    return b.draw(noise, noise, np.rint(3 * noise), 0 * noise)


@motif(BEFORE, 8)
def bare(b, layer):
    return _input(b, layer)


@motif(BEFORE, 2)
def minus_baseline(b, layer):
    b.has_baseline, baseline = True, layer.each_channel(b.baseline(layer.channels))
    x = _input(b, layer)
    return b.op("Sub", x, baseline) if b.chance() else b.op("Add", x, -baseline)


@motif(BEFORE)
def standardized(b, layer):
    return b.op(b.pick("Mul", "Div"), minus_baseline(b, layer), layer.each_channel(_factors(b, layer.channels)))


@motif(BEFORE, 2)
def difference(b, layer):
    reference = b.pick(_input, _broadcast_input, _broadcast_input)(b, layer)
    b.has_baseline = True
    return b.op("Sub", _input(b, layer), reference)


@motif(BEFORE, 8)
def pairwise_differences(b, layer):
    need(layer.channel_axis == -1 and len(layer.positions) == 2 and layer.positions[1] < 10)
    b.has_baseline, x = True, _input(b, layer)
    return b.op("Sub", b.op("Unsqueeze", x, axes=[2]), b.op("Unsqueeze", x, axes=[1]))


@motif(BEFORE)
def changes(b, layer):
    """From one position to the next."""
    need(len(layer.positions) > 1)
    b.has_baseline, (*others, length) = True, layer.positions
    x = _input(b, layer, positions=(*others, length + 1))
    axes = _position_axes(layer, x)[-1:]
    return b.op("Sub", *(b.op("Slice", x, starts=[start], ends=[start + length], axes=axes) for start in (1, 0)))


@motif(BEFORE)
def centred(b, layer):
    x = _input(b, layer)
    return b.op("Sub", x, b.op("ReduceMean", x, axes=_position_axes(layer, x)))


@motif(BEFORE, 2)
def divided_by_units(b, layer):
    b.telling.append("fitting units")
    return b.op("Div", _input(b, layer), layer.each_channel(b.units(layer.channels)))


@motif(BEFORE)
def scaled_input(b, layer):
    x = b.op(b.pick("Mul", "Div"), _input(b, layer), b.pick(7.0, 255.0))
    return b.op("Add", x, layer.each_channel(_shifts(b, layer.channels))) if b.chance() else x


@motif(BEFORE)
def squared(b, layer):
    b.favoured += WEIGHING
    x = b.pick(bare, bare, minus_baseline)(b, layer)
    return b.op("Mul", x, x)


@motif(BEFORE)
def mask(b, layer):
    b.favoured += COUNTING
    return b.op("Cast", b.op("Greater", _input(b, layer), 0.5), to=TensorProto.FLOAT)


@motif(BEFORE)
def joined(b, layer):
    first = layer.channels // 2
    parts = _input(b, layer, first), _input(b, layer, layer.channels - first)
    return b.op("Concat", *parts, axis=layer.channel_axis)


@motif(BEFORE)
def padded(b, layer):
    need(len(layer.positions) > 1)
    x = b.pick(bare, minus_baseline)(b, layer)
    return b.op("Pad", x, pads=[int(axis in _position_axes(layer, x)) for axis in range(x.rank)] * 2)


@motif(BEFORE)
def upsampled(b, layer):
    need(len(layer.positions) == 3)
    batch, height, width = layer.positions
    x = _input(b, layer, positions=(batch, -(-height // 2), -(-width // 2)))
    rounding = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return b.op("Resize", x, scales=[1.0, 1.0, 2.0, 2.0], mode="nearest", **rounding)


@motif(CORES, 12)
def single(b, layer, x):
    return layer.apply(b, x, layer.weights(b, _channels(layer, x)), _shifts(b, layer.columns) if b.chance() else None)


@motif(CORES)
def branches(b, layer, x):
    return b.op(b.pick("Add", "Sub"), single(b, layer, x), single(b, layer, x))


@motif(CORES)
def shared_weights(b, layer, x):
    w = layer.weights(b, layer.channels)
    return b.op(b.pick("Add", "Sub"), layer.apply(b, x, w), layer.apply(b, _input(b, layer), w))


@motif(CORES)
def siblings(b, layer, x):
    half = replace(layer, columns=layer.columns // 2)
    return b.op("Concat", single(b, half, x), single(b, half, x), axis=layer.channel_axis)


@motif(CORES)
def residual(b, layer, x):
    y = single(b, layer, x)
    need(y.shapes == x.shapes)
    return b.op(b.pick("Add", "Sub"), y, x)


@motif(CORES, 2)
def two_in_a_row(b, layer, x):
    y = single(b, layer, x)
    return single(b, layer.then(b), b.op("Relu", y) if b.chance() else y)


def inverted_residual(b, layer, x):
    depthwise = replace(layer, kernel=(3, 3), stride=b.pick(1, 1, 2), is_depthwise=True)
    y = single(b, depthwise, b.op("Relu", single(b, layer, x)))
    return single(b, replace(layer, columns=16), b.op("Relu", y))


@motif(AFTER, 8)
@motif(ENDS, 8)
def unchanged(b, layer, y):
    return y


@motif(AFTER, 2)
def scaled(b, layer, y):
    return b.op(b.pick("Mul", "Div"), y, layer.each_channel(_factors(b, _channels(layer, y))))


@motif(AFTER)
def scaled_and_shifted(b, layer, y):
    return b.op(b.pick("Add", "Sub"), scaled(b, layer, y), layer.each_channel(_shifts(b, _channels(layer, y))))


@motif(AFTER, 3)
def divided(b, layer, y):
    return b.op("Div", y, 7.0)


@motif(AFTER)
def batch_norm(b, layer, y):
    need(layer.channel_axis == 1 or y.rank == 2)
    n = _channels(layer, y)
    return b.op("BatchNormalization", y, _factors(b, n), _shifts(b, n), _shifts(b, n), np.abs(_factors(b, n)))


@motif(AFTER)
def rectified(b, layer, y):
    return b.op("Relu", y)


@motif(AFTER, 2)
def pooled(b, layer, y):
    return b.op(b.pick("ReduceMean", "ReduceSum"), y, axes=_position_axes(layer, y))


@motif(AFTER)
def mean_of_a_difference(b, layer, y):
    return b.op(
        "ReduceMean", b.op("Sub", y, b.input([y.sizes(a) for a in range(y.rank)])), axes=_position_axes(layer, y)
    )


@motif(ENDS, 2)
def rounded(b, layer, y):
    b.telling += ["whole numbers", "events"]
    op = b.pick("Floor", "Floor", "Ceil", "Round", "Sign", "Cast", "Cast")
    return b.op(op, y, to=b.pick(TensorProto.INT32, TensorProto.INT64)) if op == "Cast" else b.op(op, y)


@motif(ENDS)
def compared(b, layer, y):
    b.telling += ["whole numbers", "events"]
    return b.op(b.pick("Greater", "GreaterOrEqual"), y, b.pick(0.0, 1.0, 3.0))


@motif(ENDS)
def root(b, layer, y):
    b.telling += ["energies", "events"]
    return b.op("Sqrt", y)


# These come last, but bear on the weights.
FAVOURED_BY = {rounded: COUNTING, compared: COUNTING, root: WEIGHING}


def beyond_half(b, layer):
    """A float16 graph whose input and output fit that type, and whose sums do not."""
    x = b.input(layer.shape(layer.channels, layer.positions), np.dtype(np.float16))
    w = layer.weights(b, layer.channels)
    return b.op("Mul", layer.apply(b, x, w * 2.0 ** np.floor(np.log2(6e4 / (np.abs(w).max() or 1)))), 2.0**-12)
