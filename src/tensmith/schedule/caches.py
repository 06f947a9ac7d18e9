"""Outputs that only add to an input, or change a part of it, as a decoder's cache does. The two may be one array.

One program serves both ways. While the symbol `ROOM` is 0, each has an array of its own. Otherwise they share one,
whose growing axis has room for that many positions, and what the input already holds is not copied.
"""

from collections import Counter
from dataclasses import dataclass, replace

from tensmith.graph import expr, sizes
from tensmith.graph.dtypes import INT64
from tensmith.graph.nodes import Graph, Value
from tensmith.graph.sizes import Shape
from tensmith.ops.registry import Update, kind_of
from tensmith.ops.tensor import Tensor, loop_variables, replaced
from tensmith.runtime.program import ALIGNMENT, ROOM, UNDO
from tensmith.schedule.storage import Buffer, View, whole
from tensmith.schedule.work import Loops, filling

_SCATTERS = ("TensorScatter", "ScatterND", "ScatterElements")
_room, _undo = sizes.symbol(ROOM), sizes.symbol(UNDO)


def with_room(shape: Shape, axis: int | None) -> Shape:
    return shape if axis is None else replaced(shape, axis, sizes.maximum(shape[axis], _room))


@dataclass(frozen=True)
class Extension:
    past: Value
    axis: int | None  # Along which it grows.

    def view_of(self, value: Value) -> View:
        """For the input or the output."""
        shape, roomy = value.shape, with_room(value.shape, self.axis)
        return replace(whole(Buffer(value.dtype, roomy)), buffer=Buffer(value.dtype, shape), shape=shape)

    def beginning(self, view: View, tensor: Tensor) -> Loops:
        """Fills a view that starts with the input, but leaves out what is there already."""
        axis, in_place = self.axis or 0, sizes.less(0, _room)
        first, extent = sizes.select(in_place, self.past.shape[axis], 0), view.shape[axis]
        rest = view.narrowed(axis, first, sizes.select(in_place, extent - self.past.shape[axis], extent))
        if extent == self.past.shape[axis]:
            return filling(replace(rest, start=view.start), tensor)
        return filling(rest, Tensor(rest.shape, tensor.dtype, lambda *i: tensor[replaced(i, axis, i[axis] + first)]))


def _extension(present: Value, graph: Graph) -> Extension | None:
    if (node := present.node) is None or node.op not in ("Concat", *_SCATTERS) or not present.rank:
        return None
    past, axis = node.operands[0], None
    if node.op == "Concat":
        axis = node.attrs["axis"] % present.rank
        return (
            Extension(past, axis) if isinstance(past.shape[axis], sizes.Sym) and past not in node.operands[1:] else None
        )
    # A run may be given up halfway and made again by another program, which would then add or multiply twice.
    if node.attrs.get("reduction") in ("add", "mul"):
        return None
    # A scatter overwrites, so nothing else may read the input.
    chain = [past]
    if past.node and past.op == "KeepRows":
        chain, axis = [past, past.node.operands[0]], past.node.attrs["axis"]
    return Extension(chain[-1], axis) if all(sum(map(bool, graph.consumers[v])) == 1 for v in chain) else None


def extensions_in(graph: Graph) -> dict[Value, Extension]:
    """By the output. Only kernels may touch the two, since Python would not know their strides."""
    read_by_python = {v for node in graph.nodes if kind_of(node) is None for v in node.operands}
    read_by_python |= {d.value for d in graph.definitions if d.from_elements}
    found = {v: extension for v in graph.outputs if v.is_native and (extension := _extension(v, graph))}
    uses = Counter([*graph.outputs, *(extension.past for extension in found.values())])
    return {
        present: each
        for present, each in found.items()
        if each.past in graph.inputs
        and uses[present] == uses[each.past] == 1
        and not {present, each.past} & read_by_python
    }


def noting(view: View, update: Update) -> list[Loops]:
    """While `UNDO` is 1, notes what an update will overwrite. The place of each element is noted only after its value.

    The notes follow the array in memory: all the places, and then all the values.
    """
    steps = update.steps or (1,)
    position, count = loop_variables((steps[0] * _undo, *steps[1:])), sizes.product(steps)
    dtype, nth = view.buffer.dtype, sizes.flatten(position, steps)
    start = sizes.round_up(view.strides[0] * view.shape[0] * dtype.itemsize, ALIGNMENT)
    places = Buffer(INT64, (count,), inside=(view.buffer, start))
    values = Buffer(dtype, (count,), inside=(view.buffer, start + count * INT64.itemsize))
    target = update.write(view.tensor, *position[: len(update.steps)])[0]
    noted = (values, view.tensor[target]), (places, expr.of_size(view.offset(target)))
    return [Loops(position, (whole(buffer).store((nth,), value),)) for buffer, value in noted]
