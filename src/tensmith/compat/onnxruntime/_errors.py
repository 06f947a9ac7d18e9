"""Exceptions for failures that programs catch under two names, and for what the face does not offer."""

from collections.abc import Callable
from typing import Any, NoReturn

from tensmith.compat.onnxruntime.capi import onnxruntime_pybind11_state as state

_joined: dict[tuple[type, ...], type[Exception]] = {}


def both(theirs: type[Exception], ours: type[Exception], message: str) -> Exception:
    """An error of the class that ONNX Runtime raises, and of the one that programs written for Tensmith catch."""
    if issubclass(ours, theirs):
        return ours(message)
    return _of_all((theirs, *(ours.__bases__ if ours in _joined.values() else (ours,))), message)


def _of_all(kinds: tuple[type, ...], message: str) -> Exception:
    if kinds not in _joined:
        # Pools of processes pickle the errors of their workers.
        members = {"__module__": kinds[0].__module__, "__reduce__": lambda self: (_of_all, (kinds, *self.args))}
        _joined[kinds] = type(kinds[0].__name__, kinds, members)
    return _joined[kinds](message)


def refusing(what: str) -> Callable[..., NoReturn]:
    """A function or method that is not offered."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise state.NotImplemented(f"Tensmith does not offer {what}")

    return refuse


class _Absent(type):
    _refuse: Callable[..., NoReturn]

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        cls._refuse()

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls._refuse


def absent(name: str, what: str) -> type:
    """A class that imports and annotations can name, but whose every use is refused."""
    return _Absent(name, (), {"_refuse": refusing(f"{what} ({name})")})
