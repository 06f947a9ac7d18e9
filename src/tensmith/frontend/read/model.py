"""Turns an ONNX model into a graph with symbolic sizes."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from onnx import ValueInfoProto

from tensmith.errors import ModelError
from tensmith.frontend.onnx_types import UNKNOWN, from_onnx, port_of
from tensmith.frontend.read import contributed, ml, operators  # noqa: F401  (they fill the tables of readers)
from tensmith.frontend.read.context import ImportContext, Restart, initializers
from tensmith.frontend.read.scope import Scope
from tensmith.frontend.read.validation import validated
from tensmith.frontend.source import Source
from tensmith.graph import sizes
from tensmith.graph.facts import Facts
from tensmith.graph.nodes import Definition, Graph, Value
from tensmith.graph.sizes import Size
from tensmith.runtime.program import Port, axis_symbol

# How many guesses at a branch are reversed before an error is put down to the model.
_RETRIES = 8


def ports(source: Source, supplied: Collection[str] = ()) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    """The inputs and outputs. An input with a default is left out unless it is `supplied`."""
    graph = source.outline.proto.graph
    folded = {t.name for t in (*graph.initializer, *(s.values for s in graph.sparse_initializer))} - set(supplied)
    return tuple(port_of(i) for i in graph.input if i.name not in folded), tuple(map(port_of, graph.output))


def input_values(
    declared: Iterable[ValueInfoProto], solved: Mapping[str, Size]
) -> tuple[dict[str, Value], list[Definition]]:
    """The inputs by name, and the symbols of their dynamic axes. An axis has its own symbol unless that is `solved`."""
    values, definitions = {}, []
    for info in declared:
        kind = from_onnx(info.type, {})
        axes = kind.shape or ()
        names = tuple(axis_symbol(info.name, axis) if size == UNKNOWN else None for axis, size in enumerate(axes))
        shape = tuple(solved.get(name, sizes.symbol(name)) if name else n for name, n in zip(names, axes, strict=True))
        values[info.name] = Value(replace(kind, shape=shape) if axes else kind, name=info.name)
        if any(names):
            definitions.append(Definition(values[info.name], names))
    return values, definitions


def import_graph(
    source: Source,
    supplied: Collection[str] = (),
    example: Mapping[str, int] | None = None,
    general: bool = False,
    on_device: bool = False,
) -> Graph:
    """Reads the model, and reads it again for as long as that shows more of its input sizes to be equal.

    `example` and `general` say which assumptions may be made: see `Facts`. A device has no procedures.
    """
    source = validated(source)
    proto = source.proto.graph
    declared = {info.name: info for info in proto.input}
    if len(declared) < len(proto.input):
        raise ModelError("two of the model's inputs have one name")
    inputs = [declared[port.name] for port in ports(source, supplied)[0]]
    arrays = initializers(source, proto)
    _, definitions = input_values(inputs, {})
    symbols = (name for definition in definitions for name in definition.symbols if name)
    context = ImportContext(source, symbols, on_device)
    errors: list[ModelError] = []
    while True:
        context.begin_reading()
        scope = Scope(context, Facts(example or {}, general, checks=dict(context.checks)))
        values, scope.definitions = input_values(inputs, {atom.label: size for atom, size in context.solved.items()})
        try:
            graph = scope.read(proto, values, arrays)
            context.restart_if_solved(graph.facts)
            return graph
        except Restart:
            continue
        except ModelError as error:
            # The fault may lie in a guess at a branch, and not in the model.
            errors.append(error)
            untried = [guess for guess in context.guesses if guess not in context.contrary]
            if not untried or len(errors) > _RETRIES:
                raise errors[0] from errors[0].__cause__
            context.contrary.append(untried[-1])
