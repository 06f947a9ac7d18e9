"""Tensmith and its peers behind one face. Importing this imports none of them, so start-up can be timed."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import numpy as np

import tensmith
from tensmith.errors import quoted

TENSMITH = "tensmith"
PEERS = ("onnxruntime", "openvino")
# Both peers report usage over the network unless these are set before they are imported.
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}
_PRECISION_HINT = "INFERENCE_PRECISION_HINT"  # OpenVINO's.


@dataclass(frozen=True)
class Job:
    """What an engine is asked to run. `options` are `tensmith.compile`'s, of which peers heed only the precision."""

    engine: str
    path: str
    feeds: Mapping[str, Any]
    threads: int | None = None
    device: str = "cpu"
    options: Mapping[str, Any] = field(default_factory=dict)
    at_default: bool = False  # Whether a peer chooses its precision itself.

    @property
    def precision(self) -> str:
        return str(self.options.get("precision", "fp32"))


@dataclass(frozen=True)
class Engine:
    """A loaded model. `call` is the engine's public call and nothing more; `named` makes a dict of its result."""

    call: Callable[[Mapping[str, Any]], Any]
    named: Callable[[Any], dict[str, Any]]
    version: str
    device: str
    threads: int | None
    precision: str = "fp32"  # What it really runs in.
    default_precision: str = "fp32"  # What it would choose if it were told nothing.


def import_peer(name: str) -> Any:
    os.environ.update(NO_TELEMETRY)
    peer = import_module(name)
    if peer.__name__ != name:  # After install(), a check against it would compare Tensmith with itself.
        raise ImportError(f"Tensmith stands in for {name} in this process")
    return peer


def onnxruntime_session(
    model: str | bytes,
    settings: Mapping[str, str],
    threads: int | None = None,
    providers: Sequence[Any] = (),
    optimizing: bool = True,
) -> Any:
    """`providers` are tried before the CPU's. Unless `optimizing`, the model runs as it is written."""
    ort = import_peer("onnxruntime")
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.log_severity_level = 4  # errors arrive as exceptions too
    if not optimizing:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for key, value in settings.items():
        options.add_session_config_entry(key, value)
    return ort.InferenceSession(model, options, providers=[*providers, "CPUExecutionProvider"])


def open_engine(job: Job) -> Engine:
    return {TENSMITH: _tensmith, "onnxruntime": _onnxruntime, "openvino": _openvino}[job.engine](job)


def _tensmith(job: Job) -> Engine:
    from tensmith.tools.measure.opening import load_or_compile
    from tensmith.tools.measure.precision import of_programs

    model = load_or_compile(job.path, threads=job.threads, device=job.device, **job.options)
    precision = of_programs(each.program for each in model._executors) if job.device == "cpu" else job.precision
    return Engine(model.run, dict, tensmith.__version__, model.device, model.threads, precision)


def _onnxruntime(job: Job) -> Engine:
    ort, providers = import_peer("onnxruntime"), []
    kind, _, index = job.device.partition(":")
    use_tf32 = job.at_default or job.precision != "fp32"
    if kind == "cuda" and "CUDAExecutionProvider" in ort.get_available_providers():
        providers.append(("CUDAExecutionProvider", {"device_id": int(index or 0), "use_tf32": int(use_tf32)}))
    session = onnxruntime_session(job.path, {}, job.threads, providers)
    session.disable_fallback()
    names = [output.name for output in session.get_outputs()]
    # A provider that fails to start is dropped without an error, so ask the session which it has.
    device = session.get_providers()[0].removesuffix("ExecutionProvider").lower()
    default = "tf32" if device == "cuda" else "fp32"
    return Engine(
        call=lambda feeds: session.run(None, feeds),
        named=lambda outputs: dict(zip(names, outputs, strict=True)),
        version=ort.__version__,
        device=device,
        threads=job.threads,
        precision=default if use_tf32 else "fp32",
        default_precision=default,
    )


def _openvino(job: Job) -> Engine:
    core = (ov := import_peer("openvino")).Core()
    model = core.read_model(job.path)
    # It drops inputs that nothing reads, and is fastest when it knows every size.
    used = {name for port in model.inputs for name in port.get_names()} & set(job.feeds)
    model.reshape({name: ov.PartialShape(list(np.shape(job.feeds[name]))) for name in used})
    settings: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY"}
    if not job.at_default:
        may_round = job.device == "cpu" and job.precision != "fp32"
        has_bfloat16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        settings[_PRECISION_HINT] = "bf16" if may_round and has_bfloat16 else "f32"
    if job.threads:
        settings["INFERENCE_NUM_THREADS"] = job.threads
    compiled = core.compile_model(model, "CPU", settings)
    return Engine(
        call=compiled if used == set(job.feeds) else lambda feeds: compiled({name: feeds[name] for name in used}),
        named=lambda outputs: {port.get_any_name(): outputs[i] for i, port in enumerate(compiled.outputs)},
        version=ov.__version__.split("-")[0],
        device=",".join(compiled.get_property("EXECUTION_DEVICES")).lower(),
        threads=int(compiled.get_property("INFERENCE_NUM_THREADS")),
        precision=_precision_named(compiled.get_property(_PRECISION_HINT)),
        default_precision=_precision_named(core.get_property("CPU", _PRECISION_HINT)),
    )


def _precision_named(element_type: Any) -> str:
    name = str(element_type.get_type_name())
    return {"f32": "fp32", "f16": "fp16"}.get(name, name)


def failure_text(error: BaseException) -> str:
    """Another library's exception on one printable line."""
    return quoted(" ".join(str(error).split()) or type(error).__name__, limit=300)
