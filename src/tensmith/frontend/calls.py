"""How a PyTorch module is called, and how its result is put together again. The exporter is not imported here."""

import inspect
import io
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np
import torch

from tensmith.errors import InputError
from tensmith.runtime.arguments import Call, Parameters, is_plain


def to_numpy(tensor: Any) -> np.ndarray[Any, Any]:
    tensor = tensor.detach().cpu()
    if tensor.dtype != torch.bfloat16:
        return np.asarray(tensor.numpy())
    from tensmith.graph.dtypes import BFLOAT16

    return np.asarray(tensor.view(torch.int16).numpy().view(BFLOAT16))


def arrays_of(call: Call) -> dict[str, Any]:
    return {name: np.array(to_numpy(x) if torch.is_tensor(x) else x) for name, x in call.feeds.items()}


def unwrapped(module: Any) -> Any:
    """The module behind what `torch.compile` or `compile_module` returns."""
    while (inner := getattr(module, "_orig_mod", module)) is not module:
        module = inner
    return module


def parameters_of(module: Any) -> Parameters:
    module = unwrapped(module)
    if isinstance(module, torch.jit.ScriptModule):
        arguments = module.forward.schema.arguments[1:]
        names = tuple(argument.name for argument in arguments)
        return Parameters(names, names, {a.name: repr(a.default_value) for a in arguments if a.has_default_value()})
    declared = inspect.signature(module.forward).parameters.values()
    named = [p for p in declared if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    by_place = [p for p in declared if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return Parameters(
        tuple(f"input_{n}" if p.kind is p.POSITIONAL_ONLY else p.name for n, p in enumerate(by_place)),
        tuple(p.name for p in named),
        {p.name: repr(p.default) if is_plain(p.default) else None for p in named if p.default is not p.empty},
        any(p.kind is p.VAR_KEYWORD for p in declared),
    )


def example_call(module: Any, example_inputs: Any) -> Call:
    """`example_inputs` is a tensor, a tuple of arguments or a dict of keyword arguments."""
    if example_inputs is None:
        raise InputError("a PyTorch module needs example_inputs, as in example_inputs=(torch.randn(1, 3, 224, 224),)")
    if isinstance(example_inputs, Call):
        return example_inputs
    if isinstance(example_inputs, Mapping):
        return Call(parameters_of(module), (), example_inputs)
    return Call(
        parameters_of(module), example_inputs if isinstance(example_inputs, tuple | list) else (example_inputs,), {}
    )


def _has_a_name(thing: Any) -> bool:
    found: Any = sys.modules.get(thing.__module__)
    for word in thing.__qualname__.split("."):
        found = getattr(found, word, None)
    return found is thing


@dataclass(frozen=True)
class Layout:
    """A result without its tensors. It is a pickle, so it may be of any class, such as a `ModelOutput` with a cache."""

    pickled: bytes
    held: tuple[Any, ...] = ()  # Classes and functions that another process could not find by name.

    @staticmethod
    def of(result: Any, place_of: Callable[[Any], int | None]) -> "Layout":
        """`place_of` tells which output holds a tensor or a traced number. With no place, it becomes None."""
        held: list[Any] = []

        class Writer(pickle.Pickler):
            def persistent_id(self, value: Any) -> Any:
                if isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
                    place = place_of(value)
                    return ("none" if place is None else "tensor" if torch.is_tensor(value) else "number", place)
                if isinstance(value, torch.nn.Module) or (
                    isinstance(value, type | FunctionType) and not _has_a_name(value)
                ):
                    held.append(value)
                    return ("held", len(held) - 1)
                return None

        Writer(file := io.BytesIO()).dump(result)
        return Layout(file.getvalue(), tuple(held))

    def filled(self, outputs: Sequence[Any]) -> Any:
        reader = _Reader(io.BytesIO(self.pickled))
        reader.outputs, reader.held = outputs, self.held
        return reader.load()


class _Reader(pickle.Unpickler):
    outputs: Sequence[Any]
    held: Sequence[Any]

    def persistent_load(self, reference: tuple[str, int]) -> Any:
        kind, place = reference
        if kind in ("none", "held"):
            return self.held[place] if kind == "held" else None
        return self.outputs[place] if kind == "tensor" else self.outputs[place].item()
