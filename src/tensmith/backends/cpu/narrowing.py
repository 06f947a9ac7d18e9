"""Rounds the operands of a product to 16 bits, for `precision="bf16"` and `"int16"`. A lane holds two steps.

For int16 the depth goes in blocks, each led by a lane with its scale. A row's block is scaled to a length of at most
2**15 and a column's to less than 2**16, so by the Cauchy-Schwarz inequality no sum can overflow, whatever the data.
A block that is not finite gets NaN for a scale.

Integers pair as `pairing.py` describes, but exactly: what overflows on the way cancels modulo 2**32. Only x + w must
fit, so no element may pass 2**14. A second leading lane then holds the block's own products, negated.
"""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import cast

import numpy as np

from tensmith.backends.cpu.halves import rounded_to_bfloat16
from tensmith.backends.cpu.language import Function, Pointer, Register, Variable
from tensmith.backends.cpu.microkernels import INT16, Microkernel, seen_as, short_pairs
from tensmith.backends.cpu.pairing import TRIPLE
from tensmith.backends.cpu.primitives import across_lanes
from tensmith.graph import sizes
from tensmith.graph.dtypes import BFLOAT16, FLOAT32, INT32, Array
from tensmith.graph.sizes import Size

# Longer blocks would leave fewer bits for each element, and shorter ones take more scaling.
BLOCK = 256
# With room for what rounding adds to a length, which is at most 8.
_LENGTH, _LONGEST_COLUMN = 32750, 65400
# Next to this number floats are whole, so a sum with it rounds, and its low bits are the integer.
_ROUNDER = 1.5 * 2**23
# Outside these, squares have overflowed or vanished, and are taken again of the elements times a power of two.
_LEAST_ENERGY, _MOST_ENERGY, _SHIFT = 2.0**-80, 2.0**120, 2.0**80


def lanes_for(microkernel: Microkernel, depth: Size) -> Size:
    return sizes.ceildiv(depth, 2) + sizes.ceildiv(depth, BLOCK) * microkernel.step.leading


def lanes_at(microkernel: Microkernel, depth: Register) -> Register:
    """The same at run time."""
    return (depth + 1) // 2 + (depth + (BLOCK - 1)) // BLOCK * microkernel.step.leading


