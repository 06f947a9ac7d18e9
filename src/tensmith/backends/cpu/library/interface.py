"""The types and codes that C programs see. `model.h` declares the same."""

from dataclasses import dataclass
from enum import IntEnum

from tensmith.backends.cpu.language import Register
from tensmith.backends.cpu.library.module import Record, Routine, routine, word, words
from tensmith.graph.dtypes import UINT8

MOST_RANK = 8
MESSAGE_BYTES = 1024
# ONNX's numbers for them.
TYPES = {
    "float32": 1, "uint8": 2, "int8": 3, "uint16": 4, "int16": 5, "int32": 6, "int64": 7, "bool": 9, "float16": 10,
    "float64": 11, "uint32": 12, "uint64": 13, "bfloat16": 16,
}  # fmt: skip


class Status(IntEnum):
    OK = 0
    BAD_INPUT = 1
    BAD_WEIGHTS = 2
    BAD_PROCESSOR = 3
    NO_MEMORY = 4
    TOO_SMALL = 5
    UNSUPPORTED = 6  # Also how one program says that the next must be tried.


class Tensor(Record):
    data = word()
    bytes = word()
    type = word()
    rank = word()
    shape = words(MOST_RANK)


class Port(Record):
    name = word()
    type = word()
    rank = word()
    shape = words(MOST_RANK)
    carried = word()


@dataclass(frozen=True)
class Text:
    """The address of a C string, as a part of a message."""

    address: Register


class Error(Record):
    """Its parts are text, numbers and the shapes of tensors."""

    def clear(self) -> None:
        self.address.pointer(UINT8)[0] = 0

    def add(self, *parts: str | Text | Register | Tensor) -> None:
        f = self.f
        for part in parts:
            if isinstance(part, Tensor):
                _add_shape(f, self, part)
            elif isinstance(part, Register):
                _add(f, self, f.string("%lld"), part)
            else:
                _add(f, self, f.string("%s"), part.address if isinstance(part, Text) else f.string(part))

    def fail(self, status: Status, *parts: str | Text | Register | Tensor) -> None:
        self.add(*parts)
        self.f.give(status)

    def fail_if(self, condition: Register, status: Status, *parts: str | Text | Register | Tensor) -> None:
        with self.f.when(condition):
            self.fail(status, *parts)

    def allocated(self, count: Register | int, zeroed: bool = True) -> Register:
        f = self.f
        memory = f.c("calloc", count, 1) if zeroed else f.c("malloc", count)
        self.fail_if(memory.equals(0), Status.NO_MEMORY, "there is not enough memory for ", f.word(count), " bytes")
        return memory


@routine
def _add(f: Routine, error: Error, form: Register, part: Register) -> None:
    used = f.c("strlen", error)
    f.c_variadic("snprintf", 3, error.address + used, f.word(MESSAGE_BYTES) - used, form, part)


@routine
def _add_shape(f: Routine, error: Error, tensor: Tensor) -> None:
    error.add("(")
    with f.loop(0, tensor.rank.at_most(MOST_RANK)) as axis:
        _add(f, error, (axis > 0).choose(f.string(", %lld"), f.string("%lld")), tensor.shape[axis])
    error.add(")")
