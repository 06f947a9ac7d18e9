"""Winograd's inner product (1968), for processors whose adders stand idle beside their multiply-add units.

    x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1

The last two terms depend on the row alone and on the column alone, so they are summed once. Of every three steps, two
go that way and one is plain: two multiply-adds and two additions, where there were three multiply-adds.

The sums x + w are accurate only if both sides are of one magnitude. So rows and columns are scaled to a mean square
near 1, by powers of two, which round nothing.
"""

from collections.abc import Callable, Sequence

import numpy as np

from tensmith.backends.cpu.isa import InstructionSet
from tensmith.backends.cpu.language import Function, Pointer, Register, Variable
from tensmith.backends.cpu.primitives import across_lanes
from tensmith.graph.dtypes import FLOAT32, INT32

TRIPLE = 3
# What stands before a prepared row: the sum of its x0 x1, which is NaN if it must not be paired, and its scale.
_OWN_PRODUCTS, _SCALE = -2, -1
# Squares and their reciprocals stay far from the ends of float32.
SMALLEST, LARGEST = 1e-30, 1e30
# A larger row is divided by this power of two, or its sums could overflow before the columns' scales bring them down.
HEADROOM = 16
# What a row's rounding is relative to may have this many times the energy of its solid inputs: see `balance.py`.
MOST_ENERGY = 256
# Random rows stay within this many standard deviations. One that does not has two outliers in one pair.
_DEVIATIONS = 8

Sums = Sequence[Sequence[Variable]]


