"""DFT and STFT. Transforms of any length are brought to those that the kernel has: short, and of small primes."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from tensmith.errors import ModelError
from tensmith.frontend.read.binding import reader
from tensmith.frontend.read.procedures import procedure
from tensmith.frontend.read.scope import Scope
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import FLOAT64, FLOATS, INT64, INTEGERS
from tensmith.graph.nodes import Type, Value, constant, size_constant
from tensmith.graph.sizes import Size
from tensmith.ops.build import apply, cast, narrow, reshape, transpose, widened
from tensmith.ops.fourier import radices
from tensmith.ops.tensor import resolve_axis

# The kernel holds two copies of as many complex rows as a vector has lanes: half a megabyte at this length with AVX2.
_LONGEST_IN_CACHE = 4096
# A device has no such kernel, and cuts a transform until plain sums will do.
_LONGEST_AS_SUMS = 32
# Vocoders take the phase of short frames, even in bins far below float32's last digit, where 0 / 0 would give NaN.
_LONGEST_IN_FLOAT64 = 64
# So that the square of a position fits in 64 bits.
_LONGEST = 2**30


def _as_complex(x: Value) -> Value:
    return x if x.shape[2] == 2 else apply("Pad", x, pads=(0, 0, 0, 0, 0, 1))


def _fitted(x: Value, length: Size) -> Value:
    """Rows cut to a length, or filled up with zeros."""
    return x if x.shape[1] == length else apply("Pad", x, pads=(0, 0, 0, 0, length - x.shape[1], 0))


def _conjugate(x: Value) -> Value:
    return x if x.shape[2] == 1 else apply("Mul", x, constant([1, -1], x.dtype))


def _over(x: Value, divisor: Size) -> Value:
    return apply("Div", x, cast(size_constant([divisor], (), INT64), x.dtype))


def _factors(length: int, longest: int) -> tuple[int, ...]:
    """One or two, for a length that has `radices`."""
    if length <= longest:
        return (length,)
    first = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    return first, length // first


def _padded_factors(least: Size) -> tuple[Size, ...]:
    """Of a length that the kernel has, and that is at least this. Unless it is a number, they are powers of two."""
    if isinstance(least, int):
        odd = (3**a * 5**b for a, b in itertools.product(range(3), repeat=2))
        return (min(n << (-(-least // n) - 1).bit_length() for n in odd),)
    first: Size = 2**16
    for power in reversed(range(1, 16)):
        first = sizes.select(sizes.at_least(4**power, least), 2**power, first)
    return first, sizes.select(sizes.at_least(first * first, 2 * least), first // 2, first)


@dataclass(frozen=True)
class _Transforms:
    """Of tensors of (rows, length, parts)."""

    scope: Scope

    def forward(self, x: Value, bins: Size) -> Value:
        """The first `bins` of the spectrum."""
        length = x.shape[1]
        if isinstance(length, int) and radices(length) is not None:
            return self._factored(x, (length,), bins)
        # By a chirp, the plain sum of the signal would be neither whole nor real where it should be.
        rest = narrow(self._by_chirp(x, bins), 1, 1, bins - 1)
        return apply("Concat", _as_complex(apply("ReduceSum", x, axes=(1,))), rest, axis=1)

    def inverse(self, x: Value) -> Value:
        return _over(_conjugate(self.forward(_conjugate(x), x.shape[1])), x.shape[1])

    def _factored(self, x: Value, factors: tuple[Size, ...], bins: Size) -> Value:
        rows, length, _ = x.shape
        if x.array is not None:
            spectrum = np.fft.fft(x.array @ np.array([1, 1j][: x.array.shape[2]]))
            return narrow(constant(np.stack([spectrum.real, spectrum.imag], -1), x.dtype), 1, 0, bins)
        if len(factors) == 1 and isinstance(length, int):
            factors = _factors(length, _LONGEST_AS_SUMS if self.scope.context.on_device else _LONGEST_IN_CACHE)
        if len(factors) == 1:
            roots = apply("Twiddles", rows=1, columns=length, first=1, order=length, dtype=x.dtype)
            if self.scope.context.on_device:
                return apply("PlainTransform", x, roots, bins=bins)
            types, work = [Type(x.dtype, (rows, bins, 2))], 64 * rows * length
            return procedure(self.scope, "FFT", [x, roots], types, work, smooth=True)[0]
        # As a matrix, a long row is transformed down its columns and then along its rows, which are many short ones.
        height, width = factors

        def across(y: Value, down: Size, along: Size) -> Value:
            matrices = transpose(reshape(y, rows, down, along, y.shape[2]), 0, 2, 1, 3)
            return reshape(matrices, rows * along, down, y.shape[2])

        columns = self._factored(across(x, height, width), (height,), height)
        roots = apply("Twiddles", rows=width, columns=height, first=0, order=length, dtype=x.dtype)
        y = self._factored(across(apply("ComplexMul", columns, roots), width, height), (width,), width)
        return narrow(reshape(across(y, height, width), rows, length, 2), 1, 0, bins)

    def _by_chirp(self, x: Value, bins: Size) -> Value:
        """Bluestein's algorithm: the transform as a convolution, which may be padded to any length."""
        length = x.shape[1]
        factors = _padded_factors(2 * length - 1)
        padded = sizes.product(factors)
        chirp = apply("Chirp", length=length, padded=padded, dtype=x.dtype)
        response = self._factored(_over(_conjugate(chirp), padded), factors, padded)
        spread = _fitted(apply("ComplexMul", x, narrow(chirp, 1, 0, length)), padded)
        product = apply("ComplexMul", self._factored(spread, factors, padded), response)
        return apply(
            "ComplexMul", _conjugate(self._factored(_conjugate(product), factors, bins)), narrow(chirp, 1, 0, bins)
        )


