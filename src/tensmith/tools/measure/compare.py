"""The project's one comparer: how far one engine's outputs are from another's.

The relative error is ‖found - expected‖ / ‖expected‖, over the elements that are finite on both sides. Any other
element must be matched, and NaN matches only NaN, and only with `equal_nan`. Other types than floats must be equal.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tensmith.errors import InputError, quoted
from tensmith.graph.arrays import Array
from tensmith.runtime.device.vendors import TOLERANCES
from tensmith.tools.measure.array_files import flattened
from tensmith.tools.measure.feeds import Feeds

FLOAT32_TOLERANCE = 1e-4
# The benchmarks' models lose up to 7e-4 of an output and 2e-3 of a position. It is an eighth of bfloat16's.
INT16_TOLERANCE = 5e-3


@dataclass(frozen=True)
class Difference:
    """One output beside its expected value. The errors are None where nothing could be subtracted."""

    name: str
    largest_error: float | None = None
    relative_error: float | None = None
    mean_squared_error: float | None = None
    problem: str | None = None
    first_index: tuple[int, ...] | None = None

    @property
    def ok(self) -> bool:
        return self.problem is None

    def with_problem(self, problem: str, index: tuple[int, ...]) -> "Difference":
        return replace(self, problem=problem, first_index=index)


class Comparison(tuple[Difference, ...]):
    """The differences of several outputs, and the worst of them."""

    @property
    def ok(self) -> bool:
        return self.problem is None

    @property
    def problem(self) -> str | None:
        return next((f"output {quoted(d.name)} {d.problem}" for d in self if not d.ok), None)

    @property
    def relative_error(self) -> float:
        return max((d.relative_error or 0.0 for d in self), default=0.0)

    @property
    def mean_squared_error(self) -> float:
        return max((d.mean_squared_error or 0.0 for d in self), default=0.0)


class Drift(NamedTuple):
    """`error` is the worst output's relative error, or for integers the share of elements that differ.

    `agreement` is the share of rows of class scores whose best class is unchanged.
    """

    error: float
    agreement: float | None


def check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"the tolerance must be a number from 0 up, not {tolerance}")


def tolerance_at(precision: str, tolerance: float | None) -> float | None:
    """The given tolerance, or else that of a precision below float32."""
    check_tolerance(tolerance)
    return (TOLERANCES | {"int16": INT16_TOLERANCE}).get(precision) if tolerance is None else tolerance


def compare_outputs(
    found: Feeds, expected: Feeds, tolerance: float | None = None, *, equal_nan: bool = False
) -> Comparison:
    """Pairs outputs by name; those whose names differ pair up in order. `equal_nan` is for two forms of one model."""
    renamed = iter([name for name in expected if name not in found])
    differences: list[Difference] = []
    for name, value in found.items():
        partner = name if name in expected else next(renamed, None)
        if partner is None:
            differences.append(Difference(name, problem="the other side has no such output"))
        else:
            differences += compare_values(name, value, expected[partner], tolerance, equal_nan)
    return Comparison([*differences, *(Difference(name, problem="is missing") for name in renamed)])


def compare_values(
    name: str, found: Any, expected: Any, tolerance: float | None = None, equal_nan: bool = False
) -> Iterator[Difference]:
    """One difference for a tensor, one per element for a sequence or a map."""
    if _kind(found) != _kind(expected):
        yield Difference(name, problem=f"is {_kind(found)}, expected {_kind(expected)}")
    elif found is None or (isinstance(found, list) and not found):
        yield Difference(name)
    elif isinstance(found, list | dict):
        for key in found if isinstance(found, dict) else range(len(found)):
            yield from compare_values(f"{name}[{key}]", found[key], expected[key], tolerance, equal_nan)
    else:
        yield _compare_arrays(name, np.asarray(found), np.asarray(expected), tolerance, equal_nan)


def drift(batches: Iterable[tuple[Feeds, Feeds]]) -> Drift:
    """Pools pairs of found and expected outputs, as if they were one batch. For changes that are meant to be lossy."""
    norms: dict[tuple[str, bool], Array] = {}
    rows = same = 0
    for found, expected in batches:
        ours = dict(flattened(found))
        for name, theirs in flattened(expected):
            own, key = ours.get(name), (name, _is_exact(theirs))
            norms[key] = np.hypot(norms.get(key, 0), _norms(own, theirs))
            is_scores = not _is_exact(theirs) and theirs.ndim == 2 and theirs.shape[1] > 1
            if is_scores and own is not None and own.shape == theirs.shape:
                rows += len(theirs)
                same += int(np.count_nonzero(own.astype(float).argmax(1) == theirs.astype(float).argmax(1)))
    errors = [_ratio(*pair) ** (2 if is_exact else 1) for (_, is_exact), pair in norms.items()]
    return Drift(max(errors, default=0.0), same / rows if rows else None)


def _norms(found: Array | None, expected: Array) -> tuple[float, float]:
    """Of the error and of the expected value. An exact element's error is 0 or 1, and its size is 1."""
    if found is None or found.shape != expected.shape:  # As when another number of boxes is found: all is wrong.
        size = max(_norms(expected, expected)[1], 1)
        return size, size
    if _is_exact(expected):
        return math.sqrt(np.count_nonzero(found != expected)), math.sqrt(expected.size)
    errors, sizes, unmatched = _by_element(found, expected, equal_nan=True)
    scale = math.sqrt(expected.size)
    return math.inf if unmatched.any() else scale * _root_mean_square(errors), scale * _root_mean_square(sizes)


