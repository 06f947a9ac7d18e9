"""Where ONNX Runtime keeps its exceptions."""

from tensmith.compat.onnxruntime.capi import onnxruntime_pybind11_state

_pybind_state = onnxruntime_pybind11_state
__all__ = ["onnxruntime_pybind11_state"]
