"""The exponentials of attention, written in the form in which the next product reads them."""

import math
from functools import cache, reduce

from tensmith.backends.cpu import narrowing
from tensmith.backends.cpu.approximations import EXP_SERIES
from tensmith.backends.cpu.emitter import CHAINS
from tensmith.backends.cpu.language import Function, Register, Variable
from tensmith.backends.cpu.microkernels import Microkernel
from tensmith.backends.cpu.primitives import across_lanes
from tensmith.graph.dtypes import FLOAT32, INT32

# 2**r for |r| up to a half. The shorter ones err by 3e-6 and by 1e-4, which the rounding to 16 bits hides.
_SERIES = {
    "fp32": [c * math.log(2) ** n for n, c in enumerate(EXP_SERIES)],
    "int16": (1, 0.693124194, 0.240240986, 0.0559064247, 0.00958285304),
    "bf16": (1, 0.693282932, 0.242210959, 0.0550089264),
}


def exp_of_nonpositive(x: Register, scale: float = 1, precision: str = "fp32") -> Register:
    """exp(x * scale). Its error grows with |x|, which is only where the result is negligible."""
    magic, (*series, last) = 1.5 * 2**23 + 127, _SERIES[precision]
    power = (x * (scale / math.log(2))).at_least(-127)
    shifted = power + magic
    rest = power - (shifted - magic)
    fraction = reduce(lambda total, c: total.fma(rest, c), reversed(series), x.f.constant(last, FLOAT32))
    return fraction * shifted.converted("bitcast", INT32).binary("shl", 23).converted("bitcast", FLOAT32)


@cache
def weights_function(microkernel: Microkernel, scale: float) -> tuple[str, str]:
    """Of rows of scores, their stride, number and length, and each one's greatest score, which becomes its total.

    The weights take the place of the scores, as the microkernel wants them. A row needs room up to a multiple of
    `CHAINS` vectors.
    """
    f, isa, is_narrow = Function(5), microkernel.isa, microkernel.step.per_lane > 1
    scores, stride, rows, count, tops = f.parameters
    run = CHAINS * isa.lanes
    widest = run * isa.registers // 16
    block = narrowing.BLOCK if is_narrow else widest

    def weigh(first: Register, length: int, is_last: bool) -> None:
        # Written as one wide vector, the long chains of neighbours are interleaved and overlap.
        weights, width = [], run if length % widest else widest
        for n in range(0, length, width):
            x = (row + (first + n)).load(width) - top
            x = f.first_lanes(count - first - n, width).choose(x, -math.inf) if is_last and n + width == length else x
            x = exp_of_nonpositive(x, scale, isa.precision if is_narrow else "fp32")
            weights += [x.shuffled(range(place, place + isa.lanes)) for place in range(0, width, isa.lanes)]
        total.set(total.get() + narrowing.added(weights))
        if is_narrow:
            narrowing.store_block(microkernel, row + narrowing.lanes_at(microkernel, first), weights)
        else:
            for n, weight in enumerate(weights):
                (row + (first + n * isa.lanes)).store(weight)

    with f.loop(0, rows) as r:
        row, top = scores.pointer(FLOAT32) + r * stride, tops.pointer(FLOAT32)[r]
        total, whole = Variable(f.constant(0, FLOAT32, isa.lanes)), count & -block
        with f.loop(0, whole, block) as first:
            weigh(first, block, False)
        for length in range(run, block + 1, run):
            with f.when((count - whole > length - run) & (count - whole <= length)):
                weigh(whole, length, True)
        tops.pointer(FLOAT32)[r] = across_lanes(Register.__add__, total.get())
    name = f"softmax_{isa.name}_{microkernel.name}_{float(scale).hex().replace('-', 'm').replace('+', 'p')}"
    return name, f.text(name)
