"""Windows' calling convention, read off the assembly. Under Wine a lost register or probe need not show."""

import re
import sys
from dataclasses import replace

import pytest

from tensmith.backends.cpu.isa import INSTRUCTION_SETS
from tensmith.compiler.stages import build_program
from tensmith.frontend.source import load_source
from tensmith.options import Options
from tensmith.runtime.system import host_architecture
from tests.platforms.systems import as_on, varied
from tests.support import parse, random

pytestmark = pytest.mark.skipif(host_architecture() != "x86_64", reason="LLVM reads only its host's inline assembly")

# llvmlite adds the ending itself on Windows.
_TRIPLE = "x86_64-pc-windows-msvc" + "-elf" * (sys.platform != "win32")
_PAGE = 4096
# Each register that a function must preserve: all its names, and how it is saved and restored.
_PRESERVED = [
    *((rf"%[xyz]mm{n}\b", rf"mov(ap[sd]|dqa)\t%xmm{n}, ", rf"mov(ap[sd]|dqa)\t\S+\), %xmm{n}\n") for n in range(6, 16)),
    *((rf"%r{n}[dwb]?\b", rf"pushq\t%r{n}\n", rf"popq\t%r{n}\n") for n in range(12, 16)),
    *((rf"%[re]?{x}l?\b", rf"pushq\t%r{x}\n", rf"popq\t%r{x}\n") for x in ("si", "di", "bp")),
    (r"%([re]?bx|b[lh])\b", r"pushq\t%rbx\n", r"popq\t%rbx\n"),
]


@pytest.fixture(scope="module")
def functions():
    product = parse("g (float[384,384] x) => (y) { y = MatMul(x, w) }", w=random(384, 128))
    zen4 = INSTRUCTION_SETS["zen4"]
    with as_on(_TRIPLE) as listings:
        for model, isa in (varied()[0], zen4), (product, zen4), (product, replace(zen4, precision="int16")):
            build_program(load_source(model), Options(2, isa=isa, without_methods=("Strassen",)))
    return re.findall(r"(?ms)^\w+:\n.*?^\.Lfunc_end", "".join(listings))


def test_registers_are_saved_before_they_are_used_in_inline_assembly_too(functions):
    assert all(any(re.search(rf"#APP\n(\t.*\n)*\t{add}", f) for f in functions) for add in ("vaddps", "vpaddw"))
    for function in functions:
        for name, saving, restoring in _PRESERVED:
            if first := re.search(rf".*{name}.*\n", function):
                assert re.search(saving, first[0]) and re.search(restoring, function), function.split(":")[0]


def test_a_frame_of_a_page_or_more_is_probed(functions):
    """Windows grows a stack only when its pages are touched in order."""
    probed = [f for f in functions if re.search(r"\$__chkstk, %r11\n\tcallq\t\*%r11\n\tsubq\t%rax, %rsp", f)]
    assert probed and probed == [f for f in functions if re.search(r"subq\t%\w+, %rsp", f)]
    assert max(map(int, re.findall(r"subq\t\$(\d+), %rsp", "".join(functions)))) < _PAGE
