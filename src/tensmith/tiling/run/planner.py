"""Decides how to stay inside a limit: the parts of the batch, the values to keep whole, and each pass's tiles."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from tensmith.runtime.program import ALIGNMENT
from tensmith.tiling.run.geometry import Boxes, Geometry, Grid, volumes
from tensmith.tiling.run.passes import WORKSPACE, Choice, Part, Pass, Workspace, packed

Kept = frozenset[int]

_MOST_PARTS = 1024
# Parts of a batch whose examples depend on each other repeat work. Up to this much is let pass.
_REPEATED_WORK = 1.25
# The shares of the limit that are tried for kept values. The rest is for tiles.
_SHARES = (0.9, 0.7, 0.4, 0.0)
# Overlaps that add less than this to the work are not worth a search for values that would shorten them.
_SLIGHT_OVERLAP = 0.15
_ROUNDS, _TRIED_IN_A_ROUND = 8, 12


@dataclass(frozen=True)
class Sweep:
    """A pass with its tiles chosen. `offsets` are those of its tiles and workspace."""

    targets: tuple[int, ...]
    members: tuple[int, ...]
    grid: Grid
    offsets: dict[int, int]
    workspace: int


@dataclass(frozen=True)
class Layout:
    """All working memory is one block of `bytes`. `offsets` are those of the kept values."""

    parts: int
    regions: dict[int, Boxes]
    offsets: dict[int, int]
    sweeps: list[Sweep]
    bytes: int
    fullest: int  # The stage to blame for the most memory.
    work: float  # As a multiple of the work without a limit.


@dataclass(frozen=True)
class _Step:
    targets: tuple[int, ...]
    members: int  # A set of stages, as bits.
    held: int  # Bytes of kept values.


def _numbers(bits: int) -> Iterator[int]:
    while bits:
        yield (bits & -bits).bit_length() - 1
        bits &= bits - 1


class _Search:
    """Over sets of values to keep. Each is computed by a pass of its own; all else, by every pass that needs it."""

    def __init__(self, part: Part, given: Collection[int]) -> None:
        self.part, geometry = part, part.geometry
        self.stages, self.results = geometry.stages, geometry.results
        self.made = [number for number in range(len(self.stages)) if number not in given]
        self._ends = set(self.results) - {source for stage in self.stages for source in stage.sources}
        # Outputs share a pass, and so the work that leads up to them.
        last: dict[int, list[int]] = defaultdict(list)
        for number in sorted(self._ends):
            last[self.stages[number].axes].append(number)
        self._last = [tuple(group) for group in last.values()]
        self._read_whole_by: dict[int, int] = {}
        self._passes: dict[tuple[tuple[int, ...], int], Pass] = {}
        self._work = cache(lambda members: sum(part.work[number] for number in _numbers(members)))

    def forced(self) -> Kept:
        """Outputs, totals, and values of which even one position of a reader needs the most part."""
        kept = {n for n in self.made if self.stages[n].folded or not self.stages[n].axes} | set(self.results)
        for number in self.made:
            box = self.part.regions[number]
            middle = (box[0] + box[1]) // 2
            for source, read in self.stages[number].reads(number, np.stack([middle, np.minimum(middle + 1, box[1])])):
                if 2 * volumes(np.maximum(read, read[0]))[0] * self.stages[source].cell > self.part.bytes[source]:
                    kept.add(source)
                    self._read_whole_by.setdefault(source, number)
        return frozenset(kept.intersection(self.made))

    def steps(self, kept: Kept) -> tuple[list[_Step], dict[int, tuple[int, int]]]:
        """The passes in order, and the first and last of them that uses each kept value."""
        members, reads = [0] * len(self.stages), [0] * len(self.stages)
        for number in self.made:
            members[number] = 1 << number
            for source in self.stages[number].sources:
                if source in kept:
                    reads[number] |= 1 << source
                else:
                    members[number] |= members[source]
                    reads[number] |= reads[source]
        groups = [*((number,) for number in sorted(kept - self._ends)), *self._last]
        lives, joined = dict[int, tuple[int, int]](), list[int]()
        for moment, targets in enumerate(groups):
            lives |= dict.fromkeys(targets, (moment, moment))
            joined.append(0)
            for target in targets:
                joined[-1] |= members[target]
                for source in _numbers(reads[target]):
                    lives[source] = lives[source][0], moment
        lives = {number: life for number, life in lives.items() if number not in self.results}
        changes = [0] * (len(groups) + 1)
        for number, (first, last) in lives.items():
            changes[first] += self.part.bytes[number]
            changes[last + 1] -= self.part.bytes[number]
        return list(map(_Step, groups, joined, itertools.accumulate(changes))), lives

    def _pass(self, step: _Step) -> Pass:
        if (key := (step.targets, step.members)) not in self._passes:
            self._passes[key] = Pass(self.part, step.targets, tuple(_numbers(step.members)))
        return self._passes[key]

    def untiled_bytes(self) -> int:
        steps = self.steps(frozenset(self.made))[0]
        return max(step.held + max(self.part.workspaces[n][1] for n in step.targets) for step in steps)

    def _saving_work(self, kept: Kept, most: float) -> Kept:
        """Adds the values that spare the most repeated work for their size, while at most `most` bytes are held."""

        def cost(kept: Kept) -> tuple[float, int]:
            steps = self.steps(kept)[0]
            return sum(self._work(step.members) for step in steps), max(step.held for step in steps)

        work, held = cost(kept)
        most = max(most, held)
        for _ in range(_ROUNDS):
            once = repeated = 0
            for step in self.steps(kept)[0]:
                once, repeated = once | step.members, repeated | once & step.members
            fitting = (number for number in _numbers(repeated) if self.part.bytes[number] <= most)
            before = kept
            for number in sorted(fitting, key=lambda n: (cost(before | {n})[0] - work) / (self.part.bytes[n] + 1)):
                less, held = cost(kept | {number})
                if less < 0.99 * work and held <= most:
                    kept, work = kept | {number}, less
            if kept == before:
                break
        return kept

    def _choices(self, kept: Kept, limit: int) -> dict[Pass, Choice]:
        return {self._pass(step): self._pass(step).best(limit - step.held) for step in self.steps(kept)[0]}

    def _score(self, kept: Kept, limit: int) -> tuple[float, float]:
        choices = self._choices(kept, limit).values()
        return max(choice.excess for choice in choices), sum(choice.work for choice in choices)

    def _shortening_overlaps(self, kept: Kept, limit: int) -> Kept:
        """A kept value ends the overlap that a tile needs. The small ones at the bottom of a U-Net end the most."""
        score = self._score(kept, limit)
        for _ in range(_ROUNDS):
            worst, choice = max(self._choices(kept, limit).items(), key=lambda item: (item[1].excess, item[1].overlap))
            if not score[0] and choice.overlap < _SLIGHT_OVERLAP * score[1]:
                break
            by_size = defaultdict(list)
            for number in (n for n in worst.members if n not in kept and self.part.bytes[n] < limit + score[0]):
                by_size[self.part.bytes[number]].append(number)
            spread = (alike[n] for _, alike in sorted(by_size.items()) for n in (len(alike) // 2, 0, -1))
            larger = [kept | {number} for number in list(dict.fromkeys(spread))[:_TRIED_IN_A_ROUND]]
            better = min(larger, key=lambda each: self._score(each, limit), default=kept)
            if self._score(better, limit) >= score:
                break
            kept, score = better, self._score(better, limit)
        return kept

    def candidates(self, limit: int) -> Iterator[Kept]:
        """The most promising first. The last takes as little memory as can be found, whatever the limit."""
        forced = self.forced()
        starts = dict.fromkeys(self._saving_work(forced, share * limit) for share in _SHARES)
        for start in sorted(starts, key=lambda kept: self._score(kept, limit)):
            if not self._score(kept := self._shortening_overlaps(start, limit), limit)[0]:
                yield kept
        yield self._shortening_overlaps(forced, 0)

    def layout(self, kept: Kept, limit: int) -> Layout:
        """Exact, where the search has estimates. It is over the limit if no grid fits."""
        parts, (steps, lives) = self.part.parts, self.steps(kept)
        regions = self.part.geometry.regions(parts, range(parts))
        sizes = {n: int(volumes(regions[n][:, : self.stages[n].axes]).max()) * self.stages[n].cell for n in lives}
        offsets = packed({number: (sizes[number], *life) for number, life in lives.items()})[0]
        sweeps, tops, work = [], [], 0.0
        for moment, step in enumerate(steps):
            live = [number for number, (first, last) in lives.items() if first <= moment <= last]
            taken = [(offsets[number], offsets[number] + sizes[number] + -sizes[number] % ALIGNMENT) for number in live]
            each, room = self._pass(step), float(limit - step.held)
            while True:
                choice = each.best(room)
                allocations = each.allocations(regions, choice.grid)
                places, top = packed(allocations, taken)
                if top <= limit or choice.excess:
                    break
                room = 0.95 * choice.memory - 1
            sweeps.append(Sweep(each.targets, each.members, choice.grid, places, allocations[WORKSPACE][0]))
            largest = max(live, key=sizes.__getitem__) if 2 * step.held > top else step.targets[0]
            tops.append((top, self._read_whole_by.get(largest, largest) if 2 * step.held > top else largest))
            work += choice.work
        once = self._pass(_Step(tuple(self.made), sum(1 << number for number in self.made), 0)).best(np.inf).work
        return Layout(parts, regions, offsets, sweeps, *max(tops), work / once)


def lay_out(geometry: Geometry, given: Collection[int], workspace: Workspace, limit: int) -> Layout:
    """The quickest way found to stay inside the limit, or else the smallest. The `given` stages are read in place."""
    search = cache(lambda parts: _Search(Part(geometry, parts, workspace), given))

    def is_wasteful(parts: int) -> bool:
        examples = -(-geometry.batch // parts)
        return sum(search(parts).part.work) * geometry.batch > _REPEATED_WORK * examples * sum(search(1).part.work)

    finest = max(min(geometry.batch, _MOST_PARTS), 1)
    finest = 1 if is_wasteful(finest) else finest
    fewest = 1
    if search(1).untiled_bytes() > limit:
        fewest += bisect.bisect_left(range(1, finest), True, key=lambda parts: search(parts).untiled_bytes() <= limit)
    for parts in dict.fromkeys((fewest, finest)):
        for kept in search(parts).candidates(limit):
            if (layout := search(parts).layout(kept, limit)).bytes <= limit:
                return layout
    return search(finest).layout(kept, 0)
