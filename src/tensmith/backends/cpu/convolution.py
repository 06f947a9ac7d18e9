"""Chooses how each convolution runs, and generates the direct kind."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import cast

import numpy as np

from tensmith.backends.cpu import winograd
from tensmith.backends.cpu.abi import Code, Target
from tensmith.backends.cpu.depthwise import depthwise_kernel
from tensmith.backends.cpu.operands import Preparation
from tensmith.backends.cpu.product import Product, packed_weights, product_kernel
from tensmith.backends.cpu.tile import Panels
from tensmith.graph import sizes
from tensmith.graph.dtypes import Array
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.movement import pad
from tensmith.ops.tensor import Tensor
from tensmith.ops.window import Window
from tensmith.schedule.storage import View, channels_last
from tensmith.schedule.work import Tuned

# With fewer channels than this, a tap is too short a loop: the taps of a row are read as one, from a padded copy.
FEW_CHANNELS = 8
# Costs are compared at the typical size and at this multiple of its batch, to see whether the best algorithm changes.
LARGE_BATCH = 16


def convolution_kernels(work: Tuned, target: Target) -> list[Code]:
    (x, w), attrs, weights = work.operands, work.node.attrs, work.node.operands[1].array
    assert x and w
    filters, depth, *kernel = cast(tuple[int, ...], w.shape)
    window, group = Window(tuple(kernel), attrs["strides"], attrs["dilations"], attrs["pads"]), attrs["group"]
    before, order = Preparation(target), channels_last(x.rank)
    if depth == 1 and filters == group > 1:
        taps_first = before.strided(w, (*range(1, w.rank), 0)) if weights is None else weights
        return before.then([depthwise_kernel(work, before.strided(x, order), taps_first, window, target)])
    if depth < FEW_CHANNELS and group == 1 and kernel[-1] > 1:
        source = before.strided(pad(x, pads=(0, 0, *window.starts, 0, 0, *window.ends)), order)
        window = replace(window, pads=(0,) * len(window.pads))
    else:
        source = before.strided(x, order)
    if weights is None or group > 1 or depth < FEW_CHANNELS or not winograd.applies(window):
        return before.then([_direct(work, source, window, before)])

    def cost(tile: int, batch: Size) -> Size:
        return winograd.cost(tile, (batch, *work.out.shape[1:]), depth, target)

    # Each algorithm needs its own copy of the weights, so a second is kept only where it pays.
    batch = x.shape[0]
    larger = batch if isinstance(batch, int) else batch * LARGE_BATCH
    usual, other = (min(winograd.TILES, key=lambda tile: target.typical(cost(tile, n))) for n in (batch, larger))
    second_pays = target.typical(cost(other, larger)) < 0.8 * target.typical(cost(usual, larger))
    use_usual = sizes.at_least(cost(other, batch), cost(usual, batch)) if second_pays else 1
    codes = []
    for tile, chosen in ((usual, use_usual), (other, 1 - use_usual)):
        if chosen != 0:
            code = (
                _direct(work, source, window, before)
                if tile == 1
                else winograd.kernel(work, source, weights, window, tile, target)
            )
            codes.append(replace(code, tasks=code.tasks * chosen))
    return before.then(codes)


def _direct(work: Tuned, x: View, window: Window, before: Preparation) -> Code:
    """Each output pixel is a row, and each tap points at an input pixel or at zeros: nothing is copied."""
    w, group, target = work.operands[1], work.node.attrs["group"], before.target
    assert w
    filters, channels, *kernel = cast(tuple[int, ...], w.shape)
    each, panels = filters // group, Panels.of(filters // group, target.isa)
    unpadded = window.starts[-1] == 0 and window.ends[-1] == 0
    joined = unpadded and x.strides[-1] * window.dilations[-1] == channels
    taps, depth = ((*kernel[:-1], 1), kernel[-1] * channels) if joined else (tuple(kernel), channels)

    if (weights := work.node.operands[1].array) is not None:

        def arranged() -> Array:
            by_group = weights.reshape(group, each, channels, -1)
            return np.transpose(by_group, (0, 3, 2, 1)).reshape(group, math.prod(taps), depth, each)

        packed = packed_weights((group,), math.prod(taps), depth, panels, target, arranged)
    else:
        panels = Panels(each, panels.width, panels.width)
        # Weights that arrive at run time are packed then, in one pass of all taps.
        steps = Tensor(
            (group, math.prod(kernel) * channels, each),
            w.dtype,
            lambda g, step, f: w[(g * each + f, step % channels, *sizes.unflatten(step // channels, tuple(kernel)))],
        )
        packed = before.packed(steps, panels).buffer

    def row_start(stack: Shape, row: Shape, tap: Shape) -> tuple[Size, Size]:
        source = window.source(row[1:], tap)
        return x.offset((row[0], stack[0] * channels, *source)), window.covers(source, x.shape[2:])

    product = Product(
        stack=(group,),
        rows=(work.out.shape[0], *work.out.shape[2:]),
        taps=taps,
        depth=depth,
        panels=panels,
        a=x.buffer,
        row_start=row_start,
        b=packed,
        b_start=lambda stack: stack[0] * sizes.product(packed.shape[1:]),
        store=lambda stack, row, column: work.store(row[0], stack[0] * each + column, *row[1:]),
    )
    return product_kernel(product, target, "direct")
