"""Compute only what is used: a Slice or a Gather moves up, through whatever treats its axis as a batch."""

from collections.abc import Callable, Sequence

from tensmith.graph import sizes
from tensmith.graph.nodes import Value
from tensmith.graph.sizes import Size
from tensmith.ops.axes import Sources, kept_axis, with_extent
from tensmith.ops.build import apply, narrow, reshape
from tensmith.ops.registry import OPERATORS, Kind
from tensmith.ops.tensor import replaced
from tensmith.rewrite.axes import Cut, axis_groups, cuts_of, sliced, static
from tensmith.rewrite.linear import QUANTIZED, channel_axis, is_quantized
from tensmith.rewrite.rounding import (
    EXACT,
)
from tensmith.rewrite.rule import SHARED, Declined, Match, Result, attrs, operands, producer, redo, rule

Select = Callable[[Value, int], Value]

_MIXES = Declined("the operator before it mixes the positions on that axis")
# Slices of one value move together. Where there are more, as in an unrolled loop, only one of them tries.
_FEW_READERS = 16


def _sources(y: Value, axis: int) -> Sources | Declined | None:
    node = producer(y)
    if node.op not in OPERATORS or len(node.outputs) > 1:
        return None
    if node.op in ("MatMul", "Conv") and axis == channel_axis(y) and is_quantized(y):
        return QUANTIZED
    if "strides" in node.attrs and axis > 1:  # Other runtimes refuse a window over an axis that a cut has left empty.
        return _MIXES
    sources = kept_axis(node, axis)
    if sources is None and OPERATORS[node.op].kind is Kind.ELEMENTWISE:
        return Declined("an operand may or may not be broadcast along that axis")
    if sources and node.op in ("QuantizeLinear", "DequantizeLinear") and set(sources[1:]) != {None}:
        return None  # Scales are left whole, for the integer kernels to find.
    return sources or _MIXES


def _selected_first(y: Value, axis: int, sources: Sources, count: Size, select: Select) -> Value:
    each = zip(producer(y).inputs, sources, strict=True)
    return with_extent(producer(y), [x if x is None or own is None else select(x, own) for x, own in each], axis, count)


def _cropped_convolution(y: Value, axis: int, cut: Cut) -> Value | None:
    """Reads only the windows that the chosen positions need."""
    (x, weights), window, place = operands(y), attrs(y), axis - 2
    (start, count, step), stride, pads = cut, window["strides"][place], list(window["pads"])
    span = (weights.shape[axis] - 1) * window["dilations"][place] + 1
    before, after = place, place + x.rank - 2
    if not isinstance(step, int) or step < 1 or not isinstance(span, int):
        return None
    # Other runtimes refuse to convolve an empty axis, which the cut may make of a small input.
    smallest = [sizes.evaluate(size, lambda _: 1) for size in (count, y.shape[axis])]
    if smallest[0] < min(smallest[1], 1):
        return None
    if span == 1 and pads[before] == pads[after] == 0:
        chosen = narrow(x, axis, start * stride, count, step * stride)
        return redo(y, chosen, weights, strides=replaced(window["strides"], place, 1))
    if numbers := static(start, count, x.shape[axis], pads[before]):
        low = numbers[0] * stride - numbers[3]
        high = low + (numbers[1] - 1) * step * stride + span
        first, end = max(low, 0), min(high, numbers[2])
        if not numbers[1] or first >= end:
            return None
        x, pads[before], pads[after] = narrow(x, axis, first, end - first), first - low, high - end
    elif start != 0:
        return None
    result = redo(y, x, weights, strides=replaced(window["strides"], place, stride * step), pads=tuple(pads))
    return result if result.shape[axis] == count else None


