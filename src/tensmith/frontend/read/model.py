"""Turns an ONNX model into a graph with symbolic sizes."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from onnx import TypeProto, ValueInfoProto

from tensmith.errors import ModelError
from tensmith.frontend.onnx_types import dtype_of, from_onnx
from tensmith.frontend.read.context import ImportContext, initializers
from tensmith.frontend.read.scope import Scope
from tensmith.frontend.read.validation import validated
from tensmith.frontend.source import Source
from tensmith.graph import sizes
from tensmith.graph.facts import Check, Facts
from tensmith.graph.nodes import Definition, Graph, Value
from tensmith.graph.sizes import Atom, Size
from tensmith.runtime.program import Port, axis_symbol

# How many guesses at a branch are reversed before an error is put down to the model.
_RETRIES = 8


def port_of(info: ValueInfoProto) -> Port:
    if not info.type.HasField("tensor_type"):
        return Port(info.name, None, None)
    tensor = info.type.tensor_type
    # Some exporters write a dynamic axis as -1.
    shape = tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None for d in tensor.shape.dim
    )
    return Port(
        info.name, dtype_of(tensor.elem_type) if tensor.elem_type else None, shape if tensor.HasField("shape") else None
    )


def ports(source: Source, supplied: Collection[str] = ()) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    """The inputs and outputs. An input with a default is left out unless it is `supplied`."""
    graph = source.outline.proto.graph
    folded = {t.name for t in (*graph.initializer, *(s.values for s in graph.sparse_initializer))} - set(supplied)
    return tuple(port_of(i) for i in graph.input if i.name not in folded), tuple(map(port_of, graph.output))


def import_graph(
    source: Source, supplied: Collection[str] = (), example: Mapping[str, int] | None = None, general: bool = False
) -> Graph:
    """Reads the model, and reads it again for as long as that shows more of its input sizes to be equal.

    `example` and `general` say which assumptions may be made: see `Facts`.
    """
    source = validated(source)
    inputs, _ = ports(source, supplied)
    declared = {info.name: info.type for info in source.proto.graph.input}
    if len(declared) < len(source.proto.graph.input):
        raise ModelError("two of the model's inputs have one name")
    arrays = initializers(source, source.proto.graph)
    names = {
        p.name: [None if isinstance(d, int) else axis_symbol(p.name, a) for a, d in enumerate(p.shape or ())]
        for p in inputs
        if p.dtype is not None
    }
    free = [atom for axes in names.values() for name in axes if name and (atom := sizes.as_atom(sizes.symbol(name)))]
    solved: dict[Atom, Size] = {}
    checks: dict[Size, Check] = {}
    contrary: list[Size] = []
    errors: list[ModelError] = []
    while True:
        values = {port.name: _input_value(port.name, declared[port.name], solved) for port in inputs}
        scope = Scope(ImportContext(source, free, contrary), Facts(example or {}, general, checks=dict(checks)))
        scope.definitions += [Definition(values[name], tuple(axes)) for name, axes in names.items() if any(axes)]
        try:
            graph = scope.read(source.proto.graph, values, arrays)
        except ModelError as error:
            # The fault may lie in a guess at a branch, and not in the model.
            errors.append(error)
            untried = [guess for guess in scope.reading.guesses if guess not in contrary]
            if not untried or len(errors) > _RETRIES:
                raise errors[0] from errors[0].__cause__
            contrary.append(untried[-1])
            continue
        used = _solve(graph.facts.checks, free, solved)
        if used is None:
            return graph
        # The checks that justify the substitution, and those that come before them, must still be made.
        earlier = list(graph.facts.checks.items())[: used + 1]
        checks = {c: check for c, check in earlier if sizes.variables(c) <= set(free)}


def _input_value(name: str, declared: TypeProto, solved: Mapping[Atom, Size]) -> Value:
    kind = from_onnx(declared, lambda axis, _: sizes.substitute(sizes.symbol(axis_symbol(name, axis)), solved))
    return Value(kind, name=name)


def _solve(checks: Mapping[Size, Check], free: list[Atom], solved: dict[Atom, Size]) -> int | None:
    """Adds to `solved` each input size that an equality gives in terms of others. Returns the last check used."""
    last = None
    for place, condition in enumerate(checks):
        atom = sizes.as_atom(condition)
        if not atom or atom.op != "zero" or not atom.variables <= set(free):
            continue
        gap = sizes.substitute(atom.args[0], solved)
        for unknown in reversed(free):
            step = sizes.coefficient(gap, unknown)
            if step not in (1, -1):
                continue
            answer = sizes.of_atom(unknown) - gap * step
            if sizes.never_negative(answer) and not sizes.complexity(answer):
                solved.update(
                    {a: sizes.substitute(s, {unknown: answer}) for a, s in solved.items()} | {unknown: answer}
                )
                last = place
                break
    return last
