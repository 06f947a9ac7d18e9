"""The fast Fourier transform, in Stockham's order, which needs no sorting. Each lane has a row of its own."""

from __future__ import annotations

import cmath
from collections.abc import Callable
from dataclasses import dataclass

from tensmith.backends.cpu.abi import Code, Target
from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.language import Number, Pointer, Register, Variable
from tensmith.backends.cpu.primitives import transposed
from tensmith.backends.cpu.procedures.table import generates, pointers
from tensmith.graph import sizes
from tensmith.ops.fourier import radices
from tensmith.schedule.work import Procedure

# Elements of a row, over all the groups of rows in a task, from which it is worth handing to another core.
_TASK_LENGTH = 256


@dataclass(frozen=True)
class _Complex:
    re: Register
    im: Register

    def __add__(self, other: _Complex) -> _Complex:
        return _Complex(self.re + other.re, self.im + other.im)

    def __sub__(self, other: _Complex) -> _Complex:
        return _Complex(self.re - other.re, self.im - other.im)

    def times(self, re: Register, im: Register) -> _Complex:
        return _Complex(self.re.fma(re, self.im * (im * -1)), self.re.fma(im, self.im * re))

    def scaled(self, factor: float, onto: _Complex | None) -> _Complex:
        if onto is None:
            return _Complex(self.re * factor, self.im * factor)
        return _Complex(self.re.fma(factor, onto.re), self.im.fma(factor, onto.im))

    def pair(self, other: _Complex) -> tuple[_Complex, _Complex]:
        """self - i other, and self + i other."""
        return _Complex(self.re + other.im, self.im - other.re), _Complex(self.re - other.im, self.im + other.re)


def _butterfly(x: list[_Complex]) -> list[_Complex]:
    """The transform of 2, 4 or an odd number of elements."""
    n = len(x)
    if n == 2:
        return [x[0] + x[1], x[0] - x[1]]
    if n == 4:
        even, odd, (first, third) = x[0] + x[2], x[1] + x[3], (x[0] - x[2]).pair(x[1] - x[3])
        return [even + odd, first, even - odd, third]
    # Opposite elements meet conjugate roots, so their sum meets only the cosine and their difference only the sine.
    half = range(1, n // 2 + 1)
    sums, gaps = {q: x[q] + x[n - q] for q in half}, {q: x[q] - x[n - q] for q in half}
    y = [sum(sums.values(), x[0])] * n
    for p in half:
        cosines, sines = x[0], None
        for q in half:
            root = cmath.exp(2j * cmath.pi * p * q / n)
            cosines, sines = sums[q].scaled(root.real, cosines), gaps[q].scaled(root.imag, sines)
        assert sines
        y[p], y[n - p] = cosines.pair(sines)
    return y


class _Passes:
    """Two arrays of complex vectors take turns as the source and the destination."""

    def __init__(self, k: Emitter, work: Procedure, roots: Pointer, lanes: int) -> None:
        length = work.node.operands[0].shape[1]
        self.f, self.roots, self.lanes, self.length = k.f, roots, lanes, k.size(length)
        self._arrays = [Variable(k.scratch(2 * lanes * length, roots.dtype).address) for _ in range(2)]
        self.done = Variable(k.f.constant(1))  # The length of the transforms that have been made so far.

    def vector(self, place: Number, array: int = 0) -> Pointer:
        """Real and imaginary parts alternate."""
        return self._arrays[array].get().pointer(self.roots.dtype) + self.f.matched(place)[0] * self.lanes

    def run(self, radix: int) -> None:
        f, done = self.f, self.done.get()
        rest = self.length // (done * radix)
        with f.loop(0, done) as j:
            twiddles = [[self.roots[j * rest * (2 * q) + part] for part in (0, 1)] for q in range(1, radix)]
            with f.loop(0, rest) as i:
                places = [((j * radix + q) * rest + i) * 2 for q in range(radix)]
                first, *others = (_Complex(*(self.vector(at + n).load(self.lanes) for n in (0, 1))) for at in places)
                turned = (x.times(*twiddle) for x, twiddle in zip(others, twiddles, strict=True))
                for p, y in enumerate(_butterfly([first, *turned])):
                    place = ((done * p + j) * rest + i) * 2
                    self.vector(place, 1).store(y.re)
                    self.vector(place + 1, 1).store(y.im)
        self.done.set(done * radix)
        for array, address in zip(self._arrays, [array.get() for array in self._arrays][::-1], strict=True):
            array.set(address)

    def run_all(self, radix: int) -> None:
        """As many passes as what is left of the length has this factor."""
        with self.f.forever() as finished:
            self.f.leave_if(~(self.length // self.done.get() % radix).equals(0), finished)
            self.run(radix)


@generates("FFT")
def fft(work: Procedure, target: Target) -> list[Code]:
    """A length that is not a number is a power of two."""
    k, (rows, length, parts), bins = Emitter(target), work.node.operands[0].shape, work.out.shape[1]
    (x, roots, out), f = pointers(k, work), k.f
    lanes = target.isa.lanes * 4 // x.dtype.itemsize
    each = lanes * sizes.ceildiv(_TASK_LENGTH, length)
    passes, zero, spacing = _Passes(k, work, roots, lanes), f.constant(0, x.dtype, lanes), 2 if parts == 1 else 1
    with k.loop(k.task * k.size(each), ((k.task + 1) * k.size(each)).at_most(k.size(rows)), lanes) as first:
        numbers = [(first + lane).at_most(k.size(rows - 1)) for lane in range(lanes)]  # Spare lanes repeat a row.

        def take(place: Register, count: int) -> None:
            read = [(x + (row * k.size(length * parts) + place)).load(count) for row in numbers]
            for n, vector in enumerate(transposed(read) if count > 1 else [f.vector(read)]):
                passes.vector((place + n) * spacing).store(vector)
                if parts == 1:
                    passes.vector((place + n) * 2 + 1).store(zero)

        def give(place: Register, count: int) -> None:
            held = [passes.vector(place + n).load(lanes) for n in range(count)]
            for row, part in zip(
                numbers, transposed(held) if count > 1 else map(held[0].lane, range(lanes)), strict=True
            ):
                (out + (row * k.size(2 * bins) + place)).store(part)

        def in_squares(count: Register, move: Callable[[Register, int], None]) -> None:
            with f.loop(0, count & -lanes, lanes) as place:
                move(place, lanes)
            with f.loop(count & -lanes, count) as place:
                move(place, 1)

        in_squares(k.size(length * parts), take)
        passes.done.set(f.constant(1))
        for radix in dict.fromkeys(radices(length) or ()) if isinstance(length, int) else (4, 2):
            passes.run_all(radix)
        in_squares(k.size(2 * bins), give)
    return [k.finish(sizes.ceildiv(rows, each))]
