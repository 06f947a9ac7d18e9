"""PyTorch modules as ONNX models, by way of PyTorch's own exporter. The caller's module is only ever copied."""

import copy
import io
import logging
import pickle
import traceback
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import combinations, count
from typing import Any

import numpy as np
import onnx
import torch
from torch.export import _patches
from torch.fx.experimental import _config as shape_config
from torch.utils import _pytree as pytree

from tensmith.errors import InputError, ModelError, UnsupportedError, quoted
from tensmith.frontend.axes import Axes as Axes
from tensmith.frontend.axes import (
    DynamicAxes,
    checked_axes,
    input_axes,
    name_axes,
    readable_axes,
    rename_symbols,
    tie,
)
from tensmith.frontend.axes import Place as Place
from tensmith.frontend.calls import Layout, example_call, unwrapped
from tensmith.frontend.calls import to_numpy as to_numpy
from tensmith.frontend.conditions import Judge, Line, Verdict, Watch, described, with_sizes
from tensmith.runtime.arguments import with_tensors, word_of

# The exporter that is built on torch.export starts here. Older opsets need the one that traces.
_FIRST_CAPTURED_OPSET = 18
_ADVICE = 'Use torch.compile(module, backend="tensmith"), which leaves such parts to PyTorch.'


class _Seen:
    """What the last run showed. The exporter would undo a change to the module's own attributes."""

    layout: Layout | None = None  # None if the result cannot be rebuilt.
    watch = Watch({})


class FlatModule(torch.nn.Module):  # type: ignore[misc]
    """A copy of a module, on the CPU and in eval mode, that takes and gives a flat tuple of tensors.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keyword arguments. What is not a tensor is fixed.
    With `whole`, the outputs include tensors inside objects of any class, and numbers that depend on the inputs.
    """

    def __init__(
        self, module: Any, example_inputs: Any, input_names: Sequence[str] | None = None, whole: bool = False
    ) -> None:
        super().__init__()
        call = example_call(module, example_inputs)
        self.module, self.whole = _copy_of(unwrapped(module)), whole
        self.arguments = with_tensors((call.args, call.kwargs), lambda _: np.empty(0))
        names = _chosen(input_names, call.names, "input")
        # Copies, because a module may write into its inputs.
        tensors = (torch.tensor(x) if isinstance(x, np.ndarray) else x.detach().cpu().clone() for x in call.tensors)
        self.examples = dict(zip(names, tensors, strict=True))
        self.seen = _Seen()
        self.eval()
        # Attention is laid out differently where its mask requires gradients, which upsets the exporter.
        for parameter in self.parameters():
            parameter.requires_grad_(False)

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        self.seen.watch = Watch(dict(zip(self.examples, tensors, strict=True)))
        with self.seen.watch:
            results, self.seen.layout = self._named_results(tensors)
        return tuple(results.values())

    def results(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """What the module itself computes."""
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                return self._named_results([x.clone() for x in inputs.values()])[0]
        except Exception as error:  # a module may raise anything
            shapes = ", ".join(str(tuple(x.shape)) for x in inputs.values())
            raise InputError(f"the module fails on inputs of shape {shapes}: {_cause(error)}") from error

    def _named_results(self, tensors: Sequence[Any]) -> tuple[dict[str, Any], Layout | None]:
        waiting = iter(tensors)
        args, kwargs = with_tensors(self.arguments, lambda _: next(waiting))
        result = self.module(*args, **kwargs)
        found = pytree.tree_flatten_with_path(result)[0]
        named = {_output_name(path): leaf for path, leaf in found if isinstance(leaf, torch.Tensor)}
        places = {id(tensor): place for place, tensor in enumerate(named.values())}

        def place_of(value: Any) -> int | None:
            if self.whole and id(value) not in places:
                places[id(value)] = len(named)
                kind = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}.get(
                    type(value)
                )
                named[f"inner_{len(named)}"] = torch.scalar_tensor(value, dtype=kind) if kind else value
            return places.get(id(value))

        try:
            layout = Layout.of(result, place_of)
        except (pickle.PicklingError, TypeError, AttributeError):
            if self.whole:
                raise
            layout = None
        return named, layout


def _copy_of(module: Any) -> Any:
    # deepcopy refuses a tensor that was computed from parameters, such as weight_norm's.
    attributes = (a for part in module.modules() for a in (*vars(part).values(), *part._buffers.values()))
    memo = {id(a): a.detach().clone() for a in attributes if isinstance(a, torch.Tensor) and not a.is_leaf}
    try:
        return copy.deepcopy(module, memo).cpu()
    except Exception as error:
        raise ModelError(f"the module cannot be copied, which keeps it from being changed: {_cause(error)}") from error


