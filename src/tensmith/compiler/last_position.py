"""Keeps only the last position of some outputs. The rules for slices then carry that back through the model."""

from collections.abc import Collection
from dataclasses import replace

from tensmith.errors import InputError, quoted
from tensmith.graph import sizes
from tensmith.graph.nodes import Graph, Value
from tensmith.ops.build import narrow, standing_for
from tensmith.runtime.feeds import check_names
from tensmith.runtime.program import Port


def _last(name: str, value: Value) -> Value:
    if not value.is_native or value.rank < 3:
        raise InputError(f"output {quoted(name)} is not of shape (batch, positions, ...), so it has no last position")
    count = sizes.minimum(value.shape[1], 1)
    with standing_for(value.node.origins if value.node else ()):
        return narrow(value, 1, value.shape[1] - count, count)


def at_last_position(graph: Graph, names: Collection[str]) -> Graph:
    if not names:
        return graph
    check_names(names, [Port(name, None, None) for name in graph.output_names], "output")
    with graph.facts.active():
        named = zip(graph.output_names, graph.outputs, strict=True)
        return replace(graph, outputs=tuple(_last(name, value) if name in names else value for name, value in named))


def last_port(port: Port) -> Port:
    return replace(port, shape=port.shape and (port.shape[0], 1, *port.shape[2:]))
