"""ONNX Runtime's Python interface, on Tensmith.

Use `import tensmith.compat.onnxruntime as onnxruntime`, or call `install()` before anything imports `onnxruntime`.
"""

import sys
import warnings

import tensmith
from tensmith.compat.onnxruntime import capi
from tensmith.compat.onnxruntime._metadata import ModelMetadata, NodeArg
from tensmith.compat.onnxruntime._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from tensmith.compat.onnxruntime._providers import CPU as _CPU
from tensmith.compat.onnxruntime._providers import CUDA as _CUDA
from tensmith.compat.onnxruntime._providers import get_available_providers
from tensmith.compat.onnxruntime._session import InferenceSession, set_seed
from tensmith.compat.onnxruntime._values import IOBinding, OrtValue

# The release of ONNX Runtime whose interface this follows. Programs compare it with the oldest that they accept.
__version__ = "1.32.0"
__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "capi",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]


def install() -> None:
    """Makes `import onnxruntime` give this module, in this process only. Nothing on disk changes."""
    ours, state = sys.modules[__name__], capi.onnxruntime_pybind11_state
    if sys.modules.get("onnxruntime") not in (None, ours):
        warnings.warn(
            "onnxruntime was imported before install(); the modules that imported it keep using it", stacklevel=2
        )
    for name in [name for name in sys.modules if name.partition(".")[0] == "onnxruntime"]:
        del sys.modules[name]
    # The last two are where type annotations, and older programs, look for the same names.
    in_capi = {"onnxruntime_pybind11_state": state, "_pybind_state": state, "onnxruntime_inference_collection": ours}
    vars(capi).update(in_capi)
    sys.modules.update({"onnxruntime": ours, "onnxruntime.capi": capi})
    sys.modules.update({f"onnxruntime.capi.{name}": module for name, module in in_capi.items()})


def get_all_providers() -> list[str]:
    return [_CUDA, _CPU]


def get_device() -> str:
    return "GPU" if _CUDA in get_available_providers() else "CPU"


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"Tensmith {tensmith.__version__}, with the interface of ONNX Runtime {__version__}"


def _do_nothing(*args: object, **kwargs: object) -> None:
    """Tensmith writes no log, has no telemetry and needs none of ONNX Runtime's libraries."""


set_default_logger_severity = set_default_logger_verbosity = _do_nothing
disable_telemetry_events = enable_telemetry_events = preload_dlls = _do_nothing
