"""The tensors of a script: where their memory comes from, who holds it, and how loops slice and stack them.

Nothing is copied to pass a tensor on. Its block counts references, so carried values may swap places, pass through or
change their shapes. What leaves the script is written straight into an array of the host's where that is possible.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tensmith.backends.assembly import Kind
from tensmith.backends.cpu.script.writer import Cell, NotScriptable, Number, Writer
from tensmith.graph.arrays import DType
from tensmith.runtime.program import Stop
from tensmith.runtime.table import MOST_BYTES

Layout = tuple[DType, tuple[Number, ...]]


@dataclass(frozen=True, eq=False)
class Tensor:
    dtype: DType
    shape: tuple[Number, ...]
    cell: Cell
    number: int | None = None  # Among the host's arrays, if it is one that the script gives back.


@dataclass(frozen=True)
class Along:
    """A tensor as `outer` groups of `length` rows, each of `inner` bytes."""

    whole: Tensor
    axis: int
    outer: Number
    inner: Number

    @property
    def length(self) -> Number:
        return self.whole.shape[self.axis]

    @property
    def step_shape(self) -> tuple[Number, ...]:
        return self.whole.shape[: self.axis] + self.whole.shape[self.axis + 1 :]


class Tensors:
    def __init__(self, w: Writer) -> None:
        self.w = w
        self.stops: dict[Stop, int] = {}

    def stop(self, stop: Stop) -> int:
        return self.stops.setdefault(stop, len(self.stops))

    def bytes(self, dtype: DType, shape: Sequence[Number]) -> Number:
        count = self.w.product([*shape, dtype.itemsize])
        self.w.stop_if(MOST_BYTES, "<", count)
        return count

    def given(self, number: int, kind: Kind) -> Tensor:
        """One of the host's arrays, whose type and rank the host has checked."""
        dtype, shape = kind
        cells = [self.w.cell() for _ in shape]
        cell = self.w.result("array", cells[0] if cells else 0, number, len(cells))
        known = tuple(found if n is None else n for found, n in zip(cells, shape, strict=True))
        self.expect(Tensor(dtype, tuple(cells), cell), dtype, known)
        return Tensor(dtype, known, cell)

    def expect(self, x: Tensor, dtype: DType, shape: Sequence[Number]) -> None:
        if x.dtype != dtype or len(x.shape) != len(shape):
            raise NotScriptable
        for found, wanted in zip(x.shape, shape, strict=True):
            self.w.stop_if(found, "!=", wanted)

    def element(self, x: Tensor, place: int) -> Number:
        if x.dtype.kind not in "iub":
            raise NotScriptable
        value = self.w.result("read", x.cell, place, x.dtype.itemsize, x.dtype.kind == "i")
        return self.w.compute("min", value, 1) if x.dtype.kind == "b" else value

    def single(self, x: Tensor) -> Number:
        self.w.stop_if(self.w.product(x.shape), "!=", 1)
        return self.element(x, 0)

    def hold(self, x: Tensor, value: Cell) -> None:
        """Gives a tensor of one element a block, with this in it."""
        self.w.do("take", x.cell, 8)
        self.w.do("write", x.cell, value)

    def allocated(
        self, layouts: Sequence[Layout], numbers: Sequence[int | None], counts: Mapping[Layout, Number]
    ) -> list[Tensor]:
        """Blocks of those `counts` of bytes. But the host is asked for each tensor that has a number."""
        made = [Tensor(*each, self.w.cell(), number) for each, number in zip(layouts, numbers, strict=True)]
        self._provide(made, counts)
        return made

    def _provide(self, tensors: Sequence[Tensor], counts: Mapping[Layout, Number]) -> None:
        w, asked = self.w, dict[tuple[DType, tuple[int, ...]], list[int]]()
        for x in tensors:
            if x.number is not None:
                asked.setdefault((x.dtype, tuple(w.held(n).word for n in x.shape)), []).append(x.number)
        if asked:
            w.emit("stop", self.stop(Stop("arrays", arrays=tuple((*each, tuple(n)) for each, n in asked.items()))))
        for x in tensors:
            if x.number is None:
                w.do("take", x.cell, counts[x.dtype, x.shape])
            else:
                w.emit("array", x.cell, 0, x.number, 0)

    def exported(self, tensors: Sequence[Tensor], numbers: Sequence[int | None]) -> list[Tensor]:
        """Each that has a number, as the host's array of that number. It is copied there unless it was made there."""
        places = [n for n, x in enumerate(tensors) if numbers[n] not in (None, x.number)]
        layouts = [(tensors[n].dtype, tensors[n].shape) for n in places]
        copies = self.allocated(layouts, [numbers[n] for n in places], {})
        found = list(tensors)
        for n, copy in zip(places, copies, strict=True):
            self._copy(copy.cell, found[n].cell, self.bytes(copy.dtype, copy.shape))
            found[n] = copy
        return found

    def _copy(self, to: Number, source: Number, count: Number) -> None:
        self.w.do("copy", to, 0, source, 0, 1, count)

    def release(self, tensors: Iterable[Tensor]) -> None:
        for x in tensors:
            self.w.emit("count", x.cell, -1)

    def variable(self, kind: Kind) -> Tensor:
        """A place for one tensor after another."""
        return Tensor(kind[0], tuple(self.w.cell() if n is None else n for n in kind[1]), self.w.cell())

    def resize(self, variable: Tensor, shape: Sequence[Number]) -> None:
        if len(shape) != len(variable.shape):
            raise NotScriptable
        for own, n in zip(variable.shape, shape, strict=True):
            if not isinstance(own, Cell):
                self.w.stop_if(own, "!=", n)
            elif own != n:
                self.w.do("move", own, n)

    def assign(self, variables: Sequence[Tensor], values: Sequence[Tensor], owned: Sequence[Tensor]) -> None:
        """Each variable gets a reference to its value. Those to the `owned` tensors are passed on or released."""
        spare = list(owned)
        for variable, x in zip(variables, values, strict=True):
            if x.dtype != variable.dtype:
                raise NotScriptable
            self.resize(variable, x.shape)
            self.w.do("move", variable.cell, x.cell)
            if x in spare:
                spare.remove(x)
            else:
                self.w.emit("count", x.cell, 1)
        self.release(spare)

    def carry(self, state: Sequence[Tensor], values: Sequence[Tensor], owned: Sequence[Tensor]) -> None:
        """As `assign`, for variables that hold a reference already, and may be among the values."""
        changing = {old: x for old, x in zip(state, values, strict=True) if old is not x}
        # The references that they held go too, but only once the new ones are counted.
        saved = {old: replace(old, cell=self.w.variable(old.cell)) for old in changing}
        # A value's size may be a cell of a variable that changes first: it is that variable, or a Scan along it.
        taken = {n for x in changing.values() for n in x.shape}
        sizes: dict[Number, Number] = {
            n: self.w.variable(n) for old in changing for n in old.shape if isinstance(n, Cell) and n in taken
        }
        fixed = {
            x: replace(saved.get(x, x), shape=tuple(sizes.get(n, n) for n in x.shape))
            for x in (*changing.values(), *owned, *changing)
        }
        self.assign(list(changing), [fixed[x] for x in changing.values()], [fixed[x] for x in (*owned, *changing)])

    # A Loop does not know beforehand how many steps it will stack.

    def stack(self, step: Kind, length: Cell) -> Tensor:
        variable = self.variable(step)
        return replace(variable, shape=(length, *variable.shape))

    def append(self, stack: Tensor, x: Tensor, turn: Cell) -> None:
        w, count = self.w, self.bytes(x.dtype, x.shape)
        with w.when(turn, "==", 0):
            self.resize(stack, (turn, *x.shape))
            w.do("take", stack.cell, count)
        self.expect(x, stack.dtype, stack.shape[1:])
        used = w.compute("mul", turn, count)
        needed = w.compute("add", used, count)
        # Blocks come in powers of two, so each step is copied about once more.
        with w.when(w.result("capacity", stack.cell), "<", needed):
            larger = w.result("take", w.held(needed))
            self._copy(larger, stack.cell, used)
            self.release([stack])
            w.do("move", stack.cell, larger)
        self._copy(w.compute("add", stack.cell, used), x.cell, count)

    # A Scan does, and has its steps along any axis.

    def along(self, x: Tensor, axis: int) -> Along:
        axis %= len(x.shape)
        return Along(x, axis, self.w.product(x.shape[:axis]), self.w.product([*x.shape[axis + 1 :], x.dtype.itemsize]))

    def _row(self, x: Along, place: Number) -> tuple[Number, Number]:
        """Where a step starts, and the bytes from each of its rows to the next."""
        w = self.w
        start = w.compute("add", x.whole.cell, w.compute("mul", place, x.inner))
        return start, 0 if x.outer == 1 else w.compute("mul", x.length, x.inner)

    def slice(self, x: Along, place: Number) -> Tensor:
        """One step, with a reference. Where its elements lie together, it is a view."""
        w, (start, stride) = self.w, self._row(x, place)
        if x.outer == 1:
            w.emit("count", cell := w.held(start), 1)
        else:
            cell = w.result("take", w.held(w.compute("mul", x.outer, x.inner)))
            w.do("copy", cell, x.inner, start, stride, x.outer, x.inner)
        return Tensor(x.whole.dtype, x.step_shape, cell)

    def rows(self, step: Kind, axis: int, length: Number, number: int | None) -> Along:
        """A scan output. It has no memory until it is opened, since only the first step tells its shape."""
        variable, axis = self.variable(step), axis % (len(step[1]) + 1)
        whole = replace(variable, shape=(*variable.shape[:axis], length, *variable.shape[axis:]), number=number)
        return Along(whole, axis, self.w.cell() if axis else 1, self.w.cell())

    def open(self, stack: Along, step_shape: Sequence[Number]) -> None:
        whole = stack.whole
        self.resize(whole, (*step_shape[: stack.axis], stack.length, *step_shape[stack.axis :]))
        found = self.along(whole, stack.axis)
        for own, n in ((stack.outer, found.outer), (stack.inner, found.inner)):
            if isinstance(own, Cell):
                self.w.do("move", own, n)
        self._provide([whole], {(whole.dtype, whole.shape): self.bytes(whole.dtype, whole.shape)})

    def insert(self, stack: Along, x: Tensor, place: Number) -> None:
        self.expect(x, stack.whole.dtype, stack.step_shape)
        self.w.do("copy", *self._row(stack, place), x.cell, stack.inner, stack.outer, stack.inner)
