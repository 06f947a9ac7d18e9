"""The processor that a figure was measured on."""

import re
from contextlib import suppress
from pathlib import Path

from llvmlite import binding

from tensmith.backends.cpu.isa import best_for_host


def processor_name() -> str:
    """Its maker's name for it, where the system tells that, then LLVM's and that of its row of instruction sets."""
    name = f"{binding.get_host_cpu_name()}, {best_for_host().name}"
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return f"{found[1].strip()} ({name})"
    return name
