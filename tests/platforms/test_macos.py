"""Mach-O objects, as a Mac would make them. Linux can load and run those of its own architecture."""

import ctypes
import re
import struct
import sys
from typing import NamedTuple

import llvmlite.binding as llvm
import pytest

from tensmith.backends.cpu.isa import INSTRUCTION_SETS
from tensmith.compiler.stages import build_program
from tensmith.frontend.source import load_source
from tensmith.options import Options
from tensmith.runtime.system import host_architecture
from tests.backends.cpu.harness import RUNNABLE, compiled
from tests.platforms.systems import as_on, varied
from tests.support import assert_same, onnxruntime_outputs

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="llvmlite makes only ELF objects on Windows")

_MAGIC, _OBJECT, _SEGMENT, _SYMBOLS, _EXTERNAL, _DEFINED = 0xFEEDFACF, 1, 0x19, 2, 1, 0xE


class MachO(NamedTuple):
    processor: int
    sections: set[str]
    relocations: set[int]
    defined: set[str]
    needed: set[str]


def read(code):
    """By the layout in Apple's <mach-o/loader.h>."""
    magic, processor, _, kind, commands = struct.unpack_from("<5I", code)
    assert (magic, kind) == (_MAGIC, _OBJECT)
    found, place = MachO(processor, set(), set(), set(), set()), 32
    for _ in range(commands):
        command, length = struct.unpack_from("<2I", code, place)
        if command == _SEGMENT:
            for name, start, count in struct.iter_unpack("<16s40x2I16x", code[place + 72 : place + length]):
                found.sections.add(name.rstrip(b"\0").decode())
                found.relocations.update(x >> 28 for (x,) in struct.iter_unpack("<4xI", code[start:][: 8 * count]))
        elif command == _SYMBOLS:
            start, count, names = struct.unpack_from("<3I", code, place + 8)
            for name, flags in struct.iter_unpack("<IB11x", code[start:][: 16 * count]):
                if flags & _EXTERNAL:
                    symbols = found.defined if flags & _DEFINED else found.needed
                    symbols.add(code[names + name :].partition(b"\0")[0].decode())
        place += length
    return found


# What libSystem has of the names that the model may call. A function of the compiler's runtime would not be found.
_OF_THE_SYSTEM = {"_sin", "_cos", "_pow", "_fmod", "_rint", "_memmove"}


@pytest.mark.parametrize(
    ("architecture", "row", "processor", "loadable"),
    # The last are kinds of relocation that LLVM's loader in memory, RuntimeDyld, implements.
    [("arm64", "neoni8mm", 0x100000C, {0, 2, 3, 4, 5, 6}), ("x86_64", "avx2", 0x1000007, {0, 1, 2, 3, 4})],
)
def test_objects_need_only_what_a_mac_and_llvms_loader_have(architecture, row, processor, loadable):
    with as_on(f"{architecture}-apple-darwin23.0.0") as listings:
        program = build_program(load_source(varied()[0]), Options(2, isa=INSTRUCTION_SETS[row]))
    files = [read(code) for code in (*program.objects, program.pool)]
    defined = {name for file in files for name in file.defined}
    assert {"_run", "_work", "_interpret"} <= files[-1].defined and len(listings) == len(files)
    for file in files:
        assert file.processor == processor and file.relocations <= loadable and file.needed <= defined | _OF_THE_SYSTEM
        # Nothing is writable, or has to be registered with the system, as unwind tables and thread locals would.
        assert "__text" in file.sections and all(re.match("__(text|const|literal)", name) for name in file.sections)
    # macOS overwrites this register at any time.
    assert not re.search(r"\b[wx]18\b", "".join(listings))


def test_objects_load_and_run():
    """In the calls that kernels make, Linux and macOS agree."""
    for name in _OF_THE_SYSTEM:
        llvm.add_symbol(name, ctypes.cast(getattr(ctypes.CDLL(None), name[1:]), ctypes.c_void_p).value)
    proto, feeds = varied()
    with as_on(f"{host_architecture()}-apple-darwin23.0.0"):
        model = compiled(proto, RUNNABLE[0], threads=2)
        found = model.run(feeds)
    assert all(read(code).defined for code in model._executors[0].program.objects)
    for actual, expected in zip(found.values(), onnxruntime_outputs(proto, feeds), strict=True):
        assert_same(actual, expected, atol=1e-4)
