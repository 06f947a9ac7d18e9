"""PyTorch modules as ONNX models, by way of PyTorch's own exporter. The caller's module is only ever copied."""

import copy
import io
import logging
import pickle
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import torch
from torch.export import _patches
from torch.fx.experimental import _config as shape_config
from torch.utils import _pytree as pytree

from tensmith.errors import InputError, ModelError, TensmithError, UnsupportedError, quoted
from tensmith.frontend.calls import Layout, example_call, unwrapped
from tensmith.frontend.calls import to_numpy as to_numpy
from tensmith.runtime.arguments import with_tensors, word_of

Axes: TypeAlias = Mapping[str, Mapping[int, str]]  # For each input, the name of each dynamic axis.
Place: TypeAlias = tuple[str, int]  # An input and one of its axes.

# The exporter that is built on torch.export starts here. Older opsets need the one that traces.
_FIRST_CAPTURED_OPSET = 18


class _Layouts:
    """Of the last results, or None if they cannot be rebuilt. The exporter would undo a change to the module itself."""

    traced: Layout | None = None
    eager: Layout | None = None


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
        self.layouts = _Layouts()
        self.eval()

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        results, self.layouts.traced = self._named_results(tensors)
        return tuple(results.values())

    def results(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """What the module itself computes."""
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                results, self.layouts.eager = self._named_results([x.clone() for x in inputs.values()])
        except Exception as error:  # a module may raise anything
            shapes = ", ".join(str(tuple(x.shape)) for x in inputs.values())
            raise InputError(f"the module fails on inputs of shape {shapes}: {_cause(error)}") from error
        return results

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
            return named, Layout.of(result, place_of)
        except (pickle.PicklingError, TypeError, AttributeError):
            if self.whole:
                raise
            return named, None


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


def to_onnx_as_general_as_possible(flat: FlatModule) -> onnx.ModelProto:
    """Every axis is dynamic unless the module fixes its size or branches on it."""
    outputs = output_names_of(flat)
    if isinstance(flat.module, torch.jit.ScriptModule):
        return _traced(flat, {}, outputs, None)
    # A size of 1 may be there to broadcast, so the exporter would take it as fixed. A leading one is likely a batch.
    single = {(name, 0) for name, x in flat.examples.items() if x.shape[:1] == (1,)}
    free = {(name, axis) for name, x in flat.examples.items() for axis, size in enumerate(x.shape) if size > 1}
    if single:
        doubled = {name: torch.cat([x, x]) if (name, 0) in single else x for name, x in flat.examples.items()}
        try:
            flat.results(doubled)
            proto, fixed = captured(flat, doubled, free | single, outputs, None)
            if not fixed & single:
                return proto
        except TensmithError:
            pass  # It works for one sample only.
    return captured(flat, flat.examples, free, outputs, None)[0]


def to_onnx(flat: FlatModule, axes: Axes, outputs: Sequence[str], opset: int | None) -> onnx.ModelProto:
    """Exactly `axes` are dynamic."""
    if isinstance(flat.module, torch.jit.ScriptModule) or (opset is not None and opset < _FIRST_CAPTURED_OPSET):
        return _traced(flat, axes, outputs, opset)
    places = {(name, axis) for name in flat.examples for axis in axes.get(name, ())}
    single = {axes[name][axis] for name, axis in places if flat.examples[name].shape[axis] == 1}
    proto, fixed = captured(flat, resized(flat.examples, axes, dict.fromkeys(single, 2)), places, outputs, opset)
    for name, axis in sorted(fixed):
        raise ModelError(
            f"axis {axis} of {quoted(name)} cannot be dynamic: the module fixes its size or branches on it"
        )
    _name_axes(proto, axes)
    return proto


def resized(examples: Mapping[str, Any], axes: Axes, sizes: Mapping[str, int]) -> dict[str, Any]:
    """The examples, repeated or cut so that the named axes have these sizes. Indices among them stay valid."""
    changed = dict(examples)
    for name, x in examples.items():
        for axis, label in axes.get(name, {}).items():
            if label in sizes and x.shape[axis]:
                changed[name] = changed[name].index_select(axis, torch.arange(sizes[label]) % x.shape[axis])
    return changed


def captured(
    flat: FlatModule, examples: Mapping[str, Any], places: Collection[Place], outputs: Sequence[str], opset: int | None
) -> tuple[onnx.ModelProto, set[Place]]:
    """The model, and those of the `places` that could not stay dynamic."""
    if find_spec("onnxscript") is None:
        raise UnsupportedError("PyTorch's exporter needs onnxscript: pip install 'tensmith[torch]'")
    shapes = tuple({a: torch.export.Dim.AUTO for a in range(x.ndim) if (n, a) in places} for n, x in examples.items())
    with _exporting():
        # With these, no size is taken to be above 1, and a recurrent layer is not unrolled.
        with (
            shape_config.patch(backed_size_oblivious=True),
            _patches.register_lstm_while_loop_decomposition(),
            _patches.register_gru_while_loop_decomposition(),
        ):
            arguments = tuple(x.clone() for x in examples.values())
            traced = torch.export.export(flat, arguments, dynamic_shapes=(shapes,) if places else None, strict=False)
        stand_ins = [node.meta["val"] for node in traced.graph.find_nodes(op="placeholder")]
        seen = dict(zip(examples, stand_ins[len(stand_ins) - len(examples) :], strict=True))
        fixed = {(name, axis) for name, axis in places if _is_fixed(seen[name].shape[axis])}
        names = {"input_names": list(examples), "output_names": outputs}
        program = torch.onnx.export(traced, (), opset_version=opset, dynamo=True, verbose=False, **names)
        proto: onnx.ModelProto = program.model_proto
    written = next(entry.version for entry in proto.opset_import if not entry.domain)
    if opset not in (None, written):
        raise UnsupportedError(f"PyTorch cannot export this module in opset {opset}; it gives opset {written}")
    for port in proto.graph.input:
        for axis, dimension in enumerate(port.type.tensor_type.shape.dim):
            if (port.name, axis) in fixed:
                dimension.dim_value = examples[port.name].shape[axis]
    return proto, fixed


def _is_fixed(size: Any) -> bool:
    """ONNX has no place for the conditions under which a trace holds, so a size that steered the module is fixed."""
    if not isinstance(size, torch.SymInt) or not size.node.expr.free_symbols:
        return True
    for guard in size.node.shape_env.guards:
        # PyTorch's own conditions choose among strides and kernels, or reject inputs.
        place = Path(getattr(guard.sloc.framework_loc, "filename", "") or "")
        mentioned = size.node.shape_env.replace(guard.expr).free_symbols & size.node.expr.free_symbols
        if mentioned and not place.is_relative_to(Path(torch.__file__).parent):
            return True
    return False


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


def _name_axes(proto: onnx.ModelProto, axes: Axes) -> None:
    """Puts the caller's names in the place of the exporter's, wherever they occur."""
    graph = proto.graph
    dimensions = {v.name: v.type.tensor_type.shape.dim for v in (*graph.value_info, *graph.input, *graph.output)}
    named = [(dimensions[name][axis], label) for name in axes for axis, label in axes[name].items()]
    new = {dimension.dim_param: label for dimension, label in reversed(named) if dimension.dim_param}
    for dimension in (d for shape in dimensions.values() for d in shape if d.dim_param in new):
        dimension.dim_param = new[dimension.dim_param]
    for dimension, label in named:
        dimension.dim_param = label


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
        raise UnsupportedError(f"PyTorch cannot export the module: {_cause(error)}") from error
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return quoted(f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}", limit=300)
