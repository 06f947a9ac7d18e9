"""Norms and dropout: their optional outputs, and the forms that older opsets gave them."""

from collections.abc import Sequence
from typing import Any

from tensmith.errors import ModelError
from tensmith.frontend.onnx_types import dtype_of
from tensmith.frontend.read.binding import reader
from tensmith.graph import sizes
from tensmith.graph.dtypes import BFLOAT16, BOOL, FLOAT32, FLOAT64
from tensmith.graph.nodes import Value, constant
from tensmith.ops.build import apply, cast, reshape
from tensmith.ops.dropout import dropped, random_key
from tensmith.ops.tensor import resolve_axis


def _moments(x: Value, axes: tuple[int, ...]) -> tuple[Value, Value]:
    wide = x if x.dtype == FLOAT64 else cast(x, FLOAT32)
    centre = apply("ReduceMean", wide, axes=axes)
    return centre, apply("ReduceMean", apply("Pow", apply("Sub", wide, centre), 2), axes=axes)


@reader("LayerNormalization")
def layer_norm(
    x: Value, *affine: Value, outputs: Sequence[str], axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    y = apply("LayerNormalization", x, *affine, axis=axis, epsilon=epsilon, stash_type=stash_type)
    if not any(outputs[1:]) or (stash := dtype_of(stash_type)) not in (FLOAT32, FLOAT64, BFLOAT16):
        return [y]
    centre, variance = _moments(x, tuple(range(resolve_axis(axis, x.rank), x.rank)))
    inverse = apply("Reciprocal", apply("Sqrt", apply("Add", variance, epsilon)))
    return [y, cast(centre, stash), cast(inverse, stash)]


@reader("GroupNormalization")
def group_norm(x: Value, scale: Value, bias: Value, *, version: int, num_groups: int, **attrs: Any) -> Value:
    if version < 21 and x.rank > 1 and num_groups > 0:  # Scale and bias were for each group.
        spread = (
            apply("Expand", reshape(v, num_groups, 1), shape=(1, x.shape[1] // num_groups)) for v in (scale, bias)
        )
        scale, bias = (reshape(v, x.shape[1]) for v in spread)
    return apply("GroupNormalization", x, scale, bias, num_groups=num_groups, **attrs)


@reader("BatchNormalization")
def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    centre: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Value]:
    if not spatial and x.rank > 2 and scale.rank > 1:  # Each position has statistics of its own, like a channel.
        flat = reshape(x, x.shape[0], sizes.product(x.shape[1:]))
        return [reshape(apply("BatchNormalization", flat, scale, bias, centre, variance, epsilon=epsilon), *x.shape)]
    if not training_mode:
        return [apply("BatchNormalization", x, scale, bias, centre, variance, epsilon=epsilon)]
    seen = [reshape(moment, *centre.shape) for moment in _moments(x, (0, *range(2, x.rank)))]
    running = (
        apply("Add", apply("Mul", old, momentum), apply("Mul", cast(new, old.dtype), 1 - momentum))
        for old, new in zip((centre, variance), seen, strict=True)
    )
    return [apply("BatchNormalization", x, scale, bias, *seen, epsilon=epsilon), *running]


@reader("Dropout")
def dropout(
    x: Value,
    fraction: Value | None = None,
    training: Value | None = None,
    *,
    version: int,
    seed: int | None = None,
    **unused: Any,
) -> list[Value]:
    def known_zero(value: Value | None) -> bool:
        return value is not None and value.array is not None and not value.array.any()

    if training is None or known_zero(training) or known_zero(fraction):
        return [x, apply("Expand", constant(1, BOOL if version >= 10 else x.dtype), shape=x.shape)]
    ratio = constant(0.5, FLOAT32) if fraction is None else reshape(fraction)
    ratio = apply("Where", reshape(training), ratio, 0)
    if ratio.array is not None and not 0 <= ratio.array <= 1:
        raise ModelError(f"its ratio must be from 0 to 1, not {float(ratio.array):g}")
    return list(dropped(x, random_key(ratio, seed), ratio))