def _kind(value: Any) -> str:
    if isinstance(value, list):
        return f"a sequence of {len(value)}"
    if isinstance(value, dict):
        return f"a map with keys {quoted(str(sorted(value)), limit=10_000)}"
    return "absent" if value is None else "a tensor"


def _is_exact(array: Array) -> bool:
    return array.dtype.kind in "bOUS" or "int" in array.dtype.name


def _compare_arrays(name: str, found: Array, expected: Array, tolerance: float | None, equal_nan: bool) -> Difference:
    if found.shape != expected.shape:
        return Difference(name, problem=f"has shape {found.shape}, expected {expected.shape}")
    if found.dtype.kind in "OUS" and expected.dtype.kind in "OUS":
        return _at_first(found.astype(str) != expected.astype(str), Difference(name), found, expected)
    if found.dtype != expected.dtype:
        return Difference(name, problem=f"has type {found.dtype}, expected {expected.dtype}")
    errors, sizes, wrong = _by_element(found, expected, equal_nan)
    error, size = _root_mean_square(errors), _root_mean_square(sizes)
    relative = _ratio(error, size)
    if _is_exact(found):
        wrong = found != expected  # not `errors`: float64 cannot tell large integers apart
    elif not relative <= (limit := default_tolerance(found.dtype) if tolerance is None else tolerance):
        # Some element is off by more than the norm allows. Prefer one that is also off for its own size.
        clearly = errors > limit * np.maximum(sizes, size)
        wrong = wrong | (clearly if clearly.any() else errors == errors.max())
    measured = Difference(name, float(errors.max(initial=0)), relative, error * error)
    return _at_first(wrong, measured, found, expected)


def _by_element(found: Array, expected: Array, equal_nan: bool) -> tuple[Array, Array, Array]:
    """Each element's error and size in float64, both 0 unless both sides are finite; and where those do not match."""
    wide = np.complex128 if found.dtype.kind == "c" else np.float64
    a, b = found.astype(wide), expected.astype(wide)
    finite = np.isfinite(a) & np.isfinite(b)
    unmatched = ~finite & (a != b)
    if equal_nan:
        unmatched &= ~(np.isnan(a) & np.isnan(b))
    with np.errstate(all="ignore"):
        return np.abs(np.where(finite, a - b, 0)), np.abs(np.where(finite, b, 0)), unmatched


def _root_mean_square(magnitudes: Array) -> float:
    largest = float(magnitudes.max(initial=0))  # scaled, so that the squares neither overflow nor vanish
    with np.errstate(all="ignore"):
        return largest * math.sqrt(np.square(magnitudes / largest).mean()) if largest else 0.0


def _ratio(error: float, size: float) -> float:
    return float(error / size) if size else (math.inf if error else 0.0)


def default_tolerance(dtype: np.dtype[Any]) -> float:
    if _is_exact(np.empty(0, dtype)):
        return 0.0
    # A single rounding in a 16-bit type is already above float32's tolerance.
    epsilon = float(ml_dtypes.finfo(dtype).eps)  # type: ignore[no-untyped-call]
    return max(FLOAT32_TOLERANCE, min(4 * epsilon, 0.05))


def _at_first(wrong: Array, difference: Difference, found: Array, expected: Array) -> Difference:
    """The difference, with the first wrong element as its problem."""
    if not np.any(wrong):
        return difference
    index = tuple(int(i) for i in np.unravel_index(np.argmax(wrong), found.shape))
    a, b = (quoted(x) if isinstance(x, str) else str(x) for x in (found[index], expected[index]))
    if a == b == "nan":
        return difference.with_problem(f"is NaN on both sides at {list(index)}", index)
    return difference.with_problem(f"first differs at {list(index)}: {a}, expected {b}", index)
