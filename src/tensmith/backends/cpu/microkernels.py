"""A microkernel is the multiply step of the register tile on one instruction set, with its block shape and packing.

A 32-bit lane holds one float, or two numbers of 16 bits or four bytes that are neighbours in depth. To add a number
format, add a step.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tensmith.backends.cpu.isa import InstructionSet
from tensmith.backends.cpu.language import Register, llvm_type
from tensmith.backends.cpu.panels import Panels
from tensmith.graph.dtypes import FLOAT32, INT8, INT32, Array, DType
from tensmith.graph.sizes import Size

INT16 = np.dtype(np.int16)
_FIRST_COLUMNS = 64


def seen_as(x: Register, dtype: DType) -> Register:
    lanes = x.lanes * x.dtype.itemsize // dtype.itemsize
    return x.f.value(f"bitcast {x} to {llvm_type(dtype, lanes)}", dtype, lanes)


def _x86(names: tuple[str, str], given: DType, made: DType, a: Register, b: Register) -> Register:
    """Multiplies neighbouring lanes and adds each pair. `names` are for vectors of 32 and of 64 bytes."""
    size = a.lanes * a.dtype.itemsize
    name = "llvm.x86." + names[size == 64]
    return a.f.call(name, made, seen_as(a, given), seen_as(b, given), lanes=size // made.itemsize)


def byte_pairs(unsigned: Register, signed: Register) -> Register:
    """Each sum saturates at 16 bits."""
    return _x86(("avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512"), INT8, INT16, unsigned, signed)


def short_pairs(a: Register, b: Register) -> Register:
    return _x86(("avx2.pmadd.wd", "avx512.pmaddw.d.512"), INT16, INT32, a, b)


def _shorts(total: Register, a: Register, b: Register) -> Register:
    return total + short_pairs(a, b)


def _vnni(instruction: str, total: Register, a: Register, b: Register) -> Register:
    name = f"llvm.x86.avx512.{instruction}.{32 * total.lanes}"
    return total.f.call(name, INT32, total, seen_as(a, INT32), seen_as(b, INT32), lanes=total.lanes)


def _pairs(total: Register, a: Register, b: Register) -> Register:
    """Saturates at 16 bits, so it is used only for weights that rule that out."""
    return _shorts(total, byte_pairs(a, b), a.f.constant(1, INT16, 2 * a.lanes))


def _words(total: Register, a: Register, b: Register) -> Register:
    a, b = seen_as(a, INT16), seen_as(b, INT16)
    even = _shorts(total, a & 255, b.binary("shl", 8).binary("ashr", 8))
    return _shorts(even, a.binary("lshr", 8), b.binary("ashr", 8))


def _signed_dot(total: Register, a: Register, b: Register) -> Register:
    """Both sides must be signed, so this takes 128 off each activation, which the epilogue gives back."""
    centred = seen_as(a, INT8).binary("xor", -128)
    return total.f.call("llvm.aarch64.neon.sdot.v4i32.v16i8", INT32, total, centred, seen_as(b, INT8), lanes=4)


def _mixed_signs(instruction: str, total: Register, a: Register, b: Register) -> Register:
    name = f"llvm.aarch64.neon.{instruction}.v4i32.v16i8"
    return total.f.call(name, INT32, total, seen_as(a, INT8), seen_as(b, INT8), lanes=4)


def _shifts(total: Register, a: Register, b: Register) -> Register:
    for bit in range(0, 32, 8):
        total = total + (a.binary("lshr", bit) & 255) * b.binary("shl", 24 - bit).binary("ashr", 24)
    return total


def _of_bfloats(intrinsic: str, total: Register, a: Register, b: Register) -> Register:
    halves = f"<{2 * total.lanes} x bfloat>"
    operands = (f"{halves} {x.f.temporary(f'bitcast {x} to {halves}')}" for x in (a, b))
    return total.f.call(f"llvm.{intrinsic}", FLOAT32, total, *operands, lanes=total.lanes)


class Step(NamedTuple):
    multiply_add: Callable[[Register, Register, Register], Register]  # Of the sum, the activations and the weights.
    dtype: DType = INT32  # Of the sums.
    per_lane: int = 4  # Steps of depth that it takes at once.
    activation_offset: int = 0  # What it takes off each activation.
    scaled: bool = False  # Whether its operands come in blocks with scales: see `narrowing.py`.
    paired: bool = False  # Whether two of every three such steps are paired.
    lanewise: str | None = None  # If it goes by blocks (`two_by_two.py`), the step that does the same lane by lane.

    @property
    def leading(self) -> int:
        """The lanes that stand before each block."""
        return self.scaled + self.paired


STEPS = {
    "float": Step(lambda total, a, b: a.fma(b, total), FLOAT32, per_lane=1),
    "vnni": Step(partial(_vnni, "vpdpbusd")),
    "pairs": Step(_pairs),
    "words": Step(_words),
    "int16": Step(_shorts, per_lane=2, scaled=True),
    "int16_dot": Step(partial(_vnni, "vpdpwssd"), per_lane=2, scaled=True),
    "int16_paired": Step(partial(_vnni, "vpdpwssd"), per_lane=2, scaled=True, paired=True),
    "bf16_dot": Step(partial(_of_bfloats, "x86.avx512bf16.dpbf16ps.512"), FLOAT32, per_lane=2),
    "sdot": Step(_signed_dot, activation_offset=128),
    "usdot": Step(partial(_mixed_signs, "usdot")),
    "usmmla": Step(partial(_mixed_signs, "usmmla"), lanewise="usdot"),
    "bfdot": Step(partial(_of_bfloats, "aarch64.neon.bfdot.v4f32.v8bf16"), FLOAT32, per_lane=2),
    "bfmmla": Step(partial(_of_bfloats, "aarch64.neon.bfmmla"), FLOAT32, per_lane=2, lanewise="bfdot"),
    "shifts": Step(_shifts),
}


@dataclass(frozen=True)
class Microkernel:
    isa: InstructionSet
    name: str = "float"

    @property
    def step(self) -> Step:
        return STEPS[self.name]

    @property
    def rows(self) -> int:
        return self.isa.tile_rows

    @property
    def lanewise(self) -> "Microkernel":
        """For operands that are not packed beforehand."""
        return replace(self, name=self.step.lanewise or self.name)

    def panels(self, columns: Size) -> Panels:
        if not isinstance(columns, int) or columns == 0:
            return Panels(columns, self.isa.panel_width, self.isa.panel_width)
        # Even widths: 96 columns run faster as 48 + 48 than as 64 + 32.
        vectors = -(-columns // self.isa.lanes)
        count = -(-vectors // self.isa.tile_vectors)
        each = -(-vectors // count)
        return Panels(columns, each * self.isa.lanes, (vectors - each * (count - 1)) * self.isa.lanes)

    def words(self, matrix: Array) -> Array:
        """(depth, columns) with one lane for each step."""
        return matrix if self.step.per_lane == 1 else np.ascontiguousarray(matrix.T).view(INT32).T


def narrow_microkernel(isa: InstructionSet) -> Microkernel:
    assert isa.narrow
    return Microkernel(isa, isa.narrow.step)


def may_saturate(matrices: Array) -> bool:
    """Whether the step "pairs" could, on some activations. The last axis but one is the depth."""
    # Two weights of unlike sign give less than the larger alone. Mostly the first few columns settle it.
    parts = (matrices[..., :_FIRST_COLUMNS], matrices[..., _FIRST_COLUMNS:])
    pairs = (part[..., ::2, :].astype(INT16) + part[..., 1::2, :] for part in parts)
    return any(255 * int(np.abs(sums).max(initial=0)) >= 2**15 for sums in pairs)
