"""Norms that ONNX Runtime has fused with the sum before them."""

from collections.abc import Sequence

from tensmith.frontend.read.binding import contributed
from tensmith.frontend.read.operators.layers import layer_norm
from tensmith.graph.nodes import Value
from tensmith.ops.build import apply


def _total(x: Value, skip: Value, bias: Value | None) -> Value:
    return apply("Add", apply("Add", x, bias) if bias else x, skip)


@contributed("SkipLayerNormalization")
def skip_layer_norm(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    outputs: Sequence[str],
    epsilon: float = 1e-12,
) -> list[Value | None]:
    total = _total(x, skip, bias)
    results = layer_norm(total, gamma, *filter(None, [beta]), outputs=outputs[:3], epsilon=epsilon)
    return [*[*results, None, None][:3], total]


@contributed("SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value | None]:
    total = _total(x, skip, bias)
    return [apply("RMSNormalization", total, gamma, epsilon=epsilon), None, None, total]


@contributed("SimplifiedLayerNormalization", domain="")
def rms_norm(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Value:
    return apply("RMSNormalization", x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
