"""ONNX Runtime's sessions, kept in one child process, because some valid models crash it."""

import atexit
import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tensmith.runtime.system import release_freed_memory
from tensmith.timing import time_call
from tensmith.tools.measure.child import Child, DiedError
from tensmith.tools.measure.engines import import_peer


@dataclass(frozen=True)
class Recipe:
    """`model` is a path or a serialized model, and `folder` holds its external data."""

    model: str | bytes
    folder: str | None
    optimizing: bool


class Session:
    """A loaded model, until this object is collected. Raises EngineError, or DiedError if ONNX Runtime crashes.

    `recipe` is called again whenever the process has been replaced, so that no second copy of the model is kept.
    """

    def __init__(self, recipe: Callable[[], Recipe]) -> None:
        self._key, self._recipe = next(_keys), recipe
        weakref.finalize(self, _forget, self._key).atexit = False
        _host.call(self._key, recipe, None)

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        outputs: list[Any] = _host.call(self._key, self._recipe, Sessions.run, dict(feeds))
        return outputs

    def seconds(self, feeds: Mapping[str, Any]) -> float:
        """How long one run takes, without the way to the process and back."""
        seconds: float = _host.call(self._key, self._recipe, Sessions.seconds, dict(feeds))
        return seconds


class Sessions:
    """The child's end."""

    def __init__(self) -> None:
        self._sessions: dict[int, Any] = {}

    def load(self, key: int, recipe: Recipe) -> None:
        ort = import_peer("onnxruntime")
        options = ort.SessionOptions()
        options.log_severity_level = 4  # errors arrive as exceptions too
        if not recipe.optimizing:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL  # the model as it is written
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # sessions take turns
        if recipe.folder:
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", recipe.folder)
        self._sessions[key] = ort.InferenceSession(recipe.model, options, providers=["CPUExecutionProvider"])

    def run(self, key: int, feeds: dict[str, Any]) -> Any:
        return self._sessions[key].run(None, feeds)

    def seconds(self, key: int, feeds: dict[str, Any]) -> float:
        return time_call(self.run, key, feeds)

    def drop(self, key: int) -> None:
        del self._sessions[key]
        if not self._sessions:  # The process may now be idle for hours.
            release_freed_memory()


class _Host:
    """Starts the process when it is first needed, and again after it has died."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: Child[Sessions] | None = None
        self._loaded: set[int] = set()
        self._forgotten: deque[int] = deque()

    def call(self, key: int, recipe: Callable[[], Recipe], method: Callable[..., Any] | None, *args: Any) -> Any:
        try:
            with self._lock:
                if self._child and not self._child.is_closed:
                    # An earlier model may have spoiled the heap, so only a fresh process's death is this model's fault.
                    with suppress(DiedError):
                        return self._call(self._child, key, recipe, method, args)
                self._child, self._loaded = Child("onnxruntime", Sessions), set()
                return self._call(self._child, key, recipe, method, args)
        finally:
            self._drop_forgotten()

    def forget(self, key: int) -> None:
        self._forgotten.append(key)
        self._drop_forgotten()

    def close(self) -> None:
        if self._child:
            self._child.close()

    def _call(
        self,
        child: Child[Sessions],
        key: int,
        recipe: Callable[[], Recipe],
        method: Callable[..., Any] | None,
        args: tuple[Any, ...],
    ) -> Any:
        if key not in self._loaded:
            child.call(Sessions.load, key, recipe())
            self._loaded.add(key)
        return method and child.call(method, key, *args)

    def _drop_forgotten(self) -> None:
        """Never waits for the lock: the collector may call this in the thread that holds it, which will come here."""
        while self._forgotten and self._lock.acquire(blocking=False):
            try:
                key = self._forgotten.popleft() if self._forgotten else None
                if key in self._loaded and self._child and not self._child.is_closed:
                    self._loaded.remove(key)
                    with suppress(DiedError):
                        self._child.call(Sessions.drop, key)
            finally:
                self._lock.release()


def _forget(key: int) -> None:
    _host.forget(key)


def _start_afresh() -> None:
    global _host
    _host = _Host()


_keys, _host = itertools.count(), _Host()
atexit.register(lambda: _host.close())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
