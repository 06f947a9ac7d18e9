"""ONNX Runtime's exceptions."""

from typing import Any


class Fail(Exception):
    """The model needs something that is not offered, a node refused its inputs, or a run was stopped."""


class InvalidArgument(Exception):
    """An input, or the name of an output, does not fit the model."""


class NoSuchFile(Exception):
    """The model's file does not exist."""


class InvalidProtobuf(Exception):
    """The file is not an ONNX model."""


class InvalidGraph(Exception):
    """The model breaks the rules of ONNX."""


class NotImplemented(Exception):
    """This part of ONNX Runtime's interface is not offered."""


class RuntimeException(Exception):
    """Memory ran out."""


class ModelLoadCanceled(Exception):
    """The session's options asked for it."""


# Tensmith never raises these. They are here for the `except` clauses that name them.
_UNUSED = ("DeviceReset", "EPFail", "EngineError", "NoModel", "NotFound", "ModelLoaded", "ModelRequiresCompilation")
for _name in _UNUSED:
    globals()[_name] = type(_name, (Exception,), {})


def __getattr__(name: str) -> Any:
    """The classes and functions of the top level are found here too."""
    from tensmith.compat import onnxruntime

    if name.startswith("_") or not hasattr(onnxruntime, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(onnxruntime, name)
