"""Fits the layers in order: each on what the changed layers before it give, against what the original's give.

Both models advance side by side, a layer at a time. What they will need again waits on disk, so each node runs once.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np

from tensmith.frontend.write.builder import KEPT
from tensmith.graph.dtypes import FLOATS, Array
from tensmith.graph.nodes import Graph, Node, Value, ancestors
from tensmith.tools.compress.layers import Change, Current, Layer, only_reader, rebuilt, replacing, unchanged
from tensmith.tools.compress.moments import (
    Cut,
    Moments,
    moments_of,
    positions_of,
    rows_at,
    some_places,
    watched_for,
    windows_of,
)
from tensmith.tools.compress.network import Network
from tensmith.tools.compress.parts import Part
from tensmith.tools.compress.probes import Probe
from tensmith.tools.compress.samples import Samples, Spool, load_of
from tensmith.tools.compress.statistics import Grid

# In full batches: about 110 photos or 130,000 tokens, whose activations take a few gigabytes of disk.
_MOST_LOAD = 64
# Rounding that has changed this share of an input's power has met chaos, from which nothing can be learnt.
_CHAOS = 0.5
_DRAWS = ("Random", "Bernoulli", "Multinomial", "Dropout")

_Sides = tuple[Array, Array]  # A value in the original, and in the changed model.


@dataclass
class Refit:
    """`fit` is called once for each of `fitted`, and from then on `build` must give that layer's new form.

    `build` and `others` are as in `replacing`. `cuts` is for layers that lose channels, and `grids` says how
    inputs will be rounded.
    """

    network: Network
    fitted: Sequence[Layer]
    fit: Callable[[Layer, Moments | None], None]
    built: Sequence[Layer]
    build: Callable[[Layer, Value], Value]
    others: Change = unchanged
    cuts: Mapping[Layer, Cut] = field(default_factory=dict)
    grids: Mapping[Layer, Grid] = field(default_factory=dict)
    only_rounds: bool = False

    def run(self, samples: Samples, apart: bool = False) -> None:
        """With `apart`, each is fitted in the original, and relies on no other's change.

        A weight with several layers always is, since it has no one place in the order.
        """
        network = self.network
        shared = [layer for layer in self.fitted if apart or len(network.sharers[layer]) > 1]
        for layer, moments in moments_of(network, samples, shared):
            self.fit(layer, moments.narrowed(self.cuts[layer]) if moments and layer in self.cuts else moments)
        waiting = {layer: None for layer in self.fitted if layer not in shared}
        for part, own in network.fed(samples).items() if samples and waiting else ():
            if own:
                _Walk(self, part, own, waiting).run()
        for layer in waiting:
            self.fit(layer, None)


class _Walk:
    def __init__(self, refit: Refit, part: Part, samples: Samples, waiting: dict[Layer, None]) -> None:
        self._refit, self._part, self._graph = refit, part, refit.network.graphs[part]
        self._samples, self._waiting = samples, waiting
        self._count = 1 + int(np.searchsorted(np.cumsum([*map(load_of, samples)][:-1]), _MOST_LOAD))
        self._new: dict[Value, Value] = {}
        self._known: dict[Value, Spool] = {}
        self._done: set[Node] = set()  # Those that have been run.

    def _current(self, value: Value) -> Value:
        return self._new.get(value, value)

    def run(self) -> None:
        def build(layer: Layer, x: Value) -> Value:
            if layer in self._waiting:
                self._fit([other for other in self._waiting if other.input is layer.input])
            return self._refit.build(layer, x)

        change = replacing(self._refit.built, build, self._refit.others)

        def following(node: Node, current: Current) -> Sequence[Value]:
            # Both sides take the original's decisions and random numbers, or their rows would not correspond.
            draws = node.op == KEPT and node.attrs["node"].op_type.startswith(_DRAWS)
            pairs = zip(node.outputs, change(node, current), strict=True)
            self._new |= {old: new if old.type.dtype in FLOATS and not draws else old for old, new in pairs}
            return [self._new[value] for value in node.outputs]

        rebuilt(self._graph, following)

    def _fit(self, layers: Sequence[Layer]) -> None:
        """Layers that have one input."""
        refit, random = self._refit, np.random.default_rng(0)
        inputs = {layer: layer.input if layer in refit.grids else watched_for(layer) for layer in layers}
        terms = {a: term for a in layers if (term := _other_term(self._graph, a)) in self._new and inputs[a] is a.input}
        gathered = {layer: Moments(refit.cuts[layer].layer if layer in refit.cuts else layer) for layer in layers}
        for seen in self._advance([*inputs.values(), *filter(None, terms.values())]):
            for layer, moments in gathered.items():
                with np.errstate(all="ignore"):
                    self._add(layer, moments, seen[inputs[layer]], seen.get(terms.get(layer)), random)  # type: ignore[arg-type]
        for layer in layers:
            del self._waiting[layer]
            refit.fit(layer, gathered.pop(layer).settled())

    def _add(self, layer: Layer, moments: Moments, x: _Sides, term: _Sides | None, random: np.random.Generator) -> None:
        refit, windows = self._refit, windows_of(layer, x[0])
        places, positions = some_places(layer, windows, self._count, random), positions_of(windows)
        before, rows = rows_at(layer, windows, places), rows_at(moments.layer, windows_of(moments.layer, x[1]), places)
        rows = refit.grids[layer].rounded(rows) if layer in refit.grids else rows
        kept = refit.cuts[layer].outputs if layer in refit.cuts else slice(None)
        if refit.only_rounds:
            lack, wanted = _joined((before - rows) @ layer.matrix), np.zeros(())
        else:
            wanted = _joined(before @ layer.matrix)[:, kept]
            lack, wanted = wanted - _joined(rows @ moments.layer.matrix), wanted + moments.layer.bias
        y = layer.output
        if term and term[0].size == math.prod(positions) * len(layer.bias):
            old, new = (np.moveaxis(each, layer.axis, -1).reshape(*positions, each.shape[layer.axis]) for each in term)
            old, y = old[places][:, kept], self._graph.consumers[y][0].outputs[0]  # type: ignore[union-attr]
            lack, wanted = lack + np.nan_to_num(old - new[places], posinf=0, neginf=0), wanted + old
        if refit.only_rounds and np.square(before - rows).sum() > _CHAOS * np.square(before).sum():
            lack[:] = 0
        is_rectified = not refit.only_rounds and x[0].ndim == y.rank and _is_rectified(self._graph, y)
        moments.add(rows, _by_group(lack, len(rows)), _by_group(wanted, len(rows)) if is_rectified else None)

    def _advance(self, wanted: Sequence[Value]) -> Iterator[dict[Value, _Sides]]:
        """For each sample, the values in both models."""
        graph = self._graph
        definitions = tuple(each for each in graph.definitions if not each.value.node or each.value in self._new)
        sizes = [each.value for each in definitions]
        self._done.update(ancestors([*wanted, *sizes], stop=self._known))
        made = (value for node in self._done for value in node.outputs if value in self._new)
        live = [v for v in made if any(reader and reader not in self._done for reader in graph.consumers[v])]
        needed = dict.fromkeys([*sizes, *(side for v in (*live, *wanted) for side in (v, self._current(v)))])
        fresh = {value: Spool() for value in needed if value.node and value not in self._known}
        probe = Probe(self._part, replace(graph, definitions=definitions), list(fresh), self._known) if fresh else None

        def stored(place: int, feeds: Mapping[str, Any], value: Value) -> Any:
            if value.node:
                return self._known[value][place][""]
            return feeds[value.name] if value.data is None else value.array

        for place in range(self._count):
            value_of = cache(partial(stored, place, self._samples[place]))
            found = probe(value_of) if probe else {}
            for value, array in found.items():
                fresh[value].append({"": array})
            yield {v: tuple(found[s] if s in found else value_of(s) for s in (v, self._current(v))) for v in wanted}
        self._known = {value: spool for value, spool in (self._known | fresh).items() if value in needed}


def _joined(by_group: Array) -> Array:
    """From (groups, rows, outputs of one) to (rows, outputs)."""
    groups, count, each = by_group.shape
    return by_group.swapaxes(0, 1).reshape(count, groups * each)


def _by_group(joined: Array, groups: int) -> Array:
    return joined.reshape(len(joined), groups, joined.shape[1] // groups).swapaxes(0, 1)


def _is_rectified(graph: Graph, y: Value) -> bool:
    reader = only_reader(graph, y)
    floor = reader.inputs[1] if reader and reader.op == "Clip" and len(reader.inputs) > 1 else None
    return bool(reader and reader.op == "Relu") or (floor is not None and np.array_equal(floor.array, 0))  # type: ignore[arg-type]


def _other_term(graph: Graph, layer: Layer) -> Value | None:
    """Of a residual sum. A layer can make up for that term's error too."""
    reader = only_reader(graph, layer.output)
    if not reader or not (
        reader.op == "Add" or (reader.op == KEPT and reader.attrs["node"].op_type.startswith("Skip"))
    ):
        return None
    others = [value for value in reader.operands[:2] if value is not layer.output]
    return others[0] if len(others) == 1 and others[0].type == layer.output.type else None
