"""A segment's tape, guards and table of launches, as instructions."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensmith.backends.cpu.script.writer import NotScriptable, Number, Writer
from tensmith.runtime.program import ALIGNMENT, Planner, Segment
from tensmith.runtime.table import MOST_BYTES, MOST_TASKS, WORK_OF_A_BYTE, table_words


@dataclass(frozen=True)
class Sizes:
    registers: list[Number]
    table: int
    arena: Number
    work: Number


def write_sizes(
    w: Writer, segment: Segment, symbols: Sequence[Number], threads: Number, broken: Callable[[int, list[Number]], int]
) -> Sizes:
    """`broken` gives the reason to stop for, if the guard of that number fails with those sizes to show."""
    values = [*symbols, *segment.tape.constants]
    for op, operands in segment.tape.operations:
        values.append(w.compute(op, *[values[n] for n in operands]))
    for number, guard in enumerate(segment.guards):
        w.stop_if(values[guard.register], "==", 0, broken(number, [values[n] for n in guard.shown]))

    own = w.compute("add", w.fold("max", (values[n] for n in segment.scratch), 0), ALIGNMENT)
    arena = w.compute("add", values[segment.arena], w.compute("mul", own, threads))
    tasks = dict.fromkeys(values[launch.tasks] for launch in segment.all_launches)
    w.stop_if(MOST_BYTES, "<", arena)
    w.stop_if(MOST_TASKS, "<", w.fold("max", tasks, 0))
    dimensions = dict.fromkeys(values[n] for shape in segment.shapes for n in shape)
    w.stop_if(w.fold("min", dimensions, 0), "<", 0)
    w.stop_if(2**63 - 1, "<", w.fold("max", dimensions, 0))

    amounts = Counter[Number]()
    for launch in segment.launches:
        amounts[values[launch.flops]] += 1
        amounts[values[launch.bytes]] += WORK_OF_A_BYTE
    work = w.compute("min", w.fold("add", (w.compute("mul", *each) for each in amounts.items()), 0), 2**62)
    return Sizes(values, w.words(table_words(segment, values, threads, own)), arena, work)


def planner_of(segment: Segment) -> Planner | None:
    w = Writer()
    given = w.words([0] * (len(segment.tape.symbols) + 1))
    threads, *symbols = (w.result("get", given + n) for n in range(len(segment.tape.symbols) + 1))
    try:
        sizes = write_sizes(w, segment, symbols, threads, lambda guard, _: guard)
    except NotScriptable:
        return None
    found = w.words([sizes.arena, sizes.work, *(sizes.registers[n] for shape in segment.shapes for n in shape)])
    return Planner(*w.finish(), given, sizes.table, found)
