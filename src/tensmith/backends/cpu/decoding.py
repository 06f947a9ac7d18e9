"""Turns a panel of codes into floats: in registers for a few rows, or into memory for the register tile."""

from collections.abc import Iterator, Sequence
from functools import cache

from tensmith.backends.cpu.abi import CACHE_LINE, FETCHED_AHEAD
from tensmith.backends.cpu.coding import Coding
from tensmith.backends.cpu.halves import widened
from tensmith.backends.cpu.isa import InstructionSet
from tensmith.backends.cpu.language import Function, Pointer, Register, Variable
from tensmith.backends.cpu.panels import LANE
from tensmith.graph.dtypes import FLOAT32, INT32, UINT8

# Up to this many rows, decoding in registers beats a trip through memory. They go a few at a time.
FEW_ROWS, AT_A_TIME = 8, 4
# Independent sums that hide the latency of a multiply-add.
_CHAINS = 4
_EXPONENT, _FRACTION_BITS = 0x7F800000, 23


class CodedPanel:
    """A panel inside a shared function, which is given the addresses of its codes, its scales and what else it has."""

    def __init__(self, isa: InstructionSet, coding: Coding, width: int, addresses: Sequence[Register]) -> None:
        self.f, self.lanes, self.coding, self.width = addresses[0].f, isa.lanes, coding, width
        self.codes, self.scales = addresses[0].pointer(INT32), addresses[1].pointer(coding.scale_type)
        self.extra = addresses[2].pointer(FLOAT32 if isinstance(coding.zero, int) else coding.zero)
        self.columns, self._features = range(0, width, isa.lanes), isa.features

    def of_block(self, plane: Pointer, step: Register, column: int) -> Register:
        line = plane + step // self.coding.block * self.width if self.coding.block else plane
        return (line + column).load(self.lanes)

    def scale(self, step: Register, column: int) -> Register:
        return widened(self.of_block(self.scales, step, column))

    def line(self, step: Register, fetch: bool = False) -> Pointer:
        """The words that start at a step."""
        line = self.codes + step // self.coding.per_word * self.width
        for byte in range(0, self.width * LANE if fetch else 0, CACHE_LINE):
            (line.of(UINT8) + (FETCHED_AHEAD + byte)).prefetch()
        return line

    def decoded(self, line: Pointer, step: Register, column: int) -> Iterator[Register]:
        """The weights of one vector of words, step by step and before their scale. They are exact, zeros too."""
        coding, word = self.coding, (line + column).load(self.lanes)
        if coding.has_table:
            yield from (self._looked_up(word.binary("lshr", bit)) for bit in range(0, 32, coding.bits))
            return
        own_zero = None if isinstance(coding.zero, int) else self.of_block(self.extra, step, column).to(FLOAT32)
        for half in word, word.binary("lshr", 16):
            # One mask keeps a code, and leaves the exponent at which that code's lowest bit is worth 1.
            primed = self._opaque(half | _EXPONENT)
            for bit in range(0, 16, coding.bits):
                power = _FRACTION_BITS - bit
                kept = primed & ((127 + power) << _FRACTION_BITS | (1 << coding.bits) - 1 << bit)
                code = kept.converted("bitcast", FLOAT32) - (2**power + (coding.zero if own_zero is None else 0))
                yield code if own_zero is None else code - own_zero

    def _opaque(self, x: Register) -> Register:
        """Or LLVM would set the exponent again for each code."""
        return self.f.value(f"freeze {x}", x.dtype, x.lanes)

    def _looked_up(self, codes: Register) -> Register:
        """Only the lowest four bits count."""
        if "avx512f" in self._features:
            return self.f.call("llvm.x86.avx512.permvar.sf.512", FLOAT32, self.extra.load(16), codes, lanes=16)
        if "avx2" not in self._features:
            return self.extra.gather(codes & 15, None)
        low, high = (
            self.f.call("llvm.x86.avx2.permps", FLOAT32, (self.extra + n).load(8), codes, lanes=8) for n in (0, 8)
        )
        return (codes.binary("shl", 28) < 0).choose(high, low)


@cache
def expanding_function(isa: InstructionSet, coding: Coding, width: int) -> tuple[str, str]:
    """Writes whole spans, from one step to another, as a panel of floats."""
    f = Function(6)
    panel, (first, end, address) = CodedPanel(isa, coding, width, f.parameters[:3]), f.parameters[3:]
    with f.loop(first, end, coding.span) as start:
        scales = [panel.scale(start, column) for column in panel.columns]
        with f.loop(start, start + coding.span, coding.per_word) as step:
            line, out = panel.line(step, fetch=True), address.pointer(FLOAT32) + (step - first) * width
            for column, scale in zip(panel.columns, scales, strict=True):
                for n, weight in enumerate(panel.decoded(line, start, column)):
                    (out + (n * width + column)).store(weight * scale)
    name = f"expand_{isa.name}_{coding.name}_{width}"
    return name, f.text(name)


@cache
def few_rows_function(isa: InstructionSet, coding: Coding, width: int) -> tuple[str, str]:
    """Stores the product of up to `AT_A_TIME` rows, which follow each other and are padded with zeros to `depth`."""
    f = Function(7)
    panel, (rows, x, depth, address) = CodedPanel(isa, coding, width, f.parameters[:3]), f.parameters[3:]
    out, zero = address.pointer(FLOAT32), f.constant(0, FLOAT32, isa.lanes)
    for count in range(1, AT_A_TIME + 1):
        with f.when(rows.equals(count)):
            out.store(f.constant(0, FLOAT32, count * width))
            chains = -(-_CHAINS // (count * len(panel.columns)))
            with f.loop(0, depth, coding.span) as start:
                sums = {(r, c): [Variable(zero) for _ in range(chains)] for r in range(count) for c in panel.columns}
                with f.loop(start, start + coding.span, coding.per_word) as step:
                    line, inputs = (
                        panel.line(step, fetch=True),
                        [x.pointer(FLOAT32) + (depth * r + step) for r in range(count)],
                    )
                    for n, weights in enumerate(
                        zip(*(panel.decoded(line, start, c) for c in panel.columns), strict=True)
                    ):
                        for (r, column), totals in sums.items():
                            total = totals[n % chains]
                            total.set(weights[column // isa.lanes].fma(inputs[r][n], total.get()))
                for (r, column), (first, *others) in sums.items():
                    place, part = out + (r * width + column), sum((each.get() for each in others), first.get())
                    place.store(part.fma(panel.scale(start, column), place.load(isa.lanes)))
    name = f"few_rows_{isa.name}_{coding.name}_{width}"
    return name, f.text(name)
