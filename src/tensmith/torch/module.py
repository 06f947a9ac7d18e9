"""`compile_module`: a compiled model that stands in for the module that it was made from."""

from __future__ import annotations

import difflib
import functools
import sys
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import torch

from tensmith.compiler.entry import compile_export, compile_model
from tensmith.errors import InputError, ModelError, UnsupportedError, quoted
from tensmith.frontend.calls import Layout, example_call, parameters_of, unwrapped
from tensmith.frontend.exports import Origin, exported, is_module
from tensmith.options import Options
from tensmith.runtime.arguments import Call, check_keywords, listed, with_tensors
from tensmith.runtime.feeds import fits_together
from tensmith.runtime.model import Model
from tensmith.torch.watching import Contents

# Each holds its own packed weights and takes seconds to make. Calls that would need more are left to PyTorch.
_MOST_VARIANTS = 8
_MISSPELT = 0.85  # How alike two names must be.
T = TypeVar("T")


def compile_module(module: Any, example_inputs: Any = None, **options: Any) -> Any:
    """An `nn.Module` of the module's own class whose `forward` is compiled. It is for inference, as in eval mode.

    Without `example_inputs` it is compiled at its first call. A call with other optional tensors, or other values of
    arguments that are not tensors, compiles it once more. `options` are those of `tensmith.compile`.

    The result of `quantize`, `prune`, `fit` or `optimize` on a module may be given in the module's place.
    """
    if origin := getattr(module, "_origin", None) if not is_module(module) else None:
        forward = CompiledForward(origin.module, options, (module.model, origin))
        if isinstance(why := forward.variant_for(origin.call), str):
            raise UnsupportedError(f"the model cannot stand in for the module: {why}")
    elif is_module(module):
        forward = CompiledForward(unwrapped(module), options)
    else:
        kind = quoted(type(module).__name__)
        raise ModelError(f"compile_module takes a torch.nn.Module, or what a tool has just made from one, not {kind}")
    if example_inputs is not None:
        forward.variant_for(example_call(forward.module, example_inputs), any_example=False)
    return _standing_in(forward)


@dataclass(frozen=True)
class _Variant:
    form: tuple[Any, ...]
    model: Model
    layout: Layout
    places: Sequence[int] | None = None  # Among the model's outputs, of those that the layout refers to.

    def takes(self, call: Call) -> bool:
        return fits_together(self.model.inputs, {name: x.shape for name, x in call.feeds.items()})

    def __call__(self, call: Call) -> Any:
        found = self.model(**call.feeds)
        outputs = [torch.as_tensor(y) for y in (found if len(self.model.outputs) > 1 else [found])]
        return self.layout.filled(outputs if self.places is None else [outputs[place] for place in self.places])


def _form_of(call: Call) -> tuple[Any, ...]:
    more = [name for name in call.form if name not in call.parameters.keywords]  # `**kwargs` has an order.
    return call.form, more, {name: x.dtype for name, x in call.feeds.items()}