def padded_depth(depth: int) -> int:
    return -(-depth // TRIPLE) * TRIPLE


def row_length(depth: int, isa: InstructionSet) -> int:
    """Floats from one prepared row to the next. An odd number of vectors keeps them out of each other's cache sets."""
    return (-(-depth // (TRIPLE * isa.lanes)) * TRIPLE + 1 | 1) * isa.lanes


def prepare_row(
    f: Function,
    lanes: int,
    piece: Callable[[Register], Pointer],
    pieces: int,
    length: int,
    row: Pointer,
    scales: Pointer,
    solid: Pointer | None = None,
) -> None:
    """Scales `pieces` runs of `length` floats into `row`, which needs a vector's room before it."""
    zero, depth, group = f.constant(0, FLOAT32, lanes), pieces * length, TRIPLE * lanes
    squares, products, felt = [Variable(zero) for _ in range(TRIPLE)], Variable(zero), Variable(zero)

    def copy(place: Register, count: int) -> None:
        for total, first in zip(squares, range(0, count, lanes), strict=False):
            mask, at = f.first_lanes(count - first, lanes) if count - first < lanes else None, start + place + first
            x = (source + (place + first)).load(lanes, mask) * (scales + at).load(lanes, mask)
            (row + at).store(x, mask)
            total.set(x.fma(x, total.get()))
            if solid:
                felt.set((x * x).fma((solid + at).load(lanes, mask), felt.get()))

    if depth % group:
        (row + depth // group * group).store(f.constant(0, FLOAT32, group))
    with f.loop(0, pieces) as n:
        source, start = piece(n), n * length
        with f.loop(0, length - length % group, group) as place:
            copy(place, group)
        copy(f.constant(length - length % group), length % group)
    mean = across_lanes(Register.__add__, squares[0].get() + squares[1].get() + squares[2].get()) * (1 / depth)
    in_range = (mean > SMALLEST) & (mean < LARGEST)
    # Half of the exponent field, which is biased by 127, gives the root.
    exponent = in_range.choose(mean.converted("bitcast", INT32).binary("lshr", 24) + 64, 127)
    exponent = (mean >= LARGEST).choose(exponent + HEADROOM, exponent)
    scale, inverse = (e.binary("shl", 23).converted("bitcast", FLOAT32) for e in (exponent, exponent * -1 + 254))
    with f.loop(0, depth, group) as place:
        x = (row + place).load(group) * inverse
        (row + place).store(x)
        products.set(x.shuffled(range(0, group, TRIPLE)).fma(x.shuffled(range(1, group, TRIPLE)), products.get()))
    own = across_lanes(Register.__add__, products.get())
    # The mean square may be 2, and a third of the steps start a pair.
    tame = f.intrinsic("fabs", own) < 2 * _DEVIATIONS * (depth / TRIPLE) ** 0.5
    if solid:
        tame &= mean * depth <= across_lanes(Register.__add__, felt.get()) * MOST_ENERGY
    row[_OWN_PRODUCTS], row[_SCALE] = (in_range & tame).choose(own, np.nan), scale


def may_pair(rows: Sequence[Pointer]) -> Register:
    """Otherwise the tile runs plainly on the same operands, so that infinities and extreme rows keep their meaning."""
    total = sum((row[_OWN_PRODUCTS] for row in rows[1:]), rows[0][_OWN_PRODUCTS])
    return total.equals(total)


def add_triple(isa: InstructionSet, sums: Sums, rows: Sequence[Pointer], step: Register, weights: Pointer) -> None:
    """Three steps from `step` on."""
    lanes, vectors = isa.lanes, len(sums[0])
    if lanes == 16:
        _add_triple_in_avx512(isa, sums, rows, step, weights)
        return
    for row, totals in zip(rows, sums, strict=True):
        x0, x1, x2 = (row[step + n] for n in range(TRIPLE))
        for v, total in enumerate(totals):
            w0, w1, w2 = ((weights + (n * vectors + v) * lanes).load(lanes) for n in range(TRIPLE))
            total.set(w2.fma(x2, (w1 + x0).fma(w0 + x1, total.get())))


def _add_triple_in_avx512(
    isa: InstructionSet, sums: Sums, rows: Sequence[Pointer], step: Register, weights: Pointer
) -> None:
    """The same, written out because LLVM would spill the sums."""
    vectors, count, of_floats = len(sums[0]), len(sums) * len(sums[0]), sums[0][0].dtype == FLOAT32
    add, multiply_add = ("vaddps", "vfmadd231ps") if of_floats else ("vpaddw", "vpdpwssd")
    # Only floats can be broadcast as they are added. Integers have the plain step first: see `narrowing.py`.
    (first, second, plain), embeds = (0, 1, 2) if of_floats else (1, 2, 0), of_floats and isa.pairing.embeds
    spare = range(31, 25 if embeds else 23, -1)
    left, right, *held = (f"%zmm{n}" for n in spare)
    index, panel, lines = f"${count + len(rows)}", f"${count + len(rows) + 1}", []

    def x(row: int, nth: int) -> str:
        return f"{4 * nth}(${count + row},{index},4)"

    def load(nth: int, vector: int, register: str) -> str:
        return f"vmovups {(nth * vectors + vector) * 64}({panel}), {register}"

    for start in range(0, vectors, 2):
        some = list(zip(range(start, vectors), held[:2], held[2:4], strict=False))
        lines += [line for v, w0, w1 in some for line in (load(first, v, w0), load(second, v, w1))]
        # The second half starts with the row that the first ended on, whose inputs are still in registers.
        for nth, r in enumerate(range(len(rows))[:: -1 if start else 1]):
            x0, x1 = (f"{x(r, n)}{{1to16}}" for n in (first, second)) if embeds else held[4:]
            if not embeds and (nth or not start):
                lines += [f"vpbroadcastd {x(r, first)}, {x0}", f"vpbroadcastd {x(r, second)}, {x1}"]
            for v, w0, w1 in some:
                lines += [f"{add} {x0}, {w1}, {left}", f"{add} {x1}, {w0}, {right}"]
                lines.append(f"{multiply_add} {left}, {right}, ${r * vectors + v}")
    lines += [load(plain, v, held[v]) for v in range(vectors)]
    for r in range(len(rows)):
        # vbroadcastss would take an adder's turn. The integer form needs the load unit alone.
        lines.append(f"vpbroadcastd {x(r, plain)}, {left}")
        lines += [f"{multiply_add} {left}, {held[v]}, ${r * vectors + v}" for v in range(vectors)]
    totals = [total for row in sums for total in row]
    weights.f.assembly(lines, totals, [*rows, step, weights], [f"zmm{n}" for n in spare])


def correct(f: Function, sums: Sums, rows: Sequence[Pointer], terms: Pointer) -> None:
    """After the last step: takes off what pairing added, and undoes the scaling."""
    lanes, vectors = sums[0][0].lanes, len(sums[0])
    with f.when(may_pair(rows)):
        for row, totals in zip(rows, sums, strict=True):
            own = row[_OWN_PRODUCTS]
            for v, total in enumerate(totals):
                total.set(total.get() - ((terms + v * lanes).load(lanes) + own))
    for row, totals in zip(rows, sums, strict=True):
        scale = row[_SCALE]
        for v, total in enumerate(totals):
            total.set(total.get() * ((terms + (vectors + v) * lanes).load(lanes) * scale))
