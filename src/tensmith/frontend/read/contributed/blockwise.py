"""Weights of a few bits with a scale for each block. They stay packed as the file has them, and are never folded."""

import math
from typing import cast

import ml_dtypes
import numpy as np

from tensmith.errors import ModelError, UnsupportedError
from tensmith.frontend.read.binding import contributed
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import FLOAT32, FLOATS, INT64, UINT8, Array
from tensmith.graph.nodes import Value, constant, size_constant
from tensmith.graph.sizes import Size
from tensmith.ops import build
from tensmith.ops.build import apply, reshape, transpose, widened
from tensmith.ops.compressed import pack_codes, unpack_codes, unpacked
from tensmith.ops.tensor import NotNative, replaced, resolve_axis

# The accuracy level at which activations may be rounded to int8.
_INT8_LEVEL = 4
# What bitsandbytes' codes stand for, by `quant_type`: FP4, and the quantiles of a normal distribution.
_FP4 = [0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4]
_BNB_TABLES = [
    [*_FP4, *(-x for x in _FP4)],
    [
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
        0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ],
]  # fmt: skip


def _check_format(bits: int, block_size: int) -> None:
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"its weights have {bits} bits, and only 2, 4 and 8 are known")
    if block_size < 1 or block_size * bits % 8:
        raise ModelError(f"its block_size cannot be {block_size}")


def _shaped(x: Value, what: str, *shape: Size) -> Value:
    """Older files store these flat."""
    needed, found = sizes.product(shape), sizes.product(x.shape)
    facts.require(sizes.equal(found, needed), f"its {what} have {{}} elements, but must have {{}}", found, needed)
    return reshape(x, *shape)


def _floats(x: Value, what: str) -> Value:
    if widened(x).dtype != FLOAT32:
        raise ModelError(f"its {what} cannot be of type {x.dtype}")
    return widened(x)


def _numbers(codes: Value, axis: int, length: Size, bits: int) -> Value:
    """Packed codes, each as a number of its own."""
    if codes.array is not None:
        return constant(unpack_codes(codes.array, axis, cast(int, length), bits))
    ones = (1,) * codes.rank
    scale, zero = constant(np.ones(ones, FLOAT32)), constant(np.zeros(ones, UINT8))
    return unpacked(codes, scale, zero, axis=axis, length=length, bits=bits, blocks=ones)


def _product(x: Value, matrix: Value, bias: Value | None = None) -> Value:
    if x.dtype not in FLOATS or x.rank == 0:
        raise ModelError(f"it cannot multiply a tensor of type {x.dtype} and rank {x.rank}")
    y = apply("MatMul", widened(x) if x.rank > 1 else reshape(widened(x), 1, *x.shape), matrix)
    y = reshape(y, *x.shape[:-1], matrix.shape[1])
    return build.cast(apply("Add", y, _shaped(widened(bias), "biases", matrix.shape[1])) if bias else y, x.dtype)