class CompiledForward:
    """A module's `forward`, with a compiled model for each form of call.

    `changed` is a model that a tool made from the module, and which is to run in its place.
    """

    def __init__(self, module: Any, options: Mapping[str, Any], changed: tuple[Any, Origin] | None = None) -> None:
        self.module, self.options, self.changed = module, dict(options), changed
        self._dynamic_axes = self.options.pop("dynamic_axes", None)
        if changed and self._dynamic_axes is not None:
            raise InputError("dynamic_axes is for a PyTorch module; this model has its axes already")
        self._options, self._parameters = Options.of(**self.options), parameters_of(module)
        self._compiling = threading.RLock()
        self._forget()

    def _forget(self) -> None:
        """What is compiled from now on is the module as it then is."""
        self._variants: list[_Variant] = []
        self._contents: Contents | None = None
        self._made: dict[Callable[..., Any], Any] = {}

    def kept(self, make: Callable[[Any, Mapping[str, Any]], T]) -> T:
        """What `make` gives for the module and the options. It is made again when the module has changed."""
        with self._compiling:
            self._notice_changes()
            if make not in self._made:
                self._made[make] = make(self.module, self.options)
                self._contents = self._contents or Contents(self.module)
            return cast(T, self._made[make])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_exporting():  # As a part of a larger module.
            return self.module(*args, **kwargs)
        call = Call(self._parameters, args, kwargs)
        variant = self.variant_for(call)
        return self._in_pytorch(call, variant) if isinstance(variant, str) else variant(call)

    def variant_for(self, call: Call, any_example: bool = True) -> _Variant | str:
        """Or why there is none."""
        if call.objects:
            return f"it is given a {quoted(type(call.objects[0]).__name__)}, which it might change"
        self._notice_changes()
        if found := self._fitting(call):
            return found
        with self._compiling:
            if found := self._fitting(call):
                return found
            self._check_keywords(call)
            if len(self._variants) >= _MOST_VARIANTS:
                return f"it has been compiled for {_MOST_VARIANTS} kinds of call already"
            try:
                variant = self._from_changed(call) or self._compiled(call, any_example)
            except InputError as error:
                if error.__cause__ is None or not call.kwargs:
                    raise
                # The module itself failed. Where every argument is optional, one may be missing.
                raise InputError(f"{error}\nIt takes {listed(self._parameters.keywords)}") from error.__cause__
            self._variants, self._contents = [*self._variants, variant], self._contents or Contents(self.module)
            return variant

    def _notice_changes(self) -> None:
        if (contents := self._contents) and not contents.hold():
            with self._compiling:
                if self._contents is contents:
                    self._forget()

    def _fitting(self, call: Call) -> _Variant | None:
        form = _form_of(call)
        return next((variant for variant in self._variants if variant.form == form and variant.takes(call)), None)

    def _compiled(self, call: Call, any_example: bool) -> _Variant:
        axes = self._dynamic_axes
        if self._variants and axes:  # A later call may leave an optional tensor out.
            axes = {name: own for name, own in axes.items() if name in call.names}
        export = exported(self.module, call, axes, whole=True, any_example=any_example)
        assert export.layout
        # With the sizes of the export's own example, the program is in the cache too.
        shapes = {name: self._options.shapes.get(name, shape) for name, shape in export.shapes.items()}
        model = compile_export(export.snapshot, call, replace(self._options, shapes=shapes))
        return _Variant(_form_of(call), model, export.layout)

    def _from_changed(self, call: Call) -> _Variant | None:
        """A pipeline adds flags, such as `return_dict`, that the example lacked and that change no output."""
        if not self.changed:
            return None
        proto, origin = self.changed
        if not self._variants and call is not origin.call:
            self.variant_for(origin.call)
            return self._fitting(call) or self._from_changed(call)
        if not self._variants:
            if origin.layout is None:
                raise UnsupportedError("the module's result cannot be rebuilt from its tensors; use tensmith.compile")
            shapes = self._options.shapes or {name: x.shape for name, x in origin.call.feeds.items()}
            return _Variant(_form_of(call), compile_model(proto, replace(self._options, shapes=shapes)), origin.layout)
        from tensmith.torch.equivalence import output_digests

        first = self._variants[0]
        if _form_of(call)[2] == first.form[2] and first.takes(call):
            with warnings.catch_warnings(action="ignore"):
                # With the example's own tensors, so that the flags are all that differs.
                tensors = iter(origin.call.feeds[name] for name in call.names)
                like = Call(self._parameters, *with_tensors((call.args, call.kwargs), lambda _: next(tensors)))
                old, new = (exported(self.module, each) for each in (origin.call, like))
            known, needed = output_digests(old.snapshot), output_digests(new.snapshot)
            if new.layout and set(needed) <= set(known):
                return _Variant(_form_of(call), first.model, new.layout, [known.index(each) for each in needed])
        self.leave_changed(f"this call, with {listed(call.form)}, computes something other than the example did")
        return None

    def leave_changed(self, why: str) -> None:
        if self.changed:
            if self._options.strict:
                raise UnsupportedError(f"strict mode does not go back to the original weights: {why}")
            warnings.warn(f"Tensmith uses the module's original weights: {why}", stacklevel=2)

    def _check_keywords(self, call: Call) -> None:
        declared, given = self._parameters.keywords, self._parameters.named(call.args, call.kwargs)
        absent = [name for name in declared if name not in given]
        more = [name for name in call.kwargs if name not in declared]
        if self._parameters.takes_more:  # It would swallow a misspelt mask, and the answer would be wrong.
            more = [name for name in more if difflib.get_close_matches(name, absent, 1, _MISSPELT)]
        check_keywords(more, declared, [name for name in absent if name not in self._parameters.defaults])

    def _in_pytorch(self, call: Call, why: str) -> Any:
        if self._options.strict:
            raise UnsupportedError(f"strict mode does not leave a call to PyTorch: {why}")
        if any(part.training for part in self.module.modules()):
            raise InputError(f"this call is left to PyTorch, as {why}; call eval() first")
        self.leave_changed(why)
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
        compiled = self._compiled_forward
        options = compiled.options | {"dynamic_axes": compiled._dynamic_axes}
        return _rebuilt, (self._orig_mod, options, compiled.changed)


def _rebuilt(module: Any, options: Mapping[str, Any], changed: tuple[Any, Origin] | None) -> Any:
    return _standing_in(CompiledForward(module, options, changed))


def _is_generative(module: Any) -> bool:
    generation = sys.modules.get("transformers.generation.utils")
    return generation is not None and isinstance(module, generation.GenerationMixin)


def _generate_method(compiled: CompiledForward) -> Any:
    @functools.wraps(type(compiled.module).generate)
    def generate(self: CompiledModule, /, *args: Any, **kwargs: Any) -> Any:
        from tensmith.torch.generation import Generator

        compiled.leave_changed("generation takes a cache, which the example did not")
        return compiled.kept(Generator)(*args, **kwargs)

    return generate


def _standing_in(compiled: CompiledForward) -> Any:
    module = compiled.module
    kind = type(module)

    def forward(self: CompiledModule, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled_forward(*args, **kwargs)

    methods: dict[str, Any] = {"forward": forward}  # Those that the compiled class overrides.
    if _is_generative(module):
        methods["generate"] = _generate_method(compiled)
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
