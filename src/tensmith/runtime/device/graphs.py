"""The captured graphs of a segment, and when to capture another.

A block beyond its launch's tasks ends at once. So a graph whose grids have room to spare serves a range of sizes, as
the steps of a decoder need.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensmith.graph.arrays import Array
from tensmith.runtime.device.device import Device
from tensmith.runtime.device.table import Rows
from tensmith.runtime.program import Segment

# The one used longest ago goes first.
KEPT_GRAPHS = 64
# A grid that has room is this multiple of its tasks, and serves down to this fraction of itself. Up to one block for
# each core costs nothing.
GROWTH, MOST_SLACK = 2, 4
# Sizes that have come this often in a row get a graph with no spare blocks.
SETTLED = 16

# A process can capture only one graph at a time.
_capturing = threading.Lock()

# Given forms and grids, it loads those kernels and gives the function that launches them.
Launcher = Callable[[bytes, Array], Callable[[], None]]


@dataclass(frozen=True, eq=False)
class _Captured:
    forms: bytes
    grids: Array
    graph: Any


class Graphs:
    def __init__(self, segment: Segment, device: Device) -> None:
        self._segment, self._device = segment, device
        self._kept: list[_Captured] = []
        self._last_symbols: OrderedDict[bytes, tuple[int, ...]] = OrderedDict()  # By forms.
        self._last: tuple[tuple[int, ...], _Captured] | None = None
        self._repeats = self.captures = 0

    def graph_for(self, symbols: tuple[int, ...], rows: Rows, launcher: Launcher) -> Any:
        """None the first time that these kernels run together, which may well be the only time."""
        if self._last and self._last[0] == symbols:
            self._repeats += 1
            if self._repeats != SETTLED or np.array_equal(self._last[1].grids, rows.tasks):
                return self._last[1].graph
            found = self._captured(rows.forms, rows.tasks, launcher)
        else:
            before = self._last_symbols.pop(rows.forms, None)
            self._last_symbols[rows.forms] = symbols
            if len(self._last_symbols) > KEPT_GRAPHS:
                self._last_symbols.popitem(last=False)
            if before is None:
                return None
            found = self._serving(rows) or self._captured(rows.forms, self._grids(rows, symbols, before), launcher)
            self._repeats = 0
        self._kept = [*(each for each in self._kept if each is not found), found][-KEPT_GRAPHS:]
        self._last = symbols, found
        return found.graph

    def _serving(self, rows: Rows) -> _Captured | None:
        """The one with the fewest blocks."""
        most = np.maximum(MOST_SLACK * rows.tasks, self._device.hardware.cores)
        alike = (each for each in self._kept if each.forms == rows.forms)
        fitting = (each for each in alike if ((rows.tasks <= each.grids) & (each.grids <= most)).all())
        return min(fitting, key=lambda each: each.grids.sum(), default=None)

    def _grids(self, rows: Rows, symbols: tuple[int, ...], before: tuple[int, ...]) -> Array:
        """With room in the launches whose tasks depend on a symbol that has just changed."""
        tape = self._segment.tape
        moves = [now != then for now, then in zip(symbols, before, strict=True)] + [False] * len(tape.constants)
        for _, operands in tape.operations:
            moves.append(any(moves[n] for n in operands))
        roomy = np.maximum(GROWTH * rows.tasks, self._device.hardware.cores) * (rows.tasks > 0)
        return np.where([moves[launch.tasks] for launch in self._segment.launches], roomy, rows.tasks)

    def _captured(self, forms: bytes, grids: Array, launcher: Launcher) -> _Captured:
        """Nothing is allocated or loaded during the capture, so the graph owns no memory."""
        api, launch = self._device.api, launcher(forms, grids)
        graph = getattr(api, str(self._device.hardware.vendor.graph))()
        # PyTorch deals streams out of pools. One from the usual pool may be in use by another thread.
        with _capturing, api.stream(api.Stream(priority=-1)):
            graph.capture_begin(capture_error_mode="relaxed")  # Other threads, and the collector, may use the device.
            try:
                launch()
            finally:
                graph.capture_end()
        self.captures += 1
        return _Captured(forms, grids, graph)
