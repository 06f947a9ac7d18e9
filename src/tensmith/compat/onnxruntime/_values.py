"""OrtValue and IOBinding, for tensors in the host's memory."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensmith.compat.onnxruntime._metadata import element_text
from tensmith.compat.onnxruntime.capi import onnxruntime_pybind11_state as state
from tensmith.errors import quoted
from tensmith.graph.dtypes import Array, DType

if TYPE_CHECKING:
    from tensmith.compat.onnxruntime._options import RunOptions
    from tensmith.compat.onnxruntime._session import InferenceSession


class OrtValue:
    """Shares the memory of the array that it is made from."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        _require_cpu(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        _require_cpu(device_type)
        return cls(np.zeros(shape, _dtype(element_type)))

    def numpy(self) -> Any:
        return self._value

    def shape(self) -> list[int]:
        return list(self._value.shape)

    def element_type(self) -> int:
        from onnx import helper

        return int(helper.np_dtype_to_tensor_dtype(self._value.dtype))

    def data_type(self) -> str:
        return f"tensor({element_text(self.element_type())})"

    def data_ptr(self) -> int:
        return int(self._value.ctypes.data)

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list)

    def has_value(self) -> bool:
        return self._value is not None

    def update_inplace(self, np_arr: Array) -> None:
        np.copyto(self._value, np_arr.reshape(self._value.shape), casting="no")


class IOBinding:
    def __init__(self, session: InferenceSession) -> None:
        self._inputs: dict[str, Any] = {}
        self._targets: dict[str, Array | None] = {}  # None asks for a fresh array.
        self._results: list[Any] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue.numpy()

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        _require_cpu(device_type)
        self._inputs[name] = _array_at(buffer_ptr, element_type, shape)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _require_cpu(device_type)
        if buffer_ptr is None:
            self._targets[name] = None
        elif element_type is None or shape is None:
            raise ValueError("an output that is bound to a buffer needs `element_type` and `shape`")
        else:
            self._targets[name] = _array_at(buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._targets[name] = ortvalue.numpy()

    def get_outputs(self) -> list[OrtValue]:
        return [OrtValue(result) for result in self._results]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [result.copy() for result in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """Runs are synchronous."""

    synchronize_outputs = synchronize_inputs

    def _run(self, session: InferenceSession, run_options: RunOptions | None) -> None:
        if not self._targets:
            raise state.InvalidArgument("no output is bound")
        results = session.run(list(self._targets), self._inputs, run_options)
        for place, (name, target) in enumerate(self._targets.items()):
            if target is None:
                continue
            made = results[place]
            if (made.shape, made.dtype) != (target.shape, target.dtype):
                raise state.InvalidArgument(
                    f"output {quoted(name)} is {made.dtype} {made.shape}, "
                    f"but is bound to a buffer of {target.dtype} {target.shape}"
                )
            target[...], results[place] = made, target
        self._results = results


def _require_cpu(device_type: str) -> None:
    if device_type != "cpu":
        raise state.NotImplemented(f"tensors must be on the CPU, not on {quoted(device_type)}")


def _dtype(element_type: Any) -> DType:
    from onnx import helper

    return helper.tensor_dtype_to_np_dtype(element_type) if isinstance(element_type, int) else np.dtype(element_type)


def _array_at(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    dtype = _dtype(element_type)
    if not math.prod(shape):
        return np.empty(shape, dtype)
    if not address or dtype.hasobject:
        raise state.InvalidArgument("a bound buffer must hold numbers, and its address cannot be null")
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)