def _output_name(path: Sequence[Any]) -> str:
    unnamed = not path or isinstance(path[0], pytree.SequenceKey)
    return "_".join(["output"] * unnamed + [word_of(step) for step in path])


def _chosen(given: Sequence[str] | None, usual: Sequence[str], what: str) -> list[str]:
    names = [given] if isinstance(given, str) else list(usual if given is None else given)
    if len(set(names)) != len(usual) or len(names) != len(usual) or not all(names):
        raise InputError(f"the module has {len(usual)} {what} tensor(s), so it needs that many different {what} names")
    return names


def output_names_of(flat: FlatModule, given: Sequence[str] | None = None) -> list[str]:
    usual = [f"{name}_output" if name in flat.examples else name for name in flat.results(flat.examples)]
    if not usual:
        raise ModelError("the module returns no tensor")
    names = _chosen(given, usual, "output")
    if both := set(names) & set(flat.examples):
        raise InputError(f"{quoted(min(both))} names both an input and an output")
    return names


@dataclass(frozen=True)
class Written:
    proto: onnx.ModelProto
    layout: Layout | None
    notes: tuple[str, ...] = ()  # On the axes that are fixed.


@dataclass(frozen=True)
class _Trace:
    program: Any
    examples: Mapping[str, Any]
    layout: Layout | None
    judge: Judge
    verdict: Verdict


@torch.inference_mode(False)  # type: ignore[untyped-decorator]
def written(module: Any, example_inputs: Any, dynamic_axes: DynamicAxes | None, whole: bool) -> Written:
    """For the compiler. Without `dynamic_axes`, every axis is dynamic that the module allows to be."""
    flat = FlatModule(module, example_inputs, whole=whole)
    versions = [buffer._version for buffer in flat.buffers()]
    outputs = output_names_of(flat)
    if flat.whole and versions != [buffer._version for buffer in flat.buffers()]:
        raise UnsupportedError(f"the module writes into its buffers, which a compiled one would not\n{_ADVICE}")
    ranks = {name: x.ndim for name, x in flat.examples.items()}
    if isinstance(flat.module, torch.jit.ScriptModule):
        flat(*(x.clone() for x in flat.examples.values()))
        return Written(_traced(flat, checked_axes(dynamic_axes or {}, ranks), outputs, None), flat.seen.layout)
    if dynamic_axes is None:
        return _as_general_as_possible(flat, outputs)
    ranks |= {name: y.ndim for name, y in zip(outputs, flat.results(flat.examples).values(), strict=True)}
    return _exactly(flat, checked_axes(dynamic_axes, ranks), outputs, None, enforced=True)


def to_onnx(flat: FlatModule, axes: Axes, outputs: Sequence[str], opset: int | None) -> onnx.ModelProto:
    """Exactly `axes` are dynamic. Those that must be equal end up with one name."""
    if isinstance(flat.module, torch.jit.ScriptModule) or (opset is not None and opset < _FIRST_CAPTURED_OPSET):
        return _traced(flat, axes, outputs, opset)
    return _exactly(flat, axes, outputs, opset, enforced=False).proto


def captured(
    flat: FlatModule, examples: Mapping[str, Any], places: Collection[Place], outputs: Sequence[str], opset: int | None
) -> tuple[onnx.ModelProto, set[Place]]:
    """The model, and those of the `places` that could not stay dynamic."""
    trace = _trace(flat, examples, places)
    return _converted(trace, outputs, opset, enforced=True), set(trace.verdict.fixed)


def resized(examples: Mapping[str, Any], axes: Axes, sizes: Mapping[str, int]) -> dict[str, Any]:
    """The examples, with those sizes for the axes of those names."""
    labels = {(name, axis): label for name in examples for axis, label in axes.get(name, {}).items()}
    return with_sizes(examples, {place: sizes[label] for place, label in labels.items() if label in sizes})


