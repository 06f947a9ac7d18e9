"""Carries out a layout: for each part of the batch, each pass, each tile and each stage, one launch."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensmith.errors import InputError, quoted
from tensmith.graph.arrays import Array, DType
from tensmith.runtime.memory import aligned_bytes
from tensmith.runtime.program import TILED, HostCall, Program, Segment
from tensmith.runtime.segment import LoadedSegment, Plan
from tensmith.tiling.run.geometry import Boxes, Geometry, bound, held_symbols, tile_symbols
from tensmith.tiling.run.limits import Tiling, shown, with_bar
from tensmith.tiling.run.passes import WORKSPACE
from tensmith.tiling.run.planner import Layout, Sweep, lay_out

# Planning and the tables of launches take memory too: this share of the limit, up to this many bytes.
_OVERHEAD_SHARE, _MOST_OVERHEAD = 16, 4_000_000
# A run of no more launches keeps their tables for the next call. Those of a longer one would add up.
_KEPT_LAUNCHES = 256
_KEPT_LAYOUTS = 8


def usable(limit: int) -> int:
    return limit - min(limit // _OVERHEAD_SHARE, _MOST_OVERHEAD)


def _limit_for(count: int) -> int:
    return count + min(count // (_OVERHEAD_SHARE - 1) + 1, _MOST_OVERHEAD)


def check_untiled(limit: int, loaded: LoadedSegment, plan: Plan) -> None:
    """For the kernels of a branch or a loop, which run whole."""
    needed = plan.arena + sum(math.prod(shape) * dtype.itemsize for shape, dtype in plan.results)
    if loaded.segment.launches and needed > usable(limit):
        largest = max(loaded.segment.launches, key=lambda launch: plan.registers[launch.bytes])
        raise InputError(
            f"node {quoted(next(iter(largest.nodes), ''))} does not fit in a memory limit of {shown(limit)}. It is "
            f"inside a branch or a loop, so it runs whole and needs at least {shown(_limit_for(needed))}."
        )


@dataclass(frozen=True)
class _Launch:
    stage: int
    sweep: Sweep
    plan: Plan | None  # None copies the `box` of an input that kernels cannot read in place.
    box: list[list[int]]


@dataclass
class _Prepared:
    geometry: Geometry
    symbols: dict[str, int]
    given: list[int]
    layout: Layout
    report: Tiling
    launches: list[_Launch] | None = None


class TiledCall:
    def __init__(self, call: HostCall, segments: Mapping[int, LoadedSegment], program: Program) -> None:
        self.call, self.limit, main = call, program.memory_limit or 0, program.main
        self._uncounted = {*range(len(program.inputs)), *main.outputs, *main.constants}  # Slots.
        self._is_alone = len(_calls(program)) == 1
        self.report: Tiling | None = None
        steps = ((int(name), step) for name, body in call.bodies.items() for step in body.steps)
        self._kernels = {number: segments[id(step)] for number, step in steps if isinstance(step, Segment)}
        self._prepared: dict[Any, _Prepared] = {}
        self._idle: list[Array] = []

    def _plan(
        self, geometry: Geometry, symbols: Mapping[str, int], number: int, box: Any, held: Mapping[int, Any]
    ) -> Plan:
        values = {**symbols, **bound(tile_symbols, number, box)}
        for each in (number, *geometry.stages[number].sources):
            values |= bound(held_symbols, each, held[each])
        loaded = self._kernels[number]
        return loaded.new_plan(tuple([values[name] for name in loaded.segment.tape.symbols]))

    def _prepare(self, symbols: dict[str, int], given: list[int], earlier: int) -> _Prepared:
        attrs = self.call.attrs
        geometry = Geometry(attrs["stages"], attrs["results"], symbols)

        def workspace(number: int, box: Boxes) -> int:
            if number not in self._kernels:
                return 0
            return self._plan(geometry, symbols, number, box.tolist(), geometry.wholes).arena

        results = (
            geometry.stages[n]
            for n, slot in zip(geometry.results, self.call.outputs, strict=True)
            if slot not in self._uncounted
        )
        earlier += sum(math.prod(stage.shape) * stage.stage.dtype.itemsize for stage in results)
        layout = lay_out(geometry, given, workspace, usable(self.limit) - earlier)
        if (memory := layout.bytes + earlier) > usable(self.limit):
            raise InputError(
                f"node {quoted(geometry.stages[layout.fullest].stage.node)} cannot be tiled exactly within a memory "
                f"limit of {shown(self.limit)} for these inputs. The smallest limit that works is "
                f"{shown(_limit_for(memory))}; blended_tiles gives an approximate result."
            )
        tiles = [math.prod(sweep.grid) for sweep in layout.sweeps]
        report = Tiling(max(sum(n > 1 for n in tiles), 1), max(tiles), layout.parts, memory, round(layout.work, 2))
        return _Prepared(geometry, symbols, given, layout, report)

    def _launches(self, prepared: _Prepared) -> Iterator[_Launch]:
        geometry, layout = prepared.geometry, prepared.layout
        outside = {number: geometry.wholes[number] for number in (*prepared.given, *geometry.results)}
        for part, sweep in itertools.product(range(layout.parts), layout.sweeps):
            kept = {number: layout.regions[number][..., part].tolist() for number in layout.offsets} | outside
            for slab in geometry.tiles(layout.regions, range(part, part + 1), sweep.targets, sweep.members, sweep.grid):
                for tile in range(slab[sweep.targets[0]].shape[2]):
                    boxes = {number: slab[number][..., tile].tolist() for number in sweep.members}
                    yield from self._tile(prepared, sweep, boxes, boxes | kept)

    def _tile(
        self, prepared: _Prepared, sweep: Sweep, boxes: Mapping[int, Any], held: Mapping[int, Any]
    ) -> Iterator[_Launch]:
        for number, box in boxes.items():
            if any(box[0][axis] == box[1][axis] for axis in range(prepared.geometry.stages[number].axes)):
                continue
            if number in self._kernels:
                yield _Launch(number, sweep, self._plan(prepared.geometry, prepared.symbols, number, box, held), box)
            elif number < len(self.call.inputs):
                yield _Launch(number, sweep, None, box)

    def run(self, slots: list[Any], symbols: Mapping[str, int], out: Mapping[int, Array]) -> None:
        """Fills the slots of the call's outputs, with the arrays that `out` has for them if those fit."""
        arguments = [self._argument(slots[slot]) for slot in self.call.inputs if slot is not None]
        given = [n for n, x in enumerate(arguments) if self._is_readable(x)]
        waiting = (x for slot, x in enumerate(slots) if slot not in self._uncounted and hasattr(x, "shape"))
        earlier = sum(math.prod(x.shape) * x.dtype.itemsize for x in waiting)
        key = (*symbols.items(), *given, earlier)
        if (prepared := self._prepared.get(key)) is None:
            if len(self._prepared) >= _KEPT_LAYOUTS:
                self._prepared.clear()
            prepared = self._prepared[key] = self._prepare(dict(symbols), given, earlier)
        stages, layout = prepared.geometry.stages, prepared.layout
        total = layout.parts * sum(math.prod(sweep.grid) * len(sweep.members) for sweep in layout.sweeps)
        if total <= _KEPT_LAUNCHES and prepared.launches is None:
            prepared.launches = list(self._launches(prepared))

        arrays = {number: arguments[number] for number in given}
        for number, slot in zip(prepared.geometry.results, self.call.outputs, strict=True):
            arrays[number] = slots[slot] = self._result(stages[number].shape, stages[number].stage.dtype, out.get(slot))
        block = self._block(layout.bytes)
        arrays |= {number: block[offset:] for number, offset in layout.offsets.items()}
        for launch in with_bar(prepared.launches or self._launches(prepared), total, str(prepared.report)):
            stage, offsets = stages[launch.stage], launch.sweep.offsets
            ports = [block[offsets[n] :] if n in offsets else arrays[n] for n in (launch.stage, *stage.sources)]
            if launch.plan is None:
                spans = dict(zip(stage.stage.axes, map(slice, *launch.box), strict=True))
                tile = arguments[launch.stage][
                    (*(spans.get(axis, slice(None)) for axis in range(len(stage.shape))), ...)
                ]
                self._copy(tile, ports[0])
            else:
                loaded, workspace = self._kernels[launch.stage], block[offsets[WORKSPACE] :][: launch.sweep.workspace]
                loaded.run(launch.plan, [ports[passed.slot] for passed in loaded.segment.inputs], workspace)
        if self._is_alone:
            self._idle.append(block)
        self.report = prepared.report

    # A device does the rest in its own way.

    def _argument(self, value: Any) -> Any:
        return np.asarray(value)

    def _is_readable(self, x: Any) -> bool:
        return bool(x.flags.c_contiguous and x.flags.aligned)

    def _result(self, shape: tuple[int, ...], dtype: DType, offered: Array | None) -> Any:
        fits = offered is not None and (offered.shape, offered.dtype) == (shape, dtype)
        return offered if fits else np.empty(shape, dtype)

    def _copy(self, tile: Array, memory: Any) -> None:
        memory[: tile.nbytes].view(tile.dtype).reshape(tile.shape)[...] = tile

    def _block(self, count: int) -> Any:
        """Kept between calls, as an arena is."""
        try:
            block = self._idle.pop()
        except IndexError:
            return aligned_bytes(count)
        if len(block) < count:
            del block  # First, so that the two never add up.
            block = aligned_bytes(count)
        return block


def _calls(program: Program) -> list[HostCall]:
    return [step for step in program.main.steps if isinstance(step, HostCall) and step.op == TILED]


def tiled_calls(program: Program, segments: Mapping[int, LoadedSegment]) -> dict[int, TiledCall]:
    """By the identity of their steps."""
    return {id(call): TiledCall(call, segments, program) for call in _calls(program)}


def busiest(calls: Iterable[TiledCall]) -> Tiling | None:
    return max((call.report for call in calls if call.report), key=lambda r: (r.tiles, r.memory), default=None)
