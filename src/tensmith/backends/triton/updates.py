"""Tensors that are changed in place, step by step: running sums, scatters and whatever else must keep an order."""

from dataclasses import replace

from tensmith.backends.loop_nests import atom_of, extent_of, loops_of
from tensmith.backends.triton import costs
from tensmith.backends.triton.abi import Code, Target, only_if, power_of_two
from tensmith.backends.triton.emitter import Emitter, if_only, raised_to
from tensmith.backends.triton.indexing import count_of, offset_of
from tensmith.backends.triton.long_reductions import Split, joined
from tensmith.backends.triton.loops import INTERPRETED_TILE, TILE, joins_of, loop_kernels, warps_for
from tensmith.backends.triton.primitives import across_columns, type_name
from tensmith.backends.triton.writer import COLUMNS
from tensmith.graph import expr, sizes
from tensmith.graph.dtypes import INT32, INT64
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.tensor import replaced
from tensmith.schedule.storage import Buffer, Store
from tensmith.schedule.work import Loops, Updating

# Slices that a block changes side by side.
SLICES = 128
# A step waits for its index, and then for the element there.
STEP = 2 * costs.FETCH
# A block takes at least this many tiles of a running sum. Fewer take less time than another launch.
FEWEST_TILES = 8
# The thread that reads an element next may not be the one that wrote it.
_BARRIER = "tl.debug_barrier()"


def _height(variables: Shape, target: Target) -> int:
    count = count_of(variables)
    most = INTERPRETED_TILE if target.hardware.wide_tiles else SLICES
    return power_of_two(count if isinstance(count, int) else max(target.typical(count), 32), 1, most)


def _in_order(work: Updating, apart: Shape, ordered: Shape, target: Target) -> Code:
    k = Emitter(target)
    tasks = k.place((), apart, _height(apart, target))
    with k.loop(ordered):
        k.store(work.stores[0])
        k.w.line(_BARRIER)
    return k.finish(tasks, 1)


def _summed_axis(work: Updating) -> int | None:
    """If each step adds an element to the next one along an axis."""
    if len(work.read) != 2 or work.read[1] != work.written:
        return None
    done, own = (work.view.tensor[position].widened() for position in work.read)
    moves = [axis for axis, (a, b) in enumerate(zip(*work.read, strict=True)) if a != b]
    return moves[0] if len(moves) == 1 and work.stores[0].value is (done + own).to(work.view.buffer.dtype) else None


