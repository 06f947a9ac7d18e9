"""A compiled model as plain data: object code, size arithmetic, steps and packed weights.

Built files hold these records by name, so each field stays, with its meaning. A new one needs a default.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tensmith.graph.arrays import Array, DType

# Every buffer starts on a cache line, which is also the widest vector.
ALIGNMENT = 64

# The symbol for the number of threads, by which kernels divide their work.
THREADS = "<threads>"
# The positions that a cache's array has room for if it is extended in place, and whether to note what is overwritten.
ROOM, UNDO = "<room>", "<undo>"
# Their values for a call whose outputs have arrays of their own.
APART = {ROOM: 0, UNDO: 0}
# What a check on data blames if it only tests an assumption. Once one has failed, it is a symbol of the next example.
UNUSUAL_DATA = "<unusual data>"


def axis_symbol(port: str, axis: int) -> str:
    """Each dynamic axis has a symbol of its own: two with one name need not be equal."""
    return f"{port}[{axis}]"


@dataclass(frozen=True)
class Port:
    """An input or output. A size is a number, the name of a dynamic axis, or None; `dtype` is None unless a tensor."""

    name: str
    dtype: DType | None
    shape: tuple[int | str | None, ...] | None


@dataclass(frozen=True)
class Fallback:
    """A node that runs outside generated code."""

    node: str
    op: str
    reason: str


@dataclass(frozen=True)
class Tape:
    """Straight-line integer arithmetic. Registers hold the symbols, then the constants, then each result."""

    symbols: tuple[str, ...]
    constants: tuple[int, ...]
    operations: tuple[tuple[str, tuple[int, ...]], ...]


@dataclass(frozen=True)
class Guard:
    """A register that must be 1. With a message it is a requirement; without, an assumption."""

    register: int
    message: str | None
    shown: tuple[int, ...]
    node: str


@dataclass(frozen=True)
class Launch:
    """One run of a kernel. The numbers are registers."""

    function: str
    tasks: int
    arguments: tuple[int, ...]
    kind: str
    nodes: tuple[str, ...]
    flops: int
    bytes: int
    blamed: tuple[str, ...]  # The node behind each index check in the kernel.
    body: tuple[Launch, ...] = ()  # A loop has these in place of a function, and `tasks` counts its turns.


@dataclass(frozen=True)
class Passed:
    """An array that enters or leaves a segment."""

    slot: int
    dtype: DType
    shape: tuple[int, ...]  # Registers.


@dataclass(frozen=True)
class Planner:
    """A segment's tape, guards and table as a script. It stops with the number of a guard that fails."""

    code: bytes = field(repr=False)
    memory: bytes = field(repr=False)  # As it is at first. The numbers below are words of it.
    given: int  # The number of threads, then the symbols.
    table: int
    found: int  # The bytes of the arena, the work, then the dimensions of the segment's `shapes`.