def row_length(microkernel: Microkernel, depth: int) -> int:
    """Lanes from one rounded row to the next. An odd number of vectors keeps them out of each other's cache sets."""
    lanes = microkernel.isa.lanes
    return (-(-cast(int, lanes_for(microkernel, depth)) // lanes) + 1 | 1) * lanes


def block_lanes(microkernel: Microkernel) -> int:
    return BLOCK // 2 + microkernel.step.leading


def narrowed(microkernel: Microkernel, matrix: Array) -> Array:
    """A finite (depth, columns) matrix as lanes."""

    def in_lanes(halves: Array) -> Array:
        even = np.pad(halves.view(np.uint16), [(0, len(halves) % 2), (0, 0)]).astype(np.uint32)
        return np.asarray((even[::2] | even[1::2] << 16).view(INT32))

    if not microkernel.step.scaled:
        return in_lanes(matrix.astype(BFLOAT16))
    parts, largest = [], _LENGTH / 2 if microkernel.step.paired else _LENGTH
    for block in (matrix[first : first + BLOCK] for first in range(0, len(matrix), BLOCK)):
        length = np.sqrt(np.einsum("dc,dc->c", block, block, dtype=np.float64))
        scale = np.maximum(length / _LONGEST_COLUMN, np.abs(block).max(0) / largest).astype(FLOAT32)
        scale[(scale > 0) & (scale < np.finfo(FLOAT32).tiny)] = np.finfo(FLOAT32).tiny
        whole = np.rint(block / np.where(scale, scale, 1)).astype(INT16)
        parts.append(scale.view(INT32)[None])
        if microkernel.step.paired:
            triples = np.pad(whole, [(0, -len(whole) % (2 * TRIPLE)), (0, 0)]).reshape(-1, TRIPLE, 2, len(scale))
            parts.append(-np.einsum("thc,thc->c", triples[:, 1], triples[:, 2], dtype=INT32)[None])
        parts.append(in_lanes(whole))
    return np.concatenate(parts)


def _scaling(
    energy_of: Callable[[], Register], shift_by: Callable[[Register], None], note: Callable[[Register], None]
) -> Callable[[Register], Register]:
    """How to round a block's elements. `note` is given the scale that undoes it, and `shift_by` is seldom needed."""
    energy = energy_of()
    f, one = energy.f, energy.f.constant(1, FLOAT32, energy.lanes)
    back, total = Variable(one), Variable(energy)
    with f.when(((energy < _LEAST_ENERGY) | (energy > _MOST_ENERGY)).any()):
        shift = (energy < _LEAST_ENERGY).choose(_SHIFT, (energy > _MOST_ENERGY).choose(1 / _SHIFT, one))
        shift_by(shift)
        total.set(energy_of())
        back.set(total.get().equals(0).choose(0, one.binary("fdiv", shift)))
    length = f.intrinsic("sqrt", total.get().at_least(_LEAST_ENERGY))
    note((total.get() < float("inf")).choose(length * (1 / _LENGTH) * back.get(), float("nan")))
    factor = (one * _LENGTH).binary("fdiv", length)
    return lambda x: x.fma(factor, _ROUNDER).converted("bitcast", INT32)


def _with_headroom(microkernel: Microkernel, energy: Register, peak: Callable[[], Register]) -> Register:
    """The energy to scale by. No element's square passes `peak`."""
    return energy.at_least(peak() * 4) if microkernel.step.paired else energy


def store_block(microkernel: Microkernel, out: Pointer, vectors: Sequence[Register]) -> None:
    """A block of a row, as an even number of vectors that are padded with zeros."""
    f, lanes, out = out.f, microkernel.isa.lanes, out.of(INT32)
    if not microkernel.step.scaled:
        for n, (low, high) in enumerate(zip(vectors[::2], vectors[1::2], strict=True)):
            both = low.shuffled(range(2 * lanes), high)
            (out + n * lanes).store(seen_as(rounded_to_bfloat16(both, microkernel.isa), INT32))
        return
    held = [Variable(x) for x in vectors]

    def energy_of() -> Register:
        chains = [[x.get() for x in held[first::4]] for first in range(min(len(held), 4))]
        by_lane = added([reduce(lambda total, x: x.fma(x, total), rest, x * x) for x, *rest in chains])
        energy = across_lanes(Register.__add__, by_lane)
        return _with_headroom(microkernel, energy, lambda: across_lanes(Register.at_least, by_lane))

    def shift_by(shift: Register) -> None:
        for x in held:
            x.set(x.get() * shift)

    rounded = _scaling(energy_of, shift_by, out.of(FLOAT32).store)
    wide = [seen_as(rounded(x.get()), INT16) for x in held]
    packed = [seen_as(a.shuffled(range(0, 4 * lanes, 2), b), INT32) for a, b in zip(wide[::2], wide[1::2], strict=True)]
    for n, x in enumerate(packed):
        (out + (microkernel.step.leading + n * lanes)).store(x)
    if microkernel.step.paired:
        products, zero = [], f.constant(0, INT32, lanes)
        for n, (x, after) in enumerate(zip(packed, [*packed[1:], zero], strict=True)):
            starts_pair = ((f.counting(lanes, INT32) + n * lanes) % TRIPLE).equals(1)
            products.append(short_pairs(x, starts_pair.choose(x.shuffled(range(1, lanes + 1), after), 0)))
        out[1] = across_lanes(Register.__add__, added(products)) * -1


def added(terms: Sequence[Register]) -> Register:
    """As a tree, which is soon done."""
    return terms[0] if len(terms) == 1 else added(terms[: len(terms) // 2]) + added(terms[len(terms) // 2 :])


@cache
def row_function(microkernel: Microkernel, depth: int, weighted: bool = False) -> tuple[str, str]:
    """Of where to, where from, and the row's factors if it is `weighted`. Up to a vector more is written."""
    f, lanes = Function(3), microkernel.isa.lanes
    out, *operands = (each.pointer(FLOAT32) for each in f.parameters[: 2 + weighted])

    def block(nth: Register, count: int) -> None:
        def vector(d: int) -> Register:
            mask = f.first_lanes(count - d, lanes) if d + lanes > count else None
            return reduce(Register.__mul__, [(x + (nth * BLOCK + d)).load(lanes, mask) for x in operands])

        places = range(0, count + -count % (2 * lanes), lanes)
        store_block(microkernel, out + nth * block_lanes(microkernel), [vector(d) for d in places])

    if depth >= BLOCK:
        with f.loop(0, depth // BLOCK) as nth:
            block(nth, BLOCK)
    if depth % BLOCK:
        block(f.constant(depth // BLOCK), depth % BLOCK)
    name = f"narrow_row_{microkernel.isa.name}_{microkernel.name}_{depth}_{int(weighted)}"
    return name, f.text(name)


@cache
def panel_function(microkernel: Microkernel) -> tuple[str, str]:
    """Of where to, a panel of floats, its depth and its width."""
    f, lanes, step = Function(4), microkernel.isa.lanes, microkernel.step
    out, panel, depth, width = f.parameters[0].pointer(INT32), f.parameters[1].pointer(FLOAT32), *f.parameters[2:]

    def pair(d: Register) -> list[Register]:
        even, odd = ((panel + (n * width + column)).load(lanes) for n in (d, (d + 1).at_most(end - 1)))
        return [x * shift.get() if step.scaled else x for x in (even, (d + 1 < end).choose(odd, 0))]

    def energy_of() -> Register:
        totals, peaks = ([Variable(f.constant(0, FLOAT32, lanes)) for _ in range(2)] for _ in range(2))
        with f.loop(first, end, 2) as d:
            for total, peak, x in zip(totals, peaks, pair(d), strict=True):
                total.set(total.get() + x * x)
                peak.set(peak.get().at_least(x * x))
        energy = totals[0].get() + totals[1].get()
        return _with_headroom(microkernel, energy, lambda: peaks[0].get().at_least(peaks[1].get()))

    def as_bfloat16(x: Register) -> Register:
        return rounded_to_bfloat16(x, microkernel.isa).converted("zext", INT32)

    with f.loop(0, depth, BLOCK) as first, f.loop(0, width, lanes) as column:
        end, shift = (first + BLOCK).at_most(depth), Variable(f.constant(1, FLOAT32, lanes))
        top = out + (lanes_at(microkernel, first) * width + column)
        rounded = _scaling(energy_of, shift.set, top.of(FLOAT32).store) if step.scaled else as_bfloat16
        lines, count = top + width * step.leading, (end - first + 1) // 2
        with f.loop(0, count) as n:
            even, odd = map(rounded, pair(first + n * 2))
            (lines + n * width).store(even & 0xFFFF | odd.binary("shl", 16))
        if step.paired:
            own = Variable(f.constant(0, INT32, lanes))
            with f.loop(2, count, TRIPLE) as n:
                own.set(own.get() - short_pairs(*((lines + at * width).load(lanes) for at in (n - 1, n))))
            (top + width).store(own.get())
    name = f"narrow_panel_{microkernel.isa.name}_{microkernel.name}"
    return name, f.text(name)
