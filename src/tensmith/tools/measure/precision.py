"""The precision that compiled code really uses, which may be finer than the one that was asked for."""

import re
from collections.abc import Iterable

from tensmith.backends.cpu.isa import PRECISIONS
from tensmith.runtime.program import Program, Segment


def of_kernels(kinds: Iterable[str]) -> str:
    """On the CPU, the kind of a kernel names its precision unless that is float32."""
    words = {word for kind in kinds for word in re.findall(r"\w+", kind)}
    return next((precision for precision in PRECISIONS[1:] if precision in words), "fp32")


def of_programs(programs: Iterable[Program]) -> str:
    steps = (step for program in programs for step in program.main.all_steps() if isinstance(step, Segment))
    return of_kernels(each.kind for step in steps for launch in step.launches for each in (launch, *launch.body))
