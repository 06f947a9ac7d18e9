"""Schedules a graph as stages: one for each stored value, whose kernels compute any box of it.

Positions keep their meaning in the whole tensor. Only the memory behind them is a window, whose corner and extents
are symbols, so edges, strides and dropout masks come out as they do untiled.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

from tensmith.backends.abi import BaseTarget
from tensmith.backends.tape import record
from tensmith.graph import sizes
from tensmith.graph.facts import Facts
from tensmith.graph.nodes import Graph, Node, Value, ancestors, origins_of
from tensmith.graph.sizes import Size
from tensmith.ops.build import flops_of
from tensmith.ops.registry import Update
from tensmith.ops.tensor import Tensor, placeholder
from tensmith.runtime.program import Stage
from tensmith.runtime.table import WORK_OF_A_BYTE
from tensmith.schedule.fusion import fusion_groups
from tensmith.schedule.layout import choose_orders
from tensmith.schedule.lowering import CONVOLUTIONS, is_tuned
from tensmith.schedule.scheduler import result_of
from tensmith.schedule.storage import View, allocate, constant_tensor
from tensmith.schedule.work import Kernel, Loops, Schedule, Tuned, filling, updating
from tensmith.tiling.compile.axes import tiled_axes
from tensmith.tiling.compile.folds import FOLD, accumulating
from tensmith.tiling.compile.regions import Box, Span, clamped, everything, reads, union, window, with_span
from tensmith.tiling.run.geometry import held_symbols, tile_symbols


def _narrowed(view: View, box: Box) -> View:
    for axis, (first, end) in enumerate(box):
        view = view.narrowed(axis, first, end - first)
    return view


class Stager:
    def __init__(self, graph: Graph, facts: Facts, typical: Mapping[str, int]) -> None:
        self.graph, self.facts, self.typical = graph, Facts(parent=facts, closed=True), dict(typical)
        self.axes, self.orders = tiled_axes(graph.inputs, graph.nodes), choose_orders(graph)
        fusion = fusion_groups(graph)
        self.anchors = fusion.anchors
        self.tuned = {value: node for value, node in fusion.anchors.items() if is_tuned(node)}
        for value, node in self.tuned.items():
            # An epilogue is cut as its product is, and a register tile stores along its own fastest axis.
            self.axes[value] = tuple(axis for axis in self.axes[value] if axis in self.axes[node.outputs[0]])
            made = self.orders.get(node.outputs[0], tuple(range(value.rank)))
            if self.orders.get(value, (value.rank - 1,))[-1] != made[-1]:
                self.orders[value] = made
        self.numbers: dict[Value, int] = {}
        self.stages: list[Stage] = []
        self.bodies: dict[str, Schedule] = {}
        self._results: set[Value] = set()
        for value in graph.inputs:
            self._describe(value, value.name, (), {}, 0)
        for value in (node.outputs[0] for node in graph.nodes if node.outputs[0] in fusion.stored):
            self._add(value)

    def add_output(self, value: Value) -> int:
        """The stage that fills the caller's array, which is row-major."""
        row_major = tuple(range(value.rank))
        if self.orders.get(value, row_major) != row_major or value in self._results or value.node is None:
            origins, axes = value.node.origins if value.node else (), self.axes.get(value, ())
            value = Node("Reshape", [value], {"shape": value.shape}, [value.type], origins).outputs[0]
            self.axes[value] = axes
            self._add(value)
        self._results.add(value)
        return self.numbers[value]

    def _span(self, names: tuple[str, str], extent: Size) -> Span:
        self.typical |= {names[0]: 0, names[1]: BaseTarget(symbols=self.typical).typical(extent)}
        return sizes.symbol(names[0]), sizes.symbol(names[0]) + sizes.symbol(names[1])

    def _view(self, value: Value, number: int) -> View:
        """The whole value, over memory that holds a box of it."""
        box = everything(value.shape)
        for place, axis in enumerate(self.axes[value]):
            box = with_span(box, axis, self._span(held_symbols(number, place), value.shape[axis]))
        held = allocate(value.dtype, tuple(end - first for first, end in box), self.orders.get(value))
        return View(held.buffer, value.shape, held.strides, -held.offset([first for first, _ in box]))

    def _add(self, value: Value) -> None:
        node, number, members = value.node, len(self.stages), list(ancestors([value], stop=self.numbers))
        assert node
        # A fold's tiles are those of its operand, since each of them adds to the same totals.
        subject = node.operands[0] if node.op == FOLD else value
        folded = tuple(a for a in self.axes.get(subject, ()) if node.op == FOLD and a in node.attrs["axes"])
        if node.op == FOLD:
            self.axes[value] = tuple(axis for axis in self.axes[value] if axis not in node.attrs["axes"])
        box = everything(subject.shape)
        for place, axis in enumerate((*self.axes[value], *folded)):
            box = with_span(box, axis, self._span(tile_symbols(number, place), subject.shape[axis]))

        needed = {subject: box}
        for member in reversed(members[:-1] if node.op == FOLD else members):
            for place, read in reads(member, needed[member.outputs[0]]).items() if member.outputs[0] in needed else ():
                if (operand := member.inputs[place]) and operand.data is None:
                    # Clamping a box that is passed on as it is would only hide from later sizes that it is the same.
                    read = read if (read, operand.shape) == (box, subject.shape) else clamped(read, operand.shape)
                    needed[operand] = union(needed[operand], read) if operand in needed else read
        sources = {v: needed[v] for v in needed if v in self.numbers}
        views = {v: self._view(v, self.numbers[v]) for v in sources}
        into = self._view(value, number)
        works = self._works(value, box, self._reader(members, views), into)

        main = self.anchors.get(value, node)
        origins = origins_of([main, *members])
        kernels = tuple(Kernel(work, main.op, origins, 0) for work in works)
        self.bodies[str(number)] = Schedule((into.buffer, *(v.buffer for v in views.values())), kernels, (), self.facts)
        traffic = 2 * sizes.product(subject.shape) * subject.dtype.itemsize
        work = sizes.total(map(flops_of, members)) + WORK_OF_A_BYTE * traffic
        self._describe(value, next(iter(origins), ""), tuple(subject.shape[axis] for axis in folded), sources, work)

    def _describe(
        self, value: Value, name: str, folded: tuple[Size, ...], sources: Mapping[Value, Box], work: Size
    ) -> None:
        edges = {self.numbers[v]: [e for axis in self.axes[v] for e in box[axis]] for v, box in sources.items()}
        tape, register = record([*value.shape, *folded, work, *(edge for each in edges.values() for edge in each)])
        shape, extents = (tuple(register[size] for size in each) for each in (value.shape, folded))
        read = tuple((number, tuple(register[edge] for edge in each)) for number, each in edges.items())
        self.numbers[value] = len(self.stages)
        self.stages.append(Stage(name, tape, value.dtype, shape, self.axes[value], extents, register[work], read))

    def _reader(self, members: Sequence[Node], views: Mapping[Value, View]) -> Callable[[Value], Tensor]:
        @cache
        def tensor(value: Value) -> Tensor:
            if value.data is not None:
                return constant_tensor(value)
            if value in views:
                return views[value].tensor
            if value.node is None or value.node not in members:  # Its reader's index map never reaches it.
                return placeholder(value)
            result = result_of(value.node, tensor)
            assert isinstance(result, Tensor)
            return result

        return tensor

    def _works(self, value: Value, box: Box, tensor: Callable[[Value], Tensor], into: View) -> Sequence[Loops | Tuned]:
        node, order = value.node, self.orders.get(value)
        assert node
        if node.op == FOLD:
            x, axes = node.operands[0], node.attrs["axes"]
            own = tuple((0, value.shape[axis]) if axis in axes else span for axis, span in enumerate(box))
            is_first = sizes.equal(sizes.total(box[axis][0] for axis in axes), 0)
            return accumulating(node, window(tensor(x), box), self.orders.get(x), _narrowed(into, own), is_first)
        out = _narrowed(into, box)
        if value in self.tuned:
            return [Tuned(*_on_windows(self.tuned[value], box, tensor), window(tensor(value), box), out)]
        if node.op == "Concat" and (axis := node.attrs["axis"] % value.rank) not in self.axes[value]:
            parts = [window(tensor(part), with_span(box, axis, (0, part.shape[axis]))) for part in node.operands]
            places = out.split(axis, [part.shape[axis] for part in node.operands])
            return [filling(place, part, order) for place, part in zip(places, parts, strict=True)]
        result = result_of(node, tensor)
        if isinstance(result, Update):
            return updating(out, result)
        return [filling(out, window(result, box), order)]


def _on_windows(node: Node, box: Box, tensor: Callable[[Value], Tensor]) -> tuple[Node, tuple[Tensor | None, ...]]:
    """A tuned kernel sees a small problem of the same kind. A convolution is padded only at the image's own edges."""
    boxes = reads(node, box)
    if node.op in CONVOLUTIONS:
        reach, pads, axes = boxes[0], list(node.attrs["pads"]), len(box) - 2
        for axis, (first, end) in enumerate(clamped(reach, node.operands[0].shape)[2:]):
            low, high = reach[2 + axis]
            if pads[axis] != 0 or pads[axes + axis] != 0:
                pads[axis], pads[axes + axis] = first - low, high - end
                boxes[0] = with_span(boxes[0], 2 + axis, (first, end))
        node = node.copy(node.inputs, pads=tuple(pads))
    return node, tuple(window(tensor(v), boxes[place]) if v else None for place, v in enumerate(node.inputs))
