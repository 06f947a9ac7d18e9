"""Chooses how each convolution runs, and generates the direct kind."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import cast

from tensmith.backends.cpu import sparse, strassen, winograd
from tensmith.backends.cpu.abi import Code, Target
from tensmith.backends.cpu.depthwise import depthwise_kernel
from tensmith.backends.cpu.operands import Preparation
from tensmith.backends.cpu.product import Product, product_kernel, with_weights
from tensmith.backends.cpu.tile import Panels
from tensmith.graph import expr, sizes
from tensmith.graph.dtypes import FLOAT32, Array
from tensmith.graph.nodes import constant
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.movement import pad
from tensmith.ops.tensor import placeholder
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
        fill = placeholder(constant(attrs.get("fill", 0), x.dtype))
        x = pad(x, fill, pads=(0, 0, *window.starts, 0, 0, *window.ends))
        window = replace(window, pads=(0,) * len(window.pads))
    source = before.strided(x, order)
    product = _as_product(work, source, window, target)
    if weights is None:
        steps = before.strided(w, (*range(2, w.rank), 1, 0)).tensor

        def element(stack: Shape, step: Size, column: Size) -> expr.Expr:
            *tap, channel = sizes.unflatten(step, (*kernel, depth))
            return steps[(stack[0] * (filters // group) + column, channel, *tap)]

        return before.then([product_kernel(replace(product, element=element), target, "direct")])
    return before.then(_cheapest(work, product, source, weights, window, target))


def _cheapest(work: Tuned, product: Product, x: View, weights: Array, window: Window, target: Target) -> list[Code]:
    """One kernel, or two of which each shape runs one."""
    (filters, depth), group, batch = weights.shape[:2], work.node.attrs["group"], x.shape[0]
    by_group = weights.reshape(group, filters // group, depth, -1).transpose(0, 3, 2, 1)
    matrices = by_group.reshape(group, math.prod(cast(tuple[int, ...], product.taps)), -1, filters // group)
    plain = group == 1 and weights.dtype == FLOAT32 and depth >= FEW_CHANNELS
    forms = [form for form in winograd.FORMS if form.applies(window)] if plain else [winograd.DIRECT]

    def cost(form: winograd.Form, batch: Size) -> Size:
        return form.cost((batch, *work.out.shape[1:]), depth, window, target)

    def generate(form: winograd.Form) -> Code:
        if form != winograd.DIRECT:
            return winograd.kernel(work, x, weights, window, form, target)
        if plain and strassen.pays(product, matrices[0], target):
            return strassen.strassen_kernel(product, matrices[0], target)
        return product_kernel(with_weights(product, matrices, lambda stack: stack, target), target, "direct")

    larger = batch if isinstance(batch, int) else batch * LARGE_BATCH
    usual, other = (min(forms, key=lambda form: target.typical(cost(form, n))) for n in (batch, larger))
    if plain and sparse.is_cheaper(weights, *map(target.typical, (sizes.product(product.rows), cost(usual, batch)))):
        return [sparse.sparse_kernel(product, lambda: matrices, target)]
    # Each algorithm needs its own copy of the weights, so a second is kept only where it pays.
    if target.typical(cost(other, larger)) >= 0.8 * target.typical(cost(usual, larger)):
        return [generate(usual)]
    use_usual = sizes.at_least(cost(other, batch), cost(usual, batch))
    codes = zip(map(generate, (usual, other)), (use_usual, 1 - use_usual), strict=True)
    return [replace(code, tasks=code.tasks * chosen) for code, chosen in codes]


def _as_product(work: Tuned, x: View, window: Window, target: Target) -> Product:
    """Each output pixel is a row, and each tap points at an input pixel or at padding: nothing is copied."""
    filters, channels, *kernel = cast(tuple[int, ...], work.node.operands[1].shape)
    each = filters // work.node.attrs["group"]
    joined = window.starts[-1] == 0 and window.ends[-1] == 0 and x.strides[-1] * window.dilations[-1] == channels

    def row_start(stack: Shape, row: Shape, tap: Shape) -> tuple[Size, Size]:
        source = window.source(row[1:], tap)
        return x.offset((row[0], stack[0] * channels, *source)), window.covers(source, x.shape[2:])

    return Product(
        stack=(work.node.attrs["group"],),
        rows=(work.out.shape[0], *work.out.shape[2:]),
        taps=(*kernel[:-1], 1) if joined else tuple(kernel),
        depth=kernel[-1] * channels if joined else channels,
        panels=Panels.of(each, target.isa),
        a=x.buffer,
        row_start=row_start,
        store=lambda stack, row, column: work.store(row[0], stack[0] * each + column, *row[1:]),
        fill=work.node.attrs.get("fill", 0),
    )
