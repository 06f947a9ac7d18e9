"""A segment's table of launches. The compiler lays it out for generated code to fill in, and Python can fill it too."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import TypeVar

from tensmith.runtime import call as layout
from tensmith.runtime.program import Segment

# Task numbers share a word in pairs. No tensor that fits in memory needs this many.
MOST_TASKS = 2**31 - 1
MOST_BYTES = 2**46
# A byte of traffic counts as the FLOPs that take as long.
WORK_OF_A_BYTE = 8

T = TypeVar("T")


def table_words(segment: Segment, registers: Sequence[T], threads: T, scratch: T) -> Iterator[T | int]:
    """With 0 for each function. `scratch` is the bytes of one thread's, which comes after the segment's arena."""
    yield from (len(segment.launches), threads, registers[segment.arena], scratch)
    yield len(segment.inputs) + len(segment.results)
    for number, launch in enumerate(segment.all_launches):
        length = sum(layout.ARGUMENTS + len(each.arguments) for each in (launch, *launch.body))
        yield from (0, length, number, 0, registers[launch.tasks])
        yield from [registers[n] for n in launch.arguments]


def launch_starts(segment: Segment) -> list[int]:
    """The word at which each of `all_launches` starts, and then the table's length."""
    lengths = (layout.ARGUMENTS + len(launch.arguments) for launch in segment.all_launches)
    return list(accumulate(lengths, initial=layout.FIRST_LAUNCH))
