"""Work moves to the smaller side of a Resize, a pool or a broadcast."""

from __future__ import annotations

import math

import numpy as np

from tensmith.graph.dtypes import Array
from tensmith.graph.nodes import Value, constant
from tensmith.ops.build import apply, expand, reshape
from tensmith.ops.resize import element_of
from tensmith.ops.tensor import replaced
from tensmith.ops.transposed import as_phases
from tensmith.rewrite.axes import static
from tensmith.rewrite.constants import derived, fixed_shape, scalar
from tensmith.rewrite.linear import biased, is_pointwise, is_weighted, layer_from, layer_of, varies_only_along
from tensmith.rewrite.rounding import (
    EXACT,
    NO_ZEROS,
    NOT_WHOLE,
    Case,
    rounds,
)
from tensmith.rewrite.rule import SHARED, Declined, Match, Result, attrs, operands, producer, redo, rule


def _resized_axes(y: Value) -> list[int]:
    return [axis % y.rank for axis in attrs(y)["axes"] or range(y.rank)]


def _averages_within_channels(y: Value, axis: int) -> bool:
    """Whether each element of `y` is a weighted mean of input elements of its own channel."""
    given, inputs = attrs(y), producer(y).inputs
    if y.rank != operands(y)[0].rank or y.shape[axis] != operands(y)[0].shape[axis]:
        return False
    if y.op == "AveragePool":
        return axis == 1 and not (given["count_include_pad"] and set(given["pads"]) != {0})
    if y.op != "Resize":
        return True
    if given["coordinate_transformation_mode"] == "tf_crop_and_resize":
        return False
    if axis not in _resized_axes(y):
        return True
    scales = inputs[2] if len(inputs) > 2 else None
    if scales is None:
        return bool(given["keep_aspect_ratio_policy"] == "stretch")
    return bool(scalar(element_of(scales, _resized_axes(y).index(axis))) == 1)


def _only_repeats(y: Value) -> bool:
    return y.op == "Expand" or attrs(y).get("mode") == "nearest"


def _resampled_alike(y: Value, x: Value, axis: int) -> Value:
    """What `y` did to its input, done to `x`, which may have another number of channels."""
    rest = producer(y).inputs[1:]
    if y.op == "Expand":
        return redo(y, x, shape=replaced(y.shape, axis, x.shape[axis]))
    if y.op == "Resize" and axis in _resized_axes(y):
        return redo(y, x, *rest, sizes=replaced(attrs(y)["sizes"], _resized_axes(y).index(axis), x.shape[axis]))
    return redo(y, x, *rest)


_NEAREST = "Resize(x(n, a, 3, 4), None, floats([1, 1, 2, 2]), sizes=(n, a, 6, 8))"
_LINEAR = "Resize(x(n, a, 3, 4), sizes=(n, a, 7, 5), mode='linear')"


@rule(
    "(Conv | MatMul)(y := (Resize | Expand)(x, ...), weights)",
    rounding=rounds(NOT_WHOLE, exact=Case("for a broadcast or the nearest pixel", lambda m, y, **_: _only_repeats(y))),
    examples=[
        f"conv({_NEAREST}, w(b, a, 1, 1)) + w(b, 1, 1)",
        f"conv({_LINEAR}, w(b, a, 1, 1)) + w(b, 1, 1)",
        "Resize(x(n, 4, a), sizes=(9,), axes=(1,), mode='cubic', antialias=1) @ w(a, b)",
        "Expand(x(n, 1, a), shape=(n, c, a)) @ w(a, b) + w(c, 1)",
    ],
    near_misses=[
        f"conv({_NEAREST}, w(b, a, 3, 3))",
        f"conv({_NEAREST}, w(b, a, 1, 1), pad=1)",
        "conv(Resize(x(n, 2, 3), None, floats([1, 1.4, 2]), sizes=(n, 2, 6), mode='linear'), w(b, 2, 1))",
        "Expand(x(n, 1), shape=(n, a)) @ w(a, b)",
    ],
)
def product_before_resize(m: Match, y: Value, x: Value, weights: Value) -> Result:
    """conv1x1(resize(x)) == resize(conv1x1(x)), and likewise for a broadcast"""
    if not is_weighted(m.value) or (m.node.op == "Conv" and not is_pointwise(m.value)):
        return None
    layer = layer_from(m, m.value)
    if not _averages_within_channels(y, layer.axis):
        return Declined("the channels are resized too, or there is a value for what lies outside")
    if not _only_repeats(y):  # The bias stays last: interpolated, it would not come out of a blank region unchanged.
        return _resampled_alike(y, redo(m.value, x, weights), layer.axis)
    return {layer.result: _resampled_alike(y, biased(redo(m.value, x, weights), layer.bias), layer.axis)}


