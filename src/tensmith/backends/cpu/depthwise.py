"""Depthwise convolution, channels last: a strip of neighbouring outputs shares its inputs and weights in registers."""

from __future__ import annotations

import math
from typing import cast

import numpy as np

from tensmith.backends.cpu.abi import Code, Target
from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.language import WORD, Register, Variable
from tensmith.backends.cpu.product import TASK_WORK, padding_row, row_or_padding
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32, Array
from tensmith.ops.tensor import loop_variables
from tensmith.ops.window import Window
from tensmith.schedule.storage import Buffer, View
from tensmith.schedule.work import Tuned

# Four sums hide the latency of a multiply-add, and waste little on a 7x7 plane.
STRIP = 4
# A longer row of taps is a loop, to keep the code small.
UNROLLED_TAPS = 11


def depthwise_kernel(work: Tuned, x: View, weights: Array | View, window: Window, target: Target) -> Code:
    k, kernel = Emitter(target), cast(tuple[int, ...], window.kernel)
    batch, channels, *outer, width = work.out.shape
    if isinstance(weights, View):
        taps_first = weights
    else:
        buffer = Buffer(FLOAT32, (*kernel, channels), lambda: np.moveaxis(weights[:, 0], 0, -1).astype(FLOAT32))
        taps_first = View(
            buffer, weights.shape, (1, 0, *(math.prod(kernel[a + 1 :]) * channels for a in range(len(kernel))))
        )
    written_out = kernel[-1] if kernel[-1] <= UNROLLED_TAPS else 1
    looped = (*kernel[:-1], kernel[-1] // written_out)
    stride, dilation = window.strides[-1], window.dilations[-1]
    reach = sorted({o * stride + t * dilation for o in range(STRIP) for t in range(written_out)})

    strips = sizes.ceildiv(width, STRIP)
    units = batch * sizes.product(outer) * strips
    # A multiply-add here needs a load of its own, so it counts for several of a tile's.
    per_task = sizes.ceildiv(TASK_WORK // 4, STRIP * math.prod(kernel) * channels)
    n, *row, strip = place = loop_variables((batch, *outer, strips))
    tap, channel = loop_variables(looped, "tap"), sizes.index("channel", channels)
    pixels, padding = (
        k.scratch(math.prod(looped) * len(reach), WORD),
        padding_row(channels, x.buffer.dtype, work.node.attrs.get("fill", 0)),
    )

    first_pixel = sizes.flatten(tap, looped) * len(reach)

    def convolve(first: Register) -> None:
        lanes, mask = k.lanes.count, k.lanes.mask
        sums = [Variable(k.f.constant(0, FLOAT32, lanes)) for _ in range(STRIP)]
        with k.loops(tap):
            base = k.size(first_pixel)
            inputs = {
                at: (pixels[base + j].pointer(x.buffer.dtype) + first).load(lanes, mask).to(FLOAT32)
                for j, at in enumerate(reach)
            }
            for t in range(written_out):
                weight = k.value(taps_first.tensor[(channel, 0, *tap[:-1], tap[-1] + t)])
                for o, total in enumerate(sums):
                    total.set(inputs[o * stride + t * dilation].fma(weight, total.get()))
        for o, total in enumerate(sums):
            with k.when(k.holds(sizes.less(strip * STRIP + o, width))):
                k.bind_computed(total.get().to(work.node.outputs[0].dtype))
                k.store(work.store(n, channel, *row, strip * STRIP + o))

    first_unit = k.task * k.size(per_task)
    with k.loop(first_unit, (first_unit + k.size(per_task)).at_most(k.size(units))) as unit:
        k.bind_all(place, unit)
        with k.loops(tap):
            base = k.size(first_pixel)
            *above, left = window.source((*row, strip * STRIP), tap)
            for j, at in enumerate(reach):
                source = (*above, left + at)
                real = window.covers(source, x.shape[2:], overhang=True)
                pixels[base + j] = row_or_padding(k, x.buffer, x.offset((n, 0, *source)), real, padding)
        pair = 2 * target.isa.lanes
        roomy = target.isa.tile_vectors > 2 and isinstance(channels, int) and channels % pair == 0
        k.vector_loop(channel, 0, k.extent(channels), pair if roomy else target.isa.lanes, convolve)
    return k.finish(sizes.ceildiv(units, per_task), "depthwise")
