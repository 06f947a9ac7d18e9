"""Products of codes with activations that are rounded to int8, a span at a time, where the file allows that.

A rounded row is a record for each span: its bytes, in the order in which the codes come out of their words, its scale,
and what the zero point takes off its sums.
"""

from dataclasses import replace
from functools import cache

from tensmith.backends.cpu.coding import Coding
from tensmith.backends.cpu.decoding import CodedPanel
from tensmith.backends.cpu.isa import InstructionSet
from tensmith.backends.cpu.language import Function, Pointer, Register, Variable
from tensmith.backends.cpu.microkernels import INT16, Microkernel, Step, byte_pairs, seen_as, short_pairs
from tensmith.backends.cpu.panels import LANE
from tensmith.backends.cpu.primitives import across_lanes
from tensmith.graph.dtypes import FLOAT32, INT8, INT32

_DOT_PRODUCTS = ("vnni", "sdot", "usdot", "usmmla")


def declines(coding: Coding, isa: InstructionSet) -> str | None:
    if coding.has_table or coding.zero == FLOAT32:
        return "its weights are not whole numbers times a scale"
    if isa.byte_step not in _DOT_PRODUCTS and (coding.bits == 8 or "avx2" not in isa.features):
        return "this processor has no exact step for them that beats float32"
    return None


def tile_rows(isa: InstructionSet) -> int:
    """One row fewer than the float tile has leaves registers for the products on their way to the sums."""
    return isa.tile_rows - (isa.byte_step not in _DOT_PRODUCTS)


def record_words(coding: Coding) -> int:
    return coding.span // LANE + 2


def in_bytes(coding: Coding) -> Coding:
    """What `spreading_function` makes of a panel's codes."""
    return replace(coding, bits=8)


def _step(isa: InstructionSet) -> Step:
    return Microkernel(isa, isa.byte_step).lanewise.step


def _offset(isa: InstructionSet) -> int:
    """What the step takes off each code."""
    return _step(isa).activation_offset


