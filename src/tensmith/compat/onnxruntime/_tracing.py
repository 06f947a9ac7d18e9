"""The file that `enable_profiling` writes: Chrome's trace events, with the names that ONNX Runtime's tools read."""

import json
import os
import threading
import time
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from tensmith.compat.onnxruntime.capi import onnxruntime_pybind11_state as state
from tensmith.files import quoted_path
from tensmith.runtime.model import Model
from tensmith.runtime.profiling import timing_kernels

_MOST_EVENTS = 1_000_000  # As in ONNX Runtime, so that a server that never ends its trace does not fill the disk.


class Trace:
    """While it is open, the session's runs take turns, and each launches its kernels one by one."""

    def __init__(self, prefix: str) -> None:
        self.start_ns, self._zero, self._events = time.time_ns(), time.perf_counter(), 0
        self._lock, self._process = threading.Lock(), os.getpid()
        while True:  # Sessions that start in the same millisecond each get a file.
            self._path = f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}"[:-3] + ".json"
            try:
                # Unbuffered, or a child of a fork would write the parent's last events again.
                self._file = open(self._path, "xb", buffering=0)  # noqa: SIM115 (`end` closes it)
                break
            except FileExistsError:
                continue
            except OSError as error:
                raise state.Fail(f"cannot write the trace {quoted_path(self._path)}: {error.strerror}") from None
        self._file.write(b"[")

    def add_start(self) -> None:
        self._write([self._event("Session", "session_initialization", self._zero, time.perf_counter() - self._zero)])

    def run(self, model: Model, feeds: Mapping[str, Any], provider: str) -> dict[str, Any]:
        if os.getpid() == self._process:
            with self._lock:
                if not self._file.closed:
                    return self._traced(model, feeds, provider)
        return model.run(feeds)

    def _traced(self, model: Model, feeds: Mapping[str, Any], provider: str) -> dict[str, Any]:
        steps: list[tuple[Any, ...]] = []
        began = time.perf_counter()
        with timing_kernels(model, lambda *step: steps.append(step) if len(steps) < _MOST_EVENTS else None):
            outputs = model.run(feeds)
        events, clock = [self._event("Session", "model_run", began, time.perf_counter() - began)], began
        for _, kind, nodes, seconds, flops, moved in steps:
            details = {"op_name": kind, "provider": provider, "nodes": nodes, "flops": flops, "bytes": moved}
            events.append(self._event("Node", f"{nodes[0] if nodes else kind}_kernel_time", clock, seconds, details))
            clock += seconds
        self._write(events)
        return outputs

    def _event(self, category: str, name: str, began: float, seconds: float, details: Any = None) -> dict[str, Any]:
        who = {"cat": category, "name": name, "pid": self._process, "tid": threading.get_native_id(), "ph": "X"}
        return who | {"ts": int((began - self._zero) * 1e6), "dur": int(seconds * 1e6), "args": details or {}}

    def _write(self, events: list[dict[str, Any]]) -> None:
        if events := events[: _MOST_EVENTS - self._events]:
            self._file.write((("," if self._events else "") + ",".join(f"\n{json.dumps(e)}" for e in events)).encode())
            self._events += len(events)

    def end(self) -> str:
        """The file's name, the first time. A child of a fork leaves the file to its parent."""
        if os.getpid() != self._process:
            return ""
        with self._lock:
            if self._file.closed:
                return ""
            with self._file:
                self._file.write(b"\n]\n")
        return self._path
