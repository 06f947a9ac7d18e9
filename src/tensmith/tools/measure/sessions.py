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
from tensmith.tools.measure.child import Child, DiedError, Reply
from tensmith.tools.measure.engines import onnxruntime_session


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
        self.key, self.recipe = next(_keys), recipe
        weakref.finalize(self, _forget, self.key).atexit = False
        _host.call(self, Sessions.holds)  # Loads it now, so that a refusal is raised here.

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        return _host.call(self, Sessions.run, dict(feeds))

    def seconds(self, feeds: Mapping[str, Any]) -> float:
        """How long one run takes, without the way to the process and back."""
        return _host.call(self, Sessions.seconds, dict(feeds))


class Sessions:
    """The child's end."""

    def __init__(self) -> None:
        self._sessions: dict[int, Any] = {}

    def load(self, key: int, recipe: Recipe) -> None:
        settings = {"session.intra_op.allow_spinning": "0"}  # sessions take turns
        if recipe.folder:
            settings["session.model_external_initializers_file_folder_path"] = recipe.folder
        self._sessions[key] = onnxruntime_session(recipe.model, settings, optimizing=recipe.optimizing)

    def holds(self, key: int) -> bool:
        return key in self._sessions

    def run(self, key: int, feeds: Mapping[str, Any]) -> list[Any]:
        return list(self._sessions[key].run(None, feeds))

    def seconds(self, key: int, feeds: Mapping[str, Any]) -> float:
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

    def call(self, session: Session, method: Callable[..., Reply], *args: Any) -> Reply:
        """Loads the session first, if this process does not have it."""

        def ask(child: Child[Sessions]) -> Reply:
            if session.key not in self._loaded:
                child.call(Sessions.load, session.key, session.recipe())
                self._loaded.add(session.key)
            return child.call(method, session.key, *args)

        try:
            with self._lock:
                if self._child and not self._child.is_closed:
                    # An earlier model may have spoiled the heap, so only a fresh process's death is this model's fault.
                    with suppress(DiedError):
                        return ask(self._child)
                self._child, self._loaded = Child("onnxruntime", Sessions), set()
                return ask(self._child)
        finally:
            self._drop_forgotten()

    def forget(self, key: int) -> None:
        self._forgotten.append(key)
        self._drop_forgotten()

    def close(self) -> None:
        if self._child:
            self._child.close()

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
