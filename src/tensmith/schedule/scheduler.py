"""Turns a graph into an ordered list of kernels over buffers."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import cast

from tensmith.graph import sizes
from tensmith.graph.nodes import PROCEDURE, Graph, Node, Value, ancestors, origins_of
from tensmith.ops.build import flops_of, index_map
from tensmith.ops.registry import Kind, Update, kind_of
from tensmith.ops.tensor import Tensor
from tensmith.schedule.caches import Extension, extensions_in, noting
from tensmith.schedule.fusion import fusion_groups
from tensmith.schedule.layout import choose_orders
from tensmith.schedule.lowering import is_tuned, lower
from tensmith.schedule.storage import Buffer, Order, View, allocate, constant_tensor, plain_weight, whole
from tensmith.schedule.work import (
    Binding,
    Held,
    HostWork,
    InPlace,
    Kernel,
    Loops,
    Opaque,
    Procedure,
    Schedule,
    Tuned,
    computed,
    filling,
    updating,
)


def schedule(graph: Graph, in_place: bool = False) -> Schedule:
    """With `in_place`, a caller may have the outputs that are caches made in their inputs' arrays."""
    with graph.facts.active():
        graph = lower(graph)
        return _Scheduler(graph, extensions_in(graph) if in_place else {}).run()


def result_of(node: Node, tensor: Callable[[Value], Tensor]) -> Tensor | Update:
    """A node's result as its readers see it, given the tensor of each operand."""
    out = node.outputs[0]
    if is_tuned(node):
        return Tensor(out.shape, out.dtype, lambda *i: computed(out.dtype))
    result = index_map(node, [tensor(value) if value else None for value in node.inputs])
    # Without the cache, a chain that uses each value twice would take exponential time to read.
    return replace(result, at=cache(result.at)) if isinstance(result, Tensor) else result


