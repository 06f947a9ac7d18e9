"""The kernel language: typed registers, pointers and structured control flow, written out as LLVM IR."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tensmith.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT8, DType

# Addresses in memory are 64-bit integers.
WORD = INT64
# Intrinsics are written as LLVM 20 has them, such as masked ones with this operand. Later versions upgrade them.
_ANY_ALIGNMENT = "i32 1"
Number: TypeAlias = "Register | float"


def is_float(dtype: DType) -> bool:
    """16-bit floats are only moved, as bits."""
    return dtype in (FLOAT32, FLOAT64)


def llvm_type(dtype: DType, lanes: int = 1) -> str:
    scalar = {BOOL: "i1", FLOAT32: "float", FLOAT64: "double"}.get(dtype) or f"i{8 * dtype.itemsize}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def _suffix(dtype: DType, lanes: int) -> str:
    scalar = f"f{8 * dtype.itemsize}" if is_float(dtype) else llvm_type(dtype)
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


@dataclass(frozen=True)
class Register:
    """A scalar or a vector. In arithmetic, scalars and Python numbers spread over the other operand's lanes."""

    f: Function
    name: str
    dtype: DType
    lanes: int = 1

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def type(self) -> str:
        return llvm_type(self.dtype, self.lanes)

    def by_kind(self, floating: str, signed: str, unsigned: str | None = None) -> str:
        return floating if is_float(self.dtype) else signed if self.dtype.kind == "i" else unsigned or signed

    def binary(self, instruction: str, other: Number, dtype: DType | None = None) -> Register:
        a, b = self.f.matched(self, other)
        return self.f.value(f"{instruction} {a}, {b.name}", dtype or a.dtype, a.lanes)

    def __add__(self, other: Number) -> Register:
        return self.binary(self.by_kind("fadd", "add"), other)

    def __sub__(self, other: Number) -> Register:
        return self.binary(self.by_kind("fsub", "sub"), other)

    def __mul__(self, other: Number) -> Register:
        return self.binary(self.by_kind("fmul", "mul"), other)

    def __floordiv__(self, other: Number) -> Register:
        """For integers that are not negative."""
        return self.binary("udiv", other)

    def __mod__(self, other: Number) -> Register:
        return self.binary("urem", other)

    def __and__(self, other: Number) -> Register:
        return self.binary("and", other)

    def __or__(self, other: Number) -> Register:
        return self.binary("or", other)

    def __invert__(self) -> Register:
        return self.binary("xor", -1)

    def __lt__(self, other: Number) -> Register:
        return self.binary(self.by_kind("fcmp olt", "icmp slt", "icmp ult"), other, BOOL)

    def __le__(self, other: Number) -> Register:
        return self.binary(self.by_kind("fcmp ole", "icmp sle", "icmp ule"), other, BOOL)

    def __gt__(self, other: Number) -> Register:
        return self.f.matched(self, other)[1] < self

    def __ge__(self, other: Number) -> Register:
        return self.f.matched(self, other)[1] <= self

    def equals(self, other: Number) -> Register:
        return self.binary(self.by_kind("fcmp oeq", "icmp eq"), other, BOOL)

    def __bool__(self) -> bool:
        raise TypeError("a register has no truth value; use Function.when")

    def choose(self, then: Number, otherwise: Number) -> Register:
        a, b = self.f.matched(then, otherwise, lanes=self.lanes)
        return self.f.value(f"select {self}, {a}, {b}", a.dtype, a.lanes)

    def at_most(self, other: Number) -> Register:
        """NaN stays NaN."""
        return (self > other).choose(other, self)

    def at_least(self, other: Number) -> Register:
        return (self < other).choose(other, self)

    def fma(self, factor: Number, addend: Number) -> Register:
        return self.f.intrinsic("fmuladd", *self.f.matched(self, factor, addend))

    def converted(self, instruction: str, dtype: DType) -> Register:
        return self.f.value(f"{instruction} {self} to {llvm_type(dtype, self.lanes)}", dtype, self.lanes)

    def to(self, dtype: DType) -> Register:
        """Converts the value. Floats round toward zero, and integers wrap round."""
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return ~self.equals(0)
        if is_float(self.dtype) and is_float(dtype):
            return self.converted("fpext" if dtype == FLOAT64 else "fptrunc", dtype)
        if is_float(self.dtype):
            # Out of range the result is arbitrary; freezing keeps LLVM from reasoning that it cannot happen.
            wide = INT32 if dtype.itemsize < 4 else dtype
            whole = self.converted("fptosi" if wide.kind == "i" else "fptoui", wide)
            return self.f.value(f"freeze {whole}", wide, self.lanes).to(dtype)
        if is_float(dtype) and self.dtype.itemsize < 4:
            return self.to(INT32).to(dtype)  # Spelled out, the widening cancels against a narrowing before it.
        if is_float(dtype):
            return self.converted(self.by_kind("", "sitofp", "uitofp"), dtype)
        if self.dtype == BOOL or self.dtype.itemsize < dtype.itemsize:
            return self.converted(self.by_kind("", "sext", "zext"), dtype)
        return self.converted("trunc" if self.dtype.itemsize > dtype.itemsize else "bitcast", dtype)

    def spread(self, lanes: int) -> Register:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, (self.lanes, lanes)
        one = self.f.temporary(f"insertelement <1 x {self.type}> poison, {self}, i32 0")
        shuffle = f"shufflevector <1 x {self.type}> {one}, <1 x {self.type}> poison, <{lanes} x i32> zeroinitializer"
        return self.f.value(shuffle, self.dtype, lanes)

    def lane(self, place: int) -> Register:
        return self if self.lanes == 1 else self.f.value(f"extractelement {self}, i32 {place}", self.dtype)

    def shuffled(self, places: Sequence[int], other: Register | None = None) -> Register:
        """Lanes of this vector and, counting on, of `other`."""
        if len(places) == 1:
            return self.lane(places[0])
        mask = f"<{len(places)} x i32> <{', '.join(f'i32 {p}' for p in places)}>"
        return self.f.value(
            f"shufflevector {self}, {self if other is None else other}, {mask}", self.dtype, len(places)
        )

    def any(self) -> Register:
        if self.lanes == 1:
            return self
        return self.f.call(f"llvm.vector.reduce.or.{_suffix(BOOL, self.lanes)}", BOOL, self)

    def pointer(self, dtype: DType) -> Pointer:
        return Pointer(self.f, self.f.temporary(f"inttoptr {self} to ptr"), dtype)


