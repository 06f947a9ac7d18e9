"""`compile_module`: a compiled model that stands in for the module that it was made from."""

from __future__ import annotations

import difflib
import functools
import threading
import warnings
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tensmith.compiler.entry import compile_export
from tensmith.errors import InputError, ModelError, UnsupportedError, quoted
from tensmith.frontend.calls import Layout, example_call, parameters_of, unwrapped
from tensmith.frontend.exports import exported, is_module
from tensmith.options import Options
from tensmith.runtime.arguments import Call, check_keywords
from tensmith.runtime.feeds import fits
from tensmith.runtime.model import Model

# Each holds its own packed weights and takes seconds to make. Calls that would need more are left to PyTorch.
_MOST_VARIANTS = 8


def compile_module(module: Any, example_inputs: Any = None, **options: Any) -> Any:
    """An `nn.Module` of the module's own class whose `forward` is compiled. It is for inference, as in eval mode.

    Without `example_inputs` it is compiled at its first call. A call with other optional tensors, or other values of
    arguments that are not tensors, compiles it once more. `options` are those of `tensmith.compile`.
    """
    if not is_module(module):
        raise ModelError(f"compile_module takes a torch.nn.Module, not {quoted(type(module).__name__)}")
    forward = CompiledForward(unwrapped(module), options)
    if example_inputs is not None:
        forward.variant_for(example_call(module, example_inputs))
    return _standing_in(forward)


@dataclass(frozen=True)
class _Variant:
    form: tuple[Any, ...]
    model: Model
    layout: Layout

    def takes(self, feeds: Mapping[str, Any]) -> bool:
        return all(fits(feeds[port.name].shape, port.shape or ()) for port in self.model.inputs)


def _form_of(call: Call) -> tuple[Any, ...]:
    more = [name for name in call.form if name not in call.parameters.keywords]  # `**kwargs` has an order.
    return call.form, more, {name: x.dtype for name, x in call.feeds.items()}


class CompiledForward:
    """A module's `forward`, with a compiled model for each form of call."""

    def __init__(self, module: Any, options: Mapping[str, Any]) -> None:
        self.module, self.options = module, dict(options)
        self._dynamic_axes = self.options.pop("dynamic_axes", None)
        self._options, self._parameters = Options.of(**self.options), parameters_of(module)
        self._variants: list[_Variant] = []
        self._compiling = threading.RLock()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(self._parameters, args, kwargs)
        variant = self.variant_for(call)
        if isinstance(variant, str):
            return self._in_pytorch(call, variant)
        feeds = call.feeds
        outputs = variant.model(**feeds)
        return variant.layout.filled(outputs if len(variant.model.outputs) > 1 else [outputs])

    def variant_for(self, call: Call) -> _Variant | str:
        """Or why there is none."""
        if call.objects:
            return f"it is given a {quoted(type(call.objects[0]).__name__)}, which it might change"
        if found := self._fitting(call):
            return found
        with self._compiling:
            if found := self._fitting(call):
                return found
            self._check_keywords(call)
            if len(self._variants) >= _MOST_VARIANTS:
                return f"it has been compiled for {_MOST_VARIANTS} kinds of call already"
            with torch.inference_mode(False), torch.no_grad():
                export = exported(self.module, call, self._dynamic_axes, whole=True)
            assert export.layout
            variant = _Variant(_form_of(call), compile_export(export.snapshot, call, self._options), export.layout)
            self._variants = [*self._variants, variant]
            return variant

    def _fitting(self, call: Call) -> _Variant | None:
        form, feeds = _form_of(call), call.feeds
        return next((variant for variant in self._variants if variant.form == form and variant.takes(feeds)), None)

    def _check_keywords(self, call: Call) -> None:
        declared, given = self._parameters.keywords, self._parameters.named(call.args, call.kwargs)
        absent = [name for name in declared if name not in given]
        # `**kwargs` would swallow a misspelt mask, and the answer would be wrong.
        unknown = [
            name
            for name in call.kwargs
            if name not in declared
            and (not self._parameters.takes_more or difflib.get_close_matches(name, absent, 1, 0.85))
        ]
        check_keywords(unknown, declared, ())
        check_keywords(
            [name for name in given if name in declared],
            declared,
            (name for name in absent if name not in self._parameters.defaults),
        )

    def _in_pytorch(self, call: Call, why: str) -> Any:
        if self._options.strict:
            raise UnsupportedError(f"strict mode does not leave a call to PyTorch: {why}")
        if any(part.training for part in self.module.modules()):
            raise InputError(f"this call is left to PyTorch, as {why}; call eval() first")
        warnings.warn(f"Tensmith leaves this call of the module to PyTorch: {why}", stacklevel=2)
        return self.module(*call.args, **call.kwargs)


class CompiledModule(torch.nn.Module):  # type: ignore[misc]
    """Comes before the module's own class among the bases of a stand-in, which shares the module's attributes.

    So the methods that it inherits, such as `encode`, reach the compiled `forward`.
    """

    _compiled_forward: CompiledForward

    @property
    def _orig_mod(self) -> Any:
        """The name is that of `torch.compile`, which libraries look for."""
        return self._compiled_forward.module

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._orig_mod, name, value)
        if name in vars(self._orig_mod):
            object.__setattr__(self, name, vars(self._orig_mod)[name])

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _rebuilt, (self._orig_mod, self._compiled_forward.options)


def _rebuilt(module: Any, options: Mapping[str, Any]) -> Any:
    return compile_module(module, **options)


def _standing_in(compiled: CompiledForward) -> Any:
    module = compiled.module
    kind = type(module)

    def forward(self: CompiledModule, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled_forward(*args, **kwargs)

    methods: dict[str, Any] = {"forward": forward}  # Those that the compiled class overrides.
    # TorchScript keeps its attributes in C++, where a subclass cannot share them.
    if isinstance(module, torch.jit.ScriptModule):
        bases: Sequence[type] = (CompiledModule,)
        state = vars(torch.nn.ModuleDict({"module": module}))
    else:
        bases, state = (CompiledModule, kind), vars(module)
        functools.update_wrapper(forward, kind.forward, updated=())  # Pipelines read its signature.
    stand_in: Any = object.__new__(type(kind.__name__, tuple(bases), {**methods, "__module__": kind.__module__}))
    # The module's own hooks are compiled in, and must not run twice.
    hooks = {name: OrderedDict[int, Any]() for name in state if name.startswith("_forward_") and "hooks" in name}
    vars(stand_in).update(state, **hooks, _compiled_forward=compiled)
    for name in ("forward", "_compiled_call_impl"):
        vars(stand_in).pop(name, None)
    return stand_in