def _running_sum(work: Updating, rows: Shape, axis: int, target: Target) -> list[Code]:
    """A block sums its part of some rows a tile at a time, starting from the totals of the parts before it."""
    view, count = work.view, work.view.shape[axis]
    along = sizes.index("along", count)
    is_forward = work.written[axis] - work.read[0][axis] == 1
    position = replaced(work.written, axis, along if is_forward else count - 1 - along)
    element, tile = view.tensor[position].widened(), INTERPRETED_TILE if target.hardware.wide_tiles else TILE
    across = 1 if view.strides[axis] == 1 else power_of_two(target.typical(count_of(rows)), 1, 32)
    width = power_of_two(count if isinstance(count, int) else max(target.typical(count), TILE), 2, tile // across)
    height = power_of_two(target.typical(count_of(rows)), 1, tile // width)

    blocks = sizes.maximum(sizes.ceildiv(count_of(rows), height), 1)
    wanted = sizes.minimum(sizes.ceildiv(4 * target.hardware.cores, blocks), count // (FEWEST_TILES * width))
    split, k = Split(wanted, width, 1), Emitter(target, tile // height)
    part, before, start = sizes.index("part", split.parts(count)), list[Code](), expr.const(0, element.dtype)
    if part != 0:
        totals, partial = split.stored(expr.make("reduce", element.dtype, (element,), (along,), "add"), rows)
        before = only_if(sizes.less(1, extent_of(part)), joins_of(totals, target))
        start = joined("add", partial, rows, part)
    tasks = k.place((part,), rows, height)
    axes, step = frozenset(k.spans), sizes.index("tile", sizes.ceildiv(count, width))
    carried = k.w.variable(k.filled(k.value(start), axes).text, axes)
    with k.loop([step], part):
        k.spread(COLUMNS, [along], width, step * width)
        terms = k.filled(k.value(element), axes | {COLUMNS})
        k.known[element] = sums = k.w(f"({{}} + running({{}}, 1)).to({type_name(element.dtype)})", carried, terms)
        k.w.line(_BARRIER)
        k.store(view.store(position, element.to(view.buffer.dtype)))
        last = k.w(f"tl.where(tl.arange(0, {width})[None, :] == {width - 1}, {{0}}, 0).to({{0}}.dtype)", sums)
        k.w.line(f"{carried} = {across_columns(k.w, 'add', element.dtype, last)}")
    return [*before, k.finish(tasks, warps_for(height * width), detail="in tiles")]


def _by_claims(work: Updating, free: Shape, ordered: Shape, condition: Size, target: Target) -> list[Code]:
    """Of the steps that overwrite one place, only the last counts. Each claims its place, and the winners write."""
    (store,), step = work.stores, expr.of_size(offset_of(ordered))
    place, extents = _place(work, free)
    claims, claiming = Buffer(INT64, (condition, *extents)), tuple(v for v in work.variables if v not in free)
    cleared, claimed = (Store(claims, place, value) for value in (expr.const(-1, INT64), raised_to(step)))
    won = replace(store, value=if_only(expr.load(claims, INT64, place).equals(step), store.value))
    writes = [replace(code, detail="by claims") for code in loop_kernels(Loops(work.variables, (won,)), target)]
    return [*(code for each in (cleared, claimed) for code in joins_of(Loops(claiming, (each,)), target)), *writes]


def _place(work: Updating, free: Shape) -> tuple[Size, Shape]:
    """The offset of the slice that a step changes, among slices with those extents."""
    axes = [axis for axis, coordinate in enumerate(work.written) if coordinate not in free]
    extents = tuple(work.view.shape[axis] for axis in axes)
    return sizes.flatten((work.written[axis] for axis in axes), extents), extents


def _by_owners(work: Updating, free: Shape, tied: Shape, ordered: Shape, owners: Size, target: Target) -> Code:
    """Each block owns some of the places. It looks through all the steps, and makes its own in their order."""
    k, owner = Emitter(target), sizes.index("owner", owners)
    w, tasks = k.w, k.place((*tied, owner), free, _height(free, target))
    tile, none = sizes.index("tile", sizes.ceildiv(count_of(ordered), TILE)), k.value(expr.const(TILE, INT32))
    lanes = w(f"tl.arange(0, {TILE})[None, :]", axes=frozenset([COLUMNS]))
    with k.loop([tile]):
        with k.scope():
            k.spread(COLUMNS, ordered, TILE, tile * TILE)
            is_own = k.holds(sizes.equal(_place(work, free)[0] % owners, owner))
            own_lanes = k.within_columns(w("tl.where({}, {}, {})", is_own, lanes, none), none)
        waiting = w.variable(own_lanes.text, lanes.axes)
        with w.loop(across_columns(w, "add", INT32, w("({} < {}).to(tl.int32)", waiting, none))), k.scope():
            first = across_columns(w, "min", INT32, waiting)
            k.bind(ordered, w("{} + {}", k.size(tile * TILE), first))
            k.store(work.stores[0])
            w.line(_BARRIER)
            w.line(f"{waiting} = tl.where({waiting} == {first}, {none}, {waiting})")
    return k.finish(tasks, 4, detail="by owners")


def _scatter(work: Updating, apart: Shape, ordered: Shape, target: Target) -> list[Code]:
    """All three ways give the bits that the steps would give one after another."""
    indexed = frozenset().union(*(sizes.variables(c) for c in work.written if c not in apart))
    free, tied = (tuple(v for v in apart if (atom_of(v) in indexed) == is_tied) for is_tied in (False, True))
    serial, steps = _in_order(work, apart, ordered, target), count_of(ordered)
    if work.read:
        blocks = sizes.maximum(count_of(tied) * sizes.ceildiv(count_of(free), _height(free, target)), 1)
        # An odd number, since places are often multiples of a power of two.
        owners = sizes.minimum(costs.RESIDENT * target.hardware.cores // blocks, steps) // 2 * 2 + 1
        waiting = sizes.ceildiv(steps, TILE) * costs.FETCH + 2 * sizes.ceildiv(steps, owners) * STEP
        time = costs.launch_time(blocks * owners, 0, waiting, target)
    else:
        time = 3 * costs.pass_time(INT64.itemsize * count_of(work.variables), target)
    is_serial, is_spread = costs.quickest([costs.launch_time(serial.tasks, 0, steps * STEP, target), time])
    if is_spread == 0:
        return [serial]
    if work.read:
        spread = [_by_owners(work, free, tied, ordered, owners, target)]
    else:
        spread = _by_claims(work, free, ordered, is_spread, target)
    return [*only_if(is_serial, [serial]), *only_if(is_spread, spread)]


def update_kernels(work: Updating, target: Target) -> list[Code]:
    """Steps that touch different slices of the result run side by side."""
    work = replace(work, variables=loops_of(work.variables))
    if any(extent_of(v) == 0 for v in work.variables):
        return []
    coordinates = list(zip(work.written, *work.read, strict=True))
    apart = tuple(v for v in work.variables if any(all(c == v for c in each) for each in coordinates))
    ordered = tuple(v for v in work.variables if v not in apart)
    if len(ordered) == 1 and not target.is_plain and (axis := _summed_axis(work)) is not None:
        return _running_sum(work, apart, axis, target)
    if all(position == work.written for position in work.read):
        return _scatter(work, apart, ordered, target) if ordered else loop_kernels(Loops(apart, work.stores), target)
    return [_in_order(work, apart, ordered, target)]
