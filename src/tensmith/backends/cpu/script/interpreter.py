"""The instructions of scripts, and the interpreter that they make up.

An instruction is its number and then its operands, of 32 bits each. Most operands name a cell of the script's memory.
Cells have 128 bits, because bounds such as INT64_MAX take part in sums. A cell that stands for a tensor holds the
address of its data and, above that, the block that the data lies in, if the script counts references to it.
"""

from collections.abc import Callable

import numpy as np

from tensmith.backends.cpu.language import WORD, Function, Register, Variable
from tensmith.backends.cpu.primitives import floor_division
from tensmith.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT32, UINT8
from tensmith.runtime import call as layout

_WIDE = np.dtype("V16")
_SMALLEST_BLOCK = 64


class _Machine:
    """`interpret(memory, code, tuple of arrays)` goes on from where it last stopped."""

    def __init__(self) -> None:
        self.f = f = Function(3)
        self.memory, self.code = f.parameters[0].pointer(WORD), f.parameters[1].pointer(INT32)
        self.arrays, self.call = f.parameters[2].pointer(WORD), self.memory + layout.SCRIPT_CALL
        self.place, self._stopped = Variable(self.memory[layout.PLACE]), Variable(f.constant(layout.GAVE_UP))

    def __getitem__(self, cell: Register) -> Register:
        return (self.memory + cell).of(_WIDE).load()

    def __setitem__(self, cell: Register, value: Register) -> None:
        widened = value if value.dtype == _WIDE else value.converted(value.by_kind("", "sext", "zext"), _WIDE)
        (self.memory + cell).of(_WIDE).store(widened)

    def narrow(self, cell: Register) -> Register:
        wide = self[cell]
        low = wide.converted("trunc", WORD)
        self.stop_if(~low.converted("sext", _WIDE).equals(wide), layout.GAVE_UP)
        return low

    def stop_if(self, condition: Register, why: Register | int) -> None:
        self._stopped.set(self.f.matched(why)[0])
        self.f.leave_if(condition, "stopped")

    def jump_if(self, condition: Register, target: Register) -> None:
        with self.f.when(condition):
            self.place.set(target)

    def text(self) -> str:
        f = self.f
        with f.forever():
            start = self.place.get()
            cases = " ".join(f"i32 {number}, label %do_{name}" for number, name in enumerate(INSTRUCTIONS))
            f.emit(f"switch {self.code[start]}, label %stopped [{cases}]")
            for name, meaning in INSTRUCTIONS.items():
                f.emit(f"do_{name}:")
                length = meaning.__code__.co_argcount
                self.place.set(start + length)
                meaning(self, *((self.code + start)[n].to(WORD) for n in range(1, length)))
                f.emit("br label %next")
            f.emit("next:")
        f.emit("br label %stopped\nstopped:")
        self.memory[layout.PLACE], self.memory[layout.STOPPED] = self.place.get(), self._stopped.get()
        return f.text("interpret")


def interpreter_source() -> str:
    return _Machine().text()


def _less(a: Register, b: Register | int) -> Register:
    return a.binary("icmp slt", b, BOOL)


def _add(m: _Machine, out: Register, a: Register, b: Register) -> None:
    x, y = m[a], m[b]
    total = x + y
    m.stop_if(_less(total.binary("xor", x) & total.binary("xor", y), 0), layout.GAVE_UP)
    m[out] = total


def _divided(m: _Machine, a: Register, b: Register) -> tuple[Register, Register]:
    x, y = m.narrow(a), m.narrow(b)
    m.stop_if(x.equals(-(2**63)), layout.GAVE_UP)
    quotient, remainder = floor_division(x, y)
    return y.equals(0).choose(0, quotient), remainder


def _scaled(m: _Machine, out: Register, a: Register, numerator: Register, denominator: Register) -> None:
    x, top, bottom = (m.narrow(cell) for cell in (a, numerator, denominator))
    # Up to here a double holds each of them exactly, so the quotient is rounded once, as Python's is.
    m.stop_if(~(x | top | bottom).binary("lshr", 53).equals(0), layout.GAVE_UP)
    product = x.to(FLOAT32) * top.to(FLOAT64).binary("fdiv", bottom.to(FLOAT64)).to(FLOAT32)
    m.stop_if(~(product < 2.0**63), layout.GAVE_UP)
    m[out] = product.to(WORD)


def _array(m: _Machine, out: Register, shape: Register, number: Register, rank: Register) -> None:
    """Takes one of the host's arrays. Its dimensions go into consecutive cells."""
    pool = m.call[layout.CALL_POOL].pointer(WORD)
    fields = (m.arrays + pool[layout.TUPLE_ITEMS])[number].pointer(WORD) + pool[layout.ARRAY_DATA]
    m[out] = fields[0]
    with m.f.loop(0, rank) as axis:
        m[shape + axis * 2] = fields[2].pointer(WORD)[axis]  # NumPy has the data, the rank, then the dimensions.


def _read(m: _Machine, out: Register, tensor: Register, place: Register, width: Register, signed: Register) -> None:
    element = m.memory[tensor].pointer(UINT8) + place * width
    bits = Variable(m.f.constant(0))
    for size in (1, 2, 4, 8):
        with m.f.when(width.equals(size)):
            bits.set(element.of(np.dtype(f"i{size}")).load().to(WORD))
    unsigned = bits.get() & m.f.constant(-1).binary("lshr", width * -8 + 64)
    m[out] = signed.equals(0).choose(unsigned.converted("zext", _WIDE), bits.get().converted("sext", _WIDE))