@contributed("MatMulNBits")
def matmul_n_bits(
    x: Value,
    codes: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    _check_format(bits, block_size)
    if weight_prepacked:
        raise UnsupportedError("its weights are packed for CUDA; quantize the model for the CPU")
    if codes.dtype != UINT8 or min(K, N) < 0:
        raise ModelError(f"it cannot have {K} by {N} weights of type {codes.dtype}")
    if sizes.product(codes.shape) == 0:  # An omitted projection.
        return _product(x, apply("Expand", constant(0, FLOAT32), shape=(K, N)), bias)
    blocks = -(-K // block_size)
    codes = transpose(_shaped(codes, "weights", N, blocks * block_size * bits // 8), 1, 0)
    scales = transpose(_shaped(_floats(scales, "scales"), "scales", N, blocks), 1, 0)
    if zeros is None:
        zeros = constant([[1 << bits - 1]], UINT8)
    elif zeros.dtype == UINT8:
        zeros = transpose(_numbers(_shaped(zeros, "zero points", N, -(-blocks * bits // 8)), 1, blocks, bits), 1, 0)
    else:
        zeros = transpose(_shaped(_floats(zeros, "zero points"), "zero points", N, blocks), 1, 0)
    if groups and (groups.rank != 1 or groups.dtype.kind != "i"):
        raise ModelError("its g_idx must be a list of integers")
    if groups:
        facts.require(sizes.at_least(groups.shape[0], K), "its g_idx must have {} elements", K)
    if groups and not _is_in_order(groups := build.narrow(groups, 0, 0, K), block_size):
        order = None if groups.array is None or codes.array is None else np.argsort(groups.array, kind="stable")
        if order is None or not _is_in_order(apply("Gather", groups, constant(order)), block_size):
            scale, zero = (v if v.shape[0] != blocks else apply("Gather", v, groups) for v in (scales, zeros))
            centred = apply("Sub", *(build.cast(v, FLOAT32) for v in (_numbers(codes, 0, K, bits), zero)))
            return _product(x, apply("Mul", centred, scale), bias)
        # GPTQ's activation order. With the inputs sorted by their groups, the blocks are whole again.
        x = apply("Gather", x, constant(order), axis=-1)
        codes = constant(pack_codes(unpack_codes(cast(Array, codes.array), 0, K, bits)[order], 0, bits))
    may_round = accuracy_level == _INT8_LEVEL
    matrix = unpacked(codes, scales, zeros, axis=0, length=K, bits=bits, blocks=(block_size, 1), may_round=may_round)
    return _product(x, matrix, bias)


def _is_in_order(groups: Value, block_size: int) -> bool:
    return groups.array is not None and np.array_equal(groups.array, np.arange(groups.array.size) // block_size)


@contributed("MatMulBnb4")
def matmul_bnb4(
    x: Value,
    codes: Value,
    absmax: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Value:
    _check_format(4, block_size)
    if quant_type not in (0, 1) or codes.dtype != UINT8 or min(K, N) < 1:
        raise ModelError(f"it cannot have {K} by {N} weights of type {codes.dtype} and quant_type {quant_type}")
    raw = _shaped(codes, "weights", -(-N * K // 2)).array
    if raw is None:
        raise NotNative("its weights must be constants")
    # The first of a byte's codes is in its high half, and blocks run on from one column into the next.
    swapped, block = raw << 4 | raw >> 4, math.gcd(K, block_size)
    if K % 2:
        swapped = pack_codes(unpack_codes(swapped, 0, N * K, 4).reshape(N, K), 1, 4)
    scales = _shaped(_floats(absmax, "scales"), "scales", -(-N * K // block_size))
    if block < block_size:
        scales = apply("Gather", scales, constant(np.arange(0, N * K, block) // block_size))
    parts = [constant(swapped.reshape(N, -1)), reshape(scales, N, K // block), constant([[0]], UINT8)]
    parts = [transpose(part, 1, 0) for part in parts] if transB else parts
    axis, table = int(not transB), constant(_BNB_TABLES[quant_type], FLOAT32)
    return _product(x, unpacked(*parts, table, axis=axis, length=K, bits=4, blocks=replaced((1, 1), axis, block)))


@contributed("GatherBlockQuantized", any_type=True)
def gather_block_quantized(
    data: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Value:
    if not (indices.is_native and scales.is_native) or data.type.shape is None:
        raise NotNative("the rank or type of an input is unknown")
    axis, last, ones = resolve_axis(quantize_axis, data.rank), data.rank - 1, (1,) * data.rank
    table = None
    if block_size < 0:
        raise ModelError(f"its block_size cannot be {block_size}")
    if data.dtype == UINT8:  # Several codes to a byte, along the last axis.
        _check_format(bits, block_size)
        codes, length = data, data.shape[last] * (8 // bits)
        zeros = (
            _numbers(zeros, last, scales.shape[-1], bits) if zeros else constant(np.full(ones, 1 << bits - 1, UINT8))
        )
    elif data.array is None or (zeros and zeros.array is None) or data.dtype.itemsize > 1:
        raise NotNative(f"its table must be bytes, or a constant of 4 or 8 bits, but is of type {data.dtype}")
    elif data.dtype in (ml_dtypes.int4, ml_dtypes.uint4):
        bits, length, lift = 4, data.shape[last], np.int8(8 * (data.dtype == ml_dtypes.int4))
        codes = constant(pack_codes(data.array.astype(np.int8) + lift, last, bits))
        zeros = constant((cast(Array, zeros.array) if zeros else np.zeros(ones)).astype(np.int8) + lift, UINT8)
    else:
        bits, length = ml_dtypes.finfo(data.dtype).bits, data.shape[last]  # type: ignore[no-untyped-call]
        codes, zeros = constant(pack_codes(data.array.view(UINT8), last, bits)), constant(np.zeros(ones, UINT8))
        table = constant(np.arange(1 << bits, dtype=UINT8).view(data.dtype), FLOAT32)
    blocks = replaced(ones, axis, block_size or sizes.LARGEST_DIMENSION)
    whole = unpacked(codes, _floats(scales, "scales"), zeros, table, axis=last, length=length, bits=bits, blocks=blocks)
    # Unlike Gather, it gives zeros for an index that is out of range.
    along, indices = resolve_axis(gather_axis, data.rank), build.cast(indices, INT64)
    extent = size_constant([whole.shape[along]], (), INT64)
    inside = apply("And", apply("Less", indices, extent), apply("GreaterOrEqual", indices, apply("Neg", extent)))
    found = apply("Gather", whole, apply("Where", inside, indices, 0), axis=along)
    found = apply("Where", reshape(inside, *inside.shape, *ones[along + 1 :]), found, 0)
    return build.cast(found, scales.dtype)
