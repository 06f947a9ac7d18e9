"""The one generator for elementwise, movement and reduction kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tensmith.backends.cpu.abi import Code, Target
from tensmith.backends.cpu.borders import interior_of
from tensmith.backends.cpu.emitter import CHAINS, Emitter
from tensmith.backends.cpu.language import Register
from tensmith.backends.loop_nests import (
    SHORT_AXIS,
    atom_of,
    contiguous_loads,
    extent_of,
    hoistable,
    loads_under,
    loops_of,
    reductions_in,
    substituted,
    tidy,
)
from tensmith.graph import expr, sizes
from tensmith.graph.sizes import Size
from tensmith.ops.tensor import replaced
from tensmith.schedule.storage import Store
from tensmith.schedule.work import Loops

# Operations in a task: a microsecond or two, which is several times what handing one to another core costs.
TASK_WORK = 1 << 16
# Operations from which it pays to compute positions once for several planes.
_COSTLY_POSITIONS = 32


def _lanes_are_independent(loops: Loops) -> bool:
    """Whether no step of an ordered nest's innermost loop reads or writes what another step of it writes."""
    (store,), inner = loops.stores, loops.variables[-1]
    gaps = [load.indices[0] - store.offset for load in loads_under(store.value) if load.label is store.buffer]
    apart = (gap == 0 or any(sizes.never_negative(way * gap - extent_of(inner)) for way in (1, -1)) for gap in gaps)
    return sizes.coefficient(store.offset, atom_of(inner)) == 1 and not reductions_in(loops.stores) and all(apart)


def _reads_like_a_product(reductions: Sequence[expr.Expr], column: Size, target: Target) -> bool:
    """Whether lanes along `column` read only whole vectors and single numbers, and lanes along a sum do not."""

    def is_orderly(variable: Size, root: expr.Expr) -> bool:
        return all(sizes.coefficient(load.indices[0], atom_of(variable)) in (0, 1) for load in loads_under(root))

    is_wide = target.typical(extent_of(column)) >= target.isa.lanes
    return is_wide and all(is_orderly(column, r) and not is_orderly(r.indices[-1], r) for r in reductions)


def _arrange(loops: Loops, target: Target) -> tuple[list[Size], Size | None, int]:
    """The loops, outermost first; the one that runs across lanes; how many outer ones may be split among threads."""
    variables, values = list(loops.variables), [store.value for store in loops.stores]
    if loops.ordered or not variables:
        return variables, variables[-1] if variables and _lanes_are_independent(loops) else None, 0
    if reductions := reductions_in(loops.stores):
        # Each reduction is computed once, outside the loops that it does not depend on.
        outer = [v for v in variables if any(atom_of(v) in r.variables for r in reductions)]
        inner = [v for v in variables if v not in outer]
        along = [r for r in reductions if target.typical(extent_of(r.indices[-1])) > SHORT_AXIS]
        if outer and not inner and _reads_like_a_product(reductions, outer[-1], target):
            along = []
        if not outer or any(contiguous_loads(r.indices[-1], r.args) for r in along):
            return outer + inner, inner[-1] if inner else None, len(outer)
        vector = max(reversed(outer), key=lambda v: contiguous_loads(v, reductions))
        return [*(v for v in outer if v != vector), vector, *inner], vector, len(outer)
    vector = variables[-1]
    # A transposition: with the axis that is read contiguously innermost, each cache line is fetched once.
    read = max(reversed(variables), key=lambda v: contiguous_loads(v, values))
    if not contiguous_loads(vector, values) and read != vector:
        return [*(v for v in variables if v != read), read], vector, len(variables) - 1
    return variables, vector, len(variables)


