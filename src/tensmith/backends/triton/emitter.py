"""Writes a kernel: turns expressions and stores into operations on tiles."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tensmith.backends.cpu.approximations import spelled_out
from tensmith.backends.loop_nests import hoistable
from tensmith.backends.triton import tf32
from tensmith.backends.triton.abi import Code, Target, power_of_two
from tensmith.backends.triton.indexing import Indexer, count_of
from tensmith.backends.triton.primitives import across_columns, constant, primitive, template, type_name
from tensmith.backends.triton.writer import COLUMNS, ROWS, Term
from tensmith.graph import expr, sizes
from tensmith.graph.dtypes import BFLOAT16, BOOL, FLOAT32, INT8, DType
from tensmith.graph.expr import Expr
from tensmith.graph.sizes import Size
from tensmith.runtime.device.kernels import FAULT_WORDS
from tensmith.schedule.storage import Store

BOTH = frozenset([ROWS, COLUMNS])
# Among what is known: the lanes that the enclosing `when`s have chosen.
_CHOSEN = "chosen"
# A lane's sum of this many terms is off by at most 3e-5 of their size. One that may be longer is compensated.
LONG_SUM = 512


def _is_zero(e: Expr) -> bool:
    return e.op == "const" and not any(e.label)


def _reads_zero_if_masked(e: Expr) -> bool:
    if e.op == "when":
        return _is_zero(e.args[1]) and _reads_zero_if_masked(e.args[0])
    return e.op == "load" or (e.op == "cast" and _reads_zero_if_masked(e.args[0]))


def if_only(condition: Expr, value: Expr) -> Expr:
    """As the value of a store, which leaves the element alone where the condition fails."""
    return expr.make("if_only", value.dtype, (condition, value))


def raised_to(value: Expr) -> Expr:
    """As the value of a store of integers, which keeps the greatest that any block gives."""
    return expr.make("raised_to", value.dtype, (value,))


class Emitter(Indexer):
    def __init__(self, target: Target, widest: int = 1) -> None:
        """Reductions take up to `widest` terms at a time along the columns, if those are free."""
        super().__init__(target)
        self.widest = widest
        self._blamed: list[str] = []

    def finish(self, tasks: Size, warps: int, stages: int = 1, detail: str = "") -> Code:
        lines, arguments = tuple(self.w.lines), (self.reach, *self.parameters)
        return Code(arguments, tasks, tuple(self._blamed), detail, lines, warps, stages)

    def width_for(self, variables: Sequence[Size]) -> int:
        return power_of_two(self.target.typical(count_of(variables)), 16, self.widest)

    def hoist(self, roots: Iterable[Expr], everything: bool = False) -> None:
        """Computes, ahead of a loop, the reductions that it does not change, or `everything` if it is sure to run.

        Triton moves the rest itself, but moves no load out of a loop that stores.
        """

        def ready(e: Expr) -> bool:
            is_wanted = everything or e.op == "reduce"
            return e in self.known or (is_wanted and all(v.op != "index" or v in self.known for v in e.variables))

        for e in hoistable(roots, ready):
            self.value(e)

    def value(self, e: Expr) -> Term:
        if e not in self.known:
            self.known[e] = self._compute(e)
        return self.known[e]

    def _compute(self, e: Expr) -> Term:
        match e.op:
            case "const":
                return constant(self.w, e)
            case "size":
                return self.w("{}.to(tl.int64)", self.unwrapped(e.indices[0]))
            case "load":
                return self.value(self._as_stored(e).to(FLOAT32)) if e.label in self.target.narrowed else self._load(e)
            case "when":
                return self._choose(e)
            case "checked":
                return self._checked(e)
            case "reduce":
                return self._reduce(e)
            case "bitcast":
                return self.w(f"{{}}.to({type_name(e.dtype)}, bitcast=True)", self.value(e.args[0]))
            case "cast":
                # The interpreter's own conversion to bfloat16 truncates.
                if self.target.hardware.interpreted and BFLOAT16 in (e.dtype, e.args[0].dtype):
                    bitwise = spelled_out(e)
                    assert bitwise is not None
                    return self.value(bitwise)
                return self.w("{} != 0" if e.dtype == BOOL else f"{{}}.to({type_name(e.dtype)})", self.value(e.args[0]))
        return primitive(self.w, e.op, e.args[-1].dtype, *map(self.value, e.args))

    def _as_stored(self, load: Expr) -> Expr:
        buffer = self.target.narrowed.get(load.label, load.label)
        return expr.load(buffer, buffer.dtype, *load.indices)

    def _chosen(self) -> list[Term]:
        return [self.known[_CHOSEN]] if _CHOSEN in self.known else []

    def in_range(self, axes: Iterable[int]) -> list[Term]:
        return [mask for axis in sorted(axes) if (mask := self.spans[axis][1])]

    def within_columns(self, term: Term, beyond: Term) -> Term:
        return next((self.w("tl.where({}, {}, {})", mask, term, beyond) for mask in self.in_range([COLUMNS])), term)

    def filled(self, term: Term, axes: frozenset[int]) -> Term:
        """Spanning at least these axes."""
        if axes <= term.axes:
            return term
        return self.w(f"tl.broadcast_to({{}}, {self.shape(axes | term.axes)})", term, axes=axes | term.axes)

    def _masked(self, pointer: Term, conditions: list[Term], axes: frozenset[int] = frozenset()) -> tuple[Term, str]:
        """A pointer with as many lanes as it needs, and the argument that keeps the others away from memory."""
        axes = axes.union(pointer.axes, *(c.axes for c in conditions))
        conditions = self.in_range(axes) + conditions
        return self.filled(pointer, axes), f", mask={self.joined('&', conditions)}" if conditions else ""

    def _address(self, load: Expr, axes: frozenset[int] = frozenset()) -> tuple[Term, str]:
        offset = load.indices[0]
        # A bad index is replaced by 0, which an empty axis lacks too.
        indexed = sorted((v for v in sizes.variables(offset) if v.op == "data"), key=lambda v: v.digest)
        exists = sizes.all_of(*(sizes.less(0, v.args[0]) for v in indexed))
        pointer = self.w("{} + {}", self.parameter(load.label), self.size(offset))
        return self._masked(pointer, self._chosen() + ([] if exists == 1 else [self.holds(exists)]), axes)

    def _load(self, e: Expr) -> Term:
        pointer, mask = self._address(e)
        loaded = self.w(f"tl.load({{}}{mask}{mask and ', other=0'})", pointer)
        return self.w("{} != 0", loaded) if e.dtype == BOOL else loaded

    def store(self, store: Store) -> None:
        if store.value.op == "if_only":
            with self.scope():
                self.known[_CHOSEN] = self.value(store.value.args[0])
                return self.store(replace(store, value=store.value.args[1]))
        is_atomic = store.value.op == "raised_to"
        place = self._as_stored(expr.load(store.buffer, store.buffer.dtype, store.offset))
        value = self.value(store.value.args[0] if is_atomic else store.value.to(place.dtype))
        pointer, mask = self._address(place, value.axes)
        if is_atomic:
            return self.w.line(f'tl.atomic_max({pointer}, {self.filled(value, pointer.axes)}{mask}, sem="relaxed")')
        return self.w.line(f"tl.store({pointer}, {value}{'.to(tl.uint8)' if place.dtype == BOOL else ''}{mask})")

    def _choose(self, e: Expr) -> Term:
        condition = self.holds(e.indices[0])

        def side(arg: Expr, chosen: str) -> Term:
            if not any(part.op in ("load", "checked") for part in expr.walk(arg)):
                return self.value(arg)
            with self.scope():
                self.known[_CHOSEN] = self.joined("&", [*self._chosen(), self.w(chosen, condition)])
                return self.value(arg)

        # A masked load that feeds a product directly can be fetched ahead.
        if _reads_zero_if_masked(e) and not any(part in self.known for part in expr.walk(e.args[0])):
            return side(e.args[0], "{}")
        return self.w("tl.where({}, {}, {})", condition, side(e.args[0], "{}"), side(e.args[1], "{} == 0"))

    def _checked(self, e: Expr) -> Term:
        given, extent = self.value(e.args[0]), self.w("{}.to(tl.int64)", self.typed(self.unwrapped(e.indices[0])))
        wrapped = self.w("tl.where({0} < 0, {0} + {1}, {0})", given, extent) if len(e.indices) == 1 else given
        bad = self.w("({0} < 0) | ({0} >= {1})", wrapped, extent)
        for word, noted in enumerate((self.w("{} + 1", extent), given), FAULT_WORDS * len(self._blamed)):
            pointer, mask = self._masked(self.w("faults + {}", word), [*self._chosen(), bad])
            self.w.line(f"tl.store({pointer}, {noted}{mask})")
        self._blamed.append(e.label)
        return self.w("tl.where({}, 0, {})", bad, wrapped)

    def _reduce(self, e: Expr) -> Term:
        body, kind, count = e.args[0], e.label, count_of(e.indices)
        self.hoist([body])
        start, combine = self.value(expr.neutral(kind, e.dtype)), template(kind, e.dtype)
        bound = (self.known[v] for v in e.variables if v.op == "index")
        axes = frozenset[int]().union(*(term.axes for term in (*bound, *self._chosen())))
        if self.widest == 1 or COLUMNS in self.spans or kind == "mul":
            total = self.w.variable(self.filled(start, axes).text, axes)
            with self.loop(e.indices):
                self.w.line(f"{total} = {combine.format(total, self.value(body))}")
            return total
        width, axes = self.width_for(e.indices), axes | {COLUMNS}

        def terms() -> Term:
            return self.within_columns(self.filled(self.value(body), axes), start)

        if isinstance(count, int) and count <= width:
            with self.sweep(COLUMNS, e.indices, width):
                total = terms()
        else:
            with self.scope():
                self.spans[COLUMNS] = width, None
                total = self.w.variable(self.filled(start, axes).text, axes)
            is_long = kind == "add" and e.dtype == FLOAT32 and sizes.bounds(count)[1] > LONG_SUM * width
            excess = self.w.variable(total.text, axes) if is_long else None
            with self.sweep(COLUMNS, e.indices, width):
                if excess:
                    self._add_compensated(total, excess, terms())
                else:
                    self.w.line(f"{total} = {combine.format(total, terms())}")
        return across_columns(self.w, kind, e.dtype, total)

    def _add_compensated(self, total: Term, excess: Term, term: Term) -> None:
        """Kahan's step: what rounding added to the total comes off the next term, unless it is not finite."""
        part = self.w.variable(f"{term} - {excess}")
        added = self.w.variable(f"{total} + {part}")
        error = self.w.variable(f"({added} - {total}) - {part}")
        self.w.line(f"{excess} = tl.where({error} - {error} == 0, {error}, 0.0)")
        self.w.line(f"{total} = {added}")

    def _converted(self, e: Expr, dtype: DType) -> Expr:
        if e.op == "when":
            return expr.when(e.indices[0], *(self._converted(side, dtype) for side in e.args))
        return (self._as_stored(e) if e.op == "load" else e).to(dtype)

    def as_operand(self, element: Expr, dtype: DType) -> Expr:
        return tf32.rounded(element) if dtype == FLOAT32 and self.target.precision == "tf32" else element.to(dtype)

    def factor(self, element: Expr, dtype: DType) -> Term:
        """A whole tile of one side of a product, with zeros out of range."""
        element = self._converted(element, dtype)
        tile = self.value(self.as_operand(element, dtype))
        if (tile.axes != BOTH or not _reads_zero_if_masked(element)) and (masks := self.in_range(BOTH)):
            tile = self.w("tl.where({}, {}, {})", self.joined("&", masks), tile, self.value(expr.const(0, dtype)))
        return self.filled(tile, BOTH)

    def product(self, a: Term, b: Term, dtype: DType, start: Term | None = None) -> str:
        """`start` + a @ b, summed in float32 or, for int8, in int32."""
        hardware, onto = self.target.hardware, f", {start}" if start else ""
        if dtype == INT8 and hardware.tensor_cores:
            return f"tl.dot({a}, {b}{onto}, out_dtype=tl.int32)"
        if dtype == FLOAT32 and hardware.interpreted and self.target.is_plain:
            zeros = f"tl.full(({a}.shape[0], {b}.shape[1]), 0, tl.float32)"
            return f"orderless_dot({a}, {b}, {start or zeros})"
        if dtype == INT8 or (dtype == BFLOAT16 and hardware.interpreted):
            a, b = (self.w("{}.to(tl.float32)", x) for x in (a, b))
        if dtype == INT8:  # Exact, since a tile is too shallow for its sums to pass 2**24.
            return f'{start or 0} + tl.dot({a}, {b}, input_precision="ieee").to(tl.int32)'
        return f'tl.dot({a}, {b}{onto}, input_precision="{"tf32" if self.target.precision == "tf32" else "ieee"}")'