def _scalar(scope: Scope, value: Value, what: str) -> Size:
    if value.dtype not in INTEGERS:
        raise ModelError(f"its {what} must be an integer, not {value.dtype}")
    return scope.sizes_of(reshape(value))[0]


def _require_length(length: Size) -> None:
    valid = sizes.all_of(sizes.at_least(length, 1), sizes.at_least(_LONGEST, length))
    facts.require(valid, "it cannot make a transform of length {}", length)


def _parts(x: Value) -> int:
    if x.rank < 2 or x.dtype not in FLOATS:
        raise ModelError(f"it cannot transform a {x.dtype} tensor of rank {x.rank}")
    parts = x.shape[-1]
    valid = sizes.any_of(sizes.equal(parts, 1), sizes.equal(parts, 2))
    facts.require(valid, "its last axis must have size 1 or 2, for real or complex numbers, not {}", parts)
    return parts if isinstance(parts, int) else 1 if facts.decide(sizes.equal(parts, 1), True) else 2


@reader("DFT")
def dft(
    x: Value,
    dft_length: Value | None = None,
    *,
    scope: Scope,
    version: int,
    axis: Size | tuple[Size] | None = None,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    parts, axis = _parts(x), axis[0] if isinstance(axis, tuple) else axis
    if isinstance(axis, sizes.Sym):  # The program is made for one axis, and another is compiled if that changes.
        within = sizes.all_of(sizes.at_least(axis, -x.rank), sizes.less(axis, x.rank - 1), 1 - sizes.equal(axis, -1))
        facts.require(within, "it cannot transform along axis {}", axis)
        given = axis % x.rank
        axis = next((a for a in range(x.rank - 2, 0, -1) if facts.decide(sizes.equal(given, a), True)), 0)
    axis = resolve_axis((1 if version < 20 else -2) if axis is None else axis, x.rank)
    if axis == x.rank - 1:
        raise ModelError("its last axis holds the parts of a number, and cannot be transformed")
    extent = x.shape[axis]
    usual = 2 * (extent - 1) if onesided and inverse else extent
    length = usual if dft_length is None else _scalar(scope, dft_length, "length")
    _require_length(length)
    order = [*(a for a in range(x.rank - 1) if a != axis), axis, x.rank - 1]
    others, transforms = [x.shape[a] for a in order[:-2]], _Transforms(scope)
    rows = reshape(transpose(widened(x), *order), sizes.product(others), extent, parts)
    if onesided and inverse:
        spectrum = apply("Mirrored", _as_complex(_fitted(rows, length // 2 + 1)), length=length)
        y = narrow(transforms.inverse(spectrum), 2, 0, 1)
    elif inverse:
        y = transforms.inverse(_fitted(rows, length))
    else:
        y = transforms.forward(_fitted(rows, length), length // 2 + 1 if onesided else length)
    return cast(transpose(reshape(y, *others, *y.shape[1:]), *map(order.index, range(x.rank))), x.dtype)


@reader("STFT")
def stft(
    signal: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    scope: Scope,
    onesided: int = 1,
) -> Value:
    if signal.rank not in (2, 3) or (window and (window.rank, window.dtype) != (1, signal.dtype)):
        raise ModelError("it takes a signal of rank 2 or 3, and a window that is a vector of the same type")
    signal = reshape(signal, *signal.shape, 1) if signal.rank == 2 else signal  # As older exporters wrote it.
    (batch, samples, _), parts = signal.shape, _parts(signal)
    step, length = _scalar(scope, frame_step, "step"), window.shape[0] if window else samples
    if frame_length is not None:
        stated = _scalar(scope, frame_length, "frame length")
        length = facts.same(length, stated, "the lengths of the window and of a frame") if window else stated
    _require_length(length)
    facts.require(sizes.at_least(step, 1), "its step must be positive, not {}", step)
    facts.require(
        sizes.at_least(samples + step, length), "a signal of {} samples is shorter than a frame of {}", samples, length
    )
    count, bins = (samples - length) // step + 1, length // 2 + 1 if onesided else length
    x = reshape(widened(signal), batch, samples, parts)
    wide = FLOAT64 if sizes.bounds(length)[1] <= _LONGEST_IN_FLOAT64 else x.dtype
    cut = apply("Frames", cast(x, wide), count=count, length=length, step=step)
    if window:
        cut = apply("Mul", cut, reshape(cast(widened(window), wide), length, 1))
    y = _Transforms(scope).forward(reshape(cut, batch * count, length, parts), bins)
    y = cast(reshape(y, batch, count, bins, 2), x.dtype)
    return cast(apply("AboveTheCut", y, length=length) if parts == 1 else y, signal.dtype)
