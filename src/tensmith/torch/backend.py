"""`torch.compile(module, backend="tensmith")`.

PyTorch hands over a graph whose parameters are arguments. They are compiled in as constants, which is where most of the
speed comes from, so each call makes sure that they are still the same.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import tensmith
from tensmith.errors import TensmithError, UnsupportedError
from tensmith.frontend import pytorch
from tensmith.frontend.source import Source
from tensmith.runtime.feeds import fits
from tensmith.runtime.program import Program
from tensmith.torch import dynamo
from tensmith.torch.sharing import sharing
from tensmith.torch.watching import Weights

# How many compiled variants of one graph are kept. The layers of a model may share a graph, each with its own weights.
_KEPT = 256
# After this many compilations for weights that had changed, running them in PyTorch is quicker.
_MOST_CHANGES = 8


def backend(
    graph: Any, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`options` go to `tensmith.compile`. The mode "max-autotune" sets `tune`."""
    return _CompiledGraph(graph, example_inputs, {"tune": (mode or "").startswith("max-autotune"), **(options or {})})


def _is_weight(argument: Any) -> bool:
    return isinstance(argument, torch.nn.Parameter) or hasattr(argument, "_dynamo_static_input_type")


def _needs_gradients(args: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(argument, "requires_grad", False) for argument in args)


@dataclass(frozen=True)
class _Number:
    value: float

    def item(self) -> float:
        return self.value


class _Bound(torch.nn.Module):  # type: ignore[misc]
    """The graph as a module of its other tensors: weights are buffers, and sizes are read from those tensors."""

    def __init__(
        self, graph: Any, args: Sequence[Any], fed: Sequence[int], sizes: Mapping[int, tuple[int, int]]
    ) -> None:
        super().__init__()
        self.graph, self.fed, self.sizes = graph, fed, sizes
        self.numbers = [None if isinstance(argument, torch.Tensor) else argument for argument in args]
        for place, argument in enumerate(args):
            if isinstance(argument, torch.Tensor) and place not in fed:
                self.register_buffer(f"weight_{place}", argument.detach())

    def forward(self, *tensors: Any) -> Any:
        args: list[Any] = [getattr(self, f"weight_{place}", number) for place, number in enumerate(self.numbers)]
        for place, tensor in zip(self.fed, tensors, strict=True):
            args[place] = tensor
        for place, (owner, axis) in self.sizes.items():
            args[place] = args[owner].shape[axis]
        return tuple(result for result in self.graph(*args) if not isinstance(result, int | torch.SymInt))


@dataclass(frozen=True)
class _Variant:
    weights: Weights
    model: tensmith.Model

    def takes(self, tensors: Sequence[Any]) -> bool:
        return all(fits(x.shape, port.shape or ()) for port, x in zip(self.model.inputs, tensors, strict=True))


