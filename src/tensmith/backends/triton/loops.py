"""The one generator for elementwise, movement and reduction kernels."""

from contextlib import nullcontext
from dataclasses import dataclass, replace

from tensmith.backends.loop_nests import atom_of, contiguous_loads, extent_of, loads_under, reductions_in, tidy
from tensmith.backends.triton import costs
from tensmith.backends.triton.abi import Code, Target, only_if, power_of_two, snug
from tensmith.backends.triton.emitter import Emitter
from tensmith.backends.triton.indexing import count_of
from tensmith.backends.triton.long_reductions import Split, can_be_split, in_stages
from tensmith.backends.triton.writer import COLUMNS
from tensmith.graph import expr, sizes
from tensmith.graph.sizes import Shape, Size
from tensmith.schedule.work import Loops

# Elements in a tile: eight for each thread of four warps, which is 16 bytes of half floats.
TILE = 1024
ELEMENTS_PER_WARP = 256
# A row up to this long stays in registers between the passes of a norm: 32 elements for each thread of 16 warps.
RESIDENT_ROW = 16384
# With more operations than this, as with dropout, the last pass needs those registers, and rereads from the cache.
LONG_FORMULA = 64
# The interpreter pays for each operation, whatever its size.
INTERPRETED_TILE = 1 << 16
# A strided reduction of up to an 8x8 window runs term by term, across a tile of results.
WINDOW = 64
# Under plain arithmetic, reductions are tiled as if they had this many rows.
PLAIN_ROWS = 32


def warps_for(elements: int) -> int:
    return power_of_two(elements // ELEMENTS_PER_WARP, 1, 16 if elements > 4 * TILE else 8)


def _tile(loops: Loops, target: Target) -> int:
    if target.hardware.wide_tiles:
        return INTERPRETED_TILE
    # Smaller tiles spread a small tensor over the device, and leave registers for an element's many loads.
    most = TILE // 2 if len(loads_under(*(s.value for s in loops.stores))) > 8 else TILE
    return power_of_two(target.typical(count_of(loops.variables)) // target.hardware.cores, 128, most)


def _pointwise(loops: Loops, target: Target) -> Code:
    """The last variable lies along the columns, and all others along the rows."""
    rows, columns, tile = loops.variables[:-1], loops.variables[-1:], _tile(loops, target)
    values = [store.value for store in loops.stores]
    widest = tile
    # A transposition: a square tile reads and writes whole cache lines.
    if (read := [v for v in rows if contiguous_loads(v, values)]) and not contiguous_loads(columns[0], values):
        rows, widest = (*(v for v in rows if v != read[-1]), read[-1]), max(tile // 32, 16)
    count = count_of(columns)
    # A symbolic axis may turn out much longer than is typical.
    width = snug(count if isinstance(count, int) else max(target.typical(count), 16 if rows else tile), widest)
    height = power_of_two(max(target.typical(count_of(rows)), 16), 1, tile // width) if rows else 1
    k = Emitter(target)
    tasks = k.place((), rows, height, columns, width)
    for store in loops.stores:
        k.store(store)
    return k.finish(tasks, warps_for(height * width))


@dataclass(frozen=True)
class _Rows:
    """Each row of the tile has its own reductions, which sweep along the columns. So then do the stores."""

    variables: Shape
    longest: Size  # Of the reductions.
    height: int
    width: int


def _rows_of(loops: Loops, target: Target) -> _Rows | None:
    """None if each element is better computed by itself."""
    if not (reductions := reductions_in(loops.stores)):
        return None
    outer = tuple(v for v in loops.variables if any(atom_of(v) in r.variables for r in reductions))
    main = max(reductions, key=lambda r: target.typical(count_of(r.indices)))
    longest, strided = count_of(main.indices), bool(outer) and not contiguous_loads(main.indices[-1], main.args)
    if strided and len(outer) == len(loops.variables) and isinstance(longest, int) and longest <= WINDOW:
        return None
    # The tile's shape and the warps decide how a row's terms are grouped.
    count, length = PLAIN_ROWS if target.is_plain else target.typical(count_of(outer)), target.typical(longest)
    if target.hardware.wide_tiles:
        width = power_of_two(length, 16, INTERPRETED_TILE)
        height = power_of_two(count, 1, INTERPRETED_TILE // width)
    elif strided:  # Then it is neighbouring rows that are neighbours in memory.
        height = power_of_two(count, 1, 32)
        width = power_of_two(length, 16, TILE // height)
    else:
        resident = isinstance(longest, int) and longest <= RESIDENT_ROW
        width = power_of_two(length, 16, RESIDENT_ROW if resident else 2 * TILE)
        height = power_of_two(count // target.hardware.cores, 1, max(TILE // width, 1))
    return _Rows(outer, longest, height, width)


def _rowwise(loops: Loops, rows: _Rows, target: Target) -> Code:
    k, inner = Emitter(target, rows.width), [v for v in loops.variables if v not in rows.variables]
    tasks = k.place((), rows.variables, rows.height)
    k.hoist((store.value for store in loops.stores), everything=bool(inner))
    operations = sum(1 for _ in expr.walk(*(store.value for store in loops.stores)))
    longest_pass = 4 * TILE if operations > LONG_FORMULA and not target.hardware.wide_tiles else rows.width
    with k.sweep(COLUMNS, inner, min(k.width_for(inner), longest_pass)) if inner else nullcontext():
        for store in loops.stores:
            k.store(store)
    return k.finish(tasks * sizes.less(0, count_of(inner)), warps_for(rows.height * rows.width))


def _whole(loops: Loops, target: Target) -> Code:
    return _rowwise(loops, rows, target) if (rows := _rows_of(loops, target)) else _pointwise(loops, target)


def _split(loops: Loops, rows: _Rows, blocks: Size, target: Target) -> Split | None:
    """If there can be sizes at which a few blocks would sweep for longer than the launches of the stages take."""
    if target.is_plain or target.hardware.wide_tiles or not can_be_split(loops):
        return None
    sweeps, cores = sizes.ceildiv(rows.longest, rows.width), target.hardware.cores
    one_more_launch = costs.pass_time(0, target)
    is_long = sizes.less(2 * one_more_launch, sweeps * costs.FETCH)
    condition = sizes.all_of(is_long, sizes.less(0, blocks), sizes.less(blocks, cores))
    wanted = sizes.ceildiv(costs.RESIDENT * cores, sizes.maximum(blocks, 1))
    return None if condition == 0 else Split(wanted, TILE // rows.height, condition)


def loop_kernels(loops: Loops, target: Target) -> list[Code]:
    if any(extent_of(v) == 0 for v in loops.variables if not isinstance(v, int)):
        return []
    whole = _whole(loops := tidy(loops, target.typical), target)
    if not (rows := _rows_of(loops, target)) or not (split := _split(loops, rows, whole.tasks, target)):
        return [whole]
    first, *rest = (_whole(tidy(stage, target.typical), target) for stage in in_stages(loops, split))
    stages = [replace(first, detail="split"), *(replace(code, detail="join") for code in rest)]
    return [*only_if(1 - split.condition, [whole]), *only_if(split.condition, stages)] if rest else [whole]


def joins_of(loops: Loops, target: Target) -> list[Code]:
    """For loops that only put together what another kernel has computed in parts."""
    return [replace(code, detail="join") for code in loop_kernels(loops, target)]
