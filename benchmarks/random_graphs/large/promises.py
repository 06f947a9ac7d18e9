"""Holds an output to each promise.

The order of a difference or a step, and float32 intermediates in a float16 model, are built into what the oracle knows.
A breach of those shows as one of the others.
"""

import numpy as np

from benchmarks.random_graphs.large.oracle import Known

UNDERFLOW = 1e-35
# An error may be this many times what plain float32 makes at the same place.
PLAIN_LOSS = 4


def _stored(known: Known, dtype):
    """The value, and what storing it in the output's type may add to its error."""
    if dtype != np.float16:
        return known.value, UNDERFLOW
    half = np.finfo(dtype)
    fits = np.abs(known.value) + known.own < 0.99 * float(half.max)
    return np.where(fits, known.value, np.nan), float(half.eps) * np.abs(known.value) + float(half.smallest_subnormal)


@np.errstate(all="ignore")
def broken_promise(found, known: Known, channel_axis, plain=None) -> str | None:
    """The first that `found` breaks. `plain` is the same output in plain float32: what that loses is allowed."""
    if found.shape != known.value.shape:
        return f"shape: {found.shape}, not {known.value.shape}"
    (value, storing), got = _stored(known, found.dtype), found.astype(float)
    is_promised, plain = ~np.isnan(value), value if plain is None else plain.astype(float)
    error = np.where(is_promised, np.abs(got - value), 0)
    slack = np.where(is_promised, np.nan_to_num(storing + PLAIN_LOSS * np.abs(plain - value), nan=np.inf), 0)

    def norm(array):
        return np.linalg.norm(np.where(is_promised, array, 0), axis=channel_axis, keepdims=True)

    def wrong_sign(y):
        return is_promised & (((y > 0) & ~known.may_be_positive) | ((y < 0) & ~known.may_be_negative))

    checks = {
        "own inputs (not finite)": is_promised & ~np.isfinite(got) & np.isfinite(plain),
        "own inputs (a NaN or infinity is lost)": known.spoiled & np.isfinite(got) & ~np.isfinite(plain),
        "own scale": (norm(error) > norm(known.shared + slack)) & (error > known.shared + slack),
        "own inputs": error > known.own + slack,
        "exact stays exact": known.exact & (error > slack),
        "exact stays exact (sign)": wrong_sign(got) & ~wrong_sign(plain),
    }
    for promise, broken in checks.items():
        if broken.any():
            at = tuple(
                map(int, np.unravel_index(np.where(broken, np.nan_to_num(error, nan=1), -1).argmax(), got.shape))
            )
            return f"{promise}: {got[at]:.9g} for {value[at]:.9g} at {at}, and {broken.sum() - 1} more of {got.size}"
    return None
