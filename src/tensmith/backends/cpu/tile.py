"""The register tile: the inner loop of every product, convolution and attention."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.isa import InstructionSet
from tensmith.backends.cpu.language import WORD, Function, Pointer, Register, Variable
from tensmith.backends.cpu.multiply import STEPS
from tensmith.graph import sizes
from tensmith.graph.dtypes import Array
from tensmith.graph.sizes import Size

CACHE_LINE = 64


@cache
def _tile_function(isa: InstructionSet, vectors: int, step_name: str) -> tuple[str, str]:
    """One function serves all kernels, since its loops take every extent as an argument."""
    f, (dtype, multiply_add) = Function(11), STEPS[step_name]
    rows, starts, taps, shift, depth, panel, out, out_stride, resume, upcoming, upcoming_step = f.parameters
    # Narrow tiles do few multiply-adds a step, so the loop's own instructions would show.
    unroll = 1 if vectors * isa.lanes >= 64 else 2

    def tile(count: int) -> None:
        cells = [(r, v) for r in range(count) for v in range(vectors)]
        sums = {cell: Variable(f.constant(0, dtype, isa.lanes)) for cell in cells}
        places = {(r, v): out.pointer(dtype) + (out_stride * r + v * isa.lanes) for r, v in cells}
        with f.when(~resume.equals(0)):
            for cell in cells:
                sums[cell].set(places[cell].load(isa.lanes))
        weights, ahead = Variable(panel), Variable(upcoming)

        def step(a: list[Pointer], d: Register) -> None:
            row = weights.get().pointer(dtype)
            b = [(row + v * isa.lanes).load(isa.lanes) for v in range(vectors)]
            weights.set((row + vectors * isa.lanes).address)
            ahead.get().pointer(dtype).prefetch(level=2)
            ahead.set(ahead.get() + upcoming_step)
            for r in range(count):
                element = a[r][d].spread(isa.lanes)
                for v in range(vectors):
                    sums[r, v].set(multiply_add(sums[r, v].get(), element, b[v]))

        with f.loop(0, taps) as tap:
            a = [starts.pointer(WORD)[tap * isa.tile_rows + r].pointer(dtype) + shift for r in range(count)]
            whole = depth & -unroll
            with f.loop(0, whole, unroll) as d:
                for extra in range(unroll):
                    step(a, d + extra)
            if unroll > 1:
                with f.when(whole < depth):
                    step(a, whole)
        for cell in cells:
            places[cell].store(sums[cell].get())

    for count in range(isa.tile_rows, 0, -1):
        with f.when(rows.equals(count)):
            tile(count)
    name = f"tile_{isa.name}_{vectors}_{step_name}"
    return name, f.text(name)


def multiply_tile(
    k: Emitter,
    *,
    rows: Register | int,
    starts: Pointer,
    depth: Register | int,
    panel: Pointer,
    width: int,
    out: Pointer,
    out_stride: Register | int,
    taps: Register | int = 1,
    shift: Register | int = 0,
    resume: Register | int = 0,
    prefetch: tuple[Pointer, Register | int] | None = None,
    step: str = "float",
) -> None:
    """out[r, :width] = the sum over taps t and steps d of starts[t, r][shift + d] * panel[t, d, :width].

    `starts` holds addresses, `tile_rows` for each tap. With `resume`, the sum starts from what `out` holds.
    `prefetch` is an address, and the bytes by which it advances each step, to bring into cache meanwhile.
    """
    function = _tile_function(k.isa, width // k.isa.lanes, step)
    k.run(function, rows, starts, taps, shift, depth, panel, out, out_stride, resume, *(prefetch or (panel, 0)))


def point_at_rows(k: Emitter, starts: Pointer, first: Pointer, stride: Register | int) -> Pointer:
    """Fills `starts` for a tile whose rows are evenly spaced."""
    for r in range(k.isa.tile_rows):
        starts[r] = (first + stride * r).address
    return starts


@dataclass(frozen=True)
class Panels:
    """How a matrix's columns are cut into panels, each stored as (depth, width) and padded with zeros."""

    columns: Size
    width: int
    last_width: int

    @staticmethod
    def of(columns: Size, isa: InstructionSet) -> Panels:
        if not isinstance(columns, int) or columns == 0:
            return Panels(columns, isa.panel_width, isa.panel_width)
        # Even widths: 96 columns run faster as 48 + 48 than as 64 + 32.
        vectors = -(-columns // isa.lanes)
        count = -(-vectors // isa.tile_vectors)
        each = -(-vectors // count)
        return Panels(columns, each * isa.lanes, (vectors - each * (count - 1)) * isa.lanes)

    @property
    def count(self) -> Size:
        return sizes.ceildiv(self.columns, self.width)

    @property
    def padded(self) -> Size:
        return (self.count - 1) * self.width + self.last_width

    def pack(self, matrix: Array) -> Array:
        """From (..., depth, columns) to (..., depth * padded)."""
        *stack, depth, columns = matrix.shape
        assert isinstance(self.padded, int)
        packed = np.zeros((*stack, depth * self.padded), matrix.dtype)
        for first in range(0, columns, self.width):
            width = min(self.width, self.padded - first)
            panel = packed[..., first * depth : (first + width) * depth].reshape(*stack, depth, width)
            panel[..., : columns - first] = matrix[..., first : first + width]
        return packed

    def each_kind(self, k: Emitter, panel: Register, body: Callable[[int, Register | int], None]) -> None:
        """Runs `body(width, columns in use)` for a panel. A last one that differs gets code of its own."""
        if not isinstance(self.columns, int):
            body(self.width, (k.size(self.columns) - panel * self.width).at_most(self.width))
            return
        full, rest = divmod(self.columns, self.width)
        if full:
            with k.when(panel < full):
                body(self.width, self.width)
        if rest:
            with k.when(panel.equals(full)):
                body(self.last_width, rest)


def widest_for(k: Emitter, columns: Register | int) -> int:
    """Lanes for an epilogue: the whole row of a tile where that is a power of two, to overlap its latencies."""
    return (
        columns if isinstance(columns, int) and columns > k.isa.lanes and columns & (columns - 1) == 0 else k.isa.lanes
    )