def _sharing_positions(loops: Loops) -> tuple[Loops, Size | None]:
    """Where planes are sampled at the same computed positions, a loop over a few of them, to run innermost."""
    loads = loads_under(*(store.value for store in loops.stores))
    positions = [source for load in loads for source in sizes.data_sources(load.indices[0])]
    moving = frozenset[sizes.Atom]().union(*(position.variables for position in positions))
    if loops.ordered or reductions_in(loops.stores) or len(list(expr.walk(*positions))) < _COSTLY_POSITIONS:
        return loops, None
    for place, plane in reversed(list(enumerate(loops.variables[:-1]))):
        if atom_of(plane) not in moving and atom_of(loops.variables[-1]) in moving:
            if not isinstance(extent := extent_of(plane), int):
                return loops, plane
            # Planes whose size is round, or may be, fall in the same sets of the cache and crowd each other out.
            area = sizes.coefficient(loops.stores[0].offset, atom_of(plane))
            most = 16 if isinstance(area, int) and area % 256 else 5
            few = next((n for n in range(most, 1, -1) if extent % n == 0), extent)
            high, low = sizes.index("planes", extent // few), sizes.index("plane", few)
            variables = loops_of(replaced(loops.variables, place, high, low))
            return Loops(variables, substituted(loops.stores, {atom_of(plane): high * few + low})), low
    return loops, None


def _work_inside(order: Sequence[Size], stores: Sequence[Store], depth: int) -> Size:
    """Roughly the operations in one pass of the loops from `depth` inward."""
    inner = [atom_of(v) for v in order[depth:]]
    work = sizes.product(a.args[0] for a in inner) * sum(1 + len(list(expr.walk(s.value))) for s in stores)
    for r in reductions_in(stores):
        spanned = [*(a for a in inner if a in r.variables), *map(atom_of, r.indices)]
        work += sizes.product(a.args[0] for a in spanned) * len(list(expr.walk(r)))
    return work


def store_all(k: Emitter, stores: Sequence[Store]) -> None:
    """Stores whose lanes interleave in memory become one contiguous store."""
    first, lanes, count = stores[0], k.lanes, len(stores)
    adjacent = all(s.buffer is first.buffer and s.offset - first.offset == n for n, s in enumerate(stores))
    if count == 1 or not adjacent or lanes.variable is None or sizes.coefficient(first.offset, lanes.variable) != count:
        for store in stores:
            k.store(store)
        return
    parts = [k.value(s.value).spread(lanes.count) for s in stores]
    while len(parts) > 1:
        pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
        parts = [a.shuffled(range(2 * a.lanes), b) for a, b in pairs]
    places = range(count * lanes.count)
    woven = parts[0].shuffled([p % count * lanes.count + p // count for p in places])
    mask = None if lanes.mask is None else lanes.mask.shuffled([p // count for p in places])
    (k.pointer(first.buffer) + k.size(first.offset)).store(woven, mask)


def _widest(loops: Loops, vector: Size, innermost: bool, target: Target) -> int:
    """Several vectors at once overlap the latency of a reduction, or share the index arithmetic of a window."""
    lanes, values = target.isa.lanes, [s.value for s in loops.stores]
    loads = loads_under(*values)
    contiguous = all(sizes.coefficient(load.indices[0], atom_of(vector)) in (0, 1) for load in loads)
    windowed = any(e.op == "when" and atom_of(vector) not in sizes.variables(e.indices[0]) for e in expr.walk(*values))
    across_reduction = any(atom_of(vector) in r.variables for r in reductions_in(loops.stores))
    if contiguous and (across_reduction or (windowed and innermost)) and isinstance(extent := extent_of(vector), int):
        return next((lanes * n for n in (CHAINS, 2) if extent % (lanes * n) == 0), lanes)
    return lanes


def _keeping_terms(loops: Loops, outer: Sequence[Size], inner: Size, k: Emitter) -> Loops:
    """A softmax needs each term of its sum again. The output holds the terms meanwhile, so each is computed once."""
    store, along = loops.stores[0], atom_of(inner)
    kept = expr.load(store.buffer, store.buffer.dtype, store.offset)

    def reading_back(term: expr.Expr) -> expr.Expr:
        return expr.replaced(store.value, term, kept)

    def sums_in(value: expr.Expr) -> list[expr.Expr]:
        return [e for e in hoistable([value], lambda e: e.op == "reduce") if e.args[0].op == "exp"]

    for total in sums_in(store.value):
        (body,), step = total.args, total.indices[0]
        once_a_row = along not in total.variables and total.variables.issuperset(map(atom_of, outer))
        if once_a_row and [*map(extent_of, total.indices)] == [extent_of(inner)] and body.dtype == kept.dtype:
            value = reading_back(expr.substitute(body, {atom_of(step): inner}))
            if kept in loads_under(value) and total in sums_in(value):
                k.kept_terms[total] = Store(store.buffer, expr.substitute(kept, {along: step}).indices[0], body)
                return Loops(loops.variables, (replace(store, value=value),))
    return loops


def loop_kernel(loops: Loops, target: Target) -> Code:
    loops, plane = _sharing_positions(tidy(loops, target.typical))
    order, vector, parallel = _arrange(loops, target)
    if plane is not None:
        order, vector, parallel = (
            [*(v for v in loops.variables if v != plane), plane],
            loops.variables[-1],
            len(order) - 1,
        )
    widest = 1 if vector is None else _widest(loops, vector, vector == order[-1], target)
    k = Emitter(target)
    outer, inner = order[:parallel], order[parallel:]
    if reductions_in(loops.stores) and not loops.ordered and vector in inner:
        row = target.typical(sizes.product(map(extent_of, inner))) * loops.stores[0].buffer.dtype.itemsize
        if outer and row <= target.isa.cache // 8:  # Several passes over a row would leave memory idle.
            k.ahead = {atom_of(outer[-1]): outer[-1] + 1}
        if len(inner) == len(loops.stores) == 1:
            loops = _keeping_terms(loops, outer, inner[0], k)

    is_plain = vector is not None and vector == order[-1] and not (loops.ordered or k.kept_terms)
    interior = interior_of(loops.stores, order[-1], target) if is_plain else None

    def nest(depth: int, start: Register | int = 0, count: Register | int | None = None) -> None:
        k.hoist(s.value for s in loops.stores if not loops.ordered)
        if depth == len(order):
            store_all(k, loops.stores)
            return
        variable = order[depth]
        count = k.extent(extent_of(variable)) if count is None else count
        if interior and variable == vector:
            interior.loop(k, start, count, widest, partial(store_all, k))
        else:
            k.vector_loop(variable, start, count, widest if variable == vector else 1, lambda _: nest(depth + 1))

    # A task is a stretch of one loop, at one position of the loops outside it.
    enough = (d for d in reversed(range(parallel)) if target.typical(_work_inside(order, loops.stores, d)) >= TASK_WORK)
    split = next(enough, 0)
    nonempty = sizes.less(0, sizes.product(map(extent_of, order)))
    if not parallel:
        nest(0)
        return k.finish(nonempty)
    extent, unit = extent_of(order[split]), widest if order[split] == vector else 1
    stretch = sizes.round_up(
        sizes.ceildiv(TASK_WORK, sizes.maximum(_work_inside(order, loops.stores, split + 1), 1)), unit
    )
    stretches = sizes.ceildiv(extent, stretch)
    place = sizes.index("stretch", stretches)
    k.bind_all([*order[:split], place], k.task)
    if stretches == 1:
        nest(split)
    else:
        start = k.size(place * stretch)
        even = isinstance(stretch, int) and extent % stretch == 0
        nest(split, start, k.extent(stretch) if even else (k.size(extent) - start).at_most(k.size(stretch)))
    return k.finish(sizes.product(map(extent_of, order[:split])) * stretches * nonempty)
