"""OrtValue, for tensors in the host's memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensmith.compat.onnxruntime import _dlpack
from tensmith.compat.onnxruntime._devices import OrtMemoryInfo, require_cpu
from tensmith.compat.onnxruntime._errors import both, refusing
from tensmith.compat.onnxruntime._metadata import element_text
from tensmith.graph.dtypes import Array, DType


class OrtValue:
    """Shares the memory of the array that it is made from."""

    _declared = ""  # The type of a sequence or a map, which an empty one would not show.

    def __init__(self, value: Any, declared: str = "") -> None:
        self._value, self._declared = value, declared

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        require_cpu(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """Takes the bytes of `data` for that type. Types narrower than a byte are packed at its start, and copied."""
        from onnx import TensorProto, numpy_helper

        data, dtype = np.asarray(data, order="C"), dtype_named(onnx_element_type)
        if dtype.itemsize != data.itemsize or dtype.hasobject or data.dtype.hasobject:
            raise RuntimeError(f"an array of {data.dtype} cannot be taken for {element_text(onnx_element_type)}")
        value = cls(data.view(dtype))
        if (size := value.tensor_size_in_bytes()) < data.nbytes:
            packed = TensorProto(data_type=onnx_element_type, dims=data.shape, raw_data=data.tobytes()[:size])
            return cls(numpy_helper.to_array(packed))
        return value

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> OrtValue:
        require_cpu(memory_info._device_type if memory_info else device_type)
        dtype = dtype_named(element_type)
        try:
            return cls(np.zeros(shape, dtype))
        except ValueError as error:
            raise both(RuntimeError, ValueError, f"a tensor cannot have shape {shape}: {error}") from None

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls(_dlpack.imported(data))

    def __dlpack__(self, *, stream: Any = None) -> Any:
        return _dlpack.exported(self._tensor)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack.HOST

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self._tensor.__array__(dtype) if copy is None else np.array(self._tensor, dtype, copy=copy)

    @property
    def _tensor(self) -> Array:
        if not isinstance(self._value, np.ndarray):
            raise RuntimeError(f"this value is {self._declared if self.has_value() else 'empty'}, not a tensor")
        return self._value

    def numpy(self) -> Any:
        return self._value

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def element_type(self) -> int:
        from onnx import helper

        tensor = self._value[0] if self.is_tensor_sequence() and self._value else self._tensor
        return int(helper.np_dtype_to_tensor_dtype(tensor.dtype))

    def data_type(self) -> str:
        return (
            self._declared if isinstance(self._value, list | dict) else f"tensor({element_text(self.element_type())})"
        )

    def tensor_size_in_bytes(self) -> int:
        from onnx import TensorProto

        from tensmith.frontend.external_data import bits_per_element

        return -(-self._tensor.size * bits_per_element(TensorProto(data_type=self.element_type())) // 8)

    def data_ptr(self) -> int:
        return int(self._tensor.ctypes.data) if self._tensor.size else 0

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list) and "map(" not in self._declared

    def is_sparse_tensor(self) -> bool:
        return False

    def has_value(self) -> bool:
        return self._value is not None

    def update_inplace(self, data: Array | OrtValue | None = None, *, np_arr: Array | None = None) -> None:
        """Older releases of ONNX Runtime call the argument `np_arr`."""
        given = np_arr if data is None else data
        if not isinstance(given, np.ndarray | np.generic | OrtValue):
            raise TypeError(f"a value is updated from an array or an OrtValue, not {type(given).__name__}")
        source, target = np.asarray(given), self._tensor
        if source.size != target.size:
            raise both(RuntimeError, ValueError, f"a value of shape {target.shape} cannot take one of {source.shape}")
        if source.dtype != target.dtype:
            raise both(RuntimeError, TypeError, f"a value of {target.dtype} cannot take one of {source.dtype}")
        target[...] = source.reshape(target.shape)

    as_sparse_tensor = ort_value_from_sparse_tensor = refusing("sparse tensors")


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    if not src or len(src) != len(dst):
        raise RuntimeError("copy_tensors takes as many destinations as sources, and at least one")
    for source, destination in zip(src, dst, strict=True):
        destination.update_inplace(source)


def dtype_named(element_type: Any) -> DType:
    """By ONNX's number for it, or by anything that NumPy understands."""
    from onnx import helper

    try:
        return (
            helper.tensor_dtype_to_np_dtype(element_type) if isinstance(element_type, int) else np.dtype(element_type)
        )
    except KeyError:
        raise both(RuntimeError, KeyError, f"{element_type} is not an ONNX element type") from None
