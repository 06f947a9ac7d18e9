"""The one generator for products on tensor cores: MatMul, and convolution as an implicit one."""

from dataclasses import dataclass, replace

from tensmith.backends.loop_nests import loads_under, loops_of
from tensmith.backends.triton.abi import Code, Target, power_of_two, snug
from tensmith.backends.triton.emitter import BOTH, Emitter
from tensmith.backends.triton.indexing import count_of
from tensmith.backends.triton.writer import COLUMNS, ROWS
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32, INT8, INT32, DType
from tensmith.graph.expr import Expr
from tensmith.graph.sizes import Shape, Size
from tensmith.schedule.storage import Store
from tensmith.schedule.work import computed

# Tiles are chosen for these multiples of the typical number of rows, and each shape picks among them.
MORE_ROWS = (1, 32, 1024)
# The height of every tile under plain arithmetic.
PLAIN_ROWS = 64


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    depth: int  # In bytes of the widest type that is read.
    warps: int
    stages: int


# From the largest down. A thread holds at most 64 sums. The stages fit the 99 KB of shared memory of the smaller
# cards since sm_80, and without tensor cores the 48 KB of older ones.
TENSOR_CORE_TILES = (Tile(128, 128, 128, 8, 3), Tile(64, 64, 128, 4, 4), Tile(32, 32, 256, 4, 4))
# Plain multiply-adds also keep their rows and columns of both operands in registers, hence the shallow tiles.
PLAIN_TILES = (Tile(64, 64, 64, 8, 2), Tile(32, 32, 64, 4, 2))
INTERPRETED_TILES = (Tile(1024, 512, 2048, 1, 1),)


@dataclass(frozen=True)
class Product:
    """Stores the sum of `left * right` over `depth`, at each position of the other loop variables."""

    stack: Shape
    rows: Shape  # Only `left` depends on these,
    columns: Shape  # and only `right` on these.
    depth: Shape  # The last runs along memory.
    left: Expr
    right: Expr
    dtype: DType  # What both are converted to.
    store: Store  # In terms of the computed sum.


def uses_tensor_cores(dtype: DType, target: Target) -> bool:
    return target.hardware.tensor_cores and (dtype != FLOAT32 or target.precision == "tf32")


def _tasks(p: Product, tile: Tile, more_rows: int = 1) -> Size:
    down = sizes.ceildiv(count_of(p.rows) * more_rows, tile.rows)
    return count_of(p.stack) * down * sizes.ceildiv(count_of(p.columns), tile.columns)


def _choose_tile(p: Product, more_rows: int, target: Target) -> Tile:
    """The largest that gives every core work."""
    tiles = TENSOR_CORE_TILES if uses_tensor_cores(p.dtype, target) else PLAIN_TILES
    rows, columns = target.typical(count_of(p.rows)) * more_rows, target.typical(count_of(p.columns))
    if target.is_plain:  # One tile serves every batch. It is of the middle size, which suits none badly.
        tile = (INTERPRETED_TILES if target.hardware.wide_tiles else tiles[-2:])[0]
        return replace(tile, rows=PLAIN_ROWS, columns=power_of_two(columns, 16, tile.columns))
    fitted = [
        replace(t, rows=power_of_two(rows, 16, t.rows), columns=power_of_two(columns, 16, t.columns))
        for t in (INTERPRETED_TILES if target.hardware.wide_tiles else tiles)
    ]
    return next((t for t in fitted if target.typical(_tasks(p, t, more_rows)) >= target.hardware.cores), fitted[-1])


def _depth_tiles(p: Product, tile: Tile, target: Target) -> tuple[Shape, Shape, int]:
    """The variables that are constant in a step, those that a step spreads over a tile, and that tile's length."""
    read = (target.narrowed.get(load.label, load.label).dtype for load in loads_under(p.left, p.right))
    widest = max(dtype.itemsize for dtype in (*read, p.dtype if uses_tensor_cores(p.dtype, target) else FLOAT32))
    least = 32 if p.dtype == INT8 else 16
    most = max(tile.depth // widest, least)
    taps, run = loops_of(p.depth[:-1]), target.typical(count_of(p.depth[-1:]))
    # Given enough channels, a step stays within one tap of a window, whose bounds are then tested once a row.
    if not taps or (run >= least and not target.hardware.wide_tiles):
        return p.depth[:-1], p.depth[-1:], max(snug(run, most), least)
    # Otherwise every element has its own tap to work out, which takes registers.
    length = power_of_two(target.typical(count_of(p.depth)), least, most) if target.hardware.wide_tiles else least
    return (), p.depth, length


def _kernel(p: Product, tile: Tile, target: Target) -> Code:
    k = Emitter(target)
    tasks = k.place(p.stack, p.rows, tile.rows, p.columns, tile.columns)
    taps, along, length = _depth_tiles(p, tile, target)
    step = sizes.index("depth_tile", sizes.ceildiv(count_of(along), length))
    summed = computed(INT32 if p.dtype == INT8 else FLOAT32)
    sums = k.w.variable(f"tl.full({k.shape(BOTH)}, 0, tl.{summed.dtype})", BOTH)
    with k.loop([*taps, step]):
        factors = []
        for element, axis in ((p.left, COLUMNS), (p.right, ROWS)):
            with k.scope():
                k.spread(axis, along, length, step * length)
                factors.append(k.factor(element, p.dtype))
        k.w.line(f"{sums} = {k.product(factors[0], factors[1], p.dtype, sums)}")
    k.known[summed] = sums
    k.store(p.store)
    warps = power_of_two(tile.rows * tile.columns // 128, 1, tile.warps)
    return k.finish(tasks, warps, tile.stages, f"{tile.rows}x{tile.columns}x{length}")


def product_kernels(p: Product, target: Target) -> list[Code]:
    if count_of((*p.stack, *p.rows, *p.columns)) == 0:
        return []
    multiples = (1,) if isinstance(count_of(p.rows), int) or target.hardware.wide_tiles else MORE_ROWS
    *larger, smallest = dict.fromkeys(_choose_tile(p, more_rows, target) for more_rows in reversed(multiples))
    codes: list[Code] = []
    waiting: Size = 1
    for tile in (*larger, smallest):
        code = _kernel(p, tile, target)
        fills = sizes.at_least(code.tasks, target.hardware.cores), sizes.less(tile.rows // 2, count_of(p.rows))
        chosen = waiting if tile is smallest else sizes.all_of(waiting, sizes.all_of(*fills))
        codes.append(replace(code, tasks=code.tasks * chosen))
        waiting -= chosen
    return codes
