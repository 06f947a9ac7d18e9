"""Softmax and the norms. Variances are taken about the mean, so a mean of thousands costs no accuracy."""

from collections.abc import Callable
from itertools import islice
from typing import Any

from tensmith.errors import ModelError
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import FLOATS, arithmetic_type
from tensmith.graph.expr import Expr, call, exp, reduce, sqrt, when, where
from tensmith.graph.nodes import Value
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.build import apply, cast, per_channel, reshape, widened
from tensmith.ops.movement import inside
from tensmith.ops.reductions import Term, mean
from tensmith.ops.registry import Kind, alias, composite, operator
from tensmith.ops.tensor import NotNative, Tensor, replaced, resolve_axis

# In search of what decides a norm's layout. Without a limit, a chain of norms would take quadratic time.
_VALUES_LOOKED_BACK = 256


def _rowwise(x: Tensor, first: int, end: int, formula: Callable[[Expr, Shape, Term], Expr]) -> Tensor:
    """`formula(element, extents, term)` sees an element and the row, along axes `first` to `end`, that it is in."""
    if x.dtype not in FLOATS:
        raise ModelError(f"it cannot take {x.dtype}")

    def at(*i: Size) -> Expr:
        result = formula(x[i].widened(), x.shape[first:end], lambda *r: x[(*i[:first], *r, *i[end:])].widened())
        return result.to(x.dtype)

    return Tensor(x.shape, x.dtype, at)


def _mean_square(extents: Shape, term: Term, centre: Expr | None) -> Expr:
    def square(*r: Size) -> Expr:
        deviation = term(*r) if centre is None else term(*r) - centre
        return deviation * deviation

    return mean(extents, square)


def _centre(extents: Shape, term: Term) -> Expr:
    """The mean. Summing distances from the first term keeps the digits that a sum of large terms would round away."""
    first = when(sizes.less(0, sizes.product(extents)), term(*(0,) * len(extents)), 0)
    return first + mean(extents, lambda *r: term(*r) - first)


@operator("Softmax", Kind.REDUCTION)
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    def formula(element: Expr, extents: Shape, term: Term) -> Expr:
        top = reduce("max", extents, term)
        return exp(element - top) * (1 / reduce("add", extents, lambda r: exp(term(r) - top)))

    return _rowwise(x, x.axis(axis), x.axis(axis) + 1, formula)


@operator("LogSoftmax", Kind.REDUCTION)
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    def formula(element: Expr, extents: Shape, term: Term) -> Expr:
        top = reduce("max", extents, term)
        # The largest term is 1. Left out of the sum, it cannot round away what a confident row has besides.
        others = reduce("add", extents, lambda r: where((term(r) - top).equals(0), 0, exp(term(r) - top)))
        ties = reduce("add", extents, lambda r: term(r).equals(top).to(top.dtype))
        return element - top - call("log1p", others + (ties - 1))

    return _rowwise(x, x.axis(axis), x.axis(axis) + 1, formula)


@operator("Standardize", Kind.REDUCTION)
def standardize(x: Tensor, *, axis: int, epsilon: float, centred: bool) -> Tensor:
    """Scales the axes from `axis` on to a mean square of 1, after removing their mean if `centred`."""

    def formula(element: Expr, extents: Shape, term: Term) -> Expr:
        centre = _centre(extents, term) if centred else None
        deviation = element if centre is None else element - centre
        return deviation * (1 / sqrt(_mean_square(extents, term, centre) + epsilon))

    return _rowwise(x, x.axis(axis), x.rank, formula)


