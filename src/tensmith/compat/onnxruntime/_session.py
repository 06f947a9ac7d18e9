"""InferenceSession."""

from __future__ import annotations

import copy
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import tensmith
from tensmith.compat.onnxruntime._metadata import ModelMetadata, NodeArg, metadata_of, node_arg
from tensmith.compat.onnxruntime._options import GraphOptimizationLevel, RunOptions, SessionOptions
from tensmith.compat.onnxruntime._providers import ProviderOptions, Providers, chosen_providers, compile_options
from tensmith.compat.onnxruntime._values import IOBinding, OrtValue
from tensmith.compat.onnxruntime.capi import onnxruntime_pybind11_state as state
from tensmith.errors import InputError, ModelError, TensmithError, quoted

if TYPE_CHECKING:
    from tensmith.frontend.source import Source


def set_seed(seed: int) -> None:
    """Seeds the random operators of the sessions that are made after this."""
    from tensmith.runtime.fallback import reseed

    reseed(seed)


class InferenceSession:
    _usual_arithmetic = "fast"  # `tensmith exec` sets it for a program that cannot be edited.

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"a model is a path or bytes, not {type(path_or_bytes).__name__}")
        self._providers = chosen_providers(providers, provider_options)
        self._sess_options = options = sess_options or SessionOptions()
        # Private in ONNX Runtime too, but wrappers read them to pickle or reload a session.
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        is_as_written = options.graph_optimization_level == GraphOptimizationLevel.ORT_DISABLE_ALL
        self._arithmetic = "plain" if is_as_written or options.use_deterministic_compute else self._usual_arithmetic
        source = _open(path_or_bytes, options)
        try:
            self._model = self._compiled(source, self._providers)
            if options.optimized_model_filepath:
                tensmith.optimize(source, arithmetic=self._arithmetic, seconds=0).save(options.optimized_model_filepath)
        except TensmithError as error:
            raise (state.InvalidGraph if isinstance(error, ModelError) else state.Fail)(str(error)) from error
        graph, required = source.proto.graph, {port.name for port in self._model.inputs}
        self._inputs = [node_arg(info) for info in graph.input if info.name in required]
        self._defaults = [node_arg(i) for i in graph.input if i.name not in required and source.proto.ir_version > 3]
        self._outputs = [node_arg(info) for info in graph.output]
        self._output_names = [info.name for info in graph.output]
        self._optional = {arg.name: None for arg in self._inputs if arg.type.startswith("optional")}
        self._dtypes = {port.name: port.dtype for port in self._model.inputs}
        self._metadata = metadata_of(source.proto)

    def _compiled(self, source: Source, providers: Mapping[str, Mapping[str, str]]) -> tensmith.Model:
        threads = max(self._sess_options.intra_op_num_threads, 0) or None
        return tensmith.compile(source, threads=threads, arithmetic=self._arithmetic, **compile_options(providers))

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The named outputs, or all of them, as fresh arrays."""
        if run_options is not None and run_options.terminate:
            raise state.Fail("the run was stopped, because its options have `terminate` set")
        feeds = input_feed
        for value in feeds.values():
            if type(value) is not np.ndarray:
                feeds = {name: self._converted(name, given) for name, given in input_feed.items()}
                break
        try:
            results = self._model.run({**self._optional, **feeds} if self._optional else feeds)
        except (TensmithError, MemoryError) as error:
            raise self._translated(error, feeds) from error
        try:
            return [results[name] for name in output_names or self._output_names]
        except KeyError as error:
            known = ", ".join(map(quoted, self._output_names))
            raise state.InvalidArgument(
                f"the model has no output {quoted(str(error.args[0]))}; it has {known}"
            ) from None

    def _converted(self, name: str, value: Any) -> Any:
        if isinstance(value, OrtValue):
            return value.numpy()
        dtype = self._dtypes.get(name)
        if dtype is None or not isinstance(value, list | tuple):
            return value
        try:
            return np.array(value, dtype)
        except (ValueError, TypeError, OverflowError) as error:
            raise state.InvalidArgument(f"input {quoted(name)} is not a regular array of {dtype}: {error}") from error

    def _translated(self, error: Exception, feeds: Mapping[str, Any]) -> Exception:
        if missing := [a.name for a in self._inputs if a.name not in feeds and a.name not in self._optional]:
            # Callers match on these words.
            return ValueError(f"Required inputs ({missing}) are missing from input feed ({list(feeds)}).")
        if isinstance(error, MemoryError):
            return state.RuntimeException(str(error) or "out of memory")
        return (state.InvalidArgument if isinstance(error, InputError) else state.Fail)(str(error))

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
        return [OrtValue(result) for result in self.run(output_names, input_dict_ort_values, run_options)]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        iobinding._run(self, run_options)

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._defaults)

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._metadata)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: dict(options) for name, options in self._providers.items()}

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        chosen = chosen_providers(providers, provider_options)
        if compile_options(chosen) != compile_options(self._providers):
            self._model = self._compiled(_open(self._model_bytes or str(self._model_path), self._sess_options), chosen)
        self._providers = chosen

    def disable_fallback(self) -> None:
        """A failed run is never retried on another provider."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """No trace is written, so there is no file name to give. `tensmith profile` times the kernels."""
        return ""


def _open(model: str | bytes | os.PathLike[str], options: SessionOptions) -> Source:
    """With the overrides of free dimensions applied."""
    from tensmith.frontend.source import load_source

    try:
        source = load_source(model)
    except TensmithError as error:
        missing = not isinstance(model, bytes) and not os.path.exists(model)
        raise (state.NoSuchFile if missing else state.InvalidProtobuf)(str(error)) from error
    by_name, by_denotation = options._sizes_by_name, options._sizes_by_denotation
    if not by_name and not by_denotation:
        return source
    proto = copy.deepcopy(source.proto)
    for info in proto.graph.input:
        for dimension in info.type.tensor_type.shape.dim:
            size = by_name.get(dimension.dim_param, by_denotation.get(dimension.denotation.lower()))
            if size is not None and not dimension.HasField("dim_value"):
                dimension.dim_value = size
    return source.edited(proto)
