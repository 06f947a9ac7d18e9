"""From the inputs that ONNX Runtime accepts to those that a compiled model takes, and what is said when they fail."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tensmith.compat.onnxruntime._errors import both
from tensmith.compat.onnxruntime._metadata import NodeArg
from tensmith.compat.onnxruntime._values import OrtValue, dtype_named
from tensmith.compat.onnxruntime.capi import onnxruntime_pybind11_state as state
from tensmith.errors import InputError, quoted
from tensmith.runtime.feeds import check_names, conform
from tensmith.runtime.model import Model


class Feeds:
    def __init__(self, required: Sequence[NodeArg], defaults: Sequence[NodeArg], unread: Collection[str]) -> None:
        self._args = {arg.name: arg for arg in (*required, *defaults)}
        self._optional = {arg.name: None for arg in required if arg.type.startswith("optional")}
        self._required = [arg.name for arg in required if arg.name not in self._optional]
        self.unread = {name: None for name in self._required if name in unread}
        self._takes_arrays = not self._optional and not any("string" in arg.type for arg in self._args.values())

    def converted(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        if self._takes_arrays:
            for value in given.values():
                if type(value) is not np.ndarray:
                    break
            else:
                return given
        feeds: dict[str, Any] = dict(self._optional)
        for name, value in given.items():
            arg, value = self._args.get(name), _unwrapped(value)
            if value is not None:
                feeds[name] = _converted(arg, value) if arg else value
            elif name in self.unread:
                feeds[name] = _stand_in(self._args[name])
        return feeds

    def failure(self, error: Exception, model: Model, given: Mapping[str, Any], feeds: Mapping[str, Any]) -> Exception:
        """ONNX Runtime's exception for a run of `model` that failed. `feeds` were converted from those `given`."""
        if missing := [name for name in self._required if name not in given]:
            # Callers match on these words.
            return ValueError(f"Required inputs ({missing}) are missing from input feed ({list(given)}).")
        if empty := [name for name in self._required if name not in feeds]:
            return both(state.Fail, state.InvalidArgument, f"input {quoted(empty[0])} is None, but the model reads it")
        if isinstance(error, MemoryError):
            return state.RuntimeException(str(error) or "out of memory")
        if not isinstance(error, InputError):
            return state.Fail(str(error))
        ports, value = model.inputs + model._defaults, None
        try:
            check_names(feeds, ports, "input")
            for port in ports:
                if (value := feeds.get(port.name)) is not None:
                    conform(port, feeds)
        except InputError:
            if not isinstance(value, np.ndarray | dict | None):
                return both(RuntimeError, state.InvalidArgument, str(error))
        else:  # The inputs are as declared, so it was a node that refused them.
            if "is out of range for an axis" not in str(error):
                return both(state.Fail, state.InvalidArgument, str(error))
        return state.InvalidArgument(str(error))


def _unwrapped(value: Any) -> Any:
    return value.numpy() if isinstance(value, OrtValue) else value


def _converted(arg: NodeArg, value: Any) -> Any:
    if "map(" in arg.type or arg.type == "tensor(undefined)":
        return value
    if "seq(" in arg.type:
        return [_tensor(arg, _unwrapped(part)) for part in value] if isinstance(value, list | tuple) else value
    return _tensor(arg, value)


def _tensor(arg: NodeArg, value: Any) -> Any:
    """Lists take the input's type, and whatever is in an array of objects is taken for its text."""
    if isinstance(value, list | tuple):
        try:
            value = np.array(value, dtype := _dtype(arg))
        except (ValueError, TypeError, OverflowError) as error:
            message = f"input {quoted(arg.name)} is not a regular array of {dtype}: {error}"
            raise both(RuntimeError, state.InvalidArgument, message) from error
    if isinstance(value, np.ndarray) and value.dtype.kind in "OU" and "string" in arg.type:
        return np.array(list(map(str, value.flat)), object).reshape(value.shape)
    return value


def _stand_in(arg: NodeArg) -> Any:
    """For an input that nothing reads."""
    if not arg.type.startswith("tensor"):
        return {} if arg.type.startswith("map") else []
    return np.zeros([size if isinstance(size, int) else 1 for size in arg.shape], _dtype(arg))


def _dtype(arg: NodeArg) -> Any:
    from onnx import TensorProto

    element = arg.type.rstrip(")").rpartition("(")[2]
    return None if element == "undefined" else dtype_named(TensorProto.DataType.Value(element.upper()))
