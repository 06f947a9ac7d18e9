"""The options of a session and of a run, with ONNX Runtime's defaults."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from tensmith.compat.onnxruntime._devices import (
    Named,
    OrtEpDevice,
    OrtExecutionProviderDevicePolicy,
    OrtHardwareDeviceType,
    get_ep_devices,
)
from tensmith.compat.onnxruntime._errors import both, refusing
from tensmith.compat.onnxruntime._providers import CPU, CUDA, Providers, get_available_providers
from tensmith.compat.onnxruntime._values import OrtValue
from tensmith.compat.onnxruntime.capi import onnxruntime_pybind11_state as state
from tensmith.errors import quoted

# Chooses among the devices, given them, the model's metadata, the runtime's, and how many it may choose.
_Delegate = Callable[[list[OrtEpDevice], dict[str, str], dict[str, str], int], Sequence[OrtEpDevice]]
_MOST_DEVICES = 8
# Entries that do more than tune ONNX Runtime's machinery, with what happens instead.
_IGNORED = {
    "ep.context_enable": "`tensmith build` writes a compiled model",
    "session.disable_cpu_ep_fallback": "tensmith.compile takes `strict`",
    "session.intra_op_thread_affinities": "its threads use the cores that the process may use",
    "session.optimized_model_external_initializers_file_name": "weights get a file of their own only above 2 GB",
    "session.set_denormal_as_zero": "it leaves the processor's handling of subnormal numbers as it is",
}
_global_threads = [0]


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """For the sessions that turn `use_per_session_threads` off."""
    _global_threads[0] = intra_op_num_threads


def set_default_logger_severity(severity: int) -> None:
    if severity in (0, 1):
        warnings.warn("Tensmith writes no log; `tensmith inspect` shows what it makes of a model", stacklevel=2)


class GraphOptimizationLevel(Named):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(Named):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(Named):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, eq=False)
class _Configurable:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def __setstate__(self, pickled: tuple[None, dict[str, Any]]) -> None:
        """An older pickle lacks some fields."""
        type(self).__init__(self)
        for name, value in pickled[1].items():
            setattr(self, name, value)

    def _add_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def _get_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"the options have no entry {quoted(key)}")
        return self._entries[key]


@dataclass(slots=True, eq=False)
class SessionOptions(_Configurable):
    """Every field reads back as it was set. Most tune ONNX Runtime's own machinery, and change nothing here."""

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _sizes_by_name: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _sizes_by_denotation: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _weights: dict[str, OrtValue] = field(default_factory=dict, init=False, repr=False)
    _external_weights: dict[str, OrtValue] = field(default_factory=dict, init=False, repr=False)
    _files: dict[str, bytes] = field(default_factory=dict, init=False, repr=False)
    _providers: dict[str, Mapping[str, str]] = field(default_factory=dict, init=False, repr=False)
    _policy: OrtExecutionProviderDevicePolicy | _Delegate | None = field(default=None, init=False, repr=False)
    _is_cancelled: bool = field(default=False, init=False, repr=False)

    add_session_config_entry, get_session_config_entry = _Configurable._add_entry, _Configurable._get_entry

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes_by_name.setdefault(name, size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._sizes_by_denotation.setdefault(denotation.lower(), size)

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """A session reads the value when it is made, and not again."""
        _add_values(self._weights, [name], [value])

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        _add_values(self._external_weights, names, values)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        if not len(names) == len(buffers) == len(lengths):
            raise RuntimeError("there must be a buffer and a length for each name of a file")
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._files[name] = bytes(memoryview(buffer).cast("B")[:length])

    def add_provider(self, name: str, options: Mapping[str, str]) -> None:
        if name not in get_available_providers():
            message = f"the provider {quoted(name)} is not available"
            raise state.InvalidArgument(message) if name == CUDA else RuntimeError(message)
        self._providers.setdefault(name, dict(options))

    def add_provider_for_devices(self, devices: Sequence[OrtEpDevice], options: Mapping[str, str]) -> None:
        if len({device.ep_name for device in devices}) != 1:
            raise state.InvalidArgument("give one or more devices, all of the same provider")
        self.add_provider(devices[0].ep_name, options)

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy) -> None:
        self._policy = OrtExecutionProviderDevicePolicy(policy)

    def set_provider_selection_policy_delegate(self, delegate: _Delegate) -> None:
        self._policy = delegate

    def has_providers(self) -> bool:
        return bool(self._providers) or self._policy is not None

    def set_load_cancellation_flag(self, cancel: bool) -> None:
        """A session that is being made with these options fails, at the latest once its model is compiled."""
        self._is_cancelled = cancel

    def register_custom_ops_library(self, path: Any) -> NoReturn:
        message = "Tensmith cannot load ONNX Runtime's libraries of custom operators"
        raise both(state.Fail, state.NotImplemented, message)

    set_ep_context_data_read_func = clear_ep_context_data_read_func = refusing("ONNX Runtime's EPContext models")

    def _own_providers(self, about_model: dict[str, str]) -> Providers:
        if self._providers or self._policy is None:
            return list(self._providers.items())
        devices: Sequence[OrtEpDevice] = get_ep_devices()
        if callable(self._policy):
            devices = self._policy(list(devices), about_model, {}, _MOST_DEVICES)
        elif self._policy.name in ("PREFER_GPU", "MAX_PERFORMANCE"):
            devices = [each for each in devices if each.device.type == OrtHardwareDeviceType.GPU]
        else:
            return [CPU]
        return list(dict.fromkeys(device.ep_name for device in devices))

    def _threads(self) -> int | None:
        shared = 0 if self.use_per_session_threads else _global_threads[0]
        return max(shared or self.intra_op_num_threads, 0) or None

    def _allows_bfloat16(self) -> bool:
        return self._entries.get("mlas.enable_gemm_fastmath_arm64_bfloat16") == "1"

    def _check_cancelled(self) -> None:
        if self._is_cancelled:
            raise state.ModelLoadCanceled("the session's options have cancelled its loading")

    def _warn_of_what_is_ignored(self) -> None:
        set_default_logger_severity(self.log_severity_level)
        for key, instead in _IGNORED.items():
            if self._entries.get(key, "0") not in ("", "0"):
                warnings.warn(f"Tensmith ignores {quoted(key)}: {instead}", stacklevel=3)
        path, wanted = str(self.optimized_model_filepath), self._entries.get("session.save_model_format")
        if path and (wanted == "ORT" or (not wanted and path.endswith(".ort"))):
            warnings.warn(
                "Tensmith cannot write the .ort format, so the optimized model is saved as ONNX", stacklevel=3
            )


def _add_values(known: dict[str, OrtValue], names: Sequence[str], values: Sequence[OrtValue]) -> None:
    if len(names) != len(values) or not all(isinstance(value, OrtValue) and value.is_tensor() for value in values):
        raise RuntimeError("each initializer needs a name, and an OrtValue that holds a tensor")
    for name, value in zip(names, values, strict=True):
        if name in known:
            raise RuntimeError(f"the options already have an initializer {quoted(name)}")
        known[name] = value


@dataclass(slots=True, eq=False)
class RunOptions(_Configurable):
    """Any thread may set `terminate`, to end the runs that have these options."""

    only_execute_path_to_fetches: bool = False
    terminate: bool = False

    add_run_config_entry, get_run_config_entry = _Configurable._add_entry, _Configurable._get_entry
    add_active_adapter = refusing("LoRA adapters; feed their weights as inputs")
