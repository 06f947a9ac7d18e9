"""Dropout and random numbers. Each is a function of a key and a position, so it fuses into whatever reads it."""

import math

import numpy as np

from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType
from tensmith.graph.expr import Expr, call, of_size, sqrt
from tensmith.graph.nodes import Node, Type, Value
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.build import apply, cast, current_origin
from tensmith.ops.registry import Kind, operator
from tensmith.ops.tensor import Tensor
from tensmith.runtime.seeds import RANDOM_KEY

_UINT64 = np.dtype(np.uint64)
_WORD = 2**32 - 1
# Philox2x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3". It has half the products of
# Philox4x32, and on the CPU each element makes its own call.
_MULTIPLIER, _KEY_STEP, _ROUNDS = 0xD256D193, 0x9E3779B9, 10


def philox(counter: Expr, key: Expr) -> tuple[Expr, Expr]:
    """Two random 32-bit words from a 64-bit counter and a 32-bit key. All are uint64, in which a product fits."""
    first, second = counter, counter >> 32
    for step in range(_ROUNDS):
        product = (first & _WORD) * _MULTIPLIER
        first, second = (product >> 32) ^ (key + step * _KEY_STEP) ^ second, product
    return first & _WORD, second & _WORD


def random_key(ratio: Value, seed: int | None) -> Value:
    """Two int64 that Python gives: the seed, and the number of the call. It also checks a dropout's ratio."""
    return Node(RANDOM_KEY, [ratio], {"seed": seed}, [Type(INT64, (2,))], (current_origin(),)).outputs[0]


def _words(key: Tensor, offset: Expr) -> tuple[Expr, Expr]:
    seed, number = key[0].to(_UINT64), key[1].to(_UINT64)
    # Half of the seed is Philox's key. The other half and the call choose where, among 2^64 counters, to start.
    low, high = philox(number, seed >> 32)
    return philox((high << 32 | low) + offset, seed)


@operator("DropoutMask", Kind.MAPPED)
def dropout_mask(key: Tensor, ratio: Tensor, *, shape: Shape, sharing: int) -> Tensor:
    """Whether each element is kept. `sharing` neighbours have one call, which a Triton thread with all makes once.

    Each turns the call's 64 bits a little further, and takes 32. So the share that is kept is exact, and among four,
    another element's bits count only where its own upper 16 tie with the threshold's.
    """
    threshold = (ratio[()] * 2.0**32).to(INT64)

    def at(*i: Size) -> Expr:
        index = of_size(sizes.flatten(i, shape), _UINT64)
        low, high = _words(key, index / sharing)
        bits, turn = high << 32 | low, (index & sharing - 1) * (64 // sharing)
        return ((bits >> turn | bits << (64 - turn & 63)) & _WORD).to(INT64) >= threshold

    return Tensor(shape, np.dtype(bool), at)


@operator("RandomNumbers", Kind.MAPPED)
def random_numbers(key: Tensor, *, shape: Shape, dtype: DType, normal: bool) -> Tensor:
    """Uniform from 0 up to 1, or standard normal by Box and Muller's transform."""

    def fraction(word: Expr, bits: int) -> Expr:
        return (word >> 32 - bits).to(INT32).to(dtype) * 2.0**-bits

    def at(*i: Size) -> Expr:
        first, second = _words(key, of_size(sizes.flatten(i, shape), _UINT64))
        if normal:
            radius = sqrt(abs(2 * call("log", fraction(first, 31) + 2.0**-32)))
            return radius * call("cos", fraction(second, 24) * math.tau)
        return fraction(first, 24) + fraction(second, 29) * 2.0**-24 if dtype == FLOAT64 else fraction(first, 24)

    return Tensor(shape, dtype, at)


def dropped(x: Value, key: Value, ratio: Value, sharing: int = 1) -> tuple[Value, Value]:
    """The result and the mask. As in PyTorch and in ONNX's formula, a NaN stays one even where it is dropped."""
    wide = FLOAT64 if x.dtype == FLOAT64 else FLOAT32
    mask = apply("DropoutMask", key, cast(ratio, FLOAT32), shape=x.shape, sharing=sharing)
    factor = apply("Where", mask, apply("Reciprocal", apply("Sub", 1, cast(ratio, wide))), 0)
    return cast(apply("Mul", cast(x, wide), factor), x.dtype), mask
