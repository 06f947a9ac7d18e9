"""Turns each run of generated code between the steps of Python's into one call that works tile by tile."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tensmith.graph.nodes import Graph, Node, Value, ancestors
from tensmith.ops.registry import kind_of
from tensmith.runtime.program import TILED
from tensmith.schedule.lowering import lower
from tensmith.schedule.scheduler import schedule
from tensmith.schedule.work import HostWork, Schedule
from tensmith.tiling.compile.axes import tiled_axes
from tensmith.tiling.compile.folds import with_folds
from tensmith.tiling.compile.stages import Stager


def _runs(graph: Graph) -> Iterator[list[Node]]:
    """Each node that Python runs, alone, and before it only what it needs. The rest stays together."""
    done: set[Value] = set()

    def up_to(values: Sequence[Value]) -> Iterator[list[Node]]:
        if nodes := list(ancestors(values, stop=done)):
            done.update(value for node in nodes for value in node.outputs)
            yield nodes

    for roots in (*([definition.value] for definition in graph.definitions), graph.outputs):
        for hosted in [node for node in ancestors(roots, stop=done) if kind_of(node) is None]:
            yield from up_to(hosted.operands)
            yield from up_to(hosted.outputs)
        yield from up_to(roots)


def _copied(node: Node, new: dict[Value, Value]) -> None:
    copy = node.copy([value and new.get(value, value) for value in node.inputs])
    new.update(zip(node.outputs, copy.outputs, strict=True))


def tiled_schedule(graph: Graph, typical: Mapping[str, int]) -> tuple[Schedule, dict[str, int]]:
    """The schedule, and typical values that include its new symbols."""
    new: dict[Value, Value] = {}
    bodies: dict[int, dict[str, Schedule]] = {}
    usual = dict(typical)
    with graph.facts.active():
        graph = lower(graph)
        for nodes in _runs(graph):
            if kind_of(nodes[0]) is None:
                _copied(nodes[0], new)
                continue
            members = set(nodes)
            given = list(
                dict.fromkeys(v for n in nodes for v in n.operands if v.data is None and v.node not in members)
            )
            wanted = [n.outputs[0] for n in nodes if not members.issuperset(graph.consumers[n.outputs[0]])]
            stager = Stager(_on_its_own(nodes, given, wanted), graph.facts, typical)
            results = tuple(map(stager.add_output, stager.graph.outputs))
            attrs = {"stages": tuple(stager.stages), "results": results}
            call = Node(TILED, [new.get(v, v) for v in given], attrs, [v.type for v in wanted], nodes[-1].origins)
            new.update(zip(wanted, call.outputs, strict=True))
            bodies[id(attrs["stages"])] = stager.bodies
            usual |= {name: max(n, usual.get(name, 0)) for name, n in stager.typical.items()}
    outer = schedule(graph.with_roots([new.get(v, v) for v in graph.roots]))
    steps = tuple(
        replace(step, bodies=bodies[id(step.node.attrs["stages"])])
        if isinstance(step, HostWork) and step.node.op == TILED
        else step
        for step in outer.steps
    )
    return replace(outer, steps=steps), usual


def _on_its_own(nodes: Sequence[Node], given: Sequence[Value], wanted: Sequence[Value]) -> Graph:
    new = {value: Value(value.type, name=value.name) for value in given}
    inputs = tuple(new.values())
    for node in nodes:
        _copied(node, new)
    outputs = [new[value] for value in wanted]
    copies = list(ancestors(outputs))
    return Graph(inputs, tuple(with_folds(copies, outputs, tiled_axes(inputs, copies))))
