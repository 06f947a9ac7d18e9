"""Convolutions in cheaper forms."""

from tensmith.graph import sizes
from tensmith.graph.nodes import Value
from tensmith.rewrite.constants import uniform
from tensmith.rewrite.rule import Declined, Match, Result, attrs, operands, redo, rule


@rule(
    "Conv(padded := Pad(x, ...), weights)",
    always=True,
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