@rule(
    "(Resize | AveragePool)(y := (Conv | MatMul | Add)(...), ...)",
    rounding=rounds(NOT_WHOLE, NO_ZEROS, exact=Case("for the nearest pixel", lambda m, y: _only_repeats(m.value))),
    examples=[
        "avgpool(conv(x(n, a, 6, 5), w(b, a, 1, 1)) + w(b, 1, 1), 3, 2, pad=1)",
        "Resize(conv(x(n, a, 7), w(b, a, 1)), sizes=(n, b, 3), mode='linear')",
    ],
    near_misses=["maxpool(conv(x(n, a, 6), w(b, a, 1)), 2, 2)", "avgpool(conv(x(n, a, 6), w(b, a, 3)), 2, 2)"],
)
def product_after_pooling(m: Match, y: Value) -> Result:
    """pool(conv1x1(x)) == conv1x1(pool(x)), for a pool or a Resize that takes weighted means"""
    layer = layer_of(m, y)
    if not layer or not layer.has_channel_bias or (layer.product.op != "MatMul" and not is_pointwise(layer.product)):
        return None
    if layer.product.op == "ConvTranspose" or not _averages_within_channels(m.value, layer.axis):
        return None
    if m.shared(y):
        return SHARED
    return biased(redo(layer.product, _resampled_alike(m.value, layer.x, layer.axis), layer.weights), layer.bias)


@rule(
    "Elementwise(y := Resize(x, ...), ...)",
    rounding=EXACT,
    examples=[f"Relu({_NEAREST})", f"w(a, 1, 1) * {_NEAREST}"],
    near_misses=[f"Relu({_LINEAR})", f"{_NEAREST} * w(8)"],
)
def elementwise_before_resize(m: Match, y: Value, x: Value) -> Result:
    """f(nearest(x)) == nearest(f(x))"""
    if attrs(y)["mode"] != "nearest" or y.type != m.value.type or y.rank < 2 or m.shared(y):
        return None
    if not _averages_within_channels(y, 1) or not all(v is y or varies_only_along(v, y, 1) for v in m.node.operands):
        return None
    return _resampled_alike(y, redo(m.value, *(x if v is y else v for v in m.node.inputs)), 1)


