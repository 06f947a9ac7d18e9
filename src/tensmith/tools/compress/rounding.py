"""Weights as small integers and scales."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tensmith.graph.dtypes import FLOAT32, INT8, Array
from tensmith.tools.compress.layers import Layer
from tensmith.tools.compress.statistics import Moments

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


@dataclass(frozen=True)
class Quantized:
    """The operands and the attributes of a DequantizeLinear. `bias` is the layer's, corrected for the rounding."""

    integers: Array
    scales: Array
    axis: int = 0
    block: int = 0
    bias: Array | None = None


def round_product(
    layer: Layer, moments: Moments | None, *, bits: int = 8, integer_kernel: bool = False, per_tensor: bool = False
) -> Quantized:
    """With `integer_kernel`, no pair of weights can saturate one. If the input has a grid, the bias fits in int32."""
    matrix = np.ascontiguousarray(layer.matrix)
    # A block may not span two taps of a convolution.
    if bits == 4 and layer.channels >= BLOCK and (layer.role == "MatMul" or layer.channels % BLOCK == 0):
        steps = np.stack([np.repeat(_block_scales(group), BLOCK, 0)[: len(group)] for group in matrix])
        integers, axis = _rounded(matrix, steps, moments, -8, 7, paired=False), int(layer.role == "Conv")
        scales = layer.weight_of(steps).take(range(0, layer.channels, BLOCK), axis)
        bias = moments.corrected_bias(matrix, integers * steps) if moments else layer.bias
        return Quantized(layer.weight_of(integers).astype(INT4), scales, axis, BLOCK, bias)
    narrow = integer_kernel and not layer.is_depthwise
    # With an odd number of channels, which weights of a convolution pair up depends on how it is packed.
    paired = narrow and (layer.role == "MatMul" or layer.channels % 2 == 0)
    limit = PAIR_LIMIT // 2 if narrow and not paired else 127
    scales = np.abs(matrix).max(1, keepdims=True) / limit
    if paired:
        sums = np.abs(matrix[:, :-1:2] + matrix[:, 1::2]).max(1, keepdims=True, initial=0)
        scales = np.maximum(scales, sums / PAIR_LIMIT)
    if moments and moments.grid:  # The bias may take a quarter of int32's range, and its correction as much again.
        scales = np.maximum(scales, np.abs(layer.bias).reshape(scales.shape) / moments.grid.scale / 2**29)
    scales = _usable(np.full_like(scales, scales.max()) if per_tensor else scales)
    integers = _rounded(matrix, np.broadcast_to(scales, matrix.shape), moments, -limit, limit, paired)
    return Quantized(
        layer.weight_of(integers.astype(INT8)),
        scales.ravel()[0] if per_tensor else scales.ravel(),
        axis=0 if layer.role == "Conv" else 1,
        bias=moments.corrected_bias(matrix, integers * scales) if moments else layer.bias,
    )


def round_stored(layer: Layer, bits: int = 8, per_tensor: bool = False) -> Quantized:
    """A table, or a weight that is only kept in fewer bits."""
    weight = layer.weight
    if bits == 4 and layer.role == "table" and weight.ndim == 2 and weight.shape[1] >= BLOCK:
        scales = _block_scales(weight.T).T
        integers = np.clip(np.rint(weight / np.repeat(scales, BLOCK, 1)[:, : weight.shape[1]]), -8, 7)
        return Quantized(integers.astype(INT8).astype(INT4), scales, 1, BLOCK)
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


def _block_scales(matrix: Array) -> Array:
    """For int4, as (blocks, columns). With 16 levels it pays to clip the largest weight of a block a little."""
    blocks = np.pad(matrix, ((0, -len(matrix) % BLOCK), (0, 0))).reshape(-1, BLOCK, matrix.shape[1])
    full = _usable(np.maximum(blocks.max(1, keepdims=True) / 7, blocks.min(1, keepdims=True) / -8))
    tried = [full * np.float32(share) for share in (1, 0.94, 0.88, 0.82)]
    errors = [((np.clip(np.rint(blocks / s), -8, 7) * s - blocks) ** 2).sum(1, keepdims=True) for s in tried]
    return np.asarray(np.choose(np.argmin(errors, 0), tried)[:, 0])


def _rounded(matrix: Array, steps: Array, moments: Moments | None, low: int, high: int, paired: bool) -> Array:
    """Whole floats. With `paired`, rows 2k and 2k + 1 add up to at most PAIR_LIMIT."""

    def nearest(row: Array, before: Array | None) -> Array:
        if before is None:
            return np.asarray(np.rint(row).clip(low, high))
        least, most = np.maximum(-PAIR_LIMIT - before, low), np.minimum(PAIR_LIMIT - before, high)
        return np.asarray(np.rint(row).clip(least, most))

    if moments:
        return _with_feedback(matrix, steps, moments.covariance(), nearest, paired)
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