@dataclass(frozen=True)
class Segment:
    """Kernels that run in one foreign call. They address the arena, the weights, then each input and result."""

    tape: Tape
    guards: tuple[Guard, ...]
    launches: tuple[Launch, ...]
    inputs: tuple[Passed, ...]
    results: tuple[Passed, ...]
    arena: int  # The register with its bytes.
    scratch: tuple[int, ...]  # Registers. Each thread needs as many bytes of its own as the largest says.
    planner: Planner | None = None

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Those of its inputs and results, each once."""
        return list(dict.fromkeys(passed.shape for passed in (*self.inputs, *self.results)))

    @property
    def all_launches(self) -> list[Launch]:
        """With those inside loops, in the order of the table."""
        return [each for launch in self.launches for each in (launch, *launch.body)]


@dataclass(frozen=True)
class Bind:
    """Gives symbols the dimensions, or the elements, of the array in a slot."""

    slot: int
    symbols: tuple[str | None, ...]
    from_elements: bool


# The call that runs stages tile by tile. Its bodies are their kernels, by the stage's number.
TILED = "Tiled"
CONTROL_FLOW = ("If", "Loop", "Scan")


@dataclass(frozen=True)
class Stage:
    """A value that can be computed one box at a time, or an input. Sizes and edges are registers of its `tape`."""

    node: str
    tape: Tape
    dtype: DType
    shape: tuple[int, ...]
    axes: tuple[int, ...]  # Those along which it may be cut.
    folded: tuple[int, ...]  # If it is a total, the extents that it is summed over tile by tile.
    work: int
    reads: tuple[tuple[int, tuple[int, ...]], ...]  # Earlier stages, with a start and an end for each of their axes.


@dataclass(frozen=True)
class HostCall:
    """A node that is no kernel: control flow, or a fallback. `attrs` is plain data; `bodies` are its subgraphs."""

    op: str
    node: str
    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]
    attrs: dict[str, Any]
    bodies: dict[str, Routine]


Step: TypeAlias = Segment | Bind | HostCall


def slots_of(step: Step) -> tuple[list[int], list[int]]:
    """Those that it reads, and those that it fills."""
    if isinstance(step, Segment):
        return [passed.slot for passed in step.inputs], [passed.slot for passed in step.results]
    if isinstance(step, Bind):
        return [step.slot], []
    return [slot for slot in step.inputs if slot is not None], list(step.outputs)


def within(steps: Iterable[Step]) -> Iterator[Step]:
    """Each step, followed by those of its bodies."""
    for step in steps:
        yield step
        for body in step.bodies.values() if isinstance(step, HostCall) else ():
            yield from within(body.steps)


@dataclass(frozen=True)
class Stop:
    """What a script asks of its host. Sizes are given as the cells that hold them.

    "arrays": arrays of these types and shapes, each under those numbers.
    "arena": one of that size.
    "assumption": another program, because of `node`.
    "refused": the error of a segment, whose symbols have those sizes.
    "heavy": to run such a segment in pieces.
    """

    kind: str
    segment: int = 0
    sizes: tuple[int, ...] = ()
    arrays: tuple[tuple[DType, tuple[int, ...], tuple[int, ...]], ...] = ()
    node: str = ""


@dataclass(frozen=True)
class Script:
    """Instructions for the pool's interpreter that do all of a routine's steps from `first` up to `end`."""

    code: bytes = field(repr=False)
    memory: bytes = field(repr=False)  # As it is at first.
    first: int
    end: int
    inputs: tuple[tuple[int, DType, int], ...]  # The slot, type and rank of each of its first arrays.
    outputs: tuple[int, ...]  # The slots of its other arrays.
    needed: tuple[tuple[str, int], ...]  # The symbols that it is given, with the word for each.
    bound: tuple[tuple[str, int], ...]  # Those that it binds, with their cells.
    symbols_outlive: bool  # Whether later steps may use them.
    constants: tuple[tuple[int, Array], ...]  # Each with the word for its address.
    tables: tuple[int, ...]  # The word at which the table of each segment `within` its steps starts.
    stops: tuple[Stop, ...]


@dataclass(frozen=True)
class Cache:
    """An output that may be made in place of an input. Its sizes are registers of its routine's `cache_tape`."""

    input: int
    output: int  # Its place among the outputs.
    axis: int | None  # Along which it grows.
    shape: tuple[int, ...]
    changes: int  # The elements that a call may overwrite.


@dataclass(frozen=True)
class Routine:
    """A graph or subgraph. Values pass between its steps in numbered slots; its inputs arrive in the first ones."""

    slots: int
    constants: dict[int, Array]
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    scripts: tuple[Script, ...] = ()
    caches: tuple[Cache, ...] = ()
    cache_tape: Tape | None = None

    def all_steps(self) -> Iterator[Step]:
        return within(self.steps)


@dataclass(frozen=True)
class Processor:
    """What object code needs of a machine. The system is as `sys.platform` names it, the rest as LLVM does."""

    name: str
    system: str
    architecture: str
    features: tuple[str, ...]


@dataclass(frozen=True)
class Program:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    main: Routine
    objects: tuple[bytes, ...] = field(repr=False)
    pool: bytes = field(repr=False)  # The object code of the thread pool that these kernels expect.
    weights: Array = field(repr=False)
    defaults: tuple[Port, ...] = ()  # Inputs whose default was folded in.
    processor: Processor | None = None
    extents: tuple[tuple[int, int], ...] = field(default=(), repr=False)  # The start and bytes of each weight.
    memory_limit: int | None = None
    blended_tiles: tuple[int, ...] | None = None
    unchecked: tuple[str, ...] = ()  # The operators, folded or not, that onnx.reference computes without being trusted.

    @property
    def fallbacks(self) -> tuple[Fallback, ...]:
        calls = (step for step in self.main.all_steps() if isinstance(step, HostCall) and step.op == "Fallback")
        return tuple(Fallback(call.node, call.attrs["op"], call.attrs["reason"]) for call in calls)

    @property
    def may_need_another(self) -> bool:
        """Whether some valid input could need a second program."""
        return bool(self.defaults) or self.assumes

    @property
    def assumes(self) -> bool:
        guards = (guard for step in self.main.all_steps() if isinstance(step, Segment) for guard in step.guards)
        return any(guard.message is None for guard in guards)
