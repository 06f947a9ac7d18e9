"""The options of a session and of a run, with ONNX Runtime's defaults."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NoReturn

from tensmith.compat.onnxruntime.capi import onnxruntime_pybind11_state as state
from tensmith.errors import quoted


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, eq=False)
class _Configurable:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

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

    add_session_config_entry, get_session_config_entry = _Configurable._add_entry, _Configurable._get_entry

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes_by_name[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._sizes_by_denotation[denotation.lower()] = size

    def register_custom_ops_library(self, path: Any) -> NoReturn:
        raise state.NotImplemented("Tensmith cannot load ONNX Runtime's libraries of custom operators")


@dataclass(slots=True, eq=False)
class RunOptions(_Configurable):
    """`terminate` refuses the runs that start after it is set."""

    only_execute_path_to_fetches: bool = False
    terminate: bool = False

    add_run_config_entry, get_run_config_entry = _Configurable._add_entry, _Configurable._get_entry
