"""The dynamic axes of an exported module: their names, and which must be equal."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import onnx
from onnx import helper

from tensmith.errors import InputError, quoted

Axes: TypeAlias = Mapping[str, Mapping[int, str]]  # For each input, the name of each dynamic axis.
DynamicAxes: TypeAlias = Mapping[str, Mapping[int, str] | Sequence[int]]
Place: TypeAlias = tuple[str, int]  # An input and one of its axes.

# By rank, for tensors of floats. Integers are likely tokens.
_USUAL_NAMES = {4: ("channels", "height", "width"), 5: ("channels", "depth", "height", "width")}


def checked_axes(given: DynamicAxes, ranks: Mapping[str, int]) -> Axes:
    """An axis that is only numbered gets a name of its own."""
    if not isinstance(given, Mapping) or not all(isinstance(chosen, Iterable) for chosen in given.values()):
        raise InputError('dynamic_axes gives axes for each input\'s name, as in {"x": {0: "batch"}} or {"x": [0]}')
    axes: dict[str, dict[int, str]] = {}
    for name, chosen in given.items():
        if name not in ranks:
            raise InputError(f"dynamic_axes names {quoted(str(name))}; the model has {', '.join(map(quoted, ranks))}")
        for axis in chosen:
            if not isinstance(axis, int) or not -ranks[name] <= axis < ranks[name]:
                raise InputError(f"{quoted(name)} has rank {ranks[name]}, so it has no axis {quoted(str(axis))}")
            label = chosen[axis] if isinstance(chosen, Mapping) else f"{name}_{axis % ranks[name]}"
            axes.setdefault(name, {})[axis % ranks[name]] = label
    return axes


def _dimensions(proto: onnx.ModelProto) -> dict[str, Any]:
    graph = proto.graph
    return {v.name: v.type.tensor_type.shape.dim for v in (*graph.value_info, *graph.output, *graph.input)}


def input_axes(proto: onnx.ModelProto) -> Axes:
    dimensions = _dimensions(proto)
    return {
        v.name: {n: d.dim_param for n, d in enumerate(dimensions[v.name]) if d.dim_param} for v in proto.graph.input
    }


def readable_axes(proto: onnx.ModelProto, examples: Mapping[str, Any]) -> Axes:
    """Axes share a name only if the model needs them to be equal."""
    names: dict[str, str] = {}
    for name, symbols in input_axes(proto).items():
        x = examples[name]
        usual = ("length",) if not x.is_floating_point() and x.ndim == 2 else _USUAL_NAMES.get(x.ndim, ())
        for axis, symbol in symbols.items():
            word = "batch" if axis == 0 else usual[axis - 1] if usual else ""
            label = word if word and word not in names.values() else f"{name}_{word or axis}"
            names.setdefault(symbol, label)
    return {name: {axis: names[symbol] for axis, symbol in own.items()} for name, own in input_axes(proto).items()}


def name_axes(proto: onnx.ModelProto, axes: Axes) -> None:
    """Puts these names in the place of the exporter's, wherever they occur."""
    graph, dimensions = proto.graph, _dimensions(proto)
    named = [(dimensions[name][axis], label) for name in axes for axis, label in axes[name].items()]
    rename_symbols(proto, {dimension.dim_param: label for dimension, label in reversed(named) if dimension.dim_param})
    for port in (*graph.input, *graph.output):
        for axis, label in axes.get(port.name, {}).items():
            port.type.tensor_type.shape.dim[axis].dim_param = label


def rename_symbols(proto: onnx.ModelProto, new: Mapping[str, str]) -> None:
    """Also inside a size such as "2*s0 + 1"."""
    graph = proto.graph
    for value in (*graph.value_info, *graph.input, *graph.output):
        for dimension in (d for d in value.type.tensor_type.shape.dim if d.dim_param):
            old = dimension.dim_param
            renamed = new.get(old) or re.sub(r"\w+", lambda word: new.get(word[0], word[0]), old)
            if renamed.isdecimal() and new.get(old):
                dimension.dim_value = int(renamed)
            else:
                dimension.dim_param = renamed


def tie(proto: onnx.ModelProto, follower: Place, leader: Place, enforced: bool) -> None:
    """Gives two axes one name. No runtime heeds names, so it is a Reshape of the input that enforces it."""
    graph, dimensions, (name, axis) = proto.graph, _dimensions(proto), follower
    rename_symbols(proto, {dimensions[name][axis].dim_param: dimensions[leader[0]][leader[1]].dim_param})
    if not enforced:
        return
    stem, parts, nodes = f"{name}.{axis}.{leader[0]}.{leader[1]}", [], []
    for own in range(len(dimensions[name])):
        owner, place = leader if own == axis else (name, own)
        parts.append(f"{stem}.size{own}")
        nodes.append(helper.make_node("Shape", [owner], parts[-1:], start=place, end=place + 1))
    nodes.append(helper.make_node("Concat", parts, [f"{stem}.shape"], axis=0))
    demand = f"axis {axis} of {name} must equal axis {leader[1]} of {leader[0]}"
    nodes.append(helper.make_node("Reshape", [name, f"{stem}.shape"], [stem], demand, allowzero=1))
    _redirect(graph, name, stem)
    for node in reversed(nodes):
        graph.node.insert(0, node)


def _redirect(graph: onnx.GraphProto, old: str, new: str) -> None:
    for node in graph.node:
        node.input[:] = [new if name == old else name for name in node.input]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _redirect(attribute.g, old, new)