@composite("LayerNormalization")
def layer_norm(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    y = apply("Mul", apply("Standardize", x, axis=resolve_axis(axis, x.rank), epsilon=epsilon, centred=True), scale)
    return y if bias is None else apply("Add", y, bias)


@composite("RMSNormalization")
def rms_norm(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Value:
    y = apply("Standardize", x, axis=resolve_axis(axis, x.rank), epsilon=epsilon, centred=False)
    return apply("Mul", cast(y, scale.dtype), scale)


@alias("MeanVarianceNormalization")
def mean_variance_norm(x: Value, *, axes: tuple[int, ...] = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    """ONNX defines it by the mean of squares less the squared mean, which cancels to nothing on a bright image."""
    over, deviation = tuple(sorted({resolve_axis(axis, x.rank) for axis in axes or range(x.rank)})), widened(x)
    for _ in range(2):  # The second mean is the rounding error of the first.
        deviation = apply("Sub", deviation, apply("ReduceMean", deviation, axes=over))
    spread = apply("Sqrt", apply("ReduceMean", apply("Mul", deviation, deviation), axes=over))
    return cast(apply("Div", deviation, apply("Add", spread, epsilon)), x.dtype)


@operator("RowMoments", Kind.REDUCTION)
def row_moments(x: Tensor) -> Tensor:
    """Replaces the last axis by its mean and its variance."""

    def at(*i: Size) -> Expr:
        def term(r: Size) -> Expr:
            return x[(*i[:-1], r)].widened()

        centre = _centre(x.shape[-1:], term)
        return when(sizes.equal(i[-1], 0), centre, _mean_square(x.shape[-1:], term, centre))

    return Tensor((*x.shape[:-1], 2), arithmetic_type(x.dtype), at)


@operator("GroupMoments", Kind.REDUCTION)
def group_moments(rows: Tensor, *, groups: Size, epsilon: float) -> Tensor:
    """From `RowMoments`, each group's mean and inverse deviation, as (batch, groups, 2)."""
    width = rows.shape[1] // groups
    extents = (*rows.shape[2:-1], width)

    def at(n: Size, group: Size, which: Size) -> Expr:
        def moment(order: int) -> Term:
            return lambda *r: rows[(n, group * width + r[-1], *r[:-1], order)]

        centre = _centre(extents, moment(0))
        variance = mean(extents, moment(1)) + _mean_square(extents, moment(0), centre)
        return when(sizes.equal(which, 0), centre, 1 / sqrt(variance + epsilon))

    return Tensor((rows.shape[0], groups, 2), rows.dtype, at)


@operator("SpreadGroups", Kind.REDUCTION)
def spread_groups(moments: Tensor, *, channels: Size, which: int) -> Tensor:
    """One of `GroupMoments` for each channel. It counts as a reduction so that it is stored, and read as vectors."""
    width = channels // moments.shape[1]
    return Tensor((moments.shape[0], channels), moments.dtype, lambda n, c: moments[n, c // width, which])


def group_statistics(x: Value, groups: Size, epsilon: float) -> tuple[Value, Value]:
    """Each channel's mean and inverse deviation, shaped to broadcast. Row by row suits any layout."""
    batch, channels = x.shape[:2]
    facts.require(sizes.equal(channels % groups, 0), "{} channels cannot form {} groups", channels, groups)
    rows = apply("RowMoments", x if x.rank > 2 else reshape(x, batch, channels, 1))
    moments = apply("GroupMoments", rows, groups=groups, epsilon=epsilon)
    spread = replaced((batch, *(1,) * (x.rank - 1)), 1, channels)
    centre, inverse = (reshape(apply("SpreadGroups", moments, channels=channels, which=n), *spread) for n in (0, 1))
    return centre, inverse


@composite("GroupNormalization")
def group_norm(
    x: Value, scale: Value, bias: Value, *, num_groups: Size, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    """`scale` and `bias` are per channel."""
    if x.rank < 2 or num_groups == 0:
        raise ModelError("it needs a batch axis, a channel axis and at least one group")
    centre, inverse = group_statistics(x, num_groups, epsilon)
    y = cast(apply("Mul", apply("Sub", cast(x, centre.dtype), centre), inverse), x.dtype)
    return apply("Add", apply("Mul", y, per_channel(scale, x.rank)), per_channel(bias, x.rank))


def _may_be_channels_last(x: Value) -> bool:
    nearest, seen = [x], {x}
    for value in islice(nearest, _VALUES_LOOKED_BACK):
        if node := value.node:
            if "Conv" in node.op or node.op == "Transpose":
                return True
            nearest += [v for v in node.operands if v.node and v not in seen]
            seen.update(node.operands)
    return False


@composite("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    """Where planes are contiguous, one kernel handles each while it is in cache. Convolutions store channels last."""
    if x.rank > 2 and not _may_be_channels_last(x):
        y = apply("Standardize", x, axis=2, epsilon=epsilon, centred=True)
        return apply("Add", apply("Mul", y, per_channel(scale, x.rank)), per_channel(bias, x.rank))
    return group_norm(x, scale, bias, num_groups=x.shape[1] if x.rank > 1 else 0, epsilon=epsilon)


@alias("BatchNormalization")
def batch_norm(
    x: Value, scale: Value, bias: Value, centre: Value, variance: Value, *, epsilon: float = 1e-5, **mode: Any
) -> Value:
    if mode.get("training_mode") or not mode.get("spatial", 1):
        raise NotNative("it is in training mode, or has statistics for each position")
    wide, rank = arithmetic_type(x.dtype), max(x.rank, 2)
    scale, bias, centre, variance = (per_channel(cast(v, wide), rank) for v in (scale, bias, centre, variance))
    gain = apply("Div", scale, apply("Sqrt", apply("Add", variance, epsilon)))
    return cast(apply("Add", apply("Mul", apply("Sub", cast(x, wide), centre), gain), bias), x.dtype)


@operator("LRN", Kind.REDUCTION)
def local_response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    if x.rank < 2 or size < 1 or x.dtype not in FLOATS:
        raise ModelError(f"it cannot normalize {size} channels of {x.dtype} of rank {x.rank}")

    def at(n: Size, c: Size, *position: Size) -> Expr:
        def square(tap: Size) -> Expr:
            channel = c + tap - (size - 1) // 2
            element = x[(n, channel, *position)].widened()
            return when(inside((channel,), x.shape[1:2]), element * element, 0)

        energy = bias + reduce("add", (size,), square) * (alpha / size)
        return (x[(n, c, *position)].widened() * exp(call("log", energy) * -beta)).to(x.dtype)

    return Tensor(x.shape, x.dtype, at)