def _exactly(flat: FlatModule, axes: Axes, outputs: Sequence[str], opset: int | None, enforced: bool) -> Written:
    labels = {(name, axis): label for name in flat.examples for axis, label in axes.get(name, {}).items()}
    single = {label for (name, axis), label in labels.items() if flat.examples[name].shape[axis] == 1}
    examples = resized(flat.examples, axes, dict.fromkeys(single, 2))
    if single and (failure := _failure(flat, examples)):
        fixed: Mapping[Place, object] = {place: failure for place, label in labels.items() if label in single}
    else:
        trace = _untied(flat, _trace(flat, examples, labels), labels)
        fixed = trace.verdict.fixed
    if fixed:
        raise ModelError(f"an axis in dynamic_axes cannot be dynamic: {described(fixed, flat.examples)[0]}")
    proto = _converted(trace, outputs, opset, enforced)
    for follower, leader in trace.verdict.tied:
        old, new = labels[follower], labels[leader]
        axes = {name: {axis: new if label == old else label for axis, label in axes[name].items()} for name in axes}
        labels = {place: new if label == old else label for place, label in labels.items()}
    name_axes(proto, axes)
    return Written(proto, trace.layout)


def _as_general_as_possible(flat: FlatModule, outputs: Sequence[str]) -> Written:
    places = {(name, axis) for name, x in flat.examples.items() for axis, size in enumerate(x.shape) if size}
    causes: dict[Place, object] = {}
    while True:
        try:
            trace = _enlarged_trace(flat, places, causes)
            proto = _converted(trace, outputs, None, enforced=True)
            break
        except UnsupportedError as error:
            if not places or _depends_on_values(error):
                raise
            # ONNX has some operators, such as adaptive pooling, for fixed sizes only.
            given_up = {place for place in places if place[1]} or places
            failure = f"PyTorch's exporter, which otherwise fails with {_cause(error)}"
            causes |= {
                (name, axis): failure for name, axis in given_up if axis == 0 or flat.examples[name].shape[axis] > 1
            }
            places = places - given_up
    _join_axes(trace, proto)
    name_axes(proto, readable_axes(proto, flat.examples))
    causes |= trace.verdict.fixed
    surprising = {place: cause for place, cause in causes.items() if not getattr(cause, "by_weights", False)}
    return Written(proto, trace.layout, tuple(described(surprising, flat.examples)))


def _join_axes(trace: _Trace, proto: onnx.ModelProto) -> None:
    """Gives one name to axes that can only grow together, such as the batches of tokens and of their mask."""
    axes = input_axes(proto)
    sizes = {symbol: (axis, trace.examples[name].shape[axis]) for name in axes for axis, symbol in axes[name].items()}

    def can_grow(*symbols: str) -> bool:
        larger = resized(trace.examples, axes, {symbol: sizes[symbol][1] + 1 for symbol in symbols})
        return bool(trace.judge.agrees_on(larger))

    for one, other in combinations(list(sizes), 2):
        is_like = {one, other} <= sizes.keys() and sizes[one] == sizes[other]
        if is_like and not (can_grow(one) and can_grow(other)) and can_grow(one, other):
            rename_symbols(proto, {other: one})
            axes = input_axes(proto)
            del sizes[other]


def _enlarged_trace(flat: FlatModule, places: set[Place], causes: dict[Place, object]) -> _Trace:
    """A size of 1 may be there to broadcast, so the tracer would take it as fixed. It gets a larger example."""
    single = {(name, axis) for name, axis in places if flat.examples[name].shape[axis] == 1}
    sizes: dict[Place, int] = {}
    for axis in sorted({axis for _, axis in single}):
        # A size that occurs nowhere else, so that nothing fits by chance.
        taken = {*sizes.values(), *(size for x in flat.examples.values() for size in x.shape)}
        size = next(n for n in count(2) if n not in taken)
        group = sorted(place for place in single if place[1] == axis)
        for tried in (group, *([place] for place in group if axis and len(group) > 1)):
            larger = sizes | dict.fromkeys(tried, size)
            if larger != sizes and not (failure := _failure(flat, with_sizes(flat.examples, larger))):
                sizes = larger
        if axis == 0 and not sizes:
            causes |= dict.fromkeys(group, failure)
    while sizes:
        dynamic = places - single | sizes.keys()
        trace = _untied(flat, _trace(flat, with_sizes(flat.examples, sizes), dynamic), dynamic)
        wrong: dict[Place, object] = {place: line for place, line in trace.verdict.fixed.items() if place in sizes}
        if not wrong and trace.judge.agrees_on(flat.examples) is not False:
            return trace
        later = [place for place in sizes if place[1]]
        wrong = wrong or dict.fromkeys(later or sizes, "the module, which treats a size of 1 differently")
        causes |= wrong
        sizes = {place: size for place, size in sizes.items() if place not in wrong}
    return _untied(flat, _trace(flat, flat.examples, places - single), places - single)


