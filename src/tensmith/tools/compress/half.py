"""float16 throughout, except where its range or its 11 bits would change the answer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from tensmith.frontend.write.builder import KEPT
from tensmith.graph.dtypes import FLOAT16, FLOAT32, Array
from tensmith.graph.nodes import Graph, Node, Value, constant
from tensmith.ops.build import apply, apply_all, cast, matrix_transpose
from tensmith.tools.compress.layers import Current, Layer, id_values, only_moves, rebuilt, unchanged
from tensmith.tools.compress.network import Network
from tensmith.tools.compress.samples import Samples
from tensmith.tools.compress.schemes import Scheme

_LARGEST = float(np.finfo(FLOAT16).max)
_SMALLEST = float(np.finfo(FLOAT16).smallest_subnormal)
# Other inputs may drive a value further than the samples did.
_HEADROOM = 2
# A mask's huge constant, or a divisor's tiny one, is still there after these.
_PASS_EXTREMES = {"Where", "Add", "Sub", "Mul", "Neg", "Max", "Min", "Clip", "Sqrt", "Concat", "Gather", "Pad", "Cast"}
# Their results are no larger than their operands, or than 1.
_BOUNDED = {"Relu", "Sigmoid", "Tanh", "Erf", "Softmax", "MaxPool", "AveragePool", "ReduceMean", "Concat", "Gelu"}
# They read positions as well as data, and a position needs more bits.
_NEED_PRECISION = {"Resize", "Sin", "Cos"}


@dataclass
class Half(Scheme):
    wide: set[Node] = field(default_factory=set)

    def calibrate(self, samples: Samples, made_up: Samples = ()) -> None:
        """It fits nothing to its samples, and any inputs may show an overflow."""
        graph = self.network.graph
        exact, large = id_values(graph), _too_large(self.network, samples or made_up)
        extreme: set[Value] = set()
        for node in graph.nodes:
            y = node.outputs[0]
            if y in exact or node.op in (KEPT, "Cast", *_NEED_PRECISION):
                self.wide.add(node)
            why = None
            if any(value in extreme or _is_extreme(value) for value in node.operands):
                why = "it reads a constant outside the range of float16, or what was made from one"
                extreme.update([y] if only_moves(node) or node.op in _PASS_EXTREMES else [])
            elif any(value in large for value in (*node.operands, *node.outputs)):
                why = "its values would overflow float16"
                large.update([y] if only_moves(node) or node.op in _BOUNDED - {"Sigmoid", "Tanh", "Softmax"} else [])
            if why:
                self.wide.add(node)
                self.kept.setdefault(next(iter(node.origins), node.op), why)
        for layer in self.network.layers:
            if layer.node in self.wide:
                self.left[layer] = self.kept.get(next(iter(layer.node.origins), ""), "it needs float32")
        for node in graph.nodes:  # The angle of a sine is as sensitive as the sine.
            if node.op in ("Sin", "Cos"):
                self.wide.update(_arithmetic_behind(node.operands[0]))

    def round_weights(self, samples: Samples, layers: Sequence[Layer] | None = None, apart: bool = False) -> None:
        """A Cast does that."""

    def precision(self, layer: Layer) -> str:
        return "float16"

    def graph(self, layers: Sequence[Layer]) -> Graph:
        """Every value keeps its type, through a Cast. The next node looks through that, so few are ever written."""
        floating = (layer for layer in self.network.layers if layer not in layers)
        wide = self.wide | {node for layer in floating for node in (layer.node, layer.last)}
        halved = cache(_halved)

        def change(node: Node, current: Current) -> Sequence[Value]:
            if node in wide or not any(value.type.dtype == FLOAT32 for value in node.operands):
                return unchanged(node, current)
            operands = [value and halved(current(value)) for value in node.inputs]
            results = apply_all(node.op, *operands, **node.attrs)
            return [cast(new, old.dtype) for new, old in zip(results, node.outputs, strict=True)]

        return rebuilt(self.network.graph, change)

    def alone(self, layer: Layer, x: Value) -> Value:
        if layer.is_product:
            x = apply("Cast", apply("Cast", x, to=FLOAT16, stated=True), to=FLOAT32, stated=True)
        return layer.in_float(x, layer.weight.astype(FLOAT16), layer.bias)


def _arithmetic_behind(value: Value) -> Iterable[Node]:
    node = value.node
    if node and (only_moves(node) or node.op in ("Mul", "Div", "Concat", "MatMul")):
        yield node
        if node.op != "MatMul" or node.operands[0].shape[-1] == 1:
            for operand in dict.fromkeys(node.operands):
                yield from _arithmetic_behind(operand)


def _peak(array: Array) -> float:
    peak = float(np.abs(array).max(initial=0))
    return peak if np.isfinite(peak) else float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _is_extreme(value: Value) -> bool:
    if value.array is None or value.dtype != FLOAT32:
        return False
    peak = _peak(value.array)
    return peak > _LARGEST or 0 < peak < 16 * _SMALLEST  # Below that, fewer than four bits are left.


def _too_large(network: Network, samples: Samples) -> set[Value]:
    graph = network.graph
    computed = (v for node in graph.nodes if not only_moves(node) and node.op not in _BOUNDED for v in node.outputs)
    watched = {value: value for value in (*graph.inputs, *computed) if value.is_native and value.dtype == FLOAT32}
    with graph.facts.active():
        for node in graph.nodes:
            if node.op == "FusedAttention" and node.outputs[0] in watched:  # In the file, its scores are a tensor.
                q, k = node.operands[:2]
                if q.shape[:-2] == k.shape[:-2]:
                    scores = apply("MatMul", apply("Mul", q, node.attrs["scale"]), matrix_transpose(k))
                    watched[scores] = node.outputs[0]
    large = set()
    for seen in network.activations(watched, samples):
        large |= {watched[value] for value, x in seen.items() if _peak(x) * _HEADROOM > _LARGEST}
    return large


def _halved(value: Value) -> Value:
    if value.type.dtype != FLOAT32:
        return value
    if value.array is not None:
        return constant(value.array.astype(FLOAT16), name=value.name)
    if value.node and value.op == "Cast" and value.node.operands[0].type.dtype == FLOAT16:
        return value.node.operands[0]
    return cast(value, FLOAT16)
