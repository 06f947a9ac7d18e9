"""Which instruction set an Arm processor gets, and what LLVM makes of the tile there."""

import ctypes
import os
import re
from types import SimpleNamespace

import llvmlite.binding as llvm
import pytest

from tensmith.backends.cpu import objects, tile
from tensmith.backends.cpu.isa import INSTRUCTION_SETS, best_for_host
from tensmith.backends.cpu.microkernels import Microkernel
from tensmith.runtime import system
from tests.platforms.systems import as_on
from tests.runtime.models import python


@pytest.fixture
def pretend(monkeypatch):
    """Makes this an Arm machine with that system and those functions in its C library."""

    def to_be(platform, processor="generic", **functions):
        monkeypatch.setattr(system, "sys", SimpleNamespace(platform=platform))
        monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(**functions))
        monkeypatch.setattr(llvm, "get_process_triple", lambda: f"arm64-unknown-{platform}")
        monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: processor)
        system.host_features.cache_clear()

    yield to_be
    system.host_features.cache_clear()


# qemu's models of processors: what `getauxval` gives on each for AT_HWCAP and AT_HWCAP2, and its row.
_MODELS = {
    "cortex-a72": (0x8FB, 0, "neon"),
    "neoverse-n1": (0x119FFB, 0, "neondot"),
    "max": (0xECFFFFFB, 0x7F877FFF, "neonmatrix"),
}


@pytest.mark.parametrize(
    ("processor", "first", "second", "row"),
    [
        *((name, *rest) for name, rest in _MODELS.items()),
        ("one that hides bf16", 0x119FFB, 0x2000, "neoni8mm"),
        ("one with only SVE's forms", 0x119FFB, 0x1200, "neondot"),
        ("apple-m2", 0xECFFFFFB, 0x7F877FFF, "neoni8mm"),
    ],
)
def test_linux_tells_the_features(pretend, processor, first, second, row):
    pretend("linux", processor, getauxval=lambda kind: ctypes.c_int({16: first, 26: second}[kind.value]).value)
    assert best_for_host().name == row


@pytest.mark.skipif("QEMU_CPU" not in os.environ, reason="only `make test-arm` can change the processor")
@pytest.mark.parametrize("processor", _MODELS)
def test_each_processor_of_qemu_gets_a_row_that_it_can_run(processor):
    code = """import numpy as np, tensmith
from tensmith.backends.cpu.isa import best_for_host
from tests.support import one_node, random
x, w = random(7, 44, dtype=np.uint8), random(44, 19, dtype=np.int8)
model = tensmith.compile(one_node("MatMulInteger", [x, w], dynamic=False)[0])
print(best_for_host().name, (model(x) == x.astype(int) @ w).all())"""
    assert python(code, env=os.environ | {"QEMU_CPU": processor}) == f"{_MODELS[processor][-1]} True"


def mac(levels, features):
    """A `sysctlbyname` for levels of performance, each a name and a number of cores."""
    known = {"hw.nperflevels": len(levels)} if levels else {}
    known |= {f"hw.optional.arm.FEAT_{name}": present for name, present in features.items()}
    for n, (name, cores) in enumerate(levels):
        known |= {f"hw.perflevel{n}.logicalcpu": cores} | ({f"hw.perflevel{n}.name": name} if name else {})

    def sysctlbyname(name, value, size, new, new_size):
        assert (new, new_size.value) == (None, 0)
        if (found := known.get(name.decode())) is None:
            return -1
        data = found.to_bytes(4, "little") if isinstance(found, int) else found.encode() + b"\0"
        value.raw, size._obj.value = data.ljust(size._obj.value, b"\xff"), len(data)
        return 0

    return sysctlbyname


@pytest.mark.parametrize(
    ("levels", "newer", "row", "cores"),
    [
        ([(None, 4), (None, 4)], 0, "neondot", 4),
        ([("Performance", 8), ("Efficiency", 4)], 1, "neoni8mm", 8),
        ([("Super", 6), ("Performance", 12)], 1, "neoni8mm", 18),
        ([("Super", 2), ("Performance", 4), ("Efficiency", 6)], 1, "neoni8mm", 6),
        ([], 0, "neondot", 3),
    ],
)
def test_macos_tells_the_features_and_the_fast_cores(pretend, monkeypatch, tmp_path, levels, newer, row, cores):
    pretend("darwin", sysctlbyname=mac(levels, {"DotProd": 1, "I8MM": newer, "BF16": newer}))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(3), raising=False)
    assert (best_for_host().name, system.usable_cores(tmp_path)) == (row, cores)
    assert INSTRUCTION_SETS["neonmatrix"].runs_here() == newer


@pytest.mark.parametrize(("step", "instruction"), [("float", "fmla"), *((x, x) for x in ("sdot", "usmmla", "bfmmla"))])
def test_a_full_tile_keeps_its_sums_in_registers(step, instruction):
    microkernel = Microkernel(INSTRUCTION_SETS["neonmatrix"], step)
    with as_on("aarch64-unknown-linux-gnu") as listings:
        objects.object_code(
            tile._shared_function(microkernel, 16, 1, False, microkernel.step.dtype)[1], microkernel.isa
        )
    loops = [body for _, body in re.findall(r"(?m)^(\.LBB\w+):\n((?:\t.*\n)*?)\tb\.\w+\t\1\n", listings[0])]
    full = [body for body in loops if body.count(f"\t{instruction}") == 24]
    assert full and not any("[sp" in body for body in full)
