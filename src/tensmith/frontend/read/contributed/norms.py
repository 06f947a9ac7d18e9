"""Norms that ONNX Runtime has fused with the sum before them, or the gate after them."""

from collections.abc import Sequence

from tensmith.errors import ModelError, quoted
from tensmith.frontend.read.binding import contributed
from tensmith.frontend.read.contributed.activations import biased, silu
from tensmith.frontend.read.scope import Scope
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import FLOAT32, FLOAT64
from tensmith.graph.nodes import Value, constant
from tensmith.ops.build import apply, cast, per_channel, reshape, transpose
from tensmith.ops.tensor import resolve_axis


def _inverse_rms(x: Value, axis: int, epsilon: float) -> Value:
    wide = x if x.dtype == FLOAT64 else cast(x, FLOAT32)
    square = apply("ReduceMean", apply("Mul", wide, wide), axes=tuple(range(resolve_axis(axis, x.rank), x.rank)))
    return apply("Reciprocal", apply("Sqrt", apply("Add", square, epsilon)))


@contributed("LayerNormalization", domain="", any_type=True)
def layer_norm(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    scope: Scope,
    outputs: Sequence[str],
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    """ONNX Runtime had it before opset 17 did. There the norm could change type, to that of its scale."""
    attrs = {"axis": axis, "epsilon": epsilon, "stash_type": stash_type}
    operands = cast(x, scale.dtype), scale, bias
    return scope.standard_outputs("LayerNormalization", operands, 3 if any(outputs[1:]) else 1, attrs)


@contributed("SimplifiedLayerNormalization", domain="", any_type=True)
def rms_norm(
    x: Value,
    scale: Value,
    *,
    scope: Scope,
    outputs: Sequence[str],
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value | None]:
    y = scope.standard("RMSNormalization", x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    return [y, _inverse_rms(x, axis, epsilon) if any(outputs[1:]) and x.is_native else None]


@contributed("SkipLayerNormalization", any_type=True)
def skip_layer_norm(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    scope: Scope,
    outputs: Sequence[str],
    epsilon: float = 1e-12,
) -> list[Value | None]:
    total = biased(scope, biased(scope, x, bias), skip)
    results = layer_norm(total, gamma, beta, scope=scope, outputs=outputs[:3], epsilon=epsilon)
    return [*[*results, None, None][:3], total]


@contributed("SkipSimplifiedLayerNormalization", any_type=True)
def skip_rms_norm(
    x: Value,
    skip: Value,
    gamma: Value,
    bias: Value | None = None,
    *,
    scope: Scope,
    outputs: Sequence[str],
    epsilon: float = 1e-12,
) -> list[Value | None]:
    total = biased(scope, biased(scope, x, bias), skip)
    y, inverse = rms_norm(total, gamma, scope=scope, outputs=outputs[:3], epsilon=epsilon)
    return [y, inverse and apply("Expand", constant(0, inverse.dtype), shape=inverse.shape), inverse, total]


@contributed("GatedRMSNorm")
def gated_rms_norm(x: Value, scale: Value, gate: Value, *, activation: str = "silu", epsilon: float = 1e-5) -> Value:
    """Each run along the last axis that is as long as the scale is normalized on its own."""
    if activation not in ("silu", "swish", "sigmoid") or scale.rank != 1:
        raise ModelError(f"it needs a vector of scales and a known activation, and has {quoted(activation)}")
    (width,) = scale.shape
    facts.require(sizes.equal(x.shape[-1] % width, 0), "a width of {} does not hold runs of {}", x.shape[-1], width)
    y = apply("RMSNormalization", reshape(x, *x.shape[:-1], x.shape[-1] // width, width), scale, epsilon=epsilon)
    return apply("Mul", reshape(y, *x.shape), apply("Sigmoid", gate) if activation == "sigmoid" else silu(gate))


def channels_first(x: Value) -> Value:
    return transpose(x, 0, x.rank - 1, *range(1, x.rank - 1))


def channels_to_last(x: Value) -> Value:
    return transpose(x, 0, *range(2, x.rank), 1)


@contributed("GroupNorm", "SkipGroupNorm")
def group_norm(
    x: Value,
    gamma: Value,
    beta: Value,
    skip: Value | None = None,
    bias: Value | None = None,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> list[Value]:
    if x.rank < 3 or groups < 1 or activation not in (0, 1):
        raise ModelError("it needs images, at least one group, and an activation of 0 or 1")
    inward, outward = (channels_first, channels_to_last) if channels_last else (lambda v: v,) * 2
    total = inward(x)
    if skip:
        total = apply(
            "Add", total, reshape(skip, *skip.shape, *(1,) * (x.rank - 2)) if skip.rank == 2 else inward(skip)
        )
    if bias:
        total = apply("Add", total, per_channel(bias, x.rank))
    y = apply(
        "GroupNormalization", total, cast(gamma, x.dtype), cast(beta, x.dtype), num_groups=groups, epsilon=epsilon
    )
    return [outward(silu(y) if activation else y), outward(total)]
