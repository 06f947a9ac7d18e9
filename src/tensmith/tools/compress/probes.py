"""Runs pieces of a graph to see the values inside it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import onnx

from tensmith.compiler.entry import compile_model
from tensmith.frontend.source import Source
from tensmith.frontend.structure import names_read
from tensmith.graph.nodes import Graph, Node, Value, ancestors
from tensmith.options import Options
from tensmith.runtime.model import Model
from tensmith.tools.compress.layers import unchanged
from tensmith.tools.compress.parts import Part, attribute_of, owned_by, scanned_axes
from tensmith.tools.compress.samples import MOST_BATCHES, Samples, Spool
from tensmith.tools.measure.feeds import Feeds, Shapes, shapes_of

# Of a loop's steps, those are kept as samples whose number has at most this many bits set: all of the first, few later.
_BITS_OF_A_KEPT_STEP = 2


def compiled(model: onnx.ModelProto | Source, shapes: Shapes, device: str = "cpu") -> Model:
    """Past the cache on disk: these models are used once."""
    return compile_model(model, Options.of(device, shapes=shapes), cached=False)


class Probe:
    """Computes `wanted` from the inputs of a part's graph and the `known` values. It `reads` only some of those."""

    def __init__(self, part: Part, graph: Graph, wanted: Sequence[Value], known: Collection[Value] = ()) -> None:
        given = {value: Value(value.type, name=f"tensmith.known.{n}") for n, value in enumerate(known)}
        new, graph = dict(given), replace(graph, outputs=tuple(wanted))
        with graph.facts.active():
            for node in ancestors(graph.roots, stop=given):
                for old, made in zip(node.outputs, unchanged(node, lambda v: new.get(v, v)), strict=True):
                    new.setdefault(old, made)
        names = tuple(f"tensmith.probe.{n}" for n in range(len(wanted)))
        piece = replace(graph, inputs=(*graph.inputs, *given.values()), output_names=names)
        self._proto: onnx.ModelProto | None = part.export(piece.with_roots([new.get(v, v) for v in graph.roots]))
        read = {name for node in self._proto.graph.node for name in names_read(node)}
        ports = [port for port in self._proto.graph.input if port.name in read]
        self._proto.graph.ClearField("input")
        self._proto.graph.input.extend(ports)
        self.reads = {v: name for v in (*graph.inputs, *given) if (name := given.get(v, v).name) in read}
        self.wanted = wanted
        self._model: Model | None = None

    def __call__(self, value_of: Callable[[Value], Any]) -> dict[Value, Any]:
        feeds = {name: value_of(value) for value, name in self.reads.items()}
        if self._proto:
            self._model, self._proto = compiled(self._proto, shapes_of(feeds)), None
        assert self._model
        return dict(zip(self.wanted, self._model.run(feeds).values(), strict=True))

    def on(self, feeds: Feeds) -> dict[Value, Any]:
        return self(lambda value: feeds[value.name])


def samples_of(graphs: Mapping[Part, Graph], samples: Samples) -> dict[Part, Samples]:
    """What each part is given as the model runs on the samples. A branch that is never taken gets nothing."""
    parts, found = list(graphs), dict[Part, Samples]()
    for part, graph in graphs.items():
        own = found.setdefault(part, samples if part.owner is None else ())
        if own and (owners := [node for node in graph.nodes if owned_by(node, parts)]):
            probe = Probe(part, graph, [*{v: None for node in owners for v in node.operands if v.array is None}])
            bodies = {body: _Body(body, graphs[body]) for node in owners for body in owned_by(node, parts)}
            for seen in map(probe.on, own) if probe.wanted else [{}]:
                for node in owners:
                    inputs = [v and seen.get(v, v.array) for v in node.inputs]
                    _follow(node, inputs, {body.branch: bodies[body] for body in owned_by(node, parts)})
            found |= {part: body.samples for part, body in bodies.items()}
    return found


class _Body:
    def __init__(self, part: Part, graph: Graph) -> None:
        self._part, self._graph, self.samples = part, graph, Spool()
        self._probe: Probe | None = None

    def note(self, arguments: Sequence[Any], outer: Feeds, step: int = 0) -> Feeds:
        names = [value.name for value in self._graph.inputs]
        feeds = {name: outer[name] for name in names[len(arguments) :]} | dict(zip(names, arguments, strict=False))
        if step.bit_count() <= _BITS_OF_A_KEPT_STEP and len(self.samples) < MOST_BATCHES:
            self.samples.append(feeds)
        return feeds

    def run(self, arguments: Sequence[Any], outer: Feeds, step: int) -> list[Any]:
        self._probe = self._probe or Probe(self._part, self._graph, self._graph.outputs)
        found = self._probe.on(self.note(arguments, outer, step))
        return [found[value] for value in self._graph.outputs]

    def counters(self, step: int) -> list[Any]:
        return [np.full(v.shape, n, v.dtype) for v, n in zip(self._graph.inputs, (step, True), strict=False)]


def _follow(node: Node, inputs: Sequence[Any], bodies: Mapping[str, _Body]) -> None:
    """Takes the way that an If, a Loop or a Scan takes."""
    owner = node.attrs["node"]
    given, outer = (
        list(inputs[: len(owner.input)]),
        dict(zip(node.attrs["captured"], inputs[len(owner.input) :], strict=True)),
    )
    if owner.op_type == "If":
        if body := bodies.get("then_branch" if given[0].item() else "else_branch"):
            body.note((), outer)
    elif owner.op_type == "Loop":
        (most, goes_on, *state), body = given, bodies["body"]
        for step in count() if most is None else range(most.item()):
            if given[1] is not None and not goes_on.item():
                break
            goes_on, *state = body.run([*body.counters(step), *state], outer, step)[: 1 + len(state)]
    else:
        axes = scanned_axes(owner)
        ways = attribute_of(owner, "scan_input_directions", [0] * len(axes))
        tapes = [np.moveaxis(given[n], axes[n], 0)[:: -1 if back else 1] for n, back in zip(axes, ways, strict=True)]
        state = given[: -len(axes)]
        for step, items in enumerate(zip(*tapes, strict=True)):
            state = bodies["body"].run([*state, *map(np.asarray, items)], outer, step)[: len(state)]
