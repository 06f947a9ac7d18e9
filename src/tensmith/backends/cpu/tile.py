"""The register tile: the inner loop of every product, convolution and attention."""

from dataclasses import dataclass, replace
from functools import cache

from tensmith.backends.cpu import pairing, two_by_two
from tensmith.backends.cpu.abi import CACHE_LINE
from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.halves import widened
from tensmith.backends.cpu.language import WORD, Function, Pointer, Register, Variable
from tensmith.backends.cpu.microkernels import Microkernel
from tensmith.backends.cpu.narrowing import block_lanes
from tensmith.graph.dtypes import FLOAT32, HALVES, INT32, UINT8, DType

# Addresses in a tile's list of lines to fetch: enough for a destination and a residual.
WISHES = 64
# Where a tile starts to fetch, and by how many bytes it goes on at each step.
Stream = tuple[Pointer, Register | int]


@dataclass(frozen=True)
class Tile:
    """sums[r, :width] = the sum over taps t and steps d of starts[t, r][shift + d] * panel[t, d, :width].

    `starts` holds a full tile's addresses for each tap. Each step also asks for two cache lines, so that fetching is
    spread thinly over the arithmetic: the next of a stream, and the next in `wishes`, a list of `WISHES` addresses.

    A panel of 16-bit floats is widened as it is read.

    With `terms`, the operands are as `pairing.py` prepares them, and there is one tap. It is the address of the
    columns' terms, or 0 if more passes are to come.
    """

    microkernel: Microkernel
    starts: Pointer
    depth: Register | int
    panel: Pointer
    width: int
    taps: Register | int = 1
    shift: Register | int = 0
    stream: Stream | None = None
    wishes: Pointer | None = None
    terms: Register | None = None
    wished: int = 1  # At each turn of the loop. A power of two.
    streamed: int = 1  # The lines that the stream may advance by at each step.

    def accumulate(self, f: Function, sums: list[list[Variable]]) -> None:
        """Adds the product to sums in registers, one list of vectors for each row."""
        isa, (multiply_add, dtype, *_) = self.microkernel.isa, self.microkernel.step
        vectors = self.width // isa.lanes
        weights, ahead = Variable(self.panel.address), Variable((self.stream[0] if self.stream else self.panel).address)
        blocks = two_by_two.Blocks(sums, multiply_add) if self.microkernel.step.lanewise else None
        # A small tile does few multiply-adds a step, so the loop's own instructions would show.
        unroll = 1 if vectors >= 3 and not blocks else 2

        def fetch(turn: Register, steps: int) -> None:
            if self.stream:
                # Paired steps are bound by the number of their instructions. Two lines serve six tiles or more.
                lines, advance = min(-(-steps // unroll), 2) * self.streamed, self.stream[1] * steps
                for n in range(lines):
                    (ahead.get() + advance * n // lines).pointer(dtype).prefetch(level=2)
                ahead.set(ahead.get() + advance)
            if self.wishes:
                for n in range(self.wished):
                    self.wishes[turn * self.wished % WISHES + n].pointer(dtype).prefetch()

        def step(d: Register) -> None:
            line = weights.get().pointer(self.panel.dtype if self.panel.dtype in HALVES else dtype)
            b = [(line + v * isa.lanes).load(isa.lanes) for v in range(vectors)]
            b = [widened(x) if x.dtype in HALVES else x for x in b]
            weights.set((line + self.width).address)
            for start, row in zip(a, sums, strict=True):
                element = start[d].spread(isa.lanes)
                for total, weight in zip(row, b, strict=True):
                    total.set(multiply_add(total.get(), element, weight))

        def steps(d: Register, count: int) -> None:
            if blocks:
                blocks.add([start + d for start in a], line := weights.get().pointer(dtype), count)
                weights.set((line + count * self.width).address)
            else:
                for extra in range(count):
                    step(d + extra)

        def plainly() -> None:
            whole = f.matched(self.depth)[0] & -unroll
            with f.loop(0, whole, unroll) as d:
                fetch(d // unroll, unroll)
                steps(d, unroll)
            with f.when(whole < self.depth):
                steps(whole, 1)

        def in_triples() -> None:
            with f.loop(0, f.matched(self.depth)[0] // pairing.TRIPLE) as turn:
                d = turn * pairing.TRIPLE
                fetch(turn, pairing.TRIPLE)
                pairing.add_triple(isa, sums, a, d, self.panel + d * self.width)

        with f.loop(0, self.taps if self.terms is None else 1) as tap:
            rows = [self.starts[tap * self.microkernel.rows + r].pointer(dtype) for r in range(len(sums))]
            a = [row + self.shift for row in rows]
            if self.microkernel.step.paired:
                in_triples()
                done = f.matched(self.depth)[0] // pairing.TRIPLE * pairing.TRIPLE
                weights.set((self.panel + done * self.width).address)
                with f.loop(done, self.depth) as d:
                    fetch(d, 1)
                    step(d)
            elif self.terms is None:
                plainly()
            else:
                with f.when(paired := pairing.may_pair(rows)):
                    in_triples()
                with f.when(~paired):
                    plainly()
        if blocks:
            blocks.finish()

    def correct(self, f: Function, sums: list[list[Variable]]) -> None:
        """Makes the sums of the last pass the product, if they are of paired steps."""
        if self.terms is not None:
            with f.when(~self.terms.equals(0)):
                rows = [self.starts[r].pointer(FLOAT32) for r in range(len(sums))]
                pairing.correct(f, sums, rows, self.terms.pointer(FLOAT32))

    def in_registers(self, f: Function, rows: int) -> list[list[Register]]:
        """The product of a single pass, or of a single block if there are scales."""
        sums, step, lanes = self.zeros(f, rows), self.microkernel.step, self.microkernel.isa.lanes
        if not step.scaled:
            self.accumulate(f, sums)
            self.correct(f, sums)
            return [[total.get() for total in row] for row in sums]

        def leading(nth: int, dtype: DType) -> tuple[list[Register], list[Register]]:
            of_rows = [self.starts[r].pointer(dtype)[f.matched(self.shift)[0] + nth] for r in range(rows)]
            return of_rows, [
                (self.panel.of(dtype) + (nth * self.width + c)).load(lanes) for c in range(0, self.width, lanes)
            ]

        if step.paired:
            of_rows, of_columns = leading(1, INT32)
            sums = [[Variable(column + row) for column in of_columns] for row in of_rows]
        depth, shift = self.depth - step.leading, self.shift + step.leading
        replace(self, depth=depth, panel=self.panel + step.leading * self.width, shift=shift, taps=1).accumulate(
            f, sums
        )
        of_rows, of_columns = leading(0, FLOAT32)
        return [
            [total.get().to(FLOAT32) * column * of_row for total, column in zip(row, of_columns, strict=True)]
            for row, of_row in zip(sums, of_rows, strict=True)
        ]

    def zeros(self, f: Function, rows: int) -> list[list[Variable]]:
        zero = f.constant(0, self.microkernel.step.dtype, self.microkernel.isa.lanes)
        return [[Variable(zero) for _ in range(self.width // zero.lanes)] for _ in range(rows)]

    def into(
        self, k: Emitter, rows: Register | int, out: Pointer, stride: Register | int, resume: Register | int = 0
    ) -> None:
        """Stores the product in rows of `out`, or with `resume` adds it to them."""
        stored = self.panel.dtype if self.panel.dtype in HALVES else self.microkernel.step.dtype
        wished = self.wished if self.wishes else 0
        function = _shared_function(self.microkernel, self.width, wished, self.terms is not None, stored, self.streamed)
        operands = (self.starts, self.depth, self.panel, self.taps, self.shift, *(self.stream or (self.panel, 0)))
        k.run(function, rows, out, stride, resume, *operands, self.wishes or 0, 0 if self.terms is None else self.terms)


@cache
def _shared_function(
    microkernel: Microkernel, width: int, wished: int, paired: bool, stored: DType, streamed: int = 1
) -> tuple[str, str]:
    """One function serves all kernels, since its loops take every extent as an argument."""
    f, dtype, isa = Function(13), microkernel.step.dtype, microkernel.isa
    rows, out, stride, resume, starts, depth, panel, taps, shift, ahead, pace, wishes, terms = f.parameters
    stream, wanted = (ahead.pointer(dtype), pace), wishes.pointer(WORD) if wished else None
    tile = Tile(microkernel, starts.pointer(WORD), depth, panel.pointer(stored), width, taps, shift, stream, wanted)
    tile = replace(tile, terms=terms if paired else None, wished=wished, streamed=streamed)
    for count in range(microkernel.rows, 0, -1):
        with f.when(rows.equals(count)):
            if microkernel.step.scaled:
                _add_blocks(f, tile, count, out.pointer(FLOAT32), stride, resume)
                continue
            sums = tile.zeros(f, count)
            cells = [(total, stride * r + v * isa.lanes) for r, row in enumerate(sums) for v, total in enumerate(row)]
            tile.accumulate(f, sums)
            # Added last, the earlier passes do not make each step round at their magnitude.
            with f.when(~resume.equals(0)):
                for total, place in cells:
                    total.set(total.get() + (out.pointer(dtype) + place).load(isa.lanes))
            tile.correct(f, sums)
            for total, place in cells:
                (out.pointer(dtype) + place).store(total.get())
    name = f"tile_{isa.name}_{width}_{microkernel.name}_{wished}_{streamed}_{int(paired)}_{stored.name}"
    return name, f.text(name)


def _add_blocks(f: Function, tile: Tile, rows: int, out: Pointer, stride: Register, resume: Register) -> None:
    """The integer sums of each block are scaled, and added up in floats."""
    assert tile.stream
    lanes, (ahead, pace), length = tile.microkernel.isa.lanes, tile.stream, block_lanes(tile.microkernel)
    with f.loop(0, tile.depth, length) as start:
        depth, stream = (start * -1 + tile.depth).at_most(length), (ahead.of(UINT8) + start * pace, pace)
        block = replace(
            tile, depth=depth, panel=tile.panel + start * tile.width, shift=start + tile.shift, stream=stream
        )
        sums, is_first = block.in_registers(f, rows), (start | resume).equals(0)
        for adds in False, True:
            with f.when(~is_first if adds else is_first):
                for r, row in enumerate(sums):
                    for v, total in enumerate(row):
                        place = out + (stride * r + v * lanes)
                        place.store(total + place.load(lanes) if adds else total)


def share_of_next(
    panel: Pointer, steps: Register | int, width: int, tile: Register, tiles: Register, lines: int = 1
) -> tuple[Pointer, Register]:
    """The stream by which one of a block's tiles fetches its share of the panel that the block will need next."""
    size = panel.dtype.itemsize
    pace = ((tiles + (width * size - 1)) // tiles).at_most(lines * CACHE_LINE)
    return panel + tile * pace // size * steps, pace


def point_at_rows(microkernel: Microkernel, starts: Pointer, first: Pointer, stride: Register | int) -> Pointer:
    """Fills `starts` for a tile whose rows are evenly spaced."""
    for r in range(microkernel.rows):
        starts[r] = (first + stride * r).address
    return starts


def widest_for(k: Emitter, columns: Register | int) -> int:
    """Lanes for an epilogue: the whole row of a tile where that is a power of two, to overlap its latencies."""
    return (
        columns if isinstance(columns, int) and columns > k.isa.lanes and columns & (columns - 1) == 0 else k.isa.lanes
    )
