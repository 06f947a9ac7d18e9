"""InferenceSession."""

from __future__ import annotations

import copy
import dataclasses
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

import tensmith
from tensmith.compat.onnxruntime._binding import IOBinding
from tensmith.compat.onnxruntime._devices import (
    OrtAllocatorType,
    OrtEpDevice,
    OrtMemoryInfo,
    OrtMemType,
    get_ep_devices,
)
from tensmith.compat.onnxruntime._errors import both, refusing
from tensmith.compat.onnxruntime._feeds import Feeds
from tensmith.compat.onnxruntime._metadata import ModelMetadata, NodeArg, inferred_outputs, metadata_of, node_arg
from tensmith.compat.onnxruntime._options import GraphOptimizationLevel, RunOptions, SessionOptions
from tensmith.compat.onnxruntime._providers import ProviderOptions, Providers, chosen_providers, compile_options
from tensmith.compat.onnxruntime._tracing import Trace
from tensmith.compat.onnxruntime._values import OrtValue
from tensmith.compat.onnxruntime.capi import onnxruntime_pybind11_state as state
from tensmith.errors import ModelError, TensmithError, UnsupportedError, quoted
from tensmith.runtime.model import KEPT_PROGRAMS
from tensmith.runtime.stopping import checkpoint

if TYPE_CHECKING:
    from tensmith.frontend.snapshot import Snapshot
    from tensmith.frontend.source import Source


def set_seed(seed: int) -> None:
    """Seeds the random operators of the sessions that are made after this."""
    from tensmith.runtime.seeds import reseed

    reseed(seed)