class _Scheduler:
    def __init__(self, graph: Graph, extensions: Mapping[Value, Extension]) -> None:
        self.graph, self.extensions, self.caches = graph, extensions, list[InPlace]()
        self.fusion, self.orders = fusion_groups(graph), choose_orders(graph)
        self.steps: list[Kernel | HostWork | Binding] = []
        self.tensors: dict[Value, Tensor] = {}
        self.views: dict[Value, View] = {}
        self.held: dict[Value, Held] = {}
        self.unbound = {name for d in graph.definitions for name in d.symbols}

    def run(self) -> Schedule:
        for present, extension in self.extensions.items():
            for value in extension.past, present:
                self.views[value] = extension.view_of(value)
                self.held[value] = self.views[value].buffer
        inputs = tuple(self.held.get(value) or self._received(value) for value in self.graph.inputs)
        waiting = deque(self.graph.definitions)
        done: set[Node | None] = {None}
        for node in (None, *self.graph.nodes):
            if node:
                self._add(node)
            done.add(node)
            while waiting and waiting[0].value.node in done:
                definition = waiting.popleft()
                self.steps.append(
                    Binding(self._exposed(definition.value), definition.symbols, definition.from_elements)
                )
                self.unbound -= set(definition.symbols)
        outputs = tuple(map(self._exposed, self.graph.outputs))
        return Schedule(inputs, tuple(self.steps), outputs, self.graph.facts, tuple(self.caches))

    def _received(self, value: Value) -> Held:
        """Notes a value that arrives whole, from Python or a procedure."""
        if value.is_native or value.is_small:
            self.views[value] = whole(Buffer(value.dtype, value.shape))
        self.held[value] = self.views[value].buffer if value in self.views else Opaque()
        return self.held[value]

    def _exposed(self, value: Value) -> Held:
        """A value as Python wants it: an array of its own, row-major."""
        if value not in self.held:
            view = self.views.get(value)
            if value.array is not None:
                self.held[value] = Opaque(value.array)
                return self.held[value]
            if view is None or view != whole(view.buffer):
                view = allocate(value.dtype, value.shape)
                self.steps.append(
                    Kernel(filling(view, self._tensor(value)), "copy", value.node.origins if value.node else (), 0)
                )
            self.held[value] = view.buffer
        return self.held[value]

    def _tensor(self, value: Value) -> Tensor:
        if value in self.views:
            return self.views[value].tensor
        if value not in self.tensors:
            self.tensors[value] = constant_tensor(value)
        return self.tensors[value]

    def _in_buffer(self, value: Value) -> Buffer:
        return cast(Buffer, self._exposed(value)) if value.array is None else plain_weight(value.array)

    def _add_procedure(self, node: Node) -> None:
        inputs = tuple(self._in_buffer(value) if value else None for value in node.inputs)
        work = Procedure.of(node, inputs, tuple(cast(Buffer, self._received(value)) for value in node.outputs))
        self.steps.append(Kernel(work, node.attrs["op"], node.origins, node.attrs["work"]))

    def _add(self, node: Node) -> None:
        if node.op == PROCEDURE:
            self._add_procedure(node)
            return
        if kind_of(node) is None:
            inputs = tuple(self._exposed(value) if value else None for value in node.inputs)
            bodies = {name: schedule(body) for name, body in node.bodies.items()}
            self.steps.append(HostWork(node, inputs, tuple(map(self._received, node.outputs)), bodies))
            return
        out = node.outputs[0]
        result = result_of(node, self._tensor)
        if isinstance(result, Tensor):
            self.tensors[out] = result
        if out in self.fusion.stored:
            self._store(node, result)

    def _destination(self, value: Value) -> tuple[View, Order | None]:
        """Memory for a value. One that goes into a Concat is written straight to its place there."""
        order = self.orders.get(value)
        readers = self.graph.consumers[value]
        joins = [reader for reader in readers if reader and reader.op == "Concat"]
        if len(joins) == 1 and None not in readers and self.orders.get(joined := joins[0].outputs[0]) == order:
            needed = {v.label for size in joined.shape for v in sizes.variables(size)}
            if not needed & self.unbound:
                return self._parts(joins[0])[joins[0].inputs.index(value)], order
        return allocate(value.dtype, value.shape, order), order

    def _parts(self, concat: Node) -> list[View]:
        joined = concat.outputs[0]
        if joined not in self.views:
            self.views[joined] = allocate(joined.dtype, joined.shape, self.orders.get(joined))
        axis = concat.attrs["axis"] % joined.rank
        return self.views[joined].split(axis, [part.shape[axis] for part in concat.operands])

    def _join(self, concat: Node, skipped: int = 0) -> None:
        for part, view in list(zip(concat.operands, self._parts(concat), strict=True))[skipped:]:
            if self.views.get(part) != view:
                work = filling(view, self._tensor(part), self.orders.get(concat.outputs[0]))
                self._emit(work, [*self._inlined(part), concat])

    def _extend(self, node: Node, result: Tensor | Update) -> None:
        view, extension = self.views[node.outputs[0]], self.extensions[node.outputs[0]]
        past, changes = self.views[extension.past], sizes.total([])
        if isinstance(result, Update):
            changes = sizes.product(result.steps)
            members = [each for value in node.operands for each in self._inlined(value)]
            for work in extension.beginning(view, result.initial), *noting(view, result):
                self._emit(work, [node])
            self._emit(updating(view, result)[1], [*members, node])
        else:
            self._emit(extension.beginning(self._parts(node)[0], past.tensor), [node])
            self._join(node, skipped=1)
        self.caches.append(InPlace(past.buffer, view.buffer, extension.axis, changes))

    def _store(self, node: Node, result: Tensor | Update) -> None:
        out = node.outputs[0]
        if out in self.extensions:
            self._extend(node, result)
            return
        if node.op == "Concat":
            self._join(node)
            return
        view, order = self._destination(out)
        members, anchor = self._inlined(out), self.fusion.anchors.get(out)
        if isinstance(result, Update):
            initial, changes = updating(view, result)
            self._emit(initial, members)
            self._emit(changes, [node])
        elif anchor and is_tuned(anchor):
            computed_order = self.orders.get(anchor.outputs[0])
            if (order or (out.rank - 1,))[-1] != (computed_order or (out.rank - 1,))[-1]:
                view = allocate(out.dtype, out.shape, computed_order)  # A tile stores along its own fastest axis.
            readers = self.graph.consumers[out]
            reader = readers[0] if len(readers) == 1 else None
            operands = tuple(self._tensor(value) if value else None for value in anchor.inputs)
            self._emit(Tuned(anchor, operands, self.tensors[out], view, reader), members)
        else:
            self._emit(filling(view, self.tensors[out], order), members)
        self.views[out] = view

    def _inlined(self, value: Value) -> list[Node]:
        """The nodes that are computed when `value` is read."""
        return list(ancestors([value], stop=self.views))

    def _emit(self, work: Loops | Tuned, members: list[Node]) -> None:
        main = next((n for n in members if is_tuned(n) or kind_of(n) is Kind.REDUCTION), members[-1])
        self.steps.append(Kernel(work, main.op, origins_of(members), sizes.total(map(flops_of, members))))
