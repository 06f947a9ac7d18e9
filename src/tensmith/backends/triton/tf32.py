"""Rounding to TF32. Tensor cores just ignore a float32's last 13 bits, which makes every product too small."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tensmith.graph import expr
from tensmith.graph.dtypes import FLOAT32, INT32, Array
from tensmith.graph.expr import Expr
from tensmith.schedule.storage import View
from tensmith.schedule.weights import unchanged

_DROPPED = 13
_ALMOST_HALF, _KEPT = (1 << _DROPPED - 1) - 1, -1 << _DROPPED


def _pieces(array: Array) -> Iterator[Array]:
    for piece in unchanged(array):
        bits = np.ascontiguousarray(piece, FLOAT32).view(INT32)
        nearest = (bits + _ALMOST_HALF + (bits >> _DROPPED & 1) & _KEPT).view(FLOAT32)
        yield np.where(np.isnan(piece), np.float32("nan"), nearest)


def rounded_weights(view: View) -> View:
    """Rounded once, as they are packed."""
    assert view.buffer.contents
    return replace(view, buffer=replace(view.buffer, contents=replace(view.buffer.contents, form=_pieces)))


def rounded(x: Expr) -> Expr:
    """To the nearest, and halves to even. The carry could turn a NaN into a zero."""
    if x.op == "load" and x.label.contents and x.label.contents.form is _pieces:
        return x
    bits = expr.bitcast(x, INT32)
    nearest = expr.bitcast(bits + _ALMOST_HALF + (bits >> _DROPPED & 1) & _KEPT, FLOAT32)
    return expr.where(x.equals(x), nearest, float("nan"))
