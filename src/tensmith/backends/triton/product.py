"""The generators for products: MatMul, and convolution as an implicit one."""

from dataclasses import dataclass, replace
from functools import reduce
from operator import add

from tensmith.backends.loop_nests import atom_of, loads_under, loops_of
from tensmith.backends.triton.abi import Code, Target, only_if, power_of_two, snug
from tensmith.backends.triton.emitter import BOTH, Emitter
from tensmith.backends.triton.indexing import count_of, offset_of
from tensmith.backends.triton.loops import joins_of
from tensmith.backends.triton.methods.choice import LayerPlan, Variant
from tensmith.backends.triton.methods.method import Codes, Tiling
from tensmith.backends.triton.primitives import across_columns
from tensmith.backends.triton.writer import COLUMNS, ROWS
from tensmith.graph import expr, sizes
from tensmith.graph.dtypes import FLOAT32, INT8, INT32, DType
from tensmith.graph.expr import Expr
from tensmith.graph.sizes import Shape, Size
from tensmith.schedule.storage import Buffer, Store
from tensmith.schedule.work import Loops, computed


@dataclass(frozen=True)
class Product:
    """Stores the sum of `left * right` over `depth`, at each position of the other loop variables."""

    stack: Shape
    rows: Shape  # Only `left` depends on these,
    columns: Shape  # and only `right` on these.
    depth: Shape  # The last runs along memory. For codes in blocks, they are the block and the place in it.
    left: Expr
    right: Expr
    dtype: DType  # What both are converted to.
    store: Store  # In terms of the computed sum.
    part: Size = 0  # The variable, among the stack, that says which part of the depth is summed.

    @property
    def summed(self) -> Expr:
        return computed(INT32 if self.dtype == INT8 else FLOAT32)


def _depth_tiles(p: Product, tiling: Tiling, target: Target) -> tuple[Shape, Shape, int]:
    """The variables that are constant in a step, those that a step spreads over a tile, and that tile's length."""
    read = (target.narrowed.get(load.label, load.label).dtype for load in loads_under(p.left, p.right))
    # Wider operands than the tiling expects take more shared memory and registers.
    widest = max(dtype.itemsize for dtype in (*read, p.dtype))
    least = 32 if p.dtype == INT8 else 16
    most = max(tiling.depth * p.dtype.itemsize // widest if tiling.depth > 32 else tiling.depth, least)
    taps, run = loops_of(p.depth[:-1]), target.typical(count_of(p.depth[-1:]))
    # Given enough channels, a step stays within one tap of a window, whose bounds are then tested once a row.
    if not taps or (run >= least and not target.hardware.wide_tiles):
        return p.depth[:-1], p.depth[-1:], max(snug(run, most), least)
    # Otherwise every element has its own tap to work out, which takes registers.
    length = power_of_two(target.typical(count_of(p.depth)), least, most) if target.hardware.wide_tiles else least
    return (), p.depth, length


def _in_tiles(p: Product, tiling: Tiling, target: Target) -> Code:
    k = Emitter(target)
    tasks = k.place(p.stack, p.rows, tiling.rows, p.columns, tiling.columns)
    taps, along, length = _depth_tiles(p, tiling, target)
    step = sizes.index("depth_tile", sizes.ceildiv(count_of(along), length))
    sums = k.w.variable(f"tl.full({k.shape(BOTH)}, 0, tl.{p.summed.dtype})", BOTH)
    with k.loop([*taps, step], p.part):
        factors = []
        for element, axis in ((p.left, COLUMNS), (p.right, ROWS)):
            with k.scope():
                k.spread(axis, along, length, step * length)
                factors.append(k.factor(element, p.dtype))
        k.w.line(f"{sums} = {k.product(factors[0], factors[1], p.dtype, sums)}")
    k.known[p.summed] = sums
    k.store(p.store)
    return k.finish(tasks, tiling.warps, tiling.stages)


def _by_rows(p: Product, tiling: Tiling, codes: Codes | None, target: Target) -> Code:
    """The result's columns lie down the tile, and the depth across it."""
    k, term = Emitter(target), p.left.widened() * p.right.widened()
    tasks = k.place((*p.stack, *p.rows), p.columns, tiling.columns)
    step = sizes.index("depth_tile", sizes.ceildiv(count_of(p.depth), tiling.depth))
    along, length, first = p.depth, tiling.depth, step * tiling.depth
    if codes and codes.block:  # A lane takes a byte of each block. So each byte and each scale is loaded once.
        per_byte, blocks, (block, place) = 8 // codes.bits, tiling.depth // codes.block, p.depth
        length, first = codes.block // per_byte, 0
        along = (byte := sizes.index("byte", length),)
        positions = (
            {atom_of(place): byte * per_byte + field} | {atom_of(v): step * blocks + n for v in loops_of([block])}
            for n in range(blocks)
            for field in range(per_byte)
        )
        term = reduce(add, (expr.substitute(term, position) for position in positions))
    with k.scope():
        k.spans[COLUMNS] = length, None
        zero = k.value(expr.const(0, FLOAT32))
        sums = k.w.variable(k.filled(zero, frozenset(k.spans)).text, frozenset(k.spans))
    with k.loop([step], p.part):
        k.spread(COLUMNS, along, length, first)
        k.w.line(f"{sums} = {sums} + {k.within_columns(k.value(term), zero)}")
    k.known[p.summed] = across_columns(k.w, "add", FLOAT32, sums)
    k.store(p.store)
    return k.finish(tasks, tiling.warps)


def _in_parts(p: Product, parts: int, condition: Size) -> tuple[Product, Loops]:
    """The product that stores the sum of each part of the depth, and the loops that add those up in order."""
    position, part = loops_of((*p.stack, *p.rows, *p.columns)), sizes.index("part", parts)
    count, offset = count_of(position), offset_of(position)
    partial = Buffer(p.summed.dtype, (parts * condition, count))
    total = reduce(add, (expr.load(partial, partial.dtype, n * count + offset) for n in range(parts)))
    joining = Loops(position, (replace(p.store, value=expr.replaced(p.store.value, p.summed, total)),))
    return replace(p, stack=(part, *p.stack), store=Store(partial, part * count + offset, p.summed), part=part), joining


def _kernels(p: Product, variant: Variant, codes: Codes | None, target: Target) -> list[Code]:
    tiling, joins = variant.tiling, []
    if tiling.parts > 1:
        p, joining = _in_parts(p, tiling.parts, variant.condition)
        joins = joins_of(joining, target)
    code = _by_rows(p, tiling, codes, target) if tiling.rows == 1 else _in_tiles(p, tiling, target)
    return only_if(variant.condition, [replace(code, detail=variant.name), *joins])


def product_kernels(p: Product, plan: LayerPlan, target: Target) -> list[Code]:
    if count_of((*p.stack, *p.rows, *p.columns)) == 0:
        return []
    return [code for variant in plan.variants for code in _kernels(p, variant, plan.layer.codes, target)]
