"""Gathers and scatters: operators whose positions come from data, and are checked as they are used."""

from collections.abc import Callable
from itertools import accumulate

from tensmith.errors import ModelError
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import INT64, INTEGERS
from tensmith.graph.expr import Expr, call, checked_index, clamped_index, make, of_size, when, where
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.build import current_origin
from tensmith.ops.movement import piecewise
from tensmith.ops.registry import Kind, Update, operator
from tensmith.ops.tensor import NotNative, Tensor, replaced, resolve_axis


def require_indexable(extent: Size, reads: Shape) -> None:
    """Even a rejected index is replaced by one in range, so an axis that is read must have an element."""
    nothing_read = sizes.equal(sizes.product(reads), 0)
    facts.require(sizes.any_of(sizes.less(0, extent), nothing_read), "an empty axis cannot be indexed")


def checked_position(value: Expr, extent: Size, node: str) -> Size:
    """Like `checked_index`, for a length or an offset: a negative one raises too."""
    return sizes.data_index(make("checked", INT64, (value.to(INT64),), (extent, 0), node), extent)


def _require_integers(indices: Tensor) -> None:
    if indices.dtype not in INTEGERS:
        raise ModelError(f"its indices are {indices.dtype}")


@operator("CheckPositions", Kind.MAPPED)
def check_positions(positions: Tensor, *, extent: Size, blame: str = "") -> Tensor:
    """The same numbers, as int64. Each must be at least 0 and less than `extent`."""
    _require_integers(positions)
    node = blame or current_origin()
    return Tensor(positions.shape, INT64, lambda *i: of_size(checked_position(positions[i], extent, node)))


def _checker(indices: Tensor, extents: Shape, reads: Shape) -> Callable[[Shape, Size], Size]:
    """Reads `indices` at a position, as a checked index into an axis of one of `extents`."""
    _require_integers(indices)
    for extent in extents:
        require_indexable(extent, reads)
    node = current_origin()
    return lambda position, extent: checked_index(indices[position], extent, node)


def _same_shape(a: Shape, b: Shape, what: str) -> Shape:
    if len(a) != len(b):
        raise ModelError(f"{what} must have one rank, but have {len(a)} and {len(b)}")
    return tuple(facts.same(m, n, f"the sizes of {what}") for m, n in zip(a, b, strict=True))


