"""Cuts a schedule into segments and gives every buffer an address. The back ends supply the kernels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby
from typing import Generic

import numpy as np

from tensmith.backends.abi import Code
from tensmith.backends.arena import plan_arena
from tensmith.backends.tape import record
from tensmith.backends.weight_store import WeightStore
from tensmith.graph import sizes
from tensmith.graph.dtypes import NATIVE, Array, DType
from tensmith.graph.facts import Check
from tensmith.graph.sizes import Size
from tensmith.runtime import call as layout
from tensmith.runtime.program import Bind, Cache, Guard, HostCall, Launch, Passed, Routine, Segment, Step
from tensmith.schedule.storage import Buffer
from tensmith.schedule.work import Binding, Held, HostWork, Kernel, Loops, Opaque, Schedule, Tuned

# A tensor's type, and its shape with None for what is not fixed.
Kind = tuple[DType, tuple[int | None, ...]]


def _kind(held: Held) -> Kind | None:
    known = held if isinstance(held, Buffer) else held.data
    if known is None or known.dtype not in NATIVE:
        return None
    return known.dtype, tuple(n if isinstance(n, int) else None for n in known.shape)


@dataclass
class _Stretch(Generic[Code]):
    """Kernels with no step of Python's between them."""

    checks: list[Check]
    codes: list[tuple[Kernel, Code]] = field(default_factory=list)

    def units(self) -> list[list[int]]:
        """The places of the codes: each alone, but those of one loop together."""
        loops = [(id(kernel), code.repeat) if code.repeat else n for n, (kernel, code) in enumerate(self.codes)]
        return [list(places) for _, places in groupby(range(len(loops)), loops.__getitem__)]


def _symbols(check: Check) -> set[str]:
    return {v.label for size in (check.condition, *check.shown) for v in sizes.variables(size)}


