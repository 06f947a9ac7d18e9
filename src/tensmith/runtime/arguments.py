"""The arguments of a call to a module, as named tensors and a description of the rest. PyTorch is not needed."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from tensmith.errors import InputError, quoted

_TENSOR = "a tensor"


def is_tensor(value: object) -> bool:
    return isinstance(value, np.ndarray) or ("torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor))


def is_plain(value: object) -> bool:
    """Whether its `repr` says all about it."""
    simple = value is None or isinstance(value, int | float | complex | str | bytes | Enum | np.number | np.bool_)
    return simple or (type(value).__module__, type(value).__name__) in (("torch", "dtype"), ("torch", "device"))


def word_of(step: Any) -> str:
    """For a step of one of PyTorch's paths into containers."""
    return str(getattr(step, "key", getattr(step, "name", getattr(step, "idx", ""))))


def _opened(value: Any) -> tuple[list[tuple[str, Any]], Callable[[list[Any]], Any]] | None:
    """A container's items, and how to make its like from others."""
    pytree = sys.modules.get("torch.utils._pytree")
    node = pytree.SUPPORTED_NODES.get(pytree._get_node_type(value)) if pytree else None
    if node and node.flatten_with_keys_fn:
        items, context = node.flatten_with_keys_fn(value)
        return [(word_of(step), item) for step, item in items], lambda new: node.unflatten_fn(new, context)
    kind: Any = type(value)
    if isinstance(value, Mapping):  # Such as a tokenizer's result.
        return [(str(key), item) for key, item in value.items()], lambda new: kind(dict(zip(value, new, strict=True)))
    return ([(str(n), item) for n, item in enumerate(value)], kind) if kind in (tuple, list) else None


def with_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    if is_tensor(value):
        return change(value)
    opened = _opened(value)
    return opened[1]([with_tensors(item, change) for _, item in opened[0]]) if opened else value


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(quoted, names)) or "none"


@dataclass(frozen=True)
class Parameters:
    """Those of a module's `forward`."""

    positional: tuple[str, ...]
    keywords: tuple[str, ...]
    defaults: dict[str, str | None]  # The `repr` of each that is plain.
    takes_more: bool = False  # Whether it has `**kwargs`.

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        names = self.positional
        given = {names[n] if n < len(names) else f"input_{n}": value for n, value in enumerate(args)}
        for name in given.keys() & kwargs.keys():
            raise InputError(f"the argument {quoted(name)} is given both by position and by keyword")
        return given | dict(kwargs)


class Call:
    """Two calls with equal `form`s differ only in their tensors. An argument at its default is left out of it."""

    def __init__(self, parameters: Parameters, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.parameters, self.args, self.kwargs = parameters, tuple(args), dict(kwargs)
        self.names: list[str] = []
        self.tensors: list[Any] = []
        self.objects: list[Any] = []  # What is neither a tensor, a container nor plain.
        described = ((name, self._described(name, x)) for name, x in parameters.named(args, kwargs).items())
        self.form = {name: text for name, text in described if text != parameters.defaults.get(name)}

    @property
    def feeds(self) -> dict[str, Any]:
        return dict(zip(self.names, self.tensors, strict=True))

    @property
    def convention(self) -> Convention:
        return Convention(self.parameters, self.form)

    def _described(self, name: str, value: Any) -> str:
        if is_tensor(value):
            self.names.append(name)
            self.tensors.append(value)
            return _TENSOR
        if is_plain(value):
            return repr(value)
        if opened := _opened(value):
            items = ", ".join(f"{word}: {self._described(f'{name}_{word}', item)}" for word, item in opened[0])
            return f"{'dict' if isinstance(value, Mapping) else type(value).__name__}({items})"
        self.objects.append(value)
        return repr(value)


def check_keywords(given: Collection[str], known: Collection[str], needed: Iterable[str]) -> None:
    for name in (name for name in given if name not in known):
        raise InputError(f"the model has no argument {quoted(name)}; it takes {listed(known)}")
    for name in (name for name in needed if name not in given):
        raise InputError(f"the argument {quoted(name)} is missing; the model takes {listed(known)}")


@dataclass(frozen=True)
class Convention:
    """How a model that was compiled from a module is called: with the `form` of the example."""

    parameters: Parameters
    form: dict[str, str]

    def feeds(self, inputs: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        call = Call(self.parameters, args, kwargs)
        is_flat = not kwargs and len(args) == len(inputs)
        if is_flat and (call.form != self.form or all(map(is_tensor, args))):
            if call.form == self.form and call.names != list(inputs):
                order = f"{listed(inputs)}, the order of the example and not of the module"
                warnings.warn(f"the tensors are taken as {order}; pass them by keyword", stacklevel=3)
            if all(is_tensor(x) for x in args) or not call.tensors or call.form.keys() != self.form.keys():
                return dict(zip(inputs, args, strict=True))
        check_keywords(call.form, self.form, self.form)
        for name in (name for name, text in self.form.items() if call.form[name] != text):
            found, compiled = quoted(call.form[name])[1:-1], quoted(self.form[name])[1:-1]
            raise InputError(
                f"the argument {quoted(name)} is {found}, but the model was compiled for {compiled}. "
                "tensmith.torch.compile_module compiles for each."
            )
        return call.feeds
