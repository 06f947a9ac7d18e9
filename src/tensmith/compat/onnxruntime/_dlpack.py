"""DLPack through NumPy, which lacks bfloat16: that type crosses as 16-bit integers, and the capsule is relabelled."""

import ctypes
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np

from tensmith.compat.onnxruntime._errors import both
from tensmith.compat.onnxruntime.capi import onnxruntime_pybind11_state as state
from tensmith.graph.arrays import Array

HOST = (1, 0)  # The kind of device, and its number.
_UNSIGNED, _BFLOAT = 1, 4
_UNUSED = b"dltensor"  # A consumer renames the capsule.
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Head(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32),
        ("device_number", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


def _head_of(capsule: Any) -> _Head:
    try:
        return _Head.from_address(_pointer_in(capsule, _UNUSED))
    except ValueError:
        raise TypeError("from_dlpack takes a tensor that has `__dlpack__`, or a capsule not yet used") from None


def exported(array: Array) -> Any:
    # This form of DLPack cannot say that memory is read-only.
    array = array if array.flags.writeable else array.copy()
    is_bfloat = array.dtype == ml_dtypes.bfloat16
    try:
        capsule = (array.view(np.uint16) if is_bfloat else array).__dlpack__()
    except BufferError:
        raise RuntimeError(f"a tensor of {array.dtype} cannot be passed by DLPack") from None
    if is_bfloat:
        _head_of(capsule).kind = _BFLOAT
    return capsule


def imported(data: Any) -> Array:
    """Shares the memory of a tensor or a capsule."""
    capsule = data.__dlpack__() if hasattr(data, "__dlpack__") else data
    head = _head_of(capsule)
    if head.device != HOST[0]:
        raise both(RuntimeError, state.NotImplemented, "tensors must be on the CPU")
    if is_bfloat := (head.kind, head.bits) == (_BFLOAT, 16):
        head.kind = _UNSIGNED
    holder: Any = SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=lambda: HOST)
    array = np.from_dlpack(holder)
    if not array.flags.c_contiguous:
        raise RuntimeError("a tensor that is passed by DLPack must be contiguous")
    # NumPy takes what it imports for read-only, but outputs may be bound to it.
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    writable = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return writable.view(ml_dtypes.bfloat16) if is_bfloat else writable
