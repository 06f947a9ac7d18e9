"""Drops the definitions of symbols that nothing uses: each would split the program, and keep its value alive."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tensmith.graph.facts import Facts
from tensmith.graph.nodes import Definition, Graph, Node, Value, ancestors
from tensmith.graph.sizes import Sym


def pruned(graph: Graph) -> Graph:
    inputs = set(graph.inputs)
    of_inputs = {d for d in graph.definitions if d.value in inputs and not d.from_elements}
    if of_inputs.issuperset(graph.definitions):
        return graph
    used: set[str] = set()
    seen: set[Value] = set()

    def keep(values: Iterable[Value]) -> None:
        roots = list(values)
        for node in ancestors(roots, stop=seen):
            _collect(node, used)
            seen.update(node.outputs)
        _collect(roots, used)

    keep(graph.outputs)
    _collect(graph.facts, used)
    kept: list[Definition] = []
    for definition in reversed(graph.definitions):  # What one needs was defined before it.
        if definition in of_inputs or not used.isdisjoint(definition.symbols):
            kept.append(definition)
            keep([definition.value])
    return replace(graph, definitions=tuple(reversed(kept)))


def _collect(thing: Any, used: set[str]) -> None:
    """Adds the symbols that `thing` mentions."""
    match thing:
        case Sym():
            used.update(variable.label for variable in thing.variables if variable.op == "symbol")
        case tuple() | list():
            for part in thing:
                _collect(part, used)
        case Value():
            _collect(thing.type.shape, used)
            if thing.is_symbolic and thing.data is not None:
                _collect(list(thing.data.flat), used)
        case Node():
            leaves = [value for value in thing.operands if value.node is None]  # The rest are outputs of others.
            _collect((*leaves, *thing.outputs, *thing.attrs.values()), used)
        case Facts():
            _collect([(check.condition, check.shown) for check in thing.checks.values()], used)
        case Graph():
            _collect((*thing.nodes, *thing.inputs, *thing.roots, thing.facts), used)
