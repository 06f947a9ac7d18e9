"""Weights as small integers and scales."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from tensmith.graph.dtypes import FLOAT16, FLOAT32, INT8, Array
from tensmith.tools.compress.layers import Layer
from tensmith.tools.compress.moments import Moments
from tensmith.tools.compress.rows import RowForm
from tensmith.tools.compress.statistics import Grid

INT4 = np.dtype(ml_dtypes.int4)
BLOCK = 32  # int4 weights that share a scale.

# Without VNNI, x86 adds two neighbouring products of a byte and a weight in 16 bits, and saturates. That is exact
# while the two weights add up to at most this: 255 * 128 < 2**15.
PAIR_LIMIT = 128
# A row of a table gets a scale of its own from this length on, where that adds a sixteenth to its size.
_LONG_ROW = 64
# The errors of earlier blocks of this many rows reach a block in one matrix product, not one for each row.
_FEEDBACK_BLOCK = 64
# Its product with an activation's scale must still be a normal float32.
_SMALLEST_SCALE = 1e-30
# The sizes between which float16 keeps six bits of a scale.
_HALF_SCALES = 2.0**-18, 2.0**15
# The levels, of -8 to 7, at which a block's largest weight is tried. With 16 it pays to clip it a little.
_LEVELS = (-8, -8.5, -9.1, -7.5, 7, 7.6)
# A table that is tied to a product is rounded as if this share of the inputs' variance were their own, unrelated.
_FOR_LOOKUPS = 0.3


@dataclass(frozen=True)
class Quantized:
    """The operands and the attributes of a DequantizeLinear. `bias` is the layer's, corrected for the rounding."""

    integers: Array
    scales: Array
    axis: int = 0
    block: int = 0
    bias: Array | None = None

    def transposed(self) -> Quantized:
        return replace(self, integers=self.integers.T, scales=self.scales.T, axis=1 - self.axis)


def in_blocks(layer: Layer) -> bool:
    """Whether it can be stored in int4. A block may not span two taps of a convolution."""
    if not layer.is_product:
        return layer.role == "table" and layer.weight.ndim == 2 and layer.weight.shape[1] >= BLOCK
    return layer.channels >= BLOCK and (layer.role == "MatMul" or layer.channels % BLOCK == 0)


def round_to_int4(layer: Layer, moments: Moments | None, is_tied: bool = False) -> Quantized:
    if not layer.is_product:
        scales = _block_scales(layer.weight.T[None], None)[0].T
        integers = np.rint(layer.weight / np.repeat(scales, BLOCK, 1)[:, : layer.weight.shape[1]]).clip(-8, 7)
        return Quantized(integers.astype(INT8).astype(INT4), scales, 1, BLOCK)
    matrix, covariance = _aim(layer, moments, is_tied)
    variances = None if covariance is None else np.einsum("gii->gi", covariance)
    scales, axis = _block_scales(matrix, variances), int(layer.role == "Conv")
    steps = np.repeat(scales.astype(FLOAT32), BLOCK, 1)[:, : layer.depth]
    integers = _rounded(matrix, steps, covariance, -8, 7, paired=False)
    scales = layer.weight_of(steps).take(range(0, layer.channels, BLOCK), axis).astype(scales.dtype)
    bias = moments.bias_for(integers * steps) if moments else layer.bias
    return Quantized(layer.weight_of(integers.astype(INT8)).astype(INT4), scales, axis, BLOCK, bias)


def round_product(
    layer: Layer,
    moments: Moments | None,
    rounding: Grid | RowForm | None = None,
    per_tensor: bool = False,
    is_tied: bool = False,
) -> Quantized:
    """To int8. If the input has a `rounding`, no pair of weights can saturate a kernel, and the bias fits in int32."""
    (matrix, covariance), form = _aim(layer, moments, is_tied), rounding if isinstance(rounding, RowForm) else RowForm()
    gains = np.ones((layer.depth, 1), FLOAT32) if form.gains is None else form.gains[:, None]
    matrix, covariance = matrix * gains, None if covariance is None else covariance / gains / gains.T
    narrow = rounding is not None and not layer.is_depthwise
    # With an odd number of channels, which weights of a convolution pair up depends on how it is packed.
    paired = narrow and (layer.role == "MatMul" or layer.channels % 2 == 0)
    limit = PAIR_LIMIT // 2 if narrow and not paired else 127
    scales = np.abs(matrix).max(1, keepdims=True) / limit
    if paired:
        sums = np.abs(matrix[:, :-1:2] + matrix[:, 1::2]).max(1, keepdims=True, initial=0)
        scales = np.maximum(scales, sums / PAIR_LIMIT)
    if isinstance(rounding, Grid):  # The bias may take a quarter of int32's range, and its correction as much again.
        scales = np.maximum(scales, np.abs(layer.bias).reshape(scales.shape) / rounding.scale / 2**29)
    scales = _usable(np.full_like(scales, scales.max()) if per_tensor else scales)
    integers = _rounded(matrix, np.broadcast_to(scales, matrix.shape), covariance, -limit, limit, paired)
    effective = integers * scales / gains if moments else layer.matrix
    bias = moments.bias_for(effective) if moments else layer.bias
    return Quantized(
        layer.weight_of(integers.astype(INT8)),
        scales.ravel()[0] if per_tensor else scales.ravel(),
        axis=0 if layer.role == "Conv" else 1,
        bias=bias if form.shift is None else bias + form.shift @ effective[0],
    )


