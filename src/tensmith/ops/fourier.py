"""The steps around a Fourier transform. Its tensors are (rows, length, parts): one part if real, two if complex."""

import math

from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT64, INT32, DType
from tensmith.graph.expr import Expr, call, const, of_size, reduce, when, where
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.registry import Kind, Update, operator
from tensmith.ops.tensor import Tensor


def _root(turns: Size, order: Size, part: Size, dtype: DType) -> Expr:
    """A part of exp(-2 pi i turns / order). Quarter turns come off first, so that their multiples are exact."""
    quarters = of_size(4 * turns, FLOAT64) / of_size(order, FLOAT64)
    whole = call("round", quarters)
    angle, quadrant = ((quarters - whole) * (math.pi / 2)).to(dtype), whole.to(INT32) + of_size(part, INT32)
    size = where((quadrant & 1).equals(0), call("cos", angle), call("sin", angle))
    return where(((quadrant + 1) & 2).equals(0), size, -size)


@operator("Twiddles", Kind.MAPPED)
def twiddles(*, rows: Size, columns: Size, first: int, order: Size, dtype: DType) -> Tensor:
    """exp(-2 pi i (first + row) column / order)."""
    return Tensor((rows, columns, 2), dtype, lambda r, c, part: _root((first + r) * c, order, part, dtype))


@operator("Chirp", Kind.MAPPED)
def chirp(*, length: Size, padded: Size, dtype: DType) -> Tensor:
    """exp(-pi i j^2 / length) for |j| < length, in a circle of `padded` places. The others hold anything finite."""

    def at(_: Size, i: Size, part: Size) -> Expr:
        j = sizes.select(sizes.less(i, length), i, padded - i)
        return _root(j * j % (2 * length), 2 * length, part, dtype)

    return Tensor((1, padded, 2), dtype, at)


@operator("ComplexMul", Kind.MAPPED)
def complex_mul(x: Tensor, y: Tensor) -> Tensor:
    """The rows of `y`, which is complex, repeat for as long as `x` has rows."""

    def at(row: Size, i: Size, part: Size) -> Expr:
        a, (c, d) = x[row, i, 0], (y[row % y.shape[0], i, n] for n in (0, 1))
        if x.shape[2] == 1:
            return a * y[row % y.shape[0], i, part]
        return when(sizes.equal(part, 0), a * c - x[row, i, 1] * d, a * d + x[row, i, 1] * c)

    return Tensor((*x.shape[:2], 2), x.dtype, at)


@operator("PlainTransform", Kind.REDUCTION)
def plain_transform(x: Tensor, roots: Tensor, *, bins: Size) -> Tensor:
    """By its definition. `roots` is one row of twiddles."""
    length = x.shape[1]

    def at(row: Size, k: Size, part: Size) -> Expr:
        turned = Tensor((1, length, 2), x.dtype, lambda _, j, n: roots[0, j * k % length, n])
        return reduce("add", (length,), lambda j: complex_mul(x, turned)[row, j, part])

    return Tensor((x.shape[0], bins, 2), x.dtype, at)


@operator("Mirrored", Kind.MAPPED)
def mirrored(half: Tensor, *, length: Size) -> Tensor:
    """The whole spectrum of a real signal, from its `length // 2 + 1` first bins."""

    def at(row: Size, i: Size, part: Size) -> Expr:
        value = half[row, sizes.minimum(i, length - i), part]
        own_mirror = sizes.any_of(sizes.equal(i, 0), sizes.equal(2 * i, length))
        imaginary = when(own_mirror, 0, when(sizes.less(length, 2 * i), -value, value))
        return when(sizes.equal(part, 0), value, imaginary)

    return Tensor((half.shape[0], length, 2), half.dtype, at)


@operator("AboveTheCut", Kind.UPDATE)
def above_the_cut(spectra: Tensor, *, length: Size) -> Update:
    """Gives the real bins of a real signal the least positive imaginary part where they are negative.

    Their phase is pi. But PyTorch exports atan2 so that an imaginary part of 0 makes it -pi, which no network has seen.
    """

    def write(current: Tensor, n: Size, frame: Size, which: Size) -> tuple[Shape, Expr]:
        place = (n, frame, which * (length // 2))
        return (*place, 1), where(current[(*place, 0)] < 0, const(2.0**-126, spectra.dtype), 0)

    return Update(spectra, (*spectra.shape[:2], 2 - length % 2), write)


@operator("Frames", Kind.MOVEMENT)
def frames(signal: Tensor, *, count: Size, length: Size, step: Size) -> Tensor:
    """(batch, samples, parts) as (batch, count, length, parts). The frames all lie inside the signal."""
    shape = (signal.shape[0], count, length, signal.shape[2])
    return Tensor(shape, signal.dtype, lambda n, frame, i, part: signal[n, frame * step + i, part])


# The primes that the kernel has butterflies for. Beyond them, Bluestein's algorithm is no slower.
_PRIMES = (13, 11, 7, 5, 3)


def radices(length: int) -> list[int] | None:
    """Factors for the kernel's passes, if there is no large prime. Even ones last keep the middle bin exact."""
    found = []
    for radix in (*_PRIMES, 4, 2):
        while length % radix == 0:
            found.append(radix)
            length //= radix
    return found if length == 1 else None
