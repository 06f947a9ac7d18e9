"""Layers that ONNX Runtime has fused round a product of integers, and the embedding that goes with them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensmith.errors import ModelError
from tensmith.frontend.read.binding import contributed
from tensmith.frontend.read.contributed.attention import self_attention
from tensmith.frontend.read.contributed.embedding import embed_layer_norm
from tensmith.frontend.read.contributed.quantized import dequantized, single
from tensmith.frontend.read.operators.arithmetic import matmul, reduction
from tensmith.frontend.read.scope import Scope
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import FLOAT32, INT8, INT32, UINT8
from tensmith.graph.nodes import Value, constant
from tensmith.ops.build import apply, cast, matrix_transpose, narrow, reshape, transpose
from tensmith.ops.quantization import centred, require_bytes

_UINT32 = np.dtype(np.uint32)


@contributed("MatMulIntegerToFloat")
def scaled_product(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = matmul(a, b, a_zero, b_zero, op="MatMulInteger")
    scales = (reshape(s) if sizes.product(s.shape) == 1 else s for s in (a_scale, b_scale))
    y = apply("Mul", cast(sums, FLOAT32), apply("Mul", *(cast(s, FLOAT32) for s in scales)))
    return cast(apply("Add", y, cast(bias, FLOAT32)) if bias else y, a_scale.dtype)


def _quantized_now(x: Value, scope: Scope) -> list[Value]:
    """Siblings with one input share the result, since a repeated node is read once."""
    return scope.standard_outputs("DynamicQuantizeLinear", [x], 3, {})


@contributed("DynamicQuantizeMatMul")
def dynamic_product(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None, *, scope: Scope
) -> Value:
    codes, scale, zero = _quantized_now(a, scope)
    return scaled_product(codes, b, scale, b_scale, zero, b_zero, bias)


@contributed("QGemm")
def gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """`c` is in the units of the sums, so `alpha` scales it too."""
    if (a.rank, b.rank) != (2, 2):
        raise ModelError(f"it takes matrices, not tensors of rank {a.rank} and {b.rank}")
    a, b = (matrix_transpose(x) if turned else x for x, turned in ((a, transA), (b, transB)))
    sums = apply("MatMulInteger", a, b, single(a_zero), b_zero)
    factor = apply("Mul", apply("Mul", single(a_scale), alpha), b_scale)
    sums = cast(apply("Add", sums, c) if c else sums, FLOAT32)
    if y_scale is None:
        return apply("Mul", sums, factor)
    scaled = apply("Mul", sums, apply("Div", factor, single(y_scale)))
    return apply("QuantizeLinear", scaled, constant(1, FLOAT32), y_zero and single(y_zero))


@contributed("MatMulInteger16")
def product_of_shorts(a: Value, b: Value) -> Value:
    """Four products of bytes. The sums wrap round at 32 bits."""
    if any(x.dtype.name not in ("int16", "uint16") for x in (a, b)):
        raise ModelError(f"it takes 16-bit integers, not {a.dtype} and {b.dtype}")

    def bytes_of(x: Value) -> list[tuple[Value, int]]:
        high = apply("BitShift", cast(x, np.dtype(np.uint16)), 8, direction="RIGHT")
        return [(cast(x, UINT8), 1), (cast(high, INT8 if x.dtype.kind == "i" else UINT8), 256)]

    pairs = ((x, y, m * n) for x, m in bytes_of(a) for y, n in bytes_of(b))
    total = apply("Sum", *(apply("Mul", matmul(x, y, op="MatMulInteger"), unit) for x, y, unit in pairs))
    return cast(total, _UINT32 if a.dtype.kind == b.dtype.kind == "u" else INT32)


@contributed("MulInteger")
def multiply(a: Value, a_zero: Value | None, b: Value, b_zero: Value | None = None) -> Value:
    require_bytes(a, b)
    return apply("Mul", centred(a, a_zero, INT32), centred(b, b_zero, INT32))


@contributed("ReduceSumInteger")
def total(x: Value, *, axes: tuple[int, ...] = (), keepdims: int = 1) -> Value:
    require_bytes(x)
    return reduction(cast(x, _UINT32 if x.dtype == UINT8 else INT32), op="ReduceSum", axes=axes, keepdims=keepdims)


@contributed("QAttention")
def attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask_index: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    *,
    scope: Scope,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Value]:
    return self_attention(
        scaled_product(x, weights, single(x_scale), weight_scale, x_zero and single(x_zero), weight_zero, bias),
        mask_index,
        past,
        scope=scope,
        num_heads=num_heads,
        unidirectional=unidirectional,
        scale=scale,
        mask_filter_value=mask_filter_value,
        do_rotary=do_rotary,
        past_present_share_buffer=past_present_share_buffer,
    )


@contributed("QEmbedLayerNormalization")
def embedding(
    input_ids: Value, segment_ids: Value | None, *others: Value | None, epsilon: float = 1e-12
) -> list[Value]:
    """The tables of words, positions and segments, gamma and beta; the mask; five scales; five zero points."""
    if len(others) != 16:
        raise ModelError(f"the number of its inputs is {len(others) + 2}, but must be 18")
    stored = zip(others[:5], others[6:11], others[11:], strict=True)
    words, positions, segments, gamma, beta = (x and scale and dequantized(x, scale, zero) for x, scale, zero in stored)
    if not (words and positions and gamma and beta) or (segment_ids and not segments):
        raise ModelError("one of its tables, or the scale of one, is missing")
    tables = words, positions, segment_ids and segments
    return embed_layer_norm(input_ids, segment_ids, *tables, gamma, beta, others[5], epsilon=epsilon)[:2]


def _directions(codes: Value, scales: Value, zeros: Value) -> Value:
    """A recurrent layer's matrices, from (direction, input, gate) with a scale for each direction or for each gate."""
    require_bytes(codes)
    if codes.rank != 3 or codes.shape[0] not in (1, 2) or scales.rank not in (1, 2) or zeros.rank != scales.rank:
        raise ModelError("its weights must be (directions, inputs, gates), with scales for the directions or the gates")
    for parameter in (scales, zeros):
        facts.same(parameter.shape[0], codes.shape[0], "the numbers of directions")
    matrices = []
    for way in range(1 + (codes.shape[0] == 2)):
        scale, zero = (reshape(narrow(x, 0, way, 1), *x.shape[1:]) for x in (scales, zeros))
        matrices.append(apply("DequantizeLinear", transpose(narrow(codes, 0, way, 1), 0, 2, 1), scale, zero, axis=1))
    return apply("Concat", *matrices, axis=0) if len(matrices) > 1 else matrices[0]


@contributed("DynamicQuantizeLSTM")
def lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    first_output: Value | None,
    first_memory: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    *,
    scope: Scope,
    outputs: Sequence[str],
    **attrs: Any,
) -> list[Value]:
    """The input is rounded to bytes, so that its product runs in integers. The state is not rounded."""
    x = apply("DequantizeLinear", *_quantized_now(x, scope))
    operands = x, _directions(w, w_scale, w_zero), _directions(r, r_scale, r_zero)
    optional = bias, lengths, first_output, first_memory, peepholes
    return scope.standard_outputs("LSTM", [*operands, *optional], len(outputs), attrs)
