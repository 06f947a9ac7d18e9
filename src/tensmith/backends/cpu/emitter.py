"""Writes a kernel: turns sizes, expressions and stores into instructions, for scalars or across vector lanes."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

from tensmith.backends.cpu.abi import CACHE_LINE, Code, Target
from tensmith.backends.cpu.approximations import SINE_RANGE, sine_within_range, spelled_out
from tensmith.backends.cpu.halves import readable, rounded_to_bfloat16, widened
from tensmith.backends.cpu.language import WORD, Function, Number, Pointer, Register, Variable
from tensmith.backends.cpu.primitives import across_lanes, floor_division, primitive
from tensmith.backends.loop_nests import conjuncts, contiguous_loads, extent_of, grouped_terms, hoistable, loops_of
from tensmith.graph import expr, sizes
from tensmith.graph.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, FLOATS, HALVES, INT32, DType
from tensmith.graph.expr import Expr
from tensmith.graph.sizes import Atom, Size
from tensmith.runtime.call import BASES, FAULT_CHECK, FAULT_EXTENT, FAULT_VALUE, TURN
from tensmith.runtime.program import ALIGNMENT
from tensmith.schedule.storage import Buffer, Store
from tensmith.schedule.work import computed

# A running float sum loses accuracy with its length, so long ones start afresh this often and add up the parts.
SUM_BLOCK = 1024
# Independent vectors that hide the four cycles of latency of an addition.
CHAINS = 4


@dataclass(frozen=True)
class Lanes:
    """A loop variable that takes consecutive values across a vector. At least one lane is always active."""

    variable: Atom | None = None
    count: int = 1
    mask: Register | None = None


def _follows_product(e: Expr) -> bool:
    return any(part.op == "computed" for part in expr.walk(e))


def _has_steps(value: Expr) -> bool:
    """Whether it rounds or compares a float sum, so that a last digit could decide the result."""
    parts = list(expr.walk(value))
    steps = ("floor", "ceil", "round", "rem", "lt", "le", "eq")
    return computed(FLOAT32) in parts and any(
        e.op in steps or (e.op == "cast" and e.dtype not in FLOATS) for e in parts
    )


class Emitter:
    def __init__(self, target: Target) -> None:
        self.target, self.isa = target, target.isa
        self.f = Function(5)
        arguments, call, self.task, self.previous_task, self._scratch = self.f.parameters
        self._table, self._call = arguments.pointer(WORD), call.pointer(WORD)
        self.f.end_entry()
        self._arguments: dict[Size | Buffer, Any] = {}
        self._relocated: dict[Buffer, Pointer] = {}
        self._words = 0
        self._scratch_bytes: Size = 0
        self._blamed: dict[str, int] = {}
        self._callees: dict[str, str] = {}
        # What has been computed at places that every path to here passes through.
        self._known: ChainMap[Any, Register] = ChainMap()
        self.lanes, self._may_fuse = Lanes(), not target.plain
        # Vector loads and stores also fetch the memory that they will touch once loop variables have these values.
        self.ahead: dict[Atom, Size] = {}
        self.kept_terms: dict[Expr, Store] = {}  # Where a reduction is to leave its terms.

    def finish(self, tasks: Size, detail: str = "") -> Code:
        arguments, blamed, text = tuple(self._arguments), tuple(self._blamed), self.f.text("kernel")
        return Code(arguments, tasks, blamed, detail, text, self._callees, scratch=self._scratch_bytes)

    @property
    def turn(self) -> Register:
        """In a kernel that is `repeated`, the number of the turn."""
        with self.f.at_entry():
            return self._call[TURN]

    def run(self, callee: tuple[str, str], *arguments: Register | Pointer | int) -> None:
        """Calls a shared function, given as its name and its IR."""
        self._callees[callee[0]] = callee[1]
        self.f.run(callee[0], *(a.address if isinstance(a, Pointer) else a for a in arguments))

    def pointer(self, buffer: Buffer) -> Pointer:
        if buffer in self._relocated:
            return self._relocated[buffer]
        if buffer not in self._arguments:
            with self.f.at_entry():
                base = self._call[self._table[self._words] + BASES]
                self._arguments[buffer] = (base + self._table[self._words + 1]).pointer(buffer.dtype)
            self._words += 2
        pointer: Pointer = self._arguments[buffer]
        return pointer

    def relocate(self, buffer: Buffer, start: Pointer) -> None:
        """From here on the buffer is taken to start there. It gets no memory of its own."""
        self._relocated[buffer] = start

    def opens_run(self, length: Size) -> Register:
        """Tasks come in runs that share what they prepare in scratch memory: whether this thread has yet to do so."""
        each = self.size(length)
        return (self.previous_task < 0) | ~(self.previous_task // each).equals(self.task // each)

    def scratch(self, count: Size, dtype: DType = FLOAT32) -> Pointer:
        """Memory of this thread's own."""
        start = self._scratch_bytes
        self._scratch_bytes += sizes.round_up(count * dtype.itemsize, ALIGNMENT)
        return (self._scratch + self.size(start)).pointer(dtype)

    def _argument(self, size: Size) -> Register:
        if isinstance(size, int):
            return self.f.constant(size)
        if size not in self._arguments:
            with self.f.at_entry():
                self._arguments[size] = self._table[self._words]
            self._words += 1
        register: Register = self._arguments[size]
        return register

    @contextmanager
    def scope(self, lanes: Lanes | None = None) -> Iterator[None]:
        outer = self._known, self.lanes
        self._known, self.lanes = self._known.new_child(), lanes or self.lanes
        yield
        self._known, self.lanes = outer

    def bind(self, variable: Size, value: Register) -> None:
        """Gives a loop variable its value: in the first lane, if it runs across lanes."""
        if atom := sizes.as_atom(variable):
            self._known[atom, False] = value

    def bind_all(self, variables: Sequence[Size], offset: Register) -> None:
        """Gives loop variables the position at a row-major offset."""
        variables = loops_of(variables)
        for variable in reversed(variables[1:]):
            extent = self.size(extent_of(variable))
            self.bind(variable, offset % extent)
            offset = offset // extent
        for variable in variables[:1]:
            self.bind(variable, offset)

    def bind_computed(self, value: Register) -> None:
        """Takes the bits of the sums, whether the epilogue reads them as floats or as integers."""
        for dtype in (FLOAT32, INT32):
            self._known[computed(dtype)] = value.converted("bitcast", dtype)

    @contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        with self.f.when(condition), self.scope():
            yield

    @contextmanager
    def loop(self, start: Number, end: Number, step: Number = 1, variable: Size = 0) -> Iterator[Register]:
        with self.f.loop(start, end, step) as counter, self.scope():
            self.bind(variable, counter)
            yield counter

    @contextmanager
    def loops(self, variables: Sequence[Size]) -> Iterator[None]:
        """A nest over the whole extents of loop variables."""
        with ExitStack() as nest:
            for variable in loops_of(variables):
                nest.enter_context(self.loop(0, self.size(extent_of(variable)), variable=variable))
            yield

    def vector_loop(
        self,
        variable: Size,
        start: Register | int,
        count: Register | int,
        widest: int,
        body: Callable[[Register], None],
    ) -> None:
        """Runs `body(offset from start)` over `count` values: `widest` at a time, then by vectors, the last masked."""
        atom, done = sizes.as_atom(variable), self.f.constant(0)

        def step(offset: Register, lanes: int, mask: Register | None = None) -> None:
            with self.scope(Lanes(atom, lanes, mask) if lanes > 1 else None):
                self.bind(variable, offset + start)
                body(offset)

        widest = widest if atom else 1
        narrow = min(widest, self.isa.lanes)
        if isinstance(count, int):
            place = 0
            for lanes in dict.fromkeys((widest, narrow)):
                if whole := (count - place) // lanes * lanes:
                    with self.loop(place, place + whole, lanes) as offset:
                        step(offset, lanes)
                place += whole
            if rest := count - place:
                lanes = 1 << (rest - 1).bit_length()
                step(done + place, lanes, None if lanes == rest else self.f.first_lanes(rest, lanes))
            return
        for lanes in dict.fromkeys((widest, narrow)):
            end = count & -lanes
            with self.loop(done, end, lanes) as offset:
                step(offset, lanes)
            done = end
        if narrow > 1:
            with self.when(done < count):
                step(done, narrow, self.f.first_lanes(count - done, narrow))

    def varies(self, item: Size | Expr | Atom) -> bool:
        return not isinstance(item, int) and self.lanes.variable in item.variables

    def size(self, size: Size, across: bool = False) -> Register:
        """The value in the first lane, or with `across` in every lane if they differ."""
        parts = [
            reduce(Register.__mul__, (self._atom(a, across) for a in moving), self._argument(fixed))
            for moving, fixed in grouped_terms(size).items()
        ]
        return reduce(Register.__add__, sorted(parts, key=lambda part: part.lanes))

    def extent(self, size: Size) -> Register | int:
        return size if isinstance(size, int) else self.size(size)

    def holds(self, condition: Size) -> Register:
        """Where it can, it compares the numbers of the lanes with one limit, which takes no arithmetic across them."""
        atom, count = sizes.as_atom(condition), self.lanes.count
        if self.varies(condition) and len(parts := conjuncts(condition)) > 1:
            return reduce(Register.__and__, map(self.holds, parts))
        if atom and atom.op == "nonnegative" and (step := self._short_step(atom.args[0])):
            reach = abs(step) * count
            first = self.size(atom.args[0]).at_least(-reach).at_most(reach).to(INT32)
            return self.f.counting(count, INT32) * -step <= first
        return self.size(condition, across=True).to(BOOL)

    def _short_step(self, size: Size) -> int:
        """By how much it changes from lane to lane, if that is a small number. Else 0."""
        step = sizes.coefficient(size, self.lanes.variable) if self.lanes.variable else None
        return step if isinstance(step, int) and abs(step) < 1 << 16 else 0

    def _atom(self, atom: Atom, across: bool) -> Register:
        across = across and self.varies(atom)
        if (atom, across) not in self._known:
            self._known[atom, across] = self._compute_atom(atom, across)
        return self._known[atom, across]

    def _compute_atom(self, atom: Atom, across: bool) -> Register:
        if atom.op == "index":
            return self._known[atom, False] + self.f.counting(self.lanes.count)
        if atom.op == "data":
            return self.value(atom.label)
        a, *rest = (self.size(arg, across) for arg in atom.args)
        if atom.op in ("div", "mod"):
            divisor = atom.args[1]
            if not (sizes.never_negative(atom.args[0]) and sizes.never_negative(divisor)):
                return floor_division(a, rest[0])[atom.op == "mod"]
            safe = rest[0] if isinstance(divisor, int) else rest[0].at_least(1)
            return a // safe if atom.op == "div" else a % safe
        if atom.op in ("min", "max"):
            return primitive(atom.op, a, *rest)
        if atom.op == "select":
            return a.to(BOOL).choose(*rest)
        return {"nonnegative": a >= 0, "zero": a.equals(0)}[atom.op].to(WORD)

    def hoist(self, roots: Iterable[Expr]) -> None:
        """Computes, ahead of a loop, all that does not depend on variables that are still unbound."""

        def ready(e: Expr) -> bool:
            bound = all(v.op != "index" or (v, False) in self._known for v in e.variables)
            return e in self._known or (bound and not _follows_product(e))

        for e in hoistable(roots, ready):
            self.value(e)

    def value(self, e: Expr) -> Register:
        if e not in self._known:
            self._known[e] = self._compute(e)
        return self._known[e]

    def _compute(self, e: Expr) -> Register:
        match e.op:
            case "const":
                return self.f.constant(int(e.value.view("i2")) if e.dtype in HALVES else e.value, e.dtype)
            case "size":
                return self.size(e.indices[0], across=True)
            case "load":
                return self._load(self.pointer(e.label), e.indices[0])
            case "when":
                return self._choose(e)
            case "checked":
                return self._checked(e)
            case "reduce":
                return self._reduce(e)
            case "bitcast":
                return self.value(e.args[0]).converted("bitcast", e.dtype)
            case "cast" if e.args[0].dtype == FLOAT16 == readable(FLOAT16, self.isa):
                return widened(self.value(e.args[0]))
            case "cast" if e.dtype == BFLOAT16 and e.args[0].dtype == FLOAT32 and self.isa.precision == "bf16":
                return rounded_to_bfloat16(self.value(e.args[0]), self.isa)
            case "sin" | "cos" if e.dtype == FLOAT32:
                return self._sine(e)
        if (simpler := spelled_out(e)) is not None:
            return self.value(simpler)
        if e.op == "add" and e.dtype == FLOAT32 and self._may_fuse:
            # After a product, which rounds in its own way, one rounding fewer changes nothing that can be relied on.
            for product, addend in (e.args, e.args[::-1]):
                if product.op == "mul" and _follows_product(e):
                    return self.value(expr.call("fma", *product.args, addend))
        operands = [self.value(arg) for arg in e.args]
        return operands[0].to(e.dtype) if e.op == "cast" else primitive(e.op, *operands)

    def _sine(self, e: Expr) -> Register:
        x, result = self.value(e.args[0]), Variable(self.value(sine_within_range(e.args[0], int(e.op == "cos"))))
        beyond = primitive("abs", x) > SINE_RANGE
        with self.f.when(beyond.any()):
            result.set(beyond.choose(primitive(e.op, x), result.get()))
        return result.get()

    def _is_contiguous(self, offset: Size) -> bool:
        return self.lanes.variable is not None and sizes.coefficient(offset, self.lanes.variable) == 1

    def _load(self, pointer: Pointer, offset: Size) -> Register:
        if not self.varies(offset):
            return pointer[self.size(offset)]
        if self._is_contiguous(offset):
            self._fetch_ahead(pointer, offset)
            return (pointer + self.size(offset)).load(self.lanes.count, self.lanes.mask)
        count, mask = self.lanes.count, self.lanes.mask
        if self._short_step(offset) == 2:
            # Two vectors that share an element end exactly where the last lane reads.
            first, half, halves = pointer + self.size(offset), count // 2, []
            for part in (0, 1):
                wanted = None if mask is None else mask.shuffled([part * half + n // 2 for n in range(count)])
                used = (self.f.counting(count, INT32) & 1).equals(part)
                halves.append((first + part * (count - 1)).load(count, None if wanted is None else wanted & used))
            return halves[0].shuffled([2 * n + n // half for n in range(count)], halves[1])
        if mask is None and (step := self._step(offset)) is not None:
            first = pointer + self.size(offset)
            return self.f.vector([first[step * lane] for lane in range(count)])
        # Loads that differ only in what all lanes share then take the same offsets out of a vector.
        shared = sizes.total(
            sizes.product(map(sizes.of_atom, atoms)) * n
            for atoms, n in sizes.terms(offset)
            if not any(map(self.varies, atoms))
        )
        return (pointer + self.size(shared)).gather(self.size(offset - shared, across=True), mask)

    def _fetch_ahead(self, pointer: Pointer, offset: Size) -> None:
        variables = sizes.variables(offset)
        # An index from data would have to be read, from beyond the end.
        if not variables.isdisjoint(self.ahead) and all(v.op != "data" for v in variables):
            later = pointer + self.size(sizes.substitute(offset, self.ahead))
            for lane in range(0, self.lanes.count, CACHE_LINE // pointer.dtype.itemsize):
                (later + lane).prefetch(level=2)

    def _step(self, offset: Size) -> Register | None:
        step = sizes.coefficient(offset, self.lanes.variable) if self.lanes.variable else None
        return None if step is None else self.size(step)

    def store(self, store: Store) -> None:
        self._may_fuse = not self.target.plain and not _has_steps(store.value)
        pointer, value = self.pointer(store.buffer), self.value(store.value).spread(self.lanes.count)
        if self.lanes.count == 1 or self._is_contiguous(store.offset):
            self._fetch_ahead(pointer, store.offset)
            (pointer + self.size(store.offset)).store(value, self.lanes.mask)
        else:
            pointer.scatter(self.size(store.offset, across=True), value, self.lanes.mask)

    def _is_masked_whole(self, load: Expr) -> bool:
        """Whether it touches no memory at all once no lane is active, and so needs no branch round it."""
        return self._short_step(load.indices[0]) in (1, 2) and not sizes.data_sources(load.indices[0])

    def _masked_load(self, e: Expr) -> Register:
        """What all lanes agree on is a branch. The rest is a mask, which the other rows of a window can use too."""
        (read, fill), lanes, parts = e.args, self.lanes, conjuncts(e.indices[0])
        chosen = self.holds(sizes.all_of(*filter(self.varies, parts)))
        mask = lanes.mask if chosen.lanes == 1 else chosen if lanes.mask is None else chosen & lanes.mask
        shared, result = (
            (part for part in parts if not self.varies(part)),
            Variable(self.value(fill).spread(lanes.count)),
        )
        with self.f.when(self.holds(sizes.all_of(*shared))), self.scope(replace(lanes, mask=mask)):
            result.set(chosen.choose(self.value(read), self.value(fill)))
        return result.get()

    def _choose(self, e: Expr) -> Register:
        read, fill = e.args
        if read.op == "load" and fill.op == "const" and self._is_masked_whole(read):
            return self._masked_load(e)
        condition, lanes = self.holds(e.indices[0]), self.lanes
        if not any(part.op in ("load", "checked") for part in expr.walk(*e.args)):
            return condition.choose(*map(self.value, e.args))
        result = Variable(self.f.constant(0, e.dtype, lanes.count if self.varies(e) else 1))
        for side, chosen in zip(e.args, (condition, ~condition), strict=True):
            if chosen.lanes > 1 and lanes.mask is not None:
                chosen = chosen & lanes.mask
            with self.f.when(chosen.any()), self.scope(replace(lanes, mask=chosen) if chosen.lanes > 1 else None):
                result.set(chosen.choose(self.value(side), result.get()))
        return result.get()

    def _checked(self, e: Expr) -> Register:
        given, extent = self.value(e.args[0]), self.size(e.indices[0])
        wrapped = (given < 0).choose(given + extent, given) if len(e.indices) == 1 else given
        bad = wrapped.binary("icmp uge", extent, BOOL)
        counted = bad & self.lanes.mask if bad.lanes > 1 and self.lanes.mask is not None else bad
        with self.f.when(counted.any()):
            check = self.f.constant(self._blamed.setdefault(e.label, len(self._blamed)) + 1)
            with self.f.when((self._call + FAULT_CHECK).replace_if(0, check)):
                self._call[FAULT_VALUE] = across_lanes(Register.at_least, counted.choose(given, -(2**63)))
                self._call[FAULT_EXTENT] = extent
        return bad.choose(0, wrapped)

    def _reduce(self, e: Expr) -> Register:
        body, kind = e.args[0], e.label
        # Lanes that the enclosing loops leave unused run along the reduction instead.
        own_lanes = not self.varies(e) and contiguous_loads(e.indices[-1], [body]) > 0
        typical = self.target.typical(extent_of(e.indices[-1]))
        widest = self.isa.lanes * (CHAINS if typical >= 2 * CHAINS * self.isa.lanes else 1) if own_lanes else 1
        start = self.value(expr.neutral(kind, e.dtype))

        def accumulate(total: Variable, part: Register) -> None:
            total.set(primitive(kind, total.get(), part))

        def run(variable: Size, first: Register | int, count: Register | int, total: Variable) -> None:
            sums = {total.lanes: total}
            if own_lanes:
                sums = {1 << n: Variable(start.spread(1 << n)) for n in range(widest.bit_length())}
            used: set[int] = set()

            def term(_: Register) -> None:
                part, mask = self.value(body), self.lanes.mask if own_lanes else None
                lanes = self.lanes.count if own_lanes else total.lanes
                used.add(lanes)
                if e in self.kept_terms:
                    self.store(self.kept_terms[e])
                accumulate(sums[lanes], part if mask is None else mask.choose(part, start))

            with self.scope(Lanes() if own_lanes else None):
                self.vector_loop(variable, first, count, widest, term)
            for lanes in sorted(used) if own_lanes else ():
                accumulate(total, across_lanes(partial(primitive, kind), sums[lanes].get()))

        def nest(variables: Sequence[Size]) -> Register:
            self.hoist([body])
            total = Variable(start.spread(self.lanes.count if self.varies(e) else 1))
            extent, block = self.extent(extent_of(variables[0])), SUM_BLOCK * widest
            if len(variables) > 1:
                with self.loop(0, extent, variable=variables[0]):
                    accumulate(total, nest(variables[1:]))
            elif kind == "add" and e.dtype in FLOATS and not (isinstance(extent, int) and extent <= block):
                # Narrow vectors make many parts. Where each is one number, adding them up in float64 costs nothing.
                parts = Variable(total.get().to(FLOAT64 if own_lanes else total.dtype))
                with self.loop(0, extent, block) as first:
                    part = Variable(start.spread(total.lanes))
                    run(variables[0], first, (first * -1 + extent).at_most(block), part)
                    accumulate(parts, part.get().to(parts.dtype))
                total.set(parts.get().to(total.dtype))
            else:
                run(variables[0], 0, extent, total)
            return total.get()

        return nest(e.indices)