@dataclass(frozen=True)
class Pointer:
    """Points at elements of `dtype`, aligned no further than those."""

    f: Function
    name: str
    dtype: DType

    def __str__(self) -> str:
        return f"ptr {self.name}"

    @property
    def _stored(self) -> DType:
        return UINT8 if self.dtype == BOOL else self.dtype

    def __add__(self, offset: Register | int) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        step = self.f.matched(offset)[0]
        return Pointer(self.f, self.f.temporary(f"getelementptr {llvm_type(self._stored)}, {self}, {step}"), self.dtype)

    def __getitem__(self, offset: Register | int) -> Register:
        return (self + offset).load()

    def __setitem__(self, offset: Register | int, value: Number) -> None:
        (self + offset).store(value if isinstance(value, Register) else self.f.constant(value, self.dtype))

    def of(self, dtype: DType) -> Pointer:
        return Pointer(self.f, self.name, dtype)

    @property
    def address(self) -> Register:
        return self.f.value(f"ptrtoint {self} to i64", WORD)

    def load(self, lanes: int = 1, mask: Register | None = None) -> Register:
        """Lanes that `mask` leaves out read no memory and are 0."""
        if mask is not None:
            return self._masked_read("load", "p0", str(self), mask)
        loaded = f"load {llvm_type(self._stored, lanes)}, {self}, align {self.dtype.itemsize}"
        return self.f.value(loaded, self._stored, lanes).to(self.dtype)

    def store(self, value: Register, mask: Register | None = None) -> None:
        if mask is None:
            self.f.emit(f"store {value.to(self._stored)}, {self}, align {self.dtype.itemsize}")
        else:
            self._masked_write("store", "p0", str(self), value, mask)

    def gather(self, offsets: Register, mask: Register | None) -> Register:
        if mask is None:  # Processors' gather instructions are slower than this.
            return self.f.vector([self[offsets.lane(n)] for n in range(offsets.lanes)])
        return self._masked_read("gather", f"v{mask.lanes}p0", f"<{mask.lanes} x ptr> {(self + offsets).name}", mask)

    def scatter(self, offsets: Register, value: Register, mask: Register | None) -> None:
        if mask is None:
            for n in range(offsets.lanes):
                self[offsets.lane(n)] = value.lane(n)
        else:
            self._masked_write(
                "scatter", f"v{mask.lanes}p0", f"<{mask.lanes} x ptr> {(self + offsets).name}", value, mask
            )

    def _masked_read(self, op: str, space: str, where: str, mask: Register) -> Register:
        name = f"llvm.masked.{op}.{_suffix(self._stored, mask.lanes)}.{space}"
        zeros = self.f.constant(0, self._stored, mask.lanes)
        return self.f.call(name, self._stored, where, _ANY_ALIGNMENT, mask, zeros, lanes=mask.lanes).to(self.dtype)

    def _masked_write(self, op: str, space: str, where: str, value: Register, mask: Register) -> None:
        name = f"llvm.masked.{op}.{_suffix(self._stored, mask.lanes)}.{space}"
        self.f.run(name, value.to(self._stored), where, _ANY_ALIGNMENT, mask)

    def acquire(self) -> Register:
        """An atomic load, which also makes visible what its writer had stored before."""
        return self.f.value(f"load atomic i64, {self} acquire, align 8", WORD)

    def release(self, value: Number) -> None:
        self.f.emit(f"store atomic {self.f.matched(value)[0]}, {self} release, align 8")

    def atomically(self, operation: str, value: Number) -> Register:
        """Applies "add" or "xchg", and gives what was there before."""
        return self.f.value(f"atomicrmw {operation} {self}, {self.f.matched(value)[0]} seq_cst", WORD)

    def replace_if(self, expected: Number, new: Number) -> Register:
        """Compare and swap: whether it happened."""
        old, fresh = self.f.matched(expected, new)
        outcome = self.f.temporary(f"cmpxchg {self}, {old}, {fresh} seq_cst seq_cst")
        return self.f.value(f"extractvalue {{i64, i1}} {outcome}, 1", BOOL)

    def move_from(self, source: Pointer, count: Register) -> None:
        """The two may overlap."""
        self.f.run("llvm.memmove.p0.p0.i64", self, source, count * self.dtype.itemsize, "i1 false")

    def prefetch(self, level: int = 1) -> None:
        """Asks for the cache line, at any address, to be brought into that level of cache."""
        self.f.run("llvm.prefetch.p0", self, "i32 0", f"i32 {4 - level}", "i32 1")


