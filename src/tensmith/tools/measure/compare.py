"""How far one engine's outputs are from another's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tensmith.errors import InputError, quoted

FLOAT32_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Difference:
    """One output beside its expected value. The errors are None where nothing could be subtracted."""

    name: str
    largest_error: float | None = None
    relative_error: float | None = None  # ‖found - expected‖ / ‖expected‖
    mean_squared_error: float | None = None
    problem: str | None = None
    first_index: tuple[int, ...] | None = None

    @property
    def ok(self) -> bool:
        return self.problem is None


def check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"the tolerance must be a number from 0 up, not {tolerance}")


def compare_outputs(
    found: Mapping[str, Any], expected: Mapping[str, Any], tolerance: float | None = None
) -> tuple[Difference, ...]:
    """Pairs outputs by name; those whose names differ pair up in order."""
    renamed = iter([name for name in expected if name not in found])
    differences: list[Difference] = []
    for name, value in found.items():
        partner = name if name in expected else next(renamed, None)
        if partner is None:
            differences.append(Difference(name, problem="the other side has no such output"))
        else:
            differences += compare_values(name, value, expected[partner], tolerance)
    return (*differences, *(Difference(name, problem="is missing") for name in renamed))


def compare_values(name: str, found: Any, expected: Any, tolerance: float | None = None) -> list[Difference]:
    """One difference for a tensor, one per element for a sequence or a map."""
    if _kind(found) != _kind(expected):
        return [Difference(name, problem=f"is {_kind(found)}, expected {_kind(expected)}")]
    if isinstance(found, dict):
        return [d for key in found for d in compare_values(f"{name}[{key}]", found[key], expected[key], tolerance)]
    if isinstance(found, list) and found:
        pairs = enumerate(zip(found, expected, strict=True))
        return [d for i, (a, b) in pairs for d in compare_values(f"{name}[{i}]", a, b, tolerance)]
    if found is None or isinstance(found, list):
        return [Difference(name)]
    return [_compare_arrays(name, np.asarray(found), np.asarray(expected), tolerance)]


def _kind(value: Any) -> str:
    if isinstance(value, list):
        return f"a sequence of {len(value)}"
    if isinstance(value, dict):
        return f"a map with keys {quoted(str(sorted(value)), limit=10_000)}"
    return "absent" if value is None else "a tensor"


def _compare_arrays(name: str, found: NDArray[Any], expected: NDArray[Any], tolerance: float | None) -> Difference:
    if found.shape != expected.shape:
        return Difference(name, problem=f"has shape {found.shape}, expected {expected.shape}")
    if found.dtype.kind in "OUS" and expected.dtype.kind in "OUS":
        return Difference(name, None, None, None, *_first(found.astype(str) != expected.astype(str), found, expected))
    if found.dtype != expected.dtype:
        return Difference(name, problem=f"has type {found.dtype}, expected {expected.dtype}")
    wide = np.complex128 if found.dtype.kind == "c" else np.float64
    a, b = found.astype(wide), expected.astype(wide)
    finite = np.isfinite(a) & np.isfinite(b)
    with np.errstate(all="ignore"):
        error, size = np.abs(np.where(finite, a - b, 0)), np.abs(np.where(finite, b, 0))
        error_rms, size_rms = _root_mean_square(error), _root_mean_square(size)
    relative = error_rms / size_rms if size_rms else (math.inf if error_rms else 0.0)
    if found.dtype.kind == "b" or "int" in found.dtype.name:
        wrong = found != expected  # not `error`: float64 cannot tell large integers apart
    else:
        limit = _default_tolerance(found.dtype) if tolerance is None else tolerance
        wrong = ~finite & (a != b)  # an infinity must be matched, and NaN matches nothing
        if not relative <= limit:
            # Some element is off by more than the norm allows. Prefer one that is also off for its own size.
            clearly = error > limit * np.maximum(size, size_rms)
            wrong = wrong | (clearly if clearly.any() else error == error.max())
    largest = float(error.max(initial=0))
    return Difference(name, largest, relative, error_rms * error_rms, *_first(wrong, found, expected))


def _root_mean_square(magnitudes: NDArray[Any]) -> float:
    largest = float(magnitudes.max(initial=0))  # scaled, so that the squares neither overflow nor vanish
    return largest * math.sqrt(np.square(magnitudes / largest).mean()) if largest else 0.0


def _default_tolerance(dtype: np.dtype[Any]) -> float:
    # A single rounding in a 16-bit type is already above float32's tolerance.
    epsilon = float(ml_dtypes.finfo(dtype).eps)  # type: ignore[no-untyped-call]
    return max(FLOAT32_TOLERANCE, min(4 * epsilon, 0.05))


def _first(wrong: Any, found: NDArray[Any], expected: NDArray[Any]) -> tuple[str | None, tuple[int, ...] | None]:
    if not np.any(wrong):
        return None, None
    index = tuple(int(i) for i in np.unravel_index(np.argmax(wrong), found.shape))
    a, b = (quoted(x) if isinstance(x, str) else str(x) for x in (found[index], expected[index]))
    if a == b == "nan":
        return f"is NaN on both sides at {list(index)}", index
    return f"first differs at {list(index)}: {a}, expected {b}", index
