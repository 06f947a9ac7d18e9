"""The instruction sets that kernels are generated for. To add one, add a row."""

from __future__ import annotations

from dataclasses import dataclass

from tensmith.runtime.system import host_architecture, host_features


@dataclass(frozen=True)
class InstructionSet:
    name: str
    architecture: str | None  # As LLVM names it. None is whatever the host is.
    features: tuple[str, ...]  # LLVM's names for what it needs beyond the architecture's baseline.
    lanes: int  # Floats in a vector.
    tile_rows: int
    tile_vectors: int
    cache: int  # Bytes of a core's own cache that block sizes count on: the smallest level 2 among such processors.

    @property
    def panel_width(self) -> int:
        return self.lanes * self.tile_vectors

    def runs_here(self) -> bool:
        return self.architecture in (None, host_architecture()) and host_features().issuperset(self.features)


_AVX2 = ("avx2", "fma", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq")

# Best first. A tile needs rows x vectors sums, a row of weights and a broadcast: 29 of 32 registers at 6x4, and
# 15 of 16 at 6x2. Without FMA a product needs a register too, hence 4x2.
INSTRUCTION_SETS = {
    row.name: row
    for row in (
        InstructionSet("avx512", "x86_64", _AVX512, lanes=16, tile_rows=6, tile_vectors=4, cache=1 << 20),
        InstructionSet("avx2", "x86_64", _AVX2, lanes=8, tile_rows=6, tile_vectors=2, cache=1 << 18),
        InstructionSet("neon", "aarch64", (), lanes=4, tile_rows=6, tile_vectors=4, cache=1 << 19),
        InstructionSet("plain", None, (), lanes=4, tile_rows=4, tile_vectors=2, cache=1 << 18),
    )
}


def best_for_host() -> InstructionSet:
    return next(row for row in INSTRUCTION_SETS.values() if row.runs_here())
