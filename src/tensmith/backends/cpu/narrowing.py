"""Rounds the operands of a product to 16 bits, for `precision="bf16"` and `"int16"`. A lane holds two steps.

For int16 the depth goes in blocks, each led by a lane with its scale. A row's block is scaled to a length of at most
2**15 and a column's to less than 2**16, so by the Cauchy-Schwarz inequality no sum can overflow, whatever the data.
A block that is not finite gets NaN for a scale.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np

from tensmith.backends.cpu.language import Function, Register, Variable
from tensmith.backends.cpu.microkernels import INT16, Microkernel, seen_as
from tensmith.backends.cpu.primitives import across_lanes
from tensmith.graph import sizes
from tensmith.graph.dtypes import BFLOAT16, FLOAT32, INT32, Array
from tensmith.graph.sizes import Size

# Longer blocks would leave fewer bits for each element, and shorter ones take more scaling.
BLOCK = 256
BLOCK_LANES = BLOCK // 2 + 1
# With room for what rounding adds to a length, which is at most 8.
_LENGTH, _LONGEST_COLUMN = 32750, 65400
# Next to this number floats are whole, so a sum with it rounds, and its low bits are the integer.
_ROUNDER = 1.5 * 2**23
# Outside these, squares have overflowed or vanished, and are taken again of the elements times a power of two.
_LEAST_ENERGY, _MOST_ENERGY, _SHIFT = 2.0**-80, 2.0**120, 2.0**80


def lanes_for(microkernel: Microkernel, depth: Size) -> Size:
    return sizes.ceildiv(depth, 2) + (sizes.ceildiv(depth, BLOCK) if microkernel.step.scaled else 0)


def lanes_at(microkernel: Microkernel, depth: Register) -> Register:
    """The same at run time."""
    return (depth + 1) // 2 + ((depth + (BLOCK - 1)) // BLOCK if microkernel.step.scaled else 0)


def narrowed(microkernel: Microkernel, matrix: Array) -> Array:
    """A finite (depth, columns) matrix as lanes."""

    def paired(halves: Array) -> Array:
        even = np.pad(halves.view(np.uint16), [(0, len(halves) % 2), (0, 0)]).astype(np.uint32)
        return np.asarray((even[::2] | even[1::2] << 16).view(INT32))

    if not microkernel.step.scaled:
        return paired(matrix.astype(BFLOAT16))
    parts = []
    for block in (matrix[first : first + BLOCK] for first in range(0, len(matrix), BLOCK)):
        length = np.sqrt(np.einsum("dc,dc->c", block, block, dtype=np.float64))
        scale = np.maximum(length / _LONGEST_COLUMN, np.abs(block).max(0) / _LENGTH).astype(FLOAT32)
        scale[(scale > 0) & (scale < np.finfo(FLOAT32).tiny)] = np.finfo(FLOAT32).tiny
        parts += [scale.view(INT32)[None], paired(np.rint(block / np.where(scale, scale, 1)).astype(INT16))]
    return np.concatenate(parts)


def _bfloat16(x: Register) -> Register:
    """In the low half of each lane. Halves round to even."""
    bits = x.converted("bitcast", INT32)
    return x.equals(x).choose((bits + 0x7FFF + (bits.binary("lshr", 16) & 1)).binary("lshr", 16), 0x7FC0)


def _scaling(energy_of: Callable[[Register | None], Register]) -> tuple[Register, Register, Register]:
    """Two factors that bring a block to its length, and the scale that undoes them. The first is nearly always 1."""
    energy = energy_of(None)
    f, one = energy.f, energy.f.constant(1, FLOAT32, energy.lanes)
    shift, total = Variable(one), Variable(energy)
    with f.when(((energy < _LEAST_ENERGY) | (energy > _MOST_ENERGY)).any()):
        shift.set((energy < _LEAST_ENERGY).choose(_SHIFT, (energy > _MOST_ENERGY).choose(1 / _SHIFT, one)))
        total.set(energy_of(shift.get()))
    length = f.intrinsic("sqrt", total.get().at_least(_LEAST_ENERGY))
    scale = (length * (1 / _LENGTH)).binary("fdiv", shift.get())
    scale = (total.get() < float("inf")).choose(total.get().equals(0).choose(0, scale), float("nan"))
    return shift.get(), (one * _LENGTH).binary("fdiv", length), scale


def _rounding(
    microkernel: Microkernel, energy_of: Callable[[Register | None], Register], note: Callable[[Register], None]
) -> Callable[[Register], Register]:
    """For one block. `note` is given its scale, if it has one."""
    if not microkernel.step.scaled:
        return _bfloat16
    shift, factor, scale = _scaling(energy_of)
    note(scale)
    return lambda x: (x * shift).fma(factor, _ROUNDER).converted("bitcast", INT32)


@contextmanager
def _blocks(microkernel: Microkernel, depth: Register) -> Iterator[tuple[Register, Register, Register]]:
    """The first step of each, its end, and the lane of its first pair."""
    with depth.f.loop(0, depth, BLOCK) as first:
        yield first, (first + BLOCK).at_most(depth), lanes_at(microkernel, first) + int(microkernel.step.scaled)


@cache
def row_function(microkernel: Microkernel) -> tuple[str, str]:
    """Of where to, where from, and the depth. The two may be one place, and up to two vectors more are written."""
    f, run = Function(3), 4 * microkernel.isa.lanes
    out, row, depth = f.parameters[0].pointer(INT32), f.parameters[1].pointer(FLOAT32), f.parameters[2]

    def sweep(visit: Callable[[Register, Register], None]) -> None:
        whole = first + ((end - first) & -run)
        with f.loop(first, whole, run) as d:
            visit(d, (row + d).load(run))
        with f.when(whole < end):
            visit(whole, (row + whole).load(run, f.first_lanes(end - whole, run)))

    def energy_of(shift: Register | None) -> Register:
        total = Variable(f.constant(0, FLOAT32, run))

        def add(_: Register, x: Register) -> None:
            x = x if shift is None else x * shift
            total.set(x.fma(x, total.get()))

        sweep(add)
        return across_lanes(Register.__add__, total.get())

    with _blocks(microkernel, depth) as (first, end, lane):
        scales: list[Register] = []
        rounded = _rounding(microkernel, energy_of, scales.append)
        sweep(lambda d, x: (out + (lane + (d - first) // 2)).store(seen_as(rounded(x).to(INT16), INT32)))
        for scale in scales:
            out.of(FLOAT32)[lane - 1] = scale
    name = f"narrow_row_{microkernel.isa.name}_{microkernel.name}"
    return name, f.text(name)


@cache
def panel_function(microkernel: Microkernel) -> tuple[str, str]:
    """Of where to, a panel of floats, its depth and its width."""
    f, lanes = Function(4), microkernel.isa.lanes
    out, panel, depth, width = f.parameters[0].pointer(INT32), f.parameters[1].pointer(FLOAT32), *f.parameters[2:]

    def pair(d: Register) -> tuple[Register, Register]:
        even, odd = ((panel + (n * width + column)).load(lanes) for n in (d, (d + 1).at_most(end - 1)))
        return even, (d + 1 < end).choose(odd, 0)

    def energy_of(shift: Register | None) -> Register:
        totals = [Variable(f.constant(0, FLOAT32, lanes)) for _ in range(2)]
        with f.loop(first, end, 2) as d:
            for total, x in zip(totals, pair(d), strict=True):
                x = x if shift is None else x * shift
                total.set(x.fma(x, total.get()))
        return totals[0].get() + totals[1].get()

    with _blocks(microkernel, depth) as (first, end, lane), f.loop(0, width, lanes) as column:
        rounded = _rounding(microkernel, energy_of, (out.of(FLOAT32) + ((lane - 1) * width + column)).store)
        with f.loop(first, end, 2) as d:
            even, odd = map(rounded, pair(d))
            (out + ((lane + (d - first) // 2) * width + column)).store(even & 0xFFFF | odd.binary("shl", 16))
    name = f"narrow_panel_{microkernel.isa.name}_{microkernel.name}"
    return name, f.text(name)
