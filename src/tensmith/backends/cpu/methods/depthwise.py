"""Depthwise convolution, channels last: a strip of neighbouring outputs shares its inputs and weights in registers.

Groups that are narrower than a vector run here too, several to a vector: each lane takes its group's inputs in turn.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

from tensmith.backends.cpu.abi import TASK_WORK, Code, Target
from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.isa import InstructionSet
from tensmith.backends.cpu.language import WORD, Pointer, Register, Variable
from tensmith.backends.cpu.methods.layer import Layer
from tensmith.backends.cpu.methods.method import (
    Method,
)
from tensmith.backends.cpu.product import Product, padding_row, taps_first
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32, Array
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.movement import inside
from tensmith.ops.tensor import loop_variables
from tensmith.schedule.storage import Buffer, allocate
from tensmith.schedule.weights import Weight

# A longer row of taps is a loop, to keep the code small.
UNROLLED_TAPS = 11
# Of a multiply-add, which here waits for its own loads.
COST = 5


def _strip_length(width: Size, target: Target) -> int:
    """Four sums hide the latency of a multiply-add. More share more loads, if they divide the row with little waste."""
    if not isinstance(width, int):
        return 4
    return min(range(4 + target.isa.registers // 8, 3, -1), key=lambda n: -(-width // n) * (n + 1))


def _strips_in(extents: Shape, target: Target) -> Size:
    return sizes.product(extents[:-1]) * sizes.ceildiv(extents[-1], _strip_length(extents[-1], target))


def _by_tap(matrices: Array) -> Iterator[Array]:
    """With the channels of each tap next to each other."""
    yield matrices.transpose(1, 2, 0, 3)


class Depthwise(Method):
    name = "depthwise"
    runs_by_rows = True

    def declines(self, layer: Layer, isa: InstructionSet) -> str | None:
        return None if layer.is_depthwise(isa) else "it is not a convolution in narrow groups"

    def cost(self, layer: Layer, isa: InstructionSet) -> Size:
        return COST * layer.rows * layer.groups * layer.depth * layer.columns

    def weights(self, layer: Layer, isa: InstructionSet) -> tuple[Buffer, ...]:
        return (Buffer(FLOAT32, (layer.known.array.size,), Weight(layer.known, _by_tap)),) if layer.is_constant else ()

    def generate(self, product: Product, weights: Sequence[Buffer], target: Target) -> Code:
        k, layer = Emitter(target), product.layer
        strips, length = _strips_in(product.rows, target), _strip_length(layer.extents[-1], target)
        # A multiply-add here needs a load of its own, so it counts for two of a tile's.
        per_task = sizes.ceildiv(TASK_WORK // 2, length * layer.groups * layer.depth * layer.columns)
        first = k.task * k.size(per_task)
        _run_strips(k, product, weights, first, (first + k.size(per_task)).at_most(k.size(strips)))
        return k.finish(sizes.ceildiv(strips, per_task))

    def generate_rows(
        self, k: Emitter, product: Product, weights: Sequence[Buffer], first: Register, end: Register
    ) -> None:
        strips = k.size(_strips_in(product.rows[2:], k.target))
        _run_strips(k, product, weights, first * strips, end * strips)


def _run_strips(k: Emitter, p: Product, weights: Sequence[Buffer], first_strip: Register, end_strip: Register) -> None:
    target, work, x, window, filters = k.target, p.work, p.x, p.window, p.work.operands[1]
    assert filters
    if weights:
        filters = replace(allocate(FLOAT32, filters.shape, taps_first(filters.rank)), buffer=weights[0]).tensor
    batch, channels, *outer, width = work.out.shape
    kernel, dtype, length = cast(tuple[int, ...], window.kernel), x.buffer.dtype, _strip_length(width, target)
    written_out = kernel[-1] if kernel[-1] <= UNROLLED_TAPS else 1
    looped = (*kernel[:-1], kernel[-1] // written_out)
    members = cast(int, p.layer.channels)
    stride, dilation = window.strides[-1], window.dilations[-1]
    # The input pixels under one row of taps, counted from the first.
    reach = sorted({o * stride + t * dilation for o in range(length) for t in range(written_out)})

    n, *row, strip = place = loop_variables((batch, *outer, sizes.ceildiv(width, length)))
    tap, channel = loop_variables(looped, "tap"), sizes.index("channel", channels)
    pixels = k.scratch(math.prod(looped) * len(reach), WORD)
    padding = k.pointer(padding_row(channels, dtype, p.fill)).address

    def pixels_of_row() -> Pointer:
        return pixels + k.size(sizes.flatten(tap, looped) * len(reach))

    def find_pixels() -> None:
        *above, left = window.source((*row, strip * length), tap)
        columns = k.f.vector([k.f.constant(at) for at in reach]) + k.size(left)
        real = (columns >= 0) & (columns < k.size(x.shape[-1])) & k.holds(inside(tuple(above), x.shape[2:-1]))
        first = (k.pointer(x.buffer) + k.size(x.offset((n, 0, *above, 0)))).address
        pixels_of_row().store(real.choose(first + columns * k.size(x.strides[-1] * dtype.itemsize), padding))

    def convolve(first: Register) -> None:
        lanes, mask = k.lanes.count, k.lanes.mask
        sums = [Variable(k.f.constant(0, FLOAT32, lanes)) for _ in range(length)]

        def add_row_of_taps(member: int) -> None:
            taps = [k.value(filters[(channel, member, *tap[:-1], tap[-1] + t)]) for t in range(written_out)]
            for j, at in enumerate(reach):
                pixel = (pixels_of_row()[j].pointer(dtype) + first).load(lanes, mask).to(FLOAT32)
                pixel = pixel.shuffled([n - n % members + member for n in range(lanes)]) if members > 1 else pixel
                for t, weight in enumerate(taps):
                    o, between = divmod(at - t * dilation, stride)
                    if 0 <= o < length and not between:
                        sums[o].set(pixel.fma(weight, sums[o].get()))

        with k.loops(tap):
            for member in range(members):
                add_row_of_taps(member)
        for o, total in enumerate(sums):
            with k.when(k.holds(sizes.less(strip * length + o, width))):
                k.bind_computed(total.get().to(work.node.outputs[0].dtype))
                k.store(work.store(n, channel, *row, strip * length + o))

    with k.loop(first_strip, end_strip) as nth:
        k.bind_all(place, nth)
        with k.loops(tap):
            find_pixels()
        pair = 2 * target.isa.lanes
        roomy = members == 1 and 2 * (length + written_out + 1) <= target.isa.registers
        k.vector_loop(channel, 0, k.extent(channels), pair if roomy else target.isa.lanes, convolve)