def _untied(flat: FlatModule, trace: _Trace, places: Collection[Place]) -> _Trace:
    """Where the module compares two sizes that the example has equal, a trace with unequal ones may serve for all."""
    for name, axis in list(trace.verdict.coincident):
        if (name, axis) in trace.verdict.coincident:
            examples = with_sizes(trace.examples, {(name, axis): trace.examples[name].shape[axis] + 1})
            with suppress(InputError, UnsupportedError):
                flat.results(examples)
                other = _trace(flat, examples, places)
                fixed = other.verdict.fixed
                if fixed.keys() <= trace.verdict.fixed.keys() and (name, axis) not in fixed:
                    trace = other if other.judge.agrees_on(trace.examples) else trace
    return trace


def _failure(flat: FlatModule, inputs: Mapping[str, Any]) -> Line | str | None:
    """Where the module fails on the inputs, if it does."""
    try:
        flat.results(inputs)
    except InputError as error:
        return _line_of(error.__cause__ or error) or "the module"
    return None


def _line_of(error: BaseException) -> Line | None:
    return Line.among(reversed(list(traceback.walk_tb(error.__traceback__))))


def _trace(flat: FlatModule, examples: Mapping[str, Any], places: Collection[Place]) -> _Trace:
    if find_spec("onnxscript") is None:
        raise UnsupportedError("PyTorch's exporter needs onnxscript: pip install 'tensmith[torch]'")
    shapes = tuple({a: torch.export.Dim.AUTO for a in range(x.ndim) if (n, a) in places} for n, x in examples.items())
    # With these, no size is taken to be above 1, and a recurrent layer is not unrolled.
    with (
        _exporting(),
        shape_config.patch(backed_size_oblivious=True),
        _patches.register_lstm_while_loop_decomposition(),
        _patches.register_gru_while_loop_decomposition(),
    ):
        arguments = tuple(x.clone() for x in examples.values())
        program = torch.export.export(flat, arguments, dynamic_shapes=(shapes,) if places else None, strict=False)
    judge = Judge(program, flat.seen.watch, examples, flat.results, exactly=flat.whole)
    return _Trace(program, examples, flat.seen.layout, judge, judge.verdict(places))


def _converted(trace: _Trace, outputs: Sequence[str], opset: int | None, enforced: bool) -> onnx.ModelProto:
    numbers = range(len(outputs), len(trace.program.graph_signature.user_outputs))
    names = {"input_names": list(trace.examples), "output_names": [*outputs, *(f"number_{n}" for n in numbers)]}
    with _exporting():
        program = torch.onnx.export(trace.program, (), opset_version=opset, dynamo=True, verbose=False, **names)
        proto: onnx.ModelProto = program.model_proto
    version = next(entry.version for entry in proto.opset_import if not entry.domain)
    if opset not in (None, version):
        raise UnsupportedError(f"PyTorch cannot export this module in opset {opset}; it gives opset {version}")
    symbols, fixed = input_axes(proto), trace.verdict.fixed
    sizes = {symbols[n][a]: str(trace.examples[n].shape[a]) for n, a in fixed if a in symbols.get(n, ())}
    rename_symbols(proto, sizes)
    for follower, leader in trace.verdict.tied:
        tie(proto, follower, leader, enforced)
    return proto


def _traced(flat: FlatModule, axes: Axes, outputs: Sequence[str], opset: int | None) -> onnx.ModelProto:
    file = io.BytesIO()
    scripted = isinstance(flat.module, torch.jit.ScriptModule)
    with _exporting():
        torch.onnx.export(
            flat.module if scripted else flat,
            tuple(x.clone() for x in flat.examples.values()),
            file,
            input_names=list(flat.examples),
            output_names=list(outputs),
            opset_version=opset,
            dynamic_axes={name: dict(named) for name, named in axes.items()},
            dynamo=False,
        )
    return onnx.load_model_from_string(file.getvalue())


@contextmanager
def _exporting() -> Iterator[None]:
    """Keeps the exporter's advice to its own users quiet, and cuts its errors down to their cause."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            yield
    except Exception as error:  # the exporter passes on whatever the module raises
        where = f" at {line}" if (line := _line_of(_root(error))) else ""
        raise UnsupportedError(f"PyTorch cannot export the module{where}\n{_cause(error)}. {_ADVICE}") from error
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)


def _root(error: BaseException) -> BaseException:
    while error.__cause__:
        error = error.__cause__
    return error


def _cause(error: BaseException) -> str:
    error = _root(error)
    if _depends_on_values(error):
        return "The module branches on the values of a tensor"
    return quoted(f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}", limit=200)


def _depends_on_values(error: BaseException) -> bool:
    return "DataDependent" in type(_root(error)).__name__
