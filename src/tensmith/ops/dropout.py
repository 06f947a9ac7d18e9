"""Training-mode dropout. Its mask is a function of a key and a position, so it fuses into whatever computes `x`."""

import numpy as np

from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32, FLOAT64, INT64
from tensmith.graph.expr import Expr, of_size
from tensmith.graph.nodes import Value
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.build import apply, cast
from tensmith.ops.registry import Kind, operator
from tensmith.ops.tensor import Tensor

_UINT64 = np.dtype(np.uint64)
_WORD = 2**32 - 1
# Philox2x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3". It has half the products of
# Philox4x32, whose other three words an expression for one element could not use.
_MULTIPLIER, _KEY_STEP, _ROUNDS = 0xD256D193, 0x9E3779B9, 10


def philox(counter: Expr, key: Expr) -> tuple[Expr, Expr]:
    """Two random 32-bit words from a 64-bit counter and a 32-bit key. All are uint64, in which a product fits."""
    first, second = counter, counter >> 32
    for step in range(_ROUNDS):
        product = (first & _WORD) * _MULTIPLIER
        first, second = (product >> 32) ^ (key + step * _KEY_STEP) ^ second, product
    return first & _WORD, second & _WORD


@operator("DropoutMask", Kind.MAPPED)
def dropout_mask(key: Tensor, ratio: Tensor, *, shape: Shape) -> Tensor:
    """Whether each element is kept. `key` is two int64: the seed, and the number of the call."""
    seed, call = key[0].to(_UINT64), key[1].to(_UINT64)
    # Half of the seed is Philox's key. The other half and the call choose where, among 2^64 counters, to start.
    low, high = philox(call, seed >> 32)
    start, threshold = high << 32 | low, (ratio[()] * 2.0**32).to(INT64)

    def at(*i: Size) -> Expr:
        return philox(start + of_size(sizes.flatten(i, shape), _UINT64), seed)[0].to(INT64) >= threshold

    return Tensor(shape, np.dtype(bool), at)


def dropped(x: Value, key: Value, ratio: Value) -> tuple[Value, Value]:
    """The result and the mask. As in PyTorch and in ONNX's formula, a NaN stays one even where it is dropped."""
    wide = FLOAT64 if x.dtype == FLOAT64 else FLOAT32
    mask = apply("DropoutMask", key, cast(ratio, FLOAT32), shape=x.shape)
    factor = apply("Where", mask, apply("Reciprocal", apply("Sub", 1, cast(ratio, wide))), 0)
    return cast(apply("Mul", cast(x, wide), factor), x.dtype), mask
