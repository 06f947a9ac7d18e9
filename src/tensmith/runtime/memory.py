"""Aligned memory, and files mapped as arrays."""

import ctypes
import mmap
import os
import sys
import weakref
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tensmith.graph.arrays import Array
from tensmith.runtime.program import ALIGNMENT

# Less than this is simply read: a process may have only so many maps.
SMALLEST_MAPPED = 1 << 20
_SMALLEST_RESERVED = 1 << 16


def aligned_bytes(count: int, zeroed: bool = False) -> Array:
    """NumPy asks the system for huge pages when it is large."""
    memory = (np.zeros if zeroed else np.empty)(count + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + count]


def kernel_ready(array: Array) -> Array:
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else np.array(array, order="C")


def words_of(array: Array) -> memoryview:
    """Its 64-bit words. One at a time, they are read and written faster like this than through NumPy."""
    return array.data.cast("B").cast("q")


def reserved_bytes(count: int) -> Array:
    """Only the pages that are written take memory. NumPy's huge pages would take it for their unwritten parts too."""
    if count < _SMALLEST_RESERVED:
        return aligned_bytes(count)
    try:
        memory = mmap.mmap(-1, count, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"cannot reserve {count:,} bytes: {error.strerror}") from None
    with suppress(AttributeError, OSError):  # Not every system has huge pages.
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def aligned_copy(data: bytes) -> Array:
    copy = aligned_bytes(len(data))
    copy[:] = np.frombuffer(data, np.uint8)
    copy.flags.writeable = False
    return copy


if sys.platform != "win32":
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_ssize_t
    _libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
    _libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
    _libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class _Map:
    """Python's own `mmap` keeps a file descriptor for each map, and a server may hold thousands of models."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if address == -1:
            raise MemoryError(f"cannot map {size:,} bytes: {os.strerror(ctypes.get_errno())}")
        weakref.finalize(self, _libc.munmap, address, size).atexit = False
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, True)}


def contents_of(file: BinaryIO) -> Array:
    """A file's bytes, read-only and aligned. If `open_shared` opened it, it may then be replaced or removed.

    It must not be cut short.
    """
    size = os.fstat(file.fileno()).st_size
    if size < SMALLEST_MAPPED:
        file.seek(0)
        return aligned_copy(file.read(size))
    if sys.platform == "win32":
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    return np.asarray(_Map(file, size))


def release_pages(array: Array | None) -> None:
    """If the array lies in a mapped file, it stops counting as this process's memory until it is read again."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if array is not None and array.size and isinstance(owner, _Map):
        start, end = byte_bounds(array)
        start -= start % mmap.PAGESIZE
        _libc.madvise(start, end - start, mmap.MADV_DONTNEED)


def same_bytes(a: Array, b: Array) -> bool:
    """For arrays of one shape and type. It holds little of them in memory at a time, and tells -0.0 from 0.0."""
    rows = max(len(a) * 4 * SMALLEST_MAPPED // max(a.nbytes, 1), 1)
    for start in range(0, len(a), rows):
        parts = [x[start : start + rows].view(f"u{x.itemsize}") for x in (a, b)]
        if not np.array_equal(parts[0], parts[1]):
            return False
        for part in parts:
            release_pages(part)
    return True
