"""Operators that were experimental before opset 10, and that converters of the time wrote."""

from tensmith.errors import ModelError
from tensmith.frontend.read.binding import contributed
from tensmith.frontend.read.contributed.activations import biased
from tensmith.frontend.read.scope import Scope
from tensmith.graph import facts, sizes
from tensmith.graph.nodes import Value, constant
from tensmith.ops.build import apply, cast, narrow, per_channel, widened


@contributed("Affine", domain="", any_type=True)
def affine(x: Value, *, scope: Scope, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return scope.standard("Add", scope.standard("Mul", x, alpha), beta)


@contributed("Scale", domain="", any_type=True)
def scaled(x: Value, *, scope: Scope, scale: float = 1.0) -> Value:
    return scope.standard("Mul", x, scale)


@contributed("ThresholdedRelu", domain="", any_type=True)
def thresholded_relu(x: Value, *, scope: Scope, alpha: float = 1.0) -> Value:
    return scope.standard("ThresholdedRelu", x, alpha=alpha)


@contributed("ImageScaler", domain="")
def image_scaler(x: Value, *, scope: Scope, scale: float = 1.0, bias: tuple[float, ...] = ()) -> Value:
    if x.rank != 4:
        raise ModelError(f"it takes images of rank 4, not {x.rank}")
    if bias:
        facts.same(x.shape[1], len(bias), "the numbers of channels and of biases")
    return biased(scope, apply("Mul", x, scale), per_channel(constant(bias, x.dtype), 4) if bias else None)


@contributed("Crop", domain="")
def crop(x: Value, *, border: tuple[int, ...], scale: tuple[int, ...] = ()) -> Value:
    """The border is left, top, right and bottom. A `scale` is a height and width, which replace the last two."""
    if x.rank != 4 or len(border) != 4 or len(scale) not in (0, 2) or min(*border, *scale) < 0:
        raise ModelError("it needs images of rank 4, four borders, and a scale of two sizes or none")
    left, top, right, bottom = border
    counts = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    for axis, start, count in zip((2, 3), (top, left), counts, strict=True):
        fits = sizes.all_of(sizes.at_least(count, 0), sizes.at_least(x.shape[axis], start + count))
        facts.require(fits, "a side of {} is too short for the crop", x.shape[axis])
        x = narrow(x, axis, start, sizes.maximum(count, 0))
    return x


@contributed("DynamicSlice", domain="", any_type=True)
def dynamic_slice(x: Value, starts: Value, ends: Value, axes: Value | None = None, *, scope: Scope) -> Value:
    return scope.standard("Slice", x, starts, ends, axes)


@contributed("MeanVarianceNormalization", domain="")
def mean_variance_norm(x: Value, *, across_channels: int = 0, normalize_variance: int = 1) -> Value:
    axes = tuple(axis for axis in range(x.rank) if across_channels or axis != 1)
    if normalize_variance:
        return apply("MeanVarianceNormalization", x, axes=axes)
    return cast(apply("Sub", widened(x), apply("ReduceMean", widened(x), axes=axes)), x.dtype)
