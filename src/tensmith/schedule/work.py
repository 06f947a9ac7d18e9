"""What a schedule consists of: the units that a back end turns into kernels, and the steps between them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

from tensmith.graph import expr
from tensmith.graph.dtypes import FLOAT32, Array, DType
from tensmith.graph.facts import Facts
from tensmith.graph.nodes import Node
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.registry import Update
from tensmith.ops.tensor import Tensor, loop_variables
from tensmith.schedule.storage import Buffer, Order, Store, View, whole


def computed(dtype: DType) -> expr.Expr:
    """In an epilogue, the element that the tuned kernel has just computed."""
    return expr.make("computed", dtype)


COMPUTED = computed(FLOAT32)


@dataclass(frozen=True)
class Loops:
    """Stores made at every position of some loop variables, outermost first. Unless `ordered`, in any order."""

    variables: Shape
    stores: tuple[Store, ...]
    ordered: bool = False


def filling(view: View, tensor: Tensor, order: Order | None = None) -> Loops:
    position = loop_variables(view.shape)
    variables = position if order is None else tuple(position[axis] for axis in order)
    return Loops(variables, (view.store(position, tensor[position]),))


@dataclass(frozen=True, kw_only=True)
class Updating(Loops):
    """Ordered loops, with the positions in `view` that a step writes and reads."""

    view: View
    written: Shape
    read: tuple[Shape, ...]


def updating(view: View, update: Update) -> tuple[Loops, Loops]:
    """The loops that write its initial value, and those that then change it."""
    step, read = loop_variables(update.steps), list[Shape]()

    def current(*position: Size) -> expr.Expr:
        read.append(position)
        return view.tensor[position]

    written, value = update.write(replace(view.tensor, at=current), *step)
    changes = Updating(step, (view.store(written, value),), ordered=True, view=view, written=written, read=tuple(read))
    return filling(view, update.initial), changes


@dataclass(frozen=True)
class Tuned:
    """A node that has a kernel of its own. `epilogue` is what goes into `out`, in terms of `COMPUTED`."""

    node: Node
    operands: tuple[Tensor | None, ...]
    epilogue: Tensor
    out: View
    reader: Node | None = None  # The node that reads `out`, if it is read just once.

    def store(self, *position: Size) -> Store:
        return self.out.store(position, self.epilogue[position])


@dataclass(frozen=True, kw_only=True)
class Procedure(Tuned):
    """A node with a hand-written kernel, over whole row-major arrays. It has no epilogue: `out` is its first result."""

    inputs: tuple[Buffer | None, ...]
    results: tuple[Buffer, ...]

    @staticmethod
    def of(node: Node, inputs: tuple[Buffer | None, ...], results: tuple[Buffer, ...]) -> Procedure:
        operands, out = tuple(whole(buffer).tensor if buffer else None for buffer in inputs), whole(results[0])
        return Procedure(node, operands, out.tensor, out, inputs=inputs, results=results)


@dataclass(frozen=True)
class Kernel:
    work: Loops | Tuned
    kind: str
    origins: tuple[str, ...]
    flops: Size


@dataclass(frozen=True, eq=False)
class Opaque:
    """A value that only Python handles: a sequence, strings, a tensor of unknown rank. Or a constant for Python."""

    data: Array | None = None


Held = Buffer | Opaque


@dataclass(frozen=True)
class HostWork:
    node: Node
    inputs: tuple[Held | None, ...]
    outputs: tuple[Held, ...]
    bodies: dict[str, Schedule]


@dataclass(frozen=True)
class Binding:
    source: Held
    symbols: tuple[str | None, ...]
    from_elements: bool


Step = Kernel | HostWork | Binding
T = TypeVar("T")


@dataclass(frozen=True)
class InPlace:
    """An input and an output that may be one array: see `caches.py`."""

    past: Buffer
    present: Buffer
    axis: int | None
    changes: Size


@dataclass(frozen=True)
class Schedule:
    inputs: tuple[Held, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Held, ...]
    facts: Facts
    caches: tuple[InPlace, ...] = ()

    def each_kernel(self, visit: Callable[[Kernel], T]) -> list[T]:
        """Visits those of its bodies too, with the facts that hold there."""
        found = []
        with self.facts.active():
            for step in self.steps:
                if isinstance(step, Kernel):
                    found.append(visit(step))
                for body in step.bodies.values() if isinstance(step, HostWork) else ():
                    found += body.each_kernel(visit)
        return found

    def with_steps(self, change: Callable[[Iterable[Step]], Iterable[Step]]) -> Schedule:
        """With its steps changed, and those of its bodies."""
        steps = [
            replace(step, bodies={name: body.with_steps(change) for name, body in step.bodies.items()})
            if isinstance(step, HostWork)
            else step
            for step in self.steps
        ]
        with self.facts.active():
            return replace(self, steps=tuple(change(steps)))
