"""Reshapes and slices. Constants say what they can; shape arithmetic is the last resort."""

from collections.abc import Iterator
from itertools import accumulate, product

from tensmith.frontend.read.operators.slices import cut
from tensmith.frontend.write.builder import Writer, Written
from tensmith.frontend.write.operators.table import changed_attributes, writes
from tensmith.frontend.write.size_tensors import UnwritableError
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32, INT64
from tensmith.graph.nodes import Graph, Node, Value
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.build import apply, cast, reshape, transpose

_END, _BEFORE_START = 2**63 - 1, -(2**63)
# Any end within a step of the last element selects the same ones. Only this many are tried, since steps may be huge.
_ENDS_TRIED = 16


@writes("Reshape")
def write_reshape(writer: Writer, node: Node) -> Written:
    x, shape = node.operands[0], node.outputs[0].shape
    while inner := writer.only_use(x, "Reshape"):
        x = inner.operands[0]
    if x.shape == shape:
        return x
    copied = tuple(
        0 if (n,) == x.shape[axis : axis + 1] and not isinstance(n, int) else n for axis, n in enumerate(shape)
    )
    if 0 not in shape and all(isinstance(n, int) for n in copied):
        return writer.emit("Reshape", x, shape=copied)
    for op, shorter, longer in (("Unsqueeze", x.shape, shape), ("Squeeze", shape, x.shape)):
        if axes := _extra_ones(shorter, longer):
            return writer.emit(op, x, axes=axes)
    # A -1 cannot be worked out beside a size of 0.
    unsure = [axis for axis, n in enumerate(shape) if sizes.bounds(n)[0] <= 0]
    if len(unsure) == 1 and all(isinstance(n, int) for axis, n in enumerate(shape) if axis != unsure[0]):
        return writer.emit("Reshape", x, shape=tuple(-1 if axis in unsure else n for axis, n in enumerate(shape)))
    for axis in range(x.rank + 1):
        if shape == (sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])):
            return writer.emit("Flatten", x, axis=axis)
    writer.sizes.learn(x)
    if all(_zero_is_copied(shape[axis], x.shape[axis : axis + 1]) for axis in unsure):
        return writer.emit("Reshape", x, shape=copied)
    if writer.opset >= 14:
        return writer.emit("Reshape", x, shape=shape, allowzero=1)
    return _reshape_without_zeros(writer, x, shape, unsure)


def _extra_ones(shorter: Shape, longer: Shape) -> tuple[int, ...]:
    """The axes of size 1 that are all that `longer` adds."""
    extra: list[int] = []
    for axis, size in enumerate(longer):
        if shorter[axis - len(extra) :][:1] != (size,):
            extra.append(axis)
    fits = len(longer) - len(extra) == len(shorter) and all(longer[axis] == 1 for axis in extra)
    return tuple(extra) if fits else ()


def _zero_is_copied(size: Size, old: Shape) -> bool:
    """Whether, if `size` turns out to be 0, Reshape is right to read that as "the old size"."""
    if not old or isinstance(size, int):
        return old == (size,)
    atom = sizes.as_atom(size)
    if atom and atom.op == "select" and atom.args[:2] == (sizes.equal(atom.args[2], 0), old[0]):
        return True
    return old[0] % size == 0


def _reshape_without_zeros(writer: Writer, x: Value, shape: Shape, unsure: list[int]) -> str:
    """No 0 can be written. So the first is a -1, and any other a 1 that is then broadcast to 0."""
    stated: list[Size] = list(shape)
    for place, axis in enumerate(unsure):
        earlier = sizes.any_of(*(sizes.equal(shape[a], 0) for a in unsure[:place]))
        stated[axis] = sizes.select(sizes.equal(shape[axis], 0), 2 * earlier - 1, shape[axis])
    y = writer.emit("Reshape", x, shape=tuple(stated))
    return y if len(unsure) == 1 else writer.emit("Expand", y, shape=shape)


@writes("Transpose")
def write_transpose(writer: Writer, node: Node) -> Written | None:
    if inner := writer.only_use(node.operands[0], "Transpose"):
        return transpose(inner.operands[0], *(inner.attrs["perm"][axis] for axis in node.attrs["perm"]))
    return None


def _partition(graph: Graph, x: Value, axis: int) -> dict[Node, None]:
    """The Slices along an axis, in order, if they take each element once."""
    readers = dict.fromkeys(n for n in graph.consumers.get(x, ()) if n and n.op == "Slice")
    parts = [n for n in readers if n.attrs["axes"] == (axis,) and n.attrs["steps"] == (1,)]
    if not all(isinstance(s, int) for n in parts for s in (*n.attrs["starts"], *n.attrs["counts"])):
        return {}
    parts.sort(key=lambda n: n.attrs["starts"])
    edges = list(accumulate((n.attrs["counts"][0] for n in parts), initial=0))
    return dict.fromkeys(parts) if [*(n.attrs["starts"][0] for n in parts), x.shape[axis]] == edges else {}


