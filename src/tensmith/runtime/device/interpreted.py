"""Kernels in Triton's interpreter, and what that lacks."""

import ctypes
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from tensmith.graph.arrays import Array, DType
from tensmith.runtime.device.kernels import FROM_LIBDEVICE, LIBRARY, KernelSource, triton_in_use


def _like(tile: Any, data: Array) -> Any:
    return type(tile)(type(tile.handle)(data, tile.handle.dtype), tile.type)


def _through_numpy(function: Callable[..., Any], *tiles: Any) -> Any:
    import triton.language as tl

    first, *others = tl.broadcast(*tiles) if len(tiles) > 1 else tiles
    return _like(first, function(first.handle.data, *(tile.handle.data for tile in others)))


def _orderless_dot(a: Any, b: Any, start: Any) -> Any:
    """The BLAS orders a sum by the row's place in the tile. From float64 that rounds away."""
    return _like(start, start.handle.data + (a.handle.data.astype(float) @ b.handle.data).astype(np.float32))


def _counting(*bounds: Any) -> range:
    return range(*(n if isinstance(n, int) else n.handle.data.item() for n in bounds))


def _elements(addresses: Array, dtype: DType) -> tuple[Array, Array]:
    """The memory that the addresses span, and their places in it."""
    first, last = (int(addresses.min()), int(addresses.max())) if addresses.size else (0, -dtype.itemsize)
    memory = (ctypes.c_uint8 * (last - first + dtype.itemsize)).from_address(first)
    return np.ctypeslib.as_array(memory).view(dtype), (addresses - np.uint64(first)) // dtype.itemsize


def _load(addresses: Array, mask: Array, other: Array, dtype: DType) -> Array:
    mask, result = np.broadcast_to(mask != 0, addresses.shape), np.broadcast_to(other, addresses.shape).astype(dtype)
    memory, places = _elements(addresses[mask], np.dtype(dtype))
    result[mask] = memory[places]
    return result


def _store(addresses: Array, values: Array, mask: Array) -> None:
    mask = np.broadcast_to(mask != 0, addresses.shape)
    memory, places = _elements(addresses[mask], values.dtype)
    memory[places] = np.broadcast_to(values, addresses.shape)[mask]


def _with_true_tiles(function: Callable[..., Any], *arguments: Any) -> Any:
    import triton.language as tl

    truth, tl.tensor.__bool__ = tl.tensor.__bool__, lambda tile: True
    try:
        return function(*arguments)
    finally:
        tl.tensor.__bool__ = truth


def _is_old() -> bool:
    import triton

    return bool(triton.__version__.startswith(("3.0.", "3.1.")))


@contextmanager
def _mended() -> Iterator[None]:
    """Older interpreters leave their patches in place, after which Triton cannot compile anything."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder
    from triton.runtime.interpreter import _interpreter as native

    spaces = tl, tl.core, tl.math, tl.semantic, tl.tensor, tl.dtype, native, InterpreterBuilder
    before = [(space, dict(vars(space))) for space in spaces]
    if _is_old():
        native.load, native.store = _load, _store  # Built for NumPy 1, they move no bytes under NumPy 2.
        for name in "load", "store":  # They take a single false mask for no mask.
            setattr(tl.semantic, name, partial(_with_true_tiles, getattr(tl.semantic, name)))
        InterpreterBuilder.get_int1_ty = lambda builder: tl.int1
    try:
        yield
    finally:
        for space, names in before:
            for name, now in list(vars(space).items()):
                if name not in names:
                    delattr(space, name)
                elif now is not names[name]:
                    setattr(space, name, names[name])


class InterpretedKernel:
    """Runs in Triton's interpreter, without the environment variable that would make the whole process do so."""

    def __init__(self, source: KernelSource, wide: bool) -> None:
        import triton.language as tl
        from triton.runtime.interpreter import InterpretedFunction

        # It has no libdevice, and its `range` takes no run-time bound under NumPy 2.4.
        used = (*FROM_LIBDEVICE, "fmod", "rint", "pow")
        libdevice = SimpleNamespace(**{name: partial(_through_numpy, getattr(np, name)) for name in used})
        names = {"tl": tl, "libdevice": libdevice, "range": _counting, "orderless_dot": _orderless_dot}
        library = {name: getattr(tl, own).fn for name, own in LIBRARY.items()}
        # It patches the modules that a function can see, and the library needs `core`. Up to 3.1, only one may be seen.
        if _is_old():
            names |= {name: InterpretedFunction(function) for name, function in library.items()}
        else:
            names |= library | {"core": tl.core}
        self._function = InterpretedFunction(source.function(wide, names))

    def launch(self, blocks: int, piece: int, row: Any) -> None:
        with triton_in_use, _mended(), np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All-NaN")
            self._function[(blocks,)](piece, row)
