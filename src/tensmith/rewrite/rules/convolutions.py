"""Convolutions in cheaper forms."""

from tensmith.graph import sizes
from tensmith.graph.nodes import Value
from tensmith.ops.build import apply, narrow, reshape, transpose
from tensmith.rewrite.constants import uniform
from tensmith.rewrite.linear import biased, is_weighted, layer_from
from tensmith.rewrite.rounding import (
    EXACT,
    rounds,
)
from tensmith.rewrite.rule import Declined, Match, Result, attrs, operands, redo, rule, simplification


@simplification(
    "Conv(padded := Pad(x, ...), weights)",
    rounding=EXACT,
    examples=["conv(Pad(x(n, a, 4, 5), pads=(0, 0, 0, 1, 0, 0, 2, 1)), w(b, a, 3, 3), pad=1, stride=2)"],
    near_misses=[
        "conv(Pad(x(n, a, 4), floats(1), pads=(0, 0, 1, 0, 0, 1)), w(b, a, 3))",
        "conv(Pad(x(n, a, 4), pads=(0, 0, 1, 0, 0, 1), mode='edge'), w(b, a, 3))",
        "conv(Pad(x(n, a, 4), pads=(0, 1, 0, 0, 0, 0)), w(b, a + 1, 3))",
        "conv(Pad(x(n, a, 5), pads=(0, 0, -1, 0, 0, 0)), w(b, a, 3), pad=1)",
        "maxpool(Pad(x(n, a, 4), pads=(0, 0, 1, 0, 0, 1)), 3, 1)",
    ],
)
def pad_into_convolution(m: Match, padded: Value, x: Value, weights: Value) -> Result:
    """A convolution pads with zeros itself"""
    pads, fill = attrs(padded)["pads"], operands(padded)[1:]
    if attrs(padded)["mode"] != "constant" or (fill and uniform(fill[0]) != 0):
        return Declined("the padding is not zeros")
    if {*pads[:2], *pads[x.rank : x.rank + 2]} != {0} or not all(map(sizes.never_negative, pads)):
        return Declined("it pads the batch or the channels, or may crop")
    spatial = (*pads[2 : x.rank], *pads[x.rank + 2 :])
    if m.target == "onnx" and not all(isinstance(n, int) for n in spatial):
        return Declined("the padding is known only at run time")
    return redo(m.value, x, weights, pads=tuple(a + b for a, b in zip(spatial, m.attrs["pads"], strict=True)))


@rule(
    "Conv(x, weights)",
    rounding=rounds(),
    examples=[
        "conv(x(n, a, 6, 9), w(b, a, 3, 3), stride=3) + w(b, 1, 1)",
        "conv(x(n, a, 7, 4), w(b, a, 2, 4), strides=(2, 1))",
        "conv(x(1, a, 2 * n + 1), w(b, a, 2), stride=2) + w(b, 1)",
    ],
    near_misses=[
        "conv(x(n, a, 6, 6), w(b, a, 3, 3), stride=2)",
        "conv(x(n, a, 6), w(b, a, 2), stride=2, pad=1)",
        "conv(x(n, a, 6), w(b, a, 2), stride=2, dilation=2)",
        "conv(x(n, 4, 6), w(4, 2, 2), stride=2, group=2)",
    ],
)
def patches_as_product(m: Match, x: Value, weights: Value) -> Result:
    """A convolution whose windows tile the image is a product of its patches and a matrix"""
    kernel, (batch, filters, *places), axes = weights.shape[2:], m.value.shape, x.rank - 2
    tiles = all(k == stride or n == 1 for k, stride, n in zip(kernel, m.attrs["strides"], places, strict=True))
    is_plain = set(m.attrs["pads"]) == {0} and {*m.attrs["dilations"], m.attrs["group"]} == {1}
    if not tiles or not is_plain or set(kernel) == {1} or not is_weighted(m.value):
        return None
    layer = layer_from(m, m.value)
    for axis, (count, k) in enumerate(zip(places, kernel, strict=True), 2):
        x = narrow(x, axis, 0, count * k)
    cut = reshape(x, *x.shape[:2], *(n for pair in zip(places, kernel, strict=True) for n in pair))
    patches = transpose(cut, 0, *range(2, cut.rank, 2), 1, *range(3, cut.rank, 2))
    depth = sizes.product(weights.shape[1:])
    y = apply(
        "MatMul",
        reshape(patches, batch, sizes.product(places), depth),
        transpose(reshape(weights, filters, depth), 1, 0),
    )
    y = biased(y, layer.bias and reshape(layer.bias, sizes.product(layer.bias.shape)))
    return {layer.result: transpose(reshape(y, batch, *places, filters), 0, axes + 1, *range(1, axes + 1))}