class Assembler(ABC, Generic[Code]):
    def __init__(self, typical: Callable[[Size], int], store: WeightStore) -> None:
        self.typical, self._store = typical, store
        self._weights: dict[Buffer, int] = {}
        self.kinds: dict[int, list[Kind | None]] = {}  # By a routine's id, for each slot with a native tensor.

    @abstractmethod
    def generate(self, work: Loops | Tuned) -> list[Code]: ...

    @abstractmethod
    def function(self, code: Code, passed: Container[Buffer]) -> str:
        """Keeps a kernel, and gives its name. `passed` are the arrays that enter or leave its segment."""

    def _generated(self, kernel: Kernel) -> Iterator[tuple[Kernel, Code]]:
        for code in (code for code in self.generate(kernel.work) if code.tasks != 0):
            for weight in (b for b in code.buffers if b.contents and b not in self._weights):
                self._weights[weight] = self._store.place(weight)
            yield kernel, code

    def _stretches(self, schedule: Schedule) -> Iterator[_Stretch[Code] | HostWork | Binding]:
        """Each check goes to the first stretch after its symbols are bound."""
        unbound = {name for step in schedule.steps if isinstance(step, Binding) for name in step.symbols}
        waiting, stretch = list(schedule.facts.checks.values()), None
        for step in (*schedule.steps, None):
            if stretch is None and not isinstance(step, Binding):
                stretch = _Stretch[Code]([check for check in waiting if not _symbols(check) & unbound])
                waiting = [check for check in waiting if _symbols(check) & unbound]
            if stretch and isinstance(step, Kernel):
                with schedule.facts.active():
                    stretch.codes += self._generated(step)
                continue
            if stretch and (stretch.codes or stretch.checks):
                yield stretch
            stretch = None
            if isinstance(step, Binding):
                unbound -= set(step.symbols)
            if isinstance(step, Binding | HostWork):
                yield step

    def routine(self, schedule: Schedule) -> Routine:
        parts = list(self._stretches(schedule))
        slots: dict[Held, int] = {held: n for n, held in enumerate(schedule.inputs)}
        filled = set(slots)

        def slot(held: Held) -> int:
            return slots.setdefault(held, len(slots))

        touched = {
            n: {b: None for _, c in p.codes for b in c.buffers} for n, p in enumerate(parts) if isinstance(p, _Stretch)
        }
        crossing: set[Held] = {
            b for b, count in Counter(b for each in touched.values() for b in each).items() if count > 1
        }
        crossing |= {*schedule.inputs, *schedule.outputs, *(p.source for p in parts if isinstance(p, Binding))}
        crossing |= {held for p in parts if isinstance(p, HostWork) for held in (*p.inputs, *p.outputs) if held}

        steps: list[Step] = []

        def add_segment(stretch: _Stretch[Code], passed: Sequence[Buffer]) -> None:
            inputs, results = ({b: slot(b) for b in passed if (b in filled) == arrives} for arrives in (True, False))
            steps.append(self._segment(stretch, inputs, results))
            filled.update(results)

        def ready(*needed: Held | None) -> None:
            # An array that is always empty has no kernel to write it, but must exist.
            if missing := [b for b in dict.fromkeys(needed) if isinstance(b, Buffer) and b not in filled]:
                add_segment(_Stretch([]), missing)

        for n, part in enumerate(parts):
            if isinstance(part, _Stretch):
                add_segment(part, [b for b in touched[n] if b in crossing and b.contents is None])
            elif isinstance(part, Binding):
                ready(part.source)
                steps.append(Bind(slot(part.source), part.symbols, part.from_elements))
            else:
                ready(*part.inputs)
                node, bodies = part.node, {name: self.routine(body) for name, body in part.bodies.items()}
                attrs = {name: a for name, a in node.attrs.items() if name not in bodies}
                inputs = tuple(slot(held) if held else None for held in part.inputs)
                steps.append(
                    HostCall(
                        node.op, next(iter(node.origins), ""), inputs, tuple(map(slot, part.outputs)), attrs, bodies
                    )
                )
                filled.update(part.outputs)
        ready(*schedule.outputs)
        outputs = tuple(map(slot, schedule.outputs))
        constants = {
            n: _frozen(held.data) for held, n in slots.items() if isinstance(held, Opaque) and held.data is not None
        }
        routine = Routine(len(slots), constants, tuple(steps), outputs)
        if schedule.caches:
            tape, register = record(size for each in schedule.caches for size in (*each.present.shape, each.changes))
            caches = (
                Cache(
                    slots[c.past],
                    schedule.outputs.index(c.present),
                    c.axis,
                    tuple(map(register.__getitem__, c.present.shape)),
                    register[c.changes],
                )
                for c in schedule.caches
            )
            routine = replace(routine, caches=tuple(caches), cache_tape=tape)
        self.kinds[id(routine)] = list(map(_kind, slots))
        return routine

    def _segment(self, stretch: _Stretch[Code], inputs: dict[Buffer, int], results: dict[Buffer, int]) -> Segment:
        passed = {buffer: layout.FIRST_ARRAY + n for n, buffer in enumerate((*inputs, *results))}
        units = stretch.units()
        touched = ([b for n in unit for b in stretch.codes[n][1].buffers] for unit in units)
        uses = [[b for b in each if b.contents is None and b not in passed] for each in touched]
        cells, cell_bytes = plan_arena(uses, self.typical)
        starts = list(accumulate([0, *cell_bytes]))

        def words(argument: Size | Buffer, code: Code) -> tuple[Size, ...]:
            if not isinstance(argument, Buffer):
                return (argument,)
            shift = code.shifts.get(argument, 0) * argument.dtype.itemsize
            if argument.inside:
                return passed[argument.inside[0]], argument.inside[1] + shift
            if argument.contents:
                return layout.WEIGHTS, self._weights[argument] + shift
            return (passed[argument], shift) if argument in passed else (layout.ARENA, starts[cells[argument]] + shift)

        numbers = [
            (
                code.tasks,
                0 if code.detail in ("copy", "join") else kernel.flops,
                sizes.total(b.bytes for b in code.buffers) + code.reread,
                *(w for a in code.arguments for w in words(a, code)),
            )
            for kernel, code in stretch.codes
        ]
        scratch = tuple(dict.fromkeys(code.scratch for _, code in stretch.codes))
        checked = (size for check in stretch.checks for size in (check.condition, *check.shown))
        tape, register = record(
            [
                *checked,
                starts[-1],
                *scratch,
                *(code.repeat.turns for _, code in stretch.codes if code.repeat),
                *(s for b in passed for s in b.shape),
                *(s for each in numbers for s in each),
            ]
        )

        def registers(each: Sequence[Size]) -> tuple[int, ...]:
            return tuple(register[size] for size in each)

        launches = []
        for (kernel, code), each in zip(stretch.codes, numbers, strict=True):
            tasks, flops, traffic, *arguments = registers(each)
            name, kind = self.function(code, passed), f"{kernel.kind} {code.detail}".strip()
            launches.append(Launch(name, tasks, tuple(arguments), kind, kernel.origins, flops, traffic, code.blamed))

        def whole(unit: Sequence[int]) -> Launch:
            first, repeat = launches[unit[0]], stretch.codes[unit[0]][1].repeat
            if repeat is None:
                return first
            body = tuple(launches[n] for n in unit)
            return replace(first, function="", tasks=register[repeat.turns], arguments=(), blamed=(), body=body)

        guards = tuple(Guard(register[c.condition], c.message, registers(c.shown), c.node) for c in stretch.checks)
        entering, leaving = (
            tuple(Passed(n, b.dtype, registers(b.shape)) for b, n in each.items()) for each in (inputs, results)
        )
        table = tuple(map(whole, units))
        return Segment(tape, guards, table, entering, leaving, register[starts[-1]], registers(scratch))


def _frozen(array: Array) -> Array:
    kept = np.array(array, order="C")
    kept.flags.writeable = False
    return kept