class _CompiledGraph:
    def __init__(self, graph: Any, examples: Sequence[Any], options: Mapping[str, Any]) -> None:
        self._graph, self._options = graph, options
        ports = graph.graph.find_nodes(op="placeholder")
        stand_ins = [node.meta["example_value"] for node in ports]
        # With dynamic=True a Python float, such as a norm's epsilon, arrives as a tensor, and the graph takes its item.
        self._floats = [
            n for n, node in enumerate(ports) if getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
        ]
        tensors = [
            n for n, example in enumerate(examples) if isinstance(example, torch.Tensor) and n not in self._floats
        ]
        self._weights = [place for place in tensors if _is_weight(examples[place])]
        self._fed = [place for place in tensors if place not in self._weights]
        self._roles = [place in self._fed for place in tensors]
        if not _needs_gradients(examples):
            dynamo.retrace_for_all_sizes([ports[place] for place in self._fed])
        self._dynamic = {
            (place, axis): str(size)
            for place in self._fed
            for axis, size in enumerate(stand_ins[place].shape)
            if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
        }
        owners = {symbol: where for where, symbol in self._dynamic.items()}
        others = [place for place in range(len(examples)) if place not in tensors]
        self._sizes = {place: owners[str(stand_ins[place])] for place in others if str(stand_ins[place]) in owners}
        self._numbers = [place for place in others if place not in self._sizes]
        self._variants: dict[tuple[Any, ...], list[_Variant]] = {}
        self._changes = 0
        self._declined = False
        # A graph that ends at a break hands on the sizes that the rest needs.
        results = [getattr(node, "meta", {}).get("example_value", node) for node in graph.graph.output_node().args[0]]
        self._size_results = {n: size for n, size in enumerate(results) if isinstance(size, int | torch.SymInt)}
        self._symbols = {size.node.expr: n for n, size in enumerate(stand_ins) if isinstance(size, torch.SymInt)}
        self._has_work = bool(self._fed) and len(self._size_results) < max(len(results), 1)
        _graphs[id(self)] = self

    def __call__(self, *args: Any) -> Any:
        if _needs_gradients(args):
            return self._in_pytorch(args, "the call needs gradients; for inference, make it under torch.no_grad()")
        if self._declined or not self._has_work:
            return self._graph(*args)
        fed = [args[place] for place in self._fed]
        try:
            model = self._model_for(args, fed)
        except TensmithError as error:
            results = self._in_pytorch(args, str(error))
            self._declined = True
            return results
        results = model(*(tensor.detach() for tensor in fed))
        results = [results] if isinstance(results, torch.Tensor) else list(results)
        for place, size in self._size_results.items():
            results.insert(place, dynamo.evaluated(size, {symbol: args[n] for symbol, n in self._symbols.items()}))
        return tuple(results)

    def _in_pytorch(self, args: Sequence[Any], why: str) -> Any:
        if self._options.get("strict"):
            raise UnsupportedError(f"strict mode does not leave a graph to PyTorch: {why}")
        warnings.warn(f"Tensmith leaves this graph to PyTorch: {why}", stacklevel=2)
        return self._graph(*args)

    def _model_for(self, args: Sequence[Any], fed: Sequence[Any]) -> tensmith.Model:
        weights, args = [args[place] for place in self._weights], list(args)
        for place in self._floats:
            args[place] = _Number(args[place].item())
        key = (*map(id, weights), *(args[place] for place in self._numbers))
        variants = self._variants.get(key, [])
        if variants and not variants[0].weights.holds(weights):
            variants, self._changes = [], self._changes + 1
        for variant in variants:
            if variant.takes(fed):
                return variant.model
        self._variants = {k: kept for k, kept in self._variants.items() if k != key and kept[0].weights.is_alive}
        if self._changes > _MOST_CHANGES or len(self._variants) + len(variants) >= _KEPT:
            self._variants.clear()
            raise UnsupportedError("its weights, or the numbers that it is given, keep changing")
        if torch.is_autocast_enabled(fed[0].device.type):
            raise UnsupportedError("it runs under autocast")
        if variants:
            self._variants[key] = variants
        variant = self._borrowed(key, weights, fed) or _Variant(Weights(weights), self._compile(args, fed))
        self._variants[key] = [*variants, variant]
        return variant.model

    def _borrowed(self, key: tuple[Any, ...], weights: Sequence[Any], fed: Sequence[Any]) -> _Variant | None:
        """What was compiled for another graph, if this one is a special case of it."""
        for other in list(_graphs.values()):
            variants = other._variants.get(key, ()) if other is not self and other._options == self._options else ()
            if variants and other._roles == self._roles and dynamo.is_case_of(self._graph, other._graph):
                for variant in variants:
                    if variant.weights.holds(weights) and variant.takes(fed):
                        return variant
        return None

    def _compile(self, args: Sequence[Any], fed: Sequence[Any]) -> tensmith.Model:
        with torch.inference_mode(False), torch.no_grad():
            flat = pytorch.FlatModule(_Bound(self._graph, args, self._fed, self._sizes), tuple(fed))
            _require_pure(flat)
            names = list(flat.examples)
            places = {(names[self._fed.index(place)], axis) for place, axis in self._dynamic}
            source = _exported(flat, places)
        shapes = {name: tuple(x.shape) for name, x in flat.examples.items()}
        weights = [args[place] for place in self._weights]
        kept = (each for graph in list(_graphs.values()) for same in list(graph._variants.values()) for each in same)
        relatives = [variant.model for variant in kept if variant.weights.overlaps(weights)]

        def extending(earlier: Program | None) -> tensmith.Model:
            source.extends = earlier
            return tensmith.compile(source, **{"device": str(fed[0].device), "shapes": shapes, **self._options})

        return sharing(relatives, extending)


# Those that Dynamo still holds, oldest first.
_graphs: weakref.WeakValueDictionary[int, _CompiledGraph] = weakref.WeakValueDictionary()


def _exported(flat: pytorch.FlatModule, places: set[pytorch.Place]) -> Source:
    """ONNX has some operators, such as adaptive pooling, for fixed sizes only. Fewer axes are then dynamic."""
    try:
        return Source(pytorch.captured(flat, flat.examples, places, pytorch.output_names_of(flat), None)[0])
    except UnsupportedError:
        if not places:
            raise
    batches = {place for place in places if place[1] == 0}
    return _exported(flat, batches if batches < places else set())


def _require_pure(flat: pytorch.FlatModule) -> None:
    """Runs the copy of the graph once. A compiled model only turns tensors into new tensors."""
    given = [*flat.examples.values(), *flat.buffers()]
    before = [(tensor._version, tensor.clone()) for tensor in given]
    with torch.random.fork_rng(devices=[]):
        state = torch.get_rng_state()
        try:
            results = flat.module(*flat.examples.values())
        except Exception as error:  # PyTorch will raise it again, in its own words
            raise UnsupportedError("it fails on these inputs") from error
        if not torch.equal(state, torch.get_rng_state()):
            raise UnsupportedError("it draws random numbers; is the module in training mode?")
    pairs = zip(given, before, strict=True)
    if any(now._version != version or not torch.allclose(now, old, 0, 0, True) for now, (version, old) in pairs):
        raise UnsupportedError("it writes into its inputs or buffers; is the module in training mode?")
    if not results or not all(isinstance(result, torch.Tensor) for result in results):
        raise UnsupportedError("it returns something other than tensors")
    stores = [tensor.untyped_storage().data_ptr() for tensor in (*given, *results) if tensor.numel()]
    if len(set(stores)) < len(stores):
        raise UnsupportedError("one of its results is a view of an input or of another result")
