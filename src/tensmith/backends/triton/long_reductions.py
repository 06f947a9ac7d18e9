"""Spreads a reduction of a few long rows over many blocks: each takes a part of a row, and a join follows."""

from dataclasses import dataclass, replace

from tensmith.backends.loop_nests import atom_of, extent_of, reductions_in
from tensmith.backends.triton.indexing import count_of, offset_of
from tensmith.graph import expr, sizes
from tensmith.graph.expr import Expr
from tensmith.graph.sizes import Shape, Size
from tensmith.schedule.storage import Buffer, Store
from tensmith.schedule.work import Loops

# A join takes that many in one sweep.
MOST_PARTS = 512


@dataclass(frozen=True)
class Split:
    wanted: Size  # Parts of each row.
    unit: int  # A part is a multiple of this many terms.
    condition: Size  # At other sizes the parts take no memory.

    def parts(self, count: Size) -> Size:
        return sizes.clamp(sizes.minimum(self.wanted, sizes.ceildiv(count, self.unit)), 1, MOST_PARTS)

    def stored(self, reduction: Expr, rows: Shape) -> tuple[Loops, Buffer]:
        """The loops that reduce each part of each row, into a buffer of rows by parts."""
        kind, count, extents = reduction.label, count_of(reduction.indices), tuple(map(extent_of, reduction.indices))
        part = sizes.index("part", parts := self.parts(count))
        length = self.unit * sizes.maximum(sizes.ceildiv(sizes.ceildiv(count, self.unit), parts), 1)

        def term(place: Size) -> Expr:
            offset = part * length + place
            position = dict(zip(map(atom_of, reduction.indices), sizes.unflatten(offset, extents), strict=True))
            beyond = expr.neutral(kind, reduction.dtype)
            return expr.when(sizes.less(offset, count), expr.substitute(reduction.args[0], position), beyond)

        partial = Buffer(reduction.dtype, (self.condition * count_of(rows), parts))
        store = Store(partial, offset_of(rows) * parts + part, expr.reduce(kind, (length,), term))
        return Loops((part, *rows), (store,)), partial


def joined(kind: str, partial: Buffer, rows: Shape, count: Size) -> Expr:
    """Of the first `count` parts of a row."""

    def term(part: Size) -> Expr:
        stored = expr.load(partial, partial.dtype, offset_of(rows) * partial.shape[1] + part)
        return expr.when(sizes.less(part, count), stored, expr.neutral(kind, partial.dtype))

    return expr.reduce(kind, (min(int(sizes.bounds(partial.shape[1])[1]), MOST_PARTS),), term)


def can_be_split(loops: Loops) -> bool:
    """A reduction under a `when` may read out of range where it is not chosen."""
    choices = (e for e in expr.walk(*(store.value for store in loops.stores)) if e.op == "when")
    return not any(part.op == "reduce" for choice in choices for part in expr.walk(choice))


def in_stages(loops: Loops, split: Split) -> list[Loops]:
    """Inner reductions come first, as a variance needs its mean. The last stage makes the stores."""
    stages: list[Loops] = []
    results: dict[Expr, Expr] = {}
    own = set(map(atom_of, loops.variables))

    def staged(e: Expr) -> Expr:
        if e.op != "reduce" or sizes.bounds(count_of(e.indices))[1] <= split.unit:
            return e
        if e not in results and all(v in own for v in e.variables if v.op == "index"):
            rows = tuple(v for v in loops.variables if atom_of(v) in e.variables)
            parts, partial = split.stored(e, rows)
            whole = Buffer(e.dtype, partial.shape[:1])
            joining = Store(whole, offset_of(rows), joined(e.label, partial, rows, partial.shape[1]))
            stages.extend([parts, Loops(rows, (joining,))])
            results[e] = expr.load(whole, e.dtype, joining.offset)
        return results.get(e, e)

    stores = tuple(replace(store, value=expr.rewrite(store.value, staged)) for store in loops.stores)
    # If each result is stored just once, the last join need not be a kernel of its own.
    if stages and stages[-1].variables == loops.variables and not reductions_in(stores):
        last, (joining,) = list(results.values())[-1], stages.pop().stores
        stores = tuple(replace(store, value=expr.replaced(store.value, last, joining.value)) for store in stores)
    return [*stages, Loops(loops.variables, stores)]