@writes("Slice")
def write_split(writer: Writer, node: Node) -> Written | None:
    """Slices that share out one axis between them are one Split."""
    if node.attrs["steps"] != (1,):
        return None
    x, axis = node.operands[0], node.attrs["axes"][0]
    if (x, axis) not in writer.splits:
        writer.splits[x, axis] = _partition(writer.graph, x, axis)
    if node not in (parts := writer.splits[x, axis]):
        return None
    counts = tuple(n.attrs["counts"][0] for n in parts)
    names = writer.emit_all("Split", [x], {"axis": axis, "split": counts}, len(parts))
    writer.names.update((part.outputs[0], name) for part, name in zip(parts, names, strict=True))
    return node.outputs


@writes("Slice")
def write_slice(writer: Writer, node: Node) -> Written:
    x, attrs = node.operands[0], node.attrs
    writer.sizes.learn(x)
    cuts = zip(attrs["axes"], attrs["starts"], attrs["counts"], attrs["steps"], strict=True)
    starts, ends = zip(*(_bounds(x.shape[axis], *rest) for axis, *rest in cuts), strict=True)
    steps = None if all(step == 1 for step in attrs["steps"]) else attrs["steps"]
    return writer.emit("Slice", x, starts=starts, ends=ends, axes=attrs["axes"], steps=steps)


def _bounds(extent: Size, first: Size, count: Size, step: Size) -> tuple[Size, Size]:
    """The start and end that select `count` elements from `first`."""
    if count == 0:
        return 0, 0
    end = first + count * step
    if isinstance(step, int) and not (isinstance(end, int) and isinstance(first, int)):
        ends = [
            bound
            for near in range(min(abs(step), _ENDS_TRIED))
            for bound in _spellings(end - (near if step > 0 else -near), extent)
        ]
        for bounds in product(_spellings(first, extent), [_END if step > 0 else _BEFORE_START, *ends]):
            if cut(extent, *bounds, step) == (first, count):
                return bounds
    if sizes.never_negative(step):
        return (first - extent, end - extent or _END) if _from_end(first, end, extent) else (first, end)
    # A negative end counts from the back. One before the first element has to be further back than that.
    return first, sizes.select(sizes.less(end, 0), -extent - 1, end)


def _from_end(first: Size, end: Size, extent: Size) -> bool:
    return not isinstance(first, int) and isinstance(first - extent, int) and isinstance(end - extent, int)


def _spellings(position: Size, extent: Size) -> Iterator[Size]:
    """What a bound may have been before it was brought into range: a number from either end, or an unclamped size."""
    large = 720720**2  # Beyond any constant, and a multiple of the usual steps.
    for candidate in (position, position - extent):
        number = sizes.evaluate(candidate, lambda name: large)
        if abs(number) < large**0.5:
            yield number
    atom = sizes.as_atom(position)
    if atom and atom.op == "min" and extent in atom.args:
        yield sizes.total(atom.args) - extent


@writes("Expand")
def write_expand(writer: Writer, node: Node) -> Written:
    x, shape = node.operands[0], node.attrs["shape"]
    if x.array is not None and x.array.size == 1 and writer.has("ConstantOfShape"):
        return writer.emit("ConstantOfShape", input=node.outputs[0].shape, value=x.array.reshape(1))
    own = ((1,) * len(shape) + x.shape)[x.rank :]
    return writer.emit("Expand", x, shape=tuple(1 if n == old else n for n, old in zip(shape, own, strict=True)))


@writes("OneHot")
def write_one_hot(writer: Writer, node: Node) -> Written:
    indices, values = node.operands
    if writer.opset < 11 or values.dtype not in (FLOAT32, INT64):
        raise UnwritableError("OneHot is kept as it came where it lacks negative indices, or runtimes lack its types")
    depth = writer.sizes.scalar(node.attrs["depth"])
    return writer.emit("OneHot", cast(indices, INT64), depth, values, axis=node.attrs["axis"])


@writes("Resize")
def write_resize(writer: Writer, node: Node) -> Written:
    x, region, scales = (*node.inputs, None, None)[:3]
    attrs = dict(node.attrs)
    if writer.opset >= 11:
        writer.sizes.learn(node.operands[0])
        attrs = changed_attributes(writer, node) | ({"sizes": None} if scales else {})
        return writer.emit("Resize", x, region, scales, **attrs)
    plain = attrs["coordinate_transformation_mode"] == "asymmetric" and attrs["nearest_mode"] in ("floor", "by_scale")
    if not (plain and scales and scales.array is not None):
        raise UnwritableError("before opset 11, Resize has one way to place its samples")
    op = "Resize" if writer.has("Resize") else "Upsample"
    return writer.emit(op, x, scales=tuple(scales.array.tolist()), mode=attrs["mode"])


@writes("Repeat")
def write_repeat(writer: Writer, node: Node) -> Written:
    x, repeats = node.operands[0], node.attrs["repeats"]
    if x.dtype != FLOAT32 or writer.opset < 11:
        spaced, full = ([n for pair in zip(x.shape, r, strict=True) for n in pair] for r in ([1] * x.rank, repeats))
        return reshape(apply("Expand", reshape(x, *spaced), shape=tuple(full)), *node.outputs[0].shape)
    return writer.emit("Resize", x, scales=repeats, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


@writes("GatherElements")
def gather_elements(writer: Writer, node: Node) -> Written | None:
    is_gather = node.outputs[0].rank == 1 and not writer.has(node.op)
    return [apply("Gather", *node.operands)] if is_gather else None