class Variable:
    """A register that can be assigned again, to carry a value round a loop or out of a branch."""

    def __init__(self, initial: Register) -> None:
        self.f, self.dtype, self.lanes = initial.f, initial.dtype, initial.lanes
        with self.f.at_entry():
            self._cell = self.f.temporary(f"alloca {initial.type}")
        self.set(initial)

    def get(self) -> Register:
        return self.f.value(f"load {llvm_type(self.dtype, self.lanes)}, ptr {self._cell}", self.dtype, self.lanes)

    def set(self, value: Register) -> None:
        self.f.emit(f"store {value.spread(self.lanes)}, ptr {self._cell}")


class Function:
    """A function without a result. Its parameters are all 64-bit integers, which `Register.pointer` makes pointers."""

    def __init__(self, parameters: int) -> None:
        self.parameters = [Register(self, f"%p{n}", WORD) for n in range(parameters)]
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, str] = {}
        self._count = 0

    def text(self, name: str) -> str:
        head = f"define void @{name}({', '.join(map(str, self.parameters))}) nounwind {{"
        return "\n".join([*self._declarations.values(), head, *self._entry, *self._lines, "ret void", "}\n"])

    def emit(self, line: str) -> None:
        self._lines.append(line)

    def _fresh(self) -> str:
        self._count += 1
        return f"t{self._count}"

    def temporary(self, instruction: str) -> str:
        name = "%" + self._fresh()
        self.emit(f"{name} = {instruction}")
        return name

    def value(self, instruction: str, dtype: DType, lanes: int = 1) -> Register:
        return Register(self, self.temporary(instruction), dtype, lanes)

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """What is made inside runs first, once, and is visible everywhere."""
        lines, self._lines = self._lines, self._entry
        yield
        self._lines = lines

    def end_entry(self) -> None:
        """What has been made so far becomes visible to what is made `at_entry`."""
        self._entry += self._lines
        self._lines = []

    def constant(self, number: float, dtype: DType = WORD, lanes: int = 1) -> Register:
        if is_float(dtype):
            literal = "0x" + struct.pack(">d", float(np.asarray(number, dtype))).hex()
        elif dtype == BOOL:
            literal = "true" if number else "false"
        else:
            literal = str(int(number))
        return Register(self, literal if lanes == 1 else f"splat ({llvm_type(dtype)} {literal})", dtype, lanes)

    def counting(self, lanes: int, dtype: DType = WORD) -> Register:
        """The vector 0, 1, 2..."""
        if lanes == 1:
            return self.constant(0, dtype)
        return Register(self, f"<{', '.join(f'{llvm_type(dtype)} {n}' for n in range(lanes))}>", dtype, lanes)

    def first_lanes(self, count: Number, lanes: int) -> Register:
        """A mask. `count` is small, and narrow lanes compare in fewer instructions."""
        return self.counting(lanes, INT32) < self.matched(count)[0].to(INT32)

    def vector(self, elements: Sequence[Register]) -> Register:
        built = Register(self, "poison", elements[0].dtype, len(elements))
        for place, element in enumerate(elements):
            built = self.value(f"insertelement {built}, {element}, i32 {place}", built.dtype, built.lanes)
        return built

    def matched(self, *operands: Number, lanes: int = 1) -> list[Register]:
        registers = [x for x in operands if isinstance(x, Register)]
        dtype, lanes = registers[0].dtype if registers else WORD, max([lanes, *(x.lanes for x in registers)])
        return [x.spread(lanes) if isinstance(x, Register) else self.constant(x, dtype, lanes) for x in operands]

    def invocation(self, name: str, result: str, arguments: Sequence[Register | Pointer | str | int]) -> str:
        written = [f"i64 {a}" if isinstance(a, int) else str(a) for a in arguments]
        types = (
            a.type if isinstance(a, Register) else w.rsplit(" ", 1)[0] for a, w in zip(arguments, written, strict=True)
        )
        self._declarations[name] = f"declare {result} @{name}({', '.join(types)})"
        return f"call {result} @{name}({', '.join(written)})"

    def call(self, name: str, dtype: DType, *arguments: Register | Pointer | str, lanes: int = 1) -> Register:
        return self.value(self.invocation(name, llvm_type(dtype, lanes), arguments), dtype, lanes)

    def run(self, name: str, *arguments: Register | Pointer | str | int) -> None:
        self.emit(self.invocation(name, "void", arguments))

    def run_at(self, address: Register, *arguments: Register | str) -> None:
        """Calls through a function pointer."""
        self.emit(f"call void {address.pointer(UINT8).name}({', '.join(map(str, arguments))})")

    def intrinsic(self, name: str, *operands: Register) -> Register:
        x = operands[0]
        return self.call(f"llvm.{name}.{_suffix(x.dtype, x.lanes)}", x.dtype, *operands, lanes=x.lanes)

    def assembly(
        self,
        lines: Sequence[str],
        vectors: Sequence[Variable],
        given: Sequence[Register | Pointer],
        spare: Sequence[str],
    ) -> None:
        """x86 code that updates `vectors` and may read memory. $0, $1... name those and then what is `given`."""
        tied, clobbered = map(str, range(len(vectors))), (f"~{{{name}}}" for name in (*spare, "memory"))
        constraints = ",".join([*["=v"] * len(vectors), *["r"] * len(given), *tied, *clobbered])
        before = [variable.get() for variable in vectors]
        types, operands = ", ".join(x.type for x in before), ", ".join(map(str, (*given, *before)))
        result = f"{{{types}}}" if len(vectors) > 1 else types
        after = self.temporary(f'call {result} asm "{"; ".join(lines)}", "{constraints}"({operands})')
        for place, (variable, x) in enumerate(zip(vectors, before, strict=True)):
            name = self.temporary(f"extractvalue {result} {after}, {place}") if len(vectors) > 1 else after
            variable.set(Register(self, name, x.dtype, x.lanes))

    def local(self, dtype: DType, count: int) -> Pointer:
        """A small array on the stack."""
        with self.at_entry():
            return Pointer(self, self.temporary(f"alloca [{count} x {llvm_type(dtype)}], align 64"), dtype)

    @contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        then, after = self._fresh(), self._fresh()
        self.emit(f"br {condition}, label %{then}, label %{after}\n{then}:")
        yield
        self.emit(f"br label %{after}\n{after}:")

    @contextmanager
    def forever(self) -> Iterator[str]:
        """A loop. It gives a label for `leave_if`."""
        again, after = self._fresh(), self._fresh()
        self.emit(f"br label %{again}\n{again}:")
        yield after
        self.emit(f"br label %{again}\n{after}:")

    def leave_if(self, condition: Register, label: str) -> None:
        stay = self._fresh()
        self.emit(f"br {condition}, label %{label}, label %{stay}\n{stay}:")

    def return_if(self, condition: Register) -> None:
        with self.when(condition):
            self.emit(f"ret void\n{self._fresh()}:")

    @contextmanager
    def loop(self, start: Number, end: Number, step: Number = 1) -> Iterator[Register]:
        counter = Variable(self.matched(start)[0])
        with self.forever() as after:
            now = counter.get()
            self.leave_if(now >= end, after)
            yield now
            counter.set(now.binary("add nsw", step))


def joined(texts: Iterable[str]) -> str:
    """As one module, which declares each function once, and only if it does not define it."""
    lines = "\n".join(texts).splitlines()
    declarations = {line.split("@")[1].split("(")[0]: line for line in lines if line.startswith("declare")}
    for line in (line for line in lines if line.startswith("define")):
        declarations.pop(line.split("@")[1].split("(")[0], None)
    return "\n".join([*declarations.values(), *(line for line in lines if not line.startswith("declare"))])
