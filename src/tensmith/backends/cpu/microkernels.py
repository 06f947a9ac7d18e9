"""The multiply step of the register tile. A 32-bit lane holds one float, or four bytes that are neighbours in depth."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tensmith.backends.cpu.isa import InstructionSet
from tensmith.backends.cpu.language import Register, llvm_type
from tensmith.graph.dtypes import FLOAT32, INT8, INT32, Array, DType

_INT16 = np.dtype(np.int16)
Step = Callable[[Register, Register, Register], Register]  # Of the sum, the activations and the weights.


def _seen_as(x: Register, dtype: DType) -> Register:
    lanes = x.lanes * x.dtype.itemsize // dtype.itemsize
    return x.f.value(f"bitcast {x} to {llvm_type(dtype, lanes)}", dtype, lanes)


def _x86(instruction: str, dtype: DType, a: Register, b: Register) -> Register:
    """The instruction that multiplies neighbouring lanes and adds each pair into one of `dtype`."""
    size = a.lanes * a.dtype.itemsize
    names = {"bytes": ("avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512"), "words": ("avx2.pmadd.wd", "avx512.pmaddw.d.512")}
    return a.f.call("llvm.x86." + names[instruction][size == 64], dtype, a, b, lanes=size // dtype.itemsize)


def _vnni(total: Register, a: Register, b: Register) -> Register:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}"
    return total.f.call(name, INT32, total, _seen_as(a, INT8), _seen_as(b, INT8), lanes=total.lanes)


def _pairs(total: Register, a: Register, b: Register) -> Register:
    """Saturates at 16 bits, so it is used only for weights that rule that out."""
    pairs = _x86("bytes", _INT16, _seen_as(a, INT8), _seen_as(b, INT8))
    return total + _x86("words", INT32, pairs, a.f.constant(1, _INT16, pairs.lanes))


def _words(total: Register, a: Register, b: Register) -> Register:
    a, b = _seen_as(a, _INT16), _seen_as(b, _INT16)
    even = _x86("words", INT32, a & 255, b.binary("shl", 8).binary("ashr", 8))
    return total + even + _x86("words", INT32, a.binary("lshr", 8), b.binary("ashr", 8))


def _signed_dot(total: Register, a: Register, b: Register) -> Register:
    """Both sides must be signed, so this takes 128 off each activation, which `ACTIVATION_OFFSETS` gives back."""
    centred = _seen_as(a, INT8).binary("xor", -128)
    return total.f.call("llvm.aarch64.neon.sdot.v4i32.v16i8", INT32, total, centred, _seen_as(b, INT8), lanes=4)


def _shifts(total: Register, a: Register, b: Register) -> Register:
    for bit in range(0, 32, 8):
        total = total + (a.binary("lshr", bit) & 255) * b.binary("shl", 24 - bit).binary("ashr", 24)
    return total


STEPS: dict[str, tuple[DType, Step]] = {
    "float": (FLOAT32, lambda total, a, b: a.fma(b, total)),
    "vnni": (INT32, _vnni),
    "pairs": (INT32, _pairs),
    "words": (INT32, _words),
    "sdot": (INT32, _signed_dot),
    "shifts": (INT32, _shifts),
}
ACTIVATION_OFFSETS = {"sdot": 128}


def step_for(weights: Array, depth_axis: int, isa: InstructionSet) -> str:
    """The fastest step that is exact for these weights, whatever the activations."""
    if weights.dtype == FLOAT32:
        return "float"
    if isa.byte_step != "words":
        return isa.byte_step
    pairs = np.moveaxis(weights, depth_axis, -1).reshape(-1, 2).astype(np.int16)
    largest = max(np.maximum(pairs, 0).sum(1).max(), -np.minimum(pairs, 0).sum(1).min())
    return "pairs" if 255 * int(largest) < 2**15 else "words"


def as_words(matrix: Array) -> Array:
    """(..., depth, columns) with one 32-bit word for each step of depth."""
    if matrix.dtype == FLOAT32:
        return matrix
    return np.ascontiguousarray(matrix.swapaxes(-1, -2)).view(INT32).swapaxes(-1, -2)
