"""A model's inputs and outputs as .npy and .npz files."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensmith.errors import InputError, quoted
from tensmith.files import atomic_write, quoted_path
from tensmith.runtime.program import Port
from tensmith.tools.measure.feeds import Feeds

_SMALLEST_MAPPED = 1 << 26  # Below this, reading a file whole costs less than any useful memory limit.


def read_feeds(arguments: Sequence[str], ports: Sequence[Port]) -> dict[str, NDArray[Any]]:
    """Reads `FILE.npz`, `NAME=FILE.npy` and `FILE.npy`. Arrays without a name go to the remaining inputs in order."""
    dtypes = {port.name: port.dtype for port in ports}
    feeds: dict[str, NDArray[Any]] = {}
    unnamed = []
    for argument in arguments:
        label, _, path = argument.partition("=")
        if not path or (label not in dtypes and Path(argument).exists()):
            label, path = "", argument
        arrays = _read(path)
        if label and len(arrays) != 1:
            raise InputError(f"{quoted_path(path)} holds {len(arrays)} arrays, so it cannot be input {quoted(label)}")
        for position, (key, array) in enumerate(arrays.items()):
            name = label or key
            if name in feeds:
                raise InputError(f"input {quoted(name)} is given twice")
            if name not in dtypes and name in ("", f"arr_{position}"):  # np.save and np.savez(file, x, y)
                unnamed.append(array)
            else:
                feeds[name] = array
    remaining = [name for name in dtypes if name not in feeds]
    if len(unnamed) > len(remaining):
        raise InputError(f"{len(feeds) + len(unnamed)} arrays are given, and the model takes {len(dtypes)}")
    feeds.update(zip(remaining, unnamed, strict=False))
    for name, dtype in dtypes.items():
        if name in feeds and dtype is not None and _is_foreign(dtype) and feeds[name].dtype == np.float32:
            feeds[name] = feeds[name].astype(dtype)
    return feeds


def write_outputs(path: Path, outputs: Feeds) -> None:
    """Writes a .npz, or a .npy if `path` ends so. A sequence becomes NAME.0, NAME.1 and so on."""
    arrays = dict(flattened(outputs))
    is_single = path.suffix.lower() == ".npy"
    if is_single and len(arrays) != 1:
        raise InputError(f"a .npy file holds one array and the model gives {len(arrays)}; write a .npz")
    with atomic_write(path) as file:
        if is_single:
            np.save(file, _storable(*arrays.values()), allow_pickle=False)
            return
        # Not np.savez, which takes names as keywords and so cannot store one called "file".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, _storable(array), allow_pickle=False)


def flattened(values: Feeds) -> Iterator[tuple[str, NDArray[Any]]]:
    for name, value in values.items():
        if isinstance(value, list | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from flattened({f"{name}.{key}": item for key, item in items})
        elif value is not None:
            yield name, np.asarray(value)


def _is_foreign(dtype: np.dtype[Any]) -> bool:
    """bfloat16 and the narrower types: NumPy's files cannot name them, and float32 holds them all exactly."""
    return dtype.type.__module__ != "numpy"


def _storable(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind == "O":
        return array.astype(str)
    return array.astype(np.float32) if _is_foreign(array.dtype) else array


def _read(path: str) -> dict[str, NDArray[Any]]:
    try:
        with open(path, "rb") as file:
            # A large image is mapped, so that under a memory limit it is read as its tiles need it.
            is_large = path.lower().endswith(".npy") and Path(path).stat().st_size >= _SMALLEST_MAPPED
            loaded = np.load(path, "c", allow_pickle=False) if is_large else np.load(file, allow_pickle=False)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        if all(isinstance(array, np.ndarray) for array in arrays.values()):
            return arrays
    except OSError as error:
        raise InputError(f"cannot read {quoted_path(path)}: {error.strerror or error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        pass
    raise InputError(f"{quoted_path(path)} is not a complete .npy or .npz file of plain arrays (pickles are not read)")
