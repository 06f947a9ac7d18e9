"""From a source and options to a model that runs. `stages.py` lists the steps."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name != "_Recompiler":  # Old pickles look for it here.
        raise AttributeError(f"module 'tensmith.compiler' has no attribute {name!r}")
    return import_module("tensmith.compiling")._Recompiler