def _take(m: _Machine, out: Register, count: Register) -> None:
    """A block for that many bytes, with one reference. If none is free, this runs again once the host has added one."""
    power = m.f.call("llvm.ctlz.i64", WORD, m.memory[count].at_least(_SMALLEST_BLOCK) - 1, "i1 true") * -1 + 64
    first = (m.memory + layout.FREE_BLOCKS)[power]
    with m.f.when(first.equals(0)):
        m.memory[layout.DETAIL] = power
        m.place.set(m.place.get() - _take.__code__.co_argcount)
    m.stop_if(first.equals(0), layout.NEEDS_BLOCK)
    block = first.pointer(WORD)
    (m.memory + layout.FREE_BLOCKS)[power], block[layout.REFERENCES] = block[layout.NEXT_BLOCK], 1
    m.memory[out], m.memory[out + 1] = (block + layout.BLOCK_WORDS).address, first


def _count(m: _Machine, tensor: Register, change: Register) -> None:
    """Changes the references to its block, which is free once it has none."""
    address = m.memory[tensor + 1]
    with m.f.when(~address.equals(0)):
        block = address.pointer(WORD)
        block[layout.REFERENCES] = left = block[layout.REFERENCES] + change
        with m.f.when(left.equals(0)):
            free = m.memory + layout.FREE_BLOCKS + block[layout.POWER]
            block[layout.NEXT_BLOCK], free[0] = free[0], address


def _capacity(m: _Machine, out: Register, tensor: Register) -> None:
    m[out] = m.f.constant(1).binary("shl", m.memory[tensor + 1].pointer(WORD)[layout.POWER])


def _copy(
    m: _Machine, to: Register, to_step: Register, source: Register, step: Register, rows: Register, count: Register
) -> None:
    """Copies rows of `count` bytes."""
    length = m.memory[count]
    with m.f.loop(0, (length > 0).choose(m.memory[rows], 0)) as row:
        a, b = ((m.memory[x] + row * m.memory[n]).pointer(UINT8) for x, n in ((to, to_step), (source, step)))
        with m.f.when(length.equals(4)):  # A column of floats, for which a call would be most of the time.
            a.move_from(b, m.f.constant(4))
        with m.f.when(~length.equals(4)):
            a.move_from(b, length)


def _launch(m: _Machine, table: Register) -> None:
    m.f.run("run_table", m.call.address, (m.memory + table).address)
    m.memory[layout.DETAIL] = table
    m.stop_if(~m.call[layout.FAULT_CHECK].equals(0), layout.FAULTED)


def _spend(m: _Machine, work: Register) -> None:
    m.memory[layout.BUDGET] = left = m.memory[layout.BUDGET] - m.memory[work]
    m.stop_if(left < 0, layout.PAUSED)


def _setting(value: Callable[[_Machine, Register, Register], Register]) -> Callable[..., None]:
    return lambda m, out, a, b: m.__setitem__(out, value(m, a, b))


INSTRUCTIONS: dict[str, Callable[..., None]] = {
    # Those of `graph/arithmetic.py`. Where a result might differ from Python's, they give up.
    "add": _add,
    "mul": _setting(lambda m, a, b: m.narrow(a).converted("sext", _WIDE) * m.narrow(b).converted("sext", _WIDE)),
    "div": _setting(lambda m, a, b: _divided(m, a, b)[0]),
    "mod": _setting(lambda m, a, b: _divided(m, a, b)[1]),
    "min": _setting(lambda m, a, b: _less(m[a], m[b]).choose(m[a], m[b])),
    "max": _setting(lambda m, a, b: _less(m[a], m[b]).choose(m[b], m[a])),
    "nonnegative": lambda m, out, a: m.__setitem__(out, ~_less(m[a], 0)),
    "zero": lambda m, out, a: m.__setitem__(out, m[a].equals(0)),
    "select": lambda m, out, condition, a, b: m.__setitem__(out, m[m[condition].equals(0).choose(b, a)]),
    "scaled": _scaled,
    # Between cells, single words and tensors.
    "move": lambda m, out, a: m.__setitem__(out, m[a]),
    "put": lambda m, word, a: m.memory.__setitem__(word, m.memory[a]),
    "get": lambda m, out, word: m.__setitem__(out, m.memory[word]),
    "read": _read,
    "write": lambda m, tensor, a: m.memory[tensor].pointer(WORD).store(m.memory[a]),
    "copy": _copy,
    # Memory.
    "array": _array,
    "take": _take,
    "count": _count,
    "capacity": _capacity,
    # Control.
    "jump": lambda m, target: m.place.set(target),
    "jump_if_equal": lambda m, a, b, target: m.jump_if(m[a].equals(m[b]), target),
    "jump_unless_equal": lambda m, a, b, target: m.jump_if(~m[a].equals(m[b]), target),
    "jump_unless_less": lambda m, a, b, target: m.jump_if(~_less(m[a], m[b]), target),
    "stop": lambda m, why: m.stop_if(m.f.constant(1, BOOL), why),
    "launch": _launch,
    "spend": _spend,
}
