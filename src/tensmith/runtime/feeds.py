"""Checks the caller's arrays against the model's ports, before any native code runs."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tensmith.errors import InputError, quoted
from tensmith.runtime.program import Port


def shape_text(shape: Sequence[int | str | None] | None) -> str:
    if shape is None:
        return "any"
    return f"({', '.join('?' if d is None else quoted(str(d))[1:-1] for d in shape)})"


def fits(shape: Sequence[int], declared: Sequence[int | str | None]) -> bool:
    return len(shape) == len(declared) and all(
        n == d for n, d in zip(shape, declared, strict=True) if isinstance(d, int)
    )


def fits_together(ports: Sequence[Port], shapes: Mapping[str, Sequence[int]]) -> bool:
    """Whether each shape fits its port, and axes of one name are equal."""
    sizes: dict[int | str | None, int] = {}
    return all(
        fits(shape := shapes[port.name], port.shape or ())
        and all(sizes.setdefault(d, n) == n for n, d in zip(shape, port.shape or (), strict=True) if d is not None)
        for port in ports
    )


def check_names(given: Collection[Any], known: Sequence[Port], role: str) -> None:
    names = [port.name for port in known]
    for name in (str(name) for name in given if name not in names):
        close = difflib.get_close_matches(name, names, 1)
        way_out = (
            f"Did you mean {quoted(close[0])}?" if close else f"It has {', '.join(map(quoted, names[:8])) or 'none'}."
        )
        raise InputError(f"the model has no {role} {quoted(name)}. {way_out}")


def _as_array(port: Port, value: Any) -> Any:
    if hasattr(value, "on_device"):
        return value
    if hasattr(value, "detach"):  # A PyTorch tensor, recognised without importing PyTorch.
        value = value.detach().cpu().numpy()
    try:
        array = np.asarray(value)
        # Python's numbers have no width of their own, so they take the input's, unless that would drop a fraction.
        if isinstance(value, list | tuple | int | float) and port.dtype is not None:
            whole = port.dtype.kind in "iub"
            if array.size == 0 or array.dtype.kind in ("iub" if whole else "iubf"):
                return np.asarray(value, port.dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"input {quoted(port.name)} is not an array of {port.dtype}: {error}") from None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def conform(port: Port, feeds: Mapping[str, Any]) -> Any:
    if port.name not in feeds:
        raise InputError(f"input {quoted(port.name)} is missing")
    if port.dtype is None:
        return feeds[port.name]
    array = _as_array(port, feeds[port.name])
    if port.dtype.kind == "O" and array.dtype.kind in "US":
        array = array.astype(str).astype(object)
    if array.dtype != port.dtype:
        way_out = f"Convert it with .astype({quoted(str(port.dtype))})."
        raise InputError(f"input {quoted(port.name)} is {array.dtype}; the model expects {port.dtype}. {way_out}")
    if port.shape is not None and not fits(array.shape, port.shape):
        hint = ""
        if array.ndim == 4 and fits(np.moveaxis(array, 3, 1).shape, port.shape):
            hint = " Is the image channels-last?"
        elif fits((1, *array.shape), port.shape):
            hint = " Is the batch axis missing?"
        raise InputError(
            f"input {quoted(port.name)} has shape {array.shape}; the model expects {shape_text(port.shape)}.{hint}"
        )
    return array


def check_destination(name: str, destination: Any, result: Any = None) -> None:
    if not isinstance(destination, np.ndarray) or not destination.flags.writeable:
        raise InputError(f"out[{quoted(name)}] must be a writable NumPy array")
    if result is not None and (destination.shape, destination.dtype) != (result.shape, result.dtype):
        found = f"{destination.dtype} {destination.shape}"
        raise InputError(f"out[{quoted(name)}] is {found}; the output is {result.dtype} {result.shape}")