def _sliced_parts(y: Value, axis: int, cut: Cut) -> Value | None:
    """Takes from each part of a Concat what the cut covers."""
    numbers, pieces, offset = static(*cut), [], 0
    if not numbers or numbers[2] < 1 or numbers[1] < 1:
        return None
    position, remaining, step = numbers
    for part in operands(y):
        if not isinstance(extent := part.shape[axis], int):
            return None
        if (count := min(remaining, -((position - offset - extent) // step))) > 0:
            pieces.append(narrow(part, axis, position - offset, count, step))
            position, remaining = position + count * step, remaining - count
        if not remaining:
            break
        offset += extent
    return redo(y, *pieces) if len(pieces) > 1 else pieces[0]


def _sliced_run(y: Value, axis: int, cut: Cut) -> Value | None:
    """Where a Reshape has split an axis, a run of the leading part is a longer run of the whole."""
    x, (start, count, step) = operands(y)[0], cut
    for own, parts in axis_groups(x.shape, y.shape):
        if len(own) == 1 and parts[:1] == [axis] and (step == 1 or count == 1):
            inner = sizes.product(y.shape[a] for a in parts[1:])
            return reshape(narrow(x, own[0], start * inner, count * inner), *replaced(y.shape, axis, count))
    return None


def _slice_first(y: Value, axis: int, cut: Cut) -> Value | Declined | None:
    sources = _sources(y, axis)
    if isinstance(sources, list):
        return _selected_first(y, axis, sources, cut[1], lambda x, own: narrow(x, own, *cut))
    if y.op == "Conv" and axis > 1:
        return _cropped_convolution(y, axis, cut)
    special = {"Concat": _sliced_parts, "Reshape": _sliced_run}.get(str(y.op))
    return special(y, axis, cut) if special else sources


def _hull(cuts: Sequence[Cut | None]) -> Cut | None:
    """The shortest run that covers several cuts."""
    known = [numbers for cut in cuts if cut and (numbers := static(*cut)) and min(numbers[1:]) > 0]
    if len(known) < len(cuts):
        return None
    start = min(first for first, _, _ in known)
    return start, max(first + (count - 1) * step for first, count, step in known) + 1 - start, 1


_ATTENTION = "FusedAttention(x(n, 2, 5, c), x(n, 2, b, c), x(n, 2, b, 4), x(n, 1, 1, b), flags(5, b), scale=0.5)"


@rule(
    "Slice(y)",
    rounding=EXACT,
    examples=[
        "(x(n, 5, a) * x(5, 1) + x(a))[:, 1:3]",
        "Where(flags(n, 1), x(n, 6), x(6))[:, ::-2]",
        "(x(n, 5, a) @ w(a, 4))[:, :1]",
        "(x(n, 5, a) @ w(a, 4))[:, :, 1:3]",
        "(x(4, 1, a, b) @ x(3, b, c))[1:3]",
        "LayerNormalization(x(n, 5, a), w(a), w(a))[:, 2:3]",
        "Softmax(x(5, a))[::2]",
        "QuantizeLinear(Cast(x(4, a), to=f32), Cast(gain(a), to=f32))[1:3]",
        f"{_ATTENTION}[:, :, 1:2]",
        f"{_ATTENTION}[:, 1:]",
        f"{_ATTENTION}[:, :, :, 1:]",
        "x(n, 5, a).transpose(1, 2, 0)[3:]",
        "x(n, 5, a, b).reshape(n, 1, 5, a * b)[:, :, :2]",
        "x(n, 4 * a).reshape(n, 4, a)[:, 1:3]",
        "Expand(x(a, 1), shape=(a, 6))[:, 2:]",
        "Concat(x(n, 3), x(n, 1), x(n, 4), axis=1)[:, 2::2]",
        "Concat(x(3, a), x(n, a), axis=0)[:2]",
        "Concat(x(4, a), x(4, b), axis=1)[1:3]",
        "Gather(w(9, a), ids(9, n, 5))[:, :1]",
        "Gather(x(a, 9, 4), ids(9, 2, 3), axis=1)[:, :, :, 1:]",
        "mean(x(a, b, 5), 1, keepdims=0)[:, 1:]",
        "Pad(x(4, a), pads=(0, 1, 0, 2))[1:]",
        "maxpool(x(n, 4, 5), 2, 2)[:, 1:]",
        "GroupNormalization(x(3, 4, a), w(4), w(4), num_groups=2)[1:]",
        "conv(x(n, a, 6), w(4, a, 3))[:, 1:3]",
        "Slice(conv(x(n, a, 9, 7), w(b, a, 3, 3), pad=1), axes=(2, 3), starts=(0, 1), counts=(5, 2), steps=(2, 3))",
        "conv(x(n, 2, 17), w(4, 1, 3), pad=2, stride=2, dilation=2, group=2)[:, :, 2::3]",
        "conv(x(1, a, n), w(b, a, 3), pad=1)[:, :, ::2]",
        "conv(x(n, a, 9), w(b, a, 1), stride=2)[:, :, 1:4]",
        "(y := Relu(x(n, 9)))[:, 1:2], y[:, 2:6:2]",
    ],
    near_misses=[
        "LayerNormalization(x(n, 5), w(5))[:, :2]",
        "LayerNormalization(x(n, 5, a), w(5, a), axis=1)[:, :2]",
        "Softmax(x(a, 5))[:, :2]",
        "QuantizeLinear(Cast(x(a, 4), to=f32), Cast(gain(4), to=f32))[:, 1:3]",
        "GroupNormalization(x(n, 4, 5), w(4), w(4), num_groups=2)[:, :, :2]",
        "x(n, 4 * a).reshape(n, a, 4)[:, :, 1:3]",
        "conv(x(n, 4, 6), w(4, 2, 3), group=2)[:, :2]",
        "Pad(x(4, a), pads=(1, 0, 1, 0))[1:]",
        "FusedAttention(x(n, 4, a, c), x(n, 2, b, c), x(n, 2, b, d), scale=0.5)[:, 1:]",
        "(y := Relu(x(n, 5)))[:, :1], y",
        "(y := Relu(x(n, 5)))[:, :1], y[:, 1:]",
    ],
)
def slice_first(m: Match, y: Value) -> Result:
    """f(x)[rows] == f(x[rows]), where f treats each row on its own or reads a window round it"""
    if y.node is None or (len(m.users[y]) > _FEW_READERS and m.node is not next(iter(m.users[y]))):
        return None
    readers = [reader.outputs[0] for reader in m.users[y] if reader.op == "Slice"]
    if len(readers) < len(m.users[y]):
        return SHARED
    part, refusal, remaining = y, None, {reader: cuts_of(reader) for reader in readers}
    for axis, own in cuts_of(m.value).items():
        cut = own if len(readers) == 1 else _hull([cuts.get(axis) for cuts in remaining.values()])
        if cut is None or (len(readers) > 1 and cut[1] == y.shape[axis]) or part.op != y.op:
            continue
        if not isinstance(smaller := _slice_first(part, axis, cut), Value):
            refusal = refusal or smaller
            continue
        part = smaller
        for cuts in remaining.values():
            start, count, step = cuts.pop(axis)
            if len(readers) > 1:
                cuts[axis] = (start - cut[0], count, step)
    return refusal if part is y else {reader: sliced(part, cuts) for reader, cuts in remaining.items()}


@rule(
    "Gather(y, indices)",
    rounding=EXACT,
    examples=[
        "Gather(x(n, 7, a) @ w(a, b), ids(7, 2, 2), axis=1)",
        "Gather(x(n, 7) + x(n, 1), ids(7), axis=-1)",
        "Gather(LayerNormalization(x(7, a), w(a)), ints([5, 0, 1]))",
    ],
    near_misses=["Gather(Softmax(x(a, 7)), ids(7, 2), axis=1)", "Gather(Expand(x(1, a), shape=(7, a)), ids(7, 2))"],
)
def gather_first(m: Match, y: Value, indices: Value) -> Result:
    """f(x)[indices] == f(x[indices]), where f treats each row on its own"""
    axis, count = m.attrs["axis"] % y.rank, sizes.product(indices.shape)
    if y.node is None:
        return None
    if m.shared(y):
        return SHARED
    if not isinstance(sources := _sources(y, axis), list):
        return None
    if all(own is None for own in sources):
        return Declined("nothing would be left to check the indices")
    flat = reshape(indices, count)
    part = _selected_first(y, axis, sources, count, lambda x, own: apply("Gather", x, flat, axis=own))
    return reshape(part, *m.value.shape)


def _only_subsamples(reader: Value, x: Value) -> tuple[int, ...] | None:
    """The strides of a window of one element that skips positions of `x`."""
    if reader.op not in ("Conv", "MaxPool", "AveragePool") or operands(reader)[0] is not x:
        return None
    window = attrs(reader)
    kernel = operands(reader)[1].shape[2:] if reader.op == "Conv" else window["kernel_shape"]
    is_plain = set(kernel) == {1} and set(window["pads"]) == {0} and not window.get("ceil_mode")
    return tuple(window["strides"]) if is_plain and max(window["strides"]) > 1 else None


@rule(
    "(Conv | MaxPool | AveragePool)(x, ...)",
    rounding=EXACT,
    examples=["conv(y := Relu(x(n, a, 7, 6)), w(b, a, 1, 1), stride=2), maxpool(y, 1, 2)"],
    near_misses=["conv(y := Relu(x(n, a, 7)), w(b, a, 1), stride=2), conv(y, w(b, a, 3), stride=2)"],
)
def stride_as_slice(m: Match, x: Value) -> Result:
    """A strided window of one element reads x[..., ::s, ::s], and that Slice can move up"""
    if x.node is None or (strides := _only_subsamples(m.value, x)) is None:
        return None
    if not all(reader.outputs and _only_subsamples(reader.outputs[0], x) == strides for reader in m.users[x]):
        return SHARED
    part = sliced(x, {axis: (0, m.value.shape[axis], step) for axis, step in enumerate(strides, 2) if step > 1})
    readers = [reader.outputs[0] for reader in m.users[x]]
    return {y: redo(y, part, operands(y)[1], strides=(1,) * len(strides)) if y.op == "Conv" else part for y in readers}