@cache
def rounding_function(isa: InstructionSet, coding: Coding) -> tuple[str, str]:
    """Of where to, where from, and the length of the row."""
    f, span, fields = Function(3), coding.span, 8 // coding.bits
    out, row, depth = f.parameters[0].pointer(INT32), f.parameters[1].pointer(FLOAT32), f.parameters[2]
    order = [
        word + byte * fields + n
        for word in range(0, span, coding.per_word)
        for n in range(fields)
        for byte in range(LANE)
    ]

    def record(start: Register, x: Register) -> None:
        place = out + start // span * (record_words(coding) * tile_rows(isa))
        # As integers, magnitudes keep their order, and NaN is the greatest. It reaches the sums through the scale.
        top = across_lanes(Register.at_least, x.converted("bitcast", INT32) & 0x7FFFFFFF).converted("bitcast", FLOAT32)
        factor = f.constant(127, FLOAT32).binary("fdiv", top.at_least(2.0**-120))
        whole = f.intrinsic("rint", x * factor).to(INT32)
        place.of(INT8).store(whole.to(INT8).shuffled(order))
        (place + span // LANE).of(FLOAT32)[0] = top * (1 / 127)
        owed = whole * (_offset(isa) - coding.zero if isinstance(coding.zero, int) else -1)
        if isa.byte_step in _DOT_PRODUCTS:
            place[span // LANE + 1] = across_lanes(Register.__add__, owed)
        else:  # Each half of a lane has its own sum, of two of the four bytes.
            halves = across_lanes(Register.__add__, owed, LANE * fields).shuffled(
                [half * 2 * fields + n for n in range(2 * fields) for half in (0, 1)]
            )
            (place + (span // LANE + 1)).of(INT16).store(across_lanes(Register.__add__, halves, 2).to(INT16))

    end = depth & -span
    with f.loop(0, end, span) as start:
        record(start, (row + start).load(span))
    with f.when(end < depth):
        record(end, (row + end).load(span, f.first_lanes(depth - end, span)))
    name = f"round_row_{isa.name}_{coding.name}"
    return name, f.text(name)


def _fields(word: Register, bits: int) -> list[Register]:
    """The codes of a vector of words, each in a byte."""
    mask = ((1 << bits) - 1) * 0x01010101
    return [word] if bits == 8 else [word.binary("lshr", bit) & mask for bit in range(0, 8, bits)]


@cache
def spreading_function(isa: InstructionSet, coding: Coding, width: int) -> tuple[str, str]:
    """Gives each code of a panel a byte, so that many rows need not take the words apart again."""
    f = Function(5)
    panel, (depth, address) = CodedPanel(isa, coding, width, f.parameters[:3]), f.parameters[3:]
    with f.loop(0, depth, coding.per_word) as step:
        line, out = panel.line(step, fetch=True), address.pointer(INT32) + step // LANE * width
        for column in panel.columns:
            for n, field in enumerate(_fields((line + column).load(isa.lanes), coding.bits)):
                (out + (n * width + column)).store(field)
    name = f"spread_{isa.name}_{coding.name}_{width}"
    return name, f.text(name)


@cache
def rounded_tile_function(isa: InstructionSet, coding: Coding, width: int, fetch: bool) -> tuple[str, str]:
    """Stores the product of up to `tile_rows` rounded rows, whose records are interleaved span by span."""
    f = Function(7)
    panel, (rows, x, depth, address) = CodedPanel(isa, coding, width, f.parameters[:3]), f.parameters[3:]
    for count in range(tile_rows(isa), 0, -1):
        with f.when(rows.equals(count)):
            address.pointer(FLOAT32).store(f.constant(0, FLOAT32, count * width))
            with f.loop(0, depth, coding.span) as start:
                first = x.pointer(INT32) + start // coding.span * (record_words(coding) * tile_rows(isa))
                records = [first + r * record_words(coding) for r in range(count)]
                _add_span(isa, panel, start, records, address.pointer(FLOAT32), fetch)
    name = f"rounded_tile_{isa.name}_{coding.name}_{width}_{int(fetch)}"
    return name, f.text(name)


def _add_span(
    isa: InstructionSet, panel: CodedPanel, start: Register, records: list[Pointer], out: Pointer, fetch: bool
) -> None:
    f, coding, words, has_dot = panel.f, panel.coding, panel.coding.span // LANE, isa.byte_step in _DOT_PRODUCTS

    def owed(record: Pointer, column: int) -> Register:
        due = record[words + 1].spread(isa.lanes)
        if isinstance(coding.zero, int):
            return due if has_dot else seen_as(due, INT16)
        zeros = panel.of_block(panel.extra, start, column).to(INT32) - _offset(isa)
        return due * zeros if has_dot else seen_as(due, INT16) * seen_as(zeros | zeros.binary("shl", 16), INT16)

    # Without a dot product the sums are of 16 bits. They may wrap round on the way, but a span's total fits.
    sums = {(r, c): Variable(owed(record, c)) for r, record in enumerate(records) for c in panel.columns}
    with f.loop(0, coding.span, coding.per_word) as step:
        line = panel.line(start + step, fetch)
        for n, codes in enumerate(
            zip(*(_fields((line + c).load(isa.lanes), coding.bits) for c in panel.columns), strict=True)
        ):
            for (r, column), total in sums.items():
                code, inputs = codes[column // isa.lanes], records[r][step // LANE + n].spread(isa.lanes)
                if has_dot:
                    total.set(_step(isa).multiply_add(total.get(), code, inputs))
                else:
                    total.set(total.get() + byte_pairs(code, inputs))
    # Read before the first store, which LLVM cannot tell them from.
    of_columns, of_rows = {c: panel.scale(start, c) for c in panel.columns}, [x.of(FLOAT32)[words] for x in records]
    for (r, column), total in sums.items():
        whole = total.get() if has_dot else short_pairs(total.get(), f.constant(1, INT16, total.lanes))
        place = out + (r * panel.width + column)
        place.store((whole.to(FLOAT32) * of_columns[column]).fma(of_rows[r], place.load(isa.lanes)))
