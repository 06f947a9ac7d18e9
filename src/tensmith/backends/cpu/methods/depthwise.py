"""Depthwise convolution, channels last: a strip of neighbouring outputs shares its inputs and weights in registers.

Groups that are narrower than a vector run here too, several to a vector: each lane takes its group's inputs in turn.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import cast

from tensmith.backends.cpu.abi import TASK_WORK, Code, Target
from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.language import WORD, Pointer, Register, Variable
from tensmith.backends.cpu.product import padding_row
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32, Array
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.movement import inside
from tensmith.ops.tensor import loop_variables
from tensmith.ops.window import Window
from tensmith.schedule.storage import View, allocate
from tensmith.schedule.work import Tuned

# A longer row of taps is a loop, to keep the code small.
UNROLLED_TAPS = 11


def _strip_length(width: Size, target: Target) -> int:
    """Four sums hide the latency of a multiply-add. More share more loads, if they divide the row with little waste."""
    if not isinstance(width, int):
        return 4
    return min(range(4 + target.isa.registers // 8, 3, -1), key=lambda n: -(-width // n) * (n + 1))


def _taps_first(weights: Array) -> View:
    """With the channels of each tap next to each other."""
    order = (*range(2, weights.ndim), 1, 0)
    view = allocate(FLOAT32, weights.shape, order)
    return replace(view, buffer=replace(view.buffer, contents=lambda: weights.transpose(order).astype(FLOAT32)))


def strips_in(extents: Shape, target: Target) -> Size:
    return sizes.product(extents[:-1]) * sizes.ceildiv(extents[-1], _strip_length(extents[-1], target))


def depthwise_kernel(work: Tuned, x: View, weights: Array | View, window: Window, target: Target) -> Code:
    k, (batch, _, *extents) = Emitter(target), work.out.shape
    strips, length = strips_in((batch, *extents), target), _strip_length(extents[-1], target)
    # A multiply-add here needs a load of its own, so it counts for two of a tile's.
    per_task = sizes.ceildiv(TASK_WORK // 2, length * sizes.product(weights.shape))
    first = k.task * k.size(per_task)
    run_strips(k, work, x, weights, window, first, (first + k.size(per_task)).at_most(k.size(strips)))
    return k.finish(sizes.ceildiv(strips, per_task), "depthwise")


def run_strips(
    k: Emitter, work: Tuned, x: View, weights: Array | View, window: Window, first_strip: Register, end_strip: Register
) -> None:
    target, kernel, dtype = k.target, cast(tuple[int, ...], window.kernel), x.buffer.dtype
    batch, channels, *outer, width = work.out.shape
    taps_first, length = weights if isinstance(weights, View) else _taps_first(weights), _strip_length(width, target)
    written_out = kernel[-1] if kernel[-1] <= UNROLLED_TAPS else 1
    looped = (*kernel[:-1], kernel[-1] // written_out)
    members = cast(int, weights.shape[1])
    stride, dilation = window.strides[-1], window.dilations[-1]
    # The input pixels under one row of taps, counted from the first.
    reach = sorted({o * stride + t * dilation for o in range(length) for t in range(written_out)})

    n, *row, strip = place = loop_variables((batch, *outer, sizes.ceildiv(width, length)))
    tap, channel = loop_variables(looped, "tap"), sizes.index("channel", channels)
    pixels = k.scratch(math.prod(looped) * len(reach), WORD)
    padding = k.pointer(padding_row(channels, dtype, work.node.attrs.get("fill", 0))).address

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
            taps = [k.value(taps_first.tensor[(channel, member, *tap[:-1], tap[-1] + t)]) for t in range(written_out)]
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