@operator("Gather", Kind.MAPPED)
def gather(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = data.axis(axis)
    extent, end = data.shape[axis], axis + indices.rank
    index = _checker(indices, (extent,), indices.shape)
    shape = replaced(data.shape, axis, *indices.shape)
    return Tensor(shape, data.dtype, lambda *i: data[(*i[:axis], index(i[axis:end], extent), *i[end:])])


@operator("StackedGather", Kind.MAPPED)
def stacked_gather(stack: Tensor, indices: Tensor, *, tables: tuple[tuple[int, int, int, str], ...]) -> Tensor:
    """The row of `stack` that each index means. An index is checked against its own table, and blames its node.

    Each table has its number of columns of `indices`, its first row in the stack, its number of rows, and a node.
    """
    starts = list(accumulate((columns for columns, *_ in tables), initial=0))

    def at(*i: Size) -> Expr:
        def row(table: int) -> Expr:
            _, first, rows, node = tables[table]
            return make("checked", INT64, (indices[i[:-1]],), (rows,), node) + first

        return stack[sizes.data_index(piecewise(i[-2], starts, row), stack.shape[0]), i[-1]]

    return Tensor((*indices.shape, stack.shape[1]), stack.dtype, at)


def _element_target(data: Tensor, indices: Tensor, axis: int) -> Callable[[Shape], Shape]:
    if indices.rank != data.rank:
        raise ModelError(f"indices of rank {indices.rank} cannot address a tensor of rank {data.rank}")
    axis = data.axis(axis)
    for own, (extent, count) in enumerate(zip(data.shape, indices.shape, strict=True)):
        if own != axis:
            facts.require(sizes.at_least(extent, count), "its indices span {} of an axis of size {}", count, extent)
    index = _checker(indices, (data.shape[axis],), indices.shape)
    return lambda i: replaced(i, axis, index(i, data.shape[axis]))


@operator("GatherElements", Kind.MAPPED)
def gather_elements(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    target = _element_target(data, indices, axis)
    return Tensor(indices.shape, data.dtype, lambda *i: data[target(i)])


def _slice_target(data: Tensor, indices: Tensor, depth: int, batch_dims: int) -> tuple[Shape, Callable[[Shape], Shape]]:
    """For tuples of `depth` indices: the shape of what they address, and where its positions are in `data`."""
    outer, end = indices.rank - 1, batch_dims + depth
    if not (0 <= batch_dims <= outer and batch_dims <= end <= data.rank):
        raise ModelError(f"tuples of {depth} indices cannot address a tensor of rank {data.rank}")
    facts.same(indices.shape[-1], depth, "the lengths of the index tuples given and needed")
    batch = _same_shape(data.shape[:batch_dims], indices.shape[:batch_dims], "the batch axes")
    extents = data.shape[batch_dims:end]
    index = _checker(indices, extents, indices.shape)

    def target(i: Shape) -> Shape:
        return (*i[:batch_dims], *(index((*i[:outer], k), n) for k, n in enumerate(extents)), *i[outer:])

    return (*batch, *indices.shape[batch_dims:-1], *data.shape[end:]), target


@operator("GatherND", Kind.MAPPED)
def gather_nd(data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    depth = indices.shape[-1] if indices.rank else 0
    if not isinstance(depth, int):
        raise NotNative("the rank of its result is known only at run time")
    shape, target = _slice_target(data, indices, depth, batch_dims)
    return Tensor(shape, data.dtype, lambda *i: data[target(i)])


def _scatter(data: Tensor, updates: Tensor, shape: Shape, target: Callable[[Shape], Shape], reduction: str) -> Update:
    if data.dtype != updates.dtype:
        raise ModelError(f"it cannot write {updates.dtype} into {data.dtype}")
    if reduction not in ("none", "add", "mul", "max", "min"):
        raise ModelError(f"{reduction!r} is not a way to combine updates")
    # For truth values a sum is "or", and a product is "and".
    combine = {"add": "max", "mul": "min"}.get(reduction, reduction) if data.dtype.kind == "b" else reduction

    def write(current: Tensor, *i: Size) -> tuple[Shape, Expr]:
        place, new = target(i), updates[i]
        return place, new if combine == "none" else call(combine, current[place].widened(), new.widened()).to(new.dtype)

    return Update(data, _same_shape(shape, updates.shape, "the updates given and needed"), write)


@operator("ScatterElements", Kind.UPDATE)
def scatter_elements(
    data: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Update:
    return _scatter(data, updates, indices.shape, _element_target(data, indices, axis), reduction)


@operator("ScatterND", Kind.UPDATE)
def scatter_nd(data: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Update:
    shape, target = _slice_target(data, indices, data.rank + indices.rank - 1 - updates.rank, 0)
    return _scatter(data, updates, shape, target, reduction)


@operator("KeepRows", Kind.MAPPED)
def keep_rows(cache: Tensor, counts: Tensor, *, axis: int, length: Size) -> Tensor:
    """The first `counts` rows of each of a batch, in an axis of that length. What follows them is of no account.

    It is zeros, unless the cache is changed in place.
    """
    _same_shape(counts.shape, cache.shape[:1], "the counts of rows and the batch")

    def at(*i: Size) -> Expr:
        kept = where(of_size(i[axis]) < counts[i[0]].to(INT64), cache[i], 0)
        return when(sizes.less(i[axis], cache.shape[axis]), kept, 0)

    return Tensor(replaced(cache.shape, axis, length), cache.dtype, at)


@operator("TensorScatter", Kind.UPDATE)
def tensor_scatter(
    cache: Tensor, update: Tensor, write_indices: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Update:
    axis, node = cache.axis(axis), current_origin()
    if axis == 0 or update.rank != cache.rank or mode not in ("linear", "circular"):
        raise ModelError(f"it cannot write a tensor of rank {update.rank} along axis {axis} in mode {mode!r}")
    extent, count = cache.shape[axis], update.shape[axis]
    facts.require(sizes.at_least(extent, count), "{} positions do not fit in a cache of {}", count, extent)
    if write_indices:
        _same_shape(write_indices.shape, cache.shape[:1], "the write positions and the batch")

    def target(i: Shape) -> Shape:
        if write_indices is None:
            return i
        start = write_indices[i[0]].to(INT64)
        place = start + of_size(i[axis])
        wrapped = call("rem", place, of_size(extent)) if mode == "circular" else place
        return replaced(i, axis, checked_position(where(start < 0, start, wrapped), extent, node))

    return _scatter(cache, update, replaced(cache.shape, axis, count), target, "none")


@operator("ReverseSequence", Kind.MAPPED)
def reverse_sequence(x: Tensor, sequence_lens: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    batch, time = x.axis(batch_axis), x.axis(time_axis)
    _same_shape(sequence_lens.shape, (x.shape[batch],), "the lengths and the batch")
    lengths = check_positions(sequence_lens, extent=x.shape[time] + 1)

    def at(*i: Size) -> Expr:
        length, step = lengths[i[batch]], of_size(i[time])
        return x[replaced(i, time, clamped_index(where(step < length, length - 1 - step, step), x.shape[time]))]

    return Tensor(x.shape, x.dtype, at)


@operator("OneHot", Kind.MAPPED)
def one_hot(indices: Tensor, values: Tensor, *, depth: Size, axis: int = -1) -> Tensor:
    axis = resolve_axis(axis, indices.rank + 1)
    facts.require(sizes.at_least(depth, 0), "a depth of {} is negative", depth)
    _same_shape(values.shape, (2,), "the values given and needed")

    def at(*i: Size) -> Expr:
        index = indices[replaced(i, axis)].to(INT64)
        return where(index.equals(of_size(i[axis])) | index.equals(of_size(i[axis] - depth)), values[1], values[0])

    return Tensor((*indices.shape[:axis], depth, *indices.shape[axis:]), values.dtype, at)


@operator("Coordinates", Kind.MAPPED)
def coordinates(offsets: Tensor, *, shape: Shape) -> Tensor:
    """A row for each axis of `shape`, with the positions along it of these row-major offsets."""

    def at(axis: Size, i: Size) -> Expr:
        position = sizes.unflatten(sizes.data_index(offsets[i], sizes.product(shape)), shape)
        return piecewise(axis, range(len(shape) + 1), lambda a: of_size(position[a])) if shape else of_size(0)

    return Tensor((len(shape), *offsets.shape), INT64, at)
