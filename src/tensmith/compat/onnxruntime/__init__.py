"""ONNX Runtime's Python interface, on Tensmith.

Use `import tensmith.compat.onnxruntime as onnxruntime`, or call `install()` before anything imports `onnxruntime`.
"""

import sys
import warnings

import tensmith
from tensmith.compat.onnxruntime import capi
from tensmith.compat.onnxruntime._binding import IOBinding
from tensmith.compat.onnxruntime._devices import Named as _Named
from tensmith.compat.onnxruntime._devices import (
    OrtAllocatorType,
    OrtArenaCfg,
    OrtDevice,
    OrtDeviceMemoryType,
    OrtDeviceVendorId,
    OrtEpDevice,
    OrtExecutionProviderDevicePolicy,
    OrtHardwareDevice,
    OrtHardwareDeviceType,
    OrtMemoryInfo,
    OrtMemoryInfoDeviceType,
    OrtMemType,
    create_and_register_allocator,
    create_and_register_allocator_v2,
    get_ep_devices,
)
from tensmith.compat.onnxruntime._errors import absent as _absent
from tensmith.compat.onnxruntime._errors import refusing as _refusing
from tensmith.compat.onnxruntime._metadata import ModelMetadata, NodeArg
from tensmith.compat.onnxruntime._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    set_default_logger_severity,
    set_global_thread_pool_sizes,
)
from tensmith.compat.onnxruntime._providers import CPU as _CPU
from tensmith.compat.onnxruntime._providers import CUDA as _CUDA
from tensmith.compat.onnxruntime._providers import get_available_providers
from tensmith.compat.onnxruntime._session import InferenceSession, set_seed
from tensmith.compat.onnxruntime._values import OrtValue, copy_tensors

# The release of ONNX Runtime whose interface this follows. Programs compare it with the oldest that they accept.
__version__ = version = "1.32.0"
package_name, cuda_version = "onnxruntime", ""
SessionIOBinding = IOBinding
__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtDeviceMemoryType",
    "OrtDeviceVendorId",
    "OrtEpDevice",
    "OrtExecutionProviderDevicePolicy",
    "OrtHardwareDevice",
    "OrtHardwareDeviceType",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtMemoryInfoDeviceType",
    "OrtValue",
    "RunOptions",
    "SessionIOBinding",
    "SessionOptions",
    "capi",
    "copy_tensors",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_ep_devices",
    "get_version_string",
    "has_collective_ops",
    "install",
    "preload_dlls",
    "print_debug_info",
    "set_default_logger_callback",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]

# These can be imported, and raise when they are used.
_NOT_OFFERED = {
    "sparse tensors": "SparseTensor",
    "LoRA adapters": "AdapterFormat LoraAdapter",
    "EPContext models": "ModelCompiler OrtEpContextData OrtEpContextDataBuffer OrtExternalInitializerInfo",
    "model packages": "ModelPackage ModelPackageComponentContext ModelPackageContext ModelPackageOptions",
    "a graph's division among providers": "OrtEpAssignedNode OrtEpAssignedSubgraph",
    "ONNX Runtime's streams": "OrtSyncStream",
}
globals().update({name: _absent(name, what) for what, names in _NOT_OFFERED.items() for name in names.split()})
register_execution_provider_library = unregister_execution_provider_library = _refusing("libraries of providers")


class ModelPackageWriteMode(_Named):
    PRESERVE, DENSE = range(2)


class OrtCompileApiFlags(_Named):
    NONE, ERROR_IF_NO_NODES_COMPILED, ERROR_IF_OUTPUT_FILE_EXISTS = range(3)


class OrtSparseFormat(_Named):
    ORT_SPARSE_UNDEFINED, ORT_SPARSE_COO, ORT_SPARSE_CSRC, ORT_SPARSE_BLOCK_SPARSE = 0, 1, 2, 4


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


def print_debug_info() -> None:
    print(get_build_info(), f"Providers: {', '.join(get_available_providers())}", sep="\n")


def has_collective_ops() -> bool:
    return False


def set_default_logger_callback(callback: object, severity: int = 2) -> None:
    if callback is not None:
        warnings.warn("Tensmith writes no log, so the callback will never be called", stacklevel=2)


def _do_nothing(*args: object, **kwargs: object) -> None:
    """Tensmith writes no log, has no telemetry and needs none of ONNX Runtime's libraries."""


set_default_logger_verbosity = disable_telemetry_events = enable_telemetry_events = preload_dlls = _do_nothing