@rule(
    "Conv(y := Resize(x, ...), weights)",
    rounding=rounds(NOT_WHOLE),
    examples=[
        f"conv({_NEAREST}, w(b, a, 3, 3), pad=1)",
        "conv(Resize(x(1, 4, n), None, floats([1, 1, 3]), sizes=(1, 4, 3 * n)), w(6, 2, 2), pads=(1, 0), group=2)",
    ],
    near_misses=[
        f"conv({_LINEAR}, w(b, a, 3, 3), pad=1)",
        f"conv({_NEAREST}, w(b, a, 3, 3), stride=2)",
        "conv(Resize(x(n, a, 4), sizes=(n, a, 8), coordinate_transformation_mode='asymmetric', nearest_mode='ceil'),"
        " w(b, a, 3))",
    ],
)
def upsampling_as_transposed_convolution(m: Match, y: Value, x: Value, weights: Value) -> Result:
    """conv(repeat(x, r), w) == conv_transpose(x, w summed over runs of r taps, stride r)"""
    if not is_weighted(m.value) or is_pointwise(m.value) or {*m.attrs["strides"], *m.attrs["dilations"]} != {1}:
        return None
    (repeated,) = expand("Resize", producer(y).inputs, attrs(y))
    if repeated.op != "Repeat" or operands(repeated)[0] is not x or attrs(repeated)["repeats"][:2] != (1, 1):
        return Declined("the Resize does not just repeat pixels")
    factors, group = attrs(repeated)["repeats"][2:], m.attrs["group"]
    (filters, depth, *kernel), pads = fixed_shape(weights), static(*m.attrs["pads"])
    if pads is None or any(not 0 <= pad < k for pad, k in zip(pads, kernel * 2, strict=True)):
        return None

    def widened(w: Array) -> Array:
        w = w.reshape(group, -1, depth, *kernel).swapaxes(1, 2).reshape(group * depth, -1, *kernel)
        for axis, r in enumerate(factors, 2):
            shifts = ([(n, r - 1 - n) if a == axis else (0, 0) for a in range(w.ndim)] for n in range(r))
            w = np.sum([np.pad(np.flip(w, axis), widths) for widths in shifts], 0)
        return w

    # No taps of zero fill this up to a multiple of the stride: they would carry a NaN outside its window.
    taps = (k + r - 1 for k, r in zip(kernel, factors, strict=True))
    cropped = (k - 1 - pad for k, pad in zip(kernel * 2, pads, strict=True))
    window = {"strides": factors, "pads": tuple(cropped), "output_padding": (0,) * len(kernel)}
    wide = derived((group * depth, filters // group, *taps), widened, weights)
    return apply("ConvTranspose", x, wide, **{**m.attrs, **window})


@rule(
    "ConvTranspose(x, weights)",
    rounding=EXACT,
    examples=[
        "deconv(x(n, a, 3, 4), w(a, b, 4, 4), pad=1, stride=2, output_padding=(0, 1)) + w(b, 1, 1)",
        "deconv(x(1, 4, n), w(4, 3, 3), stride=3, output_padding=(0,), group=2) + w(6, 1)",
    ],
    near_misses=["deconv(x(n, a, 3), w(a, b, 3), stride=2, output_padding=(0,))"],
)
def transposed_convolution_by_phases(m: Match, x: Value, weights: Value) -> Result:
    """The outputs of a ConvTranspose at each offset within its stride are a dense convolution"""
    if not is_weighted(m.value):
        return None

    def parts(w: Value) -> list[Value]:
        """What makes the result from the operands, last step first. Our own kernels may have a better way."""
        own = expand("ConvTranspose", (x, w), m.attrs)[0] if m.target == "kernels" else as_phases(x, w, **m.attrs)
        steps = [own or m.value]
        while steps[-1].op in ("Slice", "Reshape", "Transpose"):
            steps.append(operands(steps[-1])[0])
        return steps

    def rearranged(w: Array) -> Array:
        return np.asarray(operands(parts(constant(w))[-1])[1].array)

    *views, conv = parts(Value(weights.type))  # The real weights would be rearranged at once.
    if conv.op != "Conv":
        return Declined("its kernel is not a multiple of its stride, or it has too few filters")
    layer, y = layer_from(m, m.value), redo(conv, x, derived(operands(conv)[1].shape, rearranged, weights))
    if layer.bias:  # Each group's filters come once for every phase.
        phases = math.prod(m.attrs["strides"])

        def for_phases(b: Array) -> Array:
            return np.broadcast_to(b.ravel(), layer.channels).reshape(layer.groups, 1, -1).repeat(phases, 1)

        y = biased(y, derived((y.shape[1], *(1,) * (y.rank - 2)), for_phases, layer.bias))
    for view in reversed(views):
        y = redo(view, y)
    return {layer.result: reshape(y, *m.value.shape)}
