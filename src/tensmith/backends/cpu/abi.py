"""What every generator is given, and what it gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tensmith.backends.abi import BaseCode, BaseTarget
from tensmith.backends.cpu.isa import InstructionSet
from tensmith.graph import sizes
from tensmith.runtime.program import THREADS

threads = sizes.symbol(THREADS)
CACHE_LINE = 64
# Weights that are read just once are asked for this many bytes before. The processor's own guesses stop at each page.
FETCHED_AHEAD = 1536
# Multiply-adds in the smallest task worth handing to another core: about two microseconds.
TASK_WORK = 1 << 17
# Enough tasks for a thread that finishes early to take some over from one that was held up.
TASKS_PER_THREAD = 8


@dataclass(frozen=True)
class Target(BaseTarget):
    isa: InstructionSet
    ruled_out: Mapping[str, str] = field(default_factory=dict)  # Why methods may not be used, by their names.
    plain: bool = False  # Whether every operation must round as it is written.


@dataclass(frozen=True)
class Code(BaseCode):
    """A function `(arguments, call, task, previous task, scratch)`, and what to call it with.

    The pool calls it once for each task. `previous task` is the one that this thread ran just before in the same
    launch, or -1; it tells what the thread's scratch memory still holds.
    """

    text: str  # LLVM IR, with the function named `kernel`.
    callees: Mapping[str, str]  # The IR of the shared functions that it calls, by name.
