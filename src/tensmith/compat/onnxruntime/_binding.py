"""IOBinding."""

from __future__ import annotations

import copy
import ctypes
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensmith.compat.onnxruntime._devices import require_cpu
from tensmith.compat.onnxruntime._errors import both
from tensmith.compat.onnxruntime._values import OrtValue, dtype_named
from tensmith.compat.onnxruntime.capi import onnxruntime_pybind11_state as state
from tensmith.errors import quoted
from tensmith.graph.dtypes import Array

if TYPE_CHECKING:
    from tensmith.compat.onnxruntime._options import RunOptions
    from tensmith.compat.onnxruntime._session import InferenceSession


class IOBinding:
    def __init__(self, session: InferenceSession) -> None:
        self._inputs: dict[str, Any] = {}
        self._targets: dict[str, Array | None] = {}  # None asks for a fresh array.
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue.numpy()

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        require_cpu(device_type)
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
        require_cpu(device_type)
        if buffer_ptr is None:
            self._targets[name] = None
            self._results.setdefault(name, OrtValue(None))
        elif element_type is None or shape is None:
            raise ValueError("an output that is bound to a buffer needs `element_type` and `shape`")
        else:
            self.bind_ortvalue_output(name, OrtValue(_array_at(buffer_ptr, element_type, shape)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._targets[name], self._results[name] = ortvalue.numpy(), ortvalue

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results.values())

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [copy.deepcopy(result.numpy()) for result in self._results.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Runs are synchronous."""

    synchronize_outputs = synchronize_inputs

    def _run(self, session: InferenceSession, run_options: RunOptions | None) -> None:
        """An output may share its memory with any input. A cache that is bound to its own input is made in place."""
        if not self._targets:
            raise state.InvalidArgument("no output is bound")
        # An input that nothing reads need not be bound.
        feeds = session._feeds.unread | self._inputs
        buffers = {name: target for name, target in self._targets.items() if target is not None}
        # A failed run fills no other buffer. But a cache is large, and is not to be copied twice.
        model = session._model
        caches = {model.outputs[cache.output].name for cache in model._programs[0].main.caches}
        out = {n: y for n, y in buffers.items() if n in caches and isinstance(y, np.ndarray) and y.flags.writeable}
        results = dict(zip(self._targets, session._run(list(self._targets), feeds, run_options, out), strict=True))
        for name, target in buffers.items():
            _check_buffer(name, target, results[name])
        for name, made in results.items():
            if name in buffers:
                if made is not buffers[name]:
                    buffers[name][...] = made
            else:
                self._results[name] = session._wrapped(name, made)


def _check_buffer(name: str, target: Any, made: Any) -> None:
    if not isinstance(made, np.ndarray) or not isinstance(target, np.ndarray) or not target.flags.writeable:
        raise state.InvalidArgument(f"output {quoted(name)} must be a tensor, and the buffer bound to it writable")
    if made.dtype != target.dtype or not (made.shape == target.shape or (made.ndim == 0 and target.size == 1)):
        raise state.InvalidArgument(
            f"output {quoted(name)} is {made.dtype} {made.shape}, "
            f"but is bound to a buffer of {target.dtype} {target.shape}"
        )


def _array_at(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    dtype = dtype_named(element_type)
    if min(shape, default=0) < 0:
        raise both(RuntimeError, ValueError, f"a bound buffer cannot have shape {tuple(shape)}")
    if not math.prod(shape):
        return np.empty(shape, dtype)
    if not address or dtype.hasobject:
        message = "a bound buffer must hold numbers, and its address cannot be null"
        raise both(RuntimeError, state.InvalidArgument, message)
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    array = np.frombuffer(memoryview(memory), dtype).reshape(shape)
    if dtype.kind == "V" and OrtValue(array).tensor_size_in_bytes() < array.nbytes:  # NumPy does not pack them.
        raise state.NotImplemented(f"a tensor of {dtype} cannot be bound by its address; bind an OrtValue")
    return array
