"""The instruction sets that kernels are generated for. To add one, add a row."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tensmith.errors import InputError, quoted
from tensmith.runtime.system import host_architecture, host_features, is_apple_silicon

PRECISIONS = ("fp32", "bf16", "int16")


class Narrow(NamedTuple):
    """A step on 16-bit operands that beats float32."""

    precision: str
    step: str  # One of `microkernels.STEPS`.
    percent: int  # Its time, as a share of float32's.
    in_assembly: bool = False  # LLVM can read the assembly of its host alone.


class Pairing(NamedTuple):
    """How paired steps fare, as measured."""

    percent: int = 80  # Their time: two thirds on a core of its own, more if it is shared.
    preparing: int = 1  # The factor on what a row costs besides.
    embeds: bool = True  # Whether there are loads enough for each addition to broadcast its own input.


@dataclass(frozen=True)
class InstructionSet:
    name: str
    architecture: str | None  # As LLVM names it. None is whatever the host is.
    features: tuple[str, ...]  # LLVM's names for what it needs beyond the architecture's baseline.
    lanes: int  # Floats in a vector.
    tile_rows: int
    tile_vectors: int
    cache: int  # Bytes of a core's own cache that block sizes count on: the smallest level 2 among such processors.
    byte_step: str  # How it multiplies bytes: one of `microkernels.STEPS`.
    pairs: bool = False  # Whether it can add while it multiplies at full rate: see `pairing.py`.
    fetch_cost: int = 14  # The multiply-adds with a weight that take as long as fetching it, which they overlap.
    strassen_fetch: int = 0  # The multiply-adds, for each weight, that fetching Strassen's larger weights delays.
    pairing: Pairing = Pairing()  # noqa: RUF009  (an old pickle finds only a default that the class holds)
    narrow_steps: tuple[Narrow, ...] = ()
    suits_apple: bool = True  # Apple's cores run Arm's matrix steps no faster than dot products, and bf16 slowly.
    precision: str = "fp32"  # What a compilation allows, and no property of the processor.

    @property
    def narrow(self) -> Narrow | None:
        usable = (
            each for each in self.narrow_steps if self.architecture == host_architecture() or not each.in_assembly
        )
        return next((each for each in usable if each.precision == self.precision), None)

    @property
    def panel_width(self) -> int:
        return self.lanes * self.tile_vectors

    @property
    def registers(self) -> int:
        """Vector registers, as far as the tile shows."""
        return 32 if self.tile_rows * self.tile_vectors > 16 else 16

    def runs_here(self) -> bool:
        return self.architecture in (None, host_architecture()) and host_features().issuperset(self.features)


_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2")
# For processors that multiply 512 bits at once. The first is as measured on Zen 5, and the second on Sapphire Rapids,
# where Strassen loses below about 500 rows. On Zen 3 it gains from 64.
_WIDE: dict[str, Any] = {"fetch_cost": 22, "strassen_fetch": 40}
_AVX512 = (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq")
_VNNI = (*_AVX512, "avx512vnni")
# Intel's processors multiply bfloat16 vectors no faster than float32, and those with AVX-512 but no VNNI int16 neither.
_INT16_DOT, _INT16_PAIRS = Narrow("int16", "int16_dot", 50), Narrow("int16", "int16", 66)
_BF16_DOT = Narrow("bf16", "bf16_dot", 50)
_I8MM = ("dotprod", "i8mm")
# Not measured. On a Neoverse V1 it peaks at four times float32's rate, and 3 in 27 instructions only join rows.
_BF16_MATRIX = Narrow("bf16", "bfmmla", 30)
_ZEN4 = InstructionSet(
    "zen4", "x86_64", (*_VNNI, "avx512bf16", "sse4a"), 16, 6, 4, 1 << 20, "vnni", pairs=True,
    narrow_steps=(Narrow("int16", "int16_paired", 38, in_assembly=True), _INT16_DOT, _BF16_DOT),
)  # fmt: skip

# Best first. A tile needs rows x vectors sums, a row of weights and a broadcast: 29 of 32 registers at 6x4, and
# 15 of 16 at 6x2. Without FMA a product needs a register too, hence 4x2.
INSTRUCTION_SETS = {
    row.name: row
    for row in (
        # Only AMD has SSE4a. Zen 5 has twice the arithmetic of Zen 4, but not twice the loads.
        replace(
            _ZEN4,
            name="zen5",
            features=(*_ZEN4.features, "avx512vp2intersect"),
            pairing=Pairing(78, preparing=2, embeds=False),
            narrow_steps=(_INT16_DOT, _BF16_DOT),
            **_WIDE,
        ),
        _ZEN4,
        InstructionSet("avx512vnni", "x86_64", _VNNI, 16, 6, 4, 1 << 20, "vnni", narrow_steps=(_INT16_DOT,), **_WIDE),
        InstructionSet("avx512", "x86_64", _AVX512, 16, 6, 4, 1 << 20, "words", **_WIDE),
        InstructionSet("avxvnni", "x86_64", (*_AVX2, "avxvnni"), 8, 6, 2, 1 << 20, "vnni", narrow_steps=(_INT16_DOT,)),
        InstructionSet("avx2", "x86_64", _AVX2, 8, 6, 2, 1 << 18, "words", narrow_steps=(_INT16_PAIRS,)),
        InstructionSet(
            "neonmatrix",
            "aarch64",
            (*_I8MM, "bf16"),
            4,
            6,
            4,
            1 << 19,
            "usmmla",
            narrow_steps=(_BF16_MATRIX,),
            suits_apple=False,
        ),
        InstructionSet("neoni8mm", "aarch64", _I8MM, 4, 6, 4, 1 << 19, "usdot"),
        InstructionSet("neondot", "aarch64", ("dotprod",), 4, 6, 4, 1 << 19, "sdot"),
        InstructionSet("neon", "aarch64", (), 4, 6, 4, 1 << 19, "shifts"),
        InstructionSet("plain", None, (), 4, 4, 2, 1 << 18, "shifts"),
    )
}


def best_for_host() -> InstructionSet:
    runnable = (row for row in INSTRUCTION_SETS.values() if row.runs_here())
    return next(row for row in runnable if row.suits_apple or not is_apple_silicon())


def named(cpu: str) -> InstructionSet:
    if cpu != "native" and cpu.lower() not in INSTRUCTION_SETS:
        raise InputError(f"unknown --cpu {quoted(cpu)}; choose from native, {', '.join(INSTRUCTION_SETS)}")
    return best_for_host() if cpu == "native" else INSTRUCTION_SETS[cpu.lower()]