class InferenceSession:
    _usual_arithmetic = "fast"  # `tensmith exec` sets it for a program that cannot be edited.
    _usual_precision = "fp32"
    _precision = "fp32"  # On the CPU.
    _trace: Trace | None = None
    _scalars: Sequence[str] = ()  # Inputs that are declared with no axes.
    _snapshot: Snapshot | None = None  # Kept for those.

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **kwargs: Any,
    ) -> None:
        from tensmith.compat.onnxruntime._loading import open_model

        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"a model is a path or bytes, not {type(path_or_bytes).__name__}")
        self._sess_options = options = sess_options or SessionOptions()
        if not isinstance(options, SessionOptions):
            raise TypeError(f"`sess_options` must be this module's SessionOptions, not {type(options).__name__}")
        options._check_cancelled()
        options._warn_of_what_is_ignored()
        if options.enable_profiling:
            self._trace = Trace(options.profile_file_prefix)
            weakref.finalize(self, self._trace.end)
        # Private in ONNX Runtime too, but wrappers read them to pickle or reload a session.
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fsdecode(path_or_bytes)
        is_as_written = options.graph_optimization_level == GraphOptimizationLevel.ORT_DISABLE_ALL
        self._arithmetic = "plain" if is_as_written or options.use_deterministic_compute else self._usual_arithmetic
        if self._arithmetic == "fast":
            is_asked = self._usual_precision == "fp32" and options._allows_bfloat16()
            self._precision = "bf16" if is_asked else self._usual_precision
        source = open_model(path_or_bytes if isinstance(path_or_bytes, bytes) else str(self._model_path), options)
        self._metadata = metadata_of(source.outline.proto)
        reads_config = int(kwargs.get("read_config_from_model", os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1"))
        if reads_config and "ort_config" in self._metadata.custom_metadata_map:
            warnings.warn("Tensmith ignores the options that the model holds; pass SessionOptions", stacklevel=2)
        if not providers and options.has_providers():
            providers, provider_options = options._own_providers(_as_texts(self._metadata)), None
        self._providers = chosen_providers(providers, provider_options)
        try:
            self._model = self._compiled(source, self._providers)
            options._check_cancelled()
            if options.optimized_model_filepath:
                tensmith.optimize(source, arithmetic=self._arithmetic, seconds=0).save(options.optimized_model_filepath)
        except TensmithError as error:
            raise _refusal(error) from error
        self._describe(source)
        if self._trace:
            self._trace.add_start()

    def _describe(self, source: Source) -> None:
        from tensmith.frontend.structure import needed_in_order

        outline = source.outline.proto
        graph, required = outline.graph, {port.name for port in self._model.inputs}
        self._inputs = [node_arg(info) for info in graph.input if info.name in required]
        self._defaults = [node_arg(i) for i in graph.input if i.name not in required and outline.ir_version > 3]
        self._output_names = [info.name for info in graph.output]
        order, read = needed_in_order(graph.node, self._output_names)
        self._outputs = inferred_outputs(outline, order)
        self._feeds = Feeds(self._inputs, self._defaults, required.difference(read, self._output_names))
        self._scalars = [port.name for port in self._model.inputs + self._model._defaults if port.shape == ()]
        self._snapshot = source.snapshot() if self._scalars else None
        self._reshaped: dict[tuple[Any, ...], tensmith.Model | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_trace": None}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        vars(self).update(pickled)
        if "_feeds" not in pickled:  # It is from an older release.
            self._feeds, self._arithmetic = Feeds(self._inputs, self._defaults, ()), self._usual_arithmetic

    def _compiled(self, source: Source, providers: Mapping[str, Mapping[str, str]]) -> tensmith.Model:
        options: dict[str, Any] = {"precision": self._precision} | compile_options(providers)
        return tensmith.compile(source, threads=self._sess_options._threads(), arithmetic=self._arithmetic, **options)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The named outputs, or all of them, as fresh arrays."""
        return self._run(output_names, input_feed, run_options)

    def _run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None,
        out: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """It may use the arrays in `out`."""
        model, feeds = self._model, self._feeds.converted(input_feed)
        for name in self._scalars:
            if getattr(feeds.get(name), "ndim", 0):
                model, feeds = self._for_scalars_with_axes(feeds)
                break
        try:
            if run_options is None and self._trace is None:
                results = model.run(feeds, out)
            else:
                results = self._watched(model, feeds, run_options, out)
        except (TensmithError, MemoryError) as error:
            raise self._feeds.failure(error, model, input_feed, feeds) from error
        try:
            outputs = [results[name] for name in output_names or self._output_names]
        except KeyError as error:
            if isinstance(output_names, str):
                raise both(TypeError, state.InvalidArgument, "`output_names` is a list of names, or None") from None
            known = ", ".join(map(quoted, self._output_names))
            raise state.InvalidArgument(
                f"the model has no output {quoted(str(error.args[0]))}; it has {known}"
            ) from None
        if len(outputs) > 1 and len(set(map(id, outputs))) < len(outputs):
            return [copy.deepcopy(output) for output in outputs]
        return outputs

    def _watched(
        self, model: tensmith.Model, feeds: Mapping[str, Any], options: RunOptions | None, out: Mapping[str, Any] | None
    ) -> dict[str, Any]:
        if options is not None:
            _check_stop(options)
        token = checkpoint.set(None if options is None else partial(_check_stop, options))
        try:
            return self._trace.run(model, feeds, next(iter(self._providers))) if self._trace else model.run(feeds, out)
        finally:
            checkpoint.reset(token)

    def _for_scalars_with_axes(self, feeds: Mapping[str, Any]) -> tuple[tensmith.Model, Mapping[str, Any]]:
        """ONNX Runtime lets a scalar input have any shape, and its nodes then see that shape."""
        from tensmith.compat.onnxruntime._loading import with_shapes

        given = {name: np.shape(feeds[name]) for name in self._scalars if getattr(feeds.get(name), "ndim", 0)}
        shapes = {name: tuple(1 if size == 1 else None for size in shape) for name, shape in given.items()}
        key, known = tuple(shapes.items()), self._reshaped
        if key not in known:
            assert self._snapshot
            try:
                model = self._compiled(with_shapes(self._snapshot, shapes), self._providers)
            except (ModelError, UnsupportedError):  # A node needs a true scalar.
                model = None
            self._reshaped = known = dict([*known.items()][1 - KEPT_PROGRAMS :]) | {key: model}
        if model := known[key]:
            return model, feeds
        return self._model, {**feeds, **{name: feeds[name].reshape(()) for name in given if all(shapes[name])}}

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Calls `callback(results, user_data, error)` on another thread. `error` is empty after a success."""
        feeds = dict(input_feed)

        def finish() -> None:
            try:
                results, failure = self.run(output_names, feeds, run_options), ""
            except Exception as error:
                results, failure = [], str(error)
            callback(results, user_data, failure)

        threading.Thread(target=finish).start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        names = list(output_names or self._output_names)
        return list(map(self._wrapped, names, self.run(names, input_dict_ort_values, run_options)))

    def _wrapped(self, name: str, output: Any) -> OrtValue:
        if isinstance(output, np.ndarray):
            return OrtValue(output)
        return OrtValue(output, self._outputs[self._output_names.index(name)].type)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        try:
            iobinding._run(self, run_options)
        except (ValueError, state.Fail, state.InvalidArgument, state.RuntimeException) as error:
            raise both(RuntimeError, type(error), str(error)) from error

    def create_ortvalue_from_shape_and_type(
        self, shape: Sequence[int], element_type: Any, device_type: str, device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type)

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._defaults)

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._metadata)

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        return [_host_memory() for _ in self._inputs]

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [_host_memory() for _ in self._outputs]

    def get_input_epdevices(self) -> list[OrtEpDevice]:
        return get_ep_devices()[:1] * len(self._inputs)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: dict(options) for name, options in self._providers.items()}

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        from tensmith.compat.onnxruntime._loading import open_model

        chosen = chosen_providers(providers, provider_options)
        if compile_options(chosen) != compile_options(self._providers):
            source = open_model(self._model_bytes or str(self._model_path), self._sess_options)
            try:
                self._model, self._reshaped = self._compiled(source, chosen), {}
            except TensmithError as error:
                raise _refusal(error) from error
        self._providers = chosen

    def disable_fallback(self) -> None:
        """A failed run is never retried on another provider."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """The name of the trace's file, or "" if none is being written."""
        return self._trace.end() if self._trace else ""

    def get_profiling_start_time_ns(self) -> int:
        return self._trace.start_ns if self._trace else 0

    def get_tuning_results(self) -> list[Any]:
        return []

    def set_tuning_results(self, results: Sequence[Any], *, error_on_invalid: bool = False) -> None:
        if results and error_on_invalid:
            raise RuntimeError("Tensmith cannot use ONNX Runtime's tuning results")
        if results:
            warnings.warn("Tensmith ignores ONNX Runtime's tuning results; tensmith.compile takes `tune`", stacklevel=2)

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """Neither provider has any, in ONNX Runtime too."""

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """A captured graph never holds on to the caller's buffers."""

    get_provider_graph_assignment_info = refusing("a graph's division among providers: the first runs all of it")
    run_with_ortvaluevector = refusing("OrtValueVector; use run_with_ort_values")


def _check_stop(options: RunOptions) -> None:
    try:
        if options.terminate:
            raise state.Fail("the run was stopped, because its options have `terminate` set")
    except AttributeError:
        raise TypeError(f"`run_options` must be RunOptions, not {type(options).__name__}") from None


def _refusal(error: TensmithError) -> Exception:
    if isinstance(error, ModelError):
        return state.InvalidGraph(str(error))
    if isinstance(error, UnsupportedError):  # In ONNX Runtime it depends on whether the operator's domain is known.
        return both(state.Fail, state.InvalidGraph, str(error))
    return state.Fail(str(error))


def _host_memory() -> OrtMemoryInfo:
    return OrtMemoryInfo("Cpu", OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, OrtMemType.DEFAULT)


def _as_texts(metadata: ModelMetadata) -> dict[str, str]:
    """As a delegate that chooses providers gets them."""
    renamed, fields = {"description": "doc_string", "version": "model_version"}, dataclasses.asdict(metadata)
    own: dict[str, str] = fields.pop("custom_metadata_map")
    return {renamed.get(name, name): str(value) for name, value in fields.items()} | own
