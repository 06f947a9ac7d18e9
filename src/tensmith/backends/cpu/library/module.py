"""What the host is written in: the kernel language, with routines that return a word, records and constant data."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, ClassVar, Concatenate, Generic, ParamSpec, Self, TypeAlias, TypeVar, overload

from tensmith.backends.cpu.language import WORD, Function, Pointer, Register
from tensmith.graph.dtypes import BOOL, INT32, UINT8

if TYPE_CHECKING:
    from tensmith.backends.cpu.library.description import Description

P = ParamSpec("P")
T = TypeVar("T")
WORD_BYTES = 8
# A number, or the IR of an address.
Constant: TypeAlias = int | str
Value: TypeAlias = "Register | Pointer | Record | Constant"


def address_of(symbol: str) -> str:
    return f"ptrtoint (ptr @{symbol} to i64)"


def literal(data: bytes) -> str:
    escaped = ("\\" + data.hex("\\")) if data else ""
    return f'[{len(data)} x i8] c"{escaped}"'


class Data:
    """Constants in the object file. Each method gives the address."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self.lines: list[str] = []

    def _defined(self, value: str, alignment: int, exported: str | None = None) -> str:
        if exported or value not in self._names:
            self._names[value] = name = exported or f"data.{len(self.lines)}"
            self.lines.append(f"@{name} = {'' if exported else 'private'} constant {value}, align {alignment}")
        return address_of(self._names[value])

    def bytes(self, data: bytes) -> str:
        return self._defined(literal(data), WORD_BYTES)

    def text(self, text: str) -> str:
        return self._defined(literal(text.encode(errors="replace") + b"\0"), 1)

    def words(self, words: Iterable[Constant], exported: str | None = None) -> str:
        items = [f"i64 {word}" for word in words]
        return self._defined(f"[{len(items)} x i64] [{', '.join(items)}]", WORD_BYTES, exported)

    def table(self, records: Iterable[Sequence[Constant]], exported: str | None = None) -> str:
        return self.words((word for record in records for word in record), exported)


class Routine(Function):
    """It returns 0 unless it gives something else. C's `int`s and pointers travel in the same registers as words."""

    def __init__(self, parameters: int, model: Description, functions: dict[str, str]) -> None:
        super().__init__(parameters)
        self.model, self.functions = model, functions

    def text(self, name: str) -> str:
        plain = super().text(name)
        return plain.replace(f"define void @{name}(", f"define i64 @{name}(").replace("ret void", "ret i64 0")

    def word(self, value: Value) -> Register:
        if isinstance(value, Pointer | Record):
            return value.address
        return value.to(WORD) if isinstance(value, Register) else Register(self, str(value), WORD)

    def string(self, text: str) -> Register:
        return self.word(self.model.data.text(text))

    def give(self, value: Value) -> None:
        self.emit(f"ret {self.word(value)}\n{self._fresh()}:")

    def give_if(self, condition: Register, value: Value) -> None:
        with self.when(condition):
            self.give(value)

    def check(self, status: Register) -> None:
        """Passes a failure on to the caller."""
        self.give_if(status.to(BOOL), status)

    def c(self, name: str, *arguments: Value) -> Register:
        """Calls a function whose result is a pointer or has 64 bits, or is not wanted."""
        return self.call(name, WORD, *map(self.word, arguments))

    def c_int(self, name: str, *arguments: Value) -> Register:
        return self.call(name, INT32, *map(self.word, arguments)).to(WORD)

    def c_variadic(self, name: str, fixed: int, *arguments: Value) -> Register:
        """For a function that gives an `int`."""
        types = ", ".join([*["i64"] * fixed, "..."])
        self._declarations[name] = f"declare i32 @{name}({types})"
        given = ", ".join(str(self.word(each)) for each in arguments)
        return self.value(f"call i32 ({types}) @{name}({given})", INT32).to(WORD)

    def copy(self, to: Value, source: Value, count: Value) -> None:
        self.word(to).pointer(UINT8).move_from(self.word(source).pointer(UINT8), self.word(count))


def defined(f: Routine, body: Callable[..., Any], name: str | None = None) -> str:
    """Writes a routine unless that is done, and gives its name. Each parameter is a `Register` or a `Record`."""
    body = inspect.unwrap(body)
    name = name or f"host.{body.__qualname__}"
    if name not in f.functions:
        kinds = [each.annotation for each in inspect.signature(body, eval_str=True).parameters.values()][1:]
        own = Routine(len(kinds), f.model, f.functions)
        result = body(own, *(x if kind is Register else kind(x) for kind, x in zip(kinds, own.parameters, strict=True)))
        if result is not None:
            own.give(result)
        f.functions[name] = own.text(name)
    return name


def routine(body: Callable[Concatenate[Routine, P], Value | None]) -> Callable[Concatenate[Routine, P], Register]:
    """Calling it writes a call. The object holds only the routines that are called."""

    @wraps(body)
    def call(f: Routine, /, *arguments: Any, **_: Any) -> Register:
        return f.c(defined(f, body), *arguments)

    return call


def pointer_to(f: Routine, body: Callable[..., Any]) -> Register:
    return f.word(address_of(defined(f, body)))


class Record:
    """A structure of words at an address. Indexing it gives those that follow."""

    WORDS: ClassVar[int] = 0
    FIELDS: ClassVar[dict[str, int]] = {}  # The words of each.

    def __init__(self, address: Register) -> None:
        assert isinstance(address.f, Routine)
        self.address, self.f = address, address.f

    @classmethod
    def size(cls) -> int:
        return cls.WORDS * WORD_BYTES

    @classmethod
    def constant(cls, **fields: Constant | Sequence[Constant]) -> list[Constant]:
        """Its words, for `Data`. What is left out is 0."""
        words: list[Constant] = []
        for name, count in cls.FIELDS.items():
            given = fields.pop(name, 0)
            items = [given] if isinstance(given, int | str) else given
            words += [*items, *[0] * (count - len(items))]
        assert not fields and len(words) == cls.WORDS, fields
        return words

    def __getitem__(self, place: Register | int) -> Self:
        return type(self)(self.address + place * self.size())

    def is_null(self) -> Register:
        return self.address.equals(0)

    def copy_from(self, other: Record, count: int = 1) -> None:
        """The fields that both have."""
        words = self.f.constant(min(self.WORDS, other.WORDS) * count)
        self.address.pointer(WORD).move_from(other.address.pointer(WORD), words)


class Field(Generic[T]):
    def __init__(self, read: Callable[[Pointer], T], words: int = 1) -> None:
        self._read, self._words = read, words

    def __set_name__(self, owner: type[Record], name: str) -> None:
        self._offset = owner.WORDS
        owner.WORDS, owner.FIELDS = owner.WORDS + self._words, {**owner.FIELDS, name: self._words}

    def of(self, record: Record) -> Pointer:
        return record.address.pointer(WORD) + self._offset

    @overload
    def __get__(self, record: None, owner: type) -> Self: ...
    @overload
    def __get__(self, record: Record, owner: type) -> T: ...
    def __get__(self, record: Record | None, owner: type) -> T | Self:
        return self if record is None else self._read(self.of(record))

    def __set__(self, record: Record, value: Value) -> None:
        self.of(record).store(record.f.word(value))


def word() -> Field[Register]:
    return Field(Pointer.load)


def words(count: int) -> Field[Pointer]:
    return Field(lambda first: first, count)


def words_at() -> Field[Pointer]:
    return Field(lambda place: place.load().pointer(WORD))


def link(kind: Callable[[Register], T]) -> Field[T]:
    return Field(lambda place: kind(place.load()))