def _aim(layer: Layer, moments: Moments | None, is_tied: bool) -> tuple[Array, Array | None]:
    """The matrix to be near to, and the covariance that says what near means."""
    if not moments:
        return np.ascontiguousarray(layer.matrix), None
    covariance = moments.covariance
    if is_tied:
        covariance = covariance + _FOR_LOOKUPS * np.median(np.einsum("gii->gi", covariance)) * np.eye(layer.depth)
    return moments.aim, covariance.astype(FLOAT32, copy=False)


def round_stored(layer: Layer, per_tensor: bool = False) -> Quantized:
    """A table, or a weight that is only kept in int8."""
    weight = layer.weight
    # The outputs of a transposed convolution or a recurrent layer, or the rows of a table, come first.
    preferred = (1, 0) if layer.role == "other" and weight.ndim > 2 else (0, weight.ndim - 1)
    fitting = [axis for axis in preferred if weight.ndim > 1 and weight.size >= _LONG_ROW * weight.shape[axis] > 0]
    axis = None if per_tensor else next((axis for axis in fitting if weight.shape[axis] > 1), None)
    others = tuple(other for other in range(weight.ndim) if other != axis)
    scales = _usable(np.abs(weight).max(others, keepdims=True) / 127)
    integers = np.rint(weight / scales).astype(INT8)
    return Quantized(integers, scales.reshape(() if axis is None else -1), axis or 0)


def _usable(scales: Array) -> Array:
    """Weights that are all 0 take any scale, and one like the others keeps the bias precise."""
    return np.where(scales > _SMALLEST_SCALE, scales, max(float(scales.max()) * 1e-3, 1e-12)).astype(FLOAT32)


def _block_scales(matrix: Array, variances: Array | None) -> Array:
    """For int4, as (groups, blocks, columns). A weight's error counts by how much its input varies."""
    groups, depth, columns = matrix.shape
    weights = np.ones((groups, depth), FLOAT32) if variances is None else np.sqrt(variances)
    found = np.empty((groups, -(-depth // BLOCK), columns), FLOAT32)
    for n in range(found.shape[1]):
        block, own = np.ascontiguousarray(matrix[:, n * BLOCK :][:, :BLOCK]), weights[:, None, n * BLOCK :][..., :BLOCK]
        high, low = block.max(1, keepdims=True), block.min(1, keepdims=True)
        largest = np.where(high > -low, high, low)
        tried = [np.where(abs(largest) > _SMALLEST_SCALE, largest / np.float32(level), 1) for level in _LEVELS]
        errors = [own @ np.square(np.rint(block / s).clip(-8, 7) * s - block) for s in tried]
        found[:, n] = np.choose(np.argmin(errors, 0), tried)[:, 0]
    sizes = np.abs(found)
    return found.astype(FLOAT16) if _HALF_SCALES[0] <= sizes.min() <= sizes.max() <= _HALF_SCALES[1] else found


def _rounded(matrix: Array, steps: Array, covariance: Array | None, low: int, high: int, paired: bool) -> Array:
    """Whole floats. With `paired`, rows 2k and 2k + 1 add up to at most PAIR_LIMIT."""

    def nearest(row: Array, before: Array | None) -> Array:
        if before is None:
            return np.asarray(np.rint(row).clip(low, high))
        least, most = np.maximum(-PAIR_LIMIT - before, low), np.minimum(PAIR_LIMIT - before, high)
        return np.asarray(np.rint(row).clip(least, most))

    if covariance is not None:
        # The inputs that vary most go first, while many are left to make up for them.
        order = np.arange(matrix.shape[1]) if paired else np.argsort(-np.einsum("gii->i", covariance), kind="stable")
        ordered = matrix[:, order], steps[:, order], covariance[:, order][:, :, order]
        return np.asarray(_with_feedback(*ordered, nearest, paired)[:, np.argsort(order)])
    integers = nearest(matrix / steps, None)
    if paired:
        integers[:, 1::2] = nearest(integers[:, 1::2], integers[:, :-1:2])
    return integers


def _with_feedback(
    matrix: Array, steps: Array, covariance: Array, nearest: Callable[[Array, Array | None], Array], paired: bool
) -> Array:
    """Rounds row by row. Each makes up for the errors of those before it, as far as their inputs are correlated.

    With covariance = U D U^T and U unit upper triangular, the error in the outputs is |D^(1/2) U^T errors|. So row k
    aims at its own weights plus U[:k, k] @ errors[:k]. This is GPTQ, in a form that needs no inverse.
    """
    upper = np.linalg.cholesky(covariance[:, ::-1, ::-1])[:, ::-1, ::-1]
    feedback = np.ascontiguousarray((upper / np.einsum("gii->gi", upper)[:, None]).mT)
    integers, errors = np.empty_like(matrix), np.empty_like(matrix)
    for start in range(0, matrix.shape[1], _FEEDBACK_BLOCK):
        block = slice(start, start + _FEEDBACK_BLOCK)
        aims = matrix[:, block] + feedback[:, block, :start] @ errors[:, :start]
        for k in range(start, start + aims.shape[1]):
            aim = aims[:, k - start] + (feedback[:, k : k + 1, start:k] @ errors[:, start:k])[:, 0]
            integers[:, k] = nearest(aim / steps[:, k], integers[:, k - 1] if paired and k % 2 else None)
            errors[:, k] = matrix[:, k] - integers[:, k] * steps[:, k]
    return integers
