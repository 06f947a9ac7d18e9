"""Which box of its operands a node reads for a box of its result. Index maps tell, so a new operator needs no rule."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from typing import TypeAlias

from tensmith.graph import sizes
from tensmith.graph.nodes import Node, Value
from tensmith.graph.sizes import Atom, Shape, Size
from tensmith.ops.axes import element_parts
from tensmith.ops.registry import Kind, kind_of
from tensmith.ops.tensor import Tensor
from tensmith.ops.window import Window
from tensmith.schedule.lowering import CONVOLUTIONS

Span: TypeAlias = tuple[Size, Size]  # The first position, and the one after the last.
Box: TypeAlias = tuple[Span, ...]

RESAMPLERS = ("Resample", "ResampleManyTaps")


def everything(shape: Shape) -> Box:
    return tuple((0, extent) for extent in shape)


def union(a: Box, b: Box) -> Box:
    return tuple((sizes.minimum(p[0], q[0]), sizes.maximum(p[1], q[1])) for p, q in zip(a, b, strict=True))


def clamped(box: Box, shape: Shape) -> Box:
    return tuple((sizes.clamp(s[0], 0, n), sizes.clamp(s[1], 0, n)) for s, n in zip(box, shape, strict=True))


def _extremes(size: Size, moving: Mapping[Atom, Span]) -> tuple[Size, Size]:
    """The least and the greatest value, or bounds on them. A variable that is not in `moving` takes all its values."""

    def times(a: tuple[Size, Size], b: tuple[Size, Size]) -> tuple[Size, Size]:
        for (low, high), (factor, same) in ((a, b), (b, a)):
            if factor == same and sizes.never_negative(factor):
                return low * factor, high * factor
            if factor == same and sizes.never_negative(-factor):
                return high * factor, low * factor
        corners = [x * y for x in a for y in b]
        return reduce(sizes.minimum, corners), reduce(sizes.maximum, corners)

    def of_atom(atom: Atom) -> tuple[Size, Size]:
        if sizes.is_invariant(atom):
            return sizes.of_atom(atom), sizes.of_atom(atom)
        if atom.op in ("index", "data"):
            first, end = moving.get(atom, (0, atom.args[0]))
            return first, end - 1
        (low, high), *rest = (_extremes(arg, moving) for arg in atom.args)
        if atom.op in ("min", "max"):
            pick = sizes.minimum if atom.op == "min" else sizes.maximum
            return pick(low, rest[0][0]), pick(high, rest[0][1])
        if atom.op == "select":
            return sizes.minimum(rest[0][0], rest[1][0]), sizes.maximum(rest[0][1], rest[1][1])
        if atom.op in ("div", "mod") and rest[0][0] == (divisor := rest[0][1]) and sizes.never_negative(divisor):
            if atom.op == "div":
                return low // divisor, high // divisor
            unbroken = sizes.equal(low // divisor, high // divisor)
            return sizes.select(unbroken, low % divisor, 0), sizes.select(unbroken, high % divisor, divisor - 1)
        least, most = (int(max(min(n, sizes.LARGEST_DIMENSION), -sizes.LARGEST_DIMENSION)) for n in atom.bounds)
        return least, most

    terms = [reduce(times, [(scale, scale), *map(of_atom, monomial)]) for monomial, scale in sizes.terms(size)]
    return sizes.total(low for low, _ in terms), sizes.total(high for _, high in terms)


def _by_index_map(node: Node, box: Box) -> dict[int, Box]:
    position, parts = element_parts(node)
    moving = {atom: span for variable, span in zip(position, box, strict=True) if (atom := sizes.as_atom(variable))}
    found: dict[int, Box] = {}
    for place, indices in ((e.label, e.indices) for e in parts if e.op == "load"):
        read = tuple((low, high + 1) for low, high in (_extremes(index, moving) for index in indices))
        found[place] = union(found[place], read) if place in found else read
    return found


def _convolved(node: Node, box: Box) -> Box:
    x, weights = node.operands[:2]
    window = Window(weights.shape[2:], node.attrs["strides"], node.attrs["dilations"], node.attrs["pads"])
    each = zip(box[2:], window.strides, window.starts, window.spans, strict=True)
    return box[0], (0, x.shape[1]), *((a * step - pad, (b - 1) * step - pad + span) for (a, b), step, pad, span in each)


def _resampled(node: Node, box: Box) -> Box:
    """Positions come from a table. Every mapping but a crop keeps them near i * extent / count."""
    x, table, *weights = node.operands
    axis, taps = node.attrs["axis"], weights[0].shape[1] if weights else 1
    (first, end), extent, count = box[axis], x.shape[axis], table.shape[0]
    places = table.node.operands[0] if table.node else None
    if table.array is not None and isinstance(extent, int) and isinstance(count, int):
        drift = [int(source) - i * extent // count for i, source in enumerate(table.array)] or [0]
        low, high = first * extent // count + min(drift), (end - 1) * extent // count + max(drift) + taps
    elif places and places.node and "crop" not in places.node.attrs.get("mapping", "crop"):
        slack = taps // 2 + 2 + extent // 2**21  # The last term covers the rounding of float32 coordinates.
        low, high = (
            (first - 1) * extent // (count + 1) - slack,
            (end + 1) * extent // sizes.maximum(count - 1, 1) + slack,
        )
    else:
        low, high = 0, extent
    # Taps outside the image read its edge.
    return with_span(box, axis, (sizes.minimum(low, extent - 1), sizes.maximum(high, 1)))


def _reflected(node: Node, box: Box) -> Box:
    def mirrored(span: Span, pad: Size, extent: Size) -> Span:
        first, end = span[0] - pad, span[1] - pad
        return sizes.minimum(first, 2 * extent - 1 - end), sizes.maximum(end, 1 - first)

    return tuple(map(mirrored, box, node.attrs["pads"], node.operands[0].shape))


def _attended(node: Node, box: Box, place: int, value: Value) -> Box:
    """Keys and values are read whole; the queries and the masks, for the same rows."""
    out, read = node.outputs[0], list(everything(value.shape))
    for axis in range(-value.rank, -1):
        if (axis != -2 or place not in (1, 2)) and box[axis] != (0, out.shape[axis]):
            broadcast = 0 if value.shape[axis] == out.shape[axis] else sizes.equal(value.shape[axis], 1)
            read[axis] = sizes.select(broadcast, 0, box[axis][0]), sizes.select(broadcast, 1, box[axis][1])
    return tuple(read)


def reads(node: Node, box: Box) -> dict[int, Box]:
    """By the place of the operand. A box may reach past the operand's edges."""
    operands = {place: value for place, value in enumerate(node.inputs) if value}
    whole = {place: everything(value.shape) for place, value in operands.items()}
    if box == everything(node.outputs[0].shape) and node.op not in CONVOLUTIONS:
        return whole
    if node.op in CONVOLUTIONS:
        return whole | {0: _convolved(node, box)}
    if node.op in RESAMPLERS:
        return whole | {0: _resampled(node, box)}
    if node.op == "Pad" and node.attrs["mode"] == "reflect":
        return {0: _reflected(node, box)}
    if node.op == "FusedAttention":
        return {place: _attended(node, box, place, value) for place, value in operands.items()}
    return whole if kind_of(node) in (Kind.COMPOSITE, Kind.UPDATE) else _by_index_map(node, box)


def window(tensor: Tensor, box: Box) -> Tensor:
    """The part of a tensor inside a box, with positions counted from its corner."""
    if box == everything(tensor.shape):
        return tensor
    shape = tuple(end - first for first, end in box)
    return Tensor(shape, tensor.dtype, lambda *i: tensor[(j + span[0] for j, span in zip(i, box, strict=True))])


def with_span(box: Box, axis: int, span: Span) -> Box:
    return *box[:axis], span, *box[axis + 1 :]
